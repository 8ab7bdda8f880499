"""Learning the weights of an undirected model: Laplace's approximation to its -log Z(weights).

The weights' update is then a step of Newton's method. Near and past a phase transition, Bethe's Z has several branches.
It is then summed over them; and the weights of a field that is all observed go by its pseudo-likelihood.
"""

import math
from functools import cached_property
from itertools import accumulate, product
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import ModelError
from ...graph.expansion import polynomial
from ...graph.expansion.axes import Axis
from ...graph.expansion.expectation import expected
from ...graph.expansion.polynomial import Polynomial, Table, Term
from ...graph.factor_graph import FactorGraph
from ...graph.fields import Normalizer
from ...graph.nodes import FactorNode
from ...kernels.contraction.changing import Changing, derived
from .base import StoredMessages, Tables
from .free_field import FreeField

if TYPE_CHECKING:
    from ..program import Program

_MOST_WEIGHTS = 3000  # each costs one more propagation for the Hessian
_STALE = 0.05  # sds from where the Hessian was taken
_HALVINGS, _SHORT = 40, 0.1  # of a step, and its length in sds
_PHASES = "belief propagation finds no single phase of the field near these weights, so "
_SUMMED, _PSEUDO = _PHASES + "Z is summed over several", _PHASES + "they go by its pseudo-likelihood"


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
        ends = list(accumulate((math.prod(weight.full_shape) for weight in node.variables), initial=0))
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
                axes, count = tuple(map(Axis, weight.full_shape)), len(weight.plates)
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
    def _field(self) -> FreeField:
        """The graph's record of the rule says, in a file too, whether a run has met phases."""
        field = FreeField(self.program.graph, self.node.variables, self._spans)
        field.has_phases = self.program.graph.rules.get(self.node.name, ("", ""))[1].startswith(_PHASES)
        return field

    @cached_property
    def _pseudo(self) -> Any:
        from .pseudolikelihood import PseudoLikelihood

        return PseudoLikelihood.of(self.program, self.node.variables)

    def _note(self, reason: str) -> None:
        self.program.graph.rules[self.node.name] = self.name, reason

    def _take_phases(self) -> None:
        self._field.has_phases = True
        self._note(_SUMMED if self._pseudo is None else _PSEUDO)

    def _expanded(self, point: np.ndarray) -> Tables:
        field = self._field
        if (gradient := field.gradient(point)) is not None:
            total = np.array(field.log_total())
            if field.has_phases and self._pseudo is not None:
                return [point, total, *self._pseudo.at(point)[1:], point]
            if field.is_stable(point) and (hessian := field.hessian(point, gradient)) is not None:
                return [point, total, gradient, hessian, point]
        self._take_phases()
        return self._expanded(point)

    def first(self) -> Tables:
        if self._field.has_phases:
            self._field.has_phases = False
            self._note(self.needed)
        return self._expanded(np.zeros(self._spans[-1].stop))

    def reread(self) -> None:
        super().reread()
        for name in "_field", "_pseudo":
            vars(self).pop(name, None)
        self.commit(self._expanded(self.tables[0].get()))

    def _means(self) -> np.ndarray:
        return np.concatenate([self.program.qfactor_of[x].mean_of(x).ravel() for x in self.node.variables])

    def propose(self) -> Tables:
        """The point moves toward q's mean, as far as log Z stays near enough to its quadratic for that to be a gain."""
        point, total, gradient, hessian, taken = self.values()
        field, move = self._field, self._means() - point
        state, length, unsettled = field.engine.state(), move @ hessian @ move, 0
        pseudo = self._pseudo if field.has_phases else None
        total = total if pseudo is None else pseudo.at(point)[0]
        for share in 0.5 ** np.arange(_HALVINGS):
            new = point + share * move
            if field.has_phases and share * max(length**0.5, 10 * np.abs(move).max()) < _SHORT:
                break  # its level is too rough to judge so short a step
            if pseudo is not None:
                level, slope, _ = pseudo.at(new)
            elif (slope := field.gradient(new)) is not None:
                level = field.log_total()
            elif (unsettled := unsettled + 1) > 2:
                self._take_phases()
                return self._damped(self._expanded(point), move)
            if slope is not None and level - total - share * (gradient @ move + 0.75 * length) <= 1e-9 * (
                1 + abs(total)
            ):
                # A Hessian is dear, so one serves a few steps.
                if (
                    share < 1
                    or field.has_phases
                    or (new - taken) @ hessian @ (new - taken) > max(_STALE**2, 4 * length)
                ):
                    break
                return [new, np.array(level), slope, hessian, taken]
            field.engine.restore(state)
        return self._damped(self._expanded(new), move)

    def _damped(self, new: Tables, move: np.ndarray) -> Tables:
        """Within a phase log Z is nearly flat, and hidden states would freeze about a mean that overshot. So while the
        weights still move, they get more curvature (Levenberg and Marquardt), which vanishes at the fixed point.
        """
        if not self._field.has_phases or self._pseudo is not None:
            return new
        (_, _, gradient, hessian, _), (curvature, reach) = self.values(), self._field.scales
        surprise = np.abs(gradient + hessian @ move - new[2]) / curvature
        damping = min(np.max(np.maximum(surprise, 0.3 * np.abs(move)) / reach), 4.0)
        return [*new[:3], new[3] + damping * np.diag(curvature), new[4]]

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
