"""Predictions that read a joint q-factor, or reach through variables that have no belief."""

import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import vmp
from vmp.engine.program import Program
from vmp.engine.qfactors.joint_gaussian import JointGaussianQ
from vmp.posterior.prediction import reweighting


def posterior(design, y, prior_precision):
    cov = np.linalg.inv(np.diag(np.broadcast_to(prior_precision, design.shape[1])) + design.T @ design)
    return cov @ design.T @ y, cov


@pytest.fixture
def compilations(monkeypatch):
    made, compile_ = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda *x, **y: made.append(compile_(*x, **y)))
    return made


def test_a_closed_form_compiles_nothing(compilations):
    X = np.random.default_rng(0).normal(size=(40, 3))
    fit = vmp.infer(vmp.models.glm(X, X[:, 0] > X[:, 1] ** 2 - 1, family="logistic"), q="mean-field")
    compilations.clear()
    prediction = fit.predict("y", {"X": X[:5]})
    prediction.probs, prediction.sample(3), fit.score({"X": X[:5], "y": [0, 1, 1, 0, 1]})
    assert not compilations


def test_a_local_fit_compiles_once_for_each_form(compilations):
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    row, column, W = g.plate("row", 3), g.plate("column", 4), rng.normal(size=(4, 2))
    mean = g.add("scores", vmp.Normal(np.zeros(2), sd=1), row) @ g.data("W", W, column)
    g.add("x", vmp.Normal(mean, sd=1), (row, column), observed=rng.normal(size=(3, 4)))
    fit, tables = vmp.infer(g), rng.normal(size=(4, 5, 4))
    compilations.clear()
    predictions = [fit.predict("scores", {"x": table}) for table in tables]
    scores = [fit.score({"x": table}) for table in tables]
    assert len(compilations) <= 2
    for table, prediction, score in zip(tables, predictions, scores):  # an answer outlives the next question
        means = posterior(W, table.T, 1.0)[0].T
        assert_allclose(prediction.mean, means)
        assert_allclose(prediction.sample(4000, seed=0).mean(0), means, atol=0.06)
        assert_allclose(score, stats.multivariate_normal(np.zeros(4), W @ W.T + np.eye(4)).logpdf(table))


def test_a_kept_engine_answers_as_a_fresh_one_does():
    rng, who = np.random.default_rng(0), np.arange(24) % 6
    X, y = rng.normal(size=(24, 1)), rng.poisson(3, 24)
    g = vmp.FactorGraph()
    row, group = g.plate("row", 24), g.plate("group", 6)
    effect = g.add("u", vmp.Normal(0, precision=g.add("spread", vmp.Gamma(2, rate=1))), group)[g.data("who", who, row)]
    mean = g.data("X", X, row) @ g.add("w", vmp.Normal([0.0], sd=1)) + effect
    g.add("y", vmp.Poisson(vmp.exp(mean)), row, observed=y)
    fit = vmp.infer(g)
    for labels, who, y in [
        ("ab", "aab", [1, 9, np.nan]),
        ("ab", "bab", [np.nan, 0, 40]),
        ("ba", "bab", [2, np.nan, 0]),
    ]:
        data = {"group": vmp.Plate(list(labels)), "who": list(who), "X": rng.normal(size=(3, 1)), "y": y}
        fresh = pickle.loads(pickle.dumps(fit))
        assert_allclose(fit.predict("y", data).mean, fresh.predict("y", data).mean, rtol=1e-9)
        assert_allclose(fit.score(data), fresh.score(data), rtol=1e-9)


def test_new_rows_of_a_network_get_their_exact_posterior_and_score():
    g = vmp.FactorGraph()
    row = g.plate("row", 1)
    a, b = (g.add(name, vmp.Bernoulli(0.3), row, observed=[1]) for name in "ab")
    g.add("y", vmp.Normal(a + b, sd=0.4), row, observed=[1.0])
    fit, grid = vmp.infer(g), np.array(list(itertools.product(range(2), repeat=2)))
    for y in ([1.0, 0.2], [2.0, 0.9]):
        joint = stats.bernoulli.pmf(grid, 0.3).prod(1) * stats.norm.pdf(grid.sum(1), np.c_[y], 0.4)
        assert_allclose(fit.predict("a", {"y": y}).mean, joint @ grid[:, 0] / joint.sum(1))
        assert_allclose(fit.score({"y": y}), np.log(joint.sum(1)))


def test_new_sequences_of_two_joined_chains_score_their_exact_likelihood():
    g, y = vmp.FactorGraph(), np.array([0.5, 1.0, -1.0, 2.0])
    time = g.plate("time", 4)
    a, b = (g.chain(name, vmp.Normal(0, sd=1), lambda x: vmp.Normal(x, sd=1), time) for name in "ab")
    g.add("y", vmp.Normal(a + b, sd=1), time, observed=y)
    fit, steps = vmp.infer(g), np.arange(1, 5)
    exact = stats.multivariate_normal(np.zeros(4), 2 * np.minimum.outer(steps, steps) + np.eye(4)).logpdf(y)
    assert_allclose(fit.score({"y": y}), [exact])
    twice = fit.score({"time": vmp.Plate(8, lengths=[4, 4]), "y": np.tile(y, 2)})
    assert_allclose(twice, [exact, exact])


def test_loop_built_coefficients_keep_their_covariance():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    pairs = np.array([rng.choice(10, 2, replace=False) for _ in range(30)])
    skills, y = [g.add(f"skill {i}", vmp.Normal(0, sd=1)) for i in range(10)], rng.normal(size=30)
    for k, (a, b) in enumerate(pairs):
        g.add(f"game {k}", vmp.Normal(skills[a] - skills[b], sd=1), observed=y[k])
    row = g.plate("row", 1)
    g.add("wins", vmp.Poisson(vmp.exp(g.data("x", [1.0], row) * skills[2] - skills[7])), row)
    fit, design = vmp.infer(g), np.eye(10)[pairs[:, 0]] - np.eye(10)[pairs[:, 1]]
    mean, cov = posterior(design, y, 1.0)
    game = fit.predict("game 3", draws=2)
    assert_allclose([game.mean, game.var], [design[3] @ mean, design[3] @ cov @ design[3] + 1])
    contrast = 2 * np.eye(10)[2] - np.eye(10)[7]
    wins = fit.predict("wins", {"x": [2.0]}, draws=2)
    assert_allclose(wins.mean, np.exp(contrast @ mean + contrast @ cov @ contrast / 2), rtol=1e-6)


def test_large_crossed_effects_need_no_dense_covariance(monkeypatch):
    rng, g, count = np.random.default_rng(0), vmp.FactorGraph(), 300
    who, what, y = rng.integers(count, size=900), rng.integers(count, size=900), rng.normal(size=900)
    row, person, item = g.plate("row", 900), g.plate("person", count), g.plate("item", count)
    u, v = g.add("u", vmp.Normal(0, sd=1), person), g.add("v", vmp.Normal(np.zeros(2), sd=1), item)
    effect = v[g.data("what", what, row)] @ np.array([1.0, 0.5])
    g.add("y", vmp.Normal(u[g.data("who", who, row)] + effect, sd=1), row, observed=y)
    g.joint(u, v)
    fit = vmp.infer(g)

    def design(who, what):
        return np.c_[np.eye(count)[who], np.kron(np.eye(count)[what], [1.0, 0.5])]

    mean, cov = posterior(design(who, what), y, 1.0)
    monkeypatch.setattr(JointGaussianQ, "covariance", None)
    new = {"who": [*who[:4], 5, 5, 17], "what": [*what[:4], 200, 9, 9]}  # fitted pairs, and others
    prediction, rows = fit.predict("y", new, draws=2), design(new["who"], new["what"])
    assert_allclose([prediction.mean, prediction.var], [rows @ mean, np.diag(rows @ cov @ rows.T) + 1])


def test_a_few_members_of_a_large_joint_are_drawn_without_the_rest(monkeypatch):
    rng, g, who = np.random.default_rng(0), vmp.FactorGraph(), np.arange(3000) % 1500
    row, group = g.plate("row", 3000), g.plate("group", 1500)
    a, b, x = g.add("a", vmp.Normal(0, sd=9)), g.add("b", vmp.Normal(0, sd=9)), 3 + rng.normal(size=3000)
    effect = g.add("u", vmp.Normal(0, sd=1), group)[g.data("who", who, row)]
    g.add("y", vmp.Normal(a + b * g.data("x", x, row) + effect, sd=1), row, observed=rng.normal(size=3000))
    g.joint(a, b, "u")
    fit = vmp.infer(g)
    stranger = fit.predict("y", {"group": vmp.Plate(1), "who": [0], "x": [3.0]})
    monkeypatch.setattr(JointGaussianQ, "draw", None)
    draws = fit.sample(20_000, a + 3 * b, seed=0)
    assert_allclose(draws.var(), stranger.var[0] - 2, rtol=0.04)
    assert_allclose(draws.mean(), stranger.mean[0], atol=1e-3)


def test_the_score_of_a_new_group_counts_the_covariance_of_the_coefficients(monkeypatch):
    g, x, y = vmp.FactorGraph(), np.array([9.0, 10, 11, 12]), np.array([1.0, 2, 2, 4])
    row, group = g.plate("row", 4), g.plate("group", 2)
    a, b = g.add("a", vmp.Normal(0, sd=10)), g.add("b", vmp.Normal(0, sd=10))
    effect = g.add("u", vmp.Normal(0, sd=1), group)[g.data("who", [0, 1, 0, 1], row)]
    g.add("y", vmp.Normal(a + b * g.data("x", x, row) + effect, sd=1), row, observed=y)
    mean, cov = posterior(np.c_[np.ones(4), x, np.tile(np.eye(2), (2, 1))], y, [0.01, 0.01, 1, 1])
    rows = np.c_[np.ones(2), x[:2], np.zeros((2, 2))]
    bound = stats.multivariate_normal(rows @ mean, 1 + np.eye(2)).logpdf(y[:2]) - np.trace(rows @ cov @ rows.T) / 2
    exact = stats.multivariate_normal(rows @ mean, 1 + np.eye(2) + rows @ cov @ rows.T).logpdf(y[:2])
    fit, new = vmp.infer(g), {"group": vmp.Plate(1), "who": [0, 0], "x": x[:2], "y": y[:2]}
    assert_allclose(fit.score(new), exact, atol=0.05)
    monkeypatch.setattr(reweighting, "_MOST_COORDINATES", 0)
    assert_allclose(fit.score(new), bound)


@pytest.mark.parametrize("q", ["auto", "mean-field"])
def test_new_elements_get_the_q_that_the_fit_would_choose(q):
    g = vmp.FactorGraph()
    row = g.plate("row", 2)
    a = g.add("a", vmp.Normal(0, sd=1), row, observed=[0.0, 1.0])  # so the fit had nothing to join
    g.add("y", vmp.Normal(a + g.add("b", vmp.Normal(0, sd=1), row), sd=0.5), row, observed=[1.0, 2.0])
    prediction = vmp.infer(g, q=q).predict("a", {"y": [3.0]})
    assert_allclose([prediction.mean[0], prediction.var[0]], [4 / 3, 5 / 9 if q == "auto" else 0.2], rtol=1e-3)


# Variables with no observed descendant


def observed_root(g):
    root = g.add("root", vmp.Normal(0, sd=1))
    g.add("seen", vmp.Normal(root, sd=1), observed=1.0)
    return root  # whose posterior is N(0.5, 0.5)


def test_gaussians_are_exact_through_levels_that_share_parents():
    g = vmp.FactorGraph()
    root, many = observed_root(g), g.plate("many", 3000)
    left = g.add("left", vmp.Normal(2 * root, sd=1), many)
    right = g.add("right", vmp.Normal(left - root, sd=2), many)
    g.add("both", vmp.Normal(left + right, sd=3), many)  # 3 root + 2 e1 + e2 + e3
    g.add("count", vmp.Poisson(vmp.exp(0.1 * right)), many)
    fit = vmp.infer(g)
    assert_allclose([fit["root"].var, fit["both"].mean[7], fit["both"].var[7]], [0.5, 1.5, 4.5 + 4 + 4 + 9])
    assert_allclose(fit["count"].mean, np.exp(0.05 + 0.01 * 5.5 / 2), rtol=1e-6)
    draws = fit.sample(500, ["root", "both"], seed=0)
    assert_allclose(draws[1].mean(1), 3 * draws[0], atol=0.4)


def test_a_long_line_of_gaussians_is_exact():
    g = vmp.FactorGraph()
    last, many = observed_root(g), g.plate("many", 2500)
    for i in range(300):
        last = g.add(f"x{i}", vmp.Normal(last + 0.5, sd=2), many)
    end = vmp.infer(g)["x299"]
    assert_allclose([end.mean[0], end.var[0]], [150.5, 1200.5])


@pytest.mark.parametrize("seed", range(3))
def test_a_discrete_network_under_a_learned_table_is_exact(seed):
    rng, g = np.random.default_rng(seed), vmp.FactorGraph()
    row, states = g.plate("row", 2), [g.plate(f"states {i}", 2) for i in range(6)]
    first = g.add("first", vmp.Dirichlet([1.0, 2.0]))
    g.add("seen", vmp.Categorical(first), observed=0)
    nodes, grid = [g.add("n0", vmp.Categorical(first), row)], np.array(list(itertools.product(range(2), repeat=6)))
    joint = np.full(len(grid), 0.5)
    for i in range(1, 6):
        parents = rng.choice(i, min(i, 2), replace=False)
        table = rng.dirichlet([1, 1], (2,) * len(parents))
        probs = g.data(f"table {i}", table, [states[j] for j in parents])[tuple(nodes[j] for j in parents)]
        nodes.append(g.add(f"n{i}", vmp.Categorical(probs), row))
        joint *= table[(*grid[:, parents].T, grid[:, i])]
    g.add("sum", vmp.Normal(nodes[4] + 2 * nodes[5], sd=1), row)
    fit, sums = vmp.infer(g), grid[:, 4] + 2 * grid[:, 5]
    assert_allclose([fit[f"n{i}"].probs[1, 1] for i in range(6)], joint @ grid, rtol=1e-10)
    assert_allclose(fit["sum"].var, 1 + joint @ sums**2 - (joint @ sums) ** 2, rtol=1e-10)


def test_a_child_of_two_members_of_a_junction_tree_is_exact():
    g = vmp.FactorGraph()
    row = g.plate("row", 2)
    a, b, c = (g.add(name, vmp.Bernoulli(0.3), row) for name in "abc")
    g.add("ab", vmp.Normal(a + b, sd=0.4), row, observed=[1.0, 2.0])
    g.add("bc", vmp.Normal(b + c, sd=0.4), row, observed=[1.0, 0.5])
    g.add("ac", vmp.Normal(a - c, sd=1), row)
    grid = np.array(list(itertools.product(range(2), repeat=3)))
    joint = stats.bernoulli.pmf(grid, 0.3).prod(1) * stats.norm.pdf(grid[:, :2].sum(1), [[1], [2]], 0.4)
    joint *= stats.norm.pdf(grid[:, 1:].sum(1), [[1], [0.5]], 0.4)
    joint, gaps = joint / joint.sum(1, keepdims=True), grid[:, 0] - grid[:, 2]
    assert_allclose(vmp.infer(g)["ac"].var, 1 + joint @ gaps**2 - (joint @ gaps) ** 2, rtol=1e-10)


def test_a_product_of_two_members_of_a_joint_keeps_their_covariance():
    g = vmp.FactorGraph()
    a, b = g.add("a", vmp.Normal(0, sd=1)), g.add("b", vmp.Normal(0, sd=1))
    g.add("y", vmp.Normal(a + b, sd=1), observed=0.0)
    g.add("area", vmp.Normal(a * b, sd=1), g.plate("many", 2500))
    assert_allclose(vmp.infer(g).predict("area", draws=4000).mean, -1 / 3, atol=0.05)


def test_new_evidence_reaches_a_variable_that_the_fit_left_out():
    g = vmp.FactorGraph()
    observed_root(g)
    rate = g.add("rate", vmp.Gamma(2, rate=g.add("scale", vmp.Gamma(1e9, rate=1e9))))
    g.add("count", vmp.Poisson(rate), g.plate("day", 1))
    assert_allclose(vmp.infer(g).predict("rate", {"count": [3, 5]}).mean, 10 / 3, rtol=1e-6)
