"""When a fit is conditioned, and what the options of a run then mean."""

import numpy as np
import pytest
from scipy import special, stats

import vmp
from vmp.fitting.conditioning import refits
from vmp.fitting.conditioning.design import integrate
from vmp.posterior.conditioned.coordinates import coordinates_for

from . import graphs

RNG = np.random.default_rng(0)
X, WHO = RNG.normal(size=(40_000, 2)), RNG.integers(400, size=40_000)
Y = X.sum(1) + RNG.normal(size=400)[WHO] + RNG.normal(size=40_000)


@pytest.mark.parametrize(
    "make",
    [
        lambda: vmp.models.linear_mixed_model(X, Y, {"who": WHO}),
        lambda: vmp.models.glm(X[:500], Y[:500] > 0),
        lambda: vmp.models.gaussian_mixture(X[:40], 2),
        lambda: vmp.models.pca(np.c_[X[:40], Y[:40]], 1),
    ],
)
def test_sharp_spreads_and_models_of_many_optima_are_not_refitted(make):
    assert vmp.infer(make(), restarts=1).mixture is None


def test_the_textbook_q_and_a_declared_factorisation_are_left_alone():
    g = graphs.graph("eight_schools")
    assert vmp.infer(g, q="mean-field").mixture is None
    g.factorize("school_sd")
    assert vmp.infer(g).mixture is None


def test_a_run_that_was_stopped_is_left_as_it_ended():
    g = graphs.graph("eight_schools")
    assert vmp.infer(g, callback=lambda engine: True).mixture is None
    with pytest.warns(vmp.ConvergenceWarning):
        assert vmp.infer(g, max_sweeps=2).mixture is None


def test_the_schedule_the_callback_and_init_concern_the_run():
    g, usual, calls = graphs.graph("eight_schools"), graphs.fitted("eight_schools"), []
    fit = vmp.infer(g, lambda engine: ["school_sd", "beta"], init=usual, callback=calls.append)
    assert len(calls) == fit.sweeps < usual.sweeps
    assert np.allclose(fit["school_sd"].interval(), usual["school_sd"].interval(), rtol=0.01)


def test_ctrl_c_during_the_refits_returns_the_run(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(refits, "converge", interrupt)
    with pytest.warns(vmp.ConvergenceWarning, match="interrupted"):
        fit = vmp.infer(graphs.graph("eight_schools"))
    assert (fit.stop_reason, fit.mixture, fit.elbo) == ("interrupted", None, graphs.fitted("eight_schools").elbo)


def test_an_lkj_matrix_and_its_sds_are_conditioned_on():
    """The vectors are observed, so the exact posterior is a grid of three dimensions."""
    x, g = X[:12] @ np.array([[1.0, 0.8], [0.0, 1.5]]), vmp.FactorGraph()
    sds, matrix = g.add("sds", vmp.HalfNormal([3.0, 3.0])), g.add("R", vmp.LKJ(2, concentration=2.0))
    g.add("x", vmp.MultivariateNormal(np.zeros(2), sd=sds, correlation=matrix), g.plate("row", 12), observed=x)
    a, b, r = np.meshgrid(np.linspace(0.2, 3, 70), np.linspace(0.4, 6, 70), np.linspace(-0.99, 0.99, 70))
    (aa, ab), (_, bb) = x.T @ x
    logs = -(aa / a**2 - 2 * r * ab / (a * b) + bb / b**2) / (2 - 2 * r**2) - (a**2 + b**2) / 18
    weights = np.exp(logs - 12 * np.log(a * b) - 5 * np.log1p(-(r**2)))
    fit = vmp.infer(g)
    for marginal, index, grid in ((fit["sds"], 0, a), (fit["sds"], 1, b), (fit["R"], (0, 1), r)):
        mean = np.average(grid, weights=weights)
        sd = np.average((grid - mean) ** 2, weights=weights) ** 0.5
        assert abs(marginal.mean[index] - mean) < 0.05 * sd and abs(marginal.sd[index] / sd - 1) < 0.05
    assert np.allclose(np.diagonal(fit.summary("R").to_pandas().lower.to_numpy().reshape(2, 2)), 1)


def test_a_precision_matrix_has_the_right_jacobian():
    variable = vmp.FactorGraph().add("P", vmp.Wishart(4, np.eye(3)))
    coordinates, at = coordinates_for(variable), RNG.normal(size=(1, 6)) / 2
    steps = (coordinates.values(at + 1e-6 * np.eye(6)) - coordinates.values(at - 1e-6 * np.eye(6))) / 2e-6
    assert np.isclose(np.linalg.slogdet(steps[:, *np.triu_indices(3)])[1], coordinates.log_jacobian(at)[0])
    assert np.allclose(coordinates.of(coordinates.values(at)), at)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_the_design_integrates_a_skewed_and_correlated_density_from_afar(size):
    """A linear map of the logs of Gamma variables."""
    mixing, shapes = np.eye(size) + 0.6 * np.tri(size, k=-1), np.array([0.7, 4.0, 2.0, 9.0])[:size]
    inverse = np.linalg.inv(mixing)
    design = integrate(
        lambda z: float((shapes * (inverse @ z) - np.exp(inverse @ z)).sum()),
        np.full(size, -6.0),
        np.full(size, 0.05),
        np.full(size, 1.2),
        40 * size,
    )
    exact = stats.loggamma(shapes)
    mean, sd = mixing @ exact.mean(), np.sqrt(mixing**2 @ exact.var())
    assert design.log_total == pytest.approx(special.gammaln(shapes).sum(), abs=0.1)
    for points, weights in ((design.cloud, design.masses), (design.points, design.weights)):
        assert np.allclose(weights @ points, mean, atol=0.1 * sd.min())
        assert np.allclose(np.sqrt(weights @ (points - mean) ** 2), sd, rtol=0.1)
