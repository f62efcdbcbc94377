"""The child's side of a supervised process.

The protocol: the supervisor makes a scratch folder, and the child appends one JSON object a line to
the file `messages` in it. `{"progress": ...}` may come any number of times, and then one of
`{"value": ...}` and `{"error": [code, message]}`. A child that ends with neither has crashed.

The child leads a process group of its own, and holds the reading end of a pipe whose writing end
only the supervisor has. When the supervisor dies, even by `kill -9`, the group dies with it.
"""

import contextlib
import json
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from feedrate.errors import failure_code, summarise
from feedrate.system.plain_data import to_data
from feedrate.system.processes import kill_when_closed

MESSAGES = "messages"
LOGGED = "FEEDRATE_LOGGED"
"""Set for a child whose output goes to a log, where a traceback is welcome."""


def serve(job: Callable[[], object], scratch: Path, lifeline: int) -> NoReturn:
    """Run a job, report how it ended, and exit without running anyone's exit handlers."""
    pid = os.getpid()
    try:
        _die_with_supervisor(lifeline)
        # Temporary files of a job that is killed then go away with the scratch folder.
        os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
        kind, content = "value", to_data(job())
    except BaseException as error:
        if os.environ.get(LOGGED):
            traceback.print_exc()
        kind, content = "error", [failure_code(error), summarise(error)]
    try:
        if os.getpid() == pid:  # Not a process that the job forked and let run on.
            flush_output()
            send(scratch, kind, content)
    finally:
        os._exit(0)


def take_lifeline_from_input() -> int:
    """Move the lifeline off standard input, so that nothing reads or closes it."""
    lifeline = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return lifeline


def send(scratch: Path, kind: str, content: object) -> None:
    with open(scratch / MESSAGES, "a", encoding="ascii") as file:
        file.write(json.dumps({kind: to_data(content)}) + "\n")


def flush_output() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(OSError, ValueError):
            if stream is not None:
                stream.flush()


def _die_with_supervisor(lifeline: int) -> None:
    if sys.platform == "linux":
        kill_when_closed(lifeline, -os.getpgrp())
        with contextlib.suppress(BlockingIOError):
            os.read(lifeline, 1)
            os._exit(1)  # It had closed already.
    else:
        threading.Thread(target=_watch, args=(lifeline,), daemon=True).start()


def _watch(lifeline: int) -> None:
    os.read(lifeline, 1)
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
