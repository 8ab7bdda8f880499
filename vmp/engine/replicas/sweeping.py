"""Sweeping replicas. The small q-factors get one more plate, so each is updated once for all of them."""

import math
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...graph.plates import Plate
from ...kernels.special import IMPOSSIBLE
from ..qfactors.base import Key, QFactor
from ..qfactors.inbox import Inbox
from .form import Form
from .passes import ChainPass, IndependentPass, PairPass, Sample


@dataclass(eq=False)
class Replica:
    """One replica at one moment: the messages to its gate as `tables` (K, width), and every moment.

    Where the gate's elements read each other, the tables do not settle them, and their memberships are `kept`.
    """

    data: IndependentPass
    tables: np.ndarray
    moments: dict[Key, np.ndarray]
    kept: np.ndarray | None

    @cached_property
    def logits(self) -> np.ndarray:
        """(K, N): how well each state fits each element."""
        return self.data.logits(self.tables, self.kept)

    @cached_property
    def probs(self) -> np.ndarray:
        """(K, N)."""
        return self.data.probs(self.tables) if self.kept is None else self.kept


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
        given = form.features, form.gate.plates[0], sample
        kind = ChainPass if form.is_chain else IndependentPass
        self.data = PairPass(*given, form.pairs, (count, form.states)) if form.pairs else kind(*given)
        self._copies = [_Copies(qfactor, Plate(count)) for qfactor in form.qfactors]
        self._moments = {key: np.repeat(x.moment(key, ())[None], count, 0) for x in form.qfactors for key in x.inboxes}
        self._tables = self._before = self._gate_messages()
        self._streaks, self.elbos = np.zeros(count, int), np.full(count, -np.inf)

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
    def sweep(self, new: Mapping[int, tuple[Replica | None, np.ndarray]], coldness: np.ndarray | None = None) -> None:
        """`new` sets some replicas instead: each from a parent, with memberships (K, N) that need not add up to 1.

        `coldness` (S,) multiplies each gate's logits.
        """
        if coldness is not None:
            self._streaks *= coldness == 1
        if len(new) < self.count:
            momentum = (self._streaks / (self._streaks + 2))[:, None, None]
            tables = self._tables + momentum * np.clip(self._tables - self._before, -1e30, 1e30)
            if coldness is not None:
                tables *= coldness[:, None, None]
            logs, sums = self.data.update(tables)
            entropies = logs - np.einsum("skf,skf->s", tables, sums)
        else:
            sums, entropies = np.empty_like(self._tables), np.empty(self.count)
        if positions := list(new):
            sums[positions] = self.data.set(positions, np.array([probs for _, probs in new.values()]))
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
        return Replica(self.data, self._tables[position], moments, self.data.kept(position))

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
    if replica.kept is None:
        engine.update(engine.blocks_of[form.gate][0])
    else:
        engine.assign(own := engine.qfactor_of[form.gate], own.near({form.gate: replica.kept.T}))
