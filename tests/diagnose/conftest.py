import linecache

import pytest
import scenes

from rankbook._diagnose import deadlock


@pytest.fixture
def impatient(monkeypatch):
    """These programs make no call that takes time, so a hang can be called one sooner."""
    monkeypatch.setattr(deadlock, "STILL", 0.1)


@pytest.fixture(autouse=True)
def _no_earlier_scene():
    """Stored scenes and those that a test builds have one name for their cell."""
    linecache.cache.pop(scenes.CELL, None)
