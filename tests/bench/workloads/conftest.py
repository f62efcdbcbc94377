import pytest


@pytest.fixture
def lasting_cache(cache, tmp_path_factory, monkeypatch):
    """One cache for all tests that ask for it, so that videos and recordings are generated once."""
    monkeypatch.setenv("FEEDRATE_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "lasting"))
