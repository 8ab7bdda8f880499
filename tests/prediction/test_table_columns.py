"""A table's column names label the results. A new table is matched to them."""

import numpy as np
import pandas as pd
import pytest

import vmp

X = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=["age", "dose", "weight"])
Y = X @ [1.0, -2.0, 0.5] + np.random.default_rng(1).normal(size=30)
MODELS = {
    "regression": (lambda: vmp.models.ard_regression(X, Y), "X", "y"),
    "mixed": (lambda: vmp.models.linear_mixed_model(X, Y, {}), "X", "y"),
    "mixture": (lambda: vmp.models.gaussian_mixture(X, 2), "x", "z"),
    "pca": (lambda: vmp.models.pca(X, 1), "x", "scores"),
}


@pytest.mark.parametrize("build, given, wanted", MODELS.values(), ids=MODELS)
def test_moved_columns_are_matched_also_after_loading(build, given, wanted, tmp_path):
    fit = vmp.infer(build())
    fit.save(tmp_path / "fit.vmp")
    for one in (fit, vmp.load(tmp_path / "fit.vmp")):
        by_name, by_position = (one.predict(wanted, {given: rows}).mean for rows in (X[:4], X[:4].to_numpy()))
        np.testing.assert_allclose(by_name, by_position)
        np.testing.assert_allclose(one.predict(wanted, {given: X[:4][["dose", "age", "weight"]]}).mean, by_name)


def test_a_stream_checks_every_batch():
    plain, moved = (vmp.Stream(vmp.models.gaussian_mixture(X, 2), over="point") for _ in range(2))
    assert moved.update({"x": X.iloc[:, ::-1]}).posterior().elbo == plain.update({"x": X}).posterior().elbo
    with pytest.raises(vmp.DataError, match="'mass'"):
        moved.update({"x": X.rename(columns={"weight": "mass"})})


@pytest.mark.parametrize(
    "build, name, row",
    [
        (lambda: vmp.models.glm(X, Y > 0), "weights", "weights[dose]"),
        (lambda: vmp.models.ard_regression(X, Y), "relevance", "relevance[dose]"),
        (lambda: vmp.models.softmax_regression(X, np.arange(30) % 3), "weights", "weights[dose, 1]"),
        (lambda: vmp.models.gaussian_mixture(X, 2), "precision", "precision[1, age, dose]"),
        (lambda: vmp.models.hmm(X, 2, emission="diagonal"), "mean", "mean[1, dose]"),
        (lambda: vmp.models.hmm(X.abs().round(), 2, emission="poisson"), "rate", "rate[1, dose]"),
        (lambda: vmp.models.lda(X.abs().round(), 2), "topics", "topics[1, dose]"),
    ],
)
def test_column_names_label_the_coordinates(build, name, row, tmp_path):
    vmp.infer(build(), restarts=1).save(tmp_path / "fit.vmp")
    fit = vmp.load(tmp_path / "fit.vmp")
    rows, frame = fit.summary(name, correct=False).to_pandas(), fit[name].to_pandas()
    assert list(frame.columns.get_level_values(0).unique()) == list(X.columns)
    key = {"weights[dose, 1]": ("dose", 1), "precision[1, age, dose]": ("age", "dose")}.get(row, "dose")
    assert rows.loc[row, "mean"] == frame[key].iloc[-1]


def test_predictions_keep_the_column_names():
    fit = vmp.infer(vmp.models.hmm(X, 2), restarts=1)
    for prediction in (fit.predict("x"), fit.predict("x", {"time": vmp.Plate(2)}), fit.forecast("x", 2)):
        assert list(prediction.to_pandas("sd").columns) == list(X.columns)


def test_groups_and_slopes_may_be_tables():
    groups = pd.DataFrame({"site": np.arange(30) % 5})
    slopes = pd.DataFrame({"site": X["dose"]})
    given, plain = (vmp.models.linear_mixed_model(X, Y, *x) for x in ((groups, slopes), (dict(groups), dict(slopes))))
    assert vmp.infer(given).elbo == pytest.approx(vmp.infer(plain).elbo)
    assert "site_effect" in vmp.models.glm(X, Y > 0, groups=groups)


def test_a_gap_in_the_covariates_has_a_remedy_that_the_caller_can_follow():
    gappy = X.mask(X.iloc[4, 1] == X)
    for build in (vmp.models.glm, vmp.models.softmax_regression, lambda *x: vmp.models.linear_mixed_model(*x, {})):
        with pytest.raises(vmp.DataError, match=r"'X'.*\(4, 1\) is missing. Drop or fill"):
            build(gappy, Y > 0)
