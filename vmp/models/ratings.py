"""Skills from the results of games."""

from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import ndtri

from ..errors import DataError, ModelError, about
from ..factors import Normal, Ordinal
from ..graph.data.arrays import as_array, at, gaps
from ..graph.data.arrays import first as first_of
from ..graph.data.labels import Labels
from ..graph.data.partitions import computed
from ..graph.data.tables import Table, is_dask, read, together
from ..graph.factor_graph import FactorGraph
from ..graph.functions import plate_sum
from ..graph.plates import Plate
from .inputs import Recipes, column, distinct, stays_lazy
from .priors import Priors, with_priors

_DAY, _SIDES = np.timedelta64(1, "D"), ("first", "second")


def _tabled(name: str, side: Any) -> Any:
    """A Dask column that may hold lists of players, with a column for each place in the largest team."""
    if not (name in _SIDES and is_dask(side) and side.ndim == 1 and side.dtype == np.dtype(object)):
        return side
    is_series = hasattr(side, "map_partitions")
    sizes = (side.values if is_series else side).map_blocks(partial(_most_players, name), chunks=(1,), dtype=int)
    width = int(sizes.max().compute())

    def spread(part: Any) -> Any:
        table = np.full((len(part), width), None)
        if len(part):
            roster = _roster(name, read(part))
            table[:, : roster.shape[1]] = roster
        return type(part.to_frame())(table, part.index, dtype=object) if is_series else table

    if is_series:
        return side.map_partitions(spread, meta=spread(side.head(0)))
    return side.map_blocks(spread, new_axis=1, chunks=(side.chunks[0], (width,)), meta=np.zeros((0, 0), object))


def _most_players(name: str, part: np.ndarray) -> np.ndarray:
    return np.array([_roster(name, read(part)).shape[1] if len(part) else 1])


def _skills_of(name: str, side: Any, time: Any = None) -> np.ndarray:
    """(games, players): the label of each player's skill, which with `time` is that of an appearance."""
    players = _filled(_roster(name, read(side)))
    if time is None:
        return players
    times = _shown(as_array(read(time))).repeat(players.shape[1])
    return np.fromiter(zip(players.ravel().tolist(), times.tolist()), object, players.size).reshape(players.shape)


_RECIPES: Recipes = {
    "outcome": ("outcome", lambda part: _signed(read(part))),
    **{x: ((x, "time"), partial(_skills_of, x)) for x in _SIDES},
    **{f"{x}_plays": (x, lambda part, x=x: ~gaps(_roster(x, read(part)))) for x in _SIDES},
}


@stays_lazy(
    "game",
    *_SIDES,
    "outcome",
    "time",
    labels=[*_SIDES, "outcome"],
    pairs=[(x, "time") for x in _SIDES],
    recipes=_RECIPES,
    tabled=_tabled,
)
def skill_rating(
    first: Any,
    second: Any,
    outcome: Any,
    time: Any = None,
    *,
    mean: float = 25.0,
    sd: float = 25 / 3,
    performance_sd: float = 25 / 6,
    draw_probability: float | None = None,
    drift: float | None = None,
    priors: Priors = None,
) -> FactorGraph:
    """TrueSkill (Herbrich et al., 2006), and with `time`, TrueSkill Through Time (Dangauthier et al., 2007).

    In each game a player performs at their skill plus noise, and a side at the sum over its players. The side that
    performs better wins, unless the difference is within a margin. It is fitted by expectation propagation.

    Parameters
    ----------
    first, second : (games,) or (games, players)
        Each side's player, by any label. For teams, a list of players for each game, or a table with gaps.
    outcome : (games,)
        1 if the first side won, 0 for a draw, -1 if it lost, and NaN for a game that is yet to be predicted.
        Or booleans, for whether it won.
    time : (games,), optional
        Numbers or dates, in any order. Each skill is then a random walk, over the times at which its player plays.
    mean, sd
        Of a new player's skill.
    performance_sd
        Of a player's performance about their skill.
    draw_probability
        Between sides of equal skill. By default, the share of the games that were drawn.
    drift
        The sd of a skill's change in one unit of time, or in a day. By default a skill wanders by one
        `performance_sd` over a career of typical length.
    priors
        With no `time`, another prior for `skill`, as in `{"skill": vmp.Normal(0, sd=1)}`.

    Returns
    -------
    FactorGraph
        With `skill` (players,) and the observed `outcome`. With `time`, `skill` lies on the plate `appearance`, which
        is labelled by (player, time); `g["skill"][g["latest"]]` is then each player's last. New data gives `first`
        and `second` by the labels of that plate, and for teams of unequal sizes also `first_plays` and `second_plays`.
        A newcomer has the prior, if the new data lists its players as `"player": vmp.Plate(names)`. With `time`, give a
        newcomer's game to the model, with NaN for its outcome.

    Examples
    --------
    >>> skill = vmp.infer(vmp.models.skill_rating(["Ann"], ["Bo"], [1]))["skill"]
    >>> skill.mean.round(3), skill.sd.round(3)
    (array([29.205, 20.795]), array([7.194, 7.194]))
    """
    for name, value in {"sd": sd, "performance_sd": performance_sd, "drift": 1 if drift is None else drift}.items():
        if not (isinstance(value, Real) and 0 < value < np.inf):
            raise ModelError(f"{name} must be a positive number, and {value!r} is not.")
    if drift is not None and time is None:
        raise ModelError("drift is a change of skill in time. Pass time=, or leave it out.")
    rows, given = together({"first": _listed(first), "second": _listed(second), "outcome": outcome, "time": time})
    g = FactorGraph()
    game = g.plate("game", rows)
    for name, found in given.items():
        if found.shape[:1] != (len(game),) or found.ndim > 1 + (name in _SIDES):
            raise DataError(f"{name!r} has shape {found.shape}, and needs one entry for each of {len(game):,} games.")
    sides = {name: _roster(name, given[name]) for name in _SIDES}
    rosters = np.concatenate(list(sides.values()), 1)
    player = g.plate("player", distinct(rosters))
    places = np.nan_to_num(player.states(rosters), nan=-1).astype(np.intp)
    _require_each_once(places, player)
    if time is None:
        plate, skill = player, g.add("skill", Normal(mean, sd=sd), player)
    else:
        plate, places, elapsed = _appearances(g, places, given["time"])
        drift = drift or performance_sd / _career(elapsed, plate.starts) ** 0.5
        step = g.data("elapsed", np.where(elapsed > 0, elapsed, 1.0), plate, setting=True) * drift**2
        skill = g.chain("skill", Normal(mean, sd=sd), lambda previous: Normal(previous, variance=step), along=plate)

    ours, theirs = np.split(places, [sides["first"].shape[1]], 1)
    (one, size), (other, rivals) = _side(g, "first", ours, skill), _side(g, "second", theirs, skill)
    results = _signed(given["outcome"])
    cutpoints = _cutpoints(results, given["outcome"].whole, draw_probability)
    result = g.plate("result", [-1, 0, 1] if len(cutpoints) > 1 else [-1, 1])
    density = Ordinal(probits=(one - other) * ((size + rivals) ** -0.5 / performance_sd), cutpoints=cutpoints)
    g.add("outcome", density, game, observed=result.states(results), rule="ep").categories = result
    return with_priors(g, priors)


def _listed(side: Any) -> Any:
    """Teams that are lists of any lengths, as a column of them."""
    return np.fromiter(side, dtype=object) if isinstance(side, list | tuple) else side


def _roster(name: str, side: Table) -> np.ndarray:
    """(games, players), with None where a team has fewer."""
    with about(name):
        labels = as_array(side)
    if labels.ndim == 1 and labels.dtype.kind == "O" and set(map(type, labels)) & {list, tuple, set, np.ndarray}:
        teams = [list(team) if isinstance(team, list | tuple | set | np.ndarray) else [team] for team in labels]
        labels = np.full((len(teams), max(1, *map(len, teams))), None)
        for row, team in zip(labels, teams):
            row[: len(team)] = team
    labels = labels if labels.ndim == 2 else labels[:, None]
    if (empty := gaps(labels).all(1)).any():
        raise DataError(f"{name!r} has no player{at(first_of(empty))}. Drop that game.")
    return labels


def _filled(roster: np.ndarray) -> np.ndarray:
    """With a team's first player in each of its gaps."""
    absent = gaps(roster)
    return np.where(absent, np.take_along_axis(roster, absent.argmin(1)[:, None], 1), roster)


def _require_each_once(places: np.ndarray, player: Any) -> None:
    ordered = np.sort(places, 1)
    if (twice := (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any():
        row, slot = first_of(twice)
        name = player.index[[ordered[row, slot]]].tolist()[0]
        raise DataError(f"{name!r} plays twice in the game{at((row,))}. Correct that game.")


def _appearances(g: FactorGraph, places: np.ndarray, time: Table) -> tuple[Any, np.ndarray, np.ndarray]:
    """The plate of each player's times, end to end; the rosters' places on it; and the time since the one before."""
    with about("time"):
        times = as_array(time)
    if (missing := gaps(times)).any():
        raise DataError(f"'time' is missing{at(first_of(missing))}. Drop that game.")
    times, ticks = np.unique(times, return_inverse=True)
    present = places >= 0
    keys, found = np.unique((places * len(times) + ticks[:, None])[present], return_inverse=True)
    places = np.full(places.shape, -1)
    places[present], (who, when), player = found, np.divmod(keys, max(len(times), 1)), g["player"]
    pairs = np.fromiter(zip(player.index[who].tolist(), _shown(times)[when].tolist()), dtype=object, count=len(keys))
    plate = Plate(Labels(pairs, ("player", "time")), lengths=np.bincount(who), name="appearance")
    plate = g.put(plate.changed(is_uneven=True))
    g.data("latest", pairs[plate.starts[1:] - 1], player, setting=True)
    clock = _clock(times)[when]
    return plate, places, clock - clock[plate.previous]


def _shown(times: np.ndarray) -> np.ndarray:
    return times.astype("M8[us]") if times.dtype.kind == "M" else times


def _clock(times: np.ndarray) -> np.ndarray:
    """Sorted numbers as they are, and dates in days."""
    if times.dtype.kind == "O" and len(times) and hasattr(times[0], "toordinal"):
        times = np.array([time - times[0] for time in times], dtype="m8[us]")
    if times.dtype.kind in "Mm":
        times = times.astype(f"{times.dtype.kind}8[us]")
        return (times - times[:1]) / _DAY
    if len(times) and isinstance(times[0], str):
        raise DataError("'time' holds text. Give numbers or dates, as pandas.to_datetime makes.")
    return column("time", times).values


def _career(elapsed: np.ndarray, starts: np.ndarray) -> float:
    """The time from a player's first game to their last, on average over the appearances."""
    return float(np.add.reduceat(elapsed, starts[:-1]) @ np.diff(starts) / len(elapsed)) or 1.0 if len(elapsed) else 1.0


def _side(g: FactorGraph, name: str, places: np.ndarray, skill: Any) -> tuple[Any, Any]:
    """The sum of a side's skills, and their number."""
    labels = skill.plates[0].index[_filled(np.where(places < 0, np.nan, places)).astype(np.intp)]
    if places.shape[1] == 1:
        return skill[g.data(name, labels[:, 0], "game")], 1
    plates = "game", g.plate(f"{name}_slot", places.shape[1])
    each = skill[g.data(name, labels, plates)]
    if (places >= 0).all():
        return plate_sum(each, plates[1]), places.shape[1]
    plays = g.data(f"{name}_plays", 1.0 * (places >= 0), plates)
    return plate_sum(plays * each, plates[1]), plate_sum(plays, plates[1])


def _signed(outcome: Table) -> np.ndarray:
    values = column("outcome", outcome).values
    return 2.0 * values - 1 if as_array(outcome).dtype.kind == "b" else values


def _cutpoints(outcome: np.ndarray, whole: Any, draw_probability: Any) -> np.ndarray:
    """In sds of the difference of performances. If `outcome` is a sample with every value, `whole` is all of them."""
    if (bad := ~(np.isin(outcome, (-1, 0, 1)) | np.isnan(outcome))).any():
        raise DataError(
            f"'outcome' is {outcome[bad][0]:g}{at(first_of(bad))}, and must be 1, 0 or -1. For scores, pass the sign "
            "of their difference."
        )
    drawn = outcome == 0
    whole = whole if whole is not None and drawn.any() else outcome
    draws, wins, games = computed((whole == 0).sum(), (whole == 1).sum(), np.isfinite(whole).sum())
    if draw_probability is None and draws > max(0.5 * wins, 4) and not (outcome == -1).any():
        raise DataError(
            "'outcome' holds only 1 and 0, and 0 is a draw. If it stands for a loss, make it -1. If those games were "
            "drawn, pass draw_probability=."
        )
    chance = draws / (games + 1) if draw_probability is None else draw_probability
    if not (isinstance(chance, Real) and 0 <= float(chance) < 1):
        raise ModelError(f"draw_probability must be at least 0 and under 1, and {chance!r} is not.")
    if not chance and drawn.any():
        raise DataError(f"'outcome' is a draw{at(first_of(drawn))}, and draw_probability is 0. A loss is -1.")
    return ndtri(0.5 + 0.5 * float(chance) * np.array([-1, 1])) if chance else np.zeros(1)
