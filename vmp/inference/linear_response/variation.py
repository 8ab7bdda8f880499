"""V: how a site's moments and means change with its natural parameters, along many directions at once."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import numpy as np

from ...engine.collapsed import CollapsedSite
from ...engine.plain import PlainSite
from ...engine.scaled import ScaledSite
from ...engine.site import Key, Messages, Site
from ...families.categorical import Discrete
from ...graph.nodes import Variable, sizes
from ...graph.plates import Plate
from .tangents import STEP, Reading

Wanted = Reading | Variable  # a variable stands for its mean
_SMALL = 2**13  # natural parameters; a smaller site takes longer to call than to compute
_AT_ONCE = 2**18
_RARE = 1e-16
_FORBIDDEN = -1e30  # a logit under this holds a log 0


def dimension(site: Site) -> int:
    """How many numbers its messages hold."""
    return sum(message.size for message in site.messages().values())


def is_batched(site: Site) -> bool:
    return type(site) in (PlainSite, ScaledSite) and max(dimension(site), site.weight) <= _SMALL


class Variation:
    """Central differences through the site's own update, so that any family or kind of site will do."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.has_logits = isinstance(site.variables[0].family, Discrete) and not isinstance(site, CollapsedSite)

    @cached_property
    def natural(self) -> Messages:
        return dict(self.site.messages())

    def along(self, directions: Messages, wanted: Collection[Wanted]) -> dict[Any, np.ndarray]:
        """The changes of what is wanted. All arrays have the directions first, each about an sd long or less."""
        count = len(next(iter(directions.values())))
        steps = np.full(count, STEP)
        if self.has_logits:  # a rare state's logit can move far in one sd
            directions = {key: self._effective(key, x) for key, x in directions.items()}
            largest = np.max([np.abs(x).reshape(count, -1).max(1, initial=0.0) for x in directions.values()], 0)
            steps /= np.maximum(largest / 10, 1.0)
        width = max(1, _AT_ONCE // max(dimension(self.site), self.site.weight)) if is_batched(self.site) else 1
        parts = []
        for chunk in (slice(start, start + width) for start in range(0, count, width)):
            moves = {key: _scaled(x[chunk], steps[chunk]) for key, x in directions.items()}
            parts.append((self._together if width > 1 else self._alone)(moves, wanted))
        return {x: _scaled(np.concatenate([part[x] for part in parts]), 0.5 / steps) for x in wanted}

    def _effective(self, key: Key, logits: np.ndarray) -> np.ndarray:
        """A change of logits without its parts that change nothing, which may be vast."""
        if not key[1].endswith("onehot"):
            return np.where(self.natural[key] > _FORBIDDEN, logits, 0.0)
        probs = self.site.moment(key, ())
        logits = np.where(probs > _RARE, logits, 0.0)
        return np.where(probs > _RARE, logits - np.vecdot(logits, probs)[..., None], 0.0)

    def _alone(self, moves: Messages, wanted: Collection[Wanted]) -> dict[Any, np.ndarray]:
        ends = []
        for sign in (1, -1):
            natural = self.natural | {key: self.natural[key] + sign * move[0] for key, move in moves.items()}
            ends.append(_read(self.site, natural, {x: x for x in wanted}))
        return {x: (ends[0][x] - ends[1][x])[None] for x in wanted}

    def _together(self, moves: Messages, wanted: Collection[Wanted]) -> dict[Any, np.ndarray]:
        """On a copy of the site that has one more plate, for both ends of every move."""
        count = len(next(iter(moves.values())))
        plate = Plate(2 * count)
        copies = {v: Variable(v.name, v.family, (plate, *v.plates)) for v in self.site.variables}
        natural = {}
        for key, value in self.natural.items():
            move = moves.get(key, np.zeros((count, *value.shape)))
            ends = value + np.concatenate([move, -move])
            natural[copies[key[0]], key[1]] = np.broadcast_to(ends, (2 * count, *self.site.inboxes[key].shape))
        renamed: dict[Wanted, Wanted] = {
            x: copies[x] if isinstance(x, Variable) else ((copies[x[0][0]], x[0][1]), tuple(i + 1 for i in x[1]))
            for x in wanted
        }
        kind: Callable[..., Site] = type(self.site)
        return {x: both[:count] - both[count:] for x, both in _read(kind(*copies.values()), natural, renamed).items()}


def _scaled(array: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return array * factors.reshape(-1, *(1,) * (array.ndim - 1))


def _read(site: Site, natural: Messages, wanted: dict[Wanted, Wanted]) -> dict[Wanted, np.ndarray]:
    """What the site would give at these parameters. Nothing is committed, so every cached tensor stays true."""
    held, site.belief = site.belief, site.propose(natural)
    try:
        return {name: _mean(site, x) if isinstance(x, Variable) else site.moment(*x) for name, x in wanted.items()}
    finally:
        site.belief = held


def _mean(site: Site, variable: Variable) -> np.ndarray:
    return np.broadcast_to(site.marginal(site.belief, variable).mean, sizes(variable.plates) + variable.shape)
