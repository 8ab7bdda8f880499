"""Choosing the next update, through the engine's public methods only.

A schedule is any callable that takes the engine and yields one sweep's updates: blocks, variables'
names, `(block, elements)`, or several of those `Together`. It is consumed lazily, so it sees each
update's effect.

Examples
--------
>>> def greedy(engine):
...     yield max(engine.blocks, key=engine.residual)
>>> g = vmp.FactorGraph()
>>> a, b = (g.add(name, vmp.Normal(0, sd=1)) for name in "ab")
>>> _ = g.add("y", vmp.Normal(a + b, sd=1), observed=3.0)
>>> vmp.infer(g, greedy, q="mean-field").converged
True
"""

from .fixed import Cyclic, Random
from .residual import Residual
from .splash import Splash
from .together import Together

__all__ = ["Cyclic", "Random", "Residual", "Splash", "Together"]
