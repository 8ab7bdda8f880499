"""A user's factor, which states nothing but its log-density, gets all that a built-in one gets."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import vmp
from vmp import extend
from vmp.extend import log, ports, statistic
from vmp.graph.nodes import FactorNode

LOG_2PI = np.log(2 * np.pi)


class OwnNormal(extend.Elementwise):
    kind = vmp.families.Gaussian
    ports = {"centre": ports.LOCATION, "tau": ports.RATE}

    def log_density(self, x, centre, tau):
        return 0.5 * (log(tau) - LOG_2PI - tau * (x - centre) ** 2)


class OwnPoisson(extend.Elementwise):
    kind = vmp.families.Poisson
    ports = {"mu": ports.RATE}

    def log_density(self, x, mu):
        return x * log(mu) - mu - extend.log_factorial(x)


class Laplace(extend.Elementwise):
    kind = vmp.families.Gaussian
    ports = {"mean": ports.KNOWN_REAL, "rate": ports.RATE}

    def log_density(self, x, mean, rate):
        return log(0.5 * rate) - rate * statistic("abs", np.abs, x - mean)


class LogNormal(extend.Elementwise):
    kind = vmp.families.Gamma
    ports = {"mean": ports.LOCATION, "precision": ports.RATE}

    def log_density(self, x, mean, precision):
        return 0.5 * (log(precision) - LOG_2PI - precision * (log(x) - mean) ** 2) - log(x)


class Geometric(extend.Elementwise):
    kind = vmp.families.Poisson
    ports = {"p": ports.PROBABILITY}

    def log_density(self, x, p):
        return log(p) + x * extend.log1m(p)


class Cauchy(extend.Elementwise):
    kind = vmp.families.Gaussian
    ports = {"scale": ports.KNOWN_POSITIVE}

    def log_density(self, x, scale):
        return -statistic("log1p", np.log1p, (x / scale) ** 2) - log(np.pi * scale)


class Kumaraswamy(extend.Elementwise):
    kind = vmp.families.Beta
    ports = {"a": ports.KNOWN_POSITIVE, "b": ports.KNOWN_POSITIVE}

    def log_density(self, x, a, b):
        return log(a * b) + (a - 1) * log(x) + (b - 1) * statistic("tail", lambda x, a: np.log1p(-(x**a)), x, a)


class Huber(extend.Elementwise):
    """Gaussian near its centre only, and without its constant."""

    kind = vmp.families.Gaussian
    ports = {"mean": ports.KNOWN_REAL}

    def log_density(self, x, mean):
        return -statistic("huber", lambda r: np.where(abs(r) < 50, r * r / 2, 50 * abs(r) - 1250), x - mean)


@pytest.mark.parametrize("q", ["auto", "mean-field"])
def test_a_copy_of_normal_takes_the_same_sweeps_and_closed_forms(q):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 8))
    y = X[:, 0] - 2 * X[:, 1] + rng.normal(size=60)

    def fitted(normal):
        g = vmp.FactorGraph()
        row, noise = g.plate("row", 60), g.add("noise", vmp.Gamma(1, rate=1))
        w = g.add("w", normal(0, g.add("relevance", vmp.Gamma(np.full(8, 1e-3), rate=1e-3))))
        g.add("y", normal(g.data("X", X, row) @ w, noise), plates=row, observed=y)
        return vmp.infer(g, q=q)

    own, built_in = fitted(lambda m, t: OwnNormal(centre=m, tau=t)), fitted(lambda m, t: vmp.Normal(m, precision=t))
    assert own.sweeps == built_in.sweeps
    assert_allclose(own.trace, built_in.trace, rtol=1e-9)
    new = {"X": X[:5]}
    ours, theirs = own.predict("y", new, draws=2), built_in.predict("y", new)  # two draws would be far off
    assert_allclose([ours.mean, ours.sd, *ours.interval()], [theirs.mean, theirs.sd, *theirs.interval()], rtol=1e-6)
    assert_allclose(own.score(new | {"y": y[:5]}, draws=2), built_in.score(new | {"y": y[:5]}), rtol=1e-6)


def test_a_copy_of_normal_forecasts_exactly():
    g = vmp.FactorGraph()
    time = g.plate("time", 3)
    level = g.chain("level", OwnNormal(centre=0, tau=0.1), lambda x: OwnNormal(centre=x, tau=0.5), time)
    g.add("y", OwnNormal(centre=level, tau=4), time, observed=[1.0, 3, 2])
    fit = vmp.infer(g)
    assert_allclose(fit.forecast("y", 3, draws=2).var, fit["level"].var[-1] + 2 * np.arange(1, 4) + 0.25)


def test_a_copy_of_normal_keeps_its_digits_in_a_stiff_chain():
    g, y = vmp.FactorGraph(), np.array([1.0, 3, 2])
    time = g.plate("time", 3)
    level = g.chain("level", OwnNormal(centre=0, tau=0.1), lambda x: OwnNormal(centre=x, tau=1e18), time)
    g.add("y", OwnNormal(centre=level, tau=4), time, observed=y)
    assert_allclose(vmp.infer(g).elbo, stats.multivariate_normal(np.zeros(3), 10 + np.eye(3) / 4).logpdf(y))


def test_a_copy_of_poisson_predicts_a_negative_binomial():
    g = vmp.FactorGraph()
    g.add("y", OwnPoisson(mu=2.5 * g.add("rate", vmp.Gamma(2, rate=3))), g.plate("row", 3), observed=[4, 0, 7])
    assert_allclose(vmp.infer(g).score({"y": [1, 9]}), stats.nbinom(13, 10.5 / 13).logpmf([1, 9]))


@pytest.mark.parametrize(
    ("factor", "gaussian", "mean", "precision"),
    [
        (vmp.Normal(np.zeros(3), sd=2), True, "mean", None),
        (vmp.MultivariateNormal(np.zeros(2), precision=np.eye(2)), True, "mean", "precision"),
        (vmp.Gamma(2, rate=1), False, None, "rate"),
        (vmp.Bernoulli(0.2), False, "p", None),
        (vmp.Bernoulli(logits=0.2), False, None, None),
        (vmp.StudentT(4, 0, scale=1), False, None, None),
        (Huber(mean=0), False, None, None),
    ],
)
def test_traits(factor, gaussian, mean, precision):
    traits = factor.traits(factor.family)
    assert (traits.gaussian, traits.mean, traits.precision) == (gaussian, mean, precision)


def test_a_log_density_may_pick_coordinates_of_its_arguments():
    class Packed(extend.Distribution):
        family, ports = vmp.families.Gamma(), {"both": ports.KNOWN_POSITIVE}

        def log_density(self, x, both):
            shape, rate = both[..., 0], both[..., 1]
            return shape * log(rate) - extend.gammaln(shape) + (shape - 1) * log(x) - rate * x

    member = Packed(both=[1, 1]).at(Packed.family, {"both": np.array([[3.0, 2], [5, 4]])})
    assert_allclose([member.shape, member.rate], [[3, 5], [2, 4]])


@pytest.mark.parametrize(
    ("kind", "arguments", "exact"),
    [
        (Laplace, {"mean": [0.3, -1e6, 5], "rate": [2, 10, 1e-4]}, stats.laplace([0.3, -1e6, 5], [0.5, 0.1, 1e4])),
        (
            LogNormal,
            {"mean": [0, 20, -9], "precision": [1, 1e4, 4]},
            stats.lognorm([1, 0.01, 0.5], 0, np.exp([0, 20, -9])),
        ),
        (Geometric, {"p": [0.5, 0.01, 0.97]}, stats.geom([0.5, 0.01, 0.97], -1)),
    ],
)
def test_a_density_is_integrated_as_scipy_would(kind, arguments, exact):
    factor = kind(**dict.fromkeys(arguments, 0.5))
    found = factor.at(factor.family, {port: np.array(x, dtype=float) for port, x in arguments.items()})
    assert_allclose((found.mean - exact.mean()) / exact.std(), 0, atol=1e-4)
    assert_allclose(found.var, exact.var(), rtol=1e-3)
    assert_allclose((np.array(found.interval(0.9)) - exact.interval(0.9)) / exact.std(), 0, atol=1e-3)
    assert_allclose(found.coordinates().cdf(at := exact.ppf(0.7)), exact.cdf(at), atol=1e-5)


def test_heavy_tails_and_proportions():
    cauchy = Cauchy(scale=2).at(vmp.families.Gaussian(), {"scale": np.array([2.0])})
    assert np.isinf(cauchy.var).all()
    assert_allclose(np.ravel(cauchy.interval(0.99)), stats.cauchy(0, 2).interval(0.99), rtol=1e-4)
    bounded = Kumaraswamy(a=2, b=3).at(vmp.families.Beta(), {"a": np.array([2.0]), "b": np.array([0.7])})
    assert_allclose(np.ravel(bounded.interval(0.8)), np.sqrt(1 - np.array([0.9, 0.1]) ** (1 / 0.7)), rtol=1e-4)


def test_a_density_that_lacks_its_constant_is_refused():
    g = vmp.FactorGraph()
    g.add("y", Huber(mean=0), observed=1.0)
    with pytest.raises(vmp.ModelError, match="Huber adds up to 2.5.*Keep every constant"):
        vmp.sample_prior(g, 3)


def test_a_laplace_predicts_scores_and_samples():
    y, g = np.random.default_rng(0).laplace(1, 2, 12), vmp.FactorGraph()
    g.add("y", Laplace(mean=1, rate=g.add("rate", vmp.Gamma(2, rate=3))), g.plate("row", 12), observed=y)
    fit, distance = vmp.infer(g), stats.lomax(14, scale=3 + abs(y - 1).sum())  # of a new value from 1
    prediction = fit.predict("y", {"row": vmp.Plate(2)})
    assert_allclose([prediction.mean, prediction.var], [[1, 1], [distance.moment(2)] * 2], rtol=0.01)
    assert_allclose(prediction.interval(0.9)[1], 1 + distance.ppf(0.9), rtol=0.04)
    assert_allclose(fit.score({"y": [0, 6, np.nan]}), [*distance.logpdf([1, 5]) - np.log(2), 0], atol=0.01)
    assert stats.kstest(abs(prediction.sample(3000, seed=0)[:, 0] - 1), distance.cdf).pvalue > 0.01
    assert (
        stats.kstest(abs(vmp.sample_prior(g, 2000, "y", seed=0)[:, 0] - 1), stats.lomax(2, scale=3).cdf).pvalue > 0.01
    )


def test_a_laplace_is_drawn_under_a_vague_prior():
    g = vmp.FactorGraph()
    g.add("y", Laplace(mean=0, rate=g.add("rate", vmp.Gamma(1e-3, rate=1e-3))), observed=1.0)
    draws = vmp.sample_prior(g, 1000, seed=0)
    assert stats.kstest(draws["y"] * draws["rate"], "laplace").pvalue > 0.01


def test_a_log_normal_regression_predicts_scores_and_samples():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    X = rng.normal(size=(10, 2))
    y, row = np.exp(X @ [1, -1] + 0.5 * rng.normal(size=10)), g.plate("row", 10)
    mean = g.data("X", X, row) @ g.add("w", vmp.Normal(np.zeros(2), sd=1))
    g.add("y", LogNormal(mean=mean, precision=4), row, observed=y)
    fit, cov = vmp.infer(g), np.linalg.inv(np.eye(2) + 4 * X.T @ X)
    sds = np.sqrt(0.25 + np.einsum("ni,ij,nj->n", X[:3], cov, X[:3]))
    exact, prediction = stats.lognorm(sds, 0, np.exp(X[:3] @ cov @ X.T @ np.log(y) * 4)), fit.predict("y", {"X": X[:3]})
    assert_allclose([prediction.mean, prediction.sd], [exact.mean(), exact.std()], rtol=1e-3)
    assert_allclose(prediction.interval(0.9), exact.interval(0.9), rtol=1e-3)
    assert_allclose(fit.score({"X": X[:3], "y": y[:3]}), exact.logpdf(y[:3]), rtol=1e-5)
    assert stats.kstest(exact.cdf(prediction.sample(2000, seed=0))[:, 1], "uniform").pvalue > 0.01


def test_a_factor_may_state_its_scipy_form_and_its_predictive():
    class Declared(Geometric):
        def to_scipy(self, p):
            return stats.geom(p, -1)

        def predictive(self, family, port, parent, arguments):
            return extend.SciPyDistribution(family, stats.betanbinom(1, parent.a, parent.b))

    g = vmp.FactorGraph()
    g.add("y", Declared(p=g.add("p", vmp.Beta(2, 3))), g.plate("row", 3), observed=[4, 0, 7])
    fit = vmp.infer(g)
    assert_allclose(fit.predict("y").mean, 14 / 4)
    assert_allclose(fit.predict("y").sample(20_000, seed=0).mean(), 14 / 4, rtol=0.05)


@pytest.mark.parametrize(
    ("factor", "mean"),
    [
        (vmp.Wishart(4, [[2, 1], [1, 3]]), [[8, 4], [4, 12]]),
        (vmp.StickBreaking(3.0, 3), [1 / 4, 3 / 16, 9 / 16]),
        (vmp.Dirichlet([1e-10, 3e-10]), [0.25, 0.75]),
        (vmp.Beta([1, 3], 1), [0.5, 0.75]),
        (vmp.Exponential(4), 0.25),
        (vmp.Bernoulli(probits=0.5), stats.norm.cdf(0.5)),
        (vmp.Binomial(8, logits=np.log(3)), 6),
        (vmp.Multinomial(8, logits=np.log([1, 3])), [2, 6]),
        (vmp.Categorical(logits=np.log([1, 1, 2])), 1.25),
        (vmp.MultivariateNormal(1e9, precision=[[2, 1], [1, 3]]), [1e9, 1e9]),
    ],
)
def test_a_built_in_factor_at_known_arguments(factor, mean):
    arguments = {port: argument.values[None] for port, argument in factor.arguments.items()}
    assert_allclose(factor.at(factor.family, arguments).mean[0], mean, rtol=1e-12)


class OwnVector(extend.Distribution):
    family = vmp.families.Gaussian((2,))
    ports = {"centre": ports.LOCATION, "matrix": extend.Port(extend.domains.POSITIVE_DEFINITE)}

    def log_density(self, x, centre, matrix):
        squares = extend.quadratic_form(x - centre, extend.inverse(matrix))
        return -0.5 * (extend.logdet(matrix) + 2 * LOG_2PI + squares)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: OwnNormal(centre=x, tau=np.array([np.inf, 4.0])),
        lambda x: OwnVector(centre=x, matrix=np.diag([0, 0.25])),
    ],
)
def test_a_copy_of_a_gaussian_takes_steps_with_no_noise(step):
    g, y = vmp.FactorGraph(), np.array([1.0, 3, 2, 2.5])
    time = g.plate("time", 4)
    state = g.chain("state", vmp.Normal(np.zeros(2), sd=3), step, along=time)
    g.add("y", vmp.Normal(state[..., 0] + state[..., 1], sd=0.7), time, y)
    cov = 18 + 0.25 * np.minimum.outer(np.arange(4), np.arange(4)) + 0.49 * np.eye(4)
    assert_allclose(vmp.infer(g).elbo, stats.multivariate_normal(cov=cov).logpdf(y), rtol=1e-9)


def test_a_copy_of_a_gaussian_has_its_missing_coordinates_integrated_out():
    g, noise = vmp.FactorGraph(), np.array([[2.0, 1.8], [1.8, 2.0]])
    g.add("y", OwnVector(centre=g.add("mean", vmp.Normal(np.zeros(2), sd=3)), matrix=noise), observed=[1.5, np.nan])
    fit = vmp.infer(g)
    assert_allclose(fit.elbo, stats.norm(0, np.sqrt(11)).logpdf(1.5), rtol=1e-9)
    assert_allclose([fit["y"].mean[1], fit["y"].var[1]], [1.8 * 1.5 / 11, 11 - 1.8**2 / 11], rtol=1e-9)


def _copy(factor):
    """Of a class of its own, with the same log-density under other names, and with nothing else."""

    class Copy(extend.Distribution):
        ports = {f"own_{port}": kind for port, kind in factor.ports.items()}
        family = factor.family

        def log_density(self, x, **arguments):
            return factor.log_density(x, **{port.removeprefix("own_"): value for port, value in arguments.items()})

    return Copy(**{f"own_{port}": value for port, value in factor.arguments.items()})


def _topics(rng):
    counts = rng.poisson(40 * rng.dirichlet([0.3] * 3, 20) @ rng.dirichlet([0.2] * 15, 3))
    g, (documents, words) = vmp.FactorGraph(), counts.nonzero()
    token = g.plate("token", len(words), counts=counts[documents, words])
    mix = g.add("mix", vmp.Dirichlet(g.add("alpha", vmp.Gamma(1, rate=1)) * np.ones(3)), g.plate("document", 20))
    topics = g.add("topics", vmp.Dirichlet(np.full(15, 0.2)), g.plate("topic", 3))
    z = g.add("z", vmp.Categorical(mix[g.data("where", documents, token)]), token)
    g.add("word", vmp.Categorical(topics[z]), token, words)
    return g


def _dynamics(rng):
    series = rng.normal(size=(40, 2)).cumsum(0) @ rng.normal(size=(2, 4)) + rng.normal(size=(40, 4))
    return vmp.models.linear_dynamical_system(series, 2)


def _schools(rng):
    g = vmp.FactorGraph()
    school, spread = g.plate("school", 6), g.add("spread", vmp.HalfNormal(3))
    g.add("y", vmp.Normal(g.add("effect", vmp.Normal(0, sd=spread), school), sd=1), school, rng.normal(0, 2, 6))
    return g


@pytest.mark.parametrize("model", [_topics, _dynamics, _schools])
def test_copies_of_a_models_factors_take_the_same_rules_and_shortcuts(model):
    g = model(np.random.default_rng(0))
    copied = g.without_nodes()
    for x in g.nodes.values():
        copied.put(FactorNode(x.name, _copy(x.factor), x.plates, x.out, x.steps) if isinstance(x, FactorNode) else x)
    theirs, ours = vmp.infer(g), vmp.infer(copied)
    assert (str(ours.approximation), ours.sweeps) == (str(theirs.approximation), theirs.sweeps)
    assert_allclose(ours.log_evidence, theirs.log_evidence, rtol=1e-8)


def test_a_subclass_with_another_density_inherits_no_closed_form():
    class Wider(vmp.LogNormal):
        def log_density(self, x, mean, sd):
            return super().log_density(x, mean, 2 * sd)

    wider = Wider(0, sd=0.25)
    found = wider.at(wider.family, {"mean": np.zeros(1), "sd": np.full(1, 0.25)})
    assert_allclose(found.var, stats.lognorm(0.5).var(), rtol=1e-3)
    with pytest.raises(vmp.ModelError, match="Censored takes a Normal"):
        vmp.Censored(wider, upper=1)
