"""Junction trees against enumeration. VMP_DISCRETE sets how many random models."""

import os
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx

import vmp
from tests.choosing.discrete_worlds import FORMS, log, world
from vmp.engine.choosing import discrete

pytestmark = pytest.mark.filterwarnings("error")
SEEDS = range(int(os.environ.get("VMP_DISCRETE", 3 * len(FORMS))))
ONE_OF_EACH = SEEDS if "VMP_DISCRETE" in os.environ else range(len(FORMS))


def assert_exact(fit, w):
    assert fit.elbo == approx(w.evidence, abs=1e-8)
    for name in fit:
        assert_allclose(fit[name].probs, w.marginal(name), atol=1e-8, err_msg=name)


def assert_most_probable(fit, w):
    best = fit.most_probable()
    axes = [int(axis) for name in best for axis in w.axes[name].flat]
    assert list(best) == list(fit)
    assert w.log_joint(best) == approx(log(w.joint(*axes).max()) + w.evidence, abs=1e-8)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_default_equals_enumeration_under_each_schedule(seed):
    w = world(seed)
    for schedule in ("cyclic", "random", "residual"):
        fit = vmp.infer(w.g, schedule)
        assert_exact(fit, w)
        assert fit.converged and len(fit.restarts) == 1
    assert_most_probable(fit, w)
    for name in fit:
        assert ((fit[name].probs == 0) == (w.marginal(name) == 0)).all()


@pytest.mark.parametrize("seed", ONE_OF_EACH)
def test_mean_field_is_a_lower_bound_and_has_the_same_most_probable_states(seed):
    w = world(seed)
    fit = vmp.infer(w.g, q="mean-field", restarts=1)
    assert -1e3 < fit.elbo <= w.evidence + 1e-9
    assert_most_probable(fit, w)


@pytest.mark.parametrize("seed", ONE_OF_EACH)
def test_draws_are_joint(seed):
    w = world(seed)
    fit = vmp.infer(w.g)
    draws = fit.sample(3000, seed=seed)
    logs = w.log_joint(draws) - w.evidence
    probs = w.joint(*(int(axis) for name in draws for axis in w.axes[name].flat))
    assert logs.mean() == approx(probs[probs > 0] @ np.log(probs[probs > 0]), abs=4.5 * logs.std() / 54 + 1e-9)
    name = list(fit)[-1]
    alone = {name: fit[name].sample(200, seed=1)}
    assert np.isfinite(w.log_joint(alone)).all()


@pytest.mark.parametrize("seed", ONE_OF_EACH)
def test_a_stored_tree_is_still_exact(seed, tmp_path):
    w = world(seed)
    fit = vmp.infer(w.g)
    fit.save(tmp_path / "fit.vmp")
    for stored in (vmp.load(tmp_path / "fit.vmp"), pickle.loads(pickle.dumps(fit))):
        assert_exact(stored, w)
        assert_most_probable(stored, w)
        assert str(stored.approximation) == str(fit.approximation)
        assert vmp.Engine(w.g, init=stored).elbo() == approx(w.evidence, abs=1e-8)
    fit.save(tmp_path / "fit.vmp", data=False)
    if all(w.g[name].observed is None for name in fit):
        assert_exact(vmp.load(tmp_path / "fit.vmp"), w)
    assert sum(vmp.Engine(w.g).elbo_terms().values()) == approx(w.evidence, abs=1e-8)
    assert_exact(vmp.infer(w.g, init=fit.most_probable()), w)


@pytest.mark.parametrize("seed", [seed for seed in ONE_OF_EACH if seed % len(FORMS) < 5])
@pytest.mark.parametrize("q", ["auto", "mean-field"])
def test_impossible_data_is_called_so(seed, q):
    with pytest.raises(vmp.DataError, match="probability zero"):
        vmp.infer(world(seed, possible=False).g, q=q, restarts=1)


@pytest.mark.parametrize("seed", [seed for seed in SEEDS if seed % len(FORMS) in (0, 1, 4)])
def test_blocks_of_a_model_that_is_too_wide_climb_to_a_bound(seed, monkeypatch):
    monkeypatch.setattr(discrete, "_MOST_ENTRIES", 40)
    w, gains = world(seed), []

    def watched(engine):
        for block in engine.blocks:
            before = engine.elbo()
            yield block
            gains.append(engine.elbo() - before if before > -1e30 else 0.0)

    fit = vmp.infer(w.g, watched, restarts=1, rule="vmp")
    assert -1e3 < fit.elbo <= w.evidence + 1e-9 and min(gains) > -1e-9
