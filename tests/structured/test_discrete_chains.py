"""Discrete chains against the enumeration of every path."""

import itertools
import pickle

import numpy as np
import pytest
from scipy import special, stats

import vmp

MEANS = np.array([-1.0, 0.5, 2.0])
START = np.array([0.2, 0.5, 0.3])
TRANSITION = np.array([[0.7, 0.3, 0.0], [0.1, 0.6, 0.3], [0.25, 0.25, 0.5]])


def enumerate_paths(y, transitions, known=None):
    """The log likelihood of one sequence, its paths and their posterior probabilities."""
    paths = np.array(list(itertools.product(range(3), repeat=len(y))))
    transitions = np.broadcast_to(transitions, (len(y), 3, 3))
    with np.errstate(divide="ignore"):
        steps = np.log(transitions[np.arange(1, len(y)), paths[:, :-1], paths[:, 1:]]).sum(1)
    logs = np.log(START[paths[:, 0]]) + steps + np.nansum(stats.norm.logpdf(y, MEANS[paths], 0.8), 1)
    if known is not None:
        logs[~(np.isnan(known) | (paths == known)).all(1)] = -np.inf
    total = special.logsumexp(logs)
    return total, paths, np.exp(logs - total)


def marginals(paths, probs):
    onehot = np.eye(3)[paths]
    pairs = np.einsum("p,ptj,ptk->tjk", probs, onehot[:, :-1], onehot[:, 1:])
    return np.einsum("p,ptk->tk", probs, onehot), np.concatenate([np.zeros((1, 3, 3)), pairs])


def known_hmm(y, transition=TRANSITION, on=(), lengths=None, counts=None, known=None, joint=True):
    g = vmp.FactorGraph()
    state, time = g.plate("k", 3), g.plate("time", y.shape[-1], lengths=lengths)
    plates = [g.plate("unit", len(y), counts=counts)] if y.ndim > 1 else []
    table = g.data("transition", np.moveaxis(transition, -2, 0), [state, *on])
    z = g.chain("z", vmp.Categorical(START), lambda z: vmp.Categorical(table[z]), time, plates, known, joint)
    g.add("y", vmp.Normal(g.data("mean", MEANS, state)[z], sd=0.8), [*plates, time], y)
    return g


@pytest.mark.parametrize("lengths", [[7], [3, 1, 4], [1], [1, 1]])
@pytest.mark.parametrize("varying", [False, True])
def test_known_parameters_give_the_exact_posterior(lengths, varying):
    rng = np.random.default_rng(0)
    y = rng.normal(0.5, 1.5, sum(lengths))
    y[2:3] = np.nan
    transitions = rng.dirichlet(np.ones(3), (len(y), 3)) if varying else np.tile(TRANSITION, (len(y), 1, 1))
    fit = vmp.infer(known_hmm(y, transitions if varying else TRANSITION, ["time"] * varying, lengths))
    cuts = np.cumsum(lengths)[:-1]
    exact = [enumerate_paths(*part) for part in zip(np.split(y, cuts), np.split(transitions, cuts))]
    states, pairs = map(np.concatenate, zip(*(marginals(*x[1:]) for x in exact)))
    assert fit.elbo == pytest.approx(sum(x[0] for x in exact), abs=1e-11)
    np.testing.assert_allclose(fit["z"].probs, states, atol=1e-12)
    np.testing.assert_allclose(fit["z"].pairwise, pairs, atol=1e-12)
    best = np.concatenate([paths[probs.argmax()] for _, paths, probs in exact])
    np.testing.assert_array_equal(fit["z"].most_probable_path, best)


@pytest.mark.parametrize("own_transitions", [False, True])
def test_chains_on_a_plate_with_counts_and_known_states(own_transitions):
    rng = np.random.default_rng(1)
    y, known, counts = rng.normal(0.5, 1.5, (3, 7)), np.full((3, 7), np.nan), [2, 1, 5]
    known[0, 0], known[1, 2], known[1, 3], known[2, 6] = 2, 0, 1, 0
    tables = rng.dirichlet(np.ones(3), (3, 3)) if own_transitions else np.tile(TRANSITION, (3, 1, 1))
    fit = vmp.infer(
        known_hmm(y, tables if own_transitions else TRANSITION, ["unit"] * own_transitions, [4, 3], counts, known)
    )
    expected = 0.0
    for unit, part in itertools.product(range(3), (slice(4), slice(4, 7))):
        total, paths, probs = enumerate_paths(y[unit, part], tables[unit], known[unit, part])
        expected += counts[unit] * total
        np.testing.assert_allclose(fit["z"].probs[unit, part], marginals(paths, probs)[0], atol=1e-12)
        np.testing.assert_array_equal(fit["z"].most_probable_path[unit, part], paths[probs.argmax()])
    assert fit.elbo == pytest.approx(expected, abs=1e-10)


def test_samples_are_whole_paths_also_after_pickling():
    y = np.array([-0.5, 0.8, 1.2, 0.0])
    fit = pickle.loads(pickle.dumps(vmp.infer(known_hmm(y))))
    _, _, probs = enumerate_paths(y, TRANSITION)
    seen = np.bincount(fit["z"].sample(40_000, seed=0) @ 3 ** np.arange(3, -1, -1), minlength=81) / 40_000
    np.testing.assert_allclose(seen, probs, atol=0.008)
    assert not seen[probs == 0].any()


def test_a_factorised_chain_has_a_lower_bound():
    y, table = np.random.default_rng(2).normal(0.5, 1.5, 7), 0.9 * TRANSITION + 0.1 / 3
    exact = enumerate_paths(y, table)[0]
    assert exact - 3 < vmp.infer(known_hmm(y, table, joint=False)).elbo < exact - 0.01


def test_known_states_of_probability_zero_are_refused():
    with pytest.raises(vmp.DataError, match="probability zero"):
        vmp.infer(known_hmm(np.zeros(3), known=[0, 2, np.nan]))


def test_each_chains_own_transitions_survive_evidence_that_contradicts_them():
    """Evidence of hundreds of nats against every possible step sends a sequence to the log-domain recursion."""
    y = np.array([[-300.0, 300, -300, 300], [0.1, 0.5, 1.0, 0.2], [300, -300, 300, 0]])
    tables = np.array([TRANSITION, TRANSITION[::-1], TRANSITION[:, ::-1]])
    fit = vmp.infer(known_hmm(y, tables, ["unit"]))
    exact = [enumerate_paths(*part) for part in zip(y, tables)]
    assert fit.elbo == pytest.approx(sum(x[0] for x in exact), rel=1e-12)
    np.testing.assert_allclose(fit["z"].pairwise, [marginals(*x[1:])[1] for x in exact], atol=1e-9)


def test_a_large_chain_remakes_the_beliefs_that_it_does_not_keep(monkeypatch):
    def run():
        rng = np.random.default_rng(0)
        X = 3.0 * rng.integers(4, size=2000).repeat(20) + rng.normal(size=40_000)
        engine = vmp.Engine(vmp.models.hmm(X, 4))
        fits = [engine.posterior()]
        for _ in range(3):
            for block in engine.blocks:
                engine.update(block)
            fits.append(engine.posterior())
        return fits

    kept = run()
    monkeypatch.setattr("vmp.engine.qfactors.chains._LARGE", 0)
    for fit, expected in zip(run(), kept):
        assert not isinstance(fit.belief(fit.graph["state"])[1].parameters["onehot"], np.ndarray)
        for state in (fit["state"], pickle.loads(pickle.dumps(fit))["state"]):
            np.testing.assert_allclose(state.probs, expected["state"].probs, atol=1e-12)
            np.testing.assert_equal(state.most_probable_path, expected["state"].most_probable_path)
