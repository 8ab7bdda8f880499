"""The density of new elements that have a few real variables of their own, by adaptive importance sampling.

Their ELBO falls short of it by nats, since it holds the fitted variables apart from their own, and those from each
other. Each element's proposal starts at its q, and moves to its weighted draws as those double. All elements share the
random numbers, so equal ones score alike.
"""

import math
from typing import Any

import numpy as np
from scipy import special

from ...families import Beta, Gamma, Gaussian
from ...families.mixture import log_sum
from ...graph.factor import traits_of
from ...graph.groups import AUTO
from ...graph.nodes import FactorNode, Variable, sizes
from ...kernels.threads import split
from ...options import generator
from ..beliefs import entries
from .log_factors import LogFactors
from .own_coordinates import unconstrained, values_at
from .query import Query, multiplies_unknowns, parents_of

_MOST_COORDINATES = 24  # of one element
_FEWEST, _MOST, _WORK = 64, 8192, 4e7  # draws; and the numbers that they evaluate, or ten times that for the fewest
_CHUNK = 2**21  # entries
_ERROR, _CHEAP = 0.02, 2**14  # nats, at which the average element is done; and draws in all that cost little
_WIDE, _WIDER = 8, 2.0  # one draw in so many lies so much further out, for the tails
_VAGUEST = 5.0  # sd of a log, at the start
_SHARP = 0.1  # fitted numbers for each fitted element; a factor model's bound falls short by half of that


def draws_for(query: Query, nodes: list[FactorNode], own: list[Variable], plate: Any) -> int:
    """The most draws; 0 where the variables are of another kind or too many, or their ELBO is good as it is."""
    plain = all(isinstance(x.family, Gaussian | Gamma | Beta) and x.observed is None for x in own)
    if query.model.q != AUTO or not plain or any(x.plates[:1] != (plate,) for x in own) or not plate.size:
        return 0
    if any(node.steps or node.factor.needs_ep() for node in nodes):  # EP gives an estimate of its own
        return 0
    if not 0 < sum(map(entries, own)) <= _MOST_COORDINATES * plate.size:
        return 0
    if all(node.out is not None and traits_of(node).gaussian for node in nodes):
        fitted = sum(entries(x) for x in _fitted(nodes, own))
        is_product = any(multiplies_unknowns(part) for node in nodes for part in node.walk())
        if fitted <= is_product * _SHARP * query.model[plate.name].copies.sum():
            return 0
    work = sum(math.prod(sizes(node.plates) + getattr(node.out, "shape", ())) for node in nodes)
    count = int(np.clip(_WORK / work, _FEWEST, _MOST)) * (work * _FEWEST <= 10 * _WORK)
    return query.count or count and max(query.portion.of(count) if query.portion else count, _FEWEST)


def _fitted(nodes: list[FactorNode], own: list[Variable]) -> list[Variable]:
    return [x for x in parents_of(nodes) if x not in own and not x.complete]


def reweighted(query: Query, nodes: list[FactorNode], own: list[Variable], elements: Any, most: int) -> np.ndarray:
    """(elements,). The query has beliefs about the `own` variables."""
    rng, log_factors, fitted = generator(query.seed), LogFactors(nodes, None, elements), _fitted(nodes, own)
    centre, root = _start(query, own, elements.size)
    width, found, size = centre.shape[1], list[np.ndarray](), _FEWEST
    held = max(centre.size, sum(map(entries, query.ancestry(fitted))))

    def logs_at(z: np.ndarray) -> np.ndarray:
        """(2, draws, elements), at the draws and at their mirror images."""
        seed, sides = rng.integers(2**63), []
        for sign in (1, -1):
            values, log_jacobian = values_at(own, centre + (root @ (sign * z.T)).transpose(2, 0, 1))
            draws = query.draw(fitted, len(z), np.random.default_rng(seed), sign < 0)
            sides.append(log_factors(draws | values) + log_jacobian)
        return np.stack(sides)

    while True:
        z, weights = _standard_draws(size // 2, width, rng)
        logs = np.concatenate([logs_at(z[own]) for own in split(len(z), len(z) * held // _CHUNK)], 1)
        logs = np.fmax(logs + weights[:, None], -1e300).reshape(size, -1)
        found.append(np.log(size) + log_sum(logs) + np.log(np.diagonal(root, 0, 1, 2)).sum(1))
        shares, z = special.softmax(logs, 0), np.vstack([z, -z])
        effective = 1 / np.square(shares).sum(0)
        error = np.mean(np.sqrt(np.maximum(1 / effective - 1 / size, 0)))
        if (most := most - size) < size or error < (_ERROR if size * elements.size > _CHEAP else _ERROR / 4):
            return log_sum(np.array(found[-2:])) - np.log(size * (1.5 if found[1:] else 1))
        trust = (effective / (effective + 2 * width + 4))[:, None]
        shift, squares = shares.T @ z, shares.T @ (z[:, :, None] * z[:, None]).reshape(size, -1)
        second = (trust * squares + (1 - trust) * np.eye(width).ravel()).reshape(-1, width, width)
        shift *= trust
        centre = centre + (root @ shift[..., None])[..., 0]
        root, size = root @ np.linalg.cholesky(second - shift[:, :, None] * shift[:, None]), 2 * size


def _standard_draws(pairs: int, width: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Points (pairs, width), and log weights with which they and their mirror images integrate a Gaussian exactly."""
    z = rng.standard_normal((pairs, width))
    z = np.linalg.solve(np.linalg.cholesky(z.T @ z / pairs), z.T).T
    z[::_WIDE] *= _WIDER
    half = np.square(z).sum(1) / 2
    weights = -np.logaddexp(np.log(_WIDE - 1) - half, -half / _WIDER**2 - width * np.log(_WIDER))
    return z, weights - log_sum(weights - half) + width / 2 * np.log(2 * np.pi) - np.log(2)


def _start(query: Query, own: list[Variable], size: int) -> tuple[np.ndarray, np.ndarray]:
    """The centre (elements, d) of q, and the Cholesky factor of its covariance within each variable."""
    (centre, sds), start = unconstrained(query, own, size, _VAGUEST), 0
    root = sds[..., None] * np.eye(sds.shape[1])
    for x in own:
        span = slice(start, start := start + entries(x) // size)
        if isinstance(x.family, Gaussian) and len(x.full_shape) == 2 and x.shape:
            root[:, span, span] = np.linalg.cholesky(query.marginal(x).cov * (1 + 1e-12 * np.eye(x.shape[0])))
    return centre, root
