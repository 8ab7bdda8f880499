"""An evolutionary search among a gate's optima, with the trials side by side.

Each start founds a line. A place that falls free goes to a mutation of one of the best lines, which takes that line
over if it climbs higher. A trial ends as soon as its pace shows that it will not.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...engine.replicas.sweeping import Replica, Replicas
from . import tuning as T
from .mutations import Mutator


@dataclass(eq=False)
class Line:
    """The `best` that has come of one start, whether that has `settled`, and the `sweeps` of its longest trial."""

    best: Any = None
    elbo: float = -np.inf
    sweeps: int = 0
    settled: bool = False
    crossed: bool = False  # whether it has taken anything from another line, so that their agreeing proves little


class Population:
    """`margin` is the least gain that matters, in nats. `leaders` are the best few `lines` that differ."""

    def __init__(self, replicas: Replicas, mutator: Mutator, margin: float, rng: np.random.Generator) -> None:
        self._replicas, self._mutator, self._margin, self._rng = replicas, mutator, margin, rng
        self.lines: list[Line] = []
        self.starts: list[Line] = []  # the lines that began as starts
        self.leaders: list[Line] = []
        self._owners: list[Line | None] = [None] * replicas.count  # of the trial in each place
        self._crossed = [False] * replicas.count
        self._ages, self._history = np.zeros(replicas.count, int), np.full((2, replicas.count), -np.inf)
        self._failures, self._record = 0, -np.inf  # the mutations since the best ELBO last rose by much, and that ELBO
        self.sweeps = 0

    def adopt(self, parents: list[Replica]) -> None:
        """Founds lines with those of a search on another sample, one for each place."""
        self._replicas.load(parents)
        self.lines = [Line() for _ in parents]
        self._owners = list(self.lines)

    def ranked(self, count: int) -> list[Line]:
        """The best lines that differ, the best first."""
        best: list[Line] = []
        for line in sorted((x for x in self.lines if x.best), key=lambda line: -line.elbo):
            if not best or line.elbo < best[-1].elbo - T.ALIKE * self._margin:
                best.append(line)
        return best[:count]

    def _mutation(self) -> tuple[Line, np.ndarray, bool]:
        rng = self._rng
        line = self.leaders[(rng.geometric(T.FAVOUR) - 1) % len(self.leaders)]
        others = [x for x in (self.lines if rng.random() < 0.5 else self.leaders) if x.best and x is not line]
        if others and rng.random() < T.CROSSES:
            return line, self._mutator.crossed(line.best, others[rng.integers(len(others))].best), True
        return line, self._mutator.mutated(line.best), False

    @property
    def agreeing(self) -> int:
        """How many lines have come to the best optimum by themselves. The more, the fewer mutations must fail."""
        least = max(line.elbo for line in self.lines) - self._margin
        return sum(line.elbo > least and not line.crossed for line in self.lines)

    def _review(self, longest: int) -> None:
        """After a sweep: records the trials that lead their lines, and ends those that are over."""
        elbos, margin = self._replicas.elbos, self._margin
        paces, self._history = np.abs(elbos - self._history[0]) / 2, np.array([self._history[1], elbos])
        self._ages += 1
        bar = self.leaders[-1].elbo if len(self.leaders) == T.LEADERS else -np.inf
        for place, (age, elbo, pace) in enumerate(zip(self._ages.tolist(), elbos.tolist(), paces.tolist())):
            if (line := self._owners[place]) is None or age < T.YOUNG:
                continue
            if leads := elbo > line.elbo:
                line.crossed |= self._crossed[place]
                line.best, line.elbo, line.sweeps = self._replicas[place], elbo, max(line.sweeps, age)
                line.settled = pace < T.SETTLED * margin
                if elbo > self._record + T.NEWS * margin:
                    self._record, self._failures = elbo, 0
            target = bar if leads else max(bar, line.elbo + margin)
            if (leads and line.settled) or not elbo + T.HORIZON[leads] * pace > target or age >= longest:
                self._owners[place] = None
                # A near miss may need only a second move, so it founds a line too.
                if elbo > bar and T.NEAR[0] + 20 * pace / margin < (line.elbo - elbo) / margin < T.NEAR[1]:
                    self.lines.append(Line(self._replicas[place], elbo, age, crossed=True))
        self.leaders = self.ranked(T.LEADERS)

    @np.errstate(all="ignore")
    def evolve(self, starts: Iterator[np.ndarray], patience: float, most_sweeps: int) -> None:
        """Makes all the `starts`, and mutations until `patience` of them in a row fail or `most_sweeps` are made."""
        while True:
            mutates = bool(self.leaders) and self.sweeps < most_sweeps
            mutates = mutates and self._failures < patience * T.AGREEMENT ** max(self.agreeing - 1, 0)
            new = {}
            for place in (i for i, owner in enumerate(self._owners) if owner is None):
                if (probs := next(starts, None)) is not None:
                    self.lines.append(line := Line())
                    self.starts.append(line)
                elif mutates:
                    line, probs, self._crossed[place] = self._mutation()
                    self._failures += 1
                else:
                    break
                self._owners[place], self._ages[place], new[place] = line, 0, (line.best, probs)
                if (
                    line.best and self._rng.random() < T.WARMED * self._mutator.pliancy
                ):  # its age counts from when it has cooled
                    self._ages[place] = -T.COOLING
            if not any(self._owners):
                return
            self._replicas.sweep(new, T.WARMEST ** (np.minimum(self._ages - 1, 0) / -T.COOLING))
            self.sweeps += 1
            self._review(min(most_sweeps, T.LONGEST if mutates else T.LAST))
