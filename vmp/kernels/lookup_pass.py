"""The pass over categorical variables whose logits are sums of table rows (LDA, latent classes)."""

from collections.abc import Sequence

import numpy as np
from numba import njit, uint64

from .simd import (
    LANES,
    add,
    load,
    multiply,
    prefetch,
    scratch,
    splat,
    store,
    sum_lanes,
    zero_below,
)
from .threads import parallel_map, split

TINY = 1e-150  # smaller products become zero, so that no product of two is denormal
LOG_FLOOR = -346.0  # just under log(TINY)
SAFE_TOTAL = 1e-120  # above this, the zeroed products cannot matter
TILE = 65_536
LOOK_AHEAD = 6  # rows between a prefetch and its use
CACHED = 32_768  # tables with no more entries than this need no prefetch
MAX_UNROLLED = 128
MAX_PARTS = 16
MAX_PARTIAL_SUMS = 2**25  # entries, over all parts

_kernel = njit(nogil=True, cache=True, error_model="numpy")


def lookup_pass(
    tables: Sequence[np.ndarray], indices: np.ndarray, counts: np.ndarray
) -> tuple[float, list[np.ndarray]]:
    """The log-normaliser, and its gradient with respect to each of the T `tables` (R_t, K).

    Row n has logits `sum(tables[t][indices[t, n]])` over t and weight `counts[n]`, for `indices` (T, N)
    and `counts` (N,). Row r of gradient t is the weighted sum of the softmax of the rows that look it up.
    """
    classes = tables[0].shape[1]
    width = -(-classes // LANES) * LANES
    indices, counts = _read_only(indices, np.int32), _read_only(counts, np.float64)
    if indices.shape != (len(tables), len(counts)) or any(table.shape[1] != classes for table in tables):
        raise ValueError("the shapes of the tables, indices and counts do not agree")
    sizes = np.array([len(table) for table in tables])
    offsets = np.cumsum(sizes) - sizes
    rows = int(sizes.sum())
    logits = np.concatenate(tables, out=np.empty((rows, classes)))
    scaled, peaks = _aligned(rows, width), np.empty(rows)
    unrolled = (0,) * (width // LANES) if width <= MAX_UNROLLED else ()
    row_blocks = split(rows, rows * width // (2 * TILE))

    def exponentiate(block: slice) -> None:
        _shift_rows(logits[block], scaled[block], peaks[block])
        np.exp(scaled[block], out=scaled[block])

    def accumulate(part: slice) -> tuple[float, np.ndarray, np.ndarray]:
        # Sums span only the rows that this part looks up, which are few where the indices are sorted.
        low, high = indices[:, part].min(axis=1), indices[:, part].max(axis=1)
        if (low < 0).any() or (high >= sizes).any():
            raise IndexError("an index lies outside its table")
        ends = np.cumsum(high - low + 1)
        sums = _aligned(ends[-1], width)
        sums.fill(0)
        layout = tuple(offsets.tolist()), tuple((ends - 1 - high).tolist()), unrolled
        log_normalizer = 0.0
        for start in range(part.start, part.stop, TILE):
            totals = np.empty(min(TILE, part.stop - start))
            log_normalizer += _pass(logits, scaled, peaks, indices, counts, start, totals, sums, *layout)
            log_normalizer += np.einsum("n,n", np.log(totals, out=totals), counts[start : start + len(totals)])
        return log_normalizer, sums, np.stack([offsets + low, offsets + high + 1, ends - 1 - high + low], 1)

    def merge(block: slice) -> None:
        merged[block] = 0
        for _, sums, spans in results:
            _add_spans(sums, spans, block.start, block.stop, merged)

    parallel_map(exponentiate, row_blocks)
    parts = split(len(counts), _count_parts(indices.size, rows, width)) if len(counts) else []
    results = parallel_map(accumulate, parts)
    merged = logits  # no longer needed, and still in cache
    parallel_map(merge, row_blocks)
    return float(sum(result[0] for result in results)), np.split(merged, offsets[1:])


def _count_parts(lookups: int, rows: int, width: int) -> int:
    """Each part has its own sums, which must be small next to its work and to memory."""
    if lookups * width < 1_000_000:
        return 1
    affordable = min(lookups // (32 * rows), lookups * width // 4_000_000, MAX_PARTIAL_SUMS // (rows * width))
    return min(MAX_PARTS, 2 ** (max(2, affordable).bit_length() - 1))


def _read_only(array: np.ndarray, dtype: type) -> np.ndarray:
    """Numba would otherwise compile once for each layout and flag."""
    view: np.ndarray = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


def _aligned(rows: int, width: int) -> np.ndarray:
    """An empty matrix whose rows start on cache lines."""
    buffer = np.empty(rows * width + LANES)
    skip = -buffer.ctypes.data % 64 // 8
    return buffer[skip : skip + rows * width].reshape(rows, width)


@_kernel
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


@_kernel
def _add_spans(sums: np.ndarray, spans: np.ndarray, begin: int, end: int, merged: np.ndarray) -> None:
    """Add to `merged[begin:end]`. A span is (first row, end row) in `merged` and the first row in `sums`."""
    for t in range(len(spans)):
        for r in range(max(begin, spans[t, 0]), min(end, spans[t, 1])):
            for k in range(merged.shape[1]):
                merged[r, k] += sums[r - spans[t, 0] + spans[t, 2], k]


@_kernel
def _pass(
    logits: np.ndarray,
    scaled: np.ndarray,
    peaks: np.ndarray,
    indices: np.ndarray,
    counts: np.ndarray,
    start: int,
    totals: np.ndarray,
    sums: np.ndarray,
    table_offsets: tuple[int, ...],
    sum_offsets: tuple[int, ...],
    unrolled: tuple[int, ...],
) -> float:
    """Add a tile to `sums`. Each row's normaliser is `totals[n] * exp(shift)`; return the weighted shifts.

    A tuple's length is a constant to the compiler, which unrolls the loops over tables, and over the
    vectors of a row unless `unrolled` is empty.
    """
    tables, classes, width = len(table_offsets), logits.shape[1], LANES * len(unrolled) or scaled.shape[1]
    product, distant = scratch(width), scaled.size > CACHED
    shifts = 0.0
    for i in range(len(totals)):
        n, ahead = uint64(start + i), uint64(min(start + i + LOOK_AHEAD, len(counts) - 1))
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
        if total > SAFE_TOTAL:
            for t in range(tables):
                shift += peaks[uint64(table_offsets[t] + indices[t, n])]
        else:
            total, shift = 0.0, -np.inf
            for k in range(classes):
                product[k] = 0.0
                for t in range(tables):
                    product[k] += logits[table_offsets[t] + indices[t, n], k]
                shift = max(shift, product[k])
            for k in range(classes):
                product[k] = 0.0 if product[k] - shift < LOG_FLOOR else np.exp(product[k] - shift)
                total += product[k]
        totals[i] = total
        shifts += counts[n] * shift
        weight = splat(counts[n] / total)
        for t in range(tables):
            row = (sum_offsets[t] + indices[t, n]) * width
            for k in range(0, width, LANES):
                store(sums, row + k, add(load(sums, row + k), multiply(load(product, k), weight)))
    return shifts
