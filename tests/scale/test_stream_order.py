"""A stream's answer does not hang on the order of its data, and its memory is bounded."""

import numpy as np
import pandas as pd
import pytest

import vmp
from vmp.scale import coreset, sequential
from vmp.scale.split import Split, on_piece

from . import models
from .test_stream import streamed


@pytest.fixture(autouse=True)
def small_memory(monkeypatch):
    monkeypatch.setattr(coreset, "ROWS", 200)
    monkeypatch.setattr(sequential, "_EARLY_UNITS", 0)


def sorted_data(n, size=1.0):
    data = models.regression_data(n, size)
    return {name: x[np.argsort(data["y"])] for name, x in data.items()}


@pytest.mark.parametrize("size", [1.0, 1e6])
def test_a_coreset_has_the_least_squares_fit_of_all_the_rows(size):
    data = sorted_data(3000, size)
    data["X"][:, 2] = np.arange(3000) % 1000 == 0  # a rare indicator
    rows = coreset.reduced(Split(models.regression_of(data), "row"), np.random.default_rng(0), match=True)
    root = np.sqrt(rows["row"].counts)
    found, exact = np.linalg.lstsq(rows["X"] * root[:, None], rows["y"] * root), np.linalg.lstsq(data["X"], data["y"])
    assert len(root) <= 201 and root @ root == pytest.approx(3000)
    np.testing.assert_allclose(found[0], exact[0], rtol=1e-9, atol=1e-6)
    assert found[1] == pytest.approx(exact[1], rel=1e-6)


@pytest.mark.parametrize("model", [models.gappy_mixture, models.gappy_pca, models.walks, models.joint_mixed])
@pytest.mark.parametrize("match", [False, True])
def test_a_coreset_is_valid_data_of_the_same_weight(model, match):
    split = Split(model(600), models.OVER[model])
    graph = on_piece(split.graph, coreset.reduced(split, np.random.default_rng(0), match))
    assert graph[split.over.name].counts.sum() == pytest.approx(600, rel=0.01)


def test_a_sorted_conjugate_stream_is_the_batch_fit(tmp_path):
    data = sorted_data(2400)
    split = Split(models.regression_of(data), "row")
    first, *later = split.even(8)
    stream = vmp.Stream(split.subgraph(first), "row")
    for units in later:
        stream.update(split.piece(units)).save(tmp_path / "stream.vmp")
        stream = vmp.Stream.load(tmp_path / "stream.vmp")
    fit, X, y = stream.posterior(), data["X"], data["y"]
    noise = fit["noise"].mean  # the fixed point of the textbook updates, on all the rows
    cov = np.linalg.inv(noise * X.T @ X + 0.1 * np.eye(3))
    mean = noise * cov @ X.T @ y
    np.testing.assert_allclose(fit["w"].mean, mean, rtol=1e-6)
    assert noise == pytest.approx(1201 / (1 + (((y - X @ mean) ** 2).sum() + (cov * (X.T @ X)).sum()) / 2), rel=1e-5)


def test_a_sorted_logistic_stream_is_near_the_mode():
    from scipy.optimize import minimize

    data, g = sorted_data(2400), vmp.FactorGraph()
    X, y, row = data["X"], data["y"] > 0, g.plate("row", 2400)
    g.add("y", vmp.Bernoulli(logits=g.data("X", X, row) @ g.add("w", vmp.Normal(np.zeros(3), sd=3))), row, y)
    mode = minimize(lambda w: np.logaddexp(0, X @ w).sum() - y @ X @ w + w @ w / 18, np.zeros(3)).x
    found = streamed(g, "row", 8).posterior()["w"]
    assert (np.abs(found.mean - mode) < 0.5 * found.sd).all()


def test_clusters_that_come_in_turn_are_all_found():
    centres = np.array([[0.0, 0.0], [0.0, 8.0], [8.0, 0.0]])
    X = centres.repeat(600, 0) + np.random.default_rng(0).normal(size=(1800, 2))
    fit = streamed(models.mixture_of(X), "row", 6).posterior()
    assert np.abs(fit["weights"].mean - 1 / 3).max() < 0.03
    assert np.linalg.norm(fit["mean"].mean[:, None] - centres, axis=-1).min(0).max() < 0.3


def test_the_memory_is_bounded():
    stream = vmp.Stream(models.mixture(300), "row")
    for seed in range(1, 4):
        stream.update({"x": models.points(250, seed)})
        assert len(stream._state.memory.rows["x"]) < 2 * coreset.ROWS


def test_a_stream_with_nothing_global_keeps_no_rows():
    g = vmp.FactorGraph()
    row, y = g.plate("row", 40), np.random.default_rng(0).normal(size=40)
    noise = g.add("noise", vmp.Gamma(2, rate=1), row)
    g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1), row), precision=noise), row, y)
    assert streamed(g, "row", 5)._state.memory is None


def formula_table(n):
    rng = np.random.default_rng(0)
    x, kind, shop = rng.normal(size=n), rng.integers(3, size=n), rng.integers(8, size=n)
    y = x + kind + rng.normal(size=8)[shop] + rng.normal(size=n)
    return pd.DataFrame({"x": x, "kind": np.array(list("abc"))[kind], "shop": shop, "y": y})


@pytest.mark.parametrize("by", ["y", "kind", "shop"])
def test_a_sorted_table_gives_the_least_squares_effects(by):
    table = formula_table(1800).sort_values(by)
    stream = vmp.Stream(
        vmp.models.regression("y ~ x + C(kind, levels=c('a', 'b', 'c')) + (1 | shop)", table[:300]), "row"
    )
    for start in range(300, 1800, 300):
        stream.update(table[start : start + 300])
    design = np.c_[table.x, table.kind == "b", table.kind == "c", np.eye(8)[table.shop]]
    found, exact = stream.posterior()["weights"], np.linalg.lstsq(design, table.y)[0][:3]
    assert (np.abs(found.mean - exact) < 0.2 * found.sd).all()


def test_a_level_that_the_first_batch_lacked_is_refused():
    table = formula_table(300).sort_values("kind")
    with pytest.raises(vmp.DataError, match=r"new levels.*levels=\[...\]"):
        vmp.Stream(vmp.models.regression("y ~ x + kind", table[:50]), "row").update(table[50:])


def grouped_stream(order, family="gaussian", **options):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"g": np.arange(600) % 5, "y": rng.normal(size=600)})
    table = order(table.assign(y=1.0 * (table["y"] > 1)) if family == "logistic" else table)
    stream = vmp.Stream(vmp.models.regression("y ~ (1 | g)", table[:200], family), "row", **options)
    return stream.update(table[200:400]).update(table[400:])


@pytest.mark.filterwarnings("error::vmp.ConvergenceWarning")
def test_a_stream_that_keeps_no_rows_owns_up_to_sorted_data(monkeypatch, tmp_path):
    def by_response(table):
        return table.sort_values("y")

    assert not grouped_stream(by_response).posterior().approximation.caveat
    monkeypatch.setattr(coreset, "_MOST_LABELS", 2)
    assert not grouped_stream(by_response, half_life=100).posterior().approximation.caveat
    for family in ("gaussian", "logistic"):
        assert "order of the data" in str(grouped_stream(lambda table: table, family).posterior().approximation)
    with pytest.warns(vmp.ConvergenceWarning, match="sorted") as caught:
        grouped_stream(by_response).save(tmp_path / "stream.vmp")
    assert len(caught) == 1
    for fit in (vmp.load(tmp_path / "stream.vmp"), vmp.Stream.load(tmp_path / "stream.vmp").posterior()):
        assert "sorted" in str(fit.approximation) and fit.check()["intercept"].verdict == "doubtful"


@pytest.mark.parametrize("learns", [False, True])
def test_a_filter_owns_up_to_its_learned_parameters(learns):
    g = vmp.FactorGraph()
    time, noise = g.plate("time", 3), g.add("noise", vmp.Gamma(2, rate=2)) if learns else 1.0
    level = g.chain("level", vmp.Normal(0, sd=10), lambda previous: vmp.Normal(previous, sd=0.3), along=time)
    g.add("y", vmp.Normal(level, precision=noise), time, observed=[4.1, 3.6, 4.4])
    fit = vmp.Stream(g, "time").update({"y": [5.0, 4.2]}).posterior()
    assert ("never revises" in str(fit.approximation)) == (fit.check()["level"].verdict == "doubtful") == learns
