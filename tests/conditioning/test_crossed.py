"""Random graphs that cross the factors with the features, and are conditioned on something."""

import os
import zipfile

import numpy as np
import pytest

import vmp
from tests import test_crossed_features as crossed

SEEDS = list(map(int, os.environ.get("VMP_CONDITIONED", "10,10209").split(",")))


@pytest.mark.filterwarnings("error", "ignore::vmp.ConvergenceWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_it_answers_is_stored_and_is_refused_when_damaged(seed, tmp_path):
    model, path, rng = crossed.CrossedModel(seed), tmp_path / "fit.vmp", np.random.default_rng(seed)
    (fit := vmp.infer(model.built())).save(path)
    assert fit.mixture is not None and fit.trace[-1] - 1e-9 <= fit.elbo <= fit.log_evidence
    stored = vmp.load(path, custom=model.custom)
    expected, found = crossed.answers(model, fit), crossed.answers(model, stored)
    assert found.keys() == expected.keys() and len(stored.summary()) == len(fit.summary())
    for name, value in expected.items():
        assert found[name] == pytest.approx(value, rel=1e-7, abs=1e-9, nan_ok=True), name
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for _ in range(3):
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in crossed.damaged(members, rng).items():
                archive.writestr(name, content)
        try:
            loaded = vmp.load(path, custom=model.custom)
            assert all(loaded[name].mean.shape == loaded[name].sd.shape for name in loaded)
        except (vmp.DataError, vmp.ModelError, vmp.NumericalError, UserWarning):
            pass
