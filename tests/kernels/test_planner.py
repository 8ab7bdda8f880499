import numpy as np
import pytest
from scipy import special as scipy_special

from vmp.kernels import linalg, special, tile_kernels
from vmp.kernels.contraction import dense, tensors
from vmp.kernels.contraction.lookups import Codes
from vmp.kernels.contraction.planner import Operand, Planner


@pytest.mark.parametrize("seed", range(60))
def test_a_contraction_with_look_ups_equals_einsum(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    if seed % 2:  # so that even these sizes are tiled and threaded
        for name, value in (("SMALL", 16), ("_TILE", 64), ("_HEAVY", 16)):
            monkeypatch.setattr(tensors, name, value)
    sizes, planner, operands, arrays = dict(zip("nabcuv", (150, 2, 3, 4, 30, 40))), Planner(), [], []
    for target in rng.choice(list("uv"), rng.integers(3), replace=False):
        codes = rng.integers(sizes[target], size=150)
        operands.append(Operand(Codes(codes, sizes[target]), ("n", target)))
        arrays.append(np.eye(sizes[target])[codes])
    for _ in range(rng.integers(1, 4)):
        axes = tuple(rng.choice(list(sizes), rng.integers(3), replace=False))
        array = rng.normal(size=[sizes[axis] for axis in axes])
        sources = [tensors.Source()] * int(rng.integers(2))
        operands.append(Operand(tensors.Input(array.shape, lambda array=array: array, sources), axes))
        arrays.append(array)
    keep = tuple(axis for axis in sorted({x for operand in operands for x in operand.axes}) if rng.random() < 0.35)
    tensor, axes = planner.contract(operands, keep)
    expected = np.einsum(",".join("".join(x.axes) for x in operands) + "->" + "".join(axes), *arrays, optimize=True)
    assert set(axes) == set(keep)
    if axes:
        rows = tensors.Rows(np.array([0, 1]))
        np.testing.assert_allclose(tensor.take(0, rows), expected[:2], atol=1e-9)
    np.testing.assert_allclose(tensor.get(), expected, atol=1e-9)


def test_the_fused_softmax_and_packed_pairs_equal_the_plain_forms():
    rows = np.random.default_rng(0).normal(size=(700, 5)) * 200
    for ours, theirs in zip(tile_kernels.softmax(rows), special.softmax(rows)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-14)
    pairs = dense.packed_pairs(1)(rows)
    np.testing.assert_array_equal(pairs[:, dense.pair_positions(5)], linalg.outer(rows))


def test_long_gamma_functions_equal_scipys():
    values = np.exp(np.random.default_rng(0).uniform(-25, 25, (300, 300))).T
    digamma, gammaln = special.digamma_and_gammaln(values)
    np.testing.assert_allclose(digamma, scipy_special.digamma(values), rtol=1e-14, atol=1e-14)
    np.testing.assert_allclose(gammaln, scipy_special.gammaln(values), rtol=1e-14, atol=1e-14)


@pytest.mark.parametrize(("count", "order"), [(1, 3), (4, 2), (30, 3), (600, 3), (2, 30)])
def test_inverses_at_every_batch_size(count, order):
    roots = np.random.default_rng(0).normal(size=(count, order, order + 2))
    matrices = roots @ roots.mT
    inverse, logdet = linalg.invert(matrices)
    np.testing.assert_allclose(inverse, np.linalg.inv(matrices), rtol=1e-8, atol=1e-10)
    np.testing.assert_allclose(logdet, np.linalg.slogdet(matrices)[1], atol=1e-10)
    matrices[0] *= -1
    assert np.isnan(linalg.invert(matrices)[1]).tolist() == [True] + [False] * (count - 1)
