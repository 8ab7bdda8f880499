"""A graph compiled into q-factors, and into tensors for their messages and for the ELBO."""

from collections.abc import Iterable, Mapping
from functools import cached_property, partial

import numpy as np

from ..errors import about
from ..families import Gamma, Wishart
from ..graph.expansion.axes import Axes
from ..graph.expansion.expand import Expander
from ..graph.expansion.gamma_terms import read_as_gammas, under_gammas
from ..graph.expansion.polynomial import Atom, Function, Mask, Moment, Polynomial, Term
from ..graph.factor_graph import FactorGraph
from ..graph.nodes import FactorNode, Variable
from ..kernels.contraction.planner import Operand
from ..kernels.contraction.tensors import Input, Tensor, in_one_pass, sums_along
from . import terms
from .checks import require_room
from .contractions import Contractions
from .held import Held, held_origins, with_held
from .merging import with_rows_merged
from .qfactors.base import Key, Messages, QFactor
from .qfactors.implicit import ImplicitCategoricalQ, can_be_implicit
from .qfactors.inbox import Inbox
from .qfactors.kinds import qfactor_for
from .qfactors.mean_field import MeanFieldQ
from .rules.base import StoredMessages, Tables

Owner = FactorNode | Variable


class Program(Contractions):
    """The q-factors of q, with beliefs that start neutral.

    `terms` holds each factor's expected log, and each variable's base measure. With `collapse`
    off, every belief is stored in full. The variables that are `held` get no q-factor. A factor that has one of the
    `rules` has `stored` messages, and its terms are their surrogate's.
    """

    def __init__(
        self,
        graph: FactorGraph,
        origins: dict[Variable, np.ndarray],
        collapse: bool = True,
        held: Held | None = None,
        rules: Mapping[FactorNode, type[StoredMessages]] | None = None,
    ) -> None:
        super().__init__()
        self.graph, self.held, self.collapses = graph, held or {}, collapse
        self.origins = origins = held_origins(held) | origins if held else origins
        self._readings: dict[tuple[Key, tuple[int, ...]], Input] = {}
        dropped = graph.dropped()
        latent = [x for x in graph.variables if not (x.complete or x in dropped or x in self.held)]
        self.qfactor_of: dict[Variable, QFactor] = {}
        for variable in latent:
            if variable not in self.qfactor_of:
                qfactor = qfactor_for(variable, graph)
                self.qfactor_of |= dict.fromkeys(qfactor.variables, qfactor)
        self.expander = Expander(dropped, graph.groups.scales, origins, self.qfactor_of.get)
        self.rules = rules or {}
        self.stored = {node: rule(node, self) for node, rule in self.rules.items()}
        self.terms: dict[Owner, Polynomial] = {}
        for owner in list[Owner]([*graph.factors, *latent]):
            with about(owner.name):
                self.terms[owner] = list(map(with_rows_merged, terms.counted(self.element_terms(owner), owner.plates)))
        if gammas := set(read_as_gammas(term for polynomial in self.terms.values() for term in polynomial)):
            self.terms = {owner: under_gammas(polynomial, gammas) for owner, polynomial in self.terms.items()}
        for qfactor in (x for x in dict.fromkeys(self.qfactor_of.values()) if x.correlated):
            owners = dict.fromkeys(node for variable in qfactor.variables for node in graph.factors_of(variable))
            qfactor.survey({owner.name: self.terms[owner] for owner in owners}, graph.pairs)
        for owner, polynomial in self.terms.items():
            with about(owner.name):
                self.terms[owner] = self.prepare(polynomial)
        if collapse:
            self._make_implicit(latent)
        self.qfactors = list(dict.fromkeys(self.qfactor_of.values()))
        self.position = {qfactor: position for position, qfactor in enumerate(self.qfactors)}
        self.incoming: dict[QFactor, list[tuple[Owner, Moment, Term]]] = {qfactor: [] for qfactor in self.qfactors}
        for owner, polynomial in self.terms.items():
            for moment, rest in terms.messages(polynomial):
                self.incoming[self.qfactor_of[moment.variable]].append((owner, moment, rest))
        for qfactor in self.qfactors:
            qfactor.origins = self.origins
            qfactor.connect(self.inboxes(qfactor, (message[1:] for message in self.incoming[qfactor])))
            require_room(qfactor)
            qfactor.belief = qfactor.neutral()
        self._share_evaluations()

    def _share_evaluations(self) -> None:
        """A link of a vector is too large to store for all rows, so its value and its messages take one pass."""
        for term in (term for polynomial in self.terms.values() for term in polynomial):
            for atom in term.atoms:
                if isinstance(atom, Function) and atom.core and atom.rule.curved and not atom.layouts:
                    (parts,) = self.operand(atom).tensor.inputs
                    if not parts.stored and len(atom.batch) == 1:
                        heard = (x.operand for qfactor in self.qfactors for x in qfactor.inboxes.values() if x.operand)
                        in_one_pass(sums_along(parts, [x.tensor for x in (*heard, self.product(term, ())[1])]))

    def _make_implicit(self, latent: list[Variable]) -> None:
        for variable in latent:
            owners = self.graph.factors_of(variable)
            if any(owner in self.stored and not self.stored[owner].allows_implicit for owner in owners):
                continue
            touching = (term for owner in owners for term in self.terms[owner])
            if type(self.qfactor_of[variable]) is MeanFieldQ and can_be_implicit(variable, touching):
                qfactor = self.qfactor_of[variable] = ImplicitCategoricalQ(variable, self.planner, self.operand)
                qfactor.qfactor_of = self.qfactor_of
                for owner in owners:
                    self.terms[owner] = [qfactor.collapse(term) for term in self.terms[owner]]

    # Terms

    def element_terms(self, owner: Owner) -> Polynomial:
        """A node's terms at one element of its plates."""
        if isinstance(owner, Variable):
            return terms.base_measure(owner)
        return self.parted(owner, self.stored[owner].terms()) if owner in self.stored else self.textbook_terms(owner)

    def textbook_terms(self, owner: FactorNode) -> Polynomial:
        """A factor's expected log at one element of its plates, whatever its rule."""
        own = None if owner.out is None else self.qfactor_of.get(owner.out)
        if own is None or (polynomial := own.density_terms(owner, self.expander)) is None:
            polynomial = self.expander.factor(owner, self.graph.is_childless(owner))
        return self.parted(owner, polynomial)

    def parted(self, owner: FactorNode, polynomial: Polynomial) -> Polynomial:
        """Some of a factor's terms as q reads them, and only where the factor applies."""
        if self.held:
            polynomial = with_held(polynomial, self.held)
        for qfactor in dict.fromkeys(self.qfactor_of.get(variable) for variable in owner.variables):
            if qfactor is not None and qfactor.correlated:
                polynomial = [part for term in polynomial for part in qfactor.parted(term)]
        if owner.mask is None:
            return polynomial
        return [term.times(Mask(owner.mask, owner.plates[-1:])) for term in polynomial]

    def prepare(self, polynomial: Polynomial) -> Polynomial:
        return [terms.prepared(term, self.qfactor_of) for term in polynomial]

    # Tensors

    def operand(self, atom: Atom, private: Axes = ()) -> Operand:
        """A moment is summed inside its belief over those plates that are `private` to it."""
        if not isinstance(atom, Moment):
            return super().operand(atom)
        qfactor, key = self.qfactor_of[atom.variable], (atom.variable, atom.statistic)
        plates = atom.axes[: qfactor.plate_count(key)] if private else ()
        over = tuple([i for i, axis in enumerate(plates) if axis in private])
        axes = tuple([axis for i, axis in enumerate(atom.axes) if i not in over]) if over else atom.axes
        if (key, over) not in self._readings:
            shape = tuple(axis.size for axis in axes)
            self._readings[key, over] = Input(shape, partial(qfactor.moment, key, over), [qfactor.source])
            if type(qfactor) is MeanFieldQ and qfactor.by_rows and not over and isinstance(qfactor.family, Gamma):
                self._readings[key, over].read_rows = partial(qfactor.moment_at, key)
            matrix = atom.statistic == "outer" or (atom.statistic == "x" and isinstance(atom.variable.family, Wishart))
            self._readings[key, over].symmetric = matrix and len(atom.own) == 2
        return Operand(self._readings[key, over], axes)

    def inboxes(self, qfactor: QFactor, messages: Iterable[tuple[Moment, Term]]) -> dict[Key, Inbox]:
        """The sums of some messages to a q-factor."""
        parts: dict[Key, list[tuple[float, Operand]]] = {}
        shapes = {}
        for moment, rest in messages:
            key = (moment.variable, moment.statistic)
            parts.setdefault(key, []).append(self.product(rest, moment.axes))
            shapes[key] = tuple(axis.size for axis in moment.axes)
        sums = {key: self.planner.add(parts[key], tuple(range(len(shape)))) for key, shape in shapes.items()}
        return {key: Inbox(total, shapes[key], qfactor.plate_count(key)) for key, total in sums.items() if total}

    def messages(self, qfactor: QFactor, senders: Iterable[Owner]) -> Messages:
        """What a q-factor would receive if only some nodes spoke."""
        speaking = set(senders)
        heard = self.inboxes(
            qfactor, ((moment, rest) for owner, moment, rest in self.incoming[qfactor] if owner in speaking)
        )
        return {key: heard[key].read() if key in heard else inbox.zeros() for key, inbox in qfactor.inboxes.items()}

    # The ELBO

    @cached_property
    def _products(self) -> list[tuple[float, Operand]]:
        return [self.product(term, ()) for polynomial in self.terms.values() for term in polynomial]

    @cached_property
    def _energies(self) -> list[Tensor]:
        """The sum of the terms that no update changes, and that of the others."""
        groups = ([x for x in self._products if x[1].tensor.varies == changes] for changes in (False, True))
        return [self._sum(group)[0] for group in groups]

    def known_energy(self) -> float:
        return float(self._energies[0].get())

    def elbo(self) -> float:
        return (
            self.known_energy() + float(self._energies[1].get()) + sum(qfactor.entropy() for qfactor in self.qfactors)
        )

    def magnitude(self) -> float:
        """The size of what is added up to give the ELBO, which sets its rounding error."""
        live = self.planner.merged(self._products)
        energy = sum(abs(weight * float(operand.tensor.get())) for operand, weight in live.items())
        return energy + sum(abs(qfactor.entropy()) for qfactor in self.qfactors)

    def adopt(self, other: "Program") -> None:
        """Takes the beliefs of another compilation of the same graph."""
        for qfactor in self.qfactors:
            qfactor.adopt(other.qfactor_of[qfactor.variables[0]])
        self.receive_messages(other.stored_messages())

    def start_messages(self) -> None:
        """Call before the beliefs are set to their priors."""
        for stored in self.stored.values():
            stored.commit(stored.first() or [])

    def stored_messages(self) -> dict[str, Tables]:
        """By factor's name. Later updates do not change them."""
        return {node.name: stored.snapshot() for node, stored in self.stored.items()}

    def receive_messages(self, messages: Mapping[str, Tables]) -> None:
        for node, stored in self.stored.items():
            if node.name in messages:
                stored.receive(messages[node.name])
