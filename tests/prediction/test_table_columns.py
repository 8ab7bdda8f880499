"""A new table is read by position, so one whose columns have moved is refused."""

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
def test_moved_columns_are_refused_also_after_loading(build, given, wanted, tmp_path):
    fit = vmp.infer(build())
    fit.save(tmp_path / "fit.vmp")
    for one in (fit, vmp.load(tmp_path / "fit.vmp")):
        by_name, by_position = (one.predict(wanted, {given: rows}).mean for rows in (X[:4], X[:4].to_numpy()))
        np.testing.assert_allclose(by_name, by_position)
        with pytest.raises(vmp.DataError, match="order"):
            one.predict(wanted, {given: X[:4][["dose", "age", "weight"]]})


def test_a_stream_checks_every_batch():
    stream = vmp.Stream(vmp.models.gaussian_mixture(X, 2), over="point")
    stream.update({"x": X})
    with pytest.raises(vmp.DataError, match="order"):
        stream.update({"x": X.iloc[:, ::-1]})
