"""Runs an adapter's jobs in processes of their own.

Importing torch takes longer than a run does. So on Linux each environment has one server, which
imports it once and is forked for each job. Elsewhere each job is a new interpreter.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feedrate.bench.runner.protocol import OnStage
from feedrate.system.jobs.fork_server import ForkServer
from feedrate.system.jobs.outcome import JobLimits, Outcome
from feedrate.system.jobs.supervisor import run_command
from feedrate.system.watchdog import free_memory_bytes

_MEMORY_A_SERVER = 2 * 10**9  # An idle server holds a fifth of this, and the rest is for the job.
_FORKS = sys.platform == "linux"


@dataclass(frozen=True)
class Interpreter:
    """How to start a child. Jobs with equal ones share a server."""

    command: tuple[str, ...]
    environ: frozenset[tuple[str, str]]


class ChildProcesses:
    """Starts the jobs of one benchmark. Closing it ends the servers."""

    def __init__(self, modules: Sequence[str]) -> None:
        """`modules` are what every job will import."""
        self._modules = modules
        self._servers: dict[Interpreter, ForkServer] = {}  # The latest used comes last.
        self._most = max(free_memory_bytes() // _MEMORY_A_SERVER, 1)

    def warm_up(self, logs: dict[Interpreter, Path], seconds: float) -> None:
        """Start servers side by side, and wait until they are idle and can disturb no timing."""
        wanted = list(logs)[: self._most] if _FORKS else []
        for server in [self._server(each, logs[each]) for each in wanted]:
            if server.is_open:
                server.await_ready(seconds)

    def run(
        self,
        interpreter: Interpreter,
        request: dict[str, Any],
        limits: JobLimits,
        log: Path,
        on_stage: OnStage,
    ) -> Outcome:
        if _FORKS:
            return self._server(interpreter, log).run(request, limits, log, on_stage)
        command, environ = interpreter.command, dict(interpreter.environ)
        return run_command(command, request, limits, log=log, environ=environ, on_progress=on_stage)

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()

    def _server(self, interpreter: Interpreter, log: Path) -> ForkServer:
        server = self._servers.pop(interpreter, None)
        if not (server and server.is_open):
            while len(self._servers) >= self._most:
                self._servers.pop(next(iter(self._servers))).close()
            request, environ = {"job": "serve", "modules": self._modules}, dict(interpreter.environ)
            server = ForkServer(interpreter.command, request, log=log, environ=environ)
        self._servers[interpreter] = server
        return server
