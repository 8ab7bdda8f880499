"""The method of the real-data benchmark: the whole default call against a rival, at equal held-out quality."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .harness import Call, Row, in_turn

STARTS = 1, 3, 10
QUICK = 0.25  # seconds; a rival under this has the lower target


@dataclass
class Side:
    """`fit` goes from the table to a finished fit. `read` gives what the one scoring function takes."""

    name: str
    fit: Callable
    read: Callable


def split(table, share=0.8):
    """Rows to fit and rows to score, at random but each in its order."""
    kept = np.random.default_rng(0).permutation(len(table)) < share * len(table)
    return table[kept], table[~kept]


def no_worse(scores, others):
    """Per row, within 0.001 or the standard error of the paired differences."""
    gaps = np.atleast_1d(scores - others)
    return bool(gaps.mean() >= -max(1e-3, gaps.std() / np.sqrt(len(gaps))))


def log_density(scores):
    return f"{np.mean(scores):.3f}"


def race(work, ours, rival, score, restarts=False, show=log_density):
    """`score` gives a number for each held-out row, and more is better.

    With `restarts`, the rival's `fit` takes a number of starts, and gets the fewest that match our score.
    """
    own = Call(ours.fit)
    own()
    scores, default = score(*ours.read(own.result)), None
    for starts in STARTS if restarts else STARTS[:1]:
        other = Call(lambda starts=starts: rival.fit(*[starts] * restarts))
        first = other()
        others = score(*rival.read(other.result))
        default = others if default is None else default
        if no_worse(others, scores):
            break
    times = (*in_turn(own, repeats=3), first) if first > 2 else in_turn(own, other, repeats=3)
    required, goal = (2, 10) if times[1] > QUICK else (1, 3)
    peer = rival.name + f", {starts} starts" * (starts > 1)
    as_good = no_worse(scores, default) and own.result.converged
    return Row(work, peer, *times, required, goal, f"{show(scores)} against {show(others)}", as_good=as_good)
