"""Sum-product and max-product on a junction tree (Lauritzen and Spiegelhalter, 1988), for many rows at once.

The pass toward the roots works in logs, so no evidence is unlikely enough to underflow. It leaves each clique's
conditional, of its node given its separator, from which the pass back gives marginals, and a walk back gives draws.

Rows go a tile at a time, as the last axis of every table: the loops over it vectorise, and memory does not grow
with the rows. A clique's table is laid out as (chunk, state of its node, rest of the separator, row).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from ..compiled import inlined, kernel, plain, vector_exp, vector_log
from ..threads import parallel_map, split
from .tree import Tree

_LANES = 32  # rows in a tile
_WORKSPACE = 2**25  # numbers that a tile may hold, unless one row needs more
_TASK = 2**20  # entries that repay a thread
_LEAST = -700.0  # in logs, a conditional probability under this is zero


class Tables(NamedTuple):
    """The factors' log-tables, end to end: `fixed` (parameters,), plus `varying` (rows, some) at the places `at`."""

    fixed: np.ndarray
    varying: np.ndarray
    at: np.ndarray


class Marginals(NamedTuple):
    """The probability of each entry of the factors' tables: `totals` over the rows, and `kept` (rows, some)."""

    totals: np.ndarray
    kept: np.ndarray
    log_normalizers: np.ndarray  # (rows,)
    entropies: np.ndarray  # (rows, 1), or (rows, nodes) with each node's given its separator


def propagate(tree: Tree, tables: Tables, keep: np.ndarray, by_node: bool = False) -> Marginals:
    """The marginals of the factors' scopes. Those at the places `keep` are given for each row."""
    rows = len(tables.varying)
    kept, log_normalizers = np.empty((rows, len(keep))), np.empty(rows)
    entropies = np.zeros((rows, len(tree.order) if by_node else 1))

    def task(tiles: list[slice], space: Any) -> np.ndarray:
        totals = np.zeros(tree.parameters)
        for tile in tiles:
            _collect(tree, *_rows(tables, tile), False, *space, log_normalizers[tile])
            _distribute(tree, *space, keep, totals, kept[tile], entropies[tile])
        return totals

    return Marginals(sum(_in_tiles(tree, rows, task), np.zeros(tree.parameters)), kept, log_normalizers, entropies)


def trace(tree: Tree, tables: Tables, levels: np.ndarray | None = None) -> np.ndarray:
    """States (rows, samples, nodes), drawn with uniform `levels` of that shape; with none, the most probable."""
    rows, maximize = len(tables.varying), levels is None
    uniforms = plain(np.full((rows, 1, len(tree.order)), 0.5) if levels is None else levels)
    states = np.empty(uniforms.shape, np.int64)

    def task(tiles: list[slice], space: Any) -> None:
        for tile in tiles:
            _collect(tree, *_rows(tables, tile), maximize, *space, np.empty(tile.stop - tile.start))
            _walk(tree, space[0], space[2], uniforms[tile], states[tile])

    _in_tiles(tree, rows, task)
    return states


def workspace(tree: Tree) -> int:
    """How many numbers one row needs at once."""
    return tree.entries + 2 * int(tree.places[-1]) - tree.parameters


def _rows(tables: Tables, tile: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return plain(tables.fixed), plain(tables.varying[tile]), tables.at


def _in_tiles(tree: Tree, rows: int, task: Callable[[list[slice], Any], Any]) -> list[Any]:
    lanes = min(rows, _LANES, _WORKSPACE // max(workspace(tree), 1))
    lanes = lanes - lanes % 8 if lanes >= 8 else 1
    tiles = [slice(start, min(start + lanes, rows)) for start in range(0, rows, lanes)]
    lengths = int(tree.places[-1]), tree.entries, int(tree.places[-1]) - tree.parameters
    tasks = min(rows * tree.entries // _TASK, len(tiles) // 4, 16) if workspace(tree) <= _WORKSPACE else 1

    def run(part: slice) -> Any:
        return task(tiles[part], (lanes, *(np.empty(length * lanes) for length in lengths)))

    return parallel_map(run, split(len(tiles), tasks))


@inlined
def _add(target: np.ndarray, to: int, source: np.ndarray, start: int, length: int) -> None:
    # Unsigned positions need no test for counting from the end, so the loop vectorises.
    for i in range(uint64(length)):
        target[uint64(to) + i] += source[uint64(start) + i]


@inlined
def _spread(maps: np.ndarray, start: int, length: int, states: int, stride: int) -> int:
    """Gives an index map a new leading axis, and returns its length."""
    for state in range(1, states):
        for i in range(uint64(length)):
            maps[uint64(start + state * length) + i] = maps[uint64(start) + i] + state * stride
    return length * states


@inlined
def _index(tree: Tree, clique: int, lanes: int, strides: np.ndarray, maps: np.ndarray) -> tuple[int, int]:
    """Writes where each operand's table is read: at each entry of a chunk, and then for each chunk.

    Returns the lengths of those two maps. `strides` is zero before and after.
    """
    states, starts, members = tree.states, tree.starts, tree.members
    node, cut, separator = tree.order[clique], tree.cuts[clique], tree.factors + clique
    at = entries = chunks = 0
    for operand in range(tree.firsts[clique], tree.firsts[clique + 1]):
        scope, stride = tree.operands[operand], lanes
        for i in range(starts[scope + 1] - 1, starts[scope] - 1, -1):
            strides[members[i]] += stride
            stride *= states[members[i]]
        maps[at], entries = 0, 1
        for i in range(starts[separator + 1] - 1, cut - 1, -1):
            entries = _spread(maps, at, entries, states[members[i]], strides[members[i]])
        entries = _spread(maps, at, entries, states[node], strides[node])
        at += entries
        maps[at], chunks = tree.places[scope] * lanes, 1
        for i in range(cut - 1, starts[separator] - 1, -1):
            chunks = _spread(maps, at, chunks, states[members[i]], strides[members[i]])
        at += chunks
        for i in range(starts[scope], starts[scope + 1]):
            strides[members[i]] = 0
    return entries, chunks


@inlined
def _normalize(
    cliques: Any, home: Any, states: int, width: Any, logs: Any, to: Any, spreads: Any, at: Any, totals: Any
) -> None:
    """Turns a chunk's logs (states, width) into conditionals. `logs` holds their peaks, and gets the message.

    `spreads` gets each conditional's entropy.
    """
    for j in range(width):
        totals[j], spreads[at + j] = 0.0, 0.0
    for state in range(states):
        row = home + uint64(state) * width
        for j in range(width):
            gap = max(cliques[row + j] - logs[to + j], _LEAST)
            weight = vector_exp(gap) if gap > _LEAST else 0.0
            cliques[row + j] = weight
            totals[j] += weight
            spreads[at + j] += weight * gap
    for j in range(width):
        log_total, scale = vector_log(totals[j]), 1.0 / totals[j]
        logs[to + j] += log_total
        spreads[at + j] = log_total - spreads[at + j] * scale
        totals[j] = scale
    for state in range(states):
        row = home + uint64(state) * width
        for j in range(width):
            cliques[row + j] *= totals[j]


@kernel
def _collect(
    tree: Tree,
    fixed: np.ndarray,
    varying: np.ndarray,
    at: np.ndarray,
    maximize: bool,
    lanes: int,
    logs: np.ndarray,
    cliques: np.ndarray,
    spreads: np.ndarray,
    log_normalizers: np.ndarray,
) -> None:
    """To `maximize`, each conditional is 1 at its best states and 0 elsewhere."""
    for place in range(len(fixed)):
        for lane in range(lanes):
            logs[place * lanes + lane] = fixed[place]
    for column in range(len(at)):
        for lane in range(len(varying)):
            logs[at[column] * lanes + lane] += varying[lane, column]
    log_normalizers[:] = 0.0
    strides, maps = np.zeros(len(tree.states), np.int64), np.empty(tree.room, np.int64)
    totals = np.empty(tree.room * lanes)
    for clique in range(len(tree.order)):
        entries, chunks = _index(tree, clique, lanes, strides, maps)
        states, separator = tree.states[tree.order[clique]], tree.factors + clique
        width = entries // states * lanes
        for chunk in range(chunks):
            home, to = (tree.homes[clique] + chunk * entries) * lanes, tree.places[separator] * lanes + chunk * width
            for j in range(uint64(entries * lanes)):
                cliques[uint64(home) + j] = 0.0
            for operand in range(tree.firsts[clique + 1] - tree.firsts[clique]):
                first = operand * (entries + chunks)
                base = maps[first + entries + chunk]
                if lanes == 1:
                    for j in range(uint64(entries)):
                        cliques[uint64(home) + j] += logs[uint64(base + maps[uint64(first) + j])]
                else:
                    for entry in range(entries):
                        _add(cliques, home + entry * lanes, logs, base + maps[first + entry], lanes)
            peaks = uint64(to)
            for j in range(uint64(width)):
                logs[peaks + j] = cliques[uint64(home) + j]
            for state in range(1, states):
                for j in range(uint64(width)):
                    logs[peaks + j] = max(logs[peaks + j], cliques[uint64(home + state * width) + j])
            if maximize:
                for entry in range(entries * lanes):
                    cliques[home + entry] = cliques[home + entry] == logs[to + entry % width]
            else:
                spread = uint64(to - len(fixed) * lanes)
                _normalize(cliques, uint64(home), states, uint64(width), logs, peaks, spreads, spread, totals)
        if tree.starts[separator] == tree.starts[separator + 1]:
            _add(log_normalizers, 0, logs, tree.places[separator] * lanes, len(log_normalizers))


@kernel
def _distribute(
    tree: Tree,
    lanes: int,
    probs: np.ndarray,
    cliques: np.ndarray,
    spreads: np.ndarray,
    keep: np.ndarray,
    totals: np.ndarray,
    kept: np.ndarray,
    entropies: np.ndarray,
) -> None:
    """`probs` takes the place of the logs: each scope's marginal."""
    probs[:] = 0.0
    strides, maps, sums = np.zeros(len(tree.states), np.int64), np.empty(tree.room, np.int64), np.zeros(lanes)
    for clique in range(len(tree.order) - 1, -1, -1):
        entries, chunks = _index(tree, clique, lanes, strides, maps)
        states, separator = tree.states[tree.order[clique]], tree.factors + clique
        width = entries // states * lanes
        if tree.starts[separator] == tree.starts[separator + 1]:
            for lane in range(lanes):
                probs[tree.places[separator] * lanes + lane] = 1.0
        for chunk in range(chunks):
            home, at = (tree.homes[clique] + chunk * entries) * lanes, tree.places[separator] * lanes + chunk * width
            for entry in range(entries // states):
                given, spread = uint64(at + entry * lanes), uint64(at + (entry - len(totals)) * lanes)
                for j in range(uint64(lanes)):
                    sums[j] += probs[given + j] * spreads[spread + j]
            for state in range(states):
                for j in range(uint64(width)):
                    cliques[uint64(home + state * width) + j] *= probs[uint64(at) + j]
            for operand in range(tree.firsts[clique + 1] - tree.firsts[clique]):
                first = operand * (entries + chunks)
                base = maps[first + entries + chunk]
                if lanes == 1:
                    for j in range(uint64(entries)):
                        probs[uint64(base + maps[uint64(first) + j])] += cliques[uint64(home) + j]
                else:
                    for entry in range(entries):
                        _add(probs, base + maps[first + entry], cliques, home + entry * lanes, lanes)
        for lane in range(len(kept)):
            entropies[lane, min(tree.order[clique], entropies.shape[1] - 1)] += sums[lane]
            sums[lane] = 0.0
    for place in range(len(totals)):
        for lane in range(len(kept)):
            totals[place] += probs[place * lanes + lane]
    for lane in range(len(kept)):
        for column in range(len(keep)):
            kept[lane, column] = probs[keep[column] * lanes + lane]


@kernel
def _walk(tree: Tree, lanes: int, cliques: np.ndarray, levels: np.ndarray, drawn: np.ndarray) -> None:
    """From the roots outward, each node's state at a level of its conditional. No state of weight zero is drawn."""
    for lane in range(levels.shape[0]):
        for sample in range(levels.shape[1]):
            for clique in range(len(tree.order) - 1, -1, -1):
                node, separator = tree.order[clique], tree.factors + clique
                given, width = 0, 1
                for i in range(tree.starts[separator], tree.starts[separator + 1]):
                    given = given * tree.states[tree.members[i]] + drawn[lane, sample, tree.members[i]]
                    width *= tree.states[tree.members[i]] if i >= tree.cuts[clique] else 1
                first = tree.homes[clique] + given // width * width * tree.states[node] + given % width
                left, drawn[lane, sample, node] = levels[lane, sample, node], 0
                for state in range(tree.states[node]):
                    weight = cliques[(first + state * width) * lanes + lane]
                    if weight > 0:
                        drawn[lane, sample, node] = state
                        left -= weight
                        if left < 0:
                            break
