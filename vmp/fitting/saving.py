"""Saving a `Fit`, and loading it."""

import warnings
from collections.abc import Collection, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..engine.choosing.barren import barren_variables
from ..engine.core import Core, State
from ..engine.qfactors.parameters import joint_pairs
from ..engine.snapshot import Snapshot
from ..errors import ModelError, UnknownName
from ..factors import MultivariateNormal, Normal
from ..families import Wishart
from ..graph.batching import Batching, folded_name
from ..graph.data.absent import is_absent, refuse
from ..graph.data.rows import holds_values, row_plates
from ..graph.factor_graph import FactorGraph
from ..graph.groups import AUTO, SCOPES
from ..graph.nodes import FactorNode, Variable
from ..io import archive
from ..io.model import ModelReader, ModelWriter
from ..io.posterior import Stated, origins_of, set_beliefs, state_beliefs
from ..io.values import Reader, Writer, by_name
from ..posterior.beliefs import Posterior
from ..posterior.correction.shifts import Corrections
from ..posterior.marginal import Marginal
from .fit import Fit
from .history import History, Restart
from .recording import Record, Recorder

# The file's names for the fields of a `Record`.
_RECORD = "blocks", "variables", "block", "sweep", "elements", "complete", "sites", "sampled", "residuals", "estimated"
_LATER = Record._fields[len(_RECORD) :]  # which an older file lacks


def save(
    fit: Fit,
    path: Any,
    data: bool | Collection[str] = True,
    extra: Mapping[str, Any] | None = None,
    part: tuple[Fit, Collection[str]] | None = None,
) -> None:
    """Writes a fit to one file, which replaces any earlier one only when it is whole.

    With `data=False` observed values, `g.data` and row labels are left out; a list of names keeps just those.
    `extra` is any further arrays and settings, and distributions under "priors", which `read` gives back. For a fit
    that never held its local beliefs, `part` is one that has the global ones, with the names of the local nodes; it
    serves if data is left out.
    """
    values, left_out = Writer(), _left_out(fit.graph, data)
    source, local = part if part and left_out else (fit, ())
    hidden = {node.name for node in left_out}
    if left_out:
        hidden |= {plate.name for plate in _unlabelled(fit.graph, left_out, _believed(source, {*local, *hidden}))}
    document = document_of(fit, values, hidden, source._posterior if source is not fit else None, local)
    values.context = "extra"
    extra = dict(extra or {})
    priors = {name: ModelWriter(values, ()).factor(x) for name, x in extra.pop("priors", {}).items()}
    document |= {"extra": values.encode(extra)} | ({"priors": priors} if priors else {})
    archive.write(path, {"custom": list(values.custom)} | document, values.arrays)


def document_of(
    fit: Fit, values: Writer, hidden: Collection[str], posterior: Posterior | None = None, local: Collection[str] = ()
) -> dict[str, Any]:
    """`hidden` names the nodes whose values, and the plates whose labels, stay out of the file."""
    if fit.mixture is not None:
        from .conditioning.storing import conditioned_document

        return conditioned_document(fit, values, hidden)
    posterior = posterior or fit._posterior
    beliefs = beliefs_of(posterior, {*local, *hidden})
    believed = {name for stated in beliefs for name in stated.variables if name not in hidden}
    # Otherwise the loaded fit finds the same by itself.
    solved = fit.graph.q == AUTO and (hidden or fit._uncorrected or fit._lacks_rows)
    return {
        "model": ModelWriter(values, hidden_nodes(fit.graph, hidden)).graph(fit.graph),
        "beliefs": [stated.encoded(values) for stated in beliefs],
        "run": values.each(_run(fit)),
        "messages": values.each({} if hidden else posterior.state.messages),  # a row's would give it away
        "corrections": values.encode(fit._corrections.stated(believed) if solved else None),
    }


def hidden_nodes(graph: FactorGraph, hidden: Collection[str]) -> set[Any]:
    return {node for name, node in graph.nodes.items() if name in hidden}


def beliefs_of(posterior: Posterior, hidden: Collection[str]) -> list[Stated]:
    return state_beliefs(posterior, _needing_data(posterior, set(hidden)))


def _believed(fit: Fit, hidden: Collection[str]) -> list[str]:
    """The variables whose beliefs a file holds."""
    if fit.graph.conditions:
        return [name for part in fit.mixture.parts for name in _believed(part, hidden)]
    return [name for stated in beliefs_of(fit._posterior, hidden) for name in stated.variables]


def load(path: Any, custom: Any = ()) -> Fit:
    """The fit that `fit.save(path)` wrote.

    Parameters
    ----------
    path : str or path
    custom : list or dict, optional
        The model's own factors, families and functions, as a list or by name. A file holds no code.

    Returns
    -------
    Fit
        It gives the answers that the saved one gave. If data was left out, it refuses those that need it.
    """
    return read(path, custom)[0]


def read(path: Any, custom: Any = ()) -> tuple[Fit, dict[str, Any]]:
    """The fit, and the `extra` that was saved with it."""
    supplied = by_name(custom)
    with archive.opened(path) as (document, array), np.errstate(all="ignore"):
        values = Reader(array, supplied, document["custom"])
        fit = fit_of(document, values, document["custom"])
        priors = {name: ModelReader(values).factor(x) for name, x in document.get("priors", {}).items()}
        return fit, values.decode(document["extra"]) | ({"priors": priors} if priors else {})


def fit_of(document: dict[str, Any], values: Reader, custom: list[str]) -> Fit:
    """`custom` names the code that the caller supplied, which the ELBO then checks."""
    if "conditioning" in document:
        from .conditioning.storing import conditioned_fit

        mixed: Any = conditioned_fit(document["conditioning"], values, custom)
        mixed.holds_all_data = mixed.first.holds_all_data
        return mixed
    graph = ModelReader(values).graph(document["model"])
    beliefs = [Stated.decoded(entry, values) for entry in document["beliefs"]]
    with_pairs(graph, beliefs)
    run = values.each(document["run"])
    lists = {name: run[name].tolist() for name in ("trace", "seconds", "updates")}
    restarts = tuple(Restart(*restart) for restart in run["restarts"])
    history = History(**lists, stop_reason=run["stop_reason"], restarts=restarts)
    if run["record"] is not None:
        later = {name: run["record"][name] for name in _LATER if name in run["record"]}
        history.recording = Recorder(Record(*(run["record"][name] for name in _RECORD), **later))
    if any(map(is_absent, graph.nodes.values())):
        fit: Fit = FitWithoutData(graph, beliefs, history)
    else:
        fit = Fit(_engine(graph, beliefs, values.each(document.get("messages", {}))), history)
        if custom and run["holds_all_data"]:
            _compare(fit.elbo, run["elbo"], run["elbo_se"], custom)
    fit.elbo, fit.updates = float(run["elbo"]), int(run["total_updates"])
    fit.log_evidence = float(run.get("log_evidence", fit.elbo))
    vars(fit).update(elbo_se=float(run["elbo_se"]), holds_all_data=bool(run["holds_all_data"]))
    fit.caveat, fit.sums_all_data = str(run.get("caveat", "")), bool(run.get("sums_all_data"))
    if (stated := values.decode(document.get("corrections"))) is not None:
        fit._corrections = Corrections.restored(stated, lambda name: graph[name].full_shape)
        fit._uncorrected = fit._corrections.otherwise
    return fit


def with_pairs(graph: FactorGraph, beliefs: list[Stated]) -> FactorGraph:
    joints = (stated for stated in beliefs if stated.kind == "joint")
    graph.pairs = dict(pair for stated in joints for pair in joint_pairs(_members(graph, stated), stated.parameters))
    return graph


def _members(graph: FactorGraph, joint: Stated) -> list[str]:
    """The names of a joint belief's variables, once they are folded."""
    group, names = graph.groups.of(graph[joint.variables[0]]), dict[str, str]()
    for run in group.folds if group else ():
        names |= dict.fromkeys((variable.name for variable in run), folded_name(run, graph))
    return list(dict.fromkeys(names.get(name, name) for name in joint.variables))


def posteriors_of(graph: FactorGraph, each: list[list[Stated]]) -> list[Posterior]:
    """Several sets of beliefs about one graph, which is compiled again only where their origins differ."""
    if any(map(is_absent, graph.nodes.values())):
        return [FitWithoutData(graph, beliefs, History())._posterior for beliefs in each]
    engine, found = Core(graph), []
    for beliefs in each:
        origins = origins_of(beliefs, engine.batching)
        if origins.keys() != engine.origins.keys() or not all(
            np.array_equal(x, engine.origins[v]) for v, x in origins.items()
        ):
            engine.restore(State(origins, []))
        set_beliefs(beliefs, engine.batching, engine.qfactor_of)
        found.append(Posterior.of(engine))
    return found


def _compare(found: float, saved: float, error: float, names: list[str]) -> None:
    """The ELBO is the one witness that the code supplied is the code that was fitted."""
    if found != saved and not abs(found - saved) <= 1e-6 * (1 + abs(saved)) + 5 * error:
        warnings.warn(
            f"with the supplied {names} the ELBO is {found:.10g}, and it was {saved:.10g} when saved. "
            "Perhaps this is not the code that was fitted.",
            stacklevel=4,
        )


def _run(fit: Fit) -> dict[str, Any]:
    history = fit.history
    return {
        "elbo": float(fit.elbo),
        "log_evidence": float(fit.log_evidence),
        "elbo_se": float(fit.elbo_se),
        "holds_all_data": fit.holds_all_data,
        "sums_all_data": fit.sums_all_data,
        "caveat": fit.caveat,
        "trace": np.array(history.trace, dtype=float),
        "seconds": np.array(history.seconds, dtype=float),
        "updates": np.array(history.updates, dtype=np.int64),
        "total_updates": int(fit.updates),
        "stop_reason": history.stop_reason,
        "record": None if history.recording is None else _record(history.recording.record()),
        "restarts": [[x.elbo, x.sweeps, x.stop_reason, x.optimum] for x in history.restarts],
    }


def _record(record: Record) -> dict[str, Any]:
    later = {name: getattr(record, name) for name in _LATER}
    return dict(zip(_RECORD, record)) | {name: value for name, value in later.items() if len(value)}


def _engine(graph: FactorGraph, beliefs: list[Stated], messages: Mapping[str, Any]) -> Core:
    engine = Core(graph)
    if origins := origins_of(beliefs, engine.batching):
        engine.restore(State(origins, []))
    engine.restore(State(engine.origins, [], messages))
    set_beliefs(beliefs, engine.batching, engine.qfactor_of)
    return engine


# Without the data


def _unlabelled(graph: FactorGraph, left_out: set[Any], believed: list[str]) -> set[Any]:
    """The plates whose labels and counts go with the data: its rows, and any other that carries nothing else."""
    carried = {plate for node in left_out for plate in node.plates}
    carried -= {plate for name in believed for plate in graph[name].plates}
    carried -= {variable.categories for variable in graph.variables}
    kept = (node for node in graph.nodes.values() if holds_values(node) and node not in left_out)
    return (carried | row_plates(graph, left_out)) - {plate for node in kept for plate in node.plates}


def _left_out(graph: FactorGraph, data: Any) -> set[Any]:
    nodes = {name: node for name, node in graph.nodes.items() if holds_values(node)}
    if isinstance(data, bool | np.bool_):
        data = nodes if data else ()
    elif isinstance(data, str) or not isinstance(data, Collection) or not all(name in nodes for name in data):
        raise ModelError(f"data is True, False, or a list of names among {list(nodes)[:20]}, and {data!r} is not.")
    kept = {*data, *(name for name, node in nodes.items() if getattr(node, "is_setting", False))}
    return {node for name, node in nodes.items() if name not in kept or is_absent(node)}


def _needing_data(posterior: Posterior, left_out: set[str]) -> set[Any]:
    """The q-factors whose beliefs are read together with the data: missing entries, and what is never stored."""
    batching, snapshot = posterior.batching, posterior.snapshot
    own = {snapshot.qfactor_of.get(batching.place(batching.original.nodes.get(name)).node) for name in left_out}
    own |= {
        x for x in snapshot.qfactors if left_out and x.gaussians[1:] and any(v.missing is not None for v in x.variables)
    }
    copies = {batching.place(variable).node for variable in _made_of(batching.original, left_out)}
    own |= {qfactor for qfactor in snapshot.qfactors if copies.issuperset(qfactor.variables)}
    return own | {qfactor for qfactor in snapshot.qfactors if left_out and qfactor.implicit}


def _made_of(graph: FactorGraph, left_out: set[str]) -> set[Variable]:
    """The barren variables that descend from what is left out. Their means can be its values."""
    found: set[Variable] = set()
    for variable in barren_variables(graph) if left_out else ():
        if any(x.name in left_out or x in found for node in graph.densities(variable) for x in node.inputs):
            found.add(variable)
    return found


class FitWithoutData(Fit):
    """A fit that holds q, and answers for new data, but cannot return to the data that it was fitted to."""

    def __init__(self, graph: FactorGraph, beliefs: list[Stated], history: History) -> None:
        self.graph, self.history, self._beliefs = graph, history, beliefs
        self._posterior  # noqa: B018 (a damaged file is refused when it is loaded)

    @cached_property
    def _posterior(self) -> Posterior:
        """Of the variables that have beliefs, and the factors that read nothing else."""
        graph, believed = self.graph.without_nodes(), {name for stated in self._beliefs for name in stated.variables}
        joined = {name for stated in self._beliefs if stated.kind == "joint" for name in stated.variables}
        for node in self.graph.nodes.values():
            if isinstance(node, Variable) and node.name in joined and node.observed is not None:
                node, present = Variable(node.name, node.family, node.plates), True  # it holds its place in the joint
            elif isinstance(node, FactorNode):
                present = all(graph.nodes.get(source.name) is source for source in (*node.inputs, *node.variables))
            else:
                present = not is_absent(node) and (not isinstance(node, Variable) or node.complete)
            if present or node.name in believed:
                graph.put(node)
        graph.groups = graph.groups.mapped(lambda node: graph.nodes.get(node.name))
        for mean, scale in graph.groups.scales.items():
            if not graph.densities(mean):  # a scaled q-factor needs a quadratic term, whose numbers nothing will read
                kind = MultivariateNormal if isinstance(scale.family, Wishart) else Normal
                graph.put(FactorNode(f"p({mean.name})", kind(0.0, precision=scale), mean.plates, mean))
        for tree in (stated for stated in self._beliefs if stated.kind == "tree"):
            scopes = [array for name, array in tree.parameters.items() if name.startswith("nodes")]
            graph.pairs = graph.pairs | {(_members(self.graph, tree)[0], SCOPES): scopes}
        batching = Batching(graph)
        origins = origins_of(self._beliefs, batching)
        return Posterior(Snapshot.filled(batching, origins, partial(set_beliefs, self._beliefs, batching)))

    def resume(self) -> Core:
        refuse(next(name for name, node in self.graph.nodes.items() if is_absent(node)))

    def __getitem__(self, name: Any) -> Marginal:
        node = self.graph.nodes.get(getattr(name, "name", name))
        if isinstance(node, Variable) and node.name not in self and (is_absent(node) or not node.complete):
            raise UnknownName(
                f"{node.name!r} is read from the data, which was left out of the saved file. "
                f"Use fit.predict({node.name!r}, data)."
            )
        return super().__getitem__(name)
