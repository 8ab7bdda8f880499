"""`Stream`: one batch after another, each folded into the kind of state that suits the model."""

import numbers
from collections.abc import Mapping
from typing import Any, Self

from ..errors import DataError, ModelError, about
from ..fitting import saving
from ..fitting.fit import Fit
from ..graph.data.new_data import with_states
from ..graph.data.rebind import Rebound, in_memory
from ..graph.data.timeline import require_continues
from ..graph.factor_graph import FactorGraph
from ..graph.groups import AUTO
from ..graph.plates import Plate
from ..kernels.threads import using_threads
from ..options import generator, require_count
from . import filtering
from .exact import Exact
from .growth import distinct, grown
from .sequential import Sequential, upgraded
from .series import Series
from .split import Split
from .state import State
from .stream_fit import StreamFit
from .units import Following


class Stream:
    """Online inference in bounded memory, on data that comes in batches.

    A conjugate model with no local variables keeps sufficient statistics, and gives the batch fit. In any other, each
    batch is fitted together with the messages of those before it. Some weighted rows stand for the past, and repair
    those messages where the order of the data has misled them. Linear response is solved on those rows.

    Parameters
    ----------
    graph : FactorGraph
        The model. Its own data is the first batch, which is fitted at once.
    over : str
        The plate of which each batch brings new elements. If a chain runs along it, each batch continues the chain.
    q : {"auto", "mean-field"}
        As in `infer`, chosen on the first batch. A group is cut where it spans global and local variables.
    seed
        Seeds the starts, and the choice of the rows that are kept.
    half_life : float, optional
        A batch's weight halves each time that this many more elements have come. Rows are then kept only to search
        among many optima.
    init : Fit or mapping, optional
        Starts the first batch, as in `infer`.
    threads : int, optional
        As in `infer`.

    Examples
    --------
    >>> import vmp
    >>> g = vmp.FactorGraph()
    >>> rate = g.add("rate", vmp.Gamma(1, rate=1))
    >>> _ = g.add("calls", vmp.Poisson(rate), g.plate("hour", 2), observed=[3, 5])
    >>> stream = vmp.Stream(g, over="hour").update({"calls": [4, 2]})
    >>> print(stream.seen, stream.posterior()["rate"].mean)
    4 3.0
    """

    _shown: StreamFit | None = None

    def __init__(
        self,
        graph: FactorGraph,
        over: str,
        *,
        q: str = AUTO,
        seed: Any = 0,
        half_life: float | None = None,
        init: Fit | Mapping[str, Any] | None = None,
        threads: int | None = None,
    ) -> None:
        if half_life is not None and not (isinstance(half_life, numbers.Real) and float(half_life) > 0):
            raise ModelError(f"half_life must be a positive number of elements, and is {half_life!r}.")
        if threads is not None:
            require_count("threads", threads)
        self.over, self.half_life, self.threads = Split(graph, over).over.name, half_life, threads
        self._seed = int(generator(seed).integers(2**62))
        with using_threads(threads):
            self._state = self._first(Split(graph := in_memory(graph), over), q, init)
            self._units = Following.of(graph, self._seed)

    def _first(self, split: Split, q: str, init: Any = None) -> State | Exact | Series:
        if filtering.continues(split):
            filtering.require_filterable(split)
        split.graph.q = q
        if q == AUTO and init is None and not self.half_life and (series := Series.first(split, self._seed)):
            return series
        return Exact.first(split, self._seed, init) or Sequential(self._seed, self.half_life).first(split, init)

    def _next(self, state: State | Exact | Series, split: Split) -> State | Exact | Series:
        rule = Sequential(self._seed, self.half_life)
        if not state.seen:
            return self._first(split, split.graph.q)
        if filtering.continues(split) and (before := state.graph[self.over]).lengths is None:
            filtering.require_filterable(split)
            with about(self.over):
                require_continues(before.naming, split.over.naming)
        if isinstance(state, State):
            return rule.next(state, split)
        if isinstance(state, Series):
            return state.next(split)
        keep = rule.kept(split)
        return state.next(split, keep) or rule.first(
            Split(state.sums.beside(split.graph, keep), self.over), None, state.seen
        )

    @property
    def seen(self) -> int:
        """How many elements of `over` have come."""
        return self._state.seen

    def posterior(self) -> Fit:
        """q over the global variables and the latest batch's local ones. Later updates do not change it."""
        with using_threads(self.threads):
            if not isinstance(state := self._state, State):
                return state.fit
            if self._shown is None or self._shown._state is not state:
                self._shown = StreamFit(state, self.over)
            return self._shown

    def update(self, batch: Mapping[str, Any]) -> Self:
        """Fits one more batch. If it raises, the stream is as it was.

        Parameters
        ----------
        batch : mapping
            New data by name, as `fit.predict` takes it, with every array that lies on the local plates. For a model
            from a formula, a table.

        Returns
        -------
        Stream
            The stream itself.
        """
        if (split := self._checked(batch)).over.size:
            with using_threads(self.threads):
                units = self._units and self._units.next(split.graph, self._seed, self.half_life)
                if units and self._units and (units.ratios != self._units.ratios).any():
                    split = Split(split.graph, self.over)
                self._state, self._units = self._next(self._state, split), units
        return self

    def _checked(self, batch: Mapping[str, Any]) -> Split:
        before = Split(self._state.graph, self.over)
        if (design := before.graph.design) is not None:
            batch = design.new_data(before.graph, batch, outcomes=True, fits=True)
        graph, data = grown(before, with_states(before.graph, batch, self.over))
        needed = [node.name for node in before.arrays]
        for name in (name for name in data if name in graph and name not in {*needed, *before.names}):
            raise DataError(f"a batch holds {needed}, and {name!r} is not data on {self.over!r} or on its rows.")
        for name in (name for name in needed if data.get(name) is None):
            raise DataError(f"the batch has no {name!r}. Give it; NaN marks an observation as missing.")
        carried = {before.home(node)[1] for node in before.arrays}
        for index, plate in before.lookups.items():
            if plate not in carried:
                data.setdefault(plate.name, Plate(distinct(data[index.name])))
        rebound = Rebound(graph, data, self.over)
        for plate in rebound.new_plates:
            if plate.name not in before.names:
                raise DataError(
                    f"the batch has {rebound[plate].size} elements along {plate.name!r}, and the model has "
                    f"{plate.size}. A batch renews only {sorted(before.names)}."
                )
        return Split(in_memory(rebound.graph), self.over)

    # Saving

    def save(self, path: Any) -> None:
        """Writes the stream to one file, which `Stream.load` resumes and `vmp.load` reads as its posterior.

        The file holds the latest batch, and the statistics or rows that the stream keeps.
        """
        options = {"over": self.over, "half_life": self.half_life, "_seed": self._seed}
        extra = {"stream": self._state.stated(), "options": options, "units": self._units and vars(self._units)}
        saving.save(self.posterior(), path, extra=extra)

    @classmethod
    def load(cls, path: Any, custom: Any = (), threads: int | None = None) -> Self:
        """The stream that `save` wrote. `custom` is as in `vmp.load`."""
        loaded, extra = saving.read(path, custom)
        if "stream" not in extra:
            raise DataError(f"{str(path)!r} holds a fit, and not a stream. Read it with vmp.load.")
        stream, kept = cls.__new__(cls), extra["stream"]
        vars(stream).update(extra["options"], threads=threads)
        stream._units = Following(**extra["units"]) if extra.get("units") else None
        if "sums" in kept:
            stream._state = Exact.restored(loaded, stream._seed, **kept)
        elif "series" in kept:
            stream._state = Series.restored(loaded, stream._seed, **kept)
        else:
            state = State.restored(loaded, stream.over, **kept)
            stream._state = state if "tried" in kept else upgraded(state, stream.over)
        return stream

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_shown"}

    def __repr__(self) -> str:
        return f"Stream(over={self.over!r}, seen={self.seen:,}, elbo={self.posterior().elbo:.10g})"
