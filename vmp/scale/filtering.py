"""Continuing a chain from one batch to the next.

The batch is fitted with one more step in front, the last of the batch before. That step has no observations, and
its prior is its marginal so far.
"""

from typing import Any

import numpy as np

from .. import families
from ..factors import Bernoulli, Categorical, MultivariateNormal, Normal
from ..families import Gaussian
from ..families.categorical import Discrete
from ..graph.factor_graph import FactorGraph
from ..graph.nodes import Data, FactorNode, Variable
from ..graph.plates import Plate
from ..kernels.contraction.tensors import cut
from .split import Split, appended, on_piece


def continues(split: Split) -> bool:
    """Whether the batches are stretches of one chain."""
    return split.chained and split.over.lengths is None


def chains(split: Split) -> list[Variable]:
    return [
        x.out for x in split.graph.factors if x.out is not None and x.steps == "first" and x.plates[-1] is split.over
    ]


def require_filterable(split: Split) -> None:
    graph, linked = split.graph, chains(split)
    for chain in linked:
        summarised = len(chain.shape) <= 1 if isinstance(chain.family, Gaussian) else not chain.shape
        known = chain.missing is None and isinstance(chain.family, Gaussian | Discrete) and summarised
        if not (chain.complete or (known and not any(chain in joint.variables for joint in graph.groups.joints))):
            raise split.refusal(
                chain.name,
                "a stream can continue only a chain that is wholly observed, or a latent one of discrete states or "
                "Gaussian vectors that is in no joint. Stack joint chains into one state, or stream whole sequences.",
            )
        if any(node.steps == "first" and node.on_support for node in graph.densities(chain)):
            raise split.refusal(
                chain.name,
                "a stream starts each batch afresh from the first state. Give that some noise in every direction.",
            )
    for node in (x for x in graph.factors if split.over in x.plates and x.out not in linked):
        out = node.out
        latent = out is not None and out.observed is None
        if not (all(x.complete for x in node.parents) if latent else graph.is_childless(node)):
            raise split.refusal(
                node.name,
                "a stream can continue a chain only if each other factor along it is an observation with no "
                "children, or the known prior of a latent variable. Stream whole sequences, with lengths=.",
            )
    if split.labelled:
        raise split.refusal(
            split.over.name, "an index into it is also read as a value. Give that value its own g.data."
        )


def continued(split: Split, before: FactorGraph, earlier: Any) -> FactorGraph:
    """The batch `split.graph`, with the last step of the batch `before` in front. `earlier` has its marginals."""
    over, linked = split.over, chains(split)
    front = split.piece(slice(0, 0)) | {over.name: Plate(1)}
    for node in (node for node in split.arrays if over in node.plates):
        axis = node.plates.index(over)
        step = cut(split.sources[node], axis, slice(1))
        if node in linked:
            step = before[node.name].numbers.take([-1], axis)
        elif isinstance(node, Variable):
            step = np.full(step.shape, np.nan)
        front[node.name] = step
    longer = on_piece(split.graph, appended(front, split))
    graph = longer.without_nodes()
    for part in longer.nodes.values():
        if not (isinstance(part, FactorNode) and part.steps == "first" and part.plates[-1].name == over.name):
            graph.put(part)
        elif part.out is not None and not part.out.complete:
            prior = _last_step(graph, part.out, earlier[part.out.name])
            graph.put(FactorNode(part.name, prior, part.plates, part.out, "first"))
    return graph


def last_values(chain: Variable, marginal: Any) -> dict[str, np.ndarray]:
    """The arguments of the front step's prior, by the names of their data."""
    if isinstance(chain.family, Gaussian):
        names = ["mean", "cov" if chain.shape else "var"]
    else:
        names = ["mean" if isinstance(chain.family, families.Bernoulli) else "probs"]
    return {f"{chain.name} (last {x})": np.take(getattr(marginal, x), -1, len(chain.plates) - 1) for x in names}


def _last_step(graph: FactorGraph, chain: Variable, marginal: Any) -> Any:
    first, *spread = (graph.put(Data(name, x, chain.plates[:-1])) for name, x in last_values(chain, marginal).items())
    if isinstance(chain.family, Gaussian):
        return MultivariateNormal(first, cov=spread[0]) if chain.shape else Normal(first, variance=spread[0])
    return Bernoulli(first) if isinstance(chain.family, families.Bernoulli) else Categorical(first)
