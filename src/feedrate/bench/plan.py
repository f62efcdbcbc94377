"""What a benchmark was asked to do, and the workload that follows from it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from feedrate.bench.assignment import Consumer
from feedrate.bench.data import BATCHES_PER_CPU, open_source, select
from feedrate.bench.marked import marked_twin
from feedrate.bench.recipe import for_validation
from feedrate.bench.remote.objects import UsersBucket
from feedrate.bench.workload import Workload
from feedrate.errors import InputError
from feedrate.measure import pagecache
from feedrate.measure.machine import describe_machine
from feedrate.records.bench import WorkloadFacts
from feedrate.records.machine import Machine
from feedrate.records.notice import Notice
from feedrate.records.timing import Link
from feedrate.storage.cache import cache_folder


@dataclass(frozen=True)
class Options:
    data: str | None = None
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


@dataclass(frozen=True)
class Plan:
    options: Options
    machine: Machine
    data: Workload
    facts: WorkloadFacts
    batch_sizes: tuple[int, ...]
    notices: tuple[Notice, ...]
    workload_file: Path
    marked_file: Path
    bucket: UsersBucket | None = None


def make_plan(options: Options) -> Plan:
    if options.cold and not pagecache.CAN_EVICT:
        raise InputError("--cold needs posix_fadvise, which this system lacks.")
    bucket = UsersBucket(options.bucket) if options.bucket else None
    if bucket and not bucket.endpoint.startswith("http://") and options.links != (Link(),):
        raise InputError("--latency and --bandwidth need a plain http:// endpoint, or no --bucket.")
    machine = describe_machine()
    source = open_source(
        options.data,
        options.size,
        options.samples,
        cpus=machine.cpus,
        batch_size=options.batch_size,
    )
    detection = source.recipe.crop == "around-boxes"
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
    data = Workload(chosen.catalog, source.recipe, batch_size, machine.cpus, bool(machine.gpus))
    facts = WorkloadFacts(
        name=source.name,
        task=data.task,
        samples=len(data),
        source_samples=len(source.catalog),
        classes=source.catalog.classes,
        size_bytes=chosen.size_bytes,
        content=chosen.content,
        transform=str(source.recipe),
        batch_size=batch_size,
        consumer=str(options.consumer),
    )
    notices = list(chosen.notices)
    if len(data) < BATCHES_PER_CPU / 2 * machine.cpus * batch_size:
        message = "An epoch has few batches for each CPU, so starting and ending it weigh heavily."
        notices.append(Notice("short-epoch", message, "Use more samples, or smaller batches."))

    files = cache_folder("bench") / "workload.npz", cache_folder("bench") / "marked.npz"
    data.save(files[0])
    marked_twin(data).save(files[1])
    sizes = source.batch_sizes if options.batch_sizes is None else options.batch_sizes
    return Plan(options, machine, data, facts, sizes, tuple(notices), *files, bucket)
