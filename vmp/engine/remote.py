"""What an engine asks when its local factors are in other processes."""

from typing import Any, Protocol

import numpy as np

from .blocks import Block
from .qfactors.base import Key, QFactor
from .rules.base import StoredMessages

NamedMessages = dict[tuple[str, str], np.ndarray]  # by the names of a variable and a statistic, which shards share


class Remote(Protocol):
    """The local factors of a `Shard`, held elsewhere. Each answer is a sum over all of them, under the engine's q."""

    def stand_ins(self, local: list[QFactor]) -> dict[QFactor, QFactor]:
        """Called for each compilation: a q-factor that is not `at_hand` for each one whose beliefs stay there."""

    def stored_stand_ins(self, twins: list[StoredMessages]) -> list[StoredMessages]:
        """Likewise, for the stored messages of each local factor."""

    def message(self, qfactor: QFactor, key: Key) -> np.ndarray:
        """To a local q-factor that is updated here."""

    def local_messages(self, qfactor: QFactor) -> NamedMessages:
        """To a global q-factor."""

    def summed_messages(self, qfactor: QFactor) -> NamedMessages:
        """The same, even for one that hears them through a stand-in for stored messages."""

    def corrections(self, bound: bool) -> float:
        """What the stored messages add to `local_elbo`."""

    def local_energy(self, qfactor: QFactor) -> tuple[float, float]:
        """The terms that hold a q-factor, and their rounding error."""

    def local_elbo(self) -> float: ...

    def magnitude(self) -> float:
        """The size of what is added up to give the ELBO."""

    def error(self, qfactor: QFactor | None) -> float:
        """The standard error of the black boxes' terms."""

    def worst_factor(self) -> str: ...

    def whole(self) -> Any:
        """An ordinary engine with this q, on all the data."""

    # About a stand-in

    def updated(self, block: Block, chosen: np.ndarray | None) -> Any:
        """Its belief after an update of a block, or of some elements."""

    def gain(self, qfactor: QFactor) -> float: ...

    def gains(self, qfactor: QFactor) -> np.ndarray:
        """Each element's residual, flat."""

    def pending(self, block: Block, threshold: float) -> tuple[np.ndarray, np.ndarray]: ...
