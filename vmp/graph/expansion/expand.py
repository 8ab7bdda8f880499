"""Expanding an expression into a polynomial in its variables' statistics."""

import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, partial, reduce
from typing import Any, cast

import numpy as np
from scipy import sparse

from ...errors import ModelError
from ...families.base import identity
from ...families.categorical import Discrete
from ...families.gamma import GEOMETRIC, Gamma
from ...families.powers import power_name
from ...kernels import links, special
from ...kernels.contraction.changing import Changing, current, derived
from ..expressions import Add, Apply, Choice, Constant, Expression, Opaque, Pick, PlateSum, Product, Row
from ..functions import as_power, exp, log, placed_scalars
from ..gaps import marginals_of
from ..nodes import Data, FactorNode, Named, Variable, sizes
from ..plates import Plate
from .axes import Axes, Axis, Chosen, Gate, Lookup, aligned, looked_up_from, next_depth, with_sources
from .expectation import expected
from .nonlinear import Expand, OfMeans, applied, is_pointwise, of_known, of_latent, of_means, parted
from .opaque import opaque_terms
from .polynomial import Function, Link, Moment, Polynomial, Rule, Table, Term, alone, constant, product, squared, summed
from .rules import Nonlinear, Reads
from .scaled import scaled
from .smooth import Smooth, of_predictors
from .totals import Summed

Scope = Mapping[Plate, Axis]
_KEPT = 2**14  # elements; a larger factor's terms may hold large copies of its data
_SUM = Rule(identity)
_LOG = Rule(special.log, (lambda values: 1 / np.maximum(values, 1e-290),))
_EXP = Rule(np.exp, (np.exp,))


class Expander:
    """Expands factors. `scope` says which axis each plate stands for; `own` are the axes of the value.

    `dropped` are variables whose missing entries have left the model. `scales` maps a Gaussian to the precision that
    it is joint with. A Gaussian in `origins` is expanded as origin + deviation, and its moments are the deviation's.
    `together` gives equal results for the variables that q keeps together.
    """

    def __init__(
        self,
        dropped: Collection[Variable] = (),
        scales: Mapping[Variable, Variable] | None = None,
        origins: Mapping[Variable, np.ndarray] | None = None,
        together: Callable[[Variable], Any] = id,
    ) -> None:
        self.dropped, self.scales, self.origins = dropped, scales or {}, origins or {}
        self._together = together
        self._gathered: dict[tuple[int, Axes], tuple[np.ndarray, Table]] = {}
        self._followed: dict[tuple[Any, ...], Any] = {}
        self._sparse: Any = None  # the factor's variable, if its values stay sparse
        self._geometric = False  # while set, a latent rate stands for exp(E[log rate]); see `_xlog`

    def factor(self, node: FactorNode, childless: bool) -> Polynomial:
        """The expected log of a factor at one element of its plates.

        If its variable is `childless`, a mask removes what is wholly missing. Adding a factor, choosing q and each
        compilation all ask for the same terms, so a factor keeps them, unless they hold large copies of its data.
        """
        if any(x in self.origins or getattr(x, "changing", None) for x in node.leaves):
            return self._about(node)._factor(node, childless)[0]
        gaps = [x in self.dropped for x in node.variables if x.missing is not None]
        key = (bool(gaps) and childless, *gaps, *map(self.scales.get, node.variables))
        if (terms := node.expansions.get(key)) is None:
            is_small = math.prod(sizes(node.plates)) <= _KEPT
            expander = Expander(self.dropped, self.scales, together=self._together) if is_small else self
            terms, own = expander._factor(node, childless)
            if own and (is_small or _reads_only(terms, {id(x) for leaf in node.leaves for x in _arrays(leaf)})):
                node.expansions[key] = terms
        return list(terms)

    def _about(self, node: FactorNode) -> "Expander":
        """Without the part of an origin along which the density is flat, whose terms would only cancel."""
        if node.out is None or node.out not in self.origins:
            return self
        origin = self.origins[node.out]
        if (kept := cast(Any, node.factor).without_flat(origin)) is origin:
            return self
        origins = {**self.origins, node.out: kept}
        return Expander(self.dropped, self.scales, origins, self._together)

    def _factor(self, node: FactorNode, childless: bool) -> tuple[Polynomial, bool]:
        """The terms, and whether they can be kept. A black box's hold its draws, and depend on q."""
        density, scope = self._density(node), {plate: plate for plate in node.plates}
        self._sparse = node.out if _stays_sparse(node.out, density) else None
        if isinstance(density, Opaque):
            terms = opaque_terms(density, node.name, self._within(scope), self._is_latent, self._together)
            return scaled(terms, self.scales), False
        own = tuple(map(Axis, density.shape))
        terms = self.expand(density, scope, own)
        if childless and node.out is not None and node.out.missing is not None:
            axes = node.plates + own
            terms = product(terms, alone(Table(self._read(node.out, _present, len(axes)), axes)))
        return scaled(expected(summed(terms, own)), self.scales), True

    def _density(self, node: FactorNode) -> Expression:
        """Over the coordinates that are seen, if the others have left the model."""
        out = node.out
        if out is None or out not in self.dropped or (marginals := marginals_of(node)) is None:
            return node.log_density()
        is_partial = np.asarray(self._read(out, Variable.has_partial_values))
        return marginals.log_density(out, out.seen()) if is_partial else node.log_density()

    def expand(self, expression: Expression, scope: Scope, own: Axes) -> Polynomial:
        """The expression multiplied out, before any expectation is taken."""
        own = own if expression.shape else ()
        match expression:
            case Product():
                return self._product(expression, scope, own)
            case Constant():
                return self._table(expression.values, own)
            case Named():
                return self._node(expression, _axes(expression, scope, own))
            case Add():
                return [term for child in expression.children for term in self.expand(child, scope, own)]
            case Choice():
                return self.expand(*self._enter(expression, scope, own))
            case PlateSum():
                axis = Axis(expression.over.size)
                return summed(self.expand(expression.children[0], {**scope, expression.over: axis}, own), (axis,))
            case Summed():
                return expression.expanded(lambda *leaf: _collected(self.expand(*leaf), next_depth()))
            case OfMeans():
                return of_means(expression, self._within(scope), own)
            case Smooth() if self._reads_latent(expression):
                return of_predictors(expression, self._within(scope), own)
            case Nonlinear() if self._reads_latent(expression):
                return of_latent(expression, expression.kernel, expression.reads, self._within(scope), own)
            case Apply(name="exp") if self._reads_latent(expression):
                if self._geometric:
                    depth = next_depth()
                    return applied(_EXP, [self.expand(expression.children[0], scope, own)], depth)
                return of_latent(expression, links.exp, (Reads.GAUSSIAN,), self._within(scope), own)
            case Apply() if (found := as_power(expression)) and self._reads_positive(found[0]):
                return self._power(expression, *found, scope, own)
            case Apply(name="xlog"):
                return self._xlog(expression, scope, own)
            case Apply():
                return self._statistic(expression, scope, own)
        raise TypeError(f"not an expression: {expression!r}")

    def _within(self, scope: Scope) -> Expand:
        return lambda expression, own: self.expand(expression, scope, own)

    def _is_latent(self, node: Expression) -> bool:
        return isinstance(node, Variable) and not node.complete and node not in self.dropped

    def _reads_latent(self, expression: Expression) -> bool:
        return any(map(self._is_latent, expression.operands()))

    def _reads_positive(self, expression: Expression) -> bool:
        parts: list[Any] = expression.operands(whole_exponentials=True)
        return any(self._is_latent(part) and isinstance(part.family, Gamma) for part in parts)

    def _power(self, whole: Apply, base: Expression, power: float, scope: Scope, own: Axes) -> Polynomial:
        """A power goes inside products and indices, until it is a statistic of a positive variable."""
        if not power:
            return constant(1.0)
        if isinstance(base, Variable):
            if self._geometric:
                return self.expand(exp(power * log(base)), scope, own)
            return _moment(base, power_name(power), _axes(base, scope, own))
        if inner := (base.children[0], 1.0) if isinstance(base, Add) and not base.children[1:] else as_power(base):
            return self._power(whole, inner[0], inner[1] * power, scope, own)
        if isinstance(base, Choice):
            return self.expand(base.with_children(base.children[0] ** power, *base.children[1:]), scope, own)
        if isinstance(base, Product) and base.elementwise:
            return self.expand(base.with_children(*(child**power for child in base.children)), scope, own)
        if (placed := placed_scalars(base)) and np.all(sum(vector for vector, _ in placed)):
            terms = (scalar**power * np.power(x, power, where=x != 0, out=0 * x) for x, scalar in placed)
            return self.expand(Add(tuple(terms)), scope, own)
        return of_known(whole, self._within(scope), own)

    # Leaves

    def _read(self, node: Any, reader: Callable[..., Any], *options: Any) -> Any:
        """`reader(node, *options)`, as an array that follows the node if its values can change."""
        if node.changing is None:
            return reader(node, *options)
        if (key := (node, reader, *options)) not in self._followed:
            self._followed[key] = derived(reader, node.changing, *options)
        return self._followed[key]

    def _node(self, node: Any, axes: Axes) -> Polynomial:
        if node is self._sparse:
            return _entries(node.observed.data, node, axes)[0]
        if isinstance(node, Data) and node.is_sparse and (terms := self._design(node, axes)):
            return terms
        if not self._is_latent(node):
            return self._table(self._read(node, _numbers), axes)
        if isinstance(node.family, Discrete):
            return alone(Table(_numbered(node.family.states), (Gate(node, axes),)))
        if self._geometric and isinstance(node.family, Gamma):
            return alone(Moment(node, GEOMETRIC, axes))
        terms = _moment(node, "x", axes)
        if (origin := self.origins.get(node)) is not None:
            terms += self._table(origin, axes[len(axes) - origin.ndim :])
        return terms

    def _design(self, node: Data, axes: Axes) -> Polynomial:
        """Sparse data as a sparse table; nothing, if it is indexed other than by looking up its rows."""
        (rows, columns), matrix = axes, self._read(node, _matrix)
        if isinstance(rows, Lookup) and len(rows.source) == 1:
            if (key := (id(matrix), (rows,))) not in self._gathered:
                self._gathered[key] = matrix, Table(derived(operator.getitem, matrix, rows.table), rows.source)
            matrix, (rows,) = self._gathered[key][1]
        plain = rows is not columns and not any(isinstance(axis, Chosen) for axis in (rows, columns))
        return alone(Table(matrix, (rows, columns))) if plain else []

    def _statistic(self, function: Apply, scope: Scope, own: Axes) -> Polynomial:
        """A sufficient statistic of a latent variable, or a function of known values."""
        subject = function.children[0]
        if isinstance(subject, Variable):
            axes = _axes(subject, scope, own if subject.shape else ())
            if self._is_latent(subject) and not isinstance(subject.family, Discrete):
                terms = _moment(subject, function.name, axes)
                partly = function.name == "log" and subject.missing is not None
                if partly and (subject.changing or not subject.observed.all()):
                    # q floors the log of an observed zero, which must still rule out what it makes impossible.
                    terms += self._table(self._read(subject, _log_zeros), axes)
                return terms
            if subject is self._sparse and function.name == "log_factorial":
                return _entries(function.function(subject.observed.data), subject, axes)[0]
        return of_known(function, self._within(scope), own)

    def _table(self, values: Any, axes: Axes) -> Polynomial:
        table = self._gather(values, axes) if axes else Table(values, ())
        if isinstance(table.values, Changing):
            return alone(table)
        if not table.axes:
            return constant(float(table.values))
        return [] if 0 < values.size <= 4096 and not values.any() else alone(table)

    # Products

    def _product(self, expression: Product, scope: Scope, own: Axes) -> Polynomial:
        inner = {s: Axis(size) for s, size in expression.sizes.items() if s not in expression.out}
        axes, depth = inner | dict(zip(expression.out, own)), next_depth()
        factors = [
            self.expand(child, scope, tuple(map(axes.__getitem__, subscripts)))
            for child, subscripts in zip(expression.children, expression.subscripts)
        ]
        if sum(len(factor) > 1 or bool(factor and factor[0].atoms) for factor in factors) > 1:  # not just a rescaling
            factors = [_collected(factor, depth) if len(factor) > 1 else factor for factor in factors]
        children, subscripts = expression.children, expression.subscripts
        is_square = len(children) == 2 and children[0] is children[1] and subscripts[0] == subscripts[1]
        return summed(reduce(squared if is_square else product, factors), tuple(inner.values()))

    # Indices

    def _enter(self, expression: Choice, scope: Scope, own: Axes) -> tuple[Expression, Scope, Axes]:
        """What is indexed, with the axes that its indices choose along in place of its own."""
        chosen = tuple([self._choice(index, target, scope) for index, target in expression.indices])
        if isinstance(expression, Pick | Row):
            return expression.children[0], scope, own + chosen if isinstance(expression, Pick) else chosen + own
        return expression.children[0], {**scope, **dict(zip(expression.used, chosen))}, own

    def _choice(self, index: Any, target: Plate | int, scope: Scope) -> Axis:
        """The axis along which `index` chooses."""
        size = target.size if isinstance(target, Plate) else target
        own: Axes = ()
        while isinstance(index, Choice):
            index, scope, own = self._enter(index, scope, own)
        axes = _axes(index, scope, own)
        if self._is_latent(index):
            return Gate(index, axes)
        codes = self._read(index, _codes, target) if isinstance(index, Named) else index.codes(target)
        return Lookup(*self._gather(codes, axes), size)

    def _gather(self, values: Any, axes: Axes) -> Table:
        """A known array with its look-ups done."""
        if not any(isinstance(axis, Lookup) for axis in axes) and len(set(axes)) == len(axes):
            return Table(values, axes)
        if (id(values), axes) not in self._gathered:
            order = looked_up_from(axes)
            codes = (axis.table if isinstance(axis, Lookup) else np.arange(axis.size) for axis in axes)
            gathered = derived(partial(_gathered, axes, order), values, *codes)
            self._gathered[id(values), axes] = values, Table(gathered, order)
        return self._gathered[id(values), axes][1]

    # The log of a sum of rates

    def _xlog(self, expression: Apply, scope: Scope, own: Axes) -> Polynomial:
        counts: Any
        counts, rate = expression.children
        if not any(map(self._reads_latent, _sums(rate))):
            return self.expand(counts * log(rate), scope, own)
        parts: list[Any] = rate.operands(whole_exponentials=True)
        if any(self._is_latent(part) and not isinstance(part.family, Gamma) for part in parts):
            raise ModelError(f"the sum {rate} may hold only Gamma variables, exponentials and known values.")
        if self._is_latent(counts):
            raise ModelError("counts whose rate is a sum must be observed, or missing with no children.")
        if counts is self._sparse:  # the rate is then needed at the stored entries alone
            weights, at_entries = _entries(counts.observed.data, counts, _axes(counts, scope, own))
            own = tuple(at_entries[axis] for axis in own)
            scope = {plate: at_entries[axis] for plate, axis in scope.items()}
        else:
            weights = self.expand(counts, scope, own)
        # Splitting each count among the rate's terms in the best proportions gives
        # E[log sum of terms] >= log sum of exp(E[log term]), with no variable for the split.
        depth, self._geometric = next_depth(), True
        geometric, self._geometric = self.expand(rate, scope, own), False
        return product(weights, applied(_LOG, [geometric], depth))


def _arrays(leaf: Expression) -> list[Any]:
    """What a node or a constant holds anyway."""
    return [*vars(leaf).values(), *vars(leaf).get("_codes", {}).values()]


def _reads_only(terms: Polynomial, held: set[int]) -> bool:
    """Whether all their large arrays are among some, which are given by their ids."""
    for atom in (atom for term in terms for atom in term.atoms):
        if isinstance(atom, Function) and not all(_reads_only(inner, held) for inner in atom.inputs):
            return False
        arrays = [axis.table for axis in with_sources(atom.axes) if isinstance(axis, Lookup)]
        if any(id(x) not in held and x.size > _KEPT for x in [*arrays, *atom[: isinstance(atom, Table | Link)]]):
            return False
    return True


def _axes(leaf: Expression, scope: Scope, own: Axes) -> Axes:
    return tuple([scope[plate] for plate in leaf.plates]) + own


def _numbers(node: Any) -> np.ndarray:
    return node.numbers


def _matrix(node: Data) -> Any:
    return node.matrix


def _codes(node: Any, target: Plate | int) -> np.ndarray:
    return node.codes(target)


def _log_zeros(variable: Variable) -> np.ndarray:
    return np.where(variable.observed == 0, special.LOG_ZERO, 0.0)


def _present(variable: Variable, rank: int) -> np.ndarray:
    """Along the first `rank` axes, 0 where all of a value is missing and 1 elsewhere."""
    if (missing := variable.missing) is None:
        return np.ones(variable.observed.shape[:rank])
    return np.asarray(~missing.all(tuple(range(rank, missing.ndim))), dtype=float)


def _gathered(axes: Axes, order: Axes, values: np.ndarray, *codes: np.ndarray) -> np.ndarray:
    places = (aligned(own, looked_up_from((axis,)), order) for axis, own in zip(axes, codes))
    return np.asarray(values[tuple(places)])


def _moment(variable: Variable, statistic: str, axes: Axes) -> Polynomial:
    if not variable.family.has(statistic):
        what = "the value itself" if statistic == "x" else f"{statistic}({variable})"
        raise ModelError(
            f"it needs the expectation of {what}, and the {type(variable.family).__name__} variable "
            f"{variable.name!r} has only {', '.join(variable.family.statistics)}: the pair is not conjugate."
        )
    return alone(Moment(variable, statistic, axes))


@cache
def _numbered(states: int) -> np.ndarray:
    return np.arange(float(states))


def _collected(terms: Polynomial, depth: int) -> Polynomial:
    """Adds up the known terms before they are multiplied: x - origin is exact where x x - 2 x origin is not."""
    known, rest = parted(terms, lambda term, _: is_pointwise(term, depth) and not _is_near_design(term), depth)
    return terms if len(known) < 2 else applied(_SUM, [known], depth) + rest


def _is_near_design(term: Term) -> bool:
    """Whether it holds a sparse table, which centring would fill, with no column so far from zero as to need it."""
    for atom in term.atoms:
        if isinstance(atom, Table) and sparse.issparse(matrix := current(atom.values)):
            sums, squares = (np.bincount(matrix.indices, x) for x in (matrix.data, matrix.data**2))
            return bool((sums**2 <= 0.9999 * matrix.shape[0] * squares).all())
    return False


def _stays_sparse(out: Variable | None, density: Expression) -> bool:
    """Sparse counts stay so only where the density is linear in them."""
    if out is None or not sparse.issparse(out.observed):
        return False
    return not any(isinstance(part, Nonlinear) and out in part.operands() for part in density.walk())


def _entries(values: np.ndarray, variable: Variable, axes: Axes) -> tuple[Polynomial, dict[Axis, Axis]]:
    """A sparse array as a sum over its stored entries, and its axes as look-ups from those entries."""
    entry, pairs = Axis(len(values)), list(zip(variable.observed.coords, axes))
    terms = alone(Table(values, (entry,)), *(Link(codes, (entry, axis)) for codes, axis in pairs))
    return terms, {axis: Lookup(codes, (entry,), axis.size) for codes, axis in pairs}


def _sums(expression: Expression) -> Iterator[Expression]:
    """The outermost sums, other than those in an exponent."""
    if isinstance(expression, Add | PlateSum) or (isinstance(expression, Product) and not expression.elementwise):
        yield expression
    elif expression.exponent is None:
        for child in expression.children:
            yield from _sums(child)
