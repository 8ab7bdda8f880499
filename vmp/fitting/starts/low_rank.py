"""Starts for the two usual shapes of factor model, at the best optimum that a solver for that shape finds.

The solvers know a model with Gamma priors and a few additive terms. Where the graph says more, the run does the rest.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...engine.core import Core
from ...engine.products import Products
from ...engine.shortcuts.low_rank import LowRank, Precision, is_centred, latent_in, low_rank, precision_of, spread_of
from ...graph.evaluate import along, choices, evaluate
from ...graph.expressions import Expression, Indexed, Product, referent
from ...graph.nodes import Variable
from ...kernels.low_rank import ratings, spectral
from ...kernels.low_rank.growing import best_factorization
from ...kernels.low_rank.spreads import ABSENT, Spread
from .bilinear import settle_without

_FILLINGS = 3  # of a wide table's gaps, each from the factors of the last
_FEW_GAPS = 0.01  # of a table; with more, the best optimum depends on what fills them
_TERMS = ("mean",), ("user_bias",), ("item_bias",), ("item_bias", "sensitivity")  # the ratings' solver knows these
_SEARCHES = 3  # starts, of a table with gaps; later ones are at random


class Solved(NamedTuple):
    has_searched: bool  # whether another start is unlikely to end higher


def start_low_rank(start: Any, products: Products, attempt: int) -> Solved | None:
    """Starts every belief, through a `Start`. None, with nothing changed, if neither solver suits."""
    if (found := low_rank(start.engine, products)) is None:
        return None
    plates, done = found.node.plates, None
    if len(plates) == 2 and found.sides == found.vectors and {x.plates[0] for x in found.vectors} == set(plates):
        done = _start_table(start, found, attempt)
    elif len(plates) == 1:
        done = _start_ratings(start, found, attempt)
    if done is None:
        return None
    start.settle(variable for variable in start.latent if variable not in done)
    gaps = found.node.out.missing  # type: ignore[union-attr]
    return Solved(has_searched=len(plates) == 1 or gaps is None or gaps.mean() < _FEW_GAPS)


def _prior(engine: Core, variable: Variable) -> Precision:
    precision = precision_of(engine, engine.folded.densities(variable)[0])
    assert precision is not None
    return precision


def _mean(engine: Core, variable: Variable) -> np.ndarray:
    return np.asarray(engine.qfactor_of[variable].mean_of(variable))


def _sum_of(engine: Core, terms: list[Expression], plates: Any, drawn: Any = None) -> Any:
    """At the means of their variables, but for any that are `drawn`."""
    values = {x: _mean(engine, x)[None] for term in terms for x in latent_in(engine, term)} | (drawn or {})
    return sum(along(evaluate(term, values), term.plates, plates)[0] for term in terms)


def _set_gaussian(engine: Core, variable: Variable, mean: np.ndarray, precision: np.ndarray) -> None:
    qfactor = engine.qfactor_of[variable]
    mean, square = mean - qfactor.origins.get(variable, 0.0), "outer" if variable.shape else "square"
    linear = np.einsum("...ij,...j->...i", precision, mean) if variable.shape else precision * mean
    engine.assign(qfactor, qfactor.propose({(variable, "x"): linear, (variable, square): -0.5 * precision}))


def _set_near(engine: Core, values: dict[Variable, Any]) -> None:
    for qfactor in dict.fromkeys(engine.qfactor_of[variable] for variable in values):
        own = {x: values[x] - qfactor.origins.get(x, 0.0) for x in qfactor.variables if x in values}
        engine.assign(qfactor, qfactor.near({x: np.broadcast_to(own[x], x.full_shape) for x in own}))


def _set_positive(engine: Core, variable: Variable, mean: Any) -> None:
    """A Gamma belief gets the shape of its next update, which no other belief changes."""
    qfactor = engine.qfactor_of[variable]
    if len(qfactor.inboxes) > 2:
        return _set_near(engine, {variable: mean})
    shape = qfactor.inboxes[variable, "log"].read()
    return engine.assign(qfactor, qfactor.propose({(variable, "log"): shape, (variable, "x"): -shape / mean}))


def _is_even(values: np.ndarray, axis: int | None = None) -> bool:
    return bool((values.max(axis) <= values.min(axis) * (1 + 1e-9)).all())


# Tables


def _start_table(start: Any, found: LowRank, attempt: int) -> set[Variable] | None:
    engine, node, out = start.engine, found.node, found.node.out
    noise = precision_of(engine, node)
    assert noise is not None and out is not None
    varies = {plate for x in noise.powers for plate in x.plates}
    varies |= {plate for axis, plate in enumerate(node.plates) if not _is_even(noise.known, axis)}
    if len(varies) > 1 or len(noise.powers) > 1:
        return None
    learned = {x: [y for y in _prior(engine, x).powers if y.shape] for x in found.vectors}
    scores, loadings = sorted(found.vectors, key=lambda x: (x.plates[0] in varies, bool(learned[x]), -x.plates[0].size))
    plates, (rank,) = scores.plates + loadings.plates, scores.shape
    flip: Any = np.asarray if plates == node.plates else np.transpose
    others = settle_without(start, found.vectors)
    table = flip(out.numbers) - _sum_of(engine, found.others, plates)
    gaps = None if out.missing is None else flip(out.missing)
    is_tall = len(table) > 3 * table.shape[1] and table.shape[1] <= 100
    if gaps is not None:
        table[gaps] = 0.0
        if is_tall:
            spectral.impute(table, gaps, engine.rng)

    held = _prior(engine, scores)
    stretch = float(held.at({x: _mean(engine, x) for x in held.powers}).mean()) ** -0.5
    prior = _prior(engine, loadings)
    unit = np.broadcast_to(prior.known.reshape(len(prior.known), -1).mean(1), plates[1].size) / stretch**2
    relevance = Spread(1e-3)
    for x in learned[loadings]:
        relevance = spread_of(engine, x, prior.powers[x], float(np.mean(table**2) * unit.mean()))
    known = np.broadcast_to(flip(noise.known)[0], plates[1].size)
    spread = Spread(known=known, each=True)
    for x, power in noise.powers.items():
        each = np.mean(table**2, 0) if x.plates else table.var(0).min()
        spread = spread_of(engine, x, power, each * known + 1e-300)
        spread = spread._replace(rate=(spread.rate / known)[slice(None if x.plates else 1)])
    centred = any(x.plates == plates[1:] for term in found.others for x in latent_in(engine, term))
    corrections = [x for x in engine.blocks if x.factor and x.factor.out in noise.powers]
    priors = spectral.Priors(spread, relevance, unit, centred, has_ridges=bool(corrections))

    for remaining in reversed(range(1 if gaps is None or is_tall else 1 + _FILLINGS)):
        table -= centred * table.mean(0)
        solved = spectral.best_factors(table, rank, priors, engine.rng, attempt >= (1 if gaps is None else _SEARCHES))
        precisions = np.diag(1 / solved.score_variance)[None], np.eye(rank) / solved.loading_variance[..., None]
        _set_gaussian(engine, scores, solved.scores * stretch, precisions[0] / stretch**2)
        _set_gaussian(engine, loadings, solved.loadings / stretch, precisions[1] * stretch**2)
        for x, power in noise.powers.items():
            _set_near(engine, {x: ((solved.noise * known) ** (-1 / power))[slice(None) if x.plates else 0]})
        start.update(prior.powers)
        for block in corrections:
            engine.stored(block).follow()
            start.update(prior.powers)
        with engine.centring_once():
            start.update([scores, *(x for x in others if x not in noise.powers), *[loadings] * (not remaining)])
        if remaining and gaps is not None:  # a draw for each gap, so that the table keeps its covariance
            qfactor = engine.qfactor_of[scores]
            drawn = np.asarray(qfactor.draw(qfactor.belief, engine.rng, 1)[scores][0]) + engine.origins.get(scores, 0.0)
            filled = drawn @ _mean(engine, loadings).T + engine.rng.standard_normal(table.shape) * solved.noise**0.5
            table = np.where(gaps, filled, flip(out.numbers) - _sum_of(engine, found.others, plates))
    start.update([*noise.powers, *prior.powers, *held.powers])
    for block in corrections:
        engine.stored(block).follow()
    return {*found.vectors, *others, *prior.powers, *held.powers}


# Ratings


def _codes(term: Expression, variable: Variable) -> np.ndarray | None:
    """The variable's element in each entry, if the term is just that."""
    if not isinstance(term, Indexed) or term.children[0] is not variable or term.used != variable.plates:
        return None
    return choices(term.children[1], term.used[0], {})[0] if len(term.used) == len(term.plates) == 1 else None


class _Spreads:
    """Reads precisions for the solver, and remembers which variables stand behind each."""

    def __init__(self, engine: Core) -> None:
        self.engine, self.behind = engine, dict[str, tuple[Variable, float, float]]()

    def read(self, name: str, known: np.ndarray, powers: dict[Variable, float], variance: float) -> Spread | None:
        """None if the precision is not one number or one variable, times one known number."""
        if len(powers) > 1 or not _is_even(known):
            return None
        for variable, power in powers.items():
            self.behind[name] = variable, power, float(known.flat[0])
            spread = spread_of(self.engine, variable, power, variance * known.flat[0])
            return spread._replace(rate=float(np.mean(spread.rate) / known.flat[0]))
        return Spread(known=float(known.flat[0]))

    def of(self, name: str, variable: Variable, variance: float) -> Spread | None:
        known, powers, _ = _prior(self.engine, variable)
        return None if any(x.plates for x in powers) else self.read(name, known, powers, variance)

    def values(self, **variances: Any) -> Iterator[tuple[Variable, Any]]:
        for name, (variable, power, known) in self.behind.items():
            value = (variances[name] * known) ** (-1 / power)
            yield variable, value if variable.plates or variable.shape else np.mean(value)


def _start_ratings(start: Any, found: LowRank, attempt: int) -> set[Variable] | None:
    engine, out = start.engine, found.node.out
    noise = precision_of(engine, found.node)
    codes: dict[Variable, Any] = dict(zip(found.vectors, map(_codes, found.sides, found.vectors)))
    assert noise is not None and out is not None
    seen: Any = slice(None) if out.missing is None else ~out.missing
    if any(x is None for x in codes.values()) or not out.numbers[seen].size:
        return None
    weighted = {x: power for x, power in noise.powers.items() if x.plates}
    each = {x: any(y.shape for y in _prior(engine, x).powers) for x in found.vectors}
    taste, traits = sorted(
        codes, key=lambda x: (all(y.plates != x.plates for y in weighted), each[x], x.plates[0].size)
    )
    for x, power in weighted.items():
        marks = 1.0 + np.arange(x.plates[0].size)
        if x.plates != taste.plates or not np.allclose(
            noise.at({x: marks}), noise.known * marks[codes[taste]] ** power
        ):
            return None

    # The mean and the biases are the solver's. Any other term is held where it settles without the product.
    roles: dict[str, Variable] = {}

    def role(part: Expression) -> str:
        variable: Any = referent(part)
        if variable not in engine.qfactor_of or len(engine.folded.factors_of(variable)) != 2:
            return ""
        for name, side, centre in (("user_bias", taste, 0), ("item_bias", traits, 0), ("sensitivity", taste, 1)):
            same = variable.plates == side.plates and np.array_equal(_codes(part, variable), codes[side])  # type: ignore[arg-type]
            if same and is_centred(engine, variable, centre):
                return name
        return "mean" if not variable.plates and variable is part else ""

    rest = []
    for term in found.others:
        parts: Any = term.children if isinstance(term, Product) else [term]
        if tuple(sorted(names := list(map(role, parts)))) in _TERMS and roles.keys().isdisjoint(names):
            roles |= zip(names, map(referent, parts))  # type: ignore[arg-type]
        else:
            rest.append(term)
    spreads, variance = _Spreads(engine), float(out.numbers[seen].var()) or 1.0
    shared = {x: power for x, power in noise.powers.items() if x not in weighted}
    read: dict[str, Any] = {
        "noise": spreads.read("noise", noise.known, shared, variance),
        "weight": spreads.read("weight", np.ones(1), weighted, 1.0),
        "taste": None if each[taste] else spreads.of("taste", taste, 1.0),
        "traits": spreads.of("traits", traits, variance),
    }
    for name, size in (("user_bias", variance), ("item_bias", variance), ("sensitivity", 1.0)):
        read[name] = spreads.of(name, roles[name], size) if name in roles else ABSENT
    if None in read.values():
        return None
    mean = 0.0, ABSENT.known
    if "mean" in roles:
        qfactor = engine.qfactor_of[roles["mean"]]
        mean = float(_mean(engine, roles["mean"])), 1 / float(qfactor.marginal(qfactor.belief, roles["mean"]).var)
    if any(latent_in(engine, term) for term in rest):
        settle_without(start, found.vectors)
    values = (out.numbers - _sum_of(engine, rest, found.node.plates))[seen]
    centre = float(values.mean()) if "mean" in roles else 0.0

    shape, (rank,) = (taste.plates[0].size, traits.plates[0].size), taste.shape
    priors = ratings.Priors(mean=(mean[0] - centre, mean[1]), **read)
    problem = ratings.Ratings(values - centre, codes[taste][seen], codes[traits][seen], shape, priors)
    solved = best_factorization(problem, rank, engine.rng, attempt > 0)
    point = solved.point
    variances = dict(zip(("noise", "user_bias", "item_bias", "taste", "sensitivity"), np.exp(point.log_variances)))
    variances |= {"weight": np.exp(-point.log_weight), "traits": np.exp(point.log_traits.diagonal())}
    means = {"mean": point.mean + centre, "user_bias": point.bias, "item_bias": solved.items[:, -1]}
    wider = (0, 0), (0, rank - point.taste.shape[1])
    added = {roles[name]: means[name] for name in means if name in roles}
    _set_near(engine, added | {traits: np.pad(solved.items[:, :-1], wider)})
    if "sensitivity" in roles:
        _set_gaussian(engine, roles["sensitivity"], 1 + point.excess, np.exp(-point.log_doubt))
    for variable, value in (positive := dict(spreads.values(**variances))).items():
        _set_positive(engine, variable, value)
    precision = ratings.bordered(np.linalg.inv(point.covariance), np.exp(-point.log_off), rank)
    _set_gaussian(engine, taste, np.pad(point.taste, wider), precision)
    start.update([*added, traits])  # the dear update comes last, so that the first sweep finds it made
    return {taste, traits, *roles.values(), *positive}
