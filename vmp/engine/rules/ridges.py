"""Giving PCA's noise back what mean-field q takes from it, as `kernels/low_rank/ridges.py` sets out.

On a small table the textbook rule inflates the noise, up to tenfold, and switches real components off.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...families import Gamma, Gaussian
from ...graph.evaluate import evaluate
from ...graph.expansion.axes import Axis
from ...graph.expansion.expectation import expected
from ...graph.expansion.polynomial import Polynomial, Table, Term, product, summed
from ...graph.expressions import Add, Product
from ...graph.factor import traits_of
from ...graph.factor_graph import FactorGraph
from ...graph.functions import log
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.traits import PRECISION_POWERS
from ...kernels import device
from ...kernels.contraction.changing import Changing
from ...kernels.low_rank import ridges
from .base import StoredMessages, Tables

if TYPE_CHECKING:
    from ..program import Program

_MOST_ROWS = 5000  # with more, the data outweighs what q misses
_ERROR = 0.5  # nats; Laplace's method is no closer


class Components(NamedTuple):
    """A table about `scores @ loadings`, whose precision is one variable to a `power`."""

    scores: Variable
    loadings: Variable
    relevance: Variable
    power: float
    centred: bool  # whether each column's mean is learned

    @classmethod
    def of(cls, prior: FactorNode, graph: FactorGraph) -> "Components | None":
        """From the prior of that variable. Each component must have a relevance, which can switch it off."""
        noise = prior.out
        if noise is None or not isinstance(noise.family, Gamma) or noise.full_shape or noise.observed is not None:
            return None
        children = [x for x in graph.factors_of(noise) if x is not prior]
        if len(children) != 1 or (out := (node := children[0]).out) is None or out.observed is None or out.shape:
            return None
        if (
            len(node.plates) != 2
            or node.mask is not None
            or any(x.counts is not None or x.size < 2 for x in node.plates)
        ):
            return None
        traits, arguments = traits_of(node), node.factor.arguments
        if not traits.spread or arguments[traits.spread[0]] is not noise or traits.spread[1] not in PRECISION_POWERS:
            return None
        mean = arguments[str(traits.mean)]
        terms = mean.children if isinstance(mean, Add) else (mean,)
        products = [x for x in terms if isinstance(x, Product) and x.subscripts == ((1,), (1,))]
        sides: list[Any] = [side for x in products for side in x.children]
        if len(sides) != 2 or not all(_is_side(x, graph) for x in sides) or sides[0].plates == sides[1].plates:
            return None
        learned = {x: [y for y in graph.densities(x)[0].parents if y.observed is None] for x in sides}
        scores, loadings = sorted(sides, key=lambda x: len(learned[x]))
        if learned[scores] or [(x.plates, x.shape) for x in learned[loadings]] != [((), loadings.shape)]:
            return None
        if any(x.is_discrete and x.observed is None for x in graph.variables) or _is_tilted(graph.densities(scores)[0]):
            return None
        centred = any(x.observed is None and x.plates == loadings.plates for x in node.parents if x is not loadings)
        return cls(scores, loadings, learned[loadings][0], PRECISION_POWERS[traits.spread[1]], centred)


def _is_side(x: Any, graph: FactorGraph) -> bool:
    if not isinstance(x, Variable) or not isinstance(x.family, Gaussian) or x.observed is not None:
        return False
    is_plain = len(x.plates) == 1 and graph.groups.of(x) is None and x not in graph.groups.chains
    return is_plain and len(graph.factors_of(x)) == 2 == 1 + len(graph.densities(x))


def _is_tilted(prior: FactorNode) -> bool:
    """Whether it correlates the scores. The messages would then turn the components for ever."""
    if not (traits := traits_of(prior)).correlated:
        return False
    return not traits.spread or bool(np.triu(evaluate(prior.factor.arguments[traits.spread[0]]), 1).any())


class Ridges(StoredMessages):
    """It serves the noise's prior, and its messages are powers of the noise and of each relevance.

    The tables are the degrees of freedom that the noise gets back; for each component, the stronger ones that it is
    already clear of; and the rest of the missed nats. They change only when the components do, and in between a run
    climbs one objective.
    """

    name, title, options = "ridges", "a Laplace correction for the turns of scores and loadings", ()
    monotone = True

    @classmethod
    def obstacle(cls, node: FactorNode, graph: FactorGraph) -> str | None:
        return "" if device.is_on() or Components.of(node, graph) is None else None

    @classmethod
    def advantage(cls, node: FactorNode, graph: FactorGraph) -> str | None:
        model = Components.of(node, graph)
        is_small = model is not None and model.scores.plates[0].size <= _MOST_ROWS
        return "mean-field q inflates the noise of a small table, and drops components" if is_small else None

    def __init__(self, node: FactorNode, program: "Program") -> None:
        super().__init__(node, program)
        model = Components.of(node, program.graph)
        assert model is not None and node.out is not None
        self._model, self._told = model, (node.out, model.relevance)
        self._table = sizes(model.scores.plates + model.loadings.plates)
        self.tables = [Changing(np.zeros(shape), often=True) for shape in ((), model.relevance.shape, ())]
        self.receivers = [program.qfactor_of[x] for x in self._told]
        self.heard |= {program.qfactor_of[x].source for x in (model.scores, model.loadings)}

    def terms(self) -> Polynomial:
        found = self.program.textbook_terms(self.node)
        for variable, table, power in zip(self._told, self.tables, (self._model.power, -1.0)):
            own = tuple(map(Axis, variable.shape))
            logs = self.program.expander.expand(log(variable), {}, own)
            found = found + expected(summed(product(logs, [Term(power / 2, (Table(table, own),))]), own))
        return found

    def _strengths(self, precision: float) -> tuple[np.ndarray, np.ndarray]:
        """The loadings' squared lengths over the noise, in the scores' units: by principal axis, and by column."""
        sides = self._model.scores, self._model.loadings
        beliefs: list[Any] = [self.program.qfactor_of[x].belief for x in sides]
        scores, loadings = (
            np.broadcast_to(belief.mean + self.program.origins.get(x, 0.0), x.full_shape)
            for belief, x in zip(beliefs, sides)
        )
        second = scores.T @ scores / len(scores) + np.diag(np.broadcast_to(beliefs[0].var, scores.shape).mean(0))
        axes = np.linalg.svd(loadings @ np.linalg.cholesky(second), compute_uv=False)
        return precision * axes**2, precision * np.square(loadings).sum(0) * second.diagonal()

    def _tables(self, kept: Tables | None) -> Tables:
        """For the beliefs as they are; or the `kept` tables, if they still suit."""
        model, logs = self._model, [np.asarray(x.moment((v, "log"), ())) for x, v in zip(self.receivers, self._told)]
        log_precision = model.power * float(logs[0])
        axes, columns = self._strengths(np.exp(log_precision))
        signal = ridges.live_signal(axes, self._table)
        ways = ridges.ways(len(signal), model.centred)
        missed = ridges.missed(signal, self._table, len(columns), model.centred) - ways * log_precision / 2
        if kept is not None and kept[0] == ways and abs(missed + kept[1] @ logs[1] / 2 - kept[2]) < _ERROR:
            # Components of like strength would swap places for ever, so one may be well off its own.
            wanted = np.sort(columns)[::-1][kept[1].astype(int)]
            if (np.abs(columns - wanted) <= (columns + wanted) / 3)[kept[1] > 0].all():
                return kept
        places = np.argsort(np.argsort(-columns))
        stronger = np.where(places < len(signal), places, 0.0)
        return [np.array(float(ways)), stronger, np.array(missed + stronger @ logs[1] / 2)]

    def propose(self) -> Tables:
        return self._tables(self.values())

    def follow(self) -> None:
        self.commit(self._tables(None))

    def moved(self, target: Tables, elements: np.ndarray | None, step: float) -> Tables:
        return target  # counts are not damped

    def standardized(self, change: Tables) -> Tables:
        rows, columns = self._table
        return [change[0] / np.sqrt(2 * rows * columns), change[1] / np.sqrt(2 * columns)]

    def corrections(self) -> np.ndarray:
        return self.values()[2]
