"""Where each row's value lies, as far as any process has found out."""

import contextlib
import struct
import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from feedrate.catalog.columnar.base import Span, ValueSpans
from feedrate.storage.per_process import per_process
from feedrate.system.scratch import scratch_folder

_ENTRY = struct.Struct("<3q")


class ValueIndex:
    """A sparse temporary file, which all of a dataset's workers share however they were started.

    A slot holds an offset, a size and their checksum. Whoever fills it writes the same bytes, so
    there is no lock between processes, and a slot that is empty or half written counts as unknown.
    """

    def __init__(self) -> None:
        cleanup, self._path = contextlib.ExitStack(), ""
        weakref.finalize(self, cleanup.close)
        with contextlib.suppress(OSError):
            path = cleanup.enter_context(scratch_folder()) / "values"
            path.touch()
            self._path = str(path)

    def get(self, slots: Sequence[int]) -> list[Span | None]:
        found: list[Span | None] = []
        with contextlib.suppress(OSError):
            file, lock = per_process(self, "file", self._open)
            with lock:
                for slot in slots:
                    file.seek(slot * _ENTRY.size)
                    entry = file.read(_ENTRY.size).ljust(_ENTRY.size, b"\0")
                    offset, size, checksum = _ENTRY.unpack(entry)
                    found.append((offset, size) if checksum == ~(offset + (size << 20)) else None)
        return found + [None] * (len(slots) - len(found))

    def put(self, first_slot: int, spans: ValueSpans) -> None:
        """Record neighbouring values. On a full disk they are found again when needed."""
        entries = np.stack([*spans, ~(spans.offsets + (spans.sizes << 20))], axis=1, dtype="<i8")
        with contextlib.suppress(OSError):
            file, lock = per_process(self, "file", self._open)
            with lock:
                file.seek(first_slot * _ENTRY.size)
                file.write(entries.tobytes())

    def _open(self) -> tuple[BinaryIO, threading.Lock]:
        file: BinaryIO
        try:
            file = open(self._path, "r+b", 0)  # noqa: SIM115
        except OSError:  # This copy has outlived the original.
            file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file, threading.Lock()
