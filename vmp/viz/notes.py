"""From a graph or a fit to its diagram, with the lines of text beside each node."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..errors import DataError, ModelError
from ..families.categorical import Bernoulli, Categorical
from ..families.gamma import Gamma
from ..families.wishart import Wishart
from ..fitting.fit import Fit
from ..graph.data.absent import is_absent
from ..graph.factor import VMP
from ..graph.factor_graph import FactorGraph
from ..graph.groups import DISCRETE, PREDICTIVE
from ..graph.plates import Plate
from ..options import require_count
from .bayes_nets import as_cards, is_bayes_net, without_table_plates
from .components import EMPTY, TELLING, held, scarce
from .diagram import Diagram, Node, box_submodels, copies, neighbourhood, plate_form, unrolled, without_indices
from .factor_notes import factor_notes, rules_by_factor
from .folding import folded
from .text import estimate, number, short, visible

_LISTED = 6  # estimates beside a node
_LARGEST = 2**24  # probabilities or coordinates
_MOST_CARDS, _MOST_TABLES = 1500, 250  # variables; a larger Bayesian network folds, as cards and as a factor graph
_CONDITIONED = "conditioned on"


def graph_of(subject: FactorGraph | Fit) -> FactorGraph:
    graph = subject.graph if isinstance(subject, Fit) else subject
    if not isinstance(graph, FactorGraph):
        raise ModelError(f"a picture is of a FactorGraph or a Fit, and was given {type(subject).__name__}.")
    return graph


def selected(graph: FactorGraph, unroll: bool, around: Any, radius: int) -> Diagram:
    """The plate form or the unrolled one, whole or `around` some nodes."""
    require_count("radius", radius)
    diagram = unrolled(graph) if unroll else plate_form(graph)
    if around is None:
        return diagram
    names = _names(around)
    elements = {name: node.source.name for name, node in diagram.nodes.items() if node.source.name in names}
    return neighbourhood(diagram, {*elements, *(set(names) - set(elements.values()))}, radius)


def _names(around: Any) -> list[Any]:
    nodes = [] if around is None else around if isinstance(around, list | tuple | set) else [around]
    return [getattr(node, "name", node) for node in nodes]


def annotated(
    subject: FactorGraph | Fit,
    unroll: bool,
    around: Any,
    radius: int,
    fold: bool,
    private: Collection[Plate] = (),
    *,
    factors: bool = True,
    names: bool = False,
    rules: bool = False,
) -> Diagram:
    """The numbers of a continuous variable on a `private` plate are left out: under little noise, they are the data."""
    graph, fit = graph_of(subject), subject if isinstance(subject, Fit) else None
    diagram = selected(graph, unroll, around, radius)
    chosen = rules_by_factor(subject, graph)
    box_submodels(diagram, graph)
    if unroll:
        diagram = without_indices(diagram)
    else:
        without_table_plates(diagram, graph)
        size = sum(node.kind == "variable" and node.source.is_discrete for node in diagram.nodes.values())
        wanted = (diagram.nodes[name] for name in _names(around))  # a factor or a table has no card
        factors = factors or names or rules or any(x.kind != "variable" or not x.source.is_discrete for x in wanted)
        is_net = is_bayes_net(graph) and not (fold and size > (_MOST_TABLES if factors else _MOST_CARDS))
        if is_net and not factors:
            return as_cards(diagram, graph, fit, chosen)
        diagram = folded(diagram) if fold and not is_net else diagram
    joints, apart = _joints(graph, unroll), _apart(subject, graph)
    gates = {gate for condition in graph.conditions.values() for gate, _ in condition}
    left_out = {} if fit is None else scarce(fit, TELLING if private else EMPTY)
    for node in diagram.nodes.values():
        if node.kind == "factor":
            node.notes += factor_notes(node, names, chosen.get(node.source.name, VMP if rules else None))
        if len(node.sources) > 1:
            last = "" if node.kind == "factor" else f", to {short(node.sources[-1].name, 20)}"
            node.notes.append(f"×{len(node.sources):,}{last}")
        elif 0 < node.seen < 1:
            node.notes.append(f"{number(100 - 100 * node.seen, 2)}% missing")
        if node.source.name in apart and node.seen < 1:
            node.notes.append(apart[node.source.name])
            node.conditioned = node.notes[-1] == _CONDITIONED
        elif node.source in joints:
            node.joint = True
            node.notes.append(joints[node.source])
        if node.source.name in gates:
            node.notes.append("chooses a submodel")
        hidden = node.kind == "variable" and is_private(node, private)
        if fit is not None and not node.seen and not hidden:
            node.notes += _posterior(fit, node, left_out)
    return diagram


def is_private(node: Node, private: Collection[Plate]) -> bool:
    return not isinstance(node.source.family, Categorical) and any(plate in private for plate in node.source.plates)


def _joints(graph: FactorGraph, unroll: bool) -> dict[Any, str]:
    """The note of each variable whose q is joint. Groups of one kind are numbered."""
    notes = {x: "joint q" if unroll else f"q joint along {short(x.plates[-1].name, 20)}" for x in graph.groups.chains}
    kinds = defaultdict(list)
    for group in graph.groups.joints:
        kinds["junction tree" if group.kind == DISCRETE else "joint q"].append(group.variables)
    for kind, groups in kinds.items():
        for count, joint in enumerate(groups, 1):
            names = ", ".join(visible(variable.name) for variable in joint)
            brief = f"{kind} {count}" if len(groups) > 1 else kind
            notes |= dict.fromkeys(joint, f"q({names})" if len(joint) > 1 and len(names) <= 20 else brief)
    return notes


def _apart(subject: FactorGraph | Fit, graph: FactorGraph) -> dict[str, str]:
    """By name, the note of each variable that the sweeps did not update."""
    notes = {x.name: "predicted" for x in graph.variables if graph.groups.kind_of(x) == PREDICTIVE}
    mixture = subject.mixture if isinstance(subject, Fit) else None
    return notes | dict.fromkeys(() if mixture is None else mixture.names, _CONDITIONED)


def summarised(fit: Fit, node: Node) -> list[Any]:
    """A node's latent variables, unless their beliefs are too large to build for a picture."""
    latent = [x for x in node.sources if node.kind == "variable" and x.name in fit]
    size = sum(math.prod(x.full_shape) * getattr(x.family, "states", 1) for x in latent)
    if size > _LARGEST or node.source.name in getattr(fit, "deferred", ()):
        return []
    return [x for x in latent if fit.graph.groups.kind_of(x) != PREDICTIVE or _can_predict(fit, x.name)]


def _can_predict(fit: Fit, name: str) -> bool:
    """A file without the data may lack what a predicted variable is read from."""
    try:
        return not any(map(is_absent, fit.graph.nodes.values())) or fit[name].mean is not None
    except DataError:
        return False


def _posterior(fit: Fit, node: Node, left_out: Mapping[Plate, np.ndarray]) -> list[str]:
    """`left_out` marks a mixture's empty components, which would show only their prior."""
    variables = summarised(fit, node)
    marginals = [fit[variable.name] for variable in variables]
    if not marginals:
        return []

    def gathered(quantity: str) -> list[np.ndarray]:
        return [np.asarray(getattr(marginal, quantity))[node.element or ()] for marginal in marginals]

    family = marginals[0].family
    if isinstance(family, Categorical) and all(marginal.family == family for marginal in marginals):
        probs = np.concatenate([array.reshape(-1, family.states) for array in gathered("probs")])
        weights = np.concatenate([np.ravel(copies(marginal.plates)[node.element or ()]) for marginal in marginals])
        return _shares(weights @ probs / weights.sum(), len(probs) > 1, node.source.categories) if weights.sum() else []
    means, sds = (np.concatenate([array.ravel() for array in gathered(quantity)]) for quantity in ("mean", "sd"))
    masks = [held(variable, left_out)[node.element or ()] for variable in variables]
    kept = np.concatenate([np.repeat(mask, x.size // max(mask.size, 1)) for mask, x in zip(masks, gathered("mean"))])
    if not kept.any():
        return ["not in use"] * bool(kept.size)
    empty = [left_out[plate] for plate in node.source.plates if plate in left_out and node.element is None]
    heading = [f"{(~mask).sum():,} of {mask.size:,} in use:" for mask in empty]
    if kept.sum() > _LISTED:
        return [*heading, f"means {_span(means[kept])}", f"sds {_span(sds[kept], 2)}"]
    return heading + _estimates(node, marginals, np.flatnonzero(kept), means[kept], sds[kept])


def _estimates(node: Node, marginals: list[Any], entries: np.ndarray, means: np.ndarray, sds: np.ndarray) -> list[str]:
    """A line for each of a few flat `entries`."""
    family = marginals[0].family
    lines = [estimate(mean, sd) for mean, sd in zip(means, sds)]
    if isinstance(family, Bernoulli):
        lines = [f"P(1) = {number(p, 2)}" for p in means]
    elif len(marginals) == 1 and isinstance(family, Gamma | Wishart) and not sds.max() < 5 * means.max():
        # Under so heavy a tail, the mean and sd say nothing of where it is.
        ends = (np.ravel(np.asarray(end)[node.element or ()])[entries] for end in marginals[0].interval(0.5))
        lines = [f"50% in {number(low, 2)} to {number(high, 2)}" for low, high in zip(*ends)]
    labels = _labels(node) if len(marginals) == 1 else []
    return [f"{labels[i]}: {line}" for i, line in zip(entries, lines)] if labels else lines


def _labels(node: Node) -> list[str]:
    """Of a node's flat entries, if any of its axes has names."""
    variable = node.source
    axes = [(plate.size, plate.labels) for plate in variable.plates if node.element is None]
    axes += [(size, variable.columns if len(variable.columns) == size else None) for size in variable.shape]
    if all(labels is None for _, labels in axes):
        return []
    names = [range(size) if labels is None else labels for size, labels in axes]
    return [", ".join(short(name, 16) for name in entry) for entry in itertools.product(*names)]


def _shares(shares: np.ndarray, many: bool, states: Plate | None) -> list[str]:
    largest = [state for state in np.argsort(-shares, kind="stable")[:4] if shares[state] >= 0.005]
    named = [(k if states is None else short(str(states.index[k]), 20), shares[k]) for k in largest]
    lines = [f"{share:.0%} in state {k}" if many else f"P({k}) = {number(share, 2)}" for k, share in named]
    return lines or [f"spread over {len(shares):,} states"]


def _span(values: np.ndarray, digits: int = 3) -> str:
    low, high = values.min(), values.max()
    if 0 < high - low < 0.01 * abs(high) and digits > 2:
        digits += min(int(np.log10(abs(high) / (high - low))), 9)
    return " to ".join(dict.fromkeys([number(low, digits), number(high, digits)]))
