"""The result of inference."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..engine.core import Core, State
from ..engine.program import Program
from ..errors import ModelError
from ..graph.batching import Batching
from ..graph.factor_graph import FactorGraph
from ..graph.nodes import Variable
from .marginal import Marginal


class Restart(NamedTuple):
    """How one start ended. Those that share an `optimum` reached the same one; 0 is the best, None is unknown."""

    elbo: float
    sweeps: int
    stop_reason: str
    optimum: int | None = None


@dataclass
class History:
    """How a run went."""

    trace: list[float] = field(default_factory=list)  # the ELBO after each sweep
    seconds: list[float] = field(default_factory=list)  # the time spent by the end of each sweep
    updates: list[int] = field(default_factory=list)  # the element updates made by then
    stop_reason: str = "not run"
    restarts: tuple[Restart, ...] = ()
    recording: Any = None  # what a report replays


class UnknownVariable(ModelError, KeyError):
    __str__ = ModelError.__str__


class Fit:
    """A posterior, and how it was reached. `fit[name]` is a variable's marginal under q.

    `elbo` is the bound in nats with every constant, `graph` is the model as it was when fitted,
    and `updates` counts element updates.
    """

    def __init__(self, engine: Core, history: History | None = None) -> None:
        self.graph, self.elbo, self.history = engine.graph, engine.elbo(), history or History()
        self.updates = self.history.updates[-1] if self.history.updates else engine.updates
        self.saved = engine.__getstate__()
        self._compiled = engine.batching, engine.program, engine.state()

    @property
    def trace(self) -> np.ndarray:
        """The ELBO after each sweep."""
        return np.array(self.history.trace)

    @property
    def sweeps(self) -> int:
        return len(self.history.trace)

    @property
    def stop_reason(self) -> str:
        """ "converged", "max_sweeps", "callback" or "interrupted"; "not run" for an engine's posterior."""
        return self.history.stop_reason

    @property
    def converged(self) -> bool:
        return self.stop_reason == "converged"

    @property
    def restarts(self) -> tuple[Restart, ...]:
        return self.history.restarts

    def resume(self) -> Core:
        """A new engine that holds this posterior."""
        engine = Core.__new__(Core)
        engine.__setstate__(self.saved)
        return engine

    @cached_property
    def _compiled(self) -> tuple[Batching, Program, State]:
        engine = self.resume()
        return engine.batching, engine.program, engine.state()

    @property
    def compiled_graph(self) -> FactorGraph:
        """The graph with like nodes folded together."""
        return self._compiled[0].graph

    def belief(self, variable: Variable) -> tuple[Any, Any]:
        """The site of a variable of the compiled graph, and its belief."""
        _, program, state = self._compiled
        site = program.site_of[variable]
        return site, state.beliefs[program.position[site]]

    def __getitem__(self, name: str | Variable) -> Marginal:
        name = getattr(name, "name", name)  # type: ignore[arg-type]
        if name not in self:
            state = (
                "is observed, so it has no posterior"
                if isinstance(self.graph.nodes.get(name), Variable)
                else "is not a variable"
            )
            raise UnknownVariable(f"{name!r} {state}. The latent variables are {list(self)[:20]}.")
        variable, position = self._compiled[0].place(self.graph[name])
        site, belief = self.belief(variable)
        marginal = site.marginal(belief, variable)
        if variable in site.origins:
            marginal = marginal.shifted(site.origins[variable])
        if position is not None:
            marginal = marginal.map(lambda array: array[position if len(array) > 1 else 0, ...])
        return Marginal(name, self.graph[name].plates, marginal)

    def __contains__(self, name: object) -> bool:
        batching, program, _ = self._compiled
        return name in self.graph and batching.place(self.graph[name]).node in program.site_of  # type: ignore[index]

    def __iter__(self) -> Iterator[str]:
        """The names of the latent variables."""
        return (variable.name for variable in self.graph.variables if variable.name in self)

    def linear_response(self, name: Any, *others: Any) -> Any:
        """The `.sd` and `.cov` of variables, corrected for the dependence that q leaves out."""
        from .linear_response import linear_response

        return linear_response(self, name, *others)

    def summary(self, *names: Any, **options: Any) -> Any:
        """A table of estimates, labelled by plate."""
        from .summary import summarize

        return summarize(self, *names, **options)

    def save(self, path: Any, **options: Any) -> None:
        """Writes the model and the posterior to one file, which `vmp.load` reads."""
        from .storage import save

        save(self, path, **options)

    def draw(self, path: Any = None, **options: Any) -> Any:
        """A picture of the graph with its posteriors."""
        from .. import viz

        return viz.draw(self, path, **options)

    def report(self, path: Any) -> Any:
        """Writes an HTML page about the model and the run."""
        from .. import viz

        return viz.report(self, path)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> Any:
        from .. import viz

        return viz.mimebundle(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    def __repr__(self) -> str:
        names = list(self)
        listed = ", ".join(names[:12]) + (f" and {len(names) - 12:,} more" if len(names) > 12 else "")
        return f"Fit(elbo={self.elbo:.10g}, {self.stop_reason} after {self.sweeps} sweeps; variables: {listed})"
