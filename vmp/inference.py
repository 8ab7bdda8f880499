"""`infer`: fit a graph to all its data at once."""

from collections.abc import Callable, Mapping
from typing import Any

from .errors import ModelError
from .fitting.checkpoints import checkpointing
from .fitting.conditioning.driver import Driver
from .fitting.engine import Engine
from .fitting.fit import Fit, on_host
from .fitting.network import fit_network
from .fitting.refitting import Engines
from .fitting.search.restarts import search
from .fitting.settings import Schedule, Settings
from .graph.factor import VMP, require_rule
from .graph.factor_graph import FactorGraph
from .graph.groups import AUTO
from .kernels.device import using_device
from .kernels.threads import using_threads


def infer(
    graph: FactorGraph,
    schedule: str | Schedule = "cyclic",
    *,
    q: str = "auto",
    rule: str | None = None,
    seed: Any = 0,
    init: Fit | Mapping[str, Any] | None = None,
    restarts: int | None = None,
    max_sweeps: int = 2000,
    tol: float = 1e-4,
    param_tol: float = 1e-3,
    accelerate: bool = True,
    moves: bool | None = None,
    anneal: int = 0,
    callback: Callable[[Engine], Any] | None = None,
    progress: bool | None = None,
    threads: int | None = None,
    over: str | None = None,
    client: Any = None,
    device: str = "cpu",
) -> Fit:
    """Fits a graph by coordinate ascent, and leaves the graph as it was.

    - `schedule`: "cyclic", "random", "residual", or a callable that yields one sweep's updates.
    - `rule`: "vmp", or "ep" for expectation propagation on every factor that can take it. A factor's own `rule=`
      holds. By default `q="auto"` chooses for each factor, and `q="mean-field"` means "vmp".
    - `init`: an earlier fit, or starting values by name.
    - `restarts`: the number of starts. By default, as many as it takes to find the best optimum more
      than once, within a budget. A model with one optimum gets one start.
    - `tol`, `param_tol`: how near the fixed point a converged run is, in nats of ELBO and in posterior
      sds. `tol=0` runs all `max_sweeps`, and by default makes no restarts or moves.
    - `accelerate`: extrapolate between sweeps, and rotate factor models.
    - `moves`: split and merge a mixture's components.
    - `anneal`: a number of tempered sweeps to make before each run.
    - `callback(engine)`: runs after each sweep, and may return True to stop.
    - `progress`: by default, a bar on an interactive run of over a second.
    - `threads`: by default, every core that the environment and the container allow. The result does not depend on it.
    - `over`, `client`: split this plate among the workers of a Dask client.
    - `device`: "cuda" runs the large arrays on a GPU.

    Ctrl-C ends the run and returns the best posterior so far.
    """
    settings = Settings.checked(
        schedule, max_sweeps, tol, param_tol, accelerate, restarts, callback, progress, threads, moves, anneal
    )
    plain = all(option is None for option in (rule, init, callback, over, client)) and schedule == "cyclic"
    if plain and q == AUTO and device == "cpu" and tol and max_sweeps and (exact := fit_network(graph, threads)):
        return exact
    with using_device(device), using_threads(threads), checkpointing(callback) as finished:
        if client is not None:
            if device != "cpu":
                raise ModelError("a run uses either a cluster or a GPU. Leave out client or device.")
            if require_rule(rule) not in (None, VMP):
                raise ModelError("a cluster keeps no stored messages. Leave out rule or client.")
            from .scale.distributed import distributed_engine

            return finished(search(*distributed_engine(graph, q, seed, init, over, client, settings)))
        if over is not None:
            raise ModelError("over= splits the data among client's workers. For minibatches, use infer_stochastic.")
        with Engines(graph, reuse=device == "cpu" and callback is None) as engines:
            fit = Driver(seed, q, rule, engines).fit(graph, init, settings)
        return finished(fit if device == "cpu" else on_host(fit))
