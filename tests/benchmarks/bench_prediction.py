"""Prediction and scoring against scikit-learn, with both sides holding the same fitted model."""

import warnings
from itertools import islice

import numpy as np
from scipy import sparse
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
