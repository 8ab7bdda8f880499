from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from ..errors import ModelError
from ..families import Gaussian
from ..families.categorical import Discrete
from ..families.domains import COUNT, Domain
from ..graph.expressions import Add, Apply, Constant, Expression, Product, referent
from ..graph.factor import Factor, Tabulated
from ..graph.functions import statistic
from ..graph.nodes import Variable
from ..graph.port import Port
from ..kernels.special import LOG_ZERO

_floored = partial(np.maximum, LOG_ZERO)
_LOGS = Domain("a real number or -inf", lambda values: values < np.inf, infinite=True)
_TABLE = Port(_LOGS, (Gaussian,), "known values, and sums of Gaussian weights times them", arithmetic=True)
_STATE = Port(COUNT, (Discrete,), "a Categorical or Bernoulli variable")


class Potential(Factor):
    """An undirected factor over discrete variables, whose log is `log_table[a, b, ...]`.

    Parameters
    ----------
    log_table : array_like or Expression
        With one axis for each variable's states, and -inf for a forbidden combination. It may be linear in Gaussian
        weights, which are then learned: the product of the graph's Potentials is normalised over their variables.
    *variables : Expression
        Scalar Categorical or Bernoulli variables, or look-ups of them.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> a, b = g.add("a", vmp.Bernoulli(0.5)), g.add("b", vmp.Bernoulli(0.5), observed=1)
    >>> _ = g.factor("alike", vmp.Potential(np.log([[3, 1], [1, 3]]), a, b))
    >>> vmp.infer(g)["a"].probs.round(2)
    array([0.25, 0.75])
    """

    ports = defaultdict(lambda: _STATE, log_table=_TABLE)

    def __init__(self, log_table: Any, *variables: Expression) -> None:
        super().__init__(log_table=log_table, **{f"variable_{i}": value for i, value in enumerate(variables, 1)})

    def check(self, out: Variable | None) -> None:
        table, *arguments = self.arguments.values()
        states = []
        for argument in arguments:
            source = referent(argument)
            if not (isinstance(source, Variable) and isinstance(source.family, Discrete)) or argument.shape:
                raise ModelError(f"{argument} is not a scalar Categorical or Bernoulli variable.")
            states.append(source.family.states)
        if table.shape != tuple(states):
            raise ModelError(f"log_table has shape {table.shape}, and its variables have {tuple(states)} states.")
        if _degree(table) > 1:
            raise ModelError(
                f"log_table={table} is not linear in its weights. Write it as a sum of weights times data."
            )

    def field(self) -> list[Expression]:
        return list(self.arguments.values())[1:]

    def tabulated(self, out: Variable | None) -> Tabulated | None:
        table, *arguments = self.arguments.values()
        if isinstance(table, Constant) and arguments and all(isinstance(x, Variable) for x in arguments):
            return Tabulated(tuple(arguments), lambda: _floored(table.values))
        return None

    def log_density(self, log_table: Expression, **variables: Expression) -> Expression:
        return _finite(log_table)[(..., *variables.values())]


def _degree(table: Expression) -> int:
    """In the latent weights; 2 stands for any function of them."""
    if isinstance(table, Variable):
        return int(not table.complete)
    degrees = list(map(_degree, table.read))
    return sum(degrees) if isinstance(table, Product) else max(degrees, default=0) * (1 + isinstance(table, Apply))


def _finite(table: Expression) -> Expression:
    """With a stand-in for -inf in each known summand."""
    if not _degree(table):
        return statistic("floor", _floored, table)
    return table.with_children(*map(_finite, table.children)) if isinstance(table, Add) else table
