"""Default answers on random graphs with `g.when`, against enumeration. VMP_CROSSED=a:b sets the seeds."""

import os

import numpy as np
import pytest
from pytest import approx

import vmp
from tests.random_submodels import RandomSubmodels

pytestmark = pytest.mark.filterwarnings("error")
SEEDS = [1, 5, 6, 10, 774]
if "VMP_CROSSED" in os.environ:
    SEEDS = list(range(*map(int, os.environ["VMP_CROSSED"].split(":"))))


def assert_is_the_posterior(fit, model, oracle, slack):
    assert fit.converged and fit.elbo < oracle.evidence + slack, model
    assert fit.log_evidence == approx(oracle.evidence, abs=slack), model
    for name in (x for x in oracle.exists if x and x not in model.seen and oracle.chance(x) > 1e-4):
        mean, sd = oracle.marginal(name)
        assert fit[name].sd == approx(sd, rel=slack, abs=slack / 4), (name, model)
        assert fit[name].mean == approx(mean, abs=slack * (0.5 + np.max(sd)) / 2), (name, model)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_answer_is_the_posterior(seed, tmp_path):
    model = RandomSubmodels(seed)
    try:
        oracle, fit = model.oracle(), vmp.infer(model.graph())
    except vmp.ModelError as error:
        assert {"beta", "loop"} <= model.features and "normalising constant" in str(error)
        return
    slack = 0.1 if model.features & {"gamma", "beta"} else 1e-3
    assert_is_the_posterior(fit, model, oracle, slack)
    schedule = ("random", "residual", "splash")[seed // 3 % 3]
    assert_is_the_posterior(vmp.infer(model.graph(), schedule, seed=seed), model, oracle, slack)

    fit.save(tmp_path / "fit.vmp")
    loaded = vmp.load(tmp_path / "fit.vmp")
    assert_is_the_posterior(loaded, model, oracle, slack)
    assert str(loaded.summary()) == str(fit.summary())
    assert_is_the_posterior(vmp.infer(loaded.graph, init=loaded), model, oracle, slack)

    draws = loaded.sample(2000, seed=0)
    for name in (x for x in draws if x in oracle.exists and oracle.chance(x) > 1e-4):
        mean, sd = oracle.marginal(name)
        assert (abs(draws[name].mean(0) - mean) <= 0.15 * sd + slack).all(), (name, model)

    if "walk" not in fit.graph:
        mean, sd, score = model.predictions(oracle)
        new = model.new_rows()
        assert loaded.score(new) == approx(score, abs=0.05), model
        found = loaded.predict("y", {name: x for name, x in new.items() if name != "y"})
        assert found.mean == approx(mean, abs=0.05 * sd.max()) and found.sd == approx(sd, rel=0.05), model
    assert "y" in fit.graph.to_dot()
    if "VMP_CROSSED" in os.environ and seed % 16 == 0:
        fit.draw(tmp_path / "fit.svg"), fit.check(), fit.most_probable(), fit.report(tmp_path / "fit.html")
