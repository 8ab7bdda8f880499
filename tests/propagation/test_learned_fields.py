import itertools

import numpy as np
import pytest
from scipy import optimize
from scipy.special import logsumexp

import vmp

from .fields import grid_edges

SPINS = np.array([-1.0, 1.0])


def ising(edges, observed):
    g = vmp.FactorGraph()
    case, site, edge = g.plate("case", len(observed)), g.plate("site", observed.shape[1]), g.plate("edge", len(edges))
    h, J = g.add("h", vmp.Normal(0, sd=2)), g.add("J", vmp.Normal(0, sd=2))
    spin = g.variable("spin", vmp.families.Bernoulli(), (case, site), observed)
    a, b = (spin[:, g.data(name, ends, edge)] for name, ends in zip("ab", edges.T))
    g.factor("field", vmp.Potential(h * SPINS, spin), (case, site))
    g.factor("coupling", vmp.Potential(J * np.outer(SPINS, SPINS), a, b), (case, edge))
    return g


def small_grid(gaps, edges):
    """The graph; and by enumeration on a grid of (h, J), the exact means, sds and log evidence."""
    rng, states = np.random.default_rng(0), np.array(list(itertools.product([0, 1], repeat=9)))
    features = np.c_[SPINS[states].sum(1), SPINS[states][:, edges].prod(2).sum(1)]
    logs = features @ [0.1, 0.25]
    observed = states[rng.choice(512, 60, p=np.exp(logs - logsumexp(logs)))].astype(float)
    observed[rng.random(observed.shape) < gaps] = np.nan
    points = np.stack(np.meshgrid(*[np.linspace(-0.2, 0.6, 61)] * 2), -1).reshape(-1, 2)
    joint = np.exp(points @ features.T)
    agrees = ((states[:, None] == observed) | np.isnan(observed)).all(2)
    logs = np.log(joint @ agrees / joint.sum(1, keepdims=True)).sum(1) - (points**2).sum(1) / 8 - np.log(8 * np.pi)
    weights = np.exp(logs - logsumexp(logs))
    mean = weights @ points
    return ising(edges, observed), mean, np.sqrt(weights @ (points - mean) ** 2), logsumexp(logs) + 2 * np.log(0.8 / 60)


@pytest.mark.parametrize(
    ("gaps", "options"), [(0, {}), (0.1, {}), (0.1, {"rule": "bp"}), (0, {"schedule": "residual"})]
)
def test_an_ising_model_against_enumeration(gaps, options, tmp_path):
    g, mean, sd, evidence = small_grid(gaps, grid_edges(3)[: 8 if "rule" in options else None])  # a tree, for BP
    fit = vmp.infer(g, **options)
    assert fit.converged and "1/Z" not in g and fit.approximation["1/Z"].form == "Laplace's approximation"
    assert (np.abs([fit["h"].mean, fit["J"].mean] - mean) < 0.25 * sd).all()
    np.testing.assert_allclose([fit["h"].sd, fit["J"].sd], sd, rtol=0.15 if gaps else 0.05)
    assert fit.log_evidence == pytest.approx(evidence, abs=0.3)
    fit.save(tmp_path / "fit.vmp")
    assert vmp.load(tmp_path / "fit.vmp").log_evidence == pytest.approx(fit.log_evidence)
    assert "J" in str(fit.summary()) and "1/Z" in fit.graph.to_dot()


def test_one_wide_image_gives_its_coupling():
    rng, spins, black = np.random.default_rng(0), np.ones((40, 40)), np.indices((40, 40)).sum(0) % 2
    for sweep in range(200):  # Gibbs sampling
        padded = np.pad(spins, 1)
        pull = 0.2 * (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:])
        spins = np.where(black == sweep % 2, np.sign(2 * pull + rng.logistic(size=pull.shape)), spins)
    fit = vmp.infer(ising(grid_edges(40), (spins.reshape(1, -1) + 1) / 2))
    assert fit.converged and fit["J"].sd < 0.03 and abs(fit["J"].mean - 0.2) < 3 * fit["J"].sd


def test_a_chain_crf_has_the_mode_of_its_likelihood_and_labels_new_sequences():
    rng, paths = np.random.default_rng(0), np.array(list(itertools.product(range(3), repeat=4)))
    X, truth = rng.normal(size=(40, 4, 2)), rng.normal(size=15)

    def logs(w, X):
        scores = (X @ w[:6].reshape(2, 3))[:, np.arange(4), paths].sum(2)
        scores = scores + w[6:].reshape(3, 3)[paths[:, :-1], paths[:, 1:]].sum(1)
        return scores - logsumexp(scores, 1, keepdims=True)

    chosen = (logs(truth, X) + rng.gumbel(size=(40, 81))).argmax(1)
    best = optimize.minimize(lambda w: w @ w / 2 - logs(w, X)[np.arange(40), chosen].sum(), truth, tol=1e-6).x
    g = vmp.FactorGraph()
    text, word, link = g.plate("text", 40), g.plate("word", 4), g.plate("link", 3)
    W, A = g.add("W", vmp.Normal(np.zeros((2, 3)), sd=1)), g.add("A", vmp.Normal(np.zeros((3, 3)), sd=1))
    tag = g.variable("tag", vmp.families.Categorical(3), (text, word), paths[chosen])
    g.factor("emits", vmp.Potential(g.data("X", X, (text, word)) @ W, tag), (text, word))
    before, after = (tag[:, g.data(name, np.arange(3) + shift, link)] for shift, name in enumerate(["this", "next"]))
    g.factor("follows", vmp.Potential(A, before, after), (text, link))
    fit = vmp.infer(g)
    np.testing.assert_allclose(np.r_[fit["W"].mean.ravel(), fit["A"].mean.ravel()], best, atol=1e-3)
    new = rng.normal(size=(2, 4, 2))
    marginals = np.einsum("np,pwk->nwk", np.exp(logs(best, new)), paths[..., None] == np.arange(3))
    np.testing.assert_allclose(fit.predict("tag", {"X": new}).probs, marginals, atol=2e-3)
    with pytest.raises(vmp.ModelError, match="normalising constant"):
        fit.score({"X": new, "tag": paths[:2]})


def test_a_loop_built_field_is_folded_and_normalised():
    """With free ends, the bonds of a chain are independent coin tosses."""
    bits, g = np.cumsum(np.random.default_rng(0).random(41) < 0.25) % 2, vmp.FactorGraph()
    J, nodes = g.add("J", vmp.Normal(0, sd=100)), []
    for i, bit in enumerate(bits):
        nodes.append(g.add(f"x{i}", vmp.Bernoulli(0.5), observed=bit))
    for i in range(40):
        g.factor(f"bond{i}", vmp.Potential(J * np.eye(2), *nodes[i : i + 2]))
    same, fit = (np.diff(bits) == 0).mean(), vmp.infer(g)
    assert fit["J"].mean == pytest.approx(np.log(same / (1 - same)), abs=1e-3)
    assert fit["J"].sd == pytest.approx((40 * same * (1 - same)) ** -0.5, rel=0.01)


def test_what_cannot_be_learned_is_refused():
    g = ising(grid_edges(2), np.ones((5, 4)))
    with pytest.raises(vmp.ModelError, match="not linear"):
        g.factor("square", vmp.Potential(g["h"] * g["J"] * SPINS, g["spin"]), ("case", "site"))
    with pytest.raises(vmp.ModelError, match="normalising constant"):
        vmp.infer_stochastic(g, over="case", batch_size=2)
    g.factor(
        "gated",
        vmp.Potential(g.data("t", np.eye(2), g.plate("k", 2))[g.add("z", vmp.Bernoulli(0.5))], g["spin"]),
        ("case", "site"),
    )
    with pytest.raises(vmp.ModelError, match="'gated' reads 'z'"):
        vmp.infer(g)


def near_the_transition(coupling, side):
    """A draw from an Ising grid, by Gibbs sampling. It orders at a coupling of 0.44, and Bethe's does at 0.35."""
    rng, black = np.random.default_rng(0), np.add.outer(range(side), range(side)) % 2
    spins = rng.choice(SPINS, (side, side))
    for turn in range(1000):
        around = np.pad(spins, 1)
        pull = around[:-2, 1:-1] + around[2:, 1:-1] + around[1:-1, :-2] + around[1:-1, 2:]
        spins = np.where(black == turn % 2, np.sign(2 * coupling * pull + rng.logistic(size=pull.shape)), spins)
    return 1.0 * (spins.reshape(1, -1) > 0)


def test_a_wide_field_near_its_transition_gives_the_planted_weights(tmp_path):
    fit = vmp.infer(ising(grid_edges(20), near_the_transition(0.44, 20)), rule="bp")
    assert fit.converged and "pseudo-likelihood" in fit.approximation["1/Z"].reason
    assert abs(fit["J"].mean - 0.44) < 2 * fit["J"].sd < 0.15 and abs(fit["h"].mean) < 2 * fit["h"].sd
    assert -400 * np.log(2) < fit.log_evidence < 0
    fit.save(tmp_path / "field.vmp")
    assert vmp.load(tmp_path / "field.vmp").approximation == fit.approximation


def test_a_field_with_gaps_past_its_transition_sums_its_phases():
    observed = near_the_transition(0.5, 14)
    observed[:, ::7] = np.nan
    fit = vmp.infer(ising(grid_edges(14), observed), rule="bp")
    assert fit.converged and "summed" in fit.approximation["1/Z"].reason
    assert abs(fit["J"].mean - 0.5) < 0.1 and abs(fit["h"].mean) < 0.1
