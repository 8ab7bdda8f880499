"""Coordinate ascent variational inference (CAVI) by variational message passing (Winn and Bishop, 2005)."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import DataError, ModelError, NumericalError
from ..graph.batching import Batching
from ..graph.factor_graph import FactorGraph
from ..graph.groups import PREDICTIVE
from ..graph.nodes import FactorNode, Variable
from ..graph.rebind import in_memory
from ..kernels.special import IMPOSSIBLE
from ..kernels.tensors import Rows
from . import inspection
from .blocks import Block, make_blocks
from .centring import Centring, Origins
from .checks import check_graph
from .choosing import choose_q
from .held import Held
from .inputs import Inputs, Known, carry_over, with_changing
from .program import Program
from .qfactors.base import Messages, QFactor
from .qfactors.mean_field import MeanFieldQ
from .remote import Remote
from .residuals import Residuals
from .rules import passing
from .rules.base import StoredMessages, Tables
from .rules.kinds import choose_rules, rules_of
from .stepping import ROUNDING, Stepper
from .together import update_together

if TYPE_CHECKING:
    from .shard import Shard

_quietly = np.errstate(all="ignore")  # what is not finite is found by its value, and named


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
        self.graph, graph.is_fitted = graph, True
        graph.rule = graph.rule if q is None else self._rule
        self.batching = self._folded() if q is None else choose_q(self.graph, q, self._folded)
        if q is not None:
            choose_rules(self.batching)
        self._rules = {} if self.shard else rules_of(self.batching)
        self._compile(self.shard.first_origins(self.batching.graph) if self.shard else {})
        self.blocks: tuple[Block, ...] = make_blocks(self.program, self.batching)
        self.blocks_of: dict[Variable, list[Block]] = {}
        self._message_blocks: dict[Variable | FactorNode, list[Block]] = {}  # of a factor, or to a variable
        for block in self.blocks:
            for variable in () if block.factor else self.qfactor(block).variables:
                self.blocks_of.setdefault(variable, []).append(block)
            for node in (block.factor, *block.factor.variables) if block.factor else ():
                self._message_blocks.setdefault(node, []).append(block)
        self._known = set(self.blocks)

    def _folded(self) -> Batching:
        if self._held is not None:
            return Batching(self.graph, fold=False)
        check_graph(self.graph)
        return Batching(self.graph, self.shard.plates if self.shard else ())

    def _compile(self, origins: Origins) -> None:
        self.program = Program(self.batching.graph, origins, held=self._held, rules=self._rules)
        self._centring = self.shard.attach(self) if self.shard else Centring(self.program)
        self._residuals = Residuals(self.program)
        self.stepper = Stepper(self.program, self.remote.error if self.remote else None)
        self._inspected: Program | None = None
        self._inputs = Inputs(self.batching, self.changing)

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
        """Replaces data or observations that were declared as `changing`. The beliefs stay, as a warm start.

        Only the tensors that read the new values are computed again. Where the values change the structure, as new
        pairs in a joint do, the graph is compiled again, and `graph`, `blocks` and the q-factors are new.
        If the values are refused, the engine is as it was.

        Parameters
        ----------
        values
            Arrays by name, of the shapes that they replace. For a variable, NaN is a gap and None makes it latent.

        Returns
        -------
        bool
            Whether nothing was compiled. An earlier `state()` can be restored only if so, and if no q-factor's own
            observed entries changed.
        """
        new, inputs = self._inputs.checked(values), self._inputs
        inputs.swap(new)
        try:
            inputs.check(new)
            owners = (self.program.qfactor_of.get(x) for x in new if isinstance(x, Variable) and x.missing is not None)
            kept = inputs.still_serve(new) and all(qfactor.reobserve() for qfactor in set(owners) if qfactor)
            if not kept:
                self._rebuild(new)
        except BaseException:
            inputs.swap(new)
            raise
        self._inspected = None
        self._residuals.forget()
        for stored in self.program.stored.values():
            stored.reread()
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

    def _node(self, name: Any) -> Any:
        name = getattr(name, "name", name)
        if not isinstance(name, str) or not isinstance(self.graph.nodes.get(name), Variable | FactorNode):
            raise ModelError(f"{name!r} is not a block of this engine, nor a variable or factor of its graph.")
        return self.graph[name]

    def is_predicted(self, node: Any) -> bool:
        """Whether a variable, or a density's, has no belief because nothing observed depends on it."""
        return self.graph.groups.kind_of(getattr(node, "out", node)) == PREDICTIVE

    def parts(self, block: Block | str, elements: Any = None) -> list[tuple[Block, np.ndarray | None]]:
        """The blocks that a request touches, each with its share of the elements; None stands for all of a block."""
        if isinstance(block, Block) and block in self._known:
            blocks, size, offset = [block], math.prod(block.shape), None
        else:
            node, position = self.batching.place(self._node(block))
            if self.is_predicted(node):
                return []
            if not (blocks := (self._message_blocks if node in self._rules else self.blocks_of).get(node, [])):
                raise ModelError(f"{self._node(block).name!r} is not a latent variable, so it has no belief to update.")
            own = node.plates if node in self._rules else self.qfactor(blocks[0]).plates
            if position is not None and (node.plates[0] not in own or isinstance(position, slice)):
                position = None  # its q is joint with the like nodes, or its rows lie end to end with theirs
            size = math.prod(blocks[0].shape[position is not None :])
            offset = None if position is None else position * size
        if elements is None and offset is None:
            return [(one, None) for one in blocks]
        chosen = (np.arange(size) if elements is None else _positions(elements, size, block)) + (offset or 0)
        return [(one, own) for one in blocks if len(own := one.among(chosen))]

    # Updating

    @_quietly
    def update(self, block: Block | str, elements: Any = None, step: float | None = None) -> None:
        """One coordinate step on a block, or on each block of a variable in turn; or on some `elements` of it.

        A variable's name also stands for the stored messages that go to it. `step`, in (0, 1], is how far to go toward
        the new natural parameters. By default a belief goes all the way, and stored messages are damped as they need.
        A `vmp.schedules.Together` stands for several updates that all read the same old state.
        """
        requests = getattr(block, "requests", None)
        if requests is not None and elements is not None:
            raise ModelError("elements go inside Together, as (block, elements).")
        step = block.step if requests is not None and step is None else step  # type: ignore[union-attr]
        if step is not None and not 0 < step <= 1:
            raise ModelError(f"step is the share of the way to go, over 0 and at most 1, and {step!r} is not.")
        if requests is not None:
            fed = [(one, None) for name, _ in requests for one in self._feeders(name)]
            update_together(self, fed + [part for request in requests for part in self.parts(*request)], step or 1.0)
            return
        parts, feeders = self.parts(block, elements), self._feeders(block)
        for one, chosen in [(one, None) for one in feeders] + parts:
            if one.factor:
                passing.pass_messages(self, one, one.elements if chosen is None else chosen, step)
            elif step is None or step == 1 or feeders:
                self._update(one, chosen)
            else:
                passing.damp_belief(self, one, one.elements if chosen is None else chosen, step)

    def _feeders(self, block: Block | str) -> list[Block]:
        """For a variable's name, the blocks of the stored messages to it."""
        if not self._rules or isinstance(block, Block) or not isinstance(node := self._node(block), Variable):
            return []
        return self._message_blocks.get(self.batching.place(node).node, [])

    def forget_residuals(self) -> None:
        """Call after stored messages have changed."""
        self._residuals.forget()

    def _update(self, block: Block, chosen: np.ndarray | None) -> None:
        qfactor, rows = self.qfactor(block), block.rows if chosen is None else Rows(chosen)
        elements = None if rows is None else rows.index
        if self.remote and not qfactor.at_hand:
            self.assign(qfactor, self.remote.updated(block, chosen))
        elif self.is_stepped(qfactor):
            self._step(qfactor, elements)
        elif rows is None or not self._update_rows(qfactor, rows):
            qfactor, belief = self.trusted(block.anchor)
            self.assign(qfactor, belief if elements is None else qfactor.blend(belief, elements), disturb=False)
        self._residuals.updated(self.qfactor(block), elements)
        self.updates += qfactor.size if elements is None else len(elements)

    def _step(self, qfactor: QFactor, elements: np.ndarray | None) -> QFactor:
        # Centred afterwards, because a proposal that overshoots is no place for an origin.
        self.centre(qfactor.variables[0], self.stepper.step(qfactor, elements, self.energy))
        return self.program.qfactor_of[qfactor.variables[0]]

    def _update_rows(self, qfactor: QFactor, rows: Rows) -> bool:
        """At a cost that follows their number. False if it takes a proposal for the whole q-factor."""
        if not (isinstance(qfactor, MeanFieldQ) and qfactor.by_rows):
            return False
        part = self._residuals.proposal(qfactor, rows)
        if not self._centring.can_trust(qfactor, part) or not math.isfinite(qfactor.entropies(part).sum()):
            return False
        qfactor.commit_rows(part, rows)
        return True

    def is_stepped(self, qfactor: QFactor) -> bool:
        """Whether a non-conjugate factor reads a q-factor, so that its proposal may overshoot."""
        return qfactor in self.stepper.qfactors

    def energy(self, qfactor: QFactor) -> tuple[float, float]:
        """The terms of the ELBO that hold a q-factor, less its entropy; and their rounding error."""
        return (self.shard or self.stepper).energy(qfactor)

    def sharpen(self, variable: Variable) -> None:
        """Narrows a belief that was set to its prior, if a non-conjugate factor reads it."""
        self.stepper.sharpen(self.program.qfactor_of[variable])
        self._residuals.forget()

    def trusted(self, variable: Variable, senders: Iterable[Any] | None = None) -> tuple[QFactor, Any]:
        """A variable's q-factor and its proposal, from all its messages or from some, with origins moved as needed."""
        for last in (False, False, False, True):
            qfactor = self.program.qfactor_of[variable]
            messages = qfactor.messages() if senders is None else self.program.messages(qfactor, senders)
            belief = qfactor.proposal() if senders is None else qfactor.propose(messages)
            if last or belief is qfactor.belief or not (origins := self._centring.moves(qfactor, belief, messages)):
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
            origins := self._centring.moves(qfactor, qfactor.belief, messages or qfactor.messages())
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
            self._residuals.forget()

    # Residuals

    @_quietly
    def residual(self, block: Block | str, per_element: bool = False) -> Any:
        """The ELBO that updating a block would gain now; for a name, the sum over its blocks.

        With `per_element`, an array with the shape of the plates, which is zero outside the block.
        """
        parts = self.parts(block)
        if not parts:
            return np.zeros(0) if per_element else 0.0
        first, chosen = parts[0]
        if not per_element and (feeders := self._feeders(block)):
            return sum(map(self.residual, feeders)) + float(self.residual(block, per_element=True).sum())
        whole = len(parts) == 1 and chosen is None and first.rows is None and not first.factor
        if whole and not per_element and self.remote and not self.qfactor(first).at_hand:
            return max(self.remote.gain(self.qfactor(first)), 0.0)
        if whole and not per_element and not self.is_stepped(self.qfactor(first)):
            return max(self.trusted(first.anchor)[0].gain(), 0.0)
        shape, result = first.shape, np.zeros(math.prod(first.shape))
        for one, _ in parts:
            where = slice(None) if one.elements is None else one.elements
            result[where] = self._gains(one)[where]
        if chosen is not None and (position := self.batching.place(self._node(block)).position) is not None:
            result, shape = result.reshape(shape)[position], shape[1:]
        return result.reshape(shape) if per_element else float(result.sum())

    def _gains(self, block: Block) -> np.ndarray:
        if block.factor:
            return self.stored(block).gains()
        qfactor = self.qfactor(block)
        if self.remote and not qfactor.at_hand:
            return self.remote.gains(qfactor)
        return (
            self.stepper.gains(qfactor).ravel() if self.is_stepped(qfactor) else self._residuals.gains(qfactor, block)
        )

    @_quietly
    def pending(self, block: Block, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """The elements of a block whose residuals are over `threshold`, and those residuals."""
        if self.remote and not self.qfactor(block).at_hand:
            return self.remote.pending(block, threshold)
        gains = self._gains(block)
        elements = block.among((gains > threshold).nonzero()[0])
        return elements, gains[elements]

    def neighbors(self, block: Block | str) -> list[Block]:
        """The blocks whose residuals an update of this one can change."""
        own = [one for one, _ in self.parts(block)]
        sources = {x for one in own for x in (self.stored(one).changes if one.factor else [self.qfactor(one).source])}
        others = (other for other in self.blocks if own != [other])
        return [x for x in others if not sources.isdisjoint((self.stored(x) if x.factor else self.qfactor(x)).heard)]

    # The ELBO and the messages

    @_quietly
    def elbo(self, node: str | None = None) -> float:
        """The bound, in nats; or one node's share of it: a factor's expected log, or a variable's entropy."""
        if node is not None and self.remote:
            return self.remote.whole().elbo(node)
        if node is not None:
            place = self.batching.place(self._node(node))
            if stored := self.program.stored.get(place.node):
                return stored.total(stored.expected_logs(), place.position)
            return inspection.share(self.program if place.position is None else self._inspection(), place)
        return self._compiled_elbo() + passing.bound_correction(self.program)

    @_quietly
    def log_evidence(self) -> float:
        """The objective of a run: the ELBO, or the estimate of the rules with stored messages, which is no bound."""
        return self._compiled_elbo() + passing.evidence_correction(self.program)

    @property
    def monotone(self) -> bool:
        """Whether no update can lower `log_evidence()`. Extrapolation and moves are judged by it only if so."""
        return all(rule.monotone for rule in self._rules.values())

    def _compiled_elbo(self) -> float:
        if not math.isfinite(value := (self.shard or self.program).elbo()):
            raise NumericalError(
                f"{self.worst_factor()!r}: its share of the ELBO is not finite. Check that its data and priors "
                "are of sizes that float64 can square."
            )
        return value

    def elbo_terms(self) -> dict[str, float]:
        """Every factor's and latent variable's share of the ELBO, by name."""
        if self.remote:
            return self.remote.whole().elbo_terms()
        latent = [variable for variable in self.graph.variables if self.batching.place(variable).node in self.blocks_of]
        nodes: list[FactorNode | Variable] = [*self.graph.factors, *latent]
        return {node.name: self.elbo(node.name) for node in nodes}

    def rounding(self) -> float:
        """The least change of the ELBO that is more than rounding error, or than a black box's error."""
        return 2 * ROUNDING * (self.remote or self.program).magnitude() + self.elbo_se()

    @_quietly
    def elbo_se(self) -> float:
        """The standard error of the ELBO, which is zero unless a black box is estimated."""
        return self.stepper.error()

    @_quietly
    def worst_factor(self) -> str:
        if self.remote:
            return self.remote.worst_factor()
        shares = {node.name: inspection.share(self.program, (node, None)) for node in self.program.graph.factors}
        return min(shares, key=lambda name: shares[name] if math.isfinite(shares[name]) else -math.inf)

    @_quietly
    def require_possible(self, elbo: float | None = None) -> None:
        """Refuses an ELBO that holds a log 0; with none, the terms that no update changes."""
        elbo = self.program.known_energy() if elbo is None else elbo
        if -math.inf < elbo < IMPOSSIBLE:  # an overflow is a NumericalError, which `elbo` raises
            raise DataError(
                f"{self.worst_factor()!r}: the data has probability zero under this factor. "
                "Correct the data, or replace the exact zeros in the model by small numbers."
            )

    def _inspection(self) -> Program:
        """The same q with nothing collapsed and every origin at zero, as the user wrote the model."""
        if self._inspected is None:
            self._inspected = Program(self.batching.graph, {}, collapse=False, rules=self._rules)
        self._inspected.adopt(self.program)
        return self._inspected

    @_quietly
    def message(self, sender: str, receiver: str) -> dict[str, np.ndarray]:
        """From a factor, natural parameters; from a variable, expected statistics. Keyed by the statistic."""
        if self.remote:
            return self.remote.whole().message(sender, receiver)
        source, target = self._node(sender), self._node(receiver)
        factor, variable = (source, target) if isinstance(source, FactorNode) else (target, source)
        if not isinstance(factor, FactorNode) or variable not in factor.variables:
            raise ModelError(
                f"no edge joins {source.name!r} and {target.name!r}. A message joins a factor and its variable."
            )
        if self.is_predicted(factor):
            raise ModelError(
                f"{factor.name!r} integrates to 1, since nothing observed depends on it, so it passes no message. "
                'To see the textbook message, pass q="mean-field".'
            )
        place = self.batching.place
        if source is factor:
            return inspection.natural_parameters(self._inspection(), place(factor), place(variable))
        (node, position), own = place(variable), place(factor)
        if (stored := self.program.stored.get(own.node)) and (probs := stored.cavity(node, own.position)) is not None:
            return {"onehot": probs if position is None else probs[position]}
        return inspection.expected_statistics(self._inspection(), place(variable))

    # State

    def state(self) -> State:
        """q as it is now. Later updates do not change it."""
        beliefs = [qfactor.snapshot() for qfactor in self.program.qfactors]
        return State(self.program.origins, beliefs, self.program.stored_messages())

    def restore(self, state: State) -> None:
        if state.origins is not self.program.origins and (state.origins or self.program.origins):
            self._compile(state.origins)
        for qfactor, belief in zip(self.program.qfactors, state.beliefs):
            qfactor.commit(belief)
        self.program.receive_messages(state.messages)
        self._residuals.forget()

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


def _positions(elements: Any, size: int, block: Any) -> np.ndarray:
    """Distinct flat positions, from positions, a slice or a mask."""
    array = np.arange(size)[elements] if isinstance(elements, slice) else np.ravel(elements)
    if array.dtype == bool and array.size == size:
        return np.flatnonzero(array)
    if array.size and (array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= size):
        raise ModelError(
            f"the elements of {block!r} are the whole numbers 0 to {size - 1}, and {elements!r} is not among them."
        )
    array = array.astype(np.intp, copy=False)
    return array if (array[1:] > array[:-1]).all() else np.unique(array)
