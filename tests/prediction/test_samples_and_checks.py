"""Joint samples, the importance-sampling check, ArviZ and the comparison of fits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import vmp


def two_rates():
    g = vmp.FactorGraph()
    p, q = g.add("p", vmp.Beta(1, 2)), g.add("q", vmp.Beta(1, 2))
    g.add("a", vmp.Binomial(20, p), observed=12)
    g.add("b", vmp.Binomial(30, q), observed=14)
    return g, p, q


def test_a_difference_of_rates():
    g, p, q = two_rates()
    fit, first, second = vmp.infer(g), stats.beta(13, 10), stats.beta(15, 18)
    better = integrate.quad(lambda x: first.pdf(x) * second.cdf(x), 0, 1)[0]
    assert_allclose((fit.sample(50_000, p - q, seed=0) > 0).mean(), better, atol=0.006)
    difference = fit[p - q]
    assert_allclose([difference.mean, difference.var], [first.mean() - second.mean(), first.var() + second.var()], 0.03)
    assert_allclose((difference.sample(50_000, seed=0) > 0).mean(), better, atol=0.012)
    draws = fit.sample(5, ["p", q, p - q], seed=1)
    assert_allclose(draws[0] - draws[1], draws[2])
    assert set(fit.sample(3)) == {"p", "q"}
    with pytest.raises(vmp.ModelError, match="another graph"):
        fit.sample(3, two_rates()[1] - q)
    with pytest.raises(vmp.ModelError, match="comes first"):
        fit.sample("p")


def test_prior_samples_redraw_what_was_observed():
    draws = vmp.sample_prior(two_rates()[0], 40_000, seed=0)
    assert_allclose(np.bincount(draws["a"]) / 40_000, stats.betabinom(20, 1, 2).pmf(np.arange(21)), atol=0.005)
    assert np.corrcoef(draws["p"], draws["a"])[0, 1] > 0.9


def test_prior_paths_restart_with_each_sequence():
    g = vmp.FactorGraph()
    time = g.plate("time", 5, lengths=[3, 2])
    g.chain("x", vmp.Normal(1, sd=2), lambda previous: vmp.Normal(0.5 * previous, sd=3), along=time)
    paths = vmp.sample_prior(g, 40_000, "x", seed=0)
    assert_allclose(paths.mean(0), [1, 0.5, 0.25, 1, 0.5], atol=0.05)
    assert_allclose(np.cov(paths.T)[[0, 1, 2, 1, 2], [0, 1, 2, 2, 3]], [4, 10, 11.5, 5, 0], atol=0.25)


def test_an_undirected_prior_is_refused():
    g = vmp.FactorGraph()
    a, b = (g.add(name, vmp.Bernoulli(0.5)) for name in "ab")
    g.factor("tie", vmp.Potential(np.eye(2), a, b))
    with pytest.raises(vmp.ModelError, match="undirected"):
        vmp.sample_prior(g)


def test_a_mean_is_drawn_with_its_own_precision():
    fit = vmp.infer(vmp.models.gaussian_mixture(np.random.default_rng(0).normal(size=(6, 2)) * [1, 30], 1, spread=1.0))
    mean, precision = (x[:, 0] for x in fit.sample(20_000, ["mean", "precision"], seed=0))
    gap = mean - fit["mean"].mean
    assert stats.kstest(7 * np.einsum("si,sij,sj->s", gap, precision, gap), stats.chi2(2).cdf).pvalue > 0.01


def collinear(joint, correlation):
    rng = np.random.default_rng(0)
    X = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], 400)
    y = X.sum(1) + rng.normal(size=400)
    g = vmp.FactorGraph()
    row, column = g.plate("row", 400), g.plate("column", ["left", "right"])
    w = g.add("w", vmp.Normal(0, sd=3), plates=column)
    g.add("y", vmp.Normal(vmp.sum(g.data("X", X, (row, column)) * w, column), sd=1), plates=row, observed=y)
    if joint:
        g.joint(w, g.add("spare", vmp.Normal(0, sd=1)))
    return vmp.infer(g, q="mean-field"), stats.multivariate_normal(np.zeros(400), 9 * X @ X.T + np.eye(400)).logpdf(y)


def test_importance_check_tells_a_good_q_from_a_bad_one():
    for joint, correlation in ((True, 0.99), (False, 0.2)):
        fit, evidence = collinear(joint, correlation)
        check = fit.psis()
        assert check.verdict == "good"
        assert_allclose(check.log_evidence, evidence, atol=0.01)
    assert collinear(False, 0.99)[0].psis().k > 0.7


def test_importance_check_sums_out_the_assignments():
    x = np.random.default_rng(1).normal(size=60) + np.repeat([0, 2.5], 30)
    g = vmp.FactorGraph()
    point, weight = g.plate("point", 60), g.add("weight", vmp.Beta(2, 2))
    z = g.add("z", vmp.Bernoulli(weight), plates=point)
    g.add("x", vmp.Normal(g.data("means", [0, 2.5], g.plate("k", 2))[z], sd=1), plates=point, observed=x)

    def joint(w):
        return 6 * w * (1 - w) * np.prod(10 * ((1 - w) * stats.norm.pdf(x) + w * stats.norm.pdf(x, 2.5)))

    evidence = np.log(integrate.quad(joint, 0, 1)[0]) - 60 * np.log(10)
    assert_allclose(vmp.infer(g).psis().log_evidence, evidence, atol=0.02)


def test_arviz_has_labelled_joint_draws():
    fit = collinear(True, 0.99)[0]
    data = fit.to_arviz(draws=2000)
    assert data.posterior["w"].dims == ("chain", "draw", "column")
    left, right = (data.posterior["w"].sel(column=name).values.ravel() for name in ("left", "right"))
    assert np.corrcoef(left, right)[0, 1] < -0.98
    assert data.observed_data["y"].shape == (400,)


def test_comparison_finds_the_number_of_components():
    X = np.random.default_rng(2).normal(size=(150, 2)) + np.repeat([[0, 0], [9, 0], [0, 9]], 50, 0)
    fits = {k: vmp.infer(vmp.models.gaussian_mixture(X, k, concentration=1.0), restarts=2) for k in (1, 3, 5)}
    ranking = vmp.compare(fits)
    assert ranking.best == 3
    assert_allclose(ranking.to_pandas().loc[5, "difference"], fits[5].elbo - fits[3].elbo)
    assert_allclose(ranking.weight.sum(), 1)
    with pytest.raises(vmp.ModelError, match="different observations"):
        vmp.compare([fits[1], vmp.infer(vmp.models.gaussian_mixture(2 * X, 1))])


def test_more_than_memory_holds_is_refused():
    g, many = vmp.FactorGraph(), 10**12
    g.add("a", vmp.Normal(0, sd=1))
    g.add("y", vmp.Normal(0, sd=1), observed=1.0)
    fit, series, X = vmp.infer(g), vmp.infer(vmp.models.local_level([1.0, 3, 2, 4])), np.eye(4)
    for call in (
        lambda: fit["a"].sample(many),
        lambda: fit.sample(many, "y"),
        lambda: fit.predict("y").sample(many),
        lambda: series.forecast("y", many),
        lambda: vmp.models.hmm(X, 10**6),
        lambda: vmp.models.gaussian_mixture(X, many),
        lambda: vmp.models.lda(X, many),
    ):
        with pytest.raises(vmp.ModelError, match="GB"):
            call()
