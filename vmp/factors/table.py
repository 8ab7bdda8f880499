"""A conditional probability table: the node of a Bayesian network."""

from collections.abc import Hashable, Sequence
from copy import copy
from typing import Any, Self

import numpy as np

from .. import families
from ..errors import ArgumentError, ModelError
from ..families.categorical import Discrete
from ..families.domains import SIMPLEX
from ..graph.data.arrays import as_numbers, first, frozen, show
from ..graph.data.labels import Labels, listed
from ..graph.data.matching import on_plate
from ..graph.data.tables import read
from ..graph.expressions import Constant, Expression, Indexed, Row, as_expression, referent
from ..graph.factor import Distribution, Tabulated
from ..graph.nodes import Variable
from ..graph.plates import Plate
from ..kernels import special
from .categorical import Categorical
from .dirichlet import Dirichlet
from .ports import PROBABILITIES


class Table(Categorical):
    """One of K states, which may have names, with a row of probabilities for each state of its parents.

    Parameters
    ----------
    probs : array_like, Expression or Dirichlet, shape (*the parents' numbers of states, K)
        Known probabilities, whose last axis is the variable's own. The labels of a DataFrame or a DataArray are
        matched to the states' names. A `vmp.Dirichlet` makes the table learned, as the variable `<name>_table`, with
        that prior on each row; its concentration is a number, (K,), or the shape of the table.
    *parents : Expression
        Discrete variables, or look-ups of them.
    states : sequence, optional
        The states' names. Observations and new data then give names, and results show them.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> rain = g.add("rain", vmp.Table([0.8, 0.2], states=["no", "yes"]))
    >>> _ = g.add("grass", vmp.Table([[0.9, 0.1], [0.1, 0.9]], rain, states=["dry", "wet"]), observed="wet")
    >>> vmp.infer(g)["rain"].probs.round(2)
    array([0.31, 0.69])
    """

    ports = {"probs": PROBABILITIES}
    predicts_gaps = True
    _unplaced: tuple[Any, tuple[Expression, ...]] | None = None  # the prior and the parents of a table to learn

    def __init__(self, probs: Any, *parents: Expression, states: Sequence[Any] | None = None) -> None:
        if states is not None and (isinstance(states, str | set | frozenset) or not hasattr(states, "__len__")):
            raise ModelError(f"states lists the states' names in order, such as ['no', 'yes'], and is {states!r}.")
        self.states = None if states is None else list(getattr(states, "tolist", lambda: states)())
        sources = [_source(parent) for parent in parents]
        if learned := isinstance(probs, Dirichlet):
            self._unplaced, probs = (probs, parents), probs.arguments["concentration"]
        table = probs if isinstance(probs, Expression) else self._matched(probs, sources)
        count = len(self.states) if self.states is not None else table.shape[-1] if table.shape else 0
        needed = (*(_count(source) for source in sources), count)
        if not count or table.shape not in ((needed, needed[-1:], ()) if learned else (needed,)):
            axes = "".join(f"{source.name!r}, " for source in sources)
            raise ModelError(
                f"the table has shape {table.shape}, and needs {needed if count else 'its states'}: an axis for the "
                f"states of {axes}{'and last ' if axes else ''}the variable itself."
            )
        if learned:
            table = Constant(np.full(needed[-1:], 1 / count))
        Distribution.__init__(self, probs=Row((table, *parents)) if parents and not learned else table)

    def _matched(self, probs: Any, sources: list[Variable]) -> Expression:
        table = read(probs)
        if table.axes and table.ndim == len(sources) + 1:
            table = table.transposed([*([source.name] for source in sources), []])
            if self.states is None and (own := table.labels(-1)) is not None and not own.are_default:
                self.states = own.values.tolist()
            for axis, plate in enumerate([*(source.categories for source in sources), self.categories("the table")]):
                table = table if plate is None else on_plate(table, axis, plate)
        return Constant(frozen(as_numbers(table)))

    @property
    def parents(self) -> tuple[Expression, ...]:
        """What chooses the row, in the order of the table's axes."""
        row = self.arguments["probs"]
        return row.children[1:] if isinstance(row, Row | Indexed) else ()

    @property
    def table(self) -> Expression:
        """All the rows: a constant, whose `values` are the probabilities, or else a node."""
        row = self.arguments["probs"]
        return row.children[0] if self.parents else row

    @property
    def options(self) -> list[Hashable]:
        return [option for option in super().options if option[0] != "states"]  # type: ignore[index]

    def categories(self, name: str) -> Plate | None:
        return None if self.states is None else Plate(self.states, name=f"{name}_states")

    def placed(self, graph: Any, name: str) -> Self:
        if self._unplaced is None:
            self._require_rows()
            return self
        (prior, parents), placed = self._unplaced, copy(self)
        plates: list[Plate] = []
        for parent in parents:
            plates.append(_plate_of(_source(parent), graph, plates))
        if isinstance(counts := prior.arguments["concentration"], Constant):
            values = counts.values if counts.shape else np.full(self.family.states, counts.values)
            prior = Dirichlet(graph.data(f"{name}_prior", values, plates, setting=True) if values.ndim > 1 else values)
        elif not counts.shape:
            prior = Dirichlet(counts * np.ones(self.family.states))
        table = graph.add(f"{name}_table", prior, plates)
        table.columns = tuple(self.states or ())
        del placed._unplaced
        return placed.with_arguments({"probs": table[parents] if parents else table})

    def _require_rows(self) -> None:
        """As the port's own check, with the row named by its parents' states."""
        if isinstance(table := self.table, Constant) and (bad := ~SIMPLEX.contains(table.values)).any():
            states = zip(map(_source, self.parents), first(bad))
            given = ", ".join(f"{x.name}={i if x.categories is None else x.categories.index[i]}" for x, i in states)
            raise ArgumentError(
                f"the row {show(table.values[first(bad)])}{given and f' for {given}'} is not {SIMPLEX.description}. "
                "The table's last axis is the variable's own."
            )

    def check(self, out: Variable | None) -> None:
        named = None if out is None else out.categories
        if named is not None and self.states is not None and not named.shown.equals(Labels.of(self.states)):
            raise ModelError(f"its states are {listed(self.states)}, and the variable's are {listed(named.index)}.")

    def tabulated(self, out: Variable | None) -> Tabulated | None:
        if isinstance(table := self.table, Constant) and all(isinstance(x, Variable) for x in self.parents):
            return Tabulated((*self.parents, out), lambda: special.log(table.values))
        return None

    def __repr__(self) -> str:
        given = (self._unplaced[0], *self._unplaced[1]) if self._unplaced else (self.table, *self.parents)
        return f"Table({', '.join(map(repr, given))}{'' if self.states is None else f', states={listed(self.states)}'})"


def _source(parent: Any) -> Variable:
    source = referent(as_expression(parent)) if isinstance(parent, Expression) else None
    if not (isinstance(source, Variable) and isinstance(source.family, Discrete)) or parent.shape:
        raise ModelError(
            f"a table's parent is a scalar Table, Categorical or Bernoulli variable, and {parent!r} is not. "
            "Give each parent's node as an argument of its own, and the variable's own states as states=."
        )
    return source


def _count(source: Variable) -> int:
    family: families.Categorical = source.family  # type: ignore[assignment]
    return family.states


def _plate_of(source: Variable, graph: Any, taken: list[Plate]) -> Plate:
    """The graph's plate of a parent's states, which is added if no other table has needed it."""
    labels = None if source.categories is None else source.categories.labels
    plate = source.categories or Plate(_count(source), name=f"{source.name}_states")
    while (found := graph.nodes.get(plate.name)) is not None:
        like = isinstance(found, Plate) and found.size == plate.size and found.counts is None
        if like and found not in taken and np.array_equal(found.labels, labels):  # type: ignore[arg-type]
            return found
        plate = plate.changed(name=plate.name + "'")
    return graph.put(plate)
