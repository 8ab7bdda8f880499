"""A shortcut that knows a model's shape must still obey the options of `infer`."""

import warnings

import numpy as np
import pytest

import vmp
from vmp import models


def table(rng):
    return rng.normal(size=(60, 2)) @ rng.normal(size=(2, 6)) + 0.3 * rng.normal(size=(60, 6))


def ratings(rng):
    users, items = np.nonzero(rng.random((60, 6)) < 0.8)
    return models.matrix_factorization(users, items, table(rng)[users, items], rank=2)


MODELS = {
    "solved table": lambda rng: models.pca(table(rng), 3),
    "solved ratings": ratings,
    "side by side": lambda rng: models.gaussian_mixture(rng.gamma(2, size=(80, 2)), 3),
    "collapsed": lambda rng: models.lda(rng.multinomial(15, rng.dirichlet(np.full(12, 0.3), 30)), 2),
    "filtered": lambda rng: models.structural_time_series(rng.normal(size=24).cumsum()),
}


@pytest.fixture(params=MODELS)
def g(request):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", vmp.ConvergenceWarning)
        yield MODELS[request.param](np.random.default_rng(0))


def test_a_schedule_makes_the_sweeps_that_a_callback_sees(g):
    events = []

    def schedule(engine):
        events.append("sweep")
        yield from engine.blocks

    fit = vmp.infer(g, schedule, callback=lambda engine: events.append("callback") or True)
    assert events[-2:] == ["sweep", "callback"] and fit.stop_reason == "callback"


def test_it_makes_the_starts_that_are_asked_for(g):
    assert len(vmp.infer(g, restarts=3, max_sweeps=40).restarts) == 3


def test_it_makes_the_sweeps_that_are_asked_for(g):
    assert vmp.infer(g, max_sweeps=1).sweeps == 1
    assert vmp.infer(g, max_sweeps=7, tol=0).sweeps == 7


def test_it_begins_where_it_is_told(g):
    early = vmp.infer(g, max_sweeps=2, tol=0, seed=1)
    again = vmp.infer(g, init=early, max_sweeps=0)
    for name in early:
        np.testing.assert_allclose(again[name].mean, early[name].mean, atol=1e-6)


def test_annealing_takes_the_rule_that_it_can_temper():
    g = MODELS["collapsed"](np.random.default_rng(0))
    assert vmp.infer(g, anneal=3).elbo == vmp.infer(g, anneal=3, rule="vmp").elbo
    with pytest.raises(vmp.ModelError, match="anneal"):
        vmp.infer(g, anneal=3, rule="bp")
