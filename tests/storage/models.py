"""Small models that between them use every kind of node, expression and belief. Each adds itself to a graph."""

import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import sparse, stats

import vmp
from vmp.families.base import Belief, Family, identity
from vmp.families.domains import NOT_NEGATIVE, POSITIVE
from vmp.graph.factor import Distribution
from vmp.graph.functions import log
from vmp.graph.port import Port


def _rng():
    return np.random.default_rng(0)


def regression(g, size=1.0):
    X, row = _rng().normal(size=(30, 3)), g.plate("row", 30)
    noise, relevance = g.add("noise", vmp.Gamma(1, rate=1)), g.add("ard", vmp.Gamma(np.ones(3), rate=size**2))
    w = g.add("w", vmp.Normal(0, precision=relevance))
    y = size * X @ [1, -2, 0] + np.sin(np.arange(30))
    g.add("y", vmp.Normal(g.data("X", X, row) @ w, precision=noise), row, y)


def steep_regression(g):
    regression(g, 1e7)


def normal_gamma(g):
    row, group = g.plate("row", 20), g.plate("group", ["a", "b"])
    noise = g.add("noise", vmp.Gamma(2, rate=1))
    mean = g.add("mean", vmp.Normal(g.data("guess", [0.0, 1.0], group), precision=0.1 * noise), group)
    who = g.data("who", ["a", "b"] * 10, row)
    g.add("y", vmp.Normal(mean[who], precision=noise), row, _rng().normal(size=20))
    g.joint(mean, noise)


def mixture(g, points=60, joint=True, offset=0.0, missing=0.0):
    rng, component, row = _rng(), g.plate("component", 2), g.plate("row", points)
    X = offset + rng.normal(size=(points, 2)) + 3.0 * (np.arange(points) % 2)[:, None]
    X[rng.random(X.shape) < missing] = np.nan
    weights = g.add("weights", vmp.Dirichlet([2.0, 2.0]))
    precision = g.add("precision", vmp.Wishart(3, np.eye(2)), component)
    mean = g.add(
        "mean",
        vmp.MultivariateNormal(np.full(2, offset), precision=0.01 * (precision if joint else np.eye(2))),
        component,
    )
    z = g.add("z", vmp.Categorical(weights), row)
    g.add("x", vmp.MultivariateNormal(mean[z], precision=precision[z]), row, X)
    if joint:
        g.joint(mean, precision)


def gappy_mixture(g):
    mixture(g, joint=False, offset=1e8, missing=0.1)


def collapsed(g):
    """Large enough that its assignments are never stored."""
    component, row = g.plate("component", 16), g.plate("row", 2100)
    weights = g.add("weights", vmp.StickBreaking(g.add("alpha", vmp.Gamma(2, rate=1)), 16))
    mean = g.add("mean", vmp.Normal(g.data("guess", 4.0 * np.arange(16), component), sd=1), component)
    z = g.add("z", vmp.Categorical(weights), row)
    y = 4.0 * (np.arange(2100) % 16) + _rng().normal(size=2100)
    g.add("y", vmp.Normal(mean[z], precision=g.add("noise", vmp.Gamma(1, rate=1))), row, y)


def topics(g):
    rng = _rng()
    counts = sparse.coo_array(rng.poisson(np.kron(np.eye(2), np.full((3, 4), 5.0)) + 0.5))
    doc, topic, token = g.plate("doc", 6), g.plate("topic", 2), g.plate("token", counts.nnz, counts=counts.data)
    shares, words = g.add("shares", vmp.Dirichlet([1.0, 1.0]), doc), g.add("words", vmp.Dirichlet(np.ones(8)), topic)
    z = g.add("z", vmp.Categorical(shares[g.data("of", counts.row, token)]), token)
    g.add("word", vmp.Categorical(words[z]), token, counts.col)


def poisson_factors(g):
    user, item = g.plate("user", 5), g.plate("item", 4)
    taste, trait = (g.add(name, vmp.Gamma([2.0, 1.0], rate=1), plate) for name, plate in [("a", user), ("b", item)])
    g.add("y", vmp.Poisson(taste @ trait), (user, item), sparse.csr_array(_rng().poisson(2, (5, 4))))


def spike_and_slab(g):
    X, row, feature = _rng().normal(size=(20, 3)), g.plate("row", 20), g.plate("feature", ["p", "q", "r"])
    on = g.add("on", vmp.Bernoulli(g.add("share", vmp.Beta(1, 1))), feature)
    w = g.add("w", vmp.Normal(0, variance=4), feature)
    mean = (
        vmp.sum(g.data("X", X, (row, feature)) * on * w, over=feature)
        + g.add("b", vmp.Normal(0, sd=1), feature)["q"] / 10
    )
    g.add("y", vmp.Normal(mean, precision=g.add("noise", vmp.Gamma(1, rate=1))), row, X[:, 0] + np.sin(np.arange(20)))


def potts(g):
    qfactor, edge = g.plate("site", 4), g.plate("edge", 3)
    spin = g.add("spin", vmp.Categorical([0.5, 0.3, 0.2]), qfactor)
    i, j = g.data("i", [0, 1, 2], edge), g.data("j", [1, 2, 3], edge)
    g.factor("coupling", vmp.Potential(0.5 * np.eye(3), spin[i], spin[j]), edge)


def counts(g):
    row = g.plate("row", 6)
    p, probs, rate = (
        g.add("p", vmp.Beta(2, 2)),
        g.add("probs", vmp.Dirichlet(np.ones(3))),
        g.add("rate", vmp.Exponential(1)),
    )
    g.add("hits", vmp.Binomial(g.data("n", [3, 4, 5, 6, 7, 8], row), p), row, [1, 2, np.nan, 4, 5, 2])
    g.add("votes", vmp.Multinomial(4, probs), observed=[1, 3, 0])
    g.add("unseen", vmp.Poisson(rate))
    g.add("wait", vmp.Exponential(rate * g.data("pace", np.arange(1.0, 7), row) ** 0.5), row, np.linspace(0.1, 2, 6))


def loop(g):
    """Like nodes, which the engine folds together, far enough from zero to have origins."""
    drift, level = g.add("drift", vmp.Gamma(2, rate=1)), g.add("x0", vmp.Normal(1e6, sd=10))
    for i, y in enumerate(1e6 + _rng().normal(size=12).cumsum(), 1):
        level = g.add(f"x{i}", vmp.Normal(level, precision=drift))
        g.add(f"y{i}", vmp.Normal(level, sd=1), observed=y)


def hmm(g):
    time, state = g.plate("time", 30, lengths=[18, 12]), g.plate("state", 2)
    moves = g.add("moves", vmp.Dirichlet([2.0, 2.0]), state)
    mean = g.add("mean", vmp.Normal(g.data("guess", [0.0, 2.0], state), sd=1), state)
    z = g.chain("z", vmp.Categorical([0.6, 0.4]), lambda before: vmp.Categorical(moves[before]), time)
    y = 2.0 * (np.arange(30) // 5 % 2) + _rng().normal(size=30)
    g.add("y", vmp.Normal(mean[z], precision=g.add("noise", vmp.Gamma(2, rate=2))), time, y)


def state_space(g, joint=False):
    time, drift = g.plate("time", 20), g.add("drift", vmp.Gamma(3, rate=1))
    turn, first = np.array([[0.9, 0.2], [-0.2, 0.9]]), vmp.Normal(np.zeros(2), sd=3)
    x = g.chain("x", first, lambda before: vmp.Normal(turn @ before, precision=drift), time)
    offset = g.add("offset", vmp.Normal(1e5, sd=2))
    g.add("y", vmp.Normal(x[..., 0] + offset, sd=0.5), time, 1e5 + _rng().normal(size=20).cumsum())
    if joint:
        g.joint(x, offset)


def joint_state_space(g):
    state_space(g, joint=True)


def gappy_walk(g):
    time, drift, y = g.plate("time", 12), g.add("drift", vmp.Gamma(3, rate=1)), _rng().normal(size=12).cumsum()
    y[[3, 4, 9]] = np.nan
    g.chain("x", vmp.Normal(0, sd=3), lambda before: vmp.Normal(before, precision=drift), time, observed=y)


def mixed(g, joint=True):
    rng, row, subject = _rng(), g.plate("row", 24), g.plate("subject", [308, 309, 310, 330])
    X = g.data("X", np.c_[np.ones(24), np.arange(24) % 6], row)
    beta = g.add("beta", vmp.MultivariateNormal(np.zeros(2), cov=100 * np.eye(2)))
    u = g.add("u", vmp.MultivariateNormal(np.zeros(2), precision=g.add("spread", vmp.Wishart(4, np.eye(2)))), subject)
    mean = X @ beta + X @ u[g.data("who", np.repeat(subject.labels, 6), row)]
    y = np.repeat(rng.normal(size=4), 6) + rng.normal(size=24)
    g.add("y", vmp.Normal(mean, precision=g.add("noise", vmp.Gamma(1, rate=1))), row, y)
    if joint:
        g.joint(beta, u)


def mean_field_mixed(g):
    mixed(g, joint=False)


def links(g):
    rng, row, noise = _rng(), g.plate("row", 25), g.add("noise", vmp.Gamma(2, rate=2))
    X, w = g.data("X", rng.normal(size=(25, 2)), row), g.add("w", vmp.Normal(np.zeros(2), precision=noise))
    line = X @ w + g.add("b", vmp.Normal(0, sd=1))
    g.add("logit", vmp.Bernoulli(logits=line), row, rng.integers(2, size=25))
    g.add("probit", vmp.Bernoulli(probits=line), row, rng.integers(2, size=25))
    g.add("count", vmp.Poisson(2 * vmp.exp(line)), row, rng.poisson(2, 25))
    g.add("spread count", vmp.NegativeBinomial(vmp.exp(line), dispersion=3), row, rng.poisson(1, 25))
    g.add("heavy", vmp.StudentT(4, line, precision=noise), row, rng.standard_t(4, 25))


def quartic(a, b):
    return -0.1 * (a - b) ** 4


def black_box(g):
    a = g.add("a", vmp.Normal(1, precision=g.add("noise", vmp.Gamma(3, rate=3))))
    g.factor("box", vmp.BlackBox(quartic, a, g.add("b", vmp.Normal(-1, sd=1)), method="quadrature"))


@dataclass(frozen=True)
class Waiting(Family):
    """A user's own family: the exponential distributions."""

    shape: tuple = ()
    support = NOT_NEGATIVE
    statistics = {"x": identity}
    neutral = {"x": -np.ones(())}

    def belief(self, natural):
        return WaitingBelief(self, -natural["x"])


@dataclass(eq=False)
class WaitingBelief(Belief):
    rate: np.ndarray

    def expect(self, statistic):
        return 1 / self.rate

    def natural(self):
        return {"x": -self.rate}

    def log_normalizer(self):
        return -np.log(self.rate)

    def to_scipy(self):
        return stats.expon(scale=1 / self.rate)


class Wait(Distribution):
    """A user's own factor, with a setting of its own."""

    ports = {"rate": Port(POSITIVE, (vmp.families.Gamma,))}
    family = Waiting()

    def __init__(self, rate, *, per_hour):
        super().__init__(rate=rate)
        self.unit = 60.0 if per_hour else 1.0

    def log_density(self, x, rate):
        return log(rate) - np.log(self.unit) - rate * x / self.unit


def users_own(g):
    rate = g.add("rate", vmp.Gamma(3, rate=1))
    g.add("seen", Wait(rate, per_hour=True), g.plate("row", 3), [10.0, 40.0, 25.0])
    g.add("next", Wait(rate, per_hour=False))


def spreads(g):
    rng, row = np.random.default_rng(0), g.plate("row", 12)
    overall, own = g.add("overall", vmp.HalfCauchy(1.5)), g.add("own", vmp.HalfNormal([2.0, 3.0]))
    mean, noise = g.add("mean", vmp.Laplace(0.3, scale=overall)), g.add("noise", vmp.NoisePrior(2.0))
    g.add("sizes", vmp.LogNormal(mean, sd=noise), row, rng.lognormal(size=12))
    correlated = vmp.MultivariateNormal(0, sd=own, correlation=g.add("correlation", vmp.LKJ(2, 1.5)))
    g.add("pairs", correlated, row, rng.normal(size=(12, 2)))
    precision = g.add("precision", vmp.HuangWand([1.5, 2.5]))
    g.add("others", vmp.MultivariateNormal(0, precision=precision), row, rng.normal(size=(12, 2)))
    g.define("chance", vmp.expit(mean))


def thresholds(g):
    row, quality = g.plate("row", 4), g.add("quality", vmp.Normal(0.2, sd=2))
    g.add("stars", vmp.Ordinal(logits=quality, cutpoints=[-1, 1]), row, [2, 1, 2, 0])
    g.add("reading", vmp.Censored(vmp.Normal(quality, sd=1.5), lower=0.0), row, [0.0, 1.2, 0.4, 0.0])
    g.constrain("positive", g.add("size", vmp.Normal(0.3, sd=1.2)) > 0)


def observations(g):
    row, level = g.plate("row", 4), g.add("level", vmp.Normal(0.2, sd=0.5))
    shape, died = g.add("shape", vmp.Gamma(30, rate=20)), g.data("died", [1, 0, 1, 1], row)
    life = vmp.Truncated(vmp.Weibull(shape, scale=vmp.exp(level)), lower=0.1)
    g.add("life", vmp.Censored(life, upper=3.0, event=died), row, [0.5, 1.2, 3.0, 0.8])
    g.add("wear", vmp.Weibull(2.0, scale=vmp.exp(level)), row, [0.5, 1.2, 2.0, 0.8])
    g.add("part", vmp.Truncated(vmp.Beta(logits=level, precision=shape), upper=0.9), row, [0.5, 0.2, 0.7, 0.8])
    g.add("visits", vmp.ZeroInflated(vmp.Poisson(vmp.exp(level)), p=0.2), row, [0, 2, 0, 1])


def logic(g):
    rain, hose = g.add("rain", vmp.Table([0.8, 0.2], states=["no", "yes"])), g.add("hose", vmp.Bernoulli(0.3))
    g.constrain("wet", (rain == "yes") | hose)


def learned_field(g):
    pair, coupling = g.plate("pair", 6), g.add("coupling", vmp.Normal(0.1, sd=1.5))
    left = g.variable("left", vmp.families.Bernoulli(), pair, [0, 1, 1, 0, 1, 0])
    right = g.variable("right", vmp.families.Bernoulli(), pair, [0, 1, 1, 0, 0, 0])
    g.factor("alike", vmp.Potential(coupling * np.eye(2), left, right), pair)


def fields(g):
    site, sd = g.plate("site", 6), g.add("sd", vmp.HalfNormal(1.0))
    priors = vmp.RandomWalk(2, sd=sd), vmp.ICAR(np.eye(6, k=2) + np.eye(6, k=-2), sd=sd, scale=True)
    priors += (vmp.GaussianField(np.eye(6) + 0.1, precision=2.0),)
    mean = sum(g.add(f"field {i}", prior, site) for i, prior in enumerate(priors))
    g.add("y", vmp.Normal(mean, sd=0.5), site, _rng().normal(size=6))
    g.add("next", vmp.Normal(g.add("ar", vmp.Stationary(1))[..., 0], sd=0.3), observed=0.4)


CUSTOM = [quartic, Waiting, Wait]
MODELS = [regression, steep_regression, normal_gamma, mixture, gappy_mixture, collapsed, topics, poisson_factors]
MODELS += [spike_and_slab, potts, counts, loop, hmm, state_space, joint_state_space, gappy_walk, mixed]
MODELS += [mean_field_mixed, links, black_box, users_own]
VERSION_1 = list(MODELS)  # those in the files of that version
MODELS += [spreads, thresholds, observations, logic, learned_field, fields]


def graph_of(model, **options):
    model(g := vmp.FactorGraph(), **options)
    return g


def quietly(graph, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", vmp.ConvergenceWarning)
        return vmp.infer(graph, restarts=1, **options)


@cache
def unfinished(model):
    """Far enough from converged that a belief one update older or newer would show."""
    return quietly(graph_of(model), max_sweeps=3, tol=0, accelerate=False)
