"""Seeded small models that cross nested `g.when` blocks with tables, logic, loops, chains, gaps and constraints.

The oracle enumerates the discrete variables, and takes a Beta or a Gamma one at Gauss's points. Given those, the rest
is linear and Gaussian. Each of its arrays has a first axis of such points.
"""

import itertools
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import vmp

ROWS, NEW, SOURCES = 4, 2, 12
NAMES = ["low", 'a <b> & "c"', "高い"]
FEATURES = ("loop", "logic", "beta", "gamma", "local", "chain", "gaps", "counts", "constraint", "seen gate")


class Step(NamedTuple):
    """`build` adds its nodes to a graph, and `weigh` adds them to the oracle at the points where it holds."""

    condition: tuple
    build: object
    weigh: object


class Oracle:
    """A Gaussian is (points, *plates, 1 + SOURCES): a constant, and loadings on standard Normal numbers."""

    def __init__(self, axes):
        grid = np.array(list(itertools.product(*(range(len(x)) for x in axes.values()))))
        self.axes, self.values = axes, {name: x[own] for (name, x), own in zip(axes.items(), grid.T)}
        self.logs, self.exists, self.gaussians, self.used = np.zeros(len(grid)), {}, {}, 1
        self.mean = np.tile(np.eye(1 + SOURCES)[0], (len(grid), 1))
        self.cov = np.tile(np.diag([0.0] + [1.0] * SOURCES), (len(grid), 1, 1))

    def note(self, holds, logs, name=None):
        self.logs += np.where(holds, logs, 0.0)
        self.exists[name] = self.exists.get(name, False) | holds

    def source(self):
        self.used += 1
        return np.eye(1 + SOURCES)[self.used - 1]

    def define(self, holds, name, value):
        self.gaussians[name] = np.where(holds, value.T, self.gaussians.get(name, value).T).T
        self.note(holds, 0.0, name)

    def moments(self, value):
        return np.einsum("p...i,pi->p...", value, self.mean), np.einsum("p...i,pij,p...j->p...", value, self.cov, value)

    def tilt(self, holds, value, logs, slope, curvature):
        """By a function of one Gaussian, whose log normaliser has these derivatives in its mean."""
        gain = np.einsum("pij,pj->pi", self.cov, value) * holds[:, None]
        self.mean += slope[:, None] * gain
        self.cov -= curvature[:, None, None] * gain[:, None] * gain[..., None]
        self.note(holds, logs)

    def see(self, holds, value, y, variance):
        mean, total = self.moments(value)
        total = total + variance
        self.tilt(holds, value, stats.norm.logpdf(y, mean, total**0.5), (y - mean) / total, 1 / total)

    def finish(self):
        """Where a variable does not exist, only its first point counts."""
        for name, points in self.axes.items():
            self.logs[~self.exists[name] & (self.values[name] != points[0])] = -np.inf
        self.evidence = special.logsumexp(self.logs)
        return self

    def chance(self, name):
        return np.exp(self.logs - self.evidence) @ self.exists[name]

    def average(self, mean, var, name=None):
        """The mean and the sd, given that a variable exists."""
        weights = special.softmax(np.where(self.exists[name] if name else True, self.logs, -np.inf))
        first = np.tensordot(weights, mean, 1)
        return first, np.sqrt(np.tensordot(weights, (mean - first) ** 2 + var, 1))

    def marginal(self, name):
        mean, var = self.moments(self.gaussians[name]) if name in self.gaussians else (self.values[name], 0.0)
        return self.average(mean, var, name)


class RandomSubmodels:
    """`y` has a density in each leaf of a tree of gates. With `discrete`, all variables are."""

    def __init__(self, seed):
        for attempt in itertools.count():
            self.rng = rng = np.random.default_rng([seed, attempt])
            self.discrete = seed % 3 == 0
            self.features = {x for x in FEATURES if rng.random() < 0.25}
            self.features -= {"beta", "gamma", "chain", "constraint"} if self.discrete else {"local"}
            self.features -= {"chain", "local"} if "counts" in self.features else set()
            self.steps, self.axes, self.states, self.named, self.seen, self.leaves = [], {}, {}, set(), {}, []
            self.x, self.counts = rng.normal(size=ROWS + NEW), rng.integers(1, 1 + 3 * self._has("counts") + 1, ROWS)
            self.counts = self.counts if self._has("counts") else np.ones(ROWS, int)
            self.y = 1.0 * rng.poisson(2, ROWS + NEW) if self.discrete else rng.normal(0.5, 1.2, ROWS + NEW)
            self.y[:ROWS][rng.random(ROWS) < 0.35 * self._has("gaps")] = np.nan
            self._block((), [], [], 2)
            if np.prod([len(x) for x in self.axes.values()]) < 6000 and np.isfinite(self.oracle().evidence):
                break

    def __repr__(self):
        return f"{sorted(self.features)}; {self.states}"

    def _has(self, feature, chance=1.0):
        return feature in self.features and self.rng.random() < chance

    def _pick(self, options):
        return options[self.rng.integers(len(options))]

    def _label(self, name, state):
        return NAMES[state] if name in self.named else int(state)

    # Generating

    def _block(self, condition, discretes, gaussians, depth):
        discretes = [*discretes, *(self._discrete(condition, discretes) for _ in range(self.rng.integers(2)))]
        if not self.discrete and len(gaussians) < 2 and (not gaussians or self.rng.random() < 0.5):
            gaussians = [*gaussians, self._gaussian(condition, discretes, gaussians)]
        if depth == 2 or (depth and self.rng.random() < 0.3):
            gate = self._discrete(condition, discretes, self._has("seen gate", 0.5))
            discretes = [*discretes, gate]
            for state in range(self.states[gate]):
                self._block((*condition, (gate, state)), discretes, gaussians, depth - 1)
        else:
            self._rows(condition, discretes, gaussians)
        if self._has("loop", 0.5):
            ring = [*discretes, self._discrete(condition, discretes)][-3:]
            for pair in itertools.combinations(ring, 2):
                self._potential(condition, pair)
        if self._has("logic", 0.6) and len(discretes) > 1:
            self._logic(condition, *self.rng.permutation(discretes)[:2].tolist())
        if not condition and self._has("constraint"):  # last, since the oracle is not Gaussian after it
            self._constraint(self._pick([(), ((gate, 0),)]), gaussians[0])

    def _discrete(self, condition, parents, seen=False):
        name, states = f"d{len(self.steps)}", int(self._pick([2, 2, 3]))
        parent = self._pick(parents) if parents and self.rng.random() < 0.6 else None
        form = self._pick(["Table", "Categorical", *["Bernoulli"] * (states == 2)])
        table = self.rng.dirichlet([2.0] * states, self.states[parent] if parent else ())
        learned = not parent and states == 2 and self._has("beta", 0.7)
        self.states[name], self.axes[name] = states, np.arange(states)
        self.named |= {name} if form == "Table" and not learned else set()
        if seen:
            self.seen[name] = int(self.rng.integers(states))
            self.axes[name] = np.array([self.seen[name]])
        if learned:
            points, weights = special.roots_sh_jacobi(3, 4.0, 2.0)
            self.axes[f"{name} p"] = points

        def build(g):
            observed = self._label(name, self.seen[name]) if seen else None
            if learned:
                density = vmp.Bernoulli(g.add(f"{name} p", vmp.Beta(2, 3)))
            elif form == "Table":
                density = vmp.Table(table, *[g[parent]] if parent else [], states=NAMES[:states])
            else:
                probs = self._chosen(g, name, table[..., 1] if form == "Bernoulli" else table, parent)
                density = getattr(vmp, form)(probs)
            g.add(name, density, observed=observed)

        def weigh(o, holds):
            own = o.values[name]
            if learned:
                p = o.values[f"{name} p"]
                o.note(holds, np.log(weights / weights.sum())[points.searchsorted(p)], f"{name} p")
            probs = np.where(own, p, 1 - p) if learned else table[o.values[parent], own] if parent else table[own]
            o.note(holds, np.log(probs), name)

        self.steps.append(Step(condition, build, weigh))
        return name

    def _chosen(self, g, name, table, parent):
        if parent is None:
            return table
        labels = NAMES[: len(table)] if parent in self.named else len(table)
        return g.data(f"{name} table", table, g.plate(f"{name} cases", labels))[g[parent]]

    def _potential(self, condition, pair):
        name, table = f"tie{len(self.steps)}", self.rng.normal(0, 0.4, [self.states[x] for x in pair])
        self.steps.append(
            Step(
                condition,
                lambda g: g.factor(name, vmp.Potential(table, *(g[x] for x in pair))),
                lambda o, holds: o.note(holds, table[tuple(o.values[x] for x in pair)]),
            )
        )

    def _logic(self, condition, a, b):
        name, states = f"rule{len(self.steps)}", {x: self.rng.integers(self.states[x]) for x in (a, b)}
        formula = self._pick([lambda a, b: a | b, lambda a, b: ~(a & b), lambda a, b: a ^ b])

        def weigh(o, holds):
            o.note(holds, np.where(formula(*(o.values[x] == k for x, k in states.items())), 0.0, -np.inf))

        def build(g):
            g.constrain(name, formula(*(g[x] == self._label(x, k) for x, k in states.items())))

        self.steps.append(Step(condition, build, weigh))

    def _gaussian(self, condition, discretes, gaussians):
        """Submodels of the same depth give it the same name."""
        name, tag, sd = f"g{len(condition)}", f"shift{len(self.steps)}", self.rng.uniform(0.5, 1.5)
        parent = self._pick([None, *discretes])
        shifts = self.rng.normal(size=self.states[parent] if parent else ())

        def build(g):
            mean = sum((0.7 * g[x] for x in gaussians), self._chosen(g, tag, shifts, parent))
            g.add(name, vmp.Normal(mean, sd=sd))

        def weigh(o, holds):
            shift = shifts[o.values[parent]] if parent else np.full(len(holds), shifts)
            o.used = 1 + len(condition)
            own = np.outer(shift, np.eye(1 + SOURCES)[0]) + sd * o.source()
            o.define(holds, name, own + sum(0.7 * o.gaussians[x] for x in gaussians))

        self.steps.append(Step(condition, build, weigh))
        return name

    def _constraint(self, condition, name):
        def weigh(o, holds):
            mean, var = o.moments(o.gaussians[name])
            z = (mean - 0.2) / var**0.5
            ratio = np.exp(stats.norm.logpdf(z) - stats.norm.logcdf(z))
            o.tilt(holds, o.gaussians[name], stats.norm.logcdf(z), ratio / var**0.5, ratio * (ratio + z) / var)

        self.steps.append(Step(condition, lambda g: g.constrain("positive", g[name] > 0.2), weigh))

    def _rows(self, condition, discretes, gaussians):
        """`leaves` get functions that give a new row's mean, variance and log density at each point."""
        tag, parent, sd = f"rate{len(self.steps)}", self._pick([None, *discretes]), self.rng.uniform(0.6, 1.4)
        rates = self.rng.uniform(0.7, 4, self.states[parent] if parent else ())
        is_local, is_chain, is_scaled = (self._has(x, 0.6) for x in ("local", "chain", "gamma"))
        points, weights = special.roots_genlaguerre(14, 5.0)
        self.axes |= {"precision": points / 6} if is_scaled else {}

        def build(g):
            if self.discrete:
                rate = self._chosen(g, tag, rates, parent)
                if is_local:
                    rate = rate * g["boost"][g.add("z", vmp.Bernoulli(0.3), "row")]
                g.add("y", vmp.Poisson(rate), "row", self.y[:ROWS])
                return
            mean = g[gaussians[-1]] * g["x"] + g[gaussians[0]] + 0.3 * self._chosen(g, tag, rates, parent)
            if is_chain:
                mean = mean + g.chain("walk", vmp.Normal(0, sd=sd), lambda x: vmp.Normal(x, sd=0.5), "row")
            precision = g.add("precision", vmp.Gamma(6, rate=6)) if is_scaled else sd**-2
            g.add("y", vmp.Normal(mean, precision=precision), "row", self.y[:ROWS])

        def row(o, i):
            rate = rates[o.values[parent]] if parent else np.full(len(o.logs), rates)
            if self.discrete:
                return rate[:, None] * ([1.0, 2.0] if is_local else [1.0, 1.0])
            mean = o.gaussians[gaussians[-1]] * self.x[i] + o.gaussians[gaussians[0]]
            return mean + np.outer(0.3 * rate, np.eye(1 + SOURCES)[0])

        def variance(o):
            return 1 / o.values["precision"] if is_scaled else sd**2

        def weigh(o, holds):
            if is_scaled:
                at = (points / 6).searchsorted(o.values["precision"])
                o.note(holds, np.log(weights / weights.sum())[at], "precision")
            o.used = 4
            walk = np.cumsum([x * o.source() * is_chain for x in (sd, *[0.5] * (ROWS - 1))], 0)
            if is_chain:
                o.define(holds, "walk", np.tile(walk, (len(holds), 1, 1)))
            for i in np.arange(ROWS).repeat(self.counts * ~np.isnan(self.y[:ROWS])):
                if self.discrete:
                    o.note(holds, predicted(o, i)[2])
                else:
                    o.see(holds, row(o, i) + walk[i], self.y[i], variance(o))

        def predicted(o, i):
            if self.discrete:
                own, shares = row(o, i), np.array([0.7, 0.3])
                mean = own @ shares
                return mean, mean + own**2 @ shares - mean**2, np.log(stats.poisson.pmf(self.y[i], own) @ shares)
            mean, var = o.moments(row(o, i))
            return mean, var + variance(o), stats.norm.logpdf(self.y[i], mean, (var + variance(o)) ** 0.5)

        self.steps.append(Step(condition, build, weigh))
        self.leaves.append((condition, predicted))

    # Building, and the oracle

    def graph(self):
        g = vmp.FactorGraph()
        row = g.plate("row", ROWS, counts=self.counts if "counts" in self.features else None)
        g.data("boost", [1.0, 2.0], g.plate("side", 2)) if self.discrete else g.data("x", self.x[:ROWS], row)
        for step in self.steps:
            with ExitStack() as blocks:
                for gate, state in step.condition:
                    blocks.enter_context(g.when(gate, self._label(gate, state)))
                step.build(g)
        return g

    def _holds(self, o, condition):
        return np.all([np.ones(len(o.logs), bool), *(o.values[gate] == state for gate, state in condition)], 0)

    def oracle(self):
        o = Oracle(self.axes)
        for step in self.steps:
            step.weigh(o, self._holds(o, step.condition))
        return o.finish()

    def new_rows(self):
        return {"row": vmp.Plate(NEW), "y": self.y[ROWS:]} | ({} if self.discrete else {"x": self.x[ROWS:]})

    def predictions(self, o):
        """The new rows' means, sds and log densities. With a chain they are not these."""
        found = sum(
            self._holds(o, condition) * np.array([predicted(o, ROWS + i) for i in range(NEW)])
            for condition, predicted in self.leaves
        ).T
        return *o.average(found[:, 0], found[:, 1]), special.logsumexp(o.logs[:, None] + found[:, 2], 0) - o.evidence
