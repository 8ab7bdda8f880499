"""A loop of fits does not pile up the data of those that were dropped."""

import gc
import weakref

import numpy as np

import vmp
from vmp.kernels.memory import Garbage


def test_dropped_fits_are_freed_by_the_size_of_their_data(monkeypatch):
    monkeypatch.setattr("vmp.inference._SPENT", Garbage(2500))
    rng, held = np.random.default_rng(0), []
    gc.disable()
    try:
        for _ in range(6):
            fit = vmp.infer(vmp.models.glm(rng.normal(size=(100, 9)), rng.integers(2, size=100)))
            held.append(weakref.ref(fit.graph["y"].observed))
        assert [x() is None for x in held[:2]] == [True, True]
        assert held[-1]() is not None
    finally:
        gc.enable()
