"""The ready-made models' priors: their draws, their evidence, and replacing them."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import vmp
from vmp import models
from vmp.testing import check_factor

rng = np.random.default_rng(0)
X, GROUP = rng.normal([2000, 0], [5, 0.01], (60, 2)), np.arange(60) % 10
Y = 300 + 4 * (X[:, 0] - 2000) + 30 * rng.normal(size=10)[GROUP] + 20 * rng.normal(size=60)
TABLE = 300 + 20 * rng.normal(size=(60, 2)) @ rng.normal(size=(2, 5)) + 5 * rng.normal(size=(60, 5))
GROUPS, SLOPES = {"site": GROUP}, {"site": X[:, 0]}

MODELS = {
    "mixed": lambda **x: models.linear_mixed_model(X, Y, GROUPS, **x),
    "slopes": lambda **x: models.linear_mixed_model(X, Y, GROUPS, SLOPES, **x),
    "student": lambda **x: models.glm(X, Y, "student", groups=GROUPS, **x),
    "poisson": lambda **x: models.glm(X, Y.round(), "poisson", groups=GROUPS, **x),
    "poisson slopes": lambda **x: models.glm(X, Y.round(), "poisson", groups=GROUPS, slopes=SLOPES, **x),
    "negative_binomial": lambda **x: models.glm(X, Y.round(), "negative_binomial", groups=GROUPS, slopes=SLOPES, **x),
    "gamma": lambda **x: models.glm(X, Y, "gamma", **x),
    "ard": lambda **x: models.ard_regression(X, Y, **x),
    "local_level": lambda **x: models.local_level(Y, **x),
    "pca": lambda **x: models.pca(TABLE, 3, **x),
    "factor_analysis": lambda **x: models.factor_analysis(TABLE, 3, **x),
    "ratings": lambda **x: models.matrix_factorization(GROUP, np.arange(60) // 10, Y, 2, **x),
}


@pytest.mark.parametrize("name", MODELS)
def test_prior_draws_are_of_the_size_of_the_data(name):
    g = MODELS[name]()
    draws = vmp.sample_prior(g, 200, next(x for x in g.variables if x.complete), seed=0)
    low, middle, high = np.quantile(abs(draws), [0.25, 0.5, 0.75])
    assert low > 3 and 30 < middle < 3000 and high < 30_000


@pytest.mark.parametrize("name", ["mixed", "student", "ard", "local_level", "pca", "factor_analysis", "ratings"])
def test_noise_takes_a_prior_under_either_name(name):
    for priors in ({"noise_sd": vmp.LogNormal(np.log(25), sd=1e-4)}, {"noise": vmp.Gamma(1e8, rate=625e8)}):
        fit = vmp.infer(MODELS[name](priors=priors), q="mean-field", restarts=1)
        assert fit["noise_sd"].mean == pytest.approx(25, rel=1e-3)
        assert fit["noise"].mean == pytest.approx(1 / 625, rel=1e-3)


@pytest.mark.parametrize(
    "priors, message",
    [
        ({"nose": vmp.HalfNormal(1)}, "'nose'.*noise_sd"),
        ({"noise_sd": 1.0}, "from a name to a distribution"),
        ({"noise_sd": vmp.HalfNormal(1), "noise": vmp.Gamma(1, rate=1)}, "both"),
        ({"noise_sd": vmp.Normal(0, sd=1)}, "Gaussian variable 'noise_sd'"),
        ({"weights": vmp.Normal(np.zeros(3), sd=1)}, "shape"),
        ({"site_correlation": vmp.LKJ(2)}, "site_correlation"),
    ],
)
def test_a_prior_that_does_not_fit_is_refused(priors, message):
    with pytest.raises(vmp.ModelError, match=message):
        MODELS["mixed"](priors=priors)


def test_a_mixed_model_is_the_one_that_the_docs_state():
    """Its evidence and sds, by a grid over the two sds with all else integrated out."""
    centred = (X - X.mean(0)) / X.std(0)
    s = (Y - centred @ np.linalg.lstsq(centred, Y - Y.mean())[0]).std()
    fixed, same = 100 * Y.var() * (1 + centred @ centred.T), GROUP[:, None] == GROUP
    site, noise = np.linspace(1, 120, 40), np.linspace(10, 35, 26)
    logs = np.array(
        [
            [
                stats.multivariate_normal.logpdf(Y - Y.mean(), cov=fixed + a * a * same + b * b * np.eye(60))
                for b in noise
            ]
            for a in site
        ]
    )
    logs += stats.expon.logpdf(site, 0, s)[:, None] + stats.expon.logpdf(noise, 0, s) + np.log(site[1] - site[0])
    fit, weights = vmp.infer(MODELS["mixed"]()), np.exp(logs - logsumexp(logs))
    assert fit.log_evidence == pytest.approx(logsumexp(logs), abs=0.1)
    assert [fit["site_sd"].mean, fit["noise_sd"].mean] == pytest.approx(
        [weights.sum(1) @ site, weights.sum(0) @ noise], 0.02
    )
    assert fit.linear_response("site_precision").sd == fit["site_precision"].sd


def test_both_forms_of_random_slopes_find_the_planted_covariance():
    rng = np.random.default_rng(1)
    x, who = rng.normal(size=3000), np.arange(3000) % 300
    effects = rng.multivariate_normal([0, 0], [[4, 1.2], [1.2, 1]], 300)
    y = effects[who, 0] + effects[who, 1] * x + 0.3 * rng.normal(size=3000)
    for priors in (None, {"who_correlation": vmp.LKJ(2, 2.0)}):
        fit = vmp.infer(models.linear_mixed_model(x, y, {"who": who}, {"who": x}, priors=priors), init={"noise": 4.0})
        assert fit["who_sd"].mean == pytest.approx(effects.std(0), rel=0.03)
        assert fit["who_correlation"].mean == pytest.approx(np.corrcoef(effects.T), abs=0.02)
        assert fit["who_precision"].mean == pytest.approx(np.linalg.inv(np.cov(effects.T)), rel=0.06)
        assert fit["who_correlation"].sd[0, 1] == pytest.approx(0.64 / 300**0.5, rel=0.2)


def test_huang_and_wands_prior():
    scale, g = np.array([[2.0, 0.0], [1.0, 3.0]]), vmp.FactorGraph()
    g.add("precision", vmp.HuangWand(scale))
    covariances = np.linalg.inv(scale.T @ vmp.sample_prior(g, 4000, "precision", seed=0) @ scale)
    sds = np.sqrt(np.einsum("ndd->nd", covariances))
    assert stats.kstest(sds[:, 1], lambda x: 2 * stats.t.cdf(x, 2) - 1).pvalue > 0.01
    assert stats.kstest(covariances[:, 0, 1] / sds.prod(1), stats.uniform(-1, 2).cdf).pvalue > 0.01

    def half_t(x, df):
        return stats.t.logpdf(x[0, 0] ** -0.5, df, 0, 1.7) - 1.5 * np.log(x[0, 0])

    check_factor(lambda: vmp.HuangWand([1.7], df=3.5), lambda x: half_t(x, 3.5), {}, [[[0.3]], [[2.2]]])


def test_data_with_no_noise_has_a_posterior():
    check_factor(lambda: vmp.NoisePrior(1.7), lambda x: stats.expon.logpdf(x, 0, 1.7) + _floor(x), {}, [0.3, 2.2])
    for g in (models.linear_mixed_model(None, 1.0 * GROUP, GROUPS), models.local_level(np.full(30, 7.0))):
        fit = vmp.infer(g)
        assert fit.converged and 1e-5 < fit["noise_sd"].mean < 1e-2


def _floor(x):
    from scipy.integrate import quad

    mass = quad(lambda u: np.exp(u - np.exp(u) - 1e-6 * np.exp(-2 * u)), -12, 5, epsabs=1e-13, limit=200)[0]
    return -((1.7e-3 / x) ** 2) - np.log(mass)


def test_comparison_finds_a_real_group_effect_and_no_other():
    rng = np.random.default_rng(2)
    herd = np.arange(60) % 15
    for sd, best in ((0.8, "mixed"), (0.0, "pooled")):
        y = rng.binomial(20, 1 / (1 + np.exp(1 - sd * rng.normal(size=15)[herd])))
        groups = {"pooled": None, "mixed": {"herd": herd}}
        assert (
            vmp.compare({k: vmp.infer(models.glm(None, y, trials=20, groups=x)) for k, x in groups.items()}).best
            == best
        )


def test_softmax_does_not_depend_on_the_names_of_the_classes():
    labels = np.digitize(Y, [280, 300, 330])
    one, other = (vmp.infer(models.softmax_regression(X, y)) for y in (labels, 3 - labels))
    assert one.elbo == pytest.approx(other.elbo, abs=1e-3)
    assert one["weights"].mean[:, -1] == pytest.approx(-other["weights"].mean[:, -1], rel=1e-3)


def test_a_robust_regression_of_ties_is_refused():
    with pytest.raises(vmp.DataError, match="exactly 0 in 75%"):
        models.glm(X, Y * (np.arange(60) % 4 == 0), "student")
