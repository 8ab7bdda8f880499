"""Barren variables: those with no observed descendant (Shachter, 1986).

They integrate to 1, so the best q leaves each with its own density given its parents, and no other answer changes.
"""

import math
from collections.abc import Hashable, Iterator

from ...families import Gaussian
from ...families.categorical import Discrete
from ...graph.expansion.expand import Expander
from ...graph.expansion.polynomial import Function
from ...graph.factor_graph import FactorGraph
from ...graph.groups import CHAIN, FACTORIZED, SCALED
from ...graph.nodes import FactorNode, Variable
from ..checks import parents_first
from ..rules.slots import is_asked

_SMALL = 2000  # coordinates of a Gaussian; a larger one is cheaper to predict than to join


def barren_variables(graph: FactorGraph) -> list[Variable]:
    """Parents first. A Gaussian that is joint with its precision already has its own density, and does not count."""
    needed = [x for x in graph.variables if x.observed is not None and (x.missing is None or not x.missing.all())]
    needed += [x for node in graph.factors if node.out is None for x in node.variables]
    needed += [x for x in graph.variables if not graph.densities(x)]
    needed += [x for group in graph.groups if group.kind == SCALED or callable(group.kind) for x in group.variables]
    found = set(needed)
    for variable in needed:  # which grows
        parents = dict.fromkeys(x for x in _latent_parents(variable, graph) if x not in found)
        found.update(parents)
        needed += parents
    return [] if len(found) == len(graph.variables) else [x for x in parents_first(graph) if x not in found]


def _latent_parents(variable: Variable, graph: FactorGraph) -> Iterator[Variable]:
    return (x for node in graph.densities(variable) for x in node.parents if x is not variable and not x.complete)


def left_out(barren: list[Variable], graph: FactorGraph, inexact: set[Variable]) -> dict[Variable, None]:
    """Those to predict. The rest stay: their q will be their prior, or they may be joined with all their parents."""
    out: dict[Variable, None] = {}
    conjugate: dict[Hashable, bool] = {}  # by form, so that a loop's factors are expanded once
    for variable in barren:
        parents = list(_latent_parents(variable, graph))
        if variable.observed is not None:  # wholly missing, so that it leaves the model anyway if it has no children
            stays = len(graph.factors_of(variable)) == 1 and all(x.observed is None for x in parents)
        else:
            sort = Discrete if isinstance(variable.family, Discrete) else Gaussian
            small = sort is Discrete or math.prod(variable.full_shape) <= _SMALL
            stays = not parents or (small and all(isinstance(x.family, sort) for x in (variable, *parents)))
            for node in graph.densities(variable) if stays else ():
                if node.form not in conjugate:
                    conjugate[node.form] = is_conjugate(node, graph)
                stays &= conjugate[node.form]
        if not stays or variable in inexact or any(parent in out for parent in parents):
            out[variable] = None
    return out


def is_conjugate(density: FactorNode, graph: FactorGraph) -> bool:
    dropped = () if density.out is None or density.out.missing is None else graph.dropped()
    terms = Expander(dropped, graph.groups.scales).factor(density, childless=False)
    return not any(isinstance(atom, Function) for term in terms for atom in term.unknowns)


def inexact_among(kept: list[Variable], graph: FactorGraph) -> set[Variable]:
    """Those whose q cannot be their density, because it is apart from a parent's."""
    inexact = set[Variable]()
    for variable in (variable for variable in kept if variable.observed is None):
        if any(is_asked(node, graph) for node in graph.densities(variable)):
            continue  # its messages allow for its parents
        group = graph.groups.of(variable)
        joins = group is not None and group.kind not in (CHAIN, FACTORIZED)
        if any(not joins or graph.groups.of(parent) is not group for parent in _latent_parents(variable, graph)):
            inexact.add(variable)
    return inexact
