"""Finding the faults in a factor when it is added."""

from collections.abc import Iterator
from dataclasses import fields, replace

import numpy as np

from ..errors import ArgumentError, DataError, ModelError
from ..families import Family
from ..families.categorical import Discrete
from ..families.domains import POSITIVE, REAL
from .arrays import at, first, outside, show
from .evaluate import evaluate
from .expressions import Add, Constant, Expression, Indexed, Pick, PlateSum, Position, Previous, Product, referent
from .factor import Distribution, Port
from .nodes import Data, FactorNode, Variable
from .plates import Plate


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
    if isinstance(node.factor, Distribution) and node.out is not None:
        _check_family(node.factor.family, node.out)
    for name, argument in node.factor.arguments.items():
        domain = node.factor.ports[name].domain
        for part in argument.walk():
            if isinstance(part, Indexed | Pick):
                _check_indices(part)
        for part in known_parts(argument):
            if domain is REAL and all(map(_stays_finite, part.walk())):
                continue
            with np.errstate(all="ignore"):
                values = evaluate(part)[0]
            where = name if part is argument else f"{name}={argument}"
            if (bad := np.isnan(values) | (np.isinf(values) & (not domain.infinite))).any():
                raise ArgumentError(f"in {where}, {show(values[first(bad)])}{at(first(bad))} is not finite.")
            if fault := outside(domain if len(part.shape) >= domain.ndim else POSITIVE, values):
                raise ArgumentError(f"in {where}, {fault}.")
        for power in (part.exponent for part in argument.walk() if part.exponent is not None):
            for part in known_parts(power):
                if fault := outside(REAL, evaluate(part)[0]):
                    raise ArgumentError(f"in {name}={argument}, {fault}.")
    node.factor.check(node.out)


def _stays_finite(part: Expression) -> bool:
    """Whether a step is finite if its operands are. An overflow is left for the run to report."""
    if isinstance(part, Data):
        return part.finite
    if isinstance(part, Constant):
        return bool(np.isfinite(part.values).all())
    return isinstance(part, Variable | Add | Product | Indexed | Pick | PlateSum)


def is_unknown(expression: Expression) -> bool:
    return any(isinstance(part, Variable) and not part.complete for part in expression.walk())


def known_parts(expression: Expression) -> Iterator[Expression]:
    """The largest sub-expressions whose values are known."""
    if not is_unknown(expression):
        yield expression
    elif not isinstance(expression, Variable) and expression.exponent is None:
        for child in expression.children[:1] if isinstance(expression, Indexed | Pick) else expression.children:
            yield from known_parts(child)


def _check_parents(name: str, argument: Expression, port: Port) -> None:
    for parent in argument.operands(whole_exponentials=port.exponent is not None):
        if parent.exponent is not None and port.exponent is not None:
            _check_parents(f"the exponent in {name}", parent.exponent, port.exponent)
        if isinstance(parent, Variable) and not parent.complete:
            if not isinstance(parent.family, port.parents):
                raise ModelError(
                    f"{name} cannot be the {type(parent.family).__name__} variable {parent.name!r}. "
                    f"It takes {port.accepts}."
                )
            if not port.arithmetic and referent(argument) is not parent:
                raise ModelError(f"{name} cannot be the expression {argument}. It takes {port.accepts}.")
    if port.domain.ndim and any(isinstance(p, Pick) and is_unknown(p.children[1]) for p in argument.walk()):
        raise ModelError(f"in {name}, a latent variable picks a coordinate. Put the choices on a plate: v[z].")


def _check_indices(expression: Indexed | Pick) -> None:
    inner, *indices = expression.children
    targets: tuple[Plate | int, ...] = expression.used if isinstance(expression, Indexed) else (inner.shape[-1],)
    for target, index in zip(targets, indices):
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
        if isinstance(target, Plate) and target.counts is not None and is_unknown(inner):
            raise ModelError(
                f"{expression} picks one element of {target.name!r}, whose counts make each element several "
                "copies. Drop the counts and repeat the elements."
            )


def _check_family(family: Family, out: Variable) -> None:
    if family == out.family:
        matches = True
    elif isinstance(family, Discrete) and isinstance(out.family, Discrete):
        elementwise = family.shape == () and hasattr(type(family), "states")
        matches = family.states == out.family.states and (elementwise or family.shape == out.shape)
    elif family.shape == () and "shape" in [field.name for field in fields(family)]:  # type: ignore[arg-type]
        matches = replace(family, shape=out.shape) == out.family  # type: ignore[type-var]
    else:
        matches = False
    if not matches:
        raise ModelError(f"this is a density over {family}, and {out.name!r} is {out.family}.")
    if not out.complete and getattr(family, "trials", 0) is None and out.observed is None:
        raise DataError("a latent count needs one number for n. Observe it, or pass n as a number.")
