"""The contract of a message rule that stores its messages.

VMP's messages are derivatives of the ELBO, so nothing need be stored. Any other rule puts a conjugate *surrogate* in
its factor's place: terms whose tables are the stored messages. The compiler scatters, factorises and smooths those as
it does any others, so the rule works with every kind of q-factor, and beside VMP factors.
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ...graph.expansion.axes import aligned
from ...graph.expansion.polynomial import Polynomial
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import FactorNode, Variable, sizes
from ...kernels.contraction.changing import Changing
from ...kernels.contraction.tensors import Cell, Source
from ..qfactors.base import QFactor
from .damping import Damping

if TYPE_CHECKING:
    from ..program import Program

Tables = list[np.ndarray]


class StoredMessages(ABC):
    """One factor's messages under one rule, in one compilation of the graph.

    They are the arrays `tables`, whose last axes are the factor's plates. Any weighted mean of valid tables is valid,
    which is how they are damped. A table is replaced, and never changed in place.
    """

    name: ClassVar[str]  # in a file
    title: ClassVar[str]  # in `fit.approximation`
    options: ClassVar[tuple[str, ...]]  # the values of `rule=` that ask for it
    monotone: ClassVar[bool] = False  # whether no update can lower the objective
    needed: ClassVar[str] = "no Gaussian belief gives it a finite expected log"  # why a factor may have no other rule
    in_turn: ClassVar[bool] = False  # whether it has `advanced`. Its tables may hold log 0, so they are never mixed.
    allows_implicit: ClassVar[bool] = False  # whether it can do without the probabilities of a large local gate

    tables: list[Changing]
    forgets_start = False  # whether `init` serves only its receivers' neighbours, and they then take their messages

    # Choosing. `graph` is folded, and its groups are chosen.

    @classmethod
    @abstractmethod
    def obstacle(cls, node: FactorNode, graph: FactorGraph) -> str | None:
        """Why the rule cannot serve a factor, as a clause that can follow "because"; None if it can.

        It is empty if the rule is for another sort of factor altogether.
        """

    @classmethod
    def differs(cls, node: FactorNode, graph: FactorGraph) -> bool:
        """Whether its messages would differ from VMP's. If not, `rule=` for a whole graph passes the factor over."""
        return True

    @classmethod
    def advantage(cls, node: FactorNode, graph: FactorGraph) -> str | None:
        """Why `q="auto"` should choose it, as such a clause; else None. It is asked first, so keep it quick."""
        return None

    @classmethod
    def passed_over(cls, node: FactorNode, graph: FactorGraph) -> str | None:
        """Why a factor of the kind that it is for keeps VMP, where a user should be told; else None."""
        return None

    # Compiling

    def __init__(self, node: FactorNode, program: "Program") -> None:
        """The program has its q-factors, and as yet no terms: make tensors later, when they are first needed."""
        self.node, self.program, self.shape = node, program, sizes(node.plates)
        self.size = math.prod(self.shape)
        self.damping = Damping()
        self.aim: Tables | None = None  # if set, the next whole update goes here instead

    @abstractmethod
    def terms(self) -> Polynomial:
        """The surrogate's expected log at one element of the plates, with `Table`s of `tables` in it."""

    @cached_property
    def receivers(self) -> list[QFactor]:
        """The q-factors that its messages go to. An update of the messages updates these too."""
        found = map(self.program.qfactor_of.get, self.node.variables)
        return list(dict.fromkeys(qfactor for qfactor in found if qfactor is not None))

    @cached_property
    def heard(self) -> set[Source]:
        """What its proposal depends on."""
        return {*(qfactor.source for qfactor in self.receivers), *(table.source() for table in self.tables)}

    @cached_property
    def changes(self) -> set[Source]:
        """What an update of it changes: the receivers, and its tables as they hear them."""
        heard = (source for qfactor in self.receivers for source in qfactor.heard)
        return self.heard | {source for source in heard if any(table.tells(source) for table in self.tables)}

    def colours(self) -> np.ndarray | None:
        """A colour for each flat element, to make one block of each colour; None for a single block."""
        return None

    def reached(self, qfactor: QFactor, elements: np.ndarray) -> np.ndarray | None:
        """The sorted elements of a receiver that the messages at some elements go to; None for all."""
        return None

    # What a rule defines

    @abstractmethod
    def propose(self) -> Tables:
        """The undamped new tables, from the receivers' beliefs less the stored messages."""

    @abstractmethod
    def standardized(self, change: Tables) -> Tables:
        """A change of the tables, mapped linearly so that half its square is about the KL of the beliefs' move."""

    @abstractmethod
    def corrections(self) -> np.ndarray:
        """What each element adds to the surrogate's ELBO to give the log evidence; broadcastable to `shape`."""

    def expected_logs(self) -> np.ndarray:
        """E_q[log factor] at each element, which keeps the ELBO a true bound; -inf where q allows what it forbids."""
        tensor, axes = self._textbook
        return aligned(tensor.get(), axes, self.node.plates)

    @cached_property
    def _textbook(self) -> Any:
        return self.program.tensor(self.program.prepare(self.program.textbook_terms(self.node)), self.node.plates)

    def match_beliefs(self) -> bool:
        """Sets the messages from beliefs that another rule fitted. False if an update does as well."""
        return False

    def marginals(self) -> dict[str, np.ndarray]:
        """By variable, those that it knows better than q does, as `Reshaped.sums`."""
        return {}

    def first(self) -> Tables | None:
        """The tables to start from, where those it was made with would leave a prior improper."""
        return None

    def merit(self) -> float:
        """How well the beliefs suit the factor. A step that loses over 1 of it has overshot, and is halved."""
        return -math.inf

    def shortcut(self, tables: Tables) -> Tables:
        """Proposed tables, moved on along a direction known to be slow, for a run that accelerates."""
        return tables

    def has_settled(self, before: Tables, gain: float) -> bool:
        """For a rule that serves a whole graph: whether a run with no given tolerances may stop short of a fixed point.

        The last sweep began at the tables `before`, and changed the objective by `gain` nats.
        """
        return False

    def follow(self) -> None:  # noqa: B027
        """Called once a start has set the beliefs of some receivers, for a rule that does not read them."""

    def advanced(self, elements: np.ndarray | None, step: float | None) -> Tables:
        """The tables after an update in which each element sees those before it. With no `step`, it damps itself."""
        raise NotImplementedError

    def sent(self, variable: Variable) -> dict[str, np.ndarray] | None:
        """The message to a variable, by statistic, if the surrogate has it among another factor's terms."""
        return None

    def cavity(self, variable: Variable, position: Any = None) -> np.ndarray | None:
        """A discrete variable's probabilities without the messages to it, if that is what the factor reads."""
        return None

    # Updating

    @cached_property
    def _proposal(self) -> Cell:
        return Cell(self.heard)

    def values(self) -> Tables:
        return [table.get() for table in self.tables]

    def proposal(self) -> Tables:
        """`propose()`, kept until a receiver or a table changes."""
        if self._proposal.value is None:
            self._proposal.value = self.propose()
        return self._proposal.value

    def steps(self) -> Tables:
        """The undamped update, standardized."""
        return self.standardized([new - old for new, old in zip(self.proposal(), self.values())])

    def gains(self) -> np.ndarray:
        """Each flat element's residual: about the KL by which its undamped update alone would move the beliefs."""
        return 0.5 * sum(((x * x).reshape(-1, max(self.size, 1)).sum(0) for x in self.steps()), np.zeros(self.size))

    def moved(self, target: Tables, elements: np.ndarray | None, step: float) -> Tables:
        """The tables `step` of the way to a target, at some flat elements or at all."""
        if elements is None and step == 1:
            return target
        share = np.zeros(self.size)
        share[slice(None) if elements is None else elements] = step
        return [old + share.reshape(self.shape) * (new - old) for new, old in zip(target, self.values())]

    def commit(self, tables: Tables) -> None:
        for table, values in zip(self.tables, tables):
            if values is not table.get():
                table.set(values)

    def reread(self) -> None:
        """Called when data or observations have been replaced."""
        self._proposal.value, self.damping = None, Damping()

    def total(self, per_element: np.ndarray, position: Any = None) -> float:
        """The sum over the elements and their copies; or over those at a position of the first plate."""
        plates = self.node.plates
        for plate in (plate for plate in plates if plate.counts is not None):
            counts = aligned(np.asarray(plate.counts), (plate,), plates)
            per_element = np.where(counts > 0, per_element, 0.0) * counts
        return float(np.broadcast_to(per_element, self.shape)[... if position is None else position].sum())

    # State

    def snapshot(self) -> Tables:
        """Arrays that `receive` takes, in any compilation of the graph. A file holds them too."""
        return self.values()

    def receive(self, arrays: Tables) -> None:
        """Arrays of other shapes are from other data, and are passed over."""
        if [array.shape for array in arrays] == [table.shape for table in self.tables]:
            self.commit(arrays)
