"""With every parameter learned, the ELBO is BayesPy's, update for update."""

import numpy as np
import pytest
from bayespy import nodes
from bayespy.inference import VB

import vmp


def assert_same_bounds(engine, order, observed, peers):
    inference = VB(observed, *peers)
    for _ in range(4):
        for name, peer in zip(order, peers):
            engine.update(name)
            peer.update()
        assert engine.elbo() == pytest.approx(inference.compute_lowerbound(), abs=1e-8)


def hold_priors(engine, *names):
    """Sets some beliefs to their priors, as BayesPy starts them."""
    for variable in map(engine.graph.__getitem__, names):
        engine.assign(*engine.trusted(variable, [*engine.graph.densities(variable), variable]))


def test_hidden_markov_model():
    y, centres = np.random.default_rng(0).normal(0.5, 2, 40), np.array([-1.0, 0.4, 2.0])
    g = vmp.FactorGraph()
    state, time = g.plate("state", 3), g.plate("time", 40)
    start, transition = g.add("start", vmp.Dirichlet([0.5, 1.5, 2])), g.add("A", vmp.Dirichlet([2, 0.7, 1.2]), state)
    mean = g.add("mean", vmp.Normal(g.data("centres", centres, state), precision=0.8), state)
    noise = g.add("noise", vmp.Gamma(3, rate=2), state)
    z = g.chain("z", vmp.Categorical(start), lambda z: vmp.Categorical(transition[z]), time)
    g.add("y", vmp.Normal(mean[z], precision=noise[z]), time, y)
    engine = vmp.Engine(g)
    hold_priors(engine, "start", "A", "mean", "noise")

    start, transition = nodes.Dirichlet([0.5, 1.5, 2]), nodes.Dirichlet([2, 0.7, 1.2], plates=(3,))
    mean, noise = nodes.GaussianARD(centres, 0.8, plates=(3,), shape=()), nodes.Gamma(3, 2, plates=(3,))
    z = nodes.CategoricalMarkovChain(start, transition, states=40)
    observed = nodes.Mixture(z, nodes.GaussianARD, mean, noise)
    observed.observe(y)
    assert_same_bounds(engine, ["z", "start", "A", "mean", "noise"], observed, [z, start, transition, mean, noise])


def test_linear_dynamical_system():
    rng = np.random.default_rng(1)
    y, guess = rng.normal(size=(3, 30)), rng.normal(size=(3, 2))
    seen = rng.random((3, 30)) > 0.2
    g = vmp.FactorGraph()
    output, time = g.plate("output", 3), g.plate("time", 30)
    dynamics = g.add("A", vmp.Normal(0.4 * np.eye(2), precision=3))
    innovation, noise = g.add("innovation", vmp.Gamma([3, 3], rate=2)), g.add("noise", vmp.Gamma(2, rate=1.5))
    loadings = g.add("C", vmp.Normal(g.data("guess", guess, output), precision=1.7), output)
    first = vmp.Normal([0.5, -1], precision=0.3)
    x = g.chain("x", first, lambda x: vmp.Normal(dynamics @ x, precision=innovation), time)
    g.add("y", vmp.Normal(loadings @ x, precision=noise), (output, time), np.where(seen, y, np.nan))
    engine = vmp.Engine(g)
    hold_priors(engine, "A", "innovation", "noise", "C")

    dynamics = nodes.GaussianARD(0.4 * np.eye(2), 3, shape=(2,), plates=(2,))
    innovation, noise = nodes.Gamma(3, 2, plates=(2,)), nodes.Gamma(2, 1.5)
    loadings = nodes.GaussianARD(guess[:, None], 1.7, shape=(2,), plates=(3, 1))
    x = nodes.GaussianMarkovChain([0.5, -1], 0.3 * np.eye(2), dynamics, innovation, n=30)
    observed = nodes.GaussianARD(nodes.SumMultiply("i,i", loadings, x), noise)
    observed.observe(y, mask=seen)
    peers = [x, dynamics, innovation, loadings, noise]
    assert_same_bounds(engine, ["x", "A", "innovation", "C", "noise"], observed, peers)
