import signal

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from vmp.kernels.assignments.product_pass import all_logits, draw, product_pass
from vmp.kernels.threads import using_threads


def problem(rows, order, states):
    rng = np.random.default_rng(0)
    data, pairs = rng.normal(size=(rows, order)), np.transpose(np.triu_indices(order + 1))
    weights = rng.normal(size=(len(pairs), states))
    weights[-1, 1::3] -= 1e4  # states that are empty throughout
    columns = np.c_[data, np.ones(rows)]
    return data, pairs, weights, columns[:, pairs[:, 0]] * columns[:, pairs[:, 1]], rng


SHAPES = [(1, 1, 1), (255, 0, 2), (1000, 3, 5), (70_001, 2, 10), (300, 30, 2), (513, 2, 49)]


@pytest.mark.parametrize("shape", SHAPES)
def test_matches_dense_softmax(shape):
    data, pairs, weights, features, rng = problem(*shape)
    counts = rng.uniform(0, 3, len(data))
    normalizer, sums = product_pass(data, pairs, weights, counts)
    assert normalizer == pytest.approx(counts @ logsumexp(features @ weights, axis=1), rel=1e-12)
    expected = features.T @ (counts[:, None] * softmax(features @ weights, axis=1))
    np.testing.assert_allclose(sums, expected, rtol=1e-9, atol=1e-10)
    np.testing.assert_allclose(all_logits(data, pairs, weights), features @ weights, atol=1e-10)


@pytest.mark.parametrize("shape", SHAPES)
def test_drawn_labels_and_their_sums(shape):
    data, pairs, weights, features, rng = problem(*shape)
    levels = rng.random(len(data))
    labels = draw(data, pairs, weights, levels)
    assert (labels == (softmax(features @ weights, axis=1).cumsum(1) <= levels[:, None]).sum(1)).all()
    expected = features.T @ (labels[:, None] == np.arange(shape[2]))
    np.testing.assert_allclose(product_pass(data, pairs, weights, labels=labels)[1], expected, atol=1e-9)


def test_threads_change_nothing():
    results = []
    for threads in (1, 2):
        with using_threads(threads):
            results.append(product_pass(*problem(70_001, 4, 10)[:3]))
    assert results[0][0] == results[1][0] and (results[0][1] == results[1][1]).all()


def test_a_weight_that_is_not_finite_shows():
    data, pairs, weights, *_ = problem(100, 2, 5)
    weights[0, 2] = np.nan
    assert np.isnan(product_pass(data, pairs, weights)[0])


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_ctrl_c_inside_the_kernel_is_a_keyboard_interrupt():
    data, pairs, weights, _, _ = problem(30_000, 8, 60)
    product_pass(data, pairs, weights)
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(5):
            with using_threads(1), pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
                for _ in range(1000):
                    product_pass(data, pairs, weights)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
