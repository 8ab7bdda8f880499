import itertools

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import gammaln

import vmp

from .oracle import NO_YES, SPRINKLER, build, joint, marginals


def drawn(tables, count, gaps=0.0):
    rng, truth = np.random.default_rng(0), joint(tables)
    states = np.unravel_index(rng.choice(truth.size, count, p=truth.ravel()), truth.shape)
    frame = pd.DataFrame({name: np.array(NO_YES)[own] for name, own in zip(tables, states)})
    return frame.mask(rng.random(frame.shape) < gaps)


def dag_of(tables):
    return nx.DiGraph([(parent, name) for name, (parents, _) in tables.items() for parent in parents])


def test_complete_cases_give_the_counts_and_the_exact_evidence():
    cases = drawn(SPRINKLER, 60)
    fit, evidence = vmp.infer(vmp.models.bayesian_network(dag_of(SPRINKLER), cases.assign(id=range(60)))), 0.0
    for name, (parents, probs) in SPRINKLER.items():
        counts = np.ones(np.shape(probs))
        np.add.at(counts, tuple((cases[x] == "yes").to_numpy(int) for x in (*parents, name)), 1)
        assert_allclose(fit[f"{name}_table"].params["concentration"], counts)
        evidence += gammaln(counts).sum() - gammaln(counts.sum(-1)).sum()
    assert_allclose(fit.elbo, evidence)


def test_tables_are_recovered_through_gaps_and_fill_them():
    cases = drawn(SPRINKLER, 5000, gaps=0.3)
    fit = vmp.infer(vmp.models.bayesian_network(dag_of(SPRINKLER), cases))
    for name, (_, probs) in SPRINKLER.items():
        assert_allclose(fit[f"{name}_table"].mean, probs, atol=0.035)
    for case in range(12):
        truth = marginals(SPRINKLER, cases.iloc[case].dropna().to_dict())
        assert_allclose([fit[name].probs[case] for name in SPRINKLER], list(truth.values()), atol=0.04)
    new = fit.predict("rain", {"wet": ["yes", "yes"], "sprinkler": [None, "yes"]})
    assert_allclose(new.probs[:, 1], [0.708, 0.320], atol=0.03)
    assert_allclose(fit.score({"wet": ["yes"], "cloudy": ["no"]}), np.log(joint(SPRINKLER)[0, ..., 1].sum()), atol=0.05)


def test_a_hidden_cause_is_found():
    signs = {f"sign{i}": (["cause"], [[0.9, 0.1], [0.1 + 0.05 * i, 0.9 - 0.05 * i]]) for i in range(4)}
    tables = {"risk": ([], [0.5, 0.5]), "cause": (["risk"], [[0.8, 0.2], [0.3, 0.7]])} | signs
    cases = drawn(tables, 3000, gaps=0.1).drop(columns="cause")
    fit = vmp.infer(vmp.models.bayesian_network(dag_of(tables), cases))

    def error(order):
        own = (fit["cause_table"].mean[:, order], *(fit[f"{name}_table"].mean[list(order)] for name in signs))
        return np.abs(np.array(own) - [tables[name][1] for name in ("cause", *signs)]).max()

    assert min(map(error, itertools.permutations(range(2)))) < 0.05


def test_states_come_from_the_argument_or_the_categories():
    cases = pd.DataFrame({0: pd.Categorical(["low", "high"], ["low", "mid", "high"]), 1: [7, 9], 2: [True, True]})
    g = vmp.models.bayesian_network([(0, 1), (1, 2), ("h", 2)], cases, {2: [False, True], "h": 3})
    states = [g[name].categories.labels.tolist() for name in "012h"]
    assert states == [["low", "mid", "high"], [7, 9], [False, True], [0, 1, 2]]


@pytest.mark.parametrize(
    "dag, options, words",
    [
        ([("a", "b"), ("b", "a")], {}, "cycle"),
        (nx.Graph([("a", "b")]), {}, "DiGraph"),
        ([("a", "B")], {}, r"\['B'\] have no column"),
        ([("a", "b")], {"states": {"a": ["y"]}}, "'a'.*'x'"),
        ([("a", "b")], {"states": {"c": 2}}, "not nodes"),
        ([("a", "b")], {"concentration": 0}, "positive"),
    ],
)
def test_faults_are_named(dag, options, words):
    with pytest.raises((vmp.ModelError, vmp.DataError), match=words):
        vmp.models.bayesian_network(dag, {"a": ["x"], "b": ["y"]}, **options)


def test_simulated_cases_give_back_the_tables():
    g = build(SPRINKLER)
    cases = vmp.sample_prior(g, 20_000, seed=0, labels=True)
    assert (cases["wet"] == np.array(NO_YES)[vmp.sample_prior(g, 20_000, seed=0)["wet"]]).all()
    fit = vmp.infer(vmp.models.bayesian_network(dag_of(SPRINKLER), cases))
    for name, (_, probs) in SPRINKLER.items():
        assert_allclose(fit[f"{name}_table"].mean, probs, atol=0.02)
