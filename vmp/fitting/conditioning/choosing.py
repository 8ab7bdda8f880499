"""Which variables to condition on, from a converged fit: those about which its q is too sure."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...engine.choosing.couplings import Couplings
from ...errors import NumericalError
from ...families import Correlation, Gamma, Gaussian, Wishart
from ...families.categorical import Discrete
from ...graph.expressions import Expression
from ...graph.factor import traits_of
from ...graph.factor_graph import FactorGraph
from ...graph.groups import DISCRETE, FACTORIZED, GAUSSIAN
from ...graph.nodes import FactorNode, Variable
from ...graph.traits import PRECISION_POWERS
from ...graph.validate import unknowns_in
from ...posterior.beliefs import Posterior, entries
from ...posterior.conditioned.coordinates import Coordinates, coordinates_for
from ..engine import Engine
from ..stopping import entangled, work

SMALL = 30_000  # of `work`: a refit takes a few milliseconds at the most
FEW, MOST = 7, 40  # coordinates that a design can afford, and that a surface can
_BLOCK = 700  # what an update costs, however few its numbers
_MOST_STATES, _FEW_STATES = 128, 4  # of all the global discrete variables together; and that a large model can pay for
_VAGUE = (8000, SMALL), (0.04, 0.3)  # by the model's `work`, the sd of a log precision that is worth refits
_ERROR = 0.05  # of an sd, by which q may be off
_INFORMED = 0.75  # the share of q's information that is in the data, under which its sd is over 13% too small
_ROWS_EACH = 100  # for each coefficient of a log spread, over which q's errors are under a tenth of an sd
_POWERS = PRECISION_POWERS | {"scale": -2}
_NUDGE = 0.2  # of a coordinate
SPREADS = Gamma | Wishart | Correlation


class Chosen(NamedTuple):
    """A variable's `coordinates`, their values where the search `start`s, and a guess at their `scales`."""

    coordinates: Coordinates
    start: np.ndarray
    scales: np.ndarray
    reason: str


def laid_out(chosen: list[Chosen]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For all their coordinates (d,): the start, the scales and the longest steps."""
    longest = np.concatenate([np.full(len(x.start), x.coordinates.longest) for x in chosen])
    return np.concatenate([x.start for x in chosen]), np.concatenate([x.scales for x in chosen]), longest


def _free(engine: Engine, *kinds: str) -> Iterator[Variable]:
    """The latent variables that stand as the user wrote them, in no group but of these kinds."""
    return (x for x in engine.qfactor_of if _is_free(x, engine.graph, *kinds))


def _is_free(variable: Variable, graph: FactorGraph, *kinds: str) -> bool:
    """It lies on no plate, unless it is the spreads of some kinds of effect or of row."""
    if graph.nodes.get(variable.name) is not variable or variable.observed is not None or not entries(variable):
        return False
    loose = graph.groups.kind_of(variable) in (None, *kinds) and variable not in graph.groups.chains
    return loose and (not variable.plates or _spreads_effects(variable, graph))


def _members(engine: Engine, variable: Variable) -> list[Variable]:
    """As the user wrote them, if like ones were folded into it."""
    return engine.batching.members.get(variable, [variable])


def _unfolded(engine: Engine, arrays: dict[Variable, np.ndarray]) -> Iterator[tuple[Variable, Variable, np.ndarray]]:
    """Each variable, with each of its members and that one's part of its flat array."""
    for variable, array in arrays.items():
        members = _members(engine, variable)
        yield from ((variable, *pair) for pair in zip(members, array.reshape(len(members), -1)))


def _spreads_effects(variable: Variable, graph: FactorGraph) -> bool:
    if not isinstance(variable.family, Gamma) or entries(variable) > MOST:
        return False
    outs = [node.out for node in graph.factors_of(variable) if node.out is not variable]
    scales = all(x is not None and isinstance(x.family, Gaussian) for x in outs)
    return scales and all(plate.counts is None and not plate.is_time for plate in variable.plates)


def conditionable(graph: FactorGraph) -> list[Variable]:
    """The spreads, shapes and global choices that `infer` might condition on, by the graph's form alone."""
    latent = [x for x in graph.variables if x.observed is None and x not in graph.dropped()]
    has_gates = any(x.is_discrete and x.plates for x in latent)

    def is_apart(x: Variable) -> bool:
        own, others = graph.groups.of(x), (y for node in graph.factors_of(x) for y in node.variables if y is not x)
        return any(y.observed is None and (own is None or graph.groups.of(y) is not own) for y in others)

    def is_spread(x: Variable) -> bool:
        own = coordinates_for(x) if isinstance(x.family, SPREADS) and not has_gates else None
        return own is not None and own.size <= MOST

    return [
        x
        for x in latent
        if (not x.plates or _spreads_effects(x, graph)) and (x.is_discrete or is_spread(x)) and is_apart(x)
    ]


def global_choices(engine: Engine) -> list[Variable]:
    """The discrete variables on no plate that q keeps apart from a neighbour, if their states are few."""
    declared = engine.graph.groups.declared()
    # No junction tree can take in a continuous variable, or the copies of a counted plate's element.
    apart = {x.source for x in engine.qfactors if x.counts is not None or not x.discrete}

    def is_apart(variable: Variable) -> bool:
        """Stored messages hide a factor's other variables from what a q-factor has heard."""
        near = (engine.qfactor_of.get(x) for node in engine.folded.factors_of(variable) for x in node.variables)
        sources = () if engine.monotone else {x.source for x in near if x and x is not engine.qfactor_of[variable]}
        return not apart.isdisjoint({*engine.qfactor_of[variable].heard, *sources})

    found = [
        variable
        for variable in _free(engine, DISCRETE, FACTORIZED)
        if isinstance(variable.family, Discrete) and not declared.of(variable)
        if is_apart(variable)
    ]
    count = math.prod(x.family.states ** min(entries(x), 64) for x in found)  # type: ignore[attr-defined]
    # Each state is a whole fit, whose cost follows its size, its number of blocks, and any other gate's restarts.
    restarts = 8 if any(gate.plates for gate in engine.start.gates) else 1
    cost = restarts * max(work(engine), _BLOCK * len(engine.blocks)) if found else 1
    return found if count <= max(_FEW_STATES, min(_MOST_STATES, 10 * SMALL // cost)) else []


def log_spreads(graph: FactorGraph) -> dict[Expression, tuple[int, list[Variable]]]:
    """The rows' spreads that are functions of Gaussians: the power that gives a precision, and those Gaussians."""
    found = {}
    for node in (x for x in graph.factors if x.out is not None and x.out.observed is not None):
        for port, argument in ((k, x) for k, x in node.factor.arguments.items() if k in _POWERS):
            read = list(dict.fromkeys(unknowns_in(argument)))
            if read and all(isinstance(x.family, Gaussian) for x in read):
                found[argument] = _POWERS[port], read
    return found


def _vague_logs(engine: Engine) -> list[Variable]:
    """The Gaussians of the rows' log spreads, if there is room for them all and few rows inform each."""
    graph, found = engine.graph, log_spreads(engine.graph)
    logs = list(dict.fromkeys(x for _, read in found.values() for x in read))
    rows, size = sum(map(entries, found)), sum(map(entries, logs))
    plain = all(engine.folded.nodes.get(x.name) is x and x.observed is None for x in logs)
    if not (plain and 3 < size <= MOST - FEW and rows < _ROWS_EACH * size):
        return []
    ties = any(node.steps or node.factor.ties_elements for x in logs for node in graph.densities(x))
    return [] if ties or any(graph.groups.declared().of(x) for x in logs) else logs


def _multipliers(engine: Engine) -> list[Variable] | None:
    """The few Gaussians without which the others would be joint. None if there are no such few, as in PCA.

    Where q keeps Gaussians apart, a refit's evidence is biased and its sds are too small: linear response is better.
    """
    if not entangled(engine):
        return []
    if logs := _vague_logs(engine):
        return logs
    gaussians = [x for x in engine.qfactor_of if isinstance(x.family, Gaussian)]
    small = sorted((x for x in _free(engine, GAUSSIAN) if x in gaussians and entries(x) <= 3), key=entries)
    if not small:
        return None
    found: dict[Variable, None] = {}
    conflicts = [x for own in Couplings(engine.folded, gaussians).conflicts.values() for x in own]
    for conflict in sorted(conflicts, key=lambda x: -min(degree for _, degree in x)):
        left = [part for part in conflict if not part[0] <= set(found)]
        if sum(degree for _, degree in left) > 2:
            sides = sorted((part for part, _ in left), key=lambda part: sum(map(entries, part)))
            if not sides[0] <= set(small) or sum(map(entries, sides[-1])) <= sum(map(entries, sides[0])):
                return None
            found |= dict.fromkeys(x for x in small if x in sides[0])
    return list(found) if 0 < sum(map(entries, found)) <= 3 else None


def has_local_scale(node: FactorNode, scale: Variable) -> bool:
    """Whether a factor is the prior of three or more latent coordinates, each with its own entry of the scale."""
    out = node.out
    is_prior = out is not None and out.observed is None and isinstance(out.family, Gaussian) and not node.steps
    return is_prior and isinstance(scale.family, Gamma) and not scale.complete and entries(scale) == entries(out) > 2


def _is_local(engine: Engine, scale: Variable) -> bool:
    """Folded spreads may be as many as one effect's entries by chance. They are local only if it is folded too."""
    members, nodes = engine.batching.members, engine.folded.factors_of(scale)
    return any(has_local_scale(x, scale) and (scale not in members or x.out in members) for x in nodes)


def precision_power(variable: Variable, graph: FactorGraph) -> int:
    """That which turns a positive variable into the precision that it sets."""
    for node in graph.factors_of(variable):
        for port in (port for port, argument in node.factor.arguments.items() if variable in argument.walk()):
            if port in ("sd", "scale") or (node.out is not None and traits_of(node).spread == (port, "sd")):
                return -2
            if port == "variance":
                return -1
    return 1


def _is_sd(variable: Variable, graph: FactorGraph) -> bool:
    """Whether its log moves half as far as that of the precision that it sets."""
    return precision_power(variable, graph) == -2


def located(posterior: Posterior, variable: Variable, reason: str) -> Chosen:
    graph, marginal = posterior.batching.original, posterior.marginal(variable)
    coordinates = coordinates_for(variable, graph.densities(variable) if variable.name in graph else ())
    assert coordinates is not None
    mean, sd = (np.broadcast_to(x, coordinates.shape) for x in (marginal.mean, np.sqrt(marginal.var)))
    with np.errstate(all="ignore"):
        scales = sd / mean if coordinates.positive.any() else sd
    if variable.family.support.ndim:
        scales = np.full(
            coordinates.size, scales.max(initial=0.0, where=coordinates.positive | ~coordinates.positive.any())
        )
    if _is_sd(posterior.batching.place(variable).node, posterior.batching.graph):
        coordinates.longest *= 0.6
    return Chosen(coordinates, coordinates.of(mean[None])[0], np.nan_to_num(scales.ravel(), nan=1.0), reason)


def _informed(engine: Engine, spreads: dict[Variable, Chosen]) -> dict[Variable, np.ndarray]:
    """The share of q's information about each coordinate that is in the data, and not in q of its neighbours.

    It is one less the rate of EM (Dempster, Laird and Rubin, 1977): nudge, update the rest, and see what comes back.
    """
    before, updates = engine.state(), engine.updates
    try:
        for variable, x in spreads.items():
            qfactor = engine.qfactor_of[variable]
            engine.assign(qfactor, qfactor.near({variable: x.coordinates.values((x.start + _NUDGE)[None])[0]}))
        for block in sorted(engine.blocks, key=lambda block: block.anchor in spreads):
            engine.update(block)
        after = Posterior.of(engine)
        kept = {variable: (located(after, variable, "").start - x.start) / _NUDGE for variable, x in spreads.items()}
    except NumericalError:
        kept = {variable: np.zeros(len(x.start)) for variable, x in spreads.items()}
    finally:
        engine.restore(before)
        engine.updates = updates
    return {variable: np.clip(1 - share, 0.02, 1.0) for variable, share in kept.items()}


def has_one_optimum(engine: Engine) -> bool:
    """Whether a refit can be trusted to follow it, once any products are known; and its evidence is no estimate."""
    if any(node.factor.field() and not all(x.complete for x in node.variables) for node in engine.folded.factors):
        return False  # its weights cannot be observed, since its normalising constant would then be left out
    return not engine.elbo_se() and not any(isinstance(x.family, Discrete) for x in engine.qfactor_of)


def continuous_choices(engine: Engine) -> tuple[list[Chosen], list[Chosen]] | None:
    """The vague spreads and the Gaussians that multiply others; and then the spreads that q has about right.

    None for a model that has many optima whatever few variables are known.
    """
    if (multipliers := _multipliers(engine)) is None or (engine.start.has_many_optima and not multipliers):
        return None
    posterior, small = Posterior.of(engine), work(engine) <= SMALL
    if multipliers and not small:
        return None
    spreads = {
        variable: located(posterior, variable, "")
        for variable in engine.qfactor_of
        if isinstance(variable.family, SPREADS) and (own := coordinates_for(variable)) and own.size <= MOST
        if all(_is_free(x, engine.graph) for x in _members(engine, variable))
        if (qfactor := engine.qfactor_of[variable]).heard or engine.is_stepped(qfactor)
        if not _is_local(engine, variable)
    }
    chosen = [located(posterior, x, "it multiplies other Gaussians, which are joint given it") for x in multipliers]
    chosen = [x._replace(scales=1.5 * x.scales) for x in chosen]
    doubtful, accurate, narrow = [], [], set[str]()
    shares = _informed(engine, spreads) if spreads else {}
    for variable, member, informed in _unfolded(engine, shares):
        x = spreads[variable] if member is variable else located(posterior, member, "")
        logs = x.scales * (1 + _is_sd(variable, engine.folded))
        # A q that is not conjugate, or parts a matrix's correlations, may also have the wrong shape.
        rough = engine.is_stepped(engine.qfactor_of[variable]) or isinstance(variable.family, Correlation)
        width, error = (logs / informed).max(), max(1 / informed.min() - 1, rough * logs.max() ** 2 / 2)
        x = x._replace(scales=np.minimum(x.scales / np.sqrt(informed), 1.0))
        if width > np.interp(work(engine), *_VAGUE) and error > _ERROR:
            doubtful.append((width, x._replace(reason="the data leave it uncertain, and other variables depend on it")))
        else:
            accurate.append(x._replace(reason="the rest is then quicker to refit"))
            narrow |= {member.name} if informed.min() < _INFORMED and not small else set()
    if doubtful:  # a refit gets no linear response, which would otherwise have widened these
        doubtful += [(0.0, x._replace(reason="q is too sure of it")) for x in accurate if x.coordinates.name in narrow]
        accurate = [x for x in accurate if x.coordinates.name not in narrow]
    ranked = [x for _, x in sorted(doubtful, key=lambda pair: (pair[1].coordinates.size > 3, -pair[0]))]
    spare: list[Chosen] = []
    for candidates, taken in ((ranked, chosen), (accurate, spare)):
        is_many = taken is chosen or sum(len(x.start) for x in chosen) > FEW
        for x in _with_children(candidates, ranked + accurate, engine):
            if sum(len(y.start) for y in (*chosen, *spare, x)) <= (MOST if is_many else FEW if small else 3):
                taken.append(x)
    return chosen, spare


def _with_children(chosen: list[Chosen], known: list[Chosen], engine: Engine) -> list[Chosen]:
    """Less any whose q is exact once the others are known, such as the rate of a precision's prior."""
    names = {x.coordinates.name for x in known}

    def is_settled(name: str) -> bool:
        variable, graph = engine.graph[name], engine.graph
        children = [node for node in graph.factors_of(variable) if node.out is not variable]
        others = (x for node in graph.factors_of(variable) for x in node.variables if x is not variable)
        above = all(node.out is not None and node.out.name in names for node in children)
        alone = all(x.complete or x.name in names for x in others)
        return above and alone and not engine.is_stepped(engine.qfactor_of[engine.batching.place(variable).node])

    return [x for x in chosen if not is_settled(x.coordinates.name)]
