"""From one start, the fixed point and its ELBO agree with BayesPy's."""

import numpy as np
import pytest
from bayespy import nodes as peer
from bayespy.inference import VB
from pytest import approx

import vmp

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def compare(g, observed, latent, start, means=()):
    """`latent` maps names to BayesPy's nodes in the order of update; `start` sets some at fixed values."""
    for name, value in start.items():
        latent[name].initialize_from_value(value.reshape(np.shape(latent[name].random())))
    engine, other = vmp.Engine(g, init=start, q="mean-field"), VB(observed, *latent.values())
    for _ in range(150):
        for name in latent:
            engine.update(name)
    other.update(*latent.values(), repeat=150, tol=-np.inf, verbose=False)
    assert engine.elbo() == approx(other.compute_lowerbound(), rel=1e-10)
    fit = engine.posterior()
    for name in means:
        ours = fit[name].probs if hasattr(fit[name], "probs") else fit[name].mean
        assert np.ravel(ours) == approx(np.ravel(latent[name].get_moments()[0]), rel=1e-5, abs=1e-7)


def test_gaussian_mixture():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    labels, scale = np.arange(45) % 3, np.array([[0.8, 0.1], [0.1, 0.4]])
    X = rng.normal(size=(45, 2)) + 3.5 * np.eye(3, 2)[labels]
    row, k = g.plate("row", 45), g.plate("k", 3)
    z = g.add("z", vmp.Categorical(g.add("w", vmp.Dirichlet([1.5, 0.7, 2.0]))), row)
    m, L = g.add("m", vmp.Normal([0.3, 0.5], precision=0.05), k), g.add("L", vmp.Wishart(3.5, scale), k)
    g.add("x", vmp.MultivariateNormal(m[z], precision=L[z]), row, X)

    m, L = (
        peer.Gaussian([0.3, 0.5], 0.05 * np.eye(2), plates=(3,)),
        peer.Wishart(3.5, np.linalg.inv(scale), plates=(3,)),
    )
    w = peer.Dirichlet([1.5, 0.7, 2.0])
    z = peer.Categorical(w, plates=(45,))
    x = peer.Mixture(z, peer.Gaussian, m, L)
    x.observe(X)
    compare(g, x, {"m": m, "L": L, "w": w, "z": z}, {"z": labels}, "mLz")


def test_regression_with_relevance_priors():
    rng, g = np.random.default_rng(1), vmp.FactorGraph()
    X = rng.normal(size=(30, 3))
    y, row = X @ [2.0, 0.0, -1.0] + 0.5 * rng.normal(size=30), g.plate("row", 30)
    w = g.add("w", vmp.Normal(0.2, precision=g.add("a", vmp.Gamma(np.full(3, 1.5), rate=0.7))))
    g.add("y", vmp.Normal(g.data("X", X, row) @ w, precision=g.add("t", vmp.Gamma(2.5, rate=1.3))), row, y)

    a, t = peer.Gamma(1.5, 0.7, plates=(3,)), peer.Gamma(2.5, 1.3)
    w = peer.GaussianARD(0.2, a, shape=(3,))
    observed = peer.GaussianARD(peer.SumMultiply("i,i", w, X), t)
    observed.observe(y)
    compare(g, observed, {"w": w, "a": a, "t": t}, {}, "wat")


def test_pca_with_missing_values():
    rng, g = np.random.default_rng(2), vmp.FactorGraph()
    loadings = rng.normal(size=(4, 2))
    Y, seen = rng.normal(size=(12, 2)) @ loadings.T + rng.normal(size=(12, 4)), rng.random((12, 4)) > 0.25
    row, column = g.plate("row", 12), g.plate("column", 4)
    s, w = g.add("s", vmp.Normal([0.8, -0.3], sd=0.5), row), g.add("w", vmp.Normal([0.6, 0.9], sd=0.5), column)
    g.add(
        "y", vmp.Normal(s @ w, precision=g.add("t", vmp.Gamma(2.5, rate=1.3))), (row, column), np.where(seen, Y, np.nan)
    )

    s = peer.GaussianARD(np.array([0.8, -0.3]), 4, shape=(2,), plates=(12, 1))
    w, t = peer.GaussianARD(np.array([0.6, 0.9]), 4, shape=(2,), plates=(1, 4)), peer.Gamma(2.5, 1.3)
    observed = peer.GaussianARD(peer.SumMultiply("i,i", s, w), t)
    observed.observe(Y, mask=seen)
    compare(g, observed, {"s": s, "w": w, "t": t}, {"w": loadings}, "swt")


def test_latent_dirichlet_allocation():
    rng, g = np.random.default_rng(3), vmp.FactorGraph()
    documents = np.arange(80) % 4
    topics = np.where(rng.random(80) < 0.85, documents % 2, 1 - documents % 2)
    words, token = 3 * topics + rng.integers(3, size=80), g.plate("token", 80)
    mix = g.add("mix", vmp.Dirichlet([0.6, 0.9]), g.plate("document", 4))
    topic = g.add("topic", vmp.Dirichlet(np.full(6, 0.4)), g.plate("k", 2))
    z = g.add("z", vmp.Categorical(mix[g.data("of", documents, token)]), token)
    g.add("word", vmp.Categorical(topic[z]), token, words)

    mix, topic = peer.Dirichlet([0.6, 0.9], plates=(4,)), peer.Dirichlet(np.full(6, 0.4), plates=(2,))
    z = peer.Categorical(peer.Gate(documents, mix), plates=(80,))
    observed = peer.Categorical(peer.Gate(z, topic))
    observed.observe(words)
    compare(g, observed, {"mix": mix, "topic": topic, "z": z}, {"z": topics}, "z")


def test_nested_mixture():
    rng, g = np.random.default_rng(4), vmp.FactorGraph()
    outer, inner = np.arange(40) % 2, np.arange(40) // 2 % 2
    y, row = rng.poisson(np.array([[2, 25], [70, 150]])[outer, inner]), g.plate("row", 40)
    a, b = g.plate("a", 2), g.plate("b", 2)
    u = g.add("u", vmp.Categorical([0.4, 0.6]), row)
    v = g.add("v", vmp.Categorical(g.add("w", vmp.Dirichlet([1.5, 0.8]), a)[u]), row)
    g.add("y", vmp.Poisson(g.add("rate", vmp.Gamma(1.5, rate=0.03), (a, b))[u, v]), row, y)

    w, rate = peer.Dirichlet([1.5, 0.8], plates=(2,)), peer.Gamma(1.5, 0.03, plates=(2, 2))
    u = peer.Categorical([0.4, 0.6], plates=(40,))
    v = peer.Mixture(u, peer.Categorical, w)
    observed = peer.MultiMixture([u, v], peer.Poisson, rate)
    observed.observe(y)
    compare(g, observed, {"rate": rate, "w": w, "u": u, "v": v}, {"u": outer, "v": inner}, ["rate", "u", "v"])
