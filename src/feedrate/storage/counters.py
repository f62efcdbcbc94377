"""Counts that a data set's workers add to, however they were started.

They lie in a mapped temporary file. Each process has the row that its id picks, so none waits for
another.
"""

import contextlib
import mmap
import os
import threading
import weakref
from dataclasses import fields
from typing import Any

import numpy as np

from feedrate.storage.process import own
from feedrate.storage.traffic import Traffic
from feedrate.system.scratch import scratch_folder

_COLUMNS = {field.name: column for column, field in enumerate(fields(Traffic))}
_ROWS = 4096
_BYTES = 8 * _ROWS * len(_COLUMNS)


class Counters:
    def __init__(self) -> None:
        keeping, self._path = contextlib.ExitStack(), ""
        weakref.finalize(self, keeping.close)
        with contextlib.suppress(OSError):  # Each process then counts for itself.
            path = keeping.enter_context(scratch_folder()) / "counters"
            path.write_bytes(bytes(_BYTES))
            self._path = str(path)

    def add(self, **amounts: float) -> None:
        table, lock = own(self, "table", self._open)
        row = os.getpid() % _ROWS * len(_COLUMNS)
        with lock:
            for name, amount in amounts.items():
                table[row + _COLUMNS[name]] += amount

    def read(self) -> Traffic:
        table, _ = own(self, "table", self._open)
        *counts, seconds = np.asarray(table).reshape(_ROWS, -1).sum(0).tolist()
        return Traffic(*map(int, counts), seconds)  # type: ignore[call-arg]

    def _open(self) -> tuple[Any, threading.Lock]:
        try:
            with open(self._path, "r+b") as file:
                memory = mmap.mmap(file.fileno(), _BYTES)
        except (OSError, ValueError):  # This copy has outlived the original.
            memory = mmap.mmap(-1, _BYTES)
        return memoryview(memory).cast("d"), threading.Lock()
