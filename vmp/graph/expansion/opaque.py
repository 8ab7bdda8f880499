"""The terms of a black box: one function of the moments of all its inputs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations, pairwise
from typing import Any

from ...errors import ModelError
from ...families import Beta, Dirichlet, Gamma, Gaussian
from ...families.categorical import Discrete
from ...kernels.black_box import inputs as kinds
from ...kernels.black_box.calls import Calls
from ...kernels.black_box.estimator import Estimator, Group, chosen_method
from ..expressions import Expression, Opaque, referent
from ..functions import log, log1m
from ..nodes import Variable
from ..plates import Plate
from .axes import Axes, Axis, Gate, coincide, looked_up_from, unique
from .expectation import expected
from .nonlinear import Expand
from .polynomial import Function, Layout, Moment, Polynomial, Rule, Term, alone, product

Test = Callable[[Expression], bool]
Together = Callable[[Variable], Any]


def calls_of(box: Opaque, name: str) -> Calls:
    orders = [tuple(map(box.plates.index, child.plates)) for child in box.children]
    discrete = [isinstance(getattr(referent(child), "family", None), Discrete) for child in box.children]
    folded = any(len(child.plates) > rank for child, rank in zip(box.children, box.ranks))
    return Calls(name, box.log_density, box.grad, tuple(plate.size for plate in box.plates), orders, discrete, folded)


def _fresh(expression: Expression) -> Axes:
    return tuple(map(Axis, expression.shape))


@dataclass
class _Reading:
    """The moments that q over some inputs is rebuilt from, each with its own axes. The first `known` are data."""

    kind: Any  # of `kinds`
    positions: tuple[int, ...]
    moments: list[tuple[Polynomial, Axes]]
    known: int = 0
    dimensions: int = 0
    states: int = 1


def _require_linear(child: Expression, terms: Polynomial) -> None:
    for term in terms:
        if any(isinstance(axis, Gate) for axis in term.axes):
            raise ModelError(
                f"the input {child} depends on a latent discrete variable. Pass that variable as an input of its "
                "own, and choose by it inside log_density."
            )
        if len(term.unknowns) > 1 or not all(isinstance(atom, Moment) for atom in term.unknowns):
            raise ModelError(f"the input {child} is not linear. Pass its parts, and combine them inside log_density.")


def _gaussians(children: dict[int, Expression], expand: Expand) -> _Reading:
    def split(child: Expression) -> tuple[Polynomial, Polynomial, Axes]:
        terms = expand(child, own := _fresh(child))
        _require_linear(child, terms)
        return [term for term in terms if term.known], [term for term in terms if not term.known], own

    parts, copies = ([split(child) for child in children.values()] for _ in range(2))
    moments = [(known, own) for known, _, own in parts] + [(latent, own) for _, latent, own in parts]
    moments += [(product(a, b), left + right) for _, a, left in parts for _, b, right in copies]
    dimensions = sum(math.prod(child.shape) for child in children.values())
    return _Reading(kinds.Gaussians, tuple(children), moments, len(children), dimensions)


def _single(position: int, child: Expression, expand: Expand) -> _Reading:
    """An input that is one variable of another family, perhaps looked up."""
    variable: Any = referent(child)
    own, size = _fresh(child), math.prod(child.shape)
    family = variable.family if isinstance(variable, Variable) else None
    if isinstance(family, Discrete):
        gate, state = expand(child, own)[0].atoms[0].axes[0], Axis(family.states)
        moments = [(alone(Moment(variable, "onehot", (*gate.source, state))), (*own, state))]
        reading = _Reading(kinds.States, (position,), moments, states=family.states**size)
    elif isinstance(family, Gamma | Beta) or (isinstance(family, Dirichlet) and child.shape):
        kind, statistics = {
            Gamma: (kinds.Gammas, (child, log(child))),
            Beta: (kinds.Betas, (log(child), log1m(child))),
            Dirichlet: (kinds.Simplex, (log(child),)),
        }[type(family)]
        moments = [(expand(statistic, own), own) for statistic in statistics]
        reading = _Reading(kind, (position,), moments, dimensions=size - (kind is kinds.Simplex))
    else:
        raise ModelError(
            f"the input {child} must be a linear expression of Gaussian variables, or one whole variable of another "
            "family. Pass its parts, and combine them inside log_density."
        )
    _require_linear(child, moments[0][0])
    return reading


def _readings(box: Opaque, expand: Expand, is_latent: Test, together: Together) -> Iterator[_Reading]:
    gaussians: dict[frozenset[Plate], dict[int, Expression]] = {}
    for position, child in enumerate(box.children):
        latent: list[Any] = [part for part in child.operands() if is_latent(part)]
        if not latent:
            _require_linear(child, terms := expand(child, own := _fresh(child)))
            yield _Reading(kinds.Known, (position,), [(terms, own)], 1)
        elif all(isinstance(part.family, Gaussian) for part in latent):
            gaussians.setdefault(frozenset(child.plates), {})[position] = child
        else:
            yield _single(position, child, expand)
    # Inputs that q keeps together are drawn together. Those on fewer plates go first, so that their draws are shared.
    nested = sorted(gaussians, key=len)
    parts: list[Any] = [[part for x in gaussians[plates].values() for part in x.operands()] for plates in nested]
    joined = [{together(part) for part in own if is_latent(part)} for own in parts]
    if any(a & b for a, b in combinations(joined, 2)) and all(a < b for a, b in pairwise(nested)):
        gaussians = {nested[-1]: {position: x for plates in nested for position, x in gaussians[plates].items()}}
    yield from (_gaussians(children, expand) for children in gaussians.values())


def _require_distinct(readings: list[_Reading]) -> None:
    singles = [reading.moments[0][0] for reading in readings if reading.kind not in (kinds.Known, kinds.Gaussians)]
    for a, b in combinations([moment for terms in singles for moment in terms[0].moments()], 2):
        order = looked_up_from(a.element + b.element)
        if a.variable is b.variable and coincide(zip(a.element, b.element), order).any():
            raise ModelError(f"two inputs can be the same element of {a.variable.name!r}. Pass it once.")


def opaque_terms(box: Opaque, name: str, expand: Expand, is_latent: Test, together: Together) -> Polynomial:
    """One element's share of the black box's expectation, which is taken over all its plates at once."""
    if counted := [plate.name for plate in box.plates if plate.counts is not None]:
        raise ModelError(f"a black box cannot lie on {counted[0]!r}, which has counts. Repeat its elements instead.")
    readings, calls = list(_readings(box, expand, is_latent, together)), calls_of(box, name)
    _require_distinct(readings)
    dimensions, states = sum(x.dimensions for x in readings), math.prod(x.states for x in readings)
    method = chosen_method(box.method, box.grad is not None, dimensions, states)
    if not math.prod(calls.plates):
        return []
    groups, polynomials, layouts, latent = [], [], [], []
    for number, reading in enumerate(readings):
        children = [box.children[position] for position in reading.positions]
        plates = tuple(plate for plate in box.plates if plate in children[-1].plates)
        *fewer, shape = (tuple(plate.size if plate in x.plates else 1 for plate in box.plates) for x in children)
        build = partial(reading.kind, shape, [child.shape for child in children])
        build = partial(build, within=[*fewer, shape]) if fewer else build
        groups.append(Group(build, len(reading.moments), reading.positions))
        for position, (polynomial, own) in enumerate(reading.moments):
            polynomials.append(expected(polynomial))
            layouts.append(Layout(plates + own, shape + tuple(axis.size for axis in own), number))
            latent.append(position >= reading.known)
    rule = Rule.together(Estimator(calls, groups, method), latent, tuple(range(len(latent))), estimate=True)
    core = unique(axis for layout in layouts for axis in layout.axes)
    return [Term(1 / math.prod(calls.plates), (Function(rule, tuple(polynomials), (), core, 0, tuple(layouts)),))]
