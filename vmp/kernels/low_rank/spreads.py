"""The precision of some Gaussians, as the solvers see it."""

from typing import Any, NamedTuple

import numpy as np


class Spread(NamedTuple):
    """A `known` precision; or if that is 0, one with a Gamma prior, which `each` component may have to itself."""

    shape: Any = 0.0
    rate: Any = 0.0
    known: Any = 0.0
    each: bool = False

    def energy(self, precision: Any, squares: Any, count: Any) -> Any:
        """What it and `count` Gaussians with that expected sum of `squares` add to the ELBO, up to a constant."""
        return (self.shape + count / 2) * np.log(precision) - (self.rate + squares / 2) * precision

    def updated(self, squares: Any, count: Any) -> Any:
        """The variance at which `energy` is greatest."""
        return 1 / self.known if self.known else (self.rate + squares / 2) / (self.shape + count / 2)

    def settled(self, variance: float, means: float, spread: float, count: int) -> float:
        """MacKay's update of a variance, at half step, from the sums of the squared means and of the variances."""
        return float(np.sqrt(variance * self.updated(means, max(count - spread / variance, 1e-9))))


ABSENT = Spread(known=1e30)
