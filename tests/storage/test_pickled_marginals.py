"""Marginals travel between processes, also those that draw through their fit."""

import pickle

import numpy as np
import pytest
from pytest import approx

import vmp
from tests.random_gaussians import RandomGaussians


def assert_travels(marginal):
    back = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(marginal))))
    assert back.sd == approx(marginal.sd) and np.array(back.interval()) == approx(np.array(marginal.interval()))
    assert back.sample(3, seed=0) == approx(marginal.sample(3, seed=0))


@pytest.mark.parametrize("seed, q", [(0, "auto"), (0, "mean-field"), (6, "auto")])
def test_every_answer_of_joint_and_conditioned_fits(seed, q):
    fit = vmp.infer(RandomGaussians(seed, 1).graph(), q=q)
    for marginal in (*(fit[name] for name in fit), fit.predict("y"), fit[2 * fit.graph["noise"]]):
        assert_travels(marginal)


def test_a_network_and_its_refits():
    g = vmp.FactorGraph()
    rain = g.add("rain", vmp.Categorical([0.7, 0.3]))
    g.add("grass", vmp.Table([[0.9, 0.1], [0.2, 0.8]], g.add("wet", vmp.Table([[0.6, 0.4], [0.1, 0.9]], rain))))
    for state in (0, 1):
        g.observe("grass", state)
        for options in ({}, {"restarts": 1}):
            assert_travels(vmp.infer(g, **options)["rain"])


def test_a_prediction_whose_data_has_since_changed_is_refused():
    x = np.arange(4.0)
    g = vmp.FactorGraph()
    row, slope = g.plate("row", 4), g.add("slope", vmp.Normal(0, sd=1))
    g.add("y", vmp.Normal(slope * g.data("x", x, row), sd=1), row, observed=x)
    found = vmp.infer(g).predict("y", {"x": x})
    assert pickle.loads(pickle.dumps(found)).mean == approx(x * 14 / 15)
    x += 1
    with pytest.raises(pickle.PicklingError, match="new data"):
        pickle.dumps(found)
