import gc
import multiprocessing
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

import stores
from feedrate.system.gpus import gpu_names
from hf_hub import running_hub

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

os.environ.update(AWS_EC2_METADATA_DISABLED="true", no_proxy="127.0.0.1")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
# A shell's `&` has it ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if os.environ.get("FEEDRATE_TEST_FORKSERVER"):  # Python 3.14's default. See `make test-forkserver`.
    multiprocessing.set_start_method("forkserver")
    sys.path.append(str(Path(__file__).parents[1]))  # Workers import the tests' own modules.
    heavy = ["feedrate.loader.dataloader", "hypothesis", "pytest", "torchvision.transforms.v2"]
    multiprocessing.set_forkserver_preload(heavy)
elif sys.platform == "linux" and sys.version_info >= (3, 14):
    # Many tests give torch's own loader a lambda. The commands that they run keep the default.
    multiprocessing.set_start_method("fork")

_LONG_LIMITS = {"peers": 3600, "thorough": 1800, "slow": 900}  # Peers are installed first.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hide the imports from the garbage collector. Its pass over them stalls a test for 0.5 s."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not gpu_names():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if limits := [
            limit for mark, limit in _LONG_LIMITS.items() if item.get_closest_marker(mark)
        ]:
            item.add_marker(pytest.mark.timeout(max(limits)))


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test has a cache of its own, so none sees the user's or another test's."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FEEDRATE_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def seeded():
    """A test makes the same draws in every run, whichever tests came before it."""
    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(7919)  # Not 0, or code that wrongly seeds with that would seem to change nothing.


@pytest.fixture(autouse=True)
def no_earlier_classes(monkeypatch):
    """No test is warned that an earlier test's dataset gave a class another number."""
    monkeypatch.setattr("feedrate.catalog.targets._numbered", {})


@pytest.fixture
def quick_trials(monkeypatch):
    """`tune` and `diagnose` end soon by themselves. A tight budget would fail on a busy machine."""
    monkeypatch.setattr("feedrate.diagnosis.diagnose._TRIAL_SECONDS", 0.2)
    monkeypatch.setattr("feedrate.tuning.auto._TRIAL_SECONDS", (0.05, 0.05))
    monkeypatch.setattr("feedrate.tuning.auto._MOST_ROUNDS", 2)
    monkeypatch.setattr("feedrate.tuning.auto._OPEN_ROUNDS", 0)
    monkeypatch.setattr("feedrate.tuning.search.race.MOST_TRIALS", 2)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with stores.running_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """A new one, behind a proxy that can fail, with the environment set up to reach it."""
    with stores.Bucket(s3_server) as made:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in stores.environ(made.proxy.endpoint).items():
            monkeypatch.setenv(name, value)
        yield made


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """An empty Hub on loopback, with the environment set up to reach it and to hold no token."""
    from huggingface_hub import constants

    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING_FACE_"))]:
        monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("hf")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with running_hub() as made:
        monkeypatch.setenv("HF_ENDPOINT", made.endpoint)
        monkeypatch.setenv("HF_HOME", str(home))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        yield made
