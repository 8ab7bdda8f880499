"""The families of a regression's response: where each puts the linear predictor, and its likelihood."""

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .. import factors
from ..errors import DataError
from ..factors import Bernoulli, Binomial, Gamma, LogNormal, NegativeBinomial, NoisePrior, Normal, Poisson, StudentT
from ..graph.data.scaling import robust_sd, unexplained, units
from ..graph.factor import Distribution
from ..graph.factor_graph import FactorGraph
from ..graph.functions import exp
from .effects import Predictor
from .priors import add_spread, record_units

REACH = 2.5  # the prior sd of the effect of one sd of a covariate, on a link's scale
WIDE = 10.0  # the same, in sds of a real response


class Family(NamedTuple):
    """`likelihood(predictor, spread, **options)` adds the family's own parameters, and returns its distribution."""

    link: str
    likelihood: Callable[..., Distribution]
    options: tuple[str, ...] = ()

    @property
    def is_real(self) -> bool:
        """Whether the predictor is in the units of the response, or of its log."""
        return self.link in ("identity", "robust", "log of values")

    def _linked(self, response: np.ndarray, offset: Any) -> np.ndarray:
        with np.errstate(all="ignore"):
            return (np.log(response) if self.link == "log of values" else response) - offset

    def location(self, response: np.ndarray, prior_sd: Any, exposure: Any = None, offset: Any = 0.0) -> tuple[Any, Any]:
        """Where the predictor lies, less its offset; and the prior sd of the effect of one sd of a covariate."""
        if prior_sd is not None and not (isinstance(prior_sd, Real) and 0 < float(prior_sd) < np.inf):
            raise DataError(f"prior_sd is a positive number, and {prior_sd!r} is not.")
        if self.is_real:
            data = units(self._linked(response, offset))
            return data.centre, (prior_sd or WIDE) * data.scale
        centre: Any = -units(np.ravel(offset)).centre
        if self.link == "log" and (mean := units(response).centre) > 0:
            typical = units(np.ravel((1.0 if exposure is None else exposure) * np.exp(offset + centre))).centre
            centre = centre + np.log(mean / typical) if typical > 0 else 0.0
        return centre, prior_sd or REACH

    def spread(self, response: np.ndarray, columns: Any, offset: Any = 0.0) -> Any:
        """The scale of the priors of the noise, of group effects and of smooths."""
        if not self.is_real:
            return 2.0 if self.link == "logit" else 1.0
        linked = self._linked(response, offset)
        return robust_sd(linked) if self.link == "robust" else unexplained(columns, linked)

    def with_units(self, g: FactorGraph, response: str, others: Any = (), given: Any = ()) -> FactorGraph:
        """Records how `location` and `spread` have set the priors, as `record_units` does."""
        spread = None if not self.is_real else "robust" if self.link == "robust" else "residual"
        return record_units(g, response, spread, logged=self.link == "log of values", others=others, given=given)


def require_few_ties(response: np.ndarray, df: Any, name: str = "y") -> None:
    """With enough equal values, Student's t does best to fit those exactly and call all the others outliers."""
    df = abs(df) if isinstance(df, Real) else 1.0
    values, counts = np.unique(response[np.isfinite(response)], return_counts=True)
    if len(values) > 1 and counts.max() > max(df / (df + 1) * counts.sum(), 10):
        raise DataError(
            f"{name!r} is exactly {values[counts.argmax()]:g} in {counts.max() / counts.sum():.0%} of its rows, so the "
            'scale of Student\'s t would shrink to zero. Use "poisson" or "negative_binomial" for counts, '
            "vmp.Censored for values at a limit, or linear_mixed_model(X, y, {}) for least squares."
        )


def _noise(predictor: Predictor, spread: Any, log_sd: Any) -> dict[str, Any]:
    if log_sd is not None:
        return {"sd": exp(log_sd)}
    return add_spread(predictor.g, predictor.priors, "noise_sd", "noise", NoisePrior(spread))


def _positive(predictor: Predictor, name: str) -> Any:
    return predictor.g.add(name, Gamma(0.5, rate=1e-3))


def _rate(predictor: Predictor, exposure: Any) -> Any:
    return exp(predictor.value) if exposure is None else exposure * exp(predictor.value)


def _gaussian(predictor: Predictor, spread: Any, se: Any = None, noise: Any = None) -> Distribution:
    return Normal(predictor.value, **(_noise(predictor, spread, noise) if se is None else {"sd": se}))


def _student(predictor: Predictor, spread: Any, df: Any = None, noise: Any = None) -> Distribution:
    tails = predictor.g.add("df", Gamma(2, rate=0.1)) if df is None else df
    noise = _noise(predictor, spread, noise)
    return StudentT(tails, predictor.value, scale=noise.get("sd"), precision=noise.get("precision"))


def _log_normal(predictor: Predictor, spread: Any, noise: Any = None) -> Distribution:
    noise = _noise(predictor, spread, noise)
    return LogNormal(predictor.value, sd=noise["sd"] if "sd" in noise else noise["precision"] ** -0.5)


def _logistic(predictor: Predictor, spread: Any, trials: Any = None) -> Distribution:
    return Bernoulli(logits=predictor.value) if trials is None else Binomial(trials, logits=predictor.value)


def _probit(predictor: Predictor, spread: Any) -> Distribution:
    return Bernoulli(probits=predictor.value)


def _poisson(predictor: Predictor, spread: Any, exposure: Any = None) -> Distribution:
    return Poisson(_rate(predictor, exposure))


def _negative_binomial(predictor: Predictor, spread: Any, exposure: Any = None) -> Distribution:
    return NegativeBinomial(_rate(predictor, exposure), dispersion=_positive(predictor, "dispersion"))


def _gamma(predictor: Predictor, spread: Any) -> Distribution:
    shape = _positive(predictor, "shape")
    return Gamma(shape, rate=shape * exp(-predictor.value))


def _exponential(predictor: Predictor, spread: Any) -> Distribution:
    return factors.Exponential(exp(-predictor.value))


def _weibull(predictor: Predictor, spread: Any) -> Distribution:
    return factors.Weibull(_positive(predictor, "shape"), scale=exp(predictor.value))


def _beta(predictor: Predictor, spread: Any) -> Distribution:
    return factors.Beta(logits=predictor.value, precision=_positive(predictor, "precision"))


def _inflated(counts: Callable[..., Distribution]) -> Callable[..., Distribution]:
    def likelihood(predictor: Predictor, spread: Any, zero: Any, exposure: Any = None) -> Distribution:
        return factors.ZeroInflated(counts(predictor, spread, exposure), logits=zero)

    return likelihood


def _ordinal(port: str) -> Callable[..., Distribution]:
    def likelihood(predictor: Predictor, spread: Any, cutpoints: Any) -> Distribution:
        return factors.Ordinal(cutpoints=cutpoints, **{port: predictor.value})

    return likelihood


_LIMITS = "censored", "event", "until", "cens", "truncated"  # which any continuous response takes

FAMILIES = {
    "gaussian": Family("identity", _gaussian, ("se", "noise", *_LIMITS)),
    "student": Family("robust", _student, ("df", "noise", *_LIMITS)),
    "logistic": Family("logit", _logistic, ("trials",)),
    "probit": Family("probit", _probit),
    "poisson": Family("log", _poisson, ("exposure",)),
    "negative_binomial": Family("log", _negative_binomial, ("exposure",)),
    "zero_inflated_poisson": Family("log", _inflated(_poisson), ("exposure", "zero")),
    "zero_inflated_negative_binomial": Family("log", _inflated(_negative_binomial), ("exposure", "zero")),
    "gamma": Family("log", _gamma, _LIMITS),
    "exponential": Family("log", _exponential, _LIMITS),
    "lognormal": Family("log of values", _log_normal, ("noise", *_LIMITS)),
    "weibull": Family("log", _weibull, _LIMITS),
    "beta": Family("logit", _beta, _LIMITS),
    "ordinal": Family("logit", _ordinal("logits"), ("cutpoints",)),
    "ordinal_probit": Family("probit", _ordinal("probits"), ("cutpoints",)),
}
