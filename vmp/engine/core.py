"""Coordinate ascent variational inference (CAVI) by variational message passing (Winn and Bishop, 2005)."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import ModelError, NumericalError
from ..graph.batching import Batching
from ..graph.data.rebind import in_memory
from ..graph.factor_graph import FactorGraph
from ..graph.nodes import FactorNode, Variable
from . import objective, residuals, updating
from .blocks import Block
from .centring import Centring, Origins
from .checks import check_graph
from .choosing import choose_q
from .held import Held
from .inputs import Inputs, Known, carry_over, with_changing
from .inspection import Inspector
from .naming import Names, Part
from .neighbors import Neighbors, neighbors
from .program import Program
from .qfactors.base import Messages, QFactor
from .remote import Remote
from .residuals import Residuals
from .rules.base import StoredMessages, Tables
from .rules.kinds import choose_rules, rules_of
from .shortcuts.topic_model import free_concentrations
from .stepping import Stepper
from .stragglers import Stragglers

if TYPE_CHECKING:
    from .shard import Shard


class State(NamedTuple):
    """q, as plain arrays: the origins, a belief for each of the program's q-factors, and stored messages by factor."""

    origins: Origins
    beliefs: list[Any]
    messages: Mapping[str, Tables] = {}


class Core:
    """The engine, with beliefs that start neutral. `vmp.Engine` adds a start, and the `Fit`.

    A block argument is a `Block`, a variable's name, or that of a factor with stored messages.
    Elements are flat positions in its plates.
    """

    _held: Held | None = None
    _postponed: Origins | None = None
    relaxed = 0  # the damped and simultaneous updates so far
    remote: Remote | None = None  # set while a shard's local factors are in other processes

    def __init__(
        self,
        graph: FactorGraph,
        q: str | None = None,
        changing: Iterable[str] = (),
        shard: "Shard | None" = None,
        held: Held | None = None,
        rule: str | None = None,
    ) -> None:
        """With no `q`, the graph's groups and rules stand. `changing` names what `set_values` may replace.

        A `shard` makes the graph one piece of the data, and adds the messages of the other pieces. With `held`, the
        graph is a part of a checked model, and is not folded: those variables keep the beliefs given.
        """
        if not isinstance(graph, FactorGraph):
            raise ModelError(f"inference needs a FactorGraph, and was given {type(graph).__name__}.")
        self.shard, self._held, self._rule = shard, held, rule
        self._q, self.changing = q, (changing,) if isinstance(changing, str) else tuple(changing)
        self._build(with_changing(in_memory(graph), self.changing), q)
        self.updates = 0  # of elements, so far

    def _build(self, graph: FactorGraph, q: str | None) -> None:
        free_concentrations(graph, q, self._rule)
        self.graph, graph.is_fitted = graph, True
        graph.rule = graph.rule if q is None else self._rule
        self.batching = self._folded() if q is None else choose_q(self.graph, q, self._folded)
        if q is not None:
            choose_rules(self.batching)
        self._rules = rules_of(self.batching)
        self._compile(self.shard.first_origins(self.batching.graph) if self.shard else {})
        self.names = Names(self.batching, self.program)
        self.blocks: tuple[Block, ...] = self.names.blocks
        self.blocks_of = self.names.blocks_of

    def _folded(self) -> Batching:
        if self._held is not None:
            return Batching(self.graph, fold=False)
        check_graph(self.graph)
        return Batching(self.graph, self.shard.plates if self.shard else ())

    def _compile(self, origins: Origins) -> None:
        self.program = Program(self.batching.graph, origins, held=self._held, rules=self._rules)
        self.centring = self.shard.attach(self) if self.shard else Centring(self.program)
        self.stepper = Stepper(self.program, self.remote.error if self.remote else None)
        self.stragglers = cache(partial(Stragglers, self.program, self.stepper))
        self.tracker = Residuals(self.program, None if self.shard else self.centring, self.stepper.qfactors)
        self.inspector = Inspector(self.batching, self.program)
        self._inputs = Inputs(self.batching, self.changing)
        vars(self).pop("neighborhood", None)

    @cached_property
    def neighborhood(self) -> Neighbors:
        return Neighbors(self.program, self.blocks)

    # What code above the engine may read. A compilation makes new q-factors, so ask again after any update.

    @property
    def folded(self) -> FactorGraph:
        """The graph that is fitted, with like nodes folded together."""
        return self.program.graph

    @property
    def qfactors(self) -> list[QFactor]:
        """In the order of a state's beliefs. It is the same list for as long as they stay the same."""
        return self.program.qfactors

    @property
    def qfactor_of(self) -> dict[Variable, QFactor]:
        """By the latent variables of `folded`."""
        return self.program.qfactor_of

    @property
    def origins(self) -> Origins:
        return self.program.origins

    def start_messages(self) -> None:
        """Gives the stored messages their first values. Call before the beliefs are set to their priors."""
        self.program.start_messages()

    def messages(self, qfactor: QFactor, senders: Iterable[Any]) -> Messages:
        """What a q-factor would receive if only some nodes spoke."""
        return self.program.messages(qfactor, senders)

    def qfactor(self, block: Block) -> QFactor:
        """The q-factor behind a block."""
        return self.program.qfactor_of[block.anchor]

    def stored(self, block: Block) -> StoredMessages:
        """The messages behind a block that has a `factor`. Ask again after any update, as for `qfactor`."""
        assert block.factor is not None
        return self.program.stored[block.factor]

    # New values

    def set_values(self, values: Mapping[str, Any]) -> bool:
        """See `vmp.Engine.set_values`; here the values are plain arrays. Only the tensors that read them are cleared.

        An earlier `state()` can be restored only if nothing was compiled, and no q-factor's own observations changed.
        """
        return self._set(values, afresh=True)

    def move_to(self, values: Mapping[str, Any]) -> bool:
        """A quicker `set_values`, for a driver's own values of variables. One that a factor forbids fails an update."""
        return self._set(values, afresh=False)

    def _set(self, values: Mapping[str, Any], afresh: bool) -> bool:
        kept = self._inputs.replace(values, self.program, self._rebuild, check=afresh)
        self.inspector = Inspector(self.batching, self.program)
        self.tracker.forget()
        for node, stored in self.program.stored.items():
            if afresh or any(variable.name in values for variable in node.variables):
                stored.reread()
            stored.damping.skip()
        return kept

    def _rebuild(self, changed: Iterable[Known]) -> None:
        before, old = dict(vars(self)), self.program
        try:
            self._build(with_changing(self.graph, self.changing, regroup=True), self._q)
            self._take_beliefs(old, {node.name for node in changed})
        except BaseException:
            self.__dict__ = before
            raise

    def take_beliefs(self, other: "Core") -> None:
        """Starts from those of an engine for the same model, in which other variables may be observed."""
        self._take_beliefs(other.program)

    def _take_beliefs(self, old: Program, skipped: Iterable[str] = ()) -> None:
        """From a program of the same model with other values."""
        graph = self.program.graph
        if origins := {graph[v.name]: origin for v, origin in old.origins.items() if v.name in graph}:
            self._compile(origins)
        carry_over(old, self.program, set(skipped))

    def fixed(self) -> "Core":
        """An engine with this q and the present values, which no `set_values` changes; itself, if none can."""
        if not self.changing:
            return self
        other = Core(self.graph)
        other._take_beliefs(self.program)
        other.updates = self.updates
        return other

    # Naming blocks

    def is_predicted(self, node: Any) -> bool:
        """Whether a variable, or a density's, has no belief because nothing observed depends on it."""
        return self.names.is_predicted(node)

    def parts(self, block: Block | str, elements: Any = None) -> list[Part]:
        """The blocks that a request touches, each with its share of the elements; None stands for all of a block."""
        return self.names.parts(block, elements)

    # Updating

    update = updating.update
    residual, pending, neighbors = residuals.residual, residuals.pending, neighbors

    def forget_residuals(self) -> None:
        """Call after stored messages have changed."""
        self.tracker.forget()

    def is_stepped(self, qfactor: QFactor) -> bool:
        """Whether a non-conjugate factor reads a q-factor, so that its proposal may overshoot."""
        return qfactor in self.stepper.qfactors

    def widest_input(self, node: FactorNode) -> float:
        """The largest sd under q of a Gaussian inside the links of a factor of `folded`, or else infinity."""
        return self.stepper.widest_input(node)

    def energy(self, qfactor: QFactor) -> tuple[float, float]:
        """The terms of the ELBO that hold a q-factor, less its entropy; and their rounding error."""
        energy, rounding = (self.shard or self.stepper).energy(qfactor)
        return energy, rounding + qfactor.slack

    def sharpen(self, variable: Variable) -> None:
        """Narrows a belief that was set to its prior, if a non-conjugate factor reads it."""
        self.stepper.sharpen(self.program.qfactor_of[variable])
        self.tracker.forget()

    def trusted(self, variable: Variable, senders: Iterable[Any] | None = None) -> tuple[QFactor, Any]:
        """A variable's q-factor and its proposal, from all its messages or from some, with origins moved as needed."""
        for last in (False, False, False, True):
            qfactor = self.program.qfactor_of[variable]
            messages = qfactor.messages() if senders is None else self.program.messages(qfactor, senders)
            belief = qfactor.proposal() if senders is None else qfactor.propose(messages)
            if last or belief is qfactor.belief or not (origins := self.centring.moves(qfactor, belief, messages)):
                break
            if self._postponed is not None and qfactor.gaussians == qfactor.variables:
                self._postponed |= origins
                break
            self.move_origins(origins)
        return qfactor, belief

    @contextmanager
    def centring_once(self) -> Iterator[None]:
        """Gaussians updated inside get their new origins together, at the end: each move recompiles the graph.

        A mean loses no digits by waiting. A precision would, so update none from data inside.
        """
        origins: Origins = {}
        self._postponed = origins
        try:
            yield
        finally:
            self._postponed = None
        if origins:
            self.move_origins(origins)

    def centre(self, variable: Variable, messages: Messages | None = None) -> None:
        """Moves the origins of a variable's q-factor, if a belief that was assigned to it calls for that."""
        qfactor = self.program.qfactor_of[variable]
        if qfactor.gaussians and (
            origins := self.centring.moves(qfactor, qfactor.belief, messages or qfactor.messages())
        ):
            self.move_origins(origins)

    def move_origins(self, origins: Origins) -> None:
        old = self.program
        with self.shard.moving(origins) if self.shard else nullcontext():
            self._compile(old.origins | origins)
            self.program.adopt(old)

    def assign(self, qfactor: QFactor, belief: Any, disturb: bool = True) -> None:
        """Sets a belief. Pass `disturb=False` only if the caller then notes which residuals changed."""
        if not qfactor.at_hand:
            qfactor.commit(belief)  # it is made with the next question, and refused then if it is improper
        elif belief is not qfactor.belief:
            entropy = qfactor.entropy_of(belief)
            if not math.isfinite(entropy):
                raise NumericalError(
                    f"{qfactor.name!r}: its update is not a proper distribution, or is not finite. Give it a proper "
                    "prior, and check that the data and the priors are of sizes that float64 can square."
                )
            qfactor.commit(belief, entropy)
        if disturb:
            self.tracker.forget()

    # The ELBO and the messages

    elbo, elbo_terms, elbo_se = objective.elbo, objective.elbo_terms, objective.elbo_se
    log_evidence, rounding = objective.log_evidence, objective.rounding
    worst_factor, require_possible = objective.worst_factor, objective.require_possible

    @property
    def monotone(self) -> bool:
        """Whether no update can lower `log_evidence()`. Extrapolation and moves are judged by it only if so."""
        return all(rule.monotone for rule in self._rules.values())

    def has_settled(self, before: State, gain: float) -> bool:
        """Whether a rule lets a run stop, after a sweep from `before` that changed the objective by `gain` nats."""
        moved = (x for x in self.program.stored.values() if x.tables and x.node.name in before.messages)
        return any(x.has_settled(before.messages[x.node.name], gain) for x in moved)

    @objective.quietly
    def message(self, sender: str, receiver: str) -> dict[str, np.ndarray]:
        """The message along one edge, as it is now.

        Parameters
        ----------
        sender, receiver : str
            A factor and one of its variables, in either order. The density of "x" is the factor "p(x)".

        Returns
        -------
        dict of ndarray, (*plates, *statistic's shape)
            By statistic: natural parameters from a factor, or expected statistics from a variable.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> _ = g.add("y", vmp.Normal(g.add("x", vmp.Normal(0, sd=1)), precision=4), observed=3.0)
        >>> vmp.Engine(g).message("p(y)", "x")["x"]
        array(12.)
        """
        if self.remote:
            return self.remote.whole().message(sender, receiver)
        return self.inspector.message(self.names.node(sender), self.names.node(receiver))

    # State

    def state(self) -> State:
        """q as it is now, for `restore`. Later updates do not change it."""
        beliefs = [qfactor.snapshot() for qfactor in self.program.qfactors]
        return State(self.program.origins, beliefs, self.program.stored_messages())

    def restore(self, state: State) -> None:
        """Returns to a `state()` of this engine."""
        if state.origins is not self.program.origins and (state.origins or self.program.origins):
            self._compile(state.origins)
        for qfactor, belief in zip(self.program.qfactors, state.beliefs):
            qfactor.commit(belief)
        self.program.receive_messages(state.messages)
        self.tracker.forget()

    def __getstate__(self) -> dict[str, Any]:
        if self.changing:
            return self.fixed().__getstate__()
        origins, beliefs, messages = self.state()
        named = {variable.name: origin for variable, origin in origins.items()}
        return {
            "graph": self.graph,
            "origins": named,
            "beliefs": beliefs,
            "messages": messages,
            "updates": self.updates,
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Core.__init__(self, saved["graph"])
        self.load(saved)
        self.updates = saved["updates"]

    def load(self, saved: dict[str, Any]) -> None:
        """Takes q from the `__getstate__` of an engine on the same graph."""
        origins = {self.batching.graph[name]: x for name, x in saved["origins"].items()}
        self.restore(State(origins, saved["beliefs"], saved["messages"]))

    def __repr__(self) -> str:
        names = ", ".join(repr(block.name) for block in self.blocks[:8]) + (", ..." if len(self.blocks) > 8 else "")
        return f"Engine(blocks=[{names}], updates={self.updates:,}, elbo={self.elbo():.10g})"
