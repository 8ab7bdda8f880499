"""Drivers that run the engine, and the `Fit` that they return."""

from .answers.diagnostics import compare
from .answers.sampling import sample_prior
from .batch import infer
from .engine import Engine
from .fit import Fit
from .marginal import Marginal
from .scale.stochastic import infer_stochastic
from .scale.stream import Stream
from .storage import checkpoint, load

__all__ = ["Engine", "Fit", "Marginal", "Stream", "infer", "infer_stochastic"]
__all__ += ["checkpoint", "compare", "load", "sample_prior"]
