"""Seeded small discrete models, each built twice: as a graph, and as one table over all its joint states."""

import numpy as np
from scipy import stats
from scipy.special import logsumexp

import vmp


def log(values):
    with np.errstate(divide="ignore"):
        return np.log(values)


class World:
    """`axes[name]` numbers the axes of the table that a variable's elements have. Seen elements have one too."""

    def __init__(self, seed):
        self.rng, self.g = np.random.default_rng(seed), vmp.FactorGraph()
        self.axes, self.states, self.factors = {}, [], []

    def number(self, name, states, shape=(), observed=None):
        self.axes[name] = len(self.states) + np.arange(np.prod(shape, dtype=int)).reshape(shape)
        self.states += [states] * self.axes[name].size
        self.g.plate(f"{name} states", states)
        for axis, state in zip(self.axes[name].ravel(), () if observed is None else np.ravel(observed)):
            if not np.isnan(state):
                self.note(log(np.eye(states)[int(state)]), axis)

    def note(self, logs, *axes):
        """A factor at each point of the broadcast `axes`."""
        self.factors += [(logs, point) for point in np.broadcast(*axes)]

    def probabilities(self, *shape):
        table = self.rng.gamma(1.0, size=shape) * (self.rng.random(shape) > 0.25)
        table[..., 0] += ~table.any(-1)
        return table / table.sum(-1, keepdims=True)

    def count(self, name):
        return self.states[self.axes[name].flat[0]]

    def tabled(self, name, table, parents, references=None):
        if not parents:
            return vmp.Categorical(table)
        data = self.g.data(f"{name} table", table, [f"{parent} states" for parent in parents])
        return vmp.Categorical(data[tuple(references or (self.g[parent] for parent in parents))])

    def node(self, name, states, parents=(), plates=(), seen=0.0):
        shape = tuple(map(len, plates))
        observed = np.where(self.rng.random(shape) < seen, self.rng.integers(states, size=shape), np.nan)
        self.number(name, states, shape, observed)
        table = self.probabilities(*map(self.count, parents), states)
        self.g.add(name, self.tabled(name, table, parents), plates, None if np.isnan(observed).all() else observed)
        self.note(log(table), *(self.axes[parent] for parent in parents), self.axes[name])

    def chain(self, name, states, time, inputs=(), plates=(), observed=None):
        self.number(name, states, tuple(map(len, (*plates, time))), observed)
        first, table = self.probabilities(states), self.probabilities(*map(self.count, (*inputs, name)), states)

        def step(previous):
            return self.tabled(name, table, (*inputs, name), (*(self.g[x] for x in inputs), previous))

        self.g.chain(name, vmp.Categorical(first), step, time, plates, observed)
        own = self.axes[name]
        for t in range(len(time)):
            if t in time.starts:
                self.note(log(first), own[..., t])
            else:
                self.note(log(table), *(self.axes[x][..., t] for x in inputs), own[..., t - 1], own[..., t])

    def solve(self):
        grid, self.logs = np.indices(self.states, sparse=True), np.zeros(self.states)
        for logs, axes in self.factors:
            self.logs += logs[tuple(grid[axis] for axis in axes)]
        self.evidence = logsumexp(self.logs)
        return self

    def joint(self, *axes):
        return np.einsum(np.exp(self.logs - self.evidence), range(len(self.states)), axes)

    def marginal(self, name):
        return np.reshape([self.joint(int(axis)) for axis in self.axes[name].flat], (*self.axes[name].shape, -1))

    def log_joint(self, states):
        """Of states (..., *plates) by name, with the other variables summed out."""
        given = {int(self.axes[x][at]): states[x][..., *at] for x in states for at in np.ndindex(self.axes[x].shape)}
        return log(self.joint(*given)[tuple(given.values())]) + self.evidence


def network(w):
    for i in range(7):
        parents = [f"x{j}" for j in w.rng.permutation(i)[: w.rng.integers(1, 4)]]
        w.node(f"x{i}", int(w.rng.integers(2, 4)), parents, seen=0.3 * (i > 1))


def cases(w):
    """A network for each row, with its own pattern of evidence, and at times a variable that all rows share."""
    row, shared = w.g.plate("row", 3), ["season"] * w.rng.integers(2)
    for name in shared:
        w.node(name, 2)
    w.node("a", 2, shared, [row])
    w.node("b", 2, ["a"], [row], seen=0.4)
    w.node("c", 3, ["a", "b"], [row], seen=0.3)
    w.node("d", 2, ["c", "a"], [row], seen=0.7)


def field(w):
    """Pairs and triples of sites through look-ups, of which some name one site twice."""
    site = w.g.plate("site", 8)
    w.number("s", 3, (8,))
    s = w.g.variable("s", vmp.families.Categorical(3), site)
    for order, count in [(1, 8), (2, 9), (3, 2)]:
        plate, ends = w.g.plate(f"set {order}", count), w.rng.integers(8, size=(order, count))
        tables = log(w.probabilities(count, *[3] * order))
        read = [s[w.g.data(f"end {order} {i}", x, plate)] for i, x in enumerate(ends)]
        w.g.factor(f"potential {order}", vmp.Potential(w.g.data(f"tables {order}", tables, plate), *read), plate)
        for table, sites in zip(tables, ends.T):
            w.note(table, *w.axes["s"][sites])


def loop(w):
    """Like nodes added one at a time, which are folded onto hidden plates."""
    spins = [w.g.variable(f"s{i}", vmp.families.Categorical(2)) for i in range(12)]
    for i, spin in enumerate(spins):
        w.number(spin.name, 2)
        w.g.factor(f"field {i}", vmp.Potential(table := w.rng.normal(size=2), spin))
        w.note(table, i)
    for e, ends in enumerate([*((i, (i + 1) % 12) for i in range(12)), *w.rng.permutation(12).reshape(6, 2)[:4]]):
        w.g.factor(f"edge {e}", vmp.Potential(table := log(w.probabilities(2, 2)), *(spins[i] for i in ends)))
        w.note(table, *ends)


def controlled(w):
    """An action at each step of two sequences, and some steps seen."""
    time = w.g.plate("time", 4, lengths=[3, 1])
    w.node("action", 2, plates=[time])
    w.chain("place", 3, time, ["action"], observed=[np.nan, np.nan, w.rng.integers(3), np.nan])
    w.node("sensor", 2, ["place"], [time], seen=0.8)


def factorial(w):
    """Chains on a plate, whose levels add up in a Gaussian signal."""
    time, source = w.g.plate("time", 4), w.g.plate("source", 3)
    w.chain("on", 2, time, plates=[source])
    levels, y = w.rng.normal(size=3), w.rng.normal(size=4)
    mean = vmp.sum(w.g.data("level", levels, source) * w.g.data("off on", [0, 1], "on states")[w.g["on"]], over=source)
    w.g.add("y", vmp.Normal(mean, sd=0.7), time, y)
    for t in range(4):
        w.note(stats.norm.logpdf(y[t], np.tensordot(levels, np.indices((2, 2, 2)), 1), 0.7), *w.axes["on"][:, t])


def pointer(w):
    """A latent index into a latent plate, and a Bernoulli vector under a gate."""
    site = w.g.plate("site", 3)
    w.node("value", 2, plates=[site], seen=0.2)
    w.node("which", 3)
    w.number("bits", 2, (2,))
    p = w.rng.random((2, 2))
    chosen = w.g.data("p", p, "value states")[w.g["value"][w.g["which"]]]
    y, bits = w.rng.poisson(3, 2), w.g.add("bits", vmp.Bernoulli(chosen))
    w.g.add("y", vmp.Poisson(w.g.data("rates", [1.0, 4.0], "bits states")[bits[..., 0]]), observed=y[0])
    w.note(stats.poisson.logpmf(y[0], [1.0, 4.0]), w.axes["bits"][0])
    values = np.indices((2, 2, 2))
    for i in range(2):
        table = np.stack([1 - p[values, i], p[values, i]], -1)
        w.note(log(table), w.axes["which"], *w.axes["value"], w.axes["bits"][i])


FORMS = [network, cases, field, loop, controlled, factorial, pointer]


def world(seed, possible=True):
    """The forms take turns. The first one drawn whose data is `possible`, or is not."""
    for attempt in range(300):
        FORMS[seed % len(FORMS)](w := World([seed, attempt]))
        if np.isfinite(w.solve().evidence) == possible:
            return w
    raise AssertionError("no such world")
