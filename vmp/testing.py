"""Conformance checks for a family or a factor, against a reference density and numerical derivatives.

Each raises an `AssertionError` that says which property fails. Use parameters other than 0 and 1,
at which a stray factor hides.
"""

import pickle
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logsumexp

from .errors import ModelError
from .factors import Categorical
from .families import Belief, Family
from .families.base import Natural, Summary, sum_last
from .fitting.engine import Engine
from .graph.factor import Distribution, Factor
from .graph.factor_graph import FactorGraph

__all__ = ["check_factor", "check_family"]

_STEP = 1e-5  # of a central difference, relative to the parameter
_STANDARD_ERRORS = 5


def _require_close(found: Any, expected: Any, what: str, tolerance: float = 1e-9) -> None:
    np.testing.assert_allclose(found, expected, tolerance, tolerance, equal_nan=False, err_msg=what)


def _require_mean(found: Any, draws: np.ndarray, what: str) -> None:
    error = _STANDARD_ERRORS * draws.std(0) / np.sqrt(len(draws)) + 1e-8
    if not np.all(np.abs(found - draws.mean(0)) <= error):
        raise AssertionError(f"{what} is {found}, and draws give {draws.mean(0)} within {error}.")


def _moved(natural: Mapping[Any, np.ndarray], name: Any, step: np.ndarray) -> dict[Any, np.ndarray]:
    return {**natural, name: natural[name] + step}


def _step(value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return _STEP * (np.abs(value) + 0.1 * (np.abs(value).max() or 1.0)) * rng.uniform(0.5, 1.0, np.shape(value))


# Families


def check_family(family: Family, natural: Natural, log_density: Callable[[np.ndarray], Any], seed: int = 0) -> None:
    """Checks one member of a family: its density, moments, entropy and divergence, alone and on a plate.

    Parameters
    ----------
    family : Family
    natural : dict of array_like
        The member's natural parameters, by statistic, each with that statistic's shape.
    log_density : callable
        A reference for that member, such as a frozen SciPy distribution's `logpdf`. It takes one value, and its
        result is summed.
    seed : int
        For the draws that the moments are compared with.

    Raises
    ------
    AssertionError
        Naming the property that fails.

    Examples
    --------
    >>> from scipy import stats
    >>> from vmp.testing import check_family
    >>> check_family(vmp.families.Gamma(), {"x": -2.0, "log": 3.0}, stats.gamma(3, scale=0.5).logpdf)
    """
    natural = {name: np.asarray(value, dtype=float) for name, value in natural.items()}
    belief, rng = family.belief(natural), np.random.default_rng(seed)
    draws = belief.draw(rng, (20_000, *family.shape))
    if not np.all(family.support.contains(draws)):
        raise AssertionError(f"a draw is not {family.support.description}.")
    if pickle.loads(pickle.dumps(family)) != family:
        raise AssertionError("the family does not equal its own copy. Make it a frozen dataclass.")
    reference = [np.sum(log_density(value)) for value in draws[:10]]
    _require_close(belief.log_density(draws[:10]), reference, "log_density differs from the reference")
    _require_close(family.belief(belief.natural()).log_density(draws[:10]), reference, "natural() is another member")
    for name, function in family.statistics.items():
        _require_close(np.shape(function(draws[0])), family.statistic_shape(name), f"statistic_shape({name!r})")
        _require_mean(belief.expect(name), function(draws), f"expect({name!r})")
    _check_normalizer(family, natural, draws[0], rng)
    other = family.belief(family.neutral)
    _require_mean(belief.entropy(), -belief.log_density(draws), "entropy()")
    _require_mean(belief.kl(other), belief.log_density(draws) - other.log_density(draws), "kl() from the neutral")
    _require_close(belief.kl(belief), 0.0, "kl() from itself is not zero")
    _check_plates(belief, other)
    if type(belief).var is not Summary.var:  # else it is SciPy's own
        _check_summaries(belief, draws)


def _check_normalizer(family: Family, natural: Natural, value: np.ndarray, rng: np.random.Generator) -> None:
    """The derivative of log q(x) by a natural parameter is the statistic less its expectation."""
    for name, parameter in natural.items():
        step = _step(parameter, rng)
        up, down = (family.belief(_moved(natural, name, sign * step)).log_density(value) for sign in (1, -1))
        excess = family.statistics[name](value) - family.belief(natural).expect(name)
        what = f"expect({name!r}) is not the derivative of the log normaliser"
        _require_close(np.sum(step * excess) / _STEP, (up - down) / (2 * _STEP), what, 1e-6)


def _check_plates(belief: Belief, other: Belief) -> None:
    """Members on a plate give what each gives alone."""
    family, first = belief.family, belief.natural()
    second = {name: 0.5 * (value + other.natural().get(name, 0.0)) for name, value in first.items()}
    plated = family.belief({name: np.stack([first[name], second[name]])[None] for name in first})
    for position, alone in enumerate(map(family.belief, (first, second))):
        _require_close(plated.entropy()[0, position], alone.entropy(), "entropy() differs on a plate")
        for name in family.statistics:
            _require_close(plated.expect(name)[0, position], alone.expect(name), f"expect({name!r}) differs on a plate")


def _check_summaries(belief: Belief, draws: np.ndarray) -> None:
    try:
        coordinates = belief.coordinates()
        mean, var = coordinates.mean(), coordinates.var()
    except ModelError:  # SciPy has no such distribution
        _require_mean(belief.mean, draws, "mean")
        _require_mean(belief.var, (draws - belief.mean) ** 2, "var")
    else:
        _require_close(belief.mean, mean, "mean differs from SciPy's")
        _require_close(belief.var, var, "var differs from SciPy's")


# Factors


def check_factor(
    build: Callable[..., Factor],
    log_density: Callable[..., Any],
    parents: Mapping[str, Distribution],
    values: Any = None,
    *,
    conjugate: bool = True,
    bound: bool = False,
    seed: int = 0,
) -> None:
    """Checks a factor alone, as a mixture, with missing values, with counts, and with each parent latent.

    Parameters
    ----------
    build : callable
        ``build(**parents)`` makes the factor.
    log_density : callable
        ``log_density(value, **parents)`` is the reference at one value of each, and its result is summed.
    parents : dict of Distribution
        A prior for each argument that may be a variable.
    values : array_like, shape (rows, *value), optional
        A few values of a distribution's own variable. Other factors have none.
    conjugate : bool
        Whether q must be the exact posterior of any one parent.
    bound : bool
        Whether the factor's share of the ELBO may lie below its expected log-density.
    seed : int

    Raises
    ------
    AssertionError
        Naming the property that fails.

    Examples
    --------
    >>> from scipy import stats
    >>> from vmp.testing import check_factor
    >>> reference = lambda x, rate: stats.expon.logpdf(x, scale=1 / rate)
    >>> check_factor(vmp.Exponential, reference, {"rate": vmp.Gamma(3, rate=2)}, values=[0.4, 2.5])
    """
    case = _Case(build, log_density, parents, None if values is None else np.asarray(values, dtype=float), seed)
    _require_close(case.engine().elbo("factor"), case.logs(case.known).sum(), "the log-density is not the reference")
    if case.values is not None:
        _check_rows(case)
    for latent in dict.fromkeys([*((name,) for name in parents), tuple(parents)] if parents else []):
        engine = case.engine(latent)
        _check_expectation(case, engine, latent, conjugate and not bound and len(latent) == 1, bound)
        for name in latent:
            _check_message(engine, name, np.random.default_rng(seed))


@dataclass
class _Case:
    build: Callable[..., Factor]
    log_density: Callable[..., Any]
    parents: Mapping[str, Distribution]
    values: np.ndarray | None
    seed: int

    def __post_init__(self) -> None:
        g = FactorGraph()
        for name, prior in self.parents.items():
            g.add(name, prior)
        self.priors = Engine(g).posterior()
        self.pairs = {name: self.priors[name].sample(2, [self.seed, i]) for i, name in enumerate(self.parents)}
        self.known = {name: pair[0] for name, pair in self.pairs.items()}

    def logs(self, parents: Mapping[str, Any]) -> np.ndarray:
        """The reference for each row."""
        rows = [()] if self.values is None else [(value,) for value in self.values]
        return np.array([np.sum(self.log_density(*row, **parents)) for row in rows])

    def engine(self, latent: Collection[str] = (), values: Any = None, counts: Any = None) -> Engine:
        """The factor, with its other parents observed."""
        g, values = FactorGraph(), self.values if values is None else values
        observed = {name: None if name in latent else value for name, value in self.known.items()}
        factor = self.build(**{name: g.add(name, self.parents[name], observed=x) for name, x in observed.items()})
        row = () if values is None else g.plate("row", len(values), counts)
        out = g.variable("value", factor.family, row, values) if isinstance(factor, Distribution) else None
        g.factor("factor", factor, row, out)
        return Engine(g, self.seed, q="mean-field")


def _check_rows(case: _Case) -> None:
    assert case.values is not None
    logs, counts, gaps = case.logs(case.known), 2 + np.arange(len(case.values)), case.values.copy()
    gaps[0] = np.nan
    _require_close(case.engine(values=gaps).elbo("factor"), logs[1:].sum(), "a missing row is not left out")
    _require_close(case.engine(counts=counts).elbo("factor"), counts @ logs, "counts do not repeat the rows")
    g, weights = FactorGraph(), np.array([0.3, 0.7])
    row, component = g.plate("row", len(logs)), g.plate("component", 2)
    gate = g.add("gate", Categorical(weights), row)
    factor = case.build(**{name: g.data(name, pair, component)[gate] for name, pair in case.pairs.items()})
    assert isinstance(factor, Distribution)
    g.add("value", factor, row, case.values)
    engine = Engine(g, case.seed)
    engine.update("gate")
    each = np.stack([case.logs({name: pair[k] for name, pair in case.pairs.items()}) for k in range(2)], -1)
    _require_close(engine.elbo(), logsumexp(each, -1, weights).sum(), "a mixture's evidence is not the reference")


def _check_expectation(case: _Case, engine: Engine, latent: tuple[str, ...], exact: bool, bound: bool) -> None:
    for name in latent:
        engine.update(name)
    fit, count = engine.posterior(), 5 if exact else 200
    draws = {name: fit[name].sample(count, [case.seed, i, 1]) for i, name in enumerate(latent)}
    logs = np.array([case.logs(case.known | {n: x[i] for n, x in draws.items()}).sum() for i in range(count)])
    names = " and ".join(map(repr, latent))
    if not exact:
        found = max(engine.elbo("factor"), logs.mean()) if bound else engine.elbo("factor")
        return _require_mean(found, logs, f"with {names} latent, the expected log-density")
    # By Bayes' rule, likelihood times prior over posterior is the evidence, whatever the parent's value.
    (name,) = latent
    ratio = case.priors[name].distribution.log_density(draws[name]) - fit[name].distribution.log_density(draws[name])
    elbo = sum(engine.elbo(node) for node in ("factor", f"p({name})", name))
    return _require_close(logs + ratio, elbo, f"with {names} latent, q is not the exact posterior", 1e-8)


def _check_message(engine: Engine, name: str, rng: np.random.Generator) -> None:
    """A message is the derivative of the factor's expected log by the variable's expected statistics."""
    qfactor = engine.qfactor_of[engine.graph[name]]
    belief, message = qfactor.belief, engine.message("factor", name)
    natural = qfactor.natural(belief)
    for key, parameter in natural.items():
        step, ends = _step(parameter, rng), []
        for sign in (1, -1):
            engine.assign(qfactor, qfactor.propose(_moved(natural, key, sign * step)))
            moments = engine.message(name, "factor")
            linear = sum(sum_last(value * moments[statistic], value.ndim) for statistic, value in message.items())
            ends.append(np.array([linear, engine.elbo("factor")]))
        predicted, found = (ends[0] - ends[1]) / (2 * _STEP)
        _require_close(predicted, found, f"the message to {name!r} is not the expected log's derivative", 1e-5)
    engine.assign(qfactor, belief)
