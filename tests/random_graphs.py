"""Seeded random models, each with a log density written in SciPy that shares no code with the library.

    model = RandomModel(seed)
    fit = vmp.infer(model.graph())
    estimate, error = model.monte_carlo_elbo(fit)

The oracle holds every array as (samples, *SIZES, *value), with length 1 along a plate that it lacks.
"""

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import vmp

SIZES = {"row": 9, "column": 2, "group": 4, "component": 3, "side": 2, "term": 2}
LEAD = 1 + len(SIZES)
TRIALS = 4


def _matrices(rng, size):
    roots = rng.normal(size=(*size, 2, 3))
    return roots @ roots.mT / 3 + 0.5 * np.eye(2)


DRAW = {
    "real": lambda rng, size: rng.normal(0.4, 1.2, size),
    "vector": lambda rng, size: rng.normal(0.4, 1.2, (*size, 2)),
    "positive": lambda rng, size: rng.uniform(0.6, 2.4, size),
    "shape": lambda rng, size: rng.uniform(2.2, 5.0, size),
    "concentration": lambda rng, size: rng.uniform(1.2, 3.0, (*size, 3)),
    "matrix": _matrices,
    "probability": lambda rng, size: rng.uniform(0.15, 0.85, size),
    "simplex": lambda rng, size: rng.dirichlet([4.0] * 3, size),
    "state": lambda rng, size: rng.integers(3, size=size),
    "bit": lambda rng, size: rng.integers(2, size=size),
    "count": lambda rng, size: rng.integers(TRIALS + 1, size=size),
    "tally": lambda rng, size: rng.multinomial(TRIALS, [1 / 3] * 3, size),
    "table": lambda rng, size: rng.normal(0.2, 0.8, (*size, 3, 2)),
    "nothing": lambda rng, size: np.zeros(size),
}
STATES = {"state": 3, "bit": 2}


def _normal(x, mean, precision):
    return stats.norm.logpdf(x, mean, precision**-0.5)


def _multivariate_normal(x, mean, precision):
    root = np.linalg.cholesky(precision)
    white = np.einsum("...i,...ij->...j", x - mean, root)
    return (stats.norm.logpdf(white) + np.log(np.diagonal(root, axis1=-2, axis2=-1))).sum(-1)


def _wishart(x, df, scale):
    trace = (np.linalg.inv(scale) * x).sum((-2, -1))
    normalizer = df * np.log(2) + 0.5 * df * np.linalg.slogdet(scale)[1] + special.multigammaln(df / 2, 2)
    return 0.5 * ((df - 3) * np.linalg.slogdet(x)[1] - trace) - normalizer


def _fractions(x, a, b):
    """The density of three weights whose two breaks are Beta(a, b)."""
    left = np.stack([np.ones_like(x[..., 0]), x[..., 1] + x[..., 2]], -1)
    return (stats.beta.logpdf(x[..., :2] / left, a, b) - np.log(left)).sum(-1)


def _dirichlet(x, concentration):
    a = concentration
    return _fractions(x, a[..., :2], np.stack([a[..., 1] + a[..., 2], a[..., 2]], -1))


def _categorical(x, probs):
    return np.log(np.take_along_axis(probs, x[..., None].astype(int), -1)[..., 0])


def _multinomial(x, probs):
    return special.gammaln(TRIALS + 1) + (special.xlogy(x, probs) - special.gammaln(x + 1)).sum(-1)


def _potential(_, table, state, bit):
    return (table * (state[..., None] == np.arange(3))[..., None] * (bit[..., None] == [0, 1])[..., None, :]).sum(
        (-2, -1)
    )


def _sech(mean, scale):
    return np.log(scale) - np.logaddexp(0.7 * (mean - 0.3), -0.7 * (mean - 0.3)) - 0.4 * scale


def _black_box(mean, scale, plates):
    """The function gets each input on that input's own plates, and must align them itself."""

    def log_density(*arrays):
        inputs = []
        for array, argument in zip(arrays, (mean, scale)):
            own = [plate.name for plate in getattr(argument, "plates", ())]
            array = array.transpose(0, *(1 + own.index(plate) for plate in plates if plate in own))
            inputs.append(np.expand_dims(array, [1 + i for i, plate in enumerate(plates) if plate not in own]))
        return _sech(*inputs)

    log_density.__name__ = "<lambda>"  # so that a saved fit asks for it by its factor's name
    return vmp.BlackBox(log_density, mean, scale)


class Law(NamedTuple):
    """A distribution over a kind of value. An argument's kind that starts with "!" is always known.

    An undirected factor has the kind "nothing". If it is a `bound`, the ELBO may lie below its expected log.
    """

    kind: str
    arguments: tuple[str, ...]
    build: Callable
    logpdf: Callable
    bound: bool = False


LAWS = {
    "Normal": Law("real", ("real", "positive"), lambda m, t: vmp.Normal(m, precision=t), _normal),
    "Normal vector": Law(
        "vector",
        ("vector", "positive"),
        lambda m, t: vmp.Normal(m, precision=t),
        lambda x, m, t: _normal(x, m, t[..., None]),
    ),
    "MultivariateNormal": Law(
        "vector", ("vector", "matrix"), lambda m, t: vmp.MultivariateNormal(m, precision=t), _multivariate_normal
    ),
    "Gamma": Law(
        "positive",
        ("!shape", "positive"),
        lambda a, b: vmp.Gamma(a, rate=b),
        lambda x, a, b: stats.gamma.logpdf(x, a, scale=1 / b),
    ),
    "Exponential": Law("positive", ("positive",), vmp.Exponential, lambda x, b: stats.expon.logpdf(x, scale=1 / b)),
    "Wishart": Law("matrix", ("!shape", "!matrix"), vmp.Wishart, _wishart),
    "Beta": Law("probability", ("!shape", "!shape"), vmp.Beta, stats.beta.logpdf),
    "Dirichlet": Law("simplex", ("!concentration",), vmp.Dirichlet, _dirichlet),
    "StickBreaking": Law(
        "simplex", ("!shape",), lambda c: vmp.StickBreaking(c, 3), lambda x, c: _fractions(x, 1, c[..., None])
    ),
    "Bernoulli": Law("bit", ("probability",), vmp.Bernoulli, stats.bernoulli.logpmf),
    "Categorical": Law("state", ("simplex",), vmp.Categorical, _categorical),
    "Binomial": Law(
        "count", ("probability",), lambda p: vmp.Binomial(TRIALS, p), lambda x, p: stats.binom.logpmf(x, TRIALS, p)
    ),
    "Multinomial": Law("tally", ("simplex",), lambda p: vmp.Multinomial(TRIALS, p), _multinomial),
    "Poisson": Law("count", ("positive",), vmp.Poisson, stats.poisson.logpmf),
}
_LOGITS = np.array([[0.5, -0.3], [-0.4, 0.1], [0.2, 0.6]])
_WEIGHTS = np.array([2.5, 3.0, 4.5])
LINKS = {
    "StudentT": Law(
        "real",
        ("real", "positive"),
        lambda m, t: vmp.StudentT(4.5, m, precision=t),
        lambda x, m, t: stats.t.logpdf(x, 4.5, m, t**-0.5),
        bound=True,
    ),
    "StudentT df": Law(
        "real",
        ("real", "positive"),
        lambda m, df: vmp.StudentT(3 + df, m, scale=0.8),
        lambda x, m, df: stats.t.logpdf(x, 3 + df, m, 0.8),
        bound=True,
    ),
    "Normal log sd": Law(
        "real",
        ("real", "real"),
        lambda m, s: vmp.Normal(m, sd=vmp.exp(0.2 * s)),
        lambda x, m, s: stats.norm.logpdf(x, m, np.exp(0.2 * s)),
    ),
    "NegativeBinomial": Law(
        "count",
        ("real", "positive"),
        lambda m, r: vmp.NegativeBinomial(1.5 * vmp.exp(0.4 * m), dispersion=r),
        lambda x, m, r: stats.nbinom.logpmf(x, r, r / (r + 1.5 * np.exp(0.4 * m))),
    ),
    "Poisson log": Law(
        "count",
        ("real", "positive"),
        lambda m, t: vmp.Poisson(t * vmp.exp(0.4 * m)),
        lambda x, m, t: stats.poisson.logpmf(x, t * np.exp(0.4 * m)),
    ),
    "Poisson sum": Law(
        "count",
        ("positive", "positive"),
        lambda a, b: vmp.Poisson(a + b),
        lambda x, a, b: stats.poisson.logpmf(x, a + b),
        bound=True,
    ),
    "Bernoulli logit": Law(
        "bit", ("real",), lambda m: vmp.Bernoulli(logits=m), lambda x, m: special.log_expit((2 * x - 1) * m)
    ),
    "Bernoulli probit": Law(
        "bit", ("real",), lambda m: vmp.Bernoulli(probits=m), lambda x, m: stats.norm.logcdf((2 * x - 1) * m)
    ),
    "Binomial logit": Law(
        "count",
        ("real",),
        lambda m: vmp.Binomial(TRIALS, logits=m),
        lambda x, m: stats.binom.logpmf(x, TRIALS, special.expit(m)),
    ),
    "Categorical logit": Law(
        "state",
        ("vector",),
        lambda v: vmp.Categorical(logits=_LOGITS @ v),
        lambda x, v: _categorical(x, special.softmax(v @ _LOGITS.T, -1)),
        bound=True,
    ),
    "Multinomial logit": Law(
        "tally",
        ("vector",),
        lambda v: vmp.Multinomial(TRIALS, logits=_LOGITS @ v),
        lambda x, v: _multinomial(x, special.softmax(v @ _LOGITS.T, -1)),
        bound=True,
    ),
    "Gamma shape": Law(
        "positive",
        ("positive", "positive"),
        lambda a, b: vmp.Gamma(1.5 + a, rate=b),
        lambda x, a, b: stats.gamma.logpdf(x, 1.5 + a, scale=1 / b),
    ),
    "Beta shape": Law(
        "probability", ("positive",), lambda a: vmp.Beta(1.5 + a, 2.5), lambda x, a: stats.beta.logpdf(x, 1.5 + a, 2.5)
    ),
    "Dirichlet shape": Law(
        "simplex",
        ("positive",),
        lambda a: vmp.Dirichlet(1.2 + a * _WEIGHTS),
        lambda x, a: _dirichlet(x, 1.2 + a[..., None] * _WEIGHTS),
    ),
    "StickBreaking rate": Law(
        "simplex", ("positive",), lambda c: vmp.StickBreaking(3 * c, 3), lambda x, c: _fractions(x, 1, 3 * c[..., None])
    ),
    "Potential": Law("nothing", ("!table", "state", "bit"), vmp.Potential, _potential),
    "BlackBox": Law("nothing", ("real", "positive"), _black_box, lambda _, m, t: _sech(m, t)),
}

_CUTS = np.array([-np.inf, -0.4, 0.7, np.inf])


def _censored(x, frozen, limit):
    return np.where(x >= limit, frozen.logsf(limit), frozen.logpdf(x))


def _ordinal(x, mean, cdf):
    return np.log(cdf(_CUTS[x.astype(int) + 1] - mean) - cdf(_CUTS[x.astype(int)] - mean))


# Those of which a variable must be observed, and priors of spreads
SEEN = {
    "Weibull": Law(
        "positive",
        ("real", "!positive"),
        lambda m, k: vmp.Weibull(k, scale=vmp.exp(0.3 * m)),
        lambda x, m, k: stats.weibull_min.logpdf(x, k, scale=np.exp(0.3 * m)),
    ),
    "Beta logit": Law(
        "probability",
        ("real", "positive"),
        lambda m, t: vmp.Beta(logits=0.5 * m, precision=4 * t),
        lambda x, m, t: stats.beta.logpdf(x, 4 * t * special.expit(0.5 * m), 4 * t * special.expit(-0.5 * m)),
    ),
    "ZeroInflated": Law(
        "count",
        ("real", "real"),
        lambda m, z: vmp.ZeroInflated(vmp.Poisson(vmp.exp(0.4 * m)), logits=z),
        lambda x, m, z: (
            np.logaddexp(np.where(x == 0, z, -np.inf), stats.poisson.logpmf(x, np.exp(0.4 * m))) + special.log_expit(-z)
        ),
    ),
    "Truncated": Law(
        "real",
        ("real", "positive"),
        lambda m, t: vmp.Truncated(vmp.Normal(m, precision=t), lower=-5.0),
        lambda x, m, t: _normal(x, m, t) - stats.norm.logsf(-5, m, t**-0.5),
    ),
    "Censored": Law(
        "real",
        ("real", "positive"),
        lambda m, t: vmp.Censored(vmp.Normal(m, precision=t), upper=1.0),
        lambda x, m, t: _censored(x, stats.norm(m, t**-0.5), 1.0),
    ),
    "Ordinal": Law(
        "state",
        ("real",),
        lambda m: vmp.Ordinal(logits=m, cutpoints=_CUTS[1:3]),
        lambda x, m: _ordinal(x, m, special.expit),
    ),
    "LogNormal": Law(
        "positive",
        ("real", "positive"),
        lambda m, s: vmp.LogNormal(m, sd=s),
        lambda x, m, s: stats.lognorm.logpdf(x, s, scale=np.exp(m)),
    ),
}
SPREADS = {
    "HalfNormal": Law("positive", ("!positive",), vmp.HalfNormal, lambda x, s: stats.halfnorm.logpdf(x, scale=s)),
    "Normal sd": Law("real", ("real", "positive"), lambda m, s: vmp.Normal(m, sd=s), stats.norm.logpdf),
}


class Argument(NamedTuple):
    """`expression` takes a function from names to nodes; `value` takes the oracle's arrays by name."""

    plates: frozenset
    expression: Callable
    value: Callable


@dataclass
class Node:
    """Data if it has no law. `values` is (*plates, *value), with NaN where missing; None if latent."""

    name: str
    kind: str
    plates: tuple
    values: np.ndarray | None
    law: Law | None = None
    arguments: tuple = ()
    has_children: bool = False

    @property
    def free(self):
        """The entries that have a q."""
        if self.values is None:
            return np.ones(np.shape(DRAW[self.kind](np.random.default_rng(0), _sizes(self.plates))), bool)
        missing = np.isnan(self.values)
        if self.has_children:
            return missing
        if self.law is LAWS["MultivariateNormal"]:
            return missing & ~missing.all(-1, keepdims=True)
        return np.zeros_like(missing)

    def spread(self, array):
        """(samples, *plates, ...) in the oracle's layout."""
        order = [1 + self.plates.index(plate) for plate in SIZES if plate in self.plates]
        array = array.transpose([0, *order, *range(1 + len(order), array.ndim)])
        return np.expand_dims(array, [1 + i for i, plate in enumerate(SIZES) if plate not in self.plates])


def _sizes(plates):
    return tuple(SIZES[plate] for plate in plates)


def _axis(plate):
    return 1 + list(SIZES).index(plate)


def _padded(array, like):
    return array.reshape(array.shape + (1,) * (like.ndim - array.ndim))


def _combined(combine, a, b, numbers=None):
    def value(values):
        x, y = a.value(values), b.value(values)
        return (numbers or combine)(_padded(x, y), _padded(y, x))

    return Argument(a.plates | b.plates, lambda nodes: combine(a.expression(nodes), b.expression(nodes)), value)


def _indexed(inner, plate, index):
    def expression(nodes):
        table = inner.expression(nodes)
        return table[tuple(index.expression(nodes) if p.name == plate else slice(None) for p in table.plates)]

    def value(values):
        table = inner.value(values)
        return np.take_along_axis(table, _padded(index.value(values), table).astype(int), _axis(plate))

    return Argument(inner.plates - {plate} | index.plates, expression, value)


class RandomModel:
    """A valid conjugate model with sums, products, gates, look-ups, missing values and perhaps counts.

    `latent` limits the kinds of value that may be unknown, and `law` names the first likelihood.
    With `linear`, no product holds two unknowns. With `counts`, each row stands for up to that many copies.
    """

    laws = LAWS  # with `LINKS` too, two indices of one variable may also meet

    def __init__(self, seed, latent=tuple(DRAW), law=None, linear=False, missing=True, counts=0):
        self.rng, self.latent, self.linear, self.missing = np.random.default_rng(seed), latent, linear, missing
        self.nodes: dict[str, Node] = {}
        self.counts = self.rng.integers(1, counts + 1, SIZES["row"]) if counts else None
        while not self.unknown:
            names = list(self.laws)
            for name in [law or self._pick(names), *([self._pick(names)] if self._flip(0.4) else [])]:
                self._variable(
                    (self.laws | SEEN)[name], {"row", "column"} if self._flip(0.3) else {"row"}, 2, observed=True
                )

    @property
    def unknown(self):
        """The variables that have a q, parents first."""
        return [node for node in self.nodes.values() if node.law and node.free.any()]

    # Generating

    def _flip(self, probability):
        return self.rng.random() < probability

    def _pick(self, options):
        return options[self.rng.integers(len(options))]

    def _ordered(self, plates):
        return tuple(str(plate) for plate in self.rng.permutation(sorted(plates)))

    def _some(self, plates):
        return {plate for plate in sorted(plates) if self._flip(0.4)}

    def _add(self, kind, plates, values, law=None, arguments=()):
        node = Node(f"{kind}{len(self.nodes)}", kind, plates, values, law, arguments)
        self.nodes[node.name] = node
        return node

    def _read(self, node):
        node.has_children = True
        return Argument(frozenset(node.plates), lambda nodes: nodes(node.name), lambda values: values[node.name])

    def _variable(self, law, plates, depth, observed):
        used = {"plates": frozenset(plates), "names": set()}
        needs = [set(plates) if law.build is _black_box else set(), set(), set()]  # it returns a value for each element
        arguments = tuple(self._argument(kind, plates, need, depth, used) for kind, need in zip(law.arguments, needs))
        plates, values = self._ordered(plates), None
        if observed:
            values = np.array(DRAW[law.kind](self.rng, _sizes(plates)), float)
            if self.missing and law.kind != "nothing" and self._flip(0.5) and (law.kind in self.latent or depth == 2):
                by_coordinate = law.kind == "vector" and law.kind in self.latent
                values[self.rng.random(values.shape if by_coordinate else _sizes(plates)) < 0.3] = np.nan
        return self._add(law.kind, plates, values, law, arguments)

    def _known(self, kind, plates):
        if plates or self._flip(0.2):
            plates = self._ordered(plates)
            return self._read(self._add(kind, plates, np.asarray(DRAW[kind](self.rng, _sizes(plates)))))
        value = np.asarray(DRAW[kind](self.rng, ()))
        return Argument(frozenset(), lambda nodes: value, lambda values: value[(None,) * LEAD])

    def _parent(self, kind, plates, needed, depth, used):
        """A variable, old or new. Only a gate on the factor's own plates may appear twice in one factor."""
        old = [
            node
            for node in self.nodes.values()
            if node.law and node.kind == kind and needed <= set(node.plates) <= plates
            if node.name not in used["names"] or (kind in STATES and set(node.plates) <= used["plates"])
        ]
        if old and self._flip(0.7):
            node = self._pick(old)
        else:
            law = self._pick([law for law in self.laws.values() if law.kind == kind])
            own = needed | self._some(plates) | ({"row"} & plates if kind in STATES else set())
            node = self._variable(law, own, depth - 1, observed=bool(own) and self._flip(0.2))
        used["names"].add(node.name)
        return self._read(node)

    def _labels(self, plate, plates):
        plates = self._ordered(plates)
        return self._add("label", plates, np.asarray(self.rng.integers(SIZES[plate], size=_sizes(plates))))

    def _argument(self, kind, plates, needed, depth, used, steps=2):
        """An argument that lies on all of the plates `needed`, and on no more than `plates`."""

        def inner(kind, needed=needed, extra=frozenset(), known=False):
            kind = "!" + kind if known else kind
            return self._argument(kind, plates | extra, needed | extra, depth, used, steps - 1)

        known, plain = kind.startswith("!") or kind not in self.latent, kind.lstrip("!")
        way = self._pick(["gate", "gate", "look-up", "arithmetic", "arithmetic", "leaf"]) if steps and depth else "leaf"
        gate, plate = self._pick([("state", "component"), ("bit", "side")])
        if way == "gate" and gate in self.latent and plate not in plates:
            chosen = inner(kind, extra={plate})
            if "group" not in plates and "row" in plates and self._flip(0.2):
                index = self._parent(gate, {"group"}, {"group"}, depth, used | {"plates": frozenset()})
                return _indexed(chosen, plate, _indexed(index, "group", self._read(self._labels("group", {"row"}))))
            first = _indexed(chosen, plate, self._parent(gate, plates, set(), depth, used))
            if self.laws is not LAWS and kind == "real" and steps == 1 and self._flip(0.5):
                other = self._read(self._labels(plate, self._some(plates)))
                other = self._parent(gate, plates, set(), depth, used) if self._flip(0.5) else other
                return _combined(operator.add, first, _indexed(chosen, plate, other))
            return first
        if way == "look-up" and plates and "group" not in plates:
            chosen, labels = inner(kind, extra={"group"}), self._labels("group", self._some(plates) or plates)
            first = _indexed(chosen, "group", self._read(labels))
            if kind == "real" and steps == 1 and self._flip(0.5):
                apart = self.rng.integers(1, 4) if self.laws is LAWS else self.rng.integers(3, size=labels.values.shape)
                others = self._add("label", labels.plates, (labels.values + apart) % 4)
                return _combined(operator.sub, first, _indexed(chosen, "group", self._read(others)))
            return first
        if way == "arithmetic" and kind in ("real", "vector", "positive", "matrix"):
            return self._arithmetic(kind, plates, inner)
        if known or (kind not in STATES and (depth == 0 or self._flip(0.15))):
            return self._known(plain, needed | self._some(plates))
        return self._parent(kind, plates, needed, depth, used)

    def _arithmetic(self, kind, plates, inner):
        if kind in ("positive", "matrix"):
            return _combined(operator.mul, inner(kind), inner("positive", set(), known=self.linear))
        way = self._pick(["add", "subtract", "multiply", *(["dot", "sum", "pick"] if kind == "real" else [])])
        if way == "multiply":
            return _combined(operator.mul, inner(kind), inner("real", set(), known=self.linear))
        if way == "dot":
            vectors = inner("vector"), inner("vector", set(), known=self.linear)
            return _combined(operator.matmul, *vectors, lambda x, y: (x * y).sum(-1))
        if way == "pick":
            whole = inner("vector", extra=frozenset())
            return Argument(whole.plates, lambda n: whole.expression(n)[..., 1], lambda v: whole.value(v)[..., 1])
        if way == "sum" and "term" not in plates:
            terms = inner("real", extra={"term"})
            return Argument(
                terms.plates - {"term"},
                lambda nodes: vmp.sum(terms.expression(nodes), over="term"),
                lambda values: terms.value(values).sum(_axis("term"), keepdims=True),
            )
        return _combined(operator.add if way == "add" else operator.sub, inner(kind), inner(kind, set()))

    def names(self, node, loop=False):
        """The variables that hold an unknown's q in the graph."""
        if not loop or "row" not in node.plates:
            return {node.name: None}
        return {
            f"{node.name}[{row}]": row for row in self.rows() if node.free.take(row, node.plates.index("row")).any()
        }

    # Building

    def rows(self, repeat=False):
        """The model's row behind each row of the graph."""
        return np.repeat(np.arange(SIZES["row"]), self.counts if repeat else 1)

    def graph(self, loop=False, repeat=False):
        """With `loop`, row i has nodes of its own, named `name[i]`. With `repeat`, rows are copied, not counted."""
        g, rows = vmp.FactorGraph(), self.rows(repeat)
        for plate, size in SIZES.items():
            if plate != "row":
                g.plate(plate, size)
            elif not loop:
                g.plate(plate, len(rows), counts=None if repeat else self.counts)
        for node in self.nodes.values():
            for row in rows if loop and "row" in node.plates else [None]:
                self._build(g, node, row, rows)
        return g

    def _build(self, g, node, row, rows):
        def named(name):
            return f"{name}[{row}]" if row is not None and "row" in self.nodes[name].plates else name

        values, plates = node.values, [plate for plate in node.plates if row is None or plate != "row"]
        if values is not None and "row" in node.plates:
            values = values.take(rows if row is None else row, node.plates.index("row"))
        if node.law is None:
            g.data(named(node.name), values, plates)
            return
        arguments = [argument.expression(lambda name: g[named(name)]) for argument in node.arguments]
        if node.kind == "nothing":
            g.factor(named(node.name), node.law.build(*arguments, *[plates] * (node.law.build is _black_box)), plates)
        else:
            g.add(named(node.name), node.law.build(*arguments), plates, values)

    # The oracle

    def _total(self, node, array):
        """The sum over a node's plates and copies, for each sample."""
        if self.counts is not None and "row" in node.plates:
            array = array * _padded(self.counts[None], array)
        return array.reshape(len(array), -1).sum(1)

    def log_joint(self, draws, left_out=()):
        """(samples,), given (samples, *plates, *value) for each unknown variable."""
        values, total = {}, 0.0
        for node in (node for node in self.nodes.values() if node.name not in left_out):
            value = None if node.values is None else node.values[None]
            if node.law and value is not None:
                filler = DRAW[node.kind](np.random.default_rng(0), ())
                value = np.where(np.isnan(value), filler, value)
            if node.name in draws:
                value = draws[node.name] if value is None else np.where(node.free, draws[node.name], value)
            values[node.name] = node.spread(value)
            if node.law:
                logs = node.law.logpdf(values[node.name], *(argument.value(values) for argument in node.arguments))
                present = node.spread((node.free | (node.values is None or ~np.isnan(node.values)))[None])
                total = total + self._total(node, logs * present.all(tuple(range(logs.ndim, present.ndim))))
        return total

    def _log_q(self, node, marginal, draws):
        """(samples,); for a Gaussian, its expectation."""
        if node.kind in ("real", "vector"):
            free = node.free[..., None] if node.kind == "real" else node.free
            cov = np.reshape(marginal.var if node.kind == "real" else marginal.cov, free.shape + free.shape[-1:])
            cov = np.where(free[..., None] & free[..., None, :], 2 * np.pi * np.e * cov, np.eye(free.shape[-1]))
            return self._total(node, node.spread(-0.5 * np.linalg.slogdet(cov)[1][None]))
        if node.kind == "positive" and "shape" not in marginal.params:  # normalised by quadrature
            return self._total(node, node.spread(np.where(node.free, marginal.log_density(draws), 0.0)))
        params = {name: np.asarray(value)[None] for name, value in marginal.params.items()}
        logpdf = {
            "positive": LAWS["Gamma"].logpdf,
            "matrix": _wishart,
            "probability": stats.beta.logpdf,
            "simplex": _dirichlet if "concentration" in params else _fractions,
            "bit": stats.bernoulli.logpmf,
            "state": _categorical,
        }[node.kind]
        free = node.free.all(tuple(range(len(node.plates), node.free.ndim)))
        return self._total(node, node.spread(np.where(free, logpdf(draws, *params.values()), 0.0)))

    def monte_carlo_elbo(self, fit, samples=1000):
        """The ELBO of a fit of `graph()` from its draws, and the standard error of that.

        A joint that was chosen gives its own log q. A predicted variable's log q cancels its density.
        """
        fit = vmp.Fit(fit.resume())
        fit._uncorrected = "the ELBO is that of q itself."
        groups = [group for group in fit.graph.groups.joints if group.reason]
        predicted = {name for x in fit.approximation.choices if "predictive" in x.form for name in x.variables}
        fitted = [node for node in self.unknown if node.name not in predicted]
        alone = [node for node in fitted if not any(node.name in group.names for group in groups)]
        draws, log_q = {node.name: fit[node.name].sample(samples, seed=i) for i, node in enumerate(alone)}, 0.0
        for i, group in enumerate(groups):
            joint = dict(zip(group.variables, fit.sample(samples, list(group.names), seed=100 + i)))
            draws |= {variable.name: values for variable, values in joint.items()}
            qfactor, belief = fit.belief(group.variables[0])
            copied = qfactor.counts is not None  # one draw then stands for several
            log_q += -qfactor.entropy_of(belief) if copied else fit._posterior.log_density(group.variables[0], joint)
        left_out = {x.name for x in fit.graph.variables if fit.graph.groups.kind_of(x) == "predictive"}
        logs = self.log_joint(draws, left_out) - log_q - sum(self._log_q(x, fit[x.name], draws[x.name]) for x in alone)
        logs = np.broadcast_to(logs, samples)
        return logs.mean(), logs.std() / np.sqrt(samples)

    @property
    def coordinates(self):
        return sum(int(node.free.sum()) for node in self.unknown)

    def _log_joint_at(self, points):
        """At (samples, coordinates)."""
        draws, start = {}, 0
        for node in self.unknown:
            draws[node.name] = np.zeros((len(points), *node.free.shape))
            draws[node.name][:, node.free] = points[:, start : (start := start + node.free.sum())]
        return self.log_joint(draws)

    def log_evidence(self):
        """Exact: by enumeration if every unknown is discrete, or as a Gaussian integral if the model is `linear`."""
        if all(node.kind in STATES for node in self.unknown):
            states = [range(STATES[node.kind]) for node in self.unknown for _ in range(node.free.sum())]
            return special.logsumexp(self._log_joint_at(np.array(list(itertools.product(*states)))))
        size = self.coordinates
        steps = np.vstack([np.zeros(size), np.eye(size)])
        logs = self._log_joint_at((steps[:, None] + steps).reshape(-1, size)).reshape(size + 1, size + 1)
        precision = logs[0, 1:] + logs[1:, :1] - logs[1:, 1:] - logs[0, 0]
        slope = logs[0, 1:] - logs[0, 0] + 0.5 * np.diag(precision)
        volume = np.linalg.slogdet(precision / (2 * np.pi))[1]
        return logs[0, 0] + 0.5 * (slope @ np.linalg.solve(precision, slope) - volume)

    def starting_values(self, loop=False, repeat=False):
        """An `init` for `graph(loop, repeat)` that is the same q however the graph is built."""
        rng, init = np.random.default_rng(0), {}
        for node in self.unknown:
            value = np.asarray(DRAW[node.kind](rng, _sizes(node.plates)))
            for name, row in self.names(node, loop).items():
                rows = self.rows(repeat) if row is None else row
                init[name] = value.take(rows, node.plates.index("row")) if "row" in node.plates else value
        return init
