"""Send 10,002 bits through a noisy channel, and correct them with a (3, 6) low-density parity-check code.

The receiver is told the parity of 5,001 sets of six bits. Belief propagation corrects flips up to a rate of about 8%.
"""

from functools import reduce
from operator import xor

import numpy as np

import vmp

LENGTH, FLIP = 10_002, 0.06
rng = np.random.default_rng(0)
members = np.concatenate([rng.permutation(LENGTH).reshape(-1, 6) for _ in range(3)])  # each bit is in three checks
sent = rng.integers(2, size=LENGTH)
received = sent ^ (rng.random(LENGTH) < FLIP)

g = vmp.FactorGraph()
position, check, value = g.plate("position", LENGTH), g.plate("check", len(members)), g.plate("value", 2)
bit = g.add("bit", vmp.Bernoulli(0.5), position)
g.add("received", vmp.Bernoulli(g.data("channel", [FLIP, 1 - FLIP], value)[bit]), position, observed=received)
parity = reduce(xor, [bit[g.data(f"member {k}", column, check)] for k, column in enumerate(members.T)])
g.constrain("checks", parity == g.data("parity", sent[members].sum(1) % 2, check), check)

fit = vmp.infer(g)

decoded = fit["bit"].mean.round()
print(fit.approximation)
print(f"Wrong bits: {(received != sent).sum()} as received, and {(decoded != sent).sum()} after {fit.sweeps} sweeps")
