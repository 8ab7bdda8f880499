"""Variational message passing on explicit factor graphs."""

from . import factors, families, inference, models, schedules, viz
from .errors import ConvergenceWarning, DataError, ModelError, NumericalError
from .factors import *  # noqa: F403
from .graph.factor_graph import FactorGraph
from .graph.functions import exp
from .graph.functions import plate_sum as sum
from .graph.plates import Plate
from .inference import *  # noqa: F403

__all__ = ["ConvergenceWarning", "DataError", "FactorGraph", "ModelError", "NumericalError", "Plate"]
__all__ += ["exp", "families", "models", "schedules", "sum", "viz"]
__all__ += factors.__all__
__all__ += inference.__all__
