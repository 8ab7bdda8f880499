"""The collapsed zero-order rule (CVB0) for a topic model, which is belief propagation on its expected counts.

Mean-field q lets a token vouch for its own topic, which shuts rare words and short documents into their first guesses.
Here a token hears the counts of all the others. Those counts are the stored messages to the Dirichlets.
"""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ...families import Categorical, Dirichlet
from ...graph.axes import Axis
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.polynomial import Moment, Polynomial, Table, Term, summed
from ...kernels import device, special
from ...kernels.changing import Changing, derived
from .. import terms
from ..qfactors.base import QFactor
from ..qfactors.implicit import LARGE
from .base import StoredMessages, Tables
from .topic_model import Side, TopicModel

if TYPE_CHECKING:
    from ..program import Program

_GAIN, _MOVED = 0.01, 0.05  # a settled sweep: its nats for each token, and the share of tokens that change topic
_MANY = 2000  # tokens


class CollapsedTopics(StoredMessages):
    """It serves the model's four factors. That of the words holds the tables and has the one block, of one element.

    `tables` are the counts by document, by word and of the held-out tokens; the two concentrations' values, and the
    messages to them; the log evidence; and, in a small corpus, the tokens' shares of the topics. A larger corpus
    keeps those only as a cache, and its gate is told what a further token of that word and document would be.
    """

    name, title, options = "collapsed", "the collapsed zero-order rule (CVB0)", ("ep", "bp")
    in_turn = allows_implicit = True

    @classmethod
    def obstacle(cls, node: FactorNode, graph: FactorGraph) -> str | None:
        if device.is_on() or not isinstance(getattr(node.out, "family", None), Categorical | Dirichlet):
            return ""
        model = TopicModel.of(graph)
        served = model and (model.choice, model.emission, model.documents.prior, model.topics.prior)
        return None if served and node in served else ""

    @classmethod
    def advantage(cls, node: FactorNode, graph: FactorGraph) -> str | None:
        is_served = cls.obstacle(node, graph) is None
        return "it predicts words better than mean-field q does in a topic model" if is_served else None

    def __init__(self, node: FactorNode, program: "Program") -> None:
        super().__init__(node, program)
        self._model: Any = TopicModel.of(program.graph)
        self._sides: tuple[Side, Side] = self._model[:2]
        self.shape, self.size, self.tables = (), 1, []
        self._cache: list[tuple[np.ndarray, Any]] = []  # the shares behind the latest tables, by their first
        if node is not self._model.emission:
            self.receivers = []
            return
        from .counting import held_size

        documents, (topics, words) = self._sides[0].variable.plates[0].size, self._shapes[1]
        held = held_size(self._tokens[2]) if any(side.learns for side in self._sides) else 0
        values = [getattr(side.learned, "shape", ()) for side in self._sides]
        self._is_small = math.prod(sizes(node.plates)) * topics < LARGE
        shapes = [(documents, topics), (words, topics), (held, topics), *values, *((2, *x) for x in values), ()]
        shapes += [(*sizes(node.plates), topics)] * self._is_small
        self.tables = [Changing(np.full(x, 1.0) if i in (3, 4) else np.zeros(x), True) for i, x in enumerate(shapes)]

    @property
    def _leader(self) -> "CollapsedTopics":
        return self.program.stored[self._model.emission]  # type: ignore[return-value]

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [sizes(side.variable.plates) + side.variable.shape for side in self._sides]

    @cached_property
    def _tokens(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._model.tokens()

    @cached_property
    def _counter(self) -> Any:
        from .counting import Counter

        shape = self._shapes[0][0], self._shapes[1][1]
        counter = Counter(*self._tokens, shape, self.tables[2].shape[0])
        del self._tokens
        return counter

    @cached_property
    def receivers(self) -> list[QFactor]:
        variables = [
            self._model.gate,
            *(x for side in self._sides for x in (side.learned, side.variable) if x is not None),
        ]
        return [self.program.qfactor_of[variable] for variable in variables]

    def reread(self) -> None:
        super().reread()
        self._cache = []
        for name in "_tokens", "_counter":
            vars(self).pop(name, None)

    # The surrogate

    @cached_property
    def _concentrations(self) -> list[Any]:
        """The Dirichlets' beliefs."""
        documents, topics = self._sides
        return [
            derived(lambda counts, value: counts + documents.concentration(value), self.tables[0], self.tables[3]),
            derived(
                lambda counts, value: np.add(counts.T, topics.concentration(value), order="C"), *self.tables[1::3][:2]
            ),
        ]

    def terms(self) -> Polynomial:
        leader, node = self._leader, self.node
        for i, side in enumerate(self._sides):
            if node is side.prior:
                own = (Axis(side.variable.shape[0]),)
                logs = Moment(side.variable, "log", node.plates + own)
                counted = [Term(1.0, (Table(leader._concentrations[i], logs.axes), logs)), Term(-1.0, (logs,))]
                return summed(counted, own) + (
                    self._to_concentration(side, leader.tables[5 + i]) if side.learns else []
                )
        if leader._is_small:
            states = Moment(self._model.gate, "onehot", (*node.plates, Axis(self._shapes[0][1])))
            logs = Table(derived(_logs, leader.tables[-1]), states.axes)
            return summed([Term(1.0, (logs, states))], states.own) if leader is self else []
        i = int(leader is self)
        table, variable = derived(_log_means, leader._concentrations[i]), self._sides[i].variable

        def known(atom: Any) -> Any:
            return Table(table, atom.axes) if isinstance(atom, Moment) and atom.variable is variable else atom

        return [Term(x.coefficient, tuple(map(known, x.atoms))) for x in self.program.expander.factor(node, True)]

    def _to_concentration(self, side: Side, message: Changing) -> Polynomial:
        learned: Any = side.learned
        own, share = tuple(map(Axis, learned.shape)), 1 / side.variable.plates[0].size
        rows = [Table(derived(lambda both, i=i: np.asarray(both[i]), message), own) for i in range(2)]
        both = [Term(share, (rows[0], Moment(learned, "log", own))), Term(-share, (rows[1], Moment(learned, "x", own)))]
        return summed(both, own)

    def sent(self, variable: Variable) -> dict[str, np.ndarray] | None:
        tables = self._leader.values()
        for i, side in enumerate(self._sides):
            if variable is side.variable:
                counts = tables[1].T if i else tables[0]
                prior = side.concentration(tables[3 + i]) - 1 + np.zeros(counts.shape)
                return {"log": prior if self.node is side.prior else counts.copy()}
        return None

    # The objective

    def total(self, per_element: np.ndarray, position: Any = None) -> float:
        return float(per_element)

    def expected_logs(self) -> np.ndarray:
        return self._textbook.get()

    @cached_property
    def _textbook(self) -> Any:
        program, gate = self.program, self.program.qfactor_of[self._model.gate]
        own = program.prepare(terms.counted(program.textbook_terms(self.node), self.node.plates))
        return program.tensor(list(map(gate.collapse, own)) if gate.implicit else own).tensor  # type: ignore

    @cached_property
    def _replaced(self) -> tuple[Any, list[QFactor]]:
        """The terms and the q-factors whose share of the ELBO the estimate stands in for."""
        program, variables = self.program, [self._model.gate, *(side.variable for side in self._sides)]
        own = [term for owner in (*program.stored, *variables) for term in program.terms[owner]]
        return program.tensor(own).tensor, [program.qfactor_of[variable] for variable in variables]

    def corrections(self) -> np.ndarray:
        if not self.tables:
            return np.zeros(())
        if not self.tables[7].get():  # no sweep has been made, so the ELBO is all that is known
            return np.array(sum(x.expected_logs() for x in self.program.stored.values()) - self._surrogates())
        energy, qfactors = self._replaced
        return np.array(self.tables[7].get() - energy.get() - sum(qfactor.entropy() for qfactor in qfactors))

    def _surrogates(self) -> float:
        return sum(self.program.tensor(self.program.terms[node]).tensor.get() for node in self.program.stored)

    def has_settled(self, before: Tables, gain: float) -> bool:
        """Some rare word is always changing its topic, so the average token decides."""
        tokens = self._counter.lengths.sum()
        tokens *= min(tokens / _MANY, 1.0) ** 2  # a small corpus goes on, since its sweeps are cheap
        return gain <= _GAIN * tokens and np.abs(self.tables[0].get() - before[0]).sum() / 2 <= _MOVED * tokens

    # Updating

    def _prior(self, i: int) -> Any:
        from .counting import Prior

        side = self._sides[i]
        if side.learned is None:
            return Prior(side.concentration(), np.ones(()))
        qfactor = self.program.qfactor_of[side.learned]
        value, natural = np.broadcast_to(qfactor.belief.mean, side.learned.shape), self._hyperpriors[i]
        return Prior(side.concentration(), value, natural["log"].read(), -natural["x"].read())

    @cached_property
    def _hyperpriors(self) -> list[dict[str, Any]]:
        """What each learned concentration hears from its own prior."""
        found = []
        for qfactor in (self.program.qfactor_of.get(side.learned) for side in self._sides):  # type: ignore[arg-type]
            heard = (
                [x[1:] for x in self.program.incoming[qfactor] if x[0] not in self.program.stored] if qfactor else []
            )
            found.append({key[1]: x for key, x in self.program.inboxes(qfactor, heard).items()})  # type: ignore
        return found

    def first(self) -> Tables | None:
        if not self.tables:
            return None
        tables = [np.zeros(table.shape) for table in self.tables]
        tables[3:5] = [np.asarray(x["log"].read() / -x["x"].read() if x else 1.0) for x in self._hyperpriors]
        return tables

    def follow(self) -> None:
        """The counts come from the Dirichlets' means if the start has set one of those, and else from the gate."""
        program, tables = self.program, self.values()
        owners = [program.qfactor_of[side.variable] for side in self._sides]
        gate, (documents, topics), words = program.qfactor_of[self._model.gate], *self._shapes[:1], self._shapes[1][1]
        if any(x.belief is not x.proposal() and not _agree(x.belief, x.proposal()) for x in owners):
            means = [np.broadcast_to(x.belief.mean, shape) for x, shape in zip(owners, self._shapes)]
            lengths = self._counter.lengths
            counts = [lengths[:, None] * means[0], np.multiply(means[1].T, lengths @ means[0], order="C")]
        elif tables[0].any():
            return
        elif (labels := getattr(gate.belief, "labels", None)) is not None:
            counts = self._counter.counted(labels, (documents, words, topics))
        else:
            probs = np.broadcast_to(gate.marginal(gate.belief, self._model.gate).probs, (*gate.shape, topics))  # type: ignore
            counts = self._counter.counted(probs.reshape(-1, topics), (documents, words, topics))
        self.commit([*counts, np.zeros_like(tables[2]), *tables[3:7], *map(np.zeros_like, tables[7:])])

    def _shares(self, tables: Tables) -> np.ndarray | None:
        """In the counter's order, if they are at hand."""
        if self._is_small:
            return tables[-1].reshape(-1, tables[0].shape[1])[self._counter.order] if tables[-1].any() else None
        return next((shares for first, shares in self._cache if first is tables[0]), None)

    def _remember(self, tables: Tables, shares: np.ndarray | None) -> Tables:
        self._cache = [x for x in self._cache if x[0] is self.tables[0].get()] + [(tables[0], shares)]
        return tables

    def propose(self) -> Tables:
        from .counting import Counts

        old, counter = self.values(), self._counter
        new = counter.sweep(Counts(*old[:3]), self._shares(old), self._prior(0), self._prior(1))
        evidence = old[7] if abs(new.log_evidence - old[7]) < new.rounding else np.array(new.log_evidence)
        tables = [*new.counts, *new.values, *new.messages, evidence]
        if not self._is_small:
            return self._remember(tables, new.shares)
        shares = np.empty((len(new.shares), old[0].shape[1]))
        shares[counter.order] = new.shares[:, : shares.shape[1]]
        return [*tables, shares.reshape(old[-1].shape)]

    def moved(self, target: Tables, elements: np.ndarray | None, step: float) -> Tables:
        old, new = self._shares(self.values()), self._shares(target)
        if step == 1 or not self.tables[7].get() or (old is None) != (new is None):  # a start has no shares to damp
            return target
        tables = [np.asarray(own + step * (other - own)) for other, own in zip(target, self.values())]
        return tables if self._is_small or old is None else self._remember(tables, old + step * (new - old))

    def advanced(self, elements: np.ndarray | None, step: float | None) -> Tables:
        return self.moved(self.proposal(), None, step or 1.0)

    def steps(self) -> Tables:
        return self.standardized([new - old for new, old in zip(self.proposal()[:2], self.values())])

    def standardized(self, change: Tables) -> Tables:
        documents, topics = (table.get() for table in self._concentrations)
        return [change[0] / np.sqrt(documents + np.abs(change[0])), change[1] / np.sqrt(topics.T + np.abs(change[1]))]


def is_collapsed(graph: FactorGraph) -> bool:
    """Whether a fit's graph took this rule."""
    return any(rule == CollapsedTopics.name for rule, _ in graph.rules.values())


def _logs(shares: np.ndarray) -> np.ndarray:
    return special.log(shares) if shares.any() else shares


def _log_means(concentration: np.ndarray) -> np.ndarray:
    means = concentration / (concentration @ np.ones(concentration.shape[1]))[:, None]
    return np.log(means, out=means)


def _agree(a: Any, b: Any) -> bool:
    return np.allclose(a.concentration, b.concentration, rtol=1e-9, atol=0)
