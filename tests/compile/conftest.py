import pytest

from mixprec._compile import backend


@pytest.fixture
def captures(monkeypatch):
    """The graphs that have been captured since the test began."""
    graphs, run_all = [], backend.passes.run_all
    monkeypatch.setattr(backend.passes, "run_all", lambda x: (graphs.append(x), run_all(x)))
    return graphs
