"""A supervised program that does its imports once, and then runs each job in a fork of itself.

A job gets fresh memory and can crash alone, as in a new interpreter, but starts in milliseconds.
The server supervises each fork, and counts its own memory with the fork's, since they share pages.

The protocol: the two sides exchange JSON over a socket. The server says `"ready"` once. For each
`_Job` it then sends `{"progress": ...}` any number of times, and last `{"outcome": ...}`.
"""

import contextlib
import json
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from feedrate.system.jobs.outcome import JobLimits, Outcome
from feedrate.system.jobs.supervisor import run_forked_in, start_command
from feedrate.system.plain_data import from_data, to_data
from feedrate.system.scratch import scratch_folder

_GRACE_SECONDS = 30  # The server enforces a job's limit. This is for a server that hangs itself.


@dataclass(frozen=True)
class _Job:
    request: dict[str, Any]
    limits: JobLimits
    scratch: str
    log: str


class ForkServer:
    """The supervisor's side. Once it is closed, or `is_open` is false, no process of it is left."""

    def __init__(
        self,
        command: Sequence[str],
        request: Mapping[str, Any],
        *,
        log: Path,
        environ: Mapping[str, str],
    ) -> None:
        """Start a program that calls `serve_forks` with the `"channel"` that its request gets."""
        ours, theirs = socket.socketpair()
        with contextlib.ExitStack() as stack, theirs:
            self._channel = stack.enter_context(Connection(ours.detach()))
            request, shared = {**request, "channel": theirs.fileno()}, [theirs.fileno()]
            stack.enter_context(start_command(command, request, log, environ, pass_fds=shared))
            self._cleanup = stack.pop_all()
        self._is_ready = False

    @property
    def is_open(self) -> bool:
        return not self._channel.closed

    def close(self) -> None:
        self._cleanup.close()

    def await_ready(self, seconds: float) -> None:
        """Wait until its imports are done. If it fails first, `run` will report that."""
        self._channel.poll(0 if self._is_ready else seconds)

    def run(
        self,
        request: dict[str, Any],
        limits: JobLimits,
        log: Path,
        on_progress: Callable[[Any], None] = lambda _: None,
    ) -> Outcome:
        """Run a job in a fork. Each progress message restarts the time limit."""
        with scratch_folder() as scratch, contextlib.ExitStack() as unless_answered:
            unless_answered.callback(self.close)
            try:
                _send(self._channel, _Job(request, limits, str(scratch), str(log)))
                while self._channel.poll(limits.timeout_seconds + _GRACE_SECONDS):
                    message = json.loads(self._channel.recv_bytes())
                    if message == "ready":
                        self._is_ready = True
                    elif "progress" in message:
                        on_progress(message["progress"])
                    else:
                        unless_answered.pop_all()
                        return from_data(message["outcome"], Outcome)
            except (EOFError, ConnectionError):
                return Outcome(code="crash", reason="the process that starts its jobs has ended")
            return Outcome.of_timeout(limits)


def serve_forks(channel: int, do_job: Callable[[dict[str, Any], Path], object]) -> None:
    """The server's side. Each fork calls `do_job` with a request and a scratch folder."""
    os.set_inheritable(channel, False)
    with Connection(channel) as connection, contextlib.suppress(EOFError, ConnectionError):
        _send(connection, "ready")
        while True:
            job = from_data(json.loads(connection.recv_bytes()), _Job)
            _send(connection, {"outcome": _run(job, connection, do_job)})


def _run(
    job: _Job, connection: Connection, do_job: Callable[[dict[str, Any], Path], object]
) -> Outcome:
    def in_fork() -> object:
        connection.close()  # Or the supervisor would not notice the server's end.
        with open(job.log, "ab") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        return do_job(job.request, Path(job.scratch))

    def on_progress(what: object) -> None:
        _send(connection, {"progress": what})

    return run_forked_in(Path(job.scratch), in_fork, job.limits, on_progress)


def _send(connection: Connection, message: object) -> None:
    connection.send_bytes(json.dumps(to_data(message)).encode())
