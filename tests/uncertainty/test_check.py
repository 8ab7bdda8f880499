"""`fit.check()` approves right answers and no wrong ones; and `fit.psis()` does not contradict it."""

import numpy as np
import pytest

import vmp


def two_coins():
    g = vmp.FactorGraph()
    a, b = (g.add(name, vmp.Bernoulli(0.5)) for name in "ab")
    g.factor("not both", vmp.Potential([[0, 0], [0, -np.inf]], a, b))
    return g


def line(n=100, offset=3.0):
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    row, x = g.plate("row", n), offset + rng.normal(size=n)
    a, b = (g.add(name, vmp.Normal(0, sd=100)) for name in "ab")
    noise = g.add("noise", vmp.Gamma(1e-3, rate=1e-3))
    g.add("y", vmp.Normal(a + b * g.data("x", x, row), precision=noise), row, observed=x + rng.normal(size=n))
    return g


def eight_schools():
    g = vmp.FactorGraph()
    school, mu = g.plate("school", 8), g.add("mu", vmp.Normal(0, sd=5))
    theta = g.add("theta", vmp.Normal(mu, sd=g.add("tau", vmp.HalfCauchy(5))), school)
    se = g.data("se", [15, 10, 16, 11, 9, 11, 10, 18], school)
    g.add("y", vmp.Normal(theta, sd=se), school, observed=[28, 8, -3, 7, -1, 1, 18, 12])
    g.joint(mu, theta)
    return g


def truncated():
    g = vmp.FactorGraph()
    g.add("above", vmp.Bernoulli(probits=100 * (g.add("x", vmp.Normal(0, sd=1)) - 0.5)), observed=1)
    return g


def which_coin():
    g = vmp.FactorGraph()
    model, biased = g.plate("model", 2), g.add("biased", vmp.Bernoulli(0.5))
    a = g.data("a", [1e6, 1], model)
    g.add("heads", vmp.Binomial(100, g.add("p", vmp.Beta(a, a), model)[biased]), observed=63)
    return g


def separated():
    return vmp.models.glm(np.repeat([0.0, 1.0], [30, 10]), np.repeat([1, 0, 1], [8, 22, 10]))


def tied():
    g, y = vmp.FactorGraph(), np.r_[np.zeros(80), np.random.default_rng(0).normal(size=20)]
    mean, noise = g.add("mean", vmp.Normal(0, sd=10)), g.add("noise", vmp.Gamma(1e-3, rate=1e-12))
    g.add("y", vmp.StudentT(1, mean, precision=noise), g.plate("row", 100), observed=y)
    return g


def mixture(gap):
    rng = np.random.default_rng(0)
    return vmp.models.gaussian_mixture(rng.normal(size=(600, 1)) + gap * rng.integers(2, size=(600, 1)), 2)


WRONG = [
    (two_coins, "a b"),
    (line, "a b"),
    (eight_schools, "mu tau theta"),
    (truncated, "x"),
    (which_coin, "biased p"),
    (separated, "weights"),
    (tied, "mean noise"),
]


@pytest.mark.parametrize(("model", "names"), WRONG)
def test_what_mean_field_gets_wrong_is_not_approved(model, names):
    fit = vmp.infer(model(), q="mean-field")
    check = fit.check()
    assert not check and not any(check[name].trusted for name in names.split())
    assert fit.psis(500).verdict != "good"


@pytest.mark.parametrize("model", [two_coins, line, eight_schools, which_coin])
def test_the_default_fits_of_those_are_approved(model):
    assert vmp.infer(model()).check().trusted


def test_mean_field_is_approved_where_it_is_right():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 3))
    logistic = vmp.models.glm(X, rng.logistic(size=1000) < X @ [1, -0.5, 0])
    for graph in (line(1000, 0.0), logistic, mixture(12)):
        check = vmp.infer(graph, q="mean-field", restarts=1).check()
        assert check.trusted, check


def test_an_overlapping_mixture_is_approved_only_with_its_correction():
    graph = mixture(3)
    assert vmp.infer(graph, restarts=1).check()["mean"].verdict == "good"
    assert vmp.infer(graph, q="mean-field", restarts=1).check()["mean"].verdict == "poor"


def test_the_measured_error_is_the_true_one():
    graph = line(200, 1.0)
    x = graph["x"].numbers
    found = vmp.infer(graph, q="mean-field").check()["b"]
    assert found.error == pytest.approx(1 - x.std() / np.sqrt((x**2).mean()), abs=0.01) and 'q="auto"' in found.reason


def test_it_lists_every_variable_and_says_why(tmp_path):
    g = line()
    g.define("sum", g["a"] + g["b"])
    g.add("next", vmp.Normal(g["a"], sd=1))
    g.factorize(g["a"], g["b"])
    fit = vmp.infer(g)
    check = fit.check()
    assert list(check) == list(check.to_pandas().index) == ["a", "b", "noise", "next", "sum"]
    assert "5 of 5" in str(check) and "follows from 'a'" in check[g["next"]].reason and "y" not in check
    with pytest.warns(vmp.ConvergenceWarning):
        assert "did not converge" in vmp.infer(g, max_sweeps=2).check()["a"].reason
    fit.save(tmp_path / "fit.vmp", data=False)
    assert vmp.load(tmp_path / "fit.vmp").check()["a"].verdict == "unchecked"
