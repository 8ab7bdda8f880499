"""Discrete graphs as lists of (variables, log table), with their exact answers and a textbook BP."""

import numpy as np
from scipy.special import logsumexp

import vmp


def built(states, factors):
    g = vmp.FactorGraph()
    x = [g.variable(f"x{i}", vmp.families.Categorical(k)) for i, k in enumerate(states)]
    for number, (scope, table) in enumerate(factors):
        g.factor(f"f{number}", vmp.Potential(table, *(x[i] for i in scope)))
    return g


def log_joint(states, factors):
    grid = np.indices(states, sparse=True)
    return sum((table[tuple(grid[i] for i in scope)] for scope, table in factors), np.zeros(states))


def exact(logs):
    """The marginals and the log normaliser of a log joint."""
    probs, axes = np.exp(logs - logsumexp(logs)), set(range(logs.ndim))
    return [probs.sum(tuple(axes - {i})) for i in range(logs.ndim)], logsumexp(logs)


def textbook_bp(states, factors, sweeps=150):
    """Marginals, the Bethe free energy's negative, and the messages, in probabilities and with no division."""
    sent = {(f, i): np.ones(states[i]) for f, (scope, _) in enumerate(factors) for i in scope}
    around = [[f for f, j in sent if j == i] for i in range(len(states))]

    def told(i, without):
        product = np.prod([np.ones(states[i]), *(sent[f, i] for f in around[i] if f != without)], 0)
        return product / product.sum()

    def weighted(f, out, without=None):
        scope, table = factors[f]
        others = [x for i in scope if i != without for x in (told(i, f), [i])]
        result = np.einsum(np.exp(table), list(scope), *others, list(out))
        return result / result.sum()

    for _ in range(sweeps):
        before, sent = sent, {(f, i): weighted(f, [i], i) for f, i in sent}
        if max(np.abs(sent[key] - before[key]).max() for key in sent) < 1e-12:
            break
    marginals = [told(i, None) for i in range(len(states))]
    evidence = sum((len(own) - 1) * (b[b > 0] @ np.log(b[b > 0])) for b, own in zip(marginals, around))
    for f, (scope, table) in enumerate(factors):
        b = weighted(f, scope)
        evidence += b[b > 0] @ (table[b > 0] - np.log(b[b > 0]))
    return marginals, evidence, sent


def grid_edges(side):
    nodes = np.arange(side * side).reshape(side, side)
    return np.c_[np.r_[nodes[:, :-1].ravel(), nodes[:-1].ravel()], np.r_[nodes[:, 1:].ravel(), nodes[1:].ravel()]]


def ising(edges, couplings, fields):
    """On plates. Spins of -1 and 1 are the states 0 and 1."""
    g, spins = vmp.FactorGraph(), np.array([-1.0, 1.0])
    site, edge = g.plate("site", len(fields)), g.plate("edge", len(edges))
    spin = g.variable("spin", vmp.families.Bernoulli(), site)
    g.factor("field", vmp.Potential(g.data("h", fields, site) * spins, spin), site)
    a, b = (spin[g.data(name, ends, edge)] for name, ends in zip("ab", edges.T))
    g.factor("coupling", vmp.Potential(g.data("J", couplings, edge) * np.outer(spins, spins), a, b), edge)
    return g


def ising_factors(edges, couplings, fields):
    spins = np.array([-1.0, 1.0])
    pairs = [(tuple(ends), J * np.outer(spins, spins)) for ends, J in zip(edges.tolist(), couplings)]
    return [((i,), h * spins) for i, h in enumerate(fields)] + pairs
