"""The messages of many like discrete factors: sum-product and max-product (Kschischang, Frey and Loeliger, 2001).

Everything is a log. A factor has one *slot* for each variable that it reads, and its messages are one column, with the
slots' states end to end. A *cavity* is a belief less the factor's own message. A state that a message has ruled out
stays out of the cavity too, which changes no belief: it is the convention 0 / 0 = 0.
"""

import math
from typing import NamedTuple

import numpy as np

from .compiled import inlined, kernel, plain
from .special import IMPOSSIBLE, LOG_ZERO

# A row of a circuit is (operation, a, b, truth table). Its inputs come before it, and the last row must hold.
IS = 0  # the slot a is in the state `known[b]`
SAME = 1  # the slots a and b are in one state
KNOWN = 2  # `known[b]` is not 0
GATE = 3  # of the rows a and b: the bit 2 a + b of the truth table

_FLOOR = -1e6  # of a message that is not a true zero. Around loops it may fall without end, and take digits with it.
_SAFE = -650.0  # a product of probabilities that is over this has not underflowed
_NOTHING, _NO_GATES = np.zeros((0, 0)), np.zeros((0, 4), np.int64)


class Potentials(NamedTuple):
    """The functions of some like factors, as `logs` (1 or factors, joint states) or as a `circuit`."""

    logs: np.ndarray
    scaled: np.ndarray  # exp(logs - peaks)
    peaks: np.ndarray
    depths: np.ndarray  # the least of logs - peaks that is not a zero
    circuit: np.ndarray
    known: np.ndarray  # (values, factors)

    def of(self, factors: np.ndarray) -> "Potentials":
        """Those of some factors. A kernel that is given more factors than there are functions cycles through them."""
        logs, scaled, peaks, depths = (x[factors] if len(x) > 1 else x for x in self[:4])
        return Potentials(
            logs, scaled, peaks, depths, self.circuit, plain(self.known[:, factors]) if len(self.known) else self.known
        )


def of_table(logs: np.ndarray) -> Potentials:
    logs = plain(np.where(logs < IMPOSSIBLE, -np.inf, logs))
    peaks = np.maximum(logs.max(1), LOG_ZERO)
    below = logs - peaks[:, None]
    return Potentials(logs, np.exp(below), peaks, below.min(1, where=below > -np.inf, initial=0.0), _NO_GATES, _NOTHING)


def of_circuit(circuit: np.ndarray, known: np.ndarray) -> Potentials:
    return Potentials(_NOTHING, _NOTHING, np.zeros(0), np.zeros(0), circuit, plain(known))


@inlined
def _plus(a: float, b: float, maximum: bool) -> float:
    high, low = max(a, b), min(a, b)
    return high if maximum or not low - high > -37.0 else high + math.log1p(math.exp(low - high))


@inlined
def _next_states(at: np.ndarray, starts: np.ndarray) -> None:
    for slot in range(len(at) - 1, -1, -1):
        at[slot] += 1
        if at[slot] < starts[slot + 1]:
            break
        at[slot] = starts[slot]


@inlined
def _by_probabilities(
    table: np.ndarray, starts: np.ndarray, probs: np.ndarray, out: np.ndarray, at: np.ndarray, before: np.ndarray
) -> None:
    out[:] = 0.0
    if len(at) == 2:
        width = starts[2] - starts[1]
        for i in range(starts[1]):
            for j in range(width):
                out[i] += table[i * width + j] * probs[starts[1] + j]
                out[starts[1] + j] += table[i * width + j] * probs[i]
        return
    for value in table:
        if value > 0:
            for slot in range(len(at)):
                before[slot] = value
                value *= probs[at[slot]]
            after = 1.0
            for slot in range(len(at) - 1, -1, -1):
                out[at[slot]] += before[slot] * after
                after *= probs[at[slot]]
        _next_states(at, starts)


@kernel
def _by_logs(
    table: np.ndarray,
    starts: np.ndarray,
    cavity: np.ndarray,
    out: np.ndarray,
    at: np.ndarray,
    before: np.ndarray,
    maximum: bool,
) -> None:
    out[:] = -np.inf
    for value in table:
        if value > -np.inf:
            for slot in range(len(at)):
                before[slot] = value
                value += cavity[at[slot]]
            after = 0.0
            for slot in range(len(at) - 1, -1, -1):
                out[at[slot]] = _plus(out[at[slot]], before[slot] + after, maximum)
                after += cavity[at[slot]]
        _next_states(at, starts)


@kernel
def _by_circuit(
    circuit: np.ndarray,
    known: np.ndarray,
    starts: np.ndarray,
    cavity: np.ndarray,
    out: np.ndarray,
    work: np.ndarray,
    maximum: bool,
) -> None:
    """A formula is a tree, so a pass up it and a pass down give every message, at a cost linear in its size."""
    up, down = work[0], work[1]
    work[:], out[:] = -np.inf, -np.inf
    for row in range(len(circuit)):
        operation, a, b, truth = circuit[row, 0], circuit[row, 1], circuit[row, 2], circuit[row, 3]
        if operation == KNOWN:
            up[row, int(known[b] != 0)] = 0.0
        elif operation == GATE:
            for case in range(4):
                value = truth >> case & 1
                up[row, value] = _plus(up[row, value], up[a, case >> 1] + up[b, case & 1], maximum)
        else:
            for i in range(starts[a + 1] - starts[a]):
                for j in range(1 if operation == IS else starts[b + 1] - starts[b]):
                    value = int(i == (known[b] if operation == IS else j))
                    weight = cavity[starts[a] + i] + (0.0 if operation == IS else cavity[starts[b] + j])
                    up[row, value] = _plus(up[row, value], weight, maximum)
    down[-1, 1] = 0.0
    for row in range(len(circuit) - 1, -1, -1):
        operation, a, b, truth = circuit[row, 0], circuit[row, 1], circuit[row, 2], circuit[row, 3]
        if operation == GATE:
            for case in range(4):
                weight, i, j = down[row, truth >> case & 1], case >> 1, case & 1
                down[a, i] = _plus(down[a, i], weight + up[b, j], maximum)
                down[b, j] = _plus(down[b, j], weight + up[a, i], maximum)
        elif operation == IS:
            for i in range(starts[a + 1] - starts[a]):
                out[starts[a] + i] = down[row, int(i == known[b])]
        elif operation == SAME:
            for i in range(starts[a], starts[a + 1]):
                for j in range(starts[b], starts[b + 1]):
                    weight = down[row, int(i - starts[a] == j - starts[b])]
                    out[i] = _plus(out[i], weight + cavity[j], maximum)
                    out[j] = _plus(out[j], weight + cavity[i], maximum)


@inlined
def _log_total(a: np.ndarray, b: np.ndarray, start: int, stop: int, maximum: bool) -> float:
    total = -np.inf
    for i in range(start, stop):
        total = _plus(total, a[i] + b[i], maximum)
    return total


@kernel
def _distance(cavity: np.ndarray, old: np.ndarray, new: np.ndarray, starts: np.ndarray) -> float:
    """Between the beliefs with the old messages and with the new. For a small move, it is their KL divergence."""
    total = 0.0
    for slot in range(len(starts) - 1):
        start, stop = starts[slot], starts[slot + 1]
        was, now = _log_total(cavity, old, start, stop, False), _log_total(cavity, new, start, stop, False)
        for i in range(start, stop):
            total += (math.exp(0.5 * (cavity[i] + new[i] - now)) - math.exp(0.5 * (cavity[i] + old[i] - was))) ** 2
    return 2 * total


@kernel
def propagate(
    potentials: Potentials,
    starts: np.ndarray,
    places: np.ndarray,
    beliefs: np.ndarray,
    messages: np.ndarray,
    joints: np.ndarray,
    factors: np.ndarray,
    step: float,
    in_turn: bool,
    maximum: bool,
    gains: np.ndarray,
) -> np.ndarray:
    """Updates the messages of some factors in place.

    Parameters
    ----------
    starts : (slots + 1,)
        Where each slot's states begin in a column of `messages`.
    places : (slots, all factors)
        Where they begin in `beliefs`, which is flat.
    messages : (states of all slots, all factors)
    joints : (joint states or 0, all factors)
        Each factor's belief, as probabilities, which is updated too.
    factors
        Those to update, by `step` of the way.
    in_turn
        Whether `beliefs` follows each new message, so that later factors see it.
    maximum
        Whether it is max-product.
    gains : (all factors or 0,)
        Takes about the KL divergence by which each undamped update moves the beliefs.

    Returns
    -------
    (len(factors),)
        The log of the sum of each factor times its cavities. Where it is -inf, nothing was updated.
    """
    slots, width, is_circuit = len(starts) - 1, starts[-1], len(potentials.circuit) > 0
    cavity, probs, old, new = np.empty(width), np.empty(width), np.empty(width), np.empty(width)
    at, before, work = starts[:-1].copy(), np.empty(slots), np.empty((2, len(potentials.circuit), 2))
    known, normalizers = np.empty(len(potentials.known)), np.full(len(factors), -np.inf)
    functions = potentials.known.shape[1] if is_circuit else len(potentials.logs)
    for number, factor in enumerate(factors):
        offset = depth = 0.0
        for slot in range(slots):
            place, high, low = places[slot, factor] - starts[slot], -np.inf, np.inf
            for i in range(starts[slot], starts[slot + 1]):
                old[i], cavity[i] = messages[i, factor], -np.inf
                if min(old[i], beliefs[place + i]) > IMPOSSIBLE:
                    cavity[i] = beliefs[place + i] - old[i]
                    high, low = max(high, cavity[i]), min(low, cavity[i])
            for i in range(starts[slot], starts[slot + 1]):
                cavity[i] -= high
            offset, depth = offset + high, depth + low - high
        if offset == -np.inf:
            continue
        own = factor if factor < functions else factor % functions if functions > 1 else 0
        if is_circuit:
            for i in range(len(known)):
                known[i] = potentials.known[i, own]
            _by_circuit(potentials.circuit, known, starts, cavity, new, work, maximum)
        elif maximum or depth + potentials.depths[own] < _SAFE:
            _by_logs(potentials.logs[own], starts, cavity, new, at, before, maximum)
        else:
            for i in range(width):
                probs[i] = 1.0 if cavity[i] == 0 else math.exp(cavity[i])
            _by_probabilities(potentials.scaled[own], starts, probs, new, at, before)
            for i in range(width):
                new[i] = np.log(new[i]) + potentials.peaks[own]
        total = _log_total(cavity, new, 0, starts[1], maximum)
        if total == -np.inf:
            continue
        normalizers[number] = total + offset
        if len(gains):
            gains[factor] = _distance(cavity, old, new, starts)
        for entry in range(len(joints)):
            weight = potentials.logs[own, entry] - total
            for slot in range(slots):
                weight += cavity[at[slot]]
            if len(gains):
                gains[factor] += 2 * (math.exp(0.5 * weight) - math.sqrt(joints[entry, factor])) ** 2
            joints[entry, factor] = (1 - step) * joints[entry, factor] * (weight > -np.inf) + step * math.exp(weight)
            _next_states(at, starts)
        for slot in range(slots):
            place, high = places[slot, factor] - starts[slot], -np.inf
            for i in range(starts[slot], starts[slot + 1]):
                high = max(high, new[i])
            for i in range(starts[slot], starts[slot + 1]):
                value = LOG_ZERO if new[i] == -np.inf else max(new[i] - high, _FLOOR)
                if min(value, old[i]) > IMPOSSIBLE:  # a zero is proved, so it is not damped
                    value += (1 - step) * (old[i] - value)
                messages[i, factor] = value
                if in_turn and old[i] > IMPOSSIBLE:
                    beliefs[place + i] += value - old[i]
    return normalizers


@kernel
def add_messages(messages: np.ndarray, positions: np.ndarray, totals: np.ndarray) -> None:
    """Adds one slot's messages (states, factors) to the `totals` (states, values) of the values that it reads."""
    for state in range(len(messages)):
        sent, own = messages[state], totals[state]
        for factor in range(len(positions)):
            own[positions[factor]] += sent[factor]
