"""Everything that a new family or factor is written with. See docs/extending.md, and `vmp.testing` to check one."""

from .engine.qfactors.base import QFactor
from .factors import ports
from .families import Belief, Family, domains
from .families.base import Natural, sum_last
from .families.domains import Domain
from .graph.expressions import Expression
from .graph.factor import Distribution, Elementwise, Factor, Port, exactly_one
from .graph.functions import exp, gammaln, inverse, log, log1m, log_factorial, logdet, quadratic_form, statistic, total
from .graph.polynomial import Moment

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
