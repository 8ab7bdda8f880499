"""The q-factor of a Gaussian chain whose steps have little or no noise."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...families.base import Natural, Shape
from ...families.state_space import SHOCK_OUTERS, StateSpaceChain, Transitions
from ...graph.expansion.expand import Expander
from ...graph.expansion.polynomial import Moment, Polynomial, Term
from ...graph.expressions import Expression
from ...graph.factor import Factor
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import FactorNode, Variable
from .base import Messages, QFactor
from .chains import GaussianChainQ
from .transitions import Step, steps_of


class _Stated(Factor):
    def log_density(self, density: Expression) -> Expression:
        return density


class StateSpaceQ(GaussianChainQ):
    """Its beliefs are `StateSpaceChain`s. A density with a known mean is stated in the shocks, so nothing in its
    share of the ELBO cancels. One with a learned mean is expanded as usual, over the directions that have noise.
    """

    def __init__(self, first: Step, later: Step) -> None:
        super().__init__(first.chain, [first.node, later.node])
        self._by_node = {step.node: step for step in (first, later)}
        (_, start), (move, offset) = first.affine(), later.affine()
        offsets = np.empty((*self.shape, self.time.size, self.family.size))
        offsets[...] = offset
        offsets[..., self.steps.firsts, :] = np.broadcast_to(start, offsets.shape)[..., self.steps.firsts, :]
        self._about_zero = Transitions(move, offsets, first.root, later.root)

    @cached_property
    def transitions(self) -> Transitions:
        """Of the deviations from the origin."""
        if (origin := self.origins.get(self.variable)) is None:
            return self._about_zero
        return self._about_zero.shifted(self.steps, -self.family.flat(origin + np.zeros(self.family.shape)))

    # Compiling

    def statistics(self) -> dict[str, Shape]:
        return super().statistics() | {"shock": self.family.shape} | dict.fromkeys(SHOCK_OUTERS, self.family.shape * 2)

    def density_terms(self, node: FactorNode, expander: Expander) -> Polynomial | None:
        if not (step := self._by_node[node]).has_known_mean:
            return None
        shock = Variable(self.name, self.family, self.variable.plates)

        def renamed(atom: Any) -> Any:
            if not (isinstance(atom, Moment) and atom.variable is shock):
                return atom
            return Moment(self.variable, "shock outer", atom.axes + atom.own * (atom.statistic == "square"))

        terms = expander.factor(FactorNode(node.name, _Stated(density=step.shock_density(shock)), node.plates), False)
        return [Term(term.coefficient, tuple(map(renamed, term.atoms))) for term in terms]

    def _staged(self, moment: Moment, stage: str) -> Moment | None:
        if moment.statistic == "shock outer":
            return moment._replace(statistic=f"{stage} shock outer")
        return super()._staged(moment, stage)

    # Beliefs

    def belief_from(self, natural: Natural) -> StateSpaceChain:
        return StateSpaceChain.from_transitions(self.family, self.steps, natural, self.transitions)

    def neutral(self) -> StateSpaceChain:
        unit = self.family.unflat(-0.5 * np.eye(self.family.size), 2)
        return self._independent(self.family.neutral | dict.fromkeys(SHOCK_OUTERS, unit))

    def near(self, values: dict[Variable, np.ndarray]) -> StateSpaceChain:
        """Near the closest path that the shocks can make."""
        variance = self.marginal(self.belief, self.variable).var
        prior = self.family.belief({"x": 0.0, "square": -0.5 / np.where(variance > 0, variance, np.inf)})
        shocks = {name: self.belief.natural[name] for name in SHOCK_OUTERS}
        return self._independent(self.family.near(values[self.variable], prior) | shocks)

    def _own(self, belief: Any) -> Any:
        if not isinstance(belief, StateSpaceChain):
            return self._independent(belief.natural)
        if belief.transitions is self.transitions:
            return belief
        if belief.transitions.equals(self.transitions):
            return replace(belief, transitions=self.transitions)
        return self.belief_from(belief.natural_under(self.transitions))

    def adopt(self, old: QFactor) -> None:
        """The offsets about the new origin differ from the shifted ones by rounding, which no shock should take up."""
        before, now = (qfactor.origins.get(self.variable, 0.0) for qfactor in (old, self))
        belief = old.belief if before is now else old.belief.shifted(np.asarray(before - now))
        if isinstance(belief, StateSpaceChain):
            belief = replace(belief, transitions=replace(belief.transitions, offset=self.transitions.offset))
            belief = belief if before is now else self.belief_from(belief.natural_under(self.transitions))
        self.commit(belief)


def chain_from(qfactor: QFactor, natural: Messages, graph: FactorGraph) -> Any:
    """A chain's belief from parameters that another piece of the data gave, where it may have taken the other form."""
    chain = qfactor.variables[0]
    if (chain, "shock") not in natural or isinstance(qfactor, StateSpaceQ):
        return qfactor.propose(qfactor.silence() | natural)
    twin = StateSpaceQ(*steps_of(chain, graph) or ())
    twin.origins = qfactor.origins
    return twin.propose(natural)
