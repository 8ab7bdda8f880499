"""Models on which a schedule, a jump or a move matters."""

import networkx as nx
import numpy as np

import vmp


def field(edges, signal, coupling=1.0, noise=2.0, seed=0):
    """An Ising prior on the edges (2, E), and each site seen through Gaussian noise."""
    g = vmp.FactorGraph()
    site, edge, state = g.plate("site", len(signal)), g.plate("edge", edges.shape[1]), g.plate("state", 2)
    spin = g.variable("spin", vmp.families.Categorical(2), site)
    seen = signal + noise * np.random.default_rng(seed).normal(size=len(signal))
    g.add("seen", vmp.Normal(g.data("level", [-1.0, 1.0], state)[spin], sd=noise), site, observed=seen)
    ends = spin[g.data("i", edges[0], edge)], spin[g.data("j", edges[1], edge)]
    g.factor("coupling", vmp.Potential(coupling * np.array([[1, -1], [-1, 1]]), *ends), edge)
    return g


def grid(side, **options):
    index = np.arange(side * side).reshape(side, side)
    edges = np.hstack([[index[:-1].ravel(), index[1:].ravel()], [index[:, :-1].ravel(), index[:, 1:].ravel()]])
    rows, columns = np.divmod(index.ravel(), side)
    return field(edges, np.sign(np.sin(rows / 11) * np.cos(columns / 17) + 0.01), **options)


def irregular(nodes, **options):
    """Random points in the plane, each joined to about five near ones."""
    network = nx.random_geometric_graph(nodes, np.sqrt(5 / (np.pi * nodes)), seed=0)
    x, y = np.array([position for _, position in network.nodes(data="pos")]).T
    return field(np.array(network.edges).T, np.sign(np.sin(9 * x) * np.cos(7 * y)), **options)


def separated(clusters, dimensions, points, seed):
    """Unit-variance clusters of unequal sizes, at least ten sds apart; and each point's cluster."""
    rng, centres = np.random.default_rng(seed), np.empty((0, dimensions))
    while len(centres) < clusters:
        centre = rng.uniform(-12, 12, dimensions) * clusters ** (1 / dimensions)
        if (np.linalg.norm(centres - centre, axis=1) > 10).all():
            centres = np.vstack([centres, centre])
    labels = rng.choice(clusters, points, p=rng.dirichlet(np.full(clusters, 8)))
    return centres[labels] + rng.normal(size=(points, dimensions)), labels


def overlapping(points=2000, gap=1.5, seed=0):
    rng = np.random.default_rng(seed)
    g = vmp.FactorGraph()
    component, point = g.plate("component", 2), g.plate("point", points)
    mean = g.add("mean", vmp.Normal(0, sd=10), component)
    precision = g.add("precision", vmp.Gamma(5, rate=5), component)
    z = g.add("z", vmp.Categorical(g.add("weights", vmp.Dirichlet([5, 5]))), point)
    observed = gap * (rng.random(points) < 0.4) + rng.normal(size=points)
    g.add("x", vmp.Normal(mean[z], precision=precision[z]), point, observed=observed)
    return g


def crossed(rows=3000, seed=0, unit=1.0):
    """A mean-field mixed model, whose intercept trades slowly against its effects."""
    rng = np.random.default_rng(seed)
    g = vmp.FactorGraph()
    row, mean, y = g.plate("row", rows), g.add("intercept", vmp.Normal(0, sd=100 * unit)), 3 + rng.normal(size=rows)
    for name, levels in (("a", 100), ("b", 30)):
        labels = rng.integers(levels, size=rows)
        y += rng.normal(size=levels)[labels]
        spread = g.add(f"{name} precision", vmp.Gamma(1, rate=unit**2))
        effect = g.add(name, vmp.Normal(0, precision=spread), g.plate(f"{name} level", levels))
        mean = mean + effect[g.data(f"{name} label", labels, row)]
    g.add("y", vmp.Normal(mean, precision=g.add("noise", vmp.Gamma(1, rate=unit**2))), row, observed=unit * y)
    return g


def low_rank(rows=100, columns=10, rank=4, seed=0, gaps=0.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 2)) @ rng.normal(size=(2, columns)) + rng.normal(size=(rows, columns))
    return vmp.models.pca(np.where(rng.random(X.shape) < gaps, np.nan, X), rank)
