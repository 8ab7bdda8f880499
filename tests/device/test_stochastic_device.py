"""Minibatches on a GPU, or on its stand-in."""

import pickle

import numpy as np
import pytest

import vmp

from ..scale import models
from .test_device import rows  # noqa: F401 (a fixture)


def test_stochastic_steps_match_the_cpus(rows):  # noqa: F811
    graph = models.mixture(4 * rows)
    cpu, gpu = (vmp.infer_stochastic(graph, "row", rows, epochs=1, device=where) for where in ("cpu", "cuda"))
    np.testing.assert_allclose(gpu.trace, cpu.trace, rtol=1e-9)
    assert gpu.elbo == pytest.approx(cpu.elbo, rel=1e-9) and b"Resident" not in pickle.dumps(gpu)
