import pytest

from rankbook._diagnose import deadlock


@pytest.fixture
def impatient(monkeypatch):
    """These programs make no call that takes time, so a hang can be called one sooner."""
    monkeypatch.setattr(deadlock, "STILL", 0.1)
