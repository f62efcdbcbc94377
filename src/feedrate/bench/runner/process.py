"""A child process that does one job for a contender, in that contender's environment."""

import contextlib
import os
import site
from collections.abc import Callable
from dataclasses import dataclass, replace

from feedrate.bench.runner.adapter_info import AdapterInfo
from feedrate.bench.runner.environments import child_command, offline_prefix
from feedrate.bench.runner.s3.bucket import UserBucket
from feedrate.system.jobs.outcome import Outcome
from feedrate.system.jobs.supervisor import StartedJob
from feedrate.system.own_folder import cache_folder

Report = Callable[[str], None]

_QUIET = {"AWS_EC2_METADATA_DISABLED": "true", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class AdapterProcess:
    """A child that has been started."""

    process: StartedJob
    call_others: Callable[[], None] = lambda: None
    hear_others: Callable[[], str] = lambda: ""
    """Other nodes that take part are told to start theirs, and say what went wrong there."""

    def finish(self, report: Report = lambda _: None) -> Outcome:
        self.call_others()
        outcome = self.process.finish(report)
        # Also after a failure here, so that no node is still in this job when the next begins.
        if (complaint := self.hear_others()) and outcome.code in (None, "time-limit"):
            return replace(outcome, code="other-rank", value=None, reason=complaint)
        return outcome


Starting = contextlib.AbstractContextManager[AdapterProcess]


def invocation(
    contender: AdapterInfo, python: str, cpus: int, bucket: UserBucket | None, *, joint: bool
) -> tuple[list[str], dict[str, str]]:
    """The command and its environment. A `joint` job has to reach other nodes."""
    command = child_command(python)
    # torch would otherwise start a thread for each CPU of the host, whatever we are granted.
    environ = {"OMP_NUM_THREADS": str(cpus), **os.environ, **_QUIET}
    environ |= bucket.environ() if bucket else {}
    if contender.is_peer:  # No network, and no files in the user's home.
        command = command if bucket or joint else [*offline_prefix(), *command]
        environ |= {"PYTHONUSERBASE": site.getuserbase(), "HOME": str(cache_folder("home"))}
    return command, environ | contender.environ
