"""A factor keeps its expanded terms, which must change no result and hold no replaced data."""

import gc
import pickle
import weakref

import numpy as np

import vmp


def line():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    row, noise = g.plate("row", 30), g.add("noise", vmp.Gamma(2, rate=2))
    mean = g.add("slope", vmp.Normal(0, precision=noise)) * g.data("x", rng.normal(size=30), row)
    g.add("y", vmp.Normal(mean, precision=noise), row, observed=np.r_[np.nan, rng.normal(size=29)])
    return g


def test_a_fit_does_not_depend_on_the_fits_before_it():
    used = line()
    vmp.infer(used, q="mean-field"), vmp.infer(used)
    fresh = pickle.loads(pickle.dumps(used))
    for g in (used, fresh):
        g.joint("slope", "noise")
    assert vmp.infer(used).trace.tolist() == vmp.infer(fresh).trace.tolist()


def test_replaced_data_is_freed():
    g = line()
    vmp.infer(g)
    old = weakref.ref(g["x"].values)
    g.observe("x", np.ones(30))
    gc.collect()
    assert old() is None
