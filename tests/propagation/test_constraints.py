"""Hard constraints on Gaussian expressions, against truncated normals, TrueSkill and rejection sampling."""

import numpy as np
import pytest
from scipy import stats

import vmp


def standard(condition, mean=0.0, sd=1.0):
    g = vmp.FactorGraph()
    g.constrain("holds", condition(g.add("x", vmp.Normal(mean, sd=sd))))
    return g


@pytest.mark.parametrize(
    ("low", "high", "condition"),
    [
        (0.5, np.inf, lambda x: x > 0.5),
        (0.5, np.inf, lambda x: np.float64(1) <= 2 * x),
        (-np.inf, -1, lambda x: x < -1),
        (40, np.inf, lambda x: x > 40),
        (-0.3, 2, lambda x: vmp.between(x, -0.3, 2)),
        (3, 3.01, lambda x: vmp.between(x, 3, 3.01)),
    ],
)
def test_one_constraint_is_exact(low, high, condition):
    fit, truth = vmp.infer(standard(condition)), stats.truncnorm(low, high)
    assert fit.converged and fit.elbo == -np.inf
    assert (fit["x"].mean, fit["x"].var) == pytest.approx((truth.mean(), truth.var()), rel=1e-5)
    assert fit.log_evidence == pytest.approx(stats.norm.logpdf(truth.mean()) - truth.logpdf(truth.mean()), abs=1e-5)
    assert fit["x"].interval() == pytest.approx(truth.interval(0.95), abs=0.01 * truth.std())


@pytest.mark.parametrize(("mean", "sd"), [(1e9, 1.0), (0.0, 1e-8), (3e8, 1e8)])
def test_units_do_not_matter(mean, sd):
    found = vmp.infer(standard(lambda x: x > mean + 0.5 * sd, mean, sd))["x"]
    assert ((found.mean - mean) / sd, found.var / sd**2) == pytest.approx((1.141, 0.2685), abs=1e-3)


@pytest.mark.parametrize(("q", "rule"), [("auto", None), ("mean-field", None), ("mean-field", "ep")])
@pytest.mark.parametrize(
    ("rivals", "drawn", "chance", "mean", "sd"),
    [(1, False, 0.0, 29.205, 7.194), (1, True, 0.1, 25.0, 6.457), (2, False, 0.1, 33.730, 7.317)],
)
def test_trueskill(q, rule, rivals, drawn, chance, mean, sd):
    """The values of the trueskill package. With rule="ep", the performances are variables, as in its paper."""
    g, noise = vmp.FactorGraph(), 25 / 6 * (1 + rivals) ** 0.5
    player = g.plate("player", 1 + rivals)
    skill = g.add("skill", vmp.Normal(25, sd=25 / 3), player)
    sign = g.data("sign", [1] + [-1] * rivals, player)
    if rule:
        gap = vmp.sum(sign * g.add("performance", vmp.Normal(skill, sd=25 / 6), player), over=player)
    else:
        gap = vmp.sum(sign * skill, over=player) + g.add("luck", vmp.Normal(0, sd=noise))
    margin = stats.norm.ppf(0.5 + chance / 2) * noise
    g.constrain("result", vmp.between(gap, -margin, margin) if drawn else gap > margin)
    found = vmp.infer(g, q=q, rule=rule)["skill"]
    assert (found.mean[0], found.sd[0]) == pytest.approx((mean, sd), abs=1.5e-3)


@pytest.mark.parametrize("q", ["auto", "mean-field"])
def test_a_chain_held_above_zero(q):
    g = vmp.FactorGraph()
    time = g.plate("time", 5)
    x = g.chain("x", vmp.Normal(0.5, sd=1), lambda before: vmp.Normal(0.8 * before, sd=0.6), time)
    g.constrain("above", x > 0, plates=time)
    paths = np.random.default_rng(0).normal(0, [1, 0.6, 0.6, 0.6, 0.6], (200_000, 5)) + [0.5, 0, 0, 0, 0]
    for step in range(1, 5):
        paths[:, step] += 0.8 * paths[:, step - 1]
    kept, fit = paths[(paths > 0).all(1)], vmp.infer(g, q=q)
    assert fit["x"].mean == pytest.approx(kept.mean(0), abs=0.015)
    assert fit["x"].sd == pytest.approx(kept.std(0), rel=0.06)
    assert fit.log_evidence == pytest.approx(np.log(len(kept) / len(paths)), abs=0.04)


@pytest.mark.parametrize("learned", [False, True])
def test_every_read_of_many_bounded_entries_keeps_within_the_bounds(learned, tmp_path):
    g, floors = vmp.FactorGraph(), np.linspace(-1, 2, 50)
    row, sd = g.plate("row", 50), g.add("sd", vmp.Gamma(2, rate=2)) if learned else 1.0
    x = g.add("x", vmp.Normal(np.zeros(2), sd=1), row)
    g.constrain("over", x[..., 1] > g.data("floor", floors, row), plates=row)
    g.add("y", vmp.Normal(x[..., 0], sd=sd), row, observed=np.sin(floors))
    vmp.infer(g).save(tmp_path / "fit.vmp")
    fit, truth = vmp.load(tmp_path / "fit.vmp"), stats.truncnorm(floors, np.inf)
    assert (fit.mixture is not None) == learned
    assert np.array(fit["x"].interval())[..., 1] == pytest.approx(np.array(truth.interval(0.95)), abs=1e-3)
    assert (fit[2 * fit.graph["x"][..., 1]].interval()[0] > 2 * floors).all()
    for draws in (fit["x"].sample(2000, seed=0), fit.sample(2000, "x", seed=0), fit.predict("x").sample(2000, seed=0)):
        assert (draws[..., 1] >= floors).all() and draws[..., 1].mean(0) == pytest.approx(truth.mean(), abs=0.07)
        assert draws[..., 0].min() < -1


def test_constraints_added_in_a_loop_give_order_statistics():
    g = vmp.FactorGraph()
    xs = [g.add(f"x{i}", vmp.Normal(0, sd=1)) for i in range(10)]
    for i in range(9):
        g.constrain(f"order {i}", xs[i] < xs[i + 1])
    ordered, fit = np.sort(np.random.default_rng(0).normal(size=(100_000, 10))), vmp.infer(g)
    assert [fit[x].mean for x in xs] == pytest.approx(ordered.mean(0), abs=0.015)
    assert [fit[x].sd for x in xs] == pytest.approx(ordered.std(0), rel=0.05)
    assert fit.log_evidence == pytest.approx(-np.log(np.arange(1, 11)).sum(), abs=0.1)


def test_a_vector_is_constrained_in_each_coordinate_and_ends_may_be_latent():
    g = vmp.FactorGraph()
    x = g.add("x", vmp.Normal(np.array([0.0, 1.0, -1.0]), sd=1))
    g.constrain("inside", vmp.between(x[..., 0], x[..., 1], x[..., 2]))
    g.constrain("over", g.add("v", vmp.Normal(np.zeros(2), sd=1)) > np.array([0.5, -9]))
    draws = np.random.default_rng(0).normal([0, 1, -1], 1, (1_000_000, 3))
    kept, fit = draws[(draws[:, 1] < draws[:, 0]) & (draws[:, 0] < draws[:, 2])], vmp.infer(g)
    assert np.array([fit["x"].mean, fit["x"].sd]) == pytest.approx(np.array([kept.mean(0), kept.std(0)]), abs=0.015)
    assert fit["v"].mean == pytest.approx([1.141, 0], abs=1e-3)


def test_contradictions_are_named():
    g = standard(lambda x: x > 1)
    g.constrain("under", g["x"] < 0)
    with pytest.raises(vmp.DataError, match="cannot hold"):
        vmp.infer(g)


def test_new_elements_are_constrained_too():
    g = vmp.FactorGraph()
    row = g.plate("row", 2)
    x = g.add("x", vmp.Normal(g.add("centre", vmp.Normal(0, sd=1e-4)), sd=1), row)
    g.constrain("over", x > g.data("floor", [0.0, 1.0], row), plates=row)
    g.add("y", vmp.Normal(x, sd=1e3), row, observed=[0.0, 0.0])
    fit, floors = vmp.infer(g), np.array([0.5, 2.0, -1.0])
    assert fit.predict("x", {"floor": floors}).mean == pytest.approx(stats.truncnorm(floors, np.inf).mean(), abs=1e-3)
    assert (fit.predict("x", {"floor": floors}).interval(0.999)[0] > floors).all()
    assert fit.score({"floor": floors}) == pytest.approx(stats.norm.logsf(floors), abs=1e-3)


def test_it_is_saved_summarised_and_drawn(tmp_path):
    fit = vmp.infer(standard(lambda x: vmp.between(x, 0, 1)))
    fit.save(tmp_path / "fit.vmp")
    assert vmp.load(tmp_path / "fit.vmp")["x"].sd == fit["x"].sd
    assert "0.282" in str(fit.summary()) and "holds" in fit.graph.to_dot()
    assert "holds" in fit.report(tmp_path / "fit.html").read_text()


def test_what_cannot_be_served_is_refused():
    g = standard(lambda x: x > 0)
    with pytest.raises(vmp.ModelError, match="vmp.between"):
        g.constrain("chained", 0 < g["x"] < 1)
    with pytest.raises(vmp.ModelError, match="not a condition"):
        g.constrain("plain", g["x"])
    with pytest.raises(vmp.ModelError, match="high must be over low"):
        g.constrain("empty", vmp.between(g["x"], 1, 1))
    with pytest.raises(vmp.ModelError, match="tied by the undirected factor 'holds'"):
        vmp.sample_prior(g)
    means = g.add("means", vmp.Normal(0, sd=1), g.plate("state", 2))
    g.constrain("gated", means[g.add("z", vmp.Bernoulli(0.5))] > 0)
    with pytest.raises(vmp.ModelError, match="'gated'.*latent Bernoulli variable 'z'.*probits"):
        vmp.infer(g)


def test_two_references_to_one_element_are_refused_unless_joint():
    g = vmp.FactorGraph()
    skill, game = g.add("skill", vmp.Normal(0, sd=1), g.plate("player", 3)), g.plate("game", 2)
    g.constrain("won", skill[g.data("a", [0, 1], game)] + skill[g.data("b", [2, 1], game)] > 1, plates=game)
    with pytest.raises(vmp.ModelError, match="one element at.*1.*g.joint"):
        vmp.infer(g, q="mean-field")
    g.joint(skill)
    assert vmp.infer(g, q="mean-field")["skill"].mean[1] == pytest.approx(1.141, abs=1e-3)


def test_a_start_that_breaks_the_constraint_does_no_harm():
    assert vmp.infer(standard(lambda x: x > 0.5), init={"x": -3})["x"].mean == pytest.approx(1.141, abs=1e-3)


def test_an_interval_alone_is_a_uniform_prior():
    g = vmp.FactorGraph()
    g.constrain("inside", vmp.between(g.variable("x", vmp.families.Gaussian()), 0, 1))
    found = vmp.infer(g)["x"]
    assert (found.mean, found.var) == pytest.approx((0.5, 1 / 12), abs=1e-4)
