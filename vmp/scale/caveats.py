"""What a stream that keeps no rows must own up to: its old messages answer to q as it was then."""

import numpy as np

from ..fitting.fit import Fit
from ..graph.nodes import Variable
from .split import Split

FILTERED = (
    "a filter never revises what earlier steps said of the learned parameters, which can end several sds from those "
    "of vmp.infer. Make the first batch long, or fit the whole series."
)
ORDERED = "this stream keeps no rows, so its answer depends on the order of the data, which should be random."
SORTED = (
    "the data seem to be sorted by their response, and this stream keeps no rows with which to repair that, so its "
    "answer may be far off. Shuffle the data, or use vmp.infer or vmp.infer_stochastic."
)
_FEWEST = 20  # values in each of two batches, which then lie apart by chance once in 10^11


def after(earlier: Fit, split: Split, continues: bool) -> str:
    """The caveat once the batch `split` has followed `earlier`. Sorting is remembered."""
    if continues:
        return FILTERED
    responses = (x for x in split.arrays if isinstance(x, Variable) and len(x.plates) == 1 and not x.shape)
    is_sorted = earlier.caveat == SORTED or any(_lie_apart(x, earlier.graph[x.name]) for x in responses)
    return SORTED if is_sorted else ORDERED


def _lie_apart(*batches: Variable) -> bool:
    seen = [x[np.isfinite(x)] for x in (np.asarray(x.with_gaps) for x in batches if x.observed is not None)]
    if len(seen) < 2 or min(map(len, seen)) < _FEWEST:
        return False
    low, high = sorted(seen, key=np.mean)
    # Ties, as among 0s and 1s, let two like batches touch.
    return bool(low.max() <= high.min() and np.median(low) < np.median(high))
