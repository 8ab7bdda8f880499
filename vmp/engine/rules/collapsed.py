"""The collapsed zero-order rule (CVB0) for a topic model, which is belief propagation on its expected counts.

Mean-field q lets a token vouch for its own topic, which shuts rare words and short documents into their first guesses.
Here a token hears the counts of all the others. Those counts are the stored messages to the Dirichlets.
"""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...families import Categorical, Dirichlet
from ...graph.expansion.axes import Axis
from ...graph.expansion.polynomial import Moment, Polynomial, Table, Term, summed
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import FactorNode, Variable, sizes
from ...kernels import device, special
from ...kernels.contraction.changing import Changing, derived
from .. import terms
from ..qfactors.base import QFactor
from ..qfactors.implicit import LARGE
from ..shortcuts.topic_model import DirichletRows, TopicModel, emits_words
from .base import StoredMessages, Tables

if TYPE_CHECKING:
    from ..program import Program

_GAIN, _MOVED = 0.01, 0.05  # a settled sweep: its nats for each token, and the share of tokens that change topic
_MANY = 2000  # tokens


class Stored(NamedTuple):
    """The rule's tables, or their values."""

    proportions: Any  # (documents, K): the expected counts and the prior, which are the Dirichlet's belief
    topics: Any  # (K, words): the same
    held: Any  # (H, K): the held-out tokens' shares of the topics
    alpha: Any  # the value of what is learned in the prior of the proportions, or 1
    eta: Any
    to_alpha: Any  # (2, *alpha's shape): what the held-out tokens add to its Gamma's shape and rate
    to_eta: Any
    log_evidence: Any  # 0 before the first sweep
    shares: Any  # (*tokens, K) in a small corpus, and else empty

    def side(self, i: int) -> tuple[Any, Any, Any]:
        return (self.topics, self.eta, self.to_eta) if i else (self.proportions, self.alpha, self.to_alpha)


class CollapsedTopics(StoredMessages):
    """It serves the model's four factors. That of the words holds the tables and has the one block, of one element.

    Only a small corpus has its tokens' shares among the tables. A larger one keeps them as a cache, if at all, and its
    gate is told what a further token of that word and document would be.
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

    @classmethod
    def passed_over(cls, node: FactorNode, graph: FactorGraph) -> str | None:
        if not emits_words(node, graph):
            return None
        plain = "serves only a plain topic model, with complete data and concentrations of 1e-6 or more"
        where = "does not run on a GPU" if TopicModel.of(graph) else plain
        return f"{cls.title}, which predicts words better, {where}"

    def __init__(self, node: FactorNode, program: "Program") -> None:
        super().__init__(node, program)
        model = TopicModel.of(program.graph)
        assert model is not None
        self._model, self._sides = model, (model.documents, model.topics)
        self.shape, self.size, self.tables = (), 1, []
        self._cache: list[tuple[np.ndarray, Any]] = []  # the shares behind the latest tables, by their first
        if node is not self._model.emission:
            self.receivers = []
            return
        from .counting import held_size

        topics = self._shapes[1][0]
        held = held_size(self._tokens[2], topics) if any(side.learns for side in self._sides) else 0
        values = [getattr(side.learned, "shape", ()) for side in self._sides]
        self._is_small = math.prod(sizes(node.plates)) * topics < LARGE
        shares = (*sizes(node.plates), topics) if self._is_small else (0,)
        shapes = [*self._shapes, (held, topics), *values, *((2, *x) for x in values), (), shares]
        self.tables = [Changing(np.broadcast_to(0.0, shape), often=True) for shape in shapes]
        self.commit(self._unswept([0.0, 0.0], [np.ones(shape) for shape in values]))

    @property
    def _leader(self) -> "CollapsedTopics":
        return self.program.stored[self._model.emission]  # type: ignore[return-value]

    @property
    def _now(self) -> Stored:
        return Stored(*self._leader.values())

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [side.variable.full_shape for side in self._sides]

    @cached_property
    def _tokens(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._model.tokens()

    @cached_property
    def _counter(self) -> Any:
        from .counting import Counter

        shape = self._shapes[0][0], self._shapes[1][1]
        counter = Counter(*self._tokens, shape, len(self._now.held))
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

    def terms(self) -> Polynomial:
        leader, node, tables = self._leader, self.node, Stored(*self._leader.tables)
        for i, side in enumerate(self._sides):
            if node is side.prior:
                own = (Axis(side.variable.shape[0]),)
                logs = Moment(side.variable, "log", node.plates + own)
                counted = [Term(1.0, (Table(tables[i], logs.axes), logs)), Term(-1.0, (logs,))]
                return summed(counted, own) + (self._to_concentration(side, tables.side(i)[2]) if side.learns else [])
        if leader._is_small:
            states = Moment(self._model.gate, "onehot", (*node.plates, Axis(self._shapes[0][1])))
            shares = Table(derived(_logs, tables.shares), states.axes)
            return summed([Term(1.0, (shares, states))], states.own) if leader is self else []
        i = int(leader is self)
        table, variable = derived(_log_means, tables[i]), self._sides[i].variable

        def known(atom: Any) -> Any:
            return Table(table, atom.axes) if isinstance(atom, Moment) and atom.variable is variable else atom

        return [Term(x.coefficient, tuple(map(known, x.atoms))) for x in self.program.expander.factor(node, True)]

    def _to_concentration(self, side: DirichletRows, message: Changing) -> Polynomial:
        learned: Any = side.learned
        own, share = tuple(map(Axis, learned.shape)), 1 / side.variable.plates[0].size
        rows = [Table(derived(lambda both, i=i: np.asarray(both[i]), message), own) for i in range(2)]
        both = [Term(share, (rows[0], Moment(learned, "log", own))), Term(-share, (rows[1], Moment(learned, "x", own)))]
        return summed(both, own)

    def sent(self, variable: Variable) -> dict[str, np.ndarray] | None:
        for i, side in enumerate(self._sides):
            if variable is side.variable:
                whole, value, _ = self._now.side(i)
                prior = np.broadcast_to(side.concentration(value), whole.shape)
                return {"log": prior - 1 if self.node is side.prior else whole - prior}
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
        return program.tensor(list(map(gate.collapse, own)) if gate.implicit else own).tensor  # type: ignore[attr-defined]

    @cached_property
    def _replaced(self) -> tuple[Any, list[QFactor]]:
        """The terms and the q-factors whose share of the ELBO the estimate stands in for."""
        program, variables = self.program, [self._model.gate, *(side.variable for side in self._sides)]
        own = [term for owner in list[Any]([*program.stored, *variables]) for term in program.terms[owner]]
        return program.tensor(own).tensor, [program.qfactor_of[variable] for variable in variables]

    def corrections(self) -> np.ndarray:
        if not self.tables:
            return np.zeros(())
        if not self._now.log_evidence:  # no sweep has been made, so the ELBO is all that is known
            return np.array(sum(x.expected_logs() for x in self.program.stored.values()) - self._surrogates())
        energy, qfactors = self._replaced
        return np.array(self._now.log_evidence - energy.get() - sum(qfactor.entropy() for qfactor in qfactors))

    def _surrogates(self) -> float:
        return sum(self.program.tensor(self.program.terms[node]).tensor.get() for node in self.program.stored)

    def has_settled(self, before: Tables, gain: float) -> bool:
        """Some rare word is always changing its topic, so the average token decides."""
        tokens = self._counter.lengths.sum()
        tokens *= min(tokens / _MANY, 1.0) ** 2  # a small corpus goes on, since its sweeps are cheap
        return gain <= _GAIN * tokens and self._moved_since(Stored(*before)) <= _MOVED * tokens

    def _moved_since(self, before: Stored) -> float:
        """How many tokens have changed their topics, as far as their documents show."""
        now, prior = self._now, self._sides[0].concentration
        change = now.proportions - before.proportions
        change -= prior(now.alpha) - prior(before.alpha)
        return np.abs(change, out=change).sum() / 2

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
            found.append({key[1]: x for key, x in self.program.inboxes(qfactor, heard).items()})  # type: ignore[arg-type]
        return found

    def _unswept(self, counts: list[Any], values: list[np.ndarray]) -> Tables:
        """The tables of a start, from counts (documents, K) and (K, words)."""
        whole = (own + side.concentration(x) for own, side, x in zip(counts, self._sides, values))
        proportions, topics = map(np.broadcast_to, whole, self._shapes)
        empty = Stored(*(np.broadcast_to(0.0, table.shape) for table in self.tables))
        return list(empty._replace(proportions=proportions, topics=topics, alpha=values[0], eta=values[1]))

    def first(self) -> Tables | None:
        if not self.tables:
            return None
        means = [np.asarray(x["log"].read() / -x["x"].read() if x else 1.0) for x in self._hyperpriors]
        return self._unswept([0.0, 0.0], means)

    def follow(self) -> None:
        """The counts come from the Dirichlets' means if the start has set one of those, and else from the gate."""
        now, counter, variable = self._now, self._counter, self._model.gate
        beliefs = [self.program.qfactor_of[side.variable].belief for side in self._sides]
        gate, topics = self.program.qfactor_of[variable], len(now.topics)
        if not all(_agree(belief.concentration, own) for belief, own in zip(beliefs, now)):
            means = [np.broadcast_to(belief.mean, shape) for belief, shape in zip(beliefs, self._shapes)]
            counts = [counter.lengths[:, None] * means[0], means[1].T * (counter.lengths @ means[0])]
        elif now.log_evidence:
            return
        elif (labels := getattr(gate.belief, "labels", None)) is not None:
            counts = counter.counted(labels, topics)
        else:
            marginal: Any = gate.marginal(gate.belief, variable)
            counts = counter.counted(np.broadcast_to(marginal.probs, (*gate.shape, topics)).reshape(-1, topics), topics)
        self.commit(self._unswept([counts[0], np.ascontiguousarray(counts[1].T)], [now.alpha, now.eta]))

    def _shares(self, tables: Stored) -> np.ndarray | None:
        """In the counter's order, if they are at hand."""
        if self._is_small:
            return tables.shares.reshape(-1, len(tables.topics))[self._counter.order] if tables.log_evidence else None
        return next((shares for first, shares in self._cache if first is tables.proportions), None)

    def _remember(self, tables: Tables, shares: np.ndarray | None) -> Tables:
        self._cache = [x for x in self._cache if x[0] is self._now.proportions] + [(tables[0], shares)]
        return tables

    def commit(self, tables: Tables) -> None:
        super().commit(tables)
        self._cache = [x for x in self._cache if tables and x[0] is tables[0]]

    def propose(self) -> Tables:
        old, counter = self._now, self._counter
        used = [side.concentration(old.side(i)[1]) for i, side in enumerate(self._sides)]
        new = counter.sweep(old[:2], used, old.held, self._shares(old), self._prior(0), self._prior(1))
        evidence = old.log_evidence if abs(new.log_evidence - old.log_evidence) < new.rounding else new.log_evidence
        tables = [*new.beliefs, new.held, *new.values, *new.messages, np.asarray(evidence)]
        if not self._is_small:
            return self._remember([*tables, old.shares], new.shares)
        shares = np.empty((len(new.shares), len(old.topics)))
        shares[counter.order] = new.shares[:, : len(old.topics)]
        return [*tables, shares.reshape(old.shares.shape)]

    def moved(self, target: Tables, elements: np.ndarray | None, step: float) -> Tables:
        old, new = self._shares(self._now), self._shares(Stored(*target))
        if step == 1 or not self._now.log_evidence or (old is None) != (new is None):  # a start has no shares to damp
            return target
        tables = [np.asarray(own + step * (other - own)) for other, own in zip(target, self.values())]
        return tables if self._is_small or old is None else self._remember(tables, old + step * (new - old))

    def advanced(self, elements: np.ndarray | None, step: float | None) -> Tables:
        return self.moved(self.proposal(), None, step or 1.0)

    def standardized(self, change: Tables) -> Tables:
        return [own / np.sqrt(whole + np.abs(own)) for own, whole in zip(change[:2], self._now)]


def is_collapsed(graph: FactorGraph) -> bool:
    """Whether a fit's graph took this rule."""
    return any(rule == CollapsedTopics.name for rule, _ in graph.rules.values())


def _logs(shares: np.ndarray) -> np.ndarray:
    return special.log(shares) if shares.any() else shares


def _log_means(concentration: np.ndarray) -> np.ndarray:
    means = concentration / (concentration @ np.ones(concentration.shape[1]))[:, None]
    return np.log(means, out=means)


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a, b) or np.allclose(a, b, rtol=1e-9, atol=0)
