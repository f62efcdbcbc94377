"""Calls a function that runs the user's code, in a fresh process under guard."""

import json
import os
import sys
from pathlib import Path
from typing import Any, TypeVar

from feedrate.bench.workloads.own import snapshot
from feedrate.errors import InputError
from feedrate.system.importing import load_target
from feedrate.system.jobs import child
from feedrate.system.jobs.outcome import JobLimits
from feedrate.system.jobs.supervisor import run_command
from feedrate.system.own_folder import cache_folder
from feedrate.system.plain_data import from_data

Result = TypeVar("Result")


def call_in_child(
    function: str, arguments: dict[str, Any], result: type[Result], what: str, seconds: float
) -> Result:
    """Call `module:name` on the store at the argument "address". An error names `what` failed."""
    (log := cache_folder("logs") / "your-code.log").write_bytes(b"")
    outcome = run_command(
        [sys.executable, "-P", "-m", __name__],
        {"function": function, "arguments": arguments},
        JobLimits(seconds),
        log=log,
        environ={**os.environ, **snapshot.environ(arguments["address"])},
    )
    if not outcome.ok:
        advice = "Raise --timeout if it is only slow. " * (outcome.code == "time-limit")
        reason = outcome.reason + "." * (not outcome.reason.endswith((".", "?")))
        raise InputError(f"cannot run {what}: {reason} {advice}Its output is in {log}")
    return from_data(outcome.value, result)


def _answer(folder: Path) -> object:
    asked = json.loads((folder / "request.json").read_text(encoding="ascii"))
    function: Any = load_target(asked["function"])
    return function(**asked["arguments"])


if __name__ == "__main__":
    scratch = Path(sys.argv[1])
    child.serve(lambda: _answer(scratch), scratch, child.take_lifeline_from_input())
