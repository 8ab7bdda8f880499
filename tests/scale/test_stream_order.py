"""A stream's answer does not hang on the order of its data, and its memory is bounded."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from scipy.special import expit

import vmp
from vmp.scale import coreset, sequential, series
from vmp.scale.split import Split, on_piece

from . import models
from .test_stream import streamed


@pytest.fixture(autouse=True)
def small_memory(monkeypatch):
    monkeypatch.setattr(coreset, "ROWS", 200)
    monkeypatch.setattr(coreset, "NUMBERS", 0)
    monkeypatch.setattr(sequential, "_EARLY_UNITS", 2)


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


def test_rows_with_their_own_counts_are_all_absorbed(monkeypatch):
    monkeypatch.setattr(sequential, "_EARLY_UNITS", 1000)
    g = vmp.FactorGraph()
    row, counts = g.plate("row", 10, counts=np.full(10, 2)), sparse.csr_array(np.eye(10, 3))
    rate = g.add("own", vmp.Gamma(1, rate=1), row) * g.add("shared", vmp.Gamma(1, rate=1), g.plate("column", 3))
    g.add("y", vmp.Poisson(rate), (row, "column"), counts)
    stream = vmp.Stream(g, "row")
    assert [stream.update({"y": counts}).seen for _ in range(5)] == [20, 30, 40, 50, 60]


def test_clusters_are_born_under_a_half_life():
    centres = np.array([[0.0, 0.0], [0.0, 8.0], [8.0, 0.0]])
    X = centres.repeat(600, 0) + np.random.default_rng(0).normal(size=(1800, 2))
    fit = streamed(models.mixture_of(X), "row", 6, half_life=600).posterior()
    np.testing.assert_allclose(np.sort(fit["weights"].mean), np.array([1, 2, 4]) / 7, atol=0.02)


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


@pytest.mark.parametrize("order", ["sorted", "shuffled", "ends first"])
def test_many_groups_and_sparse_rows_give_the_closed_form(order):
    rng, n = np.random.default_rng(0), 3000
    X, who = sparse.random_array((n, 20), density=0.1, rng=rng).tocsr(), rng.integers(300, size=n)
    y = 1e6 + X @ rng.normal(size=20) + rng.normal(size=300)[who] + rng.normal(size=n)
    rows = np.argsort({"sorted": y, "shuffled": rng.random(n), "ends first": -np.abs(y - 1e6)}[order])
    g = vmp.FactorGraph()
    row, w = g.plate("row", n), g.add("w", vmp.Normal(np.zeros(20), sd=1))
    u = g.add("u", vmp.Normal(1e6, sd=1), g.plate("group", 300))
    g.add("y", vmp.Normal(g.data("X", X[rows], row) @ w + u[g.data("who", who[rows], row)], sd=1), row, y[rows])
    fit, design = streamed(g, "row", 6).posterior(), np.c_[X.toarray(), np.eye(300)[who]]
    cov = np.linalg.inv(design.T @ design + np.eye(320))
    np.testing.assert_allclose(np.r_[fit["w"].mean, fit["u"].mean - 1e6], cov @ design.T @ (y - 1e6), atol=1e-7)
    np.testing.assert_allclose(np.r_[fit["w"].var, fit["u"].var], cov.diagonal())


def test_a_conjugate_stream_conditions_on_its_spread_as_a_batch_fit_does(tmp_path):
    means, g = np.array([-1.0, 0.2, 0.5, 2.0]), vmp.FactorGraph()
    y, row = np.add.outer(means, [-1, 0, 1]).ravel(), g.plate("row", 12)
    u = g.add("u", vmp.Normal(0, sd=g.add("spread", vmp.HalfNormal(2.0))), g.plate("group", 4))
    g.add("y", vmp.Normal(u[g.data("who", np.arange(4).repeat(3), row)], sd=1), row, y)
    streamed(g, "row", 4).save(tmp_path / "stream.vmp")
    grid = np.linspace(0, 12, 2001)
    mass = stats.norm.pdf(grid, 0, 2) * stats.norm.pdf(means[:, None], 0, np.sqrt(grid**2 + 1 / 3)).prod(0)
    fit = vmp.load(tmp_path / "stream.vmp")
    assert fit["spread"].mean == pytest.approx(np.average(grid, weights=mass), rel=0.01)
    assert fit["spread"].var == pytest.approx(np.cov(grid, aweights=mass), rel=0.05)
    for question in (fit.loo, fit.psis, vmp.infer(fit.graph).psis):
        with pytest.raises(vmp.ModelError, match="all the data"):
            question()


def test_a_black_box_may_be_the_prior_of_a_stream_with_sufficient_statistics():
    g, y = vmp.FactorGraph(), np.random.default_rng(0).normal(size=30)
    mean = g.add("mean", vmp.Normal(0, sd=1))
    g.factor("box", vmp.BlackBox(lambda x: -4.5 * x**2, mean))
    g.add("y", vmp.Normal(mean, sd=1), g.plate("row", 30), y)
    found = streamed(g, "row", 3).posterior()["mean"]
    assert (found.mean, found.var) == pytest.approx((y.sum() / 40, 1 / 40), rel=0.01)


def test_the_graph_of_a_streams_posterior_starts_another():
    g, y = vmp.FactorGraph(), np.arange(30.0)
    g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)), sd=1), g.plate("row", 20), y[:20])
    found = vmp.Stream(streamed(g, "row", 2).posterior().graph, "row").update({"y": y[20:]}).posterior()["mean"]
    assert (found.mean, found.var) == pytest.approx((y.sum() / 31, 1 / 31))


def test_every_early_batch_of_counted_documents_is_absorbed(monkeypatch):
    monkeypatch.setattr(sequential, "_EARLY_UNITS", 1000)
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    row, topics = g.plate("row", 40, counts=np.full(40, 2)), g.add("topics", vmp.Dirichlet(np.ones(6)), g.plate("k", 2))
    tokens = row, g.plate("place", 5)
    z = g.add("z", vmp.Categorical(g.add("shares", vmp.Dirichlet(np.ones(2)), row)), tokens)
    g.add("word", vmp.Categorical(topics[z]), tokens, rng.integers(6, size=(40, 5)))
    stream = vmp.Stream(g, "row").update({"word": rng.integers(6, size=(10, 5)), "row": vmp.Plate(10, np.full(10, 2))})
    assert stream.posterior()["topics"].params["concentration"].sum() == pytest.approx(12 + 50 * 2 * 5)


def test_gaps_may_first_come_after_complete_cases():
    stream = vmp.Stream(vmp.models.bayesian_network([("a", "b")], {"a": [0, 0, 1], "b": [0, 1, 1]}), "case")
    stream.update({"a": [0], "b": [0]}).update({"a": [np.nan, 1], "b": [np.nan, 1]}).update({"a": [1], "b": [0]})
    assert stream.seen == 7
    np.testing.assert_allclose(stream.posterior()["b_table"].mean, [[0.6, 0.4], [0.4, 0.6]], atol=0.02)


def test_a_sorted_network_with_gaps_gives_the_likeliest_tables():
    from scipy.optimize import minimize

    rng = np.random.default_rng(0)
    cases = np.cumsum(rng.random((3000, 3)) < [0.4, 0.1, 0.1], 1) % 2.0
    cases = np.where(rng.random(cases.shape) < 0.3, np.nan, cases[np.argsort(cases[:, 1])])
    graph = vmp.models.bayesian_network([("a", "b"), ("b", "c")], dict(zip("abc", cases.T)))
    allowed = (cases.T[..., None] != [1, 0]).astype(float)  # (node, case, state)

    def energy(logits):
        tables = expit(np.outer(logits, [-1, 1]))
        return -np.log(np.einsum("a,ab,bc,na,nb,nc->n", tables[0], tables[1:3], tables[3:], *allowed)).sum()

    fit, best = streamed(graph, "case", 5).posterior(), expit(minimize(energy, np.zeros(5)).x)
    np.testing.assert_allclose(np.r_[fit["b_table"].mean[:, 1], fit["c_table"].mean[:, 1]], best[1:], atol=0.012)


def test_a_sorted_logistic_model_of_many_groups_is_near_the_mode():
    from scipy.optimize import minimize

    rng, n, g = np.random.default_rng(0), 8000, vmp.FactorGraph()
    who, x = rng.integers(60, size=n), rng.normal(size=n)
    y = rng.random(n) < expit(x + 0.5 * rng.normal(size=60)[who])
    who, x, y = (column[np.argsort(y, kind="stable")] for column in (who, x, y))
    row, u = g.plate("row", n), g.add("u", vmp.Normal(0, sd=1), g.plate("group", 60))
    logits = g.add("slope", vmp.Normal(0, sd=1)) * g.data("x", x, row) + u[g.data("who", who, row)]
    g.add("y", vmp.Bernoulli(logits=logits), row, y)
    X, stream = np.c_[x, np.eye(60)[who]], streamed(g, "row", 8)

    def energy(w):
        return np.logaddexp(0, X @ w).sum() - y @ X @ w + w @ w / 2, (expit(X @ w) - y) @ X + w

    fit, mode = stream.posterior(), minimize(energy, np.zeros(61), jac=True, method="L-BFGS-B").x
    assert (np.abs(np.r_[fit["slope"].mean, fit["u"].mean] - mode) < 0.6 * np.r_[fit["slope"].sd, fit["u"].sd]).all()
    assert len(stream._state.memory.rows["y"]) < n / 2


def test_a_remainder_from_rows_that_were_all_alike_does_not_run_away(monkeypatch):
    from scipy.optimize import minimize

    monkeypatch.setattr(coreset, "ROWS", 256)
    rng, who = np.random.default_rng(1), np.arange(2400) % 3
    X = rng.normal(size=(2400, 3))
    y = 1.0 * (rng.random(2400) < expit(X @ [0.5, -0.5, 0] + 0.5 * rng.normal(size=3)[who]))
    X, who, y = (column[np.argsort(y, kind="stable")] for column in (X, who, y))
    graph, design = vmp.models.glm(X, y, groups={"group": who}), np.c_[X, np.eye(3)[who]]
    best = minimize(lambda w: np.logaddexp(0, design @ w).sum() - y @ design @ w, np.zeros(6)).x
    found = streamed(graph, "row", 8).posterior()["weights"]
    assert (np.abs(found.mean - best[:3]) < 0.5 * found.sd).all()


def test_subjects_that_come_in_order_of_their_means_give_the_analysis_of_variance(monkeypatch, tmp_path):
    monkeypatch.setattr(coreset, "ROWS", 3200)
    rng, n, g = np.random.default_rng(0), 3000, vmp.FactorGraph()
    Y = 1 + rng.normal(size=(n, 1)) + 0.5 * rng.normal(size=(n, 3))
    Y, visit = Y[np.argsort(Y.mean(1))], g.plate("visit", 3 * n)
    spread, noise = (g.add(name, vmp.Gamma(1, rate=1)) for name in ("spread", "noise"))
    u = g.add("u", vmp.Normal(g.add("level", vmp.Normal(0, sd=10)), precision=spread), g.plate("subject", n))
    g.add("y", vmp.Normal(u[g.data("who", np.arange(n).repeat(3), visit)], precision=noise), visit, Y.ravel())
    split = Split(g, "subject")
    first, *later, last = split.even(6)
    stream = vmp.Stream(split.subgraph(first), "subject")
    for units in later:
        stream.update(split.piece(units))
    stream.save(tmp_path / "stream.vmp")
    stream = vmp.Stream.load(tmp_path / "stream.vmp").update(split.piece(last))
    fit, within = stream.posterior(), Y.var(1, ddof=1).mean()
    for name, value in {"level": Y.mean(), "noise": 1 / within, "spread": 1 / (Y.mean(1).var() - within / 3)}.items():
        assert abs(fit[name].mean - value) < 0.6 * fit[name].sd
    assert stream._state.memory.sample["subject"].size < n / 2


def test_a_state_that_only_late_sequences_visit_is_found(monkeypatch):
    monkeypatch.setattr(coreset, "ROWS", 1600)
    rng = np.random.default_rng(0)
    states = (rng.integers(2, size=(400, 4)) + (np.arange(400) >= 200)[:, None]).repeat(5, 1)
    graph = vmp.models.hmm(5 * states.ravel() + rng.normal(size=8000), 3, lengths=[20] * 400)
    np.testing.assert_allclose(np.sort(streamed(graph, "time", 4).posterior()["mean"].mean, None), [0, 5, 10], atol=0.2)


def test_games_in_order_of_their_winners_give_the_skills_of_all_the_games(monkeypatch):
    from scipy.optimize import minimize

    monkeypatch.setattr(coreset, "ROWS", 600)
    rng, n = np.random.default_rng(0), 3000
    first = rng.integers(10, size=n)
    second = (first + rng.integers(1, 10, size=n)) % 10
    won = np.sign(0.3 * (first - second) + 2**0.5 * rng.normal(size=n))
    rows = np.argsort(np.where(won > 0, first, second))
    early, *later = ({"first": first[x], "second": second[x], "outcome": won[x]} for x in np.split(rows, 6))
    stream = vmp.Stream(vmp.models.skill_rating(**early, mean=0, sd=1, performance_sd=1), "game")
    fit = [stream.update(batch) for batch in later][-1].posterior()
    mode = minimize(lambda x: x @ x / 2 - stats.norm.logcdf(won * (x[first] - x[second]) / 2**0.5).sum(), np.zeros(10))
    assert fit.approximation["p(outcome)"].form != "VMP"
    np.testing.assert_allclose(fit["skill"].mean, mode.x, atol=0.04)


@pytest.mark.parametrize("window", [1000, 200])
def test_a_filter_has_the_posterior_of_its_sds(window, monkeypatch, tmp_path):
    monkeypatch.setattr(series, "WINDOW", window)
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    y, time = np.cumsum(0.4 * rng.normal(size=600)) + rng.normal(size=600), g.plate("time", 20)
    drift, noise = (g.add(name, vmp.HalfNormal(2.0)) for name in ("drift", "noise"))
    level = g.chain("level", vmp.Normal(0, sd=3), lambda previous: vmp.Normal(previous, sd=drift), time)
    g.add("y", vmp.Normal(level, sd=noise), time, y[:20])
    stream = vmp.Stream(g, "time")
    for batch in np.split(y[20:-2], 17):
        stream.update({"y": batch})
    stream.save(tmp_path / "stream.vmp")
    fit = vmp.Stream.load(tmp_path / "stream.vmp").update({"y": y[-2:]}).posterior()

    sds = np.meshgrid(np.linspace(0.1, 0.8, 60), np.linspace(0.7, 1.3, 60))
    mean, var, logs = 0.0, 9 - sds[0] ** 2, stats.halfnorm.logpdf(sds, 0, 2).sum(0)
    for value in y:  # Kalman's filter at each point of the grid
        var = var + sds[0] ** 2
        total = var + sds[1] ** 2
        logs = logs - 0.5 * (np.log(2 * np.pi * total) + (value - mean) ** 2 / total)
        mean, var = mean + var / total * (value - mean), var * sds[1] ** 2 / total
    mass = np.exp(logs - logs.max()).ravel()
    for name, grid in zip(("drift", "noise"), sds):
        assert abs(fit[name].mean - np.average(grid.ravel(), weights=mass)) < 0.25 * fit[name].sd
        assert fit[name].var == pytest.approx(np.cov(grid.ravel(), aweights=mass), rel=0.25)
    assert fit["level"].mean[-1] == pytest.approx(np.average(mean.ravel(), weights=mass), abs=0.02)
    assert fit["level"].var[-1] == pytest.approx(np.average(var.ravel(), weights=mass), rel=0.05)
    assert fit.elbo == pytest.approx(logs.max() + np.log(mass.sum() * 0.7 * 0.6 / 59**2), abs=0.5)


def test_a_filter_finds_a_regime_that_comes_late():
    x = np.repeat([0, 5, 0, 5, 10, 5, 10, 0], 40) + np.random.default_rng(0).normal(size=320)
    stream = vmp.Stream(vmp.models.hmm(x[:80], 3), "time")
    for batch in np.split(x[80:], 3):
        stream.update({"x": batch[:, None]})
    np.testing.assert_allclose(np.sort(stream.posterior()["mean"].mean, None), [0, 5, 10], atol=0.4)


def test_a_stream_from_an_earlier_format_goes_on():
    data = sorted_data(2400)
    stream = vmp.Stream.load(Path(__file__).parent / "earlier_stream.vmp")  # of the first 1,200 of those rows
    found = stream.update({name: x[1200:] for name, x in data.items()}).posterior()["w"]
    assert (np.abs(found.mean - np.linalg.lstsq(data["X"], data["y"])[0]) < 0.02 * found.sd).all()
