import numpy as np
import pytest

from vmp.kernels.contraction.planner import Operand, Planner


@pytest.mark.parametrize("rows", ["t", "ut"])
def test_a_sum_of_thin_products_matches_its_terms(rows):
    rng, planner = np.random.default_rng(0), Planner()
    sizes = {"u": 2, "t": 9000, "k": 5, "i": 2, "j": 3}
    terms, expected = [], 0.0
    for weight, *subscripts in [
        (-0.5, rows + "ij", "jki"),
        (2.0, rows, "k"),
        (1.0, "i" + rows, "i"),
        (3.0, "k"),
        (1.5, ""),
    ]:
        arrays = [np.asarray(rng.normal(size=[sizes[axis] for axis in own])) for own in subscripts]
        operands = [Operand(planner.constant(array), tuple(own)) for array, own in zip(arrays, subscripts)]
        terms.append((weight, planner.contract(operands, (*rows, "k"))))
        ones = np.ones([sizes[axis] for axis in rows + "k"])
        expected = expected + weight * np.einsum(",".join([*subscripts, f"{rows}k->{rows}k"]), *arrays, ones)
    np.testing.assert_allclose(planner.add(terms, (*rows, "k")).tensor.get(), expected, atol=1e-12)
