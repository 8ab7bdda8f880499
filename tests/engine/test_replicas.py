import networkx as nx
import numpy as np
import pytest
from scipy import sparse

import vmp
from vmp.engine.replicas.form import Form, suits
from vmp.engine.replicas.passes import Sample
from vmp.engine.replicas.sweeping import Replicas, hand_over
from vmp.kernels.chains import abreast, discrete

_rng = np.random.default_rng(0)
_X = _rng.normal(size=(90, 2)) + 3 * _rng.integers(3, size=(90, 1))
_GAPS = np.where(_rng.random(_X.shape) < 0.2, np.nan, _X)
_CODES = _rng.integers(3, size=(90, 4))


def _by_hand():
    """Rows that count several times, and a precision that is apart from the means."""
    g = vmp.FactorGraph()
    row, mean = g.plate("row", 90, counts=1.0 + _CODES[:, 0]), g.add("mean", vmp.Normal(0, sd=5), g.plate("k", 3))
    z = g.add("z", vmp.Categorical([0.5, 0.3, 0.2]), row)
    g.add("y", vmp.Normal(mean[z], precision=g.add("noise", vmp.Gamma(2, rate=3))), row, _X[:, 0])
    return g


MODELS = {
    "mixture": lambda: vmp.models.gaussian_mixture(_X + 1e6, 3),
    "gaps": lambda: vmp.models.dirichlet_process_mixture(_GAPS, 3, covariance="diagonal"),
    "by hand": _by_hand,
    "sequences": lambda: vmp.models.hmm(_X, 3, lengths=[1, 50, 39]),
    "counts": lambda: vmp.models.hmm(_CODES[:, 0], 3, emission="poisson"),
    "classes": lambda: vmp.models.latent_class(_CODES, 3),
    "raters": lambda: vmp.models.dawid_skene(np.arange(90) % 30, _CODES[:, 0], _CODES[:, 1]),
    "network": lambda: vmp.models.stochastic_block_model(nx.karate_club_graph(), 3),
    "directed": lambda: vmp.models.stochastic_block_model(nx.gn_graph(20, seed=0), 3),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_replica_reaches_a_fixed_point_of_the_engine_and_knows_its_elbo(name):
    engine, rng = vmp.Engine(MODELS[name](), q="mean-field"), np.random.default_rng(0)
    (gate,) = engine.start.gates
    assert suits(engine, gate)
    form, plate = Form(engine, gate), gate.plates[0]
    counts = np.ones(plate.size) if plate.counts is None else plate.counts
    replicas = Replicas(form, 3, Sample(np.arange(plate.size), counts, plate.starts[:-1]))
    replicas.sweep({place: (None, np.eye(3)[rng.integers(3, size=plate.size)].T) for place in range(3)})
    for _ in range(120):
        replicas.sweep({})
    for place in range(3):
        hand_over(form, replicas[place])
        assert engine.elbo() == pytest.approx(replicas.elbos[place] + engine.program.known_energy(), abs=1e-3)
        assert sum(map(engine.residual, engine.blocks)) < 1e-3


def test_chains_abreast_match_chains_alone():
    rng, starts, lanes = np.random.default_rng(0), np.array([0, 1, 25, 40]), abreast.LANES
    unary, initial, transition = (5 * rng.normal(size=(3, *shape, lanes)) for shape in ((40,), (), (3,)))
    transition[1, 0] = initial[2] = -1e100
    probs, pairs, logs = abreast.forward_backward(unary, initial, transition, starts)
    for lane in range(lanes):
        alone = discrete.forward_backward(
            unary[..., lane].T, initial[None, :, lane], transition[None, ..., lane], starts
        )
        np.testing.assert_allclose(probs[..., lane].T, alone.states, atol=1e-10)
        np.testing.assert_allclose(pairs[..., lane], alone.pairs[0], atol=1e-10)
        assert logs[lane] == pytest.approx(alone.log_normalizer.sum()) and pairs[1, 0, lane] == 0


def test_a_mixture_of_sparse_counts_reaches_the_optimum_of_dense_ones():
    def elbo(counts):
        g = vmp.FactorGraph()
        row, words = g.plate("row", 40), g.add("words", vmp.Dirichlet(np.ones(4)), g.plate("k", 2))
        g.add("x", vmp.Multinomial(10, words[g.add("z", vmp.Categorical([0.5, 0.5]), row)]), row, counts)
        return vmp.infer(g).elbo

    counts = np.random.default_rng(0).multinomial(10, np.resize([0.6, 0.3, 0.1, 0, 0, 0.1, 0.3, 0.6], (40, 4)))
    assert elbo(sparse.csr_array(counts)) == pytest.approx(elbo(counts))
