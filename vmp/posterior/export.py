"""A fit as ArviZ's groups of labelled draws."""

import warnings
from typing import Any

import numpy as np

from ..errors import DataError, ModelError
from ..graph.evaluate import evaluate
from ..graph.nodes import Variable, sizes
from ..options import generator, require_count
from .beliefs import Draws, entries
from .loo.likelihood import WORK, Likelihood, suited
from .loo.units import observed_names, require_data, units_of
from .marginal import coordinate_labels
from .prediction.query import Query, parents_of, require_room
from .sampling import checked, variables_of

Arrays = dict[str, np.ndarray]
_MOST_ENTRIES = 2**24  # of a group that was not asked for


def _arviz() -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # its notice about the next major version
            import arviz
    except ImportError as error:
        raise ImportError("to_arviz needs ArviZ. Install it with: pip install arviz") from error
    return arviz


def to_arviz(
    fit: Any,
    names: Any = None,
    draws: int = 1000,
    seed: Any = 0,
    *,
    log_likelihood: bool | None = None,
    posterior_predictive: bool | None = None,
) -> Any:
    """Joint draws and the observed data, labelled by plate, for ArviZ's `loo`, plots and summaries.

    Parameters
    ----------
    names : str or Variable, or a list of them, optional
        What the posterior group holds. By default, every latent variable and defined quantity.
    draws : int
    seed : int or numpy.random.Generator
    log_likelihood, posterior_predictive : bool, optional
        Whether to add those groups. By default each is added if it can be made, up to 16 million numbers.
        In the log likelihood, a row's own variables are integrated out, as in `loo`.

    Returns
    -------
    xarray.DataTree or arviz.InferenceData
        The first under ArviZ 1. Arrays are (1, draws, *plates, *value), and a log likelihood has no value's axes.
    """
    require_count("draws", draws)
    names = [*fit, *fit.graph.definitions] if names is None else names if isinstance(names, list | tuple) else [names]
    query, rng = Query(fit.graph, fit), generator(seed)
    variables: list[Any] = [checked(query, getattr(name, "name", name)) for name in names]
    observed = [x for x in fit.graph.variables if isinstance(x.observed, np.ndarray)]
    require_room(draws, variables)
    small = draws * sum(map(entries, observed)) <= _MOST_ENTRIES
    wanted = [option if option is not None or small else False for option in (log_likelihood, posterior_predictive)]
    drawn, logs, replicates = _draws(fit, [x for one in variables for x in variables_of(one)], draws, rng, *wanted)
    posterior = {x.name: np.broadcast_to(evaluate(x, drawn), (draws, *x.full_shape)) for x in variables}

    def dim(plate: Any) -> str:  # ArviZ keeps two names for itself
        return plate.name + "_" * (plate.name in ("chain", "draw"))

    shown = variables + observed
    coords = {dim(plate): plate.shown.values for x in shown + [fit.graph[name] for name in logs] for plate in x.plates}
    dims = {x.name: [dim(plate) for plate in x.plates] for x in shown}
    for x in (x for x in shown if x.columns):
        for axis, labels in enumerate(coordinate_labels(x)):  # under the names that ArviZ would give
            dims[x.name].append(name := f"{x.name}_dim_{len(x.plates) + axis}")
            coords[name] = labels
    groups = {"posterior": _chain(posterior), "posterior_predictive": _chain(replicates)}
    groups["observed_data"] = {x.name: np.array(x.with_gaps) for x in observed}
    exported = _exported(groups, coords, dims, {"inference_library": "vmp", "elbo": fit.elbo})
    if logs:  # its axes are not those of the values
        own = {name: [dim(plate) for plate in fit.graph[name].plates] for name in logs}
        own |= {
            name: [f"{name}_observation"] for name, x in logs.items() if x.shape[1:] != sizes(fit.graph[name].plates)
        }
        exported["log_likelihood"] = _exported({"log_likelihood": _chain(logs)}, coords, own, {})["log_likelihood"]
    return exported


def _chain(arrays: Arrays) -> Arrays:
    return {name: np.array(array[None]) for name, array in arrays.items()}


def _draws(
    fit: Any, variables: list[Variable], n: int, rng: Any, likelihood: bool | None, predictive: bool | None
) -> tuple[Draws, Arrays, Arrays]:
    """Draws of the variables; and at the same draws, log likelihoods and replicates. None means "if it can be done"."""
    query = Query(fit.graph, fit)
    try:
        require_data(fit, "the log likelihood, like the posterior predictive,")
    except (DataError, ModelError):
        if likelihood or predictive:
            raise
        likelihood = predictive = False
    names = observed_names(fit.graph) if likelihood is not False or predictive is not False else []
    if fit.graph.conditions or not names:
        return query.draw(variables, n, rng), *_of_submodels(fit, names, n, rng, likelihood, predictive)
    units = [own for name in names for own in units_of(fit.graph, [name])]
    readers = [Likelihood(query, own) for own in units] if likelihood is not False else []
    readers = readers if likelihood or n * sum(reader.work for reader in readers) <= 10 * WORK else []
    outs = [x for name in names if isinstance(x := fit.graph[name], Variable)] if predictive is not False else []
    needed = [x for reader in readers for x in reader.variables]
    needed += [x for out in outs for x in parents_of(query.densities(out), out)]
    # Replicates read a row's own variables, so they are judged with none integrated out.
    source = suited(query, [Likelihood(query, own, integrates=False) for own in units])
    drawn = query.draw(variables + needed, n, rng)
    given = drawn if source is query else source.draw(needed, n, rng)
    scored = drawn if (source := suited(query, readers)) is query else source.draw(needed, n, rng)
    logs = {reader.units.names[0]: _by_observation(reader, reader(scored, n)) for reader in readers}
    replicates = {}
    for out in outs:
        parents = {x: values for x, values in given.items() if x is not out}
        try:
            replicates[out.name] = query.simulate(out, parents, n, rng, keep_seen=False)
        except ModelError:
            if predictive:
                raise
    return drawn, logs, replicates


def _by_observation(reader: Likelihood, logs: np.ndarray) -> np.ndarray:
    """(n, *plates); or, where there are gaps or counts, (n, observations)."""
    copies = reader.units.copies
    if (copies == 1).all():
        return logs.reshape(len(logs), *sizes(reader.units.plates))
    return logs.repeat(np.rint(copies).astype(np.intp), 1)


def _of_submodels(fit: Any, names: list[str], n: int, rng: Any, *wanted: bool | None) -> tuple[Arrays, Arrays]:
    """For the observations that every state names alike, from each state in its share."""
    shares = zip(fit.mixture.parts, rng.multinomial(n, fit.mixture.weights)) if names else ()
    found = [_draws(part, [], count, rng, *wanted)[1:] for part, count in shares if count]
    logs, replicates = (
        {name: np.concatenate([x[i][name] for x in found]) for name in names if all(name in x[i] for x in found)}
        for i in (0, 1)
    )
    return logs, replicates


def _exported(groups: dict[str, Any], coords: dict[str, Any], dims: dict[str, Any], attrs: dict[str, Any]) -> Any:
    """A `DataTree` under ArviZ 1, and an `InferenceData` under the releases before it, which Python 3.11 gets."""
    arviz, groups = _arviz(), {name: arrays for name, arrays in groups.items() if arrays}
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, coords=coords, dims=dims, posterior_attrs=attrs)
    by_group = {"posterior": attrs} if "posterior" in groups else {}
    return arviz.from_dict(groups, sample_dims=["chain", "draw"], coords=coords, dims=dims, attrs=by_group)
