from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from ..errors import ModelError
from ..families.categorical import Discrete
from ..families.domains import COUNT, Domain
from ..graph.expressions import Constant, Expression, referent
from ..graph.factor import Factor, Port, Tabulated
from ..graph.functions import statistic
from ..graph.nodes import Variable
from ..kernels.special import LOG_ZERO

_floored = partial(np.maximum, LOG_ZERO)
_TABLE = Port(Domain("a real number or -inf", lambda values: values < np.inf, infinite=True))
_STATE = Port(COUNT, (Discrete,), "a Categorical or Bernoulli variable")


class Potential(Factor):
    """An undirected factor over discrete variables, whose log is `log_table[a, b, ...]`.

    Parameters
    ----------
    log_table : array_like or Expression
        Known, with one axis for each variable's states, and -inf for a forbidden combination.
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

    def tabulated(self, out: Variable | None) -> Tabulated | None:
        table, *arguments = self.arguments.values()
        if isinstance(table, Constant) and arguments and all(isinstance(x, Variable) for x in arguments):
            return Tabulated(tuple(arguments), lambda: _floored(table.values))
        return None

    def log_density(self, log_table: Expression, **variables: Expression) -> Expression:
        return statistic("floor", _floored, log_table)[(..., *variables.values())]
