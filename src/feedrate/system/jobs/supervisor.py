"""Runs a job in a process of its own, under a time limit and a memory watchdog.

`feedrate.system.jobs.child` states the protocol. However the job ends, no process of it is left.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from feedrate.system.forking import fork
from feedrate.system.gpus import has_touched_cuda
from feedrate.system.jobs import child
from feedrate.system.jobs.outcome import JobLimits, Outcome
from feedrate.system.processes import end_processes, is_forkserver, process_tree
from feedrate.system.scratch import scratch_folder
from feedrate.system.watchdog import Watchdog


def can_fork() -> bool:
    """Whether a fork of this process could run a loader."""
    if sys.platform != "linux":  # On macOS, system libraries do not survive a fork.
        return False
    if threading.current_thread() is not threading.main_thread():
        return False
    if has_touched_cuda():
        return False
    return not any(map(is_forkserver, psutil.Process().children()))


def run_forked(job: Callable[[], object], limits: JobLimits) -> Outcome:
    """Run a job in a copy of this process. Its memory is counted together with ours."""
    with scratch_folder() as scratch:
        return run_forked_in(scratch, job, limits)


def run_forked_in(
    scratch: Path,
    job: Callable[[], object],
    limits: JobLimits,
    on_progress: Callable[[Any], None] = lambda _: None,
) -> Outcome:
    """As `run_forked`, with a scratch folder that the caller owns, and can send progress to."""
    child.flush_output()
    tree = _JobTree(limits, with_us=True)
    with contextlib.ExitStack() as pipe:
        lifeline, held = os.pipe()
        pipe.callback(os.close, held)

        def in_child() -> None:
            os.close(held)
            _lead_a_group()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            child.serve(job, scratch, lifeline)

        pid = fork(in_child)
        os.close(lifeline)
        return _supervise(_Fork(pid), tree, scratch, limits, on_progress)


def _lead_a_group() -> None:
    """Become a process group that can be killed as one, and stay in the caller's session.

    Linux shares the CPUs out between sessions first (see "autogroup" in sched(7)). In a session of
    its own, a trial would get more of a crowded machine than the training that it stands for.
    """
    os.setpgid(0, 0)
    for stop in (signal.SIGTTIN, signal.SIGTTOU):  # A terminal stops a background group's access.
        signal.signal(stop, signal.SIG_IGN)


def run_command(
    command: Sequence[str],
    request: object,
    limits: JobLimits,
    *,
    log: Path,
    environ: Mapping[str, str],
    on_progress: Callable[[Any], None] = lambda _: None,
) -> Outcome:
    """Run a program that calls `child.serve`. Each progress message restarts the time limit."""
    tree = _JobTree(limits, with_us=False)
    with start_command(command, request, log, environ) as (process, scratch):
        return _supervise(process, tree, scratch, limits, on_progress)


@contextlib.contextmanager
def start_command(
    command: Sequence[str],
    request: object,
    log: Path,
    environ: Mapping[str, str],
    pass_fds: Sequence[int] = (),
) -> Iterator[tuple["subprocess.Popen[bytes]", Path]]:
    """Start a program, and yield it with its last argument: a scratch folder with `request.json`.

    Its standard input is the pipe whose closing kills it.
    """
    with scratch_folder() as scratch, open(log, "ab") as output:
        (scratch / "request.json").write_text(json.dumps(request), encoding="ascii")
        with subprocess.Popen(
            [*command, str(scratch)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**environ, child.LOGGED: "1"},
            start_new_session=True,
            pass_fds=pass_fds,
        ) as process:
            try:
                yield process, scratch
            finally:
                if process.poll() is None:
                    end_processes(process_tree(process.pid), group=process.pid)


class _Fork:
    """A forked child, with the part of `subprocess.Popen`'s interface that supervising needs."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int | None:
        return self._reap(0)

    def _reap(self, flags: int) -> int | None:
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, flags)
                self._status = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # The program ignores SIGCHLD, so the status is lost.
                self._status = 0
        return self._status


class _JobTree:
    """The processes of a job, and the watchdog on their memory."""

    def __init__(self, limits: JobLimits, *, with_us: bool) -> None:
        self.root: int | None = None
        self._us = [psutil.Process()] if with_us else []
        self._seen: set[psutil.Process] = set()  # Orphans leave the tree, and must still be ended.
        self.watchdog = Watchdog(self._members, limits.max_memory_bytes)

    def end(self) -> None:
        self._members()
        end_processes(self._seen, group=self.root)

    def _members(self) -> list[psutil.Process]:
        self._seen.update(found := process_tree(self.root) if self.root else [])
        return [*self._us, *found]


def _supervise(
    process: "_Fork | subprocess.Popen[bytes]",
    tree: _JobTree,
    scratch: Path,
    limits: JobLimits,
    on_progress: Callable[[Any], None] = lambda _: None,
) -> Outcome:
    tree.root, watchdog = process.pid, tree.watchdog
    try:
        deadline = time.monotonic() + limits.timeout_seconds
        messages = _MessageReader(scratch / child.MESSAGES)
        while True:
            status = process.poll()  # Before reading, so that a final message is not missed.
            for message in messages.take():
                if "value" in message:
                    return Outcome(message["value"], peak_memory_bytes=watchdog.peak_bytes)
                if "error" in message:
                    return Outcome(None, *message["error"])
                deadline = time.monotonic() + limits.timeout_seconds
                on_progress(message["progress"])
            if status is not None:
                return Outcome(code="crash", reason=_describe_exit(status))
            if overflow := watchdog.check():
                return Outcome(None, "memory-limit", overflow, watchdog.peak_bytes)
            if time.monotonic() > deadline:
                return Outcome.of_timeout(limits)
            time.sleep(watchdog.pause_seconds)
    finally:
        tree.end()
        process.wait()


class _MessageReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        path.touch()
        self._read = 0

    def take(self) -> list[dict[str, Any]]:
        """Return the messages that have been completed since the last call."""
        with open(self._path, "rb") as file:
            file.seek(self._read)
            *lines, _ = file.read().split(b"\n")
        self._read += sum(len(line) + 1 for line in lines)
        return [json.loads(line) for line in lines]


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"the process ended with exit status {status}"
    return f"the process was killed by signal {-status} ({signal.strsignal(-status)})"
