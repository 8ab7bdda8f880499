import subprocess
import sys

from tests.pages import ROOT

HEAVY = {"numba", "llvmlite", "networkx", "matplotlib", "pygraphviz", "pandas", "scipy.stats", "dask", "arviz", "cupy"}


def test_import_loads_nothing_heavy():
    code = "import sys, vmp; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "vmp.models" in loaded
    assert HEAVY.isdisjoint(loaded)
