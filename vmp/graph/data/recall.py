"""New data whose plates list fitted elements, alone or among new ones. The fitted ones keep their posterior."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from ...errors import DataError
from ...families import Gaussian
from ...families.categorical import Discrete
from ..expressions import Add, Choice, Expression, Indexed, Previous, referent
from ..factor_graph import FactorGraph
from ..groups import PREDICTIVE
from ..nodes import Data, FactorNode, Variable
from ..plates import Plate
from ..validate import is_unknown
from .arrays import as_array
from .rebind import Rebound


class Either(Add):
    """`mask * fitted + (1 - mask) * new`, which takes its value from one of the two."""

    @property
    def read(self) -> tuple[Expression, ...]:
        return tuple(product.children[1] for product in self.children)


class Recalling(Rebound):
    """A `Rebound` in which a label that the fit knows means the fitted element.

    `fitted` maps each such plate to its new elements' fitted positions, with -1 for the unseen. Wherever a factor
    reads a variable on those plates, it reads the fitted variable at the fitted elements. A conjugate prior cannot
    be summed like that, so there the fitted elements take their posterior, `params(name)`, as their prior.
    """

    def __init__(
        self, original: FactorGraph, data: Mapping[str, Any], over: str | None, params: Callable[[str], Any] | None
    ) -> None:
        super().__init__(original, data, over)
        self._params, self.fitted = params, dict[Plate, np.ndarray]()
        for old, new in self.new_plates.items() if params else ():
            may_recall = new.labels is not None and self._names_elements(old)
            if may_recall and ((positions := old.shown.find(new.shown)) >= 0).any():
                self.fitted[old] = positions

    def _names_elements(self, plate: Plate) -> bool:
        """Whether equal labels mean one element. They do not for times, or for rows that bring their observations."""
        observed = (x for x in self.given if isinstance(x, Variable) and x.plates[:1] == (plate,))
        if plate.is_time or any(self.new_plates.keys().isdisjoint(x.plates[1:]) for x in observed):
            return False
        parts = (part for node in self.original.factors for part in node.walk() if isinstance(part, Choice))
        looked_up = (target for x in parts for index, target in x.indices if isinstance(referent(index), Data))
        return plate.naming is not None and not plate.naming.are_default or plate in looked_up

    def known(self, old: Any) -> np.ndarray | None:
        """Where the counterpart of a node has fitted elements, (*plates) with length 1 along the other plates."""
        new = [plate for plate in old.plates if plate in self.new_plates]
        if not new or old in self.given or not all(plate in self.fitted for plate in new):
            return None
        if isinstance(old, Variable) and (old.observed is not None or self.original.groups.kind_of(old) == PREDICTIVE):
            return None
        seen = (self.fitted[plate] >= 0 if plate in new else np.ones(1, dtype=bool) for plate in old.plates)
        return reduce(np.logical_and.outer, seen)

    def recalls(self, old: Variable) -> bool:
        """Whether a latent variable's fitted elements are read from the fit."""
        return bool(self.fitted) and self.known(old) is not None and not self._takes_prior(old)

    def take(self, old: Data | Variable, array: np.ndarray, axis: int = 0) -> np.ndarray:
        """An array whose axes from `axis` on are a node's fitted plates, on its new ones. The unseen hold stand-ins."""
        for place, plate in enumerate(old.plates, axis):
            array = array.take(np.maximum(self.fitted[plate], 0), place) if plate in self.fitted else array
        return array

    def _named_node(self, old: Data | Variable) -> Data | Variable:
        if isinstance(old, Data) and (known := self.known(old)) is not None and known.all():
            return Data(old.name, self.take(old, as_array(old.values)), self._plates(old.plates))
        return super()._named_node(old)

    def _read(self, old: Expression) -> Expression:
        if not isinstance(old, Variable) or not self.recalls(old):
            return self[old]
        known: Any = self.known(old)
        used = tuple(plate for plate in old.plates if plate in self.fitted)
        fitted = Indexed((old, *map(self._lookup, used)), used)
        if known.all():
            return fitted
        if isinstance(old.family, Discrete):
            raise DataError(
                f"{used[0].name!r} lists both fitted and new labels, which the discrete {old.name!r} cannot take at "
                "once. Ask about the fitted labels and the new ones in separate calls."
            )
        return self._either(old, known, fitted, self[old])

    def _expression(self, old: Expression) -> Expression:
        if self.fitted and isinstance(old, Indexed) and isinstance(old.children[1], Previous):
            parts = tuple(self[child] for child in old.children)  # a chain's own step before
            return Indexed(parts, self._plates(old.used))
        return super()._expression(old)

    def _lookup(self, plate: Plate) -> Data:
        if (plate, "lookup") not in self._made:
            labels = plate.index[np.maximum(self.fitted[plate], 0)]
            self._made[plate, "lookup"] = Data(f"fitted {plate.name}", labels, (self[plate],))
        return self._made[plate, "lookup"]

    def _either(self, old: Variable, known: np.ndarray, fitted: Expression, new: Expression) -> Expression:
        plates = tuple(self[plate] for plate in old.plates if plate in self.fitted)
        mask = known.reshape([plate.size for plate in plates]).astype(float)
        weights = Data(f"{old.name} is fitted", mask, plates), Data(f"{old.name} is new", 1 - mask, plates)
        return Either((weights[0] * fitted, weights[1] * new))

    def _takes_prior(self, old: Variable) -> bool:
        known = self.known(old)
        if known is None or known.all() or isinstance(old.family, Gaussian | Discrete) or not self._params:
            return False
        arguments = [x for node in self.original.densities(old) for x in node.factor.arguments.items()]
        if any(is_unknown(argument) for _, argument in arguments):
            return False
        return sorted(port for port, _ in arguments) == sorted(self._params(old.name))

    def _factor(self, old: FactorNode) -> FactorNode:
        node, out = super()._factor(old), old.out
        if not self.fitted or out is None or not self._params or not self._takes_prior(out):
            return node
        known, params, arguments = self.known(out), self._params(out.name), {}
        assert known is not None
        for port, prior in node.factor.arguments.items():
            posterior = Data(f"fitted {port} of {out.name}", self.take(out, params[port]), node.plates)
            arguments[port] = self._either(out, known, posterior, prior)
        return FactorNode(node.name, node.factor.with_arguments(arguments), node.plates, node.out)
