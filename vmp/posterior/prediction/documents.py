"""The topics of new documents, with no engine."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...engine.local import MAX_SWEEPS, STILL
from ...engine.rules.collapsed import is_collapsed
from ...engine.shortcuts.lda import Admixture, are_possible, fit_documents, fold_in
from ...graph.evaluate import along, evaluate
from ...graph.factor import traits_of
from ...graph.nodes import FactorNode, Variable
from ...graph.validate import is_unknown
from ...kernels import special
from .conditional import known_distribution
from .local_fit import warn_unless
from .query import Query


@dataclass
class Documents:
    """The weights `name` of new documents, by LDA's per-document step, or by the rule of a fit that is `collapsed`.

    `prior` holds their concentrations, and `table` the topics: their expected logs, or for that rule their means, with
    a row for each word. They are `reusable` if neither is new.
    """

    name: str
    groups: str
    seen: str
    prior: np.ndarray
    table: np.ndarray
    reusable: bool
    collapsed: bool = False

    @classmethod
    def of(cls, query: Query, nodes: list[FactorNode], free: list[Variable], target: Variable) -> "Documents | None":
        found = Admixture.among(nodes, free)
        if found is None or found.weights is not target or query.is_new(table := found.table):
            return None
        posterior = is_unknown(table) and query.posterior_of(table)
        names, reusable = (
            (target.name, found.groups.name, found.seen.name),
            not any(map(query.is_new, found.prior.inputs)),
        )
        if posterior and is_collapsed(query.model):
            learned = {x: query.posterior_of(x).moment(x, "x")[None] for x in found.prior.parents if not x.complete}  # type: ignore[union-attr]
            argument = found.prior.factor.arguments[str(traits_of(found.prior).concentration)]
            prior = along(evaluate(argument, learned), argument.plates, target.plates)[0]
            from ...kernels.assignments.collapsed import padded

            return cls(*names, prior, padded(posterior.marginal(table).mean.T), reusable, True)
        logs = posterior.moment(table, "log") if posterior else special.log(table.numbers)
        if any(map(is_unknown, found.prior.inputs)) or not are_possible(logs):
            return None
        return cls(*names, known_distribution(found.prior, {}).concentration, logs, reusable)

    def fitted(self, query: Query, scored: bool = True) -> list[Any]:
        """The weights' belief; and, if `collapsed` and `scored`, each document's log probability."""
        nodes: list[Any] = [query.rebound[query.model[name]] for name in (self.name, self.groups, self.seen)]
        step: Any = fold_in if self.collapsed else fit_documents
        *found, settled = step(*nodes, self.prior, self.table, STILL, MAX_SWEEPS, *[scored] * self.collapsed)
        warn_unless(settled)
        return found

    def marginal(self, query: Query) -> Any:
        return self.fitted(query, scored=False)[0]
