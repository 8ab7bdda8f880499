"""The kernels of tilted moments, against sums over a very fine grid."""

import numpy as np
import pytest
from scipy import special, stats

from vmp.kernels.quadrature import thresholds, tilted

CAVITIES = [(m, sd) for sd in (0.01, 0.3, 1.2, 1.9, 4.0, 60.0) for m in (-45.0, -6.0, 0.3, 9.0)]
MEAN, SD = np.array(CAVITIES).T


def on_a_grid(log_density):
    """(3, cavities). The grid is dense near zero, where each likelihood bends, and across each cavity."""
    found = []
    for mean, sd in CAVITIES:
        x = np.unique(np.r_[mean + sd * np.linspace(-14, 14, 8001), np.linspace(-60, 20, 16001)])
        z = (x - mean) / sd
        logs = log_density(x) - 0.5 * z * z + np.log(np.gradient(z) / np.sqrt(2 * np.pi))
        weights = special.softmax(logs)
        found.append((special.logsumexp(logs), weights @ z, weights @ (z - weights @ z) ** 2))
    return np.array(found).T


@pytest.mark.parametrize(("low", "high"), [(0.0, np.inf), (-np.inf, 1.0), (-0.5, 2.0)])
def test_logistic_noise(low, high):
    truth = on_a_grid(
        lambda x: special.log_expit(high - x) + special.log_expit(x - low) + np.log1p(-np.exp(low - high))
    )
    assert np.array(thresholds.logistic(MEAN, SD**2, np.array(low), np.array(high))) == pytest.approx(truth, abs=1e-4)


def test_gaussian_noise():
    found = tilted.interval(MEAN, SD**2, np.array(1.0), np.array(np.inf), np.array(4.0))
    assert np.array(found) == pytest.approx(on_a_grid(lambda x: special.log_ndtr((x - 1) / 2)), abs=2e-5)


@pytest.mark.parametrize(
    "log_density",
    [
        lambda x: -np.exp(np.minimum(x, 500)),
        lambda x: 300 * x - np.exp(np.minimum(x, 500)),
        lambda x: -2 * np.abs(x - 0.2),
        lambda x: -2 * np.log1p(x * x / 3),
    ],
)
def test_quadrature_of_walls_peaks_kinks_and_heavy_tails(log_density):
    truth, found = on_a_grid(log_density), np.array(tilted.quadrature(log_density, MEAN, SD**2))
    assert found[0] == pytest.approx(truth[0], abs=3e-3)
    assert (abs(found[1] - truth[1]) < 3e-3 * np.sqrt(truth[2])).all()
    assert found[2] == pytest.approx(truth[2], rel=5e-3)


@pytest.mark.parametrize(("low", "high"), [(-1, 0.2), (-np.inf, -12), (29, 31), (35, np.inf), (2, 2.3), (-9, 9)])
def test_a_truncated_normal(low, high):
    log, *moments = tilted.truncated(np.array(float(low)), np.array(float(high)))
    truth = stats.truncnorm(low, high)
    assert moments == pytest.approx(truth.stats(), rel=1e-6, abs=1e-12)
    assert log == pytest.approx(stats.norm.logpdf(moments[0]) - truth.logpdf(moments[0]))
