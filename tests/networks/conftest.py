import pytest

from vmp.engine.program import Program
from vmp.engine.shortcuts.network import KnownNetwork


@pytest.fixture
def compilations(monkeypatch):
    made = []
    for kind in (Program, KnownNetwork):

        def counted(self, *arguments, make=kind.__init__, **options):
            made.append(self)
            make(self, *arguments, **options)

        monkeypatch.setattr(kind, "__init__", counted)
    return made
