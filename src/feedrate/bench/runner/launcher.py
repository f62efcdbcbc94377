"""Turns an adapter and a scenario into a child's job, and starts it on every node that it needs."""

import os
import site
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from feedrate.bench.result import FILTERED, WITH_RANKS, Scenario
from feedrate.bench.runner.adapter_info import AdapterInfo
from feedrate.bench.runner.environments import Environment, child_command, offline_prefix
from feedrate.bench.runner.plan import Plan
from feedrate.bench.runner.process import Interpreter
from feedrate.bench.runner.protocol import (
    Consumer,
    DataRole,
    JobData,
    JobSpec,
    OnStage,
    RankGroup,
    RemoteSpec,
)
from feedrate.bench.workloads.base import Workload
from feedrate.system.jobs.outcome import JobLimits, Outcome
from feedrate.system.machine import Machine
from feedrate.system.own_folder import cache_folder, digest, mark_used
from feedrate.system.plain_data import to_data
from feedrate.version import __version__

START_SECONDS = 30  # Allowed on top of a time limit, for importing torch.
_QUIET = {"AWS_EC2_METADATA_DISABLED": "true", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class NodeJob:
    """A job that the first node sends to the others, with what they need to launch it alike."""

    machine: Machine
    content: str
    """The digest of the first node's data."""
    target: str
    scenario: Scenario
    consumer: Consumer
    batch_size: int | None
    request: dict[str, Any]
    seconds: float
    group: RankGroup


@dataclass(frozen=True)
class JobLauncher:
    """Starts the jobs of one adapter in one scenario. `AdapterClient` makes results of them."""

    info: AdapterInfo
    plan: Plan
    scenario: Scenario = "local"
    remote: RemoteSpec | None = None
    consumer: Consumer | None = None
    """Replaces the plan's."""
    batch_size: int | None = None
    """Replaces the plan's."""

    @cached_property
    def environment(self) -> Environment:
        return Environment(self.info.requires)

    @property
    def versions(self) -> dict[str, str]:
        ours = {"feedrate": __version__} if self.info.is_ours else {}
        return ours | self.environment.versions() if self.environment.python else {}

    @property
    def log_file(self) -> Path:
        return self.plan.log_file(_slug(self.info.name))

    @cached_property
    def data(self) -> Workload:
        """The workload as this scenario has it, over all ranks."""
        plan = self.plan
        return replace(
            plan.data,
            batch_size=self.batch_size or plan.data.batch_size,
            where=plan.where if self.scenario in FILTERED else (),
            ranks=plan.ranks if self.scenario in WITH_RANKS else 1,
        )

    @property
    def pass_seconds(self) -> float:
        """The time limit for a pass over all of the data."""
        size = max(1, len(self.data) / 2000, self.data.summary.size_bytes / 5e8)
        return self.plan.options.timeout_seconds * size

    def job_data(self) -> dict[DataRole, JobData]:
        """Return the workloads. A conversion's folder is named for all that could change it."""
        plan, info, data = self.plan, self.info, self.plan.data
        adapter = (info.code_digest, info.class_name, self.versions, __version__)
        common = (adapter, data.recipe, data.task, data.shard_count, data.batch_size)
        stem, is_sorted = cache_folder("converted") / _slug(info.class_name), self._is_sorted
        real = JobData(
            str(plan.workload_file("sorted" if is_sorted else "real")),
            f"{stem}-{digest(common, data.summary.content, is_sorted)}",
            self.data.where,
        )
        if plan.marked is None:
            return {"real": real}
        marked = JobData(
            str(plan.workload_file("marked")),
            f"{stem}-{digest(common, 'marked', plan.marked.summary.content)}",
            plan.marked.where if self.data.where else (),
        )
        return {"marked": marked, "real": real}

    def interpreter(self, *, multi_node: bool = False) -> Interpreter:
        """Return how to start a child. A peer gets no network unless its job needs one."""
        command = child_command(self.environment.python or "")
        bucket = self.plan.bucket if self.remote else None
        # torch would otherwise start a thread for each CPU of the host, whatever we are granted.
        environ = {"OMP_NUM_THREADS": str(self.data.cpus), **os.environ, **_QUIET}
        environ |= bucket.environ() if bucket else {}
        if self.info.is_peer and not self.data.uses_network:
            command = command if bucket or multi_node else [*offline_prefix(), *command]
            # It must also leave no files in the user's home.
            environ |= {"PYTHONUSERBASE": site.getuserbase(), "HOME": str(cache_folder("home"))}
        environ |= self.data.environ() | _QUIET
        return Interpreter(tuple(command), frozenset((environ | self.info.environ).items()))

    def launch(
        self, request: dict[str, Any], seconds: float, on_stage: OnStage = lambda _: None
    ) -> Outcome:
        """Run a request in a child, and on the other nodes too if it needs their ranks."""
        group, nodes = self.plan.group() if self.scenario in WITH_RANKS else None, self.plan.nodes
        if not (nodes and group and _spans_nodes(request, group)):
            return self.launch_here(request, seconds, group, on_stage)
        self.send_to_other_nodes(request, seconds, group)
        outcome = self.launch_here(request, seconds, group, on_stage)
        # Wait after a failure too, so that no node is still in this job when the next one begins.
        failure = nodes.await_answers(2 * (seconds + START_SECONDS))
        if failure and outcome.code in (None, "time-limit"):
            return replace(outcome, code="other-rank", value=None, reason=failure)
        return outcome

    def launch_here(
        self,
        request: dict[str, Any],
        seconds: float,
        group: RankGroup | None,
        on_stage: OnStage = lambda _: None,
    ) -> Outcome:
        spec, limits = self._spec(group), JobLimits(seconds + START_SECONDS)
        for each in spec.data.values():
            mark_used(Path(each.folder))
        interpreter = self.interpreter(multi_node=bool(group and _spans_nodes(request, group)))
        message = {**request, "spec": to_data(spec)}
        return self.plan.children.run(interpreter, message, limits, self.log_file, on_stage)

    def send_to_other_nodes(
        self, request: dict[str, Any], seconds: float, group: RankGroup
    ) -> None:
        plan = self.plan
        assert plan.nodes
        job = NodeJob(
            machine=plan.machine,
            content=plan.data.summary.content,
            target=self.info.target,
            scenario=self.scenario,
            consumer=self.consumer or plan.consumer,
            batch_size=self.batch_size,
            request=request,
            seconds=seconds,
            group=group,
        )
        plan.nodes.send(to_data(job))

    @property
    def _is_sorted(self) -> bool:
        return self.scenario == "shuffle"

    def _spec(self, group: RankGroup | None) -> JobSpec:
        plan, batch_size = self.plan, self.data.batch_size
        charted = plan.batch_sizes if self.scenario == "local" else ()
        return JobSpec(
            target=self.info.target,
            data=self.job_data(),
            consumer=self.consumer or plan.consumer,
            batch_size=batch_size,
            other_batch_sizes=tuple(size for size in charted if size != batch_size),
            run_seconds=plan.options.run_seconds,
            timeout_seconds=plan.options.timeout_seconds,
            pass_seconds=self.pass_seconds,
            remote=self.remote,
            group=group,
            sorted_by_class=self._is_sorted,
        )


def _spans_nodes(request: dict[str, Any], group: RankGroup) -> bool:
    return group.nodes > 1 and request["job"] != "prepare"


def _slug(name: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else "-" for c in name)[:40]
