import gc
import multiprocessing
from multiprocessing import forkserver

import pytest
from torchvision import datasets
from torchvision.transforms import v2

from awkward import loader_processes
from support import write_classes


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = set(loader_processes())
    yield
    if set(loader_processes()) - before:
        gc.collect()
    if multiprocessing.get_start_method(allow_none=True) != "forkserver":
        # While one runs, the tuner does not fork, and later tests in this process expect it to.
        forkserver._forkserver._stop()
    assert not set(loader_processes()) - before


@pytest.fixture
def images(tmp_path):
    """A dataset with random steps, all of whose parts are known to have no side effects."""
    steps = v2.Compose([v2.RandomResizedCrop(4), v2.RandomHorizontalFlip(), v2.PILToTensor()])
    return datasets.ImageFolder(write_classes(tmp_path / "images", each=6), steps)
