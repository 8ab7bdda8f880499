"""Joint samples, from q and from the prior."""

from functools import cache
from typing import Any

import numpy as np

from ..errors import ModelError
from ..families.categorical import Discrete
from ..graph.evaluate import evaluate
from ..graph.expressions import Expression
from ..graph.factor_graph import FactorGraph
from ..graph.nodes import Named, Variable
from ..options import generator, require_count
from .prediction.conditional import conditional
from .prediction.query import Query, require_room


def sample_prior(graph: FactorGraph, n: int = 1, of: Any = None, seed: Any = None, *, labels: bool = False) -> Any:
    """Joint draws from the model itself, in which the observed variables are drawn too.

    Parameters
    ----------
    graph : FactorGraph
    n : int
        The number of draws.
    of : str or Expression, or a list of them, optional
        What to draw. By default, every variable and defined quantity.
    seed : int or numpy.random.Generator, optional
    labels : bool
        Whether a variable whose states have names gives those, in place of their positions. A Bayesian network's draws
        are then cases, as `models.bayesian_network` and `read_bif` take them.

    Returns
    -------
    ndarray, list or dict
        An array (n, *plates, *value); a list of them for a list; or, by default, a dict of them by name.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("y", vmp.Poisson(g.add("rate", vmp.Gamma(2, rate=1))), plates=g.plate("day", 7))
    >>> vmp.sample_prior(g, 100, "y", seed=0).shape
    (100, 7)
    """
    if not isinstance(graph, FactorGraph):
        raise ModelError(f"sample_prior needs a FactorGraph, and was given {type(graph).__name__}.")
    return sample(Query(graph, None), [*(x.name for x in graph.variables), *graph.definitions], n, of, seed, labels)


def sample(query: Query, names: list[str], n: int, of: Any, seed: Any, labels: bool = False) -> Any:
    """`names` are drawn if `of` is None."""
    require_count("n, the number of samples, comes first and", n)
    several = isinstance(of, list | tuple)
    wanted = [checked(query, x) for x in (names if of is None else of if several else [of])]
    require_room(n, wanted)
    query.decimates = True
    draws = query.draw([part for x in wanted for part in variables_of(x)], n, generator(seed))
    arrays = [np.array(np.broadcast_to(evaluate(x, draws), (n, *x.full_shape))) for x in wanted]
    if labels:
        arrays = [named_states(x, own) if isinstance(x, Variable) else own for x, own in zip(wanted, arrays)]
    return dict(zip(names, arrays)) if of is None else arrays if several else arrays[0]


def variables_of(expression: Expression) -> list[Variable]:
    return [part for part in expression.walk() if isinstance(part, Variable)]


def checked(query: Query, given: Any) -> Expression:
    """A variable or a defined quantity by its name, or an expression of the model's own nodes."""
    if not isinstance(given, Expression):
        return query.model[given] if query.model.defines(given) else query.variable(given)
    for part in (given := query.model.current(given)).walk():
        if isinstance(part, Named) and query.model.nodes.get(part.name) is not part:
            raise ModelError(f"{part.name!r} is a node of another graph. Take it from this one: fit.graph[name].")
    return given


def most_probable(fit: Any) -> dict[str, np.ndarray]:
    """The states of each latent discrete variable; see `Fit.most_probable`."""
    return {variable.name: named_states(variable, best) for variable, best in likeliest_states(fit).items()}


def likeliest_states(fit: Any) -> dict[Variable, np.ndarray]:
    found, by_posterior = dict[Variable, np.ndarray](), cache(lambda posterior: posterior.snapshot.most_probable())
    for variable in (fit.graph[name] for name in fit if isinstance(fit.graph[name].family, Discrete)):
        posterior = fit._posterior_of(variable.name)
        if variable in posterior:
            node, position = posterior.batching.place(variable)
            with np.errstate(all="ignore"):
                best = by_posterior(posterior)[node][... if position is None else position]
        else:
            best = _predicted_probs(fit, variable, found).argmax(-1)
        found[variable] = best
    return found


def _predicted_probs(fit: Any, variable: Variable, states: dict[Variable, np.ndarray]) -> np.ndarray:
    """Given its discrete parents' states and the others' means, so that the states can all hold together."""
    density, *later = fit.graph.densities(variable)
    parents = [x for x in density.parents if not x.complete]
    discrete = [x for x in parents if isinstance(x.family, Discrete)]
    if later or not discrete or not all(x in states for x in discrete):
        return fit[variable.name].probs
    given = {x: np.asarray(states[x] if x in states else fit[x.name].mean)[None] for x in parents}
    probs = conditional(density, given).probs
    return np.broadcast_to(probs[0], (*variable.full_shape, probs.shape[-1]))


def named_states(variable: Variable, states: Any) -> Any:
    """By their names, where they have some."""
    return (
        np.array(states)[()] if variable.categories is None else variable.categories.index[np.asarray(states, np.intp)]
    )
