"""How far to trust q, and which of several fits the data prefers."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from ..errors import ModelError
from ..families.base import sum_last
from ..families.densities import log_density
from ..graph.nodes import Variable, sizes
from ..kernels import special
from ..options import generator, require_count
from .beliefs import Draws
from .marginal import coordinate_labels
from .pareto import smoothed_weights
from .prediction.classifier import summed_to
from .prediction.gates import lone_gate
from .prediction.query import Batches, Query
from .prediction.score import Elements, log_factors


def _arviz() -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # its notice about the next major version
            import arviz
    except ImportError as error:
        raise ImportError("to_arviz needs ArviZ. Install it with: pip install arviz") from error
    return arviz


@dataclass(frozen=True)
class ImportanceCheck:
    """q as a proposal for the exact posterior.

    `k` is the Pareto shape of the weights' tail. `log_evidence` estimates what the ELBO bounds, and
    `effective_draws` is what the smoothed weights are worth; trust those two only where k is under 0.7.
    """

    k: float
    effective_draws: float
    draws: int
    log_evidence: float
    elbo: float

    @property
    def verdict(self) -> str:
        """ "good" for k under 0.5, "usable" under 0.7, and otherwise "unreliable"."""
        return "good" if self.k < 0.5 else "usable" if self.k < 0.7 else "unreliable"

    def __repr__(self) -> str:
        return (
            f"Pareto k = {self.k:.2f}: q is {self.verdict} as a stand-in for the joint posterior\n"
            f"  effective draws {self.effective_draws:,.0f} of {self.draws:,}\n"
            f"  log evidence    {self.log_evidence:.6g} (the ELBO is {self.elbo:.6g})"
        )


def psis(fit: Any, draws: int, seed: Any) -> ImportanceCheck:
    require_count("draws", draws, 100)  # for the tail of the weights
    ratios = log_ratios(fit, draws, seed)
    evidence = float(special.softmax(ratios)[1][0] - np.log(draws))
    if np.ptp(ratios) < 1e-6 + 1e-12 * abs(evidence):  # q is exact, and the weights have no tail to fit
        return ImportanceCheck(-np.inf, float(draws), draws, evidence, fit.elbo)
    smoothed, k = smoothed_weights(ratios)
    return ImportanceCheck(k, float(1 / np.exp(2 * smoothed).sum()), draws, evidence, fit.elbo)


def log_ratios(fit: Any, draws: int, seed: Any) -> np.ndarray:
    """log p(data, draw) - log q(draw), with the largest discrete variable summed out if it can be."""
    if fit.mixture is not None:
        return _mixed_ratios(fit, draws, generator(seed))
    query, nodes = Query(fit.graph, fit, count=draws).uncorrected(), fit.graph.factors
    latent = [variable for variable in fit.graph.variables if query.posterior_of(variable)]
    alone = [variable for variable in latent if not fit._posterior_of(variable.name).is_joint(variable)]
    gates = [variable for variable in alone if lone_gate(fit.graph.factors_of(variable), [variable]) is not None]
    gate = max(gates, key=lambda x: np.prod(sizes(x.plates)), default=None)
    latent = [variable for variable in latent if variable is not gate]
    for variable in latent:
        if any(plate.counts is not None for plate in variable.plates):
            raise ModelError(f"each copy has its own {variable.name!r}. To check q, repeat the plate's elements.")
    whole, rng = Elements(None, nodes, []), generator(seed)
    parts = len(Batches(query, nodes, latent).sizes)
    ratios = []
    for size in np.diff(np.arange(parts + 1) * draws // parts):
        values = query.draw(latent, size, rng)
        ratios.append(log_factors(nodes, gate, values, whole)[:, 0] - _log_q(query, values, size))
    return np.concatenate(ratios)


def _mixed_ratios(fit: Any, draws: int, rng: np.random.Generator) -> np.ndarray:
    """Each part's own, less the log of its chance; or of q's density there, if it is a point of a continuum."""
    mixture = fit.mixture
    counts = zip(mixture.parts, rng.multinomial(draws, mixture.weights))
    return np.concatenate([log_ratios(x, n, rng) + (fit.log_evidence - x.log_evidence) for x, n in counts if n])


def _log_q(query: Query, draws: Draws, size: int) -> np.ndarray:
    total = np.zeros(size)
    for variable, values in draws.items():
        posterior: Any = query.posterior_of(variable)
        if not posterior.is_joint(variable):
            total += log_density(query.marginal(variable), values).reshape(size, -1).sum(1)
        elif variable is posterior.qfactor(variable).variables[0]:
            total += posterior.log_density(variable, draws)
    return total


def to_arviz(fit: Any, names: Any, draws: int, seed: Any) -> Any:
    names = [*fit, *fit.graph.definitions] if names is None else [names] if isinstance(names, str) else list(names)
    variables = [fit.graph[x] if fit.graph.defines(x) else Query(fit.graph, fit).variable(x) for x in names]
    observed = [x for x in fit.graph.variables if isinstance(x.observed, np.ndarray)]
    shown = variables + observed

    def dim(plate: Any) -> str:  # ArviZ keeps two names for itself
        return plate.name + "_" * (plate.name in ("chain", "draw"))

    groups = {
        "posterior": {x.name: array[None] for x, array in zip(variables, fit.sample(draws, variables, seed))},
        "observed_data": {x.name: np.array(x.with_gaps) for x in observed},
    }
    coords = {dim(plate): plate.shown.values for x in shown for plate in x.plates}
    dims = {x.name: [dim(plate) for plate in x.plates] for x in shown}
    for x in (x for x in shown if x.columns):
        for axis, labels in enumerate(coordinate_labels(x)):  # under the names that ArviZ would give
            dims[x.name].append(name := f"{x.name}_dim_{len(x.plates) + axis}")
            coords[name] = labels
    return _exported(groups, coords, dims, {"inference_library": "vmp", "elbo": fit.elbo})


def _exported(groups: dict[str, Any], coords: dict[str, Any], dims: dict[str, Any], attrs: dict[str, Any]) -> Any:
    """A `DataTree` under ArviZ 1, and an `InferenceData` under the releases before it, which Python 3.11 gets."""
    arviz, groups = _arviz(), {name: arrays for name, arrays in groups.items() if arrays}
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, coords=coords, dims=dims, posterior_attrs=attrs)
    return arviz.from_dict(groups, sample_dims=["chain", "draw"], coords=coords, dims=dims, attrs={"posterior": attrs})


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
    """Ranks fits by `log_evidence`. `fits` is a dict by name, or a list. They must be of the same observations."""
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
