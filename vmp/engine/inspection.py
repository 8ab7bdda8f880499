"""Messages and shares of the ELBO, in the user's terms."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..errors import ModelError
from ..graph.batching import Batching
from ..graph.expansion.polynomial import Mask, Moment, Polynomial, Term
from ..graph.groups import PREDICTIVE
from ..graph.nodes import FactorNode, Variable
from ..kernels.contraction.tensors import Tensor
from . import terms
from .program import Program
from .qfactors.base import Key, QFactor
from .qfactors.junction_tree import JunctionTreeQ

Message = dict[str, np.ndarray]
Place = tuple[Any, Any]  # as `batching.Place`
_ENERGIES: WeakKeyDictionary[Program, dict[Any, Tensor]] = WeakKeyDictionary()


def _terms(program: Program, place: Place, others: bool = False) -> Polynomial:
    """A node's terms; or those of the `others` that were folded with it."""
    node, position = place
    if position is None:
        return [] if others else program.terms.get(node, [])
    only = Mask(np.full(node.plates[0].size, float(others)), node.plates[:1])
    only.values[position] = not others
    return program.prepare(terms.counted([term.times(only) for term in program.element_terms(node)], node.plates))


def _energy(program: Program, place: Place) -> float:
    """The sum of a node's terms. Those of like nodes are found together, once."""
    node, position = place
    if position is None:
        return float(program.tensor(program.terms.get(node, [])).tensor.get())
    made = _ENERGIES.setdefault(program, {})
    if node not in made:
        each = program.prepare(terms.counted(program.element_terms(node), node.plates[1:]))
        made[node] = program.tensor(each, node.plates[:1]).tensor
    return float(np.broadcast_to(made[node].get(), node.plates[0].size)[position].sum())


def _at(message: Message, position: Any) -> Message:
    return {name: np.array(array if position is None else array[position]) for name, array in message.items()}


def natural_parameters(program: Program, factor: Place, place: Place) -> Message:
    """The coefficient of each of the variable's statistics in the factor's expected log.

    Where a junction tree joins it to others of the factor's variables, those are summed out and not averaged.
    """
    variable, position = place
    if variable not in program.qfactor_of:
        raise ModelError(f"{variable.name!r} is observed, so it receives no message.")
    qfactor = program.qfactor_of[variable]
    sent = _sent(program, _terms(program, factor), qfactor)
    if isinstance(qfactor, JunctionTreeQ) and any(moment[:2] != (variable, "onehot") for moment, _ in sent):
        rest = [(moment, term) for owner, moment, term in program.incoming[qfactor] if owner is not factor[0]]
        rest += _sent(program, _terms(program, factor, others=True), qfactor)
        own, others = ({key: x.read() for key, x in program.inboxes(qfactor, part).items()} for part in (sent, rest))
        return _at({"onehot": qfactor.sum_product(variable, own, others)}, position)
    inboxes = program.inboxes(qfactor, (pair for pair in sent if pair[0].variable is variable))
    kept = {key[1]: inbox for key, inbox in inboxes.items() if _is_by_node(qfactor, key, position)}
    return _at({name: np.broadcast_to(inbox.read(), inbox.shape) for name, inbox in kept.items()}, position)


def _is_by_node(qfactor: QFactor, key: Key, position: Any) -> bool:
    """A joint's statistics of pairs do not lie along the plate that like nodes are folded onto."""
    return position is None or qfactor.plates_of(key)[:1] == key[0].plates[:1]


def _sent(program: Program, polynomial: Polynomial, qfactor: QFactor) -> list[tuple[Moment, Term]]:
    return [pair for pair in terms.messages(polynomial) if program.qfactor_of[pair[0].variable] is qfactor]


def expected_statistics(program: Program, place: Place) -> Message:
    """What a variable tells every factor next to it. An entry that has left the model is NaN."""
    variable, position = place
    if qfactor := program.qfactor_of.get(variable):
        keys = [(variable, "onehot")] if isinstance(qfactor, JunctionTreeQ) else qfactor.inboxes
        own = (key for key in keys if key[0] is variable and _is_by_node(qfactor, key, position))
        return _at({key[1]: qfactor.moment(key, ()) for key in own}, position)
    values = variable.with_gaps
    wanted = {*variable.family.neutral, "outer"}
    return _at({name: of(values) for name, of in variable.family.statistics.items() if name in wanted}, position)


def share(program: Program, place: Place) -> float:
    """A factor's expected log, or a variable's entropy. Variables that share a q share its entropy equally."""
    node, position = place
    if isinstance(node, FactorNode):
        return _energy(program, place)
    assert isinstance(node, Variable)
    if (qfactor := program.qfactor_of.get(node)) is None:
        return 0.0
    if position is not None and node.plates[0] not in qfactor.plates:  # like nodes that share a q
        return share(program, (node, None)) / node.plates[0].size
    base = sum(_energy(program, (variable, position)) for variable in qfactor.variables)
    if position is None:
        entropy = qfactor.entropy()
    else:
        weighted = qfactor.counted(qfactor.entropies(qfactor.belief))
        entropy = float(np.broadcast_to(weighted, qfactor.shape)[position].sum())
    return (entropy + base) / len(qfactor.variables)


class Inspector:
    """Answers for the nodes of the user's graph, under the beliefs of one `program`."""

    def __init__(self, batching: Batching, program: Program) -> None:
        self._batching, self._program = batching, program
        self._plain: dict[bool, Program] = {}

    def _as_written(self, centred: bool = False) -> Program:
        """The same q with nothing collapsed. Messages are about zero, but sums need the origins for their digits."""
        origins = self._program.origins if centred else {}
        if (key := bool(origins)) not in self._plain:
            self._plain[key] = Program(self._batching.graph, origins, collapse=False, rules=self._program.rules)
        self._plain[key].adopt(self._program)
        return self._plain[key]

    def share(self, node: Any) -> float:
        place = self._batching.place(node)
        if stored := self._program.stored.get(place.node):
            return stored.total(stored.expected_logs(), place.position)
        return share(self._program if place.position is None else self._as_written(centred=True), place)

    def worst_factor(self) -> str:
        shares = {node.name: share(self._program, (node, None)) for node in self._program.graph.factors}
        shares |= {node.name: stored.total(stored.corrections()) for node, stored in self._program.stored.items()}
        return min(shares, key=lambda name: shares[name] if math.isfinite(shares[name]) else -math.inf)

    def message(self, source: Any, target: Any) -> Message:
        factor, variable = (source, target) if isinstance(source, FactorNode) else (target, source)
        if not isinstance(factor, FactorNode) or variable not in factor.variables:
            raise ModelError(
                f"no edge joins {source.name!r} and {target.name!r}. A message joins a factor and its variable."
            )
        if factor.out is not None and self._batching.original.groups.kind_of(factor.out) == PREDICTIVE:
            raise ModelError(
                f"{factor.name!r} integrates to 1, since nothing observed depends on it, so it passes no message. "
                'To see the textbook message, pass q="mean-field".'
            )
        own, place = self._batching.place(factor), self._batching.place(variable)
        stored = self._program.stored.get(own.node)
        if source is factor:
            return (stored and stored.sent(place.node)) or natural_parameters(self._as_written(), own, place)
        if stored and (probs := stored.cavity(place.node, own.position)) is not None:
            return _at({"onehot": probs}, place.position)
        return expected_statistics(self._as_written(), place)
