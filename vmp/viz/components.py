"""Which components of a mixture hold next to none of the data."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..families.categorical import Categorical
from ..fitting.fit import Fit
from ..graph.expressions import Indexed
from ..graph.nodes import Variable, sizes
from ..graph.plates import Plate

EMPTY, TELLING = 0.5, 2.5  # rows; the mean and spread of fewer than the second give their values away
_LARGEST = 2**24  # probabilities


def scarce(fit: Fit, fewest: float = EMPTY) -> dict[Plate, np.ndarray]:
    """For each plate that latent gates alone choose from, which elements are chosen by under `fewest` rows."""
    gates: dict[Plate, set[Any]] = {}
    for part in (part for node in fit.graph.factors for part in node.walk() if isinstance(part, Indexed)):
        for plate, index in zip(part.used, part.children[1:]):
            while isinstance(index, Indexed):
                index = index.children[0]
            gates.setdefault(plate, set()).add(index)
    found = {
        plate: np.sum([_totals(fit, gate) for gate in own], 0) < fewest
        for plate, own in gates.items()
        if all(_assigns_rows(fit, gate, plate) for gate in own)
    }
    return {plate: mask for plate, mask in found.items() if mask.any()}


def held(variable: Any, left_out: Mapping[Plate, np.ndarray]) -> np.ndarray:
    """(*plates,): whether each element is of none of the components that `scarce` gave."""
    mask = np.ones((), bool)
    for plate in variable.plates:
        mask = np.logical_and.outer(mask, ~left_out[plate] if plate in left_out else np.ones(plate.size, bool))
    return mask


def _assigns_rows(fit: Fit, gate: Any, plate: Plate) -> bool:
    if not (isinstance(gate, Variable) and isinstance(gate.family, Categorical) and gate.observed is None):
        return False
    at_hand = gate.name in fit and gate.name not in getattr(fit, "deferred", ()) and not fit._is_predicted(gate)
    return at_hand and gate.family.states == plate.size and 1 < math.prod(sizes(gate.plates)) <= _LARGEST / plate.size


def _totals(fit: Fit, gate: Variable) -> np.ndarray:
    probs = fit[gate.name].probs
    for plate in gate.plates:
        probs = probs.sum(0) if plate.counts is None else np.tensordot(plate.counts, probs, 1)
    return probs
