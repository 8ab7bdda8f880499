"""The sds of minibatch fits and streams, which conditioning and linear response widen, against exact ones."""

import pickle
import sys

import numpy as np
import pytest
from scipy import stats

import vmp
from vmp.graph.data.rebind import Rebound
from vmp.scale import coreset, response
from vmp.scale.split import Split

from . import models


def test_a_spread_of_few_groups_is_integrated_out(tmp_path):
    graph, exact = models.few_groups()
    np.save(tmp_path / "y.npy", graph["y"].observed)
    mapped = Rebound(graph, {"y": np.load(tmp_path / "y.npy", mmap_mode="r")}, renew=False).graph
    fit = vmp.infer_stochastic(mapped, "row", 200, epochs=2)
    assert "conditioned on" in fit.approximation["spread"].form
    fit.save(tmp_path / "light.vmp", data=False)
    predicted = fit.predict("y", {"who": [0]})
    assert "_whole" not in vars(fit.first)
    fit.save(tmp_path / "whole.vmp")
    for own in (
        fit,
        vmp.load(tmp_path / "light.vmp"),
        vmp.load(tmp_path / "whole.vmp"),
        pickle.loads(pickle.dumps(fit)),
    ):
        assert (own["mean"].sd, own["spread"].mean, own.log_evidence) == pytest.approx(exact, rel=0.005)
    assert fit.predict("y").mean[0] == pytest.approx(predicted.mean[0])


def test_a_run_that_sees_some_of_the_rows_says_that_it_does_not_condition():
    fit = vmp.infer_stochastic(models.few_groups()[0], "row", 200, epochs=0.5)
    assert "leaves out conditioning on spread" in fit.approximation["p(spread)"].reason


def subjects(n):
    g, who = vmp.FactorGraph(), np.arange(4 * n) % n
    mean, subject, visit = g.add("mean", vmp.Normal(0, sd=100)), g.plate("subject", n), g.plate("visit", len(who))
    effect = g.add("effect", vmp.Normal(0, sd=1), subject)
    y = np.random.default_rng(0).normal(size=len(who))
    g.add("y", vmp.Normal(mean + effect[g.data("who", who, visit)], sd=1), visit, y)
    return g


@pytest.mark.parametrize("sampled", [False, True])
def test_linear_response_restores_what_the_split_has_cut(sampled, monkeypatch, tmp_path):
    if sampled:
        monkeypatch.setattr(response, "_UNITS", (200, 200))
    fit = vmp.infer_stochastic(subjects(1000), "subject", 250, epochs=1)
    fit.save(tmp_path / "fit.vmp", data=False)
    assert fit["mean"].uncorrected.sd == pytest.approx(4000**-0.5)
    for own in (fit, vmp.load(tmp_path / "fit.vmp")):
        assert own["mean"].sd == pytest.approx((1.25 / 1000) ** 0.5, rel=0.001)
    assert ("_whole" in vars(fit)) != sampled


def test_linear_response_that_is_left_out_is_listed(monkeypatch):
    monkeypatch.setattr(response, "_ENTRIES", 100)
    monkeypatch.setattr(response, "_WHOLE", 100)
    fit = vmp.infer_stochastic(subjects(100), "subject", 50, epochs=1)
    assert "leaves out linear response" in str(fit.approximation) and fit["mean"].sd == fit["mean"].uncorrected.sd


def test_student_s_noise_keeps_its_width_beside_a_conditioned_spread(tmp_path):
    rng, who = np.random.default_rng(0), np.arange(2000) % 4
    graph = vmp.models.regression("y ~ (1 | who)", {"who": who, "y": who + rng.standard_t(4, 2000)}, "student")
    fit = vmp.infer_stochastic(graph, "row", 500)
    fit.save(tmp_path / "fit.vmp", data=False)
    df, scale, step = fit["df"].mean, fit["noise_sd"].mean, 1e-5
    noise = scale * stats.t.ppf(np.linspace(0, 1, 4001)[1::2], df)
    shifts = np.array([[step, 0], [0, step]])
    scores = [stats.t.logpdf(noise, df + a, 0, scale + b) - stats.t.logpdf(noise, df, 0, scale) for a, b in shifts]
    fisher = np.array(scores) @ np.transpose(scores) / step**2
    for own in (fit, vmp.load(tmp_path / "fit.vmp")):
        assert "conditioned on" in str(own.approximation)
        assert own["noise_sd"].sd == pytest.approx(np.linalg.inv(fisher)[1, 1] ** 0.5, rel=0.1)


def test_crossed_groupings_stay_joint(monkeypatch):
    monkeypatch.setitem(sys.modules, "dask", None)  # which minibatches do not need
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    row, codes, y = g.plate("row", 600), rng.integers(70, size=(2, 600)), rng.normal(size=600)
    a, b = (
        g.add(name, vmp.Normal(0, sd=3), g.plate(f"{name}s", 70))[g.data(f"which {name}", own, row)]
        for name, own in zip("ab", codes)
    )
    g.add("y", vmp.Normal(a + b, sd=1), row, y)
    fit = vmp.infer_stochastic(g, "row", 200, epochs=1, step_size=lambda step: 1 / (step + 1))
    design = np.hstack(np.eye(70)[codes])
    cov = np.linalg.inv(design.T @ design + np.eye(140) / 9)
    np.testing.assert_allclose([fit["a"].mean, fit["a"].var], [(cov @ design.T @ y)[:70], np.diag(cov)[:70]], 1e-6)


def test_quadrature_over_sparse_groups_is_listed_as_left_out():
    fit = vmp.infer_stochastic(models.poisson_mixed(30), "subject", 10, epochs=1)
    assert "leaves out quadrature" in fit.approximation["p(y)"].reason


def in_batches(graph, over, **options):
    split = Split(graph, over)
    first, *later = split.even(4)
    stream = vmp.Stream(split.subgraph(first), over, **options)
    for units in later:
        stream.update(split.piece(units))
    return stream


@pytest.mark.parametrize("sampled", [False, True])
def test_a_stream_responds_on_the_units_that_it_keeps(sampled, monkeypatch, tmp_path):
    if sampled:
        monkeypatch.setattr(coreset, "room", lambda _: 1000)
    stream = in_batches(subjects(1200), "subject")
    fit = stream.posterior()
    assert fit["mean"].uncorrected.sd == pytest.approx(4800**-0.5) and "_corrections" not in vars(fit)
    stream.save(tmp_path / "stream.vmp")
    vmp.load(tmp_path / "stream.vmp").save(tmp_path / "again.vmp")
    fit.save(tmp_path / "light.vmp", data=False)
    loaded = [vmp.load(tmp_path / f"{name}.vmp") for name in ("again", "light")]
    for own in (fit, *loaded, vmp.Stream.load(tmp_path / "stream.vmp").posterior(), pickle.loads(pickle.dumps(fit))):
        assert own["mean"].sd == pytest.approx((1.25 / 1200) ** 0.5, rel=0.001)
        assert not any("mean" in choice.variables for choice in own.approximation.uncorrected)
    assert (stream._state.memory.sample is not None) == sampled


def test_the_latest_batch_s_own_variables_respond_while_all_the_data_is_kept():
    fit = in_batches(subjects(8), "subject").posterior()
    design = np.c_[np.ones(32), np.tile(np.eye(8), (4, 1))]
    exact = np.diag(np.linalg.inv(design.T @ design + np.diag([1e-4, *np.ones(8)])))
    np.testing.assert_allclose(fit["effect"].var, exact[-len(fit["effect"].mean) :], 1e-5)


def test_a_stream_that_keeps_no_rows_lists_what_has_no_response(tmp_path):
    fit = in_batches(subjects(100), "subject", half_life=50).posterior()
    fit.save(tmp_path / "fit.vmp", data=False)
    for own in (fit, vmp.load(tmp_path / "fit.vmp")):
        assert "mean, effect: q's own sds" in str(own.approximation) and "keeps no rows" in str(own.approximation)
