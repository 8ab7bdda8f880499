"""Where q can hold the posterior, the ELBO is the log evidence and the posterior is the textbook one."""

import itertools

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from scipy.special import betaln, gammaln, logsumexp, multigammaln

import vmp

N = 7
_rng = np.random.default_rng(0)
Y, X = _rng.normal(1.3, 0.8, (N, 2)), _rng.normal(0.5, 1.5, (N, 3))
WAITS, COUNTS, LABELS = _rng.gamma(2.0, size=N), _rng.poisson(3.0, N), np.array([0, 2, 2, 1, 2, 0, 2])
MEAN, COV, NOISE = np.array([0.4, -0.9]), np.array([[1.7, 0.5], [0.5, 0.8]]), np.array([[0.6, -0.2], [-0.2, 1.4]])
ALPHA, A, B = np.array([0.7, 2.5, 1.6]), 2.6, 1.7


def start():
    g = vmp.FactorGraph()
    return g, g.plate("row", N)


def check(g, evidence, **posteriors):
    fit = vmp.infer(g)
    assert fit.converged and fit.elbo == approx(evidence, rel=1e-10)
    for name, params in posteriors.items():
        for key, value in params.items():
            assert fit[name].params[key] == approx(value, rel=1e-10)
    return fit


def log_beta(concentration):
    return gammaln(concentration).sum() - gammaln(concentration.sum())


@pytest.mark.parametrize(
    "likelihood, observed, shape, rate, constant",
    [
        (
            lambda t: vmp.Normal(0.4, precision=t),
            X[:, 0],
            N / 2,
            ((X[:, 0] - 0.4) ** 2).sum() / 2,
            -N / 2 * np.log(2 * np.pi),
        ),
        (lambda t: vmp.Exponential(1.5 * t), WAITS, N, 1.5 * WAITS.sum(), N * np.log(1.5)),
        (lambda t: vmp.Gamma(3.2, rate=t), WAITS, 3.2 * N, WAITS.sum(), (2.2 * np.log(WAITS) - gammaln(3.2)).sum()),
        (
            lambda t: vmp.Poisson(1.5 * t),
            COUNTS,
            COUNTS.sum(),
            1.5 * N,
            (COUNTS * np.log(1.5) - gammaln(COUNTS + 1)).sum(),
        ),
    ],
    ids=["Normal", "Exponential", "Gamma", "Poisson"],
)
def test_gamma_prior(likelihood, observed, shape, rate, constant):
    g, row = start()
    g.add("y", likelihood(g.add("t", vmp.Gamma(A, rate=B))), row, observed)
    a, b = A + shape, B + rate
    check(g, constant + A * np.log(B) - gammaln(A) + gammaln(a) - a * np.log(b), t={"shape": a, "rate": b})


def test_beta_prior():
    g, row = start()
    p, trials, bits = g.add("p", vmp.Beta(A, B)), COUNTS + np.arange(N), LABELS == 2
    g.add("successes", vmp.Binomial(g.data("trials", trials, row), p), row, COUNTS)
    g.add("bits", vmp.Bernoulli(p), row, bits)
    a, b = A + COUNTS.sum() + bits.sum(), B + (trials - COUNTS).sum() + (~bits).sum()
    ways = (stats.binom.logpmf(COUNTS, trials, 0.5) + trials * np.log(2)).sum()
    check(g, ways + betaln(a, b) - betaln(A, B), p={"a": a, "b": b})


def test_dirichlet_prior():
    g, row = start()
    p, tally = g.add("p", vmp.Dirichlet(ALPHA)), np.array([4, 0, 3])
    g.add("labels", vmp.Categorical(p), row, LABELS)
    g.add("tally", vmp.Multinomial(7, p), observed=tally)
    middle = ALPHA + np.bincount(LABELS)
    evidence = log_beta(middle) - log_beta(ALPHA) + stats.dirichlet_multinomial.logpmf(tally, middle, 7)
    check(g, evidence, p={"concentration": middle + tally})


def test_stick_breaking_prior():
    g, row = start()
    g.add("labels", vmp.Categorical(g.add("p", vmp.StickBreaking(A, 3))), row, LABELS)
    a, b = 1 + np.array([2, 1]), A + np.array([5, 4])
    check(g, (betaln(a, b) - betaln(1, A)).sum(), p={"a": a, "b": b})


def test_gaussian_prior_on_a_vector_mean():
    g, row = start()
    g.add("y", vmp.MultivariateNormal(g.add("m", vmp.MultivariateNormal(MEAN, cov=COV)), cov=NOISE), row, Y)
    joint = stats.multivariate_normal(np.tile(MEAN, N), np.kron(np.ones((N, N)), COV) + np.kron(np.eye(N), NOISE))
    check(g, joint.logpdf(Y.ravel()), m={"precision": np.linalg.inv(COV) + N * np.linalg.inv(NOISE)})


def test_gaussian_prior_in_a_regression():
    g, row = start()
    w = g.add("w", vmp.Normal(0.3, variance=ALPHA))
    g.add("y", vmp.Normal(g.data("X", X, row) @ w + 0.5, sd=g.data("sd", WAITS, row)), row, Y[:, 0])
    evidence = stats.multivariate_normal.logpdf(Y[:, 0], 0.3 * X.sum(1) + 0.5, X * ALPHA @ X.T + np.diag(WAITS**2))
    precision = np.diag(1 / ALPHA) + X.T / WAITS**2 @ X
    mean = np.linalg.solve(precision, 0.3 / ALPHA + X.T @ ((Y[:, 0] - 0.5) / WAITS**2))
    check(g, evidence, w={"mean": mean, "precision": precision})


def wishart_evidence(df, scatter):
    """Of N rows in two dimensions that turn the prior Wishart(df, COV) into one with this inverse scale."""
    volumes = -df / 2 * np.linalg.slogdet(COV)[1] - (df + N) / 2 * np.linalg.slogdet(scatter)[1]
    return volumes - N * np.log(np.pi) + multigammaln((df + N) / 2, 2) - multigammaln(df / 2, 2)


def test_wishart_prior():
    g, row = start()
    g.add("y", vmp.MultivariateNormal(MEAN, precision=g.add("L", vmp.Wishart(A, COV))), row, Y)
    scatter = np.linalg.inv(COV) + (Y - MEAN).T @ (Y - MEAN)
    check(g, wishart_evidence(A, scatter), L={"df": A + N, "scale": np.linalg.inv(scatter)})


def test_normal_wishart():
    g, row = start()
    L = g.add("L", vmp.Wishart(A, COV))
    m = g.add("m", vmp.MultivariateNormal(MEAN, precision=B * L))
    g.add("y", vmp.MultivariateNormal(m, precision=L), row, Y)
    g.joint(m, L)
    gap = Y.mean(0) - MEAN
    scatter = np.linalg.inv(COV) + (N - 1) * np.cov(Y.T) + B * N / (B + N) * np.outer(gap, gap)
    student = {"df": A + N - 1, "mean": MEAN + N * gap / (B + N), "scale": scatter / (B + N) / (A + N - 1)}
    check(g, wishart_evidence(A, scatter) + np.log(B / (B + N)), L={"scale": np.linalg.inv(scatter)}, m=student)


def student_evidence(y, mean, cov):
    """Of y ~ Normal(mean, cov / t), with t ~ Gamma(A, B)."""
    return stats.multivariate_t.logpdf(y, np.broadcast_to(mean, y.shape), B / A * cov, df=2 * A)


@pytest.mark.parametrize("shared", [False, True], ids=["elementwise", "shared"])
@pytest.mark.parametrize("plated", [False, True], ids=["vector", "plate"])
def test_normal_gamma(plated, shared):
    g, row = start()
    columns = (g.plate("column", 2),) if plated else ()
    t = g.add("t", vmp.Gamma(A if shared or plated else [A, A], rate=B), () if shared else columns)
    m = g.add("m", vmp.Normal(g.data("centre", MEAN, columns), precision=0.6 * t), columns)
    g.add("y", vmp.Normal(m, precision=1.5 * t), (row, *columns), Y)
    g.joint(m, t)
    cov = np.eye(N) / 1.5 + 1 / 0.6
    if shared:
        evidence = student_evidence(Y.T.ravel(), MEAN.repeat(N), np.kron(np.eye(2), cov))
    else:
        evidence = sum(student_evidence(y, mean, cov) for y, mean in zip(Y.T, MEAN))
    fit = check(g, evidence, m={"mean": (0.6 * MEAN + 1.5 * Y.sum(0)) / (0.6 + 1.5 * N)})
    shape, rate = fit["t"].params.values()
    assert shape == approx(A + (N if shared else N / 2))
    assert fit["m"].var == approx(np.ones(2) * rate / (shape - 1) / (0.6 + 1.5 * N))


def test_normal_gamma_regression():
    g, row = start()
    t = g.add("t", vmp.Gamma(A, rate=B))
    w = g.add("w", vmp.Normal(0.3, precision=t / ALPHA))
    g.add("y", vmp.Normal(g.data("X", X, row) @ w, precision=t), row, Y[:, 0])
    g.joint(w, t)
    fit = check(g, student_evidence(Y[:, 0], 0.3 * X.sum(1), X * ALPHA @ X.T + np.eye(N)))
    shape, rate = fit["t"].params.values()
    assert fit["w"].cov == approx(rate / (shape - 1) * np.linalg.inv(np.diag(1 / ALPHA) + X.T @ X))


# Missing values


def test_missing_coordinates_follow_the_conditional_gaussian():
    g, row = start()
    gaps = Y.copy()
    gaps[1, 0] = gaps[2, 1] = gaps[4] = np.nan
    g.add("y", vmp.MultivariateNormal(MEAN, cov=COV), row, gaps)
    evidence = stats.multivariate_normal.logpdf(Y[[0, 3, 5, 6]], MEAN, COV).sum()
    fit = check(g, evidence + stats.norm.logpdf([Y[2, 0], Y[1, 1]], MEAN, np.sqrt(np.diag(COV))).sum())
    assert fit["y"].mean[1] == approx([0.4 + 0.5 / 0.8 * (Y[1, 1] + 0.9), Y[1, 1]])
    assert fit["y"].var[1] == approx([1.7 - 0.5**2 / 0.8, 0])


def test_a_missing_covariate_is_inferred_from_its_child():
    g, row = start()
    seen = LABELS > 0
    x = g.add("x", vmp.Normal(0.4, sd=1.5), row, np.where(seen, X[:, 0], np.nan))
    g.add("y", vmp.Normal(2 * x, sd=0.8), row, Y[:, 0])
    both = stats.norm.logpdf(X[:, 0], 0.4, 1.5) + stats.norm.logpdf(Y[:, 0], 2 * X[:, 0], 0.8)
    fit = check(g, np.where(seen, both, stats.norm.logpdf(Y[:, 0], 0.8, np.hypot(3, 0.8))).sum())
    assert fit["x"].mean == approx(np.where(seen, X[:, 0], 0.4 + 2 * 1.5**2 / (9 + 0.64) * (Y[:, 0] - 0.8)))


def test_partly_labelled_rows_follow_bayes_rule():
    g, row = start()
    seen, weights = np.arange(N) % 2 == 0, ALPHA / ALPHA.sum()
    z = g.add("z", vmp.Categorical(weights), row, np.where(seen, LABELS, np.nan))
    g.add("y", vmp.Poisson(g.data("rates", ALPHA, g.plate("k", 3))[z]), row, COUNTS)
    joint = weights * stats.poisson.pmf(COUNTS[:, None], ALPHA) * np.where(seen[:, None], np.eye(3)[LABELS], 1)
    fit = check(g, np.log(joint.sum(1)).sum())
    assert fit["z"].probs == approx(joint / joint.sum(1, keepdims=True))


# Messages


def test_messages_and_shares_of_the_elbo_are_the_textbook_ones():
    g, row = start()
    y = Y[:, 0]
    g.add("y", vmp.Normal(g.add("m", vmp.Normal(0.4, sd=1.5)), precision=g.add("t", vmp.Gamma(A, rate=B))), row, y)
    engine = vmp.Engine(g)
    m, t = (engine.posterior()[name].to_scipy() for name in "mt")
    squares, log_t = ((y - m.mean()) ** 2 + m.var()).sum(), t.expect(np.log)
    assert engine.message("m", "p(y)") == approx({"x": m.mean(), "square": m.moment(2)})
    assert engine.message("t", "p(y)") == approx({"x": t.mean(), "log": log_t})
    assert engine.message("y", "p(y)")["square"] == approx(y**2)
    assert engine.message("p(y)", "m") == approx({"x": t.mean() * y.sum(), "square": -N * t.mean() / 2})
    assert engine.message("p(y)", "t") == approx({"x": -squares / 2, "log": N / 2})
    assert engine.message("p(t)", "t") == approx({"x": -B, "log": A - 1})
    assert engine.elbo_terms() == approx(
        {
            "p(m)": m.expect(stats.norm(0.4, 1.5).logpdf),
            "p(t)": t.expect(stats.gamma(A, scale=1 / B).logpdf),
            "p(y)": 0.5 * (N * (log_t - np.log(2 * np.pi)) - t.mean() * squares),
            "m": m.entropy(),
            "t": t.entropy(),
        }
    )
    with pytest.raises(vmp.ModelError, match="no edge joins"):
        engine.message("p(m)", "t")


# Undirected graphs, by enumeration


@pytest.mark.parametrize("loop", [False, True], ids=["plate", "loop"])
@pytest.mark.parametrize("seed", range(3))
def test_a_markov_field_agrees_with_enumeration(seed, loop):
    rng, size = np.random.default_rng(seed), 9
    edges = rng.permutation(list(itertools.permutations(range(size), 2)))[:14]
    fields, tables = rng.normal(size=(size, 2)), rng.normal(size=(len(edges), 2, 2))
    g = vmp.FactorGraph()
    if loop:
        spins = [g.variable(f"s{i}", vmp.families.Categorical(2)) for i in range(size)]
        for i, field in enumerate(fields):
            g.factor(f"field{i}", vmp.Potential(field, spins[i]))
        for e, (i, j) in enumerate(edges):
            g.factor(f"edge{e}", vmp.Potential(tables[e], spins[i], spins[j]))
    else:
        site, edge = g.plate("site", size), g.plate("edge", len(edges))
        s, i, j = (
            g.variable("s", vmp.families.Categorical(2), site),
            *(g.data(n, x, edge) for n, x in zip("ij", edges.T)),
        )
        g.factor("field", vmp.Potential(g.data("fields", fields, site), s), site)
        g.factor("coupling", vmp.Potential(g.data("tables", tables, edge), s[i], s[j]), edge)
    fit = vmp.infer(g, ["cyclic", "random", "residual"][seed], q="mean-field", tol=1e-12, param_tol=1e-8)
    probs = np.array([fit[f"s{i}"].probs for i in range(size)]) if loop else fit["s"].probs
    states, sites = np.array(list(itertools.product(range(2), repeat=size))), np.arange(size)
    logs = fields[sites, states].sum(1) + tables[np.arange(len(edges)), *states.T[edges.T].transpose(0, 2, 1)].sum(1)
    q = probs[sites, states].prod(1)
    assert fit.elbo == approx(q @ (logs - np.log(q)), rel=1e-10) and fit.elbo < logsumexp(logs)
    conditional = np.stack([(q * logs) @ (states == k) for k in range(2)], -1) / probs
    assert np.log(probs) == approx(conditional - logsumexp(conditional, -1, keepdims=True), abs=1e-6)
