"""Saving a `Fit`, and loading it."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ...engine.collapsed import CollapsedSite
from ...engine.core import Core, State
from ...engine.program import Program
from ...errors import ModelError
from ...graph.batching import Batching
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import Data, FactorNode, Variable
from ..fit import Fit, History, Restart, UnknownVariable
from ..marginal import Marginal
from . import archive
from .model import ModelReader, ModelWriter
from .posterior import Stated, origins_of, set_beliefs, state_beliefs
from .values import Reader, Writer, by_name
from .without_data import is_absent, refuse


def save(fit: Fit, path: Any, data: bool | Collection[str] = True, extra: Mapping[str, Any] | None = None) -> None:
    """Writes a fit to one file, which replaces any earlier one only when it is whole.

    With `data=False` the observed values and `g.data` are left out; a list of names keeps just those.
    `extra` is any further arrays and settings, which `read` gives back.
    """
    values, left_out = Writer(), _left_out(fit.graph, data)
    batching, program, state = fit._compiled
    beliefs = state_beliefs(batching, program, state, _needing_data(batching, program, left_out))
    kept = [fit.graph[name] for stated in beliefs for name in stated.variables]
    kept += [node for node in fit.graph.nodes.values() if _has_values(node) and node not in left_out]
    rows = {plate for node in left_out for plate in node.plates} - {plate for node in kept for plate in node.plates}
    document = {
        "model": ModelWriter(values, left_out | rows).graph(fit.graph),
        "beliefs": [stated.encoded(values) for stated in beliefs],
        "run": values.each(_run(fit)),
    }
    values.context = "extra"
    document["extra"] = values.encode(dict(extra or {}))
    archive.write(path, {"custom": list(values.custom)} | document, values.arrays)


def load(path: Any, custom: Any = ()) -> Fit:
    """The fit that `fit.save(path)` wrote.

    A file holds no code. `custom` gives the model's own factors, families and functions, as a list or by name.
    """
    return read(path, custom)[0]


def read(path: Any, custom: Any = ()) -> tuple[Fit, dict[str, Any]]:
    """The fit, and the `extra` that was saved with it."""
    supplied = by_name(custom)
    with archive.opened(path) as (document, array), np.errstate(all="ignore"):
        values = Reader(array, supplied, document["custom"])
        graph = ModelReader(values).graph(document["model"])
        beliefs = [Stated.decoded(entry, values) for entry in document["beliefs"]]
        run = values.each(document["run"])
        lists = (run[name].tolist() for name in ("trace", "seconds", "updates"))
        history = History(*lists, run["stop_reason"], tuple(Restart(*restart) for restart in run["restarts"]))  # type: ignore
        if any(map(is_absent, graph.nodes.values())):
            fit: Fit = FitWithoutData(graph, beliefs, history)
        else:
            fit = Fit(_engine(graph, beliefs), history)
        fit.elbo, fit.updates = float(run["elbo"]), int(run["total_updates"])
        return fit, values.decode(document["extra"])


def _run(fit: Fit) -> dict[str, Any]:
    history = fit.history
    return {
        "elbo": float(fit.elbo),
        "trace": np.array(history.trace, dtype=float),
        "seconds": np.array(history.seconds, dtype=float),
        "updates": np.array(history.updates, dtype=np.int64),
        "total_updates": int(fit.updates),
        "stop_reason": history.stop_reason,
        "restarts": [[x.elbo, x.sweeps, x.stop_reason, x.optimum] for x in history.restarts],
    }


def _engine(graph: FactorGraph, beliefs: list[Stated]) -> Core:
    engine = Core(graph)
    if origins := origins_of(beliefs, engine.batching):
        engine.restore(State(origins, []))
    set_beliefs(beliefs, engine.batching, engine.program)
    return engine


# Without the data


def _has_values(node: Any) -> bool:
    return isinstance(node, Data) or (isinstance(node, Variable) and node.observed is not None)


def _left_out(graph: FactorGraph, data: Any) -> set[Any]:
    nodes = {name: node for name, node in graph.nodes.items() if _has_values(node)}
    if isinstance(data, bool | np.bool_):
        data = nodes if data else ()
    elif isinstance(data, str) or not isinstance(data, Collection) or not all(name in nodes for name in data):
        raise ModelError(f"data is True, False, or a list of names among {list(nodes)[:20]}, and {data!r} is not.")
    return {node for name, node in nodes.items() if name not in data or is_absent(node)}


def _needing_data(batching: Batching, program: Program, left_out: set[Any]) -> set[Any]:
    """The sites whose beliefs are read together with the data: missing entries, and what is never stored."""
    own = {program.site_of.get(batching.place(node).node) for node in left_out}
    return own | {site for site in program.sites if left_out and isinstance(site, CollapsedSite)}


class FitWithoutData(Fit):
    """A fit that holds q, and answers for new data, but cannot return to the data that it was fitted to."""

    def __init__(self, graph: FactorGraph, beliefs: list[Stated], history: History) -> None:
        self.graph, self.history, self._beliefs = graph, history, beliefs
        self._compiled  # noqa: B018 (a damaged file is refused when it is loaded)

    @cached_property
    def _compiled(self) -> tuple[Batching, Program, State]:
        """Of the variables that have beliefs, and the factors that read nothing else."""
        graph, believed = self.graph.without_nodes(), {name for stated in self._beliefs for name in stated.variables}
        for node in self.graph.nodes.values():
            if isinstance(node, FactorNode):
                present = all(source.name in graph for source in (*node.inputs, *node.variables))
            else:
                present = not is_absent(node) and (not isinstance(node, Variable) or node.complete)
            if present or node.name in believed:
                graph.put(node)
        batching = Batching(graph)
        program = Program(batching.graph, origins_of(self._beliefs, batching), collapse=False)
        set_beliefs(self._beliefs, batching, program)
        return batching, program, State(program.origins, [site.snapshot() for site in program.sites])

    def resume(self) -> Core:
        refuse(next(name for name, node in self.graph.nodes.items() if is_absent(node)))

    def __getitem__(self, name: Any) -> Marginal:
        node = self.graph.nodes.get(getattr(name, "name", name))
        if isinstance(node, Variable) and node.name not in self and (is_absent(node) or not node.complete):
            raise UnknownVariable(
                f"{node.name!r} is read from the data, which was left out of the saved file. "
                f"Use fit.predict({node.name!r}, data)."
            )
        return super().__getitem__(name)
