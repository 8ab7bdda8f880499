from copy import copy
from typing import Any, Self

import numpy as np
from scipy import sparse

from .. import families
from ..errors import DataError, ModelError
from ..families.base import Summary
from ..families.correlated import CorrelatedGaussian
from ..graph.data.arrays import as_numbers
from ..graph.expressions import Expression, Indexed
from ..graph.factor import IMPROPER, Distribution
from ..graph.functions import log, plate_sum
from ..graph.nodes import Data, Variable
from ..graph.plates import Plate
from ..graph.port import exactly_one
from ..graph.traits import Arguments
from ..kernels.precision.intrinsic import Field
from ..kernels.precision.subspaces import Subspace
from ..kernels.special import LOG_2PI
from .ports import RATE, SPREAD


class _Positions(Data):
    def codes(self, target: Plate | int) -> np.ndarray:
        return self.values


def symmetric(name: str, matrix: Any) -> Any:
    """As a sparse array of float64, with no stored zeros."""
    if hasattr(matrix, "columns"):
        raise ModelError(f"{name} is a table, whose names would be ignored. Put it in the plate's order, as an array.")
    matrix = matrix if sparse.issparse(matrix) else as_numbers(matrix)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        raise ModelError(f"{name} must be a square matrix, and has shape {matrix.shape}.")
    matrix = sparse.csr_array(matrix, dtype=np.float64)
    if not np.isfinite(matrix.data).all() or abs(matrix - matrix.T).max() > 1e-6 * abs(matrix).max():
        raise ModelError(f"{name} must be symmetric and finite.")
    return 0.5 * (matrix + matrix.T)


class GaussianField(Distribution):
    """A Gaussian Markov random field along the variable's last plate, with the precision `structure / sd**2`.

    The structure may be singular: the density has its rank and its generalised determinant. Any other plates hold
    independent fields. Read it by a look-up, as `field[where]`.

    Parameters
    ----------
    structure : sparse matrix or array_like, shape (elements, elements)
        Known, symmetric and positive semidefinite, in the order of the plate.
    sd, precision : float or Expression
        Give exactly one: known values, positive variables, and their products and powers.
    constrain : {"sum", "all", None}
        Which directions of the null space are held at exactly zero: the sum over each connected block, if its level is
        free; all of them; or none. The prior is flat along the others.
    scale : bool
        Whether to rescale each connected block, so that `sd` is the geometric mean of its marginal sds.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> side = g.plate("side", 2)
    >>> field = g.add("field", vmp.GaussianField([[1, -1], [-1, 1]], sd=1), side)
    >>> _ = g.add("y", vmp.Normal(field, sd=1), side, observed=[4.0, 1.0])
    >>> vmp.infer(g)["field"].mean.round(3)
    array([ 0.5, -0.5])
    """

    ports = {"sd": SPREAD, "precision": RATE}
    family = families.Gaussian()
    ties_elements = True
    _field: Field

    def __init__(
        self, structure: Any, *, sd: Any = None, precision: Any = None, constrain: Any = "sum", scale: bool = False
    ) -> None:
        self._configure(sd, precision, constrain, scale)
        self.structure = symmetric("structure", structure)
        self._set(self.structure)

    def _configure(self, sd: Any, precision: Any, constrain: Any, scale: Any) -> None:
        super().__init__(**exactly_one(self, sd=sd, precision=precision))
        if not (constrain is None or (isinstance(constrain, str) and constrain in ("sum", "all"))):
            raise ModelError(f'constrain is "sum", "all" or None, and {constrain!r} is not.')
        if not isinstance(scale, bool | np.bool_):
            raise ModelError(f"scale is True or False, and {scale!r} is not. The field's size is its sd.")
        self.constrain, self.scale = constrain, bool(scale)

    def _set(self, matrix: Any, free: np.ndarray | None = None) -> None:
        try:
            self._field = Field(matrix, free, self.constrain, self.scale)
        except np.linalg.LinAlgError:
            raise ModelError(
                "its structure must be positive semidefinite, with a rank that float64 can tell, and with no more than "
                "8 free directions in a large connected block. Correct it, or use fewer elements."
            ) from None

    def _lay_along(self, plate: Plate) -> None:
        """Sets the structure, if it depends on the plate."""

    def along(self, plate: Plate) -> Self:
        """As `Distribution.along`."""
        placed = copy(self)
        placed._lay_along(plate)
        if placed._field.size != plate.size:
            raise DataError(f"it has {placed._field.size} elements, and the plate {plate.name!r} has {plate.size}.")
        return placed

    def check(self, out: Variable | None) -> None:
        ((port, spread),) = self.arguments.items()
        if spread.shape or (out is not None and (out.shape or out.plates[-1] in spread.plates)):
            raise ModelError(f"a field's values are numbers, and its {port} is one number for all of its last plate.")
        if out is not None and out.missing is not None:
            raise DataError("a field cannot have gaps. Leave it latent, and observe it through a child.")

    def subspace(self) -> Subspace | None:
        """As `Distribution.subspace`."""
        return self._field.subspace

    def is_proper(self) -> bool:
        """As `Distribution.is_proper`."""
        return self._field.is_proper

    def without_flat(self, values: np.ndarray) -> np.ndarray:
        """As `Distribution.without_flat`."""
        return values if self.is_proper() else self._field.projected(values)

    def log_density(self, x: Expression, sd: Any = None, precision: Any = None) -> Expression:
        field, along = self._field, x.plates[-1:]
        precision = (sd**2) ** -1 if precision is None else precision
        squares = Data("diagonal", field.diagonal, along) * x * x
        if len(field.weights):  # each element takes an equal share of what belongs to the whole field
            link = (Plate(len(field.weights), name="link"),)
            left, right = (Indexed((x, _Positions("end", ends, link)), along) for ends in (field.left, field.right))
            squares = squares + plate_sum(Data("weight", field.weights / field.size, link) * left * right, *link)
        volume = field.rank / field.size * (log(precision) - LOG_2PI) + field.logdet / field.size
        return 0.5 * (volume - precision * squares)

    def at(self, family: families.Family, arguments: Arguments) -> Summary:
        """As `Distribution.at`. The last axis of the batch is the field's."""
        if not self.is_proper():
            raise ModelError(IMPROPER + ' For a field, constrain="all" makes it proper.')
        sd = arguments["sd"] if "sd" in arguments else arguments["precision"] ** -0.5
        variances = sd**2 * self._field.variances
        return _Drawn(self.family, np.zeros(variances.shape), variances[..., None, None], self._field.noise)


class _Drawn(CorrelatedGaussian):
    """Its `noise` is that of one field, in units of each element's sd."""

    def draw(self, rng: np.random.Generator, size: tuple[int, ...]) -> np.ndarray:
        return self.location + np.sqrt(self.var) * self.noise(rng, int(np.prod(size[:-1]))).reshape(size)
