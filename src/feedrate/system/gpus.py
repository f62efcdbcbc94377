"""What can be learnt of the GPUs without starting CUDA, and without importing torch."""

import ctypes
import functools
import os
import shutil
import subprocess
import sys

_DEVICE_FILES = ("/dev/nvidiactl", "/dev/nvmap", "/dev/dxg", "/dev/kfd")  # Also Jetson, WSL, AMD.
_DRIVER = "libcuda.so.1"
_NAMES = """
from torch import cuda
for index in range(cuda.device_count() if cuda.is_available() else 0):
    print(cuda.get_device_name(index))
"""


def gpu_count() -> int:
    """Count the GPUs through NVML, or return 0 if torch is not imported."""
    return int(torch.cuda.device_count()) if (torch := sys.modules.get("torch")) else 0


def gpu_names() -> tuple[str, ...]:
    """Name the GPUs that torch can use. Asking starts CUDA, so a child does unless that is done."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return tuple(map(torch.cuda.get_device_name, range(gpu_count())))
    if not (any(map(os.path.exists, _DEVICE_FILES)) or shutil.which("nvidia-smi")):
        return ()
    return _names_from_a_child(os.environ.get("CUDA_VISIBLE_DEVICES"))


@functools.cache
def _names_from_a_child(visible_devices: str | None) -> tuple[str, ...]:
    command = [sys.executable, "-P", "-c", _NAMES]
    try:
        asked = subprocess.run(command, capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        return ()
    return tuple(asked.stdout.splitlines())


def has_touched_cuda() -> bool:
    """Return whether a fork of this Linux process would be unable to use the GPU.

    That is so once any library has initialised the driver. `torch.cuda.is_available()` does, though
    torch goes on saying that CUDA is not initialised. ROCm has no way to ask.
    """
    if (torch := sys.modules.get("torch")) and (torch.cuda.is_initialized() or torch.version.hip):
        return True
    try:
        driver = ctypes.CDLL(_DRIVER, os.RTLD_NOLOAD)
    except OSError:  # Nothing has loaded it.
        return False
    # Before `cuInit`, the driver answers any call with an error, and stays as it is.
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
