"""The ELBO of a local fit, element by element."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..graph.plates import Plate
from . import terms
from .core import Core
from .qfactors.base import QFactor
from .qfactors.chains import DiscreteChainQ
from .qfactors.mean_field import MeanFieldQ


class Share(NamedTuple):
    """A part of the ELBO, (parts, *plates). A Markov chain's parts are its sequences; otherwise there is one."""

    values: np.ndarray
    plates: tuple[Plate, ...]
    name: str = ""  # of the q-factor, if it is one's
    spanned: tuple[Plate, ...] = ()  # the plates of its first variable


def elbo_shares(engine: Core, along: Callable[[tuple[Plate, ...]], Any], without: Collection[str]) -> Iterator[Share]:
    """Each node's terms, along the one of its plates that `along` picks; and then each q-factor's entropy.

    The factors named in `without` are left out. Each q-factor must be at its best belief.
    """
    program = engine.program
    summed = _summable(program.qfactors)
    gone = {variable for qfactor in summed for variable in qfactor.variables}
    for owner in (owner for owner in program.terms if owner.name not in without):
        plate = along(owner.plates)
        own = [x for x in program.element_terms(owner) if gone.isdisjoint(y.variable for y in x.moments())]
        own = terms.counted(own, tuple(x for x in owner.plates if x is not plate))
        yield Share(np.reshape(program.tensor(program.prepare(own), (plate,)).tensor.get(), (1, -1)), (plate,))
    for node, stored in program.stored.items():
        yield Share(np.broadcast_to(stored.corrections(), stored.shape)[None], node.plates)
    for qfactor in program.qfactors:
        if (parts := qfactor.conditional_entropies(qfactor.belief)) is not None:
            yield from (Share(x[None], member.plates) for member, x in parts)
            continue
        values = _log_normalizers(qfactor) if qfactor in summed else _entropies(qfactor)
        yield Share(values, qfactor.plates, qfactor.name, qfactor.variables[0].plates)


def _summable(qfactors: list[QFactor]) -> list[QFactor]:
    """The q-factors with large moments for each row, which the ELBO is linear in, and which share no term.

    At its best belief, such a q-factor's terms and entropy add up to its log normaliser, so no moments are made.
    """
    chosen = [qfactor for qfactor in qfactors if qfactor.implicit]
    large = (x for x in qfactors if isinstance(x, DiscreteChainQ) or (type(x) is MeanFieldQ and x.gaussians))
    for qfactor in sorted(large, key=lambda qfactor: -sum(math.prod(x.shape) for x in qfactor.inboxes.values())):
        if qfactor.heard.isdisjoint(other.source for other in (qfactor, *chosen)):
            chosen.append(qfactor)
    return chosen


def _log_normalizers(qfactor: Any) -> np.ndarray:
    if qfactor.implicit:
        return qfactor.log_normalizers()[None]
    if qfactor.time is not None:
        return np.moveaxis(qfactor.proposal().log_normalizers, -1, 0)
    return np.asarray(qfactor.proposal().log_normalizer())[None]


def _entropies(qfactor: Any) -> np.ndarray:
    if hasattr(qfactor, "sequence_entropies"):
        return np.moveaxis(qfactor.sequence_entropies(qfactor.belief), -1, 0)
    return np.asarray(qfactor.entropies(qfactor.belief))[None]
