"""`vmp.models.skill_rating`, against the trueskill package's values and rejection sampling."""

import datetime

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import vmp
from vmp.models import skill_rating


@pytest.mark.parametrize("q", ["auto", "mean-field"])
@pytest.mark.parametrize(
    ("second", "outcome", "chance", "mean", "sd"),
    [("b", 1, None, 29.205, 7.194), ("b", 0, 0.1, 25.0, 6.457), (["b", "c"], 1, 0.1, 33.730, 7.317)],
)
def test_trueskills_values(q, second, outcome, chance, mean, sd):
    skill = vmp.infer(skill_rating(["a"], [second], [outcome], draw_probability=chance), q=q)["skill"]
    assert (skill.mean[0], skill.sd[0]) == pytest.approx((mean, sd), abs=1.5e-3)


@pytest.mark.parametrize("q", ["auto", "mean-field"])
def test_drifting_skills_of_unequal_teams(q):
    first, second, day = [["a"], ["a", "b"], ["b"]], [["b"], ["c"], ["c"]], np.array([4, 0, 13])
    times = np.datetime64("2020-01-01") + day
    fit = vmp.infer(skill_rating(first, second, [0, 1, -1], times, mean=0, drift=1.5, draw_probability=0.3), q=q)
    rng, steps = np.random.default_rng(0), np.array([25 / 3, 1.5 * 4**0.5, 1.5 * 9**0.5])
    a, b, c = (rng.normal(0, steps, (300_000, 3)).cumsum(1).T for _ in range(3))
    gaps = np.array([a[1] - b[1], a[0] + b[0] - c[0], b[2] - c[2]]).T / (25 / 6 * np.sqrt([2, 3, 2]))
    gaps, margin = gaps + rng.normal(size=gaps.shape), stats.norm.ppf(0.65)
    kept = (abs(gaps[:, 0]) < margin) & (gaps[:, 1] > margin) & (gaps[:, 2] < -margin)
    truth = np.array([a[0], a[1], b[0], b[1], b[2], c[0], c[2]])[:, kept]
    assert fit["skill"].mean == pytest.approx(truth.mean(1), abs=0.2 if q == "auto" else 0.7)
    if q == "auto":
        assert fit["skill"].sd == pytest.approx(truth.std(1), rel=0.03)
        assert fit.log_evidence == pytest.approx(np.log(kept.mean()), abs=0.04)
    assert fit.graph["appearance"].labels[1] == ("a", datetime.datetime(2020, 1, 5))
    assert fit.elbo < np.log(kept.mean())


def league(games=2500, players=12):
    rng = np.random.default_rng(0)
    first, time = rng.integers(players, size=games), np.arange(games)
    second, skills = (first + rng.integers(1, players, games)) % players, rng.normal(0, 0.1, (games, players)).cumsum(0)
    gaps = skills[time, first] - skills[time, second] + rng.normal(0, 25 / 6 * 2**0.5, games)
    return first, second, np.sign(gaps) * (abs(gaps) > 1), time, skills


def test_a_long_league_reaches_its_fixed_point_in_few_sweeps():
    """The skills' common level is the slow direction. There, the first skills average to the prior's mean."""
    *games, skills = league()
    fit = vmp.infer(skill_rating(*games, drift=0.1))
    plate, found = fit.graph["appearance"], fit["skill"]
    assert fit.converged and fit.sweeps < 30 and "Markov chain" in str(fit.approximation)
    assert found.mean[plate.starts[:-1]].mean() == pytest.approx(25, abs=1e-3)
    latest = found.mean[plate.locate(fit.graph["latest"].values)]
    assert np.corrcoef(latest, skills[-1])[0, 1] > 0.9


def test_tables_gaps_new_games_and_files(tmp_path):
    games = pd.DataFrame({"home": list("abcab"), "away": list("bcacc"), "result": [1, 1, 0, 1, np.nan]})
    vmp.infer(skill_rating(games.home, games.away, games.result[::-1])).save(tmp_path / "fit.vmp")
    fit = vmp.load(tmp_path / "fit.vmp")
    assert list(fit["skill"].to_pandas().sort_values().index) == ["c", "b", "a"]
    draws, margin = fit.sample(20_000, "skill", seed=0), stats.norm.ppf(0.6)
    below = stats.norm.cdf(np.array([[-margin], [margin]]) - (draws[:, 1] - draws[:, 2]) / (25 / 6 * 2**0.5)).mean(1)
    probs = np.diff(below, prepend=0, append=1)
    assert fit.predict("outcome").probs[-1] == pytest.approx(probs, abs=0.01)
    assert fit.score({"first": ["b"], "second": ["c"], "outcome": [-1]}) == pytest.approx(np.log(probs[0]), abs=0.03)


def test_a_timed_fit_is_saved_and_predicts(tmp_path):
    dates = pd.to_datetime(["2021-03-01", "2020-01-01", "2020-06-01"])
    vmp.infer(skill_rating(list("aab"), list("bba"), [1, -1, 1], dates), q="mean-field").save(tmp_path / "fit.vmp")
    fit = vmp.load(tmp_path / "fit.vmp")
    latest = fit.graph["latest"].values
    assert fit.predict("outcome", {"first": latest[:1], "second": latest[1:]}).probs[0, 0] > 0.5
    assert fit["skill"].to_pandas().index.names == ["player", "time"] and "skill" in str(fit.summary())


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((["a", "b"], ["b", "b"], [1, 1]), {}, "'b' plays twice in the game at position 1"),
        ((["a"], [None], [1]), {}, "'second' has no player"),
        ((["a"], ["b"], [3]), {}, "must be 1, 0 or -1"),
        ((["a"], ["b"], [0]), {"draw_probability": 0}, "A loss is -1"),
        ((["a"], ["b", "c"], [1]), {}, "one entry for each"),
        ((["a"], ["b"], [1], ["May"]), {}, "holds text"),
        ((["a"], ["b"], [1], [np.nan]), {}, "'time' is missing"),
        ((["a"], ["b"], [1]), {"drift": 1.0}, "Pass time="),
    ],
)
def test_faults_are_named(arguments, options, message):
    with pytest.raises((vmp.ModelError, vmp.DataError), match=message):
        skill_rating(*arguments, **options)


def test_a_loss_is_never_read_as_a_draw():
    first, second, won = list("abcabcabcabc"), list("bcabcabcabca"), np.arange(12) % 2 == 0
    flags, signs = (vmp.infer(skill_rating(first, second, x)) for x in (won, np.where(won, 1, -1)))
    assert flags.log_evidence == signs.log_evidence
    with pytest.raises(vmp.DataError, match="0 is a draw"):
        skill_rating(first, second, 1 * won)
    assert vmp.infer(skill_rating(first, second, 1 * won, draw_probability=0.5)).converged


def test_a_newcomer_has_the_prior():
    chance = stats.norm.cdf(4.205 / np.linalg.norm([7.194, 25 / 3, 25 / 6, 25 / 6]))  # from TrueSkill's values
    game = {"first": ["a"], "second": ["new"], "player": vmp.Plate(["a", "new"])}
    found = vmp.infer(skill_rating(["a"], ["b"], [1])).predict("outcome", game)
    assert found.probs[0, 1] == pytest.approx(chance, abs=1e-3)

    with pytest.raises(vmp.DataError, match="NaN for what is to be predicted"):
        vmp.infer(skill_rating(["a"], ["b"], [1], [0])).predict("outcome", {"first": [("a", 0)], "second": [("c", 0)]})
    found = vmp.infer(skill_rating(["a", "a"], ["b", "c"], [1, np.nan], [0, 0])).predict("outcome")
    assert found.probs[1, 1] == pytest.approx(chance, abs=1e-3)


def test_a_fit_with_no_finite_elbo_shows_its_evidence():
    g = vmp.FactorGraph()
    g.constrain("positive", g.add("x", vmp.Normal(0, sd=1)) > 0)
    assert repr(vmp.infer(g)).startswith(f"Fit(log_evidence={np.log(0.5):.6f}")
