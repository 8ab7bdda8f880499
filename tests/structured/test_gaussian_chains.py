"""Gaussian chains against the conditioning of one dense Gaussian."""

import numpy as np
import pytest
from scipy import linalg, stats

import vmp

A = np.array([[0.9, 0.3], [-0.2, 0.7]])
Q = np.array([[0.5, 0.1], [0.1, 0.3]])
FIRST_MEAN, FIRST_COV = np.array([1.0, -2.0]), np.array([[2.0, 0.4], [0.4, 1.5]])
C = np.array([[1.0, 0.5], [0.0, 2.0], [-0.7, 0.2]])


def dense_posterior(y, transitions, inputs, starts, known):
    """The log likelihood, and the mean (T, 2) and covariance (T, 2, T, 2) of the states."""
    steps = len(y)
    lower, offset, noise = np.eye(2 * steps), inputs.copy(), [Q] * steps
    for t in range(steps):
        if t in starts:
            offset[t], noise[t] = FIRST_MEAN, FIRST_COV
        else:
            lower[2 * t : 2 * t + 2, 2 * t - 2 : 2 * t] = -transitions[t]
    spread = np.linalg.inv(lower)
    mean, cov = spread @ offset.ravel(), spread @ linalg.block_diag(*noise) @ spread.T
    values = np.append(y, known)
    seen = ~np.isnan(values)
    reads = np.vstack([np.kron(np.eye(steps), C), np.eye(2 * steps)])[seen]
    total = reads @ cov @ reads.T + np.diag(np.append(np.full(y.size, 0.49), np.zeros(known.size))[seen])
    gain = np.linalg.solve(total, reads @ cov).T
    likelihood = stats.multivariate_normal.logpdf(values[seen], reads @ mean, total)
    mean, cov = mean + gain @ (values[seen] - reads @ mean), cov - gain @ reads @ cov
    return likelihood, mean.reshape(steps, 2), cov.reshape(steps, 2, steps, 2)


def known_system(y, transitions, inputs, lengths, known, counts=None):
    g = vmp.FactorGraph()
    time, output = g.plate("time", y.shape[-2], lengths=lengths), g.plate("output", 3)
    plates = [g.plate("unit", len(y), counts=counts)] if y.ndim > 2 else []
    matrix = g.data("A", transitions, [time] * (transitions.ndim > 2))
    push = g.data("input", inputs, time)
    first = vmp.MultivariateNormal(FIRST_MEAN, cov=FIRST_COV)
    x = g.chain("x", first, lambda x: vmp.MultivariateNormal(matrix @ x + push, cov=Q), time, plates, known)
    g.add("y", vmp.Normal(g.data("C", C, output) @ x, sd=0.7), [*plates, time, output], y)
    return g


@pytest.mark.parametrize("lengths", [[8], [3, 1, 4], [1]])
@pytest.mark.parametrize("case", ["plain", "varying", "missing", "known"])
def test_known_parameters_give_the_exact_posterior(lengths, case):
    rng, steps = np.random.default_rng(0), sum(lengths)
    y, inputs, known = rng.normal(size=(steps, 3)), rng.normal(size=(steps, 2)), np.full((steps, 2), np.nan)
    transitions = A + 0.3 * (case == "varying") * rng.normal(size=(steps, 2, 2))
    if case == "missing":
        y[2:3], y[0, 1] = np.nan, np.nan
    if case == "known":
        known[0, 1], known[4:6] = 0.3, 1.5
    g = known_system(y, transitions if case == "varying" else A, inputs, lengths, known if case == "known" else None)
    fit, starts = vmp.infer(g), np.cumsum([0, *lengths])
    likelihood, mean, cov = dense_posterior(y, transitions, inputs, starts, known)
    t = np.arange(steps)
    assert fit.elbo == pytest.approx(likelihood, abs=1e-10)
    np.testing.assert_allclose(fit["x"].mean, mean, atol=1e-11)
    np.testing.assert_allclose(fit["x"].cov, cov[t, :, t], atol=1e-11)
    np.testing.assert_allclose(fit["x"].pairwise[1:], cov[t[:-1], :, t[1:]], atol=1e-11)
    draws = fit["x"].sample(20_000, seed=0).reshape(20_000, -1)
    np.testing.assert_allclose(np.cov(draws.T), cov.reshape(2 * steps, -1), atol=0.05 * cov.max())
    np.testing.assert_allclose(draws.mean(0), mean.ravel(), atol=0.03)


def test_chains_on_a_plate_with_counts():
    rng, counts = np.random.default_rng(1), [3, 1]
    y, inputs, known = rng.normal(size=(2, 6, 3)), rng.normal(size=(6, 2)), np.full((6, 2), np.nan)
    fit = vmp.infer(known_system(y, A, inputs, [2, 4], None, counts))
    exact = [dense_posterior(one, [A] * 6, inputs, [0, 2], known) for one in y]
    assert fit.elbo == pytest.approx(np.dot(counts, [x[0] for x in exact]), abs=1e-10)
    np.testing.assert_allclose(fit["x"].mean, [x[1] for x in exact], atol=1e-11)
