"""Remedies for a question that a fit cannot answer as it was asked, and for files and streams."""

import gzip
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd

import vmp

from .following import BITS, X, Y, copies, follows, graph, seen, walk


def line():
    g, row, a, b = graph()
    return seen(g, a + b * g.data("x", X, row))


@follows("Use .sample()")
def test_the_density_of_an_expression(way):
    ratio = (fit := vmp.infer(line()))[fit.graph["a"] / fit.graph["b"]]
    return ratio.sample(5) if way else ratio.log_density(0.0)


@follows("Take it from this one: fit.graph[name]")
def test_an_expression_of_another_graph(way):
    fit = vmp.infer(line())
    return fit.sample(5, 2 * (line(), fit.graph)[way]["a"])


@follows("Use .mean, .sd, .interval() or .sample()")
def test_scipys_form_of_gaps(way):
    g, row, a, _ = graph()
    x = vmp.infer(seen(g, g.add("x", vmp.Normal(a, sd=1), row, observed=np.r_[np.nan, X[1:]])))["x"]
    return np.r_[x.mean, x.sd, np.ravel(x.interval()), x.sample(1)[0]] if way else x.to_scipy()


@follows("Give its new elements as vmp.Plate(size_or_labels)")
def test_a_plate_as_a_number(way):
    return vmp.infer(line()).predict("y", {"row": vmp.Plate(2) if way else 2, "x": [0.0, 1.0]})


@follows("To fix it, fit with it observed")
def test_new_data_for_a_fitted_variable(way):
    g = line()
    if way:
        g.observe("a", 1.0)
    return vmp.infer(g).predict("y", {"x": [0.0, 1.0]} | ({} if way else {"a": 1.0}))


@follows("use fit.predict")
def test_a_forecast_of_rows(way):
    fit = vmp.infer(line())
    return fit.predict("y", {"x": [0.0, 1.0]}) if way else fit.forecast("y", 2)


@follows("Add the future to the data, and fit")
def test_a_forecast_with_observations_from_a_gap(way):
    g = vmp.FactorGraph()
    g.plate("row", 6 + 2 * way)
    walk(g, observed=np.r_[Y[:5], np.nan, [np.nan, 1.0] * way])
    return vmp.infer(g)["level"] if way else vmp.infer(g).forecast("level", 2, {"level": [np.nan, 1.0]})


@follows("Fit the model, and sample from q")
def test_prior_draws_under_a_constraint(way):
    g, _, a, _ = graph()
    g.constrain("over", a > 1)
    return vmp.infer(g).sample(5, "a") if way else vmp.sample_prior(g, 5, "a")


@follows("Ask about the fitted labels and the new ones in separate calls")
def test_fitted_and_unseen_labels_of_a_discrete_variable(way):
    g, row, a, _ = graph()
    kind = g.add("kind", vmp.Bernoulli(0.5), g.plate("group", ["u", "v"]))
    fit = vmp.infer(seen(g, a * kind[g.data("who", list("uuuvvv"), row)]))
    asked = [["u"], ["w"]] if way else [["u", "w"]]
    return np.hstack([fit.predict("y", {"group": vmp.Plate(labels), "who": labels}).mean for labels in asked])


@follows("Give all of those, with NaN where missing", "add 'column': vmp.Plate(size)")
def test_fewer_columns_with_no_names(way):
    g, row, *_ = graph()
    fit = vmp.infer(seen(g, g.add("v", vmp.Normal(0, sd=1), c := g.plate("column", 3)), (row, c), np.c_[X, Y, Y]))
    new = {"y": [[1.0, 2.0, np.nan] if way == 1 else [1.0, 2.0]]}
    return fit.predict("y", new | ({"column": vmp.Plate(2)} if way == 2 else {}))


@follows("Fit both to the same values")
def test_comparing_fits_of_other_data(way):
    g, _, a, _ = graph()
    return np.array(
        vmp.compare({"line": vmp.infer(line()), "flat": vmp.infer(seen(g, a, values=(X, Y)[way]))}).difference
    )


@follows("repeat the plate's elements")
def test_importance_sampling_of_counted_elements(way):
    g, row, a, _ = graph(**copies(way))
    return vmp.infer(seen(g, g.add("v", vmp.Normal(a, sd=1), row))).psis().log_evidence


@follows("Name a factor that holds data")
def test_leaving_out_with_nothing_observed(way):
    g, _, a, _ = graph()
    g.factor("near", vmp.BlackBox(lambda a: -((a - 1) ** 2) / 2, a))
    return vmp.infer(g).loo(*[["near"]] * way).elpd


@follows("Name the variables that do")
def test_leaving_out_a_plate_that_some_lack(way):
    g = line()
    g.add("more", vmp.Normal(g["a"], sd=1), observed=1.0)
    return vmp.infer(g).loo(*[["y"]] * way, over="row").elpd


@follows("Give them as new data", "fit.save(path, data=['x'])", "build the graph and call vmp.infer(g, init=fit)")
def test_values_that_were_left_out(way):
    vmp.infer(line()).save("fit.vmp", data=["x"] * (way == 2))
    fit = vmp.load("fit.vmp")
    return vmp.infer(line(), init=fit) if way == 3 else fit.predict("y", {"x": X} if way == 1 else None)


@follows("Supply them: vmp.load(path, custom=")
def test_code_that_a_file_lacks(way):
    def tails(value):
        return -(value**4)

    g = line()
    g.factor("box", vmp.BlackBox(tails, g["a"]))
    vmp.infer(g).save("fit.vmp")
    return vmp.load("fit.vmp", custom={"tails": tails} if way else ())


@follows("Read it with vmp.load")
def test_a_fit_as_a_stream(way):
    vmp.infer(line()).save("fit.vmp")
    return (vmp.Stream.load, vmp.load)[way]("fit.vmp")


@follows("Give it; NaN marks an observation as missing")
def test_a_batch_with_no_observations(way):
    return vmp.Stream(line(), over="row").update({"x": X} | ({"y": Y * np.nan} if way else {})).posterior()


@follows("Give the new labels as {'group': vmp.Plate(labels)}, with their g.data")
def test_a_new_label_whose_data_is_unknown(way):
    g, row, a, _ = graph()
    group = g.plate("group", ["u", "v"])
    effect = g.add("effect", vmp.Normal(a * g.data("size", [1.0, 2.0], group), sd=1), group)
    stream = vmp.Stream(seen(g, effect[g.data("who", list("uuuvvv"), row)]), over="row")
    more = {"group": vmp.Plate(["w"]), "size": [3.0]} if way else {}
    return stream.update({"who": ["u", "w"], "y": [1.0, 2.0]} | more).posterior()


BIF = "network n {}\nvariable é { type discrete [ 2 ] { no, yes }; }\nprobability ( é ) { table 0.8, 0.2; }\n"


@follows("Save it as UTF-8", "if it is gzipped, end its name in .gz")
def test_a_network_file_that_is_not_text(way):
    path = Path("net.bif" + ".gz" * (way == 2))
    path.write_bytes(BIF.encode() if way == 1 else gzip.compress(BIF.encode()))
    return vmp.read_bif(path)


@follows("Drop them")
def test_cases_with_another_column(way):
    Path("net.bif").write_text(BIF, encoding="utf-8")
    return vmp.read_bif("net.bif", pd.DataFrame({"é": ["no", None], "id": [1, 2]}).iloc[:, : 2 - way])


@follows("For a single case, use g.observe")
def test_one_case_as_a_table(way):
    Path("net.bif").write_text(BIF, encoding="utf-8")
    if not way:
        return vmp.read_bif("net.bif", {"é": "no"})
    (g := vmp.read_bif("net.bif")).observe("é", "no")
    return g


@follows("Export with to_networkx(plain=True)")
def test_a_network_that_was_written_as_text(way):
    network = line().to_networkx(plain=bool(way))
    network.graph |= {key: str(value) for key, value in network.graph.items()}
    return vmp.from_networkx(nx.parse_graphml("\n".join(nx.generate_graphml(network))) if way else network)


@follows("Give them as its attribute `values`")
def test_an_observed_node_with_no_values(way):
    network = line().to_networkx()
    network.nodes["a"].update(observed=True, **{"values": 1.0} if way else {})
    return vmp.from_networkx(network)


@follows("Make the plate from the labels that you use")
def test_a_label_that_the_plate_lacks(way):
    g, row, *_ = graph()
    effect = g.add("effect", vmp.Normal(0, sd=1), g.plate("group", list("uvw"[: 2 + way])))
    return seen(g, effect[g.data("who", list("uuvvww"), row)])


@follows("Correct the names", "give its number of states, as in states={'cause': 2}")
def test_a_node_with_no_column(way):
    table = pd.DataFrame({"effect": BITS, "cause" if way == 1 else "Cause": Y > 1})
    return vmp.models.bayesian_network(
        nx.DiGraph([("cause", "effect")]), table, states={"cause": 2} if way == 2 else None
    )


@follows("Use a networkx.DiGraph")
def test_an_asymmetric_coupling(way):
    return vmp.models.markov_random_field((nx.Graph, nx.DiGraph)[way]([(0, 1)]), np.zeros((2, 2)), np.tri(2))


@follows("Use networkx.Graph(...)")
def test_a_matrix_as_a_network(way):
    ring = nx.to_numpy_array(nx.cycle_graph(6))
    return vmp.models.stochastic_block_model(nx.Graph(ring) if way else ring, 2)


@follows("reshape it to (rows, 1)")
def test_one_column_as_a_vector(way):
    return vmp.models.pca(Y[:, None] if way else Y, 1)


@follows("bin them", "give them as text")
def test_real_numbers_as_answers(way):
    values = np.random.default_rng(0).normal(size=(600, 2))
    return vmp.infer(vmp.models.latent_class((values, values > 0, values.astype(str))[way]), restarts=1)


@follows("Drop one")
def test_priors_on_an_sd_and_its_precision(way):
    priors = {"noise_sd": vmp.HalfNormal(1.0)} | ({} if way else {"noise": vmp.Gamma(1, rate=1)})
    return vmp.models.local_level(Y, priors=priors)


@follows('Use "poisson"', '"negative_binomial"', "linear_mixed_model(X, y, {})")
def test_ties_under_students_t(way):
    x, y = np.linspace(0, 1, 40), np.r_[np.zeros(34), np.arange(1, 7)]
    if way == 3:
        return vmp.models.linear_mixed_model(x, y, {})
    return vmp.models.glm(x, np.random.default_rng(0).permutation(y), ("student", "poisson", "negative_binomial")[way])


GAMES = ["u", "v", "w"], ["v", "w", "u"]


@follows("Pass time=", "leave it out")
def test_drift_with_no_time(way):
    return vmp.models.skill_rating(*GAMES, [1, 0, -1], [1, 2, 3] if way == 1 else None, drift=None if way == 2 else 1.0)


@follows("pandas.to_datetime")
def test_dates_as_text(way):
    dates = ["2 May 2020", "3 May 2020", "9 May 2020"]
    return vmp.models.skill_rating(*GAMES, [1, 0, -1], pd.to_datetime(dates) if way else dates)


@follows("pass the sign of their difference")
def test_scores_as_outcomes(way):
    return vmp.models.skill_rating(*GAMES, np.sign([3, 0, -2]) if way else [3, 0, -2])


@follows("Lay them end to end", "fill with NaN")
def test_rows_of_unequal_lengths(way):
    rows = [[1.0, 2.0, 3.0], [2.0, 1.0, *[np.nan] * (way == 2)]]
    return vmp.models.local_level(np.hstack(rows), lengths=[3, 2]) if way == 1 else vmp.models.gaussian_mixture(rows, 1)
