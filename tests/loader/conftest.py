import gc
from multiprocessing import forkserver

import pytest

from loading import workers_of


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = set(workers_of())
    yield
    if set(workers_of()) - before:
        gc.collect()
    # While one runs, the tuner does not fork, and later tests in this process expect it to.
    forkserver._forkserver._stop()
    assert not set(workers_of()) - before
