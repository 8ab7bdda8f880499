"""Where expectation propagation gives another answer than VMP, and where `q="auto"` takes it.

With 3 rows for each coefficient of a binary, count or censored regression, VMP's sds are up to a third too small and
EP's half as far off. From 30 rows on they agree, and VMP has a rising bound. `tests/benchmarks/bench_propagation.py`
measures this.
"""

import math
from typing import Any

import numpy as np

from ...families import Gaussian
from ...families.categorical import Discrete
from ...graph.expressions import PlateSum
from ...graph.factor import traits_of
from ...graph.factor_graph import FactorGraph
from ...graph.groups import GAUSSIAN
from ...graph.nodes import FactorNode, Variable
from ..choosing.barren import is_conjugate

_EVENTS = 10  # for each coefficient, from which VMP is as good
_MOST_ROWS = 5000
_MOST_OTHERS = 8  # latent coordinates that are not Gaussian; many precisions need the jumps that only an ELBO can judge


def _gaussians(node: FactorNode, graph: FactorGraph) -> list[Variable]:
    """Each reference to a latent one."""
    read = (x for x in (*node.walk(), node.out) if isinstance(x, Variable) and isinstance(x.family, Gaussian))
    return [x for x in read if not x.complete and (x.observed is None or x not in graph.dropped())]


def _is_together(node: FactorNode, graph: FactorGraph) -> bool:
    """Whether q holds the Gaussians that the factor reads in one piece."""
    read = _gaussians(node, graph)
    if len(read) < 2 and not any(isinstance(part, PlateSum) for part in node.walk()):
        return True
    if node.steps and len(set(read)) == 1:
        return read[0] in graph.groups.chains
    return len(set(map(graph.groups.of, read))) == 1 and graph.groups.kind_of(read[0]) == GAUSSIAN


def differs(node: FactorNode, graph: FactorGraph) -> bool:
    return not (_is_together(node, graph) and is_conjugate(node, graph))


def _size(variable: Variable) -> int:
    return math.prod(variable.full_shape)


def _events(out: Variable) -> float:
    """The rows that differ from the commonest value: the rarer class, the counts over zero, those not censored."""
    weights: Any = 1.0 if out.missing is None else ~out.missing
    for axis, plate in enumerate(out.plates):
        if plate.counts is not None:
            weights = weights * plate.counts.reshape(-1, *(1,) * (out.numbers.ndim - axis - 1))
    if not np.ndim(weights):  # a plain sort is several times quicker
        return float(out.numbers.size - np.unique(out.numbers, return_counts=True)[1].max())
    values = np.unique(out.numbers.ravel(), return_inverse=True)[1]
    totals = np.bincount(values, np.broadcast_to(weights, out.numbers.shape).ravel(), 1)
    return float(totals.sum() - totals.max())


def advantage(node: FactorNode, graph: FactorGraph) -> str | None:
    """For a small model with one optimum, and a likelihood that is log-concave, so that EP is sure-footed."""
    out: Any = node.out
    if out is None or out.observed is None or not 0 < _size(out) <= _MOST_ROWS:
        return None
    if not (read := set(_gaussians(node, graph))) or traits_of(node).gaussian or not all(map(graph.densities, read)):
        return None
    dropped = graph.dropped()
    others = [x for x in graph.variables if not (x.complete or x in dropped or isinstance(x.family, Gaussian))]
    if sum(map(_size, others)) > _MOST_OTHERS or any(isinstance(x.family, Discrete) for x in others):
        return None
    if _events(out) >= _EVENTS * sum(map(_size, read)):
        return None
    if not (node.factor.threshold(out, **node.factor.arguments) or traits_of(node).exponential):
        return None
    if not all(_is_together(other, graph) for variable in read for other in graph.factors_of(variable)):
        return None
    if any(x in others for variable in read for density in graph.densities(variable) for x in density.parents):
        return None  # VMP learns a spread in a fifth of the sweeps, and conditioning asks again once that is known
    return "few rows inform each coefficient"
