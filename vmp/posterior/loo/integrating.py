"""Integrating out the variables that only a few observations inform (Li, Qiu, Zhang and Feng, 2016).

Leaving a row out moves its own variables too far for importance weights to follow. So a row's density is taken given
the shared variables alone: the integral of all the factors over its group's variables, divided by that without the row.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import combinations, product
from typing import Any

import numpy as np

from ...families import Beta, Gamma, Gaussian
from ...families.categorical import Discrete
from ...families.mixture import log_sum
from ...graph.expressions import Indexed, Previous, referent
from ...graph.groups import PREDICTIVE
from ...graph.nodes import FactorNode, Variable
from ...graph.plates import Plate
from ...kernels import linalg
from ..beliefs import Draws, entries
from ..prediction.log_factors import LogFactor
from ..prediction.own_coordinates import unconstrained, values_at
from ..prediction.query import Query, parents_of
from ..prediction.score import Elements
from .units import Units

_MOST_UNITS, _MOST_STATES, _MOST_COORDINATES = 50, 64, 12  # of one group
_STEPS = np.linspace(-4, 4, 21)  # of the trapezoid rule in the inverse sinh, which reaches 27 sds
_RECENTRINGS = 2
_SHARPEST = 1e10  # times q's precision; past it, rounding swamps a unit's part of a quadratic

Integrand = Callable[[np.ndarray], np.ndarray]  # coordinates (samples, groups, d) to logs (samples, columns)


class Groups:
    """The elements of a plate, with their own `gates` and `reals`, which are independent given all other variables.

    Integrals come in columns: one for each group, and then one for each unit, with that unit left out.
    """

    def __init__(
        self, query: Query, units: Units, plate: Plate, gates: list[Any], reals: list[Variable], quadratic: bool
    ) -> None:
        graph, self.variables = query.model, gates + reals
        self._query, self._units, self._gates, self._reals, self._size = query, units, gates, reals, plate.size
        touching = dict.fromkeys(node for x in self.variables for node in graph.factors_of(x))
        self.others = [x for x in touching if x not in units.nodes and not _is_barren(query, x)]
        self.chains = [x for x in self.variables if any(node.steps for node in graph.densities(x))]
        nodes = [node for node in self.others + units.nodes if node.out not in self.chains]
        self._elements = Elements(plate, nodes, self.variables)
        self._owners: Any = units.owners(self._elements)
        self.apart = self._owners is not None and not self._elements.linked
        self.apart &= all(self._elements.anchor(node.plates) is not None for node in self.others)
        self.apart &= not any(_reads_before(node, self.variables) for node in nodes)
        self._width = sum(map(entries, reals)) // max(plate.size, 1)
        self._quadratic = quadratic

    @cached_property
    def factors(self) -> list[LogFactor]:
        """Of the `others`."""
        return list(map(LogFactor, self.others))

    @property
    def evaluations(self) -> int:
        """Of the factors, for one draw."""
        d = self._width
        points = (
            1 if not d else (d + 1) * (d + 2) // 2 + d**3 // 10 if self._quadratic else len(_STEPS) + 3 * _RECENTRINGS
        )
        return points * math.prod(x.family.states for x in self._gates) * (2 if self.chains else 1)

    def is_quadratic(self, draws: Draws) -> bool:
        """Whether the factors are Gaussian in the reals, as judged at some draws of the others."""
        probe = np.broadcast_to(1.7 * np.cos(np.arange(self._width)), (1, self._size, self._width))
        for integrand in self._integrands(draws, np.arange(self._size) % 2 == 0):
            used = (np.r_[np.arange(self._size), self._owners] % 2 == 0) | (not self.chains)
            value, slope, curve = _fitted(integrand, np.zeros(probe.shape), 1.0)
            expected = value + slope @ probe[0, 0] - 0.5 * curve @ probe[0, 0] @ probe[0, 0]
            close = np.isclose(integrand(probe), expected, rtol=1e-8, atol=1e-5) & (linalg.diagonal(curve) > 0).all(-1)
            if not (close | ~used | (value < -1e7)).all():
                return False
        return True

    def logs(self, draws: Draws) -> np.ndarray:
        """(samples, units): each unit's log density given the draws and the rest of its group."""
        colours = [np.arange(self._size) % 2 == i for i in (0, 1)] if self.chains else [np.ones(self._size, bool)]
        found = np.zeros(())
        for colour in colours:  # a chain's steps are apart given their neighbours
            total = _log_total(map(self._integral, self._integrands(draws, colour)))
            without = np.where(self._alone, 0.0, total[:, self._size :])
            found = np.where(colour[self._owners], total.take(self._owners, 1) - without, found)
        return found

    @cached_property
    def _alone(self) -> np.ndarray:
        """The units without which only a prior is left, whose integral is known."""
        priors = not self.chains and all(node.out in self.variables for node in self.others)
        priors = priors and all(self._query.model.densities(x) for x in self.variables)
        copies = self._units.total((self._units.copies > 0)[None] * 1.0, self._elements)[0]
        return (copies[self._owners] == 1) & (self._units.copies > 0) & priors

    def _integrands(self, draws: Draws, colour: np.ndarray) -> Iterator[Integrand]:
        """One for each joint state of the gates. A chain keeps its drawn values outside the `colour`."""
        for states in product(*(range(x.family.states) for x in self._gates)):
            known = {x: np.full((1,) * (1 + len(x.plates + x.shape)), state) for x, state in zip(self._gates, states)}

            def integrand(coordinates: np.ndarray, known: Draws = known) -> np.ndarray:
                own, log_jacobian = self._values(coordinates)
                own = own | known
                own |= {x: np.where(colour, own[x], draws[x]) for x in self.chains}
                return self._columns(draws | own, log_jacobian)

            yield integrand

    def _values(self, coordinates: np.ndarray) -> tuple[Draws, Any]:
        """The reals at some coordinates, which are unconstrained and in q's sds; and the log Jacobians."""
        centre, steps, log_volume = self._frame
        values, log_jacobian = values_at(self._reals, centre + steps * coordinates)
        return values, log_jacobian + log_volume

    @cached_property
    def _frame(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        centre, sds = unconstrained(self._query, self._reals, self._size, vaguest=1.0)
        return centre, sds, np.log(sds).sum(1)

    def _columns(self, values: Draws, log_jacobian: Any) -> np.ndarray:
        rest = np.zeros((1, self._size)) + log_jacobian
        for node, factor in zip(self.others, self.factors):
            logs = self._elements.total(factor(values), node.plates)
            onward = node.steps == "later" and node.out in self.chains  # the next step reads this one
            rest = rest + logs + (np.pad(logs[:, 1:], ((0, 0), (0, 1))) if onward else 0.0)
        own = self._units.logs(values, floored=not self._quadratic)
        seen = self._units.total(own, self._elements)
        return np.hstack([rest + seen, rest.take(self._owners, 1) + (seen.take(self._owners, 1) - own)])

    def _integral(self, integrand: Integrand) -> np.ndarray:
        centre = np.zeros((1, self._size, self._width))
        if not self._width:
            return integrand(centre)
        if self._quadratic:
            value, slope, curve = _fitted(integrand, centre, 1.0)
            inverse, logdet = linalg.invert(curve)
            gain = np.vecdot(slope, linalg.apply(inverse, slope)) - logdet + self._width * np.log(2 * np.pi)
            return np.where((np.abs(curve) < _SHARPEST).all((-2, -1)), value + 0.5 * gain, np.nan)
        scale = np.ones(centre.shape)
        for _ in range(_RECENTRINGS):  # Newton's steps, so that the rule adapts to each draw
            _, slope, curve = (x[:, : self._size] for x in _fitted(integrand, centre, scale))
            sound = np.isfinite(slope) & (curve[..., 0] > 1e-2)
            sd = np.where(sound, curve[..., 0], 1.0) ** -0.5
            centre, scale = centre + scale * np.clip(np.where(sound, slope * sd**2, 0.0), -5, 5), scale * sd
        total = _log_total(integrand(centre + scale * np.sinh(step)) + np.log(np.cosh(step)) for step in _STEPS)
        return total + np.log(scale[..., 0] * (_STEPS[1] - _STEPS[0]))[:, np.r_[np.arange(self._size), self._owners]]


def _log_total(terms: Iterable[np.ndarray]) -> np.ndarray:
    """One that is NaN counts for nothing."""
    return log_sum(np.fmax(np.stack(np.broadcast_arrays(*terms)), -np.inf))


def _fitted(integrand: Integrand, centre: np.ndarray, scale: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The value, the slope and the negated curvature of a quadratic through points one `scale` apart."""
    eye, value = np.eye(centre.shape[-1]), integrand(centre)
    above, below = (np.stack([integrand(centre + sign * scale * unit) for unit in eye], -1) for sign in (1, -1))
    curve = (2 * value[..., None] - above - below)[..., None] * eye
    for i, j in combinations(range(len(eye)), 2):
        both = integrand(centre + scale * (eye[i] + eye[j]))
        curve[..., i, j] = curve[..., j, i] = above[..., i] + above[..., j] - both - value
    return value, (above - below) / 2, curve


def _is_barren(query: Query, node: FactorNode) -> bool:
    return node.out is not None and query.model.groups.kind_of(node.out) == PREDICTIVE


def _reads_before(node: FactorNode, variables: list[Variable]) -> bool:
    steps = (x for x in node.walk() if isinstance(x, Indexed) and any(isinstance(i, Previous) for i in x.children[1:]))
    return any(referent(part) in variables for part in steps)


def own_variables(query: Query, units: Units, most: float) -> Groups | None:
    """The finest groups whose variables can be integrated out in `most` evaluations of the factors."""
    latent = [x for x in query.ancestry(parents_of(units.nodes)) if x.observed is None and x.plates]
    latent = [x for x in latent if query.has_belief(x) and not _is_wide_chain(query, x)]
    for plate in sorted(dict.fromkeys(x.plates[0] for x in latent), key=lambda plate: -plate.size):
        if not plate.size or units.size > _MOST_UNITS * plate.size:
            break
        own = [x for x in latent if x.plates[0] is plate]
        scalars = [x for x in own if entries(x) == plate.size]
        gates: list[Any] = [x for x in scalars if isinstance(x.family, Discrete)]
        gates = gates if math.prod(x.family.states for x in gates) <= _MOST_STATES else []
        gaussians = [x for x in own if isinstance(x.family, Gaussian)]
        options = [(gaussians, True)] * (0 < sum(map(entries, gaussians)) <= _MOST_COORDINATES * plate.size)
        options += [([x], False) for x in scalars if isinstance(x.family, Gaussian | Gamma | Beta)][:1]
        for reals, quadratic in options + [([], False)] * bool(gates):
            groups = Groups(query, units, plate, gates, reals, quadratic)
            if groups.apart and groups.evaluations <= most:
                probe = query.draw(parents_of(groups.others + units.nodes) + groups.chains, 2, np.random.default_rng(0))
                if not quadratic or groups.is_quadratic(probe):
                    return groups
    return None


def _is_wide_chain(query: Query, variable: Variable) -> bool:
    densities = [node for node in query.model.densities(variable) if node.steps]
    return bool(densities) and bool(variable.shape or variable.plates[1:] or any(x.on_support for x in densities))
