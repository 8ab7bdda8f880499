"""Replicas of a model with one gate, whose other latent variables are small and conjugate.

Those read the gate only through sums of features of the data, as in `qfactors/implicit.py`. So they get one more plate,
and a sweep of all the replicas is two matrix products and one update of each q-factor.
"""

import math
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ...families.categorical import Discrete
from ...families.gamma import GEOMETRIC
from ...graph.nodes import Variable
from ...graph.plates import Plate
from ...graph.polynomial import Function, Moment, Table, Term
from ...kernels import device
from ...kernels.changing import current
from .. import terms
from ..contractions import Contractions
from ..core import IMPOSSIBLE, Core
from ..qfactors.base import Inbox, Key, QFactor
from ..qfactors.implicit import ImplicitCategoricalQ
from .passes import ChainPass, IndependentPass, Sample
from .products import Sum

_MOST_PARAMETERS = 50_000
_MOST_LOAD = 1e12  # the size of the terms that cancel, in nats
_LINKS = ("first onehot", "pair")


@dataclass(eq=False)
class Replica:
    """One replica at one moment: the messages to its gate as `tables` (K, width), and every moment."""

    data: IndependentPass
    tables: np.ndarray
    moments: dict[Key, np.ndarray]

    @cached_property
    def probs(self) -> np.ndarray:
        """(K, N)."""
        return self.data.probs(self.tables)


def _is_plain(term: Term, gate: Variable) -> bool:
    """Whether it is a product, which reads the gate at most once, and beside nothing else latent along its plate."""
    plate, unknowns = gate.plates[0], term.unknowns
    if any(isinstance(atom, Table) and sparse.issparse(current(atom.values)) for atom in term.atoms):
        return False
    if any(isinstance(atom, Function) or atom.statistic == GEOMETRIC for atom in unknowns):  # type: ignore[union-attr]
        return False
    own = [x for x in term.moments() if x.variable is gate]
    if not own or own[0].statistic.startswith("sum"):
        return all(plate not in x.axes for x in unknowns)
    beside = [atom for atom in term.atoms if plate in atom.axes and atom is not own[0]]
    known = own[0].statistic not in _LINKS and Term(1.0, tuple(beside)).known
    return len(own) == 1 and own[0].element == (plate,) and (known or not beside)


def suits(engine: Core, gate: Variable) -> bool:
    """Whether the gate is one plate or one chain, and all else is small and reads it only through sums."""
    own = engine.qfactor_of[gate]
    others = [x for x in engine.qfactors if x is not own]
    return (
        not (engine.shard or engine.program.stored or device.is_on() or gate.shape or gate.missing is not None)
        and (len(gate.plates) == 1 and own.variables == (gate,) and own.weight > 1)
        and (own.counts is None or own.counts.sum() > 1)
        and (not own.correlated or (own.time is not None and own.time.counts is None))
        and not any(x.source in x.heard or isinstance(x.variables[0].family, Discrete) for x in others)
        and all(x.batches for x in others)
        and sum(x.weight for x in others) <= _MOST_PARAMETERS
        and all(_is_plain(term, gate) for terms in engine.program.terms.values() for term in terms if not term.known)
    )


class Form:
    """An engine's terms, as sums that take moments with one more axis. `width` counts the gate's features."""

    def __init__(self, engine: Core, gate: Variable, sums: ImplicitCategoricalQ, polynomial: list[Term]) -> None:
        self.engine, self.gate, self.features, self.states = engine, gate, sums.features, sums.family.states
        self.is_chain = engine.qfactor_of[gate].time is not None
        blocks = (engine.qfactor(block) for block in engine.blocks)
        self.qfactors = [x for x in dict.fromkeys(blocks) if x is not engine.qfactor_of[gate]]
        self.is_coupled = any(x.source in other.heard for x in self.qfactors for other in self.qfactors)
        self.shapes = {(gate, f"sum {i}"): (self.states, *x.shape[:-1]) for i, x in enumerate(self.features)}
        self.width = sum(math.prod(shape[1:]) for shape in self.shapes.values())
        if self.is_chain:
            self.shapes |= {(gate, name): (self.states,) * (1 + i) for i, name in enumerate(_LINKS)}
        shapes = self.shapes | {key: x.shape for qfactor in self.qfactors for key, x in qfactor.inboxes.items()}
        # A statistic with no message, such as a base measure, is only in terms that cancel.
        polynomial = [term for term in polynomial if all(x[:2] in shapes for x in term.moments())]
        incoming: dict[Key, list[Any]] = {key: [] for key in shapes}
        for moment, rest in terms.messages(polynomial):
            incoming[moment.variable, moment.statistic].append((rest, moment.axes))
        known = Contractions()
        self.messages = {key: Sum(incoming[key], shape, known) for key, shape in shapes.items()}
        self.priors = Sum(((x, ()) for x in polynomial if all(m.variable is not gate for m in x.moments())), (), known)

    @classmethod
    def of(cls, engine: Core, gate: Variable) -> "Form | None":
        """For a model that `suits`; None if the features vary with the state. It holds until the origins next move."""
        program, own = engine.program, engine.qfactor_of[gate]
        polynomial = [term for each in program.terms.values() for term in each if not term.known]
        sums: Any = own if own.implicit else ImplicitCategoricalQ(gate, program.planner, program.operand)

        def summed(term: Term) -> Term:
            term = sums.collapse(term) if any(x[:2] == (gate, "onehot") for x in term.moments()) else term
            atoms = (_states_first(x) if isinstance(x, Moment) and x.variable is gate else x for x in term.atoms)
            return Term(term.coefficient, tuple(atoms))

        polynomial = list(map(summed, polynomial))
        if any(x.state in operand.axes for x in sums.features for operand in x.operands) or not sums.features:
            return None
        return cls(engine, gate, sums, polynomial)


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


def _states_first(moment: Moment) -> Moment:
    return moment._replace(axes=moment.own if moment.statistic in _LINKS else (moment.axes[-1], *moment.axes[:-1]))


class _Copies:
    """A q-factor with a further plate in front."""

    def __init__(self, qfactor: QFactor, plate: Plate) -> None:
        twins = {variable: copy(variable) for variable in qfactor.variables}
        for twin in twins.values():
            vars(twin)["plates"] = (plate, *twin.plates)
        self.keys = {key: (twins[key[0]], key[1]) for key in qfactor.inboxes}
        self.qfactor: QFactor = type(qfactor)(*twins.values())  # type: ignore[arg-type]
        inboxes = qfactor.inboxes.items()
        self.qfactor.connect({self.keys[key]: Inbox(None, (plate.size, *x.shape), 1 + x.plates) for key, x in inboxes})

    def update(self, messages: Mapping[Key, np.ndarray], moments: dict[Key, np.ndarray]) -> np.ndarray:
        """Writes the new moments, and returns the entropies (S,)."""
        qfactor = self.qfactor
        qfactor.belief = qfactor.propose({twin: messages[key] for key, twin in self.keys.items()})
        moments.update({key: qfactor.moment(twin, ()) for key, twin in self.keys.items()})
        return qfactor.counted(qfactor.entropies(qfactor.belief)).reshape(qfactor.shape[0], -1).sum(1)


class Replicas:
    """`count` copies of an engine's q, which see a sample of the gate's elements.

    `elbos` (S,) are less a constant, and are -inf for a replica that was just set, or is improper. Each gate moves with
    Nesterov's momentum, which starts afresh when its ELBO falls. Any tables are a proper q, so no step is undone.
    """

    def __init__(self, form: Form, count: int, sample: Sample) -> None:
        self.form, self.count = form, count
        self.data = (ChainPass if form.is_chain else IndependentPass)(form.features, form.gate.plates[0], sample)
        self._copies = [_Copies(qfactor, Plate(count)) for qfactor in form.qfactors]
        self._moments = {key: np.repeat(x.moment(key, ())[None], count, 0) for x in form.qfactors for key in x.inboxes}
        self._tables = self._before = self._gate_messages()
        self._streaks, self.elbos = np.zeros(count), np.full(count, -np.inf)

    def _gate_messages(self) -> np.ndarray:
        form, shape = self.form, (self.count, self.form.states, -1)
        return np.concatenate([form.messages[x].of(self._moments, self.count).reshape(shape) for x in form.shapes], -1)

    def _take(self, sums: np.ndarray) -> np.ndarray:
        """Updates all else from the gate's sums. Returns the ELBOs less the gate's entropy."""
        form, moments, start = self.form, self._moments, 0
        for key, shape in form.shapes.items():
            moments[key] = sums[..., start : (start := start + math.prod(shape[1:]))].reshape(self.count, *shape)
        total = sum(
            x.update({key: form.messages[key].of(moments, self.count) for key in x.keys}, moments) for x in self._copies
        )
        self._before, self._tables = self._tables, self._gate_messages()
        return total + form.priors.of(moments, self.count) + np.einsum("skf,skf->s", self._tables, sums)

    def _lend(self, position: int, parent: Replica) -> None:
        """Its moments matter where q-factors read each other. A belief's own arrays are never written to."""
        for key in (key for x in self._copies for key in x.keys):
            self._moments[key] = own = self._moments[key].copy()
            own[position] = parent.moments[key]

    @np.errstate(all="ignore")
    def sweep(self, new: Mapping[int, tuple[Replica | None, np.ndarray]]) -> None:
        """`new` sets some replicas instead: each from a parent, with memberships (K, N) that need not add up to 1."""
        if len(new) < self.count:
            momentum = (self._streaks / (self._streaks + 2))[:, None, None]
            tables = self._tables + momentum * np.clip(self._tables - self._before, -1e30, 1e30)
            logs, sums = self.data.update(tables)
            entropies = logs - np.einsum("skf,skf->s", tables, sums)
        else:
            sums, entropies = np.empty_like(self._tables), np.empty(self.count)
        if positions := list(new):
            sums[positions] = self.data.sums(np.array([probs for _, probs in new.values()]))
            entropies[positions] = -np.inf
            for position, (parent, _) in new.items():
                if parent is not None and self.form.is_coupled:
                    self._lend(position, parent)
        elbos = self._take(sums) + entropies
        elbos[~np.isfinite(elbos)] = -np.inf
        self._streaks = np.where((elbos > self.elbos) & (self.elbos > -np.inf), self._streaks + 1, 0)
        self.elbos = elbos

    @np.errstate(all="ignore")
    def are_exchangeable(self, probs: np.ndarray) -> bool:
        """Whether memberships (K, N) fit alike under other labels. Ask before the replicas are set."""
        orders = np.array([np.roll(np.arange(len(probs)), shift) for shift in range(self.count)])
        energies = self._take(self.data.sums(probs[orders]))
        return bool(IMPOSSIBLE < energies.min() > energies.max() - 1e-3)

    def __getitem__(self, position: int) -> Replica:
        moments = {key: x[position] for key, x in self._moments.items()}
        return Replica(self.data, self._tables[position], moments)

    def load(self, replicas: list[Replica]) -> None:
        """Goes on from these, which may have seen another sample."""
        self._moments = {key: np.array([x.moments[key] for x in replicas]) for key in replicas[0].moments}
        self._tables = self._before = np.array([x.tables for x in replicas])


@np.errstate(all="ignore")
def hand_over(form: Form, replica: Replica) -> None:
    """Gives the engine a replica's beliefs."""
    engine, moments = form.engine, {key: x[None] for key, x in replica.moments.items()}
    for qfactor in form.qfactors:
        engine.assign(qfactor, qfactor.propose({x: form.messages[x].of(moments, 1)[0] for x in qfactor.inboxes}))
    engine.update(engine.blocks_of[form.gate][0])
