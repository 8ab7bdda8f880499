"""Damping, improper cavities, oscillation, and which rule `q="auto"` takes."""

import numpy as np
import pytest
from scipy import special, stats

import vmp

GRID = np.linspace(-150, 150, 30_001)


def on_the_grid(logs):
    weights = special.softmax(logs)
    return weights @ GRID, np.sqrt(weights @ (GRID - weights @ GRID) ** 2), special.logsumexp(logs) + np.log(1e-2)


def log_clutter(mean, seen):
    return np.logaddexp(stats.norm._logpdf(seen - mean), stats.norm._logpdf(seen / 10**0.5) - np.log(10) / 2) - np.log(
        2
    )


def clutter(seen):
    """Minka's (2001) problem, whose sites have negative precisions."""
    g = vmp.FactorGraph()
    row = g.plate("row", len(seen))
    g.factor("clutter", vmp.BlackBox(log_clutter, g.add("x", vmp.Normal(0, sd=10)), g.data("seen", seen, row)), row)
    return g


def test_the_clutter_problem():
    rng = np.random.default_rng(0)
    seen = np.where(rng.random(30) < 0.5, rng.normal(2, 1, 30), rng.normal(0, 10**0.5, 30))
    fit = vmp.infer(clutter(seen), rule="ep")
    truth = on_the_grid(stats.norm.logpdf(GRID, 0, 10) + log_clutter(GRID[:, None], seen).sum(1))
    assert fit.converged and (fit["x"].mean, fit["x"].sd, fit.log_evidence) == pytest.approx(truth, abs=0.005)


@pytest.mark.parametrize("seen", [[-5.0, -4.5, 4.0, 5.5], [0.0, 0.2, 30.0]])
def test_conflicting_rows_leave_a_proper_belief(seen):
    """Heavy tails on each side make cavities improper."""
    g = vmp.FactorGraph()
    g.add("y", vmp.StudentT(2, g.add("x", vmp.Normal(0, sd=10)), scale=0.3), g.plate("row", len(seen)), observed=seen)
    fit = vmp.infer(g, q="mean-field", rule="ep")
    mean, sd, _ = on_the_grid(stats.norm.logpdf(GRID, 0, 10) + stats.t.logpdf(seen, 2, GRID[:, None], 0.3).sum(1))
    assert fit.converged and abs(fit["x"].mean - mean) < 1.5 * sd and 0 < fit["x"].sd < 2 * sd


def repeated(copies):
    g = vmp.FactorGraph()
    g.add(
        "y", vmp.Bernoulli(probits=g.add("x", vmp.Normal(0, sd=30))), g.plate("row", copies), observed=np.ones(copies)
    )
    return g


@pytest.mark.parametrize(("copies", "accelerate"), [(1000, True), (30, False)])
def test_many_like_rows_are_damped(copies, accelerate):
    fit = vmp.infer(repeated(copies), q="mean-field", rule="ep", accelerate=accelerate)
    assert fit.converged and fit.sweeps < 100
    assert fit["x"].mean == pytest.approx(on_the_grid(copies * special.log_ndtr(GRID) - GRID**2 / 1800)[0], rel=0.15)


@pytest.mark.parametrize(("intercept", "sd"), [(-1.0, 10.0), (-4.0, 1000.0)])
def test_unbalanced_classes_under_a_wide_prior_do_not_diverge(intercept, sd):
    """A full parallel step overshoots into the logistic's flat tails, as Newton's would."""
    g, rng = vmp.FactorGraph(), np.random.default_rng(0)
    row, x = g.plate("row", 600), np.c_[np.ones(600), rng.normal(size=(600, 4))]
    eta = g.data("x", x, row) @ g.add("w", vmp.Normal(np.zeros(5), sd=sd))
    g.add("y", vmp.Bernoulli(logits=eta), row, observed=intercept + 0.5 * x[:, 1] + rng.logistic(size=600) > 0)
    fit, bound = (vmp.infer(g, q="mean-field", rule=rule) for rule in ("ep", "vmp"))
    assert fit.converged and fit.sweeps < 30 and bound.elbo - 0.01 < fit.elbo < fit.log_evidence


def test_a_run_that_oscillates_says_so():
    def undamped(engine):
        engine.update("p(y)", step=1)
        yield engine.blocks[-1]

    with pytest.warns(vmp.ConvergenceWarning, match="oscillate.*'x'"):
        fit = vmp.infer(repeated(1000), undamped, q="mean-field", rule="ep", accelerate=False)
    assert fit.stop_reason == "oscillating" and not fit.converged


@pytest.mark.parametrize(("rows", "share", "chosen"), [(20, 0.5, True), (400, 0.5, False), (400, 0.02, True)])
def test_auto_takes_ep_where_few_rows_inform_a_coefficient(rows, share, chosen):
    g, rng = vmp.FactorGraph(), np.random.default_rng(0)
    row = g.plate("row", rows)
    eta = g.data("x", rng.normal(size=(rows, 3)), row) @ g.add("w", vmp.Normal(np.zeros(3), sd=3))
    g.add("y", vmp.Bernoulli(logits=eta), row, observed=rng.random(rows) < share)
    assert vmp.Engine(g).monotone != chosen
    assert ("few rows inform each coefficient" in str(vmp.infer(g).approximation)) == chosen
    assert vmp.Engine(g, q="mean-field").monotone and vmp.Engine(g, rule="vmp").monotone


def test_a_steep_probit_is_a_truncation_by_default():
    g = vmp.FactorGraph()
    g.add("above", vmp.Bernoulli(probits=100 * (g.add("x", vmp.Normal(0, sd=1)) - 0.5)), observed=1)
    found = vmp.infer(g)["x"]
    assert (found.mean, found.var) == pytest.approx((1.141, 0.2685), abs=0.01)


@pytest.mark.parametrize(("port", "prior"), [("precision", vmp.Gamma(0.1, rate=0.1)), ("sd", vmp.HalfNormal(2.0))])
def test_a_learned_spread_is_mixed_with_the_messages(port, prior):
    g, rng = vmp.FactorGraph(), np.random.default_rng(0)
    group, row = g.plate("group", 60), g.plate("row", 180)
    effect = g.add("effect", vmp.Normal(0, **{port: g.add("tau", prior)}), group)
    who = np.arange(180) % 60
    seen = rng.normal(0, 0.6, 60)[who] + rng.normal(size=180) > 0
    g.add("y", vmp.Bernoulli(probits=effect[g.data("who", who, row)]), row, observed=seen, rule="ep")
    mixed, plain = (vmp.infer(g, q="mean-field", accelerate=x) for x in (True, False))
    assert mixed.converged and mixed.sweeps < plain.sweeps / 3
    assert mixed["tau"].mean == pytest.approx(plain["tau"].mean, abs=3e-3 * plain["tau"].sd)
