"""q as a list of beliefs over the user's variables, whatever q-factors a release compiles them into."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..engine.qfactors.base import Parameters, QFactor
from ..families import Gaussian
from ..graph.batching import Batching
from ..graph.nodes import Variable
from ..posterior.beliefs import Posterior
from .values import Reader, Writer

UPDATE = "update"


@dataclass(eq=False)
class Stated:
    """The belief over `variables` jointly; or, if `stacked`, over each in turn along the arrays' first axis.

    One of the kind "update" has no parameters: it is what an update makes of the beliefs in `given`.
    """

    variables: list[str]
    stacked: bool
    kind: str
    parameters: Parameters
    origins: list[np.ndarray | None]
    given: list["Stated"]

    def encoded(self, values: Writer) -> dict[str, Any]:
        return {
            "variables": self.variables,
            "stacked": self.stacked,
            "kind": self.kind,
            "parameters": values.each({name: np.asarray(array) for name, array in self.parameters.items()}),
            "origins": values.encode(self.origins),
            "given": [other.encoded(values) for other in self.given],
        }

    @classmethod
    def decoded(cls, entry: dict[str, Any], values: Reader) -> "Stated":
        given = [cls.decoded(other, values) for other in entry["given"]]
        parameters, origins = values.each(entry["parameters"]), values.decode(entry["origins"])
        if not all(isinstance(array, np.ndarray) for array in parameters.values()):
            raise ValueError("a parameter is not an array")
        return cls(entry["variables"], entry["stacked"], entry["kind"], parameters, origins, given)


def state_beliefs(posterior: Posterior, without: Collection[QFactor]) -> list[Stated]:
    batching, state = posterior.batching, posterior.state
    qfactors = {qfactor.name: qfactor for qfactor in posterior.snapshot.qfactors}

    def stated(qfactor: QFactor, belief: Any) -> Stated:
        members = [batching.members.get(variable, [variable]) for variable in qfactor.variables]
        names, stacked = [x.name for own in members for x in own], not qfactor.correlated and len(members[0]) > 1
        origins = [state.origins.get(variable) for variable in qfactor.variables]
        if (given := qfactor.inputs(belief)) is not None:
            return Stated(names, stacked, UPDATE, {}, origins, [stated(qfactors[x], given[x]) for x in given])
        return Stated(names, stacked, *qfactor.export(belief), origins, [])

    beliefs = []
    for qfactor, belief in zip(posterior.snapshot.qfactors, state.beliefs):
        if qfactor not in without:
            beliefs.append(stated(qfactor, belief))
        elif (rest := qfactor.without_data(belief)) is not None:
            beliefs.append(one := stated(qfactor, rest))  # an observed variable's origin is made of its values
            one.origins = [x if v.observed is None else None for v, x in zip(qfactor.variables, one.origins)]
    return beliefs


def origins_of(beliefs: list[Stated], batching: Batching) -> dict[Variable, np.ndarray]:
    origins: dict[Variable, np.ndarray] = {}
    for stated in _regrouped(beliefs, batching).values():
        variables = dict.fromkeys(batching.place(batching.original[name]).node for name in stated.variables)
        origins |= {variable: origin for variable, origin in zip(variables, stated.origins) if origin is not None}
    for variable, origin in origins.items():
        fits = origin.shape[::-1] == variable.full_shape[::-1][: origin.ndim]
        if not (isinstance(variable.family, Gaussian) and fits and np.isfinite(origin).all()):
            raise ValueError(f"{variable.name!r} cannot have the origin that it is given")
    return origins


def set_beliefs(beliefs: list[Stated], batching: Batching, qfactor_of: Mapping[Variable, QFactor]) -> None:
    """Gives every q-factor, compiled about `origins_of(beliefs)`, its belief."""
    stated = {qfactor_of[anchor]: one for anchor, one in _regrouped(beliefs, batching).items()}
    if lacking := [qfactor.name for qfactor in qfactor_of.values() if qfactor not in stated]:
        raise ValueError(f"it has no belief for {lacking[0]!r}")
    for qfactor, one in stated.items():
        if one.kind == UPDATE:
            for anchor, other in _regrouped(one.given, batching, beliefs).items():
                _receive(qfactor_of[anchor], other)
            qfactor.commit(qfactor.proposal())
    for qfactor, one in stated.items():
        if one.kind != UPDATE:
            _receive(qfactor, one)


def _receive(qfactor: QFactor, stated: Stated) -> None:
    qfactor.receive(qfactor.restore(stated.kind, stated.parameters))
    if not np.isfinite(qfactor.entropy()):
        raise ValueError(f"the belief of {qfactor.name!r} is not a distribution")
    for variable in () if qfactor.implicit else qfactor.variables:
        np.broadcast_to(qfactor.marginal(qfactor.belief, variable).mean, variable.full_shape)


# The release that reads a file may fold like nodes into other groups than the one that wrote it.


def _regrouped(beliefs: list[Stated], batching: Batching, others: Iterable[Stated] = ()) -> dict[Variable, Stated]:
    """The beliefs by each q-factor's first variable. `others` fill the rest of a group that `beliefs` only touch."""
    homes = {name: (one, i) for one in (*others, *beliefs) for i, name in enumerate(one.variables)}
    names = (name for one in beliefs for name in (one.variables if one.stacked else one.variables[:1]))
    anchors = dict.fromkeys(batching.place(batching.original[name]).node for name in names)
    grouped = {}
    for anchor in anchors:
        members = batching.members.get(anchor)
        first, position = homes[(members or [anchor])[0].name]
        if members is None or (len(first.variables) > 1 and not first.stacked):  # a joint's group says how it folds
            grouped[anchor] = _element(first, position, anchor)
        elif first.stacked and first.variables == [member.name for member in members]:
            grouped[anchor] = first
        else:
            grouped[anchor] = _stack([_element(*homes[member.name], member) for member in members], members[0])
    return grouped


def _element(stated: Stated, position: int, variable: Variable) -> Stated:
    if not stated.stacked:
        return stated
    parameters = {name: array[position if len(array) > 1 else 0, ...] for name, array in stated.parameters.items()}
    (origin,) = stated.origins
    if origin is not None and origin.ndim > len(variable.plates) + len(variable.shape):
        origin = origin[position, ...]
    return Stated([variable.name], False, stated.kind, parameters, [origin], stated.given)


def _stack(parts: list[Stated], like: Variable) -> Stated:
    first, origin = parts[0], None
    parameters = {
        name: np.stack(np.broadcast_arrays(*(x.parameters[name] for x in parts))) for name in first.parameters
    }
    if any(part.origins[0] is not None for part in parts):
        zero = np.zeros(like.full_shape)
        origin = np.stack([zero if part.origins[0] is None else zero + part.origins[0] for part in parts])
    return Stated([part.variables[0] for part in parts], True, first.kind, parameters, [origin], first.given)
