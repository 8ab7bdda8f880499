"""Ordinary input on which inference tools go wrong: each gets the right answer, in every factor."""

import pickle

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import sparse, special, stats

import vmp
from tests.random_graphs import DRAW, LAWS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::vmp.ConvergenceWarning")

PRIORS = {
    "real": vmp.Normal(0.3, sd=2.5),
    "vector": vmp.Normal([0.3, -0.4], sd=2.5),
    "positive": vmp.Gamma(2.5, rate=1.5),
    "matrix": vmp.Wishart(3.5, [[0.8, 0.2], [0.2, 0.5]]),
    "probability": vmp.Beta(1.5, 2.5),
    "simplex": vmp.Dirichlet([1.5, 0.7, 2.5]),
}
WHOLE = ("Bernoulli", "Categorical", "Binomial", "Multinomial", "Poisson")


def sample(name, rows=12):
    return np.array(DRAW[LAWS[name].kind](np.random.default_rng(5), (rows,)), float)


def model(name, observed, components=0, counts=None):
    """A likelihood with every parent that can be latent; a mixture if it has `components`."""
    g, rng = vmp.FactorGraph(), np.random.default_rng(0)
    row, plates = g.plate("row", np.shape(observed)[0], counts), g.plate("k", components) if components else ()
    if components:
        z = g.add("z", vmp.Categorical(g.add("weights", vmp.Dirichlet(np.full(components, 0.8)))), row)
    arguments = []
    for i, kind in enumerate(LAWS[name].arguments):
        if kind in PRIORS:
            argument = g.add(f"parent{i}", PRIORS[kind], plates)
        else:
            argument = g.data(f"parent{i}", DRAW[kind[1:]](rng, (components,) if components else ()), plates)
        arguments.append(argument[z] if components else argument)
    g.add("x", LAWS[name].build(*arguments), row, observed)
    return g


def elbo(g, **options):
    return vmp.infer(g, **({"tol": 0, "max_sweeps": 4, "restarts": 1, "accelerate": False} | options)).elbo


# Units


def scaled_model(kind, shift, scale):
    """The same model and data in other units, and the number of real values observed."""
    rng, g = np.random.default_rng(1), vmp.FactorGraph()
    row, k = g.plate("row", 40), g.plate("k", 2)
    # Multiples of 2^-10 survive the shift exactly.
    X = np.round((rng.normal(size=(40, 2)) + 7 * (np.arange(40) % 2)[:, None]) * 1024) / 1024
    Y, noise = shift + scale * X, g.add("noise", vmp.Gamma(2.5, rate=1.5 * scale**2))
    if kind == "regression":
        w = g.add("w", vmp.Normal([shift, 0.0], sd=10 * scale))
        g.add("y", vmp.Normal(g.data("X", np.c_[np.ones(40), X[:, 1]], row) @ w, precision=noise), row, Y[:, 0])
        return g, 40
    if kind == "groups":
        level = g.add("level", vmp.Normal(shift, sd=10 * scale))
        effect = g.add("effect", vmp.Normal(level, sd=5 * scale), k)
        g.add("y", vmp.Normal(effect[g.data("who", np.arange(40) % 2, row)], precision=noise), row, Y[:, 0])
        return g, 40
    z = g.add("z", vmp.Categorical([0.4, 0.6]), row)
    precision = g.add("precision", vmp.Wishart(3.5, np.eye(2) / scale**2), k)
    spread = 0.01 * precision if kind == "joint mixture" else 0.01 * np.eye(2) / scale**2
    mean = g.add("mean", vmp.MultivariateNormal([shift, shift], precision=spread), k)
    if kind == "mixture with gaps":
        Y[::5, 0], Y[3] = np.nan, np.nan
    g.add("y", vmp.MultivariateNormal(mean[z], precision=precision[z]), row, Y)
    if kind == "joint mixture":
        g.joint(mean, precision)
    return g, np.isfinite(Y).sum()


@pytest.mark.parametrize("kind", ["regression", "groups", "mixture", "joint mixture", "mixture with gaps"])
def test_the_answer_moves_with_the_units(kind):
    def fitted(shift, scale):
        g, observed = scaled_model(kind, shift, scale)
        fit = vmp.infer(g, tol=1e-8, restarts=1)
        precision = fit["precision" if "precision" in fit else "noise"].mean
        return fit.elbo + observed * np.log(scale), np.sort(np.ravel(precision)) * scale**2

    bound, precision = fitted(0.0, 1.0)
    for shift, scale in [(1e9, 1.0), (0.0, 1e-8), (0.0, 1e8)]:
        assert fitted(shift, scale) == (approx(bound, abs=1e-5), approx(precision, rel=2e-3, abs=1e-4))


@pytest.mark.parametrize("joint", [False, True])
def test_clusters_far_apart_keep_their_own_spread(joint):
    rng, g = np.random.default_rng(2), vmp.FactorGraph()
    noise = rng.normal(size=(3, 50)) * [[0.5], [1.0], [2.0]]
    row, k = g.plate("row", 150), g.plate("k", 3)
    precision = g.add("precision", vmp.Gamma(1e-3, rate=1e-3), k)
    mean = g.add("mean", vmp.Normal(0, precision=1e-22 * precision if joint else 1e-18), k)
    z = g.add("z", vmp.Categorical(np.full(3, 1 / 3)), row)
    g.add("x", vmp.Normal(mean[z], precision=precision[z]), row, (noise + 1e7 * np.arange(3)[:, None]).ravel())
    if joint:
        g.joint(mean, precision)
    fit = vmp.infer(g)
    order = np.argsort(fit["mean"].mean)
    assert fit["precision"].mean[order] == approx(1 / noise.var(1, ddof=0 if joint else 1), rel=1e-3)


# Containers


def strided(values):
    wide = np.repeat(values, 2, 0)[::2]
    wide.flags.writeable = False
    return wide


def framed(values):
    index = [f"r{7 * i % 12}" for i in range(len(values))]
    return values if values.ndim > 2 else (pd.Series if values.ndim == 1 else pd.DataFrame)(values, index)


@pytest.mark.parametrize("name", LAWS)
def test_containers_and_dtypes_give_the_same_answer(name):
    values = sample(name) if LAWS[name].kind == "simplex" else sample(name).astype(np.float32).astype(float)
    forms = [values.tolist(), strided(values), framed(values), np.asfortranarray(values), values.astype(object)]
    dtypes = [np.int16, np.uint8] * (name in WHOLE) + [bool] * (name == "Bernoulli") + [np.float32]
    expected = elbo(model(name, values))
    for form in forms + [values.astype(dtype) for dtype in dtypes]:
        rounded = LAWS[name].kind == "simplex" and getattr(form, "dtype", None) == np.float32
        assert elbo(model(name, form)) == approx(expected, rel=1e-5 if rounded else 1e-13)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, bool, np.float32])
def test_small_integers_do_not_overflow_as_covariates(dtype):
    X = np.random.default_rng(0).integers(250, size=(30, 2)).astype(dtype)

    def fitted(X):
        g = vmp.FactorGraph()
        row = g.plate("row", 30)
        data = g.data("X", X, row)
        g.add("y", vmp.Normal((data * data - data) @ g.add("w", PRIORS["vector"]), sd=3), row, np.arange(30))
        return elbo(g)

    assert fitted(X) == approx(fitted(X.astype(float)), rel=1e-13)


def test_later_changes_to_the_callers_arrays_change_nothing():
    y, X, who, prior, counts = np.arange(4.0), np.arange(4.0), np.array([0, 1, 1, 0]), np.array(0.5), np.ones(4)
    g = vmp.FactorGraph()
    row, k = g.plate("row", 4, counts), g.plate("k", 2)
    w = g.add("w", vmp.Normal(prior, sd=2), k)
    g.add("y", vmp.Normal(w[g.data("who", who, row)] * g.data("X", X, row), sd=1.5), row, y)
    fit = vmp.infer(g)
    mean = fit["w"].mean.copy()
    for array in (y, X, who, prior, counts, fit["w"].mean):
        array *= 0
    assert fit["w"].mean == approx(mean, rel=1e-15) and vmp.infer(g).elbo == fit.elbo


# Missing values


@pytest.mark.parametrize("components", [0, 2])
@pytest.mark.parametrize("name", LAWS)
def test_missing_rows_leave_the_model(name, components):
    values, gone = sample(name), np.arange(12) % 4 == 1
    gaps = values.copy()
    gaps[gone] = np.nan
    if not components:
        assert elbo(model(name, gaps)) == approx(elbo(model(name, values[~gone])), rel=1e-9)
        return
    engine = vmp.Engine(model(name, gaps, components))
    engine.update("z")
    prior = special.softmax(engine.message("weights", "p(z)")["log"])
    assert engine.posterior()["z"].probs[gone] == approx(np.tile(prior, (3, 1))) and np.isfinite(engine.elbo())


@pytest.mark.parametrize("name", ["Normal", "Poisson", "Categorical"])
def test_every_spelling_of_missing_is_the_same(name):
    values = sample(name)
    listed = [None, *values[1:]]
    masked = np.ma.masked_array(values if name == "Normal" else values.astype(int), np.arange(12) == 0)
    forms = [listed, masked, [pd.NA, *values[1:]], pd.Series(listed, dtype="Float64" if name == "Normal" else "Int64")]
    for form in forms:
        assert elbo(model(name, form)) == approx(elbo(model(name, values[1:])), rel=1e-9)


# Sizes


@pytest.mark.parametrize("components", [0, 3])
@pytest.mark.parametrize("name", LAWS)
def test_no_data_gives_the_prior(name, components):
    for observed, counts in [(sample(name, 0), None), (sample(name, 3), [0, 0, 0])]:
        fit = vmp.infer(model(name, observed, components, counts))
        assert fit.elbo == approx(0, abs=1e-10) and fit.converged
    assert vmp.infer(model(name, sample(name, 3) * np.nan)).elbo == approx(0, abs=1e-10)


@pytest.mark.parametrize("rows, components", [(1, 3), (3, 40), (12, 1), (70, 500)])
@pytest.mark.parametrize("name", ["Normal", "MultivariateNormal", "Poisson", "Categorical", "Multinomial"])
def test_any_number_of_rows_and_components(name, rows, components):
    values = sample(name, 1).repeat(rows, 0) if rows == 3 else sample(name, rows)
    fit = vmp.infer(model(name, values, components), tol=0, max_sweeps=3, restarts=1)
    assert fit["z"].probs.sum(-1) == approx(1) and np.diff(fit.trace).min() > -1e-9
    assert fit["weights"].params["concentration"].sum() == approx(0.8 * components + rows)
    if components == 1:
        assert vmp.infer(model(name, values, 1)).elbo == approx(vmp.infer(model(name, values)).elbo, abs=1e-4)


def test_a_constant_column_does_not_hide_the_clusters():
    X = np.c_[np.random.default_rng(0).normal(size=60) + 9 * (np.arange(60) % 2), np.full(60, 0.25)]
    labels = vmp.infer(model("MultivariateNormal", X, 2))["z"].probs.argmax(-1)
    assert (labels == (np.arange(60) + labels[0]) % 2).all()


def test_a_model_too_large_for_memory_is_refused_at_once():
    g = vmp.FactorGraph()
    g.add("huge", vmp.Normal(0, sd=2), (g.plate("a", 10**6), g.plate("b", 10**6)))
    with pytest.raises(vmp.ModelError, match="'huge'.* GB"):
        vmp.infer(g)


def test_a_chain_too_long_for_memory_is_refused_at_once():
    g = vmp.FactorGraph()
    with pytest.raises(vmp.ModelError, match="'huge'.*memory"):
        g.chain("huge", PRIORS["real"], lambda previous: vmp.Normal(previous, sd=2), g.plate("time", 10**17))


# Zeros


def test_exact_zeros_in_a_table_are_exact():
    table, labels = np.array([[0.5, 0.5, 0.0], [0.0, 0.3, 0.7]]), [0, 1, 2, 1]
    g = vmp.FactorGraph()
    row, k = g.plate("row", 4), g.plate("k", 2)
    z = g.add("z", vmp.Categorical([0.4, 0.6]), row)
    g.add("x", vmp.Categorical(g.data("table", table, k)[z]), row, labels)
    fit = vmp.infer(g)
    assert fit.elbo == approx(np.log([0.4, 0.6] @ table)[labels].sum(), rel=1e-12)
    assert fit["z"].probs[[0, 2]].tolist() == [[1, 0], [0, 1]]


ZEROS = [
    (vmp.Categorical([0.4, 0.0, 0.6]), [0, 2], np.log(0.24), [0, 1]),
    (vmp.Bernoulli(0.0), [0, 0], 0.0, [0, 1]),
    (vmp.Bernoulli(1.0), [1, 1], 0.0, [1, 0]),
    (vmp.Binomial(3, 1.0), [3, 3], 0.0, [3, 2]),
    (vmp.Binomial(3, 0.0), [0, 0], 0.0, [0, 2]),
    (vmp.Poisson(0.0), [0, 0], 0.0, [0, 1]),
    (vmp.Multinomial(2, [0.4, 0.0, 0.6]), [[1, 0, 1], [2, 0, 0]], np.log(0.48 * 0.16), [[2, 0, 0], [1, 1, 0]]),
]


@pytest.mark.parametrize("distribution, possible, evidence, impossible", ZEROS)
def test_zero_probabilities(distribution, possible, evidence, impossible):
    def graph(observed):
        g = vmp.FactorGraph()
        g.add("x", distribution, g.plate("row", 2), observed)
        return g

    assert vmp.infer(graph(possible)).elbo == approx(evidence, abs=1e-12)
    assert vmp.infer(graph(None)).elbo == approx(0, abs=1e-12)
    with pytest.raises(vmp.DataError, match="x.*probability zero"):
        vmp.infer(graph(impossible))


def test_data_that_no_component_can_give_is_refused():
    g = vmp.FactorGraph()
    row, k = g.plate("row", 2), g.plate("k", 2)
    table = g.data("table", [[0.5, 0.5, 0.0], [0.7, 0.3, 0.0]], k)
    g.add("x", vmp.Categorical(table[g.add("z", vmp.Categorical([0.4, 0.6]), row)]), row, [0, 2])
    with pytest.raises(vmp.DataError, match="x.*probability zero"):
        vmp.infer(g)


def test_zero_exposure_with_a_latent_rate():
    g, exposure, y = vmp.FactorGraph(), np.array([0.0, 2.5, 0.0, 1.5]), [0, 3, 0, 0]
    row = g.plate("row", 4)
    g.add("y", vmp.Poisson(g.data("exposure", exposure, row) * g.add("rate", PRIORS["positive"])), row, y)
    fit = vmp.infer(g)
    assert fit["rate"].params == approx({"shape": 5.5, "rate": 5.5})
    assert fit.elbo == approx(stats.nbinom.logpmf(3, 2.5, 1.5 / 5.5) + 3 * np.log(2.5 / 4), rel=1e-12)


def test_an_observed_zero_beside_a_missing_value():
    def fitted(first, count=0):
        g = vmp.FactorGraph()
        row = g.plate("row", 3)
        rate = g.add("rate", vmp.Exponential(1.7), row, [first, np.nan, 2.5])
        g.add("y", vmp.Poisson(rate), row, [count, 3, 2])
        return vmp.infer(g).elbo

    assert fitted(0.0) == approx(fitted(1e-14), rel=1e-12)
    with pytest.raises(vmp.DataError, match="y.*probability zero"):
        fitted(0.0, count=1)


@pytest.mark.parametrize("tiny", [1e-10, 1e-100])
def test_a_tiny_concentration_keeps_its_digits(tiny):
    counts, g = np.array([3, 0, 5, 0]), vmp.FactorGraph()
    p = g.add("p", vmp.Dirichlet(np.full(4, tiny)))
    g.add("x", vmp.Categorical(p), g.plate("row", 8), np.repeat(np.arange(4), counts))
    fit, gammaln = vmp.infer(g), special.gammaln
    evidence = gammaln(4 * tiny) - gammaln(4 * tiny + 8) + (gammaln(tiny + counts) - gammaln(tiny)).sum()
    assert fit["p"].params["concentration"] == approx(tiny + counts, rel=1e-12, abs=0)
    assert fit.elbo == approx(evidence, rel=1e-10)


# Sparse arrays


@pytest.mark.parametrize("form", [sparse.csr_array, sparse.coo_matrix, sparse.csc_array, sparse.lil_array])
@pytest.mark.parametrize("kind", ["Poisson", "factorised", "Bernoulli", "Multinomial", "mixture", "Normal", "Binomial"])
def test_sparse_equals_dense(kind, form):
    Y = np.random.default_rng(3).poisson(0.7, (8, 5))
    Y[2], Y[:, 1] = 0, 0

    def fitted(container):
        g, observed, rng = (
            vmp.FactorGraph(),
            container(np.minimum(Y, 1) if kind == "Bernoulli" else Y),
            np.random.default_rng(0),
        )
        row, column, init = g.plate("row", 8, counts=1 + np.arange(8) % 2), g.plate("column", 5), None
        if kind in ("Multinomial", "mixture"):
            k, init = g.plate("k", 2), {"z": np.arange(8) % 2}
            z = g.add("z", vmp.Categorical([0.4, 0.6]), row)
            if kind == "mixture":
                distribution = vmp.Poisson(g.add("p", vmp.Gamma(np.full(5, 1.5), rate=2.5), k)[z])
            else:
                p = g.add("p", vmp.Dirichlet(np.full(5, 1.5)), k)
                distribution = vmp.Multinomial(g.data("n", Y.sum(1), row), p[z])
            g.add("y", distribution, row, observed)
            return elbo(g, init=init)
        if kind == "factorised":
            a, b = (g.add(name, vmp.Gamma([1.5, 0.7], rate=2.5), plate) for name, plate in (("a", row), ("b", column)))
            distribution, init = vmp.Poisson(a @ b), {"a": rng.gamma(2, size=(8, 2)), "b": rng.gamma(2, size=(5, 2))}
        elif kind == "Poisson":
            distribution = vmp.Poisson(g.add("a", PRIORS["positive"], row) * g.add("b", PRIORS["positive"], column))
        elif kind == "Normal":
            distribution = vmp.Normal(g.add("a", PRIORS["real"], column), sd=1.5)
        else:
            p = g.add("p", PRIORS["probability"], column)
            distribution = vmp.Bernoulli(p) if kind == "Bernoulli" else vmp.Binomial(9, p)
        g.add("y", distribution, (row, column), observed)
        return elbo(g, init=init)

    assert fitted(form) == approx(fitted(np.array), rel=1e-11)


# A variable that meets itself


def test_a_variable_added_to_itself_is_exact():
    g = vmp.FactorGraph()
    x = g.add("x", vmp.Normal(0.3, sd=1.5))
    g.add("y", vmp.Normal(x + x + 0.5 * x - x, sd=0.7), observed=2.2)
    assert vmp.infer(g).elbo == approx(stats.norm.logpdf(2.2, 0.45, np.hypot(2.25, 0.7)), rel=1e-12)


def test_a_switch_times_itself_is_exact():
    g = vmp.FactorGraph()
    s = g.add("s", vmp.Categorical([0.2, 0.5, 0.3]))
    g.add("y", vmp.Normal(s * s + s, sd=1.7), observed=2.2)
    assert vmp.infer(g).elbo == approx(np.log([0.2, 0.5, 0.3] @ stats.norm.pdf(2.2, [0, 2, 6], 1.7)), rel=1e-12)


@pytest.mark.parametrize("square", [lambda w: w @ w, lambda w: w[..., 0] * w[..., 1], lambda w: w[..., 0] ** 2])
def test_a_gaussian_times_itself_is_refused(square):
    g = vmp.FactorGraph()
    w = g.add("w", PRIORS["vector"])
    with pytest.raises(vmp.ModelError, match="'y'.*'w'.*itself"):
        g.add("y", vmp.Normal(square(w), sd=0.7), observed=2.2)


@pytest.mark.parametrize("loop", [False, True])
@pytest.mark.parametrize("discrete", [False, True])
def test_an_edge_from_a_site_to_itself_is_exact(discrete, loop):
    g, table = vmp.FactorGraph(), np.array([[0.4, -3.0], [2.0, -0.6]])
    prior = vmp.Bernoulli(0.3) if discrete else PRIORS["real"]
    if loop:
        pairs = [(x, x, ()) for x in (g.add(f"x{i}", prior) for i in range(9))]
    else:
        site, edge = g.plate("site", 9), g.plate("edge", 9)
        x = g.add("x", prior, site)
        pairs = [(x[g.data("i", np.arange(9), edge)], x[g.data("j", np.arange(9), edge)], edge)]
    for i, (a, b, plates) in enumerate(pairs):
        if discrete:
            g.factor(f"tie{i}", vmp.Potential(table, a, b), plates)
        else:
            g.add(f"tie{i}", vmp.Normal(a + b, sd=0.7), plates, 1.5 if loop else np.full(9, 1.5))
    one = np.log([0.7, 0.3] @ np.exp(np.diag(table))) if discrete else stats.norm.logpdf(1.5, 0.6, np.hypot(5, 0.7))
    assert vmp.infer(g).elbo == approx(9 * one, rel=1e-10)


def test_some_edges_from_a_site_to_itself():
    i, j, table = np.array([0, 1, 2, 2, 0]), np.array([1, 1, 0, 2, 2]), np.array([[0.4, -0.3], [0.2, -0.6]])
    g = vmp.FactorGraph()
    edge, x = g.plate("edge", 5), g.add("x", vmp.Bernoulli(0.3), g.plate("site", 3))
    g.factor("tie", vmp.Potential(table, x[g.data("i", i, edge)], x[g.data("j", j, edge)]), edge)
    fit = vmp.infer(g, q="mean-field", tol=1e-10)
    q = fit["x"].probs
    ties = np.where(i == j, q[i] @ np.diag(table), ((q[i] @ table) * q[j]).sum(1))
    assert fit.elbo == approx(ties.sum() - special.rel_entr(q, [0.7, 0.3]).sum(), rel=1e-10)


@pytest.mark.parametrize("kind", ["table", "latent table", "sum", "link"])
def test_a_block_model_with_edges_from_a_site_to_itself(kind):
    i, j, y = np.array([0, 1, 2, 2, 0]), np.array([1, 1, 0, 2, 2]), np.array([1, 0, 1, 1, 0])
    g, table = vmp.FactorGraph(), np.array([[0.2, 0.6], [0.7, 0.4]])
    edge, k, other = g.plate("edge", 5), g.plate("k", 2), g.plate("other", 2)
    z = g.add("z", vmp.Bernoulli(0.3), g.plate("site", 3))
    a, b, level = z[g.data("i", i, edge)], z[g.data("j", j, edge)], g.add("level", PRIORS["real"], k)
    known, latent = g.data("table", table, (k, other)), g.add("chance", PRIORS["probability"], (k, other))
    distribution, log_density = {
        "table": (vmp.Bernoulli(known[a, b]), lambda x, s, t, _: stats.bernoulli.logpmf(y, table[s, t])),
        "latent table": (vmp.Bernoulli(latent[a, b]), lambda x, s, t, n: stats.bernoulli.logpmf(y, x[1][n, s, t])),
        "sum": (
            vmp.Normal(level[a] + level[b], sd=0.7),
            lambda x, s, t, n: stats.norm.logpdf(y, x[0][n, s] + x[0][n, t], 0.7),
        ),
        "link": (
            vmp.Bernoulli(logits=known[a, b] + level[0]),
            lambda x, s, t, n: special.log_expit((2 * y - 1) * (table[s, t] + x[0][:, :1])),
        ),
    }[kind]
    g.add("y", distribution, edge, y)
    engine = vmp.Engine(g, init={"z": [[0.6, 0.4], [0.3, 0.7], [0.5, 0.5]]})
    fit = engine.posterior()
    states, *draws = (fit[name].sample(20_000, seed) for seed, name in enumerate(["z", "level", "chance"]))
    logs = log_density(draws, states[:, i], states[:, j], np.arange(20_000)[:, None]).sum(1)
    assert engine.elbo("p(y)") == approx(logs.mean(), abs=4 * logs.std() / 20_000**0.5)


def test_a_contrast_with_one_element_is_exact():
    who, y, g = np.array([0, 1, 2, 0, 1]), np.array([0.3, 1.5, -0.8, 0.1, 2.0]), vmp.FactorGraph()
    row, level = g.plate("row", 5), g.add("level", vmp.Normal(0, sd=1.5), g.plate("k", 3))
    g.add("y", vmp.Normal(level[g.data("who", who, row)] - 0.5 * level[0], sd=0.7), row, y)
    X = np.eye(3)[who] - [0.5, 0, 0]
    precision, fit = X.T @ X / 0.49 + np.eye(3) / 2.25, vmp.infer(g, tol=1e-12, param_tol=1e-7)
    assert fit["level"].mean == approx(np.linalg.solve(precision, X.T @ y / 0.49), abs=1e-5)
    assert fit["level"].var == approx(np.diag(np.linalg.inv(precision)))
    assert vmp.infer(g, q="mean-field")["level"].var == approx(1 / np.diag(precision))


# The rest


def test_a_sum_of_switches_inside_a_link_keeps_its_rows_apart():
    g = vmp.FactorGraph()
    row, term = g.plate("row", 4), g.plate("term", 1)
    z, effect = g.add("z", vmp.Bernoulli(0.3), (row, term)), g.data("effect", [-0.2, 0.3], g.plate("k", 2))
    logits = vmp.sum(effect[z], over=term) + g.add("w", vmp.Normal(0, sd=1e-6))
    g.add("y", vmp.Bernoulli(logits=logits), row, [0, 1, 1, 0])
    p = [0.7, 0.3] @ special.expit([-0.2, 0.3])
    assert vmp.infer(g).elbo == approx(2 * np.log(p * (1 - p)), abs=1e-3)


@pytest.mark.parametrize("observed, sd", [(1e200, 1.0), (1.0, 1e-200)])
def test_overflow_names_the_node(observed, sd):
    g = vmp.FactorGraph()
    with pytest.raises((vmp.NumericalError, vmp.ModelError), match="reading|level"):
        g.add("reading", vmp.Normal(g.add("level", PRIORS["real"]), sd=sd), observed=observed)
        vmp.infer(g)


def test_any_text_is_a_name():
    g, names = vmp.FactorGraph(), ['a "b" <c> & d', "平均", "p(x", "x[0], y"]
    mean = g.add(names[1], PRIORS["real"])
    g.add(names[2], vmp.Normal(mean, precision=g.add(names[3], PRIORS["positive"])), g.plate(names[0], 3), [1, 2, 4])
    fit = pickle.loads(pickle.dumps(vmp.infer(g, init={names[1]: 2.0})))
    assert set(fit) == {names[1], names[3]} and all(name in repr(g) for name in names)
    assert fit.elbo == approx(vmp.infer(model("Normal", [1, 2, 4])).elbo, abs=1e-4)


def test_a_gate_too_large_to_sweep_is_refused_at_once():
    g = vmp.FactorGraph()
    component, row = g.plate("component", 10**6), g.plate("row", 10**6)
    z = g.add("z", vmp.Categorical(np.full(10**6, 1e-6)), row)
    g.add("x", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1), component)[z], sd=1), row, np.zeros(10**6))
    with pytest.raises(vmp.ModelError, match="'z': 1,000,000 elements with 1,000,000 states"):
        vmp.infer(g)


@pytest.mark.parametrize("positive", [lambda x: x**2, lambda x: -(x - 3), lambda x: (x - 3) / -2])
def test_a_positive_product_of_negative_numbers(positive):
    x, y = np.array([-1.5, 2.0, -0.5]), np.array([1.0, 0.0, 2.0])
    g = vmp.FactorGraph()
    row = g.plate("row", 3)
    weight = positive(g.data("x", x, row))
    g.add("count", vmp.Poisson(weight), row, y)
    g.add("y", vmp.Normal(0, precision=g.add("noise", vmp.Gamma(2, rate=3)) * weight), row, y)
    spread = stats.multivariate_t(shape=np.diag(1.5 / positive(x)), df=4)
    assert vmp.infer(g).elbo == approx(stats.poisson.logpmf(y, positive(x)).sum() + spread.logpdf(y))


def test_a_precision_that_is_minus_a_hessian():
    hessian, y = -np.array([[2.0, 0.5], [0.5, 1.0]]), [0.3, -1.0]
    g = vmp.FactorGraph()
    g.add("y", vmp.MultivariateNormal(0, precision=-g.data("hessian", hessian)), observed=y)
    assert vmp.Engine(g).elbo() == approx(stats.multivariate_normal(cov=np.linalg.inv(-hessian)).logpdf(y))
