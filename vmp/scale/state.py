"""What a stream holds between batches, where it has no sufficient statistics; and that in the types of a file."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from ..engine.remote import NamedMessages
from ..engine.shard import Globals, Shard
from ..fitting.fit import Fit
from ..fitting.history import History
from ..graph.factor_graph import FactorGraph
from ..graph.plates import Plate
from .split import Piece, Split


@dataclass(frozen=True)
class Memory:
    """The `rows`, with any counts, and a `sample` of older units at one `weight`. They stand for all the data."""

    rows: Piece
    refitted: int  # the elements that had come when it was last fitted
    started: int = 0  # and when that was last done from scratch; 0 once the data is no longer little
    tried: int = 0  # and when it was last searched for a better optimum; 0 if the model has only one
    sample: Piece | None = None
    weight: float = 1.0
    remainder: NamedMessages = field(default_factory=dict)  # the messages of the data, less those of the memory
    rest: float = 0.0  # likewise for the state's `constant`
    is_drifting: bool = False  # whether the last refit found the messages stale
    level: float = 0.0  # a row's share of the ELBO, when it was last fitted
    shortfall: float = 0.0  # nats by which later batches have fallen short of that level, beyond chance
    patience: float = 1.0  # doubles with each search that a shortfall prompted in vain


@dataclass(frozen=True)
class State:
    """`held` is the sum of the absorbed batches' messages, and `constant` the rest of their share of the ELBO."""

    fit: Fit
    known: Globals
    held: NamedMessages
    constant: float
    seen: int
    memory: Memory | None = None

    @property
    def graph(self) -> FactorGraph:
        return self.fit.graph

    @property
    def rough(self) -> Fit:
        return self.fit

    def stated(self) -> dict[str, Any]:
        memory = dict(vars(self.memory)) if self.memory else {"rows": None, "sample": None}
        memory["early"], memory["sample"] = stated(memory.pop("rows")), stated(memory["sample"])
        return {"held": self.held, "constant": self.constant, "seen": self.seen} | memory

    @classmethod
    def restored(cls, loaded: Fit, over: str, held: Any, constant: float, seen: int, early: Any, **kept: Any) -> Self:
        shard = Shard(loaded.graph, Split(loaded.graph, over).names)
        shard.engine.load(loaded.saved)
        fit, memory = posterior_of(shard, loaded.history, loaded.elbo), None
        fit.caveat, fit.log_evidence = loaded.caveat, loaded.log_evidence
        if rows := restored(early):
            kept.pop("conjugate", None)  # an older file has this, and lacks `tried`
            memory = Memory(rows, **{"tried": kept["refitted"]} | kept)
            memory = replace(memory, sample=restored(memory.sample))
        return cls(fit, shard.known(), held, constant, seen, memory)


def posterior_of(shard: Shard, history: History, elbo: float) -> Fit:
    """Its graph holds the latest batch, and its global beliefs and ELBO answer to every batch."""
    fit = Fit(shard.engine, history)
    fit.elbo = fit.log_evidence = elbo
    fit.holds_all_data = False
    return fit


def stated(piece: Piece | None) -> Any:
    def entry(x: Any) -> Any:
        return {"size_or_labels": x.size, "counts": x.counts, "lengths": x.lengths} if isinstance(x, Plate) else x

    return piece and {name: entry(x) for name, x in piece.items()}


def restored(piece: Any) -> Piece | None:
    return piece and {name: Plate(**x) if isinstance(x, dict) else x for name, x in piece.items()}
