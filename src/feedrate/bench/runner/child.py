"""The program that runs in an adapter's environment. `system.jobs.child` has the protocol."""

import contextlib
import gc
import importlib
import json
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from feedrate.bench.runner.adapter_info import describe_in_child
from feedrate.bench.runner.environments import raise_loopback
from feedrate.bench.runner.protocol import JobSpec, RunLength
from feedrate.system.jobs import child
from feedrate.system.jobs.fork_server import serve_forks
from feedrate.system.plain_data import from_data


def do_job(request: dict[str, Any], scratch: Path) -> object:
    job = request["job"]
    if job == "install":
        return subprocess.run(request["command"], stdin=subprocess.DEVNULL).returncode
    if job == "describe":
        return describe_in_child(request["target"], request["workload"])

    _allow_many_open_files()
    raise_loopback()
    if job == "serve":
        _preload(request["modules"])
        serve_forks(request["channel"], partial(_do_adapter_job, forked=True))
        return None
    _preload(())
    return _do_adapter_job(request, scratch, forked=False)


def _preload(modules: Sequence[str]) -> None:
    gc.disable()  # Importing torch makes a million objects and no garbage.
    for module in (f"{__package__}.adapter_runner", *modules):
        with contextlib.suppress(Exception):  # The job that needs it will report the error.
            importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _do_adapter_job(request: dict[str, Any], scratch: Path, *, forked: bool) -> object:
    from feedrate.bench.runner.adapter_runner import AdapterRunner
    from feedrate.bench.runner.ranks import reseed
    from feedrate.bench.runner.s3.session import open_remote

    reseed()
    job, spec = request["job"], from_data(request["spec"], JobSpec)
    with open_remote(spec.remote) if spec.remote else contextlib.nullcontext() as remote:
        runner = AdapterRunner(spec, remote)
        arguments, on_stage = request["arguments"], partial(child.send, scratch, "progress")
        if job == "prepare":
            return runner.prepare(on_stage, **arguments)
        if job == "features":
            return runner.features(on_stage, **arguments)
        if job == "verify":
            return runner.verify_on_ranks(**arguments)
        if not spec.group:  # Ranks import it themselves, since a fork would lack its threads.
            runner.import_library()
        length = from_data(arguments["length"], RunLength)
        return runner.run(arguments["settings"], length, forked=forked)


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
