"""Remedies of formulas, structural series, fields, networks and ratings."""

import networkx as nx
import numpy as np
import pandas as pd
from scipy import sparse

import vmp
from vmp.models import add_spline, bayesian_network, bym2, regression, skill_rating, structural_time_series

from .following import BITS, X, Y, follows, graph, seen

TABLE = pd.DataFrame({"y": Y, "x": X, "bit": BITS, "f": list("abcabc"), "n": [1, 2, 0, 3, 1, 2]})
PATH, KNOWN = nx.path_graph(6), {"noise_sd": vmp.Gamma(400, rate=400)}
STEPS = sparse.csr_array(nx.laplacian_matrix(PATH), dtype=float)


def textbook(g):
    """For a remedy that is done with once the graph runs."""
    return vmp.infer(g, q="mean-field")


@follows("Put it in the plate's order, as an array")
def test_a_structure_with_names(way):
    g, row, *_ = graph()
    table = pd.DataFrame(STEPS.toarray(), list("abcdef"), list("abcdef"))
    return seen(g, g.add("f", vmp.GaussianField(table.to_numpy() if way else table, sd=1), row))


@follows("For a precision matrix, use vmp.GaussianField")
def test_a_precision_as_a_network(way):
    g, row, *_ = graph()
    return seen(g, g.add("f", (vmp.GaussianField if way else vmp.ICAR)(STEPS, sd=1), row))


@follows("g.plate(name, list(network)), and look it up", "Add an area that has no neighbour with network.add_node")
def test_a_plate_that_is_not_the_networks(way):
    g, row, *_ = graph()
    network, areas = nx.path_graph("abc"), list("abcab" + "dcd"[way])
    network.add_nodes_from("d" * (way == 2))
    area = g.plate("area", list(network) if way == 1 else list("abcd"))
    return seen(g, g.add("f", vmp.ICAR(network, sd=1), area)[g.data("at", areas, row)])


@follows("For another penalty, use vmp.GaussianField")
def test_a_walk_of_order_3(way):
    (g, row, *_), third = graph(), np.diff(np.eye(6), 3, axis=0)
    return seen(g, g.add("f", vmp.GaussianField(third.T @ third, sd=1) if way else vmp.RandomWalk(3, sd=1), row))


@follows("Use vmp.models.add_spline")
def test_a_long_smooth_walk(way):
    g, x = vmp.FactorGraph(), np.linspace(0, 6, 10_001)
    row = g.plate("row", len(x))
    curve = add_spline(g, "f", g.data("x", x, row)) if way else g.add("f", vmp.RandomWalk(2, sd=1), row)
    return textbook(seen(g, curve, values=np.sin(x)))


@follows("with every value between, even one that has no data", "use vmp.models.add_spline")
def test_a_walk_at_uneven_steps(way):
    g, row, *_ = graph()
    ages = g.data("age", [1, 2, 4, 5, 8, 9], row)
    if way == 2:
        return seen(g, add_spline(g, "f", ages))
    return seen(
        g, g.add("f", vmp.RandomWalk(1, sd=1), g.plate("ages", list(range(1, 10)) if way else [1, 2, 4, 5, 8, 9]))[ages]
    )


@follows("use g.constrain", "a prior such as HalfNormal")
def test_a_latent_variable_with_a_bound(way):
    g, *_ = graph()
    prior = vmp.Normal(0, sd=1)
    slope = g.add("slope", (vmp.Truncated(prior, lower=0), prior, vmp.HalfNormal(1.0))[way])
    if way == 1:
        g.constrain("rises", slope > 0)
    return seen(g, slope * g.data("x", X, g["row"]))


@follows('as constrain="all" does', "use it in every state")
def test_a_flat_direction_in_one_submodel(way):
    g, row, a, _ = graph()
    curved, walk = g.add("curved", vmp.Bernoulli(0.5)), vmp.RandomWalk(2, sd=1, constrain="all" if way == 1 else "sum")
    if way == 2:
        g.add("f", walk, row)
    with g.when(curved, 1):
        seen(g, a + (g["f"] if way == 2 else g.add("f", walk, row)))
    with g.when(curved, 0):
        return seen(g, a + (0.5 * g["f"] if way == 2 else 0))


@follows("Give data to each of its connected parts", 'constrain="all"')
def test_a_flat_part_with_no_data(way):
    g, row, *_ = graph()
    parts = sparse.block_diag([STEPS, STEPS])
    field = g.add("f", vmp.GaussianField(parts, sd=1, constrain="all" if way == 2 else None), g.plate("site", 12))
    return seen(g, field[g.data("at", np.arange(6) * (1 + (way == 1)), row)])


@follows("Fit with all of them on that plate, even those that have no data")
def test_a_new_element_of_a_field(way):
    g, row, *_ = graph()
    fit = vmp.infer(seen(g, g.add("f", vmp.RandomWalk(1, sd=1), row), values=np.r_[Y[:5], np.nan]))
    return fit.predict("y") if way else fit.predict("y", {"row": vmp.Plate(1)})


@follows("Give area=", "index y by the nodes")
def test_rows_with_no_area(way):
    network, counts = nx.path_graph("abcdef"), TABLE["n"].to_numpy()
    y = pd.Series(counts, list(network)) if way == 2 else counts[:5]
    return textbook(bym2(y, network, area=list("abcde") if way == 1 else None))


@follows("Add those to it")
def test_an_area_off_the_map(way):
    network = nx.path_graph("ab")
    network.add_nodes_from("c" * way)
    return textbook(regression("n ~ bym2(f)", TABLE, "poisson", network=network))


@follows("add one with network.add_node")
def test_a_row_off_the_map(way):
    network = nx.path_graph("ab")
    network.add_nodes_from("c" * way)
    return textbook(bym2(TABLE["n"], network, area=TABLE["f"]))


@follows("Drop those rows", "fit it as a grouping, with (1 | name)", "list them all, with C(name, levels=[...])")
def test_a_new_level(way):
    fit = textbook(regression("y ~ " + ("f", "f", "(1 | f)", 'C(f, levels=["a", "b", "c", "d"])')[way], TABLE))
    return fit.predict("y", {"f": ["a"] if way == 1 else ["a", "d"]})


@follows("Cast them to that type")
def test_labels_of_another_type(way):
    return textbook(regression("y ~ (1 | n)", TABLE)).predict("y", {"n": [1, 2] if way else ["1", "2"]})


@follows("such as the days since the first")
def test_dates_as_a_covariate(way):
    days = pd.Series(pd.date_range("2020", periods=6))
    return textbook(regression("y ~ day", TABLE.assign(day=(days - days[0]).dt.days if way else days)))


@follows("arithmetic inside I(...)")
def test_a_number_as_a_term(way):
    return textbook(regression("y ~ I(2 * x)" if way else "y ~ 2 * x", TABLE))


@follows('Write cbind(n, bit) for successes and failures under the family "logistic"', "I(n + bit) for their sum")
def test_a_sum_as_the_response(way):
    response = ("n + bit", "cbind(n, bit)", "I(n + bit)")[way]
    return textbook(regression(f"{response} ~ x", TABLE, "poisson" if way == 2 else "logistic"))


@follows("write C(z)", "their trials=", 'use the family "beta"')
def test_a_response_that_is_no_bit(way):
    table = TABLE.assign(z=(BITS + 1) / (3 if way == 3 else 1))
    formula, family = "C(z) ~ x" if way == 1 else "z ~ x", "beta" if way == 3 else "logistic"
    return textbook(regression(formula, table, family, trials=3 if way == 2 else None))


@follows('Two labels suit the family "logistic"', 'ordered ones "ordinal"', "vmp.models.softmax_regression")
def test_labels_as_the_response(way):
    labels = {1: list("ababba"), 2: pd.Categorical(TABLE["f"], ordered=True)}.get(way, TABLE["f"])
    if way == 3:
        return vmp.models.softmax_regression(TABLE[["x"]], labels)
    return textbook(regression("f ~ x", TABLE.assign(f=labels), ("gaussian", "logistic", "ordinal")[way]))


@follows("Make it an ordered categorical", "C(f, levels=['a', 'b', 'c'])")
def test_levels_with_no_order(way):
    table = TABLE.assign(f=pd.Categorical(TABLE["f"], ordered=way == 1))
    return textbook(regression("C(f, levels=['a', 'b', 'c']) ~ x" if way == 2 else "f ~ x", table, "ordinal"))


@follows("cens(kind, end)")
def test_intervals_with_no_ends(way):
    table = TABLE.assign(kind=2 * BITS, end=np.where(BITS, Y + 1, np.nan))
    return textbook(regression("y | cens(kind, end) ~ x" if way else "y | cens(kind) ~ x", table))


@follows("Give fewer", "place them with knots=[...]")
def test_tied_knots(way):
    table = pd.DataFrame({"x": np.r_[np.zeros(18), 1:7], "y": np.tile(Y, 4)})
    return textbook(regression(f"y ~ ns(x, {('df=4', 'df=1', 'knots=[2, 4]')[way]})", table))


@follows("sorted as by .sort_index()")
def test_a_series_out_of_order(way):
    y = pd.Series(Y, pd.date_range("2020", periods=6)[[0, 2, 1, 3, 4, 5]])
    return vmp.Engine(structural_time_series(y.sort_index() if way else y, trend=False)).elbo()


@follows(".asfreq(step)", ".reindex(times)")
def test_a_series_with_absent_times(way):
    days = pd.date_range("2020", periods=7)
    y = pd.Series(Y, days.delete(3))
    return vmp.Engine(structural_time_series((y, y.asfreq("D"), y.reindex(days))[way], trend=False)).elbo()


@follows("Remove one of its edges")
def test_a_network_with_a_cycle(way):
    return bayesian_network([("bit", "f"), ("f", "n"), ("n", "bit")][way:], TABLE)


@follows("make it -1", "pass draw_probability=")
def test_zeros_as_losses(way):
    outcome = np.tile(2 * BITS - 1 if way == 1 else BITS, 2)
    return skill_rating(list("abcabc") * 2, list("bcacab") * 2, outcome, draw_probability=0.3 if way == 2 else None)


@follows("Leave out anneal", "or rule")
def test_annealing_with_stored_messages(way):
    g = vmp.models.markov_random_field(PATH, np.c_[X, Y])
    return vmp.infer(g, anneal=3 * (way != 1), rule=None if way == 2 else "bp")


@follows("Name the variables that they share")
def test_leaving_out_across_submodels(way):
    g, row, a, b = graph()
    gate = g.add("gate", vmp.Bernoulli(0.5))
    for state in range(2):
        with g.when(gate, state):
            seen(g, (a, b)[state]).add(f"own {state}", vmp.Normal(a, sd=1), row if state else (), Y if state else 0.5)
    return vmp.infer(g).loo(*["y"] * way, draws=200).elpd
