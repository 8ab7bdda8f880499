"""The methods of `FactorGraph` that show it. `viz` sits above the graph, so it is imported when asked for."""

from typing import TYPE_CHECKING, Any

from .nodes import Data, FactorNode
from .plates import Plate

if TYPE_CHECKING:
    from .factor_graph import FactorGraph

_LISTED = 60


def to_networkx(self: "FactorGraph", **options: Any) -> Any:
    """The graph in NetworkX.

    Parameters
    ----------
    **options
        Those of `vmp.viz.to_networkx`.

    Returns
    -------
    networkx.Graph
        With a node for each variable and factor.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> y = g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)), sd=1), observed=0.5)
    >>> "p(y)" in g.to_networkx()
    True
    """
    from .. import viz

    return viz.to_networkx(self, **options)


def to_dot(self: "FactorGraph", **options: Any) -> str:
    """The graph as Graphviz source.

    Parameters
    ----------
    **options
        Those of `vmp.viz.to_dot`.

    Returns
    -------
    str
        In the DOT language.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> y = g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)), sd=1), observed=0.5)
    >>> "mean" in g.to_dot()
    True
    """
    from .. import viz

    return viz.to_dot(self, **options)


def draw(self: "FactorGraph", path: Any = None, **options: Any) -> Any:
    """A picture of the graph.

    Parameters
    ----------
    path
        A file to write it to, if given.
    **options
        Those of `vmp.viz.draw`.

    Returns
    -------
    Picture
        As `vmp.viz.draw` gives it. A notebook shows it.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> y = g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)), sd=1), observed=0.5)
    >>> picture = g.draw()
    """
    from .. import viz

    return viz.draw(self, path, **options)


def mimebundle(self: "FactorGraph", include: Any = None, exclude: Any = None) -> Any:
    from .. import viz

    return viz.mimebundle(self)


def listing(self: "FactorGraph") -> str:
    lines = [_describe(node) for node in list(self.nodes.values())[:_LISTED]]
    if len(self.nodes) > _LISTED:
        lines.append(f"... and {len(self.nodes) - _LISTED:,} more")
    lines += [f"joint    {', '.join(group.names)}" for group in self.groups.declared().joints[:_LISTED]]
    lines += [f"defined  {name} = {x.children[0]}" for name, x in list(self.definitions.items())[:_LISTED]]
    title = f"FactorGraph with {len(self._factors):,} variables and {len(self.factors):,} factors"
    return "\n  ".join([title, *lines])


def _describe(node: Any) -> str:
    if isinstance(node, Plate):
        return f"plate    {node.name}: {node.size:,}"
    on = f" on {', '.join(plate.name for plate in node.plates)}" if node.plates else ""
    if isinstance(node, FactorNode):
        return f"factor   {node}{on}"
    if isinstance(node, Data):
        return f"data     {node.name}{on}"
    return f"variable {node.name}: {node.family}{on}{'' if node.observed is None else ', observed'}"
