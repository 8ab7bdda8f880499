"""The graph in NetworkX and as DOT, which need no drawing library."""

import subprocess
import sys

import networkx as nx
import numpy as np
import pytest

import vmp
from tests.pages import ROOT
from tests.viz.graphs import faithful, random_walk


def test_plate_form_is_bipartite_with_its_attributes():
    g = faithful()
    network = g.to_networkx()
    assert nx.is_bipartite(network)
    assert {name for name, kind in network.nodes(data="kind") if kind == "factor"} == {x.name for x in g.factors}
    assert set(network["p(x)"]) == {"x", "z", "mean", "precision"}
    assert network.edges["z", "p(x)"] == {"roles": ("gate",), "ports": ("mean", "precision")}
    assert network.nodes["p(x)"]["distribution"] == "MultivariateNormal"
    assert network.nodes["x"]["observed"] and not network.nodes["z"]["observed"]
    assert network.nodes["x"]["plates"] == ("point",) and network.graph["plates"]["point"] == 272
    assert network.graph["joints"] == [("mean", "precision")]
    assert nx.ancestors(g.to_networkx(directed=True), "z") == {"p(z)", "weights", "p(weights)"}


def test_unrolling_follows_look_ups_gates_and_sums():
    g = vmp.FactorGraph()
    rater, item, state, row = g.plate("rater", ["a", "b"]), g.plate("item", 3), g.plate("state", 2), g.plate("row", 2)
    truth = g.add("truth", vmp.Categorical([0.5, 0.5]), plates=item)
    table = g.add("table", vmp.Dirichlet([1, 1]), plates=(rater, state))
    who, what = g.data("who", ["b", "a"], row), g.data("what", [2, 0], row)
    g.add("label", vmp.Categorical(table[who, truth[what]]), plates=row, observed=[0, 1])
    effect = g.add("effect", vmp.Normal(0, sd=1), plates=item)
    g.add("total", vmp.Normal(vmp.sum(effect, over=item), sd=1), observed=1.0)
    g.add("last", vmp.Normal(effect[2], sd=1), observed=1.0)
    network = g.to_networkx(unroll=True)
    assert set(network["p(label)[0]"]) == {"label[0]", "who[0]", "what[0]", "truth[2]", "table[b, 0]", "table[b, 1]"}
    assert set(network["p(total)"]) == {"total", "effect[0]", "effect[1]", "effect[2]"}
    assert set(network["p(last)"]) == {"last", "effect[2]"}
    assert network.edges["what[0]", "p(label)[0]"]["roles"] == ("lookup",)
    assert (network.nodes["table[b, 0]"]["node"], network.nodes["table[b, 0]"]["element"]) == ("table", (1, 0))


def test_an_unrolled_chain_breaks_between_its_sequences():
    g = vmp.FactorGraph()
    g.chain("x", vmp.Normal(0, sd=1), lambda x: vmp.Normal(x, sd=1), along=g.plate("time", 5, lengths=[2, 3]))
    network = g.to_networkx(unroll=True)
    assert nx.utils.graphs_equal(
        nx.Graph(list(network.edges)),
        nx.union(
            nx.path_graph(["p(x[0])[0]", "x[0]", "p(x)[1]", "x[1]"]),
            nx.path_graph(["p(x[0])[2]", "x[2]", "p(x)[3]", "x[3]", "p(x)[4]", "x[4]"]),
        ),
    )
    assert g.to_networkx().edges["x", "p(x)"]["roles"] == ("previous", "out")


def test_unrolling_keeps_a_node_whose_name_looks_like_an_element():
    g = vmp.FactorGraph()
    g.add("x", vmp.Normal(0, sd=1), plates=g.plate("row", 1))
    g.add("x[0]", vmp.Gamma(1, rate=1))
    network = g.to_networkx(unroll=True)
    assert len(network) == 4 and network.nodes["x[0]"]["family"] == "Gamma"


def test_a_neighbourhood_is_the_markov_blanket():
    g = random_walk(30)
    near = g.to_networkx(around=g["x9"])
    assert set(near) == {"x8", "x9", "x10", "y9", "drift", "p(x9)", "p(x10)", "p(y9)"}
    assert set(g.to_networkx(around="y9", radius=2)) == set(near)
    assert set(g.to_networkx(around="p(y9)")) == {"p(y9)", "x9", "y9"}


@pytest.mark.parametrize(
    "options, message",
    [({"around": "nobody"}, "'nobody'"), ({"radius": 0}, "radius"), ({"unroll": True}, "plate form")],
)
def test_faults_are_named(options, message):
    g = vmp.FactorGraph()
    g.add("x", vmp.Normal(0, sd=1), plates=g.plate("row", 10**5), observed=np.zeros(10**5))
    with pytest.raises(vmp.ModelError, match=message):
        g.to_networkx(**options)


WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(pygraphviz=None, matplotlib=None)
import vmp.viz
assert not {"networkx", "scipy.optimize", "scipy.stats"} & set(sys.modules)
g = vmp.FactorGraph()
g.add("x", vmp.Normal(0, sd=1))
assert '"p(x)" -> "x"' in g.to_dot() and len(g.to_networkx()) == 2
assert list(g._repr_mimebundle_()) == ["text/plain"]
for draw in (g.draw, lambda: vmp.viz.plot_hinton([[1.0]])):
    try:
        draw()
    except ImportError as error:
        print(error)
"""


def test_without_the_extra_drawing_says_what_to_install():
    done = subprocess.run([sys.executable, "-c", WITHOUT_THE_EXTRA], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.count("pip install 'vmp-inference[viz]'") == 2, done.stderr
