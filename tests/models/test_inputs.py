"""The ready-made models on awkward data: other units, gaps, constant columns, one row, pandas."""

import itertools
from functools import partial

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse, special

import vmp
from vmp import models
from vmp.graph.data.scaling import units

pytestmark = pytest.mark.filterwarnings("ignore::vmp.ConvergenceWarning")

_rng = np.random.default_rng(0)
X = _rng.normal(size=(80, 2)) @ _rng.normal(size=(2, 5)) + _rng.normal(size=(80, 5)) + 6 * (np.arange(80) % 2)[:, None]
COUNTS = _rng.poisson(1.0, size=(12, 7))


def regression(table):
    return models.ard_regression(table[:, 1:], table[:, 0])


def ratings(table):
    return models.matrix_factorization(*np.indices(table.shape).reshape(2, -1), table.ravel(), 2)


BY_COLUMN = {
    "full": partial(models.gaussian_mixture, components=3),
    "diagonal": partial(models.gaussian_mixture, components=3, covariance="diagonal"),
    "process": partial(models.dirichlet_process_mixture, components=3),
    "regression": regression,
    "factors": partial(models.factor_analysis, rank=3),
}
MODELS = BY_COLUMN | {"pca": partial(models.pca, rank=3), "ratings": ratings}


def short_fit(graph):
    return vmp.infer(graph, tol=0, max_sweeps=15, restarts=1, accelerate=False)


@pytest.mark.parametrize(("scale", "offset"), [(1e-8, 0), (1e8, 0), (1, 1e9), (np.logspace(-6, 6, 5), 1)])
@pytest.mark.parametrize("name", MODELS)
def test_units_change_the_elbo_only_by_their_jacobian(name, scale, offset):
    scale = np.broadcast_to(scale if name in BY_COLUMN else np.max(scale), 5)
    jacobian = len(X) * np.log(scale[:1] if name == "regression" else scale).sum()
    moved = short_fit(MODELS[name](X * scale + offset))
    assert moved.elbo + jacobian == pytest.approx(short_fit(MODELS[name](X)).elbo, abs=1e-3)


def _with(where, value):
    table = X.copy()
    table[where] = value
    return table


AWKWARD = {
    "constant column": _with(np.s_[:, 2], 0.1),
    "missing column": _with(np.s_[:, 2], np.nan),
    "missing row": _with(3, np.nan),
    "all constant": np.full((6, 3), 7.0),
    "one row": X[:1],
    "no rows": X[:0],
}


@pytest.mark.parametrize("data", AWKWARD)
@pytest.mark.parametrize("name", MODELS)
def test_awkward_tables_give_a_finite_rising_elbo(name, data):
    fit = short_fit(MODELS[name](AWKWARD[data]))
    assert np.isfinite(fit.elbo) and np.diff(fit.trace).min() > -1e-6
    assert all(np.isfinite(fit[variable].mean).all() for variable in fit)


@pytest.mark.parametrize("model", [models.lda, models.poisson_factorization, models.latent_class])
@pytest.mark.parametrize("counts", [COUNTS[:1], 0 * COUNTS, np.pad(COUNTS, 1)], ids=["one", "zero", "padded"])
def test_awkward_counts(model, counts):
    fit = short_fit(model(counts, 3))
    assert -np.inf < fit.elbo < 1e-9 and np.isfinite(fit.trace).all()
    assert fit.approximation.rules or np.diff(fit.trace).min() > -1e-6  # stored messages climb no bound


@pytest.mark.parametrize("model", [models.lda, models.poisson_factorization])
def test_counts_in_any_container(model):
    forms = COUNTS.astype(np.uint8), COUNTS.tolist(), sparse.csc_matrix(COUNTS), pd.DataFrame(COUNTS * 1.0)
    assert [short_fit(model(form, 2)).elbo for form in forms] == pytest.approx([short_fit(model(COUNTS, 2)).elbo] * 4)


def test_units_ignore_gaps_and_rounding():
    table = np.c_[1e9 + X[:, 0], np.full(80, 0.1), np.full(80, np.nan), np.where(X[:, 1] > 0, X[:, 1], np.nan)]
    centre, scale = units(table)
    np.testing.assert_allclose(centre, [table[:, 0].mean(), 0.1, 0, np.nanmean(table[:, 3])])
    np.testing.assert_allclose(scale, [X[:, 0].std(), 1, 1, np.nanstd(table[:, 3])], rtol=1e-6)


def test_labels_carry_through():
    frame = pd.DataFrame(X, index=[f"row {i}" for i in range(80)], columns=list("vwxyz"))
    assert list(short_fit(models.gaussian_mixture(frame, 2))["z"].to_pandas("probs").index) == list(frame.index)
    assert list(short_fit(models.pca(frame, 2))["loadings"].to_pandas().index) == list("vwxyz")
    documents = pd.DataFrame(COUNTS, index=list("lkjihgfedcba"))
    proportions = short_fit(models.lda(documents, 2))["proportions"].to_pandas()
    assert list(proportions.index) == list(documents.index)
    np.testing.assert_allclose(proportions, short_fit(models.lda(COUNTS, 2))["proportions"].mean)
    fit = short_fit(models.matrix_factorization(["b", "a", "b"], [7, 7, 3], [1, 2, 3], 1, users=["a", "b", "c"]))
    assert list(fit["taste"].labels["users"]) == ["a", "b", "c"] and list(fit["traits"].labels["items"]) == [3, 7]


def test_a_repeated_index_and_nullable_columns():
    frame = pd.DataFrame(_with((3, 1), np.nan), index=[0, 1] * 40).astype("Float64")
    assert short_fit(models.pca(frame, 2)).elbo == pytest.approx(short_fit(models.pca(_with((3, 1), np.nan), 2)).elbo)


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph, nx.MultiGraph])
def test_a_weak_random_field_nearly_reaches_its_partition_function(kind):
    rng = np.random.default_rng(1)
    network = kind([("a", "b"), ("c", "b"), ("c", "a"), ("a", "b"), ("d", "c")])
    for *_, attributes in network.edges(data=True):
        attributes["strength"] = rng.uniform(-0.2, 0.2)
    field, table = {node: rng.normal(size=3) for node in network}, rng.normal(size=(3, 3))
    nx.set_node_attributes(network, field, "bias")
    table = table if kind is nx.DiGraph else (table + table.T) / 2
    energies = [
        sum(field[node][state[node]] for node in network)
        + sum(strength * table[state[a], state[b]] for a, b, strength in network.edges(data="strength"))
        for state in (dict(zip(network, states)) for states in itertools.product(range(3), repeat=4))
    ]
    elbo = vmp.infer(models.markov_random_field(network, "bias", table, weight="strength"), q="mean-field").elbo
    assert 0 < special.logsumexp(energies) - elbo < 0.02


@pytest.mark.parametrize("size", [1, 4])
def test_networks_without_edges(size):
    field = np.log(np.tile([1.0, 2.0], (size, 1)))
    assert vmp.infer(models.markov_random_field(nx.empty_graph(size), field)).elbo == pytest.approx(size * np.log(3))
    pairs = size * (size - 1) / 2
    assert vmp.infer(models.stochastic_block_model(nx.empty_graph(size), 1)).elbo == pytest.approx(-np.log(1 + pairs))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: models.pca(X[:, 0], 1), r"'X' has shape \(80,\)"),
        (lambda: models.gaussian_mixture(X, 0), "components must be"),
        (lambda: models.gaussian_mixture(X, covariance="tied"), "'tied' is neither"),
        (lambda: models.pca(_with((2, 1), np.inf)), r"position \(2, 1\)"),
        (lambda: models.gaussian_mixture(_with((2, 1), -np.inf)), r"position \(2, 1\)"),
        (lambda: models.hmm(_with((2, 1), np.inf)), r"position \(2, 1\)"),
        (lambda: models.ard_regression(X, X[:, :1]), r"\(80, 1\)"),
        (lambda: models.lda([[1, 0], [2, -1]]), r"position \(1, 1\)"),
        (lambda: models.poisson_factorization([[1, 0.5]]), r"position \(0, 1\)"),
        (lambda: models.matrix_factorization([1, 2], [1], [3, 4]), "'item'"),
        (lambda: models.markov_random_field(nx.path_graph(2), np.eye(2), [[0, 1], [2, 0]]), "not symmetric"),
        (lambda: models.markov_random_field(nx.path_graph(2), "bias"), "no attribute 'bias'"),
    ],
)
def test_faults_are_named(build, message):
    with pytest.raises((vmp.ModelError, vmp.DataError), match=message):
        build()


@pytest.mark.parametrize(
    ("graph", "name", "data", "shape"),
    [
        (lambda: models.gaussian_mixture(X, 2), "z", {"x": X[:3]}, (3,)),
        (lambda: models.pca(X, 2), "scores", {"x": X[:3]}, (3, 2)),
        (lambda: models.factor_analysis(X, 2), "scores", {"x": X[:3]}, (3, 2)),
        (lambda: models.latent_class(COUNTS > 0, 2), "z", {"answer": COUNTS[:3] > 0}, (3,)),
        (lambda: models.poisson_factorization(COUNTS, 1), "scores", {"count": COUNTS[:3]}, (3, 1)),
        (lambda: models.lda(COUNTS, 2, alpha=2, eta=2), "proportions", models.lda_data(COUNTS[:3]), (3, 2)),
    ],
)
def test_a_fitted_row_given_again_gets_its_fitted_posterior(graph, name, data, shape):
    fit = vmp.infer(graph(), restarts=1)
    again = fit.predict(name, data).mean
    assert again.shape == shape
    np.testing.assert_allclose(again, fit[name].mean[:3], atol=0.03)


@pytest.mark.parametrize("gaps", [False, True])
def test_regression_predicts_new_rows(gaps):
    table = _with((3, 1), np.nan) if gaps else X
    fit = vmp.infer(regression(table), rule="vmp")  # EP's marginals and its joint agree only to its tolerance
    expected = fit["level"].mean + (X[:3, 1:] - np.nanmean(table[:, 1:], 0)) @ fit["weights"].mean
    np.testing.assert_allclose(fit.predict("y", {"X": X[:3, 1:]}).mean, expected)


GROUPS = {"who": np.arange(80) % 8}
REGRESSIONS = {
    "mixed": lambda x: models.linear_mixed_model(x, X[:, 0], GROUPS, {"who": x[:, 0]}),
    "logistic": lambda x: models.glm(x, X[:, 0] > 3),
    "softmax": lambda x: models.softmax_regression(x, np.digitize(X[:, 0], [1, 5])),
}


@pytest.mark.parametrize("name", REGRESSIONS)
def test_covariates_far_from_zero_are_centred(name):
    x = X[:, 1:3] - X[:, 1:3].mean(0)
    near, far = (vmp.infer(REGRESSIONS[name](x + offset)) for offset in (0, 1e9))
    assert far.converged and "intercept" not in far
    for ours, theirs in ((far["weights"], near["weights"]), (far["level"], near["intercept"])):
        np.testing.assert_allclose([ours.mean, ours.sd], [theirs.mean, theirs.sd], rtol=1e-4)
    if name != "mixed":
        np.testing.assert_allclose(far.predict("y", {"X": x[:5] + 1e9}).mean, near.predict("y").mean[:5], atol=0.05)


def test_a_mixtures_prior_resolves_tight_distant_clusters():
    table = _rng.normal(size=(200, 3)) + 1e9 * (np.arange(200) % 2)[:, None]
    fit = vmp.infer(vmp.models.gaussian_mixture(table, 2))
    np.testing.assert_allclose(fit["precision"].mean, [np.eye(3)] * 2, atol=0.45)


def test_categories_cannot_be_read_from_no_labels():
    nothing = np.full((5, 1), np.nan)
    for build in (
        lambda: vmp.models.latent_class(nothing),
        lambda: vmp.models.hmm(nothing[:, 0], 2, emission="categorical"),
    ):
        with pytest.raises(vmp.DataError, match="holds no label"):
            build()


@pytest.mark.parametrize("held", [np.asarray, pd.Series, partial(xr.DataArray, dims="galaxy")])
def test_a_mixture_of_a_plain_series_is_that_of_one_column(held):
    column, series = (vmp.infer(models.gaussian_mixture(x, 3)) for x in (X[:, :1], held(X[:, 0])))
    assert series.elbo == pytest.approx(column.elbo)
    np.testing.assert_allclose(series.score({"x": held(X[:5, 0])}), column.score({"x": X[:5, :1]}))
