"""The log predictive density of new elements."""

from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ...engine.pointwise import Share
from ...engine.rules.collapsed import is_collapsed
from ...errors import DataError, ModelError
from ...families.mixture import log_sum, settled_mean
from ...graph.expressions import Indexed, Opaque, PlateSum, Previous, referent
from ...graph.fields import learned_weights
from ...graph.groups import DISCRETE, GAUSSIAN, Group
from ...graph.nodes import Data, FactorNode, Variable
from ...graph.plates import Plate
from ...kernels.special import IMPOSSIBLE
from .classifier import Classifier, are_independent, summed_to
from .closed_form import log_predictive
from .documents import Documents
from .gates import lone_gate
from .local import evidence, with_priors
from .local_fit import LocalFit, local_fit
from .log_factors import LogFactors, masked
from .query import Batches, Query, parents_of
from .reweighting import draws_for, reweighted

_UNLIKELY = -100.0  # a log density under which later draws may be far larger than the first


def score(fit: Any, data: Any, over: Any, draws: int | None, seed: Any) -> Any:
    over = getattr(over, "name", over)
    if over is not None and not (isinstance(over, str) and isinstance(fit.graph.nodes.get(over), Plate)):
        raise ModelError(f"over must name a plate of the model, and is {over!r}.")
    query = Query(fit.graph, fit, data, draws, seed, over)
    classifier = query.cache.get((score, over))
    scores = classifier.run(query, classify=False)[1] if classifier else _scores(query, over)
    return np.where(scores > IMPOSSIBLE, scores, -np.inf)[()]


def _scores(query: Query, over: str | None) -> np.ndarray:
    if not (seen := evidence(query)):
        names = [variable.name for variable in query.model.variables if variable.observed is not None]
        remedy = f"Give it one of {names[:20]}." if names else "This model observes none: read fit.elbo instead."
        raise DataError(f"the new data holds no variable to score. {remedy}")
    nodes, unknown = with_priors(query, seen)
    query = query.suited_to(nodes)
    for node in nodes:
        tied = node.factor.undirected and any(x in unknown and x.is_discrete for x in node.variables)
        if tied or (node.factor.field() and learned_weights(query.model)):
            raise ModelError(f"{node.name!r} is undirected, so the density of new data lacks its normalising constant.")
    elements = _elements(query, seen, nodes, unknown, over)
    # A new variable that several elements share is drawn from its prior: each element is scored on its own.
    own = [variable for variable in unknown if elements.anchor(variable.plates) is not None or elements.plate is None]
    nodes = [node for node in nodes if node.out not in unknown or node.out in own]
    gate = lone_gate(nodes, own, beside=True)
    if own and gate is None:
        if shared := [variable.name for variable in unknown if variable not in own]:
            raise ModelError(f"elements of {over!r} share the new variable {shared[0]!r}. Score over a plate of that.")
        for weights in (x for x in own if x.plates == (elements.plate,) and is_collapsed(query.model)):
            if (documents := Documents.of(query, nodes, own, weights)) and documents.collapsed:
                return documents.fitted(query)[1]
        return _fitted(query, nodes, own, elements)
    if gate is not lone_gate(nodes, own) or (scores := _exact(query, nodes, gate, elements, over)) is None:
        scores = _sampled(query, nodes, gate, elements)
    return scores[0] if elements.plate is None else scores


class Elements:
    """The elements of `plate`, each with the rows that look it up. With no plate, everything is one element.

    Where an unknown chain runs along the plate, the elements are whole sequences.
    """

    def __init__(self, plate: Plate | None, nodes: list[FactorNode], unknown: list[Variable]) -> None:
        self.plate, self.size = plate, 1 if plate is None else plate.size
        self.of: dict[Plate, Any] = {} if plate is None else {plate: None}  # the element of each row
        self.chained = any(x.steps and x.out in unknown and x.plates[-1] is plate for x in nodes)
        if plate is not None and self.chained:
            self.size = len(plate.starts) - 1
            self.of[plate] = np.repeat(np.arange(self.size), np.diff(plate.starts))
        parts = [part for node in nodes for part in node.walk()]
        lookups = [(p, referent(i), x) for x in parts if isinstance(x, Indexed) for p, i in zip(x.used, x.children[1:])]
        self.linked = False  # whether some factor reads unknown variables of two elements
        for target in (reached := list(self.of)):
            self.linked |= any(isinstance(x, PlateSum) and x.over is target and _reads(x, unknown) for x in parts)
            for _, index, part in (x for x in lookups if x[0] is target and not isinstance(x[1], Previous)):
                agrees, owners = False, self.of[target]
                if isinstance(index, Data) and len(index.plates) == 1 and not index.shape:
                    rows = index.codes(target) if owners is None else owners[index.codes(target)]
                    if index.plates[0] not in self.of:
                        reached.append(index.plates[0])
                    agrees = np.array_equal(self.of.setdefault(index.plates[0], rows), rows)
                self.linked |= not agrees and _reads(part.children[0], unknown)

    def anchor(self, plates: tuple[Plate, ...]) -> Plate | None:
        """The one of some plates that tells which element an entry belongs to."""
        return next((plate for plate in self.of if plate in plates), None)

    def total(self, array: np.ndarray, plates: tuple[Plate, ...]) -> np.ndarray:
        """(samples, *plates) to (samples, elements). An element's own count plays no part."""
        if (anchor := self.anchor(plates)) is None:
            return summed_to(array, plates, ())[:, None]
        array = np.broadcast_to(summed_to(array, plates, (anchor,)), (len(array), anchor.size))
        if (rows := self.of[anchor]) is None:
            return array
        array = array if anchor.counts is None else np.where(anchor.counts > 0, array, 0.0) * anchor.counts
        flat = (self.size * np.arange(len(array))[:, None] + rows).ravel()
        return np.bincount(flat, array.ravel(), self.size * len(array)).reshape(len(array), self.size)


def _reads(expression: Any, variables: list[Variable]) -> bool:
    return any(part in variables for part in expression.walk())


def _elements(query: Query, seen: list[FactorNode], nodes: list[FactorNode], unknown: Any, over: Any) -> Elements:
    """By default, those of the outermost new plate that every scored entry belongs to."""
    present = dict.fromkeys(plate for node in nodes for plate in node.plates)
    new = [plate for plate in present if plate in query.rebound.new_plates.values()]
    if over is None and not new:
        return Elements(None, nodes, unknown)
    plates = [query.rebound[query.model[over]]] if over else new
    options = [Elements(plate, nodes, unknown) for plate in plates]
    fitting = [x for x in options if not x.linked and all(x.anchor(node.plates) is not None for node in seen)]
    if not fitting:
        raise ModelError(
            f"the new data does not fall into separate elements of {[x.name for x in plates]}: some factor lies "
            "outside the plate, or links two of its elements. Give over= another plate, or score the parts apart."
        )
    return max(fitting, key=lambda x: (sum(x.anchor(v.plates) is not None for v in unknown), len(x.of), not x.chained))


def _exact(query: Query, nodes: list[FactorNode], gate: Variable | None, elements: Elements, over: Any) -> Any:
    """From closed forms, where an element's entries are independent given its gate."""
    plates = () if elements.plate is None else (elements.plate,)
    if any(node.out is None for node in nodes) or not are_independent(query, nodes, plates, gate):
        return None
    parts, others = [], [node for node in nodes if gate not in node.variables]
    if gate is not None:
        if (classifier := Classifier.of(query, nodes, [gate])) is None:
            return None
        parts.append(elements.total(classifier.run(query, classify=False)[1][None], gate.plates))
        if classifier.reusable and not others and gate.plates == plates:
            query.cache[score, over] = classifier
    for node in others:
        if (logs := log_predictive(query, node)) is None:
            return None
        parts.append(elements.total(masked(logs[None], node), node.plates))
    return sum(parts[1:], parts[0])[0]


def _sampled(query: Query, nodes: list[FactorNode], gate: Any, elements: Elements) -> np.ndarray:
    batches = Batches(query, nodes, [x for x in parents_of(nodes) if x is not gate], tiled=True)
    log_factors = LogFactors(nodes, gate, elements)
    each = ((size, log_factors(draws)) for size, draws in batches)
    means = ((size, log_sum(logs) - np.log(len(logs))) for size, logs in each)
    size, first = next(means)
    if batches.settles and (first > _UNLIKELY).all():
        ratios = ((own, np.exp(np.minimum(logs - first, 300.0))) for own, logs in chain([(size, first)], means))
        return first + np.log(settled_mean(ratios, np.square, batches.settles))
    total = first + np.log(size)
    for size, logs in means:
        total = np.logaddexp(total, logs + np.log(size))
    return total - np.log(batches.count)


def _fitted(query: Query, nodes: list[FactorNode], own: list[Variable], elements: Elements) -> np.ndarray:
    """With each element's own variables fitted: its ELBO, or where they are few, an estimate that starts from them."""
    keeps = None if elements.plate is None else partial(_is_within, query, elements)
    with local_fit(query, nodes, keeps) as fitted, np.errstate(all="ignore"):
        bound = _bound(query, nodes, elements, fitted)
        if elements.plate is None or not (most := draws_for(query, nodes, own, elements.plate)):
            return bound
        return np.fmax(bound, reweighted(query.with_beliefs(fitted.posterior()), nodes, own, elements, most))


def _bound(query: Query, nodes: list[FactorNode], elements: Elements, fitted: LocalFit) -> np.ndarray:
    """Each element's ELBO, with all other variables held at q."""
    if elements.plate is None:
        return np.asarray(fitted.engine.log_evidence())
    opaque = [node for node in nodes if isinstance(node.log_density(), Opaque)]  # the engine has only their sums
    if elements.chained and elements.size == 1 and not opaque:  # one sequence's share is the whole
        return np.array([fitted.engine.log_evidence()])
    shares = fitted.shares(elements.anchor, [node.name for node in opaque])
    total = sum((_by_element(share, elements) for share in shares), np.zeros(elements.size))
    if opaque:
        log_factors = LogFactors(opaque, None, elements)
        for size, draws in (batches := Batches(query.with_beliefs(fitted.posterior()), opaque, parents_of(opaque))):
            total += log_factors(draws).mean(0) * (size / batches.count)
    return total


def _is_within(query: Query, elements: Elements, group: Group) -> bool:
    """Whether a group's q is apart for each element, so that each has an entropy; or was declared as a chain."""
    if group.kind == GAUSSIAN and all(variable.observed is None for variable in group.variables):
        return True  # no factor links two elements, so neither does its precision
    times = {x.plates[-1] for x in group.variables if any(node.steps for node in query.densities(x))}
    if group.kind == DISCRETE or any(plate in elements.of and plate not in times for plate in group.shared):
        return True
    if group.reason:
        return bool(times) and elements.chained and elements.size == 1
    return group.kind != GAUSSIAN or any(plate in elements.of for plate in group.shared)


def _by_element(share: Share, elements: Elements) -> np.ndarray:
    if elements.anchor(share.plates) is not None:
        return elements.total(share.values, share.plates).sum(0)
    time: Any = elements.anchor(share.spanned)
    starts, owners = time.starts[:-1], elements.of[time]
    if owners is None or (owners != owners[time.previous]).any() or len(starts) > len(share.values):
        raise ModelError(f"the q of {share.name!r} spans several elements. Score one sequence at a time.")
    return np.bincount(owners[starts], summed_to(share.values, share.plates, ()), elements.size)
