"""Seeded small discrete models with loops, which cross tables, potentials and logic with cases, gaps and children.

The oracle enumerates a case's states. It takes a learned coupling, a learned mean and a learned chance on a grid.
"""

import itertools

import numpy as np
from scipy import special, stats

import vmp

CASES, NAMES = 5, ["no", 'a <b> & "c"', "高い"]
FEATURES = ("cases", "counts", "logic", "zeros", "sites", "child", "count", "coupling", "mean", "chance")
GRIDS = {  # the prior, its points, and their log weights
    "coupling": (vmp.Normal(0.1, sd=0.3), x := np.linspace(-1.3, 1.5, 21), stats.norm.logpdf(x, 0.1, 0.3)),
    "mean": (vmp.Normal(1, sd=0.3), x := np.linspace(-1, 3, 31), stats.norm.logpdf(x, 1, 0.3)),
    "chance": (vmp.Beta(12, 6), x := np.linspace(0.2, 0.98, 21), stats.beta.logpdf(x, 12, 6)),
}


class RandomNetwork:
    """Each step is a function that adds nodes to a graph, and one that gives their log weights, (cases, states)."""

    def __init__(self, seed):
        for attempt in itertools.count():
            self.rng = rng = np.random.default_rng([seed, attempt])
            self.features = {x for x in FEATURES[:7] if rng.random() < 0.4}
            self.features |= {"cases"} if "counts" in self.features else set()
            self.learned = (None, None, *GRIDS)[seed % 5]
            self.features |= {"child"} if self.learned == "mean" else set()
            self.cases = CASES if "cases" in self.features else 1
            self.counts = rng.integers(1, 4, CASES) if "counts" in self.features else np.ones(self.cases)
            self.states = {f"d{i}": int(rng.choice([2, 2, 3])) for i in range(4)} | {"d0": 2, "d1": 2}
            sites = ["site 0", "site 1", "site 2"] * ("sites" in self.features)
            grid = np.array(list(itertools.product(*map(range, [*self.states.values(), *[2] * len(sites)]))))
            self.grid = dict(zip([*self.states, *sites], grid.T))
            self.named, self.seen, self.prior, self.evidence = set(), {}, [], []
            self._generate()
            if np.isfinite(special.logsumexp(self._logs(0.5), -1)).all():
                break

    def __repr__(self):
        return f"{sorted(self.features)}; learned: {self.learned}; {self.states}"

    def _generate(self):
        for i, name in enumerate(self.states):
            self._variable(name, list(self.rng.permutation(list(self.states)[:i])[:2].tolist()))
        for pair in ("d0", "d3"), ("d1", "d2"):
            self._potential(*pair)
        if self.learned == "coupling":
            self.prior.append(
                (
                    lambda g, on: g.factor("agree", vmp.Potential(g["coupling"] * np.eye(2), g["d0"], g["d1"]), on),
                    lambda value: value * (self.grid["d0"] == self.grid["d1"]),
                )
            )
        for feature in sorted(self.features & {"sites", "logic", "child", "count"}):
            getattr(self, f"_{feature}")()
        if self.learned == "chance":
            self._chance()

    def _observations(self, values, share):
        return np.where(self.rng.random(self.cases) < share, values, np.nan)

    def _shaped(self, values):
        return values if "cases" in self.features else values[0]

    def _variable(self, name, parents):
        states = self.states[name]
        table = self.rng.dirichlet([8.0] * states, [self.states[x] for x in parents])
        if "zeros" in self.features and parents and states == 3:
            table[(0,) * len(parents)] = [0.4, 0.0, 0.6]
        is_table = self.rng.random() < 0.6
        self.named |= {name} if is_table else set()
        seen = self.seen[name] = self._observations(self.rng.integers(states, size=self.cases), 0.3 * (self.cases > 1))

        def build(g, on):
            labels = [None if np.isnan(x) else NAMES[int(x)] if is_table else x for x in seen]
            if is_table:
                density = vmp.Table(table, *(g[x] for x in parents), states=NAMES[:states])
            else:
                axes = [
                    g.plate(f"{name} {x}", NAMES[:n] if x in self.named else n) for x, n in zip(parents, table.shape)
                ]
                probs = g.data(f"{name} table", table, axes)[tuple(g[x] for x in parents)] if parents else table
                density = vmp.Categorical(probs)
            g.add(name, density, on, None if np.isnan(seen).all() else self._shaped(labels))

        with np.errstate(divide="ignore"):
            logs = np.log(table[tuple(self.grid[x] for x in (*parents, name))])
        self.prior.append((build, lambda _: logs))
        allowed = np.where(np.isnan(seen)[:, None] | (seen[:, None] == self.grid[name]), 0.0, -np.inf)
        self.evidence.append((lambda g, on: None, lambda _: allowed))

    def _potential(self, a, b):
        table = self.rng.normal(0, 0.25, (self.states[a], self.states[b]))
        self.prior.append(
            (
                lambda g, on: g.factor(f"tie {a} {b}", vmp.Potential(table, g[a], g[b]), on),
                lambda _: table[self.grid[a], self.grid[b]],
            )
        )

    def _sites(self):
        """A ring on a plate, by look-ups, each of whose sites is also tied to `d0`."""
        ring, pull = self.rng.normal(0, 0.25, (2, 2, 2))
        sites = [self.grid[f"site {i}"] for i in range(3)]

        def build(g, on):
            site, edge = g.plate("site", 3), g.plate("edge", 3)
            spin = g.add("spin", vmp.Bernoulli(0.4), (site, *on))
            ends = (spin[g.data(name, x, edge)] for name, x in (("from", [0, 1, 2]), ("to", [1, 2, 0])))
            g.factor("ring", vmp.Potential(ring, *ends), (edge, *on))
            g.factor("pull", vmp.Potential(pull, spin, g["d0"]), (site, *on))

        self.prior.append((build, lambda _: np.log([0.6, 0.4])[sites[0]]))
        each = [np.log([0.6, 0.4])[x] for x in sites[1:]] + [pull[x, self.grid["d0"]] for x in sites]
        each += [ring[x, y] for x, y in zip(sites, np.roll(sites, -1, 0))]
        self.prior += [(lambda g, on: None, lambda _, logs=logs: logs) for logs in each]

    def _logic(self):
        formula = [lambda a, b, c: a | b | c, lambda a, b, c: ~(a & b & c)][self.rng.integers(2)]
        names = "d0", "d2", "d3"

        def build(g, on):
            g.constrain("rule", formula(*(g[x] == (NAMES[1] if x in self.named else 1) for x in names)), on)

        logs = np.where(formula(*(self.grid[x] == 1 for x in names)), 0.0, -np.inf)
        self.evidence.append((build, lambda _: logs))

    def _by(self, g, name, values, parent):
        labels = NAMES[: len(values)] if parent in self.named else len(values)
        return g.data(name, values, g.plate(f"{name} by", labels))[g[parent]]

    def _leaf(self, name, seen, density, logpdf):
        def weigh(value):
            return np.where(np.isnan(seen)[:, None], 0.0, logpdf(np.nan_to_num(seen)[:, None], value))

        self.seen[name] = seen
        self.evidence.append((lambda g, on: g.add(name, density(g), on, self._shaped(seen)), weigh))

    def _child(self):
        a, b = self.rng.normal(0, 0.6, 2), self.rng.normal(0, 0.6, self.states["d3"])
        self.shift, is_learned = a[self.grid["d1"]] + b[self.grid["d3"]], self.learned == "mean"
        self._leaf(
            "y",
            self._observations(self.rng.normal(1, 1, self.cases), 0.8),
            lambda g: vmp.Normal(
                self._by(g, "a", a, "d1") + self._by(g, "b", b, "d3") + (g["mean"] if is_learned else 1), sd=1
            ),
            lambda y, value: stats.norm.logpdf(y, self.shift + (value if is_learned else 1)),
        )

    def _count(self):
        rates = self.rng.uniform(1, 3, self.states["d2"])
        self._leaf(
            "n",
            self._observations(self.rng.poisson(2, self.cases), 0.8),
            lambda g: vmp.Poisson(self._by(g, "rates", rates, "d2")),
            lambda n, _: stats.poisson.logpmf(n, rates[self.grid["d2"]]),
        )

    def _chance(self):
        """Of a report in each state of `d1`: the learned one, or 0.3."""

        def density(g):
            return vmp.Bernoulli(g["chance"][g["d1"]])

        self._leaf(
            "report",
            self._observations(self.rng.integers(2, size=self.cases), 0.9),
            density,
            lambda x, value: stats.bernoulli.logpmf(x, np.where(self.grid["d1"], value, 0.3)),
        )

    def graph(self):
        g, counts = vmp.FactorGraph(), self.counts if "counts" in self.features else None
        on = (g.plate("case", CASES, counts=counts),) if "cases" in self.features else ()
        if self.learned == "chance":
            labels = NAMES[:2] if "d1" in self.named else 2
            g.add("chance", GRIDS["chance"][0], g.plate("side", labels), [0.3, np.nan])
        elif self.learned:
            g.add(self.learned, GRIDS[self.learned][0])
        for build, _ in self.prior + self.evidence:
            build(g, on)
        return g

    # The oracle

    def _logs(self, value):
        prior = sum(weigh(value) for _, weigh in self.prior)
        prior = prior - special.logsumexp(prior) * (self.learned == "coupling")
        return prior + sum(weigh(value) for _, weigh in self.evidence)

    def factors(self, case):
        """Each step's scope and log table in one case, if nothing is learned."""
        shape = [x.max() + 1 for x in self.grid.values()]
        for _, weigh in self.prior + self.evidence:
            table = np.broadcast_to(weigh(None), (self.cases, np.prod(shape)))[case].reshape(shape)
            scope = [axis for axis in range(len(shape)) if (table != table.take([0], axis)).any()] or [0]
            yield scope, table[tuple(slice(None) if axis in scope else 0 for axis in range(len(shape)))]

    def posterior(self):
        """Each variable's mean and sd, the log evidence, and each case's probabilities of the joint states."""
        _, points, weights = GRIDS[self.learned] if self.learned else (None, [0.0], [0.0])
        logs = np.array([self._logs(x) for x in points])
        totals = special.log_softmax(weights) + special.logsumexp(logs, -1) @ self.counts
        weights = special.softmax(totals)
        joint = np.tensordot(weights, special.softmax(logs, -1), 1)
        found = {name: self._shaped(joint @ np.eye(states)[self.grid[name]]) for name, states in self.states.items()}
        if "sites" in self.features:
            found["spin"] = np.array([self._shaped(joint @ np.eye(2)[self.grid[f"site {i}"]]) for i in range(3)])
        mean = weights @ points
        known = stats.beta.logpdf(0.3, 12, 6) * (self.learned == "chance")
        return found, (mean, np.sqrt(weights @ (points - mean) ** 2)), special.logsumexp(totals) + known, joint
