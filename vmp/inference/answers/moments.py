"""The exact mean and spread of sums and products of Gaussian variables, by the engine's own contractions."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from ...engine.program import Program
from ...families.base import Belief
from ...families.gaussian import GaussianBelief
from ...families.student import CorrelatedStudent, Student
from ...graph.axes import Axes, Axis, aligned, looked_up_from
from ...graph.expand import Expander
from ...graph.expectation import expected
from ...graph.expressions import Apply, Expression, Product
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import Variable, sizes
from ...graph.plates import Plate
from ...graph.polynomial import Moment, Polynomial, Table, Term
from ...graph.validate import is_unknown
from .conditional import conditional, value_of
from .scene import Scene

_DENSE = 2**24  # entries of the largest covariance between two variables that is worth forming


class Moments(NamedTuple):
    """Each starts with the plates. `scaled` is the further spread that shrinks with a joint precision."""

    mean: np.ndarray
    spread: np.ndarray
    scaled: np.ndarray | None


def independent_law(scene: Scene, variable: Variable) -> Any:
    """The variable's own law; or its prior, if that depends on nothing uncertain; or None."""
    law = scene.law(variable)
    if law is None and variable.observed is None:
        densities = scene.densities(variable)
        if len(densities) == 1 and not scene.ancestry(scene.parents(variable)):
            law = conditional(densities[0], {})
            law = law.map(lambda array: np.asarray(array[0])) if isinstance(law, Belief) else None
    return law if isinstance(law, Belief | Student) else None


def gaussian_moments(
    scene: Scene, expression: Expression, plates: tuple[Plate, ...], full: bool = False, precision: Any = None
) -> Moments | None:
    """Variances, or `full` covariances. Only `precision` may be joint with a Gaussian of the expression."""
    parts = [part for part in expression.walk() if is_unknown(part)]
    laws = {part: independent_law(scene, part) for part in parts if isinstance(part, Variable)}
    if any(isinstance(part, Apply) for part in parts) or (full and parts and not expression.shape):
        return None
    for variable, law in laws.items():
        joint = isinstance(law, Student) and precision in scene.holder(variable).site(variable).variables  # type: ignore
        if not (joint or isinstance(law, GaussianBelief)):
            return None
    means = {x: np.broadcast_to(law.mean, sizes(x.plates) + x.shape) for x, law in laws.items()}
    mean = value_of(expression, plates, {variable: array[None] for variable, array in means.items()})[0]
    if not laws:
        return Moments(mean, np.zeros((1,) * len(plates)), None)
    square = Product((expression, expression), ((0,), (1,)), (0, 1)) if full else expression * expression
    own = tuple(map(Axis, square.shape))
    # About the means, the terms that are left are those of the spread: nothing has to cancel.
    terms = expected(Expander(origins=means).expand(square, {plate: plate for plate in plates}, own), {})
    groups: dict[bool, Polynomial] = {False: [], True: []}
    for term in terms:
        if (tables := _covariances(scene, term, laws, plates)) is None:
            return None
        if tables:
            scaled = any(isinstance(laws[moment.variable], Student) for moment in term.moments())
            rest = (atom for atom in term.atoms if not isinstance(atom, Moment))
            groups[scaled].append(Term(term.coefficient, (*rest, *tables)))
    spread, scaled_spread = (contracted(groups[scaled], plates + own) for scaled in (False, True))
    return Moments(mean, spread, scaled_spread if groups[True] else None)


def contracted(polynomial: Polynomial, keep: Axes) -> np.ndarray:
    """The value of known terms, with the axes `keep`: of length 1 where it does not vary."""
    program = Program(FactorGraph(), {})
    tensor, axes = program.tensor(program.prepare(polynomial), keep)
    return aligned(np.asarray(tensor.get()), axes, keep)


def _covariances(scene: Scene, term: Term, laws: dict[Variable, Any], plates: Axes) -> list[Table] | None:
    """The tables for a term's central moments: none if it vanishes, and None if one cannot be had."""
    tables, singles = [], defaultdict[Any, list[Moment]](list)
    for moment in term.moments():
        if moment.statistic == "x":
            holder = scene.holder(moment.variable)
            singles[holder and holder.site(moment.variable)].append(moment)
        else:
            tables.append(_own_table(laws[moment.variable], moment, plates))
    for site, pair in singles.items():
        if len(pair) < 2 or not hasattr(site, "draw"):
            return []
    for site, pair in singles.items():
        axes = tuple(axis for moment in pair for axis in moment.axes)
        if len(pair) > 2 or not hasattr(site, "covariance") or math.prod(axis.size for axis in axes) > _DENSE:
            return None
        a, b = (moment.variable for moment in pair)
        holder = scene.holder(a)
        assert holder is not None
        if (a, b) not in holder.kept:
            holder.kept[a, b] = site.covariance(holder.belief(a), a, b)
        tables.append(Table(holder.kept[a, b], axes))
    return tables


def _own_table(law: Any, moment: Moment, plates: Axes) -> Table:
    """For a t, its scale in place of its spread."""
    family = law.family
    if moment.statistic == "square":
        values = law.scale**2 if isinstance(law, Student) else law.var
    elif isinstance(law, CorrelatedStudent):
        values = family.unflat(law.matrix, 2)
    elif isinstance(law, Student):
        values = family.unflat(family.flat(law.scale**2)[..., None] * np.eye(family.size), 2)
    else:
        values = law.cov
    values = np.asarray(values)
    # A covariance that the elements share stays one matrix.
    shared = [i for i, x in enumerate(moment.element) if values.shape[i] == 1 and set(looked_up_from([x])) <= {*plates}]
    axes = tuple(axis for i, axis in enumerate(moment.axes) if i not in shared)
    return Table(np.broadcast_to(values.squeeze(tuple(shared)), [axis.size for axis in axes]), axes)
