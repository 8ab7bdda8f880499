"""Fits that are integrated by a surface. test_accuracy.py has their marginals."""

import numpy as np
import pytest
from scipy import special, stats

import vmp
from vmp.fitting.conditioning import many, surface

from . import graphs, problems


def test_the_evidence_and_the_sds_of_groups_built_in_a_loop_are_exact():
    """Given flat means, each group's precision is a Gamma, and its mean is Student's t."""
    g, ys = vmp.FactorGraph(), np.random.default_rng(0).normal(size=(10, 7)) * np.geomspace(0.1, 10, 10)[:, None]
    for k, y in enumerate(ys):
        mean, precision = g.add(f"mean{k}", vmp.Normal(0, sd=1e4)), g.add(f"precision{k}", vmp.Gamma(1, rate=0.01))
        g.add(f"y{k}", vmp.Normal(mean, precision=precision), g.plate(f"rows{k}", 7), observed=y)
    fit, rates = vmp.infer(g), 0.01 + 3.5 * ys.var(1)
    logs = np.log(0.01 / 1e4 / 7**0.5) - 3.5 * np.log(2 * np.pi) + special.gammaln(4) - 4 * np.log(rates)
    assert fit.log_evidence == pytest.approx(logs.sum(), abs=0.1)
    for k, (y, rate) in enumerate(zip(ys, rates)):
        exact = {"precision": stats.gamma(4, scale=1 / rate), "mean": stats.t(8, y.mean(), (rate / 28) ** 0.5)}
        for name, own in exact.items():
            assert fit[f"{name}{k}"].sd == pytest.approx(own.std(), rel=0.05)
            assert np.allclose(fit[f"{name}{k}"].interval(), own.interval(0.95), atol=0.2 * own.std())


def test_folded_spreads_are_read_and_saved_by_name(tmp_path):
    fit = graphs.fitted("eight_smooths")
    fit.save(tmp_path / "fit.vmp")
    loaded = vmp.load(tmp_path / "fit.vmp")
    assert str(loaded.summary()) == str(fit.summary()) and loaded.check().trusted
    assert fit.sample(4000, "nox_sd", seed=0).std() == pytest.approx(fit["nox_sd"].sd, rel=0.1)


def test_eight_smooths_of_eight_columns_are_not_taken_for_a_spread_for_each_column():
    m = problems.eight_smooths()
    wider = problems.smooths({name: m.X[:80, k + 1] for k, name in enumerate(m.terms)}, m.terms, knots=10)
    assert len(vmp.infer(graphs.many(problems.Many(m.y[:80], m.X[:80], wider))).mixture.names) == 9


def test_leaving_one_out_pairs_each_noise_with_its_own_effects():
    """With a noise sd from one part and effects from another, the rows are all but impossible."""
    m, fit = problems.known_in_sum(), graphs.fitted("known_in_sum")
    logs = fit.to_arviz(draws=400).log_likelihood["y"].values[0]
    sds = np.hypot(*fit.sample(4000, ["first_sd", "noise_sd"], seed=0))  # one of a row's effects is integrated out
    expected = -0.5 - np.log(sds).mean() - 0.5 * np.log(2 * np.pi)
    assert logs.shape[1] == len(m.y) and logs.mean() == pytest.approx(expected, abs=0.15)


def test_minibatches_integrate_over_a_covariance_of_order_four():
    fit = vmp.infer_stochastic(graphs.graph("schools_with_three_slopes"), "row", 300, epochs=5)
    assert fit.mixture.names == ["school_precision"]
    errors = graphs.errors(fit, "schools_with_three_slopes")
    del errors["noise_sd"]  # the rows read it, so it keeps the run's belief
    assert (np.abs(list(errors.values())) < (0.1, 0.1, 0.3)).all(), errors


def test_a_surface_that_never_fits_leaves_the_run(monkeypatch):
    monkeypatch.setattr(many, "_ROUNDS", 1)
    monkeypatch.setattr(many, "_RETRIES", 0)
    monkeypatch.setattr(surface.Surface, "__call__", lambda self, covariances, others: 1e3 * covariances[0][0, 0, 0])
    fit = vmp.infer(graphs.graph("schools_with_three_slopes"))
    assert fit.mixture is None and not fit.check().trusted
