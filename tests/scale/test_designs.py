"""A formula's stream, whose levels, knots and scales are those of all its rows."""

import pickle

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest

import vmp
from vmp.models import regression


def rows(size=900, by="x"):
    rng = np.random.default_rng(0)
    x, kind = rng.uniform(0, 10, size), rng.choice(list("dcba"), size, p=[0.5, 0.3, 0.15, 0.05])
    eta = np.sin(x) + (kind == "a") - 0.5 * (kind == "c")
    table = {"x": x, "kind": kind, "w": rng.integers(1, 4, size), "area": rng.integers(6, size=size)}
    table |= {"y": eta + 0.3 * rng.normal(size=size), "won": 1 * (rng.logistic(size=size) < eta)}
    return pd.DataFrame(table).sort_values(by, ascending=by != "kind").reset_index(drop=True)


def fed(stream, table, batch, form=lambda x: x):
    for start in range(stream.seen, len(table), batch):
        stream.update(form(table[start : start + batch]))
    return stream


def streamed(formula, table, batch, half_life=None, **options):
    stream = vmp.Stream(regression(formula, table[:batch], **options), "row", half_life=half_life)
    return fed(stream, table, batch).posterior()


def assert_alike(found, wanted, table, sds):
    found, wanted = (x.predict("linear_predictor", table[:: len(table) // 50]) for x in (found, wanted))
    assert np.abs((found.mean - wanted.mean) / wanted.sd).max() < sds
    assert found.sd == pytest.approx(wanted.sd, rel=max(sds / 3, 0.01))


@pytest.mark.parametrize(
    ("formula", "by"),
    [
        ("y ~ s(x) + kind", "x"),
        ("y ~ bs(x, df=7) + kind", "y"),
        ("y | weights(w) ~ scale(x) * kind", "kind"),
        ("y ~ poly(x, 3) + C(kind, Sum) + (1 | area)", "kind"),
    ],
)
def test_a_sorted_stream_is_the_batch_fit(formula, by):
    table = rows(by=by)
    found, wanted = streamed(formula, table, 300), vmp.infer(regression(formula, table))
    assert found.graph["weights"].columns == wanted.graph["weights"].columns
    assert np.abs((found["weights"].mean - wanted["weights"].mean) / wanted["weights"].sd).max() < 0.02
    assert_alike(found, wanted, table, 0.02)
    assert found.predict("y").to_pandas().index.tolist() == list(range(600, 900))


def test_a_late_level_is_the_least_squares_one_after_the_table_is_thinned():
    table = rows(200_000, "kind")
    stream = fed(vmp.Stream(regression("y ~ x + kind", table[:20_000]), "row"), table, 20_000)
    X = np.column_stack([np.ones(len(table)), table.x, pd.get_dummies(table.kind, drop_first=True)]).astype(float)
    exact, squares, *_ = np.linalg.lstsq(X, table.y)
    sds = np.sqrt(np.diag(np.linalg.inv(X.T @ X)) * squares / len(X))
    found = stream.posterior()["weights"]
    assert stream.seen == len(table) and len(stream._table.counts) < len(table) / 2
    assert np.abs((found.mean - exact[1:]) / sds[1:]).max() < 0.1
    assert found.sd == pytest.approx(sds[1:], rel=0.02)


def test_a_logistic_curve_is_followed_past_the_tables_size():
    table, formula = rows(200_000), "won ~ ns(x, df=6)"
    found = streamed(formula, table, 40_000, family="logistic")
    assert_alike(found, vmp.infer(regression(formula, table, "logistic")), table, 0.3)


def test_each_groups_slope_outlasts_the_thinning(monkeypatch):
    monkeypatch.setattr("vmp.scale.table._NUMBERS", 0)
    table, formula = rows(40_000, "kind"), "y ~ x + kind + (1 + x | area)"
    assert_alike(streamed(formula, table, 10_000), vmp.infer(regression(formula, table)), table, 0.2)


def test_an_ordinal_response_gains_levels():
    table = pd.DataFrame({"y": np.repeat([2, 3, 1, 4], [100, 50, 150, 100])})
    found = streamed("y ~ 1", table, 120, family="ordinal")["cutpoints"]
    assert 1 / (1 + np.exp(-found.mean)) == pytest.approx([0.375, 0.625, 0.75], abs=0.005)


def test_a_small_stream_hears_its_last_rows_at_once():
    table = rows(700, "won")[::-1][: 5 + rows(700).won.sum()]
    stream = vmp.Stream(regression("won ~ x", table[:-5], "logistic"), "row").update(table[-5:])
    assert_alike(
        stream.posterior(), vmp.Stream(regression("won ~ x", table, "logistic"), "row").posterior(), table, 0.2
    )


def test_a_binary_response_has_its_declared_labels():
    table = pd.DataFrame({"y": pd.Categorical(["no"] * 300 + ["yes"] * 100)})
    assert streamed("y ~ 1", table, 200, family="logistic")["intercept"].mean == pytest.approx(-np.log(3), abs=0.01)


def test_faded_rows_weigh_as_they_should_in_a_new_design():
    table = rows(by="kind")
    found = streamed("y ~ x + kind", table, 100, half_life=200)
    weights = np.repeat(0.5 ** (np.arange(9)[::-1] / 2), 100)
    assert_alike(found, vmp.infer(regression("y ~ x + kind", table, weights=weights)), table, 0.05)


@pytest.mark.parametrize("way", ["file", "pickle"])
def test_a_stored_stream_keeps_its_options(tmp_path, way):
    table, formula = rows(by="kind"), "y ~ scale(x) + kind + icar(area)"
    options = {"network": nx.cycle_graph(6), "priors": {"scale(x)": vmp.Normal(1, sd=0.02)}}
    stream = vmp.Stream(regression(formula, table[:300], weights=table.w[:300].to_numpy(), **options), "row")
    stream.save(tmp_path / "stream.vmp")
    stream = vmp.Stream.load(tmp_path / "stream.vmp") if way == "file" else pickle.loads(pickle.dumps(stream))
    found = fed(stream, table.rename(columns={"w": "weights"}), 300, pl.from_pandas).posterior()
    assert_alike(found, vmp.infer(regression(formula, table, weights="w", **options)), table, 0.05)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + kind"])
def test_later_batches_drop_their_gaps_too(formula):
    table = rows(by="kind")
    table.loc[::7, "x"] = np.nan
    stream = vmp.Stream(regression(formula, table[:300], missing="drop"), "row").update(table[300:])
    assert stream.seen == len(whole := table.dropna())
    assert_alike(stream.posterior(), vmp.infer(regression(formula, whole)), whole, 0.02)


@pytest.mark.parametrize(
    ("formula", "change", "words"),
    [
        ("y ~ C(kind, levels=['c', 'd'])", {}, r"new levels \['a', 'b'\] in \d+ of 300 rows"),
        ("y ~ C(area)", {"area": "1"}, "another type"),
        ("y ~ x + kind", {"x": np.inf}, "'x' is inf"),
        ("y ~ x + kind", {"x": "many"}, "holds labels"),
        ("y ~ kind + w", {"w": "many"}, "held numbers"),
        ("y ~ x", {"x": np.inf}, "'x' is inf"),
    ],
)
def test_a_bad_batch_leaves_the_stream_as_it_was(formula, change, words):
    table = rows(by="kind")
    stream = vmp.Stream(regression(formula, table[:600]), "row")
    before = stream.posterior()["weights"].mean
    with pytest.raises(vmp.DataError, match=words):
        stream.update(table[600:].assign(**change))
    assert stream.seen == 600 and np.array_equal(stream.posterior()["weights"].mean, before)


def test_an_edited_graph_is_not_made_again():
    table = rows(by="kind")
    g = regression("y ~ kind", table[:600])
    g.replace("weights", vmp.Normal(np.zeros(1), sd=0.1))
    with pytest.raises(vmp.DataError, match="new levels"):
        vmp.Stream(g, "row").update(table[600:])


def test_no_stored_fit_holds_the_table(tmp_path):
    table = rows().assign(secret=lambda t: t.x + 1e-3)
    fit = vmp.infer(regression("y ~ I(secret > median(secret))", table))
    fit.save(tmp_path / "fit.vmp")
    for stored in (pickle.dumps(fit), (tmp_path / "fit.vmp").read_bytes()):
        assert table.secret[:4].to_numpy().tobytes() not in stored
