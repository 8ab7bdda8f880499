"""The public conformance checks, over every family and factor; and that they catch faults."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, log_softmax

import vmp
from vmp import extend, families
from vmp.families.gamma import GammaBelief, TiltedGamma
from vmp.testing import check_factor, check_family

MEAN, COV = np.array([0.7, -1.6]), np.array([[1.8, 0.6], [0.6, 0.9]])
PRECISION, PROBS, THREE = np.linalg.inv(COV), np.array([0.2, 0.5, 0.3]), np.array([2.5, 0.8, 4.0])
TABLE = np.array([[0.3, -1.2], [2.0, 0.4], [-0.7, 1.1]])


def sticks(weights, a, b):
    left = 1 - np.cumsum([0, *weights[:-2]])
    return stats.beta.logpdf(weights[:-1] / left, a, b) - np.log(left)


def lkj(matrix, concentration):
    """The correlations of a Wishart matrix, whose variances are independent of them."""
    order, df = len(matrix), 2 * concentration + len(matrix) - 1
    return stats.wishart.logpdf(matrix, df, np.eye(order)) - order * stats.chi2.logpdf(1, df)


FAMILIES = [
    (families.Gaussian(), {"x": 0.7 / 1.8, "square": -0.5 / 1.8}, stats.norm(0.7, 1.8**0.5).logpdf),
    (families.Gaussian((3,)), {"x": PROBS / THREE, "square": -0.5 / THREE}, stats.norm(PROBS, THREE**0.5).logpdf),
    (
        families.Gaussian((2,)),
        {"x": PRECISION @ MEAN, "outer": -0.5 * PRECISION},
        stats.multivariate_normal(MEAN, COV).logpdf,
    ),
    (families.Gamma(), {"x": -1.7, "log": 3.2}, stats.gamma(3.2, scale=1 / 1.7).logpdf),
    (families.Gamma((3,)), {"x": -PROBS, "log": THREE}, stats.gamma(THREE, scale=1 / PROBS).logpdf),
    (TiltedGamma((), ("power 2",)), {"x": 0.0, "log": 1.0, "power 2": -0.5 / 1.7**2}, stats.halfnorm(0, 1.7).logpdf),
    (TiltedGamma((), ("power -1",)), {"x": 0.0, "log": -9.2, "power -1": -1.7}, stats.invgamma(9.2, 0, 1.7).logpdf),
    (families.Correlation(2), {"inverse": np.zeros((2, 2)), "logdet": 5.5}, lambda x: lkj(x, 6.5)),
    (families.Beta(), {"log": 2.4, "log1m": 0.7}, stats.beta(2.4, 0.7).logpdf),
    (families.Beta((3,)), {"log": THREE, "log1m": 7 * PROBS}, stats.beta(THREE, 7 * PROBS).logpdf),
    (families.Dirichlet(3), {"log": THREE}, stats.dirichlet(THREE).logpdf),
    (families.StickBreaking(3), {"log": THREE}, lambda x: sticks(x, [3.5, 1.8], [5.8, 5.0])),
    (families.Wishart(2), {"x": -0.5 * PRECISION, "logdet": 1.2}, stats.wishart(5.4, COV).logpdf),
    (families.Categorical(3), {"onehot": np.log(4 * PROBS)}, lambda x: np.log(PROBS[x])),
    (families.Bernoulli(), {"onehot": np.log([1.4, 0.6])}, stats.bernoulli(0.3).logpmf),
    (families.Bernoulli((3,)), {"onehot": np.log([1 - PROBS, PROBS]).T}, stats.bernoulli(PROBS).logpmf),
    (families.Poisson(), {"x": np.log(3.4)}, stats.poisson(3.4).logpmf),
    (families.Binomial(7), {"x": np.log(0.3 / 0.7)}, stats.binom(7, 0.3).logpmf),
    (families.Multinomial(3, 6), {"x": np.log(4 * PROBS)}, stats.multinomial(6, PROBS).logpmf),
]

REAL, VECTOR = vmp.Normal(0.6, sd=1.4), vmp.MultivariateNormal(MEAN, cov=COV)
POSITIVE, MATRIX = vmp.Gamma(3.2, rate=1.7), vmp.Wishart(5.4, COV)
CHANCE, CHANCES = vmp.Beta(2.4, 3.1), vmp.Dirichlet(THREE)
REALS, POSITIVES, COUNTS = [0.3, -1.7, 2.4], [0.3, 1.7, 2.4], [0, 4, 2]
VECTORS, SIMPLICES = TABLE, [PROBS, [0.7, 0.1, 0.2]]


def gamma(x, shape, rate):
    return stats.gamma.logpdf(x, shape, scale=1 / rate)


# The factor's class, then the arguments of check_factor.
FACTORS = {
    "Normal": (
        vmp.Normal,
        lambda x, mean, precision: stats.norm.logpdf(x, mean, precision**-0.5),
        {"mean": REAL, "precision": POSITIVE},
        REALS,
    ),
    "Normal, sd": (lambda m: vmp.Normal(m, sd=1.7), lambda x, m: stats.norm.logpdf(x, m, 1.7), {"m": REAL}, REALS),
    "Normal, learned sd": (
        lambda m, s, t: vmp.Normal(m, sd=1.7 * s * t**0.5),
        lambda x, m, s, t: stats.norm.logpdf(x, m, 1.7 * s * t**0.5),
        {"m": REAL, "s": vmp.HalfNormal(1.3), "t": vmp.LogNormal(0.4, sd=0.6)},
        REALS,
    ),
    "HalfNormal": (vmp.HalfNormal, lambda x, scale: stats.halfnorm.logpdf(x, 0, scale), {"scale": POSITIVE}, COUNTS),
    "LogNormal": (
        vmp.LogNormal,
        lambda x, mean, sd: stats.lognorm.logpdf(x, sd, 0, np.exp(mean)),
        {"mean": REAL, "sd": POSITIVE},
        POSITIVES,
    ),
    "LKJ": (lambda: vmp.LKJ(2, 2.5), lambda x: lkj(x, 2.5), {}, [[[1, r], [r, 1]] for r in (0.3, -0.8)]),
    "MultivariateNormal, correlation": (
        lambda correlation: vmp.MultivariateNormal(MEAN, sd=[0.7, 1.6], correlation=correlation),
        lambda x, correlation: stats.multivariate_normal.logpdf(x, MEAN, correlation * np.outer(*2 * [[0.7, 1.6]])),
        {"correlation": vmp.LKJ(2, 3.5)},
        VECTORS,
    ),
    "Normal, variance": (
        lambda m: vmp.Normal(m, variance=[0.4, 2.5]),
        lambda x, m: stats.norm.logpdf(x, m, np.sqrt([0.4, 2.5])),
        {"m": VECTOR},
        VECTORS,
    ),
    "Normal, products": (
        lambda a, b, s, t: vmp.Normal(2 * a @ b - 3, precision=0.4 * s * t),
        lambda x, a, b, s, t: stats.norm.logpdf(x, 2 * a @ b - 3, (0.4 * s * t) ** -0.5),
        {"a": VECTOR, "b": VECTOR, "s": POSITIVE, "t": POSITIVE},
        REALS[:2],
    ),
    "MultivariateNormal": (
        vmp.MultivariateNormal,
        lambda x, mean, precision: stats.multivariate_normal.logpdf(x, mean, np.linalg.inv(precision)),
        {"mean": VECTOR, "precision": MATRIX},
        VECTORS,
    ),
    "MultivariateNormal, cov": (
        lambda m: vmp.MultivariateNormal(m, cov=COV),
        lambda x, m: stats.multivariate_normal.logpdf(x, m, COV),
        {"m": VECTOR},
        VECTORS,
    ),
    "MultivariateNormal, scaled": (
        lambda t: vmp.MultivariateNormal(MEAN, precision=t * PRECISION),
        lambda x, t: stats.multivariate_normal.logpdf(x, MEAN, COV / t),
        {"t": POSITIVE},
        VECTORS,
    ),
    "Gamma": (
        lambda rate: vmp.Gamma(2.6, rate=rate),
        lambda x, rate: gamma(x, 2.6, rate),
        {"rate": POSITIVE},
        POSITIVES,
    ),
    "Exponential": (vmp.Exponential, lambda x, rate: gamma(x, 1, rate), {"rate": POSITIVE}, [0.0, *POSITIVES]),
    "Poisson": (vmp.Poisson, lambda x, rate: stats.poisson.logpmf(x, rate), {"rate": POSITIVE}, COUNTS),
    "Bernoulli": (vmp.Bernoulli, stats.bernoulli.logpmf, {"p": CHANCE}, [0, 1, 1]),
    "Binomial": (lambda p: vmp.Binomial(6, p), lambda x, p: stats.binom.logpmf(x, 6, p), {"p": CHANCE}, COUNTS),
    "Categorical": (vmp.Categorical, lambda x, probs: np.log(probs[int(x)]), {"probs": CHANCES}, [2, 0, 2]),
    "Categorical, sticks": (
        vmp.Categorical,
        lambda x, probs: np.log(probs[int(x)]),
        {"probs": vmp.StickBreaking(1.7, 3)},
        [2, 0, 1, 1],
    ),
    "Multinomial": (
        lambda p: vmp.Multinomial(6, p),
        lambda x, p: stats.multinomial.logpmf(x, 6, p),
        {"p": CHANCES},
        [[1, 2, 3], [6, 0, 0]],
    ),
    "StickBreaking": (lambda c: vmp.StickBreaking(c, 3), lambda x, c: sticks(x, 1, c), {"c": POSITIVE}, SIMPLICES),
    "Beta": (lambda: vmp.Beta(2.4, 0.7), stats.beta(2.4, 0.7).logpdf, {}, PROBS),
    "Dirichlet": (lambda: vmp.Dirichlet(THREE), stats.dirichlet(THREE).logpdf, {}, SIMPLICES),
    "Wishart": (lambda: vmp.Wishart(3.3, COV), stats.wishart(3.3, COV).logpdf, {}, [COV, PRECISION]),
    "Potential": (
        lambda a, b: vmp.Potential(TABLE, a, b),
        lambda a, b: TABLE[a, b],
        {"a": vmp.Categorical(PROBS), "b": vmp.Bernoulli(0.3)},
    ),
}


def negative_binomial(x, eta):
    return stats.nbinom.logpmf(x, 2.6, 2.6 / (2.6 + np.exp(eta)))


# Non-conjugate factors whose expectation is exact or a quadrature.
LINKS = {
    "logit": (lambda a: vmp.Bernoulli(logits=a), lambda x, a: stats.bernoulli.logpmf(x, expit(a)), {"a": REAL}, [0, 1]),
    "probit": (
        lambda a: vmp.Bernoulli(probits=a),
        lambda x, a: stats.norm.logcdf((2 * x - 1) * a),
        {"a": REAL},
        [0, 1],
    ),
    "Binomial": (
        lambda a: vmp.Binomial(6, logits=a),
        lambda x, a: stats.binom.logpmf(x, 6, expit(a)),
        {"a": REAL},
        COUNTS,
    ),
    "log": (lambda a: vmp.Poisson(vmp.exp(a)), lambda x, a: stats.poisson.logpmf(x, np.exp(a)), {"a": REAL}, COUNTS),
    "NegativeBinomial": (
        lambda eta: vmp.NegativeBinomial(vmp.exp(eta), dispersion=2.6),
        negative_binomial,
        {"eta": REAL},
        COUNTS,
    ),
    "Gamma shape": (lambda a: vmp.Gamma(a, rate=1.7), lambda x, a: gamma(x, a, 1.7), {"a": POSITIVE}, POSITIVES),
}
# Those whose expectation is a lower bound.
BOUNDS = {
    "StudentT": (
        lambda m, t: vmp.StudentT(3.5, m, precision=t),
        lambda x, m, t: stats.t.logpdf(x, 3.5, m, t**-0.5),
        {"m": REAL, "t": POSITIVE},
        REALS,
    ),
    "softmax": (lambda a: vmp.Categorical(logits=a), lambda x, a: log_softmax(a)[int(x)], {"a": VECTOR}, [0, 1, 1]),
    "sum of rates": (
        lambda a, b: vmp.Poisson(a + 2 * b),
        lambda x, a, b: stats.poisson.logpmf(x, a + 2 * b),
        {"a": POSITIVE, "b": POSITIVE},
        COUNTS,
    ),
}


@pytest.mark.parametrize("name", LINKS | BOUNDS)
def test_non_conjugate_factor(name):
    check_factor(*(LINKS | BOUNDS)[name], conjugate=False, bound=name in BOUNDS)


@pytest.mark.parametrize("case", FAMILIES, ids=lambda case: repr(case[0]))
def test_family(case):
    check_family(*case)


@pytest.mark.parametrize("name", FACTORS)
def test_factor(name):
    check_factor(*FACTORS[name])


def test_factors_whose_q_is_not_exact():
    scale = {"scale": POSITIVE}
    check_factor(vmp.HalfCauchy, lambda x, scale: stats.halfcauchy.logpdf(x, 0, scale), scale, COUNTS, bound=True)
    laplace = lambda x, mean, scale: stats.laplace.logpdf(x, mean, scale)  # noqa: E731
    check_factor(vmp.Laplace, laplace, scale | {"mean": REAL}, REALS, conjugate=False)
    check_factor(
        lambda sd, correlation: vmp.MultivariateNormal(PROBS, sd=sd, correlation=correlation),
        lambda x, sd, correlation: stats.multivariate_normal.logpdf(x, PROBS, np.outer(sd, sd) * correlation),
        {"sd": vmp.Gamma(3 + THREE, rate=3), "correlation": vmp.LKJ(3, 4.5)},
        TABLE.T,
        conjugate=False,
    )


def test_every_family_is_checked():
    public = [getattr(families, name) for name in families.__all__]
    concrete = {x for x in public if isinstance(x, type) and issubclass(x, families.Family)} - {families.Family}
    assert concrete | {TiltedGamma} == {type(case[0]) for case in FAMILIES}


def test_a_wrong_expectation_is_caught():
    class Biased(GammaBelief):
        def expect(self, statistic):
            return super().expect(statistic) + 1e-4

    with pytest.MonkeyPatch.context() as patch, pytest.raises(AssertionError, match="derivative of the log normaliser"):
        patch.setattr(families.Gamma, "belief", lambda self, natural: Biased(self, natural["log"], -natural["x"]))
        check_family(*FAMILIES[3])


def test_a_missing_constant_is_caught():
    class Unnormalised(vmp.Poisson):
        def log_density(self, x, rate):
            return x * extend.log(rate) - rate

    with pytest.raises(AssertionError, match="not the reference"):
        check_factor(Unnormalised, *FACTORS["Poisson"][1:])
