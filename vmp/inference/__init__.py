"""Drivers that run the engine, and the `Fit` that they return."""

from .batch import infer
from .engine import Engine
from .fit import Fit
from .marginal import Marginal
from .storage import checkpoint, load

__all__ = ["Engine", "Fit", "Marginal", "checkpoint", "infer", "load"]
