"""Where expectation propagation gives another answer than VMP, and where `q="auto"` takes it."""

from ...graph.expressions import Expression, PlateSum
from ...graph.factor_graph import FactorGraph
from ...graph.groups import GAUSSIAN
from ...graph.nodes import FactorNode, Variable
from ..choosing.barren import is_conjugate


def is_prior(node: FactorNode, predictors: tuple[Expression, ...]) -> bool:
    """Whether the factor is the density of one of the Gaussians in its own predictor."""
    return node.out is not None and node.out.observed is None and node.out in predictors[0].walk()


def _is_together(node: FactorNode, graph: FactorGraph) -> bool:
    """Whether q holds the Gaussians that the factor reads in one piece."""
    parts = node.walk()
    read = [x for x in (*parts, node.out) if isinstance(x, Variable) and not x.complete and x not in graph.dropped()]
    if len(read) == 1 and not any(isinstance(part, PlateSum) for part in parts):
        return True
    groups = {graph.groups.of(variable) for variable in read}
    return len(groups) == 1 and graph.groups.kind_of(read[0]) == GAUSSIAN


def differs(node: FactorNode, graph: FactorGraph) -> bool:
    return not (_is_together(node, graph) and is_conjugate(node, graph))


def advantage(node: FactorNode, graph: FactorGraph) -> str | None:
    return None
