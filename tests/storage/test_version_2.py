"""The files in version_2/ must open in every later release. Never write them again: `write` records how they arose."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import vmp
from tests.conditioning.graphs import fitted
from tests.conditioning.test_submodels import trial
from tests.networks.oracle import SPRINKLER, build
from tests.priors.test_defined import trees
from tests.propagation.fields import grid_edges, ising
from tests.storage.test_version_1 import ends

FOLDER = Path(__file__).with_name("version_2")
FITS = {
    "junction_tree": lambda: vmp.infer(build(SPRINKLER, {"wet": "yes"})),
    "conditioned": lambda: fitted("eight_schools"),
    "submodels": lambda: vmp.infer(trial()),
    "defined": lambda: vmp.infer(trees()),
    "ep": lambda: vmp.infer(vmp.models.skill_rating(list("abcab"), list("bcacc"), [1, 1, 0, 1, -1])),
    "bp": lambda: vmp.infer(ising(grid_edges(3), np.linspace(-0.5, 0.5, 12), np.linspace(-1, 1, 9)), rule="bp"),
}


def write():
    expected = {}
    for kind, make in FITS.items():
        fit = make()
        fit.save(FOLDER / f"{kind}.vmp")
        expected[kind] = {"log_evidence": fit.log_evidence, "ends": {name: ends(fit, name) for name in fit}}
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")


@pytest.mark.parametrize("kind", FITS)
def test_a_version_2_file_opens(kind):
    fit, expected = vmp.load(FOLDER / f"{kind}.vmp"), json.loads((FOLDER / "expected.json").read_text())[kind]
    assert set(fit) == set(expected["ends"]) and fit.log_evidence == pytest.approx(expected["log_evidence"])
    tolerance = 0.05 if kind == "defined" else 1e-8  # defined quantities are read from random draws
    for name in fit:
        assert_allclose(ends(fit, name), expected["ends"][name], rtol=tolerance, atol=tolerance, err_msg=name)
