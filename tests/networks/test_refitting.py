"""A fit after `g.observe` is the fit of a graph that was built with those values."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import vmp

from .oracle import NO_YES

ROWS = 40


def regression(g, row):
    w = g.add("w", vmp.Normal(np.zeros(2), sd=3))
    g.add("y", vmp.Normal(g.data("x", np.ones((ROWS, 2)), row) @ w, sd=0.5), row)
    return lambda rng: {"x": rng.normal(size=(ROWS, 2)), "y": rng.normal(size=ROWS)}


def mixture(g, row):
    mean = g.add("w", vmp.Normal(0, sd=10), g.plate("cluster", 2))
    g.add("y", vmp.Normal(mean[g.add("z", vmp.Categorical([0.5, 0.5]), row)], sd=1), row)
    return lambda rng: {"y": rng.normal(size=ROWS) + rng.choice([-4, 4], ROWS)}


def learned(g, row):
    a = g.add("a", vmp.Table(vmp.Dirichlet(1), states=NO_YES), row)
    g.add("y", vmp.Table(g.add("w", vmp.Dirichlet([1, 1]), g.plate("k", 2))[a], states=NO_YES), row)
    return lambda rng: {name: rng.choice([*NO_YES, None], ROWS, p=[0.5, 0.3, 0.2]) for name in "ay"}


def walk(g, row):
    w = g.chain("w", vmp.Normal(0, sd=1), lambda before: vmp.Normal(before, sd=0.5), row)
    g.add("y", vmp.Normal(w, sd=1), row)
    return lambda rng: {"y": np.where(rng.random(ROWS) < 0.3, np.nan, rng.normal(size=ROWS))}


def logistic(g, row):
    g.add("y", vmp.Bernoulli(logits=g.add("w", vmp.Normal(0, sd=2)) * g.data("x", np.ones(ROWS), row)), row)
    return lambda rng: {"x": rng.normal(size=ROWS), "y": rng.integers(2, size=ROWS)}


def groups(g, row):
    w = g.add("w", vmp.Normal(0, sd=g.add("sd", vmp.HalfNormal(1))), g.plate("group", 4))
    g.add("y", vmp.Normal(w[g.data("who", np.arange(ROWS) % 4, row)], sd=1), row)
    return lambda rng: {"y": rng.normal(size=ROWS), "who": rng.integers(4, size=ROWS)}


@pytest.mark.parametrize("model", [regression, mixture, learned, walk, logistic, groups])
def test_refits_match_new_graphs_and_compile_nothing(model, compilations, tmp_path):
    g, rng, fits = vmp.FactorGraph(), np.random.default_rng(0), []
    draw = model(g, g.plate("row", ROWS))
    for _ in range(3):
        compilations.clear()
        for name, values in draw(rng).items():
            g.observe(name, values)
        fits.append(vmp.infer(g))
        assert np.isfinite(fits[-1]["w"].mean).all()
    assert not compilations or fits[-1].mixture is not None  # whose parts have an engine of their own
    fit = fits[1]
    fresh = vmp.infer(fit.graph.without(()))
    assert type(fresh) is not vmp.fitting.refitting.Refit and list(fit) == list(fresh)
    fit.save(tmp_path / "fit")
    for own in (fit, vmp.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
        assert_allclose(own.log_evidence, fresh.log_evidence, atol=1e-3)
        for name in fresh:
            assert_allclose([own[name].mean, own[name].sd], [fresh[name].mean, fresh[name].sd], atol=3e-3)
        assert_allclose(own.predict("y").mean, fresh.predict("y").mean, atol=3e-3)


def test_new_values_that_change_the_structure_are_still_right():
    g = vmp.FactorGraph()
    mean = g.add("mean", vmp.Normal(0, sd=1))
    for i in range(10):
        g.add(f"y{i}", vmp.Normal(mean, sd=1), observed=0.0)
    for value in (11.0, 22.0, 33.0, 1e9, None):
        g.observe("y3", value)
        assert_allclose(vmp.infer(g)["mean"].mean, (value or 0) / 11, atol=1e-9)


def test_a_copy_shares_the_engine_and_not_the_values(compilations):
    g = vmp.FactorGraph()
    g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)), sd=1))
    g.observe("y", 2.0)
    vmp.infer(g)
    other = g.copy()
    other.observe("y", 4.0)
    compilations.clear()
    fits = [vmp.infer(graph) for graph in (other, g, other)]
    assert_allclose([(fit["mean"].mean, fit["mean"].var) for fit in fits], [(2, 0.5), (1, 0.5), (2, 0.5)])
    assert not compilations
