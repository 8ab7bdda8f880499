"""The distribution of a variable, for the fitted elements or for new ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...engine.core import IMPOSSIBLE
from ...errors import DataError, ModelError
from ...factors import MultivariateNormal, Normal
from ...families.categorical import Discrete, DiscreteBelief
from ...graph.arrays import at, first
from ...graph.nodes import FactorNode, Variable, sizes
from ...kernels import special
from ..marginal import Marginal
from .closed_form import closed_form, gate_of
from .conditional import conditional
from .densities import given_seen, log_density
from .gates import lone_gate, state_logs
from .laws import Combined, Mixture, Part, Spliced, log_sum, padded
from .local import LocalEngine, LocalGraph, evidence, with_priors
from .scene import Scene, parents_of, with_gaps


class Prediction(Marginal):
    """A predictive distribution for each plate element. Its samples are joint: the elements share the parameters."""

    def __init__(self, scene: Scene, target: Variable, law: Any) -> None:
        super().__init__(target.name, target.plates, law)
        self._scene, self._target = scene, target

    def sample(self, n: int = 1, seed: Any = None) -> np.ndarray:
        """(n, *plates, *value)."""
        scene, target, rng = self._scene, self._target, np.random.default_rng(seed)
        if _has_own_law(scene, target) or target.observed is None:
            return np.array(scene.draw([target], n, rng)[target])
        kept = [target] if scene.holder(target) else []
        draws = scene.draw(parents_of(scene.densities(target), target) + kept, n, rng)
        again = scene.simulate(target, draws, n, rng, keep_seen=False)
        return np.where(target.missing, draws[target], again) if kept else again  # type: ignore[arg-type]

    def _title(self) -> str:
        return f"predictive({self.name})"


def predict(fit: Any, name: Any, data: Any = None, draws: int | None = None, seed: Any = 0) -> Prediction:
    scene = new_scene(fit, data)
    target = scene.variable(name)
    if scene.is_new(target) and target.complete and target.plates and target in parents_of(_others(scene, target)):
        # Test labels that come along with their features must not give the answer away.
        plates = {plate.name: plate for plate in scene.rebound.new_plates.values()}
        scene = new_scene(fit, {key: data[key] for key in data.keys() if key != target.name} | plates)  # noqa: SIM118
        target = scene.variable(name)
    return Prediction(scene, target, predictive(scene, target, draws, seed))


def _others(scene: Scene, target: Variable) -> list[FactorNode]:
    return [node for node in evidence(scene) if node.out is not target]


def new_scene(fit: Any, data: Any, over: str | None = None) -> Scene:
    scene = Scene(fit.graph, fit, data, over)
    for old in scene.rebound.given:
        if isinstance(old, Variable) and old.observed is None and not old.plates:
            raise DataError(f"{old.name!r} was fitted, so new data cannot give it. To fix it, fit with it observed.")
    return scene


def predictive(scene: Scene, target: Variable, draws: int | None, seed: Any) -> Any:
    """The target's law given the evidence."""
    _infer_locals(scene, target)
    own = scene.law(target)
    if _has_own_law(scene, target):
        return own
    if not (densities := scene.densities(target)):
        raise ModelError(f"{target.name!r} has no density, so there is nothing to predict it from.")
    laws = [_from_parents(scene, node, draws, seed) for node in densities]
    law = laws[0]
    if (starts := densities[0].mask) is not None:
        mask = np.broadcast_to(padded(starts > 0, 1 + len(target.shape)), sizes(target.plates) + target.shape)
        law = Spliced(target.family, mask, *laws)
    if own is not None:
        return Spliced(target.family, target.missing, own, law)  # type: ignore[arg-type]
    if isinstance(target.family, Discrete) and not target.shape:
        return target.family.from_probs(law.probs)
    return law


def _has_own_law(scene: Scene, target: Variable) -> bool:
    """If not, it is predicted from its parents, as are the observed steps of a chain."""
    return scene.law(target) is not None and (target.observed is None or len(scene.densities(target)) < 2)


def _infer_locals(scene: Scene, target: Variable) -> None:
    """Gives laws to the new variables that the evidence bears on, if the target depends on any."""
    wanted = scene.ancestry([target, *scene.parents(target)] if target.observed is not None else [target])
    nodes, unknown = with_priors(scene, evidence(scene))
    exact = [x for x in wanted if x not in unknown and _is_exact_chain(scene, x)]
    if not exact and set(unknown).isdisjoint(wanted):
        return _reclassify(scene, target)
    if exact or not _classify(scene, nodes, unknown):
        engine = LocalEngine(LocalGraph.of(scene, nodes + [node for x in exact for node in scene.densities(x)]))
        engine.settle()
        engine.require_possible(engine.elbo())
        scene.local = engine.posterior()
    return None


def _classify(scene: Scene, nodes: list[FactorNode], unknown: list[Variable]) -> bool:
    """Gives the unknown variable its exact law, if it is a lone gate with closed forms."""
    if (gate := lone_gate(nodes, unknown)) is None or (logs := state_logs(scene, nodes, gate)) is None:
        return False
    if (impossible := ~(log_sum(logs, normalize=True) > IMPOSSIBLE)).any():
        raise DataError(f"the new data{at(first(impossible))} has probability zero in every state of {gate.name!r}.")
    scene.laws[gate] = _Classified(gate.family, np.moveaxis(logs, 0, -1))
    return True


def _reclassify(scene: Scene, target: Variable) -> None:
    """A fitted gate that is factorised from a vector's missing coordinates is too sure of one state."""
    if target.missing is None or not _is_partial(target) or scene.is_new(target) or target.name not in scene.fit:
        return
    for gate in (x for x in scene.parents(target) if isinstance(x.family, Discrete) and not x.complete):
        nodes = [scene.factor(node) for node in scene.model.factors_of(scene.model[gate.name])]
        if all(x.out is gate or (x.out is not None and x.out.observed is not None) for x in nodes):
            _classify(scene, nodes, [gate])


class _Classified(DiscreteBelief):
    """Probabilities, whose logs are taken only if they are read."""

    def __init__(self, family: Any, probs: np.ndarray) -> None:
        self.family, self.probs = family, probs

    @cached_property
    def log_probs(self) -> np.ndarray:  # type: ignore[override]
        return special.log(self.probs)

    def expanded(self, plates: Any) -> "_Classified":
        return self


def _is_exact_chain(scene: Scene, chain: Variable) -> bool:
    """A new chain with known parameters: its q, with no evidence, is its exact prior."""
    if not scene.is_new(chain) or chain.observed is not None or scene.model[chain.name] not in scene.model.chains:
        return False
    linear = all(isinstance(node.factor, Normal | MultivariateNormal) for node in scene.densities(chain))
    return (linear or isinstance(chain.family, Discrete)) and not scene.ancestry(scene.parents(chain))


def _from_parents(scene: Scene, node: FactorNode, draws: int | None, seed: Any) -> Any:
    """The law of a density's variable, with missing coordinates conditioned on the others of their vector."""
    out: Any = node.out
    gaps = with_gaps(out) if out.missing is not None and out.shape and not scene.holder(out) else None
    law = closed_form(scene, node)
    if law is not None:
        if gaps is None or not _is_partial(out):
            return law
        gated = isinstance(law, Mixture) and gate_of(node) is not None
        return law.given_seen(gaps, reweigh=False) if gated else given_seen(law, gaps)
    sampled = sampled_law(scene, node, draws, seed)
    if gaps is not None and _is_partial(out):
        return sampled.given_seen(gaps, reweigh=False)
    marginals = closed_form(scene, node, jointly=False) if out.shape else None
    return sampled if marginals is None else _ExactMarginals(out.family, marginals, sampled)


def _is_partial(variable: Any) -> bool:
    own = tuple(range(len(variable.plates), variable.missing.ndim))
    return bool((variable.missing.any(own) & ~variable.missing.all(own)).any())


def sampled_law(scene: Scene, node: FactorNode, count: int | None, seed: Any) -> Mixture:
    """The average of a density over draws of its parents."""
    assert node.out is not None
    batches, plates = scene.batches([node], parents_of([node]), count, seed), sizes(node.plates)

    def parts() -> Iterator[Part]:
        for size, draws in batches:
            yield np.full((size, *(1,) * len(plates)), -np.log(batches.count)), conditional(node, draws)

    kept: list[Part] = []

    def remembered() -> list[Part]:
        if not kept:
            kept.extend(parts())
        return kept

    return Mixture(node.out.family, plates, remembered if len(batches) <= 2 else parts, sampled=True)


@dataclass(eq=False)
class _ExactMarginals(Combined):
    """A vector whose coordinates have closed forms, though their joint law is `sampled`."""

    marginals: Any
    sampled: Any

    def combine(self, read: Any) -> np.ndarray:
        return read(self.marginals)

    @property
    def cov(self) -> np.ndarray:
        return self.sampled.cov

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        return log_density(self.sampled, values)
