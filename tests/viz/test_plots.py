"""The plots show the numbers that they were given."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import vmp
from tests.benchmarks.harness import plain_fit
from tests.viz.graphs import faithful, hostile
from vmp import viz
from vmp.families.averaged import SCORES, Tabulated
from vmp.fitting import recording


@pytest.fixture
def ax():
    return Figure(figsize=(6, 3.5), layout="constrained").add_subplot()


@pytest.fixture(scope="module")
def fit():
    return plain_fit(faithful(), 8)


def prior(distribution, size=None):
    g = vmp.FactorGraph()
    g.add("v", distribution, plates=() if size is None else g.plate("row", size))
    return vmp.infer(g)["v"]


@pytest.mark.parametrize("by", ["sweep", "update", "time"])
def test_elbo_of_several_runs(fit, ax, by):
    other = plain_fit(faithful(), 3, schedule="random")
    assert viz.plot_elbo({"_first": fit, "second": other}, ax, by=by) is ax
    x = {"sweep": [1, 2, 3], "update": [279, 558, 837], "time": other.history.seconds}[by]
    np.testing.assert_allclose(ax.lines[1].get_xydata(), np.c_[x, other.trace])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_first", "second"]
    assert ax.lines[0].get_linestyle() != ax.lines[1].get_linestyle()


def test_the_schedule_has_a_bar_for_each_update(ax):
    viz.plot_schedule(plain_fit(faithful(), 3, schedule=lambda engine: ["z", "mean", ("z", slice(68))]), ax, sweeps=2)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["z", "mean"]
    np.testing.assert_allclose([bar.get_x() for bar in ax.patches], 0.5 + np.arange(6) / 3)
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], [0.8, 0.8, 0.2] * 2)


def test_the_schedule_shows_which_elements_and_says_when_it_is_cut_short(ax):
    fit = plain_fit(faithful(), 3, schedule=lambda engine: [("z", [0, 1, 200]), "mean"])
    viz.plot_schedule(fit, ax, sweeps=1)
    marks = [[path.vertices[:, 1].min(), path.vertices[:, 1].max()] for path in ax.collections[0].get_paths()]
    np.testing.assert_allclose((np.array(marks) + 0.4) / 0.8 * 272, [[0, 2], [200, 201]], atol=1e-9)
    assert ax.get_xlabel() == "sweep (cut short: the first 1 of 3)"
    assert viz.plot_schedule(fit, ax, sweeps=3).get_xlabel() == "sweep"


def test_the_schedule_says_where_the_record_ends(ax, monkeypatch):
    monkeypatch.setattr(recording, "MOST_STEPS", 5)
    monkeypatch.setattr(recording, "MOST_WATCHED", 2)
    label = viz.plot_schedule(plain_fit(faithful(), 4, schedule=lambda engine: [("z", [3]), "mean"]), ax).get_xlabel()
    assert label == "sweep (cut short: the first 5 updates, of 4 sweeps)\ngrey: how many elements, but not which"


def test_residual_lines_add_up_to_the_rise_of_the_elbo(fit, ax):
    viz.plot_residuals(fit, ax)
    np.testing.assert_allclose(np.nansum([line.get_ydata() for line in ax.lines], 0)[1:5], np.diff(fit.trace)[:4])


@pytest.mark.parametrize(
    "distribution, density, tolerance",
    [
        (vmp.Normal(np.array([1.0, -2.0]), sd=0.5), stats.norm(-2, 0.5).pdf, 1e-9),
        (vmp.Gamma(3, rate=2), stats.gamma(3, scale=0.5).pdf, 1e-9),
        (vmp.Dirichlet([2, 3, 4]), stats.beta(4, 5).pdf, 1e-9),
        (vmp.Bernoulli(0.3), stats.bernoulli(0.3).pmf, 1e-9),
        (vmp.Poisson(4.0), stats.poisson(4).pmf, 1e-9),
        (vmp.Wishart(5, np.eye(2)), stats.chi2(5).pdf, 0.01),
    ],
)
def test_densities_match_scipy(ax, distribution, density, tolerance):
    x, y = viz.plot_density(prior(distribution, 2), ax).lines[-1].get_xydata().T
    np.testing.assert_allclose(y, density(x.round() if density.__name__ == "pmf" else x), atol=tolerance)


def test_intervals_of_chosen_elements(fit, ax):
    viz.plot_intervals(fit["mean"], ax, level=0.5, elements=np.s_[:, 1])
    ends = np.array(ax.collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(ends.T, np.array(fit["mean"].interval(0.5))[..., 1])
    assert ax.get_yticklabels()[2].get_text() == "mean[2, 1]"


def test_a_long_plate_is_thinned(ax):
    viz.plot_intervals(prior(vmp.Normal(3, sd=1), 100_000), ax)
    x, y = ax.lines[0].get_xydata().T
    assert len(x) <= 2000 and x[-1] > 99_000 and np.allclose(y, 3)


def test_hinton_areas_are_magnitudes(ax):
    squares = viz.plot_hinton([[4, -1], [0, 2]], ax).collections[0]
    areas = np.array([np.ptp(path.vertices, axis=0).prod() for path in squares.get_paths()])
    np.testing.assert_allclose(4 * areas / areas[0], [4, 1, 0, 2])
    assert (squares.get_facecolor()[1] == 1).all() and not (squares.get_facecolor()[0] == 1).all()


@pytest.mark.filterwarnings("ignore:Glyph", "ignore:Matplotlib currently")
@pytest.mark.parametrize(
    "plot", [viz.plot_schedule, viz.plot_residuals, lambda fit, ax: viz.plot_density(fit["$x^{$"], ax)]
)
def test_hostile_names_are_neither_mathematics_nor_cut_off(ax, plot):
    plot(plain_fit(hostile(), 2), ax).figure.draw_without_rendering()
    extent = ax.get_tightbbox()
    assert ax.figure.bbox.contains(*extent.min) and ax.figure.bbox.contains(*extent.max)


def test_faults_are_named(fit, ax):
    for call, message in [
        (lambda: viz.plot_elbo(fit, ax, by="epoch"), "by is one of"),
        (lambda: viz.plot_schedule(vmp.Engine(faithful()).posterior(), ax), "vmp.infer"),
        (lambda: viz.plot_density(fit, ax), "fit\\['mean'\\]"),
        (lambda: viz.plot_hinton([[np.nan]], ax), "finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_density_of_a_prediction_that_is_a_mixture_over_draws():
    g = vmp.FactorGraph()
    level = g.add("level", vmp.Normal(0, sd=1))
    g.add("y", vmp.Normal(level, sd=1), observed=2.0)
    g.add("count", vmp.Poisson(vmp.exp(level + g.data("shift", [0.0, 1.0], g.plate("site", 2)))), "site")
    x, y = viz.plot_density(vmp.infer(g)["count"], Figure().add_subplot(), elements=1).lines[0].get_data()
    assert x @ y == pytest.approx(np.exp(2.25), rel=0.05)  # a log-normal rate, with mean 1 + 1 and variance 1/2


@pytest.mark.parametrize("modes", [1, 2])
def test_a_noisy_table_of_quantiles_is_drawn_smooth_and_keeps_its_modes(modes, ax):
    g = vmp.FactorGraph()
    variable, rng = g.add("x", vmp.Normal(0, sd=1)), np.random.default_rng(0)
    centres = 8.0 * np.arange(modes)
    draws = rng.normal(rng.choice(centres, 20_000))
    table = np.quantile(draws, stats.norm.cdf(SCORES))
    marginal = vmp.infer(g)["x"]
    marginal.distribution = Tabulated(variable.family, np.array(draws.mean()), np.array(draws.var()), table, np.False_)
    x, y = viz.plot_density(marginal, ax).lines[0].get_data()
    exact = stats.norm.pdf(x[:, None], centres).mean(1)
    assert abs(y - exact).sum() <= abs(marginal.distribution.pdf(x) - exact).sum()
    assert (y[abs(x - 4) < 0.8] < 0.01).all()
    assert modes == 2 or np.count_nonzero(np.diff(np.sign(np.diff(y[abs(x) < 2])))) == 1


def test_a_finite_peak_at_an_edge_is_shown_whole(ax):
    assert viz.plot_density(prior(vmp.Gamma(1, rate=1)), ax).get_ylim()[1] > 1


def test_an_expression_that_has_only_draws_is_a_histogram():
    g = vmp.FactorGraph()
    rate = g.add("rate", vmp.Gamma(20, rate=10))
    g.add("y", vmp.Poisson(rate), observed=2)
    x, y = viz.plot_density(vmp.infer(g)[1 / rate], Figure().add_subplot()).lines[0].get_data()
    np.testing.assert_allclose(y, stats.invgamma.pdf(x, 22, scale=11), atol=0.3)
