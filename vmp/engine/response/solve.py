"""Block Lanczos on I - V H, with the eliminated q-factors' response folded into H.

In a basis that is orthonormal under V, that operator is the symmetric matrix I - T. It is positive definite at a
stable optimum. If y are the changes of some means along the first block, their covariance gains y' (I - T)^-1 y, less
what q held already. The inverse is built up a block at a time, so only the last two blocks are held.
"""

from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import eigh, lapack

from ...errors import ModelError, NumericalError
from ...graph.nodes import Variable
from ..program import Program
from ..qfactors.base import QFactor
from .assignments import Assignments, has_matrix
from .plan import CALL, Plan, Target, changing
from .tangents import Tangents
from .variation import Basis, Coordinates, Variation, dimension, moving, whitened

_AT_ONCE = 2**22  # entries
_TOLERANCE = 1e-5  # of a variance, at the most; less where the curvature is known more finely
_SADDLE = -1e-2
RESOLVED = 1e-9  # a smaller curvature is lost in the differences' error


class TooSlow(ModelError):
    """A solve spent its budget."""


class Correction(NamedTuple):
    """The covariance gains `added`' `added` - `removed`' `removed`; both are (rank, the targets' coordinates).

    `doubt` is the variance that each coordinate would have from directions in which the ELBO is flat.
    """

    added: np.ndarray
    removed: np.ndarray
    doubt: np.ndarray


class System:
    """Vectors are the kept q-factors' coordinates end to end, and a `Basis` holds (directions, coordinates)."""

    def __init__(self, program: Program, plan: Plan, targets: list[Target]) -> None:
        self.program, self.plan = program, plan
        self.kept = {qfactor: Coordinates(qfactor, keys) for qfactor, keys in plan.kept.items()}
        self._spans, self.size = end_to_end({qfactor: own.size for qfactor, own in self.kept.items()})
        self.weights = self._joined({qfactor: own.weights for qfactor, own in self.kept.items()}, 1)
        self._columns, self.answers = end_to_end({target.name: target.size for target in targets})
        self._asked: dict[QFactor, dict[Variable, list[Target]]] = {}
        for target in targets:
            self._asked.setdefault(program.qfactor_of[target.variable], {}).setdefault(target.variable, []).append(
                target
            )
        self._eliminated = [
            (Assignments if has_matrix(qfactor) and qfactor not in self._asked else Variation)(qfactor)
            for qfactor in plan.eliminated
        ]
        self._tangents: tuple[int, Tangents, Tangents] | None = None

    def _joined(self, parts: dict[QFactor, np.ndarray], count: int) -> np.ndarray:
        vectors = np.zeros((count, self.size))
        for qfactor, part in parts.items():
            vectors[:, self._spans[qfactor]] = part.swapaxes(0, 1).reshape(count, -1)
        return vectors

    def _part(self, vectors: np.ndarray, qfactor: QFactor) -> np.ndarray:
        return vectors[:, self._spans[qfactor]].reshape(len(vectors), self.kept[qfactor].elements, -1).swapaxes(0, 1)

    def seeds(self) -> tuple[Basis, np.ndarray]:
        """The first block, and the changes of the kept targets' means along it."""
        blocks = [self._seeds(qfactor) for qfactor in self.plan.seeds if qfactor in self.kept]
        empty = np.zeros((0, self.size)), np.zeros((0, self.size)), np.zeros((0, self.answers))
        natural, moments, means = map(np.concatenate, zip(empty, *blocks))
        return Basis(natural, moments), means

    def _seeds(self, qfactor: QFactor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        own = self.kept[qfactor]
        basis, needed = own.spanning(self.plan.seeds[qfactor]), np.full(own.elements, self.plan.complete)
        asked = self._asked.get(qfactor, {}) if basis.natural.size else {}
        moves, reads = {variable: own.means(basis.natural, variable) for variable in asked}, []
        if not self.plan.complete and 0 < sum(x.shape[-1] for x in moves.values()) < basis.natural.shape[1]:
            turn = moving(np.concatenate(list(moves.values()), -1))
            basis, moves = Basis(turn @ basis.natural, turn @ basis.moments), {v: turn @ x for v, x in moves.items()}
        for variable, changes in moves.items():
            for target in asked[variable]:
                homes, offsets = np.divmod(np.r_[target.place], changes.shape[-1])
                needed[homes] = True
                reads.append((self._columns[target.name], changes, homes, offsets))
        elements, rows = np.nonzero(basis.natural.any(-1) & (needed & self.plan.live.get(qfactor, True))[:, None])
        means = np.zeros((len(rows), self.answers))
        for columns, changes, homes, offsets in reads:
            means[:, columns] = changes[homes, rows[:, None], offsets] * (elements[:, None] == homes)
        width = basis.natural.shape[-1]
        places = (
            np.arange(len(rows))[:, None],
            self._spans[qfactor].start + width * elements[:, None] + np.arange(width),
        )
        natural, moments = np.zeros((2, len(rows), self.size))
        natural[places], moments[places] = basis.natural[elements, rows], basis.moments[elements, rows]
        return natural, moments, means

    def moments(self, natural: np.ndarray) -> np.ndarray:
        """V."""
        parts = {qfactor: own.respond(self._part(natural, qfactor)).moments for qfactor, own in self.kept.items()}
        return self._joined(parts, len(natural))

    def messages(self, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """H, directly and through the eliminated q-factors; and the changes of the eliminated targets' means."""
        if self._tangents is None:
            largest = self.size + sum(
                max(dimension(x.qfactor), x.qfactor.weight * (type(x) is Variation)) for x in self._eliminated
            )
            width = -(-len(moments) // -(-len(moments) * largest // _AT_ONCE))
            kept = [key for keys in self.plan.kept.values() for key in keys]
            others = [key for qfactor in self.plan.eliminated for key in changing(qfactor)]
            out, back = Tangents(self.program, kept, kept + others, width), Tangents(self.program, others, kept, width)
            self._tangents = width, out, back
        width, out, back = self._tangents
        padded = np.pad(moments, ((0, -len(moments) % width), (0, 0)))
        parts = [self._messages(chunk, out, back) for chunk in np.split(padded, len(padded) // width)]
        messages, means = (np.concatenate(side)[: len(moments)] for side in zip(*parts))
        return messages, means

    def _messages(self, moments: np.ndarray, out: Tangents, back: Tangents) -> tuple[np.ndarray, np.ndarray]:
        named = {
            key: x for qfactor, own in self.kept.items() for key, x in own.named(self._part(moments, qfactor)).items()
        }
        summed = {(key, over): named[key].sum(tuple(i + 1 for i in over)) for key, over in out.readings}
        direct = out.messages_for(summed)
        changes, means = dict[Any, np.ndarray](), np.zeros((len(moments), self.answers))
        for variation in self._eliminated:
            qfactor, asked = variation.qfactor, self._asked.get(variation.qfactor, {})
            wanted = [reading for reading in back.readings if reading[0][0] in qfactor.variables]
            changes |= variation.along({key: direct[key] for key in changing(qfactor)}, [*wanted, *asked])
            for target in chain(*asked.values()):
                means[:, self._columns[target.name]] = changes[target.variable].reshape(len(means), -1)[:, target.place]
        returned = back.messages_for(changes)
        parts = {
            qfactor: own.flat({key: direct[key] + returned[key] for key in own.shapes})
            for qfactor, own in self.kept.items()
        }
        return self._joined(parts, len(moments)), means

    def following(self, messages: np.ndarray, earlier: list[Basis]) -> Basis:
        """The part of the messages' span that is new."""

        def respond(directions: np.ndarray) -> Basis:
            natural = directions[0]
            for block in earlier:
                natural = natural - (natural * self.weights) @ block.moments.T @ block.natural
            moments = self.moments(natural)
            for block in earlier:  # again, for what the differences' error left
                overlap = (moments * self.weights) @ block.natural.T
                natural, moments = natural - overlap @ block.natural, moments - overlap @ block.moments
            return Basis(natural[None], moments[None])

        natural, moments = (array[0] for array in whitened(messages[None], respond, self.weights, 2))
        return Basis(natural[natural.any(1)], moments[natural.any(1)])


def end_to_end(sizes: dict[Any, int]) -> tuple[dict[Any, slice], int]:
    """Where each part of a vector lies, and their total size."""
    ends = [0, *accumulate(sizes.values())]
    return dict(zip(sizes, map(slice, ends, ends[1:]))), ends[-1]


def _inner(sparse: np.ndarray, dense: np.ndarray) -> np.ndarray:
    """`sparse` times the transpose of `dense`. A run of the first block's rows lies within a few elements."""
    if sparse.shape[1] <= 256:
        return sparse @ dense.T
    product = np.zeros((len(sparse), len(dense)))
    for rows in (slice(start, start + 64) for start in range(0, len(sparse), 64)):
        if len(used := np.flatnonzero(sparse[rows].any(0))):
            span = slice(used[0], used[-1] + 1)
            product[rows] = sparse[rows, span] @ dense[:, span].T
    return product


def _diagonalised(matrix: np.ndarray, gram: np.ndarray | None, flat: float) -> tuple[np.ndarray, np.ndarray]:
    """`values` and `vectors` such that the inverse is vectors diag(1 / values) vectors'.

    `gram` holds the inner products of the directions that the matrix is the curvature along; None if they are
    orthonormal.
    """
    root, failed = lapack.dpotrf(matrix)
    if not failed:
        inverse = lapack.dtrtri(root, overwrite_c=True)[0]
        trace = np.vdot(inverse.T, inverse.T if gram is None else inverse.T @ gram)
        if trace * flat < 1 or not lapack.dpotrf(matrix - flat * (np.eye(len(root)) if gram is None else gram))[1]:
            return np.ones(len(matrix)), inverse  # no eigenvalue is small, so none is needed
    values, vectors = eigh(matrix, gram)
    if values[0] < _SADDLE:
        raise NumericalError(
            "the fit is at a saddle of the ELBO and not at a maximum, so it has no linear response. "
            "Fit again with another seed, or with more restarts."
        )
    return np.where(values == 0, flat, values), vectors


def solve(system: System, variances: np.ndarray, flat: float, invariant: np.ndarray, budget: float) -> Correction:
    """`variances` are q's own. An eigenvalue of I - T under `flat` may belong to a symmetry, and counts as zero.

    No symmetry moves the `invariant` coordinates, so for them it is a direction that the data holds weakly.
    """
    block, own = system.seeds()
    added, doubt, earlier = own[:0], np.zeros(system.answers), list[Basis]()
    means, lost, gram, quiet, tolerance = own, np.zeros(()), None, 0, min(flat / 10, _TOLERANCE)
    while len(block.natural):
        messages, through = system.messages(block.moments)
        coupling = _inner(block.moments * system.weights, messages)
        if not np.isfinite(coupling).all():
            raise NumericalError("the linear response is not finite. Check that the fit has converged.")
        values, vectors = _diagonalised(np.eye(len(coupling)) - 0.5 * (coupling + coupling.T) - lost, gram, flat)
        along = _inner((means + through).T, vectors.T).T
        rows = along / np.sqrt(np.abs(values))[:, None]
        counted = (values > flat)[:, None] | (np.abs(values) > RESOLVED)[:, None] & invariant
        doubt += (rows**2).sum(0, where=~counted)
        added = np.concatenate([added, (rows * counted)[counted.any(1)]])
        if len(added) > 2 * system.answers + 32:
            added = np.asarray(np.linalg.qr(added, "r"))
        quiet = quiet + 1 if ((rows**2).sum(0) <= tolerance * (variances + (added**2).sum(0))).all() else 0
        if system.plan.complete or quiet == 2:
            break
        if (budget := budget - len(values) * system.plan.per_direction - 4 * CALL * len(system.kept)) < 0:
            raise TooSlow(
                "the linear response converges too slowly, because q splits strongly dependent variables. "
                "Put them in one g.joint, or ask about fewer variables."
            )
        earlier = [*earlier[-1:], block]
        block = system.following(messages, earlier)
        link = (block.moments * system.weights) @ messages.T @ vectors
        back = (link / values) @ vectors.T  # how much of the last conjugate directions the next ones hold
        means, lost = (link / values) @ along, (link / values) @ link.T
        if ((means**2).sum(0) < system.plan.enough * variances).all():
            break
        gram = np.eye(len(link)) + (back if gram is None else back @ gram) @ back.T
    return Correction(added, own, doubt)
