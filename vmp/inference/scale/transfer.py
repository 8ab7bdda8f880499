"""A local site's belief in a form that can be cut by rows, put together again, and given to another engine."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...engine.collapsed import CollapsedSite
from ...engine.core import Core
from ...engine.site import Site
from ...graph.nodes import sizes
from .shard import named
from .split import cut

ORIGIN = "origin"


class Portable(NamedTuple):
    """Natural parameters and origins, by variable and statistic. Each array's rows lie along its entry in `axes`,
    which has length 1 where they are all alike. `plate` names the local plate.
    """

    plate: str
    arrays: dict[tuple[str, str], np.ndarray]
    axes: dict[tuple[str, str], int]

    def at(self, rows: Any) -> "Portable":
        arrays = self.arrays.items()
        return self._replace(
            arrays={k: x if x.shape[self.axes[k]] == 1 else cut(x, self.axes[k], rows) for k, x in arrays}
        )


def portable(site: Site, belief: Any, plates: Collection[str]) -> Portable:
    members = {variable.name: variable for variable in site.variables}
    if isinstance(site, CollapsedSite):
        arrays = {(site.name, "onehot"): site.expand(belief).log_probs}
    else:
        arrays = named(site.natural(belief))
    for variable in (variable for variable in site.gaussians if variable in site.origins):
        arrays[variable.name, ORIGIN] = np.broadcast_to(site.origins[variable], sizes(variable.plates) + variable.shape)
    (plate,) = (plate for plate in site.variables[0].plates if plate.name in plates)
    axes = {(name, x): (site if x.endswith(" pair") else members[name]).plates.index(plate) for name, x in arrays}
    return Portable(plate.name, arrays, axes)


def joined(parts: Sequence[tuple[Any, Portable]], size: int, base: Portable) -> Portable:
    """The parts, each at its rows of a plate of `size`. `base` serves the rows that no part has."""
    arrays, axes = {}, {key: axis for _, part in parts for key, axis in part.axes.items()}
    covered = sum(rows.stop - rows.start if isinstance(rows, slice) else len(rows) for rows, _ in parts) == size
    for key, axis in axes.items():
        given = [(rows, part.arrays.get(key, np.zeros(()))) for rows, part in parts]
        if not covered:
            given.insert(0, (slice(None), base.arrays.get(key, np.zeros(()))))
        first = given[0][1]
        if first.ndim and first.shape[axis] == 1 and all(np.array_equal(first, x) for _, x in given):
            arrays[key] = first
            continue
        others = np.broadcast_shapes(*(x.shape[:axis] + x.shape[axis + 1 :] for _, x in given))
        arrays[key] = np.zeros((*others[:axis], size, *others[axis:]))
        for rows, values in given:
            arrays[key][(slice(None),) * axis + (rows,)] = values
    return Portable(base.plate, arrays, axes)


def receive(engine: Core, name: str, given: Portable) -> Site:
    """Gives a belief to the site of the variable `name`, and returns that site."""
    graph, now = engine.program.graph, engine.program.origins
    members = engine.program.site_of[graph[name]].gaussians
    origins = {v: np.zeros(v.shape) for v in members if v in now}
    origins |= {graph[own]: x for (own, statistic), x in given.arrays.items() if statistic == ORIGIN}
    if origins := {v: np.broadcast_to(x, sizes(v.plates) + v.shape).copy() for v, x in origins.items()}:
        engine.move_origins(origins)
    site = engine.program.site_of[graph[name]]
    if isinstance(site, CollapsedSite):
        site.receive(site.family.belief({"onehot": given.arrays[name, "onehot"]}))
    else:
        site.commit(site.propose({(graph[v], x): array for (v, x), array in given.arrays.items() if x != ORIGIN}))
    return site
