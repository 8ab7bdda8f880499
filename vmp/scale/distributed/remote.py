"""A local q-factor as the client sees it: its beliefs are handles, and its sums are taken on the workers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...engine.qfactors.base import Key, Messages, QFactor
from ...engine.transfer import RowArrays, natural_of, sure_states
from ...errors import ModelError
from ...graph.nodes import Variable
from .cluster import Cluster, Handle
from .worker import Worker

_HISTORY = 2**27  # bytes of old global beliefs that the client keeps, at least, to replay a lost shard from


class RemoteQ(QFactor):
    """Stands in for `twin`, whose graph may hold only a sample of the rows."""

    at_hand = False

    def __init__(self, twin: QFactor, coordinator: Any) -> None:
        self.twin, self.variable, self._coordinator = twin, twin.variables[0], coordinator
        self._cluster: Cluster = coordinator.cluster
        whole = self._cluster.split.graph
        super().__init__(twin.variables, tuple(whole.nodes.get(plate.name, plate) for plate in twin.plates))
        (own,) = (plate for plate in self.variable.plates if plate.name in self._cluster.split.names)
        self.plate = whole[own.name]
        self.weight = twin.weight * self.plate.size // max(own.size, 1)
        self.source, self._entropy, self.origins = twin.source, twin._entropy, twin.origins
        self.gaussians, self.resolves_elements = twin.gaussians, twin.resolves_elements
        self.connect(twin.inboxes)

    def _ask(self, method: Callable[..., Any], *arguments: Any) -> list[Any]:
        return self._cluster.ask(method, self.variable.name, *arguments)

    def _handle(self, method: Callable[..., Any], *arguments: Any, size: int = 0) -> Handle:
        return self._cluster.handle(method, self.variable.name, *arguments, size=size)

    def _rows(self, array: np.ndarray, plates: Any) -> RowArrays:
        """An array whose leading axes are `plates`, to be cut for each shard."""
        key, names = (self.variable.name, "rows"), [plate.name for plate in plates]
        return RowArrays(self.plate.name, {key: array}, {key: names.index(self.plate.name)})

    def gathered(self, parts: list[Any], plates: Any) -> np.ndarray:
        """The shards' arrays, whose leading axes are `plates`, as one."""
        cut = [None if part is None else self._rows(np.asarray(part), plates) for part in parts]
        return self._cluster.joined(cut, lambda: self._rows(np.zeros(()), plates)).array

    # Beliefs

    def sent(self, qfactor: QFactor) -> Handle:
        """The belief of an ordinary q-factor on all the rows, on the workers."""
        if (labels := sure_states(qfactor)) is not None:
            return self.with_states(self.variable, labels)
        return self._handle(Worker.given, natural_of(qfactor, qfactor.snapshot(), self._cluster.split.names))

    def fetch(self, belief: Handle) -> None:
        """Brings a belief to the client, which then needs none of its history."""
        if belief.instruction.method is not Worker.given:
            parts, twin = self._ask(Worker.exported, belief), self.twin
            whole = self._cluster.joined(parts, lambda: natural_of(twin, twin.neutral(), self._cluster.split.names))
            belief.instruction.become(Worker.given, whole)

    def commit(self, belief: Any, entropy: float | None = None) -> None:
        # Fetching when the history has outgrown the belief keeps both the traffic and the memory in proportion.
        if belief.instruction.history > max(_HISTORY, 32 * self.weight) and not self.twin.implicit:
            self.fetch(belief)
        super().commit(belief, entropy)

    def with_states(self, variable: Variable, states: np.ndarray) -> Handle:
        small = states.astype(np.min_scalar_type(states.max(initial=0)))
        return self._handle(Worker.states, self._rows(small, self.variable.plates))

    def selection(self, elements: np.ndarray) -> Handle:
        mask = np.zeros(self.size, dtype=bool)
        mask[elements] = True
        return self._handle(Worker.value, self._rows(mask.reshape(self.shape), self.plates), size=self.size)

    def blend(self, new: Handle, elements: np.ndarray) -> Handle:
        return self._handle(Worker.blend, self.belief, new, self.selection(elements))

    def updated(self, chosen: Handle | None = None) -> Handle:
        """The belief after an update of all its elements, or of a `selection`."""
        context = self._coordinator.context(
            self, itself=chosen is not None or self._coordinator.engine.is_stepped(self)
        )
        return self._handle(Worker.answer, context, Worker.proposal, chosen)

    def proposal(self) -> Handle:
        if self._proposal.value is None:
            self._proposal.value = self.updated()
        return self._proposal.value

    def damped(self, step: float, target: Messages) -> Handle:
        return self._handle(Worker.damped, self.belief, self.proposal(), step)

    def natural(self, belief: Handle) -> Messages:
        return {}  # none of its parameters are here, so an extrapolation leaves it as it is

    def propose(self, messages: Messages) -> Handle:
        return self.belief

    def messages(self) -> Messages:
        return {}

    # Sums

    def entropy_of(self, belief: Handle) -> float:
        return total(self._ask(Worker.measure, "entropy_of", belief))

    def divergence(self, old: Handle, new: Handle) -> float:
        return total(self._ask(Worker.measure, "divergence", old, new))

    def change(self, old: Handle, new: Handle) -> float:
        if self.twin.implicit:
            return 0.0
        return max(part or 0.0 for part in self._ask(Worker.measure, "change", old, new))

    def moment(self, key: Key, over: tuple[int, ...]) -> np.ndarray:
        parts = self._ask(Worker.moment, self.belief, key[0].name, key[1], over)
        rest = [plate for axis, plate in enumerate(key[0].plates) if axis not in over]
        return self.gathered(parts, rest) if self.plate.name in [plate.name for plate in rest] else total(parts)

    def states_at(self, variable: Variable, levels: np.ndarray) -> np.ndarray:
        parts = self._ask(Worker.drawn, self.belief, self._rows(levels, self.variable.plates))
        return self.gathered(parts, self.variable.plates).astype(np.intp)

    def curvature(self, belief: Any, messages: Any, variable: Any) -> np.ndarray:
        return self.twin.curvature(belief, messages, variable)

    def _elsewhere(self, *arguments: Any, **options: Any) -> Any:
        raise ModelError(f"the beliefs of {self.name!r} are on the workers. Read them from engine.posterior().")

    neutral = entropies = divergences = marginal = _elsewhere


def total(parts: list[Any]) -> Any:
    """The sum of the answers of the shards that have one."""
    return sum(part for part in parts if part is not None)
