"""The files in version_1/ must open in every later release. Never write them again: `write` records how they arose."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx

import vmp
from tests.storage.models import CUSTOM, VERSION_1, quietly
from tests.storage.test_round_trip import LABELS, Arm

FOLDER = Path(__file__).with_name("version_1")


class Prefixed:
    """Adds a model to a graph that holds others."""

    def __init__(self, graph, prefix):
        self.graph, self.prefix, self.joint = graph, prefix, graph.joint

    def __getattr__(self, method):
        return lambda name, *rest, **options: getattr(self.graph, method)(self.prefix + name, *rest, **options)


def ends(fit, name):
    return [np.nan_to_num(np.ravel(values)[[0, -1]]).tolist() for values in (fit[name].mean, fit[name].sd)]


def write():
    g = vmp.FactorGraph()
    for model in VERSION_1:
        model(Prefixed(g, f"{model.__name__}: "))
    for number, labels in enumerate(LABELS):
        g.plate(f"labels {number}", labels)
    fit = quietly(g, max_sweeps=3, tol=0, accelerate=False)
    fit.save(FOLDER / "everything.vmp")
    fit.save(FOLDER / "without_data.vmp", data=False)
    (FOLDER / "expected.json").write_text(json.dumps({name: ends(fit, name) for name in fit}) + "\n")


@pytest.mark.parametrize("file", ["everything.vmp", "without_data.vmp"])
def test_a_version_1_file_opens(file):
    fit, expected = vmp.load(FOLDER / file, [*CUSTOM, Arm]), json.loads((FOLDER / "expected.json").read_text())
    absent = {"collapsed: z", "gappy_mixture: x", "gappy_walk: x"} if file == "without_data.vmp" else set()
    assert set(fit) == set(expected) - absent and fit.sweeps == 3
    for name in fit:
        assert_allclose(ends(fit, name), expected[name], rtol=1e-8, atol=1e-12, err_msg=name)
    for number, labels in enumerate(LABELS):
        assert fit.graph[f"labels {number}"].labels.tolist() == vmp.Plate(labels).labels.tolist()
    if not absent:
        assert fit.resume().elbo() == approx(fit.elbo, abs=1e-4)
