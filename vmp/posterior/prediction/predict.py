"""The distribution of a variable, for the fitted elements or for new ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ...errors import ModelError
from ...factors import MultivariateNormal, Normal
from ...families.categorical import Discrete
from ...graph.nodes import FactorNode, Variable, sizes
from ...options import generator, require_count
from ..beliefs import Posterior
from ..densities import given_seen, log_density
from ..marginal import Marginal
from .closed_form import closed_form, gate_of, gate_probs, is_gate
from .conditional import conditional
from .laws import Combined, Mixture, Part, Probabilities, Spliced
from .local import Admixture, Classifier, LocalEngine, LocalGraph, evidence, with_priors
from .scene import Batches, Scene, first_steps, parents_of, require_room


class Prediction(Marginal):
    """A predictive distribution for each plate element. Its samples are joint: the elements share the parameters."""

    def __init__(self, scene: Scene, target: Variable, law: Any) -> None:
        super().__init__(target.name, target.plates, law, scene.model[target.name])
        self._scene, self._target = scene, target

    def sample(self, n: int = 1, seed: Any = None) -> np.ndarray:
        """(n, *plates, *value)."""
        require_count("n", n)
        require_room(n, [self._target])
        scene, target, rng = self._scene, self._target, generator(seed)
        if _has_own_law(scene, target) or (target.observed is None and not _is_latent_leaf(scene, target)):
            return np.array(scene.draw([target], n, rng)[target])
        kept = [target] if target.observed is not None and scene.holder(target) else []
        draws = scene.draw(parents_of(scene.densities(target), target) + kept, n, rng)
        again = scene.simulate(target, draws, n, rng, keep_seen=False)
        return np.where(np.isnan(target.with_gaps), draws[target], again) if kept else again

    def _title(self) -> str:
        return f"predictive({self.name})"


def predict(fit: Any, name: Any, data: Any, draws: int | None, seed: Any) -> Prediction:
    scene = Scene(fit.graph, fit, data, draws, seed)
    target = scene.variable(name)
    given = scene.is_new(target) and target.complete and target.plates
    if given and any(target in node.parents for node in evidence(scene) if node.out is not target):
        # Test labels that come along with their features must not give the answer away.
        plates = {plate.name: plate for plate in scene.rebound.new_plates.values()}
        others = {key: values for key, values in dict(data).items() if key != target.name}
        scene = Scene(fit.graph, fit, others | plates, draws, seed)
        target = scene.variable(name)
    return Prediction(scene, target, predictive(scene, target))


def predictive(scene: Scene, target: Variable) -> Any:
    """The target's law given the evidence."""
    _infer_locals(scene, target)
    own, is_state = scene.law(target), isinstance(target.family, Discrete) and not target.shape
    if _has_own_law(scene, target):
        return own
    if not (densities := scene.densities(target)):
        raise ModelError(f"{target.name!r} has no density, so there is nothing to predict it from.")
    if is_state and densities[0].steps and own is None and (probs := gate_probs(scene, target)) is not None:
        return Probabilities(target.family, probs)
    law, *later = (_from_parents(scene, node) for node in densities)
    if later:
        mask = np.broadcast_to(first_steps(densities), sizes(target.plates) + target.shape)
        law = Spliced(target.family, mask, law, *later)
    if own is not None and target.missing is not None:
        return Spliced(target.family, target.missing, own, law)
    return Probabilities(target.family, law.probs) if is_state else law


def _has_own_law(scene: Scene, target: Variable) -> bool:
    """If not, it is predicted from its parents, as are the observed steps of a chain."""
    if scene.law(target) is None or _is_latent_leaf(scene, target):
        return False
    return target.observed is None or len(scene.densities(target)) < 2


def _is_latent_leaf(scene: Scene, target: Variable) -> bool:
    """Nothing depends on it, so its q would only leave out the uncertainty of its parents."""
    densities = scene.model.densities(scene.model[target.name])
    return target.observed is None and any(map(scene.model.is_childless, densities))


def _infer_locals(scene: Scene, target: Variable) -> None:
    """Gives laws to the new variables that the evidence bears on, if the target depends on any."""
    if quick := scene.kept.get(target.name):
        scene.laws[target] = quick.law(scene)
        return
    wanted = scene.ancestry([target, *scene.parents(target)] if target.observed is not None else [target])
    nodes, unknown = with_priors(scene, evidence(scene))
    if exact := [x for x in wanted if x not in unknown and _is_exact_chain(scene, x)]:
        nodes += [node for chain in exact for node in scene.densities(chain)]
    elif set(unknown).isdisjoint(wanted):
        _reclassify(scene, target)
        return
    else:
        quick = Classifier.of(scene, nodes, unknown) or Admixture.of(scene, nodes, unknown)
    if quick and (isinstance(quick, Classifier) or quick.name == target.name):
        scene.laws[scene.variable(quick.name)] = quick.law(scene)
        if quick.lasting:
            scene.kept[quick.name] = quick
    else:
        engine = LocalEngine(LocalGraph.of(scene, nodes))
        engine.settle(scene)
        engine.require_possible(engine.elbo())
        scene.local = Posterior.of(engine)


def _reclassify(scene: Scene, target: Variable) -> None:
    """A fitted gate that is factorised from a vector's missing coordinates is too sure of one state."""
    if target.missing is None or not _is_partial(target) or scene.is_new(target) or target.name not in scene.fit:
        return
    for gate in filter(is_gate, scene.parents(target)):
        nodes = [scene.factor(node) for node in scene.model.factors_of(scene.model[gate.name])]
        only_seen = all(x.out is gate or (x.out is not None and x.out.observed is not None) for x in nodes)
        if only_seen and (classifier := Classifier.of(scene, nodes, [gate])):
            scene.laws[gate] = classifier.law(scene)


def _is_exact_chain(scene: Scene, chain: Variable) -> bool:
    """A new chain with known parameters: its q, with no evidence, is its exact prior."""
    if (
        not scene.is_new(chain)
        or chain.observed is not None
        or scene.model[chain.name] not in scene.model.groups.chains
    ):
        return False
    linear = all(isinstance(node.factor, Normal | MultivariateNormal) for node in scene.densities(chain))
    return (linear or isinstance(chain.family, Discrete)) and not scene.ancestry(scene.parents(chain))


def _from_parents(scene: Scene, node: FactorNode) -> Any:
    """The law of a density's variable, with missing coordinates conditioned on the others of their vector."""
    out: Any = node.out
    partial = out.missing is not None and _is_partial(out) and not scene.holder(out)
    law = closed_form(scene, node)
    if partial:
        law, gaps = law or _sampled(scene, node), out.with_gaps
        weighed = isinstance(law, Mixture) and (law.sampled or gate_of(node) is not None)
        return law.given_seen(gaps, reweigh=False) if weighed else given_seen(law, gaps)
    if law is not None:
        return law
    sampled = _sampled(scene, node)
    marginals = closed_form(scene, node, jointly=False) if out.shape else None
    return sampled if marginals is None else _ExactMarginals(out.family, marginals, sampled)


def _is_partial(variable: Any) -> bool:
    own = tuple(range(len(variable.plates), variable.missing.ndim))
    return bool((variable.missing.any(own) & ~variable.missing.all(own)).any())


def _sampled(scene: Scene, node: FactorNode) -> Mixture:
    """The average of a density over draws of its parents."""
    assert node.out is not None
    batches, plates = Batches(scene, [node], parents_of([node])), sizes(node.plates)

    def parts() -> Iterator[Part]:
        for size, draws in batches:
            yield np.full((size, *(1,) * len(plates)), -np.log(batches.count)), conditional(node, draws)

    remembered = cache(lambda: list(parts()))
    return Mixture(node.out.family, plates, remembered if len(batches.sizes) <= 2 else parts, sampled=True)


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
