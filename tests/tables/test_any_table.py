"""Whatever is done to a table's rows and columns, each ready-made model gives the same answer or a DataError.

A pure reordering must give the answer. The reference is always the same model on bare arrays.
"""

from typing import NamedTuple

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import vmp
from vmp import models

pytestmark = pytest.mark.filterwarnings("ignore::vmp.ConvergenceWarning")

N, NEW = 24, 5
_rng = np.random.default_rng(0)
IDS, DAYS = pd.Index([f"id{7 * i % N}" for i in range(N)]), pd.date_range("2021-03-01", periods=N)
REAL = pd.DataFrame(_rng.normal(size=(N, 3)) + [0, 4, -2] * (np.arange(N) % 2)[:, None], IDS, ["b", "c", "a"])
COUNTS = pd.DataFrame(_rng.poisson([1, 3, 6], (N, 3)), IDS, REAL.columns)
Y = REAL @ [1.0, -2.0, 0.5] + _rng.normal(size=N)
WHO, WHAT = (pd.Series(np.arange(N) // step % 4, IDS) for step in (1, 4))
SERIES = REAL.set_axis(DAYS)
NETWORK = nx.path_graph(IDS)


def _xarray(x):
    return xr.DataArray(x.to_numpy(), [(dim, axis) for dim, axis in zip(("case", "field"), x.axes)])


# Those with no index take their rows by position.
LIBRARIES = {
    "pandas": lambda x: x,
    "xarray": _xarray,
    "dataset": lambda x: x.to_xarray(),
    "polars": lambda x: pl.from_pandas(x),
    "lazy": lambda x: pl.from_pandas(x).lazy() if x.ndim == 2 else pl.from_pandas(x),
    "arrow": lambda x: pa.Table.from_pandas(x, preserve_index=False) if x.ndim == 2 else pa.array(x),
}
INDEXED = "pandas", "xarray", "dataset"


class Case(NamedTuple):
    build: object
    arguments: dict  # by the names that new data has
    target: str
    asked: tuple  # the names that a question gives
    ask: object = dict


CASES = {
    "ard_regression": Case(models.ard_regression, {"X": REAL, "y": Y}, "y", ("X",)),
    "glm": Case(
        lambda X, y, e, who: models.glm(X, y, "poisson", exposure=e, groups={"who": who}),
        {"X": REAL, "y": COUNTS["a"], "exposure": COUNTS["c"] + 1.0, "who": WHO},
        "y",
        ("X", "exposure", "who"),
    ),
    "linear_mixed_model": Case(
        lambda X, y, who, slope: models.linear_mixed_model(X, y, {"who": who}, {"who": slope}),
        {"X": REAL, "y": Y, "who": WHO, "who_covariates": REAL["a"]},
        "y",
        ("X", "who", "who_covariates"),
    ),
    "softmax_regression": Case(models.softmax_regression, {"X": REAL, "y": WHO % 3}, "y", ("X",)),
    "gaussian_mixture": Case(lambda x: models.gaussian_mixture(x, 2), {"x": REAL}, "z", ("x",)),
    "dirichlet_process_mixture": Case(lambda x: models.dirichlet_process_mixture(x, 2), {"x": REAL}, "z", ("x",)),
    "latent_class": Case(models.latent_class, {"answer": (COUNTS > 2).map(str)}, "z", ("answer",)),
    "irt": Case(models.irt, {"answer": (COUNTS > 2) * 1.0}, "ability", ("answer",)),
    "pca": Case(lambda x: models.pca(x, 1), {"x": REAL}, "scores", ("x",)),
    "factor_analysis": Case(lambda x: models.factor_analysis(x, 1), {"x": REAL}, "scores", ("x",)),
    "poisson_factorization": Case(
        lambda x: models.poisson_factorization(x, 1), {"count": COUNTS}, "scores", ("count",)
    ),
    "lda": Case(lambda x: models.lda(x, 2), {"x": COUNTS}, "proportions", ("x",), lambda d: models.lda_data(d["x"])),
    "matrix_factorization": Case(
        lambda *x: models.matrix_factorization(*x, 1),
        {"user": WHO, "item": WHAT, "rating": Y},
        "rating",
        ("user", "item"),
    ),
    "dawid_skene": Case(models.dawid_skene, {"item": WHAT, "rater": WHO, "label": Y > -4}, "label", ("item", "rater")),
    "markov_random_field": Case(lambda x: models.markov_random_field(NETWORK, x), {"field": REAL}, "state", ()),
    "hmm": Case(lambda x: models.hmm(x, 2), {"x": SERIES}, "state", ("x",)),
    "local_level": Case(models.local_level, {"y": SERIES["a"]}, "level", ("y",)),
    "linear_dynamical_system": Case(lambda y: models.linear_dynamical_system(y, 1), {"y": SERIES}, "state", ("y",)),
    "switching_linear_dynamical_system": Case(
        lambda y: models.switching_linear_dynamical_system(y, 2, 1), {"y": SERIES}, "state", ("y",)
    ),
}


def column_changes(x, rng):
    if x.ndim == 2:
        yield "reordered", x.iloc[:, np.roll(range(3), rng.integers(1, 3))]
        yield "renamed", x.rename(columns={rng.choice(x.columns): "other"})
        yield "dropped", x.drop(columns=rng.choice(x.columns))
        yield "added", x.assign(other=x.iloc[:, 0]).iloc[:, rng.permutation(4)]


def row_changes(x, rng):
    other, some = x.index[-1] + pd.Timedelta(days=9) if x.index.dtype.kind == "M" else "other", x.index[2]
    yield "reordered", x.iloc[np.roll(range(len(x)), rng.integers(1, len(x)))]
    yield "renamed", x.rename(index={some: other})
    yield "dropped", x.drop(index=some)
    yield "added", pd.concat([x, x.iloc[:1].set_axis([other])])


def held(graph):
    """Each array of a graph."""
    arrays = {name: getattr(x, "values", getattr(x, "observed", None)) for name, x in graph.nodes.items()}
    return {name: x for name, x in arrays.items() if x is not None and name != "document"}


def assert_same_model(graph, expected, rows=slice(None)):
    found = held(graph)
    assert list(found) == list(expected)
    for name, values in expected.items():
        values = values[rows] if np.shape(values)[:1] == (N,) else values
        (assert_allclose if values.dtype.kind == "f" else assert_array_equal)(found[name], values, err_msg=name)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", CASES)
def test_building(name, library):
    case, convert, rng = CASES[name], LIBRARIES[library], np.random.default_rng(1)
    expected = held(case.build(*(x.to_numpy() for x in case.arguments.values())))
    tables = {key: convert(x) for key, x in case.arguments.items()}
    assert_same_model(case.build(*tables.values()), expected)
    matched = len(tables) > 1 or name == "markov_random_field"
    timed = next(iter(case.arguments.values())).index is SERIES.index
    for position, (key, x) in enumerate(case.arguments.items() if library in INDEXED and (matched or timed) else ()):
        for change, changed in row_changes(x, rng):
            arguments = (tables | {key: convert(changed)}).values()
            if change == "reordered" and matched:
                rows = IDS.get_indexer(changed.index) if position == 0 and len(tables) > 1 else slice(None)
                assert_same_model(case.build(*arguments), expected, rows)
            else:
                with pytest.raises(vmp.DataError):
                    case.build(*arguments)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.asked])
def test_new_data(name):
    case, rng = CASES[name], np.random.default_rng(2)
    fit = vmp.infer(case.build(*case.arguments.values()), restarts=1, max_sweeps=8)
    new = {key: case.arguments[key].iloc[3 : 3 + NEW] for key in case.asked}
    first, known = new[case.asked[0]], {}

    def answer(data):
        return fit.predict(case.target, case.ask(data), draws=20)

    def expected(data):
        arrays = {key: x.to_numpy() for key, x in data.items()}
        return known.get(key := repr(arrays)) or known.setdefault(key, answer(arrays))

    def read(prediction):
        return prediction.probs if hasattr(prediction.distribution, "probs") else prediction.mean

    for library, convert in LIBRARIES.items():
        tables = {key: convert(x) for key, x in new.items()}
        changes = [(key, *change) for key, x in new.items() for change in column_changes(x, rng)]
        if library in INDEXED and (len(new) > 1 or first.index.dtype.kind == "M"):
            changes += [(key, f"rows {how}", changed) for key, x in new.items() for how, changed in row_changes(x, rng)]
        for key, change, changed in changes or [(case.asked[0], "reordered", first)]:
            data, may_lack = tables | {key: convert(changed)}, hasattr(fit.graph.nodes.get(key), "observed")
            if change == "reordered" or (change == "rows reordered" and len(new) > 1):
                rows = changed.index if key == case.asked[0] else first.index
                reference = {name: x.loc[rows] for name, x in new.items()}
            elif change == "dropped" and (may_lack or name == "lda"):
                reference = {key: changed.reindex(columns=first.columns, fill_value=0 if name == "lda" else np.nan)}
            else:
                with pytest.raises(vmp.DataError):
                    answer(data)
                continue
            found = answer(data)
            assert_allclose(read(found), read(expected(reference)), atol=1e-9, err_msg=f"{library}: {key} {change}")
            if library in INDEXED:
                assert found.to_pandas("sd").index.equals(next(iter(reference.values())).index)
