"""Ready-made models on Dask data, against the same models on the same data in memory."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import vmp
from vmp.graph.data import partitions
from vmp.graph.data.rebind import in_memory
from vmp.graph.nodes import Data, Variable
from vmp.models import regression

dask = pytest.importorskip("dask")
frames = pytest.importorskip("dask.dataframe")
pytestmark = pytest.mark.filterwarnings("ignore::vmp.ConvergenceWarning")
M = vmp.models


def table(n):
    rng = np.random.default_rng(0)
    a, b, shop = rng.normal(size=n), rng.normal(size=n), rng.integers(n // 20, size=n)
    kind = rng.choice(["x", "y", "z"], n)
    y = 1 + a + (kind == "y") + rng.normal(size=n // 20)[shop] + rng.normal(size=n)
    columns = {"a": a, "b": b, "y": y, "shop": shop, "kind": kind, "count": rng.poisson(2, n), "won": y > 1}
    gaps = {"c": np.where(np.arange(n) == n - 3, np.nan, b), "tag": np.where(np.arange(n) == n - 5, "rare", kind)}
    return pd.DataFrame(columns | gaps, index=rng.permutation(n))


MODELS = {
    "mixture": lambda t: M.gaussian_mixture(t[["a", "c"]], 2),
    "process": lambda t: M.dirichlet_process_mixture(t[["a", "count"]], 2, covariance="diagonal"),
    "classes": lambda t: M.latent_class(t[["kind", "tag"]]),
    "pca": lambda t: M.pca(t[["a", "c", "y"]], 1),
    "factors": lambda t: M.factor_analysis(t[["a", "b", "y"]].values, 1),
    "ard": lambda t: M.ard_regression(t[["a", "c"]], t.y),
    "glm": lambda t: M.glm(t[["a", "b"]], t["count"], "poisson", exposure=t.b**2 + 1, groups={"shop": t.shop}),
    "mixed": lambda t: M.linear_mixed_model(t.a, t.y, t[["shop", "tag"]], {"shop": t.b}),
    "softmax": lambda t: M.softmax_regression(t[["a", "b"]], t.tag),
    "irt": lambda t: M.irt(t[["a", "b"]] > 0),
    "counts": lambda t: M.poisson_factorization(t[["count", "shop"]], 1),
    "ratings": lambda t: M.matrix_factorization(t.shop, t.tag, t.y, 1),
    "raters": lambda t: M.dawid_skene(t.shop, t.kind, t.tag),
    "hmm": lambda t: M.hmm(t.y, 2, lengths=[100, 300]),
    "symbols": lambda t: M.hmm(t.tag, 2, lengths=[100, 300], emission="categorical"),
    "level": lambda t: M.local_level(t.y, lengths=[100, 300]),
    "dynamics": lambda t: M.linear_dynamical_system(t[["a", "c"]], 1, lengths=[100, 300]),
    "switching": lambda t: M.switching_linear_dynamical_system(t[["a", "y"]], 2, 1, lengths=[100, 300]),
    "formula": lambda t: regression("y ~ scale(a) * kind + I(b - median(b)) + C(count) + (a | shop:tag)", t),
    "dropped": lambda t: regression("tag == 'x' ~ c + kind", t, "logistic", missing="drop", weights="count"),
    "network": lambda t: M.bayesian_network([("hidden", "kind"), ("kind", "tag"), ("tag", "won")], t, {"hidden": 2}),
    "declared": lambda t: M.bayesian_network([("kind", "count")], t.astype({"kind": pd.CategoricalDtype([*"zwyx"])})),
    "duels": lambda t: M.skill_rating(t.kind, t.shop, t.won),
    "teams": lambda t: M.skill_rating(t.assign(mate=t.c * 0 - 1)[["shop", "mate"]], t["count"] + 50, t.shop % 3 - 1),
    "seasons": lambda t: M.skill_rating(t.kind, t.shop, t.won, t["count"].astype("M8[s]").astype("M8[ns]")),
    "map": lambda t: M.bym2(t["count"], nx.path_graph(21), t[["a", "b"]], area=t.shop, exposure=t.b**2 + 1),
    "topics": lambda t: M.lda(t[["count", "shop"]].values, 2),
    "survival": lambda t: regression("Surv(exp(y), won) ~ a + offset(b)", t, "weibull"),
}


def arrays(graph):
    nodes = (x for x in graph.nodes.values() if isinstance(x, Data | Variable))
    return {x.name: x for x in nodes if getattr(x, "observed", 0) is not None and any(len(p) > 390 for p in x.plates)}


def values(node):
    return vmp.graph.data.arrays.as_array(node.values) if isinstance(node, Data) else node.with_gaps


@pytest.mark.parametrize("name", MODELS)
def test_a_model_built_on_a_sample_holds_all_the_rows_lazily(name, monkeypatch):
    monkeypatch.setattr(partitions, "_ROWS", (60, 60))
    held = MODELS[name](data := table(400))
    lazy = MODELS[name](frames.from_pandas(data, 3, sort=False))
    assert list(lazy.nodes) == list(held.nodes) and all(x.unloaded for x in arrays(lazy).values())
    loaded = in_memory(lazy)
    for own, node in arrays(held).items():
        found, wanted = values(loaded[own]), values(node)
        (np.testing.assert_allclose if wanted.dtype.kind == "f" else np.testing.assert_array_equal)(found, wanted)
        assert loaded[own].columns == node.columns
        np.testing.assert_array_equal(loaded[own].plates[0].counts, node.plates[0].counts)
    if name == "teams":  # the share of draws is of all the games
        assert vmp.infer(lazy).log_evidence == pytest.approx(vmp.infer(held).log_evidence)


@pytest.mark.parametrize("as_frame", [False, True])
def test_teams_in_lists_stay_lazy(as_frame, monkeypatch):
    monkeypatch.setattr(partitions, "_ROWS", (60, 60))
    data = table(400)
    data["team"] = [[kind, "mate"][: 1 + row % 2] + ["late"] * (row == 399) for row, kind in enumerate(data.kind)]
    with dask.config.set({"dataframe.convert-string": False}):
        frame = frames.from_pandas(data, 3, sort=False)
    columns = [frame[x] if as_frame else frame[x].to_dask_array(lengths=True) for x in ("team", "shop", "won", "count")]
    lazy, held = M.skill_rating(*columns), M.skill_rating(data.team, data.shop, data.won, data["count"])
    assert lazy["first"].unloaded and lazy["first"].values.shape == (400, 3)
    assert vmp.infer(lazy).log_evidence == pytest.approx(vmp.infer(held).log_evidence)


@pytest.mark.parametrize("name", ["mixture", "ard", "softmax", "dropped"])
def test_a_small_frame_has_the_priors_of_one_in_memory(name):
    data, options = table(400), {"max_sweeps": 2, "tol": 0}
    lazy, held = (vmp.infer(MODELS[name](x), **options) for x in (frames.from_pandas(data, 3, sort=False), data))
    np.testing.assert_allclose(lazy.trace, held.trace, rtol=1e-9)


def test_frames_in_other_partitions_or_orders_are_still_matched():
    data = table(400)
    X = frames.from_pandas(data[["a", "b"]], 3, sort=False)
    for y, lazy in ((frames.from_pandas(data.y, 7, sort=False), True), (frames.from_pandas(data.y, 3), False)):
        graph = M.ard_regression(X, y)
        assert graph["y"].unloaded == lazy
        np.testing.assert_array_equal(graph["y"].observed, data.y)
    np.testing.assert_array_equal(M.ard_regression(X, data.y.sort_index())["y"].observed, data.y)


def test_a_gap_outside_the_sample_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(partitions, "_ROWS", (60, 60))
    frame = frames.from_pandas(table(400), 3, sort=False)
    with pytest.raises(vmp.DataError, match="'c' is missing.*drop"):
        regression("y ~ c", frame)
    with pytest.raises(vmp.DataError, match="sample.*missing"):
        M.glm(frame.c, frame.won)
