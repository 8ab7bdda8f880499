"""The `Fit` of a run that never held all the local beliefs in one place."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..engine.core import Core
from ..engine.remote import NamedMessages
from ..engine.shard import Globals, Shard, combined
from ..errors import ModelError
from ..fitting import saving
from ..fitting.engine import Engine
from ..fitting.fit import Fit
from ..graph.groups import AUTO, PREDICTIVE
from ..graph.nodes import Variable
from ..kernels.threads import using_threads
from ..posterior.approximation import Approximation
from ..posterior.beliefs import entries
from ..posterior.correction.choosing import MOST_ROWS, coupled
from ..posterior.correction.shifts import Corrections
from ..posterior.marginal import Marginal
from .minibatches import Shards
from .response import UNCORRECTED, carried, is_small, on_sample, sample_size, solved
from .split import Split

_PIECE = 2**19  # numbers that are read at once
_LARGE = 2**24  # numbers; more data than this is not loaded for a picture
_TOL = 1e-7  # nats a row
_CORRECTED = "_corrections", "_uncorrected"
ENDED = "converged", "max_sweeps", "epochs"


class Loading(Fit):
    """Questions about the fitted rows read all of them, so they go to a like fit whose data is `loaded` once."""

    loaded: Any
    split: Split

    @property
    def _asked(self) -> Any:
        lazy = any(getattr(node, "unloaded", False) for node in self.graph.nodes.values())
        return self.loaded if lazy else super()

    def __getitem__(self, name: Any) -> Marginal:
        node = self.graph.nodes.get(getattr(name, "name", name))
        if isinstance(node, Variable) and node.unloaded:  # only loading it shows whether it has gaps
            return self.loaded[node.name]
        return super().__getitem__(name)

    def _predict(self, name: Any, data: Any, draws: int | None, seed: Any) -> Marginal:
        known = isinstance(own := getattr(name, "name", name), str) and (own in self.graph or self.graph.defines(own))
        if data is None and known and any(plate.name in self.split.names for plate in self.graph[own].plates):
            return self._asked._predict(own, data, draws, seed)
        return super()._predict(name, data, draws, seed)

    def check(self) -> Any:
        return self._asked.check()

    def loo(self, *names: Any, **options: Any) -> Any:
        return self._asked.loo(*names, **options)


class SplitFit(Loading):
    """It holds the global beliefs. The ELBO takes a pass over the data, and the local beliefs take memory that
    follows the data, so each is computed when it is first asked for.
    """

    traffic: Any = None  #: on a cluster, the requests and bytes of the run
    _uncorrected = UNCORRECTED

    def __init__(
        self, split: Split, part: Fit, known: Globals, widened: bool = False, gather: Callable[[], Core] | None = None
    ) -> None:
        """`part` is a fit to some of the rows that has the global beliefs, which are also `known`.

        If the split was `widened` from the one asked for, its local beliefs are saved as global ones are.
        `gather` gives an engine with all the local beliefs, if they exist somewhere; `part` then has the whole ELBO.
        """
        self.graph, self.history, self.updates = split.graph, part.history, part.updates
        self.split, self.known, self.part, self._widened = split, known, part, widened
        self._gather = gather
        if gather:
            self._bound = [part.elbo, part.log_evidence, part.elbo_se]
            self.elbo = part.elbo
        self.deferred = split.local if split.entries > _LARGE else frozenset()

    @cached_property
    def _bound(self) -> list[float]:
        """The ELBO, the estimate of the log evidence, and their standard error."""
        return self._in_pieces(lambda _: None)

    def _in_pieces(self, visit: Callable[[Shard], None]) -> list[float]:
        split, shards, totals = self.split, Shards(self.split), np.zeros(3)
        with using_threads():
            for units in split.even(1 + split.entries // _PIECE):
                shard = shards.on(np.arange(units.start, units.stop), self.known)
                shard.settle(_TOL)
                visit(shard)
                totals += [*(shard.local_elbo() + shard.corrections(x) for x in (True, False)), shard.engine.elbo_se()]
        shard.engine.require_possible(totals[1])
        return (totals + shard.global_elbo() * np.array([1, 1, 0])).tolist()

    def heard(self) -> NamedMessages:
        """The sum of all the rows' messages. The same pass gives the ELBO."""
        total: NamedMessages = {}

        def add(shard: Shard) -> None:
            for qfactor in shard.shared:
                total.update(combined((1, total), (1, shard.local_messages(qfactor))))

        self._bound = self._in_pieces(add)
        return total

    elbo: Any = cached_property(lambda self: self._bound[0])
    log_evidence: Any = cached_property(lambda self: self._bound[1])
    elbo_se: Any = cached_property(lambda self: self._bound[2])
    saved: Any = property(lambda self: self._whole.saved)
    _posterior: Any = property(lambda self: self._whole._posterior)

    @cached_property
    def _corrections(self) -> Corrections:
        split, size = self.split, sample_size(self.split)
        if self.graph.q != AUTO:
            return Corrections()
        if self._uncorrected != UNCORRECTED:  # refits have taken its place
            return Corrections(otherwise=self._uncorrected)
        if self._is_local_fit:
            return self._whole._corrections
        moving = [x for x in coupled(self.part) if size == split.size or x.name not in split.local]
        if not (size and moving and self.stop_reason in ENDED) or entries(moving[0]) > MOST_ROWS:
            still = {x.name for x in self.graph.variables} - {x.name for x in moving} - split.local
            return Corrections(notes=dict.fromkeys(still, ""), otherwise=UNCORRECTED)
        if size == split.size:
            return carried(*solved(self._resumed), self._whole)
        return carried(*solved(partial(on_sample, self.at_hand, size, self.known), split.local), self)

    @property
    def _is_local_fit(self) -> bool:
        """Whether all of q is at an optimum, and small enough to be corrected as a local run's is."""
        return self.converged and is_small(self.split)

    def _resumed(self) -> Engine:
        (engine := Engine.unstarted(self._whole.graph)).load(self.saved)
        return engine

    @property
    def at_hand(self) -> Split:
        """The rows that a sample can be drawn from. A cluster, which may have gone, left some on the client."""
        return Split(self.part.graph, self.split.over) if self.traffic else self.split

    @property
    def approximation(self) -> Approximation:
        """Read from the `part`, so that no data is loaded."""
        own = self.part._posterior
        return Approximation.of(self.graph, lambda variable: own.qfactor(self.part.graph[variable.name]).caveat)

    def _whole_engine(self) -> Core:
        if self._gather:
            return self._gather()
        shard = Shard(self.graph, self.split.names, self.known)
        shard.settle(_TOL)
        return shard.engine

    @cached_property
    def _whole(self) -> Fit:
        """An ordinary fit, on all the data."""
        with using_threads():
            fit = Fit(self._whole_engine(), self.history)
        fit.elbo, fit.log_evidence = self.elbo, self.log_evidence
        fit._uncorrected = "" if self._is_local_fit else UNCORRECTED
        return fit

    @cached_property
    def loaded(self) -> Fit:
        self._whole._corrections = self._corrections
        return self._whole

    def __contains__(self, name: object) -> bool:
        if isinstance(name, str) and name in self.split.local and isinstance(node := self.graph[name], Variable):
            return not node.complete and (node not in self.graph.dropped() or self._is_predicted(node))
        return self.graph.defines(name) or name in self.part

    def _is_predicted(self, variable: Any) -> bool:
        if variable.name not in self.split.local:
            return self.part._is_predicted(self.part.graph[variable.name])
        may_be = isinstance(variable, Variable) and variable.has_partial_values()
        return (may_be or any(group.kind == PREDICTIVE for group in self.graph.groups)) and super()._is_predicted(
            variable
        )

    def _posterior_of(self, name: str) -> Any:
        """So that answers about new rows never touch the whole data."""
        return (self._whole if name in self.split.local else self.part)._posterior

    def save(self, path: Any, **options: Any) -> None:
        saving.save(self, path, part=None if self._widened else (self.part, self.split.local), **options)

    def __reduce__(self) -> Any:
        return Fit.__new__, (Fit,), self._whole.__getstate__() | {x: getattr(self, x) for x in _CORRECTED}

    def __repr__(self) -> str:
        if "elbo" in vars(self):
            return super().__repr__()
        return f"Fit({self.stop_reason} after {self.sweeps} steps; variables: {', '.join(list(self)[:12])})"


def global_start(split: Split, init: Any) -> Any:
    """`init`, for a start on a sample of the units."""
    for name in init if isinstance(init, Mapping) else ():
        if (name := getattr(name, "name", name)) in split.local:
            raise ModelError(
                f"init names {name!r}, which is local: this run starts on a sample of {split.over.name!r}. "
                "Give starting values for global variables, or an earlier fit."
            )
    init = getattr(init, "first", init)  # of a conditioned fit
    return init.part if isinstance(init, SplitFit) else init
