"""Memory maps that travel to another process as their path."""

import math
import mmap
import os
import weakref
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedrate.datasets.tokens.files import changed, unreadable
from feedrate.system.machine import open_files_limit

_MOST_OPEN = 1024
_open: "deque[weakref.ref[MappedFile]]" = deque()
"""The process's maps, the oldest first. A mix of many datasets has to share the descriptors."""


@dataclass
class MappedFile:
    """A local file that is mapped when it is used. A map holds a file descriptor."""

    path: str
    size_bytes: int
    dtype: np.dtype[Any]
    offset: int = 0

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_mapping"}

    def array(self) -> NDArray[Any]:
        """Return the file's numbers. Call it for each use: a file cut short would crash us."""
        memory, array = self._mapping
        if memory.size() != self.size_bytes:
            raise changed(self.path)
        return array

    @cached_property
    def _mapping(self) -> tuple[mmap.mmap, NDArray[Any]]:
        _open.append(weakref.ref(self))
        while len(_open) > min(_MOST_OPEN, (open_files_limit() or math.inf) / 4):
            if oldest := _open.popleft()():
                vars(oldest).pop("_mapping", None)  # It closes once no array is in use.
        try:
            with open(self.path, "rb") as file:
                if os.fstat(file.fileno()).st_size != self.size_bytes:
                    raise changed(self.path)
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise unreadable(self.path, error) from None
        return memory, np.frombuffer(memory, self.dtype, offset=self.offset)
