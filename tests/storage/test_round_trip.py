"""What is loaded is what was saved."""

import datetime as dt
import enum
import inspect
import zipfile
from decimal import Decimal
from fractions import Fraction
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy import sparse

import vmp
from tests.random_graphs import LAWS, RandomModel
from tests.storage import models
from tests.storage.models import CUSTOM, MODELS, graph_of, quietly, unfinished
from vmp.fitting import saving
from vmp.graph import batching


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.vmp"


def assert_same_beliefs(loaded, fit, names):
    for name in names:
        assert_allclose(loaded[name].mean, fit[name].mean, rtol=1e-12, atol=1e-12)
        assert_allclose(loaded[name].var, fit[name].var, rtol=1e-10, atol=1e-12)


def onward(fit):
    engine = fit.resume()
    for block in engine.blocks[::-1]:
        engine.update(block)
    return engine.elbo()


@pytest.mark.parametrize("model", MODELS)
def test_a_loaded_fit_has_the_same_model_posterior_and_future(model, path):
    (fit := unfinished(model)).save(path)
    loaded = vmp.load(path, CUSTOM)
    assert repr(loaded.graph) == repr(fit.graph) and repr(loaded) == repr(fit)
    assert (loaded.elbo, loaded.updates, loaded.restarts) == (fit.elbo, fit.updates, fit.restarts)
    assert_array_equal(loaded.trace, fit.trace)
    np.testing.assert_equal(loaded.history.recording.record(), fit.history.recording.record())
    assert_same_beliefs(loaded, fit, fit)
    assert loaded.resume().elbo() == approx(fit.elbo, rel=1e-11)
    assert onward(loaded) == approx(onward(fit), rel=1e-9)
    loaded.save(path)
    assert_same_beliefs(vmp.load(path, CUSTOM), fit, fit)


@pytest.mark.parametrize("seed", range(len(LAWS)))
def test_random_graphs(seed, path):
    fit = vmp.Engine(RandomModel(seed, law=list(LAWS)[seed], counts=seed % 3 == 0).graph()).posterior()
    fit.save(path)
    assert_same_beliefs(vmp.load(path), fit, fit)
    assert vmp.load(path).resume().elbo() == approx(fit.elbo, rel=1e-11)


def test_the_models_use_every_built_in_factor():
    used = {type(node.factor) for model in MODELS for node in unfinished(model).graph.factors}
    assert {kind for _, kind in inspect.getmembers(vmp.factors, inspect.isclass)} <= used


@pytest.mark.parametrize("options", [{}, {"schedule": "random"}, {"schedule": "residual"}])
def test_a_large_categorical_costs_nothing_in_the_file(options, path):
    (fit := quietly(graph_of(models.collapsed), **options)).save(path)
    assert path.stat().st_size < 1.4 * fit.graph["y"].observed.nbytes
    assert_allclose(vmp.load(path)["z"].probs, fit["z"].probs, rtol=1e-12)


@pytest.mark.parametrize("q", ["auto", "mean-field"])
@pytest.mark.parametrize("fewest", [(8, 100), (100, 8)])
def test_a_release_that_folds_nodes_otherwise_reads_the_file(fewest, q, path, monkeypatch):
    monkeypatch.setattr(batching, "FEWEST", fewest[0])
    (fit := quietly(graph_of(models.loop), max_sweeps=3, q=q)).save(path)
    monkeypatch.setattr(batching, "FEWEST", fewest[1])
    loaded = vmp.load(path)
    # A joint records how it folds.
    assert (len(loaded.compiled_graph.variables) == len(fit.compiled_graph.variables)) == (q == "auto")
    assert_same_beliefs(loaded, fit, fit)
    assert loaded.resume().elbo() == approx(fit.elbo, rel=1e-9)


def test_a_release_that_stores_a_large_categorical_reads_the_file(path, monkeypatch):
    (fit := unfinished(models.collapsed)).save(path)
    read = {name: (fit[name].mean, fit[name].var) for name in fit}  # a variance compiles, so before the change
    monkeypatch.setattr("vmp.engine.qfactors.implicit.LARGE", 10**9)
    loaded = vmp.load(path)
    for name, (mean, var) in read.items():
        assert_allclose(loaded[name].mean, mean, rtol=1e-12, atol=1e-12)
        assert_allclose(loaded[name].var, var, rtol=1e-10, atol=1e-12)


# Without the data


@pytest.mark.parametrize("model", MODELS)
def test_a_fit_without_its_data_keeps_its_posterior(model, path):
    (fit := unfinished(model)).save(path, data=False)
    loaded = vmp.load(path, CUSTOM)
    gone = {"collapsed": {"z"}, "gappy_mixture": {"x"}, "gappy_walk": {"x"}}.get(model.__name__, set())
    assert set(fit) - set(loaded) == gone and loaded.elbo == fit.elbo
    assert_same_beliefs(loaded, fit, loaded)
    for name in gone:
        with pytest.raises(vmp.ModelError, match="left out of the saved file"):
            loaded[name]
    loaded.save(path)
    assert_same_beliefs(vmp.load(path, CUSTOM), fit, loaded)


def test_data_that_is_left_out_is_not_in_the_file(path):
    g = vmp.FactorGraph()
    row, y = g.plate("row", [f"patient {i}" for i in range(40)], counts=np.full(40, 7654321)), np.linspace(1.5, 2, 40)
    g.add("y", vmp.Normal(g.data("dose", y**2, row) * g.add("w", vmp.Normal(0, sd=1)), sd=1), row, y)
    for data, found in [(True, [1, 1, 1, 1]), (False, [0, 0, 0, 0]), (["dose"], [0, 1, 1, 1])]:
        vmp.infer(g).save(path, data=data)
        with zipfile.ZipFile(path) as archive:
            content = b"".join(map(archive.read, archive.namelist()))
        secrets = [y.tobytes(), (y**2).tobytes(), b"patient", row.counts.tobytes()]
        assert [secret in content for secret in secrets] == found
    with pytest.raises(vmp.ModelError, match="list of names among"):
        vmp.infer(g).save(path, data=["w"])


@pytest.mark.parametrize("data", [True, False])
def test_a_loaded_fit_predicts_scores_and_forecasts(data, path):
    new = {"X": [[1.0, 2.0]], "who": [310]}
    for model, ask in [
        (models.mixed, lambda fit: fit.predict("y", new).sd),
        (models.mixed, lambda fit: fit.score(new | {"y": [0.5]})),
        (models.collapsed, lambda fit: fit.predict("z", {"y": [1.0, 30.0]}).probs),
        (models.hmm, lambda fit: fit.forecast("y", 3).mean),
    ]:
        (fit := unfinished(model)).save(path, data=data)
        assert_allclose(ask(vmp.load(path)), ask(fit), rtol=1e-9)
    assert "moves" in vmp.load(path).graph.to_dot()


def test_what_needs_the_data_says_so_and_a_new_graph_resumes(path):
    (fit := vmp.infer(graph_of(models.mixed), q="mean-field")).save(path, data=False)
    loaded = vmp.load(path)
    for action in (
        loaded.resume,
        lambda: loaded.predict("y"),
        lambda: vmp.infer(loaded.graph),
        lambda: loaded.linear_response("beta"),
    ):
        with pytest.raises(vmp.DataError, match="left out of the saved file"):
            action()
    assert "left out" in loaded.summary().notes["beta"]
    assert vmp.Engine(graph_of(models.mixed), init=loaded, q="mean-field").elbo() == approx(fit.elbo, abs=1e-6)


# Names, labels and extras


class Arm(enum.Enum):
    PLACEBO, DRUG = 1, 2


OSLO = ZoneInfo("Europe/Oslo")
LABELS = [
    ["a", "", "日本語", "a\0", "\ud800"],
    np.array(["a", "bc"]),
    np.array(["a", "bc"], dtype=np.dtypes.StringDType()),
    [1, "1", 2.5, False, b"\xff", 10**30, float("inf"), np.float32(0.1), np.str_("x")],
    np.array([3, 1], dtype=np.uint8),
    [(1, "a"), (1, ("b", None)), frozenset([1, 2])],
    [dt.date(2020, 1, 1), dt.datetime(2020, 1, 2, 3, tzinfo=OSLO), dt.time(12), dt.timedelta(-1, 5)],
    [Decimal("1.10"), Fraction(1, 3), UUID(int=5), 1 + 2j],
    list(Arm),
    pd.date_range("2020-01-01", periods=3),
    pd.date_range("2020-01-01 00:00:00.000000001", periods=3, tz="Europe/Oslo"),
    pd.period_range("2020-01", periods=3, freq="M"),
    pd.interval_range(0.0, 3.0),
    list(pd.to_timedelta([1, 2], "ns")),
    pd.Categorical(["low", "high"]),
    pd.MultiIndex.from_product([["a", "b"], [1, 2]]),
]


@pytest.mark.parametrize("labels", LABELS)
def test_labels_survive(labels, path):
    g = vmp.FactorGraph()
    group, row = g.plate("group", labels), g.plate("row", 20)
    effect = g.add("effect", vmp.Normal(0, sd=1), group)
    who = g.data("who", group.labels[np.arange(20) % group.size], row)
    g.add("y", vmp.Normal(effect[who], sd=1), row, np.arange(20))
    (fit := vmp.Engine(g).posterior()).save(path)
    loaded = vmp.load(path, [Arm])
    for found, given in [(loaded["effect"].labels["group"], group.labels), (loaded.graph["who"].values, who.values)]:
        assert [(type(x), x, str(x)) for x in found.tolist()] == [(type(x), x, str(x)) for x in given.tolist()]
    assert loaded.resume().elbo() == approx(fit.elbo)


def test_hostile_names_stay_text(path):
    names = ["../../up", "__import__('os')", '"}]<b>&\n', "日本語 pair", "left out", "vmp.json", "\0\ud800"]
    g = vmp.FactorGraph()
    plate = g.plate("0.npy", names)
    parts = [g.add(name, vmp.Normal(i, sd=1), plate) for i, name in enumerate(names)]
    g.add("y", vmp.Normal(sum(parts), sd=1), plate, np.arange(7))
    g.joint(*parts)
    (fit := vmp.infer(g)).save(path)
    assert list(vmp.load(path)) == names and list(path.parent.iterdir()) == [path]
    assert_same_beliefs(vmp.load(path), fit, names)
    with zipfile.ZipFile(path) as archive:
        assert all(name == "vmp.json" or name.removesuffix(".npy").isdigit() for name in archive.namelist())


def test_extra_arrays_and_settings(path):
    extra = {"held": {("w", "x"): np.arange(40.0).reshape(8, 5).T}, "half": float("nan"), "steps": [1, (2, None)]}
    unfinished(models.regression).save(path, extra=extra | {"table": sparse.csr_array(np.eye(2))})
    found = saving.read(path)[1]
    assert_array_equal(found.pop("table").toarray(), np.eye(2))
    np.testing.assert_equal(found, extra)


# Users' own code


def test_own_code_is_asked_for_by_name(path):
    unfinished(models.users_own).save(path)
    with pytest.raises(vmp.ModelError, match=r"custom=\{'Waiting': ..., 'Wait': ...\}"):
        vmp.load(path)
    with pytest.raises(vmp.ModelError, match="'Wait' must be a subclass of Factor"):
        vmp.load(path, {"Wait": dict, "Waiting": models.Waiting})
    assert vmp.load(path, [models.Wait, models.Waiting]).graph["p(seen)"].factor.unit == 60


def test_a_function_without_a_name_takes_its_factors(path):
    g = vmp.FactorGraph()
    g.factor("tails", vmp.BlackBox(lambda x: -(x**4), g.add("x", vmp.Normal(1, sd=1))))
    (fit := vmp.infer(g)).save(path)
    assert vmp.load(path, {"tails": lambda x: -(x**4)}).resume().elbo() == approx(fit.elbo)
    with pytest.warns(UserWarning, match="not the code that was fitted"):
        vmp.load(path, {"tails": lambda x: -(x**2)})


def test_a_class_named_as_a_built_in_is_still_the_users(path):
    class Normal(vmp.Normal):
        pass

    g = vmp.FactorGraph()
    g.add("x", Normal(0, sd=1))
    vmp.infer(g).save(path)
    with pytest.raises(vmp.ModelError, match="'Normal'"):
        vmp.load(path)
    assert type(vmp.load(path, Normal).graph["p(x)"].factor) is Normal
