"""Models that put each row in one of several groups."""

from typing import Any, Literal

import numpy as np

from ..errors import ModelError
from ..factors import Categorical, Dirichlet, Gamma, MultivariateNormal, Normal, StickBreaking, Wishart
from ..graph.arrays import require_memory
from ..graph.factor_graph import FactorGraph
from ..graph.tables import together
from .inputs import categories, distinct, label_table, name_columns, require_size, row_data, table
from .scaling import cluster_spread, units

Covariance = Literal["full", "diagonal"]


def gaussian_mixture(
    X: Any,
    components: int = 10,
    *,
    covariance: Covariance = "full",
    concentration: float = 1e-3,
    spread: float | None = None,
) -> FactorGraph:
    """A mixture of Gaussians for `X` (points, columns), observed as `x`.

    The variables are `weights`, each component's `mean` and `precision`, and each point's component `z`.
    A small `concentration` empties the components that the data does not need. `spread` is a weak
    guess at a component's sd, as a fraction of the whole data's; by default it is read from near neighbours.
    """
    require_size("components", components)
    return _mixture(X, components, Dirichlet(np.full(components, concentration)), covariance, spread)


def dirichlet_process_mixture(
    X: Any,
    components: int = 20,
    *,
    covariance: Covariance = "full",
    concentration: float = 1.0,
    spread: float | None = None,
) -> FactorGraph:
    """As `gaussian_mixture`, with the weights of a Dirichlet process truncated at `components`."""
    require_size("components", components)
    return _mixture(X, components, StickBreaking(concentration, components), covariance, spread)


def _mixture(X: Any, components: int, weights_prior: Any, covariance: Covariance, spread: float | None) -> FactorGraph:
    X = table("X", X, ("point", "column"))
    g = FactorGraph()
    component, point = g.plate("component", components), g.plate("point", X.elements(0))
    weights = g.add("weights", weights_prior)
    emission = gaussian_components(g, component, X.values, covariance, spread)
    z = g.add("z", Categorical(weights), plates=point)
    x = g.add("x", emission(z), plates=point, observed=X)
    name_columns(x, g["mean"], g["precision"])
    return g


def gaussian_components(
    g: FactorGraph, component: Any, values: np.ndarray, covariance: Covariance, spread: float | None = None
) -> Any:
    """Adds a joint `mean` and `precision` on a plate. Returns a function from a choice of one to its Gaussian."""
    if covariance == "full":
        what = f'a full covariance of {values.shape[1]:,} columns, unlike a "diagonal" one,'
        require_memory(8 * len(component) * values.shape[1] ** 2, what)
    data, size = units(values), values.shape[1]
    spread = cluster_spread(values, data, len(component)) if spread is None else spread
    if not spread > 0:
        raise ModelError(f"spread must be positive, and is {spread!r}.")
    variance = (spread * data.scale) ** 2
    gaussian: Any
    if covariance == "full":
        gaussian = MultivariateNormal
        precision = g.add("precision", Wishart(size, np.diag(2 / (size * variance))), plates=component)
    elif covariance == "diagonal":
        gaussian = Normal
        precision = g.add("precision", Gamma(1.0, rate=variance / 2), plates=component)
    else:
        raise ModelError(f'covariance is "full" or "diagonal", and {covariance!r} is neither.')
    mean = g.add("mean", gaussian(data.centre, precision=spread**2 * precision), plates=component)
    g.joint(mean, precision)
    return lambda z: gaussian(mean[z], precision=precision[z])


def latent_class(answers: Any, classes: int = 2, *, concentration: float = 1.0) -> FactorGraph:
    """Classes of respondents, from a table (respondents, questions) of categorical answers of any type.

    The variables are the classes' `weights`, each respondent's class `z`, and `profile`
    (class, question, category), the chance of each answer. The categories are `g["category"].labels`, the sorted
    distinct answers, and new data gives `answer` in those labels.
    """
    require_size("classes", classes)
    answers = label_table("answers", answers, ("respondent", "question"))
    rows, columns = answers.elements(0), answers.elements(1)
    g = FactorGraph()
    group, respondent, question = g.plate("class", classes), g.plate("respondent", rows), g.plate("question", columns)
    category = g.plate("category", categories("answers", answers))
    states = category.states(answers)

    # Questions may offer different answers: one that a question never got has next to no prior weight there.
    offered = np.array([np.isin(np.arange(len(category)), column) for column in states.T])
    pseudo_counts = g.data("pseudo_counts", np.where(offered, 1.0, 1e-3), plates=question)

    weights = g.add("weights", Dirichlet(np.full(classes, concentration)))
    profile = g.add("profile", Dirichlet(pseudo_counts), plates=(group, question))
    z = g.add("z", Categorical(weights), plates=respondent)
    answer = g.add("answer", Categorical(profile[z]), plates=(respondent, question), observed=answers.holding(states))
    answer.categories = category
    return g


def dawid_skene(item: Any, rater: Any, label: Any) -> FactorGraph:
    """The true classes of items, from the `label` that each `rater` gave each `item`: three equal-length lists.

    The variables are each item's `truth`, the classes' `prevalence`, and `confusion`
    (rater, true class, label given). States are positions in `g["classes"].labels`, the sorted labels;
    new data gives the labels themselves.
    """
    rows, given = together({"item": item, "rater": rater, "label": label})
    item, rater, label = (given.get(name) for name in ("item", "rater", "label"))
    g = FactorGraph()
    items, raters = g.plate("items", distinct(item)), g.plate("raters", distinct(rater))
    classes, rating = g.plate("classes", categories("label", label)), g.plate("rating", rows)
    which, who = row_data(g, "item", item, "rating"), row_data(g, "rater", rater, "rating")

    # Raters are expected to beat chance, which ties each class to its own label.
    pseudo_counts = g.data("pseudo_counts", 2 / len(classes) + 2 * np.eye(len(classes)), plates=classes, setting=True)

    prevalence = g.add("prevalence", Dirichlet(np.ones(len(classes))))
    confusion = g.add("confusion", Dirichlet(pseudo_counts), plates=(raters, classes))
    truth = g.add("truth", Categorical(prevalence), plates=items)
    seen = g.add("label", Categorical(confusion[who, truth[which]]), plates=rating, observed=classes.states(label))
    seen.categories = truth.categories = classes
    return g
