"""What the arguments of a factor may be."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import ModelError
from ..families import Family
from ..families.domains import Domain

if TYPE_CHECKING:
    from .factor import Factor


@dataclass(frozen=True)
class Port:
    """What one argument of a factor may be.

    Parameters
    ----------
    domain : Domain
        Where known values must lie.
    parents : tuple of Family classes
        The families that a latent variable in the argument may have. With none, it takes known values only.
    accepts : str
        The same in words, for error messages.
    arithmetic : bool
        Whether latent variables may stand in sums and products, and not only alone or indexed.
    exponent : Port, optional
        What may stand inside `vmp.exp`.
    scales : tuple of Family classes
        Further families, whose variables must be single numbers, or multiply a latent one of the `parents`.
    start : float, optional
        For an argument with no units, such as a shape: where a positive variable starts, if its prior allows that.

    Examples
    --------
    >>> from vmp import extend, families
    >>> rate = extend.Port(extend.domains.POSITIVE, (families.Gamma,), "a known rate or a Gamma variable")
    """

    domain: Domain
    parents: tuple[type[Family], ...] = ()
    accepts: str = "known values only"
    arithmetic: bool = False
    exponent: "Port | None" = None
    scales: tuple[type[Family], ...] = ()
    start: float | None = None


def exactly_one(factor: "Factor", **choices: Any) -> dict[str, Any]:
    """The one of several alternative arguments that was given.

    Parameters
    ----------
    factor : Factor
        Named in the `ModelError` that is raised unless exactly one choice is not None.
    **choices
        The alternatives, by port.

    Returns
    -------
    dict
        The one port and its argument.
    """
    given = {port: value for port, value in choices.items() if value is not None}
    if len(given) != 1:
        raise ModelError(f"{type(factor).__name__} takes exactly one of {', '.join(choices)}.")
    return given
