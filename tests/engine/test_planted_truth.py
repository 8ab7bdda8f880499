"""Models with no ready-made function, written in the interface and fitted with default settings."""

import numpy as np
import pytest
from pytest import approx

import vmp


@pytest.mark.parametrize("seed", range(3))
def test_spike_and_slab_finds_the_features(seed):
    rng, g = np.random.default_rng(seed), vmp.FactorGraph()
    X, truth = rng.normal(size=(120, 12)), np.zeros(12)
    truth[[1, 4, 9]] = 2.0, -1.5, 1.0
    row, feature = g.plate("row", 120), g.plate("feature", 12)
    used = g.add("used", vmp.Bernoulli(g.add("share", vmp.Beta(1, 3))), feature)
    slab = g.add("slab", vmp.Normal(0, sd=2), feature)
    mean = vmp.sum(g.data("X", X, (row, feature)) * used * slab, over=feature)
    noise = g.add("noise", vmp.Gamma(1, rate=1))
    g.add("y", vmp.Normal(mean, precision=noise), row, X @ truth + 0.5 * rng.normal(size=120))
    fit = vmp.infer(g, seed=seed)
    assert np.flatnonzero(fit["used"].mean > 0.5).tolist() == [1, 4, 9]
    assert fit["used"].mean * fit["slab"].mean == approx(truth, abs=0.2)


@pytest.mark.parametrize("seed", range(3))
def test_a_mixture_of_regressions_finds_lines_that_cross(seed):
    rng, g = np.random.default_rng(seed), vmp.FactorGraph()
    X, lines = np.c_[np.ones(240), rng.normal(size=240)], np.array([[0.5, -2.0], [1.0, 0.3], [-0.5, 2.5]])
    y = (X * lines[rng.integers(3, size=240)]).sum(1) + 0.2 * rng.normal(size=240)
    row, k = g.plate("row", 240), g.plate("k", 3)
    z = g.add("z", vmp.Categorical(g.add("weights", vmp.Dirichlet(np.ones(3)))), row)
    line, noise = g.add("line", vmp.Normal(np.zeros(2), sd=5), k), g.add("noise", vmp.Gamma(1, rate=0.1), k)
    g.add("y", vmp.Normal(g.data("X", X, row) @ line[z], precision=noise[z]), row, y)
    found = vmp.infer(g, seed=seed)["line"].mean
    assert found[np.argsort(found[:, 1])] == approx(lines, abs=0.12)


def test_skills_from_margins_have_the_exact_posterior_mean():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    names, truth = np.array([f"team {i}" for i in range(15)]), rng.normal(size=15)
    home = rng.integers(15, size=400)
    away = (home + rng.integers(1, 15, 400)) % 15
    margin, match = truth[home] - truth[away] + 0.7 * rng.normal(size=400), g.plate("match", 400)
    skill = g.add("skill", vmp.Normal(0, sd=1.2), g.plate("team", names))
    gap = skill[g.data("home", names[home], match)] - skill[g.data("away", names[away], match)]
    g.add("margin", vmp.Normal(gap, sd=0.7), match, margin)
    fit, design = vmp.infer(g), np.eye(15)[home] - np.eye(15)[away]
    exact = np.linalg.solve(design.T @ design + np.eye(15) * (0.7 / 1.2) ** 2, design.T @ margin)
    assert fit["skill"].mean == approx(exact, abs=2e-3)
    assert fit["skill"].mean == approx(truth - truth.mean(), abs=0.3)


def split(low, high):
    return np.where(np.arange(60)[:, None] % 2, high, low)


# A prior for each component's parameter, the likelihood, and rows (60, 12, ...) from alternate components.
MIXTURES = {
    "Normal": (vmp.Normal(0, sd=9), lambda m: vmp.Normal(m, sd=1.5), lambda r: r.normal(split(-2, 2), 1.5, (60, 12))),
    "Gamma": (vmp.Gamma(1, rate=1), lambda b: vmp.Gamma(3, rate=b), lambda r: r.gamma(3, split(0.5, 3), (60, 12))),
    "Exponential": (vmp.Gamma(1, rate=1), vmp.Exponential, lambda r: r.exponential(split(0.2, 4), (60, 12))),
    "Poisson": (vmp.Gamma(1, rate=0.2), vmp.Poisson, lambda r: r.poisson(split(1, 7), (60, 12))),
    "Bernoulli": (vmp.Beta(1, 1), vmp.Bernoulli, lambda r: r.random((60, 12)) < split(0.05, 0.95)),
    "Binomial": (vmp.Beta(1, 1), lambda p: vmp.Binomial(5, p), lambda r: r.binomial(5, split(0.2, 0.8), (60, 12))),
    "Categorical": (
        vmp.Dirichlet(np.ones(4)),
        vmp.Categorical,
        lambda r: split(0, 2) + r.integers(2, size=(60, 12)),
    ),
    "Multinomial": (
        vmp.Dirichlet(np.ones(3)),
        lambda p: vmp.Multinomial(4, p),
        lambda r: r.multinomial(4, split([0.7, 0.2, 0.1], [0.1, 0.2, 0.7])[:, None], (60, 12)),
    ),
    "MultivariateNormal": (
        vmp.Wishart(2, np.eye(2)),
        lambda L: vmp.MultivariateNormal(np.zeros(2), precision=L),
        lambda r: r.normal(size=(60, 12, 2)) * split([0.3, 3.0], [3.0, 0.3])[:, None],
    ),
    "StickBreaking": (
        vmp.Gamma(1, rate=0.2),
        lambda c: vmp.StickBreaking(c, 2),
        lambda r: np.abs(r.beta(1, split(1, 20), (60, 12))[..., None] - [0, 1]),
    ),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_of_any_likelihood_finds_its_two_groups(name):
    prior, likelihood, draw = MIXTURES[name]
    g = vmp.FactorGraph()
    row, column, k = g.plate("row", 60), g.plate("column", 12), g.plate("k", 2)
    z = g.add("z", vmp.Categorical(g.add("weights", vmp.Dirichlet([1, 1]))), row)
    g.add("x", likelihood(g.add("parameter", prior, k)[z]), (row, column), draw(np.random.default_rng(0)))
    labels = vmp.infer(g)["z"].probs.argmax(-1)
    assert (labels == (np.arange(60) + labels[0]) % 2).all()
