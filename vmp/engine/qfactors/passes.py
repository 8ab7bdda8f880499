"""The pass over the plate of an implicit categorical: the general one, and compiled ones for two kinds of features.

`tables` holds one array for each feature, with that feature's shape, and so do the plate sums that a pass gives.
"""

import math
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...graph.expansion.axes import aligned
from ...graph.plates import Plate
from ...kernels import device, special
from ...kernels.contraction.lookups import Codes
from ...kernels.contraction.planner import Operand, Planner
from ...kernels.contraction.tensors import Input, Pass, Source, stream_into, sums_along
from .features import Feature, Stack, stacked

Tables = list[np.ndarray]


def plate_pass(features: list[Feature], plate: Plate, states: int, planner: Planner) -> "TiledPass":
    if features and not device.is_on():
        sides = [_sides(feature, plate, planner) for feature in features]
        if all(own is not None for own in sides):
            return ProductPass(features, plate, states, planner, sides)
        if all(feature.links is not None for feature in features):
            return LookupPass(features, plate, states, planner)
    return TiledPass(features, plate, states, planner)


class TiledPass:
    """Any features, by planned contractions on a tile of rows at a time."""

    def __init__(self, features: list[Feature], plate: Plate, states: int, planner: Planner) -> None:
        self.features, self.plate, self.states, self.planner = features, plate, states, planner
        self._tables: Tables = []
        self._source = Source()
        fused = plate.size * states >= device.COMPILED and not device.is_on()
        self.softmax = special.fused_softmax if fused else special.softmax

    @cached_property
    def _stacks(self) -> list[Stack]:
        return stacked(self.features, self.plate, self.planner)

    @cached_property
    def _logits(self) -> Operand:
        planner, parts = self.planner, []
        for stack in self._stacks:
            feature = stack.feature
            table = Input(feature.shape, partial(lambda own: own.table(self._tables), stack), [self._source])
            part = planner.contract([*feature.operands, Operand(table, feature.axes)], (self.plate, feature.state))
            parts.append((1.0, Operand(part.tensor, tuple("state" if x == feature.state else x for x in part.axes))))
        if not any(self.plate in part.axes for _, part in parts):
            parts.append((1.0, Operand(planner.constant(np.zeros(self.plate.size)), (self.plate,))))
        logits = planner.add(parts, (self.plate, "state"))
        assert logits is not None
        stream_into(logits.tensor, 0)
        return logits

    def _logits_of(self, tables: Tables) -> Operand:
        """With the axes (plate, "state"). It holds until the next call."""
        self._source.changed()
        self._tables = tables
        return self._logits

    def logits(self, tables: Tables) -> np.ndarray:
        """(N, K)."""
        return self._logits_of(tables).tensor.get()

    def _counts(self, planner: Planner) -> list[Operand]:
        return [] if self.plate.counts is None else [Operand(planner.constant(self.plate.counts), (self.plate,))]

    def _sums(self, probs: Any, planner: Planner) -> list[Operand]:
        """Of each stack, given a tensor or look-up with the axes (plate, states)."""
        counts = self._counts(planner)
        return [
            planner.contract([*feature.operands, *counts, Operand(probs, (self.plate, feature.state))], feature.axes)
            for feature, _ in self._stacks
        ]

    def _by_feature(self, sums: list[Operand]) -> Tables:
        found: dict[int, np.ndarray] = {}
        for total, (feature, parts) in zip(sums, self._stacks):
            whole = aligned(total.tensor.get(), total.axes, feature.axes)
            found |= {position: whole[index] for position, index in parts.items()}
        return [found[position] for position in range(len(self.features))]

    @cached_property
    def _plan(self) -> tuple[Any, list[Operand], list[Any]]:
        """The log normaliser, the sums, and the operations on the way to them that sum out the plate."""
        planner, rows, states = self.planner, (self.plate,), ("state",)
        both = planner.apply(self.softmax, [self._logits], rows, states, 1)
        probs = planner.apply(lambda pair: pair[0], [both], rows, states, 1)
        normalizers = planner.apply(lambda pair: pair[1][:, 0], [both], rows, states)
        normalizer = planner.contract([normalizers, *self._counts(planner)], ()).tensor
        sums = self._sums(probs.tensor, planner)
        return normalizer, sums, sums_along(both.tensor, [normalizer, *(x.tensor for x in sums)])

    @cached_property
    def _tiles(self) -> Pass:
        return Pass(self._plan[2])

    def run(self, tables: Tables) -> tuple[float, Tables]:
        """The log normaliser and the plate sums."""
        self._logits_of(tables)
        normalizer, sums, ends = self._plan
        for (end, _), value in zip(ends, self._tiles.run()):
            end.value = value
        return float(normalizer.get()), self._by_feature(sums)

    def sums_of_probs(self, probs: np.ndarray) -> Tables:
        planner = Planner()
        return self._by_feature(self._sums(planner.constant(probs), planner))

    def sums_of_labels(self, labels: np.ndarray) -> Tables:
        planner, sources = Planner(), {"state": np.arange(self.states), "row": labels}
        # A matrix product beats a scatter of dense rows.
        sides = [Operand(planner.constant(values), (axis,)) for axis, values in sources.items()]
        probs = planner.apply(lambda a, b: (a.T == b.T).astype(float).T, sides, ("row", "state"))
        lookups = all(feature.links is not None for feature in self.features)
        return self._by_feature(self._sums(Codes(labels, self.states) if lookups else probs.tensor, planner))

    def _by_row(self, function: Any, tables: Tables, *others: np.ndarray) -> np.ndarray:
        """(N,): a function of each row's probabilities and log normaliser, and of `others` (N,)."""
        planner = Planner()
        sides = [self._logits_of(tables), *(Operand(planner.constant(x), (self.plate,)) for x in others)]
        result = planner.apply(lambda x, *rest: function(*self.softmax(x), *rest), sides, (self.plate,), ("state",))
        return np.asarray(result.tensor.get())

    def drawn(self, tables: Tables, levels: np.ndarray) -> np.ndarray:
        return self._by_row(lambda probs, _, own: special.quantile_states(probs, own), tables, levels)

    def log_normalizers(self, tables: Tables) -> np.ndarray:
        return self._by_row(lambda _, logs: logs[:, 0], tables)


class LookupPass(TiledPass):
    """Features that are all look-ups, as in a topic model."""

    @cached_property
    def _rows(self) -> list[Input]:
        """(N,) for each feature: the row of its table that each element reads."""

        def read(lookups: list[Codes]) -> np.ndarray:
            codes = lookups[0].get() if lookups else np.broadcast_to(np.int32(0), self.plate.size)
            for lookup in lookups[1:]:
                codes = codes * lookup.size + lookup.get()
            return codes

        return [
            Input((self.plate.size,), partial(read, [x.tensor for x in feature.operands]), feature.sources)
            for feature in self.features
        ]

    def run(self, tables: Tables) -> tuple[float, Tables]:
        from ...kernels.assignments.lookup_pass import lookup_pass

        counts = np.broadcast_to(1.0, self.plate.size) if self.plate.counts is None else self.plate.counts
        rows = [own.get() for own in self._rows]
        normalizer, sums = lookup_pass([table.reshape(-1, self.states) for table in tables], rows, counts)
        return normalizer, [total.reshape(table.shape) for total, table in zip(sums, tables)]


def _sides(feature: Feature, plate: Plate, planner: Planner) -> Any:
    """A feature as at most two stored arrays with the axes (plate, *some of its table's); None if it is not that."""
    sides, axes = list(feature.operands), (plate, *feature.axes[:-1])
    if any(isinstance(x.tensor, Codes) or feature.state in x.axes or x.tensor.varies for x in sides):
        return None
    if len(sides) > 2 or any(x.axes[0] != plate or not set(x.axes) <= set(axes) for x in sides):
        sides = [planner.contract(sides, axes)]
    return sides if all(x.tensor.stored and x.axes[0] == plate for x in sides) else None


class ProductPass(TiledPass):
    """Features whose entries are all products of two columns of one data matrix, as in a Gaussian mixture."""

    def __init__(self, features: list[Feature], plate: Plate, states: int, planner: Planner, sides: list[Any]) -> None:
        super().__init__(features, plate, states, planner)
        self.softmax = special.fused_softmax
        widths = {side.tensor: math.prod(side.tensor.shape[1:]) for own in sides for side in own}
        starts, ones = dict(zip(widths, np.cumsum([0, *widths.values()]))), sum(widths.values())

        def matrix() -> np.ndarray:
            parts = [tensor.get().reshape(plate.size, width) for tensor, width in widths.items()]
            return np.ascontiguousarray(parts[0] if len(parts) == 1 else np.hstack([np.empty((plate.size, 0)), *parts]))

        sources = [source for tensor in widths for source in tensor.sources]
        self._data = planner.once(("columns", plate, *widths), lambda: Input((plate.size, ones), matrix, sources))
        codes = []  # of the pair of columns at each entry of each feature
        for feature, own in zip(features, sides):
            columns = np.full((2, *feature.shape[:-1]), ones)
            for position, (tensor, axes) in enumerate(own):
                numbers = starts[tensor] + np.arange(widths[tensor]).reshape(tensor.shape[1:])
                columns[position] = aligned(numbers, axes[1:], feature.axes[:-1])
            codes.append(columns.min(0) * (ones + 1) + columns.max(0))
        flat = np.concatenate([np.ravel(x) for x in codes])
        self._order = np.argsort(flat, kind="stable")
        distinct, self._starts = np.unique(flat[self._order], return_index=True)
        self._pairs = np.transpose(np.divmod(distinct, ones + 1))
        self._places = [distinct.searchsorted(x) for x in codes]

    def _arguments(self, tables: Tables) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = np.concatenate([table.reshape(-1, self.states) for table in tables])
        return self._data.get(), self._pairs, np.add.reduceat(rows.take(self._order, 0), self._starts)

    def run(self, tables: Tables, labels: np.ndarray | None = None) -> tuple[float, Tables]:
        from ...kernels.assignments.product_pass import product_pass

        normalizer, sums = product_pass(*self._arguments(tables), self.plate.counts, labels)
        return normalizer, [sums.take(places, 0) for places in self._places]

    def sums_of_labels(self, labels: np.ndarray) -> Tables:
        return self.run([np.zeros(feature.shape) for feature in self.features], labels)[1]

    def drawn(self, tables: Tables, levels: np.ndarray) -> np.ndarray:
        from ...kernels.assignments.product_pass import draw

        return draw(*self._arguments(tables), levels)

    def logits(self, tables: Tables) -> np.ndarray:
        from ...kernels.assignments.product_pass import all_logits

        return all_logits(*self._arguments(tables))
