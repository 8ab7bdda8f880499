"""A field with nothing observed, in an engine of its own. Its evidence is log Z: exact by a junction tree where that is
small, and otherwise Bethe's. The message that it would send the weights is the gradient, and the Hessian is the change
of that (linear response; Welling and Parise, 2006).
"""

import math
from functools import cached_property, partial
from itertools import product

import numpy as np
from scipy.special import logsumexp, softmax

from ...graph.batching import Batching
from ...graph.factor_graph import FactorGraph
from ...graph.fields import free_field
from ...graph.groups import AUTO
from ...graph.nodes import Variable

_MOST_SWEEPS, _STILL = 400, 1e-9  # and the last move in sds
_PHASE_SWEEPS = 20  # from each start. Near a transition no number is enough, and a fixed one keeps Z smooth.
_NUDGE = 1e-4


class FreeField:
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
        self._flat, self._total, self.has_phases = engine.state(), 0.0, False

    def _propagate(self, point: np.ndarray, most: int) -> bool:
        """Whether the messages settle in so many sweeps."""
        engine = self.engine
        for weight, span in self._weights.items():
            qfactor, values = engine.qfactor_of[weight], point[span].reshape(weight.full_shape)
            engine.assign(
                qfactor, qfactor.propose({(weight, "x"): values, (weight, "square"): np.full(values.shape, -0.5)})
            )
        for sweep in range(most):
            before = [qfactor.snapshot() for qfactor in self._states]
            for block in self._blocks:
                engine.update(block, step=1.0 if self.has_phases and block.factor else None)
            if self._is_exact or (
                sweep and all(x.change(old, x.belief) < _STILL for x, old in zip(self._states, before))
            ):
                return True
        return False

    def _sent(self) -> np.ndarray:
        sent = (np.broadcast_to(self.engine.qfactor_of[x].messages()[x, "x"], x.full_shape) for x in self._weights)
        return np.concatenate([message.ravel() for message in sent])

    def _evidence(self) -> float:
        """The tables are linear in the weights, so the spread of those plays no part."""
        return self.engine.log_evidence() - sum(self.engine.qfactor_of[weight].entropy() for weight in self._weights)

    def _kick(self, state: int | None) -> None:
        """Leans the messages toward a state, or else at random."""
        rng = np.random.default_rng(0)
        for stored in self.engine.program.stored.values():
            logs = stored.values()[0] + (state is None) * rng.normal(0, 0.5, stored.tables[0].shape)
            logs[min(state or 0, len(logs) - 1)] += state is not None
            stored.commit([logs])

    def gradient(self, point: np.ndarray) -> np.ndarray | None:
        """None if its messages do not settle there. If it `has_phases`, Z is their sum, and they need not settle."""
        if not self.has_phases:
            return self._sent() if self._propagate(point, _MOST_SWEEPS) else None
        totals, gradients, states = [], [], max(getattr(x.variables[0].family, "states", 1) for x in self._states)
        for state in (*range(states), None):
            self.engine.restore(self._flat)
            self._kick(state)
            self._propagate(point, _PHASE_SWEEPS)
            totals.append(self._evidence())
            gradients.append(self._sent())
        self._total = logsumexp(totals) - math.log(1 + 1 / states)
        return softmax(totals) @ np.array(gradients)

    def log_total(self) -> float:
        """At the last point."""
        return self._total if self.has_phases else self._evidence()

    @cached_property
    def scales(self) -> tuple[np.ndarray, np.ndarray]:
        """Each weight's curvature where all are zero; and a change of it that moves a variable's logits a little."""
        zero = np.zeros(max(span.stop for span in self._weights.values()))
        curvature = self.hessian(zero, self.gradient(zero)).diagonal() + 1e-300  # type: ignore[arg-type, union-attr]
        return curvature, 0.1 * np.sqrt(sum(x.size for x in self._states) / curvature)

    def is_stable(self, point: np.ndarray) -> bool:
        """Whether settled messages return when disturbed. With no bias, flat ones are always a fixed point."""
        if self.has_phases or not self.engine.program.stored:
            return True
        state, total = self.engine.state(), self._evidence()
        self._kick(None)
        returned = self._propagate(point, _MOST_SWEEPS) and abs(self._evidence() - total) < 1e-6 * (1 + abs(total))
        self.engine.restore(state)
        return returned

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
