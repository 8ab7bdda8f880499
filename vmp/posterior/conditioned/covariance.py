"""Covariances under a conditioned fit, whose mixture already holds what linear response would put back."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...errors import ModelError
from ...graph.nodes import sizes
from ...kernels.memory import require_memory
from ..linear_response import LinearResponse
from ..marginal import Marginal

_DRAWS, _FEWEST, _ENTRIES = 40_000, 2000, 2**24


class MixedCovariance(LinearResponse):
    """It reads as a linear response. The sds are those of `fit[name]`, and the correlations come from seeded draws."""

    def __init__(self, marginals: Mapping[str, Marginal], deviations: Mapping[str, np.ndarray]) -> None:
        self._marginals, self._deviations, self.names = marginals, deviations, tuple(marginals)

    @classmethod
    def of(cls, fit: Any, marginals: Mapping[str, Marginal]) -> "MixedCovariance":
        size = sum(math.prod(marginal.shape) for marginal in marginals.values())
        count, deviations = int(np.clip(_ENTRIES // max(size, 1), _FEWEST, _DRAWS)), {}
        for (name, marginal), draws in zip(marginals.items(), fit.sample(count, list(marginals), seed=0)):
            centred = (draws - draws.mean(0)).reshape(count, -1)
            deviations[name] = centred * (np.ravel(marginal.sd) / np.maximum(np.linalg.norm(centred, axis=0), 1e-300))
        return cls(marginals, deviations)

    def __getitem__(self, name: Any) -> "MixedCovariance":
        if (name := getattr(name, "name", name)) not in self.names:
            raise ModelError(f"{name!r} is not among {list(self.names)}. Name it in the call to linear_response.")
        return MixedCovariance({name: self._marginals[name]}, self._deviations)

    def _joined(self, quantity: str) -> np.ndarray:
        return np.concatenate([np.ravel(getattr(marginal, quantity)) for marginal in self._marginals.values()])

    def _shaped(self, flat: np.ndarray) -> Any:
        return flat if len(self.names) > 1 else flat.reshape(self._marginals[self.names[0]].shape)[()]

    @property
    def var(self) -> Any:
        return self._shaped(self._joined("var"))

    @property
    def cov(self) -> Any:
        if len(self.names) > 1:
            return self.matrix
        marginal, rows = self._marginals[self.names[0]], self._deviations[self.names[0]]
        if hasattr(marginal, "cov"):
            return marginal.cov
        rows = rows.reshape(len(rows), math.prod(sizes(marginal.plates)), -1)
        return np.einsum("nei,nej->eij", rows, rows).reshape(marginal.shape + marginal.family.shape)[()]

    @property
    def matrix(self) -> np.ndarray:
        rows = np.hstack([self._deviations[name] for name in self.names])
        require_memory(rows.shape[1] ** 2, "that covariance matrix")
        return rows.T @ rows

    def _flat_between(self, left: LinearResponse, right: LinearResponse) -> np.ndarray:
        a, b = (self._deviations[x.names[0]] for x in (left, right))
        require_memory(a.shape[1] * b.shape[1], "that covariance")
        return a.T @ b
