"""Opens the workload, and checks that it allows the scenarios that were asked for."""

import math
from collections.abc import Iterator
from dataclasses import replace

from feedrate.bench.result import Link
from feedrate.bench.runner.nodes import TorchrunNodes
from feedrate.bench.runner.plan import BenchOptions, Plan
from feedrate.bench.runner.protocol import Consumer
from feedrate.bench.runner.s3.bucket import UserBucket
from feedrate.bench.scenarios import paper
from feedrate.bench.workloads import open_workload
from feedrate.bench.workloads.base import BATCHES_PER_CPU, Workload
from feedrate.catalog.labels import refuse_unknown
from feedrate.errors import InputError
from feedrate.notices import Notice
from feedrate.system import pagecache
from feedrate.system.machine import Machine, describe_machine
from feedrate.units import format_count


def make_plan(
    options: BenchOptions, nodes: TorchrunNodes | None = None, leader: Machine | None = None
) -> Plan:
    """Plan a benchmark, and save its workloads for the children.

    A node that follows plans for the `leader`'s machine, so that both have the same shards.
    """
    if options.runs and options.budget_seconds:
        raise InputError("--runs and --budget both say when the rounds end. Give one of them.")
    if options.run_seconds > options.timeout_seconds / 4:
        raise InputError("--run-time may be a quarter of --timeout at most. Raise --timeout too.")
    if options.cold and not pagecache.CAN_EVICT:
        raise InputError("--cold needs posix_fadvise, which this system lacks.")
    bucket = UserBucket(options.bucket) if options.bucket else None
    if bucket and not bucket.endpoint.startswith("http://") and options.links != (Link(),):
        raise InputError("--latency and --bandwidth need a plain http:// endpoint, or no --bucket.")
    machine = leader or describe_machine()
    if options.paper:
        options = paper.with_defaults(options, machine)
    per_node, node_count = (nodes.per_node, nodes.count) if nodes else (options.ranks, 1)
    if 0 < len(machine.gpus) < per_node:
        gpus = format_count(len(machine.gpus), "GPU")
        raise InputError(f"{per_node} ranks need a GPU each, and this machine has {gpus}.")

    # A file that is read twice is warm the second time, so cold runs repeat no sample.
    data = open_workload(replace(options.workload, cpus=machine.cpus, repeat=not options.cold))
    # There are two shards for each CPU, and equally many for each rank.
    ranks = per_node * node_count
    shard_count = math.ceil(max(8, 2 * machine.cpus * node_count) / ranks) * ranks
    data = replace(data, cpus=machine.cpus, gpu=bool(machine.gpus), shard_count=shard_count)
    by_class = _sorted_by_class(data) if options.shuffle else None
    where = _class_numbers(
        data, paper.labels_for(options, data) if options.paper else options.where
    )
    plan = Plan(
        options=options,
        machine=machine,
        data=data,
        marked=replace(data, where=where).marked(),
        consumer=_consumer(options, data),
        batch_sizes=data.usual_batch_sizes if options.batch_sizes is None else options.batch_sizes,
        where=where,
        bucket=bucket,
        nodes=nodes,
    )
    if plan.ranks > 1 and len(data) < plan.fewest_for_ranks:
        raise InputError(
            f"an epoch of {len(data):,} samples is less than two batches for each rank. "
            f"Raise --samples to {plan.fewest_for_ranks:,}."
        )
    data.save(plan.workload_file("real"))
    if plan.marked is not None:
        plan.marked.save(plan.workload_file("marked"))
    if by_class is not None:
        by_class.save(plan.workload_file("sorted"))
    return replace(plan, notices=(*data.summary.notices, *_short_epoch_notices(plan)))


def _sorted_by_class(data: Workload) -> Workload:
    if (by_class := data.sorted_by_class()) is None or len(by_class.classes) < 2:
        title = data.summary.title
        raise InputError(f"--shuffle sorts samples by their class, which {title} lacks.")
    return by_class


def _class_numbers(data: Workload, labels: tuple[str, ...]) -> tuple[int, ...]:
    if not labels:
        return ()
    if not data.classes:
        raise InputError("--where filters by label, and these samples have none.")
    refuse_unknown(labels, data.classes)
    return tuple(sorted({data.classes.index(label) for label in labels}))


def _consumer(options: BenchOptions, data: Workload) -> Consumer:
    if options.model is None:
        return Consumer(options.step_seconds)
    if data.model is None or data.model.name != options.model:
        remedy = f"Use --model {data.model.name}." if data.model else "Use --step."
        raise InputError(f"{options.model} cannot train on {data.summary.title}. {remedy}")
    return Consumer(model=data.model)


def _short_epoch_notices(plan: Plan) -> Iterator[Notice]:
    data, remedy = plan.data, "Use more samples, or smaller batches."
    if len(data) < BATCHES_PER_CPU / 2 * data.cpus * data.batch_size:
        message = "An epoch has few batches for each CPU, so starting and ending it weigh heavily."
        yield Notice("short-epoch", message, "" if "loader" in data.kinds else remedy)
    kept = f"The filter keeps {format_count(plan.kept, 'sample')}"
    if plan.where and plan.ranks > 1 and "filtered-ranks" not in plan.scenarios:
        yield Notice("short-filter", f"{kept}, too few to split between the ranks.", remedy)
    elif plan.where and plan.kept < 2 * data.cpus * data.batch_size:
        yield Notice("short-filter", f"{kept}, so its table mostly ranks starting up.", remedy)
