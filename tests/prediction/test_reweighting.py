"""Scores of new elements that have real variables of their own, against integrals at draws of the posterior."""

import numpy as np
import pytest
from scipy import special, stats

import vmp


def log_mean(logs):
    return special.logsumexp(logs, 0) - np.log(len(logs))


def test_a_new_group_is_scored_with_the_uncertainty_of_the_fixed_effects():
    rng = np.random.default_rng(0)
    y = 3 * rng.normal(size=(10, 1)) + rng.normal(size=(10, 12))
    g = vmp.FactorGraph()
    group, visit = g.plate("group", 6), g.plate("visit", 12)
    mean, effect = g.add("mean", vmp.Normal(0, sd=10)), g.add("effect", vmp.Normal(0, sd=3), group)
    g.add("y", vmp.Normal(mean + effect, sd=1), (group, visit), observed=y[:6])

    def evidence(rows):
        covariance = 100 + 9 * np.kron(np.eye(len(rows)), np.ones((12, 12))) + np.eye(rows.size)
        return stats.multivariate_normal(cov=covariance).logpdf(rows.ravel())

    exact = np.array([evidence(np.vstack([y[:6], row])) for row in y[6:]]) - evidence(y[:6])
    assert vmp.infer(g).score({"y": y[6:]}) == pytest.approx(exact, abs=0.1)
    assert (vmp.infer(g, q="mean-field").score({"y": y[6:]}) < exact).all()


def test_a_row_of_counts_is_scored_over_all_its_splits():
    rng = np.random.default_rng(1)
    counts = rng.poisson(rng.gamma(0.5, 2, (130, 3)) @ rng.gamma(4, 0.25, (3, 10)))
    fit = vmp.infer(vmp.models.poisson_factorization(counts[:100], 3), restarts=1)
    logs = []
    for loadings in fit["loadings"].uncorrected.sample(100, seed=0):
        rates = rng.gamma(0.3, 1 / 0.3, (3000, 3)) @ loadings.T
        logs.append(log_mean(np.log(rates) @ counts[100:].T - rates.sum(1)[:, None]))
    errors = fit.score({"count": counts[100:]}) - log_mean(np.array(logs)) + special.gammaln(counts[100:] + 1).sum(1)
    assert abs(errors.mean()) < 0.05 and np.abs(errors).max() < 0.5
    assert np.ptp(fit.score({"count": counts[[100] * 3]})) < 1e-6


def test_an_elements_own_proportion_and_precision():
    g = vmp.FactorGraph()
    row, visit = g.plate("row", 2), g.plate("visit", 3)
    share, noise = g.add("share", vmp.Beta(2, 3), row), g.add("noise", vmp.Gamma(2, rate=3), row)
    level = g.add("level", vmp.Normal(0, sd=2), row)
    g.add("hits", vmp.Binomial(7, share), row, observed=[1, 2])
    g.add("y", vmp.Normal(level, precision=noise), (row, visit), observed=np.ones((2, 3)))
    y, hits = np.array([[3.0, 5.0, 4.5], [0.1, -6.0, np.nan]]), np.array([0, 6])

    precisions = stats.gamma(2, scale=1 / 3).ppf((np.arange(400) + 0.5) / 400)
    seen = (row[np.isfinite(row)] for row in y)
    logs = [[stats.multivariate_normal(cov=4 + np.eye(len(x)) / p).logpdf(x) for p in precisions] for x in seen]
    exact = log_mean(np.transpose(logs)) + stats.betabinom(7, 2, 3).logpmf(hits)
    assert vmp.infer(g).score({"y": y, "hits": hits}) == pytest.approx(exact, abs=0.06)
