"""Plates: the named axes along which a model repeats."""

import numbers
from collections.abc import Iterable
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..errors import DataError, ModelError
from ..families.domains import COUNT, NOT_NEGATIVE
from .data.arrays import as_array, as_numbers, at, first, frozen, outside, require_finite
from .data.labels import Labels, keys_of, listed
from .data.tables import is_dask, read
from .expansion.axes import Axis


class Sealed:
    """Once it is sealed, nothing can be assigned to it: all that was worked out from it would stay as it was."""

    _sealed = False

    def __setattr__(self, name: str, value: Any) -> None:
        if self._sealed and name[0] != "_" and name not in _READ_AFRESH:
            raise AttributeError(
                f"{name!r} cannot be set, because {self.__dict__.get('name') or 'a plate'!r} does not change once it "
                "is made. Change the model with g.observe or g.replace; new data for a fit goes to fit.predict."
            )
        object.__setattr__(self, name, value)


_READ_AFRESH = {"columns", "categories", "dims", "changing"}
_GAP = -2  # in place of a state's position


def _distinct(labels: np.ndarray) -> tuple[list[Any], list[int]]:
    """The keys that occur, and each label's place among them."""
    places: dict[Any, int] = {}
    inverse = [places.setdefault(key, len(places)) for key in keys_of(labels)]
    return list(places), inverse


class Plate(Sealed, Axis):
    """An axis of repetition, given by its size or by its elements' labels.

    Parameters
    ----------
    size_or_labels
        A number of elements, or their distinct labels: numbers, strings, dates or tuples.
    counts : (size,), optional
        Element i stands for that many identical copies, each with its own local variables.
    lengths : (sequences,), optional
        The plate is several sequences laid end to end.

    Attributes
    ----------
    labels : (size,) or None
        What look-ups go by.
    table_index
        The row index of the table that it was made from, or of the first one put on it. Other tables are matched to it.

    Examples
    --------
    >>> import vmp
    >>> len(vmp.Plate(["north", "south"])), vmp.Plate(5, lengths=[2, 3]).starts.tolist()
    (2, [0, 2, 5])
    """

    table_index: Labels | None = None
    onward: Labels | None = None  # the times that come next, where a file has left out the rows' own
    counted: Labels | None = None  # the index of its counts, where it has no labels to match that to
    is_time = False  # whether a chain runs along it
    is_numbered = False  # whether a factor looks its elements up by position
    is_uneven = False  # whether its times may be at any distances, because a chain's step allows for them

    def __init__(self, size_or_labels: Any, counts: Any = None, lengths: Any = None, *, name: str = "") -> None:
        self.name = name
        self.labels: np.ndarray | None = None
        if isinstance(size_or_labels, int | np.integer) and not isinstance(size_or_labels, bool):
            if size_or_labels < 0:
                raise ModelError(f"a plate cannot have {size_or_labels} elements.")
            self.size = int(size_or_labels)
        elif isinstance(index := size_or_labels, Labels):  # a table's index, which need not tell its rows apart
            self.size, self.table_index = len(index), index
            self.labels = index.values if not index.are_default and index.are_distinct else None
        else:
            self._set_labels(size_or_labels)
        self.counts = None if counts is None else self._checked_counts(counts)
        self.lengths = None if lengths is None else self._checked_lengths(lengths)
        self.depth, self._sealed = -1, True

    def _set_labels(self, labels: Any) -> None:
        if isinstance(labels, str | bytes) or not isinstance(labels, Iterable):
            raise ModelError(f"a plate takes a whole number or a sequence of labels, not {labels!r}.")
        if len(shape := getattr(labels, "shape", (0,))) != 1:
            raise ModelError(f"a plate's labels must be one-dimensional, not of shape {shape}.")
        if hasattr(labels, "names"):  # a pandas index
            own = self.table_index = Labels.of(labels)
        elif hasattr(labels, "__array__"):
            table = read(labels)
            own, self.table_index = Labels.of(as_array(table)), table.labels(0)
        else:
            own = Labels.of(labels)
        self.labels, self.size = own.values, len(own)
        for position, label in enumerate(() if own.are_distinct else keys_of(own.values)):
            if label is None:
                raise DataError(f"the label at position {position} is missing.")
            if own.positions[label] != position:
                raise DataError(f"the label {label!r} at position {position} repeats. Give each label once.")

    @property
    def copies(self) -> np.ndarray:
        """How many copies each element stands for: its `counts`, or ones."""
        return np.ones(self.size) if self.counts is None else self.counts

    def changed(self, **attributes: Any) -> Self:
        """Another plate like this one, but for its `name`, `table_index`, `onward` or checked `counts`."""
        plate = copy(self)
        vars(plate).update(attributes)
        return plate

    def _checked_counts(self, counts: Any) -> np.ndarray:
        table = read(counts)
        if is_dask(table.values) and table.shape == (self.size,):
            return table.values  # checked as its pieces are computed
        given = table.labels(0)
        beside = given is None or (self.table_index is not None and given.equals(self.table_index))
        if not beside and given is not None and self.labels is not None and (self._own.find(given) >= 0).all():
            table = table.matched(0, self._own, "its labels")
        elif self.labels is None:
            self.counted = given
        values = as_numbers(table)
        if values.shape != (self.size,):
            raise DataError(f"counts has shape {values.shape}, and the plate needs ({self.size},).")
        require_finite(values)
        if fault := outside(NOT_NEGATIVE, values):
            raise DataError(f"in counts, {fault}.")
        return frozen(values)

    def _checked_lengths(self, lengths: Any) -> np.ndarray:
        values = as_numbers(lengths)
        if fault := outside(COUNT, values):
            raise DataError(f"in lengths, {fault}.")
        if values.ndim != 1 or values.sum() != self.size or not values.all():
            raise DataError(f"lengths must be a list of positive numbers that sum to the plate's {self.size}.")
        return frozen(values.astype(np.intp))

    @cached_property
    def _own(self) -> Labels:
        return Labels(self.index)

    @property
    def index(self) -> np.ndarray:
        """The labels, or 0 to size - 1."""
        return np.arange(self.size) if self.labels is None else self.labels

    @property
    def naming(self) -> Labels | None:
        """What results call the elements: the labels, or else the index of the plate's table."""
        if self.labels is None or (self.table_index is not None and self.table_index.values is self.labels):
            return self.table_index
        return self._own

    @property
    def shown(self) -> Labels:
        """`naming`, or 0 to size - 1."""
        return self._own if self.naming is None else self.naming

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each sequence starts, and then the plate's size."""
        lengths = [self.size] * bool(self.size) if self.lengths is None else self.lengths
        return np.concatenate([[0], np.cumsum(lengths)]).astype(np.intp)

    @cached_property
    def previous(self) -> np.ndarray:
        """The position before each one; its own at the start of a sequence."""
        before = np.arange(self.size) - 1
        before[self.starts[:-1]] += 1
        return before

    def locate(self, labels: Any, copy: bool = True) -> np.ndarray:
        """The positions of labels.

        Parameters
        ----------
        labels
            An array of any shape. One that is not on the plate is a `DataError`.
        copy
            Without it, the result may be that array itself.

        Returns
        -------
        numpy.ndarray
            Integers, in the shape of `labels`.

        Examples
        --------
        >>> import vmp
        >>> vmp.Plate(["north", "south"]).locate(["south", "south", "north"]).tolist()
        [1, 1, 0]
        """
        labels = as_array(labels)
        if self.labels is None and labels.dtype.kind in "biuf":
            whole = labels.dtype.kind != "f" or (labels == np.floor(labels)).all()
            if whole and labels.min(initial=0) >= 0 and labels.max(initial=0) < max(self.size, not labels.size):
                return labels.astype(np.int32 if self.size < 2**31 else np.intp, copy=copy)
        remedy = (
            "Make the plate from the labels that you use; to predict for new ones, add "
            f"{self.name!r}: vmp.Plate(labels) to the data, with each label that it uses, fitted or new."
            if self.lengths is None
            else "It holds sequences, so a new element belongs in the model: add its rows to the model's data, with "
            "NaN for what is to be predicted, and fit again."
        )
        return self._found(labels, remedy)

    def states(self, labels: Any) -> np.ndarray:
        """Labels as the states of a Categorical variable that has one for each element.

        Parameters
        ----------
        labels
            An array of any shape, with None or NaN where missing.

        Returns
        -------
        numpy.ndarray
            Each label's position, with NaN where missing.

        Examples
        --------
        >>> import vmp
        >>> vmp.Plate(["no", "yes"]).states(["yes", None, "no"]).tolist()
        [1.0, nan, 0.0]
        """
        array = as_array(labels)
        positions = self._search(array)
        if (unknown := positions < 0).any():
            others, inverse = _distinct(array[unknown])
            positions[unknown] = np.array([self._state(label) for label in others])[inverse]
        if (unknown := positions == -1).any():
            raise DataError(
                f"{keys_of(array[first(unknown) + (None,)])[0]!r}{at(first(unknown))} is not one of its states, "
                f"{listed(self.index, 12)}. Give one of those, or None to mark it missing; or list it among "
                "the states when the model is made, as classes= or categories= of a ready-made one does."
            )
        return np.where(missing, np.nan, positions) if (missing := positions == _GAP).any() else positions

    def _state(self, label: Any) -> int:
        """For what is not a label. A CSV reader makes numbers and booleans of states called "1" or "TRUE"."""
        if label is None:
            return _GAP
        if isinstance(label, bool | np.bool_):
            names = [str(label), str(label).lower(), str(label).upper()]
        else:
            names = [f"{label:.15g}", str(label)] if isinstance(label, numbers.Real) else []
        return next((self._own.positions[name] for name in names if name in self._own.positions), -1)

    def _found(self, labels: np.ndarray, remedy: str) -> np.ndarray:
        positions = self._search(labels)
        if (unknown := positions < 0).any():
            position = first(unknown)
            have = f"0 to {self.size - 1}" if self.labels is None else listed(self.labels)
            raise DataError(
                f"{keys_of(labels[position + (None,)])[0]!r}{at(position)} is not a label of the plate "
                f"{self.name!r}, whose labels are {have}. {remedy}"
            )
        return positions

    def _search(self, labels: np.ndarray) -> np.ndarray:
        if labels.dtype.kind == "O":
            distinct, inverse = labels.ravel(), np.arange(labels.size)
        else:
            distinct, inverse = np.unique(labels.ravel(), return_inverse=True)
        return self._own.find(Labels(distinct)).astype(np.int32)[inverse.ravel()].reshape(labels.shape)

    def __len__(self) -> int:
        return self.size

    def __repr__(self) -> str:
        return f"Plate({self.name!r}, {self.size})"
