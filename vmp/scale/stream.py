"""`Stream`: one batch after another, each folded into the kind of state that suits the model."""

import numbers
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from ..errors import DataError, ModelError, about
from ..fitting import saving
from ..fitting.fit import Fit
from ..graph.data.rebind import in_memory
from ..graph.data.timeline import require_continues
from ..graph.design import ROWS
from ..graph.design.columns import Columns
from ..graph.design.transforms import NewLevels
from ..graph.factor_graph import FactorGraph
from ..graph.groups import AUTO
from ..kernels.threads import using_threads
from ..options import generator, require_count
from . import filtering
from .batch import checked
from .exact import Exact
from .sequential import Sequential, upgraded
from .series import Series
from .split import Split
from .state import State
from .stream_fit import StreamFit
from .table import KeptTable
from .units import Following

AnyState = State | Exact | Series


class Stream:
    """Online inference in bounded memory, on data that comes in batches.

    A conjugate model with no local variables keeps sufficient statistics, and gives the batch fit. In any other, each
    batch is fitted together with the messages of those before it. Some weighted rows stand for the past, and repair
    those messages where the order of the data has misled them. Linear response is solved on those rows. A model
    from a formula is made again when later rows bring new levels, or move its knots or scales.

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
    _table: KeptTable | None = None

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
            self._table = KeptTable.of(graph) if self.over == ROWS else None
            self._state = self._first(Split(graph := in_memory(graph), over), q, init)
            self._units = Following.of(graph, self._seed)

    def _first(self, split: Split, q: str, init: Any = None, seen: int = 0) -> AnyState:
        """`seen` counts the elements that the graph's own stand for, beyond themselves."""
        if filtering.continues(split):
            filtering.require_filterable(split)
        split.graph.q = q
        if q == AUTO and init is None and not self.half_life and (series := Series.first(split, self._seed)):
            return series
        if exact := Exact.first(split, self._seed, init, seen):
            return exact
        return Sequential(self._seed, self.half_life).first(split, init, seen)

    def _next(self, state: AnyState, split: Split) -> AnyState:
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
        keep = rule.kept(split.over.size)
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
            if self._table and self._table.is_stale:
                self._renew(self._table)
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
        with using_threads(self.threads):
            if self._table:
                self._add_rows(self._table, self._table.read(batch))
            else:
                self._add(checked(self._state.graph, self.over, batch))
        return self

    def _add(self, split: Split) -> None:
        if split.over.size:
            units = self._units and self._units.next(split.graph, self._seed, self.half_life)
            if units and self._units and (units.ratios != self._units.ratios).any():
                split = Split(split.graph, self.over)
            self._state, self._units = self._next(self._state, split), units

    # A formula, whose design follows the rows

    def _add_rows(self, table: KeptTable, rows: Columns) -> None:
        if table.is_full(self._state.graph):
            table = self._renew(table) if table.reaches_further else table
            table = table.thinned(self._state, [self._seed, self.seen])
        try:
            split = checked(self._state.graph, self.over, rows)
        except NewLevels as error:
            try:
                self._begin_anew(table.next(rows, self._kept(rows)), self.seen + len(rows))
            except NewLevels:  # the formula lists them
                raise error from None
            return
        if len(rows) and (table := table.next(rows, self._kept(rows))).is_outgrown:
            with suppress(DataError):  # these rows make no design, so the old one serves
                self._begin_anew(table, self.seen + len(rows))
                return
            table = table.settled()
        self._add(split)
        self._table = table if len(rows) else self._table

    def _kept(self, rows: Columns) -> float:
        return Sequential(self._seed, self.half_life).kept(len(rows))

    def _renew(self, table: KeptTable) -> KeptTable:
        try:
            self._begin_anew(table, self.seen)
        except DataError:
            self._table = table.settled()
        return self._table or table

    def _begin_anew(self, table: KeptTable, seen: int) -> None:
        """On the design that the table's rows make."""
        table, graph = table.remade(self._seed)
        earlier, counts, latest = table.parts()
        before = checked(graph, self.over, earlier, counts / self._kept(latest))
        state = self._first(before, self._state.graph.q, seen=seen - len(table.counts))
        if isinstance(state, State) and state.memory:  # a level that only the batch has can change any row's message
            state = replace(state, memory=replace(state.memory, refitted=0))
        state = self._next(state, checked(state.graph, self.over, latest))
        self._state, self._units, self._table = state, Following.of(graph, self._seed), table

    # Saving

    def save(self, path: Any) -> None:
        """Writes the stream to one file, which `Stream.load` resumes and `vmp.load` reads as its posterior.

        The file holds the latest batch, and the statistics or rows that the stream keeps.
        """
        fit, options = self.posterior(), {"over": self.over, "half_life": self.half_life, "_seed": self._seed}
        extra = {"stream": self._state.stated(), "options": options, "units": self._units and vars(self._units)}
        saving.save(fit, path, extra=extra | (self._table.stated() if self._table else {}))

    @classmethod
    def load(cls, path: Any, custom: Any = (), threads: int | None = None) -> Self:
        """The stream that `save` wrote. `custom` is as in `vmp.load`."""
        loaded, extra = saving.read(path, custom)
        if "stream" not in extra:
            raise DataError(f"{str(path)!r} holds a fit, and not a stream. Read it with vmp.load.")
        stream, kept = cls.__new__(cls), extra["stream"]
        vars(stream).update(extra["options"], threads=threads)
        stream._units = Following(**extra["units"]) if extra.get("units") else None
        stream._table = KeptTable.restored(extra.get("priors"), **extra["table"]) if "table" in extra else None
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
