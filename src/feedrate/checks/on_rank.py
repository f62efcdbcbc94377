"""Runs every check on one rank's loader, within a time limit."""

import contextlib
import time
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import xxhash
from torch.utils import data

from feedrate.checks import dataset_state, failures, labels, passes, replica, samples, workers
from feedrate.checks.open_files import OpenFiles
from feedrate.checks.passes import Reader, SamplePass
from feedrate.checks.previews import Previewer
from feedrate.checks.result import Finding, Preview
from feedrate.checks.samples import RankSamples
from feedrate.loader.order.samplers import layers
from feedrate.loader.workers.protocol import TimedOut
from feedrate.measure.torch_loader import batches_of_keys, epoch_batches, is_stream
from feedrate.units import format_count

_COMPARED = 100_000
_FEWEST_TO_PASS = 32  # Samples, of an epoch that has more.
# A sampler may fill each batch from two classes on purpose, which halves the mixing.
_LEAST_MIXING = {"stream": 0.8, "indexed": 0.45}


@dataclass
class RankFindings:
    findings: list[Finding] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    loaded: int = 0
    share: RankSamples = field(default_factory=lambda: RankSamples([]))
    stated: int | None = None
    """A stream's length, which may be that of all ranks together."""
    obstacle: str = ""
    previews: list[Preview] = field(default_factory=list)


def check_on_rank(
    loader: data.DataLoader[Any], seconds: float, ranks: int, previews: int, *, is_private: bool
) -> RankFindings:
    """`is_private` says whether this process is a fork that does nothing else."""
    found, deadline = RankFindings(), time.monotonic() + seconds
    if not replica.has_processes(loader):
        found.not_covered.append("What only worker processes would cause: this loader has none.")
    elif replica.forks_workers(loader):
        found.not_covered.append("Sending it to workers that are not forked, as on macOS.")
    else:
        unpicklable = workers.unpicklable_parts(loader)
        found.findings += unpicklable + workers.unimportable_code(loader)
        if unpicklable:
            found.obstacle = "Its workers cannot start."
            found.not_covered.append("Everything else, since its workers cannot start.")
            return found
    reader, shared = Reader(loader, OpenFiles(loader, is_private=is_private)), list[str]()
    if replica.has_processes(loader):
        try:
            faults, shared = workers.check_worker_state(reader, seconds / 3)
            found.findings += faults
        except TimedOut as error:
            found.obstacle = _stalled(str(error).splitlines()[0])
            return found
        except Exception as error:
            cause = passes.reason_for(error)
            found.not_covered.append("Generators, epochs and connections, since loading failed.")
            found.obstacle = f"Its workers could not be inspected: {cause}"
    replica.set_epoch(loader, 0)
    previewer = Previewer.of(loader.dataset, previews) if previews else None
    read = _stream if is_stream(loader) else _indexed
    done = read(reader, found, deadline - time.monotonic(), ranks, previewer)
    shared += reader.files.moved() or (reader.files.held_by_libraries() if done.flaky else [])
    shared = list(dict.fromkeys(shared)) if replica.forks_workers(loader) else []
    found.findings += failures.explain(done, shared) + workers.memory_growth(loader, done)
    found.loaded, found.previews = done.tried, done.previews[:previews]
    found.obstacle = _obstacle(done) or found.obstacle
    if not done.complete and done.tried:
        advice = " Raise the budget." * (not done.failures and not done.flaky)
        why = f" {done.stall}" if done.stall else advice
        found.not_covered.append(f"The samples after the first {done.tried:,}.{why}")
    return found


def _obstacle(done: SamplePass) -> str:
    """Say why a pass is too little to vouch for the loader, if it is."""
    loaded = format_count(done.tried, "sample")
    if done.complete:
        return "" if done.tried else "Its epoch is empty."
    if done.stall:
        return _stalled(done.stall)
    return f"There was time for only {loaded}. Raise the budget." * (done.tried < _FEWEST_TO_PASS)


def _stalled(reason: str) -> str:
    return f"Loading stalled: {reason.rstrip('.:')}. If it is only slow, raise the budget."


def _stream(
    reader: Reader, found: RankFindings, seconds: float, ranks: int, previewer: Previewer | None
) -> SamplePass:
    loader, deadline = reader.loader, time.monotonic() + seconds
    count, resamples = int(loader.num_workers), dataset_state.resamples(loader.dataset)
    compares = count > 1 and not resamples
    done = reader.read_stream(count, seconds / (2 if compares else 1), previewer)
    with contextlib.suppress(TypeError, NotImplementedError):
        found.stated = len(loader.dataset)  # type: ignore[arg-type]
    expected, source = found.stated if ranks == 1 else None, "its length is"
    if resamples:
        found.not_covered.append("Duplicates, since the stream draws with replacement.")
    if compares and (done.tried or done.failures or done.complete):
        one = reader.read_stream(1, deadline - time.monotonic())
        if done.failures and not one.failures and (one.complete or reader.files.moved()):
            done.failures, done.flaky = [], done.failures
        if _compare_workers(reader, found, done, one, deadline) and one.tried > (expected or 0):
            expected, source = one.tried, "with one worker it has"
    found.findings += samples.missing(done, expected or 0, source)
    size = loader.batch_size or 1
    sizes = [len(each) for each in done.samples.values()]
    batches = sum(each // size if loader.drop_last else -(-each // size) for each in sizes)
    identities = [] if resamples else [_identity(each.fields) for each in done.all[:_COMPARED]]
    found.share = (
        RankSamples(identities, batches, done.tried) if done.complete else RankSamples(identities)
    )
    _mixing(found, [[each.label for each in own] for own in done.samples.values()], size, "stream")
    _variety(found, done, is_shuffled=False)
    return done


def _compare_workers(
    reader: Reader, found: RankFindings, many: SamplePass, one: SamplePass, deadline: float
) -> bool:
    """Note what the workers repeat, and return whether they lose samples that one alone gives."""
    found.findings += (repeats := samples.duplicates(many, one))
    counts = f"They give {many.tried:,} samples and one gives {one.tried:,}"
    if not (one.complete and many.complete):
        found.not_covered.append("Duplicates that are augmented anew, in a stream this long.")
        if not (one.complete or one.tried) or not (many.complete or len(many.samples) > 1):
            found.obstacle = "There was no time to compare its workers. Raise the budget."
    elif many.tried >= samples.MANY_MORE * one.tried > 0 and not repeats:
        found.not_covered.append(
            f"Whether the workers repeat each other. {counts}, which is right only if each makes "
            "up its own, or has a quota of its own."
        )
    elif many.tried < one.tried:
        if samples.is_loss(many, one):
            # A random filter or mixture gives another length each time, with any workers.
            again = reader.read_stream(1, deadline - time.monotonic())
            if not again.complete or one.tried - many.tried > 10 * abs(again.tried - one.tried):
                return True
        found.not_covered.append(
            f"Whether the workers lose samples. {counts}, as a mixture or a filter may."
        )
    return False


def _indexed(
    reader: Reader, found: RankFindings, seconds: float, ranks: int, previewer: Previewer | None
) -> SamplePass:
    loader, deadline = reader.loader, time.monotonic() + seconds
    keys, count, whole = [], 0, True
    # A subclass may cut an endless sampler into epochs of its own length, as timm's does.
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    is_sized = hasattr(sampler, "__len__")
    for batch in islice(batches_of_keys(loader), None if is_sized else epoch_batches(loader)):
        keys.append(batch)
        if (count := count + len(batch)) > passes.MOST_SAMPLES or (
            time.monotonic() > deadline - seconds * 0.75
        ):
            whole = False
            break
    flat = [key for batch in keys for key in batch]
    drawn = any(getattr(each, "replacement", False) for each in layers(loader.batch_sampler))
    identities = [] if drawn else [_identity(key) for key in flat[:_COMPARED]]
    found.share = RankSamples(identities, len(keys), count) if whole else RankSamples(identities)
    with contextlib.suppress(TypeError, NotImplementedError):
        if whole and len(keys) < len(loader):
            message = f"The sampler gives {len(keys):,} batches, but its length is {len(loader):,}."
            fix = "Make its __iter__ and its __len__ agree."
            found.findings.append(Finding("missing-samples", message, fix))
    done = reader.read_indexed(keys, (deadline - time.monotonic()) * 0.8, previewer)
    done.complete &= whole
    orders: list[list[Any]] = [[each.label for each in own] for own in done.samples.values()]
    with contextlib.suppress(Exception):  # With these, the whole epoch can be judged.
        targets: Any = loader.dataset.targets  # type: ignore[attr-defined]
        orders = [[int(targets[key]) for key in flat[:_COMPARED]]]
    if not any(type(each) is data.SequentialSampler for each in layers(loader.batch_sampler)):
        _mixing(found, orders, len(keys[0]) if keys else 1, "indexed")
    is_shuffled = any(type(each) is data.RandomSampler for each in layers(sampler))
    _variety(found, done, is_shuffled=is_shuffled)
    return done


def _variety(found: RankFindings, done: SamplePass, *, is_shuffled: bool) -> None:
    alike = labels.constant(done.all, is_whole=done.complete, is_shuffled=is_shuffled)
    found.findings += alike or []
    if alike is None:
        found.not_covered.append("Whether the targets ever differ. So far they are all alike.")


def _mixing(found: RankFindings, orders: list[list[Any]], size: int, kind: str) -> None:
    poor = samples.poor_shuffle(orders, size, _LEAST_MIXING[kind])
    found.findings += poor or []
    if poor is None:
        found.not_covered.append("The shuffle, which is judged by many labels of several classes.")


def _identity(value: Any) -> int:
    plain = value.tolist() if hasattr(value, "tolist") else value
    return xxhash.xxh3_64_intdigest(repr(plain).encode("utf-8", "backslashreplace"))
