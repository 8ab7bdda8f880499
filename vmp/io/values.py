"""Python values as JSON and back: arrays, labels and settings, and the names of users' own code.

A number, string, list or null is itself. Any other value is an object with one key, which is its type.
"""

import datetime
import enum
import math
import zoneinfo
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

import numpy as np
from scipy import sparse

from ..errors import ModelError
from .archive import NotSupplied

_INLINE = 16  # entries; a shorter array is not worth a member of the archive
_AS_TEXT: dict[str, Any] = {  # a type, and its way to text and back
    "float": (float, str, float),
    "complex": (complex, str, complex),
    "decimal": (Decimal, str, Decimal),
    "fraction": (Fraction, str, Fraction),
    "uuid": (UUID, str, UUID),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "frozenset": frozenset, "set": set}


class Writer:
    """Encodes values. `arrays` collects the large ones, and `custom` the user's classes and functions by name."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.custom: dict[str, Any] = {}
        self.context = "extra"  # the node being written, which names a function that has no name
        self._numbers: dict[int, int] = {}

    def name(self, code: Any) -> str:
        """The name under which a class or function is to be supplied."""
        if known := next((name for name, other in self.custom.items() if other is code), None):
            return known
        name = getattr(code, "__name__", "")
        if not name.isidentifier() or name in self.custom:
            name = self.context
        while name in self.custom:
            name += "'"
        self.custom[name] = code
        return name

    def each(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.encode(value) for name, value in values.items()}

    def encode(self, value: Any) -> Any:
        if type(value) in (int, str, bool, type(None)):
            return value
        if isinstance(value, enum.Enum):
            return {"enum": [self.name(type(value)), value.name]}
        if isinstance(value, np.generic):
            return {"scalar": self._array(np.asarray(value))}
        if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        for tag, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return {tag: [self.encode(item) for item in value]}
        if isinstance(value, Mapping):
            return {"dict": [self.encode(list(pair)) for pair in value.items()]}
        if sparse.issparse(value):
            entries = value.tocoo()
            return {"sparse": self.encode([list(value.shape), entries.row, entries.col, entries.data])}
        if (label := self._label(value)) is not None:
            return label
        if callable(value):
            return {"custom": self.name(value)}
        raise ModelError(
            f"{self.context!r}: a value of the type {type(value).__name__} cannot be saved. Use numbers, strings, "
            "dates, arrays, functions, or tuples, lists and dicts of those."
        )

    def _label(self, value: Any) -> dict[str, Any] | None:
        if type(value).__module__.partition(".")[0] == "pandas":
            return self._pandas(value)
        if isinstance(value, datetime.datetime):
            return {"datetime": [value.isoformat(), _zone(value)]}
        if isinstance(value, datetime.timedelta):
            return {"timedelta": [value.days, value.seconds, value.microseconds]}
        for tag, (kind, to_text, _) in _AS_TEXT.items():
            if isinstance(value, kind):
                return {tag: to_text(value)}
        return None

    def _pandas(self, value: Any) -> dict[str, Any] | None:
        match type(value).__name__:
            case "Timestamp":
                return {"pandas": ["Timestamp", value.isoformat(), _zone(value)]}
            case "Timedelta":
                return {"pandas": ["Timedelta", self.encode(value.to_timedelta64())]}
            case "Period":
                return {"pandas": ["Period", int(value.ordinal), value.freqstr]}
            case "Interval":
                return {"pandas": ["Interval", *self.encode([value.left, value.right, value.closed])]}
        return None

    def _array(self, array: np.ndarray) -> dict[str, Any]:
        if array.dtype.kind in "OT":
            return {"labels": [list(array.shape), *self._distinct(array.ravel().tolist())]}
        if array.size <= _INLINE and array.dtype.name in ("float64", "int64", "bool") and np.isfinite(array).all():
            return {"numbers": [array.dtype.name, list(array.shape), array.ravel().tolist()]}
        if self._numbers.setdefault(id(array), len(self.arrays)) == len(self.arrays):
            self.arrays.append(array)
        return {"array": self._numbers[id(array)]}

    def _distinct(self, labels: list[Any]) -> list[Any]:
        """A column of labels mostly repeats a few. The type is in the key, because 1 == 1.0 == True."""
        numbers: dict[Any, int] = {}
        codes = np.array([numbers.setdefault((type(label), label), len(numbers)) for label in labels], dtype=np.int64)
        distinct = [self.encode(label) for _, label in numbers]
        return [distinct, self._array(codes.astype(np.min_scalar_type(len(numbers))))]


def _zone(moment: datetime.datetime) -> str | None:
    return getattr(moment.tzinfo, "key", None)


class Reader:
    """Decodes values. `custom` is what the caller supplied, and `needed` are the names that the file asks for."""

    def __init__(self, array: Callable[[int], np.ndarray], custom: Mapping[str, Any], needed: list[str]) -> None:
        self._array, self.custom = array, custom
        if lacking := [name for name in needed if name not in custom]:
            example = ", ".join(f"{name!r}: ..." for name in lacking)
            raise NotSupplied(
                f"the saved model uses classes or functions of your own, and a file holds no code. "
                f"Supply them: vmp.load(path, custom={{{example}}})."
            )

    def each(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.decode(value) for name, value in values.items()}

    def subclass(self, name: str, base: type) -> Any:
        if not (isinstance(found := self.custom[name], type) and issubclass(found, base)):
            raise NotSupplied(f"custom {name!r} must be a subclass of {base.__name__}, and is {found!r}.")
        return found

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        content = self.decode(content)
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](content)
        if tag in _AS_TEXT:
            *_, from_text = _AS_TEXT[tag]
            return from_text(content)
        match tag, content:
            case "array", number:
                return self._array(number)
            case "numbers", ["float64" | "int64" | "bool" as dtype, shape, entries]:
                return np.array(entries, dtype=dtype).reshape(shape)
            case "labels", [shape, distinct, codes]:
                return np.fromiter(distinct, dtype=object)[codes].reshape(shape)
            case "sparse", [shape, rows, columns, entries]:
                return sparse.coo_array((entries, (rows, columns)), shape=tuple(shape))
            case "scalar", array:
                return array[()]
            case "dict", pairs:
                return dict(pairs)
            case "custom", name:
                if not callable(self.custom[name]):
                    raise NotSupplied(f"custom {name!r} must be a function, and is {self.custom[name]!r}.")
                return self.custom[name]
            case "enum", [name, member]:
                return self.subclass(name, enum.Enum)[member]
            case "datetime", [text, zone]:
                moment = datetime.datetime.fromisoformat(text)
                return moment.astimezone(zoneinfo.ZoneInfo(zone)) if zone else moment
            case "timedelta", parts:
                return datetime.timedelta(*parts)
            case "pandas", [kind, *parts]:
                return _pandas_label(kind, *parts)
        raise ValueError(f"no value has the type {tag!r}")


def _pandas_label(kind: str, *parts: Any) -> Any:
    try:
        import pandas as pd
    except ImportError:
        raise NotSupplied(f"the saved model has labels of the type pandas.{kind}. Install pandas.") from None
    if kind == "Timestamp":
        return pd.Timestamp(parts[0]).tz_convert(zoneinfo.ZoneInfo(parts[1])) if parts[1] else pd.Timestamp(parts[0])
    if kind == "Period":
        return pd.Period(ordinal=parts[0], freq=parts[1])
    return {"Timedelta": pd.Timedelta, "Interval": pd.Interval}[kind](*parts)


def by_name(custom: Any) -> Mapping[str, Any]:
    """What the user supplied at load time: a mapping, or classes and functions that go by their own names."""
    if isinstance(custom, Mapping):
        return custom
    items = list(custom) if isinstance(custom, Iterable) and not callable(custom) else [custom]
    if not all(hasattr(item, "__name__") for item in items):
        raise ModelError(f"custom takes classes and functions, in a list or in a dict by name, and is {custom!r}.")
    return {item.__name__: item for item in items}
