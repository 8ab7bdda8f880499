"""Small models with seeded data. Each function takes a number of units and gives the graph; `OVER` names its split."""

import numpy as np
from scipy import sparse, stats

import vmp


def points(n, seed=0, offset=0.0):
    rng = np.random.default_rng(seed)
    return np.array([[0.0, 0.0], [6.0, 0.0], [0.0, 6.0]])[rng.integers(3, size=n)] + rng.normal(size=(n, 2)) + offset


def mixture_of(X, offset=0.0):
    g = vmp.FactorGraph()
    component, row = g.plate("component", 3), g.plate("row", len(X))
    weights = g.add("weights", vmp.Dirichlet(np.ones(3)))
    precision = g.add("precision", vmp.Wishart(3, np.eye(2)), component)
    mean = g.add("mean", vmp.MultivariateNormal(np.full(2, offset), precision=0.01 * precision), component)
    z = g.add("z", vmp.Categorical(weights), row)
    g.add("x", vmp.MultivariateNormal(mean[z], precision=precision[z]), row, X)
    g.joint(mean, precision)
    return g


def mixture(n):
    return mixture_of(points(n))


def far_mixture(n):
    return mixture_of(points(n, offset=1e7), 1e7)


def gappy_mixture(n):
    X = points(n)
    X[: n // 4 : 3, 0] = np.nan
    return mixture_of(X)


def looped(n):
    """Nine like features, added in a loop."""
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    row, group, truth = g.plate("row", n), g.plate("group", 2), rng.integers(2, size=n)
    z = g.add("z", vmp.Categorical(g.add("weights", vmp.Dirichlet([1, 1]))), row)
    for j in range(9):
        mean = g.add(f"mean {j}", vmp.Normal(0, sd=5), group)
        g.add(f"x {j}", vmp.Normal(mean[z], sd=1), row, 2 * truth + rng.normal(size=n))
    return g


def lda(n):
    rng = np.random.default_rng(0)
    shares = rng.dirichlet(np.full(4, 0.2), n) @ rng.dirichlet(np.full(80, 0.05), 4)
    return vmp.models.lda(sparse.csr_array(rng.multinomial(60, shares)), 4)


def pca(n, missing=0.0):
    rng = np.random.default_rng(0)
    Y = rng.normal(size=(n, 2)) @ rng.normal(size=(2, 8)) + 0.3 * rng.normal(size=(n, 8))
    Y[rng.random(Y.shape) < missing] = np.nan
    g = vmp.FactorGraph()
    row, column = g.plate("row", n), g.plate("column", 8)
    noise = g.add("noise", vmp.Gamma(1e-2, rate=1e-2))
    scores = g.add("scores", vmp.Normal(np.zeros(2), sd=1), row)
    loadings = g.add("loadings", vmp.Normal(np.zeros(2), sd=2), column)
    g.add("y", vmp.Normal(scores @ loadings, precision=noise), (row, column), Y)
    return g


def gappy_pca(n):
    return pca(n, 0.2)


def poisson_factors(n):
    rng = np.random.default_rng(0)
    g = vmp.FactorGraph()
    row, column = g.plate("row", n), g.plate("column", 12)
    a, b = (g.add(name, vmp.Gamma(np.full(2, 0.5), rate=1), plate) for name, plate in (("a", row), ("b", column)))
    counts = rng.poisson(rng.gamma(0.5, 1, (n, 2)) @ rng.gamma(0.5, 2, (2, 12)))
    g.add("y", vmp.Poisson(a @ b), (row, column), sparse.csr_array(counts))
    return g


def regression_data(n, size=1.0):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 3))
    return {"X": X, "y": X @ [size, -0.5 * size, 0.2] + rng.normal(size=n)}


def regression_of(data, joint=False, size=1.0):
    g = vmp.FactorGraph()
    row, noise = g.plate("row", len(data["y"])), g.add("noise", vmp.Gamma(1, rate=1))
    w = g.add("w", vmp.Normal(np.zeros(3), precision=(noise if joint else 1) * (0.1 / size**2)))
    g.add("y", vmp.Normal(g.data("X", data["X"], row) @ w, precision=noise), row, data["y"])
    if joint:
        g.joint(w, noise)
    return g


def regression(n):
    return regression_of(regression_data(n))


def steep_regression(n):
    return regression_of(regression_data(n, 1e7), size=1e7)


def logistic(n):
    data, g = regression_data(n), vmp.FactorGraph()
    row, w = g.plate("row", n), g.add("w", vmp.Normal(np.zeros(3), sd=3))
    g.add("y", vmp.Bernoulli(logits=g.data("X", data["X"], row) @ w), row, data["y"] > 0)
    return g


def mixed(n, counts=False, joint=False, visits=4):
    """`n` subjects with labels, whose visits are in no order."""
    rng = np.random.default_rng(0)
    who = rng.permutation(np.repeat(np.arange(n), visits))
    X = np.c_[np.ones(len(who)), rng.normal(size=len(who))]
    signal = X @ [1.0, 0.5] + 0.6 * rng.normal(size=n)[who]
    g = vmp.FactorGraph()
    subject, visit = g.plate("subject", 100 + np.arange(n)), g.plate("visit", len(who))
    beta = g.add("beta", vmp.Normal(np.zeros(2), sd=10))
    u = g.add("u", vmp.Normal(0, precision=g.add("spread", vmp.Gamma(1, rate=1))), subject)
    mean = g.data("X", X, visit) @ beta + u[g.data("who", 100 + who, visit)]
    if counts:
        g.add("y", vmp.Poisson(vmp.exp(mean)), visit, rng.poisson(np.exp(signal)))
    else:
        noise = g.add("noise", vmp.Gamma(1, rate=1))
        g.add("y", vmp.Normal(mean, precision=noise), visit, signal + 0.5 * rng.normal(size=len(who)))
    if joint:
        g.joint(beta, u)
    return g


def poisson_mixed(n):
    return mixed(n, counts=True)


def joint_mixed(n):
    return mixed(12, joint=True, visits=n // 12)


def few_groups(n=600, groups=8):
    """Also, by quadrature: the sd of the mean, the expected spread, and the log evidence."""
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    who = np.arange(n) % groups
    y = rng.normal(size=groups)[who] + rng.normal(size=n)
    row, group, mean = g.plate("row", n), g.plate("group", groups), g.add("mean", vmp.Normal(0, sd=10))
    effect = g.add("effect", vmp.Normal(0, sd=g.add("spread", vmp.HalfNormal(2))), group)
    g.add("y", vmp.Normal(mean + effect[g.data("who", who, row)], sd=1), row, y)

    each, spreads = n // groups, np.linspace(0.005, 10, 1000)
    means, variances = np.bincount(who, y) / each, spreads**2 + 1 / each
    logs = [stats.multivariate_normal.logpdf(means, cov=x * np.eye(groups) + 100) for x in variances]
    masses = np.exp(logs) * stats.halfnorm.pdf(spreads, scale=2) * (spreads[1] - spreads[0])
    within = stats.norm.logpdf(y - means[who]).sum() + 0.5 * groups * np.log(2 * np.pi / each)
    weights, given = masses / masses.sum(), 1 / (groups / variances + 0.01)
    centres = given * means.sum() / variances
    sd = np.sqrt(weights @ (given + centres**2) - (weights @ centres) ** 2)
    return g, (sd, weights @ spreads, np.log(masses.sum()) + within)


def ratings(n):
    """Three raters label each of `n` items, one rater after another."""
    rng = np.random.default_rng(0)
    item, rater = np.tile(np.arange(n), 3), np.repeat(np.arange(3), n)
    label = np.where(rng.random(3 * n) < 0.8, item % 3, rng.integers(3, size=3 * n))
    return vmp.models.dawid_skene(item, rater, label)


def hmm(n, joint=True):
    """`n` sequences of 12 steps."""
    rng = np.random.default_rng(0)
    g = vmp.FactorGraph()
    time, state = g.plate("time", 12 * n, lengths=[12] * n), g.plate("state", 2)
    transition = g.add("transition", vmp.Dirichlet([1, 1]), state)
    level = g.add("level", vmp.Normal(0, sd=10), state)
    z = g.chain("z", vmp.Categorical([0.5, 0.5]), lambda z: vmp.Categorical(transition[z]), time, joint=joint)
    g.add(
        "y", vmp.Normal(level[z], sd=1), time, 4 * np.repeat(rng.integers(2, size=3 * n), 4) + rng.normal(size=12 * n)
    )
    return g


def factorised_hmm(n):
    return hmm(n, joint=False)


def walks(n):
    """A plate of `n` random walks."""
    rng = np.random.default_rng(0)
    g = vmp.FactorGraph()
    row, time = g.plate("row", n), g.plate("time", 10)
    drift = g.add("drift", vmp.Gamma(1, rate=1))
    level = g.chain("level", vmp.Normal(0, sd=3), lambda x: vmp.Normal(x, precision=drift), time, row)
    g.add(
        "y", vmp.Normal(level, sd=0.5), (row, time), rng.normal(size=(n, 10)).cumsum(1) + 0.5 * rng.normal(size=(n, 10))
    )
    return g


OVER = dict.fromkeys(
    [
        mixture,
        far_mixture,
        gappy_mixture,
        pca,
        gappy_pca,
        poisson_factors,
        regression,
        steep_regression,
        logistic,
        walks,
    ],
    "row",
) | {
    looped: "row",
    lda: "documents",
    mixed: "subject",
    poisson_mixed: "subject",
    joint_mixed: "visit",
    hmm: "time",
    factorised_hmm: "time",
}
