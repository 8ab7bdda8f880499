"""`converged` means near the fixed point, also where small steps hide how far off that is."""

import numpy as np
import pytest
from scipy.optimize import brentq

import vmp

from . import graphs

pytestmark = pytest.mark.filterwarnings("ignore::vmp.ConvergenceWarning")


def torus(side, coupling):
    sites = np.arange(side * side).reshape(side, side)
    g = vmp.FactorGraph()
    spin, edge = (
        g.variable("spin", vmp.families.Categorical(2), g.plate("site", sites.size)),
        g.plate("edge", 2 * sites.size),
    )
    i = g.data("i", np.tile(sites.ravel(), 2), edge)
    j = g.data("j", np.ravel([np.roll(sites, 1, axis) for axis in (0, 1)]), edge)
    g.factor("coupling", vmp.Potential(coupling * np.array([[1, -1], [-1, 1]]), spin[i], spin[j]), plates=edge)
    return g


def random_walk(steps, variance):
    """A chain written in a loop, its exact posterior means, and q's sds."""
    y, g = np.random.default_rng(0).normal(size=steps).cumsum(), vmp.FactorGraph()
    level = g.add("x0", vmp.Normal(0, sd=10))
    for t in range(steps):
        level = g.add(f"x{t}", vmp.Normal(level, sd=1)) if t else level
        g.add(f"y{t}", vmp.Normal(level, variance=variance), observed=y[t])
    differences = np.diff(np.eye(steps), axis=0)
    precision = differences.T @ differences + np.eye(steps) / variance
    precision[0, 0] += 0.01
    return g, np.linalg.solve(precision, y / variance), precision.diagonal() ** -0.5


@pytest.mark.parametrize("schedule", ["cyclic", "random", "residual"])
def test_a_nearly_critical_grid_leaves_its_saddle(schedule):
    fit = vmp.infer(torus(12, 0.26), schedule, q="mean-field", restarts=1)
    magnetisation = brentq(lambda m: np.tanh(4 * 0.26 * m) - m, 1e-6, 1)
    assert fit.converged
    np.testing.assert_allclose(np.abs(2 * fit["spin"].mean - 1), magnetisation, atol=2e-3)


def test_moves_leave_alone_a_block_that_the_schedule_holds():
    X = np.random.default_rng(0).normal(size=(200, 2))
    g = vmp.models.gaussian_mixture(X, 4)
    start = vmp.Engine(g).posterior()
    fit = vmp.infer(g, lambda engine: ["z", "weights"], init=start, max_sweeps=30)
    assert not fit.converged
    np.testing.assert_array_equal(fit["mean"].mean, start["mean"].mean)


def test_a_slow_drift_is_not_taken_for_convergence():
    g, means, sds = random_walk(300, 1e4)
    fit = vmp.infer(g, "random", max_sweeps=1400)
    found = np.array([fit[f"x{t}"].mean for t in range(300)])
    assert fit.converged == (np.abs(found - means) < 0.02 * sds).all()


def test_the_residual_schedule_is_accelerated_on_a_chain_with_ends():
    g, means, sds = random_walk(60, 100.0)
    fit = vmp.infer(g, "residual", max_sweeps=200)
    assert fit.converged and (np.abs([fit[f"x{t}"].mean for t in range(60)] - means) < 5e-3 * sds).all()


def test_a_slope_that_creeps_along_a_ridge_has_not_converged():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    x = 1e5 + rng.normal(size=100)
    y = 2 * (x - 1e5) + rng.normal(size=100)
    row, noise = g.plate("row", 100), g.add("noise", vmp.Gamma(1e-3, rate=1e-3))
    slope, intercept = g.add("slope", vmp.Normal(0, sd=100)), g.add("intercept", vmp.Normal(0, sd=1e8))
    g.add("y", vmp.Normal(intercept + g.data("x", x, row) * slope, precision=noise), row, y)
    with pytest.warns(vmp.ConvergenceWarning, match="'intercept' and 'slope'.*g.joint"):
        assert not vmp.infer(g, max_sweeps=50, q="mean-field").converged
    g.joint(intercept, slope)
    assert vmp.infer(g, q="mean-field")["slope"].mean == pytest.approx(np.polyfit(x, y, 1)[0], rel=1e-3)


def test_a_chain_starts_from_a_first_state_that_is_vague_beyond_rounding():
    def drift(sd):
        g, y = vmp.FactorGraph(), np.random.default_rng(0).normal(size=50).cumsum()
        precision, time = g.add("precision", vmp.Gamma(1e-3, rate=1e-3)), g.plate("time", 50)
        level = g.chain("level", vmp.Normal(0, sd=sd), lambda x: vmp.Normal(x, precision=precision), time)
        g.add("y", vmp.Normal(level, sd=0.5), time, y)
        return vmp.infer(g)["precision"].mean

    assert drift(1e10) == pytest.approx(drift(1e3), rel=1e-3)


def correlated_pair(rows):
    """Mean-field means are exact here, and plain sweeps close 2% of the gap."""
    g, y = vmp.FactorGraph(), np.random.default_rng(0).normal(3, 1, rows)
    row = g.plate("row", rows)
    a, b = g.add("a", vmp.Normal(0, sd=1), row), g.add("b", vmp.Normal(1, sd=1), row)
    g.add("y", vmp.Normal(a + b, sd=0.1), row, observed=y)
    return g, (y - 1) / 2.01


def test_a_slow_run_stops_within_a_small_part_of_an_sd():
    g, exact = correlated_pair(2000)
    default, close = (vmp.infer(g, q="mean-field", accelerate=False, **x) for x in ({}, {"param_tol": 1e-3}))
    assert default.converged and default.sweeps < 0.8 * close.sweeps
    for fit, limit in ((default, 0.03), (close, 1e-3)):
        assert np.max(np.abs(fit["a"].mean - exact) / fit["a"].sd) < limit


def test_cheap_digits_are_taken():
    g, exact = correlated_pair(5)
    fit = vmp.infer(g, q="mean-field")
    assert np.max(np.abs(fit["a"].mean - exact) / fit["a"].sd) < 1e-3


def test_overlapping_components_are_not_waited_for():
    g, options = graphs.overlapping(), {"restarts": 1, "moves": False, "accelerate": False}
    default, close = vmp.infer(g, **options), vmp.infer(g, tol=1e-4, **options)
    assert default.converged and default.sweeps < 0.8 * close.sweeps
    assert default.elbo == pytest.approx(close.elbo, abs=2e-4 * len(default["z"].probs))
