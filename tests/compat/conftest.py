import pytest

from mixprec.compat.ipex import _toggles


@pytest.fixture
def fresh_toggles():
    """IPEX's toggles as in a new process, put back after the test."""
    before = _toggles.current()
    _toggles.change(table=_toggles.ScaleTable())
    yield
    _toggles.change(**before._asdict())
