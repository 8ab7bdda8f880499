"""Everything that a new factor, family or kind of q-factor is written with. `vmp.testing` checks the first two.

A factor derives from `Elementwise`, `Distribution` or `Factor`, names its arguments with `Port`, and states one
log-density with the functions here. A family derives from `Family`, and its members from `Belief`.

Examples
--------
>>> from vmp import extend
>>> class Geometric(extend.Elementwise):
...     kind = vmp.families.Poisson  # any count
...     ports = {"p": extend.ports.PROBABILITY}
...
...     def log_density(self, x, p):
...         return extend.log(p) + x * extend.log1m(p)
>>> g = vmp.FactorGraph()
>>> _ = g.add("failures", Geometric(p=g.add("p", vmp.Beta(1, 1))), observed=2)
>>> print(vmp.infer(g)["p"].mean)
0.4
"""

from .engine.qfactors.base import QFactor
from .factors import ports
from .families import Belief, Family, domains
from .families.base import Natural, Summary, sum_last
from .families.derived import SciPyDistribution
from .families.domains import Domain
from .graph.expansion.polynomial import Moment
from .graph.expressions import Expression
from .graph.factor import Distribution, Elementwise, Factor
from .graph.functions import exp, gammaln, inverse, log, log1m, log_factorial, logdet, quadratic_form, statistic, total
from .graph.port import Port, exactly_one
from .graph.traits import Traits

__all__ = [
    "Belief",
    "Distribution",
    "Domain",
    "Elementwise",
    "Expression",
    "Factor",
    "Family",
    "Moment",
    "Natural",
    "Port",
    "QFactor",
    "SciPyDistribution",
    "Summary",
    "Traits",
    "domains",
    "exactly_one",
    "exp",
    "gammaln",
    "inverse",
    "log",
    "log1m",
    "log_factorial",
    "logdet",
    "ports",
    "quadratic_form",
    "statistic",
    "sum_last",
    "total",
]
