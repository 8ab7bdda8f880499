import numpy as np
import pytest
from scipy import sparse

from vmp.kernels.precision.sparse_gaussian import SparsePattern


def mixed_model(levels, fixed, width=1):
    """The precision of a regression on `width` effects for each level of each factor, and `fixed` more."""
    rng = np.random.default_rng(0)
    count = len(levels[0])
    designs = [
        sparse.csr_array((rng.normal(size=count), (np.arange(count), level))) for level in levels for _ in range(width)
    ]
    design = sparse.hstack([sparse.csr_array(rng.normal(size=(count, fixed))), *designs])
    return sparse.coo_array(design.T @ design + sparse.eye_array(design.shape[1]))


def nested(groups, width=1):
    leaves = np.arange(groups)
    return mixed_model([leaves // 27, leaves, leaves // 3, leaves // 9], 3, width)


def path(length):
    return sparse.diags_array([-1, 2.1, -1], offsets=[-1, 0, 1], shape=(length, length))


MATRICES = {
    "single": lambda: sparse.eye_array(1) * 3,
    "diagonal": lambda: sparse.diags_array(np.arange(1.0, 40)),
    "dense": lambda: mixed_model([np.zeros(30, int)], 9),
    "path": lambda: path(200),
    "grid": lambda: sparse.kronsum(path(20), path(20)),
    "cube": lambda: sparse.kronsum(sparse.kronsum(path(9), path(9)), path(9)),
    "wide blocks": lambda: sparse.kron(path(20), np.eye(40) + 0.1),
    "nested": lambda: nested(150, width=2),
    "crossed": lambda: mixed_model(np.random.default_rng(0).integers([300, 60], size=(900, 2)).T, 4),
}


@pytest.mark.parametrize("name", MATRICES)
def test_matches_dense_algebra(name):
    matrix = sparse.coo_array(MATRICES[name]())
    size = matrix.shape[0]
    pattern = SparsePattern(matrix.row, matrix.col, size)
    linear = np.random.default_rng(1).normal(size=(2, size))
    for scale in (1, 3):
        factor = pattern.factorize(scale * matrix.data)
        inverse = np.linalg.inv(scale * matrix.toarray())
        assert factor.log_pivots.sum() == pytest.approx(-np.linalg.slogdet(inverse)[1], rel=1e-11)
        np.testing.assert_allclose(factor.selected_inverse(), inverse[matrix.row, matrix.col], atol=1e-12)
        np.testing.assert_allclose(factor.solve(linear), linear @ inverse, atol=1e-11)
        np.testing.assert_allclose(factor.solve(linear[0]), inverse @ linear[0], atol=1e-11)
        root = factor.sample(np.eye(size))
        np.testing.assert_allclose(root.T @ root, inverse, atol=1e-12)


def test_entries_add_up_and_are_symmetrised():
    factor = SparsePattern(np.array([0, 0, 1, 1]), np.array([0, 0, 0, 1]), 2).factorize(np.array([1, 2, 2, 4]))
    inverse = np.linalg.inv([[3, 1], [1, 4]])
    np.testing.assert_allclose(factor.selected_inverse(), inverse[[0, 0, 1, 1], [0, 0, 0, 1]])


def test_nested_effects_make_no_fill_outside_a_small_tail():
    matrix = nested(20_000, width=2)
    size = matrix.shape[0]
    assert SparsePattern(matrix.row, matrix.col, size).stored_entries < (matrix.nnz + size) / 2 + 50**2


def test_a_grid_with_a_hub_has_the_fill_of_a_good_ordering():
    """George's nested dissection takes 7.75 n log2(side) entries, and a band n side."""
    grid = sparse.kronsum(path(200), path(200))
    matrix = sparse.coo_array(sparse.block_array([[[[1]], np.ones((1, 200**2))], [None, grid]]))
    assert SparsePattern(matrix.row, matrix.col, 200**2 + 1).stored_entries < 7.75 * 200**2 * np.log2(200)


@pytest.mark.parametrize("node", [0, 50])
def test_indefinite_gives_nan(node):
    matrix = nested(100)
    values = np.where((matrix.row == node) & (matrix.col == node), -1, matrix.data)
    factor = SparsePattern(matrix.row, matrix.col, matrix.shape[0]).factorize(values)
    assert np.isnan(factor.log_pivots.sum()) and np.isnan(factor.selected_inverse()).all()
    assert np.isnan(factor.solve(np.ones(matrix.shape[0]))).all()


def test_elimination_leaves_the_rest_to_the_tail_once_fill_runs_away(monkeypatch):
    matrix = mixed_model(np.random.default_rng(0).integers(1500, size=(2, 9000)), 1)
    thorough = SparsePattern(matrix.row, matrix.col, matrix.shape[0])
    monkeypatch.setattr("vmp.kernels.precision.fill_reducing.MOST_FILL", 0)
    pattern = SparsePattern(matrix.row, matrix.col, matrix.shape[0])
    assert pattern.stored_entries > thorough.stored_entries
    linear = np.random.default_rng(1).normal(size=matrix.shape[0])
    np.testing.assert_allclose(matrix @ pattern.factorize(matrix.data).solve(linear), linear, atol=1e-9)
