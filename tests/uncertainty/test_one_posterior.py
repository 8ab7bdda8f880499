"""Under q="auto", every read of a fit has linear response in it, and they all agree."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy import stats

import vmp
from tests.storage import models
from tests.storage.models import graph_of, quietly
from vmp.posterior.correction import choosing
from vmp.viz.coordinates import Coordinates


def split_regression():
    """y = a + b x + u[group] with known spreads, kept mean-field; and the design, whose posterior is Gaussian."""
    rng = np.random.default_rng(0)
    x, who = 2 + rng.normal(size=40), np.arange(40) % 4
    g = vmp.FactorGraph()
    row, group = g.plate("row", 40), g.plate("group", 4)
    a, b = g.add("a", vmp.Normal(0, sd=2)), g.add("b", vmp.Normal(0, sd=2))
    u = g.add("u", vmp.Normal(0, sd=2), group)
    mean = a + b * g.data("x", x, row) + u[g.data("who", who, row)]
    g.add("y", vmp.Normal(mean, sd=0.7), row, observed=1 + x + rng.normal(size=40))
    g.add("later", vmp.Normal(a + 3 * b, sd=0.1))
    g.factorize(a, b, u)
    design = np.c_[np.ones(40), x, np.eye(4)[who]]
    return g, np.linalg.inv(np.eye(6) / 4 + design.T @ design / 0.49)


def overlapping(n=600):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(n, 2)) @ [[1, 0.9], [0, 0.4]] + np.outer(rng.random(n) < 0.4, [2.5, 1.2])
    return vmp.models.gaussian_mixture(X, 2)


@pytest.fixture(scope="module")
def mixture():
    return vmp.infer(overlapping(), restarts=1)


def test_a_split_gaussian_model_is_exact_everywhere():
    g, cov = split_regression()
    fit, sds = vmp.infer(g), np.sqrt(np.diag(cov))
    assert fit["a"].uncorrected.sd < 0.2 * sds[0]
    assert_allclose(np.r_[fit["a"].sd, fit["b"].sd, fit["u"].sd], sds, rtol=1e-5)
    assert fit["a"].interval(0.9) == approx(stats.norm(fit["a"].mean, sds[0]).interval(0.9), rel=1e-4)
    assert_allclose(np.cov(np.column_stack(fit.sample(40_000, ["a", "b", "u"], seed=0)).T), cov, atol=0.02)
    assert_allclose(np.cov(fit["u"].sample(40_000, seed=0).T), cov[2:, 2:], atol=0.02)
    assert fit[g["u"][0] - g["u"][1]].var == approx(cov[2, 2] + cov[3, 3] - 2 * cov[2, 3], rel=0.03)
    assert fit["later"].var == approx(cov[0, 0] + 6 * cov[0, 1] + 9 * cov[1, 1] + 0.01, rel=1e-4)
    rows, data = np.array([[1, -9, 1, 0, 0, 0], [1, 2, 0, 0, 0, 1.0]]), {"x": [-9, 2], "who": [0, 3]}
    new, var = fit.predict("y", data), np.diag(rows @ cov @ rows.T) + 0.49
    assert_allclose(new.var, var, rtol=1e-4)
    assert_allclose(new.sample(20_000, seed=0).var(0), var, rtol=0.04)
    assert_allclose(fit.score(data | {"y": [0, 1]}), stats.norm(new.mean, var**0.5).logpdf([0, 1]), rtol=1e-4)


def test_mean_field_reads_q():
    g, cov = split_regression()
    fit = vmp.infer(g, q="mean-field")
    line = fit.summary("a").to_pandas().iloc[0]
    assert fit["a"].sd == line.q_sd < 0.2 * line.sd and fit.sample(2000, "a", seed=0).std() < 0.2 * line.sd


def test_weights_of_known_components_match_a_grid():
    x = np.random.default_rng(0).normal(size=800) + np.repeat([0, 1.2], 400)
    g = vmp.FactorGraph()
    row = g.plate("row", 800)
    z = g.add("z", vmp.Bernoulli(g.add("share", vmp.Beta(1, 1))), row)
    g.add("x", vmp.Normal(1.2 * z, sd=1), row, observed=x)
    grid = np.linspace(0.3, 0.7, 801)
    logs = np.log(np.outer(1 - grid, stats.norm.pdf(x)) + np.outer(grid, stats.norm.pdf(x, 1.2))).sum(1)
    levels = np.cumsum(np.exp(logs - logs.max()))
    assert_allclose(vmp.infer(g)["share"].interval(), np.interp([0.025, 0.975], levels / levels[-1], grid), atol=0.003)


def test_the_reads_of_a_mixture_agree(mixture):
    frame, exported = mixture.summary(level=0.9).to_pandas(), mixture.to_arviz(draws=4000).posterior
    for name in frame.variable.unique():
        own, rows, draws = mixture[name], frame[frame.variable == name], exported[name].values[0]
        assert (own.sd / own.uncorrected.sd).max() > 1.1
        assert_allclose(own.sd, mixture.linear_response(name).sd, rtol=1e-5)
        assert_allclose(rows[["sd", "lower", "upper"]].T, np.reshape([own.sd, *own.interval(0.9)], (3, -1)))
        assert_allclose(Coordinates.chosen(own, None, 99).interval(0.9), rows[["lower", "upper"]].T)
        assert_allclose(mixture.predict(name).sd, own.sd)
        for sample in (draws, own.sample(4000, seed=1)):
            assert_allclose(sample.std(0), own.sd, rtol=0.06)
            assert (np.abs(np.quantile(sample, [0.05, 0.95], 0) - own.interval(0.9)) < 0.16 * own.sd).all()
            assert own.family.support.contains(sample).all()
    first, second = (exported[name].values[0].reshape(4000, -1)[:, 0] for name in ("weights", "mean"))
    between = mixture.linear_response("weights", "mean").between("weights", "mean").flat[0]
    assert np.cov(first, second)[0, 1] == approx(between, rel=0.2)


def test_nothing_is_solved_until_a_spread_is_read():
    fit = vmp.infer(overlapping(200), restarts=1)
    assert fit["mean"].mean.shape == (2, 2) and fit["z"].sd.shape == (200,)
    assert np.isfinite(fit.score({"x": np.zeros((1, 2))})).all() and "_corrections" not in vars(fit)
    assert (fit["mean"].sd > fit["mean"].uncorrected.sd).all()


@pytest.mark.parametrize("data", [True, False])
def test_a_loaded_fit_gives_the_same(mixture, tmp_path, data):
    mixture.save(tmp_path / "fit.vmp", data=data)
    loaded = vmp.load(tmp_path / "fit.vmp")
    for name in ("precision", "mean", "weights"):
        assert_allclose(loaded[name].interval(), mixture[name].interval(), rtol=1e-5)
        assert_allclose(pickle.loads(pickle.dumps(loaded[name])).sd, mixture[name].sd, rtol=1e-5)
    assert_allclose(loaded.sample(3000, "mean", seed=0).std(0), mixture["mean"].sd, rtol=0.06)
    assert not loaded.summary().notes.get("mean")


def test_over_the_budget_every_read_is_qs(monkeypatch):
    monkeypatch.setattr(choosing, "QUICK", 1e4)
    fit = vmp.infer(split_regression()[0])
    assert fit["a"].sd == fit["a"].uncorrected.sd == fit.summary().to_pandas().sd["a"]
    assert "correct=True" in fit.summary().notes["a"] and fit.summary(correct=True).to_pandas().sd["a"] > 0.8


@pytest.mark.parametrize("model", [models.gappy_mixture, models.topics, models.poisson_factors, models.hmm])
def test_samples_have_the_sds_of_the_marginals(model):
    fit = quietly(graph_of(model), rule="vmp")
    assert fit._corrections.shifts
    for name in fit._corrections.shifts:
        own = fit[name]
        seen = own.sd > 0
        assert_allclose(own.sample(3000, seed=0).std(0)[seen], own.sd[seen], rtol=0.12)


def test_a_chain_apart_from_an_offset():
    y = np.random.default_rng(0).normal(size=8)
    g = vmp.FactorGraph()
    time, offset = g.plate("time", 8), g.add("offset", vmp.Normal(0, sd=1))
    level = g.chain("level", vmp.Normal(0, sd=1), lambda before: vmp.Normal(before, sd=1), along=time)
    g.add("y", vmp.Normal(level + offset, sd=1), time, observed=y)
    g.factorize(offset)
    prior = 1.0 + np.minimum.outer(np.arange(8), np.arange(8))
    cov = prior - prior @ np.linalg.solve(prior + 1 + np.eye(8), prior)
    found = vmp.infer(g)["level"]
    assert_allclose(found.var, np.diag(cov), rtol=1e-5)
    assert_allclose(found.pairwise, np.r_[0, np.diag(cov, 1)], rtol=1e-5)


def test_an_interval_is_never_a_point():
    g = vmp.FactorGraph()
    g.add("x", vmp.Categorical(g.add("p", vmp.Dirichlet([1e-10, 1, 1]))), g.plate("row", 3), observed=[1, 2, 2])
    g.add("vague", vmp.Gamma(1e-6, rate=1e-6))
    for q in ("auto", "mean-field"):
        fit = vmp.infer(g, q=q)
        frame = fit.summary().to_pandas()
        assert (frame.lower < frame.upper).all() and np.less(*fit["p"].interval()).all()
