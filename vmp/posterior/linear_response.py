"""The corrected covariances, as users read them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..engine.response.linearization import Linearization
from ..engine.response.plan import Target
from ..engine.response.solve import Correction, end_to_end
from ..errors import DataError, ModelError, NumericalError, about
from ..families.categorical import Discrete
from ..graph.data.absent import is_absent
from ..graph.data.arrays import require_memory
from ..graph.groups import AUTO
from ..graph.nodes import Variable, sizes
from .marginal import Marginal

BUDGET = 1e10  # elementwise operations: a minute or two


def marginals_of(fit: Any, names: Iterable[Any]) -> dict[str, Marginal]:
    marginals = {}
    for name in names:
        if not isinstance(name, str | Variable):
            raise ModelError(f"give latent variables or their names, each as its own argument, and not {name!r}.")
        marginals[name if isinstance(name, str) else name.name] = fit[name].uncorrected
    return marginals


def linear_response(fit: Any, name: Any, *others: Any) -> "LinearResponse":
    """The covariances of variables, with the dependence that q leaves out put back.

    Parameters
    ----------
    name, *others : str or Variable
        Latent variables.

    Returns
    -------
    LinearResponse
        For one variable, `mean`, `sd` and `cov` shaped as in `fit[name]`, and `matrix` (coordinates, coordinates).
        For several, `response[name]` is one of them, and `between(a, b)` is the covariance of two.
    """
    marginals = marginals_of(fit, (name, *others))
    if any(map(fit.graph.defines, marginals)):
        return _through_draws(fit, list(marginals))
    with about(", ".join(marginals)):
        responder = Responder(fit)
        response = responder.solve(list(map(responder.target, marginals.values())), BUDGET)
    for one in marginals:
        if reason := response.refusal(one):
            raise NumericalError(f"{one!r}: {reason}")
    return response


def _through_draws(fit: Any, names: list[str]) -> "LinearResponse":
    """Defined quantities have the response that the draws of their variables carry."""
    from .conditioned.covariance import MixedCovariance

    read = [x.name for name in names for x in fit.graph[name].walk() if isinstance(x, Variable) and x.name in fit]
    if fit.graph.q != AUTO or any(map(fit._corrections.note, read)):
        raise ModelError(
            f"a defined quantity has a linear response only where this fit's draws carry one. Ask about the variables "
            f"{list(dict.fromkeys(read))} instead."
        )
    return MixedCovariance.of(fit, {name: fit[name] for name in names})


class Responder:
    """Finds the linear response of a fit's variables."""

    def __init__(self, fit: Any) -> None:
        for node in filter(is_absent, fit.graph.nodes.values()):
            raise DataError(f"the linear response needs {node.name!r}, which was left out of the saved file.")
        if not (fit.holds_all_data or fit.sums_all_data):
            raise ModelError("the linear response needs all the data, and a stream keeps only its latest batch.")
        self._batching = fit._posterior.batching
        self._linearization = fit._posterior.snapshot.linearization(fit.converged)
        self.planning = self._linearization.planning

    def target(self, marginal: Marginal) -> Target:
        counted = [plate.name for plate in marginal.plates if plate.counts is not None]
        if counted and isinstance(marginal.family, Discrete):
            raise ModelError(
                f"it lies on {counted[0]!r}, whose counts make each element several copies, so it has no one "
                "response. Repeat the elements instead."
            )
        variable, position = self._batching.place(self._batching.original[marginal.name])
        if variable not in self._linearization.qfactor_of:
            raise ModelError("nothing that is observed depends on it, so it is predicted from its parents.")
        size = math.prod(marginal.shape)
        start = size * (position or 0)
        return Target(marginal.name, variable, slice(start, start + size), marginal)

    def solve(self, targets: list[Target], budget: float) -> "LinearResponse":
        return LinearResponse(self._linearization, targets, self._linearization.correction(targets, budget))


class LinearResponse:
    """Corrected covariances. The means are q's.

    For one variable, `mean`, `sd`, `var` and `cov` have the shapes that `fit[name]` gives them, and `matrix` is the
    covariance of all its coordinates, across its plates too. For several, all run over their flattened coordinates end
    to end; `response[name]` is one of them, and `between(a, b)` the covariance of two.
    """

    def __init__(self, linearization: Linearization, targets: list[Target], correction: Correction) -> None:
        self._linearization, self._targets, self._correction = linearization, targets, correction
        self._columns, _ = end_to_end({target.name: target.size for target in targets})
        self.names = tuple(self._columns)

    def __getitem__(self, name: Any) -> "LinearResponse":
        if (name := getattr(name, "name", name)) not in self._columns:
            raise ModelError(f"{name!r} is not among {list(self.names)}. Name it in the call to linear_response.")
        own = Correction(*(array[..., self._columns[name]] for array in self._correction))
        return LinearResponse(self._linearization, [self._targets[self.names.index(name)]], own)

    def refusal(self, name: str) -> str | None:
        """Why a variable's correction cannot be trusted, if it cannot."""
        own = self[name]
        if (own._correction.doubt > 0.01 * np.ravel(own.var)).any():
            return (
                "the fit is not at a stable optimum: the ELBO is flat along a direction that moves this variable, "
                "so the model does not identify it. Break the symmetry with a prior, or ask about other variables."
            )
        return None

    @property
    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        """A and R, each (rank, coordinates), such that `matrix` is q's own covariance plus A'A - R'R."""
        return self._correction.added, self._correction.removed

    def _joined(self, quantity: str) -> np.ndarray:
        return np.concatenate([np.ravel(getattr(target.marginal, quantity)) for target in self._targets])

    def _shaped(self, flat: np.ndarray) -> Any:
        return flat if len(self.names) > 1 else flat.reshape(self._targets[0].marginal.shape)[()]

    @property
    def mean(self) -> Any:
        return self._shaped(self._joined("mean"))

    @property
    def var(self) -> Any:
        added, removed = (np.einsum("ij,ij->j", rows, rows) for rows in self._correction[:2])
        return self._shaped(np.maximum(self._joined("var") + (added - removed), 0.0))

    @property
    def sd(self) -> Any:
        return np.sqrt(self.var)

    @property
    def cov(self) -> Any:
        """(*plates, *value, *value); for several variables, `matrix`."""
        if len(self.names) > 1:
            return self.matrix
        marginal = self._targets[0].marginal
        blocks = self._own_blocks()
        added, removed = (rows.reshape(len(rows), *blocks.shape[:2]).swapaxes(0, 1) for rows in self._correction[:2])
        return (blocks + (added.mT @ added - removed.mT @ removed)).reshape(marginal.shape + marginal.family.shape)[()]

    @property
    def matrix(self) -> np.ndarray:
        """(coordinates, coordinates)."""
        require_memory(3 * len(self._correction.doubt) ** 2, "that covariance matrix")
        return np.block([[self._flat_between(self[a], self[b]) for b in self.names] for a in self.names])

    def between(self, a: Any, b: Any) -> Any:
        """(*a's plates, *a's value, *b's plates, *b's value)."""
        left, right = self[a], self[b]
        return self._flat_between(left, right).reshape(np.shape(left.mean) + np.shape(right.mean))[()]

    def _flat_between(self, left: "LinearResponse", right: "LinearResponse") -> np.ndarray:
        (a,), (b,) = left._targets, right._targets
        require_memory(3 * a.size * b.size, "that covariance")
        first, second, qfactor = left._correction, right._correction, self._linearization.qfactor_of[a.variable]
        total = first.added.T @ second.added - first.removed.T @ second.removed
        own = qfactor.covariance(qfactor.belief, a.variable, b.variable) if b.variable in qfactor.variables else None
        if own is not None:
            return total + own.reshape(math.prod(a.variable.full_shape), -1)[a.place, b.place]
        if a.name != b.name:
            return total
        own = self._linearization.own_covariance(a) if qfactor.time is not None else np.zeros(total.shape)
        elements = np.arange(len(blocks := left._own_blocks()))
        own.reshape(2 * blocks.shape[:2])[elements, :, elements] = blocks
        return total + own

    def _own_blocks(self) -> np.ndarray:
        """(elements, size, size): q's own covariance within each plate element of the one variable."""
        (target,) = self._targets
        marginal = target.marginal
        count, size = math.prod(sizes(marginal.plates)), math.prod(marginal.family.shape)
        if hasattr(marginal, "cov"):
            return np.reshape(marginal.cov, (count, size, size))
        blocks = np.zeros((count, size, size))
        if marginal.family.support.ndim:
            whole = self._linearization.own_covariance(target)
            blocks = whole.reshape(count, size, count, size)[np.arange(count), :, np.arange(count)]
        blocks[:, np.arange(size), np.arange(size)] = np.reshape(marginal.var, (count, size))
        return blocks

    def __repr__(self) -> str:
        sds = (np.array2string(np.asarray(self[name].sd), precision=4, threshold=40) for name in self.names[:12])
        return "\n".join(["LinearResponse", *(f"  sd of {name}: {sd}" for name, sd in zip(self.names, sds))])
