"""A stream of a ready-made model whose first batch does not show the data's units."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import vmp


def streamed(build, table, cuts, path, batch=lambda rows: rows, over="row"):
    """Saved and loaded before each batch."""
    stream = vmp.Stream(build(table[: cuts[0]]), over)
    for start, stop in zip(cuts, [*cuts[1:], len(table)]):
        stream.save(path / "stream.vmp")
        stream = vmp.Stream.load(path / "stream.vmp").update(batch(table[start:stop]))
    return stream.posterior()


def least_squares(table):
    """The slope, its standard error and the noise's sd."""
    (slope, intercept), covariance = np.polyfit(table.x, table.y, 1, cov=True)
    return slope, covariance[0, 0] ** 0.5, np.std(table.y - intercept - slope * table.x)


def tables():
    x, noise = np.random.default_rng(0).normal(size=(2, 1500))
    late = np.where(np.arange(1500) < 100, 0, 1e-3 * x)
    return {
        "zeros first": pd.DataFrame({"x": x, "y": np.maximum(0, 1000 * x + 500 * noise)}).sort_values("y"),
        "zeros first, and small": pd.DataFrame({"x": x, "y": 1e-6 * np.maximum(0, x + noise)}).sort_values("y"),
        "a covariate that varies late": pd.DataFrame({"x": late, "y": 3000 * late + noise}),
    }


@pytest.mark.parametrize("name", tables())
def test_a_formula_gives_least_squares(name, tmp_path):
    table = tables()[name]
    fit = streamed(lambda rows: vmp.models.regression("y ~ x", rows), table, [100, 101, 500], tmp_path)
    slope, error, noise = least_squares(table)
    assert abs(fit["x"].mean - slope) < 0.1 * error
    assert fit["x"].sd == pytest.approx(error, rel=0.02)
    assert fit["noise_sd"].mean == pytest.approx(noise, rel=0.005)


def test_sparse_covariates_follow_too(tmp_path):
    def batch(rows):
        return {"X": sparse.csr_array(rows[["x"]].to_numpy()), "y": rows.y.to_numpy()}

    table = tables()["zeros first"]
    fit = streamed(lambda rows: vmp.models.linear_mixed_model(**batch(rows), groups={}), table, [100], tmp_path, batch)
    slope, error, _ = least_squares(table)
    assert abs(fit["weights"].mean[0] - slope) < 0.1 * error


def test_the_spread_of_groups_that_come_one_by_one(tmp_path):
    rng = np.random.default_rng(0)
    effects, group = 100 * rng.normal(size=30), np.repeat(np.arange(30), 20)
    table = pd.DataFrame({"g": group, "y": effects[group] + rng.normal(size=600)})
    table["x"] = rng.normal(size=600)
    fit = streamed(lambda rows: vmp.models.regression("y ~ x + (1 | g)", rows), table, [20, 100], tmp_path)
    assert fit["g_sd"].mean == pytest.approx(effects.std(ddof=1), rel=0.05)


@pytest.mark.parametrize("name", ["x", "weights"])
def test_the_callers_prior_stays(name, tmp_path):
    def build(rows):
        return vmp.models.regression("y ~ x", rows, priors={name: vmp.Normal(0, sd=1e-3)})

    assert streamed(build, tables()["zeros first"], [100], tmp_path)["x"].sd == pytest.approx(1e-3, rel=1e-3)


def test_a_loaded_stream_keeps_relevant_weights_on(tmp_path):
    def batch(rows):
        return {"X": rows[["x"]].to_numpy(), "y": rows.y.to_numpy()}

    x, noise = np.random.default_rng(0).normal(size=(2, 1500))
    table = pd.DataFrame({"x": x, "y": 20 * x + 13 * noise}).sort_values("y")
    fit = streamed(lambda rows: vmp.models.ard_regression(**batch(rows)), table, [5, 100], tmp_path, batch)
    slope, error, _ = least_squares(table)
    assert abs(fit["weights"].mean[0] - slope) < 0.1 * error
    assert fit.graph["p(relevance)"].factor.start == 1e-6


def test_a_series_that_starts_flat(tmp_path):
    steps, noise = np.random.default_rng(0).normal(size=(2, 600))
    y = np.append(np.zeros(3), np.cumsum(100 * steps) + 200 * noise)
    fit = streamed(vmp.models.local_level, y, [3, 4, 100], tmp_path, lambda y: {"y": y}, "time")
    # The steps' covariance at lag 1 is minus the noise's variance.
    assert fit["noise_sd"].mean == pytest.approx((-np.mean(np.diff(y)[1:] * np.diff(y)[:-1])) ** 0.5, rel=0.1)
    assert fit["drift_sd"].mean == pytest.approx(100, rel=0.2)


@pytest.mark.parametrize("model", [vmp.models.pca, vmp.models.factor_analysis])
def test_a_sorted_table_keeps_its_mean(model, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 1)) * np.arange(3, 7) + 0.3 * rng.normal(size=(600, 4))
    X = X[np.argsort(X[:, 0])]
    fit = streamed(lambda x: model(x, 1), X, [6, 100], tmp_path, lambda x: {"x": x})
    assert (abs(fit["mean"].mean - X.mean(0)) < 0.3 * X.std(0) / 600**0.5).all()


def test_classes_that_are_listed_may_come_late(tmp_path):
    def batch(rows):
        return {"X": rows[["x"]].to_numpy(), "y": rows.y.to_numpy()}

    def build(rows):
        return vmp.models.softmax_regression(**batch(rows), classes=["a", "b", "c"])

    table = pd.DataFrame({"x": np.arange(600.0) % 2, "y": np.repeat(["a", "b", "c"], [100, 200, 300])})
    fit = streamed(build, table, [50, 200], tmp_path, batch)
    assert fit.predict("y", {"X": [[0.5]]}).probs[0] == pytest.approx([1 / 6, 2 / 6, 3 / 6], abs=0.005)
    with pytest.raises(vmp.DataError, match="'c'"):
        vmp.models.softmax_regression(**batch(table), classes=["a", "b"])


def test_a_gammas_start_is_positive():
    with pytest.raises(vmp.ModelError, match="start is a positive number"):
        vmp.Gamma(1, rate=1, start=0)


@pytest.mark.parametrize(("first", "covariance"), [(1e-3, "full"), (1e3, "diagonal")])
def test_a_mixture_s_prior_follows_later_clusters(first, covariance, tmp_path):
    noise = np.random.default_rng(0).normal(size=(3, 300, 2))
    clusters = noise * np.reshape([first, 1, 1], (3, 1, 1)) + np.array([[[0, 0]], [[10, 10]], [[20, 0]]])
    fit = streamed(
        lambda x: vmp.models.gaussian_mixture(x, 5, covariance=covariance),
        np.vstack(clusters),
        [100, 300, 600],
        tmp_path,
        lambda x: {"x": x},
        "point",
    )
    for rows in clusters[1:]:
        own = np.linalg.norm(fit["mean"].mean - rows.mean(0), axis=1).argmin()
        precision = fit["precision"].mean[own]
        assert fit["weights"].mean[own] == pytest.approx(1 / 3, abs=0.01)
        np.testing.assert_allclose(
            (np.diag(precision) if precision.ndim == 2 else precision) ** -0.5, rows.std(0), 0.03
        )
