"""One variable's posterior, as users read it."""

import math
import numbers
import pickle
from collections.abc import Callable
from functools import wraps
from operator import call, methodcaller
from typing import Any, TypeVar, cast

import numpy as np

from ..errors import DataError, ModelError, about
from ..families import Gamma, Gaussian
from ..families.base import Summary
from ..families.categorical import Discrete
from ..families.widened import PROPORTIONS
from ..graph.data.arrays import as_numbers, require_memory
from ..graph.data.labels import Labels, listed
from ..graph.data.matching import on_plate
from ..graph.data.tables import Table, read
from ..graph.nodes import Variable, sizes
from ..graph.plates import Plate
from ..options import generator, require_count

_Method = TypeVar("_Method", bound=Callable[..., "Marginal"])


class _GaussianParams(dict[str, Any]):
    """Holds the precision, so that it unpacks into a factor, and answers to the other names for a spread too."""

    def __init__(self, params: dict[str, Any], marginal: "Marginal") -> None:
        super().__init__(params)
        self._marginal = marginal

    def __missing__(self, name: str) -> Any:
        if name not in ("sd", "variance", "cov"):
            raise KeyError(name)
        return getattr(self._marginal, "var" if name == "variance" else name)


def require_level(level: float) -> None:
    if not (isinstance(level, numbers.Real) and 0 < level < 1):
        raise ModelError(f"level is a probability between 0 and 1, such as 0.95, and {level!r} is not.")


def _is_matrix(variable: Any) -> bool:
    is_defined = bool(variable.children) and variable.shape == (len(variable.columns),) * 2
    return is_defined or variable.family.support.ndim == 2


def coordinate_labels(variable: Variable) -> list[np.ndarray]:
    """Along each axis of a value, positions; or its `columns` along the first, or along both of a matrix.

    Those of an observed table lie along its last axis.
    """
    labels = [np.arange(size) for size in variable.shape]
    if variable.columns and labels:
        for axis in (0, 1) if _is_matrix(variable) else (0 if variable.observed is None else -1,):
            labels[axis] = Labels.of(variable.columns).values
    return labels


def _own(array: Any) -> Any:
    """A copy that the user may change, or a scalar."""
    return np.array(array, order="C")[()]


def answer(method: _Method) -> _Method:
    """For a method of a fit that gives a `Marginal`, which then knows how to ask for itself again."""

    @wraps(method)
    def asking(fit: Any, *arguments: Any, **options: Any) -> Marginal:
        marginal = method(fit, *arguments, **options)
        marginal._question = methodcaller(method.__name__, *arguments, **options), fit
        return marginal

    return cast(_Method, asking)


class Marginal:
    """A distribution for each plate element, as `fit[name]` and `fit.predict` give. Arrays are the caller's to keep.

    Attributes
    ----------
    name : str
    plates : tuple of Plate
    family : Family
        That of the variable.
    shape : tuple of int
        (*plates, *value), which is the shape of `mean` and `sd`.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)), sd=1), observed=3.0)
    >>> np.round(vmp.infer(g)["mean"].interval(0.95), 2)
    array([0.11, 2.89])
    """

    _question: Any = None  # how a fit was asked for it, and that fit

    def __init__(self, name: str, plates: tuple[Plate, ...], distribution: Summary, labelled: Any = None) -> None:
        """`labelled` is the model's variable, which may have names for its states or its coordinates."""
        self.name, self.plates, self.family, self._labelled = name, plates, distribution.family, labelled
        self.distribution: Any = distribution.expanded(sizes(plates))
        self.shape = sizes(plates) + self.family.shape

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_question"}

    def __reduce_ex__(self, protocol: Any) -> Any:
        """One that draws through a fit's compiled code is pickled as that fit and the question."""
        try:
            pickle.dumps(self.__getstate__(), 5, buffer_callback=lambda _: None)
        except (pickle.PicklingError, AttributeError, TypeError):
            if question := self._question:
                if not np.allclose(call(*question).mean, self.mean, rtol=1e-9, atol=0, equal_nan=True):
                    raise pickle.PicklingError(
                        f"the answer for {self.name!r} cannot be made again. Leave its new data as it was, and give "
                        "a number as the seed."
                    ) from None
                return call, question
        return super().__reduce_ex__(protocol)

    @property
    def labels(self) -> dict[str, np.ndarray]:
        """Each plate's labels, by the plate's name."""
        return {plate.name: plate.shown.values for plate in self.plates}

    @property
    def mean(self) -> Any:
        """Each entry's mean, (*plates, *value)."""
        return _own(np.broadcast_to(self.distribution.mean, self.shape))

    @property
    def var(self) -> Any:
        """Each entry's variance, (*plates, *value)."""
        return _own(np.broadcast_to(self.distribution.var, self.shape))

    @property
    def sd(self) -> Any:
        """Each entry's standard deviation, (*plates, *value)."""
        return np.sqrt(self.var)

    @property
    def uncorrected(self) -> "Marginal":
        """q's own marginal, before any correction by linear response."""
        return self

    def _optional(self, name: str) -> Any:
        if (value := getattr(self.distribution, name, None)) is None:
            raise AttributeError(f"{self.name!r} is a {type(self.family).__name__} variable, which has no {name}.")
        return _own(np.broadcast_to(value, sizes(self.plates) + np.shape(value)[len(self.plates) :]))

    @property
    def cov(self) -> Any:
        """The covariance within each element, (*plates, *value, *value)."""
        return self._optional("cov")

    @property
    def probs(self) -> Any:
        """Of a discrete variable: each state's probability, (*plates, *value, states)."""
        return self._optional("probs")

    @property
    def states(self) -> list[Any]:
        """Of a discrete variable: the states' names, or else their numbers, in the order of `probs`."""
        categories = getattr(self._labelled, "categories", None)
        return list(range(self.probs.shape[-1])) if categories is None else categories.index.tolist()

    @property
    def pairwise(self) -> Any:
        """Of a chain, for each step and the one before: their states' joint probabilities, or their covariance."""
        return self._optional("pairwise")

    @property
    def most_probable_path(self) -> Any:
        """Of a chain: the path, (*plates, *value), that is likeliest as a whole."""
        return self._optional("most_probable_path")

    @property
    def params(self) -> dict[str, Any]:
        """The parameters, keyed by the distribution's argument names, each with the plates first.

        A corrected Dirichlet or Wishart has q's own, since no member of its family has the corrected sds.
        """
        params = {name: _own(value) for name, value in self.distribution.params.items()}
        return _GaussianParams(params, self) if isinstance(self.family, Gaussian) else params

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and upper ends of each coordinate's central interval.

        Parameters
        ----------
        level : float
            Its probability.

        Returns
        -------
        lower, upper : ndarray, shape (*plates, *value)
        """
        require_level(level)
        lower, upper = self.distribution.interval(level)
        at_end = (upper < 1e-290) | isinstance(self.family, PROPORTIONS)  # and not at a censored variable's bound
        if isinstance(self.family, Gamma | PROPORTIONS) and np.any(closed := (lower >= upper) & at_end):
            mean = self.distribution.mean  # with a tiny shape parameter, both quantiles round to an end of the support
            lower, upper = np.where(closed, np.fmin(lower, mean), lower), np.where(closed, np.fmax(upper, mean), upper)
        return _own(np.broadcast_to(lower, self.shape)), _own(np.broadcast_to(upper, self.shape))

    def sample(self, n: int = 1, seed: Any = None) -> np.ndarray:
        """Draws of this variable alone. `Fit.sample` draws several jointly.

        Parameters
        ----------
        n : int
        seed : int or numpy.random.Generator, optional

        Returns
        -------
        ndarray, shape (n, *plates, *value)
        """
        require_count("n", n, 0)
        require_memory(2 * n * math.prod(self.shape), f"a sample of {n:,}")
        return self.distribution.draw(generator(seed), (n, *self.shape))

    def log_density(self, values: Any) -> Any:
        """The log density or probability of some values.

        Parameters
        ----------
        values : array_like, shape (..., *plates, *value)
            A plate may have length 1, for one value at all its elements. An entry that is NaN is integrated out.

        Returns
        -------
        ndarray, shape (..., *plates)
        """
        with about(self.name):
            values = as_numbers(self._matched(values))
            whole_values = values.shape[values.ndim - len(self.family.shape) :] == self.family.shape
            if not whole_values or any(x not in (1, y) for x, y in zip(values.shape[::-1], self.shape[::-1])):
                raise DataError(f"the values have shape {values.shape}, which must end with {self.shape}.")
            lead = values.shape[: max(values.ndim - len(self.shape), 0)]
            logs = self.distribution.log_density_of_seen(np.broadcast_to(values, lead + self.shape))
        return _own(np.broadcast_to(logs, lead + sizes(self.plates)))

    def _matched(self, values: Any) -> Table:
        """A table of one value for each element, in the order of the plates and of the variable's columns."""
        table, columns = read(values), getattr(self._labelled, "columns", ())
        if getattr(self._labelled, "categories", None) is not None:
            table = self._labelled.by_position(table)
        if not table.axes or table.ndim != len(self.shape):
            return table
        for axis, plate in enumerate(self.plates):
            table = table if table.shape[axis] == 1 else on_plate(table, axis, plate)
        if columns and len(self.family.shape) == 1:
            table = table.matched(table.ndim - 1, Labels.of(columns), "the model's table", some=True)
        return table.holding(table.values) if isinstance(self.family, Discrete) else table

    def to_scipy(self) -> Any:
        """A frozen SciPy distribution; an array of them over the plates, where SciPy's takes no batch."""
        return self.distribution.to_scipy()

    def to_pandas(self, quantity: str = "mean") -> Any:
        """One quantity, indexed by the plates' labels.

        Parameters
        ----------
        quantity : {"mean", "sd", "var", "probs"}

        Returns
        -------
        pandas.Series or pandas.DataFrame
            A DataFrame has a column for each coordinate or state.
        """
        import pandas as pd

        values = np.asarray(getattr(self, quantity))
        levels = [plate.shown.to_pandas(plate.name) for plate in self.plates]

        def product(levels: list[Any]) -> Any:
            return pd.MultiIndex.from_product([x.to_flat_index() for x in levels]) if len(levels) > 1 else levels[0]

        index, own, columns = product(levels or [pd.Index([self.name])]), values.shape[len(self.plates) :], None
        if not own:
            return pd.Series(values.ravel(), index, name=self.name)
        if quantity == "probs" and getattr(self._labelled, "categories", None) is not None:
            columns = self._labelled.categories.index
        elif getattr(self._labelled, "columns", ()) and own == self.family.shape:
            columns = product([Labels(labels).to_pandas() for labels in coordinate_labels(self._labelled)])
        return pd.DataFrame(values.reshape(len(index), math.prod(own)), index, columns)

    def _title(self) -> str:
        return f"q({self.name}): {type(self.family).__name__}"

    def __repr__(self) -> str:
        on = f" on {', '.join(plate.name for plate in self.plates)}" if self.plates else ""
        shown = {"probs": self.probs} if hasattr(self.distribution, "probs") else {"mean": self.mean, "sd": self.sd}
        lines = (
            f"  {name:5} " + np.array2string(np.asarray(value), precision=4, threshold=40, prefix=" " * 8)
            for name, value in shown.items()
        )
        if (categories := getattr(self._labelled, "categories", None)) is not None:
            on += f", over the states {listed(categories.index, 12)}"
        return "\n".join([f"{self._title()}{on}", *lines])
