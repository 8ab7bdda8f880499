"""One graph of each kind that the GPU serves. `rows` sets the size."""

import numpy as np
from scipy import sparse

import vmp

from ..fitting.graphs import grid


def mixture(rows, dimensions=4, components=6):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, dimensions))
    X += 2 * rng.normal(size=(components, dimensions))[rng.integers(components, size=rows)]
    return vmp.models.gaussian_mixture(X, components)


def _regression(rows, columns, likelihood, draw):
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    X, row = rng.standard_normal((rows, columns)), g.plate("row", rows)
    predictor = g.data("X", X, row) @ g.add("w", vmp.Normal(np.zeros(columns), sd=3))
    g.add("y", likelihood(g, predictor), row, observed=draw(rng, X @ rng.normal(size=columns) / np.sqrt(columns)))
    return g


def linear(rows, columns=30):
    def likelihood(g, mean):
        return vmp.Normal(mean, precision=g.add("noise", vmp.Gamma(1, rate=1)))

    return _regression(rows, columns, likelihood, lambda rng, mean: rng.normal(mean))


def logistic(rows, columns=30):
    return _regression(rows, columns, lambda _, x: vmp.Bernoulli(logits=x), lambda rng, x: rng.logistic(x) > 0)


def probit(rows, columns=30):
    return _regression(rows, columns, lambda _, x: vmp.Bernoulli(probits=x), lambda rng, x: rng.normal(x) > 0)


def poisson(rows, columns=30):
    return _regression(rows, columns, lambda _, x: vmp.Poisson(vmp.exp(x)), lambda rng, x: rng.poisson(np.exp(x)))


def missing_pca(rows, columns=50, rank=5):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, columns)) + rng.standard_normal((rows, columns))
    return vmp.models.pca(np.where(rng.random(X.shape) < 0.2, np.nan, X), rank)


def lda(rows, words=2000, topics=20):
    rng, documents = np.random.default_rng(0), np.arange(rows) // 50
    tokens = (documents % topics * (words // topics) + rng.geometric(10 / words, rows)) % words
    return vmp.models.lda(sparse.csr_array((np.ones(rows), (documents, tokens))), topics)


def ratings(rows, rank=5):
    rng, users, items = np.random.default_rng(0), rows // 20, rows // 50
    user, item = rng.integers(users, size=rows), rng.integers(items, size=rows)
    rating = (rng.normal(size=(users, 3))[user] * rng.normal(size=(items, 3))[item]).sum(1) + rng.normal(size=rows)
    return vmp.models.matrix_factorization(user, item, rating, rank)


def field(rows):
    return grid(int(np.sqrt(rows)))


def hmm(rows):
    rng = np.random.default_rng(0)
    return vmp.models.hmm((3 * rng.integers(3, size=rows // 10).repeat(10) + rng.normal(size=rows))[:, None], 3)


def black_box(rows):
    g = vmp.FactorGraph()
    row = g.plate("row", rows)
    y, h = g.data("y", np.random.default_rng(0).normal(size=rows), row), g.add("h", vmp.Normal(0, sd=1), row)
    g.factor("f", vmp.BlackBox(lambda h, y: -np.logaddexp(h - y, y - h), h, y), row)
    return g


def student_mixture(rows):
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    k, row = g.plate("k", 4), g.plate("row", rows)
    mean, precision = g.add("mean", vmp.Normal(0, sd=10), k), g.add("precision", vmp.Gamma(1, rate=1), k)
    z = g.add("z", vmp.Categorical(g.add("weights", vmp.Dirichlet(np.ones(4)))), row)
    x = rng.normal(size=rows) + 6 * rng.integers(2, size=rows)
    g.add("x", vmp.StudentT(4, mean[z], precision=precision[z]), row, observed=x)
    return g


ALL = {
    graph.__name__: graph for graph in (mixture, linear, logistic, probit, poisson, missing_pca, lda, ratings, field)
}
