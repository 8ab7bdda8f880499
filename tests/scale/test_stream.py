"""Streams against closed forms, filters and batch inference."""

import pickle

import numpy as np
import pytest
from scipy import stats

import vmp
from vmp.scale import coreset
from vmp.scale import sequential as module
from vmp.scale.split import Split

from . import models
from .models import OVER


@pytest.fixture
def absorbing(monkeypatch):
    """Streams absorb from their first batch on, as they do once past their early rows."""
    monkeypatch.setattr(module, "_EARLY_UNITS", 0)
    monkeypatch.setattr("vmp.scale.split._VISITS", 0)
    monkeypatch.setattr(coreset, "ROWS", 64)
    monkeypatch.setattr(coreset, "NUMBERS", 0)


def streamed(graph, over, parts, **options):
    split = Split(graph, over)
    first, *later = split.even(parts)
    stream = vmp.Stream(split.subgraph(first), over, **options)
    for units in later:
        stream.update(split.piece(units))
    return stream


@pytest.mark.parametrize("size", [1e3, 1e6])
def test_held_messages_follow_an_origin_that_moves(size, absorbing):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(90, 3))
    X[:30, 0] = 0  # so the large weight shows only in the second batch
    data = {"X": X, "y": X @ [size, 1, 2] + rng.normal(size=90)}
    graph = models.regression_of(data, True, size)
    found, batch = streamed(graph, "row", 3).posterior(), vmp.infer(graph)
    assert found.elbo == pytest.approx(batch.elbo, abs=1e-6)
    for name in batch:
        assert (np.abs(found[name].mean - batch[name].mean) < 1e-6 * batch[name].sd).all()
        np.testing.assert_allclose(found[name].sd, batch[name].sd, rtol=1e-6)


@pytest.mark.parametrize("cuts", [[1, 2, 3, 50], [0, 30, 30, 99], [97]])
@pytest.mark.parametrize(("size", "early"), [(1.0, 0), (1e6, 10)])
def test_one_conjugate_block_gives_the_batch_posterior(cuts, size, early, monkeypatch):
    monkeypatch.setattr(module, "_EARLY_UNITS", early)
    data = models.regression_data(100, size)
    first, *later = ({name: x[rows] for name, x in data.items()} for rows in np.split(np.arange(100), cuts))
    stream = vmp.Stream(models.regression_of(first, True, size), "row")
    for batch in later:
        stream.update(batch)
    fit, X, y, prior = stream.posterior(), data["X"], data["y"], 0.1 / size**2
    w = np.linalg.solve(X.T @ X + prior * np.eye(3), X.T @ y)
    np.testing.assert_allclose(fit["w"].mean, w, rtol=1e-9)
    assert fit["noise"].params["rate"] == pytest.approx(1 + (((y - X @ w) ** 2).sum() + prior * w @ w) / 2, rel=1e-8)
    assert fit.elbo == pytest.approx(vmp.infer(models.regression_of(data, True, size)).elbo, rel=1e-8)
    assert stream.seen == 100


@pytest.mark.usefixtures("absorbing")
def test_a_global_joint_is_exact_as_groups_first_appear():
    rng = np.random.default_rng(0)
    who, y = np.sort(rng.integers(6, size=40)), rng.normal(size=40)

    def graph(rows, groups):
        g = vmp.FactorGraph()
        group, row = g.plate("group", groups), g.plate("row", len(y[rows]))
        level, u = g.add("level", vmp.Normal(0, sd=3)), g.add("u", vmp.Normal(0, sd=1), group)
        g.add("y", vmp.Normal(level + u[g.data("who", who[rows], row)], sd=1), row, y[rows])
        g.joint(level, u)
        return g

    stream = vmp.Stream(graph(slice(10), np.unique(who[:10])), "row")
    for start in (10, 20, 30):
        stream.update({"who": who[start : start + 10], "y": y[start : start + 10]})
    design = np.c_[np.ones(40), np.eye(6)[who]]
    prior = np.diag([9.0] + [1.0] * 6)
    cov, fit = np.linalg.inv(np.linalg.inv(prior) + design.T @ design), stream.posterior()
    np.testing.assert_allclose(fit["u"].mean, (cov @ design.T @ y)[1:], rtol=1e-9)
    np.testing.assert_allclose(fit["u"].var, cov.diagonal()[1:], rtol=1e-9)
    assert fit.elbo == pytest.approx(stats.multivariate_normal(cov=design @ prior @ design.T + np.eye(40)).logpdf(y))


@pytest.mark.usefixtures("absorbing")
@pytest.mark.parametrize("model", OVER)
def test_a_stream_comes_near_the_batch_optimum(model):
    graph = model(480)
    batch = vmp.infer(graph, restarts=1, tol=1e-2, param_tol=np.inf)
    assert streamed(graph, OVER[model], 3).posterior().elbo == pytest.approx(batch.elbo, rel=0.02)


@pytest.mark.parametrize("model", [models.mixture, models.lda, models.hmm, models.poisson_factors, models.walks])
def test_small_early_batches_are_fitted_together(model):
    graph, over = model(60), OVER[model]
    fit = streamed(graph, over, 4).posterior()
    assert fit.elbo > vmp.infer(graph).elbo - 1 and fit.graph[over].size < graph[over].size / 2


def test_rows_are_kept_until_each_group_has_several():
    graph = models.ratings(1500)
    assert streamed(graph, "rating", 3).posterior().elbo == pytest.approx(vmp.infer(graph).elbo, rel=1e-3)


def test_a_batch_gives_labels_as_the_model_was_given_them(tmp_path):
    vmp.Stream(vmp.models.dawid_skene([0, 0, 1], [0, 1, 0], ["no", "no", "yes"]), "rating").save(tmp_path / "s.vmp")
    fit = (
        vmp.Stream.load(tmp_path / "s.vmp")
        .update({"item": [1, 1], "rater": [1, 0], "label": ["yes", "no"]})
        .posterior()
    )
    assert fit.graph["label"].observed.tolist() == [1, 0]


def rates(labels, who, y, exposure=None):
    g = vmp.FactorGraph()
    shop, row = g.plate("shop", labels), g.plate("row", len(y))
    rate = g.add("rate", vmp.Gamma(2, rate=1 if exposure is None else g.data("exposure", exposure, shop)), shop)
    g.add("y", vmp.Poisson(rate[g.data("who", who, row)]), row, y)
    return g


@pytest.mark.parametrize("early", [0, 1000])
def test_new_labels_join_their_plate(early, monkeypatch):
    monkeypatch.setattr(module, "_EARLY_UNITS", early)
    monkeypatch.setattr("vmp.scale.split._VISITS", early)
    stream = vmp.Stream(rates(["a", "b"], ["a", "b"], [3, 1]), "row").update({"who": ["c", "a", "c"], "y": [5, 2, 7]})
    fit = stream.posterior()
    assert fit.graph["shop"].labels.tolist() == ["a", "b", "c"]
    np.testing.assert_allclose(fit["rate"].mean, [7 / 3, 3 / 2, 14 / 3])


@pytest.mark.usefixtures("absorbing")
def test_a_new_group_needs_its_own_data():
    stream = vmp.Stream(rates(["a"], ["a"], [3], exposure=[1.0]), "row")
    with pytest.raises(vmp.DataError, match="'exposure'.*'b'"):
        stream.update({"who": ["b"], "y": [5]})
    stream.update({"shop": vmp.Plate(["b", "a"]), "exposure": [4.0, 1.0], "who": ["b"], "y": [5]})
    np.testing.assert_allclose(stream.posterior()["rate"].mean, [5 / 2, 7 / 5])


def test_old_batches_fade_and_the_prior_does_not():
    stream = vmp.Stream(rates(1, [0, 0], [10, 6]), "row", half_life=2)
    stream.update({"who": [0] * 4, "y": [1, 1, 1, 1]})
    assert stream.posterior()["rate"].mean == pytest.approx((2 + 16 / 4 + 4) / (1 + 2 / 4 + 4))


@pytest.mark.parametrize(
    ("batch", "fault"),
    [
        ({"who": [0, 1], "y": [1, -1]}, "'y'.*-1"),
        ({"who": [0, 2], "y": [1, 1]}, "not a label"),
        ({"who": [0, 1]}, "no 'y'"),
        ({"who": [0], "y": [1, 2]}, "shape"),
        ({"who": [0], "y": [1], "rate": [1.0, 2.0]}, "'rate' is not data"),
        ({"who": [0], "y": [1], "why": [1]}, "'why'"),
        ([1, 2], "maps names"),
    ],
)
@pytest.mark.usefixtures("absorbing")
def test_a_bad_batch_leaves_the_stream_as_it_was(batch, fault):
    stream = vmp.Stream(rates(2, [0, 1], [3, 1]), "row")
    with pytest.raises(vmp.DataError, match=fault):
        stream.update(batch)
    np.testing.assert_allclose(stream.update({"who": [1], "y": [4]}).posterior()["rate"].mean, [5 / 2, 7 / 3])


def test_a_batch_that_overflows_leaves_the_stream_as_it_was():
    stream = vmp.Stream(models.mixture(1200), "row")
    before = pickle.dumps(stream.posterior()["mean"].mean)
    with pytest.raises((vmp.NumericalError, vmp.DataError)):
        stream.update({"x": np.full((2, 2), 1e200)})
    assert pickle.dumps(stream.posterior()["mean"].mean) == before and stream.seen == 1200


@pytest.mark.parametrize("early", [0, 1000])
@pytest.mark.parametrize("model", [models.far_mixture, models.lda, models.joint_mixed, models.poisson_factors])
def test_a_saved_stream_resumes(model, early, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_EARLY_UNITS", early)
    monkeypatch.setattr("vmp.scale.split._VISITS", early)
    split = Split(model(96), OVER[model])
    first, second, third = split.even(3)
    stream = vmp.Stream(split.subgraph(first), OVER[model]).update(split.piece(second))
    stream.save(tmp_path / "stream.vmp")
    resumed = vmp.Stream.load(tmp_path / "stream.vmp")
    assert resumed.posterior().elbo == stream.posterior().elbo == vmp.load(tmp_path / "stream.vmp").elbo
    a, b = (one.update(split.piece(third)).posterior() for one in (stream, resumed))
    assert a.elbo == pytest.approx(b.elbo, rel=1e-9)


@pytest.mark.usefixtures("absorbing")
def test_absorbed_messages_do_not_grow():
    stream, sizes = vmp.Stream(models.logistic(1200), "row", half_life=1000), []
    for seed in range(8):
        X = np.random.default_rng(seed).normal(size=(50, 3))
        sizes.append(len(pickle.dumps(stream.update({"X": X, "y": X.sum(1) > 0}))))
    assert max(sizes) < 1.1 * min(sizes)


def test_new_documents_need_no_plate():
    graph = models.lda(30)
    stream = vmp.Stream(graph, "documents").update({"document": [700, 700, 701], "word": [3, 4, 5]})
    assert stream.posterior()["proportions"].mean.shape == (2, 4) and stream.seen == 32


A, Q = np.array([[0.9, 0.3], [-0.2, 0.7]]), np.array([[0.5, 0.1], [0.1, 0.3]])


def tracked(y):
    g = vmp.FactorGraph()
    time, first = g.plate("time", len(y)), vmp.MultivariateNormal(np.zeros(2), cov=4 * np.eye(2))
    x = g.chain("x", first, lambda x: vmp.MultivariateNormal(A @ x, cov=Q), time)
    g.add("y", vmp.Normal(np.array([1.0, 0.5]) @ x, sd=1), time, y)
    return g


def levels(y):
    g = vmp.FactorGraph()
    time = g.plate("time", len(y))
    g.add("y", vmp.Normal(g.chain("x", vmp.Normal(0, sd=9), lambda x: vmp.Normal(x, sd=0.5), time), sd=1), time, y)
    return g


def regimes(y):
    g = vmp.FactorGraph()
    time, state = g.plate("time", len(y)), g.plate("state", 2)
    transition = g.data("transition", [[0.9, 0.1], [0.3, 0.7]], state)
    x = g.chain("x", vmp.Categorical([1.0, 0.0]), lambda x: vmp.Categorical(transition[x]), time)
    g.add("y", vmp.Normal(g.data("level", [-1.0, 1.0], state)[x], sd=1), time, y)
    return g


@pytest.mark.parametrize("model", [tracked, levels, regimes])
def test_filtering_gives_the_smoother_on_the_data_so_far(model, tmp_path):
    y = np.random.default_rng(0).normal(size=16)
    y[[4, 9]] = np.nan
    stream = vmp.Stream(model(y[:3]), "time")
    for start, stop in ((3, 4), (4, 5), (5, 12), (12, 16)):
        fit, whole = stream.update({"y": y[start:stop]}).posterior(), vmp.infer(model(y[:stop]))
        np.testing.assert_allclose(fit["x"].mean, whole["x"].mean[start:], atol=1e-10)
        np.testing.assert_allclose(fit["x"].var, whole["x"].var[start:], atol=1e-10)
        assert fit.elbo == pytest.approx(whole.elbo, abs=1e-9)
        stream.save(tmp_path / "stream.vmp")
        stream = vmp.Stream.load(tmp_path / "stream.vmp")
    np.testing.assert_allclose(fit.forecast("y", 3).mean, whole.forecast("y", 3).mean, atol=1e-9)


def test_an_observed_chain_counts_the_steps_between_batches():
    def graph(states):
        g = vmp.FactorGraph()
        time, transition = g.plate("time", len(states)), g.add("T", vmp.Dirichlet([1, 1]), g.plate("state", 2))
        g.chain("x", vmp.Categorical([0.5, 0.5]), lambda x: vmp.Categorical(transition[x]), time, observed=states)
        return g

    fit = vmp.Stream(graph([0, 0, 1]), "time").update({"x": [0]}).update({"x": [1, 1]}).posterior()
    np.testing.assert_allclose(fit["T"].params["concentration"], [[2, 3], [2, 2]])
    assert fit.elbo == pytest.approx(vmp.infer(graph([0, 0, 1, 0, 1, 1])).elbo)


def test_a_filter_learns_its_parameters():
    rng = np.random.default_rng(0)
    y = 4 * np.repeat(rng.integers(2, size=120), 10) + rng.normal(size=1200)

    def graph(y):
        g = vmp.FactorGraph()
        time, state = g.plate("time", len(y)), g.plate("state", 2)
        transition, level = g.add("T", vmp.Dirichlet([1, 1]), state), g.add("level", vmp.Normal(0, sd=9), state)
        x = g.chain("x", vmp.Categorical([0.5, 0.5]), lambda x: vmp.Categorical(transition[x]), time)
        g.add("y", vmp.Normal(level[x], sd=1), time, y)
        return g

    stream = vmp.Stream(graph(y[:200]), "time")
    for batch in np.split(y[200:], 10):
        stream.update({"y": batch})
    fit, whole = stream.posterior(), vmp.infer(graph(y))
    np.testing.assert_allclose(np.sort(fit["level"].mean), np.sort(whole["level"].mean), atol=0.01)
    np.testing.assert_allclose(np.sort(fit["T"].mean, None), np.sort(whole["T"].mean, None), atol=0.005)
