"""Prediction and scoring against scikit-learn, with both sides holding the same fitted model."""

import warnings
from itertools import islice

import numpy as np
from scipy import signal, sparse
from scipy.special import digamma
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.mixture import BayesianGaussianMixture

import vmp

from .harness import Row, in_turn, seconds


def compared(work, peer, ours, theirs, required=None, calls=1, repeats=3):
    def measure(function):
        return lambda: seconds(lambda: [function() for _ in range(calls)]) / calls

    return Row(work, peer, *in_turn(measure(ours), measure(theirs), repeats=repeats), required=required)


def mixture_rows(rows, columns, components):
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(components, columns)) * 4

    def points(count):
        return centres[rng.integers(components, size=count)] + rng.normal(size=(count, columns))

    X, new = points(2000 * components), points(rows)
    fit = vmp.infer(vmp.models.gaussian_mixture(X, components, concentration=1.0), restarts=1)
    peer = BayesianGaussianMixture(n_components=components, weight_concentration_prior_type="dirichlet_distribution")
    peer._check_parameters(X)
    peer._initialize(X, fit["z"].probs)  # its own update from our assignments
    peer.converged_ = True

    # Ours are Student's t predictives, and theirs use expected logs: these differ by about parameters / points.
    assert np.abs(fit.predict("z", {"x": new[:5000]}).probs - peer.predict_proba(new[:5000])).mean() < 2e-3
    assert np.abs(fit.score({"x": new[:5000]}) - peer.score_samples(new[:5000])).mean() < 0.02 + columns**2 / 2000
    for batch, required, calls in ((new, 3, 1), (new[:1], 1, 50)):
        size = f"{len(batch):,} × {columns}, {components} components"
        yield compared(
            f"Mixture, classify {size}",
            "scikit-learn predict_proba",
            lambda batch=batch: fit.predict("z", {"x": batch}).probs,
            lambda batch=batch: peer.predict_proba(batch),
            required,
            calls,
        )
        yield compared(
            f"Mixture, score {size}",
            "scikit-learn score_samples",
            lambda batch=batch: fit.score({"x": batch}),
            lambda batch=batch: peer.score_samples(batch),
            required,
            calls,
        )


def case_mixture():
    yield from mixture_rows(300_000, 10, 10)


def case_mixture_other_shapes():
    for shape in ((1_000_000, 2, 5), (200_000, 30, 8), (50_000, 30, 8)):
        yield from islice(mixture_rows(*shape), 2)


def case_topics(documents=5000, words=3000, topics=20, length=100):
    rng = np.random.default_rng(0)
    table = rng.dirichlet(np.full(words, 0.02), topics)
    mixes = rng.dirichlet(np.full(topics, 0.1), 2000 + documents)
    counts = sparse.csr_array(rng.multinomial(length, mixes @ table).astype(float))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", vmp.ConvergenceWarning)
        fit = vmp.infer(vmp.models.lda(counts[:2000], topics), restarts=1, max_sweeps=60)
    new, learned = sparse.csr_matrix(counts[2000:]), fit["topics"].params["concentration"]
    peer = LatentDirichletAllocation(topics)
    peer._init_latent_vars(words)
    peer.components_ = learned
    peer.exp_dirichlet_component_ = np.exp(digamma(learned) - digamma(learned.sum(1, keepdims=True)))

    def ours(batch):
        return fit.predict("proportions", vmp.models.lda_data(batch)).mean

    # The peer's step is mean-field and ours is collapsed, so they agree only to a token or two.
    assert np.median(np.abs(ours(new[:500]) - peer.transform(new[:500])).max(1)) < 2 / length
    for batch, required, calls in ((new, 3, 1), (new[:1], 1, 20)):
        yield compared(
            f"LDA, topics of {batch.shape[0]:,} new document{'s' * (batch.shape[0] > 1)}, {topics} topics",
            "scikit-learn transform",
            lambda batch=batch: ours(batch),
            lambda batch=batch: peer.transform(batch),
            required,
            calls,
        )


def _questions(rows):
    """For each kind of model: its graph on the first 5,000 rows, the variable to predict, and new data."""
    rng, models = np.random.default_rng(0), vmp.models
    X, who = rng.normal(size=(5000 + rows, 8)), rng.integers(150, size=5000 + rows)
    eta = X @ rng.normal(0, 0.4, 8)
    y = eta + rng.normal(size=150)[who] + rng.normal(size=len(X))
    table = X[:, :3] @ rng.normal(size=(3, 12)) + rng.normal(0, 0.5, (len(X), 12))
    series = signal.lfilter([1], [1, -0.9], X[:, :2], axis=0) @ rng.normal(size=(2, 4)) + X[:, 4:] / 2
    points, answers = X + 4 * np.eye(8)[who % 4], 1.0 * (X[:, :1] + rng.logistic(size=(len(X), 10)) > 0)
    old, new, groups = slice(5000), slice(5000, None), {"who": who[:5000]}
    for function, values, size, target, name in [
        (models.gaussian_mixture, points, 4, "z", "x"),
        (models.hmm, points, 4, "state", "x"),
        (models.latent_class, answers, 3, "z", "answer"),
        (models.pca, table, 5, "scores", "x"),
        (models.factor_analysis, table, 5, "scores", "x"),
        (models.poisson_factorization, rng.poisson(np.abs(table)), 3, "scores", "count"),
        (models.linear_dynamical_system, series, 2, "state", "y"),
        (models.switching_linear_dynamical_system, series, 2, "switch", "y"),
    ]:
        yield function.__name__, function(values[old], size), target, {name: values[new]}
    yield "irt", models.irt(answers[old]), "ability", {"answer": answers[new]}
    yield "glm", models.glm(X[old], y[old] > 0, groups=groups), "y", {"X": X[new], "who": who[new]}
    yield "linear_mixed_model", models.linear_mixed_model(X[old], y[old], groups), "y", {"X": X[new], "who": who[new]}
    yield "softmax_regression", models.softmax_regression(X[old], np.digitize(y[old], [-1, 1])), "y", {"X": X[new]}


def case_ready_made(rows=20_000):
    for name, graph, target, data in _questions(rows):
        warm, fit = (vmp.infer(graph, restarts=1) for _ in range(2))
        warm.summary(), warm.predict(target, data).mean  # which load the kernels  # noqa: B018
        yield Row(f"First summary, `{name}`, 5,000 rows", "limit", seconds(fit.summary), 1, 1)
        time = seconds(lambda fit=fit, target=target, data=data: fit.predict(target, data).mean)
        yield Row(f"Predict {rows:,} rows, `{name}`", "limit", time, 1, 1)
