"""Remedies that take another route past a limit: of size, of a driver, or of what a fit can be asked."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import vmp

from ..storage.models import Wait, Waiting
from .following import BITS, X, Y, follows, graph, seen


@follows("Use fewer states", "infer_stochastic")
def test_too_many_states(way):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vmp.engine.checks._MOST_CHOICES", 10**6)
        g = vmp.models.gaussian_mixture(np.random.default_rng(0).normal(size=(200_000, 1)), 2 if way == 1 else 6)
        fit = vmp.infer_stochastic(g, over="point", epochs=0.01) if way == 2 else vmp.Engine(g).posterior()
    return fit["mean"]


@follows("Merge classes", "give each class its own Bernoulli(logits=...) on a plate")
def test_a_wide_softmax(way):
    g, labels = vmp.FactorGraph(), np.arange(4000) % (2 if way == 1 else 500)
    row, classes = g.plate("row", len(labels)), labels.max() + 1
    x = g.data("x", np.linspace(-1, 1, len(labels)), row)
    if way == 2:
        w = g.add("w", vmp.Normal(0, sd=1), kind := g.plate("class", classes))
        g.add("y", vmp.Bernoulli(logits=x * w), (row, kind), observed=np.eye(classes)[labels])
    else:
        g.add("y", vmp.Categorical(logits=x * g.add("w", vmp.Normal(np.zeros(classes), sd=1))), row, observed=labels)
    return vmp.Engine(g).elbo()


@follows("Set its neighbours")
def test_a_start_that_a_family_cannot_take(way):
    g, *_ = graph()
    rate = g.add("rate", vmp.Gamma(2, rate=1))
    g.factor("prior", Wait(rate, per_hour=False), out=g.variable("wait", Waiting()))
    return vmp.infer(g, init={("wait", "rate")[way]: 1.0}, q="mean-field")


@follows("start it elsewhere with init=")
def test_an_exponent_that_overflows_at_the_start(way):
    g, row, a, _ = graph()
    g.add("y", vmp.Poisson(vmp.exp(a)), row, observed=BITS)
    return vmp.infer(g, init={"a": (1e5, 0.0)[way]}, q="mean-field")


@follows("Put the repeats on a plate")
def test_expressions_that_nest_too_deeply(way):
    g, _, total, _ = graph()
    if way:
        return seen(g, vmp.sum(total * g.data("c", np.full(5000, 1e-3), term := g.plate("term", 5000)), over=term))
    for _ in range(5000):
        total = (total + 1) * 0.999
    return seen(g, total)


@follows("use fit.sample")
def test_pairs_of_a_tree(way):
    g, row, *_ = graph()
    u, v = g.add("u", vmp.Bernoulli(0.5), row), g.add("v", vmp.Bernoulli(0.5), row)
    fit = vmp.infer(seen(g, u + v))
    return fit.sample(5, u & v) if way else fit["u"].pairwise


@follows("Use fewer", "index parameters by a discrete variable, as in mean[z]")
def test_too_many_submodels(way):
    g, row, *_ = graph()
    for i in range(2 if way == 1 else 12):
        z = g.add(f"z{i}", vmp.Bernoulli(0.5))
        if way == 2:
            mean = g.add(f"mean{i}", vmp.Normal(0, sd=1), g.plate(f"kind{i}", 2))
            g.add(f"y{i}", vmp.Normal(mean[z], sd=1), row, observed=Y)
        for state in (0, 1) if way < 2 else ():
            with g.when(z, state):
                g.add(f"y{i}", vmp.Normal(state, sd=1), row, observed=Y)
    return g


@follows("Give the tails a fixed df of 5 or more", "a distribution for rounded, censored or counted values")
def test_noise_that_shrinks_around_ties(way):
    g, y = vmp.FactorGraph(), np.r_[np.zeros(31), np.arange(1, 10)]
    row, a, s = g.plate("row", 40), g.add("a", vmp.Normal(0, sd=5)), g.add("s", vmp.Gamma(1e-3, rate=1e-3))
    noise = vmp.StudentT(5.0 if way else 1.0, a, precision=s)
    g.add("y", vmp.Censored(vmp.Normal(a, precision=s), lower=0.0) if way == 2 else noise, row, observed=y)
    return g


@follows("Use fit.predict('y', data)")
def test_gaps_that_were_left_out(way):
    g, row, a, _ = graph()
    seen(g, g.add("x", vmp.Normal(a, sd=1), row, observed=np.r_[np.nan, X[1:]]))
    vmp.infer(g, q="mean-field").save("fit.vmp", data=False)
    fit = vmp.load("fit.vmp")
    return fit.predict("y", {"x": [np.nan, 1.0]}) if way else fit["y"]


@follows("Use g['x']")
def test_a_node_that_has_another_shape(way):
    g, row, *_ = graph()
    x = g.add("x", vmp.Gamma(1, rate=1), row)
    g.replace("x", vmp.Normal(np.zeros(2), sd=1))
    return seen(g, g["x"][..., 0] if way else x)


@follows("Close the other g.when block first")
def test_submodels_that_exclude_each_other(way):
    g, _, a, _ = graph()
    with g.when(which := g.add("which", vmp.Bernoulli(0.5)), 0):
        seen(g, 0)
        if not way:
            g.when(which, 1).__enter__()
    with g.when(which, 1):
        return seen(g, a)


@follows("Give it one with g.factor(..., out=...)")
def test_replacing_a_density_that_is_not_there(way):
    g, *_ = graph()
    seen(g, v := g.variable("v", vmp.families.Gaussian()))
    g.factor("prior", vmp.Normal(1, sd=1), out=v) if way else g.replace("v", vmp.Normal(1, sd=1))
    return g


@follows("Put its values on a plate", "pick one: v[..., k]")
def test_logic_on_a_vector(way):
    g, row, *_ = graph()
    on = g.add("on", vmp.Bernoulli(0.5))
    v = g.add("v", vmp.Bernoulli(0.5), row) if way == 1 else g.add("v", vmp.Bernoulli([0.5, 0.5]))
    g.constrain("either", (v[..., 0] if way == 2 else v) | on, plates=row if way == 1 else ())
    return g


def _learned(way_in=None):
    g, row, a, _ = graph()
    u = g.variable("u", vmp.families.Categorical(2), row, observed=BITS)
    g.factor("field", vmp.Potential((way_in(g) if way_in else a) * np.array([0.0, 1.0]), u), row)
    return g


@follows("Use vmp.infer with no client", "give it a known value")
def test_a_learned_potential_in_minibatches(way):
    g = _learned()
    if way == 2:
        g.observe("a", 0.5)
    return g if way == 1 else vmp.infer_stochastic(g, over="row", batch_size=3)["b"]


@follows("Give it a known value", "make it a variable of a Potential")
def test_a_learned_field_whose_prior_reads_another_variable(way):
    g, row, a, _ = graph()
    z = g.add("z", vmp.Bernoulli(0.5), row, observed=BITS if way == 1 else None)
    u = g.add("u", vmp.Bernoulli(g.data("p", [0.3, 0.6], g.plate("kind", 2))[z]), row, observed=BITS)
    g.factor("field", vmp.Potential(a * np.array([0.0, 1.0]), u), row)
    if way == 2:
        g.factor("flat", vmp.Potential(np.zeros(2), z), row)
    return g


@follows("Give it the same columns, in any order", ".to_numpy()", "add 'column': vmp.Plate(labels)")
def test_columns_that_were_not_fitted(way):
    table = pd.DataFrame({"x": X, "y": Y})
    new = table.set_axis(["x", "z"], axis=1)
    data = {"x": (new, table[["y", "x"]], new.to_numpy(), new)[way]}
    columns = {"column": vmp.Plate(["x", "z"])} if way == 3 else {}
    g, row, a, _ = graph()
    column = g.plate("column", ["x", "y"])
    g.add("x", vmp.Normal(g.add("mean", vmp.Normal(a, sd=1), column), sd=1), (row, column), observed=table)
    return vmp.infer(g).predict("x", data | columns)


def test_new_columns_are_not_advised_where_the_model_set_priors_for_each():
    fit = vmp.infer(vmp.models.factor_analysis(pd.DataFrame({"x": X, "y": Y, "z": X * Y}), 1))
    for new in (pd.DataFrame({"x": X, "w": Y}), np.c_[X, Y]):
        with pytest.raises(vmp.DataError, match="column") as caught:
            fit.score({"x": new})
        assert "vmp.Plate" not in str(caught.value)


@follows("Give both the same rows in one order", ".to_numpy()")
def test_repeated_row_labels_in_two_orders(way):
    x, y = pd.Series(X, list("uuvvww")), pd.Series(Y, list("wwvvuu"))
    return vmp.models.ard_regression(x.to_frame(), (y, y.sort_index(), y.to_numpy())[way])


@follows("List them as `parents`")
def test_a_table_on_undirected_edges(way):
    network = nx.Graph([("rain", "wet")])
    network.nodes["rain"].update(table=[0.8, 0.2], **{"parents": []} if way else {})
    network.nodes["wet"].update(table=[[0.9, 0.1], [0.2, 0.8]], **{"parents": ["rain"]} if way else {})
    return vmp.from_networkx(network)


@follows("lower the rank")
def test_a_rank_above_the_tables(way):
    return vmp.models.matrix_factorization(list("uuvvww"), list("xyxyxy"), Y, rank=(50_000, 2)[way])


@follows("Add them, and fit again")
def test_a_forecast_of_joined_chains_with_observations(way):
    g = vmp.FactorGraph()
    g.plate("row", 6 + 2 * way)
    levels = g.chain("levels", vmp.Normal(np.zeros((2, 2)), sd=3), lambda x: vmp.Normal(x, sd=1), g["row"])
    fit = vmp.infer(seen(g, levels[..., 0, 0], values=np.r_[Y, [1.0, np.nan] * way]))
    return fit.predict("y") if way else fit.forecast("y", 2, {"y": [1.0, np.nan]})


def _groups():
    g, row, a, _ = graph()
    effect = g.add("effect", vmp.Normal(a, sd=1), g.plate("group", ["u", "v"]))
    return g, row, effect


@follows("Give over= another plate", "score the parts apart")
def test_scoring_elements_that_a_factor_links(way):
    g, row, effect = _groups()
    fit = vmp.infer(seen(g, effect[g.data("i", list("uuuvvv"), row)] - effect[g.data("j", list("vvvuuu"), row)]))
    new = {"group": vmp.Plate(["w", "x"]), "i": ["w", "x"], "j": ["x", "w"], "y": [1.0, -1.0]}
    if way == 2:
        return np.hstack([fit.score(new | {key: new[key][i : i + 1] for key in "ijy"}, over="row") for i in (0, 1)])
    return fit.score(new, over=("group", "row")[way])


@follows("Use the plate form", "fewer rows of data")
def test_unrolling_a_large_graph(way):
    g = vmp.models.local_level(np.sin(np.arange(5 if way == 2 else 100_001)))
    return len(g.to_dot(unroll=way != 1))


@follows("Run vmp.infer first")
def test_a_report_of_a_graph(way):
    g, _, a, _ = graph()
    vmp.viz.report((seen(g, a), vmp.infer(g))[way], "report.html")
    return g


@follows("Store it as a memory map", "feed its chunks to vmp.Stream")
def test_minibatches_of_a_dask_array(way):
    array = pytest.importorskip("dask.array").from_array(Y, chunks=3)
    g, _, a, _ = graph()
    if way == 2:
        first = g.plate("first", 3)
        return vmp.Stream(seen(g, a, first, array.blocks[0]), over="first").update({"y": array.blocks[1]}).posterior()
    if way:
        array.store(array := np.lib.format.open_memmap("y.npy", "w+", float, (6,)))
    return vmp.infer_stochastic(seen(g, a, values=array), over="row", batch_size=3)


@follows("Leave it latent, and observe it through a child")
def test_a_field_with_gaps(way):
    g, row, *_ = graph()
    gaps = np.r_[Y[:2], np.nan, Y[3:]]
    u = g.add("u", vmp.RandomWalk(1, sd=1), row, observed=None if way else gaps)
    return seen(g, u, values=gaps)


@follows("Leave it out of g.factorize", "give it constrain=None")
def test_a_constrained_field_that_is_factorised(way):
    g, row, *_ = graph()
    u = g.add("u", vmp.RandomWalk(1, sd=1, **{"constrain": None} if way == 2 else {}), row)
    if way != 1:
        g.factorize(u)
    return seen(g, u)
