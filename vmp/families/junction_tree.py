"""The belief over discrete nodes that a junction tree holds, independent across its rows."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..errors import ModelError
from ..kernels.memory import require_memory
from .base import Shape
from .categorical import DiscreteBelief

if TYPE_CHECKING:
    from ..kernels.junction_tree.propagation import Marginals, Tables
    from ..kernels.junction_tree.tree import Tree

_FEW = 2**20  # probabilities; so few are kept for each row, whoever reads them
_SWEEPS = 3  # that a tree is taken to serve, when its order is looked for
_RULED_OUT = -1e200  # far under the log 0 of a factor, so that an observed state holds even if it is impossible


@dataclass(eq=False)
class TreeForm:
    """What all the beliefs of one tree share.

    The tables come in spans of these `lengths`, of which the first `singles` are over single nodes. `allowed` marks,
    for some of those, the states (rows, length) that the observed entries leave possible.
    """

    tree: "Tree"
    rows: int
    lengths: np.ndarray
    singles: int
    allowed: dict[int, np.ndarray]

    def __post_init__(self) -> None:
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.keeps_all = self.rows * self.tree.parameters <= _FEW  # also set once each row's are asked for

    @classmethod
    def over(
        cls, scopes: list[np.ndarray], states: np.ndarray, limit: float, rows: int, singles: int, allowed: Any
    ) -> Self | None:
        """With a span for each of the `scopes`, (tables, nodes in a table). None if the cliques exceed `limit`."""
        from ..kernels.junction_tree.elimination import adjacency, eliminate
        from ..kernels.junction_tree.propagation import workspace
        from ..kernels.junction_tree.tree import build_tree

        if (order := eliminate(adjacency(scopes, len(states)), states, limit, rows * _SWEEPS)) is None:
            return None
        tree = build_tree(scopes, states, order)
        require_memory(workspace(tree), "its junction tree")
        return cls(tree, rows, np.diff(tree.places[np.cumsum([0, *map(len, scopes)])]), singles, allowed)

    def is_like(self, other: Self) -> bool:
        """Whether the two have the same tables and the same observations."""
        if self.rows != other.rows or self.allowed.keys() != other.allowed.keys():
            return False
        own, others = ([x.tree.states, x.tree.starts, x.tree.members, *x.allowed.values()] for x in (self, other))
        return all(map(np.array_equal, own, others))

    def places(self, spans: np.ndarray) -> np.ndarray:
        """Of the entries of the spans that a mask marks."""
        return np.flatnonzero(spans.repeat(self.lengths))


@dataclass(eq=False)
class TreeBelief:
    """`logs` are its natural parameters, (1 or rows, length) for each span. It is propagated when first read.

    A table that is the same in every row has its marginal summed over the rows, unless each row's is asked for.
    """

    form: TreeForm
    logs: list[np.ndarray]

    def __getstate__(self) -> dict[str, Any]:
        return {"form": self.form, "logs": self.logs}

    def _tables(self, every_row: bool = False) -> tuple["Tables", np.ndarray]:
        """As the kernels take them, and which spans vary. If none does, one row stands for all."""
        from ..kernels.junction_tree.propagation import Tables

        form, logs = self.form, list(self.logs)
        for span, allowed in form.allowed.items():
            logs[span] = np.where(allowed, logs[span], _RULED_OUT)
        varies = np.array([len(x) > 1 for x in logs])
        fixed = np.concatenate([np.zeros(x.shape[1]) if len(x) > 1 else x[0] for x in logs])
        none = np.empty((form.rows if every_row or varies.any() else 1, 0))
        return Tables(fixed, np.hstack([none, *(x for x in logs if len(x) > 1)]), form.places(varies)), varies

    @cached_property
    def _propagated(self) -> tuple["Marginals", np.ndarray]:
        """The marginals, and each span's first column among those kept for each row, or -1."""
        from ..kernels.junction_tree.propagation import propagate

        form, (tables, kept) = self.form, self._tables()
        kept[: None if form.keeps_all or len(tables.varying) == 1 else form.singles] = True
        columns = np.where(kept, np.cumsum(form.lengths * kept) - form.lengths, -1)
        return propagate(form.tree, tables, form.places(kept)), columns

    def by_row(self, span: int) -> np.ndarray:
        """(1 or rows, length): the probability of each entry of a span's tables."""
        if self._propagated[1][span] < 0:
            self.form.keeps_all = True
            del self._propagated
        marginals, columns = self._propagated
        return marginals.kept[:, columns[span] : columns[span] + self.form.lengths[span]]

    def total(self, span: int) -> np.ndarray:
        """(length,): `by_row`, summed over the rows."""
        marginals, start = self._propagated[0], self.form.starts[span]
        return marginals.totals[start : start + self.form.lengths[span]] * (self.form.rows // len(marginals.kept))

    @property
    def probs(self) -> np.ndarray:
        """(1 or rows, states of all the nodes)."""
        return self._propagated[0].kept[:, : self.form.lengths[: self.form.singles].sum()]

    @property
    def entropies(self) -> np.ndarray:
        """(1 or rows,)."""
        return self._propagated[0].entropies[:, 0]

    def node_entropies(self) -> np.ndarray:
        """(1 or rows, nodes): each one's, given those eliminated after it. Over a connected part, they add up."""
        from ..kernels.junction_tree.propagation import propagate

        return propagate(self.form.tree, self._tables()[0], np.zeros(0, np.intp), by_node=True).entropies

    @property
    def log_normalizer(self) -> np.ndarray:
        """(1 or rows,)."""
        return self._propagated[0].log_normalizers

    def kl(self, other: Self) -> np.ndarray:
        """(1 or rows,)."""
        energies = sum(np.vecdot(logs, self.by_row(span)) for span, logs in enumerate(other.logs))
        return other.log_normalizer - energies - self.entropies

    def total_kl(self, other: Self) -> float:
        """`kl` summed over the rows, without each row's marginals."""
        energies = (
            np.vecdot(logs, self.by_row(span)).sum() if len(logs) > 1 else logs[0] @ self.total(span)
            for span, logs in enumerate(other.logs)
        )
        return self.form.rows * float(other.log_normalizer.mean() - self.entropies.mean()) - math.fsum(energies)

    def states(self, rng: np.random.Generator | None = None, samples: int = 1) -> np.ndarray:
        """(samples, rows, nodes): joint draws; with no `rng`, the jointly most probable states."""
        from ..kernels.junction_tree.propagation import trace

        tree = self.form.tree
        levels = None if rng is None else rng.random((self.form.rows, samples, len(tree.order)))
        return trace(tree, self._tables(every_row=True)[0], levels).swapaxes(0, 1)


@dataclass(eq=False)
class TreeMarginal(DiscreteBelief):
    """Reads as each element's own probabilities, and is drawn jointly.

    `nodes` are the elements' flat positions in the (rows, nodes) of `joint`. `pairs` gives a chain's `pairwise`.
    """

    nodes: np.ndarray
    joint: TreeBelief
    pairs: Any = None

    def arrays(self) -> dict[str, np.ndarray]:
        return {"probs": self.probs, "log_probs": self.log_probs}

    def element(self, position: Any) -> Self:
        return replace(super().element(position), nodes=self.nodes[position])

    @property
    def pairwise(self) -> np.ndarray:
        """(*plates, time, K, K): the probability of j at the step before and k at this one; zero at a start."""
        if self.pairs is None:
            raise ModelError("only a chain has pairwise probabilities. For other joint events, use fit.sample.")
        return self.pairs()

    @property
    def most_probable_path(self) -> np.ndarray:
        """Its part of the jointly most probable states of all the variables in its tree."""
        return self.joint.states().ravel()[self.nodes]

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        samples = math.prod(size) // self.nodes.size
        return self.joint.states(rng, samples).reshape(samples, -1)[:, self.nodes].reshape(size)
