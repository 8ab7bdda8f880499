"""Recognising a graph that is one topic model, and giving a ready-made one concentrations to learn."""

from typing import Any, NamedTuple

import numpy as np

from ... import factors
from ...families import Categorical, Dirichlet, Gamma
from ...graph.evaluate import along, evaluate
from ...graph.expressions import Indexed, Pick, Previous, referent
from ...graph.factor import VMP, traits_of
from ...graph.factor_graph import FactorGraph
from ...graph.groups import AUTO, PREDICTIVE
from ...graph.nodes import Data, FactorNode, Variable, sizes
from ...kernels import device

_LEAST = 1e-6  # a smaller concentration is lost in the rounding of counts less a token's share
_PRIOR = 0.5, 2.0  # the shape and rate of a learned concentration's Gamma


class DirichletRows(NamedTuple):
    """A Dirichlet `variable` on one plate. The concentration of its `prior` is known, or known times `learned`."""

    variable: Variable
    prior: FactorNode
    learned: Variable | None

    @classmethod
    def of(cls, variable: Any, graph: FactorGraph) -> "DirichletRows | None":
        if not isinstance(variable, Variable) or variable.observed is not None or len(variable.plates) != 1:
            return None
        if variable.plates[0].counts is not None:
            return None
        densities = graph.densities(variable)
        if len(densities) != 1 or traits_of(densities[0]).concentration is None:
            return None
        side = cls(variable, densities[0], next((x for x in densities[0].parents if not x.complete), None))
        if (key := ("collapses", side.prior)) not in graph.compiled:
            graph.compiled[key] = side._is_proportional(graph) if side.learns else side.concentration().min() >= _LEAST
        return side if graph.compiled[key] else None

    @property
    def learns(self) -> bool:
        return self.learned is not None

    def _is_proportional(self, graph: FactorGraph) -> bool:
        learned: Any = self.learned
        others = (x for node in (self.prior, *graph.densities(learned)) for x in node.parents if x is not learned)
        if learned.plates or learned.observed is not None or not all(x.complete for x in others):
            return False
        if not isinstance(learned.family, Gamma) or learned.shape not in ((), self.variable.shape):
            return False
        if [traits_of(node).exponential for node in graph.densities(learned)] != [True]:
            return False
        values = 2.0 + np.arange(np.prod(learned.shape)).reshape(learned.shape)
        return np.allclose(self.concentration(values), self.concentration() * values)

    def concentration(self, value: Any = 1.0) -> np.ndarray:
        """(1 or the plate's size, size), at a value of what is learned."""
        values = {} if self.learned is None else {self.learned: np.broadcast_to(value, (1, *self.learned.shape))}
        argument = self.prior.factor.arguments[str(traits_of(self.prior).concentration)]
        return along(evaluate(argument, values), argument.plates, self.variable.plates)[0]


class TopicModel(NamedTuple):
    """By the factor `choice`, each token takes a topic from its document's proportions; and by `emission`, a word."""

    documents: DirichletRows
    topics: DirichletRows
    choice: FactorNode
    emission: FactorNode

    @classmethod
    def of(cls, graph: FactorGraph) -> "TopicModel | None":
        """If these are all the graph's factors, but for the concentrations' priors and for what is only predicted."""
        if len(graph.nodes) > 64:
            return None
        nodes = [x for x in graph.factors if graph.groups.kind_of(x.out) != PREDICTIVE]  # type: ignore[arg-type]
        reads = {x: _probabilities(x) for x in nodes if x.out is not None and isinstance(x.out.family, Categorical)}
        if len(reads) != 2 or any(x.steps or x.mask is not None or x.out is None or x.out.shape for x in reads):
            return None
        choice, emission = sorted(reads, key=lambda node: node.out.complete)  # type: ignore[union-attr]
        gate: Any = choice.out
        word: Any = emission.out
        if (
            gate.observed is not None
            or not word.complete
            or not (gate.plates == word.plates and all(sizes(gate.plates)))
        ):
            return None
        if not (isinstance(shown := reads[emission], Indexed) and [x is gate for x in shown.children[1:]] == [True]):
            return None
        if reads[choice] is None or any(isinstance(x, Pick | Previous) for x in reads[choice].walk()):
            return None
        documents, topics = DirichletRows.of(referent(reads[choice]), graph), DirichletRows.of(shown.children[0], graph)
        if not (documents and topics) or {x for x in choice.parents if not x.complete} != {documents.variable}:
            return None
        model = cls(documents, topics, choice, emission)
        latent = [
            x for x in (gate, documents.variable, topics.variable, documents.learned, topics.learned) if x is not None
        ]
        apart = len(set(latent)) == len(latent) and not any(x in graph.groups.chains for x in latent)
        alone = set(nodes) == {emission, *(node for x in latent for node in graph.densities(x))}
        plain = not any(graph.groups.of(x) for x in latent) and not any(x.factor.message_rule for x in nodes)
        return model if apart and alone and plain and gate.plates and len(nodes) == len(latent) + 1 else None

    @property
    def gate(self) -> Variable:
        assert self.choice.out is not None
        return self.choice.out

    def tokens(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each flat token's document, word and count."""
        plates, proportions, read = self.gate.plates, self.documents.variable, _probabilities(self.choice)
        if isinstance(read, Indexed) and read.children[0] is proportions and isinstance(read.children[1], Data):
            documents = read.children[1].codes(proportions.plates[0])[None]  # with no copy
        else:
            numbers = np.arange(proportions.plates[0].size, dtype=np.int32)[None, :, None]
            documents = evaluate(read, {proportions: numbers})[..., 0]
        documents = along(documents, read.plates, plates)[0]
        counts = np.ones(())
        for plate in (plate for plate in plates if plate.counts is not None):
            own = along(np.asarray(plate.counts)[None], (plate,), plates)[0]
            counts = counts * own if counts.ndim else own
        words = self.emission.out.codes(0)  # type: ignore[union-attr]
        return tuple(np.broadcast_to(x, sizes(plates)).ravel() for x in (documents, words, counts))  # type: ignore[return-value]


def _probabilities(node: FactorNode) -> Any:
    """What a categorical density is given as its mean."""
    return node.factor.arguments.get(str(traits_of(node).mean))


def emits_words(node: FactorNode, graph: FactorGraph) -> bool:
    """Whether it draws each token's word from a learned topic, which the token takes from its document's own."""
    if node.out is None or node.out.observed is None or not isinstance(node.out.family, Categorical):
        return False

    def reads_dirichlet(factor: FactorNode) -> bool:
        return any(isinstance(x.family, Dirichlet) and x.plates and x.observed is None for x in factor.parents)

    gates = (x for x in node.parents if x.is_discrete and x.observed is None and x.plates == node.plates)
    return reads_dirichlet(node) and any(reads_dirichlet(x) and not x.steps for z in gates for x in graph.densities(z))


def free_concentrations(graph: FactorGraph, q: str | None, rule: str | None) -> None:
    """Where the collapsed rule will serve a fit's graph, makes a Gamma variable of each concentration that is only
    a default.
    """
    if (
        q is None
        or rule == VMP
        or (q != AUTO and rule is None)
        or device.is_on()
        or (model := TopicModel.of(graph)) is None
    ):
        return
    for variable, prior, _ in model[:2]:
        name, shape = getattr(prior.factor, "learned_as", None) or (None, ())
        if name is not None and name not in graph and f"p({name})" not in graph:
            learned = graph.put(Variable(name, Gamma(shape), ()))
            graph.put(FactorNode(f"p({name})", factors.Gamma(np.full(shape, _PRIOR[0]), rate=_PRIOR[1]), (), learned))
            del graph.nodes[prior.name]
            for other in prior.variables:
                graph.factors_of(other).remove(prior)
            concentration = learned if shape else learned * np.ones(variable.shape)
            graph.put(FactorNode(prior.name, factors.Dirichlet(concentration), prior.plates, variable))
