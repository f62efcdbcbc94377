"""A process that keeps the dataset as an epoch's start found it, and forks later workers.

"auto" adds and replaces workers at times that depend on the load. Forked from the main process,
they would see whatever the training loop had changed by then, and the older workers would not. So
the first worker forks a template before it touches the dataset. The template only ever forks.

    to the template    ("start", WorkerSpec) and then a socket    answered with the worker's pid
                       ("reap", pid)                              answered with its exit code
                       ("stop",)                                  it ends once all are reaped
"""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import psutil

from feedrate.loader.transport.channel import Channel
from feedrate.system.processes import PROCESS_GONE, is_alive

_REPLY_SECONDS = 30.0


class TemplateGone(Exception):
    """The template was killed, or the worker that was to fork it was."""


class Template:
    """The main process's handle.

    Give `far_end` to the first worker, which calls `fork_template`.
    """

    def __init__(self) -> None:
        ours, self.far_end = multiprocessing.Pipe()
        self._channel = Channel(ours)
        self._asking = threading.Lock()

    def start_worker(self, connection: Any, worker: object) -> "ForkedProcess":
        pid = self.ask("start", worker, descriptor=connection.fileno())
        if isinstance(pid, OSError):
            raise pid
        return ForkedProcess(self, pid)

    def ask(self, *message: Any, descriptor: int | None = None) -> Any:
        with self._asking, contextlib.suppress(OSError, EOFError):
            self._channel.send(*message, descriptor=descriptor)
            if self._channel.poll(_REPLY_SECONDS):
                return self._channel.receive()[0]
            self._channel.hang_up()  # A late reply would be taken for the next one's.
        raise TemplateGone

    def stop(self) -> None:
        self._channel.post("stop")

    def close(self) -> None:
        self._channel.close()


class ForkedProcess:
    """What the loader needs of `multiprocessing.Process`, for a child of the template."""

    def __init__(self, template: Template, pid: int) -> None:
        self.pid, self._template = pid, template
        self._process = psutil.Process(pid)
        self._exit_code: int | None = None

    @property
    def exitcode(self) -> int | None:
        if self._exit_code is None and not self.is_alive():
            try:
                self._exit_code = self._template.ask("reap", self.pid)
            except TemplateGone:  # Its workers are killed with it.
                self._exit_code = -signal.SIGKILL
        return self._exit_code

    def is_alive(self) -> bool:
        return is_alive(self._process)

    def kill(self) -> None:
        with contextlib.suppress(*PROCESS_GONE):
            self._process.kill()

    def join(self, timeout: float) -> None:
        """Do nothing, because reading `exitcode` has reaped the process."""


def fork_template(far_end: Any, own_socket: Any, serve: Callable[[Any, Any], None]) -> int:
    """Fork the template from the first worker, and return its pid."""
    if pid := os.fork():
        far_end.close()
        return pid
    try:
        own_socket.close()
        _run(Channel(far_end), serve)
    finally:
        os._exit(0)


def _run(channel: Channel, serve: Callable[[Any, Any], None]) -> None:
    multiprocessing.current_process().daemon = False  # A daemon may have no children.
    workers: dict[int | None, Any] = {}
    stopping = False
    try:
        while workers or not stopping:
            match channel.receive():
                case ("start", worker):
                    try:
                        process = _fork_worker(channel.receive_descriptor(), worker, serve)
                    except OSError as error:
                        channel.send(error)
                    else:
                        workers[process.pid] = process
                        channel.send(process.pid)
                case ("reap", pid):
                    (process := workers.pop(pid)).join()
                    channel.send(process.exitcode)
                case ("stop",):
                    stopping = True
    finally:
        for process in workers.values():
            process.kill()
            process.join()


def _fork_worker(descriptor: int, worker: object, serve: Callable[[Any, Any], None]) -> Any:
    with Connection(descriptor) as connection:
        context = multiprocessing.get_context("fork")
        process = context.Process(target=serve, args=(connection, worker), daemon=True)
        process.start()
    return process
