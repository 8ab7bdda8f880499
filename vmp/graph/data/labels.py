"""The labels along one axis of a table, and how two such axes are matched."""

import datetime
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ...errors import DataError

BY_POSITION = "to match by position, pass .to_numpy()"


def is_missing(value: Any) -> bool:
    if value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant"):
        return True
    return not isinstance(value, np.ndarray) and value != value


def keys_of(labels: np.ndarray) -> list[Any]:
    """Labels as Python objects that are equal whatever array they came in. A missing one is None."""
    kind = labels.dtype.kind
    keys = (labels.astype(f"{kind}8[us]") if kind in "Mm" else labels).tolist()
    if kind not in "Of" or (types := set(map(type, keys))) <= {str, int, type(None)}:
        return keys
    try:
        hash(tuple(keys))
    except TypeError as error:
        raise DataError(f"a label is a number, a string, a date or a tuple of those, and one is an {error}.") from None
    return keys if types == {tuple} else [_key(label) for label in keys]


def _key(label: Any) -> Any:
    if isinstance(label, np.datetime64 | np.timedelta64):
        return label.astype(f"{label.dtype.kind}8[us]").item()
    if type(label) is datetime.date:
        return datetime.datetime.combine(label, datetime.time())
    return None if is_missing(label) else label


def listed(labels: Any, most: int = 6) -> str:
    """A few labels, for a message."""
    shown = (label.item() if isinstance(label, np.str_ | np.number) else label for label in labels[:most])
    words = [repr(label) if isinstance(label, str | tuple) else str(label) for label in shown]
    return f"[{', '.join(words)}{', ...' if len(labels) > most else ''}]"


@dataclass(frozen=True, eq=False)
class Labels:
    """A table's row index or column names. Unlike a plate's labels, they may repeat.

    `names` has one entry for each level; with several, each label is a tuple. `freq` is the step between dates.
    """

    values: np.ndarray
    names: tuple[Any, ...] = (None,)
    freq: str | None = None

    @classmethod
    def of(cls, labels: Any) -> Self:
        """A copy of a pandas index, or of any sequence."""
        values = np.array(labels) if hasattr(labels, "dtype") else np.fromiter(labels, dtype=object)
        values.flags.writeable = False
        return cls(values, tuple(getattr(labels, "names", (None,))), _frequency(labels))

    def __len__(self) -> int:
        return len(self.values)

    def __getstate__(self) -> dict[str, Any]:
        return {"values": self.values, "names": self.names, "freq": self.freq}

    @cached_property
    def positions(self) -> dict[Any, int]:
        """Each label's last position."""
        return dict(zip(keys_of(self.values), range(len(self))))

    @cached_property
    def are_integers(self) -> bool:
        kind = self.values.dtype.kind
        return kind in "iu" or (kind == "O" and all(isinstance(label, int | np.integer) for label in self.values))

    @cached_property
    def are_default(self) -> bool:
        """Whether they are 0, 1, 2 and so on, as for a table that was given none."""
        return self.are_integers and self.names == (None,) and np.array_equal(self.values, np.arange(len(self)))

    @cached_property
    def are_shuffled(self) -> bool:
        """Whether they are 0, 1, 2 and so on in another order, also as floats or as text."""
        if self.values.dtype.kind not in "iufOU" or len(self.names) > 1 or len(self) < 2:
            return False
        try:
            numbers, positions = self.values.astype(float), np.arange(len(self))
        except (TypeError, ValueError, OverflowError):
            return False
        return not np.array_equal(numbers, positions) and np.array_equal(np.sort(numbers), positions)

    @cached_property
    def are_distinct(self) -> bool:
        """Whether each is there, and tells its element from the others."""
        if self.values.dtype.kind in "iuMm":
            if (self.values[1:] > self.values[:-1]).all() and len(self) > 1:
                return True
            ordered = np.sort(self.values)
            return bool((ordered[1:] > ordered[:-1]).all() and (ordered[-1:] == ordered[-1:]).all())
        return len(self.positions) == len(self) and None not in self.positions

    def _with_levels_of(self, other: "Labels") -> "Labels":
        """With its levels in the other's order, if both have the same names for theirs."""
        names = set(self.names)
        is_each_named = len(names) == len(self.names) == len(other.names)
        if self.names == other.names or names != set(other.names) or not is_each_named:
            return self
        levels = [self.names.index(name) for name in other.names]
        return replace(Labels.of(tuple(label[i] for i in levels) for label in self.values), names=other.names)

    def equals(self, other: "Labels") -> bool:
        other = other._with_levels_of(self)
        if self.values is other.values or len(self) != len(other):
            return self.values is other.values
        if self.values.dtype == other.values.dtype and self.values.dtype.kind != "O":
            return np.array_equal(self.values, other.values, equal_nan=self.values.dtype.kind in "fMm")
        return keys_of(self.values) == keys_of(other.values)

    def find(self, other: "Labels") -> np.ndarray:
        """The position here of each of the other labels, or -1."""
        keys = keys_of(other._with_levels_of(self).values)
        return np.array([self.positions.get(key, -1) for key in keys], dtype=np.intp)

    def take(self, positions: np.ndarray) -> Self:
        return replace(self, values=self.values[positions], freq=None)

    def to_pandas(self, name: Any = None) -> Any:
        """The pandas index, called `name` if it had none."""
        import pandas as pd

        if len(self.names) > 1:
            return pd.MultiIndex.from_tuples(self.values.tolist(), names=self.names)
        values = self.values.tolist() if self.values.dtype.kind == "O" else self.values
        index = pd.Index(values, name=name if self.names[0] is None else self.names[0], tupleize_cols=False)
        if self.freq and isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
            try:
                return type(index)(index, freq=self.freq)
            except ValueError:  # the name of a custom calendar does not list its holidays
                pass
        return index


def _frequency(index: Any) -> str | None:
    """The name of a pandas index's step, if it has one that pandas can read back."""
    name = getattr(index, "freqstr", None)
    return None if name is None or name.startswith("<") else name


def order(given: Labels | None, wanted: Labels | None, what: str, whose: str, some: bool = False) -> np.ndarray | None:
    """Where each wanted label stands among those given; None if the two axes go by position.

    They do if they are equal, if either has no labels, or if one has only the default numbers and the other names.
    With `some`, a wanted label may be absent, and stands at -1. `what` and `whose` word the errors.
    """
    if given is None or wanted is None or given.equals(wanted):
        return None
    if any(a.are_default and not (b.are_integers or b.are_shuffled) for a, b in ((given, wanted), (wanted, given))):
        return None
    if not (given.are_distinct and wanted.are_distinct):
        raise DataError(
            f"its {what} differ from those of {whose}, and some labels repeat or are missing, so they cannot be "
            f"matched. Give both the same {what} in one order; or, {BY_POSITION}."
        )
    found = given.find(wanted)
    extra, lacking = np.setdiff1d(np.arange(len(given)), found), np.flatnonzero(found < 0)
    if len(extra) or (len(lacking) and not some):
        faults = [f"it has {listed(given.values[extra])} in addition"] * bool(len(extra))
        faults += [f"it lacks {listed(wanted.values[lacking])}"] * bool(len(lacking))
        raise DataError(
            f"its {what} are not those of {whose}: {' and '.join(faults)}. "
            f"Give it the same {what}, in any order; or, {BY_POSITION}."
        )
    return found
