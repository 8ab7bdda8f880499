"""BYM2 and splines, against NUTS and planted truth."""

import json
import tracemalloc
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import vmp

from .problems import assert_accurate, sids


def test_bym2_agrees_with_nuts():
    fit = vmp.infer(vmp.models.bym2(**sids()))
    for name, reference in json.loads(Path(__file__).with_name("references.json").read_text())["sids"].items():
        assert_accurate(fit[name], reference)


def test_an_area_with_no_row_is_one_whose_count_is_missing(tmp_path):
    given = sids()
    network, lost = nx.Graph(given.pop("network")), ["Anson", "Wake"]
    network.remove_edges_from(list(network.edges("Dare")))
    table = pd.DataFrame(given)
    gapped = vmp.infer(vmp.models.bym2(table.y.mask(table.index.isin(lost)), network, table.X, exposure=table.exposure))
    rest = table.drop(lost).sample(frac=1, random_state=0)
    vmp.infer(vmp.models.bym2(rest.y, network, rest.X, exposure=rest.exposure)).save(tmp_path / "fit.vmp")
    loaded = vmp.load(tmp_path / "fit.vmp")
    assert_allclose(loaded["area_effect"].to_pandas(), gapped["area_effect"].to_pandas(), atol=0.01)
    new = loaded.predict("y", {"area": lost, "X": table.X[lost], "exposure": table.exposure[lost]})
    assert_allclose(new.to_pandas(), gapped.predict("y").to_pandas()[lost], rtol=0.02)
    assert loaded.sample(3, "area_field").shape == (3, 100) and "ICAR" in loaded.graph.to_dot()


def test_rows_are_never_matched_to_nodes_by_guessing():
    y, path = np.array([1.0, 2, 30]), nx.Graph([(2, 1), (1, 0)])
    assert list(vmp.models.bym2(y, path)["area"].values) == [0, 1, 2]
    for series, network in (y, nx.Graph([(3, 2), (2, 1)])), (pd.Series(y), nx.path_graph("abc")), (y[:2], path):
        with pytest.raises(vmp.DataError, match="Give area="):
            vmp.models.bym2(series, network)
    with pytest.raises(vmp.DataError, match="'d'"):
        vmp.infer(vmp.models.bym2(y, nx.path_graph("abc"), area=["a", "b", "d"]))


def test_a_large_map_needs_no_dense_matrix():
    network, rng = nx.grid_2d_graph(60, 60), np.random.default_rng(0)
    risk = np.sin(np.array(network) / 7).sum(1) / 2
    g = vmp.models.bym2(y := rng.poisson(10 * np.exp(risk)), network)
    g.observe("area_field_sd", 0.5)
    g.observe("area_own_sd", 0.05)
    vmp.infer(g)  # which compiles the kernels
    tracemalloc.start()
    (fit := vmp.infer(g)).summary()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 3600**2 / 3 and np.std(fit["area_effect"].mean - risk) < np.std(np.log(y + 0.5) - risk) / 2


@pytest.mark.parametrize("period", [None, 2 * np.pi])
def test_a_spline_finds_its_curve_and_takes_new_values(period, tmp_path):
    rng = np.random.default_rng(0)
    g, x = vmp.FactorGraph(), rng.uniform(0, 2 * np.pi, 400)
    wave = vmp.models.add_spline(g, "wave", g.data("x", x, g.plate("row", 400)), period=period)
    rate = vmp.exp(g.add("level", vmp.Normal(0, sd=5)) + wave)
    g.add("y", vmp.Poisson(rate), "row", observed=rng.poisson(np.exp(2 + np.sin(x))))
    vmp.infer(g).save(tmp_path / "fit.vmp", data=False)
    fit, grid = vmp.load(tmp_path / "fit.vmp"), np.linspace(0.1, 6.2, 30)
    found = fit.predict("wave", {"x": grid})
    assert (abs(found.mean - np.sin(grid) + np.sin(x).mean()) < 3 * found.sd).all() and found.sd.max() < 0.1
    far = fit.predict("wave", {"x": x.max() + np.array([-1e-4, 0, 2 * np.pi])}).mean
    assert far[2] - far[1] == pytest.approx(0 if period else (far[1] - far[0]) * 2e4 * np.pi, rel=1e-3, abs=1e-9)
