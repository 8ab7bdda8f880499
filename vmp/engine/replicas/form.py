"""The models that can have replicas: one gate, and other latent variables that are small and conjugate.

Those read the gate only through sums of features of the data, as in `qfactors/implicit.py`; or through sums over the
pairs of its elements, as in a block model.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse

from ...families.gamma import GEOMETRIC
from ...graph.expansion.axes import aligned, unique, with_sources
from ...graph.expansion.polynomial import Link, Moment, Table, Term
from ...graph.nodes import Variable
from ...kernels import device
from ...kernels.contraction.changing import current
from .. import terms
from ..contractions import Contractions
from ..core import Core
from ..qfactors.base import Key
from ..qfactors.implicit import ImplicitCategoricalQ
from .products import Sum

_MOST_PARAMETERS = 50_000
_MOST_ENTRIES = 2**22  # of a table that is gathered for the gate's elements
_MOST_LOAD = 1e12  # the size of the terms that cancel, in nats
_LINKS = ("first onehot", "pair")


def _references(term: Term, gate: Variable) -> list[Moment]:
    """Those to single elements of the gate."""
    return [x for x in term.moments() if x.variable is gate and not x.statistic.startswith("sum")]


def _parted(term: Term, own: list[Moment]) -> tuple[list[Any], list[Any], tuple[Any, ...]]:
    """The other atoms that vary with the elements that are referred to, the rest, and the axes that both have."""
    rows = set(with_sources([axis for x in own for axis in x.element]))
    others = [atom for atom in term.atoms if not any(atom is x for x in own)]
    along, rest = ([x for x in others if rows.isdisjoint(x.axes) == apart] for apart in (False, True))
    outside = {axis for atom in rest for axis in atom.axes} | {axis for x in own for axis in x.own}
    return along, rest, unique(axis for atom in along for axis in atom.axes if axis in outside)


def _is_plain(term: Term, gate: Variable, is_chain: bool) -> bool:
    """Whether it is a product, in which all else that varies with the gate's elements is known."""
    plate, own = gate.plates[0], _references(term, gate)
    if any(isinstance(atom, Table) and sparse.issparse(current(atom.values)) for atom in term.atoms):
        return False
    if any(not isinstance(atom, Moment) or atom.statistic == GEOMETRIC for atom in term.unknowns):
        return False
    along, _, shared = _parted(term, own)
    if not own or not Term(1.0, tuple(along)).known:
        return not own and all(plate not in atom.axes for atom in term.unknowns)
    if len(own) == 1 and own[0].element == (plate,):
        scattered = any(isinstance(x, Link) and x.axes[-1] is plate for x in along)  # as a sparse table's nonzeros are
        return not scattered and (own[0].statistic not in _LINKS or not along)
    small = plate.size ** len(own) * math.prod(axis.size for axis in shared) <= _MOST_ENTRIES
    return small and not is_chain and plate.counts is None and len(own) <= 2 - bool(shared)


def suits(engine: Core, gate: Variable) -> bool:
    """Whether the gate is one plate or one chain, and all else is small and reads it only through sums."""
    own = engine.qfactor_of[gate]
    others, is_chain = [x for x in engine.qfactors if x is not own], own.time is not None
    return (
        not (engine.shard or engine.program.stored or device.is_on() or gate.shape or gate.missing is not None)
        and (len(gate.plates) == 1 and own.variables == (gate,) and own.weight > 1)
        and (own.counts is None or own.counts.sum() > 1)
        and (not own.correlated or (is_chain and gate.plates[0].counts is None))
        and not any(x.source in x.heard or x.discrete for x in others)
        and all(x.batches for x in others)
        and sum(x.weight for x in others) <= _MOST_PARAMETERS
        and all(_is_plain(term, gate, is_chain) for term in _latent_terms(engine))
    )


def _latent_terms(engine: Core) -> list[Term]:
    return [term for polynomial in engine.program.terms.values() for term in polynomial if not term.known]


class Form:
    """The terms of a model that `suits`, as sums that take moments with one more axis. It holds until origins move.

    The gate has `features`, of `width` numbers in all, and weights (N, N) for its `pairs`.
    """

    def __init__(self, engine: Any, gate: Variable) -> None:
        own, program = engine.qfactor_of[gate], engine.program
        self.engine, self.gate, self.is_chain, self._known = engine, gate, own.time is not None, Contractions()
        sums: Any = own if own.implicit else ImplicitCategoricalQ(gate, program.planner, program.operand)
        self._sums = sums
        self.pairs: list[np.ndarray] = []
        polynomial = list(map(self._summed, _latent_terms(engine)))
        self.features, self.states = sums.features, sums.family.states
        self.qfactors = [x for x in dict.fromkeys(map(engine.qfactor, engine.blocks)) if x is not own]
        self.is_coupled = any(x.source in other.heard for x in self.qfactors for other in self.qfactors)
        self.shapes = {(gate, f"sum {i}"): (self.states, *x.shape[:-1]) for i, x in enumerate(self.features)}
        self.width = sum(math.prod(shape[1:]) for shape in self.shapes.values())
        self.shapes |= {(gate, name): (self.states,) * (1 + i) for i, name in enumerate(_LINKS) if self.is_chain}
        self.shapes |= {(gate, f"pair {i}"): (self.states, self.states) for i in range(len(self.pairs))}
        shapes = self.shapes | {key: x.shape for qfactor in self.qfactors for key, x in qfactor.inboxes.items()}
        # A statistic with no message, such as a base measure, is only in terms that cancel.
        polynomial = [term for term in polynomial if all(x[:2] in shapes for x in term.moments())]
        incoming: dict[Key, list[Any]] = {key: [] for key in shapes}
        for moment, rest in terms.messages(polynomial):
            incoming[moment.variable, moment.statistic].append((rest, moment.axes))
        self.messages = {key: Sum(incoming[key], shape, self._known) for key, shape in shapes.items()}
        apart = (term for term in polynomial if all(x.variable is not gate for x in term.moments()))
        self.priors = Sum(((term, ()) for term in apart), (), self._known)

    @property
    def has_common_features(self) -> bool:
        """Whether there are features, and every state reads the same."""
        return bool(self.features) and not any(x.state in each.axes for x in self.features for each in x.operands)

    def _summed(self, term: Term) -> Term:
        """The term with the gate's elements summed out, and with its states as the sum's first axis."""
        gate, own = self.gate, _references(term, self.gate)
        if len(own) > 1 or (own and own[0].element != gate.plates):
            along, rest, shared = _parted(term, own)
            axes = (*(x.element[0] for x in own), *shared)
            tensor, present = self._known.tensor([Term(1.0, tuple(along))], axes)
            values = np.broadcast_to(aligned(np.asarray(tensor.get()), present, axes), [x.size for x in axes])
            if len(own) > 1:
                self.pairs.append(values)
                return Term(
                    term.coefficient, (*rest, Moment(gate, f"pair {len(self.pairs) - 1}", own[0].own + own[1].own))
                )
            table, moment = Table(values, (*gate.plates, *shared)), own[0]._replace(axes=gate.plates + own[0].own)
            term = Term(term.coefficient, (*rest, table, moment))
        term = self._sums.collapse(term) if own and own[0].statistic == "onehot" else term
        atoms = (_states_first(x) if isinstance(x, Moment) and x.variable is gate else x for x in term.atoms)
        return Term(term.coefficient, tuple(atoms))


def _states_first(moment: Moment) -> Moment:
    return moment._replace(axes=moment.own if moment.statistic in _LINKS else (moment.axes[-1], *moment.axes[:-1]))


def share_origins(engine: Core) -> None:
    """Gives a mixture's components one origin, as a `Form` needs, unless that would leave it too few digits."""
    origins = {}
    for variable, origin in engine.origins.items():
        if origin.ndim > len(variable.shape) and (qfactor := engine.qfactor_of.get(variable)) is not None:
            means, plates = origin + qfactor.deviation(qfactor.belief, variable), tuple(range(len(variable.plates)))
            weights = np.broadcast_to(
                np.abs(qfactor.curvature(qfactor.belief, qfactor.messages(), variable)), means.shape
            )
            origins[variable] = np.asarray((weights * means).sum(plates) / weights.sum(plates))
            if not (weights * (means - origins[variable]) ** 2).sum() < _MOST_LOAD:
                return
    if origins:
        engine.move_origins(origins)
