"""Finding the processes of a job, and ending them."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from feedrate.system.machine import SHM

# A process may end between any two looks at it.
PROCESS_GONE = (psutil.Error, OSError)


def process_tree(pid: int) -> list[psutil.Process]:
    """A process and its descendants, parents first."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except PROCESS_GONE:
        return []


def named_segments(pid: int) -> list[Path]:
    """The files that torch's "file_system" sharing strategy has made for one process."""
    return list(SHM.glob(f"torch_{pid}_*"))


def is_forkserver(process: psutil.Process) -> bool:
    return _runs(process, "multiprocessing.forkserver")


def is_resource_tracker(process: psutil.Process) -> bool:
    return _runs(process, "multiprocessing.resource_tracker")


def end_processes(processes: Iterable[psutil.Process], group: int | None = None) -> None:
    """Kill processes that we started, and their group, and remove their shared memory."""
    processes = list(processes)
    # multiprocessing's resource tracker is spared: it removes the others' semaphores, and exits.
    trackers = [process for process in processes if is_resource_tracker(process)]
    for process in processes:
        with contextlib.suppress(*PROCESS_GONE):
            if process not in trackers:
                process.kill()
    _await_end(processes, seconds=2)
    if group is not None and sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    for process in processes:
        for segment in named_segments(process.pid) if not is_alive(process) else ():
            segment.unlink(missing_ok=True)


def kill_when_closed(pipe: int, victim: int) -> None:
    """Have Linux kill a process, or a group if the id is negative, when a pipe closes."""
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETOWN, victim)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def _await_end(processes: list[psutil.Process], seconds: float) -> None:
    # psutil's own wait would reap a child, and take its exit status from its owner.
    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.005)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except PROCESS_GONE:
        return False


def _runs(process: psutil.Process, module: str) -> bool:
    try:
        return any(f"from {module} import main" in part for part in process.cmdline())
    except PROCESS_GONE:
        return False
