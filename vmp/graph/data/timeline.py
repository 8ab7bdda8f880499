"""A row index as time: a chain takes one step for each row, so the rows must be in order and evenly spaced.

An index is time if it holds dates (also as ISO text), periods or durations, or is a named column of numbers such as a
year. Of a MultiIndex, that is asked of the last level that holds dates, or else of the last. Dates need pandas.
"""

import datetime
import re
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from ...errors import DataError
from .labels import Labels

_FEW = 3  # times that show their step
_AS_GIVEN = "To take the rows as even steps in the order given, pass .to_numpy()."


def require_regular(labels: Labels | None, starts: np.ndarray) -> None:
    """Refuses times that are out of order or unevenly spaced within a sequence. `starts` is as a plate's."""
    if labels is not None and (level := _time_level(labels, starts)) is not None:
        _step(_times(labels, level), starts, labels.freq)


def is_time(labels: Labels | None, starts: np.ndarray) -> bool:
    return labels is not None and _time_level(labels, starts) is not None


def onward(labels: Labels | None, starts: np.ndarray) -> Labels | None:
    """The first few times after each sequence: enough to date a forecast, with none of the rows' own labels."""
    return following(labels, starts, _FEW) if labels and len(labels.names) == 1 and is_time(labels, starts) else None


def resumed(first: Labels, steps: int) -> Labels | None:
    """As `following`, from what `onward` gave."""
    return following(first, np.arange(0, len(first) + 1, _FEW), steps, back=_FEW)


def following(labels: Labels | None, starts: np.ndarray, steps: int, back: int = 0) -> Labels | None:
    """The labels of `steps` more rows after each sequence, if they can be told. Row numbers count on.

    With `back`, they begin with that many of the sequence's own.
    """
    if labels is None or not len(labels):
        return None
    level, last = _time_level(labels, starts), starts[1:] - max(back, 1)
    skip = 0 if back else 1
    if level is None and not (labels.are_integers and len(last) == 1):
        return None
    times = _times(labels, level or 0)
    try:
        step = _step(times, starts, labels.freq)
    except DataError:  # row numbers may skip
        return None
    if step is None:
        return None
    if isinstance(times, np.ndarray):
        later = Labels((times[last, None] + step * np.arange(skip, steps + skip)).ravel())
    else:
        first, *others = (_range(times[end], step, steps + skip)[skip:] for end in last)
        later = Labels.of(first.append(others) if others else first)
    if len(labels.names) == 1:
        return replace(later, names=labels.names)
    rows = zip(labels.values[last.repeat(steps)], later.to_pandas())
    return Labels(np.fromiter(((*row[:level], x, *row[(level or 0) + 1 :]) for row, x in rows), object), labels.names)


def require_continues(earlier: Labels | None, later: Labels | None) -> None:
    """Refuses times that do not go on from those of the batch before."""
    if earlier is None or later is None or len(earlier.names) != len(later.names):
        return
    if all(is_time(labels, np.array([0, len(labels)])) for labels in (earlier, later)):
        parts = [earlier.to_pandas(), later.to_pandas()]
        both = replace(Labels.of(parts[0].append(parts[1])), names=later.names)
        whole = np.array([0, len(both)])
        try:
            if (level := _time_level(both, whole)) is not None:
                _step(_times(both, level), whole, both.freq, earlier.freq)
        except DataError as error:
            raise DataError(f"the batch does not continue the one before it: {error}") from None


def _time_level(labels: Labels, starts: np.ndarray) -> int | None:
    if not len(labels):
        return None
    first = labels.values[0] if len(labels.names) > 1 else (labels.values[0],)
    if dated := [level for level, label in enumerate(first) if _is_date(label)]:
        return dated[-1] if find_spec("pandas") and not isinstance(_times(labels, dated[-1]), np.ndarray) else None
    if labels.names[-1] is None or not isinstance(first[-1], int | float | np.integer | np.floating):
        return None
    times, later = _times(labels, len(first) - 1), _later(starts)
    names_sequences = times.dtype.kind not in "iuf" or (len(later) and (times[later] == times[later - 1]).all())
    return None if names_sequences else len(first) - 1


def _is_date(label: Any) -> bool:
    if isinstance(label, str):
        return re.match(r"\d{4}-\d\d($|-\d\d)", label) is not None
    kinds = datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64
    return isinstance(label, kinds) or type(label).__name__ == "Period"


def _times(labels: Labels, level: int) -> Any:
    """An array of numbers, or a pandas index of dates, periods or durations."""
    if labels.values.dtype.kind in "iuf":
        return labels.values.astype(float if labels.values.dtype.kind == "f" else np.int64)
    import pandas as pd

    index = labels.to_pandas().get_level_values(level)
    if index.inferred_type == "string":
        dates = pd.to_datetime(index, format="ISO8601", errors="coerce", utc=True).tz_localize(None)
        return index.to_numpy() if dates.hasnans else dates
    if index.inferred_type in ("date", "datetime"):
        return pd.to_datetime(index, utc=getattr(index[0], "tzinfo", None) is not None)
    return index if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex | pd.PeriodIndex) else index.to_numpy()


def _later(starts: np.ndarray) -> np.ndarray:
    """The rows that have one before them in their sequence."""
    return np.delete(np.arange(starts[-1]), starts[:-1])


def _step(times: Any, starts: np.ndarray, freq: str | None, guess: str | None = None) -> Any:
    """What leads from each time to the next; None if nothing shows it. pandas has checked a stated `freq`."""
    later = _later(starts)
    before, after = times[later - 1], times[later]
    if (wrong := np.flatnonzero(~(after > before))).size:
        raise DataError(
            f"its time index is out of order: {after[wrong[0]]} comes after {before[wrong[0]]}. Give each time once, "
            f"sorted as by .sort_index(), and for several sequences give lengths=. {_AS_GIVEN}"
        )
    if isinstance(times, np.ndarray):
        if not len(later):
            return None
        spans = after - before
        step, uneven = spans.mean() if spans.dtype.kind == "f" else spans.min(), spans > 1.05 * spans.min()
        if not uneven.any():
            return step
    else:
        tried, steps = [], _calendar_steps(times, freq or guess, before, after)
        if freq and type(times).__name__ != "PeriodIndex":
            return None if freq == "C" else steps[0]  # the name of a custom calendar does not list its holidays
        for step in steps:
            tried.append(before + step != after)
            if not tried[-1].any():
                return step
        if not tried or guess == "C":
            return None
        uneven = min(tried, key=np.sum)
    at = np.argmax(uneven)
    raise DataError(
        f"its time index has a gap: {after[at]} comes after {before[at]}, and a chain takes one even step for each "
        f"row. Add the absent times as rows of NaN, as .asfreq(step) or .reindex(times) does. {_AS_GIVEN}"
    )


def _calendar_steps(times: Any, freq: str | None, before: Any, after: Any) -> list[Any]:
    """The steps that a pandas index may have, the likeliest first."""
    import pandas as pd

    if isinstance(times, pd.PeriodIndex):
        return [int((after.asi8 - before.asi8).min()) // times.freq.n or 1 if len(after) else 1]
    offsets, as_offset = pd.offsets, pd.tseries.frequencies.to_offset
    steps = [as_offset(freq)] if freq and freq != "C" else []
    if not len(after):
        return steps
    shortest = (after - before).min()
    if isinstance(times, pd.TimedeltaIndex):
        return [*steps, as_offset(shortest)]
    if months := int((12 * (after.year - before.year) + after.month - before.month).min()):
        kinds = offsets.MonthBegin, offsets.MonthEnd, offsets.BusinessMonthBegin, offsets.BusinessMonthEnd
        steps += [kind(months) for kind in kinds if all(map(kind().is_on_offset, times[:3]))]
        steps.append(pd.DateOffset(months=months))
    days = round(shortest / pd.Timedelta(days=1))  # one may have 23 or 25 hours
    return steps + [offsets.Day(days)] * bool(days) + [as_offset(shortest), offsets.BusinessDay()]


def _range(first: Any, step: Any, size: int) -> Any:
    import pandas as pd

    if isinstance(first, pd.Period):
        return pd.period_range(first, periods=size * step)[::step]
    if isinstance(first, pd.Timedelta):
        return pd.timedelta_range(first, periods=size, freq=step)
    dates = pd.date_range(first, periods=size, freq=step)
    return pd.DatetimeIndex(dates, freq=None) if type(step) is pd.DateOffset else dates  # which has no short name
