"""Each ready-made model, under default settings, finds what was planted in its data."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import linalg, sparse
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score

import vmp
from vmp import models


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fitted(graph):
    fit = vmp.infer(graph)
    assert fit.converged
    return fit


def worst_match(found, planted):
    """The least cosine between a planted row and the found row that is paired with it."""
    found, planted = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (found, planted))
    cosines = found @ planted.T
    return cosines[linear_sum_assignment(-cosines)].min()


@pytest.mark.parametrize("model", [models.gaussian_mixture, models.dirichlet_process_mixture])
@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.parametrize("missing", [0, 0.05])
def test_mixtures_find_the_clusters_and_their_number(rng, model, covariance, missing):
    truth = rng.integers(3, size=300)
    X = 8 * np.array([[0, 1, 2, 0], [1, 2, 0, 1], [2, 0, 1, 2]])[truth] + rng.normal(size=(300, 4))
    X[rng.random(X.shape) < missing] = np.nan
    fit = fitted(model(X, 6, covariance=covariance))
    assert adjusted_rand_score(truth, fit["z"].probs.argmax(1)) > 0.98
    assert (fit["weights"].mean > 0.02).sum() == 3


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.parametrize("gap", [12, 1e7])
def test_many_distant_clusters_keep_their_own_width(rng, covariance, gap):
    truth = rng.integers(20, size=2000)
    X = gap * np.c_[truth // 4, truth % 4] + rng.normal(size=(2000, 2))
    fit = fitted(models.gaussian_mixture(X, 20, covariance=covariance))
    assert adjusted_rand_score(truth, fit["z"].probs.argmax(1)) == 1
    precision = fit["precision"].mean
    widths = (np.einsum("kii->ki", precision) if covariance == "full" else precision) ** -0.5
    np.testing.assert_allclose(widths, 1, atol=0.25)


def test_latent_class_with_questions_that_offer_different_answers(rng):
    truth = rng.integers(2, size=300)
    agrees = rng.random((300, 8)) < np.where(truth, 0.9, 0.15)[:, None]
    answers = pd.DataFrame(np.where(agrees, "yes", "no"), columns=list("abcdefgh"))
    answers["h"] = np.where(agrees[:, -1], "often", "never")
    fit = fitted(models.latent_class(answers.mask(rng.random(answers.shape) < 0.1), 2))
    assert adjusted_rand_score(truth, fit["z"].probs.argmax(1)) > 0.9
    assert list(fit.graph["category"].labels) == ["never", "no", "often", "yes"]
    np.testing.assert_allclose(np.sort(fit["profile"].mean[:, 0, 3]), [0.15, 0.9], atol=0.07)
    assert fit["profile"].mean[:, 0, [0, 2]].max() < 1e-4


def test_dawid_skene_beats_the_majority_vote(rng):
    names, truth = np.array(["cat", "dog", "fox"]), rng.integers(3, size=300)
    skill = np.array([0.9, 0.85, 0.8, 0.1, 0.1, 0.1, 0.1])
    given = np.where(rng.random((300, 7)) < skill, truth[:, None], rng.integers(3, size=(300, 7)))
    item, rater = np.indices(given.shape).reshape(2, -1)
    fit = fitted(models.dawid_skene(item, rater, names[given.ravel()]))
    majority = np.eye(3)[given].sum(1).argmax(1)
    found = fit.graph["classes"].labels[fit["truth"].probs.argmax(1)]
    assert np.mean(found == names[truth]) > max(0.95, np.mean(majority == truth))
    np.testing.assert_allclose(np.einsum("rkk->r", fit["confusion"].mean) / 3, skill + (1 - skill) / 3, atol=0.08)


@pytest.mark.parametrize("missing", [0, 0.05])
def test_ard_regression_keeps_the_features_that_matter(rng, missing):
    X, weights = rng.normal(3, 2, size=(300, 8)), np.array([2, 0, 0, -1, 0, 0, 0.5, 0])
    y = 7 + X @ weights + 0.5 * rng.normal(size=300)
    X[rng.random(X.shape) < missing] = np.nan
    fit = fitted(models.ard_regression(X, y))
    np.testing.assert_allclose(fit["weights"].mean, weights, atol=0.05)
    assert fit["relevance"].mean[weights == 0].min() > 100 * fit["relevance"].mean[weights != 0].max()
    assert fit["noise"].mean ** -0.5 == pytest.approx(0.5, rel=0.15)
    assert fit["level"].mean - np.nanmean(X, 0) @ fit["weights"].mean == pytest.approx(7, abs=0.3)


@pytest.mark.parametrize("missing", [0, 0.2])
@pytest.mark.parametrize("model", [models.pca, models.factor_analysis])
def test_linear_factors_find_the_subspace_its_rank_and_the_noise(rng, model, missing):
    loadings = rng.normal(size=(12, 3))
    noise = 0.5 if model is models.pca else rng.uniform(0.4, 0.9, 12)
    X = 10 + rng.normal(size=(800, 3)) @ loadings.T + noise * rng.normal(size=(800, 12))
    X[rng.random(X.shape) < missing] = np.nan
    fit = fitted(model(X, 5))
    found = fit["loadings"].mean
    kept = np.linalg.norm(found, axis=0) > 0.3
    assert kept.sum() == 3
    assert linalg.subspace_angles(found[:, kept], loadings).max() < 0.12
    np.testing.assert_allclose(fit["noise"].mean ** -0.5, noise, rtol=0.25)


def test_matrix_factorization_fills_the_unseen_entries(rng):
    whole = 3 + rng.normal(size=(60, 1)) + rng.normal(size=40) + rng.normal(size=(60, 2)) @ rng.normal(size=(2, 40))
    seen = rng.random(whole.shape) < 0.5
    user, item = np.nonzero(seen)
    fit = fitted(models.matrix_factorization(user, item, whole[seen] + 0.3 * rng.normal(size=len(user)), 4))
    filled = fit["taste"].mean @ fit["traits"].mean.T + fit["user_bias"].mean[:, None] + fit["item_bias"].mean
    assert np.sqrt(np.mean((fit["mean"].mean + filled - whole)[~seen] ** 2)) < 0.25
    assert fit["noise"].mean ** -0.5 == pytest.approx(0.3, rel=0.1)


def test_poisson_factorization_finds_the_loadings(rng):
    loadings = rng.gamma(0.3, 2, size=(3, 40))
    counts = sparse.csr_array(rng.poisson(rng.gamma(0.3, 3, size=(150, 3)) @ loadings))
    assert worst_match(fitted(models.poisson_factorization(counts, 3))["loadings"].mean.T, loadings) > 0.98


def test_lda_finds_the_topics(rng):
    topics = rng.dirichlet(np.full(120, 0.1), size=4)
    counts = sparse.csr_array(rng.multinomial(80, rng.dirichlet(np.full(4, 0.25), size=150) @ topics))
    assert worst_match(fitted(models.lda(counts, 4))["topics"].mean, topics) > 0.98


def test_markov_random_field_cleans_a_noisy_picture(rng):
    picture = (np.hypot(*np.mgrid[-12:12, -12:12]) < 8).ravel()
    noisy = picture + 0.6 * rng.normal(size=picture.size)
    fit = fitted(models.markov_random_field(nx.grid_2d_graph(24, 24), -0.5 * ((noisy[:, None] - [0, 1]) / 0.6) ** 2))
    assert np.mean((noisy > 0.5) != picture) > 0.15
    assert np.mean(fit["state"].probs.argmax(1) != picture) < 0.04
    assert fit["state"].labels["node"][25] == (1, 1)


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize(("within", "between"), [(0.5, 0.05), (0.05, 0.5)])
def test_stochastic_block_model_finds_the_blocks(directed, within, between):
    network = nx.planted_partition_graph(3, 25, within, between, seed=1, directed=directed)
    fit = fitted(models.stochastic_block_model(network, 3))
    assert adjusted_rand_score([node // 25 for node in network], fit["z"].probs.argmax(1)) == 1
    planted = [within if a == b else between for a, b in fit["density"].labels["block_pair"]]
    assert len(planted) == (9 if directed else 6)
    np.testing.assert_allclose(fit["density"].mean, planted, atol=0.07)


def _low_rank(rows, columns, rank, noise):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, columns)) + noise * rng.normal(size=(rows, columns))


def test_pca_converges_with_more_columns_than_rows():
    assert vmp.infer(models.pca(_low_rank(100, 200, 2, 0.5), 2), max_sweeps=50).converged


def test_a_spare_factor_does_not_stand_in_for_a_column_s_noise():
    noise = np.linspace(0.5, 2, 60)
    fit = vmp.infer(models.factor_analysis(_low_rank(4000, 60, 4, noise), 8), max_sweeps=200)
    assert fit.converged and (fit["relevance"].mean < 1000).sum() == 4
    np.testing.assert_allclose(fit["noise"].mean ** -0.5, noise, rtol=0.06)
