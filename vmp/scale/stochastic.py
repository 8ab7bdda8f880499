"""`infer_stochastic`: natural-gradient steps on minibatches."""

import math
import numbers
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from ..engine.shard import ROUGHLY, Globals, Shard, combined, named
from ..errors import ConvergenceWarning, DataError, ModelError
from ..fitting.checkpoints import checkpointing
from ..fitting.engine import Engine
from ..fitting.fit import Fit, on_host
from ..fitting.history import History
from ..fitting.settings import Settings
from ..graph.factor_graph import FactorGraph
from ..graph.groups import AUTO
from ..kernels.device import is_on, using_device
from ..kernels.threads import using_threads
from ..options import generator, require_count
from .choosing import choose, chosen, pairing_rows
from .conditioning import conditioned, planned
from .minibatches import Shards
from .pilot import pilot
from .split import Split
from .split_fit import SplitFit, global_start

StepSize = Callable[[int], float]

_AT_ONCE = 2**15  # units that are shuffled
_CLOSELY = 1e-5  # nats a row. Natural-gradient steps all stop short on one side, which no averaging undoes.
_JOINED, _PAIRS = 2**9, 2**16  # elements of crossed groupings, and the pairs of them that occur
_PILOT_UNITS = 8192
_PILOT_ENTRIES = 2**18
_PILOT_SWEEPS = 5, 200
_PILOT_WORK = 2**22  # sweeps times q's probabilities and coordinates, of which a row counts as eight


def infer_stochastic(
    graph: FactorGraph,
    over: str,
    batch_size: int = 1024,
    epochs: float = 5,
    *,
    q: str = AUTO,
    seed: Any = 0,
    step_size: float | StepSize | None = None,
    init: Fit | Mapping[str, Any] | None = None,
    callback: Callable[["Stochastic"], Any] | None = None,
    threads: int | None = None,
    device: str = "cpu",
) -> Fit:
    """Fits a graph by stochastic variational inference (Hoffman, Blei, Wang and Paisley, 2013).

    Each step fits the local variables of a random minibatch, and takes a natural-gradient step on the global ones.
    Ctrl-C ends the run and returns the posterior so far.

    Parameters
    ----------
    graph : FactorGraph
        The model, which is left as it was. Its arrays may be memory maps.
    over : str
        The plate to draw minibatches from. Variables on it, or on a plate whose rows look it up, are local.
    batch_size : int
        The most elements of `over` in a minibatch.
    epochs : float
        Passes over the data, which may be a fraction.
    q : {"auto", "mean-field"}
        As in `infer`. A chosen group is cut where it spans global and local variables; `fit.approximation` says so.
    seed
        Seeds the start and the order of the data.
    step_size : float or callable, optional
        A number in (0, 1], or a function from the step's number 0, 1, ... to one. By default steps shrink as t^-0.6
        for about half of the run, and then average all later minibatches.
    init : Fit or mapping, optional
        An earlier fit, or starting values of global variables. By default, a short fit to a sample.
    callback : callable, optional
        Follows each step with the run, which has `steps`, `total` and `posterior()`. It may return True to stop.
    threads, device
        As in `infer`.

    Returns
    -------
    Fit
        Its `trace` holds each step's noisy estimate of the ELBO. The exact `elbo` and the local variables' marginals
        take a pass over the data when they are first read.

    Examples
    --------
    >>> import numpy as np, vmp
    >>> g = vmp.FactorGraph()
    >>> mean = g.add("mean", vmp.Normal(0, sd=10))
    >>> x = np.random.default_rng(0).normal(3.0, size=10_000)
    >>> _ = g.add("x", vmp.Normal(mean, sd=1), g.plate("row", len(x)), observed=x)
    >>> fit = vmp.infer_stochastic(g, over="row", batch_size=500, epochs=2)
    >>> print(f"{fit['mean'].mean:.1f} +- {fit['mean'].sd:.2f} after {fit.sweeps} steps")
    3.0 +- 0.01 after 40 steps
    """
    require_count("batch_size", batch_size)
    if threads is not None:
        require_count("threads", threads)
    if isinstance(epochs, bool) or not (isinstance(epochs, numbers.Real) and 0 <= float(epochs) < math.inf):
        raise ModelError(f"epochs must be a finite number that is not negative, and is {epochs!r}.")
    if callback is not None and not callable(callback):
        raise ModelError(f"callback must be a function of the run, and {callback!r} is not.")
    with using_threads(threads), checkpointing(callback) as finished:
        with using_device(device):
            run = Stochastic(Split(graph, over), batch_size, epochs, step_size, q, seed, init)
            run.history.stop_reason = run.finish(callback)
            fit = run.posterior()
        ended = run.sees_all and fit.stop_reason == "epochs"
        return finished(conditioned(fit, fit.heard, Settings()) if ended else fit)


def _default_steps(steps: int, per_epoch: int, head_start: float) -> StepSize:
    """Steps that shrink slowly for about the first half of a run, to travel, and then average all later batches.

    The average is over whole epochs where it can be, so that it weighs all rows alike. The start is worth
    `head_start` batches.
    """
    turn = steps // 2 // per_epoch * per_epoch or steps // 2

    def size(step: int) -> float:
        return 1 / (min((min(step, turn) + 1 + head_start) ** 0.6, per_epoch) + max(step - turn, 0))

    return size if per_epoch > 1 else lambda _: 1.0


def _by_groups(split: Split, batch_size: int) -> Split:
    """The split over a plate that the rows look up, if a batch would miss most of its elements.

    As a global variable, a user's taste would move on one rating, multiplied to stand for them all. So a batch
    takes whole users, where the model allows that.
    """
    for plate, index in split.groups.items():
        missed, small = 2 * plate.size > batch_size, 8 * split.over.size < batch_size * plate.size
        if missed and small and split.over.size > batch_size and not index.unloaded:
            with suppress(ModelError):
                if (wider := Split(split.graph, plate)).names >= split.names and wider.size > 1:
                    return wider
    return split


class Stochastic:
    """A run of `total` steps, of which `steps` are done. `posterior()` is q as it is now."""

    def __init__(
        self, split: Split, batch_size: int, epochs: float, step_size: Any, q: str, seed: Any, init: Any
    ) -> None:
        split.require_units()
        for node, values in split.sources.items():
            if node.unloaded and not isinstance(values, np.ndarray):
                raise DataError(
                    f"{node.name!r} is a Dask array, and a random batch of it would compute all its chunks. Call "
                    ".compute() on the data first, store it as a memory map, feed its chunks to vmp.Stream, or use "
                    "vmp.infer(g, over=..., client=...)."
                )
        if step_size is not None and not callable(step_size):
            _checked(step_size)
        self._began, self._rng = time.perf_counter(), generator(seed)
        self._split = _by_groups(split, batch_size)
        self._widened = self._split is not split
        self._per_epoch = min(math.ceil(split.over.size / batch_size), self._split.size)
        self.total, self.history = math.ceil(epochs * self._per_epoch), History()
        self._batches = batches(self._split.size, self._per_epoch, self._rng)
        self._shards, self._updates = Shards(self._split), 0
        self._start(q, seed, init, searching=init is None and (self._per_epoch > 1 or step_size is None))
        if step_size is None:
            step_size = _default_steps(self.total, self._per_epoch, self._per_epoch / self._shard.scale)
        self._step_size: StepSize = step_size if callable(step_size) else lambda _: step_size

    @property
    def steps(self) -> int:
        return len(self.history.trace)

    @property
    def sees_all(self) -> bool:
        """Whether the run visits every row, so that one more pass costs little beside it."""
        return self.total >= self._per_epoch

    def _start(self, q: str, seed: Any, init: Any, searching: bool) -> None:
        """From a sample of the units, or from them all if they are one batch."""
        split = self._split
        graph, size, plan = split.graph, split.size, partial(planned, conditions=self.sees_all)
        if self._per_epoch > 1:
            affordable = _PILOT_ENTRIES * split.size // max(split.entries, 1)
            size = max(split.size // self._per_epoch, min(split.size // 4, _PILOT_UNITS, affordable))
            size = min(max(size, split.fewest * split.size // split.elements), split.size)
            units, needed = split.sample(size, self._rng), self._pairing_rows(q)
            if needed is not None and size < split.size:
                size = len(units := np.union1d(units, needed))
            graph, init = split.subgraph(units), global_start(split, init)
            choose(split, q, graph, apart=(lambda _: False) if needed is None else None, stores=split.local, plan=plan)
        else:
            graph = chosen(split, q, plan)
            self._split = Split(graph, split.over)
        self._shard = shard = Shard(graph, split.names, scale=split.size / size)
        work = sum(qfactor.weight * getattr(qfactor.variables[0].family, "states", 1) for qfactor in shard.qfactors)
        sweeps = int(np.clip(_PILOT_WORK // max(work, 8 * shard.elements), *_PILOT_SWEEPS))
        shard.engine.load(
            pilot(graph, size, sweeps, seed).saved if searching else Engine(graph, seed, init, q=None).__getstate__()
        )
        if searching and self._per_epoch > 1:
            self._sweep(1.0, local=False)
            shard.soften(shard.scale)

    def _pairing_rows(self, q: str) -> np.ndarray | None:
        """Those that let a joint hold crossed groupings whole, if it is small enough to be solved in every step."""
        split = self._split
        indices = {index for index, plate in split.indices if plate in split.groups}
        crossed = len(indices) > 1 and sum(plate.size for plate in split.groups) <= _JOINED
        at_hand = q == AUTO and self.sees_all and not any(index.unloaded for index in indices)
        return pairing_rows(split, _PAIRS) if crossed and at_hand else None

    def _sweep(self, size: float, local: bool) -> None:
        """Moves each shared q-factor by `size` of the way to where it would be if all the data were like this batch."""
        shard = self._shard
        now = {key: x for qfactor in shard.shared for key, x in named(qfactor.natural(qfactor.belief)).items()}
        shard.weigh(combined((1 - size, now)), size, size * shard.scale)
        for block in shard.engine.blocks:
            if local or not (block.factor or shard.is_local(block.anchor)):
                shard.engine.update(block)
        shard.weigh({})

    def _step(self, known: Globals) -> None:
        whole = self._per_epoch == 1
        size = _checked(self._step_size(self.steps))
        if not whole:
            units = next(self._batches)
            self._shard = self._shards.on(units, known)
            stepped = any(map(self._shard.engine.is_stepped, self._shard.local_qfactors))
            self._shard.settle(_CLOSELY if stepped else ROUGHLY)
        shard, history = self._shard, self.history
        self._sweep(size, local=whole)
        with np.errstate(all="ignore"):
            estimate = shard.global_elbo() + shard.scale * (shard.local_elbo() + shard.corrections(bound=False))
        shard.engine.require_possible(estimate if math.isfinite(estimate) else shard.engine.elbo())
        self._updates, shard.engine.updates = self._updates + shard.engine.updates, 0
        history.trace.append(estimate)
        history.seconds.append(time.perf_counter() - self._began)
        history.updates.append(self._updates)

    def finish(self, callback: Callable[["Stochastic"], Any] | None) -> str:
        """Takes the remaining steps, and says why they ended."""
        while self.steps < self.total:
            known = self._shard.known()
            try:
                self._step(known)
                if callback is not None and callback(self) in (True,):
                    return "callback"
            except KeyboardInterrupt:
                self._shard = Shard(self._shard.graph, self._split.names, known, self._shard.scale)
                self._shard.settle(ROUGHLY)
                warnings.warn("the run was interrupted; the fit holds its last posterior.", ConvergenceWarning, 3)
                return "interrupted"
        return "epochs"

    def posterior(self) -> SplitFit:
        now = self.history
        history = History(list(now.trace), list(now.seconds), list(now.updates), now.stop_reason)
        fit, known = Fit(self._shard.engine, history), self._shard.known()
        if is_on():
            fit, known = on_host(fit), deepcopy(known)
        return SplitFit(self._split, fit, known, self._widened, fit.resume if self._per_epoch == 1 else None)


def _shuffled(positions: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Some entries of a permutation of 0 to size - 1, which the unsigned `keys` (rounds, 2) choose.

    Each round permutes the numbers under a power of two. One that lands past `size` goes round again.
    """
    bits = max(int(size - 1).bit_length(), 2)
    mask, half = np.uint64(2**bits - 1), np.uint64(bits // 2)
    result, waiting = positions.astype(np.uint64), np.arange(len(positions))
    while len(waiting):
        values = result[waiting]
        for multiplier, offset in keys:
            values = (values * (multiplier | np.uint64(1)) + offset) & mask
            values ^= values >> half
        result[waiting] = values
        waiting = waiting[values >= size]
    return result.astype(np.intp)


def batches(size: int, per_epoch: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Without end: `per_epoch` sorted batches of nearly equal size that part 0 to size - 1, in a new way each time.

    It makes no array as long as the data.
    """
    group = max(1, _AT_ONCE * per_epoch // size)
    while True:
        keys = rng.integers(2**63, size=(4, 2), dtype=np.uint64)
        for first in range(0, per_epoch, group):
            ends = np.array([i * size // per_epoch for i in range(first, min(first + group, per_epoch) + 1)])
            units = _shuffled(np.arange(ends[0], ends[-1]), size, keys)
            yield from map(np.sort, np.split(units, ends[1:-1] - ends[0]))


def _checked(size: Any) -> float:
    if isinstance(size, bool) or not (isinstance(size, numbers.Real) and 0 < float(size) <= 1):
        raise ModelError(f"step_size must be over 0 and at most 1, or a function that gives that, and is {size!r}.")
    return float(size)
