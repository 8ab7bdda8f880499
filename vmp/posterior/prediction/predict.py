"""The distribution of a variable, for the fitted elements or for new ones.

Every question takes one route:

1. `Query` puts the model on the new data.
2. `conditioned` gives beliefs to the new elements' variables that the new observations bear on.
3. `predictive` returns the target's belief if it has one. Otherwise it integrates the target's parents out of its
   density: by `closed_form`, or else by averaging over draws.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from ...errors import ModelError
from ...families.base import with_ndim
from ...families.categorical import Discrete
from ...families.derived import Probabilities
from ...families.mixture import Mixture, Part
from ...families.spliced import ExactMarginals, Spliced, Taken
from ...graph.data.tables import by_column
from ...graph.gaps import KnownCovariance, marginals_of
from ...graph.nodes import FactorNode, Variable, sizes
from ...options import generator, require_count
from ..marginal import Marginal
from .closed_form import closed_form, gate_probs
from .conditional import Known, conditional
from .gates import gates_of
from .local import conditioned, evidence
from .query import Batches, Query, first_steps, parents_of, require_room


class Prediction(Marginal):
    """A predictive distribution for each plate element. Its samples are joint: the elements share the parameters."""

    def __init__(self, query: Query, target: Variable, distribution: Any) -> None:
        super().__init__(target.name, target.plates, distribution, query.model[target.name])
        self._query, self._target = query, target

    def sample(self, n: int = 1, seed: Any = None) -> np.ndarray:
        """(n, *plates, *value)."""
        require_count("n", n)
        require_room(n, [self._target])
        query, target, rng = self._query, self._target, generator(seed)
        if _has_own_belief(query, target) or (target.observed is None and not _is_latent_leaf(query, target)):
            return np.array(query.draw([target], n, rng)[target])
        kept = [target] if target.observed is not None and query.posterior_of(target) else []
        draws = query.draw(parents_of(query.densities(target), target) + kept, n, rng)
        again = query.simulate(target, draws, n, rng, keep_seen=False)
        return np.where(np.isnan(target.with_gaps), draws[target], again) if kept else again

    def _title(self) -> str:
        return f"predictive({self.name})"


class _Recalled(Prediction):
    """Of a latent variable whose new plates list fitted elements, which keep their posterior."""

    def __init__(self, query: Query, old: Variable) -> None:
        rebound, target, shape = query.rebound, query.rebound[old], list(sizes(old.plates))
        known: Any = rebound.known(old)
        self._old, self._known = (
            old,
            np.broadcast_to(with_ndim(known, len(shape + [*old.shape])), sizes(target.plates) + old.shape),
        )
        distribution = query.marginal(old).expanded(tuple(shape))
        for axis, plate in enumerate(old.plates):
            if plate in rebound.fitted:
                positions = np.maximum(rebound.fitted[plate], 0)
                distribution = Taken(old.family, distribution, tuple(shape), axis, positions)
                shape[axis] = len(positions)
        if not known.all():
            query = conditioned(query, target)
            unseen = predictive(query, target).expanded(tuple(shape))
            distribution = Spliced(old.family, self._known, distribution, unseen)
        super().__init__(query, target, distribution)

    def sample(self, n: int = 1, seed: Any = None) -> np.ndarray:
        """(n, *plates, *value)."""
        require_count("n", n)
        wanted = [self._old] if self._known.all() else [self._old, self._target]
        draws = self._query.draw(wanted, n, generator(seed))
        return np.where(
            self._known, self._query.rebound.take(self._old, draws[self._old], 1), draws.get(self._target, 0)
        )


def predict(fit: Any, name: Any, data: Any, draws: int | None, seed: Any) -> Prediction:
    query = Query(fit.graph, fit, data, draws, seed)
    target = query.variable(name)
    given = query.is_new(target) and target.complete and target.plates
    if given and any(target in node.parents for node in evidence(query) if node.out is not target):
        # Test labels that come along with their features must not give the answer away.
        plates = {plate.name: plate for plate in query.rebound.new_plates.values()}
        others = {key: values for key, values in (by_column(data) or {}).items() if key != target.name}
        query = Query(fit.graph, fit, others | plates, draws, seed)
        target = query.variable(name)
    if query.rebound.recalls(old := fit.graph[target.name]):
        return _Recalled(query, old)
    query = suited(conditioned(query, target), target)
    return Prediction(query, target, query.walled(target) or predictive(query, target))


def suited(query: Query, target: Variable) -> Query:
    """The query that suits the densities through which the target is predicted."""
    if _has_own_belief(query, target):
        return query

    def densities() -> Iterator[FactorNode]:
        yield from query.densities(target)
        for variable in query.ancestry(query.parents(target)):
            yield from () if query.has_belief(variable) else query.densities(variable)

    return query.suited_to(densities())


def predictive(query: Query, target: Variable) -> Any:
    """The target's distribution given the beliefs of a conditioned query."""
    own, is_state = query.marginal(target), isinstance(target.family, Discrete) and not target.shape
    if _has_own_belief(query, target):
        return own
    if not (densities := query.densities(target)):
        raise ModelError(f"{target.name!r} has no density, so there is nothing to predict it from.")
    if is_state and densities[0].steps and own is None and (probs := gate_probs(query, target)) is not None:
        return Probabilities(target.family, probs)
    distribution, *later = (_from_parents(query, node) for node in densities)
    if later:
        mask = np.broadcast_to(first_steps(densities), target.full_shape)
        distribution = Spliced(target.family, mask, distribution, *later)
    if own is not None and target.missing is not None:
        return Spliced(target.family, target.missing, own, distribution)
    return Probabilities(target.family, distribution.probs) if is_state else distribution


def _has_own_belief(query: Query, target: Variable) -> bool:
    """If not, it is predicted from its parents, as are the observed steps of a chain."""
    if not query.has_belief(target) or _is_latent_leaf(query, target):
        return False
    return target.observed is None or len(query.densities(target)) < 2


def _is_latent_leaf(query: Query, target: Variable) -> bool:
    """Nothing depends on it, so its q would only leave out the uncertainty of its parents."""
    densities = query.model.densities(query.model[target.name])
    return target.observed is None and any(map(query.model.is_childless, densities))


def _from_parents(query: Query, node: FactorNode) -> Any:
    """The distribution of a density's variable, with missing coordinates conditioned on the others of their vector."""
    out: Any = node.out
    partial = out.has_partial_values() and not query.posterior_of(out)
    # If the parents' beliefs already hold what was seen, only the noise is conditioned on it.
    if partial and query.has_learned_from(out) and isinstance(marginals := marginals_of(node), KnownCovariance):
        node, partial = replace(node, factor=marginals.given_seen(Known(out.numbers, out.plates), out.seen())), False
    distribution = closed_form(query, node)
    if partial:
        distribution, gaps = distribution or _sampled(query, node), out.with_gaps
        weighed = isinstance(distribution, Mixture) and (distribution.sampled or bool(gates_of(node)))
        return distribution.given_seen(gaps, reweigh=False) if weighed else distribution.given_seen(gaps)
    if distribution is not None:
        return distribution
    sampled = _sampled(query, node)
    marginals = closed_form(query, node, jointly=False) if out.shape else None
    return sampled if marginals is None else ExactMarginals(out.family, marginals, sampled)


def _sampled(query: Query, node: FactorNode) -> Mixture:
    """The average of a density over draws of its parents."""
    assert node.out is not None
    batches, plates = Batches(query, [node], parents_of([node])), sizes(node.plates)

    def parts() -> Iterator[Part]:
        for size, draws in batches:
            yield np.full((size, *(1,) * len(plates)), -np.log(batches.count)), conditional(node, draws)

    remembered = cache(lambda: list(parts()))
    return Mixture(node.out.family, plates, remembered if len(batches.sizes) <= 2 else parts, True, batches.settles)
