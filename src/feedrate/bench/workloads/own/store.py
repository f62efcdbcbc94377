"""Holds pickles of the user's objects in memory, and hands them to a benchmark's processes.

A dataset may hold credentials or private samples, so none of it is written to a file. The way in is
a socket in a folder that only this user can enter, and all is gone when this process ends.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Client, Listener

from feedrate.system.scratch import scratch_folder

_GET, _PUT, _STOP = "get", "put", "stop"


@contextlib.contextmanager
def open_store() -> Iterator[str]:
    """Serve `put` and `get` from a thread, and yield the address that they take."""
    with scratch_folder() as folder:
        path = None if sys.platform == "win32" else str(folder / "store")
        with Listener(path, backlog=64) as listener:
            thread = threading.Thread(target=_serve, args=(listener,), daemon=True)
            thread.start()
            try:
                yield (address := str(listener.address))
            finally:
                with Client(address) as connection:
                    connection.send((_STOP, ""))
                thread.join()


def put(address: str, name: str, content: bytes) -> None:
    with Client(address) as connection:
        connection.send((_PUT, name))
        connection.send_bytes(content)
        connection.recv_bytes()


def get(address: str, name: str) -> bytes:
    with Client(address) as connection:
        connection.send((_GET, name))
        return connection.recv_bytes()


def _serve(listener: Listener) -> None:
    held: dict[str, bytes] = {}
    while True:
        # A process may be killed in the middle of its request.
        with contextlib.suppress(OSError, EOFError, KeyError), listener.accept() as connection:
            verb, name = connection.recv()
            if verb == _STOP:
                return
            if verb == _PUT:
                held[name] = connection.recv_bytes()
            connection.send_bytes(held[name] if verb == _GET else b"")
