"""`infer_stochastic`: natural-gradient steps on minibatches."""

import math
import numbers
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from ...errors import ConvergenceWarning, ModelError
from ...graph.factor_graph import FactorGraph
from ...kernels.device import is_on, using_device
from ...kernels.threads import using_threads
from ...schedules import Cyclic
from ..batch import on_host
from ..engine import Engine
from ..fit import Fit, History
from ..search import search
from ..settings import Settings, require_count
from .refill import Shards
from .sampling import batches
from .shard import ROUGHLY, Shard, combined, named
from .split import Split
from .split_fit import SplitFit

StepSize = Callable[[int], float]

_PILOT_UNITS = 8192
_PILOT_ENTRIES = 2**18
_PILOT_SWEEPS = 5, 30
_PILOT_VISITS = 2**19  # rows times sweeps


def infer_stochastic(
    graph: FactorGraph,
    over: str,
    batch_size: int = 1024,
    epochs: float = 5,
    *,
    seed: Any = 0,
    step_size: float | StepSize | None = None,
    init: Fit | Mapping[str, Any] | None = None,
    callback: Callable[["Stochastic"], Any] | None = None,
    threads: int | None = None,
    device: str = "cpu",
) -> Fit:
    """Fits a graph by stochastic variational inference, on random batches of the plate `over`.

    `epochs` counts passes over the data, and may be a fraction. `step_size` is a number in (0, 1], or a function
    from the step's number 0, 1, ... to one. `callback(run)` follows each step, and may return True to stop.
    """
    require_count("batch_size", batch_size)
    if threads is not None:
        require_count("threads", threads)
    if isinstance(epochs, bool) or not (isinstance(epochs, numbers.Real) and 0 <= float(epochs) < math.inf):
        raise ModelError(f"epochs must be a finite number that is not negative, and is {epochs!r}.")
    if callback is not None and not callable(callback):
        raise ModelError(f"callback must be a function of the run, and {callback!r} is not.")
    with using_device(device), using_threads(threads):
        run = Stochastic(Split(graph, over), batch_size, epochs, step_size, seed, init)
        run.history.stop_reason = run.finish(callback)
        return run.posterior()


def default_steps(steps: int, share: float, head_start: float) -> StepSize:
    """Steps that shrink slowly for the first half of a run, to travel, and then average all later batches.

    A batch is `share` of the data, and the start is worth `head_start` batches.
    """

    def travelling(step: int) -> float:
        return max((step + 1 + head_start) ** -0.6, share)

    def size(step: int) -> float:
        return 1.0 if share == 1 else 1 / (1 / travelling(min(step, steps // 2)) + max(step - steps // 2, 0))

    return size


class Stochastic:
    """A run of `total` steps, of which `steps` are done. `posterior()` is q as it is now."""

    def __init__(self, split: Split, batch_size: int, epochs: float, step_size: Any, seed: Any, init: Any) -> None:
        split.require_units()
        split.require_random_access()
        self._began, self._split, self._rng = time.perf_counter(), split, np.random.default_rng(seed)
        self._per_epoch = min(math.ceil(split.over.size / batch_size), split.size)
        self.total, self.history = math.ceil(epochs * self._per_epoch), History()
        self._batches: Iterator[np.ndarray] = batches(split.size, self._per_epoch, self._rng)
        self._shards, self._updates = Shards(split), 0
        if step_size is not None and not callable(step_size):
            _checked(step_size)
        pilot = self._start(seed, init)
        if step_size is None:
            step_size = default_steps(self.total, 1 / self._per_epoch, pilot * self._per_epoch / split.size)
        self._step_size: StepSize = step_size if callable(step_size) else lambda _: step_size

    @property
    def steps(self) -> int:
        return len(self.history.trace)

    def _start(self, seed: Any, init: Any) -> int:
        """Starts as batch inference does if a batch is all the data; else from a batch fit to a pilot sample."""
        split = self._split
        if self._per_epoch == 1:
            size, graph = split.size, split.graph
        else:
            affordable = _PILOT_ENTRIES * split.size // max(split.entries, 1)
            size = max(split.size // self._per_epoch, min(split.size // 4, _PILOT_UNITS, affordable))
            graph = split.subgraph(split.sample(size, self._rng))
            init = split.global_start(init)
        if self._per_epoch == 1 or init is not None:
            saved = Engine(graph, seed, init).__getstate__()
        else:
            rows = sum(graph[name].size for name in split.names)
            sweeps = int(np.clip(_PILOT_VISITS // rows, *_PILOT_SWEEPS))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)
                settings = Settings(Cyclic(), sweeps, 1e-5 * size, math.inf, accelerate=True)
                saved = search(Engine(graph, seed), settings).saved
        self._shard = Shard(graph, split.names, scale=split.size / size)
        self._shard.load(saved)
        if self._per_epoch > 1 and init is None:
            self._sweep(1.0, local=False)
            self._shard.soften(self._shard.scale)
        return size

    def _sweep(self, size: float, local: bool) -> None:
        """Moves each shared site by `size` of the way to where it would be if all the data were like this batch."""
        shard = self._shard
        now = {key: x for site in shard.shared for key, x in named(site.natural(site.belief)).items()}
        shard.weigh(combined((1 - size, now)), size, size * shard.scale)
        for block in shard.blocks:
            if local or not shard.is_local(block.anchor):
                shard.update(block)
        shard.weigh({})

    def step(self) -> None:
        whole = self._per_epoch == 1
        size = _checked(self._step_size(self.steps))
        if not whole:
            units = next(self._batches)
            self._shard = self._shards.on(units, self._shard.known())
            self._shard.settle(ROUGHLY)
        shard, history = self._shard, self.history
        self._sweep(size, local=whole)
        with np.errstate(all="ignore"):
            estimate = shard.global_elbo() + shard.scale * shard.local_elbo()
        shard.require_possible(estimate if math.isfinite(estimate) else shard.elbo())
        self._updates, shard.updates = self._updates + shard.updates, 0
        history.trace.append(estimate)
        history.seconds.append(time.perf_counter() - self._began)
        history.updates.append(self._updates)

    def finish(self, callback: Callable[["Stochastic"], Any] | None) -> str:
        """Takes the remaining steps, and says why they ended."""
        while self.steps < self.total:
            self.step()
            if callback is not None and callback(self) in (True,):
                return "callback"
        return "epochs"

    def posterior(self) -> Fit:
        now = self.history
        history = History(list(now.trace), list(now.seconds), list(now.updates), now.stop_reason)
        fit, known = Fit(self._shard, history), self._shard.known()
        if is_on():
            fit, known = on_host(fit), deepcopy(known)
        return fit if self._per_epoch == 1 else SplitFit(self._split, fit, known)


def _checked(size: Any) -> float:
    if isinstance(size, bool) or not (isinstance(size, numbers.Real) and 0 < float(size) <= 1):
        raise ModelError(f"step_size must be over 0 and at most 1, or a function that gives that, and is {size!r}.")
    return float(size)
