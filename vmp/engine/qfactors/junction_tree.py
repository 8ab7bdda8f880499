"""Discrete variables that share one q, which has a table for each set of nodes that a factor multiplies."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...errors import ModelError, about
from ...families.base import Shape, sum_last
from ...families.junction_tree import TreeBelief, TreeForm, TreeMarginal
from ...graph.data.arrays import require_memory
from ...graph.expansion.axes import Axes, Axis, Lookup, aligned
from ...graph.expansion.polynomial import Function, Moment, Polynomial, Term
from ...graph.factor_graph import FactorGraph
from ...graph.groups import SCOPES, Group
from ...graph.nodes import Variable, sizes
from ...graph.plates import Plate
from ...kernels import special
from ..terms import nested
from .base import Draws, Key, Messages, Parameters, QFactor
from .inbox import Inbox
from .references import along, parted_by_element
from .scopes import Nodes, sortable, states_of

_MOST_ENTRIES = 2**30  # in the cliques of a tree that the user asks for
_RESOLVED = 2**24  # probabilities; the residuals of single elements need all of them at once


class _Span(NamedTuple):
    """A statistic's place among the belief's tables. `axes` are its plates, and `own` its own shape.

    `scopes` (tables, nodes in a table) say which nodes each of its tables is over.
    """

    number: int
    axes: Axes
    own: Shape
    scopes: np.ndarray

    def tables(self, flat: np.ndarray) -> np.ndarray:
        """From (rows, length) to (rows, tables, states of each node)."""
        return flat.reshape(len(flat), len(self.scopes), *self.own[-self.scopes.shape[1] :])


class JunctionTreeQ(QFactor):
    """q is independent across the plates that all members share, except the time of any of the `chains` among them.

    The product of the members at positions i, j, ... is the statistic "i j ... joint" of the first. Its axes are the
    shared plates, the distinct sets of their nodes that some factor multiplies, and then each one's state. Members
    with one node each have no axis for the sets.
    """

    @classmethod
    def for_group(cls, group: Group, graph: FactorGraph) -> QFactor:
        """Without any member whose gaps have left the model, as they do where it has no children."""
        ends = (
            x for x in group.variables if x.missing is not None and any(map(graph.is_childless, graph.densities(x)))
        )
        gone = graph.dropped() if any(True for _ in ends) else set()
        members = tuple(member for member in group.variables if member not in gone)
        return cls(replace(group, variables=members), [member for member in members if member in graph.groups.chains])

    def __init__(self, group: Group, chains: Collection[Variable]) -> None:
        times = {chain.plates[-1] for chain in chains}
        super().__init__(group.variables, tuple(plate for plate in group.shared if plate not in times))
        self._nodes, self._chains = Nodes(self.variables, self.plates), chains
        self._position = {member: position for position, member in enumerate(self.variables)}
        self._spans: dict[Key, _Span] = {}
        self._lookups: dict[Any, Axes] = {}
        for member, rest in self._nodes.rest.items():
            for plate in (plate for plate in rest if plate.counts is not None):
                raise ModelError(
                    f"{member.name!r} cannot be joint across {plate.name!r}, which has counts. "
                    "Repeat that plate's elements instead, or leave the variable out of the joint."
                )
            own, scopes = (*member.shape, states_of(member)), self._nodes.of(member)[:, None]
            self._spans[member, "onehot"] = _Span(len(self._spans), member.plates, own, scopes)

    # Compiling

    def element(self, moment: Moment) -> Axes:
        return along(moment, self.plates) if moment.statistic == "onehot" else moment.axes[: len(self.plates)]

    def plate_count(self, key: Key) -> int:
        return len(self._spans[key].axes)

    def plates_of(self, key: Key) -> tuple[Plate, ...]:
        return key[0].plates if key[1] == "onehot" else self.plates

    def parted(self, term: Term) -> Iterator[Term]:
        return parted_by_element(term, self.plates, self._position)

    def _key(self, members: Sequence[Variable]) -> Key:
        return members[0], " ".join(str(self._position[member]) for member in members) + " joint"

    def _steps(self, chain: Variable) -> np.ndarray:
        """(nodes, 2): the step before each step of a chain, and that step."""
        nodes = self._nodes.of(chain).reshape(sizes(self._nodes.rest[chain]))
        return np.stack([nodes[..., chain.plates[-1].previous].ravel(), nodes.ravel()], 1)

    def _products(self, term: Term) -> Iterator[list[Moment]]:
        """In a chain's own product the earlier step comes first, so that its transitions are one set of tables."""
        for references in self._nodes.products(term):
            yield sorted(references, key=lambda x: (self._position[x.variable], not _is_looked_up(x)))

    def survey(self, polynomials: Mapping[str, Polynomial], extra: Mapping[tuple[str, str], Any]) -> None:
        """Lists the sets of nodes that the terms of the named factors multiply, and builds the tree over them.

        `extra` holds more, by the first member's name: a file's, whose factors were left out with their data.
        """
        found: dict[tuple[Variable, ...], dict[Any, np.ndarray]] = defaultdict(dict)
        for name, polynomial in polynomials.items():
            with about(name):
                for term in nested(polynomial):
                    self._refuse_black_box(term)
                    for references in self._products(term):
                        seen = found[tuple(moment.variable for moment in references)]
                        if (choices := tuple(map(self._nodes.choice, references))) not in seen:
                            require_memory(8 * math.prod(x.size for x in self._nodes.grid(references)), "its joint")
                            seen[choices] = self._nodes.read(references)
        for number, scopes in enumerate(extra.get((self.variables[0].name, SCOPES), ())):
            for members, chosen in self._nodes.by_variables(scopes) if scopes.shape[1] > 1 else ():
                found[members][number] = scopes[chosen]
        for chain in self._chains:
            found[chain, chain]["steps"] = self._steps(chain)
        for members in sorted(found, key=lambda members: [self._position[member] for member in members]):
            scopes = np.concatenate(list(found[members].values()))
            if len(scopes) > 1:
                scopes = scopes[np.unique(sortable(scopes, self._nodes.count), return_index=True)[1]]
            sets = (Axis(len(scopes)),) if any(self._nodes.rest[x] or x.shape for x in members) else ()
            own = tuple(map(states_of, members))
            self._spans[self._key(members)] = _Span(len(self._spans), self.plates + sets, own, scopes)
        if (form := self._built(_MOST_ENTRIES)) is None:
            raise ModelError(
                f"joint({self.name}): its junction tree would hold over {_MOST_ENTRIES:,} probabilities. Join fewer "
                'variables, or drop g.joint and let q="auto" choose.'
            )
        self._form = form
        self.resolves_elements = self.size * self._form.tree.parameters <= _RESOLVED

    def _refuse_black_box(self, term: Term) -> None:
        for atom in (atom for atom in term.atoms if isinstance(atom, Function) and atom.layouts):
            for moment in (x for x in Term(1.0, (atom,)).moments() if x.variable in self._position):
                raise ModelError(
                    f"a black box draws its discrete inputs apart, so {moment.variable.name!r} cannot be in a joint. "
                    "Leave it out of g.joint, or write the factor as a table with vmp.Potential."
                )

    def _built(self, limit: float, *more: np.ndarray) -> TreeForm | None:
        """The tree over its own scopes and some `more`, if its cliques keep within `limit` entries."""
        scopes = [*(span.scopes for span in self._spans.values()), *more]
        with about(f"joint({self.name})"):
            return TreeForm.over(scopes, self._nodes.states, limit, self.size, len(self.variables), self._allowed())

    def _allowed(self) -> dict[int, np.ndarray]:
        allowed = {}
        for member in (member for member in self.variables if member.missing is not None):
            span = self._spans[member, "onehot"]
            possible = member.missing[..., None] | (member.family.statistics["onehot"](member.observed) > 0)  # type: ignore[index]
            allowed[span.number] = self._flat(possible, span)
        return allowed

    def reobserve(self) -> bool:
        self._form, self._proposal.value = replace(self._form, allowed=self._allowed()), None
        self.commit(self.neutral())
        return True

    def absorb(self, term: Term) -> Term:
        for references in list(self._products(term)):
            key = self._key([moment.variable for moment in references])
            axes = (*self.element(references[0]), *self._set(key, references), *(x.axes[-1] for x in references))
            others = (atom for atom in term.atoms if not any(atom is moment for moment in references))
            term = Term(term.coefficient, (*others, Moment(*key, axes)))
        return term

    def _set(self, key: Key, references: list[Moment]) -> Axes:
        """The axis that chooses among a statistic's sets of nodes, if it has one."""
        span, name = self._spans[key], (key, self.element(references[0]), *map(self._nodes.choice, references))
        if len(span.axes) > len(self.plates) and name not in self._lookups:
            grid, codes = self._nodes.grid(references), self._located(span, self._nodes.read(references))
            in_order = len(grid) == 1 and grid[0] not in name[1] and np.array_equal(codes, np.arange(len(span.scopes)))
            shape = [axis.size for axis in grid]
            self._lookups[name] = grid if in_order else (Lookup(codes.reshape(shape), grid, len(span.scopes)),)
        return self._lookups.get(name, ())

    def _located(self, span: _Span, scopes: np.ndarray) -> np.ndarray:
        return np.searchsorted(sortable(span.scopes, self._nodes.count), sortable(scopes, self._nodes.count))

    def connect(self, inboxes: dict[Key, Inbox]) -> None:
        spans = self._spans.items()
        super().connect({key: inboxes.get(key) or Inbox(None, self._shape(x), len(x.axes)) for key, x in spans})

    # Between a statistic's axes and the belief's

    def _shape(self, span: _Span) -> Shape:
        return tuple(axis.size for axis in span.axes) + span.own

    def _order(self, span: _Span) -> Axes:
        return self.plates + tuple(axis for axis in span.axes if axis not in self.plates)

    def _flat(self, array: np.ndarray, span: _Span) -> np.ndarray:
        """From a statistic's axes, of length 1 where it does not vary, to (1 or rows, length)."""
        order, shared = self._order(span), len(self.plates)
        array = np.asarray(array) if order == span.axes else aligned(np.asarray(array), span.axes, order)
        lead = self.shape if math.prod(array.shape[:shared]) > 1 else (1,) * shared
        shape = (*lead, *(axis.size for axis in order[shared:]), *span.own)
        return (array if array.shape == shape else np.broadcast_to(array, shape)).reshape(math.prod(lead), -1)

    def _view(self, flat: np.ndarray, span: _Span, full: bool = False) -> np.ndarray:
        """The reverse of `_flat`; if `full`, with every plate at its length."""
        order, shared = self._order(span), len(self.plates)
        lead = self.shape if len(flat) > 1 else (1,) * shared
        array = flat.reshape((*lead, *(axis.size for axis in order[shared:]), *span.own))
        array = array if order == span.axes else aligned(array, order, span.axes)
        return np.broadcast_to(array, self._shape(span)) if full and len(flat) < self.size else array

    def _by_element(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(self.shape if len(values) > 1 else (1,) * len(self.plates))

    def _numbers(self, member: Variable) -> np.ndarray:
        """(*plates, *shape): each value's flat position in (rows, nodes)."""
        numbers = self._nodes.count * np.arange(self.size)[:, None] + self._nodes.of(member)
        return self._view(numbers, self._spans[member, "onehot"]._replace(own=member.shape))

    # Beliefs

    def propose(self, messages: Messages) -> TreeBelief:
        """A statistic with no message has zeros."""
        logs = [
            self._flat(messages[key], span) if key in messages else np.zeros((1, length))
            for (key, span), length in zip(self._spans.items(), self._form.lengths)
        ]
        return TreeBelief(self._form, logs)

    def neutral(self) -> TreeBelief:
        return self.propose({})

    def natural(self, belief: TreeBelief) -> Messages:
        return {key: self._view(logs, span) for (key, span), logs in zip(self._spans.items(), belief.logs)}

    def moment(self, key: Key, over: tuple[int, ...]) -> np.ndarray:
        span = self._spans[key]
        if over and all(span.axes.index(plate) in over for plate in self.plates):
            return self._view(self.belief.total(span.number)[None], span).sum(over)
        probs = self._view(self.belief.by_row(span.number), span, full=True)
        return probs.sum(over) if over else probs

    def entropies(self, belief: TreeBelief) -> np.ndarray:
        return self._by_element(belief.entropies)

    def conditional_entropies(self, belief: TreeBelief) -> Iterator[tuple[Variable, np.ndarray]]:
        """Each member's parts of the entropy (*plates,), which add up over any set of values apart from the rest."""
        entropies = np.broadcast_to(belief.node_entropies(), (self.size, self._nodes.count)).ravel()
        return ((member, sum_last(entropies[self._numbers(member)], len(member.shape))) for member in self.variables)

    def divergences(self, old: TreeBelief, new: TreeBelief) -> np.ndarray:
        return self._by_element(old.kl(new))

    def divergence(self, old: TreeBelief, new: TreeBelief) -> float:
        return old.total_kl(new) if self.counts is None else super().divergence(old, new)

    def change(self, old: TreeBelief, new: TreeBelief) -> float:
        return 0.0 if old is new else 2 * float(np.abs(np.sqrt(new.probs) - np.sqrt(old.probs)).max())

    def blend(self, new: TreeBelief, elements: np.ndarray) -> TreeBelief:
        chosen = self.chosen(elements).reshape(-1, 1)
        pairs = zip(new.logs, self.belief.logs)
        return TreeBelief(self._form, [a if np.array_equal(a, b) else np.where(chosen, a, b) for a, b in pairs])

    def can_compare(self, old: TreeBelief, new: TreeBelief, same_origins: bool) -> bool:
        return old.form is new.form or old.form.is_like(new.form)

    def receive(self, belief: TreeBelief) -> None:
        """One from a tree over other sets of nodes, as after new look-ups, cannot be held."""
        if self.can_compare(self.belief, belief, True):
            self.commit(belief)

    def sum_product(self, variable: Variable, own: Messages, others: Messages) -> np.ndarray:
        """The log of how much some messages change a marginal. On a tree of factors, that is belief propagation's."""
        both = others | {key: others.get(key, 0.0) + message for key, message in own.items()}
        before, after = (self._probs(self.propose(messages), variable) for messages in (others, both))
        return special.log(np.divide(after, before, out=np.ones(after.shape), where=before > 0))

    def _probs(self, belief: TreeBelief, member: Variable) -> np.ndarray:
        span = self._spans[member, "onehot"]
        return self._view(belief.by_row(span.number), span, full=True)

    def marginal(self, belief: TreeBelief, variable: Variable) -> TreeMarginal:
        probs = self._probs(belief, variable)
        pairs = partial(self._pairwise, belief, variable) if variable in self._chains else None
        return TreeMarginal(variable.family, probs, special.log(probs), self._numbers(variable), belief, pairs)

    def _pairwise(self, belief: TreeBelief, chain: Variable) -> np.ndarray:
        span, steps = self._spans[self._key([chain, chain])], self._steps(chain)
        pairs = span.tables(belief.by_row(span.number))[:, self._located(span, steps)]
        pairs[:, steps[:, 0] == steps[:, 1]] = 0.0
        return self._view(pairs, span._replace(axes=chain.plates), full=True)

    def joint_probs(self, belief: TreeBelief, members: list[tuple[Variable, int | None]]) -> np.ndarray | None:
        """From a tree that has one more table, over just these nodes."""
        scope = np.array([[self._nodes.first[member] + (position or 0) for member, position in members]])
        own = tuple(states_of(member) for member, _ in members)
        if any(member.shape for member, _ in members):
            return None
        if (form := self._built(min(8 * self._form.tree.entries + 2**20, _MOST_ENTRIES), scope)) is None:
            return None
        probs = TreeBelief(form, [*belief.logs, np.zeros((1, math.prod(own)))]).by_row(len(belief.logs))
        return self._view(probs, _Span(0, self.plates, own, scope), full=True)

    def near(self, values: dict[Variable, np.ndarray]) -> TreeBelief:
        """Independent nodes. The other members keep their marginals."""
        probs = {x: values[x] if x in values else self._probs(self.belief, x) for x in self.variables}
        for member in (member for member in values if member.missing is not None):  # the observed overrule a start
            probs[member] = np.where(member.missing[..., None], probs[member], 1.0)  # type: ignore[index]
        return self.propose({(member, "onehot"): special.log(x) for member, x in probs.items()})

    def states_at(self, variable: Variable, levels: np.ndarray) -> np.ndarray:
        return special.quantile_states(self._probs(self.belief, variable), levels[..., None])

    def _unstacked(self, states: np.ndarray) -> Draws:
        flat = states.reshape(len(states), -1)
        return {member: flat[:, self._numbers(member)] for member in self.variables}

    def draw(self, belief: TreeBelief, rng: np.random.Generator, samples: int, noise: Any = None) -> Draws:
        return self._unstacked(belief.states(rng, samples))

    def mode(self, belief: TreeBelief) -> Draws:
        return {member: states[0] for member, states in self._unstacked(belief.states()).items()}

    def log_density(self, belief: TreeBelief, values: Draws) -> np.ndarray:
        samples = len(values[self.variables[0]])
        states = np.empty((samples, self.size, self._nodes.count), np.intp)
        for member in self.variables:
            states.reshape(samples, -1)[:, self._numbers(member)] = values[member]
        total = np.full(samples, -self.size * belief.log_normalizer.mean())
        for span, logs in zip(self._spans.values(), belief.logs):
            chosen = (states[..., nodes] for nodes in span.scopes.T)
            total += span.tables(logs)[(np.arange(len(logs))[:, None], np.arange(len(span.scopes)), *chosen)].sum(
                (1, 2)
            )
        return total

    # A file numbers the nodes in the order of the user's variables, so it does not depend on how they were folded

    def export(self, belief: TreeBelief) -> tuple[str, Parameters]:
        spans = ((span, logs) for span, logs in zip(self._spans.values(), belief.logs) if logs.any())
        parameters = {}
        for number, (span, logs) in enumerate(spans):
            parameters[f"nodes {number}"], parameters[f"tables {number}"] = span.scopes, span.tables(logs)
        return "tree", parameters

    def restore(self, kind: str, parameters: Parameters) -> TreeBelief:
        logs = self.neutral().logs
        for number in range(len(parameters) // 2):
            scopes, tables = parameters[f"nodes {number}"], parameters[f"tables {number}"]
            for members, chosen in self._nodes.by_variables(scopes):
                span = self._spans[self._key(members) if members[1:] else (members[0], "onehot")]
                places, own = self._located(span, scopes[chosen]), span.tables(logs[span.number])
                if not (np.array_equal(span.scopes[places], scopes[chosen]) and len(tables) in (1, self.size)):
                    raise ValueError(f"the tables of {self.name!r} are not over the nodes that its factors join")
                own = np.repeat(own, max(len(tables) // len(own), 1), 0)
                own[:, places] = tables[:, chosen]
                logs[span.number] = own.reshape(len(own), -1)
        return TreeBelief(self._form, logs)


def _is_looked_up(moment: Moment) -> bool:
    return any(isinstance(axis, Lookup) for axis in moment.element)
