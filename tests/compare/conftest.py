import gc

import pytest

from mixprec._tools.compare import trials, ways


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """Three timed runs each, and no run is too slow by accident."""
    monkeypatch.setattr(trials, "BUDGET_SECONDS", 0)
    monkeypatch.setattr(trials, "GRACE_SECONDS", 60)
    gc.freeze()  # Each candidate collects garbage, and would walk all that earlier tests left.


@pytest.fixture
def only(monkeypatch):
    """Keeps the ways of these names, since captures take seconds."""
    every = ways.ways_for

    def keep(*names):
        monkeypatch.setattr(ways, "ways_for", lambda *x: [y for y in every(*x) if y.name in names])

    return keep
