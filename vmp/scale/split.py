"""Which part of a model repeats along the `over` plate, and cutting that part into pieces."""

from collections import Counter
from functools import cached_property
from typing import Any
from uuid import uuid4

import numpy as np
from scipy import sparse

from ..errors import ModelError, about
from ..graph.data.partitions import computed
from ..graph.data.rebind import Rebound
from ..graph.data.rebind import loaded as loaded
from ..graph.data.tables import is_dask
from ..graph.expressions import Expression, Indexed, PlateSum, Previous, referent
from ..graph.factor_graph import FactorGraph
from ..graph.nodes import Data, FactorNode, Variable
from ..graph.plates import Plate
from ..kernels.contraction.lookups import runs as ranges
from ..kernels.contraction.tensors import cut

Piece = dict[str, Any]  # new data for every local plate and array, as `Rebound` takes it

_VISITS = 16  # rows for each element of a plate that they look up


class Split:
    """`plates` are `over` and the plates whose rows look it up. What lies on one is local, and the rest is global.

    The local part falls into `size` units that share no factor: the elements of `over`, each with its rows, or
    whole sequences if a chain runs along it.
    """

    def __init__(self, graph: FactorGraph, over: Any) -> None:
        if not isinstance(graph, FactorGraph):
            raise ModelError(f"inference needs a FactorGraph, and was given {type(graph).__name__}.")
        name = getattr(over, "name", over)
        if not isinstance(name, str) or not isinstance(graph.nodes.get(name), Plate):
            plates = [key for key, node in graph.nodes.items() if isinstance(node, Plate)]
            raise ModelError(f"over must name the plate to split, one of {plates[:20]}, and is {over!r}.")
        self.graph: FactorGraph = graph.copy()
        self.over: Plate = graph[name]
        self.plates: list[Plate] = [self.over]
        self.lookups: dict[Data, Plate] = {}  # an index, and the local plate that it looks up
        self.chained = any(node.steps and node.plates[-1] is self.over for node in graph.factors)
        for plate in self.plates:  # which grows as rows are found
            self._find_rows(plate)
        self.names = frozenset(plate.name for plate in self.plates)
        self.local = frozenset(key for key, node in graph.nodes.items() if self._is_local(node))
        self.arrays: list[Any] = [
            node
            for node in graph.nodes.values()
            if node.name in self.local and (isinstance(node, Data) or getattr(node, "observed", None) is not None)
        ]
        self.size = len(self.over.starts) - 1 if self.chained else self.over.size
        self._check()

    def refusal(self, name: str, reason: str) -> ModelError:
        return ModelError(f"{name!r}: the model cannot be split over {self.over.name!r}, because {reason}")

    @cached_property
    def parts(self) -> list[tuple[FactorNode, Expression]]:
        """Each expression inside each factor."""
        return [(node, part) for node in self.graph.factors for part in node.walk()]

    @cached_property
    def indices(self) -> list[tuple[Data, Plate]]:
        """Each use of `g.data` to look up a plate, local or global."""
        parts = (part for _, part in self.parts if isinstance(part, Indexed))
        pairs = (pair for part in parts for pair in zip(map(referent, part.children[1:]), part.used))
        return [(index, plate) for index, plate in pairs if isinstance(index, Data)]

    @cached_property
    def groups(self) -> dict[Plate, Data]:
        """The global plates with variables that the rows look up, largest first, each with an index into it."""
        learned = {plate for variable in self.graph.variables if not variable.complete for plate in variable.plates}
        pairs = sorted(self.indices, key=lambda pair: -pair[1].size)
        return {
            plate: index for index, plate in pairs if index.name in self.local and plate in learned - {*self.plates}
        }

    @cached_property
    def looked_up(self) -> set[str]:
        """The global plates that the rows choose from, by `g.data` or by an observed state."""
        parts = (part for _, part in self.parts if isinstance(part, Indexed))
        pairs = (pair for part in parts for pair in zip(map(referent, part.children[1:]), part.used))
        return {plate.name for index, plate in pairs if any(index is x for x in self.arrays)} - self.names

    def _find_rows(self, plate: Plate) -> None:
        for node, part in self.parts:
            if isinstance(part, PlateSum) and part.over is plate:
                raise self.refusal(node.name, f"this factor sums over {plate.name!r}. Split over another plate.")
            if not isinstance(part, Indexed) or plate not in part.used:
                continue
            index = referent(part.children[1 + part.used.index(plate)])
            if isinstance(index, Previous):
                continue
            if not isinstance(index, Data) or len(index.plates) != 1 or index.shape:
                raise self.refusal(
                    node.name,
                    f"{part} chooses among the elements of {plate.name!r} by something other than g.data with "
                    "one label for each row. Split over the plate that holds the observations.",
                )
            if self.lookups.setdefault(index, plate) is not plate or index.plates[0] is plate:
                raise self._linked(node)
            if index.plates[0] not in self.plates:
                self.plates.append(index.plates[0])

    def _linked(self, node: FactorNode) -> ModelError:
        return self.refusal(
            node.name,
            "this factor links two of its elements. Split over a plate whose elements share no factor, "
            "such as the plate of the links.",
        )

    def _is_local(self, node: Any) -> bool:
        if isinstance(node, Plate):
            return node in self.plates
        own = [plate.name for plate in node.plates if plate in self.plates]
        if len(own) > 1:
            raise self.refusal(node.name, f"it lies on both {own[0]!r} and {own[1]!r}, which links their elements.")
        return bool(own)

    def _check(self) -> None:
        graph = self.graph
        if not any(node.name in self.local for node in graph.factors):
            raise self.refusal(self.over.name, "no factor lies on that plate or looks it up.")
        for index, plate in list(self.lookups.items())[1:]:
            if not np.array_equal(
                np.asarray(self._units(plate))[index.codes(plate)], np.asarray(self._units(index.plates[0]))
            ):
                raise self._linked(next(node for node in graph.factors if index in node.inputs))
        for node in graph.factors:
            if node.steps == "later" and (along := node.plates[-1]) in self.plates[1:]:
                units = np.asarray(self._units(along))
                if (units != units[along.previous]).any():
                    raise self._linked(node)
        for members in (group.variables for group in graph.groups.declared().joints):
            homes = {tuple(plate for plate in member.plates if plate in self.plates) for member in members}
            if len(homes) > 1:
                raise self.refusal(
                    f"joint({', '.join(member.name for member in members)})",
                    "this one q spans more than one of its elements' variables. Drop the joint, or split over "
                    "a plate that none of them lies on, such as the rows.",
                )

    def require_units(self) -> None:
        if self.chained and self.size < 2:
            chain = next(node for node in self.graph.factors if node.steps == "later" and node.plates[-1] is self.over)
            raise self.refusal(
                chain.name,
                "this chain links all its elements. Give the plate lengths= if it is several sequences; "
                "to filter along one sequence, use vmp.Stream.",
            )
        if not self.size:
            raise self.refusal(self.over.name, "it has no elements.")

    # Units and their rows

    def _units(self, plate: Plate) -> np.ndarray:
        """The unit of each element of a local plate."""
        if plate is self.over:
            return np.repeat(np.arange(self.size), np.diff(plate.starts)) if self.chained else np.arange(self.size)
        index, target = next((index, target) for index, target in self.lookups.items() if index.plates[0] is plate)
        codes = _codes(index, target)
        return codes if target is self.over and not self.chained else np.asarray(self._units(target))[codes]

    @cached_property
    def _members(self) -> dict[Plate, tuple[np.ndarray, np.ndarray | None]]:
        """Where each unit's elements start, once a plate is sorted by unit; and that order, unless it is sorted."""
        members: dict[Plate, Any] = {self.over: (self.over.starts, None)} if self.chained else {}
        for plate in self.plates[1:]:
            units = self._units(plate)
            is_sorted, sizes = computed((units[1:] >= units[:-1]).all(), np.bincount(units, minlength=self.size))
            order = None if is_sorted else np.argsort(np.asarray(units), kind="stable")
            members[plate] = np.concatenate([[0], np.cumsum(sizes)]), order
        return members

    def rows(self, units: Any) -> dict[Plate, Any]:
        """Each local plate's elements in the units. Both are slices or increasing positions."""
        rows = {self.over: units}
        for plate, (offsets, order) in self._members.items():
            whole_run = isinstance(units, slice)
            own = slice(offsets[units.start], offsets[units.stop]) if whole_run else ranges(offsets, units)[0]
            rows[plate] = own if order is None else np.sort(order[own])
        return rows

    def even(self, parts: int) -> list[slice]:
        """At most `parts` runs of units, with about equal numbers of rows."""
        if not self._members:
            ends = np.arange(parts + 1) * self.size // parts
        else:
            work = np.arange(self.size + 1) + sum(offsets for offsets, _ in self._members.values())
            ends = np.searchsorted(work, np.arange(parts + 1) * work[-1] // parts)
        return [slice(int(start), int(stop)) for start, stop in zip(ends, ends[1:]) if stop > start]

    @property
    def elements(self) -> int:
        """Of all the local plates."""
        return sum(plate.size for plate in self.plates)

    @cached_property
    def is_regular(self) -> bool:
        """Whether any two pieces with as many units have like plates and dense arrays, once they are padded."""
        sequences = [self.over] * self.chained
        plain = all(x.counts is None and (x.lengths is None or x in sequences) for x in self.plates)
        dense = not any(map(sparse.issparse, self.sources.values()))
        even = self.paddable.issuperset(self.uneven)
        return plain and dense and even and not self.labelled

    @cached_property
    def uneven(self) -> list[Plate]:
        """The plates of which some units have more elements than others."""
        return [plate for plate, (offsets, _) in self._members.items() if np.ptp(np.diff(offsets))]

    def is_leaf(self, x: Any) -> bool:
        """Whether a node is a local, observed number that no other factor reads."""
        return x in self.sources and not x.shape and all(node.out is x for node in self.graph.factors_of(x))

    @cached_property
    def paddable(self) -> set[Plate]:
        """The plates where a row of gaps changes nothing: all its variables are leaves."""
        graph, is_leaf = self.graph, self.is_leaf
        others: list[Any] = [
            *(x for x in graph.variables if not is_leaf(x)),
            *(x for x in graph.factors if not is_leaf(x.out)),
        ]
        taken = {*(plate for x in others for plate in x.plates), *self.lookups.values()}
        return {x for x in self.plates if x not in taken and x.lengths is None}

    @property
    def fewest(self) -> int:
        """The elements that a first fit needs, if there are `groups`: a user's one rating shows nothing of a taste."""
        return _VISITS * max((plate.size for plate in self.groups), default=0)

    @cached_property
    def entries(self) -> int:
        """How many numbers the local arrays store."""
        return sum(int(self.sources[node].size) for node in self.arrays)

    # Cutting

    @cached_property
    def sources(self) -> dict[Data | Variable, Any]:
        """The local arrays, in a form that can be cut."""
        sources: Any = {node: node.values if isinstance(node, Data) else node.observed for node in self.arrays}
        return {node: values.tocsr() if sparse.issparse(values) else values for node, values in sources.items()}

    @cached_property
    def labelled(self) -> set[Plate]:
        """The plates whose pieces keep their labels, because an index into them is also read in another way."""
        uses = Counter(part for _, part in self.parts if isinstance(part, Data))
        uses.subtract(index for index, plate in self.indices if plate in self.plates)
        return {plate for index, plate in self.lookups.items() if uses[index]}

    def home(self, node: Data | Variable) -> tuple[int, Plate]:
        """A local node's local plate, and its place among the node's plates."""
        return next((axis, plate) for axis, plate in enumerate(node.plates) if plate in self.plates)

    def piece(self, units: Any) -> Piece:
        """The data of some units. A Dask array stays lazy."""
        rows = self.rows(units)
        piece: Piece = {plate.name: self._plate(plate, own) for plate, own in rows.items()}
        for node in self.arrays:
            axis, plate = self.home(node)
            if (target := self.lookups.get(node)) is not None and target not in self.labelled:
                codes, kept = _codes(node, target)[rows[plate]], rows[target]
                piece[node.name] = codes - kept.start if isinstance(kept, slice) else kept.searchsorted(codes)
                continue
            values = cut(self.sources[node], axis, rows[plate])
            if isinstance(node, Variable) and node.missing is not None:
                values = np.where(cut(node.missing, axis, rows[plate]), np.nan, values)
            piece[node.name] = values
        return piece

    def _plate(self, plate: Plate, rows: Any) -> Plate:
        size = int(rows.stop - rows.start) if isinstance(rows, slice) else len(rows)
        lengths = None
        if plate.lengths is not None:
            positions = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
            lengths = np.unique(np.searchsorted(plate.starts, positions, "right"), return_counts=True)[1]
        counts = None if plate.counts is None else plate.counts[rows]
        return Plate(plate.index[rows] if plate in self.labelled else size, counts, lengths)

    def subgraph(self, units: Any) -> FactorGraph:
        """The same model on some units."""
        return on_piece(self.graph, self.piece(units))

    def sample(self, size: int, rng: np.random.Generator, runs: int = 0) -> Any:
        """Up to `size` distinct units, at a cost that follows their number; or as many in some `runs` of neighbours."""
        if runs := min(runs, size):
            stretch, length = self.size // runs, size // runs
            starts = stretch * np.arange(runs) + rng.integers(stretch - length + 1, size=runs)
            return (starts[:, None] + np.arange(length)).ravel()
        return slice(0, self.size) if size >= self.size else np.sort(rng.choice(self.size, size, False, shuffle=False))


def on_piece(graph: FactorGraph, piece: Piece) -> FactorGraph:
    with about("a piece of the data"):
        own = Rebound(graph, loaded(piece)).graph
    own.rules = graph.rules
    return own


def _codes(index: Data, target: Plate) -> Any:
    """An index's positions in a plate, which are lazy if it is."""
    if not is_dask(index.values):
        return index.codes(target)
    name, key = index.name, f"codes-{uuid4().hex}"  # Dask complains of a shared task that is fused in two ways
    return index.values.map_blocks(lambda x: Data(name, x, ()).codes(target), name=key, meta=np.zeros(0, np.int32))


def appended(early: Piece, split: Split) -> Piece:
    """The piece `early`, and then all of `split`."""
    later, both = split.piece(slice(0, split.size)), dict[str, Any]()
    for plate in split.plates:
        parts = [x for x in (early[plate.name], later[plate.name]) if x.size]
        counts = [np.ones(x.size) if x.counts is None else x.counts for x in parts]
        counted, parted = (any(getattr(x, name) is not None for x in parts) for name in ("counts", "lengths"))
        lengths = np.concatenate([np.diff(x.starts) for x in parts]) if parted else None
        both[plate.name] = Plate(sum(x.size for x in parts), np.concatenate(counts) if counted else None, lengths)
    for node in split.arrays:
        axis, values = split.home(node)[0], [early[node.name], later[node.name]]
        if node in split.lookups:
            values[1] = values[1] + early[split.lookups[node].name].size
        if any(map(sparse.issparse, values)):
            both[node.name] = (sparse.vstack, sparse.hstack)[axis](list(map(sparse.csr_array, values)))
        else:
            both[node.name] = np.concatenate(values, axis)
    return both
