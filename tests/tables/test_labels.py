"""Tables are matched by name and index, results keep them, and each remedy for what cannot be matched works."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import vmp
from vmp import models

pytestmark = pytest.mark.filterwarnings("ignore::vmp.ConvergenceWarning")

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(40, 3)), 3 * rng.permutation(40), ["age", "dose", "mass"])
Y = X @ [1.0, -2.0, 0.5] + 0.1 * rng.normal(size=40)


def quick(graph, **options):
    return vmp.infer(graph, restarts=1, max_sweeps=10, **options)


def reloaded(fit, folder, **options):
    fit.save(folder / "fit.vmp", **options)
    return vmp.load(folder / "fit.vmp")


def by_hand(x, y):
    g = vmp.FactorGraph()
    row, slope = g.plate("row", len(x)), g.add("slope", vmp.Normal(0, sd=10))
    g.add("y", vmp.Normal(slope * g.data("x", x, row), sd=1), row, observed=y)
    return g


def test_tables_on_a_plate_with_no_labels_are_matched_to_the_first():
    x = X["dose"]
    assert vmp.infer(by_hand(x, Y.sort_index()))["slope"].mean == pytest.approx(x @ Y / (x @ x + 0.01))
    with pytest.raises(vmp.DataError, match=r"'y'.*lacks.*to_numpy"):
        by_hand(x[:-1], Y[1:])
    assert_array_equal(by_hand(x[:-1], Y[1:].to_numpy())["y"].observed, Y[1:])


def test_a_refused_table_leaves_no_index_on_the_plate():
    g = vmp.FactorGraph()
    row = g.plate("row", 40)
    with pytest.raises(vmp.DataError):
        g.add("y", vmp.Poisson(1.0), row, observed=Y)
    assert row.table_index is None


@pytest.mark.parametrize(
    "labels, index, expected",
    [
        (["b", "c", "a"], ["a", "b", "c"], [1, 2, 0]),
        ([2, 0, 1], None, [2, 0, 1]),
        (["b", "c", "a"], None, [0, 1, 2]),
        ([1, 2, 3], None, [0, 1, 2]),
        (["b", "c", "a"], [4, 9, 7], [0, 1, 2]),  # what is left of a larger table's row numbers
        (pd.Series([2, 0, 1]), None, [0, 1, 2]),  # two columns of one table
        (pd.Series(["b", "c", "a"], [4, 9, 7]), [9, 7, 4], [2, 0, 1]),
        (["b", "c", "a"], ["a", "b", "z"], None),
        ([7, 8, 9], [7, 8, 5], None),
    ],
)
def test_a_series_on_a_labelled_plate(labels, index, expected):
    g = vmp.FactorGraph()
    plate, values = g.plate("school", labels), pd.Series([0.0, 1.0, 2.0], index)
    if expected is None:
        with pytest.raises(vmp.DataError, match="not those of the plate 'school'"):
            g.data("size", values, plate)
    else:
        assert g.data("size", values, plate).values.tolist() == expected


def test_a_bare_array_beside_tables_in_two_orders_is_refused():
    who = np.arange(40) % 4
    with pytest.raises(vmp.DataError, match="'who' has no index"):
        models.linear_mixed_model(X, Y.sort_index(), {"who": who})
    assert_array_equal(models.linear_mixed_model(X, Y.sort_index(), {"who": pd.Series(who, X.index)})["y"].observed, Y)


NAMES = {
    "integers": [30, 10, 20],
    "default": range(3),
    "nested": pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    "dates": pd.date_range("2020", periods=3),
    "mixed": ["a", 2, 0.5],
}


@pytest.mark.parametrize("names", NAMES.values(), ids=NAMES)
def test_columns_with_names_of_any_type(names, tmp_path):
    table = X.set_axis(names, axis=1)
    fit = reloaded(quick(models.ard_regression(table, Y)), tmp_path)
    assert list(fit["weights"].to_pandas().columns) == list(table.columns)
    assert_allclose(fit.predict("y", {"X": table.iloc[:, ::-1]}).mean, fit.predict("y").mean)


INDEXES = {
    "repeated": pd.Index([5, 6] * 20, name="batch"),
    "nested": pd.MultiIndex.from_product([["b", "a"], range(20)], names=["site", "visit"]),
    "zoned": pd.date_range("2021-03-01", periods=40, tz="Europe/Oslo", name="day"),
    "periods": pd.period_range("2020-01", periods=40, freq="M", name="month"),
}


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_results_keep_the_callers_index(index, tmp_path):
    table = X.set_axis(index)
    fit = reloaded(quick(models.gaussian_mixture(table, 2)), tmp_path)
    pd.testing.assert_index_equal(fit["z"].to_pandas("probs").index, index, exact=False)
    pd.testing.assert_index_equal(
        fit.predict("z", {"x": table[::-3]}).to_pandas("probs").index, index[::-3], exact=False
    )
    exported = fit.to_arviz(draws=2)
    assert list(exported.observed_data["x"].coords["point"].values) == list(index.to_numpy())
    assert list(exported.posterior["mean"].sel(mean_dim_1="dose").shape) == [1, 2, 2]
    without = reloaded(fit, tmp_path, data=False)
    assert without.graph["point"].naming is None and without.graph["x"].columns == tuple(X.columns)


def test_equal_times_match_in_any_unit_or_type():
    lags, days = pd.to_timedelta(["1D", "2D"]), [datetime.date(2020, 1, 2), datetime.date(2020, 1, 1)]
    assert vmp.Plate(lags.as_unit("us")).locate(lags.as_unit("ns")[::-1]).tolist() == [1, 0]
    for given in (pl.Series(days), pd.to_datetime(days), list(np.array(days, "datetime64[ns]"))):
        assert vmp.Plate(days[::-1]).locate(given).tolist() == [1, 0]


def test_xarray_dimensions_are_matched_by_name():
    square = xr.DataArray(X.to_numpy()[:3], dims=("case", "field"))
    fit = quick(models.ard_regression(xr.DataArray(X.to_numpy(), dims=square.dims), Y))
    assert_allclose(fit.predict("y", {"X": square.T}).mean, fit.predict("y").mean[:3])
    g = vmp.FactorGraph()
    assert_array_equal(g.data("x", square.T, (g.plate("case", 3), g.plate("field", 3))).values, square)


CODES = [1, 2, 3, 2] * 10
CATEGORICAL = {
    "pandas": pd.DataFrame({"race": pd.Categorical(CODES)}),
    "polars": pl.DataFrame({"race": pl.Series(list(map(str, CODES)), dtype=pl.Categorical)}),
    "arrow": pa.table({"race": pa.array(CODES).dictionary_encode()}),
    "xarray": pd.DataFrame({"race": pd.Categorical(CODES)}).to_xarray(),
}


@pytest.mark.parametrize("table", CATEGORICAL.values(), ids=CATEGORICAL)
def test_a_categorical_column_is_labels_and_never_a_number(table):
    y, fitted = Y.to_numpy(), quick(models.glm(pd.DataFrame({"race": CODES}), Y.to_numpy() > 0))
    for call in (
        lambda: models.glm(table, y > 0),
        lambda: models.ard_regression(table, y),
        lambda: models.pca(table),
        lambda: models.glm(None, table["race"], "poisson"),
        lambda: by_hand(table["race"], y),
        lambda: by_hand(y, table["race"]),
        lambda: fitted.predict("y", {"X": table}),
    ):
        with pytest.raises(vmp.DataError, match="categorical.*get_dummies"):
            call()
    assert len(models.linear_mixed_model(None, y, table)["race_levels"]) == 3


def test_indicator_columns_serve_in_place_of_a_categorical():
    table = pd.get_dummies(CATEGORICAL["pandas"].assign(age=X["age"].to_numpy()), drop_first=True)
    assert models.glm(table, pd.Categorical(Y > 0))["weights"].columns == ("age", "race_2", "race_3")


def test_starting_values_are_matched():
    g = models.gaussian_mixture(X, 2)
    means, states = pd.DataFrame(rng.normal(size=(2, 3)), columns=X.columns), (Y > 0).astype(int)
    plain = vmp.Engine(g, init={"mean": means.to_numpy(), "z": states.to_numpy()})
    assert vmp.Engine(g, init={"mean": means.iloc[:, ::-1], "z": states.sort_index()}).elbo() == plain.elbo()


def test_counts_and_a_densitys_values_are_matched():
    assert vmp.Plate(["a", "b"], counts=pd.Series(list("bba")).value_counts()).counts.tolist() == [1, 2]
    prediction = quick(models.gaussian_mixture(X, 2)).predict("x")
    assert_allclose(prediction.log_density(X.iloc[::-1, ::-1]), prediction.log_density(X.to_numpy()))


def test_a_table_may_hold_all_the_new_data():
    fit = vmp.infer(by_hand(X["dose"], Y))
    for table in (pl.LazyFrame({"x": [1.0, 2.0]}), pa.table({"x": [1.0, 2.0]}), pd.DataFrame({"x": [1.0, 2.0]})):
        assert_allclose(fit.predict("y", table).mean, fit["slope"].mean * np.array([1, 2]))


def test_other_containers_of_named_columns():
    fit, moved = quick(models.ard_regression(X, Y)), X.iloc[:, ::-1]
    for table in (moved.to_dict("list"), moved.to_records(index=False), pa.Table.from_pandas(moved)):
        assert_allclose(fit.predict("y", {"X": table}).mean, fit.predict("y").mean)
    assert fit.predict("y", {"X": table}).to_pandas().index.equals(X.index)


def test_a_file_without_data_has_no_index_of_the_table_that_labels_came_from(tmp_path):
    g = vmp.FactorGraph()
    school, row = g.plate("school", pd.Series(["a", "b"], ["Ann", "Bo"])), g.plate("row", 2)
    level = g.add("level", vmp.Normal(0, sd=1), school)
    g.add("y", vmp.Normal(level[g.data("at", ["a", "b"], row)], sd=1), row, pd.Series([1.0, 2.0], ["Ann", "Bo"]))
    graph = reloaded(vmp.infer(g), tmp_path, data=False).graph
    assert graph["school"].labels.tolist() == ["a", "b"]
    assert graph["school"].table_index is graph["row"].table_index is None


def test_nothing_can_be_assigned_and_then_ignored():
    g = by_hand(X["dose"], Y)
    assignments = [("y", "observed"), ("y", "family"), ("x", "values"), ("row", "size"), ("p(y)", "factor"), ("y", "z")]
    for name, attribute in assignments:
        with pytest.raises(AttributeError, match="g.observe or g.replace"):
            setattr(g[name], attribute, None)
    with pytest.raises(ValueError, match="read-only"):
        g["y"].observed[0] = 1.0


def test_a_mean_with_no_closed_form_is_named_and_its_remedy_works():
    g, y = vmp.FactorGraph(), np.array([55.0, 53.0, 54.0])
    u = g.add("u", vmp.Normal(4, sd=1))
    with pytest.raises(vmp.ModelError, match=r"mean=exp\(u\).*BlackBox"):
        g.add("y", vmp.Normal(vmp.exp(u), sd=4), g.plate("row", 3), observed=y)
    g.factor("y", vmp.BlackBox(lambda u: -((y - np.exp(u)[:, None]) ** 2).sum(1) / 32, u))
    assert np.exp(vmp.infer(g)["u"].mean) == pytest.approx(54, abs=1)


def test_an_unseen_symbol_can_be_marked_missing():
    fit = quick(models.hmm(list("ACT" * 10), 3, emission="categorical"))
    with pytest.raises(vmp.DataError, match="'G'.*None to mark it missing"):
        fit.score({"x": list("ACG")})
    assert_allclose(fit.score({"x": ["A", "C", None]}), fit.score({"x": ["A", "C"]}), atol=0.5)


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: models.gaussian_mixture(np.zeros((2, 10**6))), "full covariance"),
        (lambda: models.softmax_regression(np.zeros((500, 1)), rng.normal(size=500)), "500 distinct real numbers"),
        (lambda: models.glm(None, [2, 3], "negative_binomial", exposure=[0, 1]), "position 0.*exposure is zero"),
        (lambda: quick(models.local_level(Y)).forecast("y", 1, draws=10**11), "would not finish"),
        (lambda: vmp.FactorGraph().add("y", vmp.Normal(0, sd=1), observed={"a": [1], "b": [1, 2]}), "each column"),
        (lambda: models.pca(pl.DataFrame({"a": [1.0], "city": ["Cork"]})), "'Cork'.*column 'city'"),
    ],
)
def test_faults_are_named_in_the_callers_words(build, message):
    with pytest.raises((vmp.ModelError, vmp.DataError), match=message):
        build()


def slope_of(x, y):
    g = vmp.FactorGraph()
    row, slope = g.plate("row", len(x)), g.add("slope", vmp.Normal(0, sd=100))
    g.add("y", vmp.Normal(slope * g.data("x", x, row), sd=0.01), row, y)
    return vmp.infer(g)["slope"].mean


def test_the_default_index_is_not_read_by_position_against_its_own_numbers_in_another_order():
    x = pd.Series([1.0, -2, 4, 0.5])
    y = (2 * x).iloc[[2, 0, 3, 1]]
    assert_allclose(slope_of(x, y.set_axis(y.index.astype(float))), 2, rtol=1e-6)
    with pytest.raises(vmp.DataError, match="rows are not those"):
        slope_of(x, y.set_axis(y.index.astype(str)))
    assert_allclose(slope_of(x, (2 * x).set_axis(x.index.astype(str))), 2, rtol=1e-6)
    fit = quick(models.ard_regression(X.set_axis([0, 1, 2], axis=1), Y))
    with pytest.raises(vmp.DataError, match="columns are not those"):
        fit.predict("y", {"X": pl.DataFrame({"2": [1.0], "1": [0.0], "0": [0.0]})})


def test_the_levels_of_an_index_are_matched_by_name():
    x = pd.Series([1.0, -2, 4, 0.5], pd.MultiIndex.from_product([[0, 1], [0, 1]], names=["site", "visit"]))
    for y in (2 * x).swaplevel(), (2 * x).swaplevel().sort_index():
        assert_allclose(slope_of(x, y), 2, rtol=1e-6)


@pytest.mark.parametrize("table_first", [True, False])
def test_a_look_up_by_number_is_refused_where_an_index_reorders_the_numbers(table_first):
    def means(levels):
        g = vmp.FactorGraph()
        site, row = g.plate("site", 3), g.plate("row", 3)
        level = g.add("level", vmp.Normal(0, sd=100), site)
        steps = [
            lambda: g.add("seen", vmp.Normal(level, sd=0.01), site, levels),
            lambda: g.add("new", vmp.Normal(level[g.data("where", [0, 1, 2], row)], sd=1), row),
        ]
        for step in steps if table_first else steps[::-1]:
            step()
        return vmp.infer(g)["new"].mean

    levels = pd.Series([30.0, 10, 20], [2, 0, 1])
    with pytest.raises(vmp.DataError, match=r"'site' is looked up by position.*sort_index.*to_numpy"):
        means(levels)
    assert_allclose(means(levels.sort_index()), [10, 20, 30], rtol=1e-6)
    assert_allclose(means(levels.to_numpy()), [30, 10, 20], rtol=1e-6)


def test_counts_and_a_table_with_their_index_in_another_order():
    table = pd.DataFrame({"y": [1.0, 5, 9], "n": [10, 1, 1]}, ["a", "b", "c"])
    g = vmp.FactorGraph()
    row, mean = g.plate("row", 3, counts=table.n), g.add("mean", vmp.Normal(0, sd=1e4))
    with pytest.raises(vmp.DataError, match="counts of the plate 'row', in another order"):
        g.add("y", vmp.Normal(mean, sd=1), row, table.y.iloc[::-1])
    g.add("y", vmp.Normal(mean, sd=1), row, table.y)
    assert_allclose(vmp.infer(g)["mean"].mean, 2, rtol=1e-6)


MEETINGS = {
    "a product": lambda g, x, w, other: g.add("y", vmp.Normal(x @ g.data("v", other.iloc[0]), sd=1), "row"),
    "a sum": lambda g, x, w, other: g.add("y", vmp.Normal((2 * x - g.data("z", other, "row")) @ w, sd=1), "row"),
    "a density": lambda g, x, w, other: g.add("y", vmp.Normal(w + x, sd=1), "row", other),
    "shared weights": lambda g, x, w, other: g.add("y", vmp.Normal(g.data("z", other, "row") @ w, sd=1), "row"),
}


@pytest.mark.parametrize("meeting", MEETINGS)
def test_columns_that_meet_are_in_one_order(meeting):
    def build(other):
        g = vmp.FactorGraph()
        x, w = g.data("x", X, g.plate("row", 40)), g.add("w", vmp.Normal(np.zeros(3), sd=1))
        apart = g.data("apart", X.iloc[:, ::-1], "row") @ g.add("u", vmp.Normal(np.zeros(3), sd=1))
        g.add("first", vmp.Normal(x @ w + apart, sd=1), "row", Y)
        return MEETINGS[meeting](g, x, w, other)

    assert build(X).name == "y"
    with pytest.raises(vmp.DataError, match="they meet those of .* Give both one order"):
        build(X.iloc[:, ::-1])
