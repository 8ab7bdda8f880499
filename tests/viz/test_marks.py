"""Bayesian networks as cards, given positions, and the marks of names, constraints, submodels and rules."""

import itertools
from xml.etree import ElementTree

import networkx as nx
import numpy as np
import pygraphviz
import pytest

import vmp
from tests.viz.graphs import HOSTILE, faithful, random_walk
from tests.viz.test_drawing import SVG, apart, assert_tidy, part, texts
from vmp.viz.text import short

ARROWS = [("cloudy", "sprinkler"), ("cloudy", "rain"), ("sprinkler", "grass"), ("rain", "grass")]


def sprinkler():
    g, states = vmp.FactorGraph(), ["no", "yes"]
    cloudy = g.add("cloudy", vmp.Table([0.5, 0.5], states=states))
    on = g.add("sprinkler", vmp.Table([[0.5, 0.5], [0.9, 0.1]], cloudy, states=["off", "on"]))
    rain = g.add("rain", vmp.Table([[0.8, 0.2], [0.2, 0.8]], cloudy, states=states))
    table = [[[1, 0], [0.1, 0.9]], [[0.1, 0.9], [0.01, 0.99]]]
    g.add("grass", vmp.Table(table, on, rain, states=["dry", "wet"]), observed="wet")
    return g


def card(picture, name):
    return part(picture, f"n{picture.layout.number[name]}")


def words(picture, name):
    return texts(ElementTree.tostring(card(picture, name)))


def centre(picture, name):
    """As drawn, with y up."""
    circle = card(picture, name).find(f"{SVG}ellipse").attrib
    return np.array([float(circle["cx"]), -float(circle["cy"])])


def notes(picture):
    return {name: node.notes for name, node in picture.diagram.nodes.items()}


def test_a_bayes_net_is_cards_and_arrows():
    picture = vmp.infer(sprinkler()).draw()
    assert_tidy(picture)
    assert {edge[:2] for edge in picture.diagram.edges} == set(ARROWS)
    assert words(picture, "rain") == ["rain", "no", "29.2%", "yes", "70.8%"]  # 0.4581 / 0.6471
    assert words(picture, "grass") == ["grass", "dry", "0.0%", "wet", "100.0%", "evidence"]
    bars = [x for x in card(picture, "rain").iter(f"{SVG}polygon") if x.get("fill") == "#1f5a96"]
    widths = [np.ptp([float(point.split(",")[0]) for point in bar.get("points").split()]) for bar in bars]
    np.testing.assert_allclose(np.divide(widths, sum(widths)), [0.292, 0.708], atol=0.011)
    assert words(sprinkler().draw(), "rain") == ["rain", "no", "yes"]
    assert set(sprinkler().draw(around="cloudy").diagram.nodes) == {"cloudy", "sprinkler", "rain"}
    assert "p(rain)" in sprinkler().draw(around="p(rain)").diagram.nodes
    assert words(vmp.infer(sprinkler(), rule="bp").draw(), "grass")[-1] == "evidence, by BP"
    assert set(pygraphviz.AGraph(string=sprinkler().to_dot()).edges()) == set(ARROWS)


def test_a_learned_network_has_no_table_plates(tmp_path):
    cases = {"rain": ["no", "no", "no", "yes"], "sprinkler": ["on", "off", None, "off"], "grass": ["dry", "wet"] * 2}
    fit = vmp.infer(vmp.models.bayesian_network(ARROWS, cases), restarts=1, max_sweeps=3, tol=np.inf, param_tol=np.inf)
    fit.save(tmp_path / "whole.vmp")
    fit.save(tmp_path / "bare.vmp", data=False)
    for picture in (fit.draw(), vmp.load(tmp_path / "whole.vmp").draw()):
        assert_tidy(picture)
        assert picture.layout.plates == ["case"]
        assert words(picture, "rain") == ["rain", "no", "75.0%", "yes", "25.0%", "learned table, 100% observed"]
        assert words(picture, "cloudy")[-1] == "learned table, hidden"
        assert all(0.25 < share < 0.75 for _, share in picture.diagram.nodes["sprinkler"].card.rows)
    assert "75.0%" not in texts(vmp.load(tmp_path / "bare.vmp").draw().svg)
    assert fit.draw(factors=True).layout.plates == ["case"]


def test_many_states_are_summed_and_many_nodes_do_not_fold():
    g = vmp.FactorGraph()
    g.add("x0", vmp.Table(np.arange(20) / 190))
    for i in range(1, 12):
        g.add(f"x{i}", vmp.Table([1 - 1e-5, 1e-5]))
    picture = vmp.infer(g).draw()
    assert len(picture.diagram.nodes) == 12
    assert words(picture, "x0")[-4:] == ["19", "10.0%", "13 others", "41.1%"]
    assert words(picture, "x1") == ["x1", "0", ">99.9%", "1", "<0.1%"]


@pytest.mark.parametrize("source", ["draw", "to_dot"])
def test_hostile_names_stay_text_on_cards(source):
    g, names = vmp.FactorGraph(), [*HOSTILE, "<", ">>", "]]>", "&#60;"]
    for name in names:
        g.add(name, vmp.Table([0.5, 0.5], states=[name, " "]))
    svg = g.draw().svg if source == "draw" else pygraphviz.AGraph(string=g.to_dot()).draw(format="svg", prog="dot")
    assert {short(name, length) for name in names for length in (20, 32)} <= set(texts(svg))


def test_an_unrolled_grid_is_a_grid():
    picture = vmp.models.markov_random_field(nx.grid_2d_graph(4, 4), np.zeros((16, 2)), 0.5).draw(unroll=True)
    assert_tidy(picture)
    cells = np.array(list(np.ndindex(4, 4)))
    centres = np.array([centre(picture, f"state[({row}, {column})]") for row, column in cells])
    step = centres[1, 0] - centres[0, 0]
    np.testing.assert_allclose(centres - centres[0], cells[:, ::-1] * (step, -step), atol=0.1)


@pytest.mark.parametrize("network", [nx.petersen_graph(), nx.disjoint_union(nx.cycle_graph(5), nx.star_graph(4))])
def test_other_undirected_graphs_keep_their_nodes_apart(network):
    layout = vmp.models.markov_random_field(network, np.zeros((10, 2)), 0.5).draw(unroll=True).layout
    assert all(apart(a, b) for a, b in itertools.combinations(layout.shapes, 2))


def test_pos_places_nodes_in_every_format(tmp_path):
    g, network = faithful(), nx.path_graph("abc")
    pos = {"weights": (0, 0), g["z"]: (10, 0), "x": (20, 0), "mean": (30, 0), "precision": (30, 10)}
    picture = g.draw(pos=pos)
    assert_tidy(picture)
    dot = pygraphviz.AGraph(string=g.to_dot(pos=pos))
    dot.layout(dot.graph_attr["layout"])
    names = [getattr(key, "name", key) for key in pos]
    for found in ([centre(picture, x) for x in names], [dot.get_node(x).attr["pos"].split(",") for x in names]):
        found = np.array(found, dtype=float) - np.array(found[0], dtype=float)
        np.testing.assert_allclose(10 * found / found[1, 0], list(pos.values()), atol=0.01)
    field = vmp.models.markov_random_field(network, np.zeros((3, 2)), 0.5)
    for step in ((1, 0), (0, 1)):
        field.draw(tmp_path / "a.png", unroll=True, pos={x: np.multiply(step, i) for i, x in enumerate("abc")}, dpi=20)
        width, height = np.frombuffer((tmp_path / "a.png").read_bytes()[16:24], ">u4")
        assert (width > height) == bool(step[0])


def test_a_plate_that_pos_breaks_is_named_beside_its_nodes():
    picture = faithful().draw(pos={"z": (0, 0), "weights": (1, 0), "x": (2, 0)})
    assert "point" not in picture.layout.plates and notes(picture)["z"][-1] == "[point (272)]"
    assert "x8" in random_walk(9).draw(pos={"x8": (0, 0)}).diagram.nodes


@pytest.mark.parametrize(
    "pos, message",
    [
        ([(0, 0)], "maps the names"),
        ({"zz": (0, 0)}, "'zz', which is not drawn"),
        ({"z": (0, 0, 0)}, "two finite numbers"),
        ({"z": (0, np.nan)}, "two finite numbers"),
        ({"z": (0, 0), faithful()["z"]: (1, 0)}, "twice"),
        ({"z": (1, 1), "x": (1, 1)}, "Move them apart"),
    ],
)
def test_bad_positions_are_refused(pos, message):
    for method in (faithful().draw, faithful().to_dot):
        with pytest.raises(vmp.ModelError, match=message):
            method(pos=pos)


def test_constraints_names_and_rules():
    g = vmp.FactorGraph()
    a, b = (g.add(name, vmp.Normal(0, sd=1)) for name in "ab")
    u, v = (g.add(name, vmp.Bernoulli(0.5)) for name in "uv")
    g.constrain("wins", a - b > 0.5)
    g.constrain("not both", ~(u & v))
    for subject in (g, vmp.infer(g)):
        picture = subject.draw()
        assert notes(picture)["wins"] == ["wins", "a − b > 0.5", "by EP"]
        assert notes(picture)["not both"] == ["not both", "~(u & v)"] and notes(picture)["p(a)"] == ["Normal"]
        assert [card(picture, x).find(f"{SVG}polygon").get("fill") == "white" for x in ("wins", "p(a)")] == [1, 0]
    assert notes(g.draw(names=True, rules=True))["p(a)"] == ["p(a)", "Normal", "by VMP"]
    field = vmp.models.markov_random_field(nx.cycle_graph(4), np.zeros((4, 2)), 0.5)
    assert notes(vmp.infer(field, rule="bp").draw())["coupling"] == ["coupling", "by BP"]


def test_submodels_are_dashed_boxes():
    g = vmp.FactorGraph()
    drug = g.add("drug", vmp.Table([0.5, 0.5], states=["inert", "works"]))
    with g.when(drug, "inert"):
        g.add("cured", vmp.Binomial(5, 0.2), observed=4)
    with g.when(drug, "works"), g.when(g.add("strong", vmp.Bernoulli(0.5)), 1):
        g.add("cured", vmp.Binomial(5, g.add("p", vmp.Beta(1, 1))), observed=4)
    picture = g.draw()
    assert_tidy(picture)
    nodes = picture.diagram.nodes
    assert nodes["p"].plates == ("when drug = works", "when drug = works, strong = 1")
    assert nodes["p(cured)"].plates == ("when drug = inert",) and nodes["cured"].plates == nodes["drug"].plates == ()
    boxes = [x for x in ElementTree.fromstring(picture.svg).iter(f"{SVG}g") if "submodel" in x.get("class")]
    assert len(boxes) == 3 and all(box.find(f"{SVG}polygon").get("stroke-dasharray") for box in boxes)
    assert "when drug = inert" in g.to_dot()


def test_estimates_have_their_names_and_wrappers_their_distribution():
    table = {"y": [0, 0, 3, 1, 0, 4], "dose": [1.0, 2, 3, 1, 2, 4], "sex": list("fmfmfm")}
    found = notes(vmp.infer(vmp.models.regression("y ~ dose + sex", table, "zero-inflated-poisson")).draw())
    assert {line.split(":")[0] for line in found["weights"][1:]} == {"dose", "sex[T.m]"}
    assert found["p(y)"][:2] == ["ZeroInflated", "Poisson"]


def test_empty_components_are_left_out_of_a_summary():
    X = np.random.default_rng(0).normal(size=(40, 1)) + np.repeat([[0], [20]], 20, 0)
    heading, *lines = notes(vmp.infer(vmp.models.gaussian_mixture(X, 5)).draw())["mean"][1:]
    assert heading == "2 of 5 in use:"
    np.testing.assert_allclose(sorted(float(x.split()[0].replace("−", "-")) for x in lines), [0, 20], atol=0.7)
