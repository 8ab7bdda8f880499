"""The linear predictor of every regression: fixed effects, group effects and smooths, with their default priors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from .. import families
from ..errors import DataError, ModelError
from ..factors import Exponential, MultivariateNormal, Normal
from ..graph.data.scaling import FAR, Units, rarity, units
from ..graph.data.tables import Table, by_column, together
from ..graph.design.columns import Coded, coded
from ..graph.factor_graph import FactorGraph
from .inputs import name_columns, row_data
from .priors import Priors, add_covariance, add_spread

_WILD = 10.0  # times the sd of all but the outer hundredths


def on_rows(tables: dict[str, Any], groups: Any, slopes: Any) -> tuple[FactorGraph, dict[str, Table], Any, Any]:
    """A graph with the plate "row"; and the tables, groups and slopes by name, with their rows in its order."""
    groups, slopes = (by_column({} if x is None else x) for x in (groups, slopes))
    if groups is None or slopes is None or not set(slopes) <= set(groups):
        raise ModelError("groups is a dict from a name to each row's label, and slopes a dict with some of its names.")
    if taken := [name for name in groups if name in tables]:
        raise ModelError(f"a grouping cannot be called {taken[0]!r}, which names other data. Rename it.")
    rows, given = together(tables | groups | {f"{name}_covariates": x for name, x in slopes.items()})
    g = FactorGraph()
    g.plate("row", len(given["y"]) if isinstance(rows, int) else rows)
    return g, given, {x: given.get(x) for x in groups}, {x: given.get(f"{x}_covariates") for x in slopes}


class Predictor:
    """A sum of `parts` on the plate "row", which grows by a kind of term at a time. `effects` are its Gaussians."""

    def __init__(self, g: FactorGraph, priors: Priors) -> None:
        self.g, self.priors, self.parts, self.effects = g, priors, list[Any](), list[Any]()
        self.average: Any = 0.0  # of the covariates' share, over the rows

    @property
    def value(self) -> Any:
        return sum(self.parts[1:], self.parts[0]) if self.parts else 0.0

    def add_covariates(self, X: Any, centre: Any, reach: Any) -> np.ndarray | None:
        """An intercept, and `weights` with a prior sd of `reach` for each sd of a covariate. Returns the covariates."""
        if X is None:
            self.add_fixed("intercept", centre, reach)
            return None
        features, inputs = within_reach(data := covariates(self.g, "X", X))
        unit = inputs.scale * rarity(columns_of(data), inputs)
        prior = Normal(0, sd=(reach / unit).reshape(data.shape))
        self.add_fixed("intercept" if features is data else "level", centre, reach, features, inputs.centre, prior)
        name_columns(data, self.g["weights"])
        return columns_of(data)

    def add_fixed(
        self,
        intercept: str | None,
        centre: Any,
        reach: Any,
        features: Any = None,
        means: Any = None,
        prior: Any = None,
        name: str = "weights",
    ) -> None:
        """The intercept's prior is on the value at the average row, so that the covariates' origins do not matter."""
        own = [self.g.variable(intercept, families.Gaussian())] if intercept else []
        self.parts += own
        self.effects += own
        if features is not None:
            weights = self.g.add(name, prior)
            self.average = means @ weights if features.shape else means[0] * weights
            self.parts.append(features @ weights if features.shape else features * weights)
            self.effects.append(weights)
        if own:
            self.g.factor(f"p({intercept})", Normal(centre - self.average, sd=reach), out=own[0])

    def add_groups(self, groups: Mapping[str, Any], slopes: Mapping[str, Any], scale: Any) -> None:
        """An intercept for each grouping's levels, and correlated `slopes` for some."""
        for name, labels in groups.items():
            who = add_levels(self.g, f"{name}_levels", name, labels)
            data = covariates(self.g, f"{name}_covariates", slopes[name]) if name in slopes else None
            self.add_group(name, who, scale, data)

    def add_group(
        self, name: str, who: Any, scale: Any, data: Any = None, intercept: bool = True, correlated: bool = True
    ) -> None:
        """`name_effect` on the plate `name_levels`, of sd about `scale` for each sd of the covariates `data`."""
        g, levels, sd, precision = self.g, f"{name}_levels", f"{name}_sd", f"{name}_precision"
        if data is None:
            spread = add_spread(g, self.priors, sd, precision, Exponential(1 / scale))
            self.effects.append(g.add(f"{name}_effect", Normal(0, **spread), plates=levels))
            self.parts.append(self.effects[-1][who])
            return
        design, inputs = within_reach(data) if intercept else (data, units(columns_of(data)))
        slopes = data.columns or (tuple(f"slope{k}" for k in range(data.shape[0])) if data.shape else ("slope",))
        names = ("intercept", *slopes) if intercept else data.columns
        matrix = scale * (_from_standard_units(inputs) if intercept else np.diag(1 / np.hypot(*inputs)))
        if intercept:
            basis = np.eye(len(matrix))
            design = basis[0] + (design @ basis[1:] if design.shape else design * basis[1])
        if correlated and design.shape:
            prior: Any = MultivariateNormal(0, **add_covariance(g, self.priors, name, matrix, names))
        else:
            rates = 1 / np.linalg.norm(matrix, axis=1).reshape(design.shape)
            prior = Normal(0, **add_spread(g, self.priors, sd, precision, Exponential(rates), columns=names))
        self.effects.append(effect := g.add(f"{name}_effect", prior, plates=levels))
        effect.columns = names
        self.parts.append(design @ effect[who] if design.shape else design * effect[who])

    def add_smooth(self, name: str, basis: Any, scale: Any, who: Any = None) -> None:
        """`name_effect` for a penalised basis, and its `name_sd`. With `who`, each level has its own of both."""
        plates = () if who is None else f"{name}_levels"
        spread = add_spread(self.g, self.priors, f"{name}_sd", f"{name}_precision", Exponential(1 / scale), plates)
        self.effects.append(effect := self.g.add(f"{name}_effect", Normal(np.zeros(basis.shape), **spread), plates))
        self.parts.append(basis @ (effect if who is None else effect[who]))


def add_levels(g: FactorGraph, plate: str, name: str, labels: Any) -> Any:
    """Adds a plate of the labels that occur, and returns the data `name`, which looks each row's up."""
    column = labels if isinstance(labels, Coded) else coded(np.asarray(labels).ravel())
    levels, who = g.plate(plate, column.levels), row_data(g, name, column.labels if column is labels else labels)
    who.locate(levels, column.codes.reshape(who.values.shape))
    return who


def add_intercept(g: FactorGraph, data: Any, shape: tuple[int, ...] = ()) -> tuple[Any, Units, Any]:
    """Adds `intercept`, or `level` if the covariates must be centred. Returns them, their units, and that variable."""
    features, inputs = within_reach(data)
    return features, inputs, g.variable("intercept" if features is data else "level", families.Gaussian(shape))


def steady_units(columns: Any) -> Units:
    """As `units`, for covariates (rows, columns); but those of the bulk, where a few wild values inflate the sd."""
    centre, scale = units(columns, unvaried=0.0)
    # A constant column is an intercept of that size. In units of 1, its coefficient would swamp the real one.
    usual = Units(centre, np.where(scale > 0, scale, np.where(centre != 0, np.abs(centre), 1.0)))
    if type(columns) is not np.ndarray or len(columns) < 20:
        return usual
    sample = np.sort(columns[:: 1 + len(columns) // 1000], 0)
    bulk = sample[1 + len(sample) // 100 : -1 - len(sample) // 100]
    centre, scale = bulk.mean(0), bulk.std(0)
    wild = (usual.scale > _WILD * scale) & (bulk[0] < bulk[-1])
    return Units(np.where(wild, centre, usual.centre), np.where(wild, scale, usual.scale))


def within_reach(data: Any) -> tuple[Any, Units]:
    """Covariates and their units; centred if any lies far from zero."""
    inputs = steady_units(columns_of(data))
    if (np.abs(inputs.centre) <= FAR * inputs.scale).all():
        return data, inputs
    return data - inputs.centre.reshape(data.shape), Units(0 * inputs.centre, inputs.scale)


def covariates(g: FactorGraph, name: str, values: Any) -> Any:
    data = row_data(g, name, values)
    if len(data.shape) > 1 or 0 in data.shape:
        raise DataError(f"{name!r} has shape {data.values.shape}, and needs (rows,) or (rows, one column or more).")
    return data


def columns_of(data: Any) -> Any:
    """(rows, columns), sparse if the data is."""
    if data.is_sparse or sparse.issparse(data.values):
        return data.matrix
    return data.numbers if data.shape else data.numbers[:, None]


def _from_standard_units(data: Units) -> np.ndarray:
    """(D, D): maps an effect at the average row, and slopes for each sd of a covariate, to an intercept and slopes."""
    matrix = np.diag(np.append(1.0, 1 / data.scale))
    matrix[0, 1:] = -data.centre / data.scale
    return matrix
