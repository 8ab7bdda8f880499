"""Which message rule a factor gets. A new rule is one line of `RULES`."""

from collections.abc import Collection

from ...errors import ModelError
from ...graph.batching import Batching
from ...graph.factor import VMP, require_rule
from ...graph.factor_graph import FactorGraph
from ...graph.groups import AUTO
from ...graph.nodes import FactorNode
from .base import StoredMessages
from .bp import BeliefPropagation
from .collapsed import CollapsedTopics
from .ep import ExpectationPropagation
from .groups import GroupQuadrature
from .normalizer import LaplaceNormalizer
from .ridges import Ridges
from .scales import LocalScales

Rules = dict[FactorNode, type[StoredMessages]]

# Of those that can serve a factor, the first is taken.
RULES: list[type[StoredMessages]] = [
    LaplaceNormalizer,
    ExpectationPropagation,
    BeliefPropagation,
    GroupQuadrature,
    LocalScales,
    CollapsedTopics,
    Ridges,
]


def choose_rules(batching: Batching) -> None:
    """Records in a graph's `rules` each factor that is to store its messages or is denied that, and why."""
    original, graph, chosen = batching.original, batching.graph, dict[str, tuple[str, str]]()
    require_rule(original.rule)
    for node in graph.factors:
        if choice := _choice(node, graph, original.rule, original.q):
            chosen |= {member.name: choice for member in batching.members.get(node, [node])}
    original.rules = graph.rules = chosen


def _choice(node: FactorNode, graph: FactorGraph, asked: str | None, q: str) -> tuple[str, str] | None:
    """A factor's own rule holds, then the run's, and then that of `q`."""
    if (declared := declared_rule(node, graph)) not in (None, VMP):
        kind = _serving(node, graph, declared)
        return kind.name, kind.needed if node.factor.needs_ep() else "the model declares it"
    if VMP in (declared, asked):
        return None
    preferred = None if asked or node.out is None else node.factor.prefers_ep(node.out)
    if preferred and not ExpectationPropagation.obstacle(node, graph):
        return ExpectationPropagation.name, preferred
    for kind in RULES:
        if asked in kind.options and kind.obstacle(node, graph) is None and kind.differs(node, graph):
            return kind.name, f'rule="{asked}" asks for it'
        if not asked and q == AUTO and (reason := kind.advantage(node, graph)) and not kind.obstacle(node, graph):
            return kind.name, reason
    wanted = (kind for kind in RULES if asked in kind.options or (not asked and q == AUTO))
    return next(((VMP, why) for kind in wanted if (why := kind.passed_over(node, graph))), None)


def declared_rule(node: FactorNode, graph: FactorGraph) -> str | None:
    """The rule that a factor was given, or cannot do without. One that reads nothing latent passes no message."""
    rule = node.factor.message_rule or ("ep" if node.factor.needs_ep() else None)
    if rule is None or rule == VMP:
        return rule
    return VMP if all(x.complete or (x is node.out and x in graph.dropped()) for x in node.variables) else rule


def rules_of(batching: Batching) -> Rules:
    """The rule of each factor of the folded graph that stores its messages."""
    graph, chosen, rules = batching.graph, batching.original.rules, {}
    for node in graph.factors:
        if (declared := declared_rule(node, graph)) is not None:
            if declared != VMP:
                rules[node] = _serving(node, graph, declared)
        elif chosen and (choice := chosen.get(batching.members.get(node, [node])[0].name)) and choice[0] != VMP:
            kind = next(kind for kind in RULES if kind.name == choice[0])
            if not kind.obstacle(node, graph):
                rules[node] = kind
    return rules


def _serving(node: FactorNode, graph: FactorGraph, rule: str | None) -> type[StoredMessages]:
    obstacles = {kind: kind.obstacle(node, graph) for kind in RULES if rule in kind.options}
    for kind in (kind for kind, obstacle in obstacles.items() if obstacle is None):
        return kind
    because = "; ".join(f"{kind.title} cannot serve it, because {why}" for kind, why in obstacles.items() if why)
    raise ModelError(f"{node.name!r}: {because}. {node.factor.needs_ep() or 'Leave out rule=, and it takes VMP.'}")


def require_vmp(graph: FactorGraph, driver: str, but: Collection[str] = ()) -> None:
    """For a driver that keeps no messages `but` some factors'. A rule that was only chosen falls back to VMP."""
    for node in (x for x in graph.factors if x.name not in but and declared_rule(x, graph) not in (None, VMP)):
        remedy = node.factor.needs_ep() or "Leave out rule=, if you gave it, and it takes VMP."
        raise ModelError(
            f"{node.name!r} stores a message for each of its elements, which {driver} cannot keep. "
            f"{remedy} Or fit all the data at once, with vmp.infer."
        )
