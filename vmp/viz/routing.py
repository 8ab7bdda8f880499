"""Edges as straight lines, or as the gentlest arcs that miss the nodes and the text.

A box is (left, bottom, right, top), and a curve is the four control points of a cubic, (4, 2).
"""

import numpy as np

_BENDS = [0.0, *(sign * bend for bend in (16, 28, 42, 58, 78, 100, 130, 170) for sign in (1, -1))]
_STEP = 3.0  # points between the samples of a curve
_LONG, _CROWD = 900.0, 150  # points, and nodes; past them a wide search is slow, and seldom finds a way


def arc(start: np.ndarray, end: np.ndarray, bend: float, skew: float = 0.0) -> np.ndarray:
    chord = end - start
    normal = np.array([-chord[1], chord[0]]) / np.hypot(*chord)
    return np.array(
        [start, start + chord / 4 + bend * (1 + skew) * normal, end - chord / 4 + bend * (1 - skew) * normal, end]
    )


def points(curve: np.ndarray, t: np.ndarray | None = None) -> np.ndarray:
    if t is None:
        t = np.linspace(0, 1, min(int(np.hypot(*np.diff(curve, axis=0).T).sum() / _STEP) + 2, 300))
    return np.stack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3], -1) @ curve


def depth(samples: np.ndarray, boxes: np.ndarray, round_: np.ndarray | bool = False) -> np.ndarray:
    """How far each sample is inside each box, or the circle in it if `round_`; (samples, boxes)."""
    half, offset = (boxes[:, 2:] - boxes[:, :2]) / 2, np.abs(samples[:, None] - (boxes[:, 2:] + boxes[:, :2]) / 2)
    return np.where(round_, half[:, 0] - np.hypot(offset[..., 0], offset[..., 1]), (half - offset).min(-1))


def hits(samples: np.ndarray, boxes: np.ndarray, round_: np.ndarray | bool = False, margin: float = 1.0) -> int:
    if not len(samples):
        return 0
    near = ((boxes[:, :2] < samples.max(0) + margin) & (boxes[:, 2:] > samples.min(0) - margin)).all(1)
    return int((depth(samples, boxes[near], np.broadcast_to(round_, near.shape)[near]) > -margin).sum())


def route(
    start: np.ndarray,
    end: np.ndarray,
    nodes: np.ndarray,
    round_: np.ndarray,
    texts: np.ndarray,
    taken: list[np.ndarray],
) -> np.ndarray:
    """`nodes` and `texts` are boxes to miss, and `taken` the curves that already join the same two nodes."""
    best, least = arc(start, end, 0.0), np.inf
    if np.hypot(*(end - start)) > _LONG and not taken:
        return best
    for bend in _BENDS[:5] if len(nodes) > _CROWD else _BENDS:
        for skew in (0.0, 0.7, -0.7) if bend else (0.0,):
            curve = arc(start, end, bend, skew)
            samples = points(curve)
            shared = any(np.hypot(*(points(curve, np.array(0.5)) - points(x, np.array(0.5)))) < 18 for x in taken)
            cost = 3.0 * hits(samples, nodes, round_, 5.0) + hits(samples, texts) + 1000 * shared
            if not cost:
                return curve
            if (cost := cost + abs(bend) / 20) < least:
                best, least = curve, cost
    return best


def trimmed(curve: np.ndarray, ends: np.ndarray, round_: np.ndarray, head: float) -> tuple[np.ndarray, np.ndarray]:
    """The part between the outlines `ends` (2, 4), less `head` points for an arrowhead; and where its tip is."""
    t = np.linspace(0, 1, int(4 * np.hypot(*(curve[3] - curve[0]))) + 100)
    samples = points(curve, t)
    outside = np.flatnonzero((depth(samples, ends, round_) < 0).all(1))
    tip = samples[outside[-1]]
    shaft = outside[np.hypot(*(samples[outside] - tip).T) >= head]
    a, b = t[outside[0]], t[shaft[-1] if len(shaft) else outside[0]]
    thirds = np.linspace(0, 1, 4)
    return np.linalg.solve(points(np.eye(4), thirds), points(curve, a + (b - a) * thirds)), tip


def crossings(curves: np.ndarray) -> int:
    """Among curves (n, 4, 2), away from their ends."""
    if not 1 < len(curves) <= 200:
        return 0
    path = points(curves, np.linspace(0.05, 0.95, 6))
    starts, steps = path[:, :-1].reshape(-1, 2), np.diff(path, axis=1).reshape(-1, 2)
    normals = steps[:, ::-1] * (1, -1)
    first = normals @ starts.T - (normals * starts).sum(1)[:, None]
    straddles = first * (first + normals @ steps.T) < -1e-6
    return int((straddles & straddles.T).sum()) // 2
