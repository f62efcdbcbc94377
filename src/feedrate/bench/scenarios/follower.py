"""The part of every node but the first under torchrun. `runner.nodes` has the protocol."""

import contextlib

from feedrate.bench.runner.adapter_info import AdapterInfo, describe_all
from feedrate.bench.runner.client import AdapterClient
from feedrate.bench.runner.launcher import NodeJob
from feedrate.bench.runner.nodes import TorchrunNodes
from feedrate.bench.runner.plan import BenchOptions, Plan
from feedrate.bench.runner.protocol import OnStage
from feedrate.bench.scenarios.planning import make_plan
from feedrate.errors import InputError, RunError
from feedrate.system.plain_data import from_data


def follow(nodes: TorchrunNodes, options: BenchOptions, on_stage: OnStage) -> None:
    """Do the first node's jobs until it has no more."""
    plan: Plan | None = None
    infos: dict[str, AdapterInfo] = {}
    with contextlib.ExitStack() as cleanup:
        for message in nodes.jobs():
            job = from_data(message, NodeJob)
            try:
                # Not before the first job: the first node may be filling a cache that we share.
                if plan is None:
                    plan = make_plan(options, nodes, job.machine)
                    cleanup.callback(plan.children.close)
                if plan.data.summary.content != job.content:
                    raise InputError("its data is not the first node's")
                if job.target not in infos:
                    (infos[job.target],) = describe_all([job.target], plan)
                info = infos[job.target]
                on_stage(f"{info.name}: {job.request['job']}")
                client = AdapterClient(
                    info, plan, job.scenario, consumer=job.consumer, batch_size=job.batch_size
                )
                nodes.answer(client.follow(job))
            except (InputError, RunError, OSError) as error:
                nodes.answer(str(error))
