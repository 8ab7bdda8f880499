"""The terms of a function that cannot be multiplied out: one `Function` atom, whose inputs are polynomials.

A `depth` is taken just before the inputs are expanded. Axes deeper than it were made inside them, and are summed
there. Gates that are shallower stay open: the function is taken once for each of their states.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import ModelError
from ..expressions import Apply, Expression
from . import gamma_terms
from .axes import Axes, Axis, Chosen, Gate, Lookup, next_depth, unique
from .expectation import expected
from .polynomial import Function, Link, Polynomial, Rule, Term, alone, constant, product, squared
from .rules import Kernel, Reads, rule_of

Expand = Callable[[Expression, Axes], Polynomial]  # an expression's terms, given the axes of its value


@dataclass(eq=False, repr=False)
class OfMeans(Apply):
    """A function of its matrices' expectations, with `derivatives` by those of them that it sends messages to."""

    derivatives: tuple[Callable[..., np.ndarray] | None, ...] = ()


def of_means(function: OfMeans, expand: Expand, own: Axes) -> Polynomial:
    core, depth = own or tuple(map(Axis, function.children[0].shape)), next_depth()
    inputs = [expand(child, core) for child in function.children]
    return applied(Rule(function.function, function.derivatives, dear=True), inputs, depth, core, function.kept)


def applied(rule: Rule, inputs: list[Polynomial], depth: int, core: Axes = (), kept: int = 0) -> Polynomial:
    """`rule` of the inputs' expectations."""
    atoms = [atom for terms in inputs for term in terms for atom in term.atoms]
    if not core and not atoms:
        numbers: list[Any] = [np.float64(sum(term.coefficient for term in terms)) for terms in inputs]
        with np.errstate(all="ignore"):
            return constant(float(rule.value(*numbers)))
    used = [axis for atom in atoms for axis in atom.axes]
    batch = unique(axis for axis in _outer_axes(used, depth) if axis not in core)
    return alone(Function(rule, tuple(expected(terms, batch) for terms in inputs), batch, core, kept))


def of_known(function: Apply, expand: Expand, own: Axes) -> Polynomial:
    """A function of values that are known, once the open gates are."""
    cut, shape = len(own) - function.kept, function.children[0].shape
    batch, kept = own[:cut], own[cut:]
    if any(isinstance(axis, Chosen) for axis in kept):
        raise ModelError(f"a coordinate cannot be picked from {function}.")
    core = kept + tuple(map(Axis, shape[len(shape) - function.core + function.kept :]))
    depth = next_depth()
    inputs = [expand(child, batch + core) for child in function.children]
    if not all(is_pointwise(term, depth) for terms in inputs for term in terms):
        raise ModelError(
            f"the expectation of {function} has no closed form, so the factor is not conjugate. "
            "Use a single parent, or a product of parents and known values."
        )
    return applied(Rule(function.function), inputs, depth, core, function.kept)


def of_latent(function: Apply, kernel: Kernel, reads: tuple[Reads, ...], expand: Expand, own: Axes) -> Polynomial:
    """A function whose expectation `kernel` gives, from what it `reads` of each argument."""
    depth, inputs, kinds = next_depth(), list[Polynomial](), list[Reads]()
    core = tuple(map(Axis, function.children[0].shape * 2)) if function.core else ()
    for child, kind in zip(function.children, reads):
        terms = expand(child, own + core[:1])
        known, latent = parted(terms, is_settled, depth)
        if kind is Reads.VALUE and latent:
            raise ModelError(f"{child} must be known here: observed, or missing with no children.")
        kinds.append(Reads.VALUE if kind is Reads.GAMMA and not latent else kind)
        if kinds[-1] in (Reads.VALUE, Reads.MEAN):
            inputs.append(terms)
            continue
        if any(isinstance(atom, Function) for term in latent for atom in term.unknowns):
            raise ModelError(f"{child} must be made of sums and products alone, as it stands inside a link.")
        # Expanded again, so that the axes summed inside the two copies are distinct.
        _, copy = parted(expand(child, own + core[1:]), is_settled, depth)
        spread = gamma_terms.variance if kind is Reads.GAMMA else product if core else squared
        inputs += [known, latent, spread(latent, copy)]
    return applied(rule_of(kernel, tuple(kinds)), inputs, depth, core, len(core))


def _outer_axes(axes: Iterable[Axis], depth: int) -> Iterator[Axis]:
    """The open gates and the plain axes that these vary along, once all that is deeper than `depth` is summed."""
    for axis in axes:
        if isinstance(axis, Lookup) or axis.depth > depth:
            yield from _outer_axes(axis.source, depth)
        else:
            yield axis


def is_settled(term: Term, depth: int) -> bool:
    """Whether a term is known once the open gates are."""
    return term.known and not any(isinstance(axis, Gate) and axis.depth > depth for axis in term.axes)


def is_pointwise(term: Term, depth: int) -> bool:
    """Whether it is settled, and is not the entries of a sparse array."""
    return not term.atoms or (is_settled(term, depth) and not any(isinstance(atom, Link) for atom in term.atoms))


def parted(terms: Polynomial, test: Callable[[Term, int], bool], depth: int) -> tuple[Polynomial, Polynomial]:
    """The terms that pass the test, and the others."""
    parts: tuple[Polynomial, Polynomial] = [], []
    for term in terms:
        parts[not test(term, depth)].append(term)
    return parts
