"""Pictures of graphs: their notation, their geometry, and their text."""

import itertools
from xml.etree import ElementTree

import numpy as np
import pygraphviz
import pytest

import vmp
from tests.viz.graphs import HOSTILE, faithful, hostile, random_walk, ready_made
from vmp.viz.text import estimate, visible

SVG = "{http://www.w3.org/2000/svg}"


def texts(svg):
    return [element.text.replace("\xa0", " ") for element in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def part(picture, identifier):
    return ElementTree.fromstring(picture.svg).find(f".//*[@id='{identifier}']")


def apart(a, b):
    return (a[2:] <= b[:2] + 1e-6).any() or (b[2:] <= a[:2] + 1e-6).any()


def inside(a, b):
    return (b[:2] <= a[:2]).all() and (a[2:] <= b[2:]).all()


def assert_tidy(picture):
    """Nothing overlaps, and each node with its note lies in exactly its own plates."""
    layout = picture.layout
    assert layout.overlaps() == 0
    assert all(apart(a, b) for a, b in itertools.combinations([*layout.shapes, *layout.texts], 2))
    for node, shape, note in zip(picture.diagram.nodes.values(), layout.shapes, layout.notes):
        for box in (shape, note):
            assert {name for name, plate in zip(layout.plates, layout.boxes) if inside(box, plate)} == set(node.plates)
            assert all(inside(box, plate) or apart(box, plate) for plate in layout.boxes)


@pytest.mark.parametrize("name", ready_made())
def test_ready_made_models_are_tidy(name):
    picture = ready_made()[name]().draw()
    assert_tidy(picture)
    assert len(set(picture.layout.plates)) == len(picture.layout.plates)


def crossed(count, subsets):
    g = vmp.FactorGraph()
    plates = [g.plate(name, 2) for name in "ijkl"[:count]]
    effects = [g.add("abcdefghijklmnop"[n], vmp.Normal(0, sd=1), [plates[i] for i in x]) for n, x in enumerate(subsets)]
    g.add("y", vmp.Normal(sum(effects), sd=1), plates, observed=np.zeros((2,) * count))
    return g


def test_three_plates_cross_as_three_boxes():
    picture = crossed(3, [(0,), (1,), (2,)]).draw()
    assert_tidy(picture)
    assert sorted(picture.layout.plates) == ["i", "j", "k"]


def test_plates_that_no_rectangles_can_show_are_split():
    picture = crossed(4, list(itertools.combinations(range(4), 2))).draw()
    assert_tidy(picture)
    assert len(picture.layout.plates) > 4


def test_the_notation():
    picture = faithful().draw()
    number = picture.layout.number
    circles = {name: part(picture, f"n{number[name]}").find(f"{SVG}ellipse").attrib for name in ("x", "z", "mean")}
    assert all(circle["rx"] == circle["ry"] for circle in circles.values())
    assert circles["z"]["fill"] == "white" != circles["x"]["fill"]
    assert float(circles["mean"]["stroke-width"]) > 2 and "stroke-width" not in circles["z"]
    dashed = [
        edge[:2]
        for i, edge in enumerate(picture.diagram.edges)
        if "stroke-dasharray" in part(picture, f"e{i}").find(f"{SVG}path").attrib
    ]
    assert dashed == [("z", "p(x)")]
    assert {"Wishart", "Dirichlet", "point (272)", "component (6)", "q(mean, precision)"} <= set(texts(picture.svg))


def test_a_fit_carries_its_posteriors():
    g = vmp.FactorGraph()
    mean = g.add("mean", vmp.Normal(0, sd=1))
    g.add("y", vmp.Normal(mean, sd=1), plates=g.plate("row", 4), observed=[1.0, 2.0, 3.0, np.nan])
    fit = vmp.infer(g)
    assert {"1.50 ± 0.50", "25% missing"} <= set(texts(fit._repr_mimebundle_()["image/svg+xml"]))
    assert_tidy(fit.draw())
    assert "1.50 ± 0.50" in texts(fit.draw(unroll=True, around="y[0]").svg)


def test_estimates_show_the_digits_that_their_sd_resolves():
    assert estimate(1e9 + 0.123, 0.5) == "1000000000.12 ± 0.50"
    assert estimate(-2.5e-8, np.inf) == "−2.50e−8 ± ∞"


@pytest.mark.parametrize("suffix, start", [("svg", b"<?xml"), ("PNG", b"\x89PNG"), ("pdf", b"%PDF")])
def test_formats(tmp_path, suffix, start):
    hostile().draw(tmp_path / f"模型.{suffix}", dpi=40)
    assert (tmp_path / f"模型.{suffix}").read_bytes().startswith(start)


def test_an_unknown_format_writes_nothing(tmp_path):
    with pytest.raises(vmp.ModelError, match=".svg, .png or .pdf"):
        faithful().draw(tmp_path / "graph.bmp")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("source", ["draw", "to_dot"])
def test_hostile_names_stay_text(source):
    g = hostile()
    svg = g.draw().svg if source == "draw" else pygraphviz.AGraph(string=g.to_dot()).draw(format="svg", prog="dot")
    shown = "".join(texts(svg)).replace(" ", "")
    assert [name for name in [*HOSTILE, '<i>"plate"\\'] if visible(name).replace(" ", "") not in shown] == []
    tags = {element.tag.removeprefix(SVG) for element in ElementTree.fromstring(svg).iter()}
    assert tags <= {"svg", "g", "title", "text", "path", "polygon", "ellipse"}


def test_dot_has_the_nodes_and_edges_of_the_graph():
    g = ready_made()["pca"]()
    parsed, network = pygraphviz.AGraph(string=g.to_dot()), g.to_networkx(directed=True)
    assert set(parsed.nodes()) == set(network) and set(parsed.edges()) == set(network.edges)


def test_fifteen_thousand_nodes_fold():
    g = random_walk(3750)
    picture = g.draw()
    counts = {name: len(node.sources) for name, node in picture.diagram.nodes.items()}
    assert counts == {"drift": 1, "p(drift)": 1, "p(x0)": 1, "x0": 3750, "p(x1)": 3749, "y0": 3750, "p(y0)": 3750}
    assert_tidy(picture)
    assert len(g.draw(around="drift").diagram.nodes) == 4
    with pytest.raises(vmp.ModelError, match="around="):
        g.draw(fold=False)


def test_a_hub_with_long_edges_is_drawn_unfolded():
    assert len(random_walk(60).draw(fold=False).layout.curves) == 5 * 60 - 1


def test_groups_named_in_words_fold_with_their_own_plates():
    g = vmp.FactorGraph()
    mean = g.add("mean", vmp.Normal(0, sd=1))
    for size, name in enumerate(map("".join, itertools.permutations("abcde")), 1):
        effect = g.add(name, vmp.Normal(mean, sd=1))
        g.add(f"y {name}", vmp.Normal(effect, sd=1), plates=g.plate(f"in {name}", size), observed=np.zeros(size))
    picture = g.draw()
    assert [len(node.sources) for node in picture.diagram.nodes.values()] == [1, 1, 120, 120, 120, 120]
    assert "in abcde (1 of 120 like plates)" in texts(picture.svg)


def test_graphs_with_next_to_nothing():
    g = vmp.FactorGraph()
    assert texts(g.draw().svg) == []
    g.data("alone", np.zeros(0), plates=g.plate("none", 0))
    assert sorted(texts(g.draw().svg)) == ["alone", "none (0)"]


def test_a_fit_shows_what_was_joined_predicted_and_conditioned_on():
    g = vmp.FactorGraph()
    school, spread = g.plate("school", 4), g.add("spread", vmp.HalfNormal(3))
    mean = g.add("mean", vmp.Normal(0, sd=5))
    g.add("y", vmp.Normal(g.add("own", vmp.Normal(mean, sd=spread), school), sd=1), school, [0.0, 1, 3, 2])
    g.add("new", vmp.Normal(mean, sd=spread))
    notes = {name: node.notes for name, node in vmp.infer(g).draw().diagram.nodes.items()}
    assert [notes[name][0] for name in ("spread", "own", "new")] == ["conditioned on", "q(mean, own)", "predicted"]


def test_a_network_shows_its_tree_and_the_names_of_its_states():
    g = vmp.FactorGraph()
    weather = g.add("the weather today", vmp.Table([0.2, 0.8], states=["dry", "wet"]))
    g.add("the state of the road", vmp.Table([[0.9, 0.1], [0.3, 0.7]], weather, states=["safe", "slippery"]))
    notes = vmp.infer(g).draw(factors=True).diagram.nodes["the weather today"].notes
    assert notes == ["junction tree", "P(wet) = 0.8", "P(dry) = 0.2"]


def test_a_file_without_the_data_draws_though_a_prediction_needs_them(tmp_path):
    g = vmp.FactorGraph()
    row, rate = g.plate("row", 3), g.add("rate", vmp.Gamma(2, rate=1))
    g.add("y", vmp.Poisson(rate), row, [1, 0, 4])
    g.add("new", vmp.Poisson(rate * g.data("exposure", [1, 2, 3], row)), row)
    vmp.infer(g).save(tmp_path / "fit.vmp", data=False)
    fit = vmp.load(tmp_path / "fit.vmp")
    assert fit.draw().diagram.nodes["new"].notes == ["predicted"]
    assert "new" in fit.report(tmp_path / "report.html").read_text("utf-8")
