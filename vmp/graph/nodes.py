"""The nodes of a factor graph: data, variables and factors."""

import math
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from scipy import sparse

from ..errors import DataError, about
from ..families import Bernoulli, Categorical, Family, Multinomial, Poisson
from ..families.base import Shape
from ..families.categorical import Discrete
from ..families.domains import COUNT, REAL
from ..kernels.contraction.changing import derived
from .data import arrays
from .data.arrays import as_array, as_numbers, at, first, frozen, show
from .data.labels import Labels
from .data.matching import onto
from .data.tables import Table, left_lazy, read, refuse_categories
from .expressions import Constant, Expression, Opaque
from .plates import Plate, Sealed

if TYPE_CHECKING:
    from .factor import Factor

SPARSE_RATIO = 4  # entries for each stored one; BLAS is quicker on a fuller table
_SMALL_DESIGN, _LARGE_DESIGN = 2**15, 2**18  # entries that repay loading Numba; and looking for the zeros too


def sizes(plates: tuple[Plate, ...]) -> Shape:
    return tuple([plate.size for plate in plates])


class Named(Sealed, Expression):
    """A node that can stand in an expression."""

    name: str
    unloaded = False  # whether its array is the caller's memory map or Dask array, neither copied nor converted
    changing: Any = None  # set on an engine's private copy, whose values may be replaced; see `engine/inputs.py`
    lineage: Any = None  # one object for all the versions of a node that edits have made
    owner: str | None = None  # the variable whose density added it
    columns: tuple[Any, ...] = ()  # the names of its value's coordinates, if they came from a table
    dims: tuple[Any, ...] = ()  # the names of the axes that its values came with; None for one that had no name
    indexes: tuple[tuple[Plate, Labels], ...] = ()  # those of its table, for plates that had none

    def __repr__(self) -> str:
        return self.name

    def _leave_unloaded(self, values: Any, check: Callable[[np.ndarray, tuple[Plate, ...]], Any]) -> None:
        """A memory map is checked now, a few rows at a time; a Dask array as its pieces are computed."""
        self.unloaded, step = True, max(1, 2**18 * len(values) // max(values.size, 1))
        for start in range(0, len(values), step) if isinstance(values, np.ndarray) else ():
            rows = np.asarray(values[start : start + step])
            with about(f"counting from row {start}") if start else nullcontext():
                check(rows, (Plate(len(rows)), *self.plates[1:]))

    def _read(self, values: Any) -> Table:
        """The values, with each labelled axis in the order of its plate."""
        unlabelled = len(self.plates) == 1 and self.plates[0].labels is None
        table = left_lazy(values) if unlabelled else None
        if not (table := read(values if table is None else table)).axes:
            return table
        table, self.indexes = onto(table, self.plates)
        self.dims = table.dims
        if table.ndim > len(self.plates) and (names := table.labels(-1)) is not None:
            self.columns = tuple(names.values.tolist())
        return table


class Data(Named):
    """A known input: numbers, or labels to look up by. `values` is (*plates, *shape), or a CSR matrix."""

    finite = False
    categorical: tuple[Any, ...] = ()  # as a `Table`'s
    is_setting = False  # whether it is part of the model, like a constant, and so stays in a file without the data

    def __init__(self, name: str, values: Any, plates: tuple[Plate, ...]) -> None:
        self.name, self.plates = name, plates
        table = self._read(values)
        if table.categorical:
            self.categorical = table.categorical
        values = table.values
        lazy = bool(plates) and arrays.is_unloaded(values)
        stays_sparse = bool(plates) and sparse.issparse(values) and values.ndim == 2
        array: Any = values if lazy else arrays.as_matrix(values) if stays_sparse else as_array(values)
        if array.shape[: len(plates)] != sizes(plates):
            raise DataError(
                f"it has shape {array.shape}, which must start with {sizes(plates)} "
                f"for the plates {[plate.name for plate in plates]}."
            )
        self.shape, self.values = array.shape[len(plates) :], array
        self._codes: dict[Plate | int, np.ndarray] = {}
        if lazy:
            self._leave_unloaded(array, lambda rows, own: Data(name, rows, own))
            return
        if stays_sparse:
            self.finite = arrays.all_finite(array.data)
            if not self.finite:
                (entry,), entries = first(~np.isfinite(array.data)), array.tocoo()
                position = (int(entries.row[entry]), int(entries.col[entry]))
                raise DataError(f"{show(array.data[entry])}{at(position)} is not finite. Correct it, or drop that row.")
            return
        kind = array.dtype.kind
        copied = np.asarray if table.is_private else {"f": as_numbers, "i": arrays.compact}.get(kind, np.array)
        self.values = frozen(copied(array))
        self.finite = kind in "biu" or (kind == "f" and arrays.all_finite(self.values))
        if not self.finite and (gaps := arrays.gaps(self.values)).any():
            raise DataError(
                f"the value{at(first(gaps))} is missing, and g.data must be complete. "
                "Drop that row, or make this an observed variable so that the gap is inferred."
            )
        if not self.finite and kind == "f":
            arrays.require_finite(np.maximum(self.values, 0.0))  # -inf passes: it is a log-table's zero

    @cached_property
    def numbers(self) -> np.ndarray:
        self.require_numbers()
        with about(self.name):
            if self.values.dtype == np.float64:
                return frozen(as_array(self.values)) if sparse.issparse(self.values) else self.values
            axes = (None,) * (self.values.ndim - 1) + (Labels.of(self.columns),) if self.columns else ()
            return frozen(as_numbers(Table(self.values, axes)))

    @cached_property
    def is_sparse(self) -> bool:
        """Whether products with it are quicker through its `matrix`. A dense table of indicators is sparse too."""
        values, size = self.values, math.prod(self.values.shape)
        if sparse.issparse(values):
            return size > max(_SMALL_DESIGN, SPARSE_RATIO * values.nnz)
        is_table = isinstance(values, np.ndarray) and len(self.plates) == len(self.shape) == 1 and not self.unloaded
        if not (is_table and self.finite and not self.changing and size > _LARGE_DESIGN):
            return False
        sample = values[:: max(len(values) // 256, 1)]
        return sample.size > 2 * SPARSE_RATIO * np.count_nonzero(sample)

    @cached_property
    def matrix(self) -> sparse.csr_array:
        if sparse.issparse(self.values):
            return self.values
        self.require_numbers()
        (height, width), places = self.values.shape, np.flatnonzero(self.values != 0)
        pointers = np.searchsorted(places, width * np.arange(height + 1))
        return sparse.csr_array((self.values.ravel()[places], places % width, pointers), (height, width), float)

    def require_numbers(self) -> None:
        if self.categorical:
            with about(self.name):
                refuse_categories(self.categorical)

    def codes(self, target: Plate | int) -> np.ndarray:
        """The values as positions in a plate, or along an axis of that length."""
        if target not in self._codes:
            plate = target if isinstance(target, Plate) else Plate(target, name="coordinates")
            with about(self.name):
                self._codes[target] = frozen(plate.locate(as_array(self.values), copy=False))
        return self._codes[target]

    def locate(self, target: Plate, codes: np.ndarray) -> None:
        """Takes its positions in a plate from a caller that has found them already."""
        self._codes[target] = frozen(codes.astype(np.int32))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_codes": {}}


class Variable(Named):
    """A random variable, with a `name`, a `family`, `plates` and the `shape` of one value.

    `observed` is None, or (*plates, *shape) with a valid stand-in at each missing entry, or a sparse
    COO array. It holds a Categorical's states as integers, and any other values as float64.
    `missing` is None, or marks the missing entries.
    """

    family: Family
    observed: Any
    missing: np.ndarray | None
    categories: Plate | None = None  # if set, its labels name the states, and new data gives those labels

    def __init__(
        self, name: str, family: Family, plates: tuple[Plate, ...], observed: Any = None, categories: Any = None
    ) -> None:
        """With `categories`, what is observed is their labels."""
        # Not by assignment, whose check for a seal is much of the time in a loop of thousands of nodes.
        vars(self).update(name=name, family=family, plates=plates, shape=family.shape, observed=None, missing=None)
        if categories is not None:
            self.categories = categories
        if observed is None:
            return
        table = self._read(observed)
        if not isinstance(family, Categorical | Bernoulli):
            table.require_numbers()
        observed = table.values if categories is None else categories.states(table.values)
        stays_sparse = sparse.issparse(observed) and isinstance(family, Poisson | Multinomial | Bernoulli)
        if stays_sparse and observed.ndim == 2 and not np.isnan(observed.tocoo().data).any():
            self._observe_sparse(observed)
        elif plates and arrays.is_unloaded(observed):
            self._require_shape(observed.shape)
            self._leave_unloaded(observed, lambda rows, own: Variable(name, family, own, rows))
            self.observed = observed  # its missing entries are found when it is read
        else:
            self._observe(as_array(observed))

    def by_position(self, table: Table) -> Table:
        """With positions in place of states that are given as text. Numbers stay as they are."""
        text = table.values.dtype.kind in "UO" and any(isinstance(x, str) for x in table.values.flat)
        return table.holding(self.categories.states(table.values)) if text and self.categories else table

    def in_state(self, state: Any) -> "Variable | None":
        """A quick way to the same variable, latent or in one named state. None for any other observation."""
        position = None
        if state is not None:
            if self.plates or self.categories is None or not isinstance(state, str):
                return None
            if (position := self.categories.shown.positions.get(state)) is None:
                return None
        return self.holding(None if position is None else np.array(position, np.int32))

    def holding(self, observed: np.ndarray | None) -> "Variable":
        """The same variable, latent or with complete values that it may keep, and does not check."""
        other = Variable.__new__(Variable)
        vars(other).update({key: value for key, value in vars(self).items() if key in _KEPT}, missing=None)
        vars(other)["observed"] = None if observed is None else frozen(observed)
        return other

    def _require_shape(self, shape: Shape) -> None:
        if shape != (needed := self.full_shape):
            raise DataError(
                f"observed has shape {shape}, and the plates {[plate.name for plate in self.plates]} with a "
                f"value of shape {self.shape} need {needed}. Nothing is broadcast: reshape the array, list "
                "its plates in plates=, and pass any argument that varies along a plate through g.data."
            )

    def _observe_sparse(self, observed: Any) -> None:
        self._require_shape(observed.shape)
        table = arrays.as_matrix(observed)
        table.eliminate_zeros()
        self.observed = entries = table.tocoo()
        frozen(entries.data)
        support = self.family.support if self.family.support.ndim == 0 else COUNT
        if (bad := ~(np.isfinite(entries.data) & support.contains(entries.data))).any():
            (entry,) = first(bad)
            position = (int(entries.row[entry]), int(entries.col[entry]))
            raise DataError(f"in observed, {show(entries.data[entry])}{at(position)} is not {support.description}.")

    def _observe(self, given: np.ndarray) -> None:
        self._require_shape(given.shape)
        states, support = type(self.family) is Categorical, self.family.support
        values = given if states and given.dtype.kind in "iu" else as_numbers(given)
        if not arrays.all_finite(values):
            arrays.require_finite(values, missing_allowed=True)
            self.missing = frozen(np.asarray(np.isnan(values)))
            own = tuple(range(-support.ndim, 0))
            if (partial := self.missing.any(own) & ~self.missing.all(own)).any():
                raise DataError(
                    f"the value{at(first(partial))} is partly missing, which a {type(self.family).__name__} "
                    "variable cannot be. Mark all of that value missing, or complete it."
                )
            np.copyto(values, self._stand_in(values), where=self.missing)
        if support is not REAL and (fault := arrays.outside(support, values)):
            raise DataError(f"in observed, {fault}.")
        self.observed = frozen(values.astype(np.int32, order="C") if states else values)

    def _stand_in(self, values: np.ndarray) -> np.ndarray:
        """For a real value, the mean of those seen, so that stand-ins do not strain the centring."""
        if self.family.support is not REAL:
            return self.family.example
        over = tuple(range(len(self.plates)))
        return np.nansum(values, over) / np.maximum((~np.isnan(values)).sum(over), 1)

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.family, Discrete)

    @property
    def complete(self) -> bool:
        """Whether every entry is observed."""
        return self.observed is not None and self.missing is None

    @cached_property
    def numbers(self) -> np.ndarray:
        """The observed values, dense and as float64."""
        return self.observed if self.unloaded else np.asarray(as_array(self.observed), dtype=np.float64)

    @property
    def with_gaps(self) -> np.ndarray:
        """The observed values, with NaN where missing."""
        return self.numbers if self.missing is None else np.where(self.missing, np.nan, self.numbers)

    def has_partial_values(self) -> bool:
        """Whether some value has both seen and missing coordinates."""
        if self.missing is None:
            return False
        own = tuple(range(len(self.plates), self.missing.ndim))
        return bool((self.missing.any(own) & ~self.missing.all(own)).any())

    def seen(self) -> Data:
        """1 at each observed entry and 0 at each gap. It follows the values, if they can change."""
        seen = _seen(self)
        seen.changing = self.changing and derived(_seen, self.changing)
        return seen

    @cached_property
    def _states(self) -> np.ndarray:
        return (self.numbers if sparse.issparse(self.observed) else self.observed).astype(np.int32, copy=False)

    def codes(self, target: Plate | int) -> np.ndarray:
        """An observed discrete variable's states, which index by position."""
        return self._states


_KEPT = {"name", "family", "plates", "shape", "categories", "columns", "dims"}


def _seen(variable: Variable) -> Any:
    seen = np.ones(variable.observed.shape) if variable.missing is None else ~variable.missing
    return Data(variable.name, seen, variable.plates)


@dataclass(init=False, eq=False, repr=False)
class FactorNode(Sealed):
    """A factor placed in a graph. `out` is the variable that it is a density of, if any.

    The two factors of a chain apply at the `steps` "first" and "later" of their last plate.
    Its `form` is all that it is, except for its first plate, its gaps, and which nodes and constants it reads.
    Those are its `leaves`, in an order that equal forms share.
    """

    name: str
    factor: "Factor"
    plates: tuple[Plate, ...]
    out: Variable | None = None
    steps: Literal["first", "later"] | None = None
    owner: str | None = None  # the variable whose density implied it

    def __init__(self, name: str, factor: "Factor", plates: Any, out: Any = None, steps: Any = None, owner: Any = None):
        vars(self).update(name=name, factor=factor, plates=plates, out=out, steps=steps, owner=owner)
        vars(self)["form"], leaves = self._form_and_leaves()
        variables = tuple([leaf for leaf in leaves if isinstance(leaf, Variable)])  # `out` is first
        self.leaves: tuple[Expression, ...] = leaves
        self.variables: tuple[Any, ...] = leaves if len(variables) == len(leaves) else variables

    @cached_property
    def form(self) -> tuple[Hashable, ...]:
        return self._form_and_leaves()[0]

    @cached_property
    def expansions(self) -> dict[Hashable, Any]:
        """Its terms, as `Expander.factor` keeps them."""
        return {}

    @cached_property
    def is_tabulated(self) -> bool:
        """Whether it is a known table over whole discrete variables."""
        return self.factor.tabulated(self.out) is not None

    def reading(self, old: Named, new: Any) -> "FactorNode":
        """The same factor with one node in the place of another."""
        other = FactorNode.__new__(FactorNode)
        vars(other).update(
            vars(self),
            factor=self.factor.rewritten({old: new}.get),
            out=new if self.out is old else self.out,
            leaves=tuple([new if leaf is old else leaf for leaf in self.leaves]),
            variables=tuple([new if variable is old else variable for variable in self.variables]),
        )
        for stale in ("form", "on_support", "expansions"):
            vars(other).pop(stale, None)
        return other

    def _form_and_leaves(self) -> tuple[tuple[Hashable, ...], tuple[Expression, ...]]:
        factor, own = self.factor, self.plates[:1]
        leaves: dict[Expression, int] = {} if self.out is None else {self.out: 0}
        form: list[Hashable] = [type(factor), *factor.arguments, *factor.options, self.steps, self.plates[1:]]
        for part in self.walk():
            if isinstance(part, (Named, Constant)):
                form.append(leaves.setdefault(part, len(leaves)))
            else:
                kind: Any = type(part)
                form += [kind, len(part.children), *[getattr(part, name) for name in _settings(kind)]]
        form.append(own and own[0].counts is None)
        for leaf in leaves:
            plates = (None, *leaf.plates[1:]) if own and leaf.plates[:1] == own else leaf.plates
            form += [type(leaf), leaf.shape, plates]
            if isinstance(leaf, Variable):
                form += [type(leaf.family), getattr(leaf.family, "states", 0), leaf.observed is None]
        return tuple(form), tuple(leaves)

    def walk(self) -> list[Expression]:
        """Its arguments, and every expression inside them."""
        return [part for argument in self.factor.arguments.values() for part in argument.walk()]

    @cached_property
    def mask(self) -> np.ndarray | None:
        """Along the last plate, 1 where the factor applies and 0 elsewhere; None if it applies everywhere."""
        if self.steps is None:
            return None
        starts = self.plates[-1].previous == np.arange(self.plates[-1].size)
        return (starts if self.steps == "first" else ~starts).astype(float)

    @property
    def inputs(self) -> tuple[Named, ...]:
        """The variables and data that its arguments read."""
        return tuple(dict.fromkeys(part for part in self.walk() if isinstance(part, Named)))

    @property
    def parents(self) -> tuple[Variable, ...]:
        """The variables among its `inputs`."""
        if self.steps == "later":  # which may read its own variable
            return tuple(node for node in self.inputs if isinstance(node, Variable))
        return self.variables[self.out is not None :]

    @property
    def unloaded(self) -> bool:
        """Whether it reads an array that is not in memory, so that its values are checked when that is read."""
        return any(isinstance(leaf, Named) and leaf.unloaded for leaf in self.leaves)

    @cached_property
    def on_support(self) -> Callable[..., Expression] | None:
        """As its factor's. Only a chain's densities may lack noise."""
        from .noiseless import on_support

        return on_support(self) if self.steps else None

    def log_density(self) -> Expression:
        """Summed over the plates and over the value's own axes, this is the factor's log."""
        value = () if self.out is None else (self.out,)
        density = (self.on_support or self.factor.log_density)(*value, **self.factor.arguments)
        return replace(density, on=self.plates) if isinstance(density, Opaque) else density

    def __reduce__(self) -> tuple[Any, ...]:
        return FactorNode, (self.name, self.factor, self.plates, self.out, self.steps, self.owner)

    def __repr__(self) -> str:
        return f"{self.name}: {self.factor}"


@cache
def _settings(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind) if field.name != "children")
