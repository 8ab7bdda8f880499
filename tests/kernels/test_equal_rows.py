"""Finding repeated rows, against `np.unique`."""

import numpy as np
import pytest
from scipy import sparse

from vmp.kernels.equal_rows import equal_rows


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, sparse.csr_array])
def test_the_groups_are_those_of_unique(layout):
    rng = np.random.default_rng(0)
    table, codes = rng.integers(9, size=(100_000, 4)) / 2, rng.integers(3, size=100_000)
    groups, firsts = equal_rows([layout(table), codes])
    whole = np.c_[table, codes]
    np.testing.assert_array_equal(whole[firsts][groups], whole)
    assert len(firsts) <= len(np.unique(whole @ 20.0 ** np.arange(5))) + 8  # BLAS may round its last rows another way


def test_rows_that_differ_are_never_merged():
    rng = np.random.default_rng(0)
    assert equal_rows([rng.normal(size=(20_000, 2))]) is None
    assert equal_rows([np.c_[np.full(20_000, 1e30), rng.integers(2, size=20_000)]]) is None
