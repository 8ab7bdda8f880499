"""A joint Gaussian that holds a chain with no noise in some directions."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from scipy.linalg import null_space

from ...errors import ModelError
from ...families.chain import Layout
from ...families.state_space import Transitions
from ...graph.expansion.axes import aligned
from ...graph.factor_graph import FactorGraph
from ...graph.groups import Group
from ...graph.nodes import Variable, sizes
from ...kernels import linalg
from ...kernels.precision.bordered import BorderedPattern, States
from ...kernels.roots import Root
from ...kernels.special import LOG_2PI
from .base import Key, QFactor
from .inbox import Inbox
from .joint_gaussian import JointGaussian, JointGaussianQ
from .joint_with_gaps import JointWithGapsQ
from .state_space import StateSpaceQ
from .transitions import is_noiseless_chain, steps_of

_APART = "{!r} has states with no noise, so it cannot be in a joint {}. Leave one of them out of g.joint."


def one_state(members: Collection[Variable], graph: FactorGraph) -> list[Variable]:
    """The first chain that lacks noise, and the members that step with it. Together they are one state."""
    first = next((x for x in members if is_noiseless_chain(x, graph)), None)
    if first is None:
        return []
    alike = (x for x in members if x.plates == first.plates and x is not first)
    return [first, *(x for x in alike if not any(node.factor.ties_elements for node in graph.densities(x)))]


def stray_chain(members: Collection[Variable], graph: FactorGraph) -> Variable | None:
    """One that lacks noise too, and is no part of that state."""
    state = one_state(members, graph)
    return next((x for x in members if x not in state and is_noiseless_chain(x, graph)), None)


class JointStateSpaceQ(JointGaussianQ):
    """The densities are expanded as usual, over the directions that have noise. Its pattern holds the others fixed."""

    _state: dict[Variable, StateSpaceQ | None]

    @classmethod
    def for_group(cls, group: Group, graph: FactorGraph) -> QFactor:
        state = one_state(group.variables, graph)
        if (stray := stray_chain(group.variables, graph)) is not None:
            raise ModelError(
                _APART.format(state[0].name, f"with {stray.name!r}, which has such states on other plates")
            )
        qfactor: Any = super().for_group(group, graph)
        qfactor._state = {
            x: StateSpaceQ(*steps_of(x, graph) or ()) if is_noiseless_chain(x, graph) else None for x in state
        }
        return qfactor

    def _transitions(self, member: Variable) -> Transitions:
        if (alone := self._state[member]) is not None:
            alone.origins = self.origins
            return alone.transitions
        eye = np.eye(math.prod(member.shape))
        return Transitions(0 * eye, 0 * eye[0], *[Root(eye, eye, np.zeros(()))] * 2)

    def connect(self, inboxes: dict[Key, Inbox]) -> None:
        from ...kernels.chains.state_space import Model

        super().connect(inboxes)
        lead, each = next(iter(self._state)), [self._transitions(member) for member in self._state]
        order = self.plates + self._rest[lead]
        layout = Layout(sizes(order[:-1]), order[-1].starts)
        firsts = layout.all_starts[:-1]

        def by_step(array: np.ndarray, ndim: int) -> np.ndarray:
            own = array.shape[array.ndim - ndim :]
            return aligned(np.broadcast_to(array, sizes(lead.plates) + own), lead.plates, order).reshape(-1, *own)

        def staged(first: np.ndarray, later: np.ndarray, ndim: int) -> np.ndarray:
            merged = by_step(later, ndim).copy()
            merged[firsts] = by_step(first, ndim)[firsts]
            return merged

        root, whitener = (_diagonal([staged(x.first[i], x.later[i], 2) for x in each]) for i in range(2))
        offset = np.hstack([by_step(x.offset, 1) for x in each])
        offset -= linalg.apply(root, linalg.apply(whitener, offset))  # what shocks can reach would only cancel
        used = np.asarray(root.any(-2))
        live = (
            np.flatnonzero(np.delete(used, firsts, 0).any(0)) if used.sum() > used[firsts].sum() else np.zeros(1, int)
        )
        unused = np.eye(used.shape[-1]) * ~used[..., None]  # a shock that moves nothing adds 0 to a log det
        move = _diagonal([by_step(x.move, 2) for x in each])
        model = Model(
            layout.all_starts, move, root[..., live], unused[:, live[:, None], live], root[firsts], unused[firsts], ()
        )
        places = np.hstack([self._positions(x, np.arange(self._counts[x])) for x in self._state])
        basis = np.eye(self._width - places.size)
        if self._subspace is not None:
            basis = null_space(np.delete(self._subspace.basis.toarray(), places.ravel(), 1))
        volume = sum(staged(x.first.log_volume, x.later.log_volume, 0) for x in each)
        through = self._stacked({x: -self.origins[x] for x in self.variables if x in self.origins})
        border = np.setdiff1d(np.arange(self._width), places)
        through[..., border] -= through[..., border] @ basis @ basis.T
        volume, shocks = (np.reshape(x, (*self.shape, -1)).sum(-1) for x in (volume, used))
        self.pattern = BorderedPattern(self.pattern, States(places, model, offset), basis, through, volume)
        if not self.pattern.is_banded:
            raise ModelError(_APART.format(lead.name, "whose factors multiply steps that are not neighbours"))
        self._dimensions, self._excess = basis.shape[1] + shocks.mean(), shocks - shocks.mean()

    def entropies(self, belief: JointGaussian) -> np.ndarray:
        return super().entropies(belief) + 0.5 * (LOG_2PI + 1) * self._excess

    def conditional_entropies(self, belief: JointGaussian) -> Any:
        return None


class JointStateSpaceWithGapsQ(JointWithGapsQ, JointStateSpaceQ):
    """With partly observed members too."""


def _diagonal(blocks: list[np.ndarray]) -> np.ndarray:
    """Stacks of square matrices, as one stack of block-diagonal ones."""
    ends = np.cumsum([0, *(x.shape[-1] for x in blocks)])
    whole = np.zeros((len(blocks[0]), ends[-1], ends[-1]))
    for block, start, end in zip(blocks, ends, ends[1:]):
        whole[:, start:end, start:end] = block
    return whole
