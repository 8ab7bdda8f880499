"""Starting new elements from their priors."""

from collections.abc import Iterable

from ..graph.nodes import Variable
from .collapsed import CollapsedSite
from .core import Core


def take_priors(engine: Core, variables: Iterable[Variable]) -> None:
    """Gives each variable's site its prior, given the beliefs so far. List parents before their children."""
    graph = engine.program.graph
    for variable in variables:
        site = engine.program.site_of.get(variable)
        if site is not None and variable is site.variables[0] and not isinstance(site, CollapsedSite):
            densities = [node for member in site.variables for node in graph.densities(member)]
            if len(densities) >= len(site.variables):
                engine.assign(*engine.trusted(variable, [*densities, *site.variables]))
                engine.sharpen(variable)
