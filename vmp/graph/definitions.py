"""Named expressions: quantities that are read from a fit, and take no part in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import ModelError
from ..families import Family, Gaussian
from .expressions import Add, Expression, Indexed, PlateSum, as_expression
from .nodes import Named, Variable
from .validate import check_reading

if TYPE_CHECKING:
    from .factor_graph import FactorGraph


@dataclass(eq=False, repr=False)
class Definition(Add):
    """What `g[name]` is for a name that `g.define` gave: a sum of one term, which is labelled as a variable is."""

    name: str
    columns: tuple[Any, ...] = ()
    summary: bool = True  # whether a summary lists it by default
    observed = missing = categories = None

    @property
    def family(self) -> Family:
        return Gaussian(self.shape)

    @property
    def variables(self) -> list[Variable]:
        return list(dict.fromkeys(part for part in self.walk() if isinstance(part, Variable)))

    def within(self, graph: Any) -> "Definition":
        """On the nodes of the same names in a graph that was made from its own, as a fit's is."""

        def found(old: Any) -> Any:
            if (new := graph.nodes.get(old.name)) is None:
                raise ModelError(f"{self.name!r} reads {old.name!r}, which is not in this graph. Define it again.")
            return new

        def moved(old: Expression) -> Expression | None:
            if isinstance(old, Indexed | PlateSum):
                children = tuple(child.rewritten(moved) for child in old.children)
                if isinstance(old, Indexed):
                    return Indexed(children, tuple(graph.nodes.get(x.name, x) for x in old.used))
                return PlateSum(children, found(old.over))
            return found(old) if isinstance(old, Named) else None

        if all(found(part) is part for part in self.walk() if isinstance(part, Named)):
            return self
        return replace(self, children=(self.children[0].rewritten(moved),))

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, repr=False)
class Coordinates(Definition):
    """One coordinate of a vector variable, or several. A fit reads them from its marginal, with no draws."""

    positions: Any = 0

    @classmethod
    def of(cls, name: str, vector: Any, positions: int | tuple[int, ...]) -> "Coordinates":
        if isinstance(positions, int):
            return cls((vector[..., positions],), name, positions=positions)
        chosen = 1.0 * np.equal.outer(positions, np.arange(vector.shape[0]))
        return cls((chosen @ vector,), name, tuple(vector.columns[x] for x in positions), positions=list(positions))


def define(
    self: "FactorGraph", name: str, expression: Any, *, columns: Sequence[Any] = (), summary: bool = True
) -> Expression:
    """Names a derived quantity, for `fit[name]`, the summary, samples, predictions and ArviZ. It changes no fit.

    Parameters
    ----------
    name
        Plates and nodes share one namespace.
    expression
        Of this graph's nodes. It may hold comparisons, and any elementwise function of NumPy or `scipy.special`.
    columns
        Names for the coordinates of its value.
    summary
        Whether `fit.summary()` lists it without being asked.

    Returns
    -------
    Expression
        The same one, for further use.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> log_odds = g.add("log_odds", vmp.Normal(0, sd=10))
    >>> _ = g.add("y", vmp.Binomial(1000, logits=log_odds), observed=300)
    >>> _ = g.define("chance", vmp.expit(log_odds))
    >>> print(vmp.infer(g)["chance"].mean.round(2))
    0.3
    """
    with self._adding(name := self._scoped(name)):
        defined = Definition((self.current(as_expression(expression)),), name, tuple(columns), summary)
        for part in (x for x in defined.walk() if isinstance(x, Named) and self.nodes.get(x.name) is not x):
            raise ModelError(f"{part.name!r} belongs to another graph, or was removed. Add it to this one.")
        check_reading(defined)
        if self._open or any(x.name in self.conditions for x in defined.variables):
            raise ModelError("it would exist in only some submodels. Define it on variables outside g.when.")
        if defined.columns and defined.shape[:1] != (len(defined.columns),):
            raise ModelError(f"columns has {len(defined.columns)} names, and its value has shape {defined.shape}.")
    self.definitions[name] = defined
    return defined.children[0]
