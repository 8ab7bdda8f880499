"""A private compilation of a fit, about whose q the messages are differentiated."""

import math

import numpy as np

from ...errors import ModelError, NumericalError
from ...graph.data.arrays import require_memory
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import Variable
from ...kernels.threads import using_threads
from ..core import State
from ..products import products
from ..program import Program
from ..rules.kinds import Rules
from .plan import Plan, Planning, Target, mean_keys
from .solve import RESOLVED, Correction, System, solve

_STATIONARY, _EACH = 1e-2, 1e-5  # nats that one update may still gain; and for each coordinate of a converged run


class Linearization:
    """Of a folded graph at a state. A run that has `converged` has made the costly checks of stationarity itself."""

    def __init__(self, graph: FactorGraph, state: State, converged: bool, rules: Rules) -> None:
        self._program, self._converged = Program(graph, state.origins, rules=rules), converged
        self._program.receive_messages(state.messages)  # which are held as they are
        for qfactor, belief in zip(self._program.qfactors, state.beliefs):
            qfactor.commit(belief)
        self.qfactor_of, self.planning = self._program.qfactor_of, Planning(self._program)

    def correction(self, targets: list[Target], budget: float) -> Correction:
        """What to add to q's own covariance of the targets, within a budget of elementwise operations."""
        with using_threads(), np.errstate(all="ignore"):
            if (plan := self.planning.best(targets, budget)).work > budget:
                raise ModelError(
                    f"the linear response of these {sum(x.size for x in targets):,} coordinates is too large to solve. "
                    "Ask about fewer or smaller variables, or put the dependent ones in one g.joint."
                )
            gain = self._require_stationary()
            # Rotating a product of Gaussians can leave the ELBO as it is. Short of the very optimum, that direction
            # has a curvature of about the gradient's size.
            turning = {variable for product in products(self._program) for variable in product}
            flat = max(1e-6, math.sqrt(2 * gain)) if turning else RESOLVED
            invariant = [bool(turning) and x.variable not in turning and self._is_leaf(x.variable) for x in targets]
            variances = np.concatenate([np.nan_to_num(np.ravel(x.marginal.var), posinf=0.0) for x in targets])
            system = System(self._program, plan, targets)
            return solve(system, variances, flat, np.repeat(invariant, [x.size for x in targets]), 2 * budget)

    def _is_leaf(self, variable: Variable) -> bool:
        """Whether all its children are observed, as those of a noise are."""
        outs = (node.out for node in self._program.graph.factors_of(variable))
        return all(out is variable or (out is not None and out.observed is not None) for out in outs)

    def _require_stationary(self) -> float:
        """What updates would still gain."""
        gains = {x.name: x.gain() for x in self._program.qfactors if not (self._converged and x.implicit)}
        most = max(_STATIONARY, self._converged * _EACH * sum(x.weight for x in self._program.qfactors))
        for name in (name for name, gain in gains.items() if not gain <= most):
            raise NumericalError(
                f"the fit is not at an optimum: updating {name!r} would still gain {gains[name]:.2g} nats. "
                "Finish it with vmp.infer(fit.graph, init=fit, tol=1e-4)."
            )
        return max(sum(gains.values()), 0.0)

    def own_covariance(self, target: Target) -> np.ndarray:
        """q's own covariance of a variable, as the response of its q-factor alone."""
        qfactor = self.qfactor_of[target.variable]
        require_memory(8 * target.size * qfactor.weight, "that covariance")
        keys = {qfactor: mean_keys(qfactor, target.variable)}
        with np.errstate(all="ignore"):
            _, means = System(self._program, Plan(keys, keys, [], False, 0.0, 0.0, {}), [target]).seeds()
        return means.T @ means
