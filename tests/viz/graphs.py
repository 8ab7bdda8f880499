"""Graphs to draw."""

import networkx as nx
import numpy as np

import vmp
from tests.pages import ROOT
from vmp import models

HOSTILE = [
    '</script><script>document.title="broken"</script>',
    "<b>bold</b>",
    'quote" -> x; }',
    "back\\slash\\",
    "\\N &amp; &",
    "$x^{$",
    "--> ]]> <!--",
    "_hidden",
    "line\nbreak\x00",
    "平均",
    "μέσος",
    "متوسط",
]


def faithful():
    X = np.loadtxt(ROOT / "examples/data/faithful.csv", delimiter=",", skiprows=1)
    return models.gaussian_mixture(X, 6)


def hostile():
    g = vmp.FactorGraph()
    plate = g.plate('<i>"plate"\\', ["<u>", "$a$", "東京"])
    noise = g.add("noise", vmp.Gamma(2, rate=2), plates=plate)
    total = sum(g.add(name, vmp.Normal(0, sd=1)) for name in HOSTILE)
    g.add("y", vmp.Normal(total, precision=noise), plates=plate, observed=[1.0, 2.0, 4.0])
    return g


def random_walk(steps):
    """Built in a loop: four nodes for each step."""
    g, values = vmp.FactorGraph(), np.cumsum(np.random.default_rng(0).normal(size=steps))
    drift, x = g.add("drift", vmp.Gamma(1, rate=1)), None
    for t, value in enumerate(values):
        x = g.add(f"x{t}", vmp.Normal(0, sd=10) if x is None else vmp.Normal(x, precision=drift))
        g.add(f"y{t}", vmp.Normal(x, sd=1), observed=value)
    return g


def ready_made():
    """For each ready-made model, a function that builds a small one."""
    rng = np.random.default_rng(0)
    X, counts = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 4)) + rng.normal(size=(60, 4)), rng.poisson(1, (12, 7))
    who, what, y = rng.integers(6, size=60), rng.integers(5, size=60), X[:, 0] + rng.normal(size=60)
    karate = nx.karate_club_graph()
    return {
        "ard_regression": lambda: models.ard_regression(X, y),
        "bym2": lambda: models.bym2(rng.poisson(5, 34), karate),
        "dawid_skene": lambda: models.dawid_skene(who, what, who % 3),
        "dirichlet_process_mixture": lambda: models.dirichlet_process_mixture(X, 5),
        "factor_analysis": lambda: models.factor_analysis(X, 2),
        "gaussian_mixture": lambda: models.gaussian_mixture(X, 3),
        "glm": lambda: models.glm(X, y > 0),
        "hmm": lambda: models.hmm(X, 2, lengths=[20, 40]),
        "irt": lambda: models.irt(counts > 0),
        "latent_class": lambda: models.latent_class(counts > 0),
        "lda": lambda: models.lda(counts, 3),
        "linear_dynamical_system": lambda: models.linear_dynamical_system(X, 2),
        "linear_mixed_model": lambda: models.linear_mixed_model(X, y, {"who": who, "what": what}),
        "local_level": lambda: models.local_level(y),
        "markov_random_field": lambda: models.markov_random_field(karate, rng.normal(size=(34, 2)), 0.3),
        "matrix_factorization": lambda: models.matrix_factorization(who, what, y, 2),
        "pca": lambda: models.pca(X, 2),
        "poisson_factorization": lambda: models.poisson_factorization(counts, 3),
        "regression": lambda: models.regression("y ~ s(x) + (1 | who)", {"y": y, "x": X[:, 1], "who": who}),
        "skill_rating": lambda: models.skill_rating(who, 6 + what, y > 0),
        "softmax_regression": lambda: models.softmax_regression(X, who % 3),
        "stochastic_block_model": lambda: models.stochastic_block_model(karate),
        "structural_time_series": lambda: models.structural_time_series(y, seasons=[4]),
        "switching_linear_dynamical_system": lambda: models.switching_linear_dynamical_system(X),
    }
