import os

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

os.environ.update(AWS_EC2_METADATA_DISABLED="true", no_proxy="127.0.0.1")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test has a cache of its own, so none sees the user's or another test's."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FEEDRATE_CACHE_DIR", str(folder))
    return folder
