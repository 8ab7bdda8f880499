import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from vmp.kernels.assignments.lookup_pass import lookup_pass
from vmp.kernels.threads import using_threads


def problem(sizes, classes, rows, spread=1.0):
    rng = np.random.default_rng(0)
    tables = [spread * rng.normal(size=(size, classes)) for size in sizes]
    indices = np.array([rng.integers(size, size=rows) for size in sizes], np.int32)
    indices[0].sort()
    return tables, indices, rng.uniform(0, 3, rows)


def check(tables, indices, counts):
    logits = sum(table[index] for table, index in zip(tables, indices))
    log_normalizer, sums = lookup_pass(tables, indices, counts)
    assert log_normalizer == pytest.approx(counts @ logsumexp(logits, axis=1), rel=1e-11)
    for table, index, result in zip(tables, indices, sums, strict=True):
        expected = np.zeros(table.shape)
        np.add.at(expected, index, counts[:, None] * softmax(logits, axis=1))
        np.testing.assert_allclose(result, expected, rtol=1e-10, atol=1e-25)
    return sums


@pytest.mark.parametrize("spread", [1, 100, 3000])
@pytest.mark.parametrize(
    ("sizes", "classes", "rows"),
    [
        ((5,), 1, 20),
        ((1, 9), 8, 50),
        ((3000, 4000), 50, 12_000),
        ((7, 4), 3, 140_000),
        ((3,) * 30, 11, 200),
        ((4, 5), 131, 40),
    ],
)
def test_matches_dense_softmax(sizes, classes, rows, spread):
    check(*problem(sizes, classes, rows, spread))


def test_impossible_classes_get_exactly_nothing():
    tables, indices, counts = problem((6, 7), 5, 300)
    tables[0][:, 0] = -1e100
    tables[1][:3, 0] = 2000
    tables[1][:, 1] = -np.inf
    tables[1][2, 2] = -1e10
    for sums in check(tables, indices, counts):
        assert not sums[:, :2].any()


def test_no_rows():
    log_normalizer, sums = lookup_pass(*problem((2, 3), 4, 0))
    assert log_normalizer == 0
    np.testing.assert_equal(sums, [np.zeros((2, 4)), np.zeros((3, 4))])


def test_nan_is_passed_on():
    tables, indices, counts = problem((2, 3), 4, 30)
    tables[1][1, 2] = np.nan
    assert np.isnan(lookup_pass(tables, indices, counts)[0])


@pytest.mark.parametrize("index", [-1, 3])
def test_refuses_an_index_outside_its_table(index):
    tables, indices, counts = problem((2, 3), 4, 30)
    indices[1, 5] = index
    with pytest.raises(IndexError):
        lookup_pass(tables, indices, counts)


def test_thread_count_changes_nothing():
    arguments = problem((100, 200), 50, 200_000)
    with using_threads(1):
        expected = lookup_pass(*arguments)
    with using_threads(3):
        np.testing.assert_equal(lookup_pass(*arguments), expected)
