"""Bayesian and Markov networks whose tables are all known: exact inference, with nothing expanded or planned.

The junction tree is over every variable, observed or not, so one serves any evidence.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any, Self

import numpy as np

from ...errors import ImpossibleData, ModelError
from ...families.categorical import Discrete
from ...families.junction_tree import TreeBelief, TreeForm
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import Variable, sizes
from ...kernels.special import IMPOSSIBLE
from ..checks import check_graph

_MOST_ENTRIES = 2**29  # in the cliques, for one case
_MOST_WORK = 2**38  # the same, for all the cases
_QUERIES = 10  # that a tree is taken to serve at the least, when its order is looked for
_MOST_NODES = 20_000  # a larger graph is better folded
_SHOWN = 8


class KnownNetwork:
    """Each element of the variables' `plates` is a case. `spans` place each one's states among those of all."""

    def __init__(self, graph: FactorGraph, scopes: list[np.ndarray], logs: list[np.ndarray], form: TreeForm) -> None:
        from ...kernels.junction_tree.evidence import Evidence

        self.plates, self._form, self._logs = graph.variables[0].plates, form, logs
        self._evidence = Evidence(scopes, form.tree, np.hstack(logs)[0])
        places = form.tree.places.tolist()
        self.numbers = {variable.name: number for number, variable in enumerate(graph.variables)}
        self.spans = [slice(places[number], places[number + 1]) for number in self.numbers.values()]

    @classmethod
    def of(cls, graph: FactorGraph) -> Self | None:
        """None unless all the variables lie on the same plates, in known tables, and their tree fits in memory."""
        variables, factors = graph.variables, graph.factors
        if not (factors and 0 < len(variables) <= _MOST_NODES and all(node.is_tabulated for node in factors)):
            return None
        plates = variables[0].plates
        cases = math.prod(sizes(plates))
        if not cases or any(x.plates != plates for x in variables) or any(x.plates != plates for x in factors):
            return None
        if any(x.shape or x.unloaded or not isinstance(x.family, Discrete) for x in variables):
            return None
        if any(node.factor.message_rule for node in factors):
            return None
        check_graph(graph)
        numbers, by_width = {x: number for number, x in enumerate(variables)}, defaultdict(list)
        for table in (node.factor.tabulated(node.out) for node in factors):
            assert table is not None
            by_width[len(table.variables)].append(table)
        states = np.array([x.family.states for x in variables])  # type: ignore[attr-defined]
        scopes = [np.arange(len(variables))[:, None]]
        scopes += [np.array([[numbers[x] for x in table.variables] for table in own]) for own in by_width.values()]
        try:
            form = TreeForm.over(scopes, states, min(_MOST_ENTRIES, _MOST_WORK / cases), max(cases, _QUERIES), 1, {})
        except ModelError:  # this machine cannot hold it
            return None
        if form is None:
            return None
        logs = [np.concatenate([table.logs().ravel() for table in own])[None] for own in by_width.values()]
        return cls(graph, scopes, [np.zeros((1, states.sum())), *logs], replace(form, rows=cases))

    def observed(self, variables: list[Variable]) -> np.ndarray:
        """(cases, variables): the observed states, and -1 for the rest."""
        states = np.full((self._form.rows, len(variables)), -1)
        for number, variable in enumerate(variables):
            if variable.observed is not None:
                own = variable.codes(0)
                states[:, number] = (own if variable.missing is None else np.where(variable.missing, -1, own)).ravel()
        return states

    def marginals(self, observed: np.ndarray, variables: list[Variable]) -> tuple[np.ndarray, float]:
        """The probabilities (cases, states of all the variables), and the log evidence."""
        probs, logs = self._evidence.marginals(observed)
        counts: Any = 1.0
        for plate in self.plates:
            counts = np.multiply.outer(counts, plate.copies)
        if logs.min() < IMPOSSIBLE:
            self._refuse(int(np.argmax(logs < IMPOSSIBLE)), observed, variables)
        return probs, float(np.sum(np.ravel(counts) * logs))

    def joint(self, observed: np.ndarray) -> TreeBelief:
        """It is propagated only if it is read."""
        return TreeBelief(replace(self._form, allowed={0: self._evidence.allowed(observed)}), self._logs)

    def _refuse(self, case: int, observed: np.ndarray, variables: list[Variable]) -> None:
        """Names observations that are impossible together: as many as can be dropped are, by halves."""
        states, seen = observed[case : case + 1].copy(), np.flatnonzero(observed[case] >= 0)
        parts = [seen]
        while parts:
            fewer, part = states.copy(), parts.pop()
            fewer[0, part] = -1
            if self._evidence.marginals(fewer)[1][0] < IMPOSSIBLE:
                states = fewer
            elif len(part) > 1:
                parts += np.array_split(part, 2)
        given = [(variables[number], state) for number, state in enumerate(states[0].tolist()) if state >= 0]
        if not given:
            raise ImpossibleData("every joint state has probability zero under these tables. Correct their zeros.")
        words = [f"{x.name!r} = {(i if x.categories is None else x.categories.index.tolist()[i])!r}" for x, i in given]
        places = zip(self.plates, np.unravel_index(case, sizes(self.plates)))
        where = "".join(f"at {plate.name} {plate.shown.values[i]}, " for plate, i in places)
        raise ImpossibleData(
            f"{where}the data has probability zero: the tables rule out {' with '.join(words[:_SHOWN])}"
            f"{' and more' * (len(words) > _SHOWN)}. Correct the data, or replace the tables' zeros by small numbers."
        )
