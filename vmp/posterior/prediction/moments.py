"""The exact mean and spread of sums and products of variables, by the engine's own contractions."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...engine.program import Program
from ...families import Gaussian
from ...families.base import Belief
from ...families.categorical import Discrete
from ...families.gaussian import DiagonalGaussian, GaussianBelief
from ...families.student import CorrelatedStudent, Student
from ...graph.arrays import require_memory
from ...graph.axes import Axes, Axis, aligned, looked_up_from
from ...graph.expand import Expander
from ...graph.expectation import expected
from ...graph.expressions import Apply, Expression, Product
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import Variable, sizes
from ...graph.plates import Plate
from ...graph.polynomial import Moment, Polynomial, Table, Term
from ...graph.validate import is_unknown
from .conditional import known_law, value_of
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
            law = known_law(densities[0], {})
    return law if isinstance(law, Belief | Student) else None


def mean_of(law: Any, variable: Variable) -> np.ndarray:
    """(*plates, *shape)."""
    return np.broadcast_to(law.mean, sizes(variable.plates) + variable.shape)


def as_gaussians(scene: Scene, expression: Expression) -> Expression | None:
    """With a Gaussian of the same mean and variance in place of each continuous variable, if all have laws."""
    stand_ins: dict[Expression, Variable] = {}
    for part in expression.walk():
        if isinstance(part, Variable) and not part.complete and not isinstance(part.family, Discrete):
            if (law := independent_law(scene, part)) is None:
                return None
            stand_ins[part] = variable = Variable(f"moments of {part.name}", Gaussian(part.shape), part.plates)
            scene.laws[variable] = DiagonalGaussian(variable.family, law.mean, law.var)
    return expression.rewritten(stand_ins.get)


def gated_mean(
    scene: Scene, expression: Expression, plates: tuple[Plate, ...], gates: Mapping[Variable, np.ndarray]
) -> np.ndarray | None:
    """The mean (*plates, *shape) of one Gaussian that independent gates choose from. `gates` holds their probs."""
    own, terms = tuple(map(Axis, expression.shape)), []
    for term in expected(Expander().expand(expression, {plate: plate for plate in plates}, own)):
        moments = list(term.moments())
        for gate in (x for x in gates if sum(y.variable is x for y in moments) > 1):
            if not (holder := scene.holder(gate)) or holder.is_joint(gate):
                return None  # two of its elements are read, and they depend on each other
        values = [gates[x.variable] if x.variable in gates else scene.law(x.variable).mean for x in moments]
        terms.append(_with_tables(term, [_table(*pair, plates) for pair in zip(values, moments)]))
    return _contracted(terms, plates + own)


def _with_tables(term: Term, tables: list[Table]) -> Term:
    return Term(term.coefficient, (*(atom for atom in term.atoms if not isinstance(atom, Moment)), *tables))


def gaussian_moments(
    scene: Scene, expression: Expression, plates: tuple[Plate, ...], full: bool = False, precision: Any = None
) -> Moments | None:
    """Variances, or `full` covariances. Only `precision` may be joint with a Gaussian of the expression."""
    parts = [part for part in expression.walk() if is_unknown(part)]
    laws = {part: independent_law(scene, part) for part in parts if isinstance(part, Variable)}
    if any(isinstance(part, Apply) for part in parts) or (full and parts and not expression.shape):
        return None
    for variable, law in laws.items():
        joint = isinstance(law, Student) and precision is scene.model.groups.scales.get(variable)
        if not (joint or isinstance(law, GaussianBelief)):
            return None
    means = {x: mean_of(law, x) for x, law in laws.items()}
    mean = value_of(expression, plates, {variable: array[None] for variable, array in means.items()})[0]
    if not laws:
        return Moments(mean, np.zeros((1,) * len(plates)), None)
    square = Product((expression, expression), ((0,), (1,)), (0, 1)) if full else expression * expression
    own = tuple(map(Axis, square.shape))
    # About the means, the terms that are left are those of the spread: nothing has to cancel.
    terms = expected(Expander(origins=means).expand(square, {plate: plate for plate in plates}, own))
    groups: dict[bool, Polynomial] = {False: [], True: []}
    for term in terms:
        if (tables := _covariances(scene, term, laws, plates)) is None:
            return None
        if tables:
            scaled = any(isinstance(laws[moment.variable], Student) for moment in term.moments())
            groups[scaled].append(_with_tables(term, tables))
    spread, scaled_spread = (_contracted(groups[scaled], plates + own) for scaled in (False, True))
    return Moments(mean, spread, scaled_spread if groups[True] else None)


def _contracted(polynomial: Polynomial, keep: Axes) -> np.ndarray:
    """The value of known terms, with the axes `keep`: of length 1 where it does not vary."""
    program = Program(FactorGraph(), {})
    tensor, axes = program.tensor(program.prepare(polynomial), keep)
    require_memory(3 * math.prod(tensor.shape), "this answer")
    return aligned(np.asarray(tensor.get()), axes, keep)


def _covariances(scene: Scene, term: Term, laws: dict[Variable, Any], plates: Axes) -> list[Table] | None:
    """The tables for a term's central moments: none if it vanishes, and None if one cannot be had."""
    tables, singles = [], defaultdict[Any, list[Moment]](list)
    for moment in term.moments():
        if moment.statistic == "x":
            holder = scene.holder(moment.variable)
            singles[holder and holder.qfactor(moment.variable)].append(moment)
        else:
            tables += _spread(laws[moment.variable], moment, plates)
    for qfactor, pair in singles.items():
        if not (qfactor and qfactor.correlated) or len(pair) < 2:
            return []
    for qfactor, pair in singles.items():
        axes = tuple(axis for moment in pair for axis in moment.axes)
        if len(pair) > 2 or qfactor.time is not None or math.prod(axis.size for axis in axes) > _DENSE:
            return None
        a, b = (moment.variable for moment in pair)
        holder = scene.holder(a)
        assert holder is not None
        if (a, b) not in holder.kept:
            holder.kept[a, b] = qfactor.covariance(holder.belief(a), a, b)
        tables.append(Table(holder.kept[a, b], axes))
    return tables


def _spread(law: Any, moment: Moment, plates: Axes) -> list[Table]:
    """The variances or the covariance; for a t, its scale in their place. A diagonal matrix is never made."""
    family, variances = law.family, law.scale**2 if isinstance(law, Student) else law.var
    if moment.statistic == "square":
        return [_table(variances, moment, plates)]
    if type(law) in (DiagonalGaussian, Student):
        single = moment._replace(axes=moment.axes[: -len(family.shape)])
        return [_table(variances, single, plates), Table(family.unflat(np.eye(family.size), 2), moment.own)]
    return [_table(family.unflat(law.matrix, 2) if isinstance(law, CorrelatedStudent) else law.cov, moment, plates)]


def _table(values: np.ndarray, moment: Moment, plates: Axes) -> Table:
    """In place of a moment. What the elements share, such as one covariance, is held once."""
    values = np.asarray(values)
    shared = [i for i, x in enumerate(moment.element) if values.shape[i] == 1 and set(looked_up_from([x])) <= {*plates}]
    axes = tuple(axis for i, axis in enumerate(moment.axes) if i not in shared)
    return Table(np.broadcast_to(values.squeeze(tuple(shared)), [axis.size for axis in axes]), axes)
