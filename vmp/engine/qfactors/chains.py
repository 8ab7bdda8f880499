"""The q-factors of Markov chains: one q along the last plate, for each element of the other plates."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np

from ...errors import ModelError, about
from ...families import Gaussian
from ...families.base import Natural, Shape, Summary
from ...families.categorical import Discrete
from ...families.chain import Layout
from ...families.discrete_chain import DiscreteChain, DiscretePath
from ...families.gaussian_chain import GaussianChain, GaussianPath, curvature
from ...families.state_space import SHOCK_OUTERS, StateSpaceChain, Transitions
from ...graph.data.arrays import require_memory
from ...graph.expansion.axes import Axes, Axis, Lookup
from ...graph.expansion.polynomial import Mask, Moment, Term
from ...graph.factor_graph import FactorGraph
from ...graph.groups import Group
from ...graph.nodes import FactorNode, Variable
from ...graph.plates import Plate
from ...kernels import device, special
from ...kernels.contraction.lazy import LazyArray, frozen
from ...kernels.contraction.tensors import SMALL
from ...kernels.threads import split
from .base import Key, Messages, Parameters, QFactor, by_statistic, where
from .inbox import Inbox

STATE_SPACE = "state space"  # the kind of a belief in a file
_LARGE = 2**20  # probabilities
_IN_FILE = {  # the file's name for the coefficient of each statistic
    "onehot": "step",
    "first onehot": "first",
    "x": "linear",
    "square": "square",
    "outer": "outer",
    "first outer": "first",
    "current outer": "current",
    "previous outer": "previous",
    "pair": "pair",
    "shock": "shock",
    "first shock outer": "first shock",
    "current shock outer": "current shock",
}


class ChainQ(QFactor):
    """`families.chain` describes the statistics that references to the chain are rewritten in."""

    time: Plate

    @classmethod
    def for_group(cls, group: Group, graph: FactorGraph) -> QFactor:
        (variable,) = group.variables
        if isinstance(variable.family, Gaussian):
            return GaussianChainQ(variable, graph.densities(variable))
        if isinstance(variable.family, Discrete) and not variable.shape:
            return DiscreteChainQ(variable, graph.densities(variable))
        raise ModelError(
            f"{variable.name!r}: q can be joint along a chain of Gaussians or of single discrete states, and this is a "
            f"chain of {variable.family}. Put its coordinates on a plate, or pass joint=False to g.chain."
        )

    def __init__(self, variable: Variable, densities: list[FactorNode]) -> None:
        super().__init__((variable,), variable.plates[:-1])
        self.variable, self.time = variable, variable.plates[-1]
        self.family: Any = variable.family
        self.steps = Layout(self.shape, self.time.starts)
        self._stages = {id(node.mask): node.steps for node in densities}

    @abstractmethod
    def statistics(self) -> dict[str, Shape]:
        """Each statistic's own shape."""

    @abstractmethod
    def belief_from(self, natural: Mapping[str, Any]) -> Any: ...

    @abstractmethod
    def _staged(self, moment: Moment, stage: str) -> Moment | None:
        """The statistic that is this one at the first, current or previous step, if the chain has it."""

    # Compiling

    def absorb(self, term: Term) -> Term:
        ids = {position: id(atom.values) for position, atom in enumerate(term.atoms) if isinstance(atom, Mask)}
        masks = {position: self._stages[mask] for position, mask in ids.items() if mask in self._stages}
        steps = next(iter(masks.values()), None)
        by_chain: dict[Axes, dict[int, Moment]] = defaultdict(dict)
        for position, atom in enumerate(term.atoms):
            if isinstance(atom, Moment) and atom.variable is self.variable:
                by_chain[atom.element[:-1]][position] = atom
        atoms, merged = list[Moment](), list[int]()
        for references in by_chain.values():
            moments = list(references.values())
            moment = self._pair(moments) if len(moments) > 1 else self._single(moments[0], steps)
            if moment is not None:
                atoms.append(moment)
                merged += references
        # These statistics are zero wherever the mask is, and without it the time axis can be summed in the belief.
        return term.without(*merged, *masks).times(*atoms) if atoms else term

    def _precedes(self, before: Axis, now: Axis) -> bool:
        return before == Lookup(self.time.previous, (now,), self.time.size)

    def _single(self, moment: Moment, steps: str | None) -> Moment | None:
        *chain, step = moment.element
        if steps is not None and step is self.time:
            return self._staged(moment, "first" if steps == "first" else "current")
        if steps == "later" and self._precedes(step, self.time):
            return self._staged(moment._replace(axes=(*chain, self.time, *moment.own)), "previous")
        return None

    def _pair(self, moments: list[Moment]) -> Moment:
        if len(moments) == 2 and all(moment.statistic in ("x", "onehot") for moment in moments):
            for before, now in (moments, moments[::-1]):
                if self._precedes(before.element[-1], now.element[-1]):
                    return Moment(self.variable, "pair", now.element + before.own + now.own)
        raise ModelError(
            f"it multiplies steps of the chain {self.name!r} other than one step and the one before. Make those "
            "steps part of one state, name a Gaussian chain in g.joint, or pass joint=False to g.chain."
        )

    def connect(self, inboxes: dict[Key, Inbox]) -> None:
        shapes, plates = self.statistics(), (*self.shape, self.time.size)
        if stray := {statistic for _, statistic in inboxes} - set(shapes):
            raise ModelError(f"{self.name!r}: its factors leave a term in {stray.pop()}, which a chain cannot take.")
        for statistic, shape in shapes.items():
            inboxes.setdefault((self.variable, statistic), Inbox(None, plates + shape, len(plates)))
        super().connect(inboxes)

    # Beliefs

    def _independent(self, natural: Mapping[str, Any]) -> Any:
        """The belief with these parameters for single steps, and nothing that links them."""
        lead = (1,) * len(self.variable.plates)
        zeros = {statistic: np.zeros(lead + shape) for statistic, shape in self.statistics().items()}
        given = {name: x if isinstance(x, LazyArray) else zeros[name] + x for name, x in natural.items()}
        return self.belief_from(zeros | given)

    def neutral(self) -> Any:
        return self._independent(self.family.neutral)

    def propose(self, messages: Messages) -> Any:
        return self.belief_from(by_statistic(messages))

    def natural(self, belief: Any) -> Messages:
        natural = belief.natural
        return {key: natural[key[1]] for key in self.inboxes}

    def moment(self, key: Key, over: tuple[int, ...]) -> np.ndarray:
        moment = self.belief.expect(key[1], self.steps.time in over)
        return moment.sum(over) if over else moment

    def entropies(self, belief: Any) -> np.ndarray:
        return belief.entropy

    def divergences(self, old: Any, new: Any) -> np.ndarray:
        return old.kl(new)

    def sequence_entropies(self, belief: Any) -> np.ndarray:
        """(*plates, sequences)."""
        return belief.sequence_entropies()

    def log_density(self, belief: Any, values: dict[Variable, np.ndarray]) -> np.ndarray:
        """(samples,): log q of what `draw` gives, summed over the elements."""
        return belief.log_density(values[self.variable])

    def export(self, belief: Any) -> tuple[str, Parameters]:
        return "chain", {_IN_FILE[name]: value for name, value in belief.natural.items() if value.any()}

    def _label(self, key: Key) -> str:
        return _IN_FILE[key[1]]

    def blend(self, new: Any, elements: np.ndarray) -> Any:
        chosen, old = self.chosen(elements), self.belief.natural
        return self.belief_from({name: where(chosen, value, old[name]) for name, value in new.natural.items()})


class DiscreteChainQ(ChainQ):
    """A run keeps several beliefs. If they are large, only the current one holds an array (time, K), its marginals."""

    def __init__(self, variable: Variable, densities: list[FactorNode]) -> None:
        super().__init__(variable, densities)
        self._is_large = self.weight * self.family.states >= _LARGE and not device.is_on()
        self._made: WeakSet[DiscreteChain] = WeakSet()
        self._allowed = None
        if variable.missing is not None:
            self._allowed = variable.missing[..., None] | (self.family.statistics["onehot"](variable.observed) > 0)

    def statistics(self) -> dict[str, Shape]:
        states = (self.family.states,)
        return {"onehot": states, "first onehot": states, "pair": states * 2}

    def _staged(self, moment: Moment, stage: str) -> Moment | None:
        return moment._replace(statistic="first onehot") if stage == "first" else None

    def belief_from(self, natural: Mapping[str, Any]) -> DiscreteChain:
        self._make_room()
        belief = DiscreteChain(self.steps, dict(natural), self._allowed)
        if self._is_large:
            self._made.add(belief)
        return belief

    def _make_room(self) -> None:
        """Called just before new arrays are made, because a run compares each belief with the one that it replaced."""
        for belief in set(self._made) - {self.belief}:
            belief.forget()

    def messages(self) -> Messages:
        if self._messages.value is None:
            self._make_room()
        return super().messages()

    def propose(self, messages: Messages) -> DiscreteChain:
        natural: dict[str, Any] = by_statistic(messages)
        unary, operand = natural["onehot"], self.inboxes[self.variable, "onehot"].operand
        is_whole = operand is not None and len(operand.axes) == unary.ndim and messages is self._messages.value
        if self._is_large and operand and is_whole and (again := frozen(operand.tensor)):
            natural["onehot"] = LazyArray(lambda: again().get(), unary)  # an inbox has its axes in order
        return self.belief_from(natural)

    def _started(self, logits: Callable[[], np.ndarray]) -> DiscreteChain:
        def unary() -> np.ndarray:
            free = self.variable.missing  # an observed step overrules its start
            return logits() if free is None else np.where(free[..., None], logits(), 0.0)

        return self._independent({"onehot": LazyArray(unary) if self._is_large else unary()})

    def with_states(self, variable: Variable, states: np.ndarray) -> DiscreteChain:
        each = np.arange(self.family.states)  # the states lead in memory, as the kernel wants them
        return self._started(lambda: np.moveaxis(np.not_equal.outer(each, states) * special.LOG_ZERO, 0, -1))

    def near(self, values: dict[Variable, np.ndarray]) -> DiscreteChain:
        return self._started(partial(special.log, values[self.variable].copy()))

    def marginal(self, belief: DiscreteChain, variable: Variable) -> Summary:
        return DiscretePath(self.family, belief.probs, special.log(belief.probs), belief)

    def states_at(self, variable: Variable, levels: np.ndarray) -> np.ndarray:
        probs, flat = self.steps.by_step(self.belief.probs), levels.reshape(-1, 1)
        parts = [special.quantile_states(probs[tile], flat[tile]) for tile in split(len(probs), probs.size // SMALL)]
        return np.concatenate(parts).reshape(levels.shape)

    def change(self, old: DiscreteChain, new: DiscreteChain) -> float:
        before, after = old.probs.ravel(), new.probs.ravel()
        tiles = split(after.size, after.size // SMALL)
        return 2 * max(float(np.abs(np.sqrt(after[tile]) - np.sqrt(before[tile])).max()) for tile in tiles)


class GaussianChainQ(ChainQ):
    def __init__(self, variable: Variable, densities: list[FactorNode]) -> None:
        super().__init__(variable, densities)
        self.gaussians = (variable,)
        with about(self.name):  # a run holds four beliefs, each with two matrices for every step
            require_memory(8 * self.weight * self.family.size, "its belief")
        self._free = None if variable.missing is None else self.family.flat(variable.missing)

    def statistics(self) -> dict[str, Shape]:
        shape = self.family.shape
        matrices = ("outer",) * bool(shape) + ("first outer", "current outer", "previous outer", "pair")
        return {"x": shape, "square": shape} | dict.fromkeys(matrices, shape * 2)

    def _staged(self, moment: Moment, stage: str) -> Moment | None:
        if moment.statistic not in ("square", "outer"):
            return None  # the linear term varies with time anyway
        return Moment(self.variable, f"{stage} outer", moment.axes + moment.own * (moment.statistic == "square"))

    def belief_from(self, natural: Natural) -> GaussianChain:
        known = None
        if self._free is not None:
            known = self.family.flat(self.variable.observed - self.origins.get(self.variable, 0.0)) * ~self._free
        return GaussianChain.from_natural(self.family, self.steps, natural, self._free, known)

    def _own(self, belief: Any) -> Any:
        """A belief from another compilation, which may have taken the other form, in this one's."""
        return self.belief_from(belief.without_shocks()) if isinstance(belief, StateSpaceChain) else belief

    def commit(self, belief: Any, entropy: float | None = None) -> None:
        own = self._own(belief)
        super().commit(own, entropy if own is belief else None)

    def export(self, belief: Any) -> tuple[str, Parameters]:
        kind, parameters = super().export(belief)
        if isinstance(belief, StateSpaceChain):  # the file may lack the data that its transitions are made from
            return STATE_SPACE, parameters | belief.transitions.arrays()
        return kind, parameters

    def restore(self, kind: str, parameters: Parameters) -> GaussianChain:
        """The kind is the file's: without its data, or in another release, a chain may take the other form."""
        shapes = GaussianChainQ.statistics(self)
        if kind == STATE_SPACE:
            shapes |= {"shock": shapes["x"]} | dict.fromkeys(SHOCK_OUTERS, shapes["pair"])
        lead = (1,) * len(self.variable.plates)
        natural = {name: parameters.get(_IN_FILE[name], np.zeros(lead + shape)) for name, shape in shapes.items()}
        if kind != STATE_SPACE:
            return GaussianChainQ.belief_from(self, natural)
        return StateSpaceChain.from_transitions(self.family, self.steps, natural, Transitions.from_arrays(parameters))

    def receive(self, belief: Any) -> None:
        """A chain whose densities were left out of a file is only read, so its belief keeps its form."""
        (self.commit if len(self._stages) == 2 else super().commit)(belief)

    def near(self, values: dict[Variable, np.ndarray]) -> GaussianChain:
        prior = self.marginal(self.belief, self.variable)
        if self.variable.missing is not None:  # an observed entry has no spread to set the units by
            prior = self.family.belief({"x": 0.0, "square": -0.5 / np.where(self.variable.missing, prior.var, 1.0)})
        return self._independent(self.family.near(values[self.variable], prior))

    def marginal(self, belief: GaussianChain, variable: Variable) -> Summary:
        location = self.deviation(belief, variable)
        return GaussianPath(self.family, location, belief.covariances, belief.noise, belief.lagged)

    def deviation(self, belief: GaussianChain, variable: Variable) -> np.ndarray:
        return self.family.unflat(belief.means)

    def curvature(self, belief: GaussianChain, messages: Messages, variable: Variable) -> np.ndarray:
        return self.family.unflat(curvature(self.family, self.steps, by_statistic(messages)))
