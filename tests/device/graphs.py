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


ALL = {
    graph.__name__: graph for graph in (mixture, linear, logistic, probit, poisson, missing_pca, lda, ratings, field)
}
