"""Calling a user's log-density and gradient, and naming what is wrong with them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import ModelError, NumericalError
from ..special import LOG_ZERO
from .inputs import Shape, sum_to

_MOST_SAMPLES = 256  # in one call, because the function may hold far more data than it shows
_MOST_ENTRIES = 2**21
_STEPS = np.array([1e-1, 1e-2, 1e-3, 1e-5, 1e-7])  # in sds, for finite differences
_PROBES = 7


@dataclass(eq=False)
class Calls:
    """Arrays here are (samples, *plates, *value), of length 1 along a plate that an input lacks.

    `orders` gives the positions in `plates` of each input's own, in its own order. If `folded`,
    the first plate stands for like factors, which the function sees one at a time.
    """

    name: str
    log_density: Callable[..., Any]
    grad: Callable[..., Any] | None
    plates: Shape
    orders: Sequence[tuple[int, ...]]
    discrete: Sequence[bool]
    folded: bool = False
    _gradient_calls: int = 0

    def _arguments(self, arrays: Sequence[np.ndarray], member: int) -> list[np.ndarray]:
        arguments = []
        for array, order, discrete in zip(arrays, self.orders, self.discrete):
            own = [1 + i for i in order if i or not self.folded]
            moved = np.moveaxis(array, own, range(1 + len(self.plates) - len(own), 1 + len(self.plates)))
            others: list[Any] = [slice(None)] + [0] * (len(self.plates) - len(own))
            if self.folded and 0 in order:
                others[1] = member
            argument = moved[tuple(others)].astype(np.intp if discrete else float, copy=False).view()
            argument.flags.writeable = False
            arguments.append(argument)
        return arguments

    def _call(self, function: Callable[..., Any], arguments: list[np.ndarray]) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            shapes = ", ".join(str(argument.shape) for argument in arguments)
            error.add_note(f"The black box {self.name!r} was given the shapes {shapes}; the first axis is of samples.")
            raise

    def _require_finite(self, what: str, values: np.ndarray, arguments: list[np.ndarray]) -> None:
        if not np.isfinite(values).all():
            sample, *where = (int(i) for i in np.argwhere(~np.isfinite(values))[0])
            inputs = ", ".join(np.array2string(x[sample], precision=4, threshold=8) for x in arguments)
            raise NumericalError(
                f"{self.name!r}: {what} returned {values[(sample, *where)]}{f' at {where}' if where else ''} for the "
                f"inputs {inputs}. It must be finite wherever q has mass: use stable forms such as np.logaddexp, "
                "and a Gamma, Beta or Dirichlet variable for an input that is constrained."
            )

    def _chunks(self, arrays: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
        width = max(math.prod(self.plates), *(math.prod(array.shape[1:]) for array in arrays))
        step = min(_MOST_SAMPLES, max(2, _MOST_ENTRIES // width))
        return [[array[start : start + step] for array in arrays] for start in range(0, len(arrays[0]), step)]

    @property
    def _members(self) -> range:
        return range(self.plates[0] if self.folded else 1)

    def _values(self, arrays: Sequence[np.ndarray], may_forbid: bool) -> np.ndarray:
        results = []
        for member in self._members:
            arguments = self._arguments(arrays, member)
            values = np.asarray(self._call(self.log_density, arguments))
            if values.shape != (needed := (len(arrays[0]), *self.plates[self.folded :])):
                raise ModelError(
                    f"{self.name!r}: log_density returned shape {values.shape}, and must return {needed}: one value "
                    "for each sample and plate element. Sum over any other axis, or list its plate in plates=."
                )
            if values.dtype.kind not in "fiub":
                raise ModelError(f"{self.name!r}: log_density returned {values.dtype} values, and not real numbers.")
            values = np.maximum(values, LOG_ZERO, dtype=float) if may_forbid else values
            self._require_finite("log_density", values, arguments)
            results.append(values)
        return np.stack(results, 1) if self.folded else results[0]

    def values(self, arrays: Sequence[np.ndarray], plates: Shape, may_forbid: bool = False) -> np.ndarray:
        """(samples, *plates), summed over those of length 1. With `may_forbid`, -inf marks an impossible state."""
        parts = (self._values(chunk, may_forbid).astype(float, copy=False) for chunk in self._chunks(arrays))
        return np.concatenate([sum_to(part, plates, 1) for part in parts])

    def _gradient(self, found: Any, position: int, arguments: list[np.ndarray], like: np.ndarray) -> np.ndarray:
        gradient, argument = np.asarray(found, dtype=float), arguments[position]
        if gradient.shape != argument.shape:
            raise ModelError(
                f"{self.name!r}: grad returned shape {gradient.shape} for input {position + 1}, whose shape is "
                f"{argument.shape}. Return a tuple with one gradient for each input, of that input's shape."
            )
        self._require_finite(f"grad, for input {position + 1},", gradient, arguments)
        own = [i for i in self.orders[position] if i or not self.folded]
        gradient = np.moveaxis(gradient, range(1, 1 + len(own)), 1 + np.argsort(np.argsort(own)))
        return gradient.reshape((len(like), 1, *like.shape[2:]) if self.folded else like.shape)

    def _gradients(self, arrays: Sequence[np.ndarray], wanted: Sequence[int]) -> list[np.ndarray]:
        assert self.grad is not None
        results = []
        for member in self._members:
            arguments = self._arguments(arrays, member)
            found = self._call(self.grad, arguments)
            found = found if isinstance(found, tuple | list) else (found,)
            if len(found) != len(arrays):
                raise ModelError(
                    f"{self.name!r}: grad returned {len(found)} gradients for {len(arrays)} inputs. Return a tuple "
                    "with one for each, and None for a known or discrete input."
                )
            results.append([self._gradient(found[i], i, arguments, arrays[i]) for i in wanted])
        if not self.folded:
            return results[0]
        columns = (np.concatenate(column, 1) for column in zip(*results))
        return [sum_to(column, arrays[i].shape[1:2], 1) for i, column in zip(wanted, columns)]

    def gradients(self, arrays: Sequence[np.ndarray], wanted: Sequence[int]) -> dict[int, np.ndarray]:
        """Of the sum over the plates, by each wanted input. They are checked at first, and then ever less often."""
        columns = zip(*(self._gradients(chunk, wanted) for chunk in self._chunks(arrays)))
        found = {position: np.concatenate(column) for position, column in zip(wanted, columns)}
        self._gradient_calls += 1
        for position in wanted if math.isqrt(self._gradient_calls) ** 2 == self._gradient_calls else ():
            self._check_gradient(arrays, position, found[position])
        return found

    def _check_gradient(self, arrays: Sequence[np.ndarray], position: int, gradient: np.ndarray) -> None:
        """Compares it with finite differences, on the lines from a few samples toward others."""
        samples = len(gradient)
        here = np.linspace(0.35 * samples, 0.65 * samples, _PROBES).astype(int)
        there = (here + samples // 4 + 1) % samples
        start, end = arrays[position][here], arrays[position][there]
        direction = end - start
        if start.min() > 0 and end.min() > 0:  # so that a step back stays positive, and in a simplex
            direction = direction / np.maximum(np.abs(direction / start).max(), 1.0)
        if max(start.max(), end.max()) < 1:
            direction = direction / np.maximum(np.abs(direction / (1 - start)).max(), 1.0)
        probes, (measured, size) = [array[here] for array in arrays], np.empty((2, len(_STEPS), _PROBES))

        def values_at(step: float) -> np.ndarray:
            probes[position] = start + step * direction
            return np.concatenate([self._values(chunk, False) for chunk in self._chunks(probes)]).reshape(_PROBES, -1)

        for i, step in enumerate(_STEPS):
            ahead = values_at(step)
            measured[i] = np.subtract(ahead, values_at(-step), dtype=float).sum(-1) / (2 * step)
            size[i] = np.abs(ahead).sum(-1)
        precision = np.finfo(np.float32 if ahead.dtype == np.float32 else float).eps
        claimed = (gradient[here] * direction).reshape(_PROBES, -1).sum(-1)
        size += np.abs(gradient[here] * start).reshape(_PROBES, -1).sum(-1)
        allowed = 0.01 * np.abs(measured) + 30 * precision * size / _STEPS[:, None]
        # A step tells the truth where the next shorter one agrees with it. Kinks may spoil a few samples.
        sound = (np.abs(np.diff(measured, axis=0)) <= 0.005 * np.abs(measured[1:])).any(0)
        agrees = (np.abs(measured - claimed) <= 0.01 * np.abs(measured)).any(0)
        wrong = sound & ~(np.abs(measured - claimed) <= allowed)[:3].any(0) & ~agrees
        if 2 * wrong.sum() > _PROBES:
            probe = np.flatnonzero(wrong)[0]
            raise ModelError(
                f"{self.name!r}: grad is wrong for input {position + 1}. Along one direction it gives the slope "
                f"{claimed[probe]:.6g}, and finite differences of log_density give {measured[2, probe]:.6g}. "
                "Correct grad, or leave it out."
            )
