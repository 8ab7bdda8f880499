"""A factor as a function of a few discrete values, its *slots*, at each element of its plates."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from ...errors import ModelError
from ...graph.expansion.axes import Gate, Lookup, looked_up_from
from ...graph.expansion.expand import Expander
from ...graph.expansion.polynomial import Function, Moment, Polynomial, Term
from ...graph.expressions import Expression, as_expression
from ...graph.factor import VMP
from ...graph.factor_graph import FactorGraph
from ...graph.groups import CHAIN, DISCRETE
from ...graph.logic import Logic, is_formula, is_operation, is_reference
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.validate import is_unknown

_MOST_ENTRIES, _MOST_WORK = 2**24, 2**31  # joint states of one element, and of all
_MOST_STORED = 2**27  # of all the elements' joint beliefs
_CHEAP, _CHEAP_WORK = 2**10, 2**27  # the same, for a factor that the user has not asked this of
_TRUTHS = {"and": 0b1000, "or": 0b1110, "xor": 0b0110, "equal": 0b1001}


class Slots:
    """`gates` are the axes of the slots' states. The factor is either a `circuit` or a table.

    The table is the sum of the terms `fixed` and `learned`, which hold those axes; the `learned` also read continuous
    beliefs. `apart` are the terms that read no slot. A circuit reads the `known` polynomials.
    """

    UNCOUPLED = "it does not couple latent discrete variables"

    def __init__(
        self, node: FactorNode, graph: FactorGraph, expander: Expander | None = None, held: Collection[Variable] = ()
    ) -> None:
        """A `held` variable takes no message, so it is averaged over as a continuous one is."""
        if expander is None:
            gapped = any(x.missing is not None and x is node.out for x in node.variables) and graph.is_childless(node)
            expander = Expander(graph.dropped() if gapped else (), graph.groups.scales, together=lambda variable: None)
        self.node, self._graph, self._expander, self._held = node, graph, expander, held
        self.gates: list[Gate] = []
        self.circuit: list[tuple[int, int, int, int]] = []
        self.known: list[Polynomial] = []
        self.fixed: Polynomial = []
        self.learned: Polynomial = []
        self.apart: Polynomial = []
        self._widest, self._is_hidden = 0, False
        fitted = [x.name for x in node.variables if x in held]
        if fitted and not node.factor.expands:
            raise ModelError(
                f"{node.name!r} has too many inputs to be averaged over the fitted {fitted[0]!r}. Split it."
            )
        if (
            isinstance(node.factor, Logic)
            and not fitted
            and is_formula(condition := node.factor.arguments["condition"])
        ):
            self._wire(condition)
            if len(set(self.gates)) == len(self.gates) or not node.factor.expands:
                return
            self.gates, self.circuit, self.known = [], [], []  # a variable read twice is a loop, which a table is not
        for term in expander.factor(node, graph.is_childless(node)):
            self._sort(term)

    def _sort(self, term: Term) -> None:
        at = [i for i, atom in enumerate(term.atoms) if isinstance(atom, Moment) and atom.variable.is_discrete]
        at = [i for i in at if term.atoms[i].variable not in self._held]  # type: ignore[union-attr]
        inner = Term(1.0, tuple(atom for atom in term.atoms if isinstance(atom, Function))).moments()
        self._is_hidden |= any(moment.variable.is_discrete for moment in inner)
        gates: list[Any] = [term.atoms[i].axes[-1] for i in at]
        self.gates += [gate for gate in dict.fromkeys(gates) if gate not in self.gates]
        self._widest, rest = max(self._widest, math.prod(gate.size for gate in gates)), term.without(*at)
        (self.apart if not gates else self.fixed if rest.known else self.learned).append(rest)

    # A formula

    def _expanded(self, expression: Expression) -> Polynomial:
        return self._expander.expand(expression, {plate: plate for plate in self.node.plates}, ())

    def _slot(self, reference: Expression) -> int:
        self.gates.append(self._expanded(reference)[0].atoms[0].axes[0])  # type: ignore[arg-type]
        return len(self.gates) - 1

    def _value(self, known: Any) -> int:
        self.known.append(self._expanded(as_expression(known)))
        return len(self.known) - 1

    def _row(self, operation: int, a: int, b: int, truth: int = 0) -> int:
        self.circuit.append((operation, a, b, truth))
        return len(self.circuit) - 1

    def _wire(self, expression: Expression) -> int:
        """Adds the rows that compute an expression, and gives the last one's number."""
        from ...kernels.belief_propagation import GATE, IS, KNOWN, SAME

        if not is_unknown(expression):
            return self._row(KNOWN, 0, self._value(expression))
        if is_reference(expression):
            return self._row(IS, self._slot(expression), self._value(1))
        operands, name = expression.children, expression.name  # type: ignore[attr-defined]
        if is_operation(expression, "not"):
            operands, name = (*operands, as_expression(1)), "xor"
        elif is_operation(expression, "equal"):
            left, right = sorted(operands, key=is_unknown, reverse=True)
            if is_reference(left) and is_reference(right):
                return self._row(SAME, self._slot(left), self._slot(right))
            if is_reference(left) and not is_unknown(right):
                return self._row(IS, self._slot(left), self._value(right))
        last = self._wire(operands[0])
        for operand in operands[1:]:
            last = self._row(GATE, last, self._wire(operand), _TRUTHS[name])
        return last

    # Whether belief propagation serves it

    @property
    def entries(self) -> int:
        """What one element's update costs."""
        return len(self.circuit) or math.prod(gate.size for gate in self.gates)

    def obstacle(self) -> str | None:
        plates, rows = self.node.plates, math.prod(sizes(self.node.plates))
        if self._is_hidden:
            return "a function with no closed form reads its discrete variables"
        if len(self.gates) < 1 + bool(self.learned):
            return self.UNCOUPLED
        for gate in self.gates:
            if not set(looked_up_from(gate.source)) <= set(plates):
                return f"one element of it reads several values of {gate.variable.name!r}, or a latent choice of them"
            if any(x.counts is not None and x not in gate.source for x in plates):
                return f"copies on a plate with counts would send {gate.variable.name!r} one message"
            if any(
                isinstance(x, Lookup) and own.counts is not None for x, own in zip(gate.source, gate.variable.plates)
            ):
                return f"it picks an element of {gate.variable.name!r}, which stands for several copies"
        if self.entries > _MOST_ENTRIES or rows * self.entries > (_MOST_STORED if self.learned else _MOST_WORK):
            return f"its tables would hold {rows * self.entries:,} numbers"
        return None

    def is_cheap(self) -> bool:
        """Whether it costs about what mean-field does, which takes a sum of small tables one at a time."""
        small = bool(self.circuit) or self.entries <= max(_CHEAP, self._widest)
        return small and math.prod(sizes(self.node.plates)) * self.entries <= _CHEAP_WORK

    def is_split(self) -> bool:
        """Whether q keeps any two of its slots apart."""
        groups = {self._graph.groups.of(gate.variable) for gate in self.gates}
        kind = getattr(next(iter(groups), None), "kind", None)
        together = len(groups) == 1 and (kind == DISCRETE or (kind == CHAIN and self.node.steps))
        return len(self.gates) > 1 and not together


def reads_discrete(node: FactorNode) -> bool:
    return any(variable.is_discrete and not variable.complete for variable in node.variables)


def is_asked(node: FactorNode, graph: FactorGraph) -> bool:
    """Whether a factor is to have belief propagation whatever q's groups are, so that no tree should form over it."""
    rule = node.factor.message_rule or ("bp" if node.factor.needs_ep() else graph.rule)
    return rule not in (None, VMP) and reads_discrete(node) and Slots(node, graph).obstacle() is None


def coincidences(places: np.ndarray, gates: list[Gate]) -> Iterator[tuple[int, int, np.ndarray]]:
    """Two slots, and the elements at which they are one value. `places` is (slots, elements)."""
    for b, gate in enumerate(gates):
        for a in (a for a in range(b) if gates[a].variable is gate.variable):
            if len(same := np.flatnonzero(places[a] == places[b])):
                yield a, b, same
