import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import vmp
from vmp.kernels.junction_tree import evidence as kernels

from .oracle import NO_YES, SPRINKLER, build, joint, marginals, random_evidence, random_network


def test_any_new_evidence_compiles_nothing_and_changes_no_earlier_fit(compilations):
    tables, rng, fits = random_network(4), np.random.default_rng(0), []
    g = build(tables)
    vmp.infer(g)
    compilations.clear()
    for _ in range(8):
        evidence = random_evidence(tables, rng)
        for name, state in evidence.items():
            g.observe(name, state)
        fits.append((evidence, vmp.infer(g)))
    for evidence, fit in fits:
        assert list(fit) == [name for name, state in evidence.items() if state is None]
        for name in fit:
            assert_allclose(fit[name].probs, marginals(tables, evidence)[name], atol=1e-12)
        assert_allclose(fit.log_evidence, np.log(joint(tables, evidence).sum()), atol=1e-12)
    assert not compilations


def test_an_edit_of_the_structure_is_seen():
    g = build(SPRINKLER)
    vmp.infer(g)
    g.replace("rain", vmp.Table([0.1, 0.9]))
    assert_allclose(vmp.infer(g)["rain"].probs, [0.1, 0.9])
    g.factor("dry", vmp.Potential([0, -np.inf], g["rain"]))
    assert_allclose(vmp.infer(g)["rain"].probs, [1, 0])
    g.remove("dry")
    assert_allclose(vmp.infer(g)["rain"].probs, [0.1, 0.9])


@pytest.mark.parametrize("route", ["together", "case by case", "reordered", "engine"])
def test_each_case_has_its_own_evidence(route, monkeypatch):
    if route in ("case by case", "reordered"):
        for name, cost in {"_SETUP": -1e9, "_REORDER": 0 if route == "reordered" else 1e9}.items():
            monkeypatch.setattr(kernels, name, cost)
    tables, rng = random_network(1, 8), np.random.default_rng(0)
    rows = [random_evidence(tables, rng, share) for share in np.linspace(0, 1, 11)]
    g = build(tables, pd.DataFrame(rows).to_dict("series"), cases=11)
    fit = vmp.infer(g, "random" if route == "engine" else "cyclic")
    best = fit.most_probable()
    for case, evidence in enumerate(rows):
        for name, truth in marginals(tables, evidence).items():
            assert_allclose(fit[name].probs[case], truth, atol=1e-10)
        states = {name: own[case] for name, own in best.items()}
        assert route == "engine" or np.isclose(joint(tables, states).sum(), joint(tables, evidence).max())
    assert_allclose(fit.elbo, sum(np.log(joint(tables, evidence).sum()) for evidence in rows))


def test_a_fit_of_cases_does_all_that_others_do(tmp_path):
    g = build(SPRINKLER, {"wet": ["yes", None, "no"], "rain": [None, "yes", None]}, cases=["Mon", "Tue", "Wed"])
    fit = vmp.infer(g)
    fit.save(tmp_path / "fit")
    assert "junction tree" in str(fit.approximation) and fit.converged
    for other in (vmp.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit)), vmp.infer(g, init=fit)):
        assert_allclose(other.elbo, fit.elbo)
        for name in SPRINKLER:
            assert_allclose(other[name].probs, fit[name].probs, atol=1e-12)
    draws = fit.sample(4000, seed=0)
    assert_allclose(draws["wet"].mean(0), fit["wet"].probs[:, 1], atol=0.03)
    assert (draws["rain"] + draws["sprinkler"])[:, 0].min() == 1
    assert_allclose(fit["rain"].sample(4000, 0).mean(0), fit["rain"].probs[:, 1], atol=0.03)
    assert_allclose(fit.predict("cloudy", {"wet": ["yes"]}).probs[0], fit["cloudy"].probs[0])
    assert_allclose(fit.summary("wet").to_pandas().loc["wet[Tue, yes]", "mean"], fit["wet"].probs[1, 1])


def test_counts_weigh_the_cases():
    g = vmp.FactorGraph()
    g.add("a", vmp.Table([0.2, 0.8], states=NO_YES), g.plate("case", 3, counts=[2, 3, 4]), ["no", "yes", None])
    assert_allclose(vmp.infer(g).elbo, np.log(0.2**2 * 0.8**3))


def test_impossible_evidence_is_named():
    evidence = {"cloudy": ["no", "no"], "sprinkler": ["no", "no"], "rain": [None, "no"], "wet": ["yes", "yes"]}
    with pytest.raises(vmp.DataError, match="case Tue.* out 'sprinkler' = 'no' with 'rain' = 'no' with 'wet' = 'yes'"):
        vmp.infer(build(SPRINKLER, evidence, cases=["Mon", "Tue"]))
