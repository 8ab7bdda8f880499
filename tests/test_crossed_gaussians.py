"""Default answers on random chains and effects, against importance sampling. VMP_CROSSED=a:b sets the seeds."""

import os

import numpy as np
import pytest
from pytest import approx
from scipy import signal

import vmp
from tests.random_gaussians import RandomGaussians
from vmp.kernels.precision import crossed

pytestmark = pytest.mark.filterwarnings("error")
SEEDS = [2, 6, 8, 10, 15, 25, 124, 156, 243]  # with the other generators' seeds, they reach every factor and kind of q
if "VMP_CROSSED" in os.environ:
    SEEDS = list(range(*map(int, os.environ["VMP_CROSSED"].split(":"))))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_answer_is_the_posterior(seed, tmp_path, monkeypatch):
    if seed % 4 == 2:  # crossed effects are solved as large ones are
        monkeypatch.setattr(crossed, "_FEW", 2)
        monkeypatch.setattr(crossed, "crossed_work", lambda *_: 0.0)
        monkeypatch.setattr(crossed.CrossedPattern, "cubic_work", 0.0)
        monkeypatch.setattr(crossed.CrossedPattern, "is_well_mixed", lambda self: True)
    model = RandomGaussians(seed, 6000 if "VMP_CROSSED" in os.environ else 2000)
    exact, evidence, draws = model.posterior()
    vmp.infer(model.graph()).save(tmp_path / "fit.vmp")
    fit, slack = vmp.load(tmp_path / "fit.vmp"), 0.12 + 3 * draws**-0.5
    assert fit.converged and fit.log_evidence == approx(evidence, abs=2 * slack), model
    for name, (mean, sd) in exact.items():
        found = [fit.predict("y") if name == "y" else fit[name]]
        if name == "y" and set(model.parts) <= {"walk", "trend", "season", "autoregression"}:
            found.append(fit.forecast("y", 2))
        means, sds = (np.concatenate([np.ravel(getattr(x, read)) for x in found]) for read in ("mean", "sd"))
        mean, sd = mean.ravel()[: len(means)], sd.ravel()[: len(means)]
        assert (abs(means - mean) <= slack * sd + 1e-6).all() and sds == approx(sd, rel=slack, abs=1e-6), (name, model)


@pytest.mark.parametrize("truth", [[1.06], [1.53, -0.5]])
def test_an_autoregression_at_a_unit_root(truth):
    rng, order = np.random.default_rng(0), len(truth)
    y = signal.lfilter([1], [1, *np.negative(truth)], rng.normal(size=60))
    lags, y = np.stack([y[order - k - 1 : -k - 1] for k in range(order)], 1), y[order:]
    g = vmp.FactorGraph()
    row = g.plate("row", len(y))
    g.add("y", vmp.Normal(g.data("lags", lags, row) @ g.add("ar", vmp.Stationary(order)), sd=1), row, y)
    fit, cov = vmp.infer(g), np.linalg.inv(lags.T @ lags)
    draws = rng.multivariate_normal(cov @ lags.T @ y, cov, 100_000)
    kept = draws[draws.sum(1) < 1]  # the other walls are far
    assert fit.converged and len(kept) < 0.6 * len(draws)
    assert fit["ar"].mean == approx(kept.mean(0), abs=0.15 * kept.std(0).min())
    assert fit["ar"].sd == approx(kept.std(0), rel=0.15)
