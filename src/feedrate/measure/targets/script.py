"""Runs an unedited command up to its training loader's first batch, and works on that loader.

This side writes a `Request` into a scratch folder and starts the command. `script_hooks` answers
from inside it.
"""

import os
import pickle
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from feedrate.errors import InputError, RunError
from feedrate.system.foreground import exit_like
from feedrate.system.injection import import_failure, run_with_hooks
from feedrate.system.scratch import scratch_folder

Result = TypeVar("Result")
REQUEST, ANSWER, PASSED = "request", "answer", "passed"
"""Files in the folder. The last has a line for each loader that was not taken."""
_STANDARD_ERROR = 2


@dataclass(frozen=True)
class Request:
    action: Callable[[Any], Any]
    nth_loader: int | None
    caller: int
    """The process that started the command."""


def with_scripts_loader(
    command: Sequence[str], action: Callable[[Any], Result], nth_loader: int | None
) -> Result:
    with scratch_folder() as folder:
        (folder / REQUEST).write_bytes(pickle.dumps(Request(action, nth_loader, os.getpid())))
        sys.stderr.flush()
        status = run_with_hooks(command, f"{__name__}_hooks", folder, {}, _STANDARD_ERROR)
        if (folder / ANSWER).exists():
            answer: Result | BaseException = pickle.loads((folder / ANSWER).read_bytes())
            if isinstance(answer, BaseException):
                raise answer
            return answer
        failure = import_failure(folder)
        passed = (folder / PASSED).read_text("utf-8") if (folder / PASSED).exists() else ""
    name = f"`{shlex.join(command)}`"
    if failure:
        raise InputError(f"{failure} Install it there.")
    if -status in (signal.SIGINT, signal.SIGTERM):
        exit_like(status)
    if status:
        raise RunError(f"{name} ended with status {status}, before its loader was measured.")
    if passed:
        loaders = "; ".join(dict.fromkeys(passed.splitlines()))
        wanted = f"loader {nth_loader}" if nth_loader else "a training loader"
        raise InputError(
            f"{name} ended without using {wanted}. Choose one with --nth-loader: {loaders}."
        )
    raise InputError(
        f"{name} ended without using a DataLoader. Python's -I, -E and -S keep feedrate out."
    )
