"""Learning the weights of an undirected model: Laplace's approximation to its -log Z(weights).

A second engine holds the field with nothing observed. Its evidence is log Z: exact by a junction tree where that is
small, and otherwise Bethe's. The message that it would send the weights is the gradient, and the Hessian is the change
of that (linear response; Welling and Parise, 2006). The weights' update is then a step of Newton's method.
"""

import math
from functools import cached_property, partial
from itertools import accumulate, product
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import ModelError, NumericalError
from ...graph import polynomial
from ...graph.axes import Axis
from ...graph.batching import Batching
from ...graph.expectation import expected
from ...graph.factor_graph import FactorGraph
from ...graph.fields import Normalizer, free_field
from ...graph.groups import AUTO
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.polynomial import Polynomial, Table, Term
from ...kernels.changing import Changing, derived
from .base import StoredMessages, Tables

if TYPE_CHECKING:
    from ..program import Program

_MOST_WEIGHTS = 3000  # each costs one more propagation for the Hessian
_MOST_SWEEPS, _STILL = 400, 1e-9  # of the free field, and its last move in sds
_NUDGE = 1e-4
_STALE = 0.05  # sds from where the Hessian was taken
_HALVINGS = 40


def _shape(weight: Variable) -> tuple[int, ...]:
    return sizes(weight.plates) + weight.shape


class _FreeField:
    """log Z and its gradient, at any flat vector of the weights."""

    def __init__(self, graph: FactorGraph, weights: tuple[Variable, ...], spans: list[slice]) -> None:
        from ..choosing import choose_groups
        from ..core import Core
        from .kinds import choose_rules

        field = free_field(graph)
        field.rule = None if graph.rule == "vmp" else graph.rule  # mean-field's Z is too poor to learn by
        choose_rules(choose_groups(field, AUTO, partial(Batching, field, fold=False)))
        self.engine = engine = Core(field, held={})
        self._weights = {engine.graph[weight.name]: span for weight, span in zip(weights, spans)}
        self._blocks = [block for block in engine.blocks if block.anchor not in self._weights]
        self._states = list(dict.fromkeys(map(engine.qfactor, self._blocks)))
        self._is_exact = engine.monotone and not any(a.source in b.heard for a, b in product(self._states, repeat=2))

    def gradient(self, point: np.ndarray) -> np.ndarray | None:
        """None if its messages do not settle there."""
        engine = self.engine
        for weight, span in self._weights.items():
            qfactor, values = engine.qfactor_of[weight], point[span].reshape(_shape(weight))
            engine.assign(
                qfactor, qfactor.propose({(weight, "x"): values, (weight, "square"): np.full(values.shape, -0.5)})
            )
        for sweep in range(_MOST_SWEEPS):
            before = [qfactor.snapshot() for qfactor in self._states]
            for block in self._blocks:
                engine.update(block)
            if self._is_exact or (
                sweep and all(x.change(old, x.belief) < _STILL for x, old in zip(self._states, before))
            ):
                sent = (np.broadcast_to(engine.qfactor_of[x].messages()[x, "x"], _shape(x)) for x in self._weights)
                return np.concatenate([message.ravel() for message in sent])
        return None

    def log_total(self) -> float:
        """At the last point. The tables are linear in the weights, so the spread of those plays no part."""
        return self.engine.log_evidence() - sum(self.engine.qfactor_of[weight].entropy() for weight in self._weights)

    def hessian(self, point: np.ndarray, gradient: np.ndarray) -> np.ndarray | None:
        state, columns = self.engine.state(), []
        for position in range(len(point)):
            nudge, curvature = _NUDGE, math.inf
            while nudge * math.sqrt(curvature) > 0.03:  # of an sd, where the features are large
                nudge = nudge if curvature == math.inf else 0.003 / math.sqrt(curvature)
                if (moved := self.gradient(point + nudge * (np.arange(len(point)) == position))) is None:
                    return None
                self.engine.restore(state)
                curvature = abs((column := (moved - gradient) / nudge)[position])
            columns.append(column)
        matrix = np.array(columns)
        scales = np.sqrt(np.maximum(matrix.diagonal(), 1e-12 * matrix.diagonal().max() + 1e-300))
        values, vectors = np.linalg.eigh((matrix + matrix.T) / 2 / scales / scales[:, None])
        return (vectors * np.maximum(values, 0.0)) @ vectors.T * scales * scales[:, None]


class LaplaceNormalizer(StoredMessages):
    """`tables` are a point; log Z, its gradient and its Hessian there; and the point where that was really taken."""

    name, title, options = "normalizer", "Laplace's approximation", ("ep",)
    needed, in_turn = "the normalising constant of the Potentials depends on their weights", True

    @classmethod
    def obstacle(cls, node: FactorNode, graph: FactorGraph) -> str | None:
        return None if isinstance(node.factor, Normalizer) else ""

    def __init__(self, node: FactorNode, program: "Program") -> None:
        super().__init__(node, program)
        if program.held:
            raise ModelError("new elements cannot have weights of their own in a Potential. Fit them with the rest.")
        ends = list(accumulate((math.prod(_shape(weight)) for weight in node.variables), initial=0))
        if (count := ends[-1]) > _MOST_WEIGHTS:
            raise ModelError(
                f"the Potentials have {count:,} weights, such as {node.variables[0].name!r}, and at most "
                f"{_MOST_WEIGHTS:,} can be learned. Share weights, or use fewer features."
            )
        self._spans = list(map(slice, ends, ends[1:]))
        self.tables = [Changing(np.zeros(x), often=True) for x in (count, (), count, (count, count), count)]

    def terms(self) -> Polynomial:
        def references() -> list[tuple[Polynomial, tuple[Axis, ...], slice]]:
            found = []
            for weight, span in zip(self.node.variables, self._spans):
                axes, count = tuple(map(Axis, _shape(weight))), len(weight.plates)
                found.append(
                    (self.program.expander.expand(weight, dict(zip(weight.plates, axes)), axes[count:]), axes, span)
                )
            return found

        def times(weight: float, values: Any, spans: Any, axes: tuple[Axis, ...]) -> Polynomial:
            own = derived(lambda array: array[spans].reshape([axis.size for axis in axes]), values)
            return [Term(weight, (Table(own, axes),))]

        point, total, gradient, hessian, _ = self.tables
        linear = derived(lambda a, g, H: H @ a - g, point, gradient, hessian)
        level = derived(lambda a, z, g, H: np.asarray(g @ a - z - a @ H @ a / 2), point, total, gradient, hessian)
        terms, left = times(1.0, level, ..., ()), references()
        for value, axes, span in left:
            terms += polynomial.product(value, times(1.0, linear, span, axes))
        for (a, rows, i), (b, columns, j) in product(left, references()):
            terms += expected(
                polynomial.product(polynomial.product(a, b), times(-0.5, hessian, (i, j), rows + columns))
            )
        return terms

    @cached_property
    def _field(self) -> _FreeField:
        return _FreeField(self.program.graph, self.node.variables, self._spans)

    def _expanded(self, point: np.ndarray) -> Tables:
        if (gradient := self._field.gradient(point)) is not None:
            total = np.array(self._field.log_total())
            if (hessian := self._field.hessian(point, gradient)) is not None:
                return [point, total, gradient, hessian, point]
        raise self._unsettled()

    def _unsettled(self) -> NumericalError:
        return NumericalError(
            f"{self.node.variables[0].name!r}: belief propagation does not settle on the field near these weights, so "
            "its normalising constant is not known. That happens where couplings are strong enough to order the whole "
            "field. Cut the data into patches on a plate, each small enough for a junction tree, or fix the couplings."
        )

    def first(self) -> Tables:
        return self._expanded(np.zeros(self._spans[-1].stop))

    def reread(self) -> None:
        super().reread()
        vars(self).pop("_field", None)
        self.commit(self._expanded(self.tables[0].get()))

    def _means(self) -> np.ndarray:
        means = []
        for weight in self.node.variables:
            qfactor = self.program.qfactor_of[weight]
            mean = qfactor.marginal(qfactor.belief, weight).mean + qfactor.origins.get(weight, 0.0)
            means.append(np.broadcast_to(mean, _shape(weight)).ravel())
        return np.concatenate(means)

    def propose(self) -> Tables:
        """The point moves toward q's mean, as far as log Z stays near enough to its quadratic for that to be a gain."""
        point, total, gradient, hessian, taken = self.values()
        move, state = self._means() - point, self._field.engine.state()
        length, unsettled = move @ hessian @ move, False
        for share in 0.5 ** np.arange(_HALVINGS):
            if (slope := self._field.gradient(new := point + share * move)) is None:
                if unsettled and share < 1e-2:
                    break
                unsettled = True
            elif (level := self._field.log_total()) - total - share * (gradient @ move + 0.75 * length) <= 1e-9 * (
                1 + abs(total)
            ):
                # A Hessian is dear, so one serves a few steps.
                if share < 1 or (new - taken) @ hessian @ (new - taken) > max(_STALE**2, 4 * length):
                    return self._expanded(new)
                return [new, np.array(level), slope, hessian, taken]
            self._field.engine.restore(state)
        raise self._unsettled()

    def advanced(self, elements: np.ndarray | None, step: float | None) -> Tables:
        new = self.proposal()
        return new if step in (None, 1) else self.moved(new, None, step)

    def moved(self, target: Tables, elements: np.ndarray | None, step: float) -> Tables:
        return target if step == 1 else self._expanded((1 - step) * self.tables[0].get() + step * target[0])

    def standardized(self, change: Tables) -> Tables:
        return [change[0] * np.sqrt(self.tables[3].get().diagonal())]

    def corrections(self) -> np.ndarray:
        return np.zeros(())

    def expected_logs(self) -> np.ndarray:
        """No bound on E[log Z] is at hand."""
        return np.array(-np.inf)
