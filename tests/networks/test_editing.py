import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import vmp

from .oracle import NO_YES, SPRINKLER, build, marginals


def regression(x=(1.0, 2.0, 3.0), y=(1.0, 3.0, 2.0)):
    g = vmp.FactorGraph()
    row = g.plate("row", list("abc"))
    slope, sd = g.add("slope", vmp.Normal(0, sd=1)), g.data("sd", 1.0)
    g.add("y", vmp.Normal(slope * g.data("x", x, row), sd=sd), row, y)
    return g


def slope_of(x, y, sd=1.0):
    return np.dot(x, y) / (sd**2 + np.dot(x, x))


def snapshot(g):
    factors = {x: list(g.factors_of(x)) for x in g.variables}
    return list(g.nodes.items()), list(factors.items()), list(g.groups)


def test_new_values_change_the_next_fit_and_no_earlier_one_or_copy():
    g = regression()
    first, before = vmp.infer(g), g.copy()
    g.observe("y", pd.Series({"c": 5.0, "a": 2.0}))
    g.observe("x", [2.0, 9.0, 1.0])
    g.observe(before["sd"], 2.0)
    assert_allclose(vmp.infer(g)["slope"].mean, slope_of([2, 1], [2, 5], 2))
    assert list(g.nodes) == list(before.nodes)
    for fit in (first, vmp.infer(before)):
        assert_allclose(fit.predict("y").mean, slope_of([1, 2, 3], [1, 3, 2]) * np.array([1, 2, 3]))
    g.observe("y", None)
    assert_allclose(vmp.infer(pickle.loads(pickle.dumps(g)))["y"].var, 4 + np.array([4, 81, 1]))
    with pytest.raises(vmp.ModelError, match="copy"):
        first.graph.observe("y", None)
    first.graph.copy().observe("y", None)


def test_a_node_from_before_an_edit_still_serves():
    g = vmp.FactorGraph()
    a, b = g.add("a", vmp.Normal(0, sd=1)), g.add("b", vmp.Normal(0, sd=1))
    g.observe(a, 2.0)
    g.add("y", vmp.Normal(a + b, sd=1), observed=4.0)
    assert_allclose(vmp.infer(g)[a + b].mean, 3.0, atol=0.02)


def test_an_observed_variable_leaves_its_joint_and_rejoins_it():
    g = vmp.FactorGraph()
    a, b, c = (g.add(name, vmp.Normal(0, sd=1)) for name in "abc")
    g.add("y", vmp.Normal(a + b + c, sd=1), observed=3.0)
    g.joint(a, b, c)
    for value, var in ((1.0, 2 / 3), (None, 3 / 4)):
        g.observe("c", value)
        assert_allclose(vmp.infer(g, q="mean-field")["a"].var, var)


def test_a_chain_that_is_made_latent_is_joint_and_its_step_can_be_replaced():
    g = vmp.FactorGraph()
    g.chain("x", vmp.Normal(0, sd=1), lambda x: vmp.Normal(x, sd=1), g.plate("time", 3), observed=[1.0, 2, 3])
    g.observe("x", None)
    assert_allclose(vmp.infer(g, q="mean-field")["x"].var, [1, 2, 3])
    g.replace("x", lambda x: vmp.Normal(x, sd=2))
    g.replace("x", vmp.Normal(0, sd=3))
    assert_allclose(vmp.infer(g, q="mean-field")["x"].var, [9, 13, 17])


def test_replacing_a_table_intervenes(tmp_path):
    g = build(SPRINKLER, {"wet": "yes"})
    g.add("timer", vmp.Table([0.3, 0.7], states=NO_YES))
    g.replace("sprinkler", vmp.Table(np.eye(2), g["timer"]))
    vmp.infer(g).save(tmp_path / "fit")
    truth = marginals(SPRINKLER | {"sprinkler": ([], [0.3, 0.7])}, {"wet": "yes"})
    assert_allclose(vmp.load(tmp_path / "fit")["rain"].probs, truth["rain"])
    assert g["sprinkler"].categories.labels.tolist() == NO_YES


def test_a_replacement_may_change_the_family():
    g = vmp.FactorGraph()
    g.add("y", vmp.Normal(0, sd=1), observed=2.0)
    g.replace("y", vmp.Poisson(g.add("rate", vmp.Gamma(1, rate=1))))
    assert_allclose(vmp.infer(g)["rate"].mean, 1.5)


def test_a_learned_table_comes_and_goes_with_its_variable():
    g = build(SPRINKLER)
    names = set(g.nodes)
    for _ in range(2):
        g.replace("wet", vmp.Table(vmp.Dirichlet(np.ones((2, 2))), g["rain"]))
    assert set(g.nodes) - names == {"wet_table", "p(wet_table)", "wet_prior", "rain_states"}
    g.remove("wet")
    g.remove("rain", "rain_states")
    assert list(g.nodes) == ["cloudy", "p(cloudy)", "sprinkler", "p(sprinkler)"]
    assert_allclose(vmp.infer(g)["sprinkler"].probs, [0.7, 0.3])


def test_an_ordinal_keeps_its_cutpoints_in_order_as_levels_empty():
    g = vmp.FactorGraph()
    cuts = g.add("cuts", vmp.Normal(np.array([-1.0, 1.0]), sd=1))
    g.add("y", vmp.Ordinal(probits=0.0, cutpoints=cuts), g.plate("row", 3), [0, 1, 2])
    for values, needed in (([0, 2, 2], True), ([0, 0, 2], True), ([1, 1, 1], False)):
        g.observe("y", values)
        assert ("ordered(y)" in g) == needed


@pytest.mark.parametrize(
    "edit, words",
    [
        (lambda g: g.observe("y", [1.0, 2.0]), "'y'.*shape"),
        (lambda g: g.observe("y", [1.0, np.inf, 2.0]), "'y'.*not finite"),
        (lambda g: g.observe("sd", -1.0), r"p\(y\).*not a positive"),
        (lambda g: g.observe("x", None), "'x'"),
        (lambda g: g.observe("row", 1), "no values"),
        (lambda g: g.observe("nothing", 1), "no node"),
        (lambda g: g.observe("spread", None), "cannot be the Gaussian variable 'spread'"),
        (lambda g: g.remove("slope"), r"'slope' is still needed by \['y'\]"),
        (lambda g: g.remove("other", "x"), "'x' is still needed"),
        (lambda g: g.remove("row"), "still needed"),
        (lambda g: g.replace("slope", vmp.Normal(vmp.sum(g["y"], over="row"), sd=1)), "cycle"),
        (lambda g: g.replace("slope", vmp.Beta(1, 1)), "cannot be the Beta"),
        (lambda g: g.replace("slope", vmp.Normal(0, sd=-1)), "positive"),
        (lambda g: g.replace("slope", 3), "not a factor"),
        (lambda g: g.replace("x", vmp.Normal(0, sd=1)), "g.observe"),
    ],
)
def test_a_failed_edit_leaves_the_graph_as_it_was(edit, words):
    g = regression()
    g.add("other", vmp.Normal(0, precision=g.add("spread", vmp.Normal(0, sd=1), observed=2.0)))
    before = snapshot(g)
    with pytest.raises((vmp.ModelError, vmp.DataError), match=words):
        edit(g)
    assert snapshot(g) == before


def test_one_function_adds_a_submodel_twice():
    g = vmp.FactorGraph()
    g.add("shift", vmp.Normal(0, sd=1), observed=1.0)

    def side(values):
        g.plate("row", len(values))
        g.add("mean", vmp.Normal(g["shift"], sd=1))
        g.add("y", vmp.Normal(g["mean"], sd=1), "row")
        g.observe("y", values)
        g.add("kind", vmp.Table(vmp.Dirichlet(1), states=NO_YES), observed="yes")

    with g.scope("left"):
        side([3.0])
        with g.scope("inner"):
            side([1.0, 7.0])
    with pytest.raises(vmp.ModelError, match="'left/row' is taken"), g.scope("left"):
        side([1.0])
    fit = vmp.infer(g)
    assert list(fit) == ["left/mean", "left/kind_table", "left/inner/mean", "left/inner/kind_table"]
    assert_allclose([fit["left/mean"].mean, fit["left/inner/mean"].mean], [2, 3])
    assert g.plate("row", 1).name == "row"


def test_a_definition_follows_new_values_and_holds_what_it_reads():
    g = regression()
    g.define("scaled", g["slope"] * g["sd"])
    g.observe("sd", 2.0)
    assert_allclose(vmp.infer(g)["scaled"].mean, 2 * slope_of([1, 2, 3], [1, 3, 2], 2), atol=0.02)
    with pytest.raises(vmp.ModelError, match="scaled"):
        g.remove("y", "slope")
    g.remove("y", "slope", "scaled")
    assert "scaled" not in g


def test_a_loaded_variable_takes_its_table_with_it(tmp_path):
    g = vmp.FactorGraph()
    toss = g.plate("toss", 3)
    for name in ("coin", "other"):
        g.add(name, vmp.Table(vmp.Dirichlet(1), states=NO_YES), toss, ["yes"] * 3)
    vmp.infer(g).save(tmp_path / "fit.vmp")
    loaded = vmp.load(tmp_path / "fit.vmp").graph.copy()
    for each in (g, loaded):
        each.remove("other")
    assert list(loaded.nodes) == list(g.nodes) and list(vmp.infer(loaded)) == ["coin_table"]
