"""Notices workers that read through a file that they inherited, whichever library opened it.

Forked processes share each open file's position, so such a read shows in the parent.
"""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any

import psutil
from torch.utils.data import DataLoader

from feedrate.checks import dataset_state


class OpenFiles:
    """The files that are open now.

    Args:
        is_private: Whether this process does nothing but check. If it is the user's, another
            thread may be reading, so only the loader's own file objects are watched.
    """

    def __init__(self, loader: DataLoader[Any], *, is_private: bool) -> None:
        self._held = dict(dataset_state.walk(loader.dataset, loader.collate_fn))
        self._paths: dict[int, str] = {}
        self._objects: dict[int, str] = {}
        self._places: dict[int, int] = {}
        self._moved: set[int] = set()
        for file in psutil.Process().open_files() if is_private else ():
            if file.fd > 2 and getattr(file, "mode", "") == "r":
                self._paths[file.fd] = file.path
        for name, value in self._held.items():
            if isinstance(value, io.IOBase) and dataset_state.is_handle(value):
                self._objects.setdefault(value.fileno(), name)
        for descriptor in self._objects | self._paths:
            with contextlib.suppress(OSError):  # A pipe has no position.
                self._places[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)

    def look(self) -> None:
        for descriptor, place in self._places.items():
            with contextlib.suppress(OSError):
                if os.lseek(descriptor, 0, os.SEEK_CUR) != place:
                    self._moved.add(descriptor)

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Put the positions back after some workers, so that the next ones start as they did."""
        try:
            yield
        finally:
            self.look()
            for descriptor in self._moved:
                with contextlib.suppress(OSError):
                    os.lseek(descriptor, self._places[descriptor], os.SEEK_SET)

    def moved(self) -> list[str]:
        """Name each file that a worker has read: by what holds it, or else by its path."""
        holders = self._holders() if self._moved else {}
        names = (
            self._objects.get(each) or holders.get(self._paths[each], self._paths[each])
            for each in sorted(self._moved)
        )
        return list(dict.fromkeys(names))

    def held_by_libraries(self) -> list[str]:
        """Name the readers, such as a video's, that keep a file open outside of Python."""
        holders = self._holders()
        paths = (path for each, path in self._paths.items() if each not in self._objects)
        return list(dict.fromkeys(holders[path] for path in paths if path in holders))

    def _holders(self) -> dict[str, str]:
        holders: dict[str, str] = {}
        for name, value in self._held.items():
            for attribute in () if dataset_state.is_plain(value) else ("name", "filename"):
                with contextlib.suppress(Exception):
                    holders.setdefault(os.path.realpath(getattr(value, attribute)), name)
        return holders
