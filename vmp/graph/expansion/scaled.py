"""A Gaussian that is joint with its own precision: the two enter a term as one statistic."""

from collections.abc import Mapping

from ...errors import ModelError
from ...families import Wishart
from ...families.scaled_gaussian import SCALED
from ..nodes import Variable
from .axes import Axes
from .polynomial import Moment, Polynomial, Term


def require_precision_of(gaussian: Variable, precision: Variable) -> None:
    """A Wishart serves one element of the Gaussian. A Gamma may be shared along plates, and over the value."""
    if isinstance(precision.family, Wishart):
        fits = precision.plates == gaussian.plates and precision.shape == gaussian.shape * 2
    else:
        common = tuple(plate for plate in gaussian.plates if plate in precision.plates)
        uncounted = all(plate.counts is None for plate in gaussian.plates if plate not in common)
        fits = common == precision.plates and uncounted and precision.shape in ((), gaussian.shape)
    if not fits:
        raise ModelError(f"{precision.name!r} does not have the plates and shape of a precision of {gaussian.name!r}.")


def scaled(polynomial: Polynomial, scales: Mapping[Variable, Variable]) -> Polynomial:
    """Merges each Gaussian that is joint with its precision into that precision, inside functions too."""
    if not scales:
        return polynomial
    return [_scaled(term.with_inputs(lambda inner: scaled(inner, scales)), scales) for term in polynomial]


def _scaled(term: Term, scales: Mapping[Variable, Variable]) -> Term:
    for i, atom in enumerate(term.atoms):
        if isinstance(atom, Moment) and atom.variable in scales and not atom.statistic.startswith(SCALED):
            scale = scales[atom.variable]
            element = tuple(atom.element[atom.variable.plates.index(plate)] for plate in scale.plates)
            for j, other in enumerate(term.atoms):
                if isinstance(other, Moment) and (other.variable, other.statistic) == (scale, "x"):
                    rest = term.without(i, j)
                    own = _scaled_axes(atom, other, rest) if other.element == element else None
                    if own is not None:
                        merged = Moment(atom.variable, SCALED + atom.statistic, atom.element + own)
                        return _scaled(rest.times(merged), scales)
            raise ModelError(
                f"{atom.variable.name!r} is joint with {scale.name!r}, so here too it must be a mean whose precision "
                f"is the same element of {scale.name!r}, or a known multiple. Change the factor, or drop the joint."
            )
    return term


def _scaled_axes(gaussian: Moment, scale: Moment, rest: Term) -> Axes | None:
    """The own axes of the merged statistic, or None if there is no such statistic."""
    if not isinstance(scale.variable.family, Wishart):
        return gaussian.own if scale.own in ((), gaussian.own) else None
    private = not set(gaussian.own) & set(rest.axes) and not any(axis.source for axis in gaussian.own)
    if gaussian.statistic == "square" or not private or not set(gaussian.own) <= set(scale.own):
        return None
    return tuple(axis for axis in scale.own if axis not in gaussian.own)
