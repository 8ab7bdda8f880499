"""What the import rules cannot hold: code above the engine neither reads its program nor derives from it."""

import ast
from pathlib import Path

import vmp

PACKAGE = Path(vmp.__file__).parent
ABOVE = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] != "engine"]


def nodes(kind):
    return [(path, x) for path in ABOVE for x in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(x, kind)]


def test_nothing_above_the_engine_reads_its_program():
    assert [f"{path.name}:{x.lineno}" for path, x in nodes(ast.Attribute) if x.attr == "program"] == []


def test_no_driver_is_a_kind_of_engine():
    engines = {"Core", "Engine", "Program"}
    assert [x.name for _, x in nodes(ast.ClassDef) if engines & set(map(ast.unparse, x.bases))] == ["Engine"]
