import json

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import vmp

from .oracle import NO_YES, SPRINKLER, build, marginals


def assert_marginals(g, tables, evidence):
    fit = vmp.infer(g)
    assert set(fit) == tables.keys() - evidence.keys()
    for name in fit:
        assert_allclose(fit[name].probs, marginals(tables, evidence)[name])


def test_a_directed_network_of_tables_is_a_bayesian_network():
    network = nx.DiGraph()
    for name, (parents, probs) in reversed(SPRINKLER.items()):
        network.add_node(name, table=probs, states=NO_YES)
        network.add_edges_from((parent, name) for parent in parents)
    network.nodes["wet"]["observed"] = "yes"
    assert_marginals(vmp.from_networkx(network), SPRINKLER, {"wet": "yes"})


def test_an_undirected_network_of_log_tables_is_a_markov_network():
    network = nx.Graph([(0, 1, {"log_table": np.log([[3, 1, 1], [1, 2, 4]])}), ("field", 0)])
    nx.set_node_attributes(network, {0: {"states": 2}, 1: {"states": list("abc"), "observed": "c"}})
    network.nodes["field"]["log_table"] = np.log([2, 1])
    assert_allclose(vmp.infer(vmp.from_networkx(network))["0"].probs, [1 / 3, 2 / 3])


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("plain", [False, True])
def test_an_exported_network_can_be_edited(directed, plain, tmp_path):
    g = build(SPRINKLER, {"wet": "yes"})
    network = g.to_networkx(directed=directed, plain=plain).copy()
    json.dumps(nx.node_link_data(network, edges="edges"))
    if plain:
        nx.write_graphml(network, tmp_path / "net.graphml")
        network = nx.read_graphml(tmp_path / "net.graphml")
    assert_marginals(vmp.from_networkx(network), SPRINKLER, {"wet": "yes"})

    edited = {"rain": ([], [0.7, 0.3]), "wet": (["sprinkler", "rain"], np.array(SPRINKLER["wet"][1])[::-1])}
    edited |= {"sprinkler": ([], [0.4, 0.6]), "slip": (["wet"], [[0.9, 0.1], [0.5, 0.5]])}
    network.remove_node("cloudy")
    for name, node in (("rain", "rain"), ("sprinkler", "p(sprinkler)"), ("wet", "wet")):
        network.nodes[node]["table"] = edited[name][1]
    network.nodes["wet"]["observed"] = False
    network.add_node("slip", table=edited["slip"][1], states=NO_YES, observed="yes", parents=["wet"])
    assert_marginals(vmp.from_networkx(network), edited, {"slip": "yes"})
    assert g["wet"].complete and "cloudy" in g


def test_graphml_holds_plates_data_and_joints(tmp_path):
    g = vmp.models.gaussian_mixture(np.random.default_rng(0).normal(size=(90, 2)), 2)
    nx.write_graphml(g.to_networkx(unroll=True, plain=True), tmp_path / "net.graphml")
    nx.write_graphml(g.to_networkx(plain=True), tmp_path / "net.graphml")
    back = vmp.from_networkx(nx.read_graphml(tmp_path / "net.graphml"))
    assert repr(back) == repr(g) and np.array_equal(back["x"].observed, g["x"].observed)


@pytest.mark.parametrize(
    "edit, words",
    [
        (lambda x: x.remove_node("rain"), "'rain' is still needed"),
        (lambda x: x.remove_edge("rain", "p(wet)"), "edge between"),
        (lambda x: x.add_edge("cloudy", "wet"), "edge between"),
        (lambda x: x.add_node("new"), "'new' has no table"),
        (lambda x: x.nodes["rain"].update(observed=True), "has no values"),
        (lambda x: x.graph.update(model="lost"), "plain=True"),
    ],
)
def test_an_edit_that_says_too_little_is_refused(edit, words):
    edit(network := build(SPRINKLER).to_networkx(directed=True))
    with pytest.raises((vmp.ModelError, vmp.DataError), match=words):
        vmp.from_networkx(network)
