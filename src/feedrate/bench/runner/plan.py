"""What a benchmark was asked to do, and the workload that follows from it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from feedrate.bench.link import Link
from feedrate.bench.result import Scenario, WorkloadFacts
from feedrate.bench.runner.nodes import Nodes
from feedrate.bench.runner.protocol import Consumer, RankGroup
from feedrate.bench.runner.s3.bucket import UserBucket
from feedrate.bench.runner.shuffling import sorted_twin
from feedrate.bench.workloads.images.marked import marked_twin
from feedrate.bench.workloads.images.noise import PAPER_SAMPLES
from feedrate.bench.workloads.images.recipe import for_validation
from feedrate.bench.workloads.images.selection import BATCHES_PER_CPU, Source, open_source, select
from feedrate.bench.workloads.images.workload import Workload
from feedrate.catalog.labels import refuse_unknown
from feedrate.catalog.request import Request
from feedrate.errors import InputError
from feedrate.notices import Notice
from feedrate.system import pagecache
from feedrate.system.machine import Machine, describe_machine
from feedrate.system.own_folder import cache_folder
from feedrate.units import format_count

_PAPER_FILTERS = (("pizza", "couch", "cat"), ("dog", "truck"), ("0", "13"))


@dataclass(frozen=True)
class BenchOptions:
    data: str | None = None
    request: Request = field(default_factory=Request)
    """How to read it."""
    loaders: tuple[str, ...] = ()
    samples: float | None = None
    """Infinite for all of them."""
    size: int | None = None
    validation: bool = False
    batch_size: int | None = None
    batch_sizes: tuple[int, ...] | None = None
    consumer: Consumer = field(default_factory=Consumer)
    runs: int | None = None
    """None for five, and more where a ranking is still in doubt."""
    run_seconds: float = 2
    timeout_seconds: float = 120
    install: bool = False
    cold: bool = False
    skip_bad: bool = False
    fresh: bool = False
    links: tuple[Link, ...] = ()
    """With any, the remote experiment follows."""
    bucket: str | None = None
    epochs: int = 2
    """Of a remote run."""
    where: tuple[str, ...] = ()
    """The labels to keep in the filtered scenario."""
    ranks: int = 1
    shuffle: bool = False
    features: bool = False
    paper: bool = False


@dataclass(frozen=True)
class Plan:
    options: BenchOptions
    machine: Machine
    data: Workload
    facts: WorkloadFacts
    batch_sizes: tuple[int, ...]
    notices: tuple[Notice, ...]
    folder: Path
    """Where the workloads are saved."""
    bucket: UserBucket | None = None
    where: tuple[int, ...] = ()
    nodes: Nodes | None = None

    @property
    def workload_file(self) -> Path:
        return self.folder / "workload.npz"

    @property
    def marked_file(self) -> Path:
        return self.folder / "marked.npz"

    @property
    def sorted_file(self) -> Path:
        return self.folder / "sorted.npz"

    @property
    def ranks(self) -> int:
        return self.group().size

    @property
    def fewest_for_ranks(self) -> int:
        return 2 * self.ranks * self.data.batch_size

    @cached_property
    def kept(self) -> int:
        return len(replace(self.data, where=self.where).kept())

    @property
    def scenarios(self) -> list[Scenario]:
        """Those that take turns in a round."""
        options, filtered, parallel = self.options, bool(self.where), self.ranks > 1
        asked: dict[Scenario, bool] = {"local": True, "cold": options.cold, "filtered": filtered}
        asked |= {
            "ranks": parallel,
            "filtered-ranks": filtered and parallel and self.kept >= self.fewest_for_ranks,
        }
        asked |= {"shuffle": options.shuffle}
        return [scenario for scenario, is_asked in asked.items() if is_asked]

    def group(self) -> RankGroup:
        return self.nodes.group() if self.nodes else RankGroup(self.options.ranks)

    def log(self, name: str) -> Path:
        node = f"-node{self.nodes.node}" if self.nodes and self.nodes.node else ""
        return cache_folder("logs") / f"{name}{node}.log"


def make_plan(
    options: BenchOptions, nodes: Nodes | None = None, leader: Machine | None = None
) -> Plan:
    """A node that follows plans for its `leader`, so that both have the same samples and shards."""
    if options.cold and not pagecache.CAN_EVICT:
        raise InputError("--cold needs posix_fadvise, which this system lacks.")
    bucket = UserBucket(options.bucket) if options.bucket else None
    if bucket and not bucket.endpoint.startswith("http://") and options.links != (Link(),):
        raise InputError("--latency and --bandwidth need a plain http:// endpoint, or no --bucket.")
    machine = leader or describe_machine()
    if options.paper and options.samples is None:
        options = replace(options, samples=math.inf if options.data else PAPER_SAMPLES)
    source = open_source(
        options.data,
        options.size,
        options.samples,
        request=options.request,
        cpus=machine.cpus,
        batch_size=options.batch_size,
    )
    detection = source.recipe.crop == "around-boxes"
    if options.paper:
        options = with_protocol(options, source, machine)
    per_node = nodes.per_node if nodes else options.ranks
    if 0 < len(machine.gpus) < per_node:
        gpus = format_count(len(machine.gpus), "GPU")
        raise InputError(f"{per_node} ranks need a GPU each, and this machine has {gpus}.")
    if options.shuffle and (detection or len(source.classes) < 2):
        raise InputError(f"--shuffle sorts samples by their class, which {source.name} lacks.")
    if options.validation:
        if detection:
            raise InputError("--validation is ImageNet's recipe, and cannot carry boxes along.")
        source = replace(source, recipe=for_validation(options.size))
    if options.consumer.model not in (None, fitting := "fasterrcnn" if detection else "resnet18"):
        raise InputError(
            f"{options.consumer} cannot train on {source.name}. Use --model {fitting}."
        )
    # A file that is read twice is warm the second time, so cold runs repeat nothing.
    chosen = select(source, options.samples, skip_bad=options.skip_bad, repeat=not options.cold)
    batch_size = source.batch_size
    count = nodes.count if nodes else 1
    # Two shards for each CPU, and the same number for each rank.
    shards = math.ceil(max(8, 2 * machine.cpus * count) / (per_node * count)) * per_node * count
    gpu = bool(machine.gpus)
    data = Workload(chosen.samples, source.recipe, batch_size, machine.cpus, gpu, shards)
    where = _classes(data, options.where)
    facts = WorkloadFacts(
        name=source.name,
        task=data.task,
        samples=len(data),
        source_samples=len(source.catalog),
        classes=source.classes,
        size_bytes=chosen.size_bytes,
        content=chosen.content,
        transform=str(source.recipe),
        batch_size=batch_size,
        consumer=str(options.consumer),
    )
    folder = cache_folder("bench") / f"node-{nodes.node if nodes else 0}"
    folder.mkdir(exist_ok=True)
    sizes = source.batch_sizes if options.batch_sizes is None else options.batch_sizes
    plan = Plan(options, machine, data, facts, sizes, (), folder, bucket, where, nodes)
    if plan.ranks > 1 and len(data) < plan.fewest_for_ranks:
        raise InputError(
            f"an epoch of {len(data):,} samples is less than two batches for each rank. "
            f"Raise --samples to {plan.fewest_for_ranks:,}."
        )
    plan = replace(plan, notices=(*chosen.notices, *_too_few(plan)))
    data.save(plan.workload_file)
    marked_twin(data).save(plan.marked_file)
    if options.shuffle:
        sorted_twin(data).save(plan.sorted_file)
    return plan


def _too_few(plan: Plan) -> Iterator[Notice]:
    data, remedy = plan.data, "Use more samples, or smaller batches."
    if len(data) < BATCHES_PER_CPU / 2 * data.cpus * data.batch_size:
        message = "An epoch has few batches for each CPU, so starting and ending it weigh heavily."
        yield Notice("short-epoch", message, remedy)
    kept = f"The filter keeps {format_count(plan.kept, 'sample')}"
    if plan.where and plan.ranks > 1 and "filtered-ranks" not in plan.scenarios:
        yield Notice("short-filter", f"{kept}, too few to split between the ranks.", remedy)
    elif plan.where and plan.kept < 2 * data.cpus * data.batch_size:
        yield Notice("short-filter", f"{kept}, so its table mostly ranks starting up.", remedy)


def with_protocol(options: BenchOptions, source: Source, machine: Machine) -> BenchOptions:
    """What the benchmark paper's protocol adds to the options that were given."""
    classes = source.classes
    if not classes:
        raise InputError(f"--preset paper filters by label, and {source.name} has none.")
    filters = [labels for labels in _PAPER_FILTERS if set(labels) <= set(classes)]
    return replace(
        options,
        where=options.where or (filters[0] if filters else classes[:2]),
        ranks=options.ranks if options.ranks > 1 or len(machine.gpus) == 1 else 2,
        links=options.links or (Link(0.03),),
        runs=options.runs or 3,
        batch_sizes=options.batch_sizes or (),
    )


def _classes(data: Workload, labels: tuple[str, ...]) -> tuple[int, ...]:
    if not labels:
        return ()
    if not data.samples.classes:
        raise InputError("--where filters by label, and these samples have none.")
    refuse_unknown(labels, data.samples.classes)
    return tuple(sorted({data.samples.classes.index(label) for label in labels}))
