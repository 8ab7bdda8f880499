"""Models that put each row in one of several groups."""

from typing import Any, Literal

import numpy as np

from ..errors import ModelError, about
from ..factors import Categorical, Dirichlet, Gamma, MultivariateNormal, Normal, StickBreaking, Wishart
from ..graph.data.arrays import require_memory
from ..graph.data.clusters import guessed
from ..graph.data.scaling import signature
from ..graph.data.tables import read, together
from ..graph.factor_graph import FactorGraph
from ..kernels import linalg
from .inputs import distinct, label_table, name_columns, require_size, row_data, states_of, stays_lazy, table
from .priors import Priors, with_priors

Covariance = Literal["full", "diagonal"]


def gaussian_mixture(
    X: Any,
    components: int = 10,
    *,
    covariance: Covariance = "full",
    concentration: float = 1e-3,
    spread: float | None = None,
    priors: Priors = None,
) -> FactorGraph:
    """A mixture of Gaussians.

    Parameters
    ----------
    X : (points, columns) or (points,)
        Observed as `x`, with NaN where missing.
    components
        The most components.
    covariance
        "full" or "diagonal".
    concentration
        Of the weights' Dirichlet prior. A small one empties the components that the data does not need.
    spread
        A weak guess at a component's sd, as a fraction of the whole data's. By default the guess is a whole
        covariance, which is read from near neighbours.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With `weights` (components,), each component's `mean` and `precision`, and each point's component `z`.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 2)) + 10 * (np.arange(200) % 2)[:, None]
    >>> fit = vmp.infer(vmp.models.gaussian_mixture(X, 4))
    >>> np.sort(fit["weights"].mean).round(2).tolist()
    [0.0, 0.0, 0.5, 0.5]
    """
    require_size("components", components)
    return with_priors(
        _mixture(X, components, Dirichlet(np.full(components, concentration)), covariance, spread), priors
    )


def dirichlet_process_mixture(
    X: Any,
    components: int = 20,
    *,
    covariance: Covariance = "full",
    concentration: float = 1.0,
    spread: float | None = None,
    priors: Priors = None,
) -> FactorGraph:
    """A mixture of Gaussians with the stick-breaking weights of a Dirichlet process (Blei and Jordan, 2006).

    Parameters
    ----------
    X : (points, columns) or (points,)
        Observed as `x`, with NaN where missing.
    components
        Where the process is truncated.
    covariance
        "full" or "diagonal".
    concentration
        Of the process. A larger one expects more components.
    spread
        A weak guess at a component's sd, as a fraction of the whole data's. By default the guess is a whole
        covariance, which is read from near neighbours.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With the variables of `gaussian_mixture`.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 2)) + 10 * (np.arange(200) % 2)[:, None]
    >>> fit = vmp.infer(vmp.models.dirichlet_process_mixture(X, 5))
    >>> len(set(fit["z"].probs.argmax(1)))
    2
    """
    require_size("components", components)
    return with_priors(_mixture(X, components, StickBreaking(concentration, components), covariance, spread), priors)


@stays_lazy("point", X="x")
def _mixture(X: Any, components: int, weights_prior: Any, covariance: Covariance, spread: float | None) -> FactorGraph:
    with about("X"):
        given = read(X)
    X = table("X", given.as_column() if given.ndim == 1 else given, ("point", "column"))
    g = FactorGraph()
    component, point = g.plate("component", components), g.plate("point", X.elements(0))
    weights = g.add("weights", weights_prior)
    emission = gaussian_components(g, component, X.all_rows, covariance, spread)
    z = g.add("z", Categorical(weights), plates=point)
    x = g.add("x", emission(z), plates=point, observed=X)
    if given.ndim == 1:
        x.dims = given.dims or (None,)  # so new data may be a plain series too
    name_columns(x, g["mean"], g["precision"])
    return g


def gaussian_components(
    g: FactorGraph, component: Any, values: np.ndarray, covariance: Covariance, spread: float | None = None
) -> Any:
    """Adds a joint `mean` and `precision` on a plate. Returns a function from a choice of one to its Gaussian."""
    if covariance not in ("full", "diagonal"):
        raise ModelError(f'covariance is "full" or "diagonal", and {covariance!r} is neither.')
    if full := covariance == "full":
        what = f'a full covariance of {values.shape[1]:,} columns, unlike a "diagonal" one,'
        require_memory(8 * len(component) * values.shape[1] ** 2, what)
    if spread is not None and not spread > 0:
        raise ModelError(f"spread must be positive, and is {spread!r}.")
    guess = guessed(values, len(component), full, spread)
    gaussian: Any = MultivariateNormal if full else Normal
    prior = Wishart(values.shape[1], linalg.invert(guess.scatter)[0]) if full else Gamma(1.0, rate=guess.scatter / 2)
    precision = g.add("precision", prior, plates=component)
    mean = g.add("mean", gaussian(guess.centre, precision=guess.strength * precision), plates=component)
    g.joint(mean, precision)
    ports = {"precision": "scale" if full else "rate", "mean": "mean"}
    priors = {name: [port, signature(g[f"p({name})"].factor.arguments[port])] for name, port in ports.items()}
    g.scaled = {"response": None, "covariates": "x", "spread": None, "logged": False, "priors": priors}
    g.scaled |= {"guess": list(guess), "share": spread}  # so that a stream can guess again from its later rows
    return lambda z: gaussian(mean[z], precision=precision[z])


@stays_lazy("respondent", answers="answer", labels=["answers"])
def latent_class(
    answers: Any, classes: int = 2, *, categories: Any = None, concentration: float = 1.0, priors: Priors = None
) -> FactorGraph:
    """Classes of respondents, within which the answers are independent.

    Parameters
    ----------
    answers : (respondents, questions)
        Labels of any type, with None where missing. Observed as `answer`; new data gives labels too.
    classes
        Their number.
    categories : sequence, optional
        All the answers, if `answers` lacks some, as the first batch of a stream may. Every question then offers each.
    concentration
        Of the weights' Dirichlet prior.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With the classes' `weights`, each respondent's class `z`, and `profile` (classes, questions, categories),
        the chance of each answer. The plate `category` lists the distinct answers, sorted.

    Examples
    --------
    >>> g = vmp.models.latent_class([["yes", "yes"], ["no", None], ["no", "no"]], classes=2)
    >>> g["category"].labels.tolist()
    ['no', 'yes']
    """
    require_size("classes", classes)
    answers = label_table("answers", answers, ("respondent", "question"))
    rows, columns = answers.elements(0), answers.elements(1)
    g = FactorGraph()
    group, respondent, question = g.plate("class", classes), g.plate("respondent", rows), g.plate("question", columns)
    category = g.plate("category", states_of("answers", answers, categories=categories))
    states = category.states(answers)

    # Questions may offer different answers: one that a question never got has next to no prior weight there.
    offered = np.array([np.isin(np.arange(len(category)), column) for column in states.T])
    pseudo_counts = g.data("pseudo_counts", np.where(offered | (categories is not None), 1.0, 1e-3), plates=question)

    weights = g.add("weights", Dirichlet(np.full(classes, concentration)))
    profile = g.add("profile", Dirichlet(pseudo_counts), plates=(group, question))
    z = g.add("z", Categorical(weights), plates=respondent)
    answer = g.add("answer", Categorical(profile[z]), plates=(respondent, question), observed=answers.holding(states))
    answer.categories = category
    return with_priors(g, priors)


@stays_lazy("rating", "item", "rater", "label", labels=["item", "rater", "label"])
def dawid_skene(item: Any, rater: Any, label: Any, *, classes: Any = None, priors: Priors = None) -> FactorGraph:
    """The true classes of items, from raters who each err in their own way (Dawid and Skene, 1979).

    Parameters
    ----------
    item, rater : (ratings,)
        Labels of any type.
    label : (ratings,)
        The class that the rater gave the item. The plate `classes` lists them, sorted; new data gives labels too.
    classes : sequence, optional
        All the labels, if `label` lacks some, as the first batch of a stream may.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With each item's `truth`, the classes' `prevalence`, and `confusion` (raters, true class, label given).

    Examples
    --------
    >>> g = vmp.models.dawid_skene(list("aaabbb"), [1, 2, 3] * 2, ["cat", "cat", "dog", "dog", "dog", "dog"])
    >>> g["classes"].labels[vmp.infer(g)["truth"].probs.argmax(1)].tolist()
    ['cat', 'dog']
    """
    rows, given = together({"item": item, "rater": rater, "label": label})
    item, rater, label = (given.get(name) for name in ("item", "rater", "label"))
    g = FactorGraph()
    items, raters = g.plate("items", distinct(item)), g.plate("raters", distinct(rater))
    classes, rating = g.plate("classes", states_of("label", label, classes=classes)), g.plate("rating", rows)
    which, who = row_data(g, "item", item, "rating"), row_data(g, "rater", rater, "rating")

    # Raters are expected to beat chance, which ties each class to its own label.
    pseudo_counts = g.data("pseudo_counts", 2 / len(classes) + 2 * np.eye(len(classes)), plates=classes, setting=True)

    prevalence = g.add("prevalence", Dirichlet(np.ones(len(classes))))
    confusion = g.add("confusion", Dirichlet(pseudo_counts), plates=(raters, classes))
    truth = g.add("truth", Categorical(prevalence), plates=items)
    seen = g.add("label", Categorical(confusion[who, truth[which]]), plates=rating, observed=classes.states(label))
    seen.categories = truth.categories = classes
    return with_priors(g, priors)
