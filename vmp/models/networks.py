"""Models on the nodes and edges of a NetworkX graph."""

from typing import Any

import numpy as np

from .. import families
from ..errors import DataError, ModelError, about
from ..factors import Bernoulli, Beta, Categorical, Dirichlet, Potential
from ..graph.data.arrays import require_memory
from ..graph.factor_graph import FactorGraph
from .inputs import numeric, require_size, table
from .priors import Priors, with_priors


def markov_random_field(network: Any, field: Any, coupling: Any = 1.0, *, weight: str | None = None) -> FactorGraph:
    """A discrete `state` at each node, with log potentials on nodes and on edges.

    Parameters
    ----------
    network
        A NetworkX graph, directed or not.
    field : (nodes, states) or str
        In the network's order of nodes, or indexed by them; or the name of a node attribute that holds each row.
    coupling : number or (states, states)
        The reward for neighbours that agree, or a table.
    weight
        The name of an edge attribute that multiplies the coupling.

    Returns
    -------
    FactorGraph
        With `state` (nodes,). A fit's `log_evidence` is the log partition function, or Bethe's estimate of it.

    Examples
    --------
    >>> import networkx as nx
    >>> g = vmp.models.markov_random_field(nx.path_graph(3), [[0, 2], [0, 0], [0, 0]], coupling=1.0)
    >>> vmp.infer(g)["state"].probs.argmax(1).tolist()
    [1, 1, 1]
    """
    directed = _is_directed(network)
    if isinstance(field, str):
        field = [_attribute(attributes, field, f"node {name!r}") for name, attributes in network.nodes(data=True)]
    field, coupling = table("field", field, ("node", "state")), numeric("coupling", coupling)
    with about("coupling"):
        for axis in range(coupling.ndim):
            coupling = coupling.matched(axis, field.labels(1), "the columns of 'field'")
    states, coupling = field.shape[1], coupling.values
    coupling = coupling if coupling.ndim else np.diag(np.full(states, coupling))
    if not directed and not np.array_equal(coupling, coupling.T, equal_nan=True):
        raise ModelError("coupling is not symmetric, and the edges have no direction. Use a networkx.DiGraph.")

    g = FactorGraph()
    node = g.plate("node", list(network))
    state = g.variable("state", families.Categorical(states), plates=node)
    g.factor("evidence", Potential(g.data("field", field, plates=node), state), plates=node)

    edges = list(network.edges(data=True))
    edge = g.plate("edge", len(edges))
    source = g.data("source", np.fromiter((ends[0] for ends in edges), dtype=object), plates=edge)
    target = g.data("target", np.fromiter((ends[1] for ends in edges), dtype=object), plates=edge)
    if weight is not None:
        strengths = [_attribute(attributes, weight, f"edge {(a, b)!r}") for a, b, attributes in edges]
        coupling = g.data("weight", strengths, plates=edge) * coupling
    g.factor("coupling", Potential(coupling, state[source], state[target]), plates=edge)
    return g


def _is_directed(network: Any) -> bool:
    if not hasattr(network, "is_directed"):
        raise DataError(f"'network' must be a NetworkX graph, not {type(network).__name__}. Use networkx.Graph(...).")
    return network.is_directed()


def _attribute(attributes: dict[str, Any], name: str, owner: str) -> Any:
    if name not in attributes:
        raise DataError(f"the {owner} has no attribute {name!r}. Set it throughout the network.")
    return attributes[name]


def stochastic_block_model(
    network: Any, blocks: int = 2, *, concentration: float = 1.0, priors: Priors = None
) -> FactorGraph:
    """Blocks of nodes that link alike. The cost follows the pairs of nodes.

    Parameters
    ----------
    network
        A NetworkX graph, directed or not. Self-loops and weights are not read.
    blocks
        Their number.
    concentration
        Of the weights' Dirichlet prior.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With each node's block `z`, the blocks' `weights`, and `density`, the chance of a link from one block to
        another, on a plate labelled by pairs of blocks. An undirected network has each pair once.

    Examples
    --------
    >>> import networkx as nx
    >>> vmp.models.stochastic_block_model(nx.barbell_graph(5, 0), blocks=2)["block_pair"].labels.tolist()
    [(0, 0), (0, 1), (1, 1)]
    """
    import networkx as nx

    require_size("blocks", blocks, axes=2)
    directed = _is_directed(network)
    with about("network"):
        require_memory(8 * len(network) ** 2, "a row for each pair of nodes")
    adjacency = nx.to_numpy_array(network, weight=None) > 0
    i, j = np.nonzero(~np.eye(len(network), dtype=bool)) if directed else np.triu_indices(len(network), 1)
    kinds = np.empty((blocks, blocks), dtype=object)
    for a, b in np.ndindex(blocks, blocks):
        kinds[a, b] = (a, b) if directed or a <= b else (b, a)

    g = FactorGraph()
    node, pair = g.plate("node", list(network)), g.plate("pair", len(i))
    block_pair = g.plate("block_pair", sorted(set(kinds.flat)))
    kind = g.data("kind", kinds, (g.plate("source_block", blocks), g.plate("target_block", blocks)), setting=True)
    source, target = g.data("source", node.index[i], plates=pair), g.data("target", node.index[j], plates=pair)

    weights = g.add("weights", Dirichlet(np.full(blocks, concentration)))
    density = g.add("density", Beta(1, 1), plates=block_pair)
    z = g.add("z", Categorical(weights), plates=node)
    g.add("link", Bernoulli(density[kind][z[source], z[target]]), plates=pair, observed=adjacency[i, j])
    return with_priors(g, priors)
