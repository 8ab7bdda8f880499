"""Distributions that few models reach, against SciPy and against their own draws."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import vmp

Y = np.random.default_rng(0).normal(size=(12, 2)) + [1, -2]


def vectors(joint):
    g = vmp.FactorGraph()
    noise = g.add("noise", vmp.Gamma(2, rate=2))
    mean = g.add("mean", vmp.Normal(np.zeros(2), precision=0.5 * noise if joint else 0.5))
    g.add("y", vmp.Normal(mean, precision=noise), plates=g.plate("row", len(Y)), observed=Y)
    if joint:
        g.joint(mean, noise)
    return vmp.infer(g, q="mean-field")


def test_coordinates_that_share_a_joint_precision_are_one_t():
    fit = vectors(joint=True)
    shape, rate = (fit["noise"].params[name] for name in ("shape", "rate"))
    scale = rate / shape * (1 + 1 / (len(Y) + 0.5))
    exact = stats.multivariate_t(Y.sum(0) / (len(Y) + 0.5), scale * np.eye(2), df=2 * shape)
    assert_allclose(fit.score({"y": Y[:3]}), exact.logpdf(Y[:3]))
    check = fit.psis(200)
    assert check.k == -np.inf
    assert_allclose(check.log_evidence, fit.elbo)


def test_the_covariance_of_a_quadrature():
    fit = vectors(joint=False)
    shape, rate = (fit["noise"].params[name] for name in ("shape", "rate"))
    assert_allclose(fit.predict("y").cov[0], fit["mean"].cov + np.eye(2) * rate / (shape - 1), rtol=1e-6)


def test_a_multinomial_with_known_probabilities():
    g, probs, counts = vmp.FactorGraph(), np.array([0.2, 0.3, 0.5]), np.array([[1, 1, 2], [0, 3, 4]])
    row = g.plate("row", 2)
    g.add("unused", vmp.Normal(0, sd=1))
    g.add("y", vmp.Multinomial(g.data("n", [4, 7], plates=row), probs), plates=row, observed=counts)
    y = vmp.infer(g).predict("y")
    assert_allclose(y.var, np.outer([4, 7], probs * (1 - probs)))
    assert_allclose(y.log_density(counts), stats.multinomial([4, 7], probs).logpmf(counts))


def test_an_observed_chain_is_forecast_given_part_of_its_future():
    g = vmp.FactorGraph()
    g.add("unused", vmp.Normal(0, sd=1))
    g.chain("y", vmp.Normal(0, sd=1), lambda y: vmp.Normal(y, sd=1), along=g.plate("time", 3), observed=[0.0, 1, 2])
    ahead = vmp.infer(g).forecast("y", 3, {"y": [np.nan, np.nan, 5.0]})
    assert_allclose(ahead.mean[:2], [3, 4])  # a Brownian bridge
    assert_allclose(ahead.var[:2], 2 / 3)
