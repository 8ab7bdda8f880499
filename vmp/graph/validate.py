"""Finding the faults in a factor when it is added."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import ArgumentError, DataError, ModelError
from ..families import Family
from ..families.categorical import Discrete
from ..families.domains import NOT_NEGATIVE, POSITIVE, POSITIVE_DEFINITE, POSITIVE_SEMIDEFINITE, REAL, Domain
from .data.arrays import culprit, outside, require_memory
from .evaluate import evaluate
from .expressions import Add, Apply, Choice, Constant, Expression, Pick, PlateSum, Position, Previous, Product, referent
from .factor import Distribution
from .functions import as_power
from .nodes import Data, FactorNode, Variable
from .plates import Plate
from .port import Port


def check_structure(node: FactorNode) -> None:
    """The checks that depend on the factor's form, and not on its numbers."""
    for name, argument in node.factor.arguments.items():
        if unlisted := [plate.name for plate in argument.plates if plate not in node.plates]:
            raise ModelError(
                f"{name}={argument} lies on the plate {unlisted[0]!r}, which is not in plates=. "
                "List it there, or use it up with an index or vmp.sum."
            )
        _check_parents(name, argument, node.factor.ports[name])


def check_values(node: FactorNode) -> None:
    """The checks on its numbers and labels."""
    if isinstance(node.factor, Distribution) and node.out is not None:
        _check_density(node.factor.family, node.out)
    for name, argument in node.factor.arguments.items():
        domain, parts = node.factor.ports[name].domain, argument.walk()
        if node.steps and domain is POSITIVE_SEMIDEFINITE:  # a chain cannot be flat
            domain = POSITIVE_DEFINITE
        if node.steps and getattr(node.out, "observed", None) is None:
            domain = _in_a_latent_chain(node, name) or domain
        for part in parts:
            if isinstance(part, Choice):
                _check_indices(part)
            elif type(part) is Data and part.categorical and part in argument.operands():
                part.require_numbers()
        for power in (part.exponent for part in parts if part.exponent is not None):
            _check_known(name, argument, power, REAL)
        _check_known(name, argument, argument, domain)
    node.factor.check(node.out)


def _in_a_latent_chain(density: FactorNode, port: str) -> Domain | None:
    """The wider domain of a Gaussian's spread, since a chain's states may have no noise in some directions."""
    factor: Any = density.factor
    traits = factor.traits(factor.family if density.out is None else density.out.family)
    if traits.spread is None or traits.spread[0] != port:
        return None
    if traits.correlated:
        return POSITIVE_SEMIDEFINITE if traits.spread[1] == "cov" else None
    if not traits.univariate:  # its coordinates cannot be left out one by one
        return None
    return replace(POSITIVE, infinite=True) if traits.spread[1] == "precision" else NOT_NEGATIVE


def check_reading(expression: Expression) -> None:
    """The checks on an expression that is only read from a fit."""
    for part in (part for part in expression.walk() if isinstance(part, Choice)):
        _check_indices(part)
    for operand in (operand for operand in expression.operands() if isinstance(operand, Data)):
        operand.require_numbers()


def _check_known(name: str, argument: Expression, expression: Expression, domain: Domain) -> None:
    for part in known_parts(expression):
        finite = all(inner.finite for inner in part.walk()) if part.children else part.finite
        if finite and domain is REAL:
            continue
        fault, values = None, part.values if isinstance(part, Constant) else _quietly(part)
        if not finite and (bad := np.isnan(values) | (np.isinf(values) & (not domain.infinite))).any():
            fault = f"{culprit(values, bad)} is not finite"
        if fault := fault or outside(domain if len(part.shape) >= domain.ndim else POSITIVE, values):
            raise ArgumentError(f"in {name if part is argument else f'{name}={argument}'}, {fault}.")


def _quietly(expression: Expression) -> np.ndarray:
    with np.errstate(all="ignore"):
        return evaluate(expression)[0]


def is_unknown(expression: Expression) -> bool:
    """Whether it reads or indexes by a variable that is not wholly observed."""
    return not expression.complete if isinstance(expression, Variable) else any(map(is_unknown, expression.children))


def unknowns_in(*expressions: Expression) -> list[Variable]:
    """The variables that make them unknown, each once."""
    parts = (part for expression in expressions for part in expression.walk())
    return list(dict.fromkeys(part for part in parts if isinstance(part, Variable) and not part.complete))


def is_linear(expression: Expression, reads: Callable[[Expression], bool]) -> bool:
    """Whether it only adds, indexes and scales the parts for which `reads` holds."""
    children = [child for child in expression.children if reads(child)]
    if not children:
        return True
    allowed = isinstance(expression, Add | Choice | PlateSum) or (isinstance(expression, Product) and len(children) < 2)
    return allowed and all(is_linear(child, reads) for child in children)


def known_parts(expression: Expression) -> Iterator[Expression]:
    """The largest sub-expressions whose values are known."""
    if not is_unknown(expression):
        yield expression
    elif expression.exponent is None:
        is_power = isinstance(expression, Apply) and expression.name == "power"  # whose exponent may have any sign
        for child in expression.read[: 1 if is_power else None]:
            yield from known_parts(child)


def _check_parents(name: str, argument: Expression, port: Port) -> None:
    for parent in argument.operands(whole_exponentials=port.exponent is not None):
        if parent.exponent is not None and port.exponent is not None:
            _check_parents(f"the exponent in {name}", parent.exponent, port.exponent)
        if isinstance(parent, Variable) and not parent.complete:
            is_scale = isinstance(parent.family, port.scales) and not _stands_alone(parent, argument, port)
            if not (isinstance(parent.family, port.parents) or is_scale):
                raise ModelError(
                    f"{name} cannot be the {type(parent.family).__name__} variable {parent.name!r}. "
                    f"It takes {port.accepts}."
                )
            if not port.arithmetic and referent(argument) is not parent:
                raise ModelError(f"{name} cannot be the expression {argument}. It takes {port.accepts}.")
    if port.domain.ndim and any(isinstance(p, Pick) and is_unknown(p.children[1]) for p in argument.walk()):
        raise ModelError(f"in {name}, a latent variable picks a coordinate. Put the choices on a plate: v[z].")


def _stands_alone(scale: Variable, expression: Expression, port: Port) -> bool:
    """Whether it appears anywhere but in a product with a latent variable of the port's own families.

    One number may, since a fit can condition on it. Many would be kept apart from each other and from the Gaussians.
    """
    leaves = (leaf for child in expression.children if scale not in child.walk() for leaf in child.operands())
    own = (isinstance(x, Variable) and not x.complete and isinstance(x.family, port.parents) for x in leaves)
    if not scale.full_shape or (isinstance(expression, Product) and any(own)):
        return any(isinstance(x, Apply) and not as_power(x) and scale in x.walk() for x in expression.walk())
    return expression is scale or any(_stands_alone(scale, child, port) for child in expression.read)


def _check_indices(expression: Choice) -> None:
    for index, target in expression.indices:
        source, size = referent(index), len(target) if isinstance(target, Plate) else target
        if isinstance(source, Data):
            source.codes(target)
        elif isinstance(source, Variable) and isinstance(source.family, Discrete):
            if source.family.states != size:
                raise ModelError(
                    f"in {expression}, {source.name!r} has {source.family.states} states to choose among "
                    f"{size} elements. Make the two sizes equal."
                )
        elif not isinstance(source, Position | Previous):
            raise ModelError(
                f"{index} cannot be an index. An index is a Categorical or Bernoulli variable, or labels "
                "given through g.data."
            )
        if isinstance(target, Plate) and target.counts is not None and is_unknown(expression.children[0]):
            raise ModelError(
                f"{expression} picks one element of {target.name!r}, whose counts make each element several "
                "copies. Drop the counts and repeat the elements."
            )


def require_sound(family: Family) -> None:
    if not isinstance(family, Family):
        raise ModelError(f"{family!r} is not a family, such as vmp.families.Gaussian(shape=(3,)).")
    lengths = (*family.shape, getattr(family, "states", 1)) if isinstance(family.shape, tuple) else (None,)
    trials = getattr(family, "trials", None)
    if not (all(_is_whole(length, 1) for length in lengths) and (trials is None or _is_whole(trials, 0))):
        raise ModelError(f"in {family}, a size must be a whole number, 1 or more, and a shape a tuple of those.")
    require_memory(math.prod(family.shape) * getattr(family, "states", 1), "one value")


def _is_whole(number: Any, least: int) -> bool:
    return isinstance(number, int | np.integer) and int(number) >= least


def _check_density(family: Any, out: Variable) -> None:
    """A scalar density also serves each coordinate of an array."""
    if family is not out.family and family != out.family:
        if isinstance(family, Discrete) and isinstance(out.family, Discrete):
            elementwise = family.shape == () and hasattr(type(family), "states")
            matches = family.states == out.family.states and (elementwise or family.shape == out.shape)
        else:
            matches = vars(family).get("shape") == () and replace(family, shape=out.shape) == out.family
        if not matches:
            raise ModelError(f"this is a density over {family}, and {out.name!r} is {out.family}.")
    if out.observed is None and getattr(family, "trials", 0) is None:
        raise DataError("a latent count needs one number for n. Observe it, or pass n as a number.")
