"""The pass over categorical variables whose logits are sums of table rows (LDA, latent classes)."""

from collections.abc import Sequence

import numpy as np
from numba import uint64

from ..compiled import kernel, read_only
from ..simd import LANES, add, load, multiply, prefetch, scratch, splat, store, sum_lanes, zero_below
from ..special import softmax
from ..threads import parallel_map, split

TINY = 1e-150  # smaller products become zero, so that no product of two is denormal
LOG_FLOOR = -346.0  # just under log(TINY)
SAFE_TOTAL = 1e-120  # above this, the zeroed products cannot matter
TILE = 65_536
LOOK_AHEAD = 6  # rows between a prefetch and its use
CACHED = 32_768  # tables with no more entries than this need no prefetch
MAX_UNROLLED = 128
MAX_PARTS = 16
MAX_PARTIAL_SUMS = 2**25  # entries, over all parts


def lookup_pass(
    tables: Sequence[np.ndarray], indices: Sequence[np.ndarray], counts: np.ndarray
) -> tuple[float, list[np.ndarray]]:
    """The log-normaliser, and its gradient with respect to each of the T `tables` (R_t, K).

    Row n has logits `sum(tables[t][indices[t][n]])` over t and weight `counts[n]`, for `indices` and `counts` (N,).
    Row r of gradient t is the weighted sum of the softmax of the rows that look it up.
    """
    classes = tables[0].shape[1]
    width = -(-classes // LANES) * LANES
    sizes = np.array([len(table) for table in tables])
    offsets, rows = np.cumsum(sizes) - sizes, int(sizes.sum())
    scaled, peaks = _aligned(rows, width), np.empty(rows)
    unrolled = (0,) * (width // LANES) if width <= MAX_UNROLLED else ()

    def exponentiate(task: tuple[int, slice]) -> None:
        t, block = task
        own = slice(offsets[t] + block.start, offsets[t] + block.stop)
        _shift_rows(read_only(tables[t][block]), scaled[own], peaks[own])
        np.exp(scaled[own], out=scaled[own])

    def accumulate(part: slice) -> tuple[float, np.ndarray, np.ndarray]:
        # Sums span only the rows that this part looks up, which are few where the indices are sorted.
        low, high = np.array([(index[part].min(), index[part].max()) for index in indices]).T
        if (low < 0).any() or (high >= sizes).any():
            raise IndexError("an index lies outside its table")
        ends = np.cumsum(high - low + 1)
        sums, starts, log_normalizer = _aligned(ends[-1], width), ends - 1 - high, 0.0
        sums.fill(0)
        layout = tuple(offsets.tolist()), tuple(starts.tolist()), unrolled
        for start in range(part.start, part.stop, TILE):
            tile = slice(start, min(start + TILE, part.stop))
            looked_up, copies = np.array([index[tile] for index in indices], np.int32), read_only(counts[tile])
            totals = np.empty(len(copies))
            log_normalizer += _pass(scaled, peaks, looked_up, copies, totals, sums, *layout)
            if totals.min() == 0:
                log_normalizer += _underflowed(tables, looked_up, copies, totals, sums, starts)
            log_normalizer += np.einsum("n,n", np.log(totals, out=totals), copies)
        return log_normalizer, sums, np.stack([offsets + low, offsets + high + 1, starts + low], 1)

    def merge(block: slice) -> None:
        merged[block] = 0
        for _, sums, spans in results:
            _add_spans(sums, spans, block.start, block.stop, merged)

    parallel_map(exponentiate, [(t, x) for t, size in enumerate(sizes) for x in split(size, size * width // TILE)])
    parts = split(len(counts), _count_parts(len(tables) * len(counts), rows, width)) if len(counts) else []
    results = parallel_map(accumulate, parts)
    merged = scaled.ravel()[: rows * classes].reshape(rows, classes)  # no longer needed, and still in cache
    parallel_map(merge, split(rows, rows * width // TILE))
    return float(sum(result[0] for result in results)), np.split(merged, offsets[1:])


def _underflowed(
    tables: Sequence[np.ndarray],
    indices: np.ndarray,
    counts: np.ndarray,
    totals: np.ndarray,
    sums: np.ndarray,
    starts: np.ndarray,
) -> float:
    """Does in log space the rows that `_pass` left with a total of zero. Returns their share of the log-normaliser."""
    left, log_normalizer = np.flatnonzero(totals == 0), 0.0
    for rows in np.array_split(left, 1 + len(left) * sums.shape[1] // TILE):
        logits = np.sum([table[index[rows]] for table, index in zip(tables, indices)], 0)
        probs, logs = softmax(logits)
        probs *= counts[rows, None] * (probs > TINY)
        for index, start in zip(indices, starts):
            np.add.at(sums[:, : probs.shape[1]], index[rows] + start, probs)
        log_normalizer += counts[rows] @ logs[:, 0]
    totals[left] = 1.0
    return log_normalizer


def _count_parts(lookups: int, rows: int, width: int) -> int:
    """Each part has its own sums, which must be small next to its work and to memory."""
    if lookups * width < 1_000_000:
        return 1
    affordable = min(lookups // (32 * rows), lookups * width // 4_000_000, MAX_PARTIAL_SUMS // (rows * width))
    return min(MAX_PARTS, 2 ** (max(2, affordable).bit_length() - 1))


def _aligned(rows: int, width: int) -> np.ndarray:
    """An empty matrix whose rows start on cache lines."""
    buffer = np.empty(rows * width + LANES)
    skip = -buffer.ctypes.data % 64 // 8
    return buffer[skip : skip + rows * width].reshape(rows, width)


@kernel
def _shift_rows(logits: np.ndarray, shifted: np.ndarray, peaks: np.ndarray) -> None:
    rows, classes = logits.shape
    for r in range(rows):
        peak = -np.inf
        for k in range(classes):
            peak = max(peak, logits[r, k])
        peaks[r] = peak
        for k in range(classes):
            gap = logits[r, k] - peak
            shifted[r, k] = LOG_FLOOR if gap < LOG_FLOOR else gap
        for k in range(classes, shifted.shape[1]):
            shifted[r, k] = LOG_FLOOR


@kernel
def _add_spans(sums: np.ndarray, spans: np.ndarray, begin: int, end: int, merged: np.ndarray) -> None:
    """Add to `merged[begin:end]`. A span is (first row, end row) in `merged` and the first row in `sums`."""
    for t in range(len(spans)):
        for r in range(max(begin, spans[t, 0]), min(end, spans[t, 1])):
            for k in range(merged.shape[1]):
                merged[r, k] += sums[r - spans[t, 0] + spans[t, 2], k]


@kernel
def _pass(
    scaled: np.ndarray,
    peaks: np.ndarray,
    indices: np.ndarray,
    counts: np.ndarray,
    totals: np.ndarray,
    sums: np.ndarray,
    table_offsets: tuple[int, ...],
    sum_offsets: tuple[int, ...],
    unrolled: tuple[int, ...],
) -> float:
    """Add a tile to `sums`. Each row's normaliser is `totals[n] * exp(shift)`; return the weighted shifts.

    A row whose products are all too small to trust is skipped, with a total of zero.
    A tuple's length is a constant to the compiler, which unrolls the loops over tables, and over the
    vectors of a row unless `unrolled` is empty.
    """
    tables, width = len(table_offsets), LANES * len(unrolled) or scaled.shape[1]
    product, distant = scratch(width), scaled.size > CACHED
    shifts = 0.0
    for i in range(len(totals)):
        n, ahead = uint64(i), uint64(min(i + LOOK_AHEAD, len(counts) - 1))
        for t in range(tables):
            if distant and indices[t, ahead] != indices[t, n]:
                for k in range(0, width, LANES):
                    prefetch(scaled, (table_offsets[t] + indices[t, ahead]) * width + k)
                    prefetch(sums, (sum_offsets[t] + indices[t, ahead]) * width + k)
        lane_totals = splat(0.0)
        for t in range(tables):
            row = (table_offsets[t] + indices[t, n]) * width
            for k in range(0, width, LANES):
                lanes = load(scaled, row + k)
                if t > 0:
                    lanes = multiply(lanes, load(product, k))
                if t > 0 or tables == 1:
                    lanes = zero_below(lanes, splat(TINY))
                store(product, k, lanes)
                if t == tables - 1:
                    lane_totals = add(lane_totals, lanes)
        total, shift = sum_lanes(lane_totals), 0.0
        if not total > SAFE_TOTAL:
            totals[i] = 0.0
            continue
        for t in range(tables):
            shift += peaks[uint64(table_offsets[t] + indices[t, n])]
        totals[i] = total
        shifts += counts[n] * shift
        weight = splat(counts[n] / total)
        for t in range(tables):
            row = (sum_offsets[t] + indices[t, n]) * width
            for k in range(0, width, LANES):
                store(sums, row + k, add(load(sums, row + k), multiply(load(product, k), weight)))
    return shifts
