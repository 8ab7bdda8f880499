"""The engine as users meet it: started from the data, and able to give a `Fit`."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Self

from ..engine.core import Core
from ..engine.shard import Shard
from ..graph.data.new_data import with_states
from ..graph.factor_graph import FactorGraph
from ..graph.groups import AUTO
from ..options import generator
from .fit import Fit
from .history import History
from .starts.start import Start


class Engine(Core):
    """Variational message passing, one update at a time.

    Its methods take a *block*: one of `blocks`, a variable's name, or that of a factor with stored messages.
    Their *elements* are flat positions in the plates.

    Parameters
    ----------
    graph : FactorGraph
        It is left as it was.
    seed : int or numpy.random.Generator
        For the start, which is a look at the data, and for `rng`.
    init : Fit or dict, optional
        An earlier fit to start from, or starting values (*plates, *shape) by name.
    q, rule : str, optional
        As for `vmp.infer`.
    changing : list of str
        The data and observations that `set_values` may replace with no compiling.

    Attributes
    ----------
    blocks : tuple of Block
        The units of update, in the order of a cyclic sweep. Each has `name`, `variables`, `size` and `elements`.
    updates : int
        The element updates so far.
    rng : numpy.random.Generator
        For schedules to draw from.
    negligible : float
        The residual of one element, in nats, that the run's tolerances let a schedule ignore.
    extrapolating : bool
        Whether the run is jumping between sweeps.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> a, b = (g.add(name, vmp.Normal(0, sd=1)) for name in "ab")
    >>> _ = g.add("y", vmp.Normal(a + b, sd=1), observed=3.0)
    >>> engine = vmp.Engine(g, q="mean-field")
    >>> while engine.residual(block := max(engine.blocks, key=engine.residual)) > 1e-12:
    ...     engine.update(block)
    >>> print(engine.posterior()["a"].mean.round(3))
    1.0
    """

    negligible = 1e-15
    extrapolating = False
    make_fit: Callable[..., Fit] = Fit  # of the engine and a history; a driver may set its own
    #: on a cluster, requests and bytes so far
    traffic: Any = property(lambda self: self.remote and self.remote.traffic)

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
        """Replaces data or observations that were listed in `changing`. The beliefs stay, as a warm start.

        Where the values change the structure, as new pairs in a joint do, the graph is compiled again, and `graph` and
        `blocks` are new. If the values are refused, the engine is as it was.

        Parameters
        ----------
        values : dict
            Arrays or tables by name, of the shapes that they replace, matched as in `fit.predict`. For a variable, NaN
            is a gap and None makes it latent.

        Returns
        -------
        bool
            Whether nothing was compiled.
        """
        vars(self).pop("start", None)
        return super().set_values(with_states(self.graph, values, renew=False))

    def posterior(self, history: History | None = None) -> Fit:
        """q as it is now.

        Parameters
        ----------
        history : optional
            The record of a run, which `vmp.infer` supplies.

        Returns
        -------
        Fit
            Later updates do not change it.
        """
        return self.make_fit(self, history)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"rng": self.rng}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)
        self.rng = saved["rng"]
