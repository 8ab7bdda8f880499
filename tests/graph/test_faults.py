"""Invalid models and data get the library's own errors, which name the node, and leave the graph usable."""

import contextlib
import os

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import vmp
import vmp.extend
from tests.random_graphs import DRAW, LAWS, LINKS

OWN_ERRORS = (vmp.ModelError, vmp.DataError, vmp.NumericalError)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::vmp.ConvergenceWarning")


@pytest.fixture
def g():
    """A variable of each kind, alone and on the plate "k", and some data."""
    return stocked()


def stocked():
    g = vmp.FactorGraph()
    row, k = g.plate("row", 4), g.plate("k", 3)
    for law in {law.kind: law for law in LAWS.values()}.values():
        g.add(law.kind, known(law))
        g.add(law.kind + "s", known(law), k)
    g.add("z", vmp.Categorical([0.2, 0.5, 0.3]), row)
    g.add("switch", vmp.Bernoulli(0.3), row)
    g.data("who", [0, 2, 1, 2], row)
    g.data("X", [[0.5, 1.5], [2.0, 0.3], [1.2, 0.7], [0.4, 0.9]], row)
    g.data("text", ["a", "b", "a", "c"], row)
    return g


def known(law):
    return law.build(*(DRAW[kind.lstrip("!")](np.random.default_rng(0), ()) for kind in law.arguments))


def rows(law):
    return np.array(DRAW[law.kind](np.random.default_rng(1), (4,)), float)


@contextlib.contextmanager
def refused(g, error, match):
    """The node "new" is refused, and its name can then be used."""
    before = list(g.nodes)
    with pytest.raises(error, match="'new'.*" + match):
        yield
    assert list(g.nodes) == before
    g.add("new", vmp.Normal(g["real"], sd=2), observed=0.5)
    assert np.isfinite(vmp.Engine(g).elbo())


OUTSIDE = {
    "positive": [-0.5],
    "probability": [0.0, 1.0, 1.2],
    "simplex": [[0.5, 0.3, 0.3], [0.6, 0.6, -0.2]],
    "matrix": [[[1.0, 0.5], [0.1, 1.0]], [[1.0, 2.0], [2.0, 1.0]]],
    "state": [3, -1, 0.5],
    "bit": [2, -1, 0.5],
    "count": [-1, 2.5],
    "tally": [[2, 2, 1], [5, -1, 0], [1.5, 1.5, 1]],
    "shape": [0.0, -2.0],
    "concentration": [[1.0, 0.0, 2.0]],
}


@pytest.mark.parametrize("name", LAWS)
def test_a_bad_observation_is_located(g, name):
    law = LAWS[name]
    extra = {"Binomial": [5], "Gamma": [0.0]}.get(name, [])
    for bad in [np.inf, -np.inf, *OUTSIDE.get(law.kind, []), *extra]:
        observed = rows(law)
        observed[2:] = bad
        with pytest.raises(vmp.DataError, match=r"'new'.* at position \(?2"):
            g.add("new", known(law), "row", observed)


@pytest.mark.parametrize("name", LAWS)
def test_observations_are_never_broadcast(g, name):
    values = rows(LAWS[name])
    for observed, plates in [(values[:, None], "row"), (values[0], "row"), (values, ()), (values[:1], "row")]:
        with pytest.raises(vmp.DataError, match="'new'.*shape"):
            g.add("new", known(LAWS[name]), plates, observed)


@pytest.mark.parametrize("name", LAWS)
def test_a_bad_parameter_is_refused_when_the_node_is_added(g, name):
    law, rng = LAWS[name], np.random.default_rng(0)
    kinds = [kind.lstrip("!") for kind in law.arguments]
    for position, kind in enumerate(kinds):
        good = [DRAW[kind](rng, ()) for kind in kinds]
        outside = [1.2, -0.1] if kind == "probability" else OUTSIDE.get(kind, [])
        for i, bad in enumerate([good[position] * np.nan, good[position] * np.inf, *outside]):
            forms = [bad]
            if np.isfinite(bad).all():
                table = g.data(f"table {position} {i}", [good[position], good[position], bad], "k")
                forms += [table[g["z"]], table[g["who"]]]
            for form in forms:
                with pytest.raises(vmp.ModelError, match="'new'"):
                    g.add("new", law.build(*good[:position], form, *good[position + 1 :]), "row")


MODEL_FAULTS = {
    "df must be over 1": lambda g: vmp.Wishart(0.9, np.eye(2)),
    "Gaussian variable 'real'.*Gamma": lambda g: vmp.Normal(0, precision=g["real"]),
    "Gaussian variable 'real'.*positive variables": lambda g: vmp.Normal(0, sd=g["real"]),
    "no closed form.*product of parents": lambda g: vmp.Normal(0, sd=g["positive"] + 1),
    "Wishart variable 'matrix'.*LKJ": lambda g: vmp.MultivariateNormal(0, sd=1, correlation=g["matrix"]),
    "not a correlation matrix": lambda g: vmp.MultivariateNormal(0, sd=1, correlation=2 * np.eye(2)),
    "Wishart variable 'matrix'.*precision=": lambda g: vmp.MultivariateNormal([0, 0], cov=g["matrix"]),
    "Gamma variable 'positive'.*Beta": lambda g: vmp.Bernoulli(g["positive"]),
    "Beta variable 'probability'.*Gaussian": lambda g: vmp.Normal(g["probability"], sd=2),
    "no closed form": lambda g: vmp.Normal(0, precision=g["positive"] + 1),
    "plate 'k', which is not in plates=": lambda g: vmp.Normal(g["reals"], sd=2),
    "2 states to choose among 3": lambda g: vmp.Normal(g["reals"][g["switch"]], sd=2),
    "cannot be an index": lambda g: vmp.Normal(g["reals"][g["real"]], sd=2),
    "another graph": lambda g: vmp.Normal(stocked()["real"], sd=2),
    "not a distribution": lambda g: vmp.Normal,
}


@pytest.mark.parametrize("message", MODEL_FAULTS)
def test_a_model_fault_gives_its_cause(g, message):
    with refused(g, vmp.ModelError, message):
        g.add("new", MODEL_FAULTS[message](g), "row")


@pytest.mark.parametrize("labels, message", [([1, 2, 3, 1], "3 at position 2"), (list("abab"), "'a' at position 0")])
def test_a_label_that_is_not_in_the_plate_is_located(g, labels, message):
    index = g.data("labels", labels, "row")
    with refused(g, vmp.DataError, f"'labels'.*{message}.*'k'"):
        g.add("new", vmp.Normal(g["reals"][index], sd=2), "row")


def nested(g):
    mean = g["real"]
    for _ in range(3000):
        mean = 0.9 * mean + 1
    return g.add("new", vmp.Normal(mean, sd=2))


BAD_CALLS = [
    lambda g: g["absent"],
    lambda g: g.factors_of("who"),
    lambda g: g["real"] == 1,
    lambda g: g.add("new", vmp.Normal(g["z"] == 1, sd=2)),
    lambda g: g["text"] != "a",
    lambda g: 0 < g["X"] < 1,
    lambda g: np.mean(g["vector"]),
    lambda g: np.cumsum(g["X"]),
    lambda g: g.add("new", vmp.Normal(vmp.expit(g["real"]), sd=2)),
    lambda g: g.add("new", vmp.Normal(np.maximum(0, g["real"]), sd=2)),
    lambda g: g.add("new", vmp.Normal(abs(g["real"]), sd=2)),
    lambda g: g.add("new", vmp.Normal(0, sd=np.log(g["positive"]))),
    lambda g: g.add("new", vmp.Gamma(np.log(g["positive"]), rate=2)),
    lambda g: g.define("real", g["real"] + 1),
    lambda g: g.define("new", stocked()["real"] + 1),
    lambda g: g.define("new", g["reals"][g["real"]]),
    lambda g: np.where(g["switch"], 1, 2),
    lambda g: g["reals"][((1, 2), (3,)),],
    lambda g: g.plate("new", g["who"]),
    lambda g: g.variable("new", vmp.families.Gaussian(3)),
    lambda g: g.variable("new", vmp.families.Categorical(0)),
    lambda g: g.add("new", vmp.Normal(10**400, sd=2)),
    lambda g: g.add("new", vmp.Normal(0, sd=2), "row", pd.Series([np.ones(2)] * 4)),
    lambda g: g.chain("new", vmp.Normal(0, sd=2), vmp.Normal(0, sd=2), "row"),
    lambda g: g.chain("new", vmp.Normal(0, sd=2), lambda: vmp.Normal(0, sd=2), "row"),
    lambda g: g.chain("new", vmp.Normal(0, sd=2), lambda previous: previous, "row"),
    lambda g: g.chain("new", vmp.Normal(0, sd=2), lambda previous: vmp.Normal(previous, sd=2), ()),
    lambda g: g.add("new", vmp.Normal(sum(g["real"] * i for i in range(400)), sd=2)),
    lambda g: g.add("new", vmp.StickBreaking(1.5, 10**13)),
    lambda g: g.add("new", vmp.StickBreaking(1.5, 2.5)),
    nested,
]


@pytest.mark.parametrize("call", BAD_CALLS)
def test_a_bad_call_is_refused(g, call):
    before = list(g.nodes)
    with pytest.raises(OWN_ERRORS):
        call(g)
    assert list(g.nodes) == before


def test_numpys_spellings_mean_what_they_say(g):
    assert repr(np.exp(np.dot(g["X"], g["vector"]))) == repr(vmp.exp(g["X"] @ g["vector"]))


def test_a_per_row_array_must_go_through_data(g):
    with refused(g, vmp.DataError, "g.data"):
        g.add("new", vmp.Normal(np.arange(4.0), sd=2), "row", np.ones(4))


@pytest.mark.parametrize("gap", [np.nan, None, pd.NA])
def test_data_must_be_complete(g, gap):
    with refused(g, vmp.DataError, "position 1 is missing"):
        g.data("new", [1.0, gap, 2.0, 3.0], "row")


def test_a_bad_sparse_entry_is_located(g):
    with refused(g, vmp.DataError, r"-2.* at position \(3, 1\)"):
        g.add("new", vmp.Poisson(1.5), ("row", "k"), sparse.coo_array(([1, -2], ([0, 3], [0, 1])), (4, 3)))


def test_faults_of_the_whole_graph(g):
    a, b = (g.variable(name, vmp.families.Gaussian()) for name in "ab")
    with pytest.raises(vmp.ModelError, match="'a' is in no factor"):
        vmp.infer(g)
    g.factor("p(a)", vmp.Normal(b, sd=2), out=a)
    g.factor("p(b)", vmp.Normal(a, sd=2), out=b)
    with pytest.raises(vmp.ModelError, match="cycle"):
        vmp.infer(g)


def test_a_coordinate_with_no_prior_and_no_data_is_improper(g):
    flat = g.variable("flat", vmp.families.Gaussian((2,)))
    g.add("y", vmp.Normal(flat[..., 0], sd=2), observed=0.5)
    with pytest.raises(vmp.NumericalError, match="'flat'.*proper"):
        vmp.infer(g)


def test_a_parameter_of_an_undirected_model_cannot_be_learned(g):
    z = g.add("spin", vmp.Bernoulli(g["probability"]))
    g.factor("tie", vmp.Potential([[0.5, 0.0], [0.0, 0.5]], z, g["bit"]))
    with pytest.raises(vmp.ModelError, match="'probability' cannot be learned"):
        vmp.infer(g)


# Random misuse


JUNK = [None, "text", -1.5, 0, 2, 0.5, [], [[1.0], [1.0, 2.0]], {}, 1j, np.nan, np.eye(2), np.ones(3) / 3, [0.5, 2.0]]
FAMILIES = [vmp.families.Gaussian, vmp.families.Categorical, vmp.families.Dirichlet, vmp.families.Wishart]


class Misuse:
    """Draws calls with no regard to what fits. Most are invalid; the valid ones must run."""

    def __init__(self, seed):
        self.rng, self.g = np.random.default_rng(seed), stocked()
        self.nodes = [node for name, node in self.g.nodes.items() if not name.startswith("p(")]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def mostly(self, usual, others):
        return usual if self.rng.random() < 0.8 else self.pick(others)

    def expression(self, kind):
        g = self.g
        usual = [g[kind], g[kind + "s"][g["z"]], g[kind + "s"][g["who"]]] if kind in g else [DRAW[kind](self.rng, ())]
        a, b = self.mostly(self.pick(usual), self.nodes + JUNK), self.pick(self.nodes + JUNK)
        if not isinstance(a, vmp.extend.Expression) or self.rng.random() < 0.5:
            return a
        operations = [
            *(lambda: a + b, lambda: b - a, lambda: a * b, lambda: a * a, lambda: a @ b, lambda: a / b, lambda: a**b),
            *(lambda: a[b], lambda: a[..., b], lambda: a[b, b], lambda: vmp.exp(a), lambda: vmp.sum(a, over=b)),
        ]
        return self.pick(operations)()

    def add(self, name):
        g, law = self.g, self.pick([law for law in (LAWS | LINKS).values() if law.kind != "nothing"])
        plates = self.mostly("row", [(), "k", ("row", "k"), ("row", "row"), "real", 4, None])
        if self.rng.random() < 0.1:
            table = self.mostly(np.eye(3), JUNK)
            g.factor(name, vmp.Potential(table, self.expression("state"), self.expression("state")), plates)
            return
        arguments = [self.expression(kind.lstrip("!")) for kind in law.arguments]
        if law not in LAWS.values():  # which compute with their arguments
            arguments = [x if isinstance(x, vmp.extend.Expression) else self.pick(self.nodes[2:]) for x in arguments]
        distribution = law.build(*arguments)
        if self.rng.random() < 0.15:
            along, observed = self.mostly("row", self.nodes + JUNK), self.mostly(None, [rows(law), *JUNK])

            def step(previous):
                return law.build(self.pick([previous, 0.5 * previous, arguments[0]]), *arguments[1:])

            self.nodes.append(g.chain(name, distribution, self.mostly(step, JUNK), along, observed=observed))
            return
        gaps = np.where(self.rng.random(rows(law).shape) < 0.3, np.nan, rows(law))
        observed = self.mostly(self.pick([None, rows(law), gaps]), [*JUNK, *self.nodes[:4], sparse.eye_array(4, 3)])
        self.nodes.append(g.add(name, distribution, plates, observed))

    def other(self, name):
        g, junk, node = self.g, lambda: self.pick(JUNK), lambda: self.pick(self.nodes + JUNK)
        calls = [
            lambda: g.plate(name, self.mostly(2, JUNK), self.mostly(None, JUNK), self.mostly(None, JUNK)),
            lambda: self.nodes.append(g.data(name, junk(), self.mostly((), self.nodes))),
            lambda: g.joint(node(), node()),
            lambda: g.variable(name, self.pick(FAMILIES)(junk()), self.mostly((), self.nodes), junk()),
            lambda: g.factor(name, vmp.BlackBox(self.mostly(np.cos, JUNK), node()), self.mostly((), self.nodes)),
            lambda: g.factor(name, self.mostly(vmp.Normal(0, sd=2), JUNK), out=node()),
            lambda: vmp.Engine(g, init={self.pick(list(g.nodes)): junk()}),
        ]
        self.pick(calls)()


@pytest.mark.parametrize("seed", range(int(os.environ.get("VMP_RANDOM_GRAPHS", 12))))
def test_random_misuse_raises_only_the_librarys_errors(seed):
    misuse, refusals = Misuse(seed), 0
    for i in range(30):
        before = list(misuse.g.nodes)
        try:
            (misuse.other if i % 4 == 3 else misuse.add)(f"new {i}")
        except OWN_ERRORS:
            refusals += 1
            assert list(misuse.g.nodes) == before
    assert refusals
    with contextlib.suppress(*OWN_ERRORS):
        trace = vmp.infer(misuse.g, max_sweeps=3, restarts=1).trace
        assert np.isfinite(trace).all() and np.diff(trace).min(initial=0) > -1e-8
