"""Forking a process that has used OpenMP, or has files open.

After a fork, GNU OpenMP waits for ever on the threads that did not come along.
"""

import contextlib
import io
import os
import stat
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from threadpoolctl import ThreadpoolController

_DESCRIPTORS = "/proc/self/fd"


def can_stop_openmp_threads() -> bool:
    """Whether OpenMP can be paused before a fork. The libgomp of torch 2.6 cannot."""
    return all(_pauses())


def stop_openmp_threads() -> None:
    """Stop OpenMP's threads. They restart when they are next needed, here and in a child."""
    for pause in filter(None, _pauses()):
        pause(1)


def fork(in_child: Callable[[], None]) -> int:
    """Fork safely after OpenMP has been used, and return the pid. `in_child` must not return."""

    child: Future[int] = Future()

    def start() -> None:
        try:
            if (pid := os.fork()) == 0:
                in_child()
            child.set_result(pid)
        except Exception as error:
            child.set_exception(error)

    stop_openmp_threads()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # A DataLoader forks just the same.
        if can_stop_openmp_threads():
            start()
        else:
            # OpenMP's threads belong to the one that used them. An executor's thread would not do:
            # the child's own children would try to join it as they exit, and fail.
            threading.Thread(target=start).start()
        return child.result()


def unshare_file_positions(held: Iterable[io.IOBase] = ()) -> None:
    """In a fork, open each inherited file anew under the same descriptor, at the same position.

    That covers every file that is open for reading only, whichever library holds it. One that is
    also open for writing may be a log, so it is reopened only if it is among those `held`.
    """
    if sys.platform != "linux":
        return
    import fcntl

    numbers = set()
    for file in held:
        with contextlib.suppress(OSError, ValueError):  # It is closed, or is in memory.
            numbers.add(file.fileno())
    for number in map(int, os.listdir(_DESCRIPTORS)):
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            flags = fcntl.fcntl(number, fcntl.F_GETFL)
            access = flags & os.O_ACCMODE
            is_read = access == os.O_RDONLY or (access == os.O_RDWR and number in numbers)
            if number > 2 and is_read and stat.S_ISREG(os.fstat(number).st_mode):
                _reopen(number, access | (flags & (os.O_APPEND | os.O_DIRECT)))


def _reopen(number: int, flags: int) -> None:
    own = os.open(f"{_DESCRIPTORS}/{number}", flags)
    try:
        os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, number, os.get_inheritable(number))
    finally:
        os.close(own)


def _pauses() -> list[Any]:
    libraries = ThreadpoolController().select(prefix="libgomp").lib_controllers
    return [getattr(each.dynlib, "omp_pause_resource_all", None) for each in libraries]
