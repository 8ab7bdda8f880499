"""A design matrix from terms: how each factor is coded, what the columns are called, and the units of their priors."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import combinations, product
from typing import Any

import numpy as np

from ...errors import DataError
from ...graph.data.scaling import FAR, Units
from ...graph.design.transforms import Recipe, columns_in
from ...graph.nodes import SPARSE_RATIO
from ..effects import steady_units
from .factors import Categorical, Factors, Numeric, apply
from .syntax import Term

_MOST_COLUMNS = 10_000  # whose covariance takes most of a gigabyte
_SAMPLE = 2000  # rows, from which the dependence between a covariate's terms is judged
_STEP = 0.5  # the unit of an indicator: the sd of a balanced one, so that a rare level gets no wider a prior


@dataclass(eq=False)
class Block:
    """Some columns of a term. `coded` says whether each categorical factor has a column for every level."""

    widths: dict[Numeric | Categorical, int]
    coded: dict[Categorical, bool]
    names: list[str]
    recipe: Recipe = field(init=False)

    @cached_property
    def numeric(self) -> list[Numeric]:
        return [x for x in self.widths if isinstance(x, Numeric)]

    @cached_property
    def sources(self) -> set[str]:
        """The table's columns that its numbers come from."""
        return {name for factor in self.numeric for name in columns_in(factor.recipe)}


class Matrix:
    """The columns of some terms, without the intercept's. `shifted` says that a covariate was centred."""

    def __init__(self, factors: Factors, terms: list[Term], intercept: bool) -> None:
        self._run, self._measure, self._intercept, self.shifted = factors.run, factors.measure, intercept, False
        self._factors = {code: self._within_reach(factors[code]) for term in terms for code in term}
        self._units = cache(lambda block: steady_units(self._numbers(block)))
        self.blocks: list[Block] = []
        self.positions: dict[Term, list[int]] = {}
        self.names: list[str] = []
        spanned: set[Any] = {(frozenset(), frozenset())} if intercept else set()
        for term in terms:
            own = [self._factors[code] for code in term]
            for block in (self._block(own, coded) for coded in _codings(own, spanned)):
                self.positions.setdefault(term, []).extend(range(len(self.names), len(self.names) + len(block.names)))
                self.blocks += [block] * bool(block.names)
                self.names += block.names
        entries = sum(math.prod(block.widths[x] for x in block.numeric) for block in self.blocks)
        self._is_wide = len(self.names) > SPARSE_RATIO * entries
        for block in self.blocks:
            block.recipe = ["product", *(self._columns(x, block) for x in block.widths)]

    def _columns(self, factor: Numeric | Categorical, block: Block) -> Recipe:
        if isinstance(factor, Numeric):
            return factor.recipe
        return ["contrasts", factor.recipe, factor.coding(block.coded[factor], dense=not self._is_wide)]

    def _within_reach(self, factor: Numeric | Categorical) -> Numeric | Categorical:
        if isinstance(factor, Numeric) and self._intercept and self._run(factor.recipe).ndim == 1:
            values = self._run(factor.recipe)
            if _may_be_far(values) and np.ptp(values) > 0 and abs(values.mean()) > FAR * values.std():
                self.shifted, centre = True, self._measure(factor.recipe).mean()
                return Numeric(factor.label, apply("subtract", factor.recipe, float(centre)))
        return factor

    def _block(self, factors: list[Numeric | Categorical], coded: dict[Categorical, bool]) -> Block:
        names, factors = [], [x for x in factors if isinstance(x, Numeric) or x in coded]
        for factor in factors:
            suffixes = factor.suffixes if isinstance(factor, Numeric) else factor.endings(coded[factor])
            names.append([factor.label + suffix for suffix in suffixes])
        if (width := math.prod(map(len, names))) > _MOST_COLUMNS - len(self.names):
            label = ":".join(x.label for x in factors)
            raise DataError(
                f"{label!r} would bring the coefficients to {len(self.names) + width:,}, and {_MOST_COLUMNS:,} is the "
                f"most. Pool so many levels as a grouping: (1 | {label})."
            )
        columns = [":".join(reversed(parts)) for parts in product(*reversed(names))]
        return Block(dict(zip(factors, map(len, names))), coded, columns)

    def recipe(self, may_be_sparse: bool = True) -> Recipe:
        return ["matrix", may_be_sparse and self._is_wide, *(block.recipe for block in self.blocks)]

    @cached_property
    def _shares(self) -> np.ndarray:
        return np.full(rows := len(self._run.columns), 1 / max(rows, 1))

    def units(self) -> Units:
        """Each column's mean, and the unit of its coefficient's prior.

        That is a covariate's sd, or `_STEP` for an indicator. Terms that share a covariate, as x, I(x ** 2), f and f:x
        do, can offset each other with large coefficients, and the more so the farther x is from zero. So each takes
        the sd that those others leave unexplained.
        """
        siblings: dict[Any, list[Block]] = defaultdict(list)
        for block in self.blocks:
            siblings[frozenset(block.coded)].append(block)
        centres, scales = [], []
        for block in self.blocks:
            values, own = self._run(block.recipe), self._unexplained(block, siblings[frozenset(block.coded)])
            if not self._intercept and len(block.coded) == 1 and not block.numeric:  # it stands for the intercept
                own = np.minimum(own, self._unexplained(block, [block, *siblings[frozenset()]]))
            shape = [width if isinstance(x, Numeric) else 1 for x, width in block.widths.items()]
            scale = np.broadcast_to(own.reshape(shape[::-1]), list(block.widths.values())[::-1]).ravel()
            scales.append(scale * (_STEP if block.coded else 1.0))
            centres.append(self._shares @ values if block.coded else self._units(block).centre)
        return Units(np.concatenate(centres), np.concatenate(scales))

    def _unexplained(self, block: Block, siblings: list[Block]) -> np.ndarray:
        """For each product of a block's numeric factors; or for the constant, if it has none."""
        others = [
            x for x in siblings if x is not block and x.numeric and (not block.numeric or block.sources & x.sources)
        ]
        if not block.numeric and not others:
            return np.ones(1)
        own, *rest = (self._numbers(x) for x in (block, *others))
        sds = self._units(block).scale if block.numeric else np.ones(1)
        if own.shape[1] == 1 and not others:
            return sds
        sample = np.hstack([x[:: 1 + len(own) // _SAMPLE] for x in (own, *rest)])
        sample = sample - sample.mean(0) if block.numeric else sample
        if len(sample) <= 2 * sample.shape[1] or not (sizes := np.linalg.norm(sample, axis=0))[: len(sds)].all():
            return sds
        inverse = np.linalg.pinv(sample / np.where(sizes > 0, sizes, 1.0), rtol=1e-9)  # exact copies count for nothing
        return sds / np.maximum(np.linalg.norm(inverse[: len(sds)], axis=1), 1.0)

    def _numbers(self, block: Block) -> np.ndarray:
        if not block.numeric:
            return np.ones((len(self._run.columns), 1))
        return self._run(block.recipe if not block.coded else ["product", *(x.recipe for x in block.numeric)])


def _may_be_far(values: np.ndarray) -> bool:
    """No value is over the root of their number of sds from the mean, so a few of them can rule it out."""
    head, reach = values[:64].tolist(), math.sqrt(len(values))
    return (max(head) - min(head)) * (FAR - reach) <= 2 * reach * abs(head[0])


def _codings(factors: list[Numeric | Categorical], spanned: set[Any]) -> list[dict[Categorical, bool]]:
    """The fewest blocks that add to what is `spanned` all that a term spans, with no column to spare."""
    numeric = frozenset(x for x in factors if isinstance(x, Numeric))
    labelled = [x for x in factors if isinstance(x, Categorical)]
    blocks: list[dict[Categorical, bool]] = []
    for subset in (x for size in range(len(labelled) + 1) for x in combinations(labelled, size)):
        if (numeric, frozenset(subset)) not in spanned:
            spanned.add((numeric, frozenset(subset)))
            blocks.append(dict.fromkeys(subset, False))
    # A block, and the same one times a factor's contrasts, together are that block times all of the factor's levels.
    while pair := next(((a, b) for a in blocks for b in blocks if _extends(b, a)), None):
        blocks.remove(pair[0])
        pair[1].update(dict.fromkeys(pair[1].keys() - pair[0].keys(), True))
    return blocks


def _extends(longer: dict[Categorical, bool], shorter: dict[Categorical, bool]) -> bool:
    extra = longer.items() - shorter.items()
    return len(longer) == len(shorter) + 1 and len(extra) == 1 and not extra.pop()[1]
