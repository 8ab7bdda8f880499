"""A stream's next batch: its model on the new data, which is checked to be all of a batch and no more."""

from typing import Any

from ..errors import DataError
from ..graph.data.new_data import with_states
from ..graph.data.rebind import Rebound, in_memory
from ..graph.design import ROWS
from ..graph.factor_graph import FactorGraph
from ..graph.plates import Plate
from .growth import distinct, grown
from .split import Split


def checked(graph: FactorGraph, over: str, batch: Any, counts: Any = None) -> Split:
    """The graph on a batch, whose rows may each stand for `counts` of them."""
    before = Split(graph, over)
    if (design := before.graph.design) is not None:
        batch = design.new_data(before.graph, batch, outcomes=True, fits=True)
    if counts is not None and (counts != 1).any():
        batch[ROWS] = Plate(len(counts), counts * batch[ROWS].copies)
    graph, data = grown(before, with_states(before.graph, batch, over))
    needed = [node.name for node in before.arrays]
    for name in (name for name in data if name in graph and name not in {*needed, *before.names}):
        raise DataError(f"a batch holds {needed}, and {name!r} is not data on {over!r} or on its rows.")
    for name in (name for name in needed if data.get(name) is None):
        raise DataError(f"the batch has no {name!r}. Give it; NaN marks an observation as missing.")
    carried = {before.home(node)[1] for node in before.arrays}
    for index, plate in before.lookups.items():
        if plate not in carried:
            data.setdefault(plate.name, Plate(distinct(data[index.name])))
    rebound = Rebound(graph, data, over)
    for plate in rebound.new_plates:
        if plate.name not in before.names:
            raise DataError(
                f"the batch has {rebound[plate].size} elements along {plate.name!r}, and the model has "
                f"{plate.size}. A batch renews only {sorted(before.names)}."
            )
    return Split(in_memory(rebound.graph), over)
