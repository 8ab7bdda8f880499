"""Graphs built node by node run batched, and each node keeps its name."""

import pickle

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import vmp
from vmp.graph import batching


def walk(steps, gaps=()):
    """A random walk with noisy readings."""
    g, readings = vmp.FactorGraph(), np.random.default_rng(0).normal(size=steps).cumsum()
    readings[list(gaps)] = np.nan
    x = 0.4
    for t, reading in enumerate(readings):
        x = g.add(f"x{t}", vmp.Normal(x, sd=0.8))
        g.add(f"y{t}", vmp.Normal(x, sd=1.5 + t % 2), observed=reading)
    return g, readings


def test_a_walk_has_the_exact_means():
    g, y = walk(30, gaps=(4, 5, 29))
    fit, seen, t = vmp.infer(g, tol=1e-10, param_tol=1e-7), ~np.isnan(y), np.arange(30)
    prior = 0.64 * (1 + np.minimum.outer(t, t))
    cov = (prior + np.diag((1.5 + t % 2) ** 2))[np.ix_(seen, seen)]
    assert [fit[f"x{i}"].mean for i in t] == approx(
        0.4 + prior[:, seen] @ np.linalg.solve(cov, y[seen] - 0.4), abs=1e-5
    )
    assert fit.elbo < stats.multivariate_normal.logpdf(y[seen] - 0.4, cov=cov)
    assert list(fit) == [f"x{i}" for i in t]
    assert pickle.loads(pickle.dumps(fit))["x7"].sd == fit["x7"].sd


def test_a_long_walk_compiles_to_a_few_blocks_without_recursion():
    engine = vmp.Engine(walk(1500)[0])
    assert len(engine.blocks) <= 4 and np.isfinite(pickle.loads(pickle.dumps(engine)).elbo())


def test_one_node_is_updated_alone():
    engine = vmp.Engine(walk(20)[0], init={"x7": 3.0, "x8": -2.0}, q="mean-field")
    before, elbo, residual = engine.posterior(), engine.elbo(), engine.residual("x7")
    assert before["x8"].mean == approx(-2.0)
    engine.update("x7")
    after = engine.posterior()
    assert engine.elbo() - elbo == approx(residual) and engine.updates == 1
    assert [name for name in after if after[name].mean != before[name].mean] == ["x7"]
    messages = [engine.message(factor, "x7") for factor in ("p(x7)", "p(y7)", "p(x8)")]
    assert messages[2] == approx({"x": -2.0 / 0.64, "square": -0.5 / 0.64})
    assert sum(message["x"] for message in messages) == approx(after["x7"].mean / after["x7"].var)


def irregular():
    """Groups of unequal size, covariates and vectors with gaps, switches, and counts out of different totals."""
    rng, g = np.random.default_rng(1), vmp.FactorGraph()
    k = g.plate("k", ["low", "high"])
    level, noise = g.add("level", vmp.Normal(4.0, sd=3), k), g.add("noise", vmp.Gamma(2.5, rate=1.5))
    chance = g.add("chance", vmp.Beta(1.5, 2.5), k)
    for j in range(24):
        z = g.add(f"z{j}", vmp.Bernoulli(0.3 + j / 100))
        effect = g.add(f"effect{j}", vmp.Normal(level[z], sd=1.3))
        g.add(f"count{j}", vmp.Binomial(5 + j, chance[z]), observed=rng.integers(5) if j % 5 else np.nan)
        x = g.add(f"x{j}", vmp.Normal(0.2, sd=1.1), observed=rng.normal() if j % 2 else np.nan)
        pair = np.where(np.arange(2) == j % 3, np.nan, rng.normal(size=2))
        g.add(f"pair{j}", vmp.MultivariateNormal(x * [1, 2], cov=[[1.2, 0.5], [0.5, 0.9]]), observed=pair)
        for i in range(j % 4):
            mean = effect + rng.normal() * x - level[["low", "high"][i % 2]]
            g.add(f"y{j},{i}", vmp.Normal(mean, precision=noise), observed=rng.normal())
    return g


def own_plates():
    """A plate for each group's rows, with covariates, look-ups, gaps and a switch for the group."""
    rng, g = np.random.default_rng(4), vmp.FactorGraph()
    k, column = g.plate("k", ["low", "high"]), g.plate("column", 2)
    level, noise = g.add("level", vmp.Normal(4.0, sd=3), k), g.add("noise", vmp.Gamma(2.5, rate=1.5), column)
    for j in range(24):
        rows, z = g.plate(f"rows{j}", size := 1 + j % 5), g.add(f"z{j}", vmp.Bernoulli(0.3 + j / 100))
        effect = g.add(f"effect{j}", vmp.Normal(0.2, sd=1.3))
        dose, arm = g.data(f"dose{j}", rng.normal(size=size), rows), g.data(f"arm{j}", rng.choice(k.labels, size), rows)
        y = np.where(rng.random((size, 2)) < 0.3 * (j % 2), np.nan, rng.normal(size=(size, 2)))
        mean = effect * dose + level[arm] + j / 10
        g.add(f"y{j}", vmp.Normal(mean, precision=noise), (rows, column), y)
        g.add(f"u{j}", vmp.Normal(level[z] - level[k.labels[j % 2]], sd=2.5), rows, rng.normal(size=size))
    return g


@pytest.mark.parametrize("build", [irregular, own_plates])
def test_folding_changes_nothing(build, monkeypatch):
    def run():
        g = build()
        names = list(vmp.Engine(g, q="mean-field").posterior())
        init = {name: 0.5 for name in names if name[0] in "ncxle"}
        init |= {name: [0.5, 0.5] for name in names if name[0] in "pz"}
        engine = vmp.Engine(g, init=init, q="mean-field")
        for name in names * 2:
            engine.update(name)
        return engine

    folded = run()
    monkeypatch.setattr(batching, "FEWEST", 10**6)
    apart = run()
    assert len(folded.blocks) < len(apart.blocks) - 30
    assert folded.elbo_terms() == approx(apart.elbo_terms(), rel=1e-9)
    assert folded.elbo() == approx(apart.elbo(), rel=1e-8)
    assert len(folded.program.graph.factors) < len(apart.program.graph.factors) / 2
    for ends in [("p(y2)", "effect2"), ("y2", "p(y2)")] if build is own_plates else []:
        assert folded.message(*ends)["x"] == approx(apart.message(*ends)["x"])
    one, other = folded.posterior(), apart.posterior()
    for name in other:
        assert one[name].mean == approx(other[name].mean, rel=1e-7) and one[name].sd == approx(other[name].sd, rel=1e-6)


@pytest.mark.parametrize("own", [False, True], ids=["one plate", "a plate each"])
def test_a_stream_of_like_columns_is_exact(own):
    """The second batch has gaps where the first had none, and is too small to cause a refit."""
    g, Y = vmp.FactorGraph(), np.random.default_rng(0).normal(np.arange(10), size=(43, 10))
    Y[41, 3], Y[40:, 5], renewed = np.nan, np.nan, [3] if own else range(10)
    rows = [g.plate(f"row{j}", 40) for j in range(10)]
    for j in range(10):
        g.add(f"y{j}", vmp.Normal(g.add(f"mean{j}", vmp.Normal(0, sd=2)), sd=1), rows[j if own else 3], Y[:40, j])
    stream = vmp.Stream(g, over="row3")
    stream.update({f"y{j}": Y[40:, j] for j in renewed})
    Y[40:, [j for j in range(10) if j not in renewed]] = np.nan
    means = [stream.posterior()[f"mean{j}"].mean for j in range(10)]
    assert means == approx(np.nansum(Y, 0) / (0.25 + np.isfinite(Y).sum(0)))


@pytest.mark.parametrize("schedule", ["cyclic", "random", "residual"])
def test_a_mixture_built_in_a_loop_finds_its_clusters(schedule):
    rng, g = np.random.default_rng(2), vmp.FactorGraph()
    mean = g.add("mean", vmp.Normal(np.zeros(2), sd=30), g.plate("k", 4))
    centres = np.array([[-12.0, 0.0], [-4.0, 8.0], [4.0, -8.0], [12.0, 16.0]])
    for i in range(120):
        z = g.add(f"z{i}", vmp.Categorical(np.full(4, 0.25)))
        x = np.where(np.arange(2) == i % 5, np.nan, rng.normal(centres[i % 4]))
        g.add(f"x{i}", vmp.Normal(mean[z], sd=1), observed=x)
    found = vmp.infer(g, schedule)["mean"].mean
    assert found[np.argsort(found[:, 0])] == approx(centres, abs=0.7)


def test_a_product_starts_when_few_of_its_factors_are_alike():
    rng, g = np.random.default_rng(3), vmp.FactorGraph()
    gain, signals = g.add("gain", vmp.Normal(1.5, sd=0.3)), [g.add(f"s{i}", vmp.Normal(0.4, sd=2)) for i in range(9)]
    for i in range(3):
        echo = g.add(f"echo{i}", vmp.Normal((2 + i) * signals[i] if i else signals[i], sd=0.7))
        g.add(f"y{i}", vmp.Normal(gain * echo, sd=0.5), observed=rng.normal())
    for i in range(3, 9):
        g.add(f"echo{i}", vmp.Normal(2 * signals[i], sd=0.7))
        g.add(f"y{i}", vmp.Normal(gain * g[f"echo{i}"], precision=g.add(f"t{i}", vmp.Gamma(3, rate=2))), observed=0.5)
    folded = vmp.infer(g)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batching, "FEWEST", 10**6)
        assert folded.elbo == approx(vmp.infer(g).elbo, abs=1e-3)
