"""Choosing the next update, through the engine's public methods only.

A schedule is any callable that takes the engine and yields one sweep's updates: blocks, variables'
names, `(block, elements)`, or several of those `Together`. It is consumed lazily, so it sees each
update's effect.
"""

from .fixed import Cyclic, Random
from .residual import Residual
from .splash import Splash
from .together import Together

__all__ = ["Cyclic", "Random", "Residual", "Splash", "Together"]
