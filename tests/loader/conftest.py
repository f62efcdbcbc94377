import gc

import pytest

from loading import workers_of


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = set(workers_of())
    yield
    if set(workers_of()) - before:
        gc.collect()
    assert not set(workers_of()) - before
