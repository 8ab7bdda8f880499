"""A sweep on the GPU against the same machine's CPU: `python -m tests.benchmarks.gpu [model ...]`."""

import sys

from ..device import graphs
from .harness import sweep_seconds

SIZES = {
    "mixture": ((10**4, 10**5, 10**6, 10**7), {"dimensions": 16, "components": 32}),
    "linear": ((10**4, 10**6), {}),
    "logistic": ((10**4, 10**5, 10**6, 4 * 10**6), {}),
    "probit": ((10**4, 10**5, 10**6), {}),
    "poisson": ((10**4, 10**5, 10**6, 4 * 10**6), {}),
    "missing_pca": ((10**3, 10**4, 10**5, 4 * 10**5), {"columns": 100, "rank": 10}),
    "lda": ((10**5, 10**6, 10**7), {"words": 20_000, "topics": 50}),
    "ratings": ((10**4, 10**5, 10**6, 5 * 10**6), {"rank": 10}),
    "field": ((10**4, 10**5, 10**6, 4 * 10**6), {}),
}


def main(names):
    print("| Model | Rows | CPU, ms | GPU, ms | Ratio |\n|---|---:|---:|---:|---:|")
    for name in names or SIZES:
        sizes, options = SIZES[name]
        for rows in sizes:
            graph = graphs.ALL[name](rows, **options)
            cpu, gpu = (sweep_seconds(graph, 5, device=device, rule="vmp") for device in ("cpu", "cuda"))
            print(f"| {name} | {rows:,} | {1e3 * cpu:.3g} | {1e3 * gpu:.3g} | {cpu / gpu:.2g} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
