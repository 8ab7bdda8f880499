"""Finding the Gaussians that multiply each other, and the rates that are summed, as in factor models."""

from ..families import Gaussian
from ..families.gamma import GEOMETRIC
from ..graph.evaluate import evaluate
from ..graph.expansion.polynomial import Moment, Term
from ..graph.factor import traits_of
from ..graph.nodes import FactorNode, Variable
from ..graph.validate import is_unknown
from .core import Core
from .program import Program
from .terms import nested

Products = dict[tuple[Variable, ...], FactorNode]


def _squared(term: Term) -> list[Variable]:
    """The Gaussians whose second moments are in a term. It has several when a product of Gaussians is squared."""
    moments = (atom for atom in term.atoms if isinstance(atom, Moment) and not atom.statistic.endswith("x"))
    return [moment.variable for moment in moments if isinstance(moment.variable.family, Gaussian)]


def products(program: Program) -> Products:
    """The sets of latent Gaussians that multiply, the largest last, each with a factor in which they do."""
    found: Products = {}
    for node in program.graph.factors:
        for variables in map(_squared, nested(program.terms[node])):
            if len(variables) > 1 and node.out not in variables and all(v.observed is None for v in variables):
                key = tuple(sorted(set(variables), key=lambda v: (program.qfactor_of[v].weight, v.name)))
                found.setdefault(key, node)
    return found


def products_of(engine: Core) -> Products:
    """Less any number about 1 times a term beside another product: that term starts as if it stood alone."""
    found = products(engine.program)
    nodes = list(found.values())
    gained = (key for key, node in found.items() if nodes.count(node) > 1 and len(key) == 2)
    plain = [key for key in gained if any(not x.shape and lies_about(engine, x, 1.0) for x in key)]
    return {key: node for key, node in found.items() if key not in plain}


def lies_about(engine: Core, variable: Variable, centre: float) -> bool:
    """Whether its one density is a Gaussian with that known mean."""
    densities = engine.folded.densities(variable)
    if len(densities) != 1 or not (port := traits_of(densities[0]).mean):
        return False
    mean = densities[0].factor.arguments[port]
    return not is_unknown(mean) and bool((evaluate(mean) == centre).all())


def summed_rates(engine: Core) -> set[Variable]:
    """The Gamma variables in sums of rates."""
    moments = (x for polynomial in engine.program.terms.values() for term in polynomial for x in term.moments())
    return {moment.variable for moment in moments if moment.statistic == GEOMETRIC}
