import numpy as np
import pytest

from vmp.kernels.contraction.lookups import Codes, SparseProduct
from vmp.kernels.contraction.planner import Operand, Planner
from vmp.kernels.contraction.tensors import Input, Rows, Source

ENTRIES = 100_000


@pytest.mark.parametrize("rank", [2, 21])
def test_a_factorisations_entries_and_their_gradient_match_plain_indexing(rank):
    rng, planner = np.random.default_rng(0), Planner()
    i, j = rng.integers(30_000, size=ENTRIES), rng.integers(500, size=ENTRIES)
    a, b, weights = rng.normal(size=(30_000, rank)), rng.normal(size=(rank, 500)), rng.normal(size=ENTRIES)
    beliefs = {"ik": a, "kj": b, "n": weights}
    left, right, weight = (Operand(Input(x.shape, x.copy, [Source()]), tuple(axes)) for axes, x in beliefs.items())
    counts = rng.uniform(1, 2, ENTRIES)
    links = [Operand(Codes(i, 30_000), ("n", "i")), Operand(Codes(j, 500), ("n", "j"))]

    dots, expected = planner.contract([left, right, *links], ("n",)).tensor, (a[i] * b.T[j]).sum(1)
    assert len(dots.inputs) == 4
    np.testing.assert_allclose(dots.take(0, Rows(np.array([7, 9]))), expected[[7, 9]], atol=1e-12)
    np.testing.assert_allclose(dots.get(), expected, atol=1e-12)

    known = Operand(planner.constant(counts), ("n",))
    gradient, expected = planner.contract([weight, known, right, *links], ("i", "k")), np.zeros(a.shape)
    np.add.at(expected, i, (weights * counts)[:, None] * b.T[j])
    assert not isinstance(gradient.tensor, SparseProduct) and gradient.axes == ("i", "k")
    np.testing.assert_allclose(gradient.tensor.get(), expected, atol=1e-10)
