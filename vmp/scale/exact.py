"""The stream of a conjugate model with no local variables. It keeps sufficient statistics, so it is the batch fit."""

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..errors import ConvergenceWarning, NumericalError
from ..factors import totals
from ..families import Gaussian
from ..fitting.conditioning.driver import Driver
from ..fitting.fit import Fit
from ..fitting.settings import Settings
from ..graph.data.rebind import Rebound
from ..graph.expansion.totals import Form, Total, padded
from ..graph.factor_graph import FactorGraph
from ..graph.plates import Plate
from . import filtering
from .coreset import split_of, whole
from .pilot import pilot
from .split import Piece, Split, appended
from .state import restored, stated
from .summing import difference, totals_of

_GROWTH = 4  # of any sum of squares, at which the model is fitted to see whether the origins still serve
_SWEEPS = 30
_EARLY = 2**16  # numbers, up to which the rows are kept too: sums about a poor origin lose digits for good


@dataclass(frozen=True)
class Sums:
    """The `totals` of so many `rows`, with the Gaussians measured from their `origins`."""

    totals: dict[Form, Total] = field(default_factory=dict)
    rows: float = 0.0
    origins: dict[str, np.ndarray] = field(default_factory=dict)

    def beside(self, graph: FactorGraph, keep: float = 1.0) -> FactorGraph:
        """The graph with one more factor, for these rows at `keep` of their weight."""
        if not self.rows:
            return graph
        graph = graph.copy()
        for node in totals.nodes_of(self.totals, self.origins, self.rows, keep, graph.nodes):
            graph.put(node)
        return graph

    def sizes(self, graph: FactorGraph) -> list[float]:
        """Of the terms that hold no Gaussian, among which are the sums of squares about the origins."""
        plain = (x for x in self.totals if not any(isinstance(graph[name].family, Gaussian) for name, *_ in x.leaves))
        return [float(np.abs(self.totals[form].values).sum()) for form in plain]

    def stated(self) -> list[Any]:
        return [[[tuple(form), *total] for form, total in self.totals.items()], self.rows, self.origins]

    @classmethod
    def restored(cls, terms: list[Any], rows: float, origins: dict[str, np.ndarray]) -> Self:
        return cls({Form(*form): Total(*total) for form, *total in terms}, rows, origins)


@dataclass(frozen=True)
class Exact:
    """`graph` holds the latest batch, `summed` that and a factor for the earlier ones, and `sums` are of them all."""

    graph: FactorGraph
    summed: FactorGraph
    sums: Sums
    seen: int
    seed: int
    levels: list[float] = field(default_factory=list)  # the sums' sizes when the origins were chosen
    early: Piece | None = None
    init: Any = None

    @classmethod
    def first(cls, split: Split, seed: int, init: Any, seen: int = 0) -> "Exact | None":
        """None unless the batch has sufficient statistics."""
        if (found := totals_of(split, {})) is None:
            return None
        before = split.graph[totals.PLATE].copies.sum() if totals.PLATE in split.graph else 0  # in a stream's own graph
        sums = Sums(found, float(before + split.over.copies.sum()))
        early = None if before or seen or split.chained or split.labelled or split.entries > _EARLY else whole(split)
        seen += split.over.size
        return cls(_latest(split.graph), split.graph, sums, seen, seed, [], early, init)._centred(split)

    def next(self, split: Split, keep: float) -> "Exact | None":
        """None if this batch has no sufficient statistics, as when it has gaps where the others had none."""
        origins = {name: padded(x, split.graph[name]) for name, x in self.sums.origins.items()}
        continues = filtering.continues(split) and self.graph[split.over.name].lengths is None
        summed = self.sums.beside(filtering.continued(split, self.graph, None) if continues else split.graph, keep)
        if (found := totals_of(both := Split(summed, split.over.name), origins)) is None:
            return None
        sums = Sums(_finite(found), keep * self.sums.rows + float(split.over.copies.sum()), origins)
        if continues and (own := totals_of(split, origins)):
            # The step between two batches counts, and the prior of the batch's first step does not.
            summed = replace(sums, totals=difference(found, own)).beside(split.graph)
        seen = self.seen + split.over.size
        is_little = keep == 1 and seen * split.entries <= _EARLY * split.over.size
        early = appended(self.early, split) if self.early and is_little else None
        state = Exact(split.graph, summed, sums, seen, self.seed, self.levels, early)
        sizes = sums.sizes(summed)
        serve = len(sizes) == len(self.levels) and all(x <= _GROWTH * y for x, y in zip(sizes, self.levels))
        return state if serve else state._centred(split_of(early, split) if early else both)

    def _centred(self, split: Split) -> "Exact":
        """About the origins that a fit takes. That fit also refuses data that is impossible, or too large."""
        fit, sums = self.rough, self.sums
        named = (fit.graph[name] for name in {name for form in sums.totals for name, *_ in form.leaves})
        taken = {x: fit._posterior.origin(x) for x in named if x in fit._posterior}
        origins = {x.name: padded(origin, x) for x, origin in taken.items() if origin is not None}
        if (origins or sums.origins) and (found := totals_of(split, origins)) is not None:
            sums = Sums(_finite(found), sums.rows, origins)
        state = replace(self, sums=sums, levels=sums.sizes(self.graph))
        vars(state)["rough"] = fit
        return state

    @cached_property
    def rough(self) -> Fit:
        """Good for its means, and many times sooner where the fit is conditioned."""
        return pilot(self.summed, 1, _SWEEPS, self.seed, self.init, self.graph.q)

    @cached_property
    def fit(self) -> Fit:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            fit = Driver(self.seed, self.graph.q, None).fit(self.summed, self.init, Settings())
        if fit.stop_reason == "interrupted":
            raise KeyboardInterrupt
        for one in (fit, getattr(fit, "first", fit)):
            one.holds_all_data, one.sums_all_data = False, True
        return fit

    def stated(self) -> dict[str, Any]:
        return {"sums": self.sums.stated(), "seen": self.seen, "levels": self.levels, "early": stated(self.early)}

    @classmethod
    def restored(cls, fit: Fit, seed: int, sums: list[Any], seen: int, levels: list[float], early: Any) -> Self:
        state = cls(_latest(fit.graph), fit.graph, Sums.restored(*sums), seen, seed, levels, restored(early))
        vars(state)["fit"] = fit
        return state


def _latest(summed: FactorGraph) -> FactorGraph:
    """Without the factor for the earlier rows."""
    graph = summed.without_nodes()
    for node in (node for name, node in summed.nodes.items() if name not in totals.NAMES):
        graph.put(node)
    return graph


def _finite(found: dict[Form, Total]) -> dict[Form, Total]:
    if not all(np.isfinite(total.values).all() for total in found.values()):
        raise NumericalError("the sums over the batch are not finite. Use sizes that float64 can square.")
    return found


def faded(graph: FactorGraph, keep: float) -> FactorGraph:
    """With a share of the weight of any totals."""
    if keep == 1 or totals.PLATE not in graph:
        return graph
    return Rebound(graph, {totals.PLATE: Plate(1, keep * graph[totals.PLATE].counts)}, renew=False).graph
