"""Global discrete choices and `g.when`, against Beta and Gamma integrals."""

import numpy as np
import pytest
from scipy import special, stats

import vmp

TWO_RATES = 0.7549  # 1 of 5 controls and 4 of 5 treated; the Infer.NET tutorial's clinical trial


def trial(names=("control", "treated")):
    g = vmp.FactorGraph()
    effective = g.add("effective", vmp.Bernoulli(0.5))
    with g.when(effective, 1):
        g.add("control", vmp.Binomial(5, g.add("p control", vmp.Beta(1, 1))), observed=1)
        g.add("treated", vmp.Binomial(5, g.add("p treated", vmp.Beta(1, 1))), observed=4)
    with g.when(effective, 0):
        p = g.add("p", vmp.Beta(1, 1))
        for name, count in zip(names, (1, 4)):
            g.add(name, vmp.Binomial(5, p), observed=count)
    return g


@pytest.mark.parametrize("q", ["auto", "mean-field"])
@pytest.mark.parametrize("names", [("control", "treated"), ("a", "b")])
def test_submodels_carry_their_evidence(names, q):
    fit = vmp.infer(trial(names), q=q)
    assert np.isclose(fit["effective"].probs[1], TWO_RATES, atol=1e-4)
    assert np.allclose([fit[x].mean for x in ("p control", "p treated", "p")], [2 / 7, 5 / 7, 0.5])
    assert np.allclose([fit.elbo, fit.log_evidence], np.log(0.5 / 36 + 0.5 * 25 * special.beta(6, 6)))
    assert fit.most_probable() == {"effective": 1} and fit.converged


def test_answers_average_over_submodels(tmp_path):
    vmp.infer(trial()).save(tmp_path / "fit.vmp")
    fit = vmp.load(tmp_path / "fit.vmp")
    assert np.isclose(fit.predict("treated").mean, 5 * (TWO_RATES * 5 / 7 + (1 - TWO_RATES) / 2), atol=1e-3)
    draws = fit.sample(4000, seed=0)
    assert abs(draws["effective"].mean() - TWO_RATES) < 0.03 and abs(draws["p treated"].mean() - 5 / 7) < 0.01
    assert np.isclose(fit.summary().to_pandas().loc["p control", "upper"], stats.beta(2, 5).ppf(0.975))
    assert np.isclose(vmp.infer(fit.graph, init=fit).elbo, fit.elbo)
    assert vmp.compare([fit, vmp.infer(trial(("a", "b")))]).weight == pytest.approx([0.5, 0.5])


def test_blocks_nest_and_share_variables():
    """A count is Poisson(rate), Poisson(2 rate), or Poisson(2 rate + nothing learned)."""
    g = vmp.FactorGraph()
    rate, outer = g.add("rate", vmp.Gamma(2, rate=1)), g.add("outer", vmp.Bernoulli(0.3))
    with g.when(outer, 0):
        g.add("y", vmp.Poisson(rate), observed=7)
    with g.when(outer, 1):
        inner = g.add("inner", vmp.Categorical([0.4, 0.6]))
        for state in (0, 1):
            with g.when(inner, state):
                g.add("y", vmp.Poisson((2 + state) * rate), observed=7)
    fit, times = vmp.infer(g), np.array([1, 2, 3])
    joint = np.array([0.7, 0.12, 0.18]) * stats.nbinom.pmf(7, 2, 1 / (1 + times))
    chances = joint / joint.sum()
    assert np.isclose(fit.log_evidence, np.log(joint.sum()))
    assert np.allclose([fit["outer"].mean, fit["rate"].mean], [1 - chances[0], chances @ (9 / (1 + times))])
    assert np.allclose(fit["inner"].probs, joint[1:] / joint[1:].sum())
    assert np.isclose(chances @ stats.gamma.cdf(fit["rate"].interval()[1], 9, scale=1 / (1 + times)), 0.975)


def test_a_schedule_a_start_and_a_callback_serve_every_submodel():
    seen = []
    fit = vmp.infer(
        trial(), lambda engine: ["effective", "p", "p control", "p treated"], init={"p": 0.3}, callback=seen.append
    )
    assert np.isclose(fit["effective"].probs[1], TWO_RATES, atol=1e-4) and len(set(map(id, seen))) == 2
    assert vmp.infer(trial(), callback=lambda engine: True).stop_reason == "callback"


def test_faults_are_refused():
    g = trial()
    with pytest.raises(vmp.ModelError, match="vmp.infer"):
        vmp.Engine(g)
    with pytest.raises(vmp.ModelError, match="on no plate"), g.when(g["p"], 0):
        pass
    with pytest.raises(vmp.ModelError, match="0 to 1"), g.when("effective", 2):
        pass
    with pytest.raises(vmp.ModelError, match="is taken"), g.when("effective", 1):
        g.add("control", vmp.Binomial(5, 0.5), observed=1)
    with pytest.raises(vmp.DataError, match="other observations"), g.when("effective", 0):
        g.add("p control", vmp.Beta(1, 1), observed=0.5)
    g.add("stray", vmp.Bernoulli(g["p"]), observed=1)
    with pytest.raises(vmp.ModelError, match="does not exist when effective = 1"):
        vmp.infer(g)


def test_a_change_point_is_exact():
    counts = np.array([4, 6, 3, 5, 2, 3, 1, 2, 0, 1])
    g = vmp.FactorGraph()
    year, when, era = g.plate("year", 10), g.plate("when", 9), g.plate("era", 2)
    change, rate = g.add("change", vmp.Categorical(np.full(9, 1 / 9))), g.add("rate", vmp.Gamma(1, rate=0.5), era)
    eras = g.data("eras", 1 * (np.arange(10) > np.arange(9)[:, None]), (when, year))
    g.add("y", vmp.Poisson(rate[eras][change]), year, observed=counts)
    fit, early, spans = vmp.infer(g), np.cumsum(counts)[:-1], np.arange(1, 10)
    sides = (early, spans), (counts.sum() - early, 10 - spans)
    exact = special.softmax(sum(special.gammaln(1 + k) - (1 + k) * np.log(0.5 + n) for k, n in sides))
    assert np.allclose(fit["change"].probs, exact)
    assert np.allclose(fit["rate"].mean, [exact @ ((1 + k) / (0.5 + n)) for k, n in sides])
    assert vmp.infer(g, q="mean-field").elbo < fit.elbo == pytest.approx(fit.log_evidence)


def test_a_choice_above_a_counted_plate_is_exact():
    g, counts, flips = vmp.FactorGraph(), np.array([7, 3]), np.array([[0.7, 0.3], [0.4, 0.6]])
    row, state = g.plate("row", 2, counts=counts), g.plate("state", 2)
    choice, table = g.add("choice", vmp.Bernoulli(0.5)), g.data("table", flips, state)
    hidden = g.add("hidden", vmp.Categorical(table[choice]), row)
    g.add("seen", vmp.Categorical(table[hidden]), row, observed=[0, 1])
    assert np.allclose(vmp.infer(g)["choice"].probs, special.softmax(np.log(flips @ flips) @ counts))
