"""Small Bayesian networks, and their answers by summing the whole joint table."""

import numpy as np

import vmp

NO_YES = ["no", "yes"]
SPRINKLER = {
    "cloudy": ([], [0.5, 0.5]),
    "sprinkler": (["cloudy"], [[0.5, 0.5], [0.9, 0.1]]),
    "rain": (["cloudy"], [[0.8, 0.2], [0.2, 0.8]]),
    "wet": (["sprinkler", "rain"], [[[1.0, 0.0], [0.1, 0.9]], [[0.1, 0.9], [0.01, 0.99]]]),
}


def random_network(seed, nodes=7):
    rng, tables, counts = np.random.default_rng(seed), {}, {}
    for number in range(nodes):
        parents = [str(x) for x in rng.permutation(list(tables))[: rng.integers(4)]]
        counts[f"v{number}"] = count = rng.integers(2, 5)
        tables[f"v{number}"] = parents, rng.dirichlet(np.ones(count), [counts[x] for x in parents])
    return tables


def names_of(probs):
    return NO_YES if np.shape(probs)[-1] == 2 else list("abcd"[: np.shape(probs)[-1]])


def build(tables, evidence=None, cases=None):
    g = vmp.FactorGraph()
    plates = () if cases is None else g.plate("case", cases)
    for name, (parents, probs) in tables.items():
        table = vmp.Table(probs, *(g[x] for x in parents), states=names_of(probs))
        g.add(name, table, plates, observed=(evidence or {}).get(name))
    return g


def joint(tables, evidence=None):
    """The probability of each joint state together with the evidence."""
    axes, operands = list(tables), []
    for name, (parents, probs) in tables.items():
        state = (evidence or {}).get(name)
        fits = np.array([state is None or state == x for x in names_of(probs)])
        operands += [np.multiply(probs, fits), [axes.index(x) for x in (*parents, name)]]
    return np.einsum(*operands, range(len(axes)))


def marginals(tables, evidence=None):
    table = joint(tables, evidence)
    return {name: np.einsum(table, range(table.ndim), [axis]) / table.sum() for axis, name in enumerate(tables)}


def random_evidence(tables, rng, share=0.4):
    return {x: str(rng.choice(names_of(probs))) if rng.random() < share else None for x, (_, probs) in tables.items()}
