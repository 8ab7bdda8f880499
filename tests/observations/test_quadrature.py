"""The quadrature over predictors against a closed form, and the compiled jets against that quadrature."""

import numpy as np
import pytest

from vmp.factors import negative_binomial, ordinal, zero_inflated
from vmp.kernels.quadrature import laws, smooth

RNG = np.random.default_rng(0)
ALL = np.ones(())


@pytest.mark.parametrize("sd", [0.0, 0.03, 0.4, 1.2])
def test_an_exponential_of_three_correlated_predictors(sd):
    slopes, mean, root = np.array([0.7, -0.4, 0.2]), RNG.normal(size=(3, 5)), np.tril(RNG.uniform(0.3, 0.6, (3, 3)))
    cov, where = sd**2 * root @ root.T, np.array([1, 0, 1, 1, 1])
    curve = smooth.Curve(lambda a, b, c, weight: -weight * np.exp(0.7 * a - 0.4 * b + 0.2 * c), 3)
    pairs = {(i, j): cov[i, j] for i in range(3) for j in range(i + 1)}
    value, gradient, hessian = smooth.expected(curve, mean, pairs, [np.array(2.0)], where)
    exact = -2 * where * np.exp(slopes @ mean + 0.5 * slopes @ cov @ slopes)
    assert value == pytest.approx(exact, rel=1e-7)
    assert gradient == pytest.approx(np.outer(slopes, exact), rel=1e-5)
    assert hessian == pytest.approx(np.multiply.outer(np.outer(slopes, slopes), exact), rel=1e-3)


N = 5000
COUNTS, SHARES, FLAGS = 1.0 * RNG.poisson(1.0, N), RNG.uniform(0.01, 0.99, N), RNG.integers(2, size=(2, N)) * 1.0
JETS = [
    (laws.WEIBULL_DENSITY, [np.log(SHARES), FLAGS[0]]),
    (laws.survival(laws.NORMAL), [3 * RNG.normal(size=N), np.array(np.inf)]),
    (laws.BETA_DENSITY, [np.log(SHARES), np.log1p(-SHARES)]),
    (negative_binomial._POWERS, [COUNTS]),
    (zero_inflated._POISSON, [COUNTS]),
    (ordinal._LEARNED["logits"], [FLAGS[0], np.maximum(FLAGS[1], 1 - FLAGS[0])]),
]


@pytest.mark.parametrize(("curve", "known"), JETS, ids=[curve.jet for curve, _ in JETS])
def test_a_jet_is_its_curve(curve, known):
    """One row in fifty is too wide for the jet."""
    rng = np.random.default_rng(1)
    means, sd = [rng.uniform(0.5, 2, N), rng.normal(0, 0.5, N)], np.where(np.arange(N) % 50, 0.005, 0.4)
    if curve.jet == "ordered_logit":
        means[0], sd = means[0] * known[0] * known[1], np.minimum(sd, 0.005) * known[0] * known[1]
    cov = {(0, 0): sd**2, (1, 0): 0.002 * sd, (1, 1): np.array(0.005**2)}
    fused, plain = (smooth.expected(x, means, cov, known, ALL) for x in (curve, curve._replace(jet=None)))
    moving = sd > 0  # an outer level has no width to move
    assert np.allclose(fused[0], plain[0], rtol=1e-5, atol=1e-6)
    assert np.allclose(fused[1][1], plain[1][1], rtol=1e-4, atol=1e-5)
    assert np.allclose(fused[1][0, moving], plain[1][0, moving], rtol=1e-4, atol=1e-5)
    assert np.allclose(fused[2][..., moving], plain[2][..., moving], rtol=5e-3, atol=2e-3)
