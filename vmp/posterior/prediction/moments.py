"""The exact mean and spread of sums and products of variables, by the engine's own contractions."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...engine.contractions import contract
from ...errors import ModelError
from ...families import Gaussian
from ...families.base import Belief, with_ndim
from ...families.categorical import Discrete
from ...families.gaussian import DiagonalGaussian, GaussianBelief
from ...families.student import CorrelatedStudent, Student
from ...graph.expansion.axes import Axes, Axis, looked_up_from
from ...graph.expansion.expand import Expander
from ...graph.expansion.expectation import expected
from ...graph.expansion.polynomial import Moment, Polynomial, Table, Term
from ...graph.expressions import Apply, Expression, Product, referent
from ...graph.nodes import Variable
from ...graph.plates import Plate
from ...graph.validate import is_unknown
from ...kernels.threads import split
from ..beliefs import Draws, entries
from .conditional import known_distribution, value_of
from .query import Query

_TILE = 2**22  # entries


class Moments(NamedTuple):
    """Each starts with the plates. `scaled` is the further spread that shrinks with a joint precision."""

    mean: np.ndarray
    spread: np.ndarray
    scaled: np.ndarray | None


def gaussian_of(family: Any, location: np.ndarray, spread: np.ndarray, full: bool) -> GaussianBelief:
    """`spread` holds variances, or `full` covariances."""
    return family.from_covariance(location, spread) if full else DiagonalGaussian(family, location, spread)


def independent_belief(query: Query, variable: Variable) -> Any:
    """The variable's own distribution; or its prior, if that depends on nothing uncertain; or None."""
    distribution = query.marginal(variable)
    if distribution is None and variable.observed is None:
        densities = query.densities(variable)
        if len(densities) == 1 and not query.ancestry(query.parents(variable)):
            distribution = known_distribution(densities[0], {})
    return distribution if isinstance(distribution, Belief | Student) else None


def mean_of(distribution: Any, variable: Variable) -> np.ndarray:
    """(*plates, *shape)."""
    return np.broadcast_to(distribution.mean, variable.full_shape)


def as_gaussians(query: Query, expression: Expression) -> Expression | None:
    """With a Gaussian of the same mean and variance in place of each continuous variable, if all have distributions."""
    stand_ins: dict[Expression, Variable] = {}
    for part in expression.walk():
        if isinstance(part, Variable) and not part.complete and not isinstance(part.family, Discrete):
            if (distribution := independent_belief(query, part)) is None:
                return None
            gaussian = DiagonalGaussian(Gaussian(part.shape), distribution.mean, distribution.var)
            stand_ins[part] = query.auxiliary(part, gaussian)
    return expression.rewritten(stand_ins.get)


def gated_mean(
    query: Query, expression: Expression, plates: tuple[Plate, ...], gates: Mapping[Variable, np.ndarray]
) -> np.ndarray | None:
    """The mean (*plates, *shape) of one Gaussian that independent gates choose from. `gates` holds their probs."""
    own, terms = tuple(map(Axis, expression.shape)), []
    for term in expected(Expander().expand(expression, {plate: plate for plate in plates}, own)):
        moments = list(term.moments())
        for gate in (x for x in gates if sum(y.variable is x for y in moments) > 1):
            if not (posterior := query.posterior_of(gate)) or posterior.is_joint(gate):
                return None  # two of its elements are read, and they depend on each other
        values = [gates[x.variable] if x.variable in gates else query.marginal(x.variable).mean for x in moments]
        terms.append(_with_tables(term, [_table(*pair, plates) for pair in zip(values, moments)]))
    return contract(terms, plates + own)


def _with_tables(term: Term, tables: list[Table]) -> Term:
    return Term(term.coefficient, (*(atom for atom in term.atoms if not isinstance(atom, Moment)), *tables))


def gaussian_moments(
    query: Query, expression: Expression, plates: tuple[Plate, ...], full: bool = False, precision: Any = None
) -> Moments | None:
    """Variances, or `full` covariances. Only `precision` may be joint with a Gaussian of the expression."""
    parts = [part for part in expression.walk() if is_unknown(part)]
    distributions = {x: independent_belief(query.uncorrected(), x) for x in parts if isinstance(x, Variable)}
    if any(isinstance(part, Apply) for part in parts) or (full and parts and not expression.shape):
        return None
    for variable, distribution in distributions.items():
        joint = isinstance(distribution, Student) and precision is query.model.groups.scales.get(variable)
        if not (joint or isinstance(distribution, GaussianBelief)):
            return None
    means = {x: mean_of(distribution, x) for x, distribution in distributions.items()}
    mean = value_of(expression, plates, {variable: array[None] for variable, array in means.items()})[0]
    if not distributions:
        return Moments(mean, np.zeros((1,) * len(plates)), None)
    square = Product((expression, expression), ((0,), (1,)), (0, 1)) if full else expression * expression
    own = tuple(map(Axis, square.shape))
    # About the means, the terms that are left are those of the spread: nothing has to cancel.
    try:
        terms = expected(Expander(origins=means).expand(square, {plate: plate for plate in plates}, own))
    except ModelError:  # a variable multiplies itself, or there are too many terms
        return None
    groups: dict[bool, Polynomial] = {False: [], True: []}
    for term in terms:
        if (tables := _covariances(query, term, distributions, plates)) is None:
            return None
        if tables:
            scaled = any(isinstance(distributions[moment.variable], Student) for moment in term.moments())
            groups[scaled].append(_with_tables(term, tables))
    spread, scaled_spread = (contract(groups[scaled], plates + own) for scaled in (False, True))
    if shifted := list(filter(query.is_corrected, means)):
        added, removed = (
            _spread_along(expression, plates, means, query.fit._corrections.directions(shifted, side), full)
            for side in ("added", "removed")
        )
        if not groups[True]:
            return Moments(mean, spread + added - removed if full else np.maximum(spread + added - removed, 0.0), None)
        df = min(np.min(x.df) for x in distributions.values() if isinstance(x, Student))
        scaled_spread = scaled_spread + (added - removed) * max(1 - 2 / df, 0.0)  # a t's variance exceeds its scale
    return Moments(mean, spread, scaled_spread if groups[True] else None)


def _spread_along(expression: Expression, plates: Any, means: Draws, directions: Draws, full: bool) -> Any:
    """The sum of squares of the expression's changes along some directions (rank, *plates, *value) of its variables."""
    rank, total = max(map(len, directions.values()), default=0), np.zeros(())
    for rows in split(rank, rank * max(map(entries, expression.walk())) // _TILE) if rank else ():
        moves = {x: directions[x][rows] if x in directions else np.zeros((1, *means[x].shape)) for x in means}
        above, below = (value_of(expression, plates, {x: means[x] + h * moves[x] for x in means}) for h in (0.5, -0.5))
        change = above - below
        total = total + np.einsum("r...i,r...j->...ij" if full else "r...,r...->...", change, change)
    return total


def _covariances(query: Query, term: Term, distributions: dict[Variable, Any], plates: Axes) -> list[Table] | None:
    """The tables for a term's central moments: none if it vanishes, and None if one cannot be had."""
    by_qfactor = defaultdict[Any, list[Moment]](list)
    for moment in term.moments():
        posterior = query.posterior_of(moment.variable)
        joint = posterior and posterior.is_joint(moment.variable) and posterior.qfactor(moment.variable)
        by_qfactor[joint or id(moment)].append(moment)
    if any(len(own) == 1 and own[0].statistic == "x" for own in by_qfactor.values()):
        return []
    tables: list[Any] = []
    for first, *others in by_qfactor.values():
        if not others:
            tables += _spread(distributions[first.variable], first, plates)
        elif len(others) == 1 and first.statistic == others[0].statistic == "x":
            posterior = query.posterior_of(first.variable)
            tables.append(posterior and posterior.covariance(first, others[0]))
        else:
            return None  # members of one joint multiply each other
    return None if any(table is None for table in tables) else tables


def _spread(distribution: Any, moment: Moment, plates: Axes) -> list[Table]:
    """The variances or the covariance; for a t, its scale in their place. A diagonal matrix is never made."""
    family, variances = (
        distribution.family,
        distribution.scale**2 if isinstance(distribution, Student) else distribution.var,
    )
    if moment.statistic == "square":
        return [_table(variances, moment, plates)]
    if type(distribution) in (DiagonalGaussian, Student):
        single = moment._replace(axes=moment.axes[: -len(family.shape)])
        return [_table(variances, single, plates), Table(family.unflat(np.eye(family.size), 2), moment.own)]
    return [
        _table(
            family.unflat(distribution.matrix, 2) if isinstance(distribution, CorrelatedStudent) else distribution.cov,
            moment,
            plates,
        )
    ]


def _table(values: np.ndarray, moment: Moment, plates: Axes) -> Table:
    """In place of a moment. What the elements share, such as one covariance, is held once."""
    values = np.asarray(values)
    shared = [i for i, x in enumerate(moment.element) if values.shape[i] == 1 and set(looked_up_from([x])) <= {*plates}]
    axes = tuple(axis for i, axis in enumerate(moment.axes) if i not in shared)
    return Table(np.broadcast_to(values.squeeze(tuple(shared)), [axis.size for axis in axes]), axes)


def scaled_variable(query: Query, argument: Expression) -> tuple[Expression, Any] | None:
    """Where an argument is known values times one variable: the reference to that variable, and its distribution."""
    while isinstance(argument, Product) and argument.elementwise:
        argument, *more = (child for child in argument.children if is_unknown(child))
        if more:
            return None
    source = referent(argument)
    distribution = independent_belief(query, source) if isinstance(source, Variable) else None
    return None if distribution is None else (argument, distribution)


def read_at(reference: Expression, array: np.ndarray, plates: tuple[Plate, ...], within: Any = None) -> np.ndarray:
    """`within`, or else the reference, with an array in place of its variable: (*plates, *shape)."""
    source: Any = referent(reference)
    full = np.broadcast_to(with_ndim(array, len(source.plates + source.shape)), source.full_shape)
    return value_of(reference if within is None else within, plates, {source: full[None]})[0]
