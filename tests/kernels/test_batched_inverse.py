import numpy as np
import pytest

from vmp.kernels.batched_inverse import invert_many
from vmp.kernels.threads import using_threads


def random_matrices(count, size):
    roots = np.random.default_rng(0).normal(size=(count, size, size + 2))
    return roots @ roots.transpose(0, 2, 1)


@pytest.mark.parametrize(("count", "size"), [(0, 3), (1, 1), (70, 2), (5000, 10), (130, 50)])
@pytest.mark.parametrize("layout", ["C", "batch last", "strided"])
def test_matches_lapack(count, size, layout):
    matrices = random_matrices(count, size)
    if layout == "batch last":
        matrices = matrices.transpose(1, 2, 0).copy().transpose(2, 0, 1)
    elif layout == "strided":
        matrices = matrices[::2]
    inverse, logdet = invert_many(matrices)
    np.testing.assert_allclose(inverse, np.linalg.inv(matrices), atol=1e-9)
    np.testing.assert_allclose(logdet, np.linalg.slogdet(matrices)[1], atol=1e-10)
    assert matrices.flags.writeable


def test_only_the_indefinite_matrices_give_nan():
    matrices = random_matrices(100, 4)
    matrices[3] *= -1
    matrices[70, 3, 3] = 0
    inverse, logdet = invert_many(matrices)
    bad = np.isin(np.arange(100), [3, 70])
    assert np.isnan(inverse[bad]).all() and np.isnan(logdet[bad]).all()
    assert np.isfinite(inverse[~bad]).all() and np.isfinite(logdet[~bad]).all()


def test_thread_count_changes_nothing():
    matrices = random_matrices(5000, 10)
    with using_threads(1):
        expected = invert_many(matrices)
    with using_threads(3):
        np.testing.assert_equal(invert_many(matrices), expected)
