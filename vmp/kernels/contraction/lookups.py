"""Products with look-ups. Gathering, scattering and both at once are one sparse matrix product."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .. import device
from .dense import aligner
from .tensors import Cell, Input, Labels, Operation, Rows, Source, Tensor

_FEW = 4000  # entries


class Codes(NamedTuple):
    """An operand that is 1 where its last axis, of length `size`, is at `codes`, and 0 elsewhere."""

    codes: np.ndarray | Input  # a tensor, if they can change
    size: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape, self.size)

    @property
    def sources(self) -> frozenset[Source]:
        return self.codes.sources if isinstance(self.codes, Input) else frozenset()

    def get(self) -> np.ndarray:
        return self.codes.get() if isinstance(self.codes, Input) else self.codes


class Entries:
    """The product of look-ups and known weights, which has one entry for each point of their `source` axes."""

    def __init__(self, operands: list[tuple[Codes | Tensor, Labels]], sizes: dict[int, int]) -> None:
        self._links = {labels[-1]: (x, labels[:-1]) for x, labels in operands if isinstance(x, Codes)}
        self._weights = [(x, labels) for x, labels in operands if not isinstance(x, Codes)]
        self.source = max((labels for _, labels in self._links.values()), key=len)
        self.sizes, self.count = sizes, math.prod(sizes[label] for label in self.source)
        self.sources = frozenset(source for x, _ in operands for source in x.sources)
        self._product = Cell(self.sources)

    def _spread(self, array: np.ndarray, labels: Labels) -> np.ndarray:
        if labels != self.source:
            array = np.broadcast_to(aligner(labels, self.source)(array), [self.sizes[x] for x in self.source])
        return array.reshape(-1)

    def coordinate(self, label: int) -> np.ndarray:
        """(count,): each entry's position along an axis."""
        if label not in self._links:
            return self._spread(np.arange(self.sizes[label]), (label,))
        codes, labels = self._links[label]
        return self._spread(codes.get(), labels)

    @property
    def weights(self) -> np.ndarray | None:
        if self._weights and self._product.value is None:
            first, *others = (self._spread(np.asarray(tensor.get()), labels) for tensor, labels in self._weights)
            self._product.value = math.prod(others, start=first)
        return self._product.value

    def dense(self, labels: Labels) -> np.ndarray:
        shape = [self.sizes[label] for label in labels]
        flat = _ravel([self.coordinate(label) for label in labels], shape, self.count)
        return np.bincount(flat, self.weights, math.prod(shape)).astype(float, copy=False).reshape(shape)


def _ravel(coordinates: list[np.ndarray], shape: list[int], count: int) -> np.ndarray:
    flat = coordinates[0] if coordinates else np.zeros(count, dtype=np.intp)
    for coordinate, size in zip(coordinates[1:], shape[1:]):
        flat = flat.astype(np.intp, copy=False) * size + coordinate
    return flat


class SparseProduct(Operation):
    """`entries` times a dense table, whose axes are `columns` and then `rest`; it gives `rows` and `rest`."""

    def __init__(self, entries: Entries, table: Tensor, rows: Labels, columns: Labels, rest: Labels) -> None:
        subscripts, out = (columns + rest,), rows + rest
        super().__init__(self._whole, (table,), subscripts, out, entries.sizes, entries.count, entries.sources)
        self._entries, self._rows, self._columns = entries, rows, columns
        self._kept = Cell(entries.sources)
        self.work = entries.count * (4 + math.prod(entries.sizes[label] for label in rest))
        # A known sum is made once, which would not repay sorting the entries into a matrix or into tiles.
        is_narrow = math.prod(entries.sizes[label] for label in rest) <= 4 and table.stored
        self._is_tally = columns == entries.source and is_narrow and not (self.sources or device.is_on())
        self.work *= not self._is_tally
        self.sizes = {label: entries.sizes[label] for label in rows + columns + rest}
        # Threads are best given whole rows: a cut along the columns makes every tile write the whole result.
        self.rigid = tuple(x for x in columns + rest if x not in rows) if rows and table.stored else ()

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        """What is prepared from the entries, and kept until they change."""
        if (kept := self._kept.value) is None:
            kept = self._kept.value = {}
        if key not in kept:
            kept[key] = make()
        return kept[key]

    def _coordinate(self, label: int) -> np.ndarray:
        return self._once(label, lambda: self._entries.coordinate(label))

    def as_gather(self) -> tuple[np.ndarray, np.ndarray | None] | None:
        """If each of its N rows is one row of the table: which (N,), and any weights (N,)."""
        one_each = self._rows == self._entries.source != self._columns and len(self._rows) == len(self._columns) == 1
        if not one_each or self._entries.sources:
            return None
        return self._coordinate(self._columns[0]), self._entries.weights

    def _whole(self, table: np.ndarray) -> np.ndarray:
        return self._once("whole", lambda: self._product(slice(None), {}))(table)

    def _product(self, chosen: Any, cut: dict[int, tuple[np.ndarray, int]], own: bool = False) -> Callable[..., Any]:
        """The product with the `chosen` entries. `cut` gives new coordinates and lengths along some axes.

        With `own`, the table has one row for each chosen entry.
        """
        entries = self._entries
        count = entries.count if isinstance(chosen, slice) else len(chosen)

        def flatten(labels: Labels) -> tuple[np.ndarray, list[int]]:
            pairs = [cut.get(x) or (self._coordinate(x)[chosen], entries.sizes[x]) for x in labels]
            shape = [size for _, size in pairs]
            return _ravel([coordinate for coordinate, _ in pairs], shape, count), shape

        rows, shape = flatten(self._rows)
        columns, column_shape = (np.arange(count), [count]) if own else flatten(self._columns)
        height, width, lead = math.prod(shape), math.prod(column_shape), len(self._columns)
        gather = entries.weights is None and self._rows == entries.source and bool((rows[1:] > rows[:-1]).all())
        weights = None if entries.weights is None else entries.weights[chosen]
        product: Callable[[np.ndarray], np.ndarray]
        if gather:
            product = partial(_gather, device.placed(columns))
        elif (own and count < _FEW) or (self._is_tally and isinstance(chosen, slice)):
            # Building a sparse matrix would take longer than using it.
            product = partial(_scatter, weights, rows, height)
        else:
            product = device.sparse_product(_matrix(weights, rows, columns, (height, width)))

        def multiply(table: np.ndarray) -> np.ndarray:
            rest = table.shape[lead:]
            return product(table.reshape(width, math.prod(rest))).reshape((*shape, *rest))

        return multiply

    def _select(self, label: int, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The entries at some positions along an axis, and which of those positions each is at."""

        def sort() -> tuple[np.ndarray, np.ndarray]:
            coordinate = self._coordinate(label)
            ends = np.cumsum(np.bincount(coordinate, minlength=self._entries.sizes[label]))
            return np.argsort(coordinate, kind="stable"), np.concatenate([[0], ends])

        order, offsets = self._once(("sorted", label), sort)
        places, owners = runs(offsets, index)
        return order[places], owners

    def on_tile(self, label: int, tile: slice) -> Callable[..., np.ndarray]:
        if label not in self._rows + self._columns:
            return self.function

        def prepare() -> Callable[..., np.ndarray]:
            chosen, owners = self._select(label, np.arange(tile.start, tile.stop))
            return self._product(chosen, {label: (owners, tile.stop - tile.start)})

        return self._once((label, tile.start, tile.stop), prepare)

    def _on_rows(self, label: int, rows: Rows) -> np.ndarray:
        (table,), columns = self.inputs, self._columns
        if label not in self._rows:
            return self.function(table.take(self.subscripts[0].index(label), rows))
        stamp = self._once("stamp", object)
        if rows.prepared.get((self, label), [None])[0] is not stamp:
            chosen, owners = self._select(label, rows.index)
            # For a few rows, fetch only the table rows that they read.
            own = len(columns) == 1 and label not in columns and 4 * len(chosen) < table.shape[0]
            read = Rows(self._coordinate(columns[0])[chosen]) if own else None
            rows.prepared[self, label] = stamp, self._product(chosen, {label: (owners, len(rows.index))}, own), read
        _, multiply, read = rows.prepared[self, label]
        if label in columns:
            return multiply(table.take(columns.index(label), rows))
        return multiply(table.get() if read is None else table.take(0, read))


def runs(offsets: np.ndarray, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ranges offsets[i] to offsets[i + 1] for each i of `index`, end to end, and whose each position is."""
    starts = offsets[index]
    lengths = offsets[index + 1] - starts
    owners = np.arange(len(index)).repeat(lengths)
    return np.arange(len(owners)) + (starts + lengths - lengths.cumsum())[owners], owners


def distinct(codes: np.ndarray) -> np.ndarray:
    """`np.unique` of positions, whose hashing is many times slower than flags or a sort."""
    if len(codes) and codes.min() >= 0 and (size := int(codes.max()) + 1) <= len(codes):
        return np.flatnonzero(np.bincount(codes, minlength=size))
    codes = np.sort(codes)
    return codes[np.append(True, codes[1:] != codes[:-1])[: len(codes)]]


def positions_among(rising: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """`np.searchsorted` for codes that are all among the `rising`, without its leaps through memory."""
    if len(rising) < _FEW // 10 or codes.size < _FEW:
        return np.asarray(np.searchsorted(rising, codes))
    if rising[-1] < 8 * codes.size:
        table = np.zeros(rising[-1] + 1, np.intp)
        table[rising] = np.arange(len(rising))
        return table[codes]
    found, bits = np.empty(codes.size, np.intp), codes.size.bit_length()
    if int(rising[-1]).bit_length() + bits < 63:  # with its place in its low bits, a plain sort orders a code
        ordered = np.sort(codes.astype(np.int64).ravel() << bits | np.arange(codes.size))
        order, ordered = ordered & (1 << bits) - 1, ordered >> bits
    else:
        ordered = codes.ravel()[order := np.argsort(codes, None)]
    ranks = np.cumsum(np.diff(ordered, prepend=ordered[0]) > 0)
    found[order] = ranks if ranks[-1] + 1 == len(rising) else np.searchsorted(rising, ordered)
    return found.reshape(codes.shape)


def _gather(rows: Any, table: np.ndarray) -> np.ndarray:
    if isinstance(rows, device.Resident):  # NumPy's own method would bring the rows to the host
        return rows.call(rows.library.arrays.take, (table, rows, 0), {})
    return table.take(rows, 0)


def _scatter(weights: np.ndarray | None, rows: np.ndarray, height: int, values: np.ndarray) -> np.ndarray:
    """(entries, width), weighted and summed by row into (height, width)."""
    width, weighted = values.shape[1], values.T if weights is None else values.T * weights
    places = rows + height * np.arange(width)[:, None]
    sums = np.bincount(places.ravel(), weighted.ravel(), height * width)
    return sums.reshape(width, height).T.astype(float, copy=False)


def _matrix(weights: np.ndarray | None, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Any:
    weights = np.ones(len(rows)) if weights is None else weights
    if (rows[1:] >= rows[:-1]).all():
        ends = np.cumsum(np.bincount(rows, minlength=shape[0]))
        return sparse.csr_array((weights, columns, np.concatenate([[0], ends])), shape=shape)
    return sparse.csr_array((weights, (rows, columns)), shape=shape)
