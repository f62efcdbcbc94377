"""The one connection between the loader and a worker process. It is shared with no other."""

import contextlib
import os
import pickle
import socket
import sys
import threading
import weakref
from typing import Any

PASSES_FILES = sys.platform != "win32"

_OPEN: "weakref.WeakSet[Channel]" = weakref.WeakSet()


class Channel:
    """Any thread may send, and one receives."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._socket: socket.socket | None = None
        if PASSES_FILES:
            os.set_inheritable(connection.fileno(), False)
            self._socket = socket.socket(fileno=connection.fileno())
            self._socket.setblocking(True)  # Whatever `setdefaulttimeout` was told.
            self._disown = weakref.finalize(self, self._socket.detach)
        _OPEN.add(self)

    def send(self, *message: Any, descriptor: int | None = None) -> None:
        data = pickle.dumps(message, protocol=5)
        with self._sending:
            self._connection.send_bytes(data)
            if descriptor is not None and self._socket:
                socket.send_fds(self._socket, [b"f"], [descriptor])

    def receive(self) -> tuple[Any, ...]:
        """Raises EOFError once the other side has gone."""
        try:
            message: tuple[Any, ...] = pickle.loads(self._connection.recv_bytes())
        except OSError:
            raise EOFError from None
        return message

    def receive_descriptor(self) -> int:
        assert self._socket
        try:
            data, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1)
        except OSError:
            raise EOFError from None
        if not data:
            raise EOFError
        if not descriptors:
            raise OSError("too many open files to receive a batch. Raise the limit: ulimit -n")
        return descriptors[0]

    def hang_up(self) -> None:
        """Wakes the receiver, even if some other process has inherited the far end."""
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        with self._sending:
            self._drop()

    def _drop(self) -> None:
        if self._socket:
            self._disown()
        self._connection.close()


def _drop_inherited() -> None:
    """A fork that kept our end open would hide our death from the other side."""
    for channel in list(_OPEN):
        channel._drop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited)
