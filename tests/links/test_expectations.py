"""The kernels, against adaptive integration and finite differences."""

import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

from vmp.kernels import links
from vmp.kernels.links import softmax_bound
from vmp.kernels.quadrature import gamma_moments

CURVES = {
    "softplus": (links.softplus, lambda x: np.logaddexp(0, x)),
    "probit of 1": (lambda q: links.log_probit(q, 1.0), special.log_ndtr),
    "probit of 0": (lambda q: links.log_probit(q, 0.0), lambda x: special.log_ndtr(-x)),
}


@pytest.mark.parametrize("curve", CURVES)
def test_links_have_nine_digits_at_any_mean_and_variance(curve):
    kernel, function = CURVES[curve]
    sds = np.array([1e-3, 0.049, 0.19, 0.49, 0.99, 1.01, 4.9, 49, 9e3, 1e6])
    means, sds = (x.ravel() for x in np.meshgrid([-50, -3, 0.4, 2, 50], sds))
    value, (by_mean, by_variance) = kernel((means, sds**2))
    for i, (mean, sd) in enumerate(zip(means, sds)):
        bends = np.concatenate([-(10.0 ** np.arange(7)), [0], 10.0 ** np.arange(7)])
        points = [z for z in (bends - mean) / sd if abs(z) < 9]

        def integrand(z, mean=mean, sd=sd):
            density = np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
            return np.array([1, z, z * z - 1]) * (function(mean + sd * z) - function(mean)) * density

        level, slope, bend = integrate.quad_vec(integrand, -9, 9, points=points, epsrel=1e-11, limit=60)[0]
        assert value[i] == pytest.approx(function(mean) + level, rel=1e-9, abs=2e-9)
        assert by_mean[i] == pytest.approx(slope / sd, rel=1e-7, abs=1e-7)
        assert by_variance[i] == pytest.approx(bend / sd**2 / 2, rel=1e-6, abs=1e-6)


def test_the_compiled_softplus_agrees_with_the_array_one():
    rng = np.random.default_rng(0)
    means = np.append(rng.normal(size=996) * 10 ** rng.uniform(-2, 3, 996), [0.0, 1e9, -1e9, np.log(2**0.5 - 1)])
    for sds in (np.full(1000, 1e-9), rng.uniform(0.2, 0.5, 1000), 10 ** rng.uniform(-3, 6, 1000)):
        value, slopes = links.softplus((np.tile(means, 300), np.tile(sds**2, 300)))
        few = [links.softplus((m, s**2)) for m, s in zip(np.split(means, 10), np.split(sds, 10))]
        expected = np.concatenate([[x, *rest] for x, rest in few], 1)
        np.testing.assert_allclose(np.array([value, *slopes])[:, -1000:], expected, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("shape", [0.2, 0.6, 5.5, 101.0, 1e6])
def test_gamma_expectations_and_their_derivatives(shape):
    mean, mean_log = np.array(3.0), special.digamma(shape) - np.log(shape / 3)
    assert gamma_moments.variance(mean, mean_log)[0] == pytest.approx(9 / shape, rel=1e-8)

    def expected(mean, variance):
        q = stats.gamma(mean**2 / variance, scale=variance / mean)
        ends = np.log([q.ppf(1e-14), q.isf(1e-14)])
        logs = np.linspace(*ends, 20_001)
        weights = special.softmax(q.logpdf(np.exp(logs)) + logs)
        return weights @ special.gammaln(np.exp(logs))

    variance = np.array(9 / shape)
    (value,), (by_mean, by_variance) = gamma_moments.average(lambda x: [special.gammaln(x)], mean, variance)
    assert value == pytest.approx(expected(3.0, variance), abs=1e-8)
    assert by_mean == pytest.approx((expected(3.001, variance) - expected(2.999, variance)) / 0.002, rel=1e-4)
    rise = expected(3.0, 1.001 * variance) - expected(3.0, 0.999 * variance)
    assert by_variance == pytest.approx(rise / (0.002 * variance), rel=1e-3)


@pytest.mark.parametrize("spread", [0.03, 1.0, 30.0])
def test_the_softmax_bound_is_a_bound_with_the_right_gradient(spread):
    rng = np.random.default_rng(0)
    mean, root = rng.normal(size=4), spread * rng.normal(size=(4, 4))
    value, (by_mean, by_cov) = softmax_bound.log_sum_exp((mean, root @ root.T))
    noise = rng.normal(size=(100_000, 4))
    truth = special.logsumexp(mean + np.concatenate([noise, -noise]) @ root.T, 1).mean()
    assert truth - 1e-4 < value < truth + (1e-4 if spread < 0.1 else np.inf)

    def bound(x):
        return softmax_bound.log_sum_exp((x[:4], x[4:].reshape(4, 4) @ x[4:].reshape(4, 4).T))[0]

    numeric = optimize.approx_fprime(np.append(mean, root), bound, 1e-6)
    np.testing.assert_allclose(np.append(by_mean, 2 * by_cov @ root), numeric, atol=1e-4)


def test_the_series_for_narrow_logits_agrees_with_a_long_quadrature():
    rng, (nodes, weights) = np.random.default_rng(0), links.hermite(40)
    means, sds = rng.normal(0, 3, 500), rng.uniform(0, 0.25, 500)
    value, slopes = links.softplus((np.tile(means, 100), np.tile(sds**2, 100)))
    points = means + sds * nodes[:, None]
    curves = np.logaddexp(0, points), special.expit(points), 0.5 * special.expit(points) * special.expit(-points)
    np.testing.assert_allclose(np.array([value, *slopes])[:, :500], weights @ np.array(curves), rtol=0, atol=1e-9)


def test_the_compiled_softmax_bound_agrees_with_the_array_one():
    rng = np.random.default_rng(0)
    mean, roots = rng.normal(0, 5, (300, 4)), rng.normal(size=(300, 4, 4)) * 10 ** rng.uniform(-4, 0, (300, 1, 1))
    tiled = ((np.tile(mean, (n, 1)), np.tile(roots @ roots.mT + 3.0, (n, 1, 1))) for n in (7, 1))
    (value, slopes), (few, own) = map(softmax_bound.log_sum_exp, tiled)
    for ours, theirs in zip((value, *slopes), (few, *own)):
        np.testing.assert_allclose(ours[-300:], theirs, atol=1e-10)
