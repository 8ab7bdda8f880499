"""Joint Gaussians against dense Bayesian linear regression."""

import numpy as np
import pytest
from scipy import linalg, stats

import vmp


def regression(design, y, prior_sd, noise_sd=0.7):
    """The log evidence, mean and covariance, for independent zero-mean priors."""
    cov = np.linalg.inv(design.T @ design / noise_sd**2 + np.diag(1 / np.square(prior_sd)))
    total = (design * np.square(prior_sd)) @ design.T + noise_sd**2 * np.eye(len(y))
    return stats.multivariate_normal.logpdf(y, cov=total), cov @ design.T @ y / noise_sd**2, cov


def check(fit, names, design, y, prior_sd):
    evidence, mean, cov = regression(design, y, prior_sd)
    assert fit.elbo == pytest.approx(evidence, abs=1e-9)
    np.testing.assert_allclose(np.concatenate([np.ravel(fit[x].mean) for x in names]), mean, atol=1e-10)
    np.testing.assert_allclose(np.concatenate([np.ravel(fit[x].var) for x in names]), cov.diagonal(), atol=1e-11)
    return cov


@pytest.mark.parametrize("groups", [4, 60])
def test_crossed_effects_with_slopes(groups):
    rng, rows = np.random.default_rng(0), 150
    X, Z, y = rng.normal(size=(rows, 3)), rng.normal(size=(rows, 2)), rng.normal(size=rows)
    who, what = rng.integers(groups, size=rows), rng.integers(7, size=rows)
    g = vmp.FactorGraph()
    row, subject, item = g.plate("row", rows), g.plate("subject", groups), g.plate("item", 7)
    beta = g.add("beta", vmp.Normal(np.zeros(3), sd=3))
    u, v = g.add("u", vmp.Normal(np.zeros(2), sd=1.5), subject), g.add("v", vmp.Normal(0, sd=0.6), item)
    mean = g.data("X", X, row) @ beta + g.data("Z", Z, row) @ u[g.data("who", who, row)] + v[g.data("what", what, row)]
    g.add("y", vmp.Normal(mean, sd=0.7), row, y)
    g.joint(beta, u, v)
    fit = vmp.infer(g)
    design = np.hstack([X, (np.eye(groups)[who][:, :, None] * Z[:, None]).reshape(rows, -1), np.eye(7)[what]])
    cov = check(fit, ["beta", "u", "v"], design, y, np.repeat([3, 1.5, 0.6], [3, 2 * groups, 7]))
    site, belief = fit.belief(beta)
    np.testing.assert_allclose(site.covariance(belief, u, beta).reshape(-1, 3), cov[3:-7, :3], atol=1e-11)
    np.testing.assert_allclose(site.covariance(belief, beta, v), cov[:3, -7:], atol=1e-11)
    draws = np.hstack([x.reshape(20_000, -1) for x in site.draw(belief, rng, 20_000).values()])
    sd = np.sqrt(cov.diagonal())
    np.testing.assert_allclose(np.cov(draws.T) / np.outer(sd, sd), cov / np.outer(sd, sd), atol=0.04)
    np.testing.assert_allclose(
        np.cov(fit["v"].sample(20_000, seed=0).T), cov[-7:, -7:], atol=0.04 * cov[-7:, -7:].max()
    )


def test_a_sum_over_a_plate_and_references_that_can_coincide():
    rng = np.random.default_rng(1)
    X, y, (a, b) = rng.normal(size=(30, 4)), rng.normal(size=30), rng.integers(5, size=(2, 30))
    g = vmp.FactorGraph()
    row, feature, team = g.plate("row", 30), g.plate("feature", 4), g.plate("team", 5)
    w, skill = g.add("w", vmp.Normal(0, sd=2), feature), g.add("skill", vmp.Normal(0, sd=1.3), team)
    mean = vmp.sum(g.data("X", X, (row, feature)) * w, over=feature)
    g.add("y", vmp.Normal(mean + skill[g.data("a", a, row)] - skill[g.data("b", b, row)], sd=0.7), row, y)
    g.joint(w, skill)
    design = np.hstack([X, np.eye(5)[a] - np.eye(5)[b]])
    check(vmp.infer(g), ["w", "skill"], design, y, np.repeat([2, 1.3], [4, 5]))


@pytest.mark.parametrize("pupils", [2, 30])
def test_members_that_share_a_plate_with_counts(pupils):
    rng, counts = np.random.default_rng(2), [2, 1, 4]
    y = rng.normal(size=(3, pupils))
    g = vmp.FactorGraph()
    school, pupil = g.plate("school", 3, counts=counts), g.plate("pupil", pupils)
    level = g.add("level", vmp.Normal(0, sd=2), school)
    gap = g.add("gap", vmp.Normal(0, sd=1.3), (pupil, school))
    g.add("y", vmp.Normal(level + gap, sd=0.7), (school, pupil), y)
    g.joint(level, gap)
    fit = vmp.infer(g)
    exact = [regression(np.c_[np.ones(pupils), np.eye(pupils)], one, [2] + [1.3] * pupils) for one in y]
    assert fit.elbo == pytest.approx(np.dot(counts, [x[0] for x in exact]), abs=1e-9)
    np.testing.assert_allclose(np.c_[fit["level"].mean, fit["gap"].mean.T], [x[1] for x in exact], atol=1e-11)
    assert fit["gap"].sample(5).shape == (5, pupils, 3)


def test_a_sum_over_a_shared_plate_keeps_its_elements_independent():
    rng = np.random.default_rng(3)
    X, y = rng.normal(size=(20, 3, 2)), rng.normal(size=20)
    g = vmp.FactorGraph()
    row, feature = g.plate("row", 20), g.plate("feature", 3)
    a, b = (g.add(name, vmp.Normal(0, sd=2), feature) for name in "ab")
    parts = g.data("A", X[..., 0], (row, feature)) * a + g.data("B", X[..., 1], (row, feature)) * b
    g.add("y", vmp.Normal(vmp.sum(parts, over=feature), sd=0.7), row, y)
    g.joint(a, b)
    fit = vmp.infer(g, tol=1e-12, param_tol=1e-8, q="mean-field")
    _, mean, cov = regression(X.reshape(20, 6), y, np.full(6, 2.0))
    blocks = np.linalg.inv(np.linalg.inv(cov).reshape(3, 2, 3, 2)[range(3), :, range(3)])
    np.testing.assert_allclose(np.c_[fit["a"].mean, fit["b"].mean].ravel(), mean, atol=1e-7)
    np.testing.assert_allclose(np.c_[fit["a"].var, fit["b"].var], blocks.diagonal(0, 1, 2), atol=1e-12)


def test_a_chain_joint_with_a_coefficient():
    rng = np.random.default_rng(4)
    x, y = rng.normal(size=(2, 70))
    g = vmp.FactorGraph()
    time = g.plate("time", 70, lengths=[30, 40])
    level = g.chain("level", vmp.Normal(0, sd=0.4), lambda previous: vmp.Normal(previous, sd=0.4), time)
    weight = g.add("weight", vmp.Normal(0, sd=2))
    g.add("y", vmp.Normal(level + weight * g.data("x", x, time), sd=0.7), time, y)
    g.joint(level, weight)
    fit = vmp.infer(g)
    sums = linalg.block_diag(np.tri(30), np.tri(40), 1.0)
    evidence, mean, cov = regression(np.c_[sums[:70, :70], x], y, [0.4] * 70 + [2])
    assert fit.elbo == pytest.approx(evidence, abs=1e-9)
    np.testing.assert_allclose(np.append(fit["level"].mean, fit["weight"].mean), sums @ mean, atol=1e-10)
    np.testing.assert_allclose(fit["level"].var, (sums @ cov @ sums.T).diagonal()[:70], atol=1e-11)
    np.testing.assert_allclose(fit["level"].pairwise[31:], (sums @ cov @ sums.T).diagonal(1)[30:69], atol=1e-11)
    assert not fit["level"].pairwise[[0, 30]].any()


def test_a_precision_that_float64_cannot_invert_is_refused():
    times = 1.7e9 + np.arange(100)
    g = vmp.FactorGraph()
    row = g.plate("row", 100)
    intercept, slope = g.add("intercept", vmp.Normal(0, sd=1e10)), g.add("slope", vmp.Normal(0, sd=1))
    effect = g.add("effect", vmp.Normal(0, sd=1), g.plate("group", 5))
    mean = intercept + slope * g.data("time", times, row) + effect[g.data("who", np.arange(100) % 5, row)]
    g.add("y", vmp.Normal(mean, sd=1), row, observed=np.cos(times))
    g.joint(intercept, slope, effect)
    with pytest.raises(vmp.NumericalError, match="centre any covariate"):
        vmp.infer(g)


def test_members_that_multiply_are_refused():
    g = vmp.FactorGraph()
    a, b = g.add("a", vmp.Normal(1, sd=1)), g.add("b", vmp.Normal(1, sd=1))
    g.add("y", vmp.Normal(a * b, sd=1), observed=2.0)
    g.joint(a, b)
    with pytest.raises(vmp.ModelError, match=r"p\(y\).*not quadratic"):
        vmp.infer(g)
