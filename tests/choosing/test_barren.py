"""A variable with no observed descendant changes no other answer, and has its exact predictive."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import vmp

Y = np.array([1.2, 0.7, 2.1, 1.6])


def sample_of_four():
    g = vmp.FactorGraph()
    precision = g.add("precision", vmp.Gamma(2, rate=3))
    mean = g.add("mean", vmp.Normal(0.5, precision=0.1 * precision))
    g.add("y", vmp.Normal(mean, precision=precision), g.plate("row", 4), observed=Y)
    return g, mean, precision


UNSEEN = {
    "a new row": lambda g, mean, precision: g.add("new", vmp.Normal(mean, precision=precision)),
    "many new rows": lambda g, mean, _: g.add("new", vmp.Normal(mean, sd=0.1), g.plate("later", 3000)),
    "a link": lambda g, mean, _: g.add("new", vmp.Bernoulli(logits=3 * mean)),
    "a count": lambda g, _, precision: g.add("new", vmp.Poisson(5 * precision)),
    "heavy tails": lambda g, mean, _: g.add("new", vmp.StudentT(4, mean, scale=0.1)),
    "two levels": lambda g, mean, precision: g.add(
        "new", vmp.Normal(g.add("between", vmp.Normal(mean, precision=precision)), sd=0.2)
    ),
    "a wholly missing child": lambda g, mean, precision: g.add(
        "unread", vmp.Normal(g.add("new", vmp.Normal(mean, precision=precision)), sd=0.2), observed=np.nan
    ),
    "a chain": lambda g, mean, precision: g.chain(
        "new", vmp.Normal(mean, sd=1), lambda previous: vmp.Normal(previous, precision=precision), g.plate("time", 5)
    ),
}


@pytest.mark.parametrize("unseen", UNSEEN)
def test_it_changes_no_other_answer(unseen, tmp_path):
    g, mean, precision = sample_of_four()
    alone = vmp.infer(g, tol=1e-12, param_tol=1e-9)
    UNSEEN[unseen](g, mean, precision)
    vmp.infer(g, lambda engine: ["new", "mean", "precision"], init={"new": 1}, tol=1e-12, param_tol=1e-9).save(
        tmp_path / "fit.vmp"
    )
    fit = vmp.load(tmp_path / "fit.vmp")
    assert fit.elbo == pytest.approx(alone.elbo, abs=1e-9)
    for name in alone:
        assert_allclose([fit[name].mean, fit[name].sd], [alone[name].mean, alone[name].sd], rtol=1e-7)
    draws = fit.sample(4000, seed=0)["new"]
    assert_allclose(draws.mean(0), fit["new"].mean, atol=0.1 * np.max(fit["new"].sd))
    assert "new" in str(fit.summary()) and "new" in vmp.viz.to_dot(fit)


def test_its_marginal_is_the_predictive():
    g, mean, precision = sample_of_four()
    g.add("new", vmp.Normal(mean, precision=precision))
    g.joint(mean, precision)
    strength, centre = 4.1, (0.05 + Y.sum()) / 4.1
    rate = 3 + (Y @ Y + 0.1 * 0.25 - strength * centre**2) / 2
    exact = stats.t(8, centre, (rate / 4 * (1 + 1 / strength)) ** 0.5)
    fit = vmp.infer(g)
    assert_allclose(fit["new"].interval(0.9), exact.interval(0.9), rtol=1e-9)
    assert fit.approximation["new"].form == "the exact predictive"
    with pytest.raises(vmp.ModelError, match="passes no message"):
        vmp.Engine(g).message("p(new)", "mean")


def test_a_discrete_child_leaves_a_learned_table_alone():
    g = vmp.FactorGraph()
    weights = g.add("weights", vmp.Dirichlet([1, 2, 0.5]))
    g.add("seen", vmp.Categorical(weights), g.plate("row", 3), observed=[0, 0, 1])
    g.add("next", vmp.Categorical(weights), g.plate("later", 50))
    fit = vmp.infer(g)
    assert_allclose(fit["weights"].params["concentration"], [3, 3, 0.5])
    assert_allclose(fit["next"].probs[0], np.array([3, 3, 0.5]) / 6.5)


def test_a_child_of_a_variable_with_gaps():
    g = vmp.FactorGraph()
    row, mean = g.plate("row", 3), g.add("mean", vmp.Normal(0, sd=2))
    x = g.add("x", vmp.Normal(mean, sd=1), row, observed=[1.0, np.nan, 2.0])
    g.add("new", vmp.Normal(x, sd=0.5), row)
    fit, variance = vmp.infer(g), 1 / 2.25
    assert_allclose([fit["mean"].mean, fit["mean"].var], [3 * variance, variance])
    for name, noise in ("x", 0), ("new", 0.25):
        assert_allclose(fit[name].mean, [1, 3 * variance, 2], atol=0.02)
        assert_allclose(fit[name].var, np.array([0, variance + 1, 0]) + noise, rtol=0.03)


def test_a_predicted_state_is_the_likeliest_given_its_parents_states():
    g = vmp.FactorGraph()
    kind, first = g.plate("kind", 3), g.add("first", vmp.Categorical([0.4, 0.3, 0.3]))
    chance = g.add("chance", vmp.Beta(g.data("a", [1, 99, 99], kind), g.data("b", [99, 1, 1], kind)), kind)
    g.add("second", vmp.Bernoulli(chance[first]))
    fit = vmp.infer(g)
    assert fit["second"].mean > 0.5 and fit.most_probable() == {"first": 0, "second": 0}


@pytest.mark.parametrize("q", ["auto", "mean-field"])
def test_a_child_of_the_data_does_not_carry_it_into_a_file_without_data(q, tmp_path):
    g, _, _ = sample_of_four()
    g.add("again", vmp.Normal(g["y"], sd=1), "row")
    fit = vmp.infer(g, q=q)
    assert_allclose(fit["again"].mean, Y)
    fit.save(tmp_path / "fit.vmp", data=False)
    bare = vmp.load(tmp_path / "fit.vmp")
    assert_allclose(bare["mean"].mean, fit["mean"].mean)
    with pytest.raises(vmp.ModelError, match="left out"):
        bare["again"]
