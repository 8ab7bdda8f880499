"""Which of several fits the data prefers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from ..errors import ModelError
from ..families.base import sum_last
from ..graph.nodes import Variable
from ..kernels import special
from .prediction.classifier import summed_to


@dataclass(frozen=True)
class Comparison:
    """Fits from the highest `log_evidence` down. A `weight` is the model's probability, from equal chances."""

    names: list[Any]
    log_evidence: np.ndarray
    elbo: np.ndarray
    converged: np.ndarray

    @property
    def best(self) -> Any:
        return self.names[0]

    @property
    def difference(self) -> np.ndarray:
        return self.log_evidence - self.log_evidence[0]

    @property
    def weight(self) -> np.ndarray:
        return special.softmax(self.log_evidence)[0]

    def to_pandas(self) -> Any:
        import pandas as pd

        columns = {name: getattr(self, name) for name in ("log_evidence", "elbo", "difference", "weight", "converged")}
        return pd.DataFrame(columns, index=pd.Index(self.names, name="fit"))

    def __repr__(self) -> str:
        width = max(3, *(len(str(name)) for name in self.names))
        lines = [f"{'fit':{width}} {'log evidence':>14} {'difference':>12} {'weight':>7}"]
        rows = zip(self.names, self.log_evidence, self.difference, self.weight, self.converged)
        for name, log, gap, weight, done in rows:
            lines.append(f"{name!s:{width}} {log:14.3f} {gap:12.3f} {weight:7.3f}{'' if done else '  not converged'}")
        return "\n".join(lines)


def compare(fits: Any) -> Comparison:
    """Ranks fits by their `log_evidence`.

    The evidence depends on the priors, so they must be proper and meant. `Fit.loo` compares predictions instead.

    Parameters
    ----------
    fits : dict of Fit, or list of Fit
        By name, or by position. They must be of the same observations, in the same units.

    Returns
    -------
    Comparison
        From the best down: `names`, and arrays (fits,) of `log_evidence`, `difference`, `weight`, `elbo` and
        `converged`. `best` is the first name. It prints as a table, and has `to_pandas()`.

    Examples
    --------
    >>> def coin(a):
    ...     g = vmp.FactorGraph()
    ...     g.add("heads", vmp.Binomial(10, g.add("p", vmp.Beta(a, a))), observed=9)
    ...     return vmp.infer(g)
    >>> vmp.compare({"fair": coin(1000), "bent": coin(1)}).best
    'bent'
    """
    named = dict(fits) if isinstance(fits, Mapping) else dict(enumerate(fits)) if isinstance(fits, list | tuple) else {}
    if not named or not all(hasattr(fit, "history") for fit in named.values()):
        raise ModelError("compare takes a dict or a list of fits, such as {'small': fit_a, 'large': fit_b}.")
    (first, expected), *others = ((name, _fingerprint(fit)) for name, fit in named.items())
    for name, found in others:
        if not np.allclose(found, expected, rtol=1e-9, atol=0):
            raise ModelError(
                f"the fits {first!r} and {name!r} are of different observations, so they cannot be compared. "
                "Fit both to the same values, in the same units, and give covariates through g.data."
            )
    names = sorted(named, key=lambda name: -named[name].log_evidence)
    columns = ([getattr(named[x], field) for x in names] for field in ("log_evidence", "elbo", "converged"))
    return Comparison(names, *map(np.array, columns))


def _fingerprint(fit: Any) -> np.ndarray:
    """The count, the total size and the sum of squares of the observations, however they are laid out."""
    seen = [x for x in fit.graph.variables if x.observed is not None]
    while fit.graph.conditions:  # each submodel may name the observations in its own way
        fit = fit.mixture.parts[0]
    return sum((_sums(x) for x in seen if x.name in fit.graph), np.zeros(3))


def _sums(variable: Variable) -> np.ndarray:
    if sparse.issparse(variable.observed):
        data = variable.observed.data.astype(float)
        return np.array([np.prod(variable.observed.shape), data.sum(), data @ data])
    values = np.asarray(variable.with_gaps, dtype=float)
    powers = np.stack([~np.isnan(values), np.abs(np.nan_to_num(values)), np.nan_to_num(values) ** 2])
    return summed_to(sum_last(powers, len(variable.shape)), variable.plates, ())
