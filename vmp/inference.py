"""`infer`: fit a graph to all its data at once."""

from collections.abc import Callable, Mapping
from typing import Any

from .errors import ModelError
from .fitting.checkpoints import checkpointing
from .fitting.conditioning.driver import Driver
from .fitting.conditioning.filtered import fit_filtered
from .fitting.engine import Engine
from .fitting.fit import Fit, on_host
from .fitting.network import fit_network
from .fitting.refitting import Engines
from .fitting.settings import Schedule, Settings
from .graph.factor import VMP, require_rule
from .graph.factor_graph import FactorGraph
from .graph.groups import AUTO
from .kernels.device import using_device
from .kernels.memory import Garbage
from .kernels.threads import using_threads

_SPENT = Garbage(2**25)  # a collection takes about as long as a fit of a tenth of this


def _entries(graph: Any) -> int:
    """Of the data that a graph holds. Anything else is refused later."""
    nodes = graph.nodes.values() if isinstance(graph, FactorGraph) else ()
    arrays = (vars(node).get("values", vars(node).get("observed")) for node in nodes)
    return sum(array.size for array in arrays if array is not None)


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
    tol: float | None = None,
    param_tol: float | None = None,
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

    Ctrl-C ends the run and returns the best posterior so far.

    Parameters
    ----------
    graph : FactorGraph
    schedule : str or callable
        "cyclic", "random", "residual" or "splash"; or a function of the `Engine` that yields one sweep's updates.
    q : str
        "auto" takes the richest q that is cheap for this graph. "mean-field" takes one factor for each variable and
        element, but for `g.joint` and `g.chain`.
    rule : str, optional
        "vmp"; or "ep", also called "bp", on every factor that can take it. A factor's own `rule=` holds. By default
        `q="auto"` chooses for each factor, and `q="mean-field"` means "vmp".
    seed : int or numpy.random.Generator
        For the starts, the moves and a random schedule.
    init : Fit or dict, optional
        An earlier fit to start from, or starting values (*plates, *shape) by name.
    restarts : int, optional
        The number of starts. By default, as many as it takes to find the best optimum more than once, within a
        budget, and one where the model has one optimum. A mixture's are made side by side, before its run.
    max_sweeps : int
        For each start.
    tol, param_tol : float, optional
        How near the fixed point a converged run is, in nats of ELBO and in posterior sds. If only one is given, the
        other is 1e-4 nats or 1e-3 sds. With neither, a run stops once no answer can move by more than a few hundredths
        of its sd, and does not wait for components that only drift. `tol=0` runs all `max_sweeps`, and by default
        makes no restarts or moves.
    accelerate : bool
        Whether to extrapolate between sweeps, and rotate factor models.
    moves : bool, optional
        Whether to split and merge a mixture's components. By default, wherever the run climbs the ELBO.
    anneal : int
        A number of tempered sweeps to make before each run. It tempers the ELBO, so `rule` is then "vmp" by default.
    callback : callable, optional
        It is given the engine after each sweep, and may return True to stop.
    progress : bool, optional
        By default, a bar on an interactive run of over a second.
    threads : int, optional
        By default, every core that the environment and the container allow. The result does not depend on it.
    over : str, optional
        The plate to split among the workers of `client`.
    client : distributed.Client, optional
    device : str
        "cpu", or "cuda" to run the large arrays on a GPU.

    Returns
    -------
    Fit
        `fit[name]` is a marginal, whose `mean` and `sd` are (*plates, *shape). `fit.approximation` says what q is.

    Raises
    ------
    ModelError, DataError, NumericalError
        For a graph or option that cannot be served, data of probability zero, and an update that is not finite.

    Warns
    -----
    ConvergenceWarning
        If the run reaches `max_sweeps`, oscillates or is interrupted. `fit.stop_reason` says which.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> mean = g.add("mean", vmp.Normal(0, sd=1))
    >>> _ = g.add("y", vmp.Normal(mean, sd=1), g.plate("row", 3), observed=[1.0, 2.0, 5.0])
    >>> fit = vmp.infer(g)
    >>> print(fit.converged, fit["mean"].mean.round(3), fit["mean"].sd.round(3))
    True 2.0 0.5
    """
    settings = Settings.checked(
        schedule, max_sweeps, tol, param_tol, accelerate, restarts, callback, progress, threads, moves, anneal
    )
    _SPENT.expect(_entries(graph))
    rule = VMP if anneal and rule is None else rule
    plain = all(option is None for option in (rule, init, callback, over, client)) and schedule == "cyclic"
    plain = plain and q == AUTO and device == "cpu" and tol != 0 and max_sweeps > 0
    if plain and (exact := fit_network(graph, threads)):
        return exact
    with using_device(device), using_threads(threads), checkpointing(callback) as finished:
        if plain and (filtered := fit_filtered(graph, seed, settings)):
            return filtered
        if client is not None:
            if device != "cpu":
                raise ModelError("a run uses either a cluster or a GPU. Leave out client or device.")
            from .scale.distributed import fit_on_cluster

            return finished(fit_on_cluster(graph, q, require_rule(rule), seed, init, over, client, settings))
        if over is not None:
            raise ModelError("over= splits the data among client's workers. For minibatches, use infer_stochastic.")
        with Engines(graph, reuse=device == "cpu" and callback is None) as engines:
            fit = Driver(seed, q, rule, engines).fit(graph, init, settings)
        return finished(fit if device == "cpu" else on_host(fit))
