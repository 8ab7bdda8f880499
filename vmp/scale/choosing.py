"""Choosing q for data that comes in pieces: the groups that `infer` would choose, cut where the split needs that.

The choice is made once, and every piece keeps it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ..engine.checks import check_graph
from ..engine.choosing import choose_q
from ..engine.choosing.barren import barren_variables, left_out
from ..engine.rules.ep import ExpectationPropagation
from ..engine.rules.groups import GroupQuadrature, grouping_of
from ..engine.rules.kinds import RULES, choose_rules, declared_rule, require_vmp
from ..fitting.conditioning.choosing import conditionable
from ..graph.batching import Batching
from ..graph.data.partitions import Partitions
from ..graph.data.rebind import in_memory
from ..graph.factor import VMP, Distribution, traits_of
from ..graph.factor_graph import FactorGraph
from ..graph.groups import AUTO, CHAIN, FACTORIZED, GAUSSIAN, PREDICTIVE, Group, Groups
from ..graph.nodes import FactorNode, Variable, sizes
from .split import Split

Apart = Callable[[Variable], bool]
Rules = dict[str, tuple[str, str]]
_MOST_PAIRS = 2**12  # of looked-up elements, in a joint that lists each pair that any batch has multiplied
_FEW_ROWS, _FEW_EACH = 5000, 16  # in all, for EP to be better than VMP; and in a group, for quadrature to be
_SMALLER = "So sds may be smaller than those of a run on all the data at once"
_UNSKEWED = "; the data comes in pieces, which leaves out any skew of their marginals"
EP = ExpectationPropagation.name


class Plan(NamedTuple):
    """What a driver does after its run: whether it `responds` linearly, and what may be `conditioned` on.

    `responds` is None where only a later fit can tell, and say so.
    """

    responds: bool | None = False
    conditioned: Collection[str] = ()


def choose(
    split: Split,
    q: str,
    sample: FactorGraph | None = None,
    apart: Apart | None = None,
    predicts: bool = True,
    stores: Collection[str] = (),
    rule: str | None = None,
    plan: Callable[[Split], Plan] = lambda _: Plan(),
) -> None:
    """Sets the groups of `split.graph`, and of the `sample` that they are chosen on in place of all the data.

    With `apart`, no engine sees all the rows: the global variables for which it is true stay out of chosen groups, and
    so do those whose pairs would grow with the data. Without `predicts`, no variable is left to its predictive.
    The driver `stores` EP's messages for some factors, if `infer` would with this `rule`. `plan` is asked last.
    """
    graph = in_memory(split.graph if sample is None else sample)
    graph.groups = declared = graph.groups.declared()
    check_graph(graph)
    predicted = _predicted(graph) if q == AUTO and predicts else {}
    fitted = graph.without(predicted)
    fitted.rule = VMP  # so that no group counts on stored messages
    rules = _rules(choose_q(fitted, q, lambda: Batching(fitted, split.names)), split, stores, rule)
    groups = Groups(declared)
    if predicted:
        groups.add(Group(PREDICTIVE, tuple(predicted), reason="nothing that is observed depends on them"))
    for group in fitted.groups.deciding:
        if group.reason and group.kind != PREDICTIVE:
            for part in _parts(group, split, declared, apart):
                groups.add(part)
    for target in (split.graph, split.graph if sample is None else sample):
        target.q, target.groups = q, groups.mapped(lambda node: target.nodes.get(node.name))  # noqa: B023
    rules = (_left_out(fitted, split, plan(split)) if q == AUTO else {}) | rules
    for target in (split.graph, split.graph if sample is None else sample):
        target.rule, target.rules = None, rules


def chosen(split: Split, q: str, plan: Callable[[Split], Plan]) -> FactorGraph:
    """The split's graph, loaded and with the groups that `infer` would choose, for data that is one piece."""
    graph = in_memory(split.graph)
    check_graph(graph)
    graph.rule = VMP
    graph.rules = _rules(choose_q(graph, q, lambda: Batching(graph)), split, split.local)
    if q == AUTO:
        graph.rules = _left_out(graph, split := Split(graph, split.over), plan(split)) | graph.rules
    return graph


def _rules(batching: Batching, split: Split, stores: Collection[str], rule: str | None = None) -> Rules:
    """Each factor's rule, with a record of those that `infer` would give another."""
    (graph := batching.original).rule = rule
    choose_rules(batching)
    stores = {name for name, (own, _) in graph.rules.items() if own == EP and name in stores}
    require_vmp(graph, "this split of the data", stores)
    titles, rules = {kind.name: kind.title for kind in RULES} | {"ep": "EP", "bp": "BP"}, Rules()
    is_sample = graph[split.over.name].size < split.over.size
    for name, (own, why) in graph.rules.items():
        declared = declared_rule(graph[name], graph) is not None
        if own == VMP or declared or (name in stores and rule):
            rules[name] = own, why
        elif own != EP or not is_sample or split.elements <= _FEW_ROWS:  # else it is only the sample that has few
            pieces = VMP, f"{titles[own]} would store a message for each element, and the data comes in pieces"
            rules[name] = (own, why + _UNSKEWED) if name in stores else pieces
    return rules


def _left_out(graph: FactorGraph, split: Split, plan: Plan) -> Rules:
    """A record of what `infer` might do after its run, and this one cannot."""
    rules, rows = Rules(), [node for node in graph.factors if node.name in split.local]
    spreads = conditionable(graph)
    given = [x for x in spreads if x.name not in plan.conditioned]
    why = f"the data comes in pieces, which leaves out conditioning on {_listed(tuple(x.name for x in given))}"
    if plan.responds is not None:
        why += "; linear response stands in for it" if plan.responds else ", and linear response. " + _SMALLER
    rules |= {node.name: (VMP, why) for x in given for node in graph.densities(x)}
    cut = split.graph.groups
    latent = (x for x in split.graph.variables if x.observed is None and cut.kind_of(x) != PREDICTIVE)
    if not spreads and plan.responds is False and len({cut.of(x) or x for x in latent}) > 1:
        why = "the data comes in pieces, which leaves out linear response. " + _SMALLER
        rules |= {node.name: (VMP, why) for node in rows}
    for node in (x for x in rows if not GroupQuadrature.obstacle(x, graph) and not is_gaussian(x)):
        effect, whole = grouping_of(node, graph).effect, split.graph
        if math.prod(sizes(whole[node.name].plates)) < _FEW_EACH * math.prod(sizes(whole[effect.name].plates)):
            why = (
                f"the data comes in pieces, which leaves out {GroupQuadrature.title}. So their spread may be too small"
            )
            rules[node.name] = VMP, why
    return rules


def is_gaussian(node: FactorNode) -> bool:
    return isinstance(node.factor, Distribution) and node.out is not None and traits_of(node).gaussian


def _predicted(graph: FactorGraph) -> dict[Variable, None]:
    """The barren variables that would be so whatever gaps a piece has."""
    barren = dict.fromkeys(barren_variables(graph))
    for variable in reversed(list(barren)):
        children = (node.out for node in graph.factors_of(variable))
        if variable.observed is not None or any(child not in barren for child in children):
            del barren[variable]
    children = (x for x in barren for node in graph.densities(x) if not all(p.complete or p is x for p in node.parents))
    return left_out(list(barren), graph, set(children))


def _parts(group: Group, split: Split, declared: Groups, apart: Apart | None) -> Iterator[Group]:
    """A chosen group's global members and those on each local plate, with a record of any that are left alone."""
    if group.kind == FACTORIZED:
        yield group
        return
    units = dict.fromkeys(_unit(variable, declared) for variable in group.variables)
    alone = {x for x in units if any(_is_alone(variable, group, split, declared, apart) for variable in x)}
    alone |= _too_paired([x for x in units if x not in alone], group, split) if apart else set()
    homes: dict[object, list[Variable]] = defaultdict(list)
    for unit in units:
        homes[unit if unit in alone else tuple(x.name for x in unit[0].plates if x.name in split.names)] += unit
    named = len(units) == 1 and declared.kind_of(group.variables[0]) == group.kind  # g.joint asks for it
    if len(homes) == 1 and (named or not alone):
        yield group
        return
    why = f"a split over {split.over.name!r} keeps {{}} apart from the rest of {_listed(group.names)}"
    for home, members in homes.items():
        reason, own = why.format("them" if len(members) > 1 else "it"), declared.of(members[0])
        if home not in alone and (len(members) > len(_unit(members[0], declared)) or (group.across and not home)):
            yield replace(group, variables=tuple(members), reason=f"{group.reason}; {reason}")
        else:
            reason = reason if len(homes) > 1 else f"a split over {split.over.name!r} keeps its elements apart"
            yield replace(own, reason=reason) if own else Group(FACTORIZED, tuple(members), reason=reason)


def _unit(variable: Variable, declared: Groups) -> tuple[Variable, ...]:
    """The variables that the model itself keeps with one."""
    group = declared.of(variable)
    return group.variables if group and group.kind != FACTORIZED else (variable,)


def _is_alone(variable: Variable, group: Group, split: Split, declared: Groups, apart: Apart | None) -> bool:
    """A local belief is cut by rows, so it must be independent along its local plate.

    Gaps differ between pieces, and so do the elements that rows look up. Only global Gaussians allow for the latter.
    """
    looked_up = any(plate.name in split.looked_up for plate in variable.plates)
    if variable.observed is not None or (looked_up and (group.kind != GAUSSIAN or variable.name in split.local)):
        return True
    if variable.name not in split.local:
        return apart is not None and apart(variable)
    along = (*group.across, *variable.plates[-1:] * (declared.kind_of(variable) == CHAIN))
    return any(plate.name in split.names for plate in along)


def _too_paired(units: list[tuple[Variable, ...]], group: Group, split: Split) -> set[tuple[Variable, ...]]:
    """Of the global Gaussians that rows look up, those that must go for the pairs among the rest to be few."""
    looked_up = split.looked_up
    counts = {
        unit: sum(math.prod(sizes(x.plates)) for x in unit)
        for unit in units
        if unit[0].name not in split.local and any(plate.name in looked_up for x in unit for plate in x.plates)
    }
    crossed, kept, dropped = any(plate.name in looked_up for plate in group.across), 0, set()
    for unit in sorted(counts, key=counts.__getitem__):
        if counts[unit] * (kept + crossed * counts[unit]) > _MOST_PAIRS:
            dropped.add(unit)
        else:
            kept += counts[unit]
    return dropped


def pairing_rows(split: Split, most: int) -> np.ndarray | None:
    """A row for each element and pair of elements that the rows look up, which a joint is laid out from.

    None if that takes more than the `most` that a sample can hold.
    """
    if not split.looked_up:
        return np.zeros(0, np.intp)
    names = {plate.name for plate in split.groups}
    indices = {x.name: split.sources[x] for x, plate in split.indices if x in split.sources and plate.name in names}
    plain = all(split.graph[name].plates == (split.over,) and x.ndim == 1 for name, x in indices.items())
    if not (indices and plain and split.looked_up == names and split.plates == [split.over]) or split.chained:
        return None
    columns = [(name, 0) for name in indices]
    rows = Partitions(indices).covering(dict.fromkeys(combinations(columns, min(len(columns), 2)), math.inf))
    return rows if rows is not None and len(rows) <= most else None


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
