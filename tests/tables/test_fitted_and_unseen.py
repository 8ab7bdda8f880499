"""New data that mixes fitted labels with unseen ones: each gets the answer that it gets alone."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import vmp
from vmp import models

rng = np.random.default_rng(0)
WHO, X = np.repeat(list("ABCDEFGH"), 6), rng.normal(size=48)
EFFECTS = np.repeat(2 * rng.normal(size=8), 6)
Y = 10 + X + EFFECTS + 0.5 * rng.normal(size=48)
BOTH = {"who_levels": vmp.Plate(["new", "C"]), "who": ["C", "new"], "X": [0.5, 0.5]}


@pytest.fixture(scope="module", params=["auto", "mean-field"])
def fit(request):
    return vmp.infer(models.linear_mixed_model(X, Y, {"who": WHO}), q=request.param)


def test_the_remedy_for_an_unseen_group_keeps_the_fitted_ones(fit):
    with pytest.raises(vmp.DataError, match="add 'who_levels': vmp.Plate"):
        fit.predict("y", {"who": ["C", "new"], "X": [0.5, 0.5]})
    both = fit.predict("y", BOTH)
    alone = [fit.predict("y", {"who": ["C"], "X": [0.5]})]
    alone.append(fit.predict("y", {"who_levels": vmp.Plate(["new"]), "who": ["new"], "X": [0.5]}))
    assert_allclose(both.mean, [x.mean[0] for x in alone], atol=0.02)
    assert_allclose(both.sd, [x.sd[0] for x in alone], rtol=0.04)
    assert_allclose(both.sample(4000, seed=0).std(0), both.sd, rtol=0.1)


def test_the_effects_themselves(fit):
    effects, fitted = fit.predict("who_effect", {"who_levels": vmp.Plate(["new", "A"])}), fit["who_effect"]
    assert_allclose([effects.mean[1], effects.sd[1]], [fitted.mean[0], fitted.sd[0]], rtol=0.05)
    assert abs(effects.mean[0]) < 0.05 and effects.sd[0] > effects.sd[1]
    assert effects.log_density([0.0, 1.0])[1] == pytest.approx(fitted.log_density([1.0])[0], rel=0.05)
    assert_allclose(effects.sample(4000, seed=0).mean(0), effects.mean, atol=0.2)
    some = fit.predict("who_effect", {"who_levels": vmp.Plate(["H", "B"])})
    assert_allclose(some.to_pandas(), fitted.to_pandas()[["H", "B"]], atol=1e-3)


def test_observations_teach_only_the_unseen_group(fit):
    data = {"who_levels": vmp.Plate(["C", "new"]), "who": ["C", "new"] * 2, "X": [0.0] * 4}
    both = fit.predict("y", data | {"y": [30.0, 14.0, np.nan, np.nan]}).mean
    alone = {"who_levels": vmp.Plate(["new"]), "who": ["new"] * 2, "X": [0.0] * 2, "y": [14.0, np.nan]}
    assert both[2] == pytest.approx(fit.predict("y", {"who": ["C"], "X": [0.0]}).mean[0], abs=0.02)
    assert both[3] == pytest.approx(fit.predict("y", alone).mean[1], abs=0.02)


def test_scores(fit):
    typical = fit.predict("y", BOTH).mean[0]
    scores = fit.score(BOTH | {"y": [typical, 11.0]}, over="row")
    assert scores[0] == pytest.approx(fit.score({"who": ["C"], "X": [0.5], "y": [typical]})[0], abs=0.05)
    by_group = fit.score(BOTH | {"y": [typical, 11.0]}, over="who_levels")
    assert by_group[1] == pytest.approx(scores[0], abs=0.3) and by_group[1] <= scores[0] + 0.05


def test_crossed_plates_that_each_gain_a_label():
    user, item = np.indices((8, 6)).reshape(2, -1)
    fit = vmp.infer(models.matrix_factorization(user, item, Y, 1))
    plates = {"users": vmp.Plate([2, 99]), "items": vmp.Plate([77, 3])}
    both = fit.predict("rating", plates | {"user": [2, 2, 99], "item": [3, 77, 3]}).mean
    assert both[0] == pytest.approx(fit.predict("rating", {"user": [2], "item": [3]}).mean[0], abs=0.02)
    assert both[1] == pytest.approx(fit["mean"].mean + fit["user_bias"].mean[2], abs=0.05)
    assert both[2] == pytest.approx(fit["mean"].mean + fit["item_bias"].mean[3], abs=0.05)


@pytest.mark.parametrize("learned", [False, True])
def test_a_conjugate_rate(learned):
    g = vmp.FactorGraph()
    row, ward = g.plate("row", 3), g.plate("ward", ["a", "b"])
    inverse = g.add("inverse", vmp.Gamma(400, rate=800)) if learned else 0.5
    rate = g.add("rate", vmp.Gamma(2, rate=inverse), ward)
    g.add("falls", vmp.Poisson(rate[g.data("where", list("aab"), row)]), row, observed=[9, 12, 1])
    fit, data = vmp.infer(g), {"ward": vmp.Plate(["z", "a"]), "where": ["a", "z"]}
    assert_allclose(fit.predict("falls", data).mean, [23 / 2.5, 4], rtol=0.02)
    assert_allclose(fit.predict("rate", data | {"falls": [np.nan, 7]}).mean, [9 / 1.5, 23 / 2.5], rtol=0.02)


def test_a_new_rater_beside_fitted_ones():
    item, rater = np.indices((30, 3)).reshape(2, -1)
    fit = vmp.infer(models.dawid_skene(item, rater, np.where(rater == 2, 1 - item % 2, item % 2)))
    data = {"items": vmp.Plate(["x", "y"]), "raters": vmp.Plate([2, 9]), "item": ["x", "y"], "rater": [2, 9]}
    assert fit.predict("truth", data | {"label": [0, 0]}).probs.argmax(1).tolist() == [1, 0]  # 2 always lies
    with pytest.raises(vmp.DataError, match="separate calls"):
        fit.predict("label", {"items": vmp.Plate([0, "x"]), "item": [0, "x"], "rater": [0, 0]})
    assert fit.predict("label", {"items": vmp.Plate([1]), "item": [1], "rater": [0]}).probs[0, 1] > 0.8


def test_new_columns_beside_fitted_ones():
    logits = 2 * rng.normal(size=(200, 1)) + [-2, 0, 2]
    answers = pd.DataFrame(1.0 * (rng.logistic(size=logits.shape) < logits), columns=list("abc"))
    fit, new = vmp.infer(models.irt(answers)), pd.DataFrame({"z": [np.nan, np.nan], "a": [0.0, 1.0]})
    with pytest.raises(vmp.DataError, match="add 'item': vmp.Plate"):
        fit.predict("ability", {"answer": new})
    alone = fit.predict("ability", {"answer": new[["a"]]}).mean
    assert_allclose(fit.predict("ability", {"answer": new, "item": vmp.Plate(["a", "z"])}).mean, alone, atol=0.02)
    with pytest.raises(vmp.DataError, match="nothing says which"):
        fit.predict("ability", {"answer": np.ones((2, 2))})
    assert fit.predict("ability", {"answer": np.ones((2, 2)), "item": vmp.Plate(2)}).mean.shape == (2,)
