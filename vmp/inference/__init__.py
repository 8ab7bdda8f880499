"""Drivers that run the engine, and the `Fit` that they return."""

from .batch import infer
from .engine import Engine
from .fit import Fit
from .marginal import Marginal
from .scale.stochastic import infer_stochastic
from .scale.stream import Stream
from .storage import checkpoint, load

__all__ = ["Engine", "Fit", "Marginal", "Stream", "checkpoint", "infer", "infer_stochastic", "load"]
