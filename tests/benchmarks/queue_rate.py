"""Updates a CPU second of a priority queue in Python: `python -m tests.benchmarks.queue_rate`.

The time includes the heap, and every residual and neighbour that the schedule asks for.
"""

import time

import numpy as np

import vmp

from ..fitting import graphs
from ..fitting.queues import priority_queue
from .harness import plain_fit

UPDATES = 20_000


def gaussian_grid(side):
    spins, g = graphs.grid(side), vmp.FactorGraph()
    site, edge = g.plate("site", side * side), g.plate("edge", len(spins["edge"]))
    x = g.add("x", vmp.Normal(g.data("seen", spins["seen"].observed, site), sd=1), site)
    i, j = (g.data(end, spins[end].values, edge) for end in "ij")
    g.add("gap", vmp.Normal(x[i] - x[j], sd=1), edge, observed=np.zeros(len(edge)))
    return g


def rate(graph, updates=UPDATES):
    """Through `vmp.infer`, from the schedule's first question to its last update."""
    rates = []

    def timed(engine):
        began, before = time.process_time(), engine.updates
        yield from (request for _, request in zip(range(updates), priority_queue(engine)))
        rates.append((engine.updates - before) / (time.process_time() - began))

    plain_fit(graph, 1, schedule=timed, q="mean-field")
    return rates[0]


if __name__ == "__main__":
    for name, graph in (
        ("Ising grid, 100 × 100", graphs.grid(100)),
        ("Ising model on 10,000 random points", graphs.irregular(10_000)),
        ("Gaussian grid, 100 × 100", gaussian_grid(100)),
    ):
        rate(graph, 200)  # loads the kernel
        print(f"{name}: {rate(graph):,.0f} updates a second")
