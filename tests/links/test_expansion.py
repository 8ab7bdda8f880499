"""Parameter expansion reaches the fixed point of plain ascent, in far fewer sweeps."""

import numpy as np
import pytest

import vmp

pytestmark = pytest.mark.filterwarnings("ignore::vmp.ConvergenceWarning")


def regression():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 20))
    return vmp.models.ard_regression(
        X, X[:, :4].sum(1) + rng.normal(size=300), priors={"relevance": vmp.Gamma(1e-6, rate=1e-7)}
    )


def groups_about_a_learned_mean():
    """A precision on one of two plates, times known values; the effects are barely there."""
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    group, kind = g.plate("group", 30), g.plate("kind", 3)
    precision, mean = g.add("precision", vmp.Gamma(1e-3, rate=1e-3), kind), g.add("mean", vmp.Normal(3, sd=5))
    scaled = g.data("size", rng.uniform(1, 3, 30), group) * precision
    effect = g.add("effect", vmp.Normal(mean, precision=scaled), (group, kind))
    g.add("y", vmp.Normal(effect, sd=1.3), (group, kind), 2 + rng.normal(size=(30, 3)) * [1.0, 1.5, 3.0])
    return g


@pytest.mark.parametrize("model", [regression, groups_about_a_learned_mean])
def test_a_learned_precision_settles_at_once(model):
    g = model()
    fit, plain = vmp.infer(g, q="mean-field"), vmp.infer(g, accelerate=False, max_sweeps=100, q="mean-field")
    assert fit.converged and fit.sweeps < 20 and not plain.converged
    assert fit.elbo > plain.elbo and np.diff(fit.trace).min() > -1e-9
    assert vmp.infer(g, init=fit, accelerate=False, tol=0, max_sweeps=50, q="mean-field").elbo == pytest.approx(
        fit.elbo, abs=1e-5
    )


def test_spare_factors_are_switched_off_and_a_weak_one_is_kept():
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(2000, 3)) * [3, 1, 0.15]) @ rng.normal(size=(3, 40))
    sds = np.linspace(0.5, 2, 40)
    fit = vmp.infer(vmp.models.factor_analysis(X + sds * rng.normal(size=X.shape), 8))
    assert fit.converged and fit.sweeps < 40
    assert (np.linalg.norm(fit["loadings"].mean, axis=0) > 1e-2).sum() == 3
    np.testing.assert_allclose(fit["noise"].mean ** -0.5, sds, rtol=0.08)


def test_a_rank_that_could_only_cost_time_is_refused():
    user = np.arange(2000)
    with pytest.raises(vmp.ModelError, match="at most 20 components"):
        vmp.models.matrix_factorization(user, user % 20, np.sin(user), rank=500)


def test_units_are_the_same_by_either_route():
    values = np.random.default_rng(0).normal(size=(50, 3))
    near, far = vmp.graph.data.scaling.units(values + 3), vmp.graph.data.scaling.units(values + 300)
    np.testing.assert_allclose([near.centre - 3, far.centre - 300], [values.mean(0)] * 2, atol=1e-12)
    np.testing.assert_allclose([near.scale, far.scale], [values.std(0)] * 2, rtol=1e-12)
