"""Nothing of ours starts CUDA in the user's process, or forks trials once it has been touched."""

import contextlib
import ctypes
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import feedrate
import support
from feedrate.measure import cuda
from feedrate.system import gpus
from feedrate.system.jobs.supervisor import can_fork
from feedrate.system.machine import describe_machine

pytestmark = support.linux_only
without_a_gpu = pytest.mark.skipif(
    not torch.version.cuda or cuda.device_count() > 0, reason="needs torch for CUDA, and no GPU"
)

DRIVER = """
static int started;
int cuInit(unsigned flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : 3; }
"""
# torch marks the forks of a process that has touched CUDA, even on a machine with no GPU.
UNTOUCHED = """
import os, torch, feedrate
from feedrate.system.gpus import gpu_names
if __name__ == "__main__":
    if not gpu_names():  # With no NVML to ask, torch counts the GPUs through the driver.
        torch.cuda._device_count_nvml = lambda: 0
    loader = torch.utils.data.DataLoader(range(64), 4)
    list(feedrate.watch(loader))
    list(feedrate.DataLoader(range(64), 4, num_workers="auto"))
    feedrate.check(loader, budget=2, progress=False)
    for step in (0.001, id):
        feedrate.tune(loader, step=step, budget=10, progress=False)
        feedrate.diagnose(loader, step=step, budget=15, progress=False)
    if os.fork() == 0:
        os._exit(torch._C._cuda_isInBadFork())
    raise SystemExit(os.wait()[1] != 0)
"""
ON_THE_LAST_GPU = """
import torch, feedrate
if __name__ == "__main__":
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    model, rows = torch.ones(1, device=last), torch.ones(64, 10_000)
    for options in ({"device": last}, {"pin_memory": True}):
        for workers in (0, 2):
            list(feedrate.watch(feedrate.DataLoader(rows, 4, num_workers=workers, **options)))
    feedrate.diagnose(torch.utils.data.DataLoader(rows), step=lambda b: b.to(last), budget=4)
    raise SystemExit(last.index > 0 and torch._C._cuda_hasPrimaryContext(0))
"""


def run_script(text, folder):
    (script := folder / "train.py").write_text(text)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@without_a_gpu
def test_nothing_is_forked_once_any_library_has_initialised_the_driver(tmp_path, monkeypatch):
    library = str(tmp_path / "driver.so")
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", library, "-"]
    subprocess.run(command, input=DRIVER.encode(), check=True)
    monkeypatch.setattr(gpus, "_DRIVER", library)
    assert not gpus.has_touched_cuda()
    driver = ctypes.CDLL(library)
    assert not gpus.has_touched_cuda()
    driver.cuInit(0)
    assert gpus.has_touched_cuda()
    assert not can_fork()


@without_a_gpu
def test_a_child_is_asked_for_the_names_of_the_gpus(monkeypatch):
    for name in ("_lazy_init", "is_available", "device_count"):
        monkeypatch.setattr(torch.cuda, name, lambda: pytest.fail("CUDA was touched"))
    monkeypatch.setattr(gpus, "_DEVICE_FILES", [sys.executable])
    monkeypatch.setattr(gpus, "_NAMES", "print('H100'); print('T4')")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    assert describe_machine().gpus == ("H100", "T4")


@without_a_gpu
def test_the_real_runtime_refuses_to_register_without_raising(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    memory, device = np.zeros(4096, np.uint8), torch.device("cuda", 0)
    assert not cuda.register(memory.ctypes.data, len(memory), device)
    cuda.unregister(memory.ctypes.data, device)


def test_an_allocator_that_counts_no_memory_is_not_asked(monkeypatch):
    def refuse(_):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "pluggable")
    monkeypatch.setattr(torch.cuda, "memory_reserved", refuse)
    assert cuda.device_in_use() == torch.device("cuda", 3)
    assert cuda.reserved_bytes(torch.device("cuda", 3)) == 0


def test_cuda_is_called_only_through_its_interface():
    root = Path(feedrate.__file__).parent
    callers = {
        str(path.relative_to(root))
        for path in root.rglob("*.py")
        if re.search(r"(?<!`)torch\.cuda\.\w+[(,]|torch\.cuda\._", path.read_text())
    }
    as_users_would = {each for each in callers if each.startswith("bench/adapters")}
    assert callers - as_users_would == {"measure/cuda.py", "system/gpus.py", "torch_internals.py"}


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.skipif(not torch.version.cuda, reason="needs torch for CUDA")
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_measuring_leaves_cuda_untouched(tmp_path, gpu):
    run_script(UNTOUCHED, tmp_path)


@pytest.mark.gpu
def test_gpu_0_gets_no_context(tmp_path):
    run_script(ON_THE_LAST_GPU, tmp_path)


@pytest.mark.gpu
def test_bench_delivers_to_the_gpu(tmp_path):
    ranks = ["--ranks", "2"] if cuda.device_count() > 1 else []
    options = ["--loaders", "feedrate,torch", "--runs", "1", *support.QUICK, *ranks]
    done = support.feedrate("bench", *options, "--json", saved := tmp_path / "bench.json")
    assert done.returncode == 0, done.stderr
    for result in json.loads(saved.read_text())["results"]:
        assert result["runs"], result
        assert all(run["timing"]["device"] for run in result["runs"])
