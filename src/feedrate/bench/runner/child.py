"""The program that runs in an adapter's environment. `system.jobs.child` has the protocol."""

import gc
import json
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from feedrate.bench.runner.adapter_info import describe_in_child
from feedrate.bench.runner.environments import raise_loopback
from feedrate.bench.runner.protocol import JobSpec
from feedrate.system.jobs import child
from feedrate.system.plain_data import from_data


def do_job(request: dict[str, Any], scratch: Path) -> object:
    job = request["job"]
    if job == "install":
        return subprocess.run(request["command"], stdin=subprocess.DEVNULL).returncode
    if job == "describe":
        return describe_in_child(request["target"], request["workload"])

    _allow_many_open_files()
    raise_loopback()
    gc.disable()  # Importing torch makes a million objects and no garbage.
    from feedrate.bench.runner.adapter_runner import AdapterRunner
    from feedrate.bench.runner.s3.session import open_remote

    spec = from_data(request["spec"], JobSpec)
    with open_remote(spec.remote) if spec.remote else nullcontext() as remote:
        runner = AdapterRunner(spec, remote)
        gc.freeze()
        gc.enable()
        arguments, on_stage = request["arguments"], partial(child.send, scratch, "progress")
        if job == "prepare":
            return runner.prepare(on_stage, **arguments)
        if job == "features":
            return runner.features(on_stage, **arguments)
        if job == "verify":
            return runner.verify_on_ranks(**arguments)
        if not spec.group:  # Ranks import it themselves, since a fork would lack its threads.
            runner.import_library()
        child.await_turn(scratch)
        return runner.run(**arguments)


def _allow_many_open_files() -> None:
    """Raise the limit. Each tensor in a queue holds a descriptor, so 1,024 is soon reached."""
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    asked = json.loads((folder / "request.json").read_text(encoding="ascii"))
    child.serve(lambda: do_job(asked, folder), folder, child.take_lifeline_from_input())
