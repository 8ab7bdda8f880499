import importlib
import inspect
import subprocess
import sys

import pytest

from tests.pages import ROOT

HEAVY = {"numba", "llvmlite", "networkx", "matplotlib", "pygraphviz", "pandas", "scipy.stats", "dask", "arviz", "cupy"}
HEAVY |= {"narwhals", "polars", "pyarrow", "xarray"}


def test_import_loads_nothing_heavy():
    code = "import sys, vmp; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "vmp.models" in loaded
    assert HEAVY.isdisjoint(loaded)


@pytest.mark.parametrize("name", ["", ".models", ".schedules", ".families", ".viz", ".extend", ".testing"])
def test_every_public_name_is_documented(name):
    module = importlib.import_module(f"vmp{name}")
    public = [getattr(module, x) for x in module.__all__]
    defined = [x for x in public if inspect.isclass(x) or inspect.isfunction(x)]
    # A dataclass without a docstring is given its signature as one.
    assert [x.__name__ for x in defined if not x.__doc__ or x.__doc__.startswith(f"{x.__name__}(")] == []


def test_the_changelog_begins_with_this_version():
    changelog = (ROOT / "docs" / "changelog.md").read_text(encoding="utf-8")
    assert changelog.split("\n## ")[1].split()[0] == importlib.import_module("vmp").__version__


def test_every_factor_is_exported():
    assert set(importlib.import_module("vmp.factors").__all__) <= set(importlib.import_module("vmp").__all__)
