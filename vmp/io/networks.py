"""A graph from NetworkX: one that a user built there, or exported and then edited."""

import base64
import inspect
import json
from collections.abc import Mapping
from graphlib import CycleError
from io import BytesIO
from typing import Any

import numpy as np

from ..errors import DataError, ModelError, about
from ..factors import Potential, Table
from ..families import Categorical
from ..graph.data.labels import listed
from ..graph.factor import Factor
from ..graph.factor_graph import FactorGraph
from ..graph.nodes import FactorNode, Variable
from ..graph.plates import Plate
from .cases import in_order
from .model import ModelReader, ModelWriter
from .values import Reader, Writer, by_name


class Exported(str):
    """A line of text, to whatever writes a network's attributes, that carries the `graph` it was exported from."""

    graph: FactorGraph


def model_attribute(graph: FactorGraph, as_text: bool) -> str:
    """What `from_networkx` starts from. As text, it is the model's part of a saved file."""
    if not as_text:
        exported = Exported(repr(graph).partition("\n")[0])
        exported.graph = graph.copy()
        exported.graph.compiled = {}
        return exported
    values, arrays = Writer(), []
    model = ModelWriter(values, ()).graph(graph)
    for array in values.arrays:
        np.save(file := BytesIO(), array, allow_pickle=False)
        arrays.append(base64.b64encode(file.getvalue()).decode())
    return json.dumps({"model": model, "custom": list(values.custom), "arrays": arrays})


def _model(attribute: Any, custom: Any) -> FactorGraph:
    if isinstance(attribute, Exported):
        return attribute.graph.copy()
    if attribute is None:
        return FactorGraph()
    try:
        document = json.loads(attribute)
        arrays = [np.load(BytesIO(base64.b64decode(text)), allow_pickle=False) for text in document["arrays"]]
        return ModelReader(Reader(arrays.__getitem__, by_name(custom), document["custom"])).graph(document["model"])
    except (ModelError, DataError):
        raise
    except (ValueError, TypeError, LookupError, AttributeError, EOFError):
        raise DataError("its model did not survive being written. Export with to_networkx(plain=True).") from None


def from_networkx(network: Any, custom: Any = ()) -> FactorGraph:
    """The graph that a NetworkX graph describes: the inverse of `to_networkx`.

    In an exported network, you may remove nodes, add nodes, and set the attributes below on those that are there.
    A node that you add, or any node of a network of your own, has these:

    - A variable has a `table`, as for `vmp.Table`, with any `states`; or a `distribution`, or a function from its
      parents to one; or `states` alone. It may have `observed` and `plates`.
    - A factor has a `log_table`, as for `vmp.Potential`; so may an edge between two variables.
    - Data has `values`, and may have `plates`. The network's own attribute `plates` gives each one's size or labels.

    A node reads its predecessors, or in an undirected network a factor its neighbours, in the order that the edges were
    added, which `network.copy()` may change. So with several, list them in the attribute `parents`, or give a function
    their names as its parameters. An undirected edge's table has the node that was added first along its rows.

    Parameters
    ----------
    network : networkx.Graph or networkx.DiGraph
        Its nodes' names are taken as text.
    custom
        As for `vmp.load`, if the network was exported with `plain=True`.

    Returns
    -------
    FactorGraph

    Examples
    --------
    >>> import networkx as nx
    >>> network = nx.DiGraph([("mean", "y")])
    >>> network.nodes["mean"].update(distribution=vmp.Normal(0, sd=1))
    >>> network.nodes["y"].update(distribution=lambda mean: vmp.Normal(mean, sd=1), observed=3.0)
    >>> print(vmp.infer(vmp.from_networkx(network))["mean"].mean.round(6))
    1.5
    """
    import networkx as nx

    if not isinstance(network, nx.Graph) or network.is_multigraph():
        raise ModelError(f"from_networkx takes a NetworkX Graph or DiGraph, and was given {type(network).__name__}.")
    if len({str(node) for node in network}) < len(network):
        raise ModelError("two nodes have the same name as text. Rename one.")
    return _Import(network, _model(network.graph.get("model"), custom)).graph


class _Import:
    def __init__(self, network: Any, graph: FactorGraph) -> None:
        self.graph, self._network = graph, network
        self._keys = {str(key): key for key in network}
        # An exported node has these two attributes, so one that lacks them was added in the place of any namesake.
        self._old = {x for x in self._keys if x in graph.nodes and {"kind", "bipartite"} <= self._attributes(x).keys()}
        self._original, self._replaced = dict[str, Any](graph.nodes), set[str]()
        plates = network.graph.get("plates")
        for name, elements in plates.items() if isinstance(plates, Mapping) else ():
            if name not in graph:
                graph.plate(name, elements)
        self._build()
        self._check_edges()

    def _attributes(self, name: str) -> dict[str, Any]:
        return self._network.nodes[self._keys[name]]

    def _build(self) -> None:
        graph, new = self.graph, [name for name in self._keys if name not in self._old]
        gone = [x for x, node in graph.nodes.items() if x not in self._old and not isinstance(node, Plate)]
        changed = [name for name in self._keys if name in self._old and _has_density(self._attributes(name))]
        waits = not set(gone) & set(new)  # until the factors that read them have been replaced
        graph.remove(*gone * (not waits))
        try:
            order = list(in_order({name: [x for x in self._parents(name) if x in new] for name in new}))
        except CycleError as error:
            raise ModelError(f"the network has a cycle, {listed(error.args[1])}. Remove one of its edges.") from None
        for name in order:
            self._add(name, self._attributes(name))
        for name in changed:
            self._replaced |= {name, *(x.name for x in graph.densities(name))} if _is_variable(graph[name]) else {name}
            graph.replace(name, self._factor(name))
        graph.remove(*(name for name in gone * waits if name in graph.nodes))
        for name in (name for name in self._keys if name in self._old and name in graph.nodes):
            self._observe(name, self._attributes(name))
        for a, b, table in self._network.edges(data="log_table"):
            if table is not None:
                ends = graph[str(a)], graph[str(b)]
                graph.factor(f"f({a}, {b})", Potential(table, *ends), ends[0].plates)

    def _parents(self, name: str) -> list[str]:
        """For an exported variable, they include those of its density."""
        attributes, network, key = self._attributes(name), self._network, self._keys[name]
        if "parents" in attributes:
            return [str(parent) for parent in attributes["parents"]]
        if name not in self._old and not _has_density(attributes):
            return []
        near = list(map(str, network.pred[key] if network.is_directed() else network[key]))
        if name in self._old and isinstance(node := self._original[name], FactorNode):
            # NetworkX does not keep the order of a node's edges when it copies a graph.
            had = [x.name for x in node.inputs]
            return [x for x in dict.fromkeys(had + near) if x in near and x != getattr(node.out, "name", None)]
        densities = [x for x in near if x in self._old and getattr(self._original[x], "out", None) is not None]
        densities = [x for x in densities if self._original[x].out.name == name]
        inherited = [parent for density in densities for parent in self._parents(density)]
        if network.is_directed() or "log_table" in attributes:
            return inherited + [x for x in near if x not in densities]
        is_root = isinstance(attributes.get("distribution"), Factor) or np.ndim(attributes.get("table", 0)) == 1
        if near and name not in self._old and not is_root:
            raise ModelError(f"{name!r}: undirected edges do not say which are its parents. List them as `parents`.")
        return inherited

    def _factor(self, name: str) -> Any:
        attributes = self._attributes(name)
        with about(name):
            parents = [self.graph[parent] for parent in self._parents(name)]
            if "log_table" in attributes:
                return Potential(attributes["log_table"], *parents)
            if "table" in attributes:
                return Table(attributes["table"], *parents, states=_names(attributes.get("states")))
            if callable(distribution := attributes["distribution"]):
                named = dict(zip(self._parents(name), parents))
                by_name = named.keys() == inspect.signature(distribution).parameters.keys()
                return distribution(**named) if by_name else distribution(*parents)
            if parents and name not in self._old:
                raise ModelError(
                    "it has parents, so its distribution is a function of them: lambda a: vmp.Normal(a, ...)."
                )
            return distribution

    def _add(self, name: str, attributes: Mapping[str, Any]) -> None:
        graph, plates, observed = self.graph, attributes.get("plates", ()), attributes.get("observed")
        if "log_table" in attributes:
            graph.factor(name, self._factor(name), plates)
        elif _has_density(attributes):
            graph.add(name, self._factor(name), plates, observed)
        elif "states" in attributes:
            with about(name):
                states = Plate(attributes["states"], name=f"{name}_states")
            graph.variable(name, Categorical(len(states)), plates).categories = (
                None if states.labels is None else states
            )
            graph.observe(name, observed)
        elif "values" in attributes:
            graph.data(name, attributes["values"], plates)
        else:
            raise ModelError(
                f"{name!r} has no table, distribution, states, log_table or values. Give it one. "
                "An exported node cannot be renamed, and an unrolled network cannot be read back."
            )

    def _observe(self, name: str, attributes: Mapping[str, Any]) -> None:
        """As exported, `observed` only says whether a variable is."""
        node, observed = self.graph[name], attributes.get("observed")
        if "values" in attributes:
            self.graph.observe(name, attributes["values"])
        elif not _is_variable(node):
            return
        elif not isinstance(observed, bool):
            self.graph.observe(name, observed)
        elif observed and node.observed is None:
            raise DataError(f"{name!r} is marked as observed, and has no values. Give them as its attribute `values`.")
        elif not observed and node.observed is not None and (node.complete or not node.missing.all()):
            self.graph.observe(name, None)

    def _check_edges(self) -> None:
        """An edge is what a factor reads, so changing one alone must not pass unnoticed."""
        network = self._network
        for name in sorted(kept := self._old - self._replaced):
            if (node := self.graph.nodes.get(name)) is None:
                continue
            key = self._keys[name]
            near = {str(x) for x in (*network[key], *(network.pred[key] if network.is_directed() else ()))}
            if isinstance(node, FactorNode):
                odd = near ^ {x.name for x in (*node.inputs, *node.variables)}
            else:
                edges = ((str(x), own) for x, own in network[key].items())
                others = {x for x, own in edges if x in kept and "log_table" not in own}
                odd = {x for x in others if not isinstance(self._original[x], FactorNode)}
            if odd:
                raise ModelError(
                    f"the edge between {name!r} and {min(odd)!r} was added or removed, and no factor was changed to "
                    "match. Give the node that reads it a new table or distribution."
                )


def _has_density(attributes: Mapping[str, Any]) -> bool:
    """As exported, `distribution` is only a name."""
    return "table" in attributes or "log_table" in attributes or not isinstance(attributes.get("distribution", ""), str)


def _is_variable(node: Any) -> bool:
    return isinstance(node, Variable)


def _names(states: Any) -> Any:
    """A plain export has them in JSON."""
    if isinstance(states, str) and states.startswith("["):
        return json.loads(states)
    return range(states) if isinstance(states, int) else states
