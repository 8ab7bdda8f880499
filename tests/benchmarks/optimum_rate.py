"""How often the default call ends at the best optimum: `python -m tests.benchmarks.optimum_rate [name ...]`.

The best is that of 30 starts with another seed, or of a start at the rival's answer. A seed counts if it ends within 2
nats of it, or 0.01 nats a row.
"""

import sys
import time
import warnings

import networkx as nx
import numpy as np
import pandas as pd

import vmp

from .bench_real import _questionnaire, _table


def _mixture(table, components):
    from sklearn.mixture import GaussianMixture

    X = table.dropna().to_numpy(float)
    return vmp.models.gaussian_mixture(X, components), "z", GaussianMixture(components, random_state=0).fit_predict(X)


def _hmm(series, states):
    from hmmlearn.hmm import GaussianHMM

    X = np.asarray(series, float).reshape(len(series), -1)
    return vmp.models.hmm(X, states), "state", GaussianHMM(states, "full", random_state=0).fit(X).predict(X)


def _classes(table, classes):
    from stepmix import StepMix

    X = table.dropna().apply(lambda column: pd.factorize(column, sort=True)[0])
    rival = StepMix(classes, measurement="categorical", random_state=0, verbose=0, progress_bar=0)
    return vmp.models.latent_class(X, classes), "z", rival.fit(X).predict(X)


def _blocks(network, blocks):
    parts = nx.community.greedy_modularity_communities(network, cutoff=blocks, best_n=blocks)
    labels = {node: label for label, part in enumerate(parts) for node in part}
    return vmp.models.stochastic_block_model(network, blocks), "z", np.array([labels[node] for node in network])


def _returns(prices):
    return 100 * np.diff(np.log(prices), axis=0)


CASES = {
    "quakes": lambda: _mixture(_table("datasets", "quakes"), 8),
    "penguins": lambda: _mixture(_table("palmerpenguins", "penguins").iloc[:, 2:6], 6),
    "crabs": lambda: _mixture(_table("MASS", "crabs", "FL RW CL CW BD"), 6),
    "olive": lambda: _mixture(_table("dslabs", "olive").iloc[:, 2:], 10),
    "Hitters": lambda: _mixture(_table("ISLR", "Hitters", "AtBat Hits Runs RBI Walks CAtBat Salary"), 5),
    "gapminder": lambda: _mixture(np.log(_table("gapminder", "gapminder", "lifeExp pop gdpPercap")), 6),
    "diamonds": lambda: _mixture(_table("ggplot2", "diamonds", "carat depth table price x y z"), 8),
    "flights": lambda: _mixture(_table("nycflights13", "flights", "dep_delay arr_delay air_time distance"), 8),
    "EuStockMarkets": lambda: _hmm(_returns(_table("datasets", "EuStockMarkets")), 4),
    "geyser": lambda: _hmm(_table("MASS", "geyser"), 3),
    "sunspots": lambda: _hmm(_table("datasets", "sunspot.month").value, 4),
    "CRSPday": lambda: _hmm(_table("Ecdat", "CRSPday", "ge ibm mobil"), 3),
    "bfi": lambda: _classes(_questionnaire(), 5),
    "biopsy": lambda: _classes(_table("MASS", "biopsy").iloc[:, 1:10], 4),
    "Arrests": lambda: _classes(_table("carData", "Arrests", "released colour sex employed citizen checks"), 3),
    "karate": lambda: _blocks(nx.karate_club_graph(), 4),
    "miserables": lambda: _blocks(nx.les_miserables_graph(), 8),
    "davis": lambda: _blocks(nx.davis_southern_women_graph(), 4),
}


def measure(name):
    graph, gate, labels = CASES[name]()
    best = max(vmp.infer(graph, restarts=30, seed=100).elbo, vmp.infer(graph, init={gate: labels}).elbo)
    began = time.process_time()
    gaps = best - np.array([vmp.infer(graph, seed=seed).elbo for seed in range(10)])
    seconds, allowed = (time.process_time() - began) / 10, max(2, 0.01 * len(labels))
    return f"{name}: {np.sum(gaps <= allowed)} of 10 within {allowed:.0f} nats; worst {gaps.max():.1f}; {seconds:.2f} s"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for case in sys.argv[1:] or CASES:
        print(measure(case), flush=True)
