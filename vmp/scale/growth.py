"""Adding the groups that a batch brings to the global plates."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..engine.remote import NamedMessages
from ..engine.shard import Globals
from ..errors import DataError, about
from ..graph.data.arrays import as_array, is_missing
from ..graph.data.rebind import Rebound
from ..graph.factor_graph import FactorGraph
from ..graph.groups import GAUSSIAN
from ..graph.nodes import Data, Variable, sizes
from ..graph.plates import Plate
from .split import Split


def distinct(labels: Any) -> list[Any]:
    """In order of appearance, without any that are missing."""
    return [label for label in dict.fromkeys(as_array(labels).ravel().tolist()) if not is_missing(label)]


def grown(split: Split, batch: Mapping[str, Any]) -> tuple[FactorGraph, dict[str, Any]]:
    """The graph with the batch's new groups at the ends of their plates, and the rest of the batch.

    A labelled plate gains each label that a look-up brings. Any plate gains the elements of a `Plate` that is given
    under its name, whose elements the batch's `g.data` on that plate must describe.
    """
    graph, rest = split.graph, dict(batch)
    lookups, changes = split.indices, dict[str, Any]()
    for plate in (node for node in graph.nodes.values() if isinstance(node, Plate) and node not in split.plates):
        given = rest.pop(plate.name, Plate(0))
        if not isinstance(given, Plate):
            raise DataError(f"{plate.name!r} is a plate. Give its new elements as vmp.Plate(size_or_labels).")
        nodes = [x for x in graph.nodes.values() if isinstance(x, Data | Variable) and plate in x.plates]
        described = {x: rest.pop(x.name) for x in nodes if given.size and x.name in rest and x.name not in split.local}
        labels = given.index.tolist()
        for index, target in lookups if plate.labels is not None else ():
            labels += distinct(rest[index.name]) if target is plate and index.name in rest else []
        if new := _unknown(plate, labels):
            changes[plate.name] = _extended(plate, new)
            changes |= {index.name: index.values for index, target in lookups if target is plate}
            for node in (x for x in nodes if isinstance(x, Data) or x.observed is not None):
                with about(node.name):
                    changes[node.name] = _values_with(node, plate, new, given, described.get(node))
    for member in (member for joint in _gaussian_joints(graph) for member in joint):
        if any(plate.name in changes for plate in member.plates[1:]):
            raise DataError(f"{member.name!r} is in a joint, so only its first plate can gain elements.")
    return Rebound(graph, changes, renew=False).graph if changes else graph, rest


def _values_with(node: Data | Variable, plate: Plate, new: list[Any], given: Plate, values: Any) -> np.ndarray:
    """A node's values, and after them those of its plate's `new` labels, from `values` on the plate `given`."""
    if values is None or isinstance(node, Variable) or _unknown(given, new):
        raise DataError(
            f"the batch brings the new label {new[0]!r} of {plate.name!r}, which has no value here. "
            f"Give the new labels as {{{plate.name!r}: vmp.Plate(labels)}}, with their g.data."
        )
    axis, values = node.plates.index(plate), as_array(values)
    shape = (*node.values.shape[:axis], given.size, *node.values.shape[axis + 1 :])
    if values.shape != shape:
        raise DataError(f"it has shape {values.shape}, and the given {plate.name!r} needs {shape}.")
    return np.concatenate([as_array(node.values), values.take(given.locate(new), axis)], axis)


def _unknown(plate: Plate, labels: list[Any]) -> list[Any]:
    known = range(plate.size) if plate.labels is None or not labels else set(plate.labels.tolist())
    return [label for label in dict.fromkeys(labels) if label not in known]


def _extended(plate: Plate, new: list[Any]) -> Plate:
    if plate.counts is not None or plate.lengths is not None:
        raise DataError(f"the plate {plate.name!r} has counts or lengths, so it cannot gain the element {new[0]!r}.")
    if plate.labels is None and new == list(range(plate.size, plate.size + len(new))):
        return Plate(plate.size + len(new))
    return Plate(plate.index.tolist() + new)


def widened(
    known: Globals, held: NamedMessages, old: FactorGraph, graph: FactorGraph, local: Collection[str]
) -> tuple[Globals, NamedMessages, set[str]]:
    """Beliefs and messages on the compiled graph `old`, for the larger plates of `graph`.

    A new element has heard nothing. The beliefs that are too small are dropped, and their variables' names returned.
    """
    shapes: dict[str, tuple[int, ...]] = {}
    for variable in old.variables:
        if not any(plate.name in local for plate in variable.plates):
            after = tuple(graph[plate.name].size if plate.name in graph else plate.size for plate in variable.plates)
            shapes |= {variable.name: after} if after != sizes(variable.plates) else {}

    def padded(name: str, array: np.ndarray) -> np.ndarray:
        if name not in shapes:
            return array
        before = sizes(old[name].plates)
        result = np.zeros(shapes[name] + array.shape[len(before) :])
        result[tuple(map(slice, before))] = array
        return result

    def on_shared(name: str, array: np.ndarray) -> np.ndarray:
        """A message about pairs is led by the plates that its joint's members share. Only the first can grow."""
        first, group = old[name].plates[:1], old.groups.of(old[name])
        if name not in shapes or group is None or group.shared[:1] != first:
            return array
        result = np.zeros(shapes[name][:1] + array.shape[1:])
        result[: first[0].size] = array
        return result

    origins = dict(known.origins)
    for name in origins.keys() & shapes:
        origins[name] = padded(name, np.broadcast_to(origins[name], old[name].full_shape))
    larger = {*shapes, *(joint[0].name for joint in _gaussian_joints(old) if any(v.name in shapes for v in joint))}
    beliefs = {name: belief for name, belief in known.beliefs.items() if name not in larger}
    held = {key: (on_shared if key in known.pairs else padded)(key[0], x) for key, x in held.items()}
    return Globals(origins, beliefs, known.pairs), held, larger


def _gaussian_joints(graph: FactorGraph) -> list[tuple[Variable, ...]]:
    return [group.variables for group in graph.groups.joints if group.kind == GAUSSIAN]
