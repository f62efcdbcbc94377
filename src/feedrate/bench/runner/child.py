"""The program that runs in a contender's environment. `system.jobs.child` has the protocol."""

import gc
import json
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from feedrate.bench.runner.adapter_info import describe
from feedrate.bench.runner.environments import raise_loopback
from feedrate.bench.runner.protocol import JobSpec
from feedrate.bench.workloads.images.workload import Workload
from feedrate.errors import InputError
from feedrate.system.jobs import child
from feedrate.system.plain_data import from_data


def answer(request: dict[str, Any], scratch: Path) -> object:
    if request["job"] == "install":
        return subprocess.run(request["command"], stdin=subprocess.DEVNULL).returncode
    if request["job"] == "describe":
        try:
            return describe(request["target"], Workload.load(request["workload"]))
        except InputError as mistake:
            return str(mistake)

    _allow_many_open_files()
    raise_loopback()
    gc.disable()  # Importing torch makes a million objects and no garbage.
    from feedrate.bench.runner.adapter_runner import AdapterRunner
    from feedrate.bench.runner.s3.session import visiting

    gc.freeze()
    gc.enable()
    assignment = from_data(request["assignment"], JobSpec)
    with visiting(assignment.faraway) if assignment.faraway else nullcontext() as visit:
        entrant = AdapterRunner(assignment, visit)
        arguments, report = request["arguments"], partial(child.send, scratch, "progress")
        if request["job"] == "prepare":
            return entrant.prepare(report, **arguments)
        if request["job"] == "features":
            return entrant.features(report, **arguments)
        if request["job"] == "verify":
            return entrant.verify_ranks(**arguments)
        entrant.import_library()
        child.await_turn(scratch)
        return entrant.run(**arguments)


def _allow_many_open_files() -> None:
    """Each tensor in a queue holds a descriptor, and a shell's usual 1,024 is soon reached."""
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    asked = json.loads((folder / "request.json").read_text(encoding="ascii"))
    child.serve(lambda: answer(asked, folder), folder, child.take_lifeline_from_input())
