"""The contract of a q-factor, which is one factor of q.

It turns the messages to its variables into a belief, and that into moments. Code outside the engine
asks it what it can do, and never what class it is.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import fields, is_dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from ...errors import ModelError
from ...families import Family
from ...families.base import Summary
from ...families.categorical import Discrete
from ...graph.expansion.axes import Axes, aligned
from ...graph.expansion.expand import Expander
from ...graph.expansion.polynomial import Moment, Polynomial, Term
from ...graph.factor_graph import FactorGraph
from ...graph.groups import Group
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.plates import Plate
from ...kernels import special
from ...kernels.contraction.tensors import Cell, Source
from .inbox import Inbox
from .references import along

Key = tuple[Variable, str]  # a statistic of a variable
Messages = dict[Key, np.ndarray]
Draws = dict[Variable, np.ndarray]
Parameters = dict[str, np.ndarray]
_FEW = 32  # numbers that Python adds sooner than NumPy
_UNSURE = -20.0  # a log probability


def by_statistic(messages: Messages) -> dict[str, np.ndarray]:
    """One variable's messages, as its family takes them."""
    return {statistic: value for (_, statistic), value in messages.items()}


def mixed(old: Messages, new: Messages, length: float) -> Messages:
    return {key: np.add((1 - length) * old.get(key, 0.0), length * new.get(key, 0.0)) for key in new | old}


def unsure(logs: np.ndarray) -> np.ndarray:
    """With small probabilities for the zeros, which no damped step would leave. A factor's own zeros come back."""
    return np.where(logs < special.IMPOSSIBLE, _UNSURE, logs)


class QFactor(ABC):
    """q over `variables`, independent across the elements of `plates`.

    The belief over a Gaussian in `origins` is over its deviation from that origin. A belief is any
    dataclass of arrays whose leading axes are `layout`. It is never changed in place, unless the q-factor
    made a private copy.
    """

    variables: tuple[Variable, ...]
    plates: tuple[Plate, ...]
    gaussians: tuple[Variable, ...] = ()  # those whose quadratics may need centring
    by_rows = False  # whether `propose` can work on some rows alone
    resolves_elements = True  # whether the residuals of single elements are affordable
    elementwise = False  # whether it has one variable, and its belief is a member of that one's family for each element
    correlated = True  # whether it links variables or elements, so that they must be drawn together
    implicit = False  # whether its belief is not stored, but follows from its neighbours' and the data
    batches = False  # whether `propose` and `moment` also take arrays with further leading axes
    at_hand = True  # whether its beliefs are in this process
    caveat = ""  # in words, how its beliefs are restricted beyond what its group says
    slack = 0.0  # nats of the ELBO that a proposal may lose, where that restriction makes it inexact
    time: Plate | None = None  # if it is one Markov chain, the plate that it runs along

    @classmethod
    def for_group(cls, group: Group, graph: FactorGraph) -> "QFactor":
        """The q-factor of a group. By default it is independent across the plates that the variables share."""
        return cls(group.variables, group.shared)

    def __init__(self, variables: tuple[Variable, ...], plates: tuple[Plate, ...]) -> None:
        self.variables, self.plates, self.layout, self.shape = variables, plates, plates, sizes(plates)
        self.name = ", ".join(variable.name for variable in variables)
        self.size = math.prod(self.shape)
        self.weight = sum(math.prod(v.full_shape) for v in variables)  # its number of coordinates
        self.discrete = all(v.is_discrete for v in variables)  # whether it is over states alone
        self.source = Source()
        self.belief: Any = None
        self.origins: dict[Variable, np.ndarray] = {}
        self.inboxes: dict[Key, Inbox] = {}
        self.heard: set[Source] = set()  # what its messages depend on
        self._entropy = Cell([self.source])
        counted = [aligned(plate.counts, (plate,), plates) for plate in plates if plate.counts is not None]
        self.counts = reduce(np.multiply, counted) if counted else None

    # Compiling

    def density_terms(self, node: FactorNode, expander: Expander) -> Polynomial | None:
        """The terms of a density of one of its variables, if it states them in statistics of its own."""
        return None

    def parted(self, term: Term) -> Iterable[Term]:
        """A term as a sum of terms, in each of which two references are either to one element or to two."""
        return (term,)

    def survey(self, polynomials: Mapping[str, Polynomial], extra: Mapping[tuple[str, str], Any]) -> None:  # noqa: B027
        """Shows it the terms of its factors, by name, before any is absorbed. `extra` is `FactorGraph.pairs`."""

    def absorb(self, term: Term) -> Term:
        """Rewrites a term's references to this q-factor, where it has statistics that span several of them."""
        return term

    def plate_count(self, key: Key) -> int:
        """How many leading axes of a statistic are plates."""
        return len(key[0].plates)

    def plates_of(self, key: Key) -> tuple[Plate, ...]:
        """The plates of the graph that lead a statistic's axes."""
        return key[0].plates

    def pairs(self, key: Key) -> tuple[np.ndarray, np.ndarray] | None:
        """The pairs of elements that a statistic runs over, if they depend on the data."""
        return None

    def element(self, moment: Moment) -> Axes | None:
        """The axes of a moment that choose an element of this q-factor; None if it has been summed over them."""
        return along(moment, self.plates)

    def connect(self, inboxes: dict[Key, Inbox]) -> None:
        """Called once, with the messages that the q-factor will receive."""
        self.inboxes = inboxes
        self.heard = {s for inbox in inboxes.values() if inbox.operand for s in inbox.operand.tensor.sources}
        self._messages, self._proposal = Cell(self.heard), Cell(self.heard)
        self._gain = Cell({self.source, *self.heard})

    # What a kind of q-factor defines

    @abstractmethod
    def neutral(self) -> Any:
        """Some proper belief, to hold before the first update."""

    @abstractmethod
    def propose(self, messages: Messages) -> Any:
        """The belief whose natural parameters are the messages. If improper, its entropy is not finite."""

    @abstractmethod
    def natural(self, belief: Any) -> Messages:
        """The messages from which `propose` gives this belief."""

    @abstractmethod
    def moment(self, key: Key, over: tuple[int, ...]) -> np.ndarray:
        """An expected statistic under the current belief, at full shape, summed over the plate axes `over`."""

    @abstractmethod
    def entropies(self, belief: Any) -> np.ndarray:
        """Each element's entropy, relative to the family's base measure; broadcastable to `shape`."""

    @abstractmethod
    def divergences(self, old: Any, new: Any) -> np.ndarray:
        """Each element's KL(old || new); broadcastable to `shape`."""

    @abstractmethod
    def marginal(self, belief: Any, variable: Variable) -> Summary:
        """One variable's marginal, about its origin if it has one."""

    def mean_of(self, variable: Variable) -> np.ndarray:
        """Its present mean (*plates, *shape), with its origin put back."""
        mean = self.marginal(self.belief, variable).mean + self.origins.get(variable, 0.0)
        return np.broadcast_to(mean, variable.full_shape)

    def near(self, values: dict[Variable, np.ndarray]) -> Any:
        """A proper belief with almost no spread about the values (*plates, *shape), less their origins."""
        raise ModelError(f"init cannot set {self.name!r}. Start it from an earlier fit, or set its neighbours.")

    def change(self, old: Any, new: Any) -> float:
        """The largest move of any mean or sd, in sds."""
        moves = (self.marginal(new, v).standardized_change(self.marginal(old, v)) for v in self.variables)  # type: ignore[attr-defined]
        return max(float(move.max(initial=0.0)) for move in moves)

    def draw(self, belief: Any, rng: np.random.Generator, samples: int, noise: Any = None) -> Draws:
        """Joint draws (samples, *plates, *shape) of each variable, less its origin.

        `noise`, if given, stands in for `rng` where standard normals are drawn. A `correlated` kind overrides this.
        """
        (variable,) = self.variables
        size = (samples, *variable.full_shape)
        return {variable: self.marginal(belief, variable).draw(noise if noise and self.gaussians else rng, size)}

    def log_density(self, belief: Any, values: Draws) -> np.ndarray:
        """(samples,): log q of what `draw` gives, summed over the elements. A `correlated` kind overrides this."""
        (variable,) = self.variables
        marginal: Any = self.marginal(belief, variable)
        return marginal.log_density(values[variable]).reshape(len(values[variable]), -1).sum(1)

    def conditional_entropies(self, belief: Any) -> Iterable[tuple[Variable, np.ndarray]] | None:
        """Each member's part of the entropy (*plates,) by the chain rule, if that can be had."""
        return None

    def covariance(self, belief: Any, a: Variable, b: Variable) -> np.ndarray | None:
        """(*a.plates, *a.shape, *b.plates, *b.shape), if it can be had directly."""
        return None

    def covariances(self, belief: Any, a: Variable, b: Variable, left: Any, right: Any) -> np.ndarray | None:
        """(n, *a.shape, *b.shape): `covariance` at n pairs of flat positions in the plates, without all the others."""
        return None

    def joint_probs(self, belief: Any, members: list[tuple[Variable, int | None]]) -> np.ndarray | None:
        """(*plates, *states) of some discrete variables that lie on just its plates, if it can be had directly.

        Each comes with None, or with its position along the first plate, on which like variables were folded.
        """
        return None

    def expected(self, belief: Any, key: Key) -> np.ndarray:
        """An expected statistic of a variable under any belief, (*plates, *statistic's shape)."""
        other = copy(self)
        other.belief = belief
        return other.moment(key, ())

    def tangents(self, directions: Messages, wanted: Iterable[Any]) -> dict[Any, np.ndarray] | None:
        """How the proposal changes along some changes of the messages, if that has a cheap closed form.

        Each of `wanted` is a variable, for its mean, or the arguments of `moment`. Arrays have the directions first.
        """
        return None

    def solving_work(self) -> float:
        """About how many nanoseconds an update takes beyond those that follow the size of its messages."""
        return 0.0

    def inflation(self, belief: Any) -> np.ndarray:
        """Each Gaussian coordinate's variance over its variance given the others: a floor on the condition number."""
        return np.ones(())

    def export(self, belief: Any) -> tuple[str, Parameters]:
        """The kind of a belief and its parameters, as a file holds them. A Gaussian's mean is less its origin."""
        return "messages", {self._label(key): value for key, value in self.natural(belief).items()}

    def restore(self, kind: str, parameters: Parameters) -> Any:
        """The belief that `export` described, in the form that `receive` takes."""
        return self.propose({key: parameters.get(self._label(key), zero) for key, zero in self.silence().items()})

    def without_data(self, belief: Any) -> Any:
        """For a file that lacks its variables' observations: a belief to export, as if they had none; or None."""
        return None

    def _label(self, key: Key) -> str:
        return f"{self.variables.index(key[0])} {key[1]}"  # by position, since a name may hold any character

    # What an implicit q-factor adds

    def inputs(self, belief: Any) -> dict[str, Any] | None:
        """The beliefs, by their q-factors' names, from which one update gives this one; None if it stands alone."""
        return None

    def can_compare(self, old: Any, new: Any, same_origins: bool) -> bool:
        """Whether `divergence` can be had of two beliefs from different times of a run."""
        return True

    # What a discrete q-factor adds

    def with_states(self, variable: Variable, states: np.ndarray) -> Any:
        """The belief that is sure of a variable's states (*plates,)."""
        return self.near({variable: variable.family.statistics["onehot"](states)})

    def states_at(self, variable: Variable, levels: np.ndarray) -> np.ndarray:
        """Each element's state at a level (*plates, *shape) of its distribution function."""
        return special.quantile_states(self.belief.probs, levels[..., None])

    def mode(self, belief: Any) -> Draws:
        """The jointly most probable states (*plates, *shape) of each variable."""
        (variable,) = self.variables
        marginal: Any = self.marginal(belief, variable)
        states = marginal.most_probable_path if self.correlated else marginal.probs.argmax(-1)
        return {variable: np.broadcast_to(states, variable.full_shape)}

    # What a q-factor with Gaussians adds

    def deviation(self, belief: Any, variable: Variable) -> np.ndarray:
        """A Gaussian's mean, less its origin."""
        return belief.location

    def curvature(self, belief: Any, messages: Messages, variable: Variable) -> np.ndarray:
        """The diagonal of the precision that the factors give a Gaussian."""
        raise NotImplementedError

    def shifted(self, belief: Any, variable: Variable, offset: np.ndarray) -> Any:
        return belief.shifted(offset)

    # Updating

    def messages(self) -> Messages:
        if self._messages.value is None:
            self._messages.value = {key: inbox.read() for key, inbox in self.inboxes.items()}
        return self._messages.value

    def silence(self) -> Messages:
        """The messages of no factor."""
        return {key: inbox.zeros() for key, inbox in self.inboxes.items()}

    def proposal(self) -> Any:
        """The best belief given the others, kept until one of them changes."""
        if self._proposal.value is None:
            self._proposal.value = self.propose(self.messages())
        return self._proposal.value

    def tempered(self, natural: Messages, power: Any) -> Any:
        """The belief whose density is that of these natural parameters, to a power."""
        return self.propose({key: power * value for key, value in natural.items()})

    def damped(self, step: float, target: Messages) -> Any:
        """The belief whose natural parameters are a share `step` of the way from its own to the `target`."""
        own = self.natural(self.snapshot())
        own = {key: unsure(x) if isinstance(key[0].family, Discrete) else x for key, x in own.items()}
        return self.propose(mixed(own, target, step))

    def commit(self, belief: Any, entropy: float | None = None) -> None:
        if belief is not self.belief:
            self.source.changed()
            self.belief, self._entropy.value = belief, entropy

    def reobserve(self) -> bool:
        """Called when the observed entries of one of its variables have changed. False asks to be compiled again."""
        return False

    def blend(self, new: Any, elements: np.ndarray) -> Any:
        """The current belief, with `new` at some elements."""
        return where(self.chosen(elements), new, self.belief)

    def chosen(self, elements: np.ndarray) -> np.ndarray:
        """A mask with the axes `layout`, from flat positions."""
        mask = np.zeros(self.size, dtype=bool)
        mask[elements] = True
        return aligned(mask.reshape(self.shape), self.plates, self.layout)

    def snapshot(self) -> Any:
        """The belief, safe from later updates."""
        return self.belief

    def portable(self) -> Any:
        """The belief, in a form that `receive` takes in another compilation of the graph."""
        return self.snapshot()

    def receive(self, belief: Any) -> None:
        self.commit(belief)

    def adopt(self, old: "QFactor") -> None:
        """Takes the belief of the same q-factor in another compilation of the graph."""
        belief = old.portable()
        for variable in self.gaussians:
            if old.origins.get(variable) is not self.origins.get(variable):
                offset = old.origins.get(variable, 0.0) - self.origins.get(variable, 0.0)
                belief = self.shifted(belief, variable, np.asarray(offset))
        if belief is not None:
            self.receive(belief)

    def counted(self, per_element: np.ndarray) -> np.ndarray:
        """Times each element's number of copies."""
        return per_element if self.counts is None else per_element * self.counts

    def total(self, per_element: np.ndarray) -> float:
        """The sum over the elements and their copies."""
        per_element = self.counted(per_element)
        if per_element.ndim == 1 and len(per_element) <= _FEW:
            total = sum(per_element.tolist())
        else:
            total = per_element.sum() if per_element.ndim else per_element
        return float(total) * (self.size // per_element.size) if self.size else 0.0

    def entropy_of(self, belief: Any) -> float:
        return self.total(self.entropies(belief))

    def entropy(self) -> float:
        if self._entropy.value is None:
            self._entropy.value = self.entropy_of(self.belief)
        return self._entropy.value

    def divergence(self, old: Any, new: Any) -> float:
        return self.total(self.divergences(old, new))

    def gain(self) -> float:
        """What committing the proposal would add to the ELBO."""
        if self._gain.value is None:
            proposal = self.proposal()
            self._gain.value = 0.0 if proposal is self.belief else self.divergence(self.belief, proposal)
        return self._gain.value


def where(chosen: np.ndarray, new: Any, old: Any) -> Any:
    """`np.where` on every array of two like beliefs."""
    if isinstance(new, np.ndarray | np.floating):
        return np.where(chosen.reshape(chosen.shape + (1,) * (new.ndim - chosen.ndim)), new, old)
    if is_dataclass(new) and not isinstance(new, Family | type):
        return replace(new, **{f.name: where(chosen, getattr(new, f.name), getattr(old, f.name)) for f in fields(new)})
    return new
