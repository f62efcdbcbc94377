"""The one connection between the loader and a worker process. It is shared with no other."""

import contextlib
import os
import pickle
import select
import socket
import sys
import threading
import weakref
from collections import deque
from typing import Any

PASSES_FILES = sys.platform != "win32"
# Linux calls a socket writable while three quarters of its buffer of 208 kB are free.
_SURE_TO_FIT = 65_536 if sys.platform == "linux" else 1024

_OPEN: "weakref.WeakSet[Channel]" = weakref.WeakSet()


class Channel:
    """A socket for pickled messages. Any thread may send or post, and one receives."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._posting = threading.RLock()
        self._outbox: deque[bytes] = deque()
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

    def post(self, *message: Any) -> None:
        """Send in order, without ever waiting for the other side, which may be stopped or gone."""
        data = pickle.dumps(message, protocol=5)
        with self._posting:
            if not self._outbox and self._takes_at_once(len(data)):
                self._write(data)
                return
            self._outbox.append(data)
            if len(self._outbox) == 1:
                threading.Thread(target=self._drain, name="feedrate outbox", daemon=True).start()

    def _takes_at_once(self, size: int) -> bool:
        if self._socket is None or size > _SURE_TO_FIT or self._connection.closed:
            return False
        writable = select.poll()
        writable.register(self._connection.fileno(), select.POLLOUT)
        return bool(writable.poll(0))

    def _drain(self) -> None:
        while True:
            self._write(self._outbox[0])
            with self._posting:
                self._outbox.popleft()
                if not self._outbox:
                    return

    def _write(self, data: bytes) -> None:
        # Whoever receives will find that the other side has ended.
        with self._sending, contextlib.suppress(OSError):
            self._connection.send_bytes(data)

    def poll(self, seconds: float) -> bool:
        """Wait that long at most for `receive` to have something to return or to raise."""
        return bool(self._connection.poll(seconds))

    def receive(self) -> tuple[Any, ...]:
        """Return the next message. Raise EOFError once the other side has gone."""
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
        """Wake the receiver, even if some other process has inherited the far end."""
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        with self._posting, self._sending:
            self._drop()

    def _drop(self) -> None:
        if self._socket:
            self._disown()
        self._connection.close()


def _drop_inherited() -> None:
    """Close our ends in a fork, where they would hide our death from the other side."""
    for channel in list(_OPEN):
        channel._drop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited)
