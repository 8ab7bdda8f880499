"""Gaussians over crossed effects, whose Cholesky factor would be dense, at a cost that follows their links.

The largest grouping A is eliminated exactly. That leaves a Schur complement S on the other large groupings B, and the
few *hubs*, such as fixed effects. Conjugate gradients on S give the exact mean, and the hubs' exact covariances. Given
the hubs, B takes the covariance of S's diagonal blocks, as in partially factorised inference (Goplerud,
Papaspiliopoulos and Zanella, 2025), widened along the directions in which Lanczos' method finds that too narrow.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import eigh_tridiagonal

from ..threads import parallel_map, split
from .patterns import Pattern, dense_work, sparse_work

_FEW, _MOST_HUBS = 64, 500  # coordinates of a member that is a hub anyway; and of all the hubs
_LANCZOS, _MOST_LANCZOS, _SMALL = 10, 100, 0.4  # steps at first and in all; and an eigenvalue that earns more
_TOLERANCE, _MOST_STEPS = 1e-8, 2000  # of conjugate gradients
_WELL_LINKED = 8  # links for each level of B; with fewer, its sds may be over a tenth too small
_PATIENT = 1e9  # nanoseconds that the exact factor of such a design may take


class Block(NamedTuple):
    """The entries at `place`: a matrix for each pair of the elements `left` of member `a`, and `right` of `b`."""

    a: int
    b: int
    left: np.ndarray
    right: np.ndarray
    place: slice


def crossed_work(links: float, hubs: float) -> float:
    """Of one update, in nanoseconds."""
    return links * (60 + 10 * hubs) + 2e6


def hubs_among(shapes: Sequence[tuple[int, int]], coupled: set[int]) -> set[int] | None:
    """Of members with (elements, width), those that are small or in `coupled`. None unless two others are left."""
    hubs = coupled | {m for m, (count, width) in enumerate(shapes) if count == 1 or count * width <= _FEW}
    return hubs if len(shapes) > len(hubs) + 1 and sum(math.prod(shapes[m]) for m in hubs) <= _MOST_HUBS else None


def crossed_if_quicker(exact: Pattern, shapes: Sequence[tuple[int, int]], blocks: Sequence[Block]) -> Pattern:
    """The members have (elements, width), and lie in turn. Their diagonal `blocks` come first, in that order."""
    links, size = blocks[len(shapes) :], [math.prod(shape) for shape in shapes]
    first = max(range(len(shapes)), key=lambda m: (shapes[m][0] > 1, size[m]))
    if dense_work(exact.size - size[first]) < crossed_work(len(exact.rows), 1):
        return exact
    coupled = {x.a for x in links if x.a == x.b}
    hubs = hubs_among(shapes, coupled)
    # A grouping that is nested in another of B shares each of its directions with that one.
    between = (x for x in links if first not in x[:2] and len(x.left) <= 2 * max(shapes[x.a][0], shapes[x.b][0]))
    nested = hubs_among(shapes, coupled | {min(x[:2], key=size.__getitem__) for x in between})
    if hubs is None or first in hubs:
        return exact
    crossed = CrossedPattern(exact, shapes, blocks, first, nested or hubs)
    if dense_work(exact.size - size[first]) < crossed.cubic_work:
        return exact
    if nested is not None and crossed.is_well_mixed():
        return crossed
    starts = np.cumsum([0, *(count for count, _ in shapes)])
    ends = np.concatenate([[starts[x.a] + x.left, starts[x.b] + x.right] for x in links] + [[[0], [0]]], axis=1)
    widths = np.repeat([width for _, width in shapes], np.diff(starts))
    return exact if sparse_work(ends[0], ends[1], widths, _PATIENT) <= max(_PATIENT, crossed.cubic_work) else crossed


class _Assembly:
    """Makes CSR matrices from values that always come in one order."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> None:
        places = np.arange(len(rows), dtype=np.int32), (rows, columns)
        self._order = sparse.csr_array(places, shape)
        self._is_sorted = np.array_equal(self._order.data, places[0])

    def __call__(self, parts: Sequence[np.ndarray]) -> sparse.csr_array:
        order, flat = self._order, [part.ravel() for part in parts]
        values = flat[0] if len(flat) == 1 else np.concatenate([np.zeros(0), *flat])
        values = values if self._is_sorted else values.take(order.data)
        return sparse.csr_array((values, order.indices, order.indptr), order.shape)


class CrossedPattern(Pattern):
    """Its `first` member is A, and the `others` are B. `order` lists the coordinates of A, B and then the hubs."""

    def __init__(
        self, exact: Pattern, shapes: Sequence[tuple[int, int]], blocks: Sequence[Block], first: int, hubs: set[int]
    ) -> None:
        super().__init__(exact.rows, exact.columns, exact.size, ())
        self.shapes, self.own, self.first = shapes, blocks[: len(shapes)], first
        self.others = [m for m in range(len(shapes)) if m != first and m not in hubs]
        large = [x for x in blocks[len(shapes) :] if hubs.isdisjoint(x[:2])]
        self.links, self.between = ([x for x in large if (first in x[:2]) == flag] for flag in (True, False))
        kinds = [2 if m in hubs else m != first for m in range(len(shapes))]
        kind = np.repeat(kinds, list(map(math.prod, shapes)))
        self.order = np.argsort(kind, kind="stable")
        self.rank = np.argsort(self.order).astype(np.int32)
        self.a, self.b, self.h = np.bincount(kind, minlength=3).tolist()
        self.ranked = rows, columns = self.rank[self.rows], self.rank[self.columns]
        low, high, hub = np.minimum(rows, columns), np.maximum(rows, columns), self.a + self.b
        self.with_hubs = np.flatnonzero(high >= hub)
        self.hub_cells = low[self.with_hubs].astype(np.intp) * self.h + high[self.with_hubs] - hub

        def assembly(spans: list[Block], ends: Any, offsets: tuple[int, int], shape: tuple[int, int]) -> _Assembly:
            at = (np.concatenate([end[:0], *(end[x.place] for x in spans)]) - k for end, k in zip(ends, offsets))
            return _Assembly(next(at), next(at), shape)

        a, b, diagonal = self.a, self.b, [self.own[m] for m in self.others]
        self.in_a = assembly([self.own[first]], self.ranked, (0, 0), (a, a))
        self.in_b = assembly(diagonal, self.ranked, (a, a), (b, b))
        self.across = assembly(self.links, (low, high), (0, a), (a, b))
        self.within = assembly(self.between, self.ranked, (a, a), (b, b))
        self._last: tuple[np.ndarray, _Factor] | None = None

    def is_well_mixed(self) -> bool:
        """Whether B's levels have many links, and two steps through A lead from a typical one to half the others.

        The exact factor is then dense in B, and S is nearly diagonal.
        """
        if sum(len(x.left) for x in self.links) < _WELL_LINKED * sum(self.shapes[m][0] for m in self.others):
            return False
        links = self.across([np.ones(x.place.stop - x.place.start) for x in self.links])
        reached = np.zeros(self.b)
        reached[np.argsort(links.T @ np.ones(self.a), kind="stable")[self.b // 2]] = 1.0
        for _ in range(2):
            reached = links.T @ (links @ reached)
        return 2 * np.count_nonzero(reached) > self.b

    @property
    def stored_entries(self) -> int:
        return 2 * len(self.rows) + self.size * (2 * self.h + _MOST_LANCZOS)

    @property
    def cubic_work(self) -> float:
        return crossed_work(sum(x.place.stop - x.place.start for x in self.links + self.between), self.h)

    @np.errstate(all="ignore")
    def _factor(self, values: np.ndarray) -> "_Factor":
        if (last := self._last) is None or last[0] is not values:
            last = self._last = values, _Factor(self, values)
        return last[1]

    def moments(self, values: np.ndarray, linear: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        factor = self._factor(values)
        solution = factor.solve(linear.reshape(-1, self.size).T[self.order])[self.rank].T.reshape(linear.shape)
        return solution, factor.selected_inverse(), np.asarray(factor.log_pivots.sum())

    def noise(self, values: np.ndarray, rng: np.random.Generator, samples: int) -> np.ndarray:
        return self._factor(values).sample(rng.standard_normal((samples, self.size)).T)[self.rank].T

    def distances(self, values: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        return self._factor(values).distances(vectors.T[self.order])

    def log_pivots(self, values: np.ndarray) -> np.ndarray:
        return self._factor(values).log_pivots[self.rank]

    def inverse_rows(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        factor, rows = self._factor(values), self.rank[rows]
        local = (factor.local[rows] @ factor.local.T).toarray()
        return (local + factor.spread[rows] @ factor.spread.T)[:, self.rank]

    def inverse_at(self, values: np.ndarray, selected: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        factor, rows, columns = self._factor(values), self.rank[rows], self.rank[columns]
        inverse, local = _dots(factor.spread, rows, columns), factor.local
        low, high = np.minimum(rows, columns), np.maximum(rows, columns)
        if len(beyond := np.flatnonzero(high >= self.a)):
            near = local @ local[self.a :].T
            near.sort_indices()
            inverse[beyond] += near[low[beyond], high[beyond] - self.a]
        within = np.flatnonzero(high < self.a)  # all such products at once would be dense
        for part in (within[x] for x in split(len(within), len(within) * local.nnz // self.size // 2**20)):
            inverse[part] += local[rows[part]].multiply(local[columns[part]]).sum(1)
        return inverse


def _dots(table: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    from ..contraction.gathered_loops import dots

    return dots(table, rows, table, columns)


def _gram_times(matrix: sparse.csr_array, vectors: np.ndarray) -> np.ndarray:
    from ..contraction.design_loops import gram_times, gram_times_one

    if not vectors.size:
        return vectors
    if vectors.size == len(vectors):
        return gram_times_one(matrix.indptr, matrix.indices, matrix.data, vectors.ravel()).reshape(vectors.shape)
    padded = np.zeros((len(vectors), -(-vectors.shape[1] // 4), 4))
    padded.reshape(len(vectors), -1)[:, : vectors.shape[1]] = vectors
    fours = list(np.ascontiguousarray(padded.swapaxes(0, 1)))
    products = parallel_map(partial(gram_times, matrix.indptr, matrix.indices, matrix.data), fours)
    return np.hstack(products)[:, : vectors.shape[1]]


def _times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left * right if left.shape[-1] == 1 else left @ right


def _taken_times(table: np.ndarray, rows: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`table[rows] @ right`, with no second array as long as the links."""
    taken = table.take(rows, 0)
    return (
        np.multiply(taken, right, out=taken) if right.shape[1:] == (1, 1) == taken.shape[1:] else _times(taken, right)
    )


def _totals(matrices: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """(count, rows, columns): the sum of each owner's matrices."""
    sums = [np.bincount(owners, entry, count) for entry in matrices.reshape(len(owners), -1).T]
    return np.stack(sums, -1).reshape(count, *matrices.shape[1:])


def _whiteners(matrices: np.ndarray) -> np.ndarray:
    """The inverses of their Cholesky factors. NaN, unless all are positive definite."""
    if matrices.shape[-1] == 1:
        return 1 / np.sqrt(matrices)
    try:
        return np.linalg.inv(np.linalg.cholesky(matrices))
    except np.linalg.LinAlgError:
        return np.full(matrices.shape, np.nan)


class _Factor:
    """Arrays of coordinates are (size, vectors), in the pattern's `order`.

    The covariance is `local local' + spread spread'`, where the first is sparse and the second has a few columns.
    """

    def __init__(self, pattern: CrossedPattern, values: np.ndarray) -> None:
        self._pattern, shapes, first = pattern, pattern.shapes, pattern.first
        a, b, h = pattern.a, pattern.b, pattern.h

        def matrices(x: Block) -> np.ndarray:
            return values[x.place].reshape(len(x.left), shapes[x.a][1], shapes[x.b][1])

        own = {m: (half := 0.5 * matrices(pattern.own[m])) + half.mT for m in (first, *pattern.others)}
        self._within = pattern.in_b([own[m] for m in pattern.others])
        if pattern.between:
            between = pattern.within([0.5 * matrices(x) for x in pattern.between])
            self._within = self._within + between + between.T
        self._whiten, self._links = {first: _whiteners(own[first])}, []
        for x in pattern.links:
            m, left, right = (x.b, x.left, x.right) if x.a == first else (x.a, x.right, x.left)
            link = _taken_times(0.5 * self._whiten[first], left, matrices(x) if x.a == first else matrices(x).mT)
            own[m] = own[m] - _totals(_times(link.mT, link), right, shapes[m][0])
            self._links.append((x, m, left, right, link))
        self._whiten |= {m: _whiteners(own[m]) for m in pattern.others}
        self._wa = pattern.in_a([self._whiten[first]])
        self._wb = pattern.in_b([self._whiten[m] for m in pattern.others])
        self._g = pattern.across([link if x.a == first else link.mT for x, *_, link in self._links])
        self._wa_t, self._wb_t, self._g_t = self._wa.T, self._wb.T, self._g.T
        self._values, self._directions = self._narrowest()

        # The hubs' own marginal, and the regression of all else on them.
        border = np.bincount(pattern.hub_cells, values[pattern.with_hubs], pattern.size * h).reshape(pattern.size, h)
        corner, self._border = 0.5 * (border[a + b :] + border[a + b :].T), 0.5 * border[: a + b]
        self._slopes = self._given_hubs(self._border)
        explained = self._border.T @ self._slopes
        self._wh = _whiteners(corner - 0.5 * (explained + explained.T))
        wider = self._lifted(np.zeros(()), self._directions * np.sqrt(1 / self._values - 1))
        self.spread = np.block([[wider, -self._slopes @ self._wh.T], [np.zeros((h, wider.shape[1])), self._wh.T]])
        self.spread = np.ascontiguousarray(self.spread)
        self.log_pivots = -2 * np.log(np.concatenate([x.diagonal() for x in (self._wa, self._wb, self._wh)]))
        self.log_pivots[a : a + b] += np.log(self._values).sum() / b

    def _schur(self, vectors: np.ndarray) -> np.ndarray:
        """S times vectors of B, in units that give it an identity for each diagonal block."""
        vectors = self._wb_t @ vectors
        return self._wb @ (self._within @ vectors - _gram_times(self._g, vectors))

    def _narrowest(self) -> tuple[np.ndarray, np.ndarray]:
        """The least Ritz values of that matrix, up to 1, and their vectors. Each small one earns further steps."""
        basis = np.empty((_MOST_LANCZOS + 1, self._pattern.b))
        basis[0] = np.random.default_rng(0).standard_normal(self._pattern.b)
        basis[0] /= np.linalg.norm(basis[0])
        diagonal, beside, wanted = list[float](), list[float](), _LANCZOS
        while (step := len(diagonal) + 1) <= wanted:
            vector = self._schur(basis[step - 1])
            overlaps = basis[:step] @ vector
            vector -= overlaps @ basis[:step]
            vector -= (basis[:step] @ vector) @ basis[:step]  # so near the identity, once is not enough
            diagonal.append(overlaps[-1])
            beside.append(length := math.sqrt(vector @ vector))
            if not math.isfinite(length):
                return np.full(1, np.nan), basis[:1].T
            if length < 1e-6 or step == wanted:
                values, vectors = eigh_tridiagonal(diagonal, beside[:-1])
                wanted = 0 if length < 1e-6 else min(_LANCZOS + 4 * int((values < _SMALL).sum()), _MOST_LANCZOS)
            basis[step] = vector / length
        kept = -(-2 * len(values) // 5)
        return np.minimum(values[:kept], 1.0), basis[: len(values)].T @ vectors[:, :kept]

    def _stretched(self, vectors: np.ndarray, power: float) -> np.ndarray:
        """Times a power of the precision that q gives B, in those units."""
        return vectors + self._directions @ ((self._values**power - 1)[:, None] * (self._directions.T @ vectors))

    def _lifted(self, of_a: np.ndarray, of_b: np.ndarray) -> np.ndarray:
        """From whitened coordinates to those of A and B."""
        of_b = self._wb_t @ of_b
        return np.concatenate([self._wa_t @ (of_a - self._g @ of_b), of_b])

    def _given_hubs(self, linear: np.ndarray) -> np.ndarray:
        """Solves in A and B alone, by conjugate gradients on each vector."""
        of_a = self._wa @ linear[: self._pattern.a]
        residual = self._wb @ (linear[self._pattern.a :] - self._g_t @ of_a)
        solution, step, last, goal = np.zeros_like(residual), np.zeros_like(residual), np.ones(()), None
        for _ in range(_MOST_STEPS):
            descent = self._stretched(residual, -1)
            size = np.einsum("nv,nv->v", residual, descent)
            goal = _TOLERANCE**2 * size if goal is None else goal
            if not (live := size > goal).any():
                break
            step, last = descent + np.where(live, size / last, 0.0) * step, size
            image = self._schur(step)
            length = np.where(live, size / np.einsum("nv,nv->v", step, image), 0.0)
            solution += length * step
            residual -= length * image
        return self._lifted(of_a, solution)

    @np.errstate(all="ignore")
    def solve(self, linear: np.ndarray) -> np.ndarray:
        others = self._given_hubs(linear[: len(self._border)])
        hubs = self._wh.T @ (self._wh @ (linear[len(self._border) :] - self._border.T @ others))
        return np.concatenate([others - self._slopes @ hubs, hubs])

    def selected_inverse(self) -> np.ndarray:
        pattern, first = self._pattern, self._pattern.first
        inverse, white = _dots(self.spread, *pattern.ranked), self._whiten[first]
        own = {m: _times(self._whiten[m].mT, self._whiten[m]) for m in pattern.others}
        inner = np.eye(white.shape[-1])
        for x, m, left, right, link in self._links:
            passed = _taken_times(own[m], right, link.mT).mT
            inner = inner + _totals(_times(passed, link.mT), left, len(white))
            shared = _taken_times(white.mT, left, passed)
            inverse[x.place] -= (shared if x.a == first else shared.mT).ravel()
        for m, covariance in (own | {first: _times(white.mT, _times(inner, white))}).items():
            inverse[pattern.own[m].place] += covariance.ravel()
        return inverse

    @cached_property
    def local(self) -> sparse.csr_array:
        root = sparse.block_array([[self._wa_t, -self._wa_t @ self._g @ self._wb_t], [None, self._wb_t]], format="csr")
        root.resize(self._pattern.size, root.shape[1])
        return root

    def sample(self, normals: np.ndarray) -> np.ndarray:
        of_a, of_b, hubs = np.split(normals, [self._pattern.a, len(self._border)])
        hubs = self._wh.T @ hubs
        return np.concatenate([self._lifted(of_a, self._stretched(of_b, -0.5)) - self._slopes @ hubs, hubs])

    def distances(self, vectors: np.ndarray) -> np.ndarray:
        """The squared lengths of the normals from which `sample` gives these vectors."""
        pattern, (others, hubs) = self._pattern, np.split(vectors, [len(self._border)])
        of_a, of_b = np.split(others + self._slopes @ hubs, [pattern.a])
        roots = {m: np.linalg.inv(white).mT for m, white in self._whiten.items()}
        of_a = pattern.in_a([roots[pattern.first]]) @ of_a + self._g @ of_b
        of_b = self._stretched(pattern.in_b([roots[m] for m in pattern.others]) @ of_b, 0.5)
        return np.square(np.concatenate([of_a, of_b, np.linalg.solve(self._wh.T, hubs)])).sum(0)
