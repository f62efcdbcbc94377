"""Starts the child processes that do an adapter's jobs, and runs several of them back to back."""

import contextlib
import os
import site
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from feedrate.bench.runner.adapter_info import AdapterInfo
from feedrate.bench.runner.environments import child_command, offline_prefix
from feedrate.bench.runner.protocol import OnStage
from feedrate.bench.runner.s3.bucket import UserBucket
from feedrate.bench.workloads.base import Workload
from feedrate.system.jobs.outcome import Outcome
from feedrate.system.jobs.supervisor import StartedJob
from feedrate.system.own_folder import cache_folder
from feedrate.system.watchdog import free_memory_bytes

Item = TypeVar("Item")

_QUIET = {"AWS_EC2_METADATA_DISABLED": "true", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_MEMORY_A_START = 2 * 10**9  # A waiting process holds a fifth of this, and the rest is for the run.
_MOST_STARTS = 24


@dataclass(frozen=True)
class AdapterProcess:
    """A child that has been started, and its counterparts on other nodes if it has any."""

    child: StartedJob
    start_other_nodes: Callable[[], None] = lambda: None
    await_other_nodes: Callable[[], str] = lambda: ""
    """Returns what went wrong on another node, or an empty string."""

    def finish(self, on_stage: OnStage = lambda _: None) -> Outcome:
        """Let the child do its job, and wait for the outcome."""
        self.start_other_nodes()
        outcome = self.child.finish(on_stage)
        # Wait after a failure too, so that no node is still in this job when the next one begins.
        if (failure := self.await_other_nodes()) and outcome.code in (None, "time-limit"):
            return replace(outcome, code="other-rank", value=None, reason=failure)
        return outcome


ProcessContext = contextlib.AbstractContextManager[AdapterProcess]
"""Starts a child when it is entered, and leaves none of its processes when it is left."""


def command_and_environ(
    info: AdapterInfo, python: str, data: Workload, bucket: UserBucket | None, *, multi_node: bool
) -> tuple[list[str], dict[str, str]]:
    """Return how to start a child. A peer gets no network unless its job needs one."""
    command = child_command(python)
    # torch would otherwise start a thread for each CPU of the host, whatever we are granted.
    environ = {"OMP_NUM_THREADS": str(data.cpus), **os.environ, **_QUIET}
    environ |= bucket.environ() if bucket else {}
    if info.is_peer and not data.uses_network:
        command = command if bucket or multi_node else [*offline_prefix(), *command]
        # It must also leave no files in the user's home.
        environ |= {"PYTHONUSERBASE": site.getuserbase(), "HOME": str(cache_folder("home"))}
    return command, environ | info.environ


def back_to_back(
    items: Sequence[Item],
    start: Callable[[Item], ProcessContext],
    run: Callable[[Item, AdapterProcess, float], None],
) -> None:
    """Start a process for each item, and once all are idle, run them one after the other.

    A shared machine's speed drifts within seconds, so runs are most comparable when they are close
    in time. `run` is also given each process's share of the seconds that starting took.
    """
    at_once = max(min(free_memory_bytes() // _MEMORY_A_START, _MOST_STARTS), 1)
    for first in range(0, len(items), at_once):
        with contextlib.ExitStack() as stack:
            began, some = time.monotonic(), items[first : first + at_once]
            processes = [stack.enter_context(start(item)) for item in some]
            for process in processes:
                process.child.await_ready()
            start_seconds = (time.monotonic() - began) / len(processes)
            for item, process in zip(some, processes, strict=True):
                run(item, process, start_seconds)
