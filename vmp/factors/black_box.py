from collections.abc import Callable, Mapping
from typing import Any

from ..errors import ModelError
from ..families import Beta, Dirichlet, Gamma, Gaussian, domains
from ..families.categorical import Discrete
from ..graph.expressions import Expression, Opaque
from ..graph.factor import Factor
from ..graph.port import Port

_INPUT = Port(
    domains.REAL,
    (Gaussian, Gamma, Beta, Dirichlet, Discrete),
    "known values, linear expressions of Gaussian variables, and Gamma, Beta, Dirichlet or discrete variables",
    arithmetic=True,
)
_METHODS = ("auto", "quadrature", "reparameterize", "score")


class BlackBox(Factor):
    """Any log-density of some inputs, as an undirected factor.

    Parameters
    ----------
    log_density : callable
        Gets each input as (samples, *its plates, *its shape), and returns (samples, *the factor's plates).
    *inputs : array_like or Expression
        Known values, linear expressions of Gaussian variables, and Gamma, Beta, Dirichlet or discrete variables.
    grad : callable, optional
        Gets the same arrays, and returns a tuple: the gradient of the sum over the plates by each input, in that
        input's shape, with None for a known or discrete one.
    method : {"auto", "quadrature", "reparameterize", "score"}
        "quadrature" is for a few dimensions in each element, "reparameterize" needs `grad`, and "score" needs only
        values. "auto" takes the first that applies. The points are the same in every run, by design: they are a
        quadrature rule, and `seed` does not move them.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> x = g.add("x", vmp.Normal(0, sd=1))
    >>> _ = g.factor("pull", vmp.BlackBox(lambda x: -0.5 * (x - 3) ** 2, x))
    >>> print(vmp.infer(g)["x"].mean.round(2))
    1.5
    """

    def __init__(
        self,
        log_density: Callable[..., Any],
        *inputs: Any,
        grad: Callable[..., Any] | None = None,
        method: str = "auto",
    ) -> None:
        if (
            not callable(log_density)
            or not inputs
            or any(map(callable, inputs))
            or not (grad is None or callable(grad))
        ):
            raise ModelError("BlackBox takes a function, then one input or more, and a gradient function as grad=.")
        if method not in _METHODS:
            raise ModelError(f"the method of a BlackBox is one of {_METHODS}, and {method!r} is not.")
        if method == "reparameterize" and grad is None:
            raise ModelError('method="reparameterize" needs grad=. Without a gradient, use "auto" or "score".')
        super().__init__(**{f"input_{number}": value for number, value in enumerate(inputs, 1)})
        self.function, self.grad, self.method = log_density, grad, method
        self.ranks = tuple(len(argument.plates) for argument in self.arguments.values())

    @property
    def ports(self) -> Mapping[str, Port]:  # type: ignore[override]
        return dict.fromkeys(self.arguments, _INPUT)

    def log_density(self, **inputs: Expression) -> Expression:
        return Opaque(tuple(inputs.values()), self.function, self.grad, self.method, self.ranks)
