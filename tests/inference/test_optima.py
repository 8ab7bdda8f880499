import numpy as np
import pytest
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import BayesianGaussianMixture

import vmp

from . import graphs

SLOW = {"overlapping": graphs.overlapping, "crossed": graphs.crossed, "low rank": graphs.low_rank}


@pytest.mark.parametrize("name", SLOW)
def test_acceleration_saves_sweeps_and_never_lowers_the_elbo(name):
    graph = SLOW[name]()
    fast = vmp.infer(graph, restarts=1, moves=False)
    with pytest.warns(vmp.ConvergenceWarning):
        plain = vmp.infer(graph, restarts=1, moves=False, accelerate=False, max_sweeps=5 * fast.sweeps)
    assert fast.converged and fast.elbo >= plain.elbo - 1e-9
    assert np.diff(fast.trace).min() > -1e-9


@pytest.mark.parametrize("accelerate", [True, False])
def test_converged_means_near_the_fixed_point(accelerate):
    graph = graphs.crossed(1500)
    fit, exact = vmp.infer(graph, accelerate=accelerate), vmp.infer(graph, tol=1e-10, param_tol=1e-8)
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


def test_restarts_are_listed_and_skipped_where_the_optimum_is_unique():
    assert len(vmp.infer(graphs.crossed(300), restarts=5).restarts) == 1
    fit = vmp.infer(vmp.models.gaussian_mixture(datasets.load_wine().data, 5), restarts=6, moves=False)
    assert len(fit.restarts) == 6 and fit.elbo == pytest.approx(max(start.elbo for start in fit.restarts))
    assert {start.stop_reason for start in fit.restarts} == {"converged", "dropped"}
    assert all((start.optimum == 0) == (start.elbo > fit.elbo - 0.05) for start in fit.restarts)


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
