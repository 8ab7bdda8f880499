"""A bounded set of weighted units that stands for many more: merge and reduce, by stratified sampling.

The units are ordered along a k-d tree, and sampled systematically. Documents, subjects and sequences all get one
weight. Plain rows each get their own, as counts: they are sampled by their leverage, and raked to the whole's totals,
each label's included (Deville and Särndal, 1992). The columns that may hold any real number are then moved a little, so
that their means and cross products are the whole's.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse

from ..families import Gaussian
from ..families.domains import REAL
from ..graph.design.transforms import by_row
from ..graph.expressions import Choice, Opaque, Product, referent
from ..graph.nodes import Data, Variable, sizes
from ..graph.plates import Plate
from ..kernels.contraction.tensors import cut
from . import surveys
from .split import Piece, Split, appended, on_piece

ROWS, NUMBERS = 4096, 2**17  # the fewest that are kept
_MOST, _NARROW = 2**20, 2  # numbers that are kept, unless the parameters need more; and the fewest that a row counts as
STRETCH = 512  # steps, into which a longer sequence is cut
_EACH = 8  # the fewest rows for each number that they must tell; and the fewest units
_MANY = 128  # numbers to tell, for which `ROWS` are enough
_WIDEST = 512  # columns of a sparse table that are moved


def can_count(split: Split) -> bool:
    """Whether the units are single rows, which may have counts."""
    if len(split.plates) > 1 or split.chained or split.over.lengths is not None:
        return False
    return not any(x.name in split.local and isinstance(x.log_density(), Opaque) for x in split.graph.factors)


def whole(split: Split) -> Piece:
    return split.piece(slice(0, split.size))


def learned(split: Split) -> list[Variable]:
    return [x for x in split.graph.variables if x.name not in split.local and not x.complete]


def _width(split: Split) -> float:
    return max(split.entries / max(split.elements, 1), 1.0)


def _to_tell(split: Split) -> float:
    """How many global numbers each need their own rows: those that rows look up, or the coefficients of one vector."""
    numbers = {x: math.prod(x.full_shape) for x in learned(split)}
    looked_up = (x for x in numbers if any(plate.name in split.looked_up for plate in x.plates))
    each = sum(numbers[x] + 3 * math.prod(sizes(x.plates)) for x in looked_up)
    vectors = (x.shape[0] for x in numbers if isinstance(x.family, Gaussian) and x.shape)
    return max(each, sum(numbers.values()) / _width(split), 1, *vectors)


def room(split: Split) -> int:
    """The elements to keep."""
    width, count = _width(split), _to_tell(split)
    wanted = max(ROWS, ROWS * count / _MANY, NUMBERS / max(width, _NARROW))
    return int(max(min(wanted, _MOST / width), _EACH * count))


def least_room(split: Split) -> int:
    """The same, for rows that are narrow until a design expands them."""
    return int(max(ROWS, _EACH * _to_tell(split)))


# Units of one weight


def thinned(split: Split, older: Piece | None, weight: float, rng: np.random.Generator) -> tuple[Piece, float]:
    """A sample of the split's units and of `older` ones, which each stand for `weight`; and its own units' weight."""
    piece, first = whole(split), 0
    if split.chained:
        lengths = [np.diff(np.linspace(0, n, max(n // STRETCH, 1) + 1, dtype=int)) for n in np.diff(split.over.starts)]
        piece[split.over.name] = Plate(split.over.size, lengths=np.concatenate(lengths))
    both = own = split_of(piece, split)
    if older is not None:
        both = split_of(appended(older, own), split)
        first = both.size - own.size
    weights = np.where(np.arange(both.size) < first, weight, 1.0)
    elements = weight * (both.elements - own.elements) + own.elements
    weight = max(weight, min(elements / room(both), weights.sum() / _EACH))
    return both.piece(surveys.sampled(surveys.tree_order(_points(both, rng)), weights / weight, rng)), weight


def split_of(rows: Piece, like: Split) -> Split:
    return Split(on_piece(like.graph, rows), like.over.name)


def _points(split: Split, rng: np.random.Generator) -> np.ndarray:
    """(units, few): each unit's mean of its rows' features, or of a random projection of them."""
    parts = [np.zeros((split.size, 1))]
    for node, table in _tables(whole(split), split).items():
        if node not in split.lookups:
            plate = split.home(node)[1]
            members = sparse.diags_array(plate.copies) @ _indicators(split._units(plate), split.size)
            features = surveys.few(_features(table, node in _indices(split)), rng)
            means = members.T @ features / np.maximum(members.sum(0), 1e-300)[:, None]
            parts.append((means - means.mean(0)) / np.maximum(features.std(0), 1e-300))
    return surveys.few(np.hstack(parts), rng)


# Rows with counts


def reduced(split: Split, rng: np.random.Generator, match: bool) -> Piece:
    """About `room` weighted rows in place of the split's. With `match`, they have its first and second moments."""
    piece, weights, indices = whole(split), split.over.copies, _indices(split)
    if not match:
        return _rows_of(
            piece, split, *surveys.weighted(surveys.tree_order(_points(split, rng)), weights, weights, room(split), rng)
        )
    narrow = (x.name for x in split.arrays if isinstance(x, Data) and sparse.issparse(piece[x.name]))
    piece |= {name: piece[name].toarray() for name in narrow if piece[name].shape[1] <= _WIDEST}  # such as indicators
    tables, empty = _tables(piece, split), np.empty((split.size, 0))
    free = [x for x, table in tables.items() if x not in indices and not sparse.issparse(table) and _is_free(x, split)]
    fixed = {node: _features(x, node in indices) for node, x in tables.items() if node not in free}
    basis = surveys.basis([x for x in fixed.values() if not sparse.issparse(x)], weights)
    design = sparse.hstack([sparse.csr_array(basis), *filter(sparse.issparse, fixed.values())], "csr")
    cells = sparse.hstack([sparse.csr_array(empty), *_by_response(fixed)], "csr")
    totals, squares = sparse.hstack([sparse.csr_array(surveys.with_products(basis)), cells], "csr"), cells.power(2)
    values = np.hstack([empty, *(tables[node] for node in free)]).astype(float)
    fitted = surveys.projected(design, weights, values)
    spread = surveys.orthonormal(values - fitted, weights)

    leverage = np.square(basis).sum(1) + np.square(spread).sum(1) + squares @ (1 / (weights @ squares + 1e-300))
    order = surveys.tree_order(np.hstack([surveys.few(10 * basis, rng), surveys.few(spread, rng)]))
    for labels in sorted((x for node, x in fixed.items() if node in indices), key=lambda x: x.shape[1]):
        order = order[np.argsort(labels.indices[labels.indptr[:-1]][order], kind="stable")]
    leverage += np.average(leverage, weights=weights)
    rows, kept = surveys.weighted(order, weights, weights * leverage, room(split), rng)
    kept = surveys.raked(totals[rows], kept, weights @ totals)
    kept *= weights.sum() / kept.sum()
    rest = spread[rows] - surveys.projected(design[rows], kept, spread[rows])
    moved = fitted[rows] + rest @ surveys.inverse_root(surveys.inner(rest, rest, kept)) @ surveys.inner(
        spread, values - fitted, weights
    )
    result = _rows_of(piece, split, rows, kept)
    for node, columns in zip(free, np.split(moved, np.cumsum([tables[node].shape[1] for node in free]), 1)):
        axis = split.home(node)[0]
        result[node.name] = np.moveaxis(columns.reshape(np.moveaxis(result[node.name], axis, 0).shape), 0, axis)
    return result


def covariates(split: Split) -> list[Any]:
    """The features (rows, columns) of each `g.data`; also for each label apart, where its effect multiplies them."""
    tables, indices = _tables(whole(split), split), _indices(split)
    features: Any = {node: _features(x, node in indices) for node, x in tables.items() if isinstance(node, Data)}
    products = (part for _, part in split.parts if isinstance(part, Product))
    read = dict.fromkeys(tuple(dict.fromkeys(x for x in part.walk() if x in features)) for part in products)
    slopes = (own for own in read if len(own) == 2 and sum(x in indices for x in own) == 1)
    return [*features.values(), *(by_row(features[a], features[b]) for a, b in slopes)]


def _rows_of(piece: Piece, split: Split, rows: np.ndarray, weights: np.ndarray) -> Piece:
    arrays = {node.name: cut(piece[node.name], split.home(node)[0], rows) for node in split.arrays}
    return {split.over.name: Plate(len(rows), weights), **arrays}


def _by_response(fixed: dict[Any, Any]) -> list[Any]:
    """The sparse features, and each times the responses, if those are few: their totals are a regression's X'y."""
    responses = [x for node, x in fixed.items() if isinstance(node, Variable)]
    columns = [] if sum(x.shape[1] for x in responses) > surveys.FEW else responses
    scales = [column for x in columns for column in (x.toarray() if sparse.issparse(x) else x).T]
    covariates = [x for node, x in fixed.items() if sparse.issparse(x) and isinstance(node, Data)]
    products = (sparse.diags_array(1.0 * scale) @ x for x in covariates for scale in scales)
    return [*filter(sparse.issparse, fixed.values()), *products]


def _is_free(node: Data | Variable, split: Split) -> bool:
    """Whether any real numbers would do in its place."""
    if not (node.complete and node.family.support is REAL if isinstance(node, Variable) else node.finite):
        return False
    factors = (x.factor for x in split.graph.factors)
    ports = (x.ports[name] for x in factors for name, argument in x.arguments.items() if node in argument.walk())
    return all(port.domain is REAL for port in ports)


# Features


def _indices(split: Split) -> set[Any]:
    """The arrays that hold labels or states."""
    chosen = {referent(x) for _, part in split.parts if isinstance(part, Choice) for x in part.children[1:]}
    return {x for x in split.arrays if x in chosen or getattr(getattr(x, "family", None), "states", 0) > 2}


def _tables(piece: Piece, split: Split) -> dict[Any, Any]:
    """(rows, columns) for each array."""

    def flat(values: Any, axis: int) -> Any:
        if sparse.issparse(values):
            return sparse.csr_array(values.T if axis else values)
        return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)

    return {node: flat(piece[node.name], split.home(node)[0]) for node in split.arrays}


def _features(table: Any, labels: bool) -> Any:
    """(rows, columns) of numbers: a sparse indicator for each label, or the values and an indicator for any gaps."""
    if sparse.issparse(table) and not labels:
        return table.astype(float)
    if labels or table.dtype.kind not in "biuf":
        columns = (table.toarray() if sparse.issparse(table) else table).T
        return sparse.hstack([_indicators(_numbered(column)) for column in columns], "csr")
    gaps = ~np.isfinite(table)
    return np.hstack([np.where(gaps, 0.0, table), gaps[:, gaps.any(0)]]) if gaps.any() else table.astype(float)


def _numbered(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind != "O":
        return np.unique(labels, return_inverse=True)[1]
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels.tolist()])


def _indicators(codes: np.ndarray, count: int = 0) -> Any:
    shape = len(codes), max(count, codes.max(initial=0) + 1)
    return sparse.csr_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)), shape)
