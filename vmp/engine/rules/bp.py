"""Loopy belief propagation (Pearl, 1988) for a factor of discrete variables.

Each element stores a log message for each of its slots. The evidence is the Bethe approximation, whose stationary
points are the fixed points (Yedidia, Freeman and Weiss, 2005). On a tree it and the marginals are exact. A continuous
parent gets its VMP message under the factor's own joint belief, and the factor's table is its expected log.
"""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...errors import ImpossibleData
from ...graph.data.arrays import at, require_memory
from ...graph.expansion.axes import Axis, aligned, flat_positions
from ...graph.expansion.polynomial import Moment, Polynomial, Table, Term
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import FactorNode, Variable, sizes
from ...kernels import special
from ...kernels.contraction.changing import Changing, derived
from ...kernels.contraction.tensors import Cell, Source
from ..choosing.discrete import LOOPY
from ..qfactors.base import QFactor
from .base import StoredMessages, Tables
from .binary_pairs import BinaryPairs
from .damping import Patience
from .edges import Reading
from .slots import Slots, coincidences, reads_discrete

if TYPE_CHECKING:
    from ..program import Program

_NO_GAINS = np.zeros(0)
_MANY = 2000  # elements
_UNSURE = -20.0  # the least log probability that a start gives a state, since only a factor can rule one out


class Pass(NamedTuple):
    tables: Tables
    normalizers: np.ndarray


class _Gains(NamedTuple):
    """With all that they were worked out from."""

    potentials: Any
    beliefs: np.ndarray
    tables: Tables
    gains: np.ndarray


class BeliefPropagation(StoredMessages):
    """`tables` are the messages (states of all slots, *plates); and, if its table is learned, its joint belief."""

    name, title, options = "bp", "belief propagation", ("bp", "ep")
    needed, in_turn = "it has too many inputs for a table", True

    @classmethod
    def obstacle(cls, node: FactorNode, graph: FactorGraph) -> str | None:
        return Slots(node, graph).obstacle() if reads_discrete(node) else "it reads no latent discrete variable"

    @classmethod
    def differs(cls, node: FactorNode, graph: FactorGraph) -> bool:
        return Slots(node, graph).is_split()

    @classmethod
    def advantage(cls, node: FactorNode, graph: FactorGraph) -> str | None:
        is_loopy = any((group := graph.groups.of(x)) and group.reason == LOOPY for x in node.variables)
        if is_loopy and Slots(node, graph).is_split():
            return "it is more accurate than mean-field where no junction tree fits"
        return None

    def __init__(self, node: FactorNode, program: "Program") -> None:
        super().__init__(node, program)
        self._slots = Slots(node, program.graph, program.expander, program.held)
        self._gates = gates = tuple(self._slots.gates)
        self._states = tuple(gate.size for gate in gates)
        self._starts = np.cumsum([0, *self._states])
        self.variables: list[Variable] = list(dict.fromkeys(gate.variable for gate in gates))
        self.tables = [Changing(np.zeros((self._starts[-1], *self.shape)), often=True)]
        if self._slots.learned:
            self.tables.append(Changing(np.full(self._states + self.shape, 1 / math.prod(self._states)), often=True))
        self._patience, self._all = Patience(), np.arange(self.size)
        self._last: _Gains | None = None
        self._pairs: BinaryPairs | None = None
        self._updated = 0  # elements, since the damping last looked at the beliefs

    def terms(self) -> Polynomial:
        plates = self.node.plates
        plain = self.node.mask is None and all(plate.counts is None for plate in plates)
        is_summed = self.program.collapses and not self.program.held and plain and self.size >= _MANY
        sent = map(self._summed_term, self.variables) if is_summed else map(self._term, range(len(self._gates)))
        learned = (term.times(Table(self.tables[1], self._gates + plates)) for term in self._slots.learned)
        return [*self._slots.apart, *sent, *learned]

    def _term(self, slot: int) -> Term:
        gate, rows = self._gates[slot], slice(*self._starts[slot : slot + 2])
        own = Table(derived(lambda table: table[rows], self.tables[0]), (gate, *self.node.plates))
        return Term(1.0, (own, Moment(gate.variable, "onehot", (*gate.source, gate))))

    def _summed_term(self, variable: Variable) -> Term:
        """An element's equal share of all the messages to a variable, which a kernel adds up sooner than a plan."""
        *shape, states = _shape(variable)
        axes, slots = (
            tuple(map(Axis, _shape(variable))),
            [i for i, x in enumerate(self._gates) if x.variable is variable],
        )
        positions = (self.places([variable], slots) // states).astype(np.uint32)

        def totals(table: np.ndarray) -> np.ndarray:
            from ...kernels.belief_propagation import add_messages
            from ...kernels.compiled import plain

            first = int(self._pairs is not None and self._pairs.knows(table))  # whose messages are 0 at the state 0
            sums, table = np.zeros((states, math.prod(shape))), plain(table).reshape(-1, self.size)
            for start, own in zip(self._starts[slots], positions):
                add_messages(table[start + first : start + states], own, sums[first:])
            return sums.T.reshape(*shape, states)

        return Term(1 / self.size, (Table(derived(totals, self.tables[0]), axes), Moment(variable, "onehot", axes)))

    @cached_property
    def receivers(self) -> list[QFactor]:
        return list(dict.fromkeys(self.program.qfactor_of[variable] for variable in self.variables))

    @cached_property
    def heard(self) -> set[Source]:
        """A cavity is read from the other messages, which a start or a held belief need not agree with."""
        own = {source for qfactor in self.receivers for source in (qfactor.source, *qfactor.heard)}
        return own | self._parents | {table.source() for table in self.tables}

    @cached_property
    def _parents(self) -> set[Source]:
        return {
            self.program.qfactor_of[x.variable].source
            for term in self._parted(self._slots.learned)
            for x in term.moments()
        }

    @cached_property
    def changes(self) -> set[Source]:
        heard = (source for x in self.node.variables if (q := self.program.qfactor_of.get(x)) for source in q.heard)
        told = {source for source in heard if any(table.tells(source) for table in self.tables)}
        return told | {qfactor.source for qfactor in self.receivers}

    def reread(self) -> None:
        """What the old values ruled out may be possible now."""
        super().reread()
        self._patience, self._function.value, self._gains.value, self._binary.value = Patience(), None, None, None
        vars(self).pop("_places", None)
        messages, *rest = self.values()
        if (zeros := messages < special.IMPOSSIBLE).any():
            self.commit([np.where(zeros, 0.0, messages), *rest])

    # The factor, and where its slots are

    def places(self, variables: list[Variable], slots: list[int] | None = None) -> np.ndarray:
        """(slots, elements): where each slot's states begin, among those of some variables laid end to end."""
        lengths = [math.prod(_shape(variable)) for variable in variables]
        firsts = dict(zip(variables, np.cumsum([0, *lengths])))
        gates = self._gates if slots is None else [self._gates[slot] for slot in slots]
        places = np.empty((len(gates), *self.shape), np.int64)
        for slot, gate in enumerate(gates):
            places[slot] = firsts[gate.variable] + gate.size * flat_positions(gate.source, self.node.plates)
        return places.reshape(len(places), self.size)

    @cached_property
    def _places(self) -> np.ndarray:
        return self.places(self.variables)

    def _parted(self, polynomial: Polynomial) -> Polynomial:
        return self.program.parted(self.node, polynomial)

    @cached_property
    def _operands(self) -> list[Any]:
        parts, axes = (self._slots.fixed, self._slots.learned), self.node.plates + self._gates
        return [self.program.tensor(self.program.prepare(self._parted(part)), axes) for part in parts]

    def _table(self, part: int) -> np.ndarray:
        """(1 or elements, *states): the fixed part of the log table, or the learned one."""
        (tensor, axes), count = self._operands[part], len(self.shape)
        table = aligned(np.asarray(tensor.get()), axes, self.node.plates + self._gates)
        lead = self.shape if math.prod(table.shape[:count]) != 1 else (1,) * count
        require_memory(4 * math.prod(lead + self._states), f"the tables of {self.node.name!r}")
        return np.broadcast_to(table, lead + self._states).reshape(-1, *self._states)

    @cached_property
    def _function(self) -> Cell:
        return Cell(self._parents)

    @cached_property
    def _known(self) -> Reading:
        return Reading(self.program, self._slots.known, self.node.plates)

    def potentials(self) -> Any:
        from ...kernels.belief_propagation import of_circuit, of_table

        if self._function.value is None and self._slots.circuit:
            known = self._known().reshape(len(self._slots.known), self.size)
            self._function.value = of_circuit(np.array(self._slots.circuit), known)
        elif self._function.value is None:
            table = self._table(0) + self._table(1)
            for a, b, same in coincidences(self._places, list(self._gates)):  # the first slot stands for both
                table = table if len(table) == self.size else table.repeat(self.size, 0)
                diagonal = np.moveaxis(table[same].diagonal(0, 1 + a, 1 + b), -1, 1 + a)
                table[same] = np.expand_dims(diagonal, 1 + b)
            self._function.value = of_table(table.reshape(-1, math.prod(self._states)))
        return self._function.value

    # Updating

    def _beliefs(self) -> np.ndarray:
        """The log marginals that all the messages give, flat. It is a new array."""
        return _flat([log_marginal(q := self.program.qfactor_of[x], q.proposal(), x) for x in self.variables])

    def send(
        self,
        tables: Tables,
        places: np.ndarray,
        beliefs: np.ndarray,
        elements: np.ndarray | None = None,
        step: float = 1.0,
        *,
        in_turn: bool = False,
        maximum: bool = False,
        gains: np.ndarray = _NO_GAINS,
    ) -> Pass:
        """New tables from old ones and flat log beliefs; see `kernels.belief_propagation.propagate`."""
        from ...kernels.belief_propagation import propagate

        new, chosen = [np.array(table, order="C") for table in tables], self._all if elements is None else elements
        messages = new[0].reshape(len(new[0]), self.size)
        joints = new[1].reshape(math.prod(self._states), self.size) if new[1:] else np.zeros((0, 0))
        arrays = self.potentials(), self._starts, places, beliefs, messages, joints, np.array(chosen, np.int64)
        normalizers = propagate(*arrays, float(step), in_turn, maximum, gains)
        if normalizers.min(initial=0.0) == -np.inf:
            raise ImpossibleData(
                f"{self.node.name!r}: the data has probability zero under this factor"
                f"{at(np.unravel_index(chosen[normalizers.argmin()], self.shape))}, given the others. "
                "Correct the data, or replace the exact zeros in the model by small numbers."
            )
        return Pass(new, normalizers)

    def resend(self, elements: np.ndarray, places: np.ndarray, beliefs: np.ndarray, messages: np.ndarray) -> np.ndarray:
        """Some elements' new messages (states, elements, copies), for copies of the flat beliefs, which follow them."""
        from ...kernels.belief_propagation import propagate

        count, own = len(elements) * len(beliefs), np.ascontiguousarray(messages.swapaxes(1, 2))
        places = (places[:, None, elements] + beliefs.shape[1] * np.arange(len(beliefs))[:, None]).reshape(-1, count)
        arrays = (
            np.ascontiguousarray(places),
            beliefs.ravel(),
            own.reshape(-1, count),
            np.zeros((0, 0)),
            np.arange(count),
        )
        propagate(self.potentials().of(elements), self._starts, *arrays, 1.0, True, False, _NO_GAINS)
        return own.swapaxes(1, 2)

    def propose(self) -> Tables:
        return self.send(self.values(), self._places, self._beliefs()).tables

    @cached_property
    def _binary(self) -> Cell:
        return Cell(self.heard)

    def _binary_probs(self) -> np.ndarray:
        from ...kernels.binary_pairs import probabilities

        if self._binary.value is None:
            logs = (log_marginal(q := self.program.qfactor_of[x], q.proposal(), x) for x in self.variables)
            self._binary.value = probabilities(_flat([own[..., 1] - own[..., 0] for own in logs]))
        return self._binary.value

    def _shortcut(self) -> BinaryPairs | None:
        if self._states != (2, 2) or self._slots.learned:
            return None
        if self._pairs is None or self._pairs.potentials is not self.potentials():
            self._pairs = BinaryPairs(self.potentials(), self._places)
        return self._pairs if self._pairs.serves else None

    def advanced(self, elements: np.ndarray | None, step: float | None) -> Tables:
        self._updated += self.size if elements is None else len(elements)
        if step is None and self._updated >= self.size:
            probs = (marginal(self.program.qfactor_of[x], x) for x in self.variables)
            self._patience.next_step(_flat([own[..., 1:] for own in probs]))
            self._updated = 0
        if elements is None and step in (None, 1) and (pairs := self._shortcut()):
            messages = pairs.advanced(self.tables[0].get(), self._binary_probs(), float(step or self._patience.step))
            if messages is not None:
                return [messages]
        step = step or self._patience.step
        return self.send(self.values(), self._places, self._beliefs(), elements, step, in_turn=True).tables

    def moved(self, target: Tables, elements: np.ndarray | None, step: float) -> Tables:
        """A zero is taken whole."""
        messages, *rest = super().moved(target, elements, step)
        return [np.where(messages < special.IMPOSSIBLE, special.LOG_ZERO, messages), *rest]

    def follow(self) -> None:
        """It sends what the beliefs of a start make it send. Messages that were loaded stand."""
        if not self.tables[0].get().any():
            logs = _flat([special.log(marginal(self.program.qfactor_of[x], x)) for x in self.variables])
            logs = np.minimum(np.maximum(logs, _UNSURE), np.where(self._beliefs() < special.IMPOSSIBLE, -np.inf, 0.0))
            self.commit(self.send(self.values(), self._places, logs).tables)

    def standardized(self, change: Tables) -> Tables:
        probs, moves = np.exp(self._beliefs()), []
        for places, own in zip(self._places, np.split(change[0].reshape(-1, self.size), self._starts[1:-1])):
            weights, own = probs[places + np.arange(len(own))[:, None]], own.clip(_UNSURE, -_UNSURE)
            moves.append(np.sqrt(weights) * (own - (weights * own).sum(0)))
        joints = (x / np.sqrt(old + x / 2 + 1e-300) for x, old in zip(change[1:], self.values()[1:]))
        return [np.concatenate(moves).reshape(change[0].shape), *joints]

    @cached_property
    def _gains(self) -> Cell:
        return Cell(self.heard)

    def _stale(self, now: _Gains) -> np.ndarray | None:
        """The factors whose inputs have changed, if not all. The others' gains are copied into `now`."""
        if (last := self._last) is None or last.potentials is not now.potentials:
            return None
        moved, stale = now.beliefs != last.beliefs, np.zeros(self.size, bool)
        for places, states in zip(self._places, self._states):
            for state in range(states):
                stale |= moved[state:].take(places)
        for new, old in zip(now.tables, last.tables):
            stale |= (new != old).reshape(-1, self.size).any(0)
        now.gains[:] = last.gains
        return np.flatnonzero(stale)

    def gains(self) -> np.ndarray:
        """They are not linearised, since a message may overturn a belief that is almost sure."""
        if self._gains.value is None:
            now = _Gains(self.potentials(), self._beliefs(), list(map(np.copy, self.values())), np.zeros(self.size))
            self.send(now.tables, self._places, now.beliefs, self._stale(now), gains=now.gains)
            self._gains.value, self._last = now.gains, now
        return self._gains.value

    # The evidence

    def corrections(self) -> np.ndarray:
        if (pairs := self._shortcut()) and pairs.knows(self.tables[0].get()):
            return pairs.log_normalizers(self._binary_probs()).reshape(self.shape)
        logs = self.send(self.values(), self._places, self._beliefs()).normalizers
        if self._slots.learned:
            joints = np.moveaxis(self.tables[1].get().reshape(*self._states, self.size), -1, 0)
            logs = logs - (joints * self._table(1)).reshape(self.size, -1).sum(1)
        return logs.reshape(self.shape)

    def averages(self, places: np.ndarray, probs: np.ndarray) -> np.ndarray:
        """(elements,): the expected log of its table or circuit, under independent slots with these flat marginals."""
        from ...kernels.belief_propagation import GATE, KNOWN, propagate

        potentials, last = self.potentials(), len(self._slots.circuit) - 1
        if self._slots.circuit:  # whether its opposite is possible
            opposite = np.array([*self._slots.circuit, (KNOWN, 0, 0, 0), (GATE, last, last + 1, 0b0011)])
            silent = np.zeros((self._starts[-1], self.size)), np.zeros((0, 0)), self._all, 1.0, False, True, _NO_GAINS
            fails = propagate(potentials._replace(circuit=opposite), self._starts, places, special.log(probs), *silent)
            return np.where(fails > -np.inf, special.LOG_ZERO, 0.0)
        table = np.maximum(potentials.logs, special.LOG_ZERO)
        for own, states in zip(places[::-1], self._states[::-1]):
            table = table.reshape(len(table), table.shape[1] // states, states)
            table = (table @ probs[own[:, None] + np.arange(states)][..., None])[..., 0]
        return table[:, 0]

    @cached_property
    def _apart(self) -> Reading:
        return Reading(self.program, [self._parted(self._slots.apart)], self.node.plates)

    def expected_logs(self) -> np.ndarray:
        owners = [self.program.qfactor_of[gate.variable] for gate in self._gates]
        if any(owner.correlated and owners.count(owner) > 1 for owner in owners):
            return np.full(self.shape, -np.inf)  # q does not say how those slots depend on each other
        probs = _flat([marginal(self.program.qfactor_of[x], x) for x in self.variables])
        logs = self.averages(self._places, probs).reshape(self.shape) + self._apart()[0]
        return np.where(logs < special.IMPOSSIBLE, -np.inf, logs)

    def cavity(self, variable: Variable, position: Any = None) -> np.ndarray | None:
        if variable not in self.variables:
            return None
        qfactor, own = self.program.qfactor_of[variable], np.zeros(math.prod(_shape(variable)))
        chosen = self._all.reshape(self.shape)[... if position is None else position].ravel()
        slots = [slot for slot, gate in enumerate(self._gates) if gate.variable is variable]
        messages, states = self.tables[0].get().reshape(-1, self.size), np.arange(_shape(variable)[-1])[:, None]
        for start, places in zip(self._starts[slots], self.places([variable], slots)):
            np.add.at(own, places[chosen] + states, messages[start + states, chosen])
        own, logs = own.reshape(_shape(variable)), log_marginal(qfactor, qfactor.proposal(), variable)
        probs = special.softmax(np.where(own < special.IMPOSSIBLE, special.LOG_ZERO, logs - own))[0]
        return probs * (probs > 1e-200)


def _shape(variable: Variable) -> tuple[int, ...]:
    return sizes(variable.plates) + variable.family.statistic_shape("onehot")


def _flat(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays])


def marginal(qfactor: QFactor, variable: Variable) -> np.ndarray:
    """(*plates, *shape, states), under the present belief."""
    return np.broadcast_to(np.asarray(qfactor.moment((variable, "onehot"), ())), _shape(variable))


def log_marginal(qfactor: QFactor, belief: Any, variable: Variable) -> np.ndarray:
    """The same as logs, under any belief. Where it keeps logs of its own, they do not underflow."""
    if not qfactor.elementwise:
        return np.broadcast_to(
            special.log(np.asarray(qfactor.expected(belief, (variable, "onehot")))), _shape(variable)
        )
    if variable.missing is None:
        return np.broadcast_to(np.asarray(belief.log_probs), _shape(variable))
    seen = special.log(variable.family.statistics["onehot"](variable.observed))
    return np.where(variable.missing[..., None], np.asarray(belief.log_probs), seen)
