"""Seeded data that several benchmarks share."""

import numpy as np
from scipy import sparse


def blobs(points, dimensions, clusters, separation=3.0):
    """Clusters of unequal size, each with its own covariance."""
    rng = np.random.default_rng(0)
    labels = rng.choice(clusters, points, p=rng.dirichlet(np.full(clusters, 5.0)))
    X = rng.normal(size=(points, dimensions))
    for k in range(clusters):
        shear = np.eye(dimensions) + 0.5 * rng.normal(size=(dimensions, dimensions)) / np.sqrt(dimensions)
        X[labels == k] = X[labels == k] @ shear + separation * rng.normal(size=dimensions)
    return X


def corpus(documents, words, topics, length):
    """Counts (documents, words) drawn from LDA."""
    rng = np.random.default_rng(0)
    shares = rng.multinomial(length, rng.dirichlet(np.full(topics, 0.1), documents))
    counts = sparse.csr_array((documents, words))
    for share in shares.T:
        rows = np.repeat(np.arange(documents, dtype=np.int32), share)
        columns = rng.choice(words, len(rows), p=rng.dirichlet(np.full(words, 0.05))).astype(np.int32)
        counts += sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=counts.shape)
    return counts
