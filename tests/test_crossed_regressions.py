"""Default answers on random small regressions, against importance sampling. VMP_CROSSED=a:b sets the seeds."""

import os

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import vmp
from tests.random_regressions import POSITIVE, RandomRegression

pytestmark = pytest.mark.filterwarnings("error")
SEEDS = [1, 2, 5, 7, 9, 16, 44, 63, 1221]
DRAWS = 60_000 if "VMP_CROSSED" in os.environ else 12_000  # with fewer, the oracle misses some seeds' tails
if "VMP_CROSSED" in os.environ:
    SEEDS = list(range(*map(int, os.environ["VMP_CROSSED"].split(":"))))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_answer_is_the_posterior(seed, tmp_path, monkeypatch):
    if seed >= POSITIVE and seed % 2:  # groups are integrated by quadrature, as those with few rows are
        monkeypatch.setattr("vmp.fitting.conditioning.links._BIAS", {True: 0.0})
    model = RandomRegression(seed)
    fit, exact = vmp.infer(model.graph(), **model.options), model.posterior(DRAWS)
    errors, evidence = model.errors(fit, exact), exact[2]
    assert fit.converged and fit.elbo < evidence + 0.1, model
    assert max(errors.values()) < 0.3 and fit.log_evidence == approx(evidence, abs=0.25), model

    fit.save(tmp_path / "fit.vmp")
    new = {"X": model.X[:3]} | ({} if model.effect == "none" else {"group": model.group[:3]})
    new |= {"dose": model.dose[:3]} if model.slope else {}
    loaded = vmp.load(tmp_path / "fit.vmp")
    assert loaded.predict("y", new, draws=50).mean == approx(fit.predict("y", new, draws=50).mean, rel=1e-4)
    assert np.isfinite(loaded.score(new | {"y": model.y[:3]}, draws=50)).all()


def test_a_likelihood_that_curves_upward_is_not_taken_for_a_singular_precision():
    model = RandomRegression(70)
    assert model.likelihood == "inflated Poisson" and vmp.infer(model.graph()).converged


@pytest.mark.parametrize("family", ["ordinal", "ordinal_probit"])
def test_expectation_propagation_with_one_wild_covariate(family):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"y": np.r_[1, rng.integers(4, size=79)], "x": np.r_[99999, rng.normal(size=79)]})
    fit = vmp.infer(vmp.models.regression("y ~ x", table, family), max_sweeps=60)
    # The wild row alone pins the slope: its predictor is a draw of the noise, about its level's cutpoints.
    noise = stats.logistic if family == "ordinal" else stats.norm
    assert 99999 * fit["x"].sd == approx(noise.std(), rel=0.06)


@pytest.mark.parametrize("value", [76.0, 2e-9, 3e9])
def test_a_constant_covariate_keeps_its_prior_beside_an_exact_fit(value):
    fit = vmp.infer(vmp.models.regression("y ~ x", {"y": np.full(20, 5.0), "x": np.full(20, value)}))
    assert fit["x"].sd * value == approx(10, rel=1e-3) and fit.predict("y").mean == approx(5)


@pytest.mark.parametrize("terms", ["x + copy", "x + line + (1 | g)"])
def test_an_exact_fit_with_a_repeated_column_is_named(terms):
    x = np.random.default_rng(0).normal(size=30)
    table = {"y": 1 + 2 * x, "x": x, "copy": x, "line": 3 * x - 1, "g": np.arange(30) % 3}
    with pytest.raises(vmp.DataError, match="'y' is fitted exactly.*repeats"):
        vmp.infer(vmp.models.regression(f"y ~ {terms}", table))
    assert vmp.infer(vmp.models.regression("y ~ x", table))["x"].mean == approx(2)


def test_an_exact_fit_under_a_prior_that_reaches_zero_is_named():
    def fitted(prior):
        g = vmp.FactorGraph()
        row, sd = g.plate("row", 9), g.add("sd", prior)
        mean = g.data("x", np.arange(9.0), row) * g.add("slope", vmp.Normal(0, sd=10))
        g.add("y", vmp.Normal(mean, sd=sd), row, observed=2 * np.arange(9.0))
        return vmp.infer(g)

    for prior in (vmp.HalfCauchy(1), vmp.LogNormal(0, sd=3)):  # under the second, it settles at an sd of 1e-31
        with pytest.raises(vmp.DataError, match="'y' is fitted exactly.*NoisePrior"):
            fitted(prior)
    assert fitted(vmp.NoisePrior(1))["slope"].mean == approx(2)


def test_a_map_with_no_rows_keeps_its_prior():
    fit = vmp.infer(vmp.models.bym2([], nx.cycle_graph(6), area=np.zeros(0, int)))
    assert fit.log_evidence == approx(0, abs=0.05) and fit["area_mixing"].mean == approx(0.5, abs=0.03)


def test_an_infinite_label_is_refused():
    with pytest.raises(vmp.DataError, match="'b' is infinite at position 1"):
        vmp.models.bayesian_network([("a", "b")], {"a": [0, 1], "b": [0, np.inf]})


def test_a_prediction_from_a_rate_with_any_prior():
    g = vmp.FactorGraph()
    g.add("n", vmp.Poisson(g.add("rate", vmp.HalfNormal(2.0))), g.plate("row", 3), observed=[1, 4, np.nan])
    rates = np.linspace(0, 15, 3001)
    weights = stats.halfnorm.pdf(rates, scale=2) * rates**5 * np.exp(-2 * rates)
    mean, square = (np.average(rates**power, weights=weights) for power in (1, 2))
    found = vmp.infer(g).predict("n")
    assert (found.mean[2], found.var[2]) == approx((mean, mean + square - mean**2), rel=0.01)


def test_the_effective_number_of_parameters_counts_the_groups():
    """With known sds it is near the trace of the hat matrix."""
    rng, group = np.random.default_rng(0), np.arange(600) // 20
    g = vmp.FactorGraph()
    row, effect = g.plate("row", 600), g.add("effect", vmp.Normal(0, sd=1), g.plate("groups", 30))
    y = rng.normal(size=30)[group] + rng.normal(size=600)
    g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)) + effect[g.data("group", group, row)], sd=1), row, y)
    assert vmp.infer(g).loo(draws=400).p_loo == approx(30 * 20 / 21, rel=0.15)


_STEPS = np.diff(np.eye(30), axis=0)
FLAT = {  # a density, whether it lies along a plate, and a direction in which it is flat
    "level": (lambda a: vmp.RandomWalk(1, precision=a, constrain=None), True, np.ones(30)),
    "slope": (lambda a: vmp.RandomWalk(2, precision=a), True, np.linspace(-1, 1, 30)),
    "penalty": (lambda a: vmp.MultivariateNormal(0, precision=a * (_STEPS.T @ _STEPS)), False, np.ones(30)),
}


@pytest.mark.parametrize("name", FLAT)
def test_data_far_along_a_flat_direction(name):
    density, is_plated, direction = FLAT[name]

    def answers(size):
        g = vmp.FactorGraph()
        plates = g.plate("step", 30) if is_plated else ()
        field = g.add("field", density(g.add("a", vmp.Gamma(2, rate=1))), plates)
        g.add("y", vmp.Normal(field, sd=1), plates, observed=3 * np.sin(np.arange(30)) + size * direction)
        fit = vmp.infer(g)
        return np.r_[fit["field"].mean - size * direction, fit["field"].sd, fit["a"].mean, fit.log_evidence]

    assert answers(1e9) == approx(answers(0.0), abs=1e-3)


def test_prior_draws_follow_the_submodel():
    g = vmp.FactorGraph()
    outer, inner, row = g.add("outer", vmp.Bernoulli(0.5)), g.add("inner", vmp.Bernoulli(0.5)), g.plate("row", 2)
    with g.when(outer, 0):
        g.add("y", vmp.Normal(-10, sd=0.1), row, observed=[0.0, 1.0])
    for state in range(2):
        with g.when(outer, 1), g.when(inner, state):
            g.add("y", vmp.Normal(10 * state, sd=0.1), row, observed=[0.0, 1.0])
    draws = vmp.sample_prior(g, 200, seed=0)
    assert abs(draws["y"] - np.where(draws["outer"], 10 * draws["inner"], -10)[:, None]).max() < 0.6
    assert set(np.rint(vmp.sample_prior(g, 200, "y", seed=0) / 10).ravel()) == {-1, 0, 1}


@pytest.mark.parametrize("model", [vmp.models.pca, vmp.models.factor_analysis])
def test_a_component_that_dwarfs_the_noise(model):
    X = np.random.default_rng(0).normal(size=(200, 4)) + 1e7 * (np.arange(200) % 2)[:, None]
    assert vmp.infer(model(X, 2))["noise_sd"].mean == approx(1, rel=0.2)


def test_a_global_switch_is_conditioned_on_under_belief_propagation():
    model = RandomRegression(289)
    assert {"switch", "gate"} <= model.features
    usual, found = (vmp.infer(model.graph(), **options)["switch"].probs for options in ({}, {"rule": "bp"}))
    assert 0.3 < usual[1] < 0.5 and found == approx(usual, abs=0.02)
