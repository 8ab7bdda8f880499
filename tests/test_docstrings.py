"""The examples in the docstrings run, and print what they show."""

import doctest
import importlib

import numpy as np
import pytest

import vmp
from tests.pages import ROOT

SOURCES = [path for path in sorted(ROOT.glob("vmp/**/*.py")) if ">>>" in path.read_text(encoding="utf-8")]
MODULES = [".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in SOURCES]


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    result = doctest.testmod(
        importlib.import_module(name), globs={"np": np, "vmp": vmp}, optionflags=flags, verbose=False
    )
    assert result.attempted and not result.failed
