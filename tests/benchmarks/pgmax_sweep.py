"""The seconds of one PGMax sweep on a 200 × 200 Ising grid, in float64.

PGMax needs jax 0.4.30 and NumPy 1, so this is a script for an environment of its own. `bench_fields` runs it with the
interpreter that PGMAX_PYTHON names.
"""

import statistics
import time

import jax
import numpy as np
from pgmax import fgraph, fgroup, infer, vgroup

jax.config.update("jax_enable_x64", True)
SIDE, SWEEPS = 200, 100

rng, spins = np.random.default_rng(0), vgroup.NDVarArray(num_states=2, shape=(SIDE, SIDE))
pairs = [[spins[i, j], spins[i, j + 1]] for i in range(SIDE) for j in range(SIDE - 1)]
pairs += [[spins[i, j], spins[i + 1, j]] for i in range(SIDE - 1) for j in range(SIDE)]
tables = rng.uniform(-0.5, 0.5, len(pairs))[:, None, None] * np.outer([-1, 1], [-1, 1])
graph = fgraph.FactorGraph(variable_groups=spins)
graph.add_factors(fgroup.PairwiseFactorGroup(variables_for_factors=pairs, log_potential_matrix=tables))
bp = infer.build_inferer(graph.bp_state, backend="bp")
arrays = bp.init(evidence_updates={spins: rng.uniform(-1, 1, (SIDE, SIDE, 1)) * [-1, 1]})
run = jax.jit(lambda arrays: bp.run(arrays, num_iters=SWEEPS, damping=0.0, temperature=1.0).ftov_msgs)
times = []
for _ in range(4):  # the first compiles
    began = time.perf_counter()
    run(arrays).block_until_ready()
    times.append(time.perf_counter() - began)
print(statistics.median(times[1:]) / SWEEPS)
