"""The q-factor of a large local categorical, such as a mixture's assignments, which is never stored.

When everything else that varies along its plate is data, its logits are a sum of data features
times small tables. So it is one exponential family, whose natural parameters are those tables,
whose statistics are the plate sums of probabilities times features, and whose log normaliser
is one tiled pass over the plate.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ...families.base import Summary
from ...families.categorical import Discrete, DiscreteBelief
from ...graph.expansion.axes import unique
from ...graph.expansion.polynomial import Atom, Link, Moment, Table, Term
from ...graph.nodes import Variable
from ...kernels import special
from ...kernels.contraction.changing import current
from ...kernels.contraction.planner import Operand, Planner
from ...kernels.contraction.tensors import Cell
from .base import Key, Messages, Parameters, QFactor, unsure, where
from .features import Feature
from .inbox import Inbox
from .parameters import belief_from, parameters_of
from .passes import TiledPass, plate_pass

LARGE = 2**15  # probabilities; fewer than this are cheaper to store


@dataclass(eq=False)
class ImplicitBelief:
    """The plate sums and entropy of a q that `tables` give; or, for a start, `labels` or a `stored` belief."""

    sums: list[np.ndarray]
    entropy: float
    tables: list[np.ndarray] | None = None
    labels: np.ndarray | None = None
    stored: DiscreteBelief | None = None
    given: dict[str, Any] | None = None  # the neighbours' beliefs that `tables` came from, by q-factor name
    data: Any = field(default=None, repr=False)  # stands for the changing data that `sums` were taken over


def can_be_implicit(variable: Variable, terms: Iterable[Term]) -> bool:
    family = variable.family
    if not isinstance(family, Discrete) or len(variable.plates) != 1 or variable.shape or variable.observed is not None:
        return False
    (plate,) = variable.plates
    if plate.size * family.states < LARGE:
        return False
    for term in terms:
        local = [moment for moment in term.moments() if moment.variable is variable]
        if local:
            if any(isinstance(atom, Link) and atom.axes[-1] is plate for atom in term.atoms):
                return False  # other rows look its elements up, and its tables would be as long as those
            if any(isinstance(atom, Table) and sparse.issparse(current(atom.values)) for atom in term.atoms):
                return False  # its passes read dense features
            beside = [atom for atom in term.atoms if plate in atom.axes and not Term(1.0, (atom,)).known]
            if len(local) > 1 or len(beside) != 1 or beside[0] is not local[0] or local[0].element != (plate,):
                return False
    return True


class ImplicitCategoricalQ(QFactor):
    resolves_elements, correlated, implicit = False, False, True
    qfactor_of: dict[Variable, QFactor] = {}  # the program's, to find its neighbours in

    def __init__(self, variable: Variable, planner: Planner, operand: Callable[[Atom], Operand]) -> None:
        super().__init__((variable,), variable.plates)
        assert isinstance(variable.family, Discrete)
        self.variable, self.family, self.plate = variable, variable.family, variable.plates[0]
        self._planner, self._operand = planner, operand
        self.features: list[Feature] = []
        self._numbers: dict[Any, int] = {}

    # Compiling

    def collapse(self, term: Term) -> Term:
        """The term with all that varies along the plate replaced by one plate sum."""
        moment = next((x for x in term.atoms if isinstance(x, Moment) and x.variable is self.variable), None)
        if moment is None:
            return term
        rest = [atom for atom in term.atoms if self.plate not in atom.axes]
        known = [x for x in term.atoms if self.plate in x.axes and x is not moment and not self._is_counts(x)]
        (state,), outside = moment.own, {axis for atom in rest for axis in atom.axes}
        axes = unique([*(x for atom in known for x in atom.axes if x in outside and x != state), state])
        operands = tuple(map(self._operand, known))
        order = unique([self.plate, *axes, *(axis for atom in known for axis in atom.axes)])
        key = (len(axes), *((self._planner.rank(x), tuple(map(order.index, x.axes))) for x in operands))
        if key not in self._numbers:
            self._numbers[key] = len(self.features)
            links = tuple(atom for atom in known if isinstance(atom, Link) and atom.axes[:-1] == (self.plate,))
            plain = len(links) == len(known) and tuple(link.axes[-1] for link in links) == axes[:-1]
            self.features.append(Feature(operands, state, axes, links if plain else None))
        return Term(term.coefficient, (*rest, Moment(self.variable, f"sum {self._numbers[key]}", axes)))

    def _is_counts(self, atom: Atom) -> bool:
        return isinstance(atom, Table) and atom.values is self.plate.counts

    def plate_count(self, key: Key) -> int:
        return 0

    def element(self, moment: Moment) -> None:
        return None

    def connect(self, inboxes: dict[Key, Inbox]) -> None:
        shapes = {(self.variable, f"sum {i}"): feature.shape for i, feature in enumerate(self.features)}
        super().connect({key: inboxes.get(key) or Inbox(None, shape, 0) for key, shape in shapes.items()})
        sources = {source for feature in self.features for source in feature.sources}
        self._data, self._uniform, self._renewed = Cell(sources), Cell(sources), Cell(sources)
        for source in sources:  # its moments are sums over the data
            source.followers.append(self.source)
            source.dependents += [self._proposal]

    def _stamp(self) -> object:
        if self._data.value is None and self._data.sources:
            self._data.value = object()
        return self._data.value

    @cached_property
    def _pass(self) -> TiledPass:
        return plate_pass(self.features, self.plate, self.family.states, self._planner)

    # Beliefs

    def propose(self, messages: Messages) -> ImplicitBelief:
        tables = list(messages.values())
        normalizer, sums = self._pass.run(tables)
        return ImplicitBelief(sums, normalizer - _inner(tables, sums), tables, data=self._stamp())

    def proposal(self) -> ImplicitBelief:
        belief = super().proposal()
        if belief.given is None:
            belief.given = {x.name: x.snapshot() for x in self.qfactor_of.values() if x.source in self.heard}
        return belief

    def natural(self, belief: ImplicitBelief) -> Messages:
        assert belief.tables is not None
        return dict(zip(self.inboxes, belief.tables))

    def damped(self, step: float, target: Messages) -> ImplicitBelief:
        """A start has no tables, so it is stored until an undamped update."""
        if self.belief is not None and self.belief.tables is not None:
            return super().damped(step, target)
        old, new = unsure(self.expand(self.belief).log_probs), self._pass.logits(list(target.values()))
        return self.from_stored(self.family.belief({"onehot": (1 - step) * old + step * new}))

    def neutral(self) -> None:
        return None  # even a uniform belief costs a pass, so `moment` makes it only if it is read

    def from_stored(self, belief: DiscreteBelief) -> ImplicitBelief:
        sums = self._pass.sums_of_probs(belief.expanded(self.shape).probs)
        return ImplicitBelief(sums, self.total(belief.entropy_over_base()), stored=belief, data=self._stamp())

    def _settled(self, belief: ImplicitBelief | None) -> ImplicitBelief:
        """The belief with its sums taken over the data as it is now."""
        if belief is None:
            if self._uniform.value is None:
                self._uniform.value = self.propose({key: np.zeros(x.shape) for key, x in self.inboxes.items()})
            return self._uniform.value
        if belief.data is self._data.value is not None or not self._data.sources:
            return belief
        if self._renewed.value is None or self._renewed.value[0] is not belief:
            self._renewed.value = belief, self._again(belief)
        return self._renewed.value[1]

    def _again(self, belief: ImplicitBelief) -> ImplicitBelief:
        if belief.tables is not None:
            return self.propose(self.natural(belief))
        if belief.labels is not None:
            return self.with_states(self.variable, belief.labels)
        return self.from_stored(self.expand(belief))

    def expand(self, belief: ImplicitBelief | None) -> DiscreteBelief:
        """The belief with its probabilities (N, K)."""
        if belief is None:
            return self.family.belief({"onehot": np.zeros((1, self.family.states))})
        if belief.tables is not None:
            return self.family.belief({"onehot": self._pass.logits(belief.tables)}, self._pass.softmax)
        if belief.labels is not None:
            return self.family.from_probs(self.family.statistics["onehot"](belief.labels))
        assert belief.stored is not None
        return belief.stored

    def moment(self, key: Key, over: tuple[int, ...]) -> np.ndarray:
        return self._settled(self.belief).sums[int(key[1].removeprefix("sum "))]

    def entropy_of(self, belief: ImplicitBelief | None) -> float:
        return self._settled(belief).entropy

    def entropies(self, belief: ImplicitBelief) -> np.ndarray:
        return self.expand(belief).entropy_over_base()

    def divergence(self, old: ImplicitBelief | None, new: ImplicitBelief) -> float:
        old, new = self._settled(old), self._settled(new)
        assert new.tables is not None
        return new.entropy - old.entropy + _inner(new.tables, [a - b for a, b in zip(new.sums, old.sums)])

    def divergences(self, old: ImplicitBelief, new: ImplicitBelief) -> np.ndarray:
        return self.expand(old).kl(self.expand(new))

    def near(self, values: dict[Variable, np.ndarray]) -> ImplicitBelief:
        return self.from_stored(self.family.from_probs(values[self.variable]))

    def with_states(self, variable: Variable, states: np.ndarray) -> ImplicitBelief:
        return ImplicitBelief(self._pass.sums_of_labels(states), 0.0, labels=states, data=self._stamp())

    def states_at(self, variable: Variable, levels: np.ndarray) -> np.ndarray:
        if self.belief is None or self.belief.tables is None:
            return special.quantile_states(self.expand(self.belief).probs, levels[:, None])
        return self._pass.drawn(self.belief.tables, levels)

    def log_normalizers(self) -> np.ndarray:
        """(N,): each row's, under the messages as they are now."""
        return self._pass.log_normalizers(list(self.messages().values()))

    def change(self, old: ImplicitBelief, new: ImplicitBelief) -> float:
        return 0.0  # it is a function of its neighbours' beliefs, whose changes are measured

    def marginal(self, belief: ImplicitBelief, variable: Variable) -> Summary:
        return self.expand(belief)

    def blend(self, new: ImplicitBelief, elements: np.ndarray) -> ImplicitBelief:
        return self.from_stored(where(self.chosen(elements), self.expand(new), self.expand(self.belief)))

    def expected(self, belief: ImplicitBelief, key: Key) -> np.ndarray:
        return self.expand(belief).expanded(self.shape).probs

    def inputs(self, belief: ImplicitBelief | None) -> dict[str, Any] | None:
        return None if belief is None else belief.given

    def can_compare(self, old: ImplicitBelief | None, new: ImplicitBelief, same_origins: bool) -> bool:
        return old is new or (new.tables is not None and same_origins)  # its sums compare only through tables

    def export(self, belief: ImplicitBelief) -> tuple[str, Parameters]:
        return parameters_of(self.expand(belief))

    def restore(self, kind: str, parameters: Parameters) -> DiscreteBelief:
        return belief_from(self.family, kind, parameters)

    def portable(self) -> DiscreteBelief | None:
        return None if self.belief is None else self.expand(self.belief)

    def receive(self, belief: DiscreteBelief | None) -> None:
        self.commit(None if belief is None else self.from_stored(belief))


def _inner(tables: list[np.ndarray], sums: list[np.ndarray]) -> float:
    return math.fsum(float(np.einsum(a, [*range(a.ndim)], b, [*range(a.ndim)], [])) for a, b in zip(tables, sums))
