"""Kernels run wherever the package is installed, and are never older than their sources."""

import errno
import importlib
import os
import subprocess
import sys

import pytest
from numba import config
from numba.core import caching as numba_caching

from tests.pages import ROOT
from vmp.kernels import caching

HELPERS = """
import numpy as np
from vmp.kernels.compiled import inlined, kernel
SCALE, OFFSET, TABLE, UNREAD = 2.0, 0.0, np.array([1.0]), 1
@inlined
def inner(x):
    return SCALE * x
@kernel
def called(x):
    return x + 1.0
"""
KERNEL = """
from vmp.kernels.compiled import kernel
from . import helpers
from .helpers import TABLE, inner
@kernel
def outer(x):
    return helpers.called(inner(x)) * TABLE[0] + helpers.OFFSET
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A function that installs a package with these helpers, and imports its kernel afresh."""
    (package := tmp_path / "release").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(config, "CACHE_DIR", "")

    def install(helpers=HELPERS):
        for name, text in {"__init__": "", "helpers": helpers, "main": KERNEL}.items():
            (package / f"{name}.py").write_text(text)
        for name in ("release", "release.helpers", "release.main"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module("release.main").outer

    return install


@pytest.mark.parametrize(
    "old, new, expected",
    [("SCALE * x", "-SCALE * x", -5), ("2.0,", "3.0,", 10), ("x + 1.0", "x + 2.0", 8), ("[1.0]", "[2.0]", 14)]
    + [("0.0,", "0.5,", 7.5)],
)
def test_a_change_in_another_file_is_compiled(old, new, expected, installed):
    assert installed()(3.0) == 7
    assert installed(HELPERS.replace(old, new))(3.0) == expected


def test_an_unrelated_change_is_not_compiled_but_another_release_is(installed, monkeypatch):
    installed()(3.0)
    kernel = installed("# A comment.\n" + HELPERS.replace("]), 1", "]), 2"))
    assert kernel(3.0) == 7 and kernel.stats.cache_hits
    monkeypatch.setattr(caching, "__version__", "99")
    kernel = installed()
    assert kernel(3.0) == 7 and not kernel.stats.cache_hits


def test_a_read_only_install_runs(installed, tmp_path, monkeypatch):
    for blocked in (tmp_path / "release" / "__pycache__", tmp_path / "home"):
        blocked.touch()  # a file in a folder's place stops root too
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    assert installed()(3.0) == 7 and not list(tmp_path.rglob("*.nb?"))


def test_a_damaged_cache_or_a_full_disk_costs_only_time(installed, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    installed()(3.0)
    assert [path.write_bytes(b"") for path in tmp_path.rglob("*.nbc")]
    monkeypatch.setattr(numba_caching.IndexDataCacheFile, "_open_for_write", full)
    assert installed()(3.0) == 7


def test_every_kernel_uses_that_cache():
    assert [
        path.name for path in ROOT.glob("vmp/**/*.py") if "cache=True" in path.read_text().replace("`cache=", "")
    ] == []


FITS = """
import math, numpy as np, vmp
from vmp.kernels import device
assert device.COMPILED == (math.inf if {interpreted} else 2**20)
device.COMPILED = 0
rng = np.random.default_rng(0)
X = rng.normal(size=(40, 2)) + 4 * rng.integers(2, size=(40, 1))
for graph in (vmp.models.gaussian_mixture(X, 3), vmp.models.hmm(X, 3), vmp.models.lda(rng.poisson(2, (6, 9)), 2)):
    print(vmp.infer(graph, max_sweeps=2, tol=0).elbo)
"""


def test_numba_disable_jit_only_makes_a_fit_slower(capsys, monkeypatch):
    from vmp.kernels import device

    command = [sys.executable, "-W", "ignore", "-c", FITS.format(interpreted=True)]
    interpreted = subprocess.check_output(command, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, cwd=ROOT, text=True)
    monkeypatch.setattr(device, "COMPILED", device.COMPILED)
    with pytest.warns(match="converge"):
        exec(FITS.format(interpreted=False), {})
    compiled = capsys.readouterr().out
    assert list(map(float, interpreted.split())) == pytest.approx(list(map(float, compiled.split())), rel=1e-9)
