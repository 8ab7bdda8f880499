"""A time index: forecasts continue it, and one that is out of order or has gaps is refused."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import vmp
from vmp import models
from vmp.graph.data.labels import Labels
from vmp.graph.data.timeline import following, require_regular

pytestmark = pytest.mark.filterwarnings("ignore::vmp.ConvergenceWarning")

VALUES = np.random.default_rng(0).normal(size=30).cumsum()
DAYS = pd.date_range("2021-03-10", periods=33)
TIMES = {
    **{
        step: pd.date_range("2021-03-10", periods=33, freq=step)
        for step in ["D", "B", "W", "MS", "ME", "BME", "QS", "YE", "15min"]
    },
    "mid-month": pd.date_range("2020-01-15", periods=33, freq=pd.DateOffset(months=1)),
    "summer time": DAYS.tz_localize("Europe/Oslo"),
    "hours in summer time": pd.date_range("2021-03-27 12:00", periods=33, freq="h", tz="Europe/Oslo"),
    "dates": pd.Index(DAYS.date),
    "text": DAYS.strftime("%Y-%m-%d"),
    "periods": pd.period_range("2020Q1", periods=33, freq="Q"),
    "durations": pd.timedelta_range(0, periods=33, freq="2s"),
    "years": pd.Index(np.arange(1900, 2065, 5), name="year"),
    "fractions": pd.Index(2000 + np.arange(33) / 4, name="year"),
    "panel": pd.MultiIndex.from_product([["Oslo"], DAYS]),
}


def quick(graph):
    return vmp.infer(graph, restarts=1, max_sweeps=5)


@pytest.mark.parametrize("name", TIMES)
def test_each_calendar_continues_and_shows_its_gaps(name):
    index = TIMES[name]
    labels = Labels(Labels.of(index[:30]).values, tuple(index.names))  # with no stated frequency
    expected = DAYS if name in ("dates", "text") else index
    assert list(following(labels, np.array([0, 30]), 3).to_pandas()) == list(expected[30:])
    for rows, fault in ((np.delete(np.arange(30), 11), "has a gap"), (np.arange(30)[::-1], "out of order")):
        with pytest.raises(vmp.DataError, match=fault):
            require_regular(labels.take(rows), np.array([0, len(rows)]))


@pytest.mark.parametrize("data", [True, False])
def test_a_forecast_is_dated_also_after_loading(data, tmp_path):
    months = TIMES["MS"]
    fit = quick(models.linear_dynamical_system(pd.DataFrame({"a": VALUES, "b": VALUES**2}, months[:30]), 1))
    fit.save(tmp_path / "fit.vmp", data=data)
    loaded = vmp.load(tmp_path / "fit.vmp")
    ahead, expected = (one.forecast("y", 3).to_pandas().unstack() for one in (loaded, fit))
    assert list(ahead.index) == list(months[30:]) and list(ahead.columns) == ["a", "b"]
    assert_allclose(ahead, expected, rtol=1e-6)
    assert (loaded.graph["time"].naming is not None) == data


@pytest.mark.parametrize("name", ["mid-month", "B", "summer time"])
def test_a_stated_frequency_is_followed(name):
    assert list(following(Labels.of(TIMES[name][:30]), np.array([0, 30]), 3).to_pandas()) == list(TIMES[name][30:])


def test_each_sequence_continues_from_its_own_end():
    index = pd.MultiIndex.from_arrays([["a"] * 10 + ["b"] * 20, DAYS[:10].append(DAYS[:20])])
    with pytest.raises(vmp.DataError, match="lengths="):
        models.local_level(pd.Series(VALUES, index))
    ahead = quick(models.local_level(pd.Series(VALUES, index), lengths=[10, 20])).forecast("y", 1)
    assert list(ahead.to_pandas().index) == [("a", DAYS[10]), ("b", DAYS[20])]


def walk(y, x):
    g = vmp.FactorGraph()
    time = g.plate("time", len(y))
    level = g.chain("level", vmp.Normal(0, sd=10), lambda previous: vmp.Normal(previous, sd=1), along=time)
    g.add("y", vmp.Normal(level + 2 * g.data("x", x, time), sd=1), time, observed=y)
    return g


def test_the_remedies_for_disorder_and_gaps():
    y, zeros = pd.Series(VALUES, DAYS[:30]), np.zeros(30)
    with pytest.raises(vmp.DataError, match="'y'.*sort_index"):
        walk(y[::-1], zeros)
    assert_allclose(walk(y[::-1].sort_index(), zeros)["y"].observed, VALUES)
    with pytest.raises(vmp.DataError, match="'y'.*asfreq"):
        models.local_level(y.drop(DAYS[4]))
    assert np.flatnonzero(models.local_level(y.drop(DAYS[4]).asfreq("D"))["y"].missing).tolist() == [4]
    assert len(models.local_level(y.drop(DAYS[4]).to_numpy())["time"]) == 29
    assert len(models.local_level(pd.Series(VALUES)[::-1])["time"]) == 30  # row numbers are not times


def test_a_forecasts_inputs_are_matched_by_date():
    fit, x = vmp.infer(walk(pd.Series(VALUES, DAYS[:30]), np.zeros(30))), pd.Series([1.0, 5.0, 9.0], DAYS[30:])
    for given in (x[::-1], x.reset_index(drop=True)):
        assert_allclose(fit.forecast("y", 3, {"x": given}).mean, fit["level"].mean[-1] + 2 * x)
    with pytest.raises(vmp.DataError, match="lacks"):
        fit.forecast("y", 3, {"x": x.shift(1, freq="D")})


def test_a_streams_batches_must_follow_on():
    y = pd.Series(VALUES, DAYS[:30])
    stream = vmp.Stream(models.local_level(y[:10]), over="time")
    for batch in (y[5:15], y[11:20]):
        with pytest.raises(vmp.DataError, match="does not continue"):
            stream.update({"y": batch})
    ahead = stream.update({"y": y[10:19]}).update({"y": y[19:20]}).posterior().forecast("y", 2)
    assert list(ahead.to_pandas().index) == list(DAYS[20:22])


def test_an_hmm_of_a_plain_series_takes_a_plain_series(tmp_path):
    quick(models.hmm(VALUES, 2)).save(tmp_path / "fit.vmp")
    fit = vmp.load(tmp_path / "fit.vmp")
    assert_allclose(*(fit.predict("state", {"x": x}).probs for x in (VALUES[:5], VALUES[:5, None])))
