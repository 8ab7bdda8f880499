import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import vmp

from .oracle import NO_YES, SPRINKLER, build, joint, marginals, random_evidence, random_network


@pytest.mark.parametrize("schedule", ["cyclic", "residual"])
@pytest.mark.parametrize("seed", range(3))
def test_marginals_evidence_and_mode_match_the_joint_table(seed, schedule):
    tables = random_network(seed)
    evidence = random_evidence(tables, np.random.default_rng(seed))
    fit, truth = vmp.infer(build(tables, evidence), schedule), joint(tables, evidence)
    assert list(fit) == [name for name, state in evidence.items() if state is None]
    for name in fit:
        assert_allclose(fit[name].probs, marginals(tables, evidence)[name], atol=1e-12)
    assert_allclose([fit.elbo, fit.log_evidence], np.log(truth.sum()), atol=1e-10)
    assert_allclose(joint(tables, evidence | fit.most_probable()).sum(), truth.max())


def test_names_show_in_results_and_survive_a_file(tmp_path):
    fit = vmp.infer(build(SPRINKLER, {"wet": "yes"}))
    fit.save(tmp_path / "fit")
    for one in (fit, vmp.load(tmp_path / "fit")):
        assert one["rain"].states == NO_YES and "'yes'" in repr(one["rain"])
        assert_allclose(one["rain"].to_pandas("probs")["yes"], 0.7079, atol=1e-4)
        assert_allclose(one.summary().to_pandas().loc["sprinkler[yes]", "mean"], 0.4298, atol=1e-4)
        assert one.most_probable() == {"cloudy": "yes", "sprinkler": "no", "rain": "yes"}
        assert [x.name for x in one.graph["p(wet)"].factor.parents] == ["sprinkler", "rain"]
    assert_allclose(fit.sample(4000, "rain", seed=0).mean(), 0.7079, atol=0.03)
    assert "sprinkler" in fit.graph.to_dot()


def test_a_learned_table_is_its_prior_plus_the_counts(tmp_path):
    g = vmp.FactorGraph()
    day = g.plate("day", 5)
    rain = g.add("rain", vmp.Table(vmp.Dirichlet(2), states=NO_YES), day, ["no", "no", "no", "yes", "yes"])
    prior = vmp.Dirichlet([[3, 2, 1], [1, 2, 3]])
    g.add("grass", vmp.Table(prior, rain, states=["dry", "damp", "wet"]), day, ["dry", "dry", "wet", "wet", None])
    vmp.infer(g).save(tmp_path / "fit", data=False)
    for fit in (vmp.infer(g), vmp.load(tmp_path / "fit")):
        assert_allclose(fit["rain_table"].mean, [5 / 9, 4 / 9])
        assert_allclose(fit["grass_table"].to_pandas().loc["yes", ["dry", "wet"]], [1 / 7, 4 / 7])
        assert_allclose(fit.predict("grass", {"rain": ["no"]}).probs, [[5 / 9, 2 / 9, 2 / 9]])


def test_a_table_gates_a_gaussian_and_steps_a_chain():
    g = vmp.FactorGraph()
    time, steps = g.plate("time", 2), np.array([[0.9, 0.1], [0.3, 0.7]])
    z = g.chain("z", vmp.Table([0.6, 0.4], states=NO_YES), lambda before: vmp.Table(steps, before), time)
    g.add("y", vmp.Normal(g.data("mean", [0.0, 2.0], g.plate("k", 2))[z], sd=1), time, [0.5, 1.8])
    first, second = (np.exp(-0.5 * (y - np.array([0, 2])) ** 2) for y in (0.5, 1.8))
    truth = ([0.6, 0.4] * first)[:, None] * steps * second
    assert_allclose(vmp.infer(g)["z"].probs, np.array([truth.sum(1), truth.sum(0)]) / truth.sum())


def test_a_labelled_table_is_matched_by_name():
    g = vmp.FactorGraph()
    rain = g.add("rain", vmp.Table(pd.Series({"no": 0.8, "yes": 0.2})), observed="yes")
    frame = pd.DataFrame([[0.9, 0.1], [0.3, 0.7]], ["yes", "no"], ["wet", "dry"])
    g.add("grass", vmp.Table(frame, rain, states=["dry", "wet"]))
    assert_allclose(vmp.infer(g)["grass"].probs, [0.1, 0.9])


def test_numbers_and_booleans_stand_for_the_states_that_they_spell():
    assert_allclose(vmp.Plate(["2", "1"]).states([1.0, np.nan, 2]), [1, np.nan, 0])
    assert_allclose(vmp.Plate(["TRUE", "FALSE"]).states([False, None, True]), [1, np.nan, 0])


@pytest.mark.parametrize(
    "table, observed, words",
    [
        (lambda x: vmp.Table([[0.5, 0.5], [0.5, 0.6]], x), None, "'new'.*for rain=yes"),
        (lambda x: vmp.Table([0.5, 0.5], x), None, r"needs \(2, 2\).*'rain'"),
        (lambda x: vmp.Table([0.5, 0.5], states=list("abc")), None, r"needs \(3,\)"),
        (lambda x: vmp.Table([0.5, 0.5], NO_YES), None, "states="),
        (lambda x: vmp.Table([0.5, 0.5], states=["a", "a"]), None, "repeats"),
        (lambda x: vmp.Table([0.5, 0.5], states=NO_YES), 1, r"'new'.*\['no', 'yes'\]"),
        (lambda x: vmp.Table(vmp.Dirichlet(1), x, states=NO_YES), "maybe", r"'new'.*'maybe'.*\['no', 'yes'\]"),
    ],
)
def test_a_fault_is_named_and_leaves_the_graph_as_it_was(table, observed, words):
    g = build(SPRINKLER)
    before = dict(g.nodes), g.variables
    with pytest.raises((vmp.ModelError, vmp.DataError), match=words):
        g.add("new", table(g["rain"]), observed=observed)
    assert (g.nodes, g.variables) == before


def test_names_serve_as_starts_and_as_values():
    g = build(SPRINKLER, {"wet": "yes"})
    g.define("both", g["rain"] * g["cloudy"])
    fit = vmp.infer(g)
    assert "both" in fit and "both" not in fit.most_probable()
    assert_allclose(np.exp(fit["rain"].log_density(["yes", "no"])), [0.7079, 0.2921], atol=1e-4)
    assert vmp.Engine(g, init={"rain": "no"}, q="mean-field").posterior()["rain"].probs[0] == 1
