"""Arrays that are computed on demand, and kept until something that they depend on changes."""

import math
from collections.abc import Callable, Iterable
from functools import cache, cached_property, partial
from operator import call
from typing import Any

import numpy as np

from .. import device
from ..threads import parallel_map, split

Labels = tuple[int, ...]
SMALL = 2**17  # entries; an array of this size is always worth keeping, and fits the cache
_TILE = 2**18  # entries in the widest array of a tile; in smaller tiles, threads queue for the interpreter
_DEVICE_TILES = 512  # a card needs far more work than a core does to keep it busy
_HEAVY = 2**19  # work, in elementwise operations, that repays the use of threads


class Source:
    """Something that changes, such as a belief."""

    often = True  # whether it changes within a run, so that plans must allow for it

    def __init__(self) -> None:
        self.dependents: list[Cell] = []

    def changed(self) -> None:
        for dependent in self.dependents:
            dependent.value = None


class Cell:
    """Holds `value`, which is reset to None when any of its sources changes."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self.value: Any = None
        self.sources = frozenset(sources)
        for source in self.sources:
            source.dependents.append(self)

    @property
    def varies(self) -> bool:
        """Whether it changes within a run."""
        return any(source.often for source in self.sources)


class Input(Cell):
    """An array that comes from outside: `read()`, called again after its sources change."""

    stored = True
    symmetric = False  # in its last two axes
    read_rows: Callable[["Rows"], np.ndarray] | None = None  # some positions of its first axis, if all are dear to read

    def __init__(self, shape: tuple[int, ...], read: Callable[[], np.ndarray], sources: Iterable[Source] = ()) -> None:
        super().__init__(sources)
        self.shape, self.read, self.extent = shape, read, math.prod(shape)

    def get(self) -> np.ndarray:
        if self.value is None:
            self.value = self.read()
        return self.value

    def take(self, dim: int, rows: "Rows") -> np.ndarray:
        if self.read_rows and self.value is None and dim == 0 and 4 * len(rows.index) < self.shape[0]:
            return self.read_rows(rows)
        return rows.of(self.get(), dim)


class Operation(Cell):
    """`function` of its inputs, whose axes carry the integer labels `subscripts`, giving the axes `out`.

    It acts separately at each point of a label in `out`, and is a sum over any other label, except
    for the `rigid` ones. So it can be computed in tiles. A result much larger than what it is made
    from is not `stored`: it only ever exists a tile at a time.
    """

    rigid: Labels = ()
    work = 0
    readers = 0  # among the operations
    is_product = False  # of its two inputs, summed over the labels that it lacks
    held = False  # whether code outside the operations reads it

    def __init__(
        self,
        function: Callable[..., np.ndarray],
        inputs: tuple["Tensor", ...],
        subscripts: tuple[Labels, ...],
        out: Labels,
        sizes: dict[int, int],
        extent: int = 0,
        sources: Iterable[Source] = (),
    ) -> None:
        sources = set(sources)
        for tensor in inputs:
            sources |= tensor.sources
            extent = max(extent, tensor.extent)
            if isinstance(tensor, Operation):
                tensor.readers += 1
        super().__init__(sources)
        self.function, self.inputs = function, inputs
        self.subscripts, self.out, self.sizes = subscripts, out, sizes
        self.shape = tuple([sizes[label] for label in out])
        self.extent: int = extent
        self.stored = math.prod(self.shape) <= max(SMALL, 2 * extent)
        self._compute: Callable[[], np.ndarray] | None = None

    def get(self) -> np.ndarray:
        value = self.value
        if value is None:
            if self._compute is None:
                self._compute = self._whole_or_tiled()
            value = self._compute()
            if self.stored:
                self.value = value
        return value

    def _whole_or_tiled(self) -> Callable[[], np.ndarray]:
        function, inputs = self.function, self.inputs
        if labels := self._labels_to_tile():
            tiled = Pass([(self, max(labels, key=self.sizes.__getitem__))])
            return lambda: tiled.run()[0]
        if len(inputs) == 2:
            left, right = inputs[0].get, inputs[1].get
            return lambda: function(left(), right())
        getters = [tensor.get for tensor in inputs]
        return lambda: function(*map(call, getters))

    def _labels_to_tile(self) -> list[int]:
        if self.work <= _HEAVY and max([math.prod(x.shape) for x in self.inputs], default=0) <= SMALL:
            return []
        self._absorb_inputs()
        pairs = zip(self.inputs, self.subscripts)
        unstored = [label for x, own in pairs if not x.stored and math.prod(x.shape) > SMALL for label in own]
        return [x for x in unstored or (self.sizes if self.work > _HEAVY else ()) if x not in self.rigid]

    def _absorb_inputs(self) -> None:
        """A large input that nothing else reads is made a tile at a time, and never leaves the cache."""
        for tensor in self.inputs if not self.rigid else ():
            if not isinstance(tensor, Operation) or tensor.readers > 1 or tensor.held or tensor.rigid:
                continue
            if tensor.value is None and math.prod(tensor.shape) > _TILE and tensor.varies:
                tensor.stored = False
                tensor._absorb_inputs()

    def on_tile(self, label: int, tile: slice) -> Callable[..., np.ndarray]:
        """The function, for inputs that are cut to a tile along `label`."""
        return self.function

    def take(self, dim: int, rows: "Rows") -> np.ndarray:
        """Some positions along one axis, at a cost that follows their number."""
        label = self.out[dim]
        if self.value is not None or label in self.rigid or (self.stored and not self.varies):
            return rows.of(self.get(), dim)
        return self._on_rows(label, rows)

    def _on_rows(self, label: int, rows: "Rows") -> np.ndarray:
        pairs = zip(self.inputs, self.subscripts)
        return self.function(*[x.take(own.index(label), rows) if label in own else x.get() for x, own in pairs])


Tensor = Input | Operation


class Rows:
    """Positions along an axis, with room for what operations prepare for them."""

    def __init__(self, index: np.ndarray) -> None:
        self.index = index
        self.prepared: dict[Any, Any] = {}

    @cached_property
    def placed(self) -> Any:
        """`index`, on the card if one is in use and it is long."""
        return device.placed(self.index)

    def of(self, array: np.ndarray, dim: int) -> np.ndarray:
        return take(array, dim, self.index if isinstance(array, np.ndarray) else self.placed)


def take(array: np.ndarray, dim: int, index: np.ndarray) -> np.ndarray:
    """`array.take` that keeps the memory layout, and never copies the whole array first."""
    if array.flags.c_contiguous:
        return array.take(index, dim)
    if array.flags.f_contiguous:
        return array.T.take(index, array.ndim - 1 - dim).T
    return array[(slice(None),) * dim + (index,)]


def cut(array: Any, axis: int, rows: Any) -> Any:
    """Some positions along one axis."""
    if isinstance(array, np.ndarray):
        array = np.asarray(array)
        if not isinstance(rows, slice):
            return take(array, axis, rows)
    return array[(slice(None),) * axis + (rows,)]


def scattered(total: int, count: int) -> np.ndarray:
    """Rising positions, one in each of `count` equal stretches, which keep step with no period of the data."""
    ends = np.arange(count + 1) * total // count
    return ends[:-1] + (np.arange(count) * 40503 & 65535) * np.diff(ends) // 65536  # by the golden ratio


def stream_into(tensor: Tensor, dim: int) -> None:
    """Stops storing the steps that lead to a tensor, where they change and carry its axis `dim`."""
    if isinstance(tensor, Operation) and tensor.varies:
        tensor.stored = False
        for source, own in zip(tensor.inputs, tensor.subscripts):
            if tensor.out[dim] in own:
                stream_into(source, own.index(tensor.out[dim]))


def sums_along(root: Tensor, results: Iterable[Tensor]) -> list[tuple[Operation, int]]:
    """On the way from `root` to the results, the operations that sum out its first axis, with their labels for it."""
    sums: dict[Operation, int] = {}

    def dim_of(tensor: Tensor) -> int | None:
        if tensor is root or isinstance(tensor, Input):
            return 0 if tensor is root else None
        for source, own in zip(tensor.inputs, tensor.subscripts):
            if (dim := dim_of(source)) is not None:
                if own[dim] in tensor.out:
                    return tensor.out.index(own[dim])
                sums[tensor], tensor.stored = own[dim], True
                stream_into(source, dim)
        return None

    for result in results:
        dim_of(result)
    return list(sums.items())


def in_one_pass(sums: list[tuple[Operation, int]]) -> None:
    """Makes each of some sums along an axis compute all the others too, so that what they stream is made once."""
    sums = [(operation, label) for operation, label in sums if label not in operation.rigid]
    tiles = cache(lambda: Pass(sums))

    def compute(wanted: Operation) -> np.ndarray:
        for (operation, _), value in zip(sums, tiles().run()):
            operation.value = value
        return wanted.value

    for operation, _ in sums:
        operation._compute, operation.held = partial(compute, operation), True


class Pass:
    """Computes several operations in one pass along an axis, in cache-sized tiles, on threads.

    `outputs` pairs each operation with its label for that axis. Sums run in an order that does not
    depend on the number of threads.
    """

    def __init__(self, outputs: list[tuple[Operation, int]]) -> None:
        self._outputs = outputs
        self._slots: dict[tuple[Tensor, int | None], int] = {}
        self._leaves: list[tuple[int, Tensor, int | None]] = []
        self._steps: list[tuple[int, Operation, int, list[int]]] = []
        self._results = [self._step(operation, label, None) for operation, label in outputs]
        self._groups = self._grouped_tiles()
        self._last_use = {slot: step for step, *_, arguments in self._steps for slot in arguments}

    def _grouped_tiles(self) -> list[list[slice]]:
        """Each group is one thread's task, and keeps its own partial sums."""
        first, label = self._outputs[0]
        length = first.sizes[label]
        cut: list[Tensor] = [op for _, op, label, _ in self._steps if label in op.out]
        cut += [tensor for _, tensor, dim in self._leaves if dim is not None]
        width = max((math.prod(tensor.shape) // max(length, 1) for tensor in cut), default=1)
        summed = max((math.prod(op.shape) for op, label in self._outputs if label not in op.out), default=1)
        # Many threads need larger tiles still, which a pass can afford once it has 64 of them.
        room = _DEVICE_TILES if device.is_on() else min(max(length * width // (64 * _TILE), 1), 4)
        rows = room * max(32, min(max(_TILE, 4 * summed) // max(width, 1), max(2**16, 4 * summed)))
        tiles = split(length, -(-length // rows))
        return [tiles[part] for part in split(len(tiles), min(64, max(2, 2**22 // max(summed, 1))))]

    def _step(self, operation: Operation, label: int, dim: int | None) -> int:
        pairs = zip(operation.inputs, operation.subscripts)
        arguments = [self._slot(tensor, own.index(label) if label in own else None) for tensor, own in pairs]
        slot = self._slots[operation, -1 - label] = len(self._slots)
        self._steps.append((slot, operation, label, arguments))
        return slot

    def _slot(self, tensor: Tensor, dim: int | None) -> int:
        if isinstance(tensor, Operation) and not tensor.stored and dim is not None:
            label = tensor.out[dim]
            if label not in tensor.rigid:
                known = self._slots.get((tensor, -1 - label))
                return self._step(tensor, label, dim) if known is None else known
        if (tensor, dim) not in self._slots:
            self._slots[tensor, dim] = len(self._slots)
            self._leaves.append((self._slots[tensor, dim], tensor, dim))
        return self._slots[tensor, dim]

    def run(self) -> list[np.ndarray]:
        leaves = [(slot, tensor.get(), dim) for slot, tensor, dim in self._leaves]
        joined: dict[int, np.ndarray] = {}

        def run_group(tiles: list[slice]) -> dict[int, np.ndarray]:
            sums: dict[int, np.ndarray] = {}
            for tile in tiles:
                for position, part in enumerate(self._run_tile(leaves, tile)):
                    operation, label = self._outputs[position]
                    if label not in operation.out or tile.stop - tile.start == operation.sizes[label]:
                        sums[position] = sums[position] + part if position in sums else part
                        continue
                    if position not in joined:
                        joined.setdefault(position, np.empty_like(part, shape=operation.shape))
                    joined[position][(slice(None),) * operation.out.index(label) + (tile,)] = part
            return sums

        first, *others = map(run_group, self._groups) if device.is_on() else parallel_map(run_group, self._groups)
        for position in first:
            joined[position] = sum((sums[position] for sums in others), first[position])
        return [joined[position] for position in range(len(self._outputs))]

    def _run_tile(self, leaves: list[tuple[int, np.ndarray, int | None]], tile: slice) -> list[np.ndarray]:
        values: list[Any] = [None] * len(self._slots)
        for slot, array, dim in leaves:
            values[slot] = array if dim is None else array[(slice(None),) * dim + (tile,)]
        for slot, operation, label, arguments in self._steps:
            values[slot] = operation.on_tile(label, tile)(*[values[i] for i in arguments])
            for i in arguments:
                if self._last_use[i] == slot and i not in self._results:
                    values[i] = None  # freed at once, its memory is still in the cache for the next step
        return [values[slot] for slot in self._results]
