"""Runs every check on one rank's loader, within a time limit."""

import contextlib
import time
from dataclasses import dataclass, field
from typing import Any

import xxhash
from torch.utils import data

from feedrate.checks import passes, replica, samples, workers
from feedrate.checks.passes import SamplePass
from feedrate.checks.result import Finding
from feedrate.checks.samples import RankSamples
from feedrate.errors import summarise
from feedrate.loader.order.samplers import layers
from feedrate.measure.torch_loader import batches_of_keys, is_stream

_COMPARED = 100_000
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


def check_on_rank(loader: data.DataLoader[Any], seconds: float, ranks: int) -> RankFindings:
    found, deadline = RankFindings(), time.monotonic() + seconds
    if not replica.has_processes(loader):
        found.not_covered.append("What only worker processes would cause: this loader has none.")
    elif replica.forks_workers(loader):
        found.not_covered.append("Sending it to workers that are not forked, as on macOS.")
    else:
        unpicklable = workers.unpicklable_parts(loader)
        found.findings += unpicklable + workers.unimportable_code(loader)
        if unpicklable:
            found.not_covered.append("Everything else, since its workers cannot start.")
            return found
    if replica.has_processes(loader):
        try:
            found.findings += workers.check_worker_state(loader, seconds / 3)
        except Exception as error:
            cause = summarise(error).partition("\n")[0]
            found.not_covered.append(
                f"Generators, epochs and handles, since loading failed: {cause}"
            )
    replica.set_epoch(loader, 0)
    left = deadline - time.monotonic()
    done = (_stream if is_stream(loader) else _indexed)(loader, found, left, ranks)
    found.findings += samples.bad_samples(done) + workers.memory_growth(loader, done)
    found.loaded = done.tried
    if not done.complete:
        stall = f" {done.stall}" if done.stall else " Raise the budget." * (not done.errors)
        found.not_covered.append(f"The samples after the first {done.tried:,}.{stall}")
    return found


def _stream(
    loader: data.DataLoader[Any], found: RankFindings, seconds: float, ranks: int
) -> SamplePass:
    count, started = int(loader.num_workers), time.monotonic()
    done = passes.read_stream(loader, count, seconds / (2 if count > 1 else 1))
    with contextlib.suppress(TypeError, NotImplementedError):
        found.stated = len(loader.dataset)  # type: ignore[arg-type]
    expected, source = found.stated if ranks == 1 else None, "its length is"
    if count > 1:
        one = passes.read_stream(loader, 1, seconds - (time.monotonic() - started))
        found.findings += (repeats := samples.duplicates(done, one))
        left = seconds - (time.monotonic() - started)
        if one.complete and one.tried > (expected or 0) and _lacks_some(loader, done, one, left):
            expected, source = one.tried, "with one worker it has"
        if not (one.complete and done.complete):
            found.not_covered.append("Duplicates that are augmented anew, in a stream this long.")
        elif done.tried > one.tried and not repeats:
            found.not_covered.append(
                f"Whether the workers repeat each other. They give {done.tried:,} samples and one "
                f"gives {one.tried:,}, which is right only if each makes up its own."
            )
    found.findings += samples.missing(done, expected or 0, source)
    size = loader.batch_size or 1
    sizes = [len(each) for each in done.samples.values()]
    batches = sum(each // size if loader.drop_last else -(-each // size) for each in sizes)
    identities = [_identity(each.fields) for each in done.all[:_COMPARED]]
    found.share = (
        RankSamples(identities, batches, done.tried) if done.complete else RankSamples(identities)
    )
    _mixing(found, [[each.label for each in own] for own in done.samples.values()], size, "stream")
    return done


def _lacks_some(
    loader: data.DataLoader[Any], many: SamplePass, one: SamplePass, seconds: float
) -> bool:
    """A stream may also filter at random, or drop each worker's unfinished last sample."""
    if not many.complete or many.tried >= one.tried:
        return False
    if samples.is_part_of(many.all, one.all):
        return True
    if one.tried - many.tried < loader.num_workers:
        return False
    return passes.read_stream(loader, 1, seconds).tried == one.tried


def _indexed(
    loader: data.DataLoader[Any], found: RankFindings, seconds: float, ranks: int
) -> SamplePass:
    keys, count, whole, deadline = [], 0, True, time.monotonic() + seconds
    for batch in batches_of_keys(loader):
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
    done = passes.read_indexed(loader, keys, (deadline - time.monotonic()) * 0.8)
    done.complete &= whole
    orders: list[list[Any]] = [[each.label for each in own] for own in done.samples.values()]
    with contextlib.suppress(Exception):  # With these, the whole epoch can be judged.
        targets: Any = loader.dataset.targets  # type: ignore[attr-defined]
        orders = [[int(targets[key]) for key in flat[:_COMPARED]]]
    if not any(type(each) is data.SequentialSampler for each in layers(loader.batch_sampler)):
        _mixing(found, orders, len(keys[0]) if keys else 1, "indexed")
    return done


def _mixing(found: RankFindings, orders: list[list[Any]], size: int, kind: str) -> None:
    poor = samples.poor_shuffle(orders, size, _LEAST_MIXING[kind])
    found.findings += poor or []
    if poor is None:
        found.not_covered.append("The shuffle, which is judged by many labels of several classes.")


def _identity(value: Any) -> int:
    plain = value.tolist() if hasattr(value, "tolist") else value
    return xxhash.xxh3_64_intdigest(repr(plain).encode("utf-8", "backslashreplace"))
