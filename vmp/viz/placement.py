"""Coordinates for nodes and plates, from a linear program.

Graphviz gives the rows and their order, but its clusters cannot cross. Here a plate is four unknown
sides that must hold its own nodes and no other. Lengths are in points, and y points up.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

_BESIDE, _BELOW = 16.0, 20.0  # between nodes
_INSIDE, _OUTSIDE = 8.0, 9.0  # between a plate's side and what it holds, or does not
LABEL_STRIP = 13.0  # along the bottom of a plate
_SLOPE = 0.4  # the flattest that an edge likes to be
_FAR = 1e4


class Gap(NamedTuple):
    """unknown[low] + size <= unknown[high]."""

    low: int
    size: float
    high: int


def crossings(plates: Iterable[set[Any]]) -> int:
    """How many pairs of plates share nodes with neither inside the other."""
    return sum(bool(a & b and a - b and b - a) for a, b in itertools.combinations(plates, 2))


class Placement:
    """`rough` is (nodes, 2), with equal y along a row. A plate is a set of nodes. A link is
    (tail, head, weight), and with a weight over 1 it is one that should stand upright.

    The unknowns are each node's x, each row's y, and each plate's left, bottom, right and top.
    """

    def __init__(self, rough: np.ndarray, links: list[tuple[int, int, float]], plates: list[set[int]]) -> None:
        self.rough, self.links, self.plates = rough, links, plates
        heights, row = np.unique(rough[:, 1].round(), return_inverse=True)
        self.rows = [sorted(np.flatnonzero(row == r).tolist(), key=lambda i: rough[i, 0]) for r in range(len(heights))]
        self.at = np.c_[np.arange(len(rough)), len(rough) + row]
        self.sides = len(rough) + len(heights) + np.arange(4 * len(plates)).reshape(-1, 4)
        corners = [(rough[list(plate)].min(0) - 1, rough[list(plate)].max(0) + 1) for plate in plates]
        self.start = np.r_[rough[:, 0], heights, np.ravel(corners)]
        self.crossing = crossings(plates) > 0
        self._picks: list[int] | None = None

    def solve(self, reach: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Centres (nodes, 2) and boxes (plates, 4); None if no rectangles can cross as these plates do.

        `reach` (nodes, 4) is how far each node extends left, down, right and up. `widths` are the plates' least.
        """
        gaps, choices = self._rules(reach, widths)
        if self._picks is None:
            self._picks = self._choose(gaps, choices)
        if self._picks is None:
            return None
        values = self._compact(gaps + [choice[pick] for choice, pick in zip(choices, self._picks)])
        return None if values is None else (values[self.at], values[self.sides])

    def _rules(self, reach: np.ndarray, widths: np.ndarray) -> tuple[list[Gap], list[list[Gap]]]:
        """Gaps that must all hold, and lists of which one must."""
        at, gaps, choices = self.at, [], []
        for lower, upper in itertools.pairwise(self.rows):
            gaps.append(Gap(at[lower[0], 1], reach[lower, 3].max() + reach[upper, 1].max() + _BELOW, at[upper[0], 1]))
        for row in self.rows:
            for i, j in itertools.combinations(row, 2) if self.crossing else itertools.pairwise(row):
                orders = [Gap(a, reach[a, 2] + reach[b, 0] + _BESIDE, b) for a, b in ((i, j), (j, i))]
                choices.append(orders if self.crossing else orders[:1])
        for plate, sides, width in zip(self.plates, self.sides, widths):
            for i in range(len(at)):
                if i in plate:
                    room = np.maximum(reach[i] + _INSIDE + (0, LABEL_STRIP - 4, 0, 0), (width / 2, 0, width / 2, 0))
                    gaps += _within(np.tile(at[i], 2), room, sides)
                else:
                    choices.append(_apart(np.tile(at[i], 2), reach[i] + _OUTSIDE, sides))
        margins = np.array([_INSIDE, LABEL_STRIP + 3, _INSIDE, _INSIDE])
        for (a, first), (b, second) in itertools.combinations(zip(self.plates, self.sides), 2):
            if b <= a or a <= b:
                gaps += _within(second, margins, first) if b <= a else _within(first, margins, second)
            elif a & b:
                choices += [[Gap(p, size, q), Gap(q, size, p)] for p, q, size in zip(first, second, margins)]
            else:
                choices.append(_apart(first, np.full(4, _OUTSIDE + 3), second))
        return gaps, choices

    def _choose(self, gaps: list[Gap], choices: list[list[Gap]]) -> list[int] | None:
        """One gap from each list, as near as can be to what the rough layout did."""
        from scipy.optimize import Bounds, LinearConstraint, milp

        # A plate's neighbour goes beside it if it can: above or below, it would stretch the whole row.
        costs = [
            [self._shortfall(gap) + 0.01 * (len(choice) == 4 and k % 2) for k, gap in enumerate(choice)]
            for choice in choices
        ]
        if not self.crossing:
            return [int(np.argmin(cost)) for cost in costs]
        upright = [(tail, head) for tail, head, weight in self.links if weight > 1]
        gaps = gaps + [Gap(a, 0.0, b) for pair in upright for a, b in (pair, pair[::-1])]
        options, size = [gap for choice in choices for gap in choice], len(self.start)
        groups = np.repeat(np.arange(len(choices)), list(map(len, choices)))
        one_of = sparse.csr_array((np.ones(len(options)), (groups, np.arange(len(options)))))
        matrix = sparse.block_array(
            [
                [self._matrix(gaps), None],
                [self._matrix(options), _FAR * sparse.eye_array(len(options))],
                [None, -one_of],
            ]
        )
        limits = np.r_[[-gap.size for gap in gaps], [_FAR - gap.size for gap in options], -np.ones(len(choices))]
        whole = np.r_[np.zeros(size), np.ones(len(options))]
        found = milp(
            np.r_[np.zeros(size), np.concatenate(costs) + 0.01],
            constraints=LinearConstraint(matrix, ub=limits),
            integrality=whole,
            bounds=Bounds(0, np.where(whole, 1, _FAR / 2)),
            options={"node_limit": 20, "mip_rel_gap": 0.1, "time_limit": 10},
        )
        if found.x is None:
            return None
        return [int(np.argmax(found.x[size:][groups == group])) for group in range(len(choices))]

    def _shortfall(self, gap: Gap) -> float:
        overlap = self.start[gap.low] - self.start[gap.high]
        return 1 + overlap / 100 if overlap > 0 else 0.02 * (overlap == 0) - 0.001 * np.tanh(-overlap / 200)

    def _matrix(self, gaps: list[Gap]) -> Any:
        return self._sparse([{gap.low: 1.0} | {gap.high: -1.0 + (gap.low == gap.high)} for gap in gaps])

    def _sparse(self, rows: list[dict[int, float]]) -> Any:
        entries = np.array([(r, column, x) for r, row in enumerate(rows) for column, x in row.items()]).reshape(-1, 3)
        return sparse.csr_array((entries[:, 2], entries[:, :2].T.astype(int)), shape=(len(rows), len(self.start)))

    def _compact(self, gaps: list[Gap]) -> np.ndarray | None:
        """Upright edges, each node in the middle of those above it and below it, and small plates."""
        from scipy.optimize import linprog

        wishes = [{tail: weight, head: -weight} for tail, head, weight in self.links]
        above, below = defaultdict(list), defaultdict(list)
        for tail, head, _ in self.links:
            above[head].append(tail)
            below[tail].append(head)
        for weight, neighbours in ((1.5, above), (0.4, below)):
            wishes += [dict.fromkeys(x, -weight / len(x)) | {i: weight} for i, x in neighbours.items() if len(x) > 1]
        cost = np.zeros(len(self.start))
        cost[: len(self.at)] = 1e-3  # so that separate parts stay together
        cost[self.sides] = (-0.3, -0.3, 0.3, 0.3)
        cost[self.at[self.rows[-1][0], 1]] += 1
        # Each of these costs by how far it is over zero. The last are edges that run too flat.
        excesses = wishes + [{column: -x for column, x in wish.items()} for wish in wishes]
        excesses += [
            {tail: sign * _SLOPE, head: -sign * _SLOPE, self.at[tail, 1]: -1.0, self.at[head, 1]: 1.0}
            for tail, head, _ in self.links
            for sign in (1, -1)
            if self.at[tail, 1] > self.at[head, 1]
        ]
        prices = np.r_[np.ones(2 * len(wishes)), np.full(len(excesses) - 2 * len(wishes), 4.0)]
        slack = -sparse.diags_array(np.ones(len(excesses)))
        found = linprog(
            np.r_[cost, prices],
            sparse.block_array([[self._matrix(gaps), None], [self._sparse(excesses), slack]]),
            np.r_[[-gap.size for gap in gaps], np.zeros(len(excesses))],
        )
        return None if found.x is None else found.x[: len(cost)]


def _within(inner: np.ndarray, room: np.ndarray, outer: np.ndarray) -> list[Gap]:
    return [Gap(outer[k], room[k], inner[k]) if k < 2 else Gap(inner[k], room[k], outer[k]) for k in range(4)]


def _apart(one: np.ndarray, room: np.ndarray, other: np.ndarray) -> list[Gap]:
    return [Gap(other[k + 2], room[k], one[k]) if k < 2 else Gap(one[k], room[k], other[k - 2]) for k in range(4)]
