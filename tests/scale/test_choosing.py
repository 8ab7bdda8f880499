"""q="auto" on data that comes in pieces."""

import numpy as np
import pytest
from scipy import stats

import vmp

from . import models
from .test_stream import streamed

DRIVERS = {
    "minibatches": lambda g, over, **x: vmp.infer_stochastic(
        g, over, g[over].size // 3, epochs=1, step_size=lambda step: 1 / (step + 1), **x
    ),
    "stream": lambda g, over, **x: streamed(g, over, 3, **x).posterior(),
}
drivers = pytest.mark.parametrize("run", DRIVERS.values(), ids=DRIVERS)


def line():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    x, row = 5 + rng.normal(size=60), g.plate("row", 60)
    a, b = (g.add(name, vmp.Normal(0, sd=10)) for name in "ab")
    g.add("y", vmp.Normal(a + b * g.data("x", x, row), sd=1), row, 1 + 2 * x + rng.normal(size=60))
    g.add("next", vmp.Normal(b, sd=0.01))
    g.add("again", vmp.Normal(a, sd=1), row)
    design = np.c_[np.ones(60), x]
    return g, np.linalg.inv(design.T @ design + np.eye(2) / 100)


@drivers
def test_global_gaussians_are_joined_and_barren_ones_predicted(run):
    graph, cov = line()
    fit = run(graph, "row")
    assert fit.approximation["a"].variables == ("a", "b")
    assert fit["b"].var == pytest.approx(cov[1, 1]) and fit["next"].var == pytest.approx(cov[1, 1] + 1e-4)
    assert fit["again"].var == pytest.approx(cov[0, 0] + 1)
    assert run(graph, "row", q="mean-field")["b"].var < cov[1, 1] / 20
    with pytest.raises(vmp.ModelError, match="q is"):
        run(graph, "row", q="exact")


@drivers
def test_a_group_that_spans_the_split_is_cut_and_says_so(run):
    choice = run(models.mixed(30), "subject").approximation["u"]
    assert "beta" not in choice.variables and "split over 'subject'" in choice.reason


@drivers
def test_local_discrete_variables_keep_their_tree(run):
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    row, y = g.plate("row", 30), rng.normal(1, size=30)
    a, b = (g.add(name, vmp.Bernoulli(0.5), row) for name in "ab")
    g.add("y", vmp.Normal(a + b, sd=0.5), row, y)
    exact = np.log(stats.norm.pdf(y[:, None], [0, 1, 2], 0.5) @ [0.25, 0.5, 0.25]).sum()
    assert run(g, "row").elbo == pytest.approx(exact)


@drivers
def test_a_global_switch_is_cut_from_local_ones(run):
    g = vmp.FactorGraph()
    row, switch = g.plate("row", 9), g.add("switch", vmp.Bernoulli(0.5))
    g.add("y", vmp.Normal(3 * switch + g.add("own", vmp.Bernoulli(0.5), row), sd=0.5), row, np.full(9, 3.5))
    fit = run(g, "row")
    assert fit["switch"].mean == pytest.approx(1) and "own" not in fit.approximation["switch"].variables


def test_a_joint_whose_shared_plate_grows_stays_exact():
    def graph(who, x, y, labels):
        g = vmp.FactorGraph()
        group, row = g.plate("group", labels), g.plate("row", len(y))
        a, b = (g.add(name, vmp.Normal(0, sd=1), group) for name in "ab")
        who = g.data("who", who, row)
        g.add("y", vmp.Normal(a[who] + b[who] * g.data("x", x, row), sd=1), row, y)
        return g

    x, y = np.random.default_rng(0).normal(size=(2, 1210))
    stream = vmp.Stream(graph(["p"] * 1200, x[:1200], y[:1200], ["p"]), "row")
    fit = stream.update({"who": ["q"] * 10, "x": x[1200:], "y": y[1200:]}).posterior()
    for element, rows in enumerate([slice(1200), slice(1200, None)]):
        design = np.c_[np.ones(1210), x][rows]
        exact = np.linalg.solve(design.T @ design + np.eye(2), design.T @ y[rows])
        assert [fit[name].mean[element] for name in "ab"] == pytest.approx(exact)


def test_a_stream_that_begins_with_gaps_learns_later():
    g = vmp.FactorGraph()
    mean = g.add("mean", vmp.Normal(0, precision=g.add("spread", vmp.Gamma(1e6, rate=1e6))))
    g.add("y", vmp.Normal(mean, sd=1), g.plate("row", 2), [np.nan, np.nan])
    assert vmp.Stream(g, "row").update({"y": [4.0]}).posterior()["mean"].mean == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize("discrete", [False, True])
def test_local_variables_that_rows_look_into_stay_apart(discrete):
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    row, option, prior = (
        g.plate("row", 9),
        g.plate("option", 4),
        vmp.Bernoulli(0.5) if discrete else vmp.Normal(0, sd=1),
    )
    picked = g.add("each", prior, (row, option))[:, g.data("which", rng.integers(4, size=9), row)]
    g.add("y", vmp.Normal(picked + g.add("own", prior, row), sd=1), row, rng.normal(size=9))
    assert "split over 'row'" in streamed(g, "row", 3).posterior().approximation["each"].reason


@drivers
def test_what_infer_would_add_is_listed(run):
    assert "conditioning on" in str(run(models.mixed(60), "subject").approximation)
    assert "conditioning" not in str(run(models.regression(60), "row", q="mean-field").approximation)
    assert "conditioning" not in str(run(models.mixture(60), "row").approximation)
    assert "CVB0" in str(run(models.lda(60), "documents").approximation)


def test_batches_may_bring_new_pairs_to_a_joint():
    rng = np.random.default_rng(1)
    user, item = rng.integers(40, size=3000), rng.integers(30, size=3000)
    table = {"user": user, "item": item, "y": np.sin(user) + np.cos(item) + rng.normal(size=3000)}
    graph = vmp.models.regression("y ~ (1 | user) + (1 | item)", table)
    fit = vmp.infer_stochastic(graph, "row", 500, epochs=4)
    assert np.abs(fit["user_effect"].mean - vmp.infer(graph)["user_effect"].mean).max() < 0.06
