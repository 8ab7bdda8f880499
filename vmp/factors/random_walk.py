from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from ..errors import DataError, ModelError
from ..graph.data.timeline import require_regular
from ..graph.plates import Plate
from .gaussian_field import GaussianField

_LONGEST = 10_000  # steps of order 2, whose precision's condition number is their fourth power


def differences(length: int, order: int, cyclic: bool) -> Any:
    """The sparse matrix that takes them."""
    steps = np.arange(length if cyclic else length - order)
    weights = np.repeat([-1.0, 1.0] if order == 1 else [1.0, -2.0, 1.0], len(steps))
    columns = (steps + np.arange(order + 1)[:, None]).ravel() % length
    return sparse.csr_array((weights, (np.tile(steps, order + 1), columns)), (len(steps), length))


class RandomWalk(GaussianField):
    """A smooth effect along the variable's last plate, whose first or second differences are independent Gaussians.

    It has no first state. By default it sums to zero, and the slope of a walk of order 2 is free. For a series that is
    to be forecast, use `g.chain`.

    Parameters
    ----------
    order : {1, 2}
    sd, precision
        Of a difference, as for `GaussianField`.
    cyclic : bool
        Whether the first element follows the last, as with the months of a year.
    constrain, scale
        As for `GaussianField`.
    lengths : (walks,), optional
        Of separate walks that are laid end to end. By default, the plate's.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> week = g.plate("week", 5)
    >>> walk = g.add("walk", vmp.RandomWalk(2, sd=1), week)
    >>> _ = g.add("y", vmp.Normal(walk, sd=1), week, observed=[-2.0, -1, 0, np.nan, 2])
    >>> print(vmp.infer(g)["walk"].mean[3].round(3))
    1.0
    """

    lengths: Any

    def __init__(
        self,
        order: int = 1,
        *,
        sd: Any = None,
        precision: Any = None,
        cyclic: bool = False,
        constrain: Any = "sum",
        scale: bool = False,
        lengths: Any = None,
    ) -> None:
        self._configure(sd, precision, constrain, scale)
        if isinstance(order, bool) or not isinstance(order, int | np.integer) or order not in (1, 2):
            raise ModelError(f"order is 1 or 2, and {order!r} is not. For another penalty, use vmp.GaussianField.")
        self.order, self.cyclic, self.lengths = int(order), bool(cyclic), None
        if lengths is not None:
            self._walk(Plate(int(np.sum(lengths)), lengths=lengths))

    def _walk(self, plate: Plate) -> None:
        self.lengths = lengths = np.diff(plate.starts)
        if not len(lengths) or lengths.min() <= self.order:
            raise DataError(f"a walk of order {self.order} needs {self.order + 1} elements or more.")
        if self.order == 2 and lengths.max() > _LONGEST:
            raise ModelError(
                f"a walk of order 2 over more than {_LONGEST:,} elements is beyond float64. Use "
                "vmp.models.add_spline, or vmp.models.structural_time_series."
            )
        steps = sparse.block_diag([differences(length, self.order, self.cyclic) for length in lengths], "csr")
        free = np.vander(np.arange(plate.size) - np.repeat(plate.starts[:-1] + lengths / 2, lengths), 2, True)
        self._set(sparse.csr_array(steps.T @ steps), free[:, : 1 if self.cyclic else self.order])

    def _lay_along(self, plate: Plate) -> None:
        require_regular(plate.naming, plate.starts)
        if plate.labels is not None and plate.lengths is None and all(isinstance(x, Real) for x in plate.labels):
            steps = np.diff(plate.labels.astype(float))
            if not np.allclose(steps, steps[:1], rtol=1e-6, atol=0):
                raise DataError(
                    f"a walk takes even steps, and the labels of {plate.name!r} do not. Put them in order with every "
                    "value between, even one that has no data; or use vmp.models.add_spline."
                )
        if self.lengths is None:
            self._walk(plate)
