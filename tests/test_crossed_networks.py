"""Junction trees and belief propagation on random networks, against enumeration. VMP_CROSSED=a:b sets the seeds."""

import os

import numpy as np
import pytest
from pytest import approx

import vmp
from tests.propagation.fields import textbook_bp
from tests.random_networks import RandomNetwork

pytestmark = pytest.mark.filterwarnings("error")
SEEDS = [1, 2, 10, 713]
if "VMP_CROSSED" in os.environ:
    SEEDS = list(range(*map(int, os.environ["VMP_CROSSED"].split(":"))))


def assert_is_the_posterior(fit, model, slack):
    marginals, (mean, sd), evidence, _ = model.posterior()
    assert fit.converged and fit.elbo < evidence + 1e-3, model
    assert fit.log_evidence == approx(evidence, abs=slack * (1 + model.counts.sum())), model
    for name in (name for name in marginals if name in fit):
        assert fit[name].probs == approx(marginals[name], abs=slack), (name, model)
    if model.learned:
        found = np.ravel(fit[model.learned].mean)[-1], np.ravel(fit[model.learned].sd)[-1]
        assert found == approx((mean, sd), abs=(0.1 + 2 * slack) * sd), model


@pytest.mark.parametrize("way", ["tree", "too wide", "asked"])
@pytest.mark.parametrize("seed", SEEDS)
def test_the_answer_is_the_posterior(seed, way, tmp_path, monkeypatch):
    if way == "too wide":
        monkeypatch.setattr("vmp.engine.choosing.discrete._MOST_SETS", 0)
        monkeypatch.setattr("vmp.engine.shortcuts.network._MOST_NODES", 0)
    model = RandomNetwork(seed)
    options = {"rule": "bp", "schedule": ("random", "residual", "splash")[seed % 3]} if way == "asked" else {}
    fit = vmp.infer(model.graph(), **options)
    slack = 0.02 if model.learned else 1e-7
    if way != "tree":  # a hard factor that shares two variables with another makes a short, strong loop
        slack = 0.15 if model.features & {"logic", "zeros"} else 0.06
    assert_is_the_posterior(fit, model, slack)
    if way != "tree" and not model.learned:  # all of that error is the algorithm's own
        states = [x.max() + 1 for x in model.grid.values()]
        each = [textbook_bp(states, list(model.factors(case))) for case in range(model.cases)]
        assert fit.log_evidence == approx(model.counts @ [x[1] for x in each], abs=0.01), model
        assert np.ravel(fit["d0"].probs) == approx(np.ravel([x[0][0] for x in each]), abs=0.005), model

    fit.save(tmp_path / "fit.vmp")
    loaded = vmp.load(tmp_path / "fit.vmp")
    assert_is_the_posterior(loaded, model, slack)
    marginals, *_, joint = model.posterior()
    draws = loaded.sample(1000, seed=0)
    for name in (name for name in marginals if name in fit):
        assert (draws[name] == 1).mean(0) == approx(marginals[name][..., 1], abs=0.07 + slack), (name, model)
    if "child" in model.features:
        level = fit["mean"].mean if model.learned == "mean" else 1
        assert np.ravel(loaded.predict("y").mean) == approx(joint @ model.shift + level, abs=0.03 + slack), model
    if "cases" in model.features and not model.learned:  # the same cases again
        new = {name: model.seen[name] for name in model.seen if name not in (*model.named, "d1")}
        if all(np.isnan(model.seen[name]).all() for name in {*model.named, "d1"}):
            found = loaded.predict("d1", new | {"case": vmp.Plate(model.cases)})
            assert found.probs == approx(marginals["d1"], abs=0.03 + slack), model
    assert set(loaded.most_probable()) >= set(marginals) & set(fit)
    if "VMP_CROSSED" in os.environ and seed % 7 == 0:
        fit.check(), fit.summary(), fit.report(tmp_path / "fit.html")
