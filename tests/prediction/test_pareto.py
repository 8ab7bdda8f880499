"""Pareto smoothing, against known tails and ArviZ."""

import numpy as np
import pytest

from vmp.posterior.pareto import smoothed_weights


@pytest.mark.parametrize("k", [0.2, 0.6, 1.1])
def test_the_shape_of_a_pareto_tail_is_found(k):
    logs, found = smoothed_weights(-k * np.log(np.random.default_rng(0).random(400_000)))
    assert found == pytest.approx(k, abs=0.08) and np.exp(logs).sum() == pytest.approx(1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("sd", [0.1, 1.0, 5.0])
def test_the_weights_are_those_of_arviz(sd):
    import arviz

    ratios = np.random.default_rng(0).normal(-300, sd, 3600)
    if arviz.__version__.startswith("0."):
        expected, k = arviz.psislw(ratios.copy())
    else:
        from arviz_stats.base import array_stats

        expected, k = array_stats.psislw(-ratios)  # it takes log likelihoods
    logs, found = smoothed_weights(ratios)
    assert found == pytest.approx(k, abs=1e-9)
    np.testing.assert_allclose(logs, expected, atol=1e-8)


def test_many_rows_are_smoothed_as_each_is_alone():
    ratios = np.random.default_rng(0).normal(size=(4, 500)) * [[0.5], [3], [1], [1]]
    ratios[2], ratios[3] = ratios[2].round(), ratios[3] > 2.6  # ties shorten a tail, or leave none
    logs, shapes = smoothed_weights(ratios)
    for row, own, shape in zip(ratios, logs, shapes):
        alone, k = smoothed_weights(row)
        np.testing.assert_allclose(np.sort(own), np.sort(alone), atol=1e-10)
        assert shape == pytest.approx(k)
    assert np.isinf(shapes).tolist() == [False, False, False, True]
