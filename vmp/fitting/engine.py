"""The engine as users meet it: started from the data, and able to give a `Fit`."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Self

from ..engine.core import Core
from ..engine.shard import Shard
from ..graph.factor_graph import FactorGraph
from ..graph.groups import AUTO
from ..graph.new_data import with_states
from ..options import generator
from .fit import Fit, History
from .starts.start import Start


class Engine(Core):
    """Variational message passing, one update at a time.

    It starts from a seeded look at the data, or from `init`: an earlier fit, or starting values by name.
    `blocks` are the units of update, `updates` counts element updates, and `rng` serves schedules.
    `negligible` is the residual of one element, in nats, that the run's tolerances let a schedule ignore,
    and `extrapolating` says whether the run is jumping between sweeps.
    `q` and `rule` are as for `vmp.infer`. `changing` names the data and observations that `set_values`
    may replace with no compiling.
    """

    negligible = 1e-15
    extrapolating = False
    make_fit: Callable[..., Fit] = Fit  # of the engine and a history; a driver may set its own
    traffic: Any = property(
        lambda self: self.remote and self.remote.traffic
    )  #: on a cluster, requests and bytes so far

    def __init__(
        self,
        graph: FactorGraph,
        seed: Any = 0,
        init: Fit | Mapping[str, Any] | None = None,
        *,
        q: str | None = AUTO,
        rule: str | None = None,
        changing: Iterable[str] = (),
    ) -> None:
        super().__init__(graph, q, changing, rule=rule)
        self.rng = generator(seed)
        self.require_possible()
        self.start.begin(init)

    @classmethod
    def unstarted(cls, graph: FactorGraph, changing: Iterable[str] = (), shard: Shard | None = None) -> Self:
        """For a driver that makes its own start: neutral beliefs, on the graph's groups as they stand."""
        engine = cls.__new__(cls)
        Core.__init__(engine, graph, changing=changing, shard=shard)
        engine.rng = generator(0)
        return engine

    @cached_property
    def start(self) -> Start:
        """What makes starts from the data."""
        return Start(self)

    def set_values(self, values: Mapping[str, Any]) -> bool:
        """As `Core.set_values`, with tables and labels matched as they are in `fit.predict`."""
        vars(self).pop("start", None)
        return super().set_values(with_states(self.graph, values, renew=False))

    def posterior(self, history: History | None = None) -> Fit:
        """q as it is now. Later updates do not change it."""
        return self.make_fit(self, history)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"rng": self.rng}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)
        self.rng = saved["rng"]
