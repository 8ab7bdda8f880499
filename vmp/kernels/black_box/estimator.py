"""Estimating the expectation and its derivatives, on as many points as its error calls for."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...errors import ModelError
from .. import linalg
from . import designs
from .calls import Calls
from .designs import Design, Quadratic
from .inputs import Constrained, Gaussians, Inputs, Known, States, sum_to

_TARGET = 0.005  # nats of standard error for each element, which is about as many sds in its belief
_EXACT = 1e-7  # nats for each element between two rules of quadrature
_MOST_SAMPLES = 2**15
_MOST_VALUES = 2**23  # samples times elements
_AT_ONCE, _MANY = 2**18, 1000  # values that are held together, on that many elements or more
_GRID_NODES = {0: (1,), 1: (10, 20, 40, 80, 160), 2: (8, 16, 32, 64), 3: (6, 12, 24), 4: (5, 9, 13), 5: (4, 7)}
_AUTO_GRID = 3  # dimensions
_WIDEST_REGRESSION = 40  # dimensions
_JOINT_STATES = (4096, 16)  # that are summed exactly: alone, and beside continuous inputs


class Group(NamedTuple):
    """How to build one `Inputs` from the next `moments`, and which of the function's inputs it is."""

    build: Callable[..., Inputs]
    moments: int
    positions: tuple[int, ...]


class Estimate(NamedTuple):
    """`slopes` are keyed by inputs. `bend` is the largest curvature for an element: about 1 near the optimum."""

    value: float
    error: float
    bend: float
    slopes: dict[Inputs, list[np.ndarray]]


def chosen_method(method: str, has_grad: bool, dimensions: int, joint_states: int) -> str:
    """The method that serves this many continuous dimensions and discrete states in each element."""
    summable = joint_states <= _JOINT_STATES[dimensions > 0]
    if method == "auto":
        low = dimensions <= _AUTO_GRID and summable
        method = "quadrature" if low else "reparameterize" if has_grad and dimensions else "score"
    if method == "quadrature" and (dimensions not in _GRID_NODES or not summable):
        raise ModelError(
            f"quadrature serves up to {max(_GRID_NODES)} dimensions and {_JOINT_STATES[dimensions > 0]} joint states, "
            f'and the inputs have {dimensions} and {joint_states:,}. Use method="auto".'
        )
    if method == "score" and dimensions > _WIDEST_REGRESSION:
        raise ModelError(
            f"without a gradient the inputs may have {_WIDEST_REGRESSION} dimensions, and these have {dimensions}. "
            "Give grad=, or pass only what each element reads, such as X @ w in place of w."
        )
    return method


@dataclass(eq=False)
class Estimator:
    """From the moments: the value, its error, and then its derivative by each latent moment."""

    calls: Calls
    groups: Sequence[Group]
    method: str

    def __call__(self, *moments: np.ndarray) -> list[np.ndarray]:
        waiting = map(np.asarray, moments)  # the user's function is written for NumPy, so a GPU's arrays come back
        inputs = {group.build(*(next(waiting) for _ in range(group.moments))): group.positions for group in self.groups}
        problem = _Problem(self.calls, inputs, self.method)
        value, error, _, slopes = problem.by_quadrature() if self.method == "quadrature" else problem.by_sampling()
        return [np.asarray(value), np.asarray(error), *(slope for one in inputs for slope in slopes.get(one, ()))]


class _Problem:
    """One q over the inputs."""

    def __init__(self, calls: Calls, inputs: dict[Inputs, tuple[int, ...]], method: str) -> None:
        self.calls, self.inputs = calls, inputs
        self.discrete = [one for one in inputs if isinstance(one, States)]
        self.continuous = [one for one in inputs if isinstance(one, Gaussians | Constrained)]
        latent = [one for one in inputs if not isinstance(one, Known)]
        self.plates = np.broadcast_shapes(*(one.plates for one in latent), (1,) * len(calls.plates))
        self.fewest = min((one.fewest for one in latent), default=1)
        self.smooth = sum(one.dimensions for one in self.continuous)
        self.coordinates = [(one, i) for one in self.discrete for i in range(one.dimensions)]
        self.pathwise = calls.grad is not None and self.smooth > 0 and method != "score"
        self.pathwise &= method == "reparameterize" or not self.discrete
        joint_states = math.prod(one.states for one, _ in self.coordinates)
        self.summed = bool(self.discrete) and not self.pathwise and joint_states <= _JOINT_STATES[self.smooth > 0]
        drawn = [*self.continuous, *([] if self.summed else self.discrete)]
        ends = np.cumsum([one.dimensions for one in drawn])
        self.columns: dict[Inputs, slice] = {one: slice(end - one.dimensions, end) for one, end in zip(drawn, ends)}
        self.dimensions = int(ends[-1]) if len(ends) else 0
        repeats = joint_states if self.summed else 1 + sum(one.states for one, _ in self.coordinates)
        self.most = min(_MOST_SAMPLES, _MOST_VALUES // math.prod(calls.plates)) // repeats

    def by_quadrature(self) -> Estimate:
        estimate = None
        for count, nodes in enumerate(_GRID_NODES[self.smooth]):
            design, coarser = designs.grid(self.smooth, nodes), estimate
            if count > 1 and len(design.weights) > self.most:
                break
            estimate = self._estimate(design)
            estimate = estimate._replace(error=0.0 if coarser is None else abs(estimate.value - coarser.value))
            if count and estimate.error <= _EXACT * self.fewest * max(estimate.bend, 1.0) ** 3:
                break
        assert estimate is not None
        return estimate

    def by_sampling(self) -> Estimate:
        if not self.dimensions:
            return self.by_quadrature()
        least = 8 * (self.smooth if self.pathwise else (self.smooth + 1) * (self.smooth + 2) // 2)
        samples = 2 ** math.ceil(math.log2(max(least, 256)))
        while True:
            estimate = self._estimate(designs.pairs(self.dimensions, self.smooth, samples))
            # Far from the optimum the gradient is large, and a rough one will do.
            excess = estimate.error / (_TARGET * self.fewest * max(estimate.bend / 2, 1.0) ** 2)
            if not excess > 1 or 2 * samples > self.most:
                return estimate
            samples = 2 ** min(math.ceil(math.log2(max(excess**2, 4) * samples)), int(math.log2(self.most)))

    def _sums(self, design: Design) -> tuple[np.ndarray, Quadratic, dict]:
        """The total at each point, the quadratic that fits those, and the slopes."""
        arrays: list[np.ndarray] = [np.empty(0)] * len(self.calls.orders)
        for one, positions in self.inputs.items():
            if one in self.columns or isinstance(one, Known):
                for position, array in zip(positions, one.draw(design.points[:, self.columns.get(one, slice(0))])):
                    arrays[position] = array
        values, slopes = (self._over_states if self.summed else self._at_samples)(design, arrays)
        totals = values.reshape(len(values), -1).sum(1)
        fit = self._pathwise(design, arrays, slopes) if self.pathwise else self._score(design, values, totals, slopes)
        return totals, fit, slopes

    def _streamed(self, design: Design) -> tuple[np.ndarray, Quadratic, dict]:
        """The same, a few points at a time. With Gaussian inputs alone, all is linear in each point's values."""
        width = math.prod(self.calls.plates)
        is_linear = not self.discrete and all(isinstance(one, Gaussians) for one in self.continuous)
        if not is_linear or width < _MANY or width * len(design.weights) <= _AT_ONCE:
            return self._sums(design)
        parts = map(self._sums, design.parts(max(_AT_ONCE // width, 2)))
        totals, fit, slopes = next(parts)
        for more, own_fit, own in parts:
            totals, fit = np.append(totals, more), Quadratic(*map(np.add, fit, own_fit))
            slopes = {one: list(map(np.add, slopes[one], own[one])) for one in slopes}
        return totals, fit, slopes

    def _estimate(self, design: Design) -> Estimate:
        totals, fit, slopes = self._streamed(design)
        rest = totals - fit.at(design.points[:, : self.smooth])
        # The value has no error from what is odd in the points, but a gradient from values alone does.
        spread = (rest[: len(rest) // 2 * 2].reshape(-1, 2).mean(1) * 2**0.5) if self.pathwise else rest
        bends = np.abs(linalg.diagonal(fit.bend))
        bend = max((bends[self.columns[one]].max() / math.prod(one.plates) for one in self.continuous), default=0.0)
        error = float(spread.std() / len(rest) ** 0.5)
        return Estimate(float(design.weights @ totals), error, min(float(bend), 1e12), slopes)

    # Discrete inputs

    def _conditionals(self, expectations: Iterator[np.ndarray]) -> dict[Inputs, list[np.ndarray]]:
        """From the expected value (*plates,) given each state of each coordinate, in turn."""
        slopes: dict[Inputs, list[np.ndarray]] = {}
        for one in self.discrete:
            found = [sum_to(next(expectations), one.plates) for _ in range(one.dimensions * one.states)]
            slopes[one] = [np.stack(found, -1)]
        return slopes

    def _at_samples(self, design: Design, arrays: list[np.ndarray]) -> tuple[np.ndarray, dict]:
        """Each discrete coordinate is set to each of its states in turn, so that rare states are judged too."""

        def given(one: States, coordinate: int, state: int) -> np.ndarray:
            (position,) = self.inputs[one]
            changed = arrays[position].copy()
            changed.reshape(-1, one.dimensions)[:, coordinate] = state
            values = self.calls.values([*arrays[:position], changed, *arrays[position + 1 :]], self.plates)
            return np.tensordot(design.weights, values, 1)

        expectations = (given(one, i, state) for one, i in self.coordinates for state in range(one.states))
        return self.calls.values(arrays, self.plates), self._conditionals(expectations)

    def _over_states(self, design: Design, arrays: list[np.ndarray]) -> tuple[np.ndarray, dict]:
        """The exact average over every joint state."""
        states = np.indices([one.states for one, _ in self.coordinates]).reshape(len(self.coordinates), -1)
        count, samples = states.shape[1], len(design.weights)
        arrays = [np.broadcast_to(x, (count, *x.shape)).reshape(count * len(x), *x.shape[1:]) for x in arrays]
        for one in self.discrete:
            own = states[[owner is one for owner, _ in self.coordinates]].T.repeat(samples, 0)
            own = own.reshape(len(own), *(1,) * len(one.plates), *one.shapes[0])
            arrays[self.inputs[one][0]] = np.broadcast_to(own, (len(own), *one.plates, *one.shapes[0]))
        values = self.calls.values(arrays, self.plates, may_forbid=not self.smooth)
        values = values.reshape(count, samples, *self.plates)
        probs = [np.moveaxis(one.probs[..., i, row], -1, 0) for (one, i), row in zip(self.coordinates, states)]
        means = np.tensordot(design.weights, values, (0, 1))

        def expectations() -> Iterator[np.ndarray]:
            for i, (one, _) in enumerate(self.coordinates):
                weighted = math.prod(probs[:i] + probs[i + 1 :]) * means
                yield from (weighted[states[i] == state].sum(0) for state in range(one.states))

        return (np.expand_dims(math.prod(probs), 1) * values).sum(0), self._conditionals(expectations())

    # Continuous inputs. Each way adds their slopes, and returns the quadratic that fits the total.

    def _score(self, design: Design, values: np.ndarray, totals: np.ndarray, slopes: dict) -> Quadratic:
        for one in self.continuous:
            own, normals = self.columns[one], design.points[:, : self.smooth]
            is_shared = math.prod(one.plates) == 1
            summed = totals.reshape(-1, *one.plates) if is_shared else sum_to(values, one.plates, 1)
            fit = design.fit(summed)
            if isinstance(one, Gaussians):
                slopes[one] = one.from_quadratic(*fit.of(own))
            else:  # with the other inputs' share of the quadratic taken out
                others = fit.at(normals) - fit.of(own).at(normals[:, own])
                slopes[one] = one.from_values(normals[:, own], design.weights, summed - others)
        return design.fit(totals)

    def _pathwise(self, design: Design, arrays: list[np.ndarray], slopes: dict) -> Quadratic:
        gradients = self.calls.gradients(arrays, [position for one in self.continuous for position in self.inputs[one]])
        normals, weights = design.points[:, : self.smooth], design.weights
        pulled = np.empty_like(normals)
        for one in self.continuous:
            own, found = self.columns[one], [gradients[position] for position in self.inputs[one]]
            slopes[one], pulled[:, own] = one.from_gradients(normals[:, own], weights, found)
        return Quadratic(weights @ pulled, pulled.T @ (weights[:, None] * normals))
