"""Bayes' rule over the states of each element's one discrete variable."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import DataError, about
from ...families.derived import Probabilities
from ...families.mixture import shares
from ...graph.data.arrays import at, first
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.plates import Plate
from ...kernels import special
from ...kernels.special import IMPOSSIBLE
from ...kernels.threads import parallel_map, split
from .closed_form import closed_form
from .gates import at_each_state, lone_gate, used_up
from .query import Query

_TILE = 2**19  # entries


def are_independent(query: Query, nodes: list[FactorNode], plates: tuple[Plate, ...], gate: Any = None) -> bool:
    """Whether, at one element of the plates, no two entries of the factors read the same uncertain number."""
    taken: set[Any] = set()
    for node in nodes:
        parents = [x for x in node.parents if x is not gate and not x.complete]
        extra = set(node.plates) - set(plates)
        used = {plate for part in node.walk() for plate in used_up(part)}
        for parent in parents if extra else ():
            posterior = query.posterior_of(parent)
            own = (
                set(posterior.qfactor(parent).plates)
                if posterior and posterior.is_joint(parent)
                else set(parent.plates)
            )
            if not posterior or not extra <= own - used:
                return False
        if not taken.isdisjoint(sources := query.sources(parents)):
            return False
        taken |= sources
    return True


def summed_to(array: np.ndarray, plates: tuple[Plate, ...], kept: tuple[Plate, ...]) -> np.ndarray:
    """(samples, *plates) to (samples, *kept), with each copy of an element of the other plates counted.

    A plate may have length 1, and a kept one stays so.
    """
    if plates == kept:
        return array
    array = np.broadcast_to(array, [len(array), *(n if x in kept else x.size for x, n in zip(plates, array.shape[1:]))])
    counts = [x for i, p in enumerate(plates, 1) if p not in kept and p.counts is not None for x in (p.counts, [i])]
    return np.einsum(array, range(1 + len(plates)), *counts, [0, *(1 + plates.index(plate) for plate in kept)])


@dataclass
class Classifier:
    """An element's one discrete variable `name`, summed out exactly: its probabilities, and a mixture's density.

    `prior` holds logs (states, *plates), and `distributions` that of each observed variable at each state. They are
    `reusable` by later queries if they read nothing new.
    """

    name: str
    prior: np.ndarray
    distributions: dict[str, Any]
    reusable: bool

    @classmethod
    def of(cls, query: Query, nodes: list[FactorNode], unknown: list[Variable]) -> "Classifier | None":
        if (gate := lone_gate(nodes, unknown)) is None:
            return None
        nodes, query = [node for node in nodes if gate in node.variables], query.uncorrected()
        if not are_independent(query, nodes, gate.plates, gate):
            return None
        distributions = {
            x.variables[0].name: closed_form(query, x if x.out is gate else at_each_state(x, [gate])) for x in nodes
        }
        if None in distributions.values():
            return None
        flat = np.ones((1,) * len(gate.plates) + gate.family.statistic_shape("onehot"))
        prior = np.moveaxis(
            special.log(distributions.pop(gate.name).probs if gate.name in distributions else flat), -1, 0
        )
        reads_new = any(query.is_new(x) for node in nodes for x in node.inputs if x is not gate)
        return cls(gate.name, prior, distributions, not reads_new and any(map(query.is_new, gate.plates[:1])))

    def run(self, query: Query, classify: bool) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities (*plates, states), if it is to `classify`, and the evidence's log density (*plates,)."""
        plates, states = query.variable(self.name).plates, len(self.prior)
        seen = [query.variable(name) for name in self.distributions]
        for variable in seen if self.reusable else ():  # it may never build the new factors, which make this check
            with about(variable.name):
                query.model.densities(query.model[variable.name])[0].factor.check(variable)
        values = [variable.with_gaps[None] for variable in seen]
        probs, totals = np.empty((*sizes(plates), states * classify)), np.empty(sizes(plates))

        def run(rows: Any) -> None:
            logs = self.prior
            for variable, distribution, array in zip(seen, self.distributions.values(), values):
                tile = array[(slice(None),) * (1 + variable.plates.index(plates[0])) + (rows,)] if plates else array
                logs = summed_to(distribution.log_density_of_seen(tile), variable.plates, plates) + logs
            own, totals[rows] = shares(logs)
            if classify:
                np.multiply(own, own > 1e-200, out=probs[rows])  # softmax's floor stands for an exact zero

        tiles = states * (sum(array.size for array in values) + 2 * totals.size) // _TILE if self.reusable else 1
        parallel_map(run, split(len(totals), tiles) if plates else [...])
        return probs, totals

    def marginal(self, query: Query) -> Any:
        probs, totals = self.run(query, classify=True)
        if (impossible := ~(totals > IMPOSSIBLE)).any():
            raise DataError(
                f"the new data{at(first(impossible))} has probability zero in every state of {self.name!r}."
            )
        return Probabilities(query.variable(self.name).family, probs)
