"""LDA's per-document step (Blei, Ng and Jordan, 2003), for a local fit of that shape.

It makes the engine's own updates, with each document taking only as many as it needs.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ...families import Categorical, Dirichlet
from ...graph.expressions import Indexed
from ...graph.factor import traits_of
from ...graph.nodes import Data, FactorNode, Variable
from ...kernels import special


class Admixture(NamedTuple):
    """Each row belongs to one of the `groups`, chooses its `gate` by that group's Dirichlet `weights`, and then shows
    the category `seen`, by the gate's row of `table`. `prior` is the density of the weights.
    """

    weights: Variable
    gate: Variable
    groups: Data
    seen: Variable
    table: Any
    prior: FactorNode

    @classmethod
    def among(cls, nodes: Collection[FactorNode], free: Collection[Variable]) -> "Admixture | None":
        """If the variables to fit are just such weights and such a gate, and `nodes` are all their factors."""
        if len(nodes) != 3 or len(free) != 2 or any(x.observed is not None or len(x.plates) != 1 for x in free):
            return None
        densities = {node.out: node for node in nodes if node.out is not None and not node.steps}
        weights, gate = sorted(free, key=lambda variable: not isinstance(variable.family, Dirichlet))
        if len(densities) != 3 or not (isinstance(weights.family, Dirichlet) and {weights, gate} < set(densities)):
            return None
        prior, chosen = densities.pop(weights), densities.pop(gate)
        ((seen, shown),) = densities.items()
        (source, groups), (table, choice) = _looked_up(chosen), _looked_up(shown)
        if not (source is weights and choice is gate and isinstance(groups, Data) and seen.complete):
            return None
        apart = table is not weights and gate not in prior.parents and traits_of(prior).exponential
        return cls(weights, gate, groups, seen, table, prior) if apart and groups.plates == seen.plates else None


def fit_documents(
    weights: Variable, groups: Data, seen: Variable, prior: np.ndarray, logs: np.ndarray, tol: float, max_sweeps: int
) -> tuple[Any, bool]:
    """The weights' belief, and whether it settled, from their prior concentrations and the table's expected logs."""
    from ...kernels.assignments.admixture import fit_groups

    documents, counts = groups.codes(weights.plates[0]), seen.plates[0].counts
    prior = np.broadcast_to(prior, weights.full_shape)
    counts = np.ones(len(documents)) if counts is None else counts
    fitted, settled = fit_groups(prior, logs.T, seen.codes(0), documents, counts, tol, max_sweeps)
    return weights.family.belief({"log": fitted}), settled


def fold_in(
    weights: Variable, groups: Data, seen: Variable, prior: np.ndarray, topics: np.ndarray, *options: Any
) -> tuple[Any, np.ndarray, bool]:
    """As `fit_documents`, by the collapsed rule, and with the documents' scores. See `collapsed.fit_documents`."""
    from ...kernels.assignments import collapsed

    documents, counts, size = groups.codes(weights.plates[0]), seen.plates[0].counts, weights.plates[0].size
    order = np.argsort(documents * np.int64(len(topics)) + seen.codes(0), kind="stable")  # whatever the columns' order
    counts = np.ones(len(documents)) if counts is None else counts
    corpus = collapsed.Corpus.of(documents[order], seen.codes(0)[order], counts[order], size)
    prior = np.broadcast_to(prior, (size, *weights.shape))
    fitted, scores, settled = collapsed.fit_documents(corpus, prior, topics, *options)
    return weights.family.belief({"log": fitted}), scores, settled


def are_possible(logs: np.ndarray) -> bool:
    """Whether each category has some state that shows it. If not, the general updates say which data is impossible."""
    return bool(logs.max(0).min() > special.IMPOSSIBLE)


def _looked_up(node: Any) -> tuple[Any, Any]:
    """The node `v` and the index `i` of `Categorical(v[i])`, where `v` lies on one plate."""
    port = traits_of(node).mean if isinstance(node.out.family, Categorical) else None
    match node.factor.arguments.get(port):
        case Indexed(children=(Data() | Variable() as source, index)) if len(source.plates) == 1 and source.shape:
            return source, index
    return None, None
