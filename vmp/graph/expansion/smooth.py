"""A function of a few predictors, whose expectation is by quadrature under a Gaussian with their means and covariance.

A predictor is a sum of products, such as `X @ w` or `log(shape)`. So the log of a positive variable counts as Gaussian,
which is exact once the variable is known, and errs by about a nat over its Gamma shape before that.
"""

from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import combinations
from typing import Any

import numpy as np

from ...errors import ModelError
from ...families import Beta, Gaussian
from ...kernels.quadrature import smooth as kernel
from ...kernels.quadrature.smooth import Curve, Pair
from ..expressions import Expression, as_expression
from .axes import Axes, next_depth
from .nonlinear import Expand, applied, is_settled, parted
from .polynomial import Function, Polynomial, Rule, product
from .rules import Nonlinear


@dataclass(eq=False, repr=False)
class Smooth(Nonlinear):
    """Its `kernel` is a `Curve`. Its children are that curve's arguments, and then where it applies."""


def _masked(curve: Curve, *arrays: np.ndarray) -> np.ndarray:
    return np.where(arrays[-1] != 0, curve(*arrays[:-1]), 0.0)


@cache
def _function(curve: Curve) -> Any:
    return partial(_masked, curve)


def smooth(name: str, curve: Curve, *arguments: Any, where: Any = 1.0) -> Expression:
    """`curve(*arguments)` where the known `where` is 1, and 0 elsewhere."""
    return Smooth(tuple(map(as_expression, (*arguments, where))), name, _function(curve), kernel=curve)


def _evaluate(curve: Curve, latent: tuple[int, ...], pairs: tuple[Pair, ...], *inputs: np.ndarray) -> list[np.ndarray]:
    """The inputs are the latent parts' means, their products' means, and then the known part of every argument."""
    firsts, seconds = dict(zip(latent, inputs)), dict(zip(pairs, inputs[len(latent) :]))
    *arguments, where = inputs[len(latent) + len(pairs) :]
    means = [x + firsts[i] if i in firsts else x for i, x in enumerate(arguments[: curve.predictors])]
    cov = {(i, i): np.zeros(()) for i in latent} | {(i, j): x - firsts[i] * firsts[j] for (i, j), x in seconds.items()}
    value, gradient, hessian = kernel.expected(curve, means, cov, arguments[curve.predictors :], where)
    by_first, by_second = dict(zip(latent, gradient)), []
    for i, j in pairs:
        bend = hessian[latent.index(i), latent.index(j)]
        by_second.append(0.5 * bend if i == j else bend)
        for own, other in {(i, j), (j, i)}:
            by_first[own] = by_first[own] - bend * firsts[other]
    return [value, *by_first.values(), *by_second]


@cache
def _rule(curve: Curve, latent: tuple[int, ...], pairs: tuple[Pair, ...], arguments: int) -> Rule:
    count, evaluate = len(latent) + len(pairs), partial(_evaluate, curve, latent, pairs)
    return replace(Rule.together(evaluate, [True] * count + [False] * arguments, tuple(range(count))), rough=True)


def of_predictors(function: Smooth, expand: Expand, own: Axes) -> Polynomial:
    """A Beta variable's logs have no second moments, so they are read at their means: the curve is convex in them."""
    curve, depth = function.kernel, next_depth()
    known, latent, read = [], dict[int, Polynomial](), dict[int, set[Any]]()
    for position, child in enumerate(function.children):
        settled, rest = parted(expand(child, own), is_settled, depth)
        known.append(settled)
        if rest and position >= curve.predictors:
            raise ModelError(f"{child} must be known here: observed, or missing with no children.")
        if any(isinstance(atom, Function) for term in rest for atom in term.unknowns):
            raise ModelError(f"{child} must be made of sums and products alone, as it stands inside a link.")
        if rest:
            latent[position], variables = rest, {x.variable for term in rest for x in term.moments()}
            if not any(isinstance(x.family, Beta) for x in variables):  # q may join any two Gaussians
                read[position] = {Gaussian if isinstance(x.family, Gaussian) else x for x in variables}
    if not latent:
        return applied(Rule(function.function), known, depth)
    pairs = tuple([(i, i) for i in read] + [(i, j) for j, i in combinations(read, 2) if read[i] & read[j]])
    # Expanded again, so that the axes summed inside the two copies are distinct.
    copies = {i: parted(expand(function.children[i], own), is_settled, depth)[1] for i in read}
    inputs = [*latent.values(), *(product(latent[i], copies[j]) for i, j in pairs), *known]
    return applied(_rule(curve, tuple(latent), pairs, len(known)), inputs, depth)
