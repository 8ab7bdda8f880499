"""Schedules against each other, acceleration against plain ascent, and the optima that defaults reach."""

import warnings

import numpy as np
from scipy import stats
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score

import vmp

from ..fitting import graphs
from .bench_mixtures import SameModel
from .harness import Call, Row, in_turn


def _both(graph, repeats):
    calls = [
        Call(lambda schedule=schedule: vmp.infer(graph, schedule, q="mean-field", restarts=1))
        for schedule in ("residual", "cyclic")
    ]
    return in_turn(*calls, repeats=repeats), *(call.result for call in calls)


def case_sparse():
    for work, graph, required in (
        ("Ising grid, 300 × 300, coupling 1, noise 2", graphs.grid(300), (3, 10)),
        ("Ising grid, 300 × 300, coupling 0.5, noise 1", graphs.grid(300, coupling=0.5, noise=1.0), (3, 10)),
        ("Ising model on 100,000 random points", graphs.irregular(100_000), (None, None)),
    ):
        times, ours, cyclic = _both(graph, 1)
        note = f"ELBO {ours.elbo:,.1f} against {cyclic.elbo:,.1f}."
        sites = len(graph["site"])
        yield Row(f"Residual schedule, {work}", "cyclic", *times, required[0], note=note)
        yield Row(
            f"Residual schedule, {work}",
            "cyclic",
            ours.updates / sites,
            cyclic.updates / sites,
            required[1],
            unit="updates a site",
        )


def case_dense():
    diabetes = datasets.load_diabetes()
    for work, graph in (
        ("mixture of the iris data", vmp.models.gaussian_mixture(datasets.load_iris().data, 5)),
        ("ARD regression", vmp.models.ard_regression(diabetes.data, diabetes.target)),
        ("PCA", graphs.low_rank()),
        ("mean-field mixed model", graphs.crossed()),
    ):
        yield Row(f"Residual schedule, small {work}", "cyclic", *_both(graph, 9)[0], 1 / 1.5)


def case_acceleration():
    for work, graph in (
        ("PCA with ARD, 500 × 20, rank 6", graphs.low_rank(500, 20, 6, seed=1)),
        ("mean-field mixed model, 10,000 rows", graphs.crossed(10_000, seed=1)),
        ("two overlapping Gaussians, N 5,000", graphs.overlapping(5000, seed=1)),
    ):
        # The default start of PCA is its optimum, which would leave nothing to accelerate.
        init = {"loadings": np.random.default_rng(0).normal(size=(20, 6))} if "loadings" in graph else None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", vmp.ConvergenceWarning)
            ours, plain = (
                vmp.infer(graph, q="mean-field", init=init, restarts=1, moves=False, accelerate=x, max_sweeps=10_000)
                for x in (True, False)
            )
        note = f"{ours.history.seconds[-1]:.2f} s against {plain.history.seconds[-1]:.2f} s."
        note += "" if plain.converged else " Plain ascent had not converged."
        counts = ours.sweeps, plain.sweeps
        yield Row(
            f"Acceleration, {work}", "plain ascent", *counts, 5, note=note, unit="sweeps", peer_finished=plain.converged
        )


def case_separated_clusters():
    for clusters, dimensions in ((10, 2), (20, 5), (30, 2), (30, 10)):
        found = 0
        for seed in range(20):
            X, labels = graphs.separated(clusters, dimensions, 4000, 100 + seed)
            fit = vmp.infer(vmp.models.gaussian_mixture(X, clusters), seed=seed)
            found += adjusted_rand_score(labels, fit["z"].probs.argmax(1)) > 0.995
        work = f"Default runs that find all {clusters} separated clusters, D {dimensions}"
        yield Row(work, "limit", 20, found, 1, note=f"{found} of 20 runs.", unit="runs")


def case_real_optima():
    for name, components in (("iris", 5), ("wine", 5), ("diabetes", 8), ("breast_cancer", 4)):
        X = stats.zscore(getattr(datasets, f"load_{name}")().data)
        graph = vmp.models.gaussian_mixture(X, components, spread=1)
        peer = SameModel.of(X, components).set_params(
            n_init=10, max_iter=500, tol=1e-3, init_params="kmeans", warm_start=False
        )
        peer.ends = []
        ours, theirs = Call(lambda graph=graph: vmp.infer(graph)), Call(lambda peer=peer, X=X: peer.fit(X))
        times = in_turn(ours, theirs, repeats=1)
        best = vmp.infer(graph, init={"z": peer.predict_proba(X)}, moves=False).elbo
        note = f"ELBO {ours.result.elbo:,.1f} against {best:,.1f}."
        work = f"Mixture of the {name.replace('_', ' ')} data, K {components}"
        yield Row(work, "scikit-learn, best of 10", *times, note=note, as_good=ours.result.elbo > best - 1e-3)
