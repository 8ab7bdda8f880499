import numpy as np
import pytest
from scipy import sparse
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import BayesianGaussianMixture

import vmp
from vmp.fitting.starts.clustering import embedded_counts, shares

from . import graphs

SLOW = {"overlapping": graphs.overlapping, "crossed": graphs.crossed, "low rank": lambda: graphs.low_rank(gaps=0.2)}


@pytest.mark.parametrize("name", SLOW)
def test_acceleration_saves_sweeps_and_never_lowers_the_elbo(name):
    graph = SLOW[name]()
    options = {"restarts": 1, "moves": False, "q": "mean-field", "tol": 1e-4}
    fast = vmp.infer(graph, **options)
    with pytest.warns(vmp.ConvergenceWarning):
        plain = vmp.infer(graph, accelerate=False, max_sweeps=5 * fast.sweeps, **options)
    assert fast.converged and fast.elbo >= plain.elbo - 1e-9
    assert np.diff(fast.trace).min() > -1e-9


@pytest.mark.parametrize("accelerate", [True, False])
def test_converged_means_near_the_fixed_point(accelerate):
    graph = graphs.crossed(1500)
    fit, exact = (
        vmp.infer(graph, accelerate=accelerate, tol=1e-4, q="mean-field"),
        vmp.infer(graph, tol=1e-10, param_tol=1e-8, q="mean-field"),
    )
    assert fit.converged and exact.elbo - fit.elbo < 1e-4
    for name in fit:
        assert np.max(np.abs(fit[name].mean - exact[name].mean) / exact[name].sd) < 2e-3


def test_stopping_does_not_depend_on_units():
    small, large = (vmp.infer(graphs.crossed(500, unit=unit), accelerate=False) for unit in (1e-8, 1e8))
    assert abs(small.sweeps - large.sweeps) <= 1
    assert small["intercept"].mean * 1e16 == pytest.approx(large["intercept"].mean, rel=1e-4)


@pytest.mark.parametrize(
    ("clusters", "dimensions", "seed"), [(10, 2, 0), (20, 5, 1), (30, 2, 2), (30, 2, 3), (30, 10, 4)]
)
def test_separated_clusters_are_all_found(clusters, dimensions, seed):
    X, labels = graphs.separated(clusters, dimensions, 3000, seed)
    fit = vmp.infer(vmp.models.gaussian_mixture(X, clusters), seed=seed)
    assert adjusted_rand_score(labels, fit["z"].probs.argmax(1)) > 0.995


def test_moves_leave_a_bad_optimum():
    X, labels = graphs.separated(6, 2, 900, 0)
    bad = np.where(labels == 1, 0, labels)
    bad[(labels == 2) & (X[:, 0] > X[labels == 2, 0].mean())] = 1
    graph = vmp.models.gaussian_mixture(X, 6)
    stuck, freed = (vmp.infer(graph, init={"z": bad}, moves=moves) for moves in (False, True))
    assert len(set(stuck["z"].probs.argmax(1))) == 5
    assert adjusted_rand_score(labels, freed["z"].probs.argmax(1)) == 1 and np.diff(freed.trace).min() > -1e-9


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("load", [datasets.load_iris, datasets.load_wine])
def test_real_data_does_as_well_as_ten_starts_of_scikit_learn(load):
    X = load().data
    graph = vmp.models.gaussian_mixture(X, 5, spread=1)
    options = {"weight_concentration_prior_type": "dirichlet_distribution", "weight_concentration_prior": 1e-3}
    peers = (
        BayesianGaussianMixture(n_components=5, covariance_prior=np.diag(X.var(0)), random_state=s, **options)
        for s in range(10)
    )
    best = max(vmp.infer(graph, init={"z": peer.fit(X).predict_proba(X)}, moves=False).elbo for peer in peers)
    assert vmp.infer(graph).elbo >= best - 1e-3


def test_restarts_are_all_made_and_listed():
    assert len(vmp.infer(graphs.crossed(300)).restarts) == 1
    assert [start.optimum for start in vmp.infer(graphs.crossed(300), restarts=3).restarts] == [0, 0, 0]
    fit = vmp.infer(vmp.models.gaussian_mixture(datasets.load_wine().data, 5), restarts=6, moves=False)
    assert len(fit.restarts) == 6 and fit.elbo == pytest.approx(max(start.elbo for start in fit.restarts))
    assert fit.restarts[0].stop_reason == "converged" and len({round(start.elbo) for start in fit.restarts}) > 3
    assert all((start.optimum == 0) == (start.elbo > fit.elbo - 0.1) for start in fit.restarts)


def test_the_same_seed_gives_the_same_fit():
    graph = vmp.models.gaussian_mixture(datasets.load_iris().data, 5)
    assert vmp.infer(graph, "random", seed=4).trace.tolist() == vmp.infer(graph, "random", seed=4).trace.tolist()


def test_annealing_changes_the_start_and_keeps_the_answer():
    graph = graphs.overlapping(300, gap=5)
    cold, annealed = vmp.infer(graph, restarts=1), vmp.infer(graph, restarts=1, anneal=20)
    assert annealed.trace[0] != cold.trace[0] and annealed.elbo == pytest.approx(cold.elbo, abs=1e-3)
    with pytest.raises(vmp.ModelError, match="discrete"):
        vmp.infer(graphs.crossed(100), anneal=5)


def test_a_warm_start_resumes_and_carries_over_to_new_data():
    graph = graphs.overlapping(500, gap=4)
    fit = vmp.infer(graph)
    assert vmp.infer(graph, init=fit).sweeps <= 4
    grown = vmp.infer(graphs.overlapping(800, gap=4, seed=1), init=fit)
    np.testing.assert_allclose(grown["mean"].mean, fit["mean"].mean, atol=0.3)


def planted_topics(documents, words, topics, length):
    rng = np.random.default_rng(1)
    shares, truth = rng.dirichlet(np.full(topics, 0.1), documents), rng.dirichlet(np.full(words, 0.05), topics)
    return vmp.models.lda(rng.multinomial(length, shares @ truth), topics), truth


@pytest.mark.parametrize("seed", range(2))
def test_topics_start_as_well_as_from_the_truth(seed):
    graph, truth = planted_topics(1500, 1000, 10, 20)
    found = vmp.infer(graph, seed=seed)
    told = vmp.infer(graph, init={"topics": (truth + 1e-5) / (1 + 1e-2)})
    assert (np.sqrt(found["topics"].mean) @ np.sqrt(truth).T).max(0).min() > 0.9 and found.elbo > told.elbo - 20


def test_momentum_takes_a_large_topic_model_to_its_fixed_point():
    graph, _ = planted_topics(400, 3000, 12, 80)
    fit = vmp.infer(graph, rule="vmp", tol=1e-4)
    with pytest.warns(vmp.ConvergenceWarning):
        later = vmp.infer(graph, rule="vmp", init=fit, tol=0, max_sweeps=100, accelerate=False)
        plain = vmp.infer(graph, rule="vmp", max_sweeps=2 * fit.sweeps, accelerate=False, tol=1e-4)
    assert fit.converged and np.diff(fit.trace).min() > -1e-7 and not plain.converged
    assert later.elbo - fit.elbo < 1e-4
    assert np.max(np.abs(later["topics"].mean - fit["topics"].mean) / later["topics"].sd) < 2e-3


def test_one_start_is_trusted_only_where_the_clusters_look_like_the_model():
    X, _ = graphs.separated(4, 2, 1200, 0)
    assert len(vmp.infer(vmp.models.gaussian_mixture(X, 12)).restarts) == 1
    assert (
        len(
            vmp.infer(
                vmp.models.gaussian_mixture(X + np.random.default_rng(0).lognormal(size=X.shape) ** 2, 12)
            ).restarts
        )
        > 1
    )


def test_hundreds_of_spare_components_are_merged_away():
    X, labels = graphs.separated(5, 2, 1500, 0)
    fit = vmp.infer(vmp.models.gaussian_mixture(X, 200))
    assert fit.converged and adjusted_rand_score(labels, fit["z"].probs.argmax(1)) > 0.995


def test_states_that_differ_only_over_time_are_split():
    rng = np.random.default_rng(0)
    states = rng.integers(3, size=200).repeat(40)
    graph = vmp.models.hmm(rng.normal(np.array([0.0, 0.7, 6.0])[states])[:, None], 3)
    stuck, freed = (vmp.infer(graph, init={"state": states // 2}, moves=moves) for moves in (False, True))
    assert adjusted_rand_score(states, freed["state"].probs.argmax(1)) > 0.7 and freed.elbo > stuck.elbo + 50


@pytest.mark.parametrize("seed", [-1, 1.5, "one"])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(vmp.ModelError, match="seed"):
        vmp.infer(graphs.overlapping(50), seed=seed)


def test_rows_with_missing_coordinates_are_not_held_by_their_first_cluster():
    X, labels = graphs.separated(4, 4, 1200, 0)
    hidden = np.random.default_rng(0).random(X.shape) < 0.3
    graph = vmp.models.gaussian_mixture(np.where(hidden, np.nan, X), 4)
    found, told = vmp.infer(graph), vmp.infer(graph, init={"z": labels}, moves=False)
    assert found.elbo > told.elbo - 0.05 > vmp.infer(graph, moves=False).elbo + 20
    assert np.diff(found.trace).min() > -1e-9


@pytest.mark.parametrize("seed", range(3))
def test_a_poisson_factorisation_finds_every_planted_factor(seed):
    rng = np.random.default_rng(1)
    truth = rng.dirichlet(np.full(300, 0.05), 12)
    counts = sparse.csr_array(rng.multinomial(60, rng.dirichlet(np.full(12, 0.1), 400) @ truth))
    found = vmp.infer(vmp.models.poisson_factorization(counts, 12), seed=seed, restarts=1)["loadings"].mean
    assert (np.sqrt(truth) @ np.sqrt(found / found.sum(0))).max(1).min() > 0.9


def test_every_start_of_a_table_of_counts_has_an_axis_for_each_planted_factor():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        blends = rng.dirichlet(np.full(12, 0.1), 400)
        counts = sparse.csr_array(rng.multinomial(60, blends @ rng.dirichlet(np.full(300, 0.05), 12)), dtype=float)
        found = shares(embedded_counts(counts, 12, rng), 12, rng)
        assert np.corrcoef(blends.T, found.T)[:12, 12:].max(1).min() > 0.8, seed


@pytest.mark.parametrize("seed", range(3))
def test_a_switching_regression_on_an_uncentred_lag_finds_its_regimes(seed):
    rng, rates, g = np.random.default_rng(0), [5.0], vmp.FactorGraph()
    for truth in (regimes := rng.integers(2, size=30).repeat(20)):
        rates.append([1, -0.1][truth] + [0.8, 0.95][truth] * rates[-1] + 0.3 * rng.normal())
    regime, quarter = g.plate("regime", 2), g.plate("quarter", len(rates) - 1)
    transition = g.add("transition", vmp.Dirichlet([1, 1]), regime)
    level, slope = (g.add(name, vmp.Normal(0, sd=10), regime) for name in ("level", "slope"))
    state = g.chain("state", vmp.Categorical([0.5, 0.5]), lambda before: vmp.Categorical(transition[before]), quarter)
    mean = level[state] + slope[state] * g.data("lag", rates[:-1], quarter)
    g.add("rate", vmp.Normal(mean, precision=g.add("noise", vmp.Gamma(1e-3, rate=1e-3))), quarter, rates[1:])
    told = vmp.infer(g, init={"state": regimes})
    assert vmp.infer(g, seed=seed).elbo > told.elbo - 0.05
