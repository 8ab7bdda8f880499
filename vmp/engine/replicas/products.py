"""Sums of products of small moments, for every replica at once."""

from collections.abc import Hashable, Iterable, Mapping
from string import ascii_letters
from typing import NamedTuple

import numpy as np

from ...graph.expansion.axes import Axes, unique
from ...graph.expansion.polynomial import Moment, Term
from ..contractions import Contractions
from ..qfactors.base import Key

Moments = Mapping[Key, np.ndarray]  # each (replicas, ...)


class _Product(NamedTuple):
    subscripts: str
    known: np.ndarray
    keys: tuple[Key, ...]
    spread: tuple[slice | None, ...]  # gives the result the axes that it does not vary along


class Sum:
    """Terms, each summed over all but its own `keep`, which are axes of the sizes `shape`. Like terms are merged."""

    def __init__(self, terms: Iterable[tuple[Term, Axes]], shape: tuple[int, ...], known: Contractions) -> None:
        self._constant, merged = np.zeros(shape), dict[tuple[str, tuple[Key, ...], tuple[bool, ...]], np.ndarray]()
        for term, keep in terms:
            moments = [atom for atom in term.atoms if isinstance(atom, Moment)]
            axes = unique([*keep, *(axis for moment in moments for axis in moment.axes)])
            values, own = np.array(term.coefficient), tuple[Hashable, ...]()
            if tables := tuple(atom for atom in term.atoms if not isinstance(atom, Moment)):
                tensor, own = known.tensor([Term(1.0, tables)], axes)
                values = values * tensor.get()
            inputs = ["".join(ascii_letters[axes.index(x)] for x in part) for part in (own, *(x.axes for x in moments))]
            varies = tuple(any(letter in x for x in inputs) for letter in ascii_letters[: len(keep)])
            out = "".join(letter for letter, flag in zip(ascii_letters, varies) if flag)
            key = ",...".join(inputs) + "->..." + out, tuple((x.variable, x.statistic) for x in moments), varies
            merged[key] = merged.get(key, 0.0) + values
        self._products = []
        for (subscripts, keys, varies), values in merged.items():
            spread = tuple(slice(None) if flag else None for flag in varies)
            if not keys:
                self._constant += np.einsum(subscripts, values)[spread]
            elif values.any():
                self._products.append(_Product(subscripts, values, keys, (slice(None), *spread)))

    def of(self, moments: Moments, replicas: int) -> np.ndarray:
        """(replicas, *shape)."""
        total = np.empty((replicas, *self._constant.shape))
        total[...] = self._constant
        for subscripts, known, keys, spread in self._products:
            arrays = [moments[key] for key in keys]
            if known.ndim:
                total += np.einsum(subscripts, known, *arrays)[spread]
            else:  # of one array, this is a view
                total += known * np.einsum(subscripts[1:], *arrays)[spread]
        return total
