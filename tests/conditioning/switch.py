"""A fixture for tests of the run itself, on graphs that `infer` would go on to condition."""

import pytest

from vmp.fitting.conditioning import driver


@pytest.fixture
def unconditioned(monkeypatch):
    monkeypatch.setattr(driver, "global_choices", lambda engine: [])
    monkeypatch.setattr(driver, "of_any_shape", lambda *_: None)
    monkeypatch.setattr(driver, "has_one_optimum", lambda engine: False)
