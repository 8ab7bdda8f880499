"""What linear response changes about each variable, as plain arrays that need neither an engine nor the data."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from ...graph.nodes import Variable


class Shift(NamedTuple):
    """The covariance of any two coordinates gains the inner product of their `added`, and loses that of `removed`.

    Both are (rank, *plates, *value), and `var` is the corrected variance. A Gaussian is `stretched` if draws cannot
    have that covariance without losing what q knows of its q-factor's other members: they keep q's correlations.
    """

    added: np.ndarray
    removed: np.ndarray
    var: np.ndarray
    stretched: bool = False

    def kept(self, own: np.ndarray) -> np.ndarray:
        """The share of q's `own` variance that is not removed."""
        with np.errstate(all="ignore"):
            return np.clip(np.nan_to_num(1 - (self.removed**2).sum(0) / own, nan=1.0, neginf=1.0), 0.0, 1.0)

    def blocks(self, lead: int, before: np.ndarray | None = None) -> np.ndarray:
        """(*plates, size, size): the change within each element of the `lead` plates, or with the step `before` it."""
        shape = (*self.var.shape[:lead], math.prod(self.var.shape[lead:]))
        added, removed = (np.moveaxis(x.reshape(len(x), *shape), 0, -1) for x in (self.added, self.removed))
        if before is None:
            return added @ added.mT - removed @ removed.mT
        change = added.take(before, -3) @ added.mT - removed.take(before, -3) @ removed.mT
        return change * (before != np.arange(len(before)))[:, None, None]


@dataclass
class Corrections:
    """The `shifts` by name. `notes` says why a variable has none, and `otherwise` why those that it does not list."""

    shifts: dict[str, Shift] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    otherwise: str = ""

    def note(self, name: str) -> str:
        """Empty if the variable is corrected, or needs no correction."""
        return "" if name in self.shifts else self.notes.get(name, self.otherwise)

    def directions(self, variables: Iterable[Variable], side: str = "added") -> dict[Variable, np.ndarray]:
        """One side of some variables' shifts, (rank, *plates, *value), with no more rows than they have coordinates."""
        own = {x: getattr(self.shifts[x.name], side) for x in variables}
        own = {x: rows for x, rows in own.items() if len(rows)}
        widths = [rows[0].size for rows in own.values()]
        if not own or sum(widths) >= len(next(iter(own.values()))):
            return own
        root = np.linalg.qr(np.hstack([rows.reshape(len(rows), -1) for rows in own.values()]), "r")
        parts = np.hsplit(root, np.cumsum(widths)[:-1])
        return {x: part.reshape(len(part), *own[x].shape[1:]) for x, part in zip(own, parts)}

    def stated(self, names: Collection[str]) -> dict[str, Any]:
        """For a file, of the variables whose beliefs it holds."""
        shifts = {name: list(shift) for name, shift in self.shifts.items() if name in names}
        return {"shifts": shifts, "notes": self.notes, "otherwise": self.otherwise}

    @classmethod
    def restored(cls, stated: dict[str, Any], shapes: Any) -> Self:
        """`shapes(name)` is that of a variable's plates and value."""
        shifts = {name: Shift(*parts) for name, parts in stated["shifts"].items()}
        for name, x in shifts.items():
            if not shapes(name) == x.var.shape == x.added.shape[1:] == x.removed.shape[1:]:
                raise ValueError(f"the correction of {name!r} has the wrong shape")
        return cls(shifts, dict(stated["notes"]), str(stated["otherwise"]))
