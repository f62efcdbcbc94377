"""Runs the user's loader with its own settings, and records what the libraries have to match."""

import contextlib
import functools
import pickle
import random
import sys
import time
from collections.abc import Iterable, Sized
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader

from feedrate.bench.workloads.own import snapshot, store, tracing
from feedrate.bench.workloads.own.capture import batch_count
from feedrate.bench.workloads.own.facts import Findings
from feedrate.bench.workloads.own.fingerprints import OPAQUE
from feedrate.bench.workloads.own.verification import Epoch, IndexedRecord, StreamRecord
from feedrate.bench.workloads.own.watching import watch, watching
from feedrate.errors import InputError, is_library
from feedrate.measure.batches import count_bytes
from feedrate.measure.isolation import private_copy
from feedrate.measure.sample_counter import samples_in
from feedrate.measure.torch_loader import is_auto, is_stream, rebuild
from feedrate.notices import Notice
from feedrate.report.text import join_names
from feedrate.system.own_folder import digest
from feedrate.system.spawning import start_method
from feedrate.units import format_count

_TRACED_BATCHES, _TRACED_SIZE, _SLOW_SAMPLE_SECONDS = 8, 4, 0.03
_FULL_BATCHES, _FULL_SECONDS = 3, 1.0
_MOST_STREAM_SAMPLES = 20_000
_STREAM_SECONDS, _WORKER_COUNTS_SECONDS, _COUNTING_SECONDS = 1.0, 10.0, 1.0
_RECORDS = "records"


@dataclass(frozen=True)
class Records:
    traced: IndexedRecord | None = None
    plain: IndexedRecord | None = None
    """Of a few full batches of the untouched dataset, for which a library may have a fast path."""
    streams: tuple[StreamRecord, ...] = ()
    """One for each number of workers that may be used. The user's own is the first."""


@functools.cache
def load_records(address: str) -> Records:
    snapshot.restore(address)  # A key may be of one of the user's classes.
    records: Records = pickle.loads(store.get(address, _RECORDS))
    return records


def survey(address: str, cpus: int, has_open_file: bool) -> Findings:
    """Put the records into the store, and return the rest."""
    known = set(sys.modules)
    with watching() as forget_imports:
        loader: DataLoader[Any] = snapshot.restore(address)
        libraries = _new_packages(known)
        forget_imports()
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        found = _survey_stream(loader, cpus) if is_stream(loader) else _survey_keys(loader)
    records, findings = found
    store.put(address, _RECORDS, pickle.dumps(records))
    if has_open_file and not is_stream(loader):
        message = "The dataset holds an open file, which forked workers would read at once."
        notice = Notice("open-file", message, "Open it in `__getitem__`, and more can be tried.")
        counts = tuple(sorted({0, 1, int(loader.num_workers)}))
        findings = replace(findings, worker_counts=counts, notices=(*findings.notices, notice))
    return replace(findings, libraries=libraries)


# Indexed datasets.


def _survey_keys(loader: DataLoader[Any]) -> tuple[Records, Findings]:
    is_batched = loader.batch_sampler is not None
    sampler: Any = loader.batch_sampler if is_batched else loader.sampler
    drawn = [list(keys) if is_batched else keys for keys in islice(sampler, 4 * _TRACED_BATCHES)]
    if not drawn:
        raise InputError("it gives no batch. Is it empty, or shorter than one with drop_last?")
    size = samples_in(drawn[0], is_batched=is_batched)
    seconds = _sample_seconds(loader, drawn)
    traced = _record_smallest(loader, drawn, seconds)
    affordable = int(_FULL_SECONDS / (seconds * size)) if seconds else _FULL_BATCHES
    full, sizes = drawn[: min(max(affordable, 1), _FULL_BATCHES)], list[int]()
    schedule = tracing.KeySchedule([full])
    copy = tracing.scheduled(_copy(loader), schedule)
    first, second = (_read(_measured(copy, sizes), len(full), is_traced=False) for _ in range(2))
    plain = IndexedRecord([full], (first, second), traced.draws, _random_in_batches(traced, first))
    length, is_exact = _epoch_length(loader, sampler)
    first_sample = traced.epochs[0][0].samples[0]
    fixed = [
        each for each in first_sample.items() if f"sample{each[0]}" not in traced.random_fields
    ]
    findings = Findings(
        batch_size=size,
        batch_bytes=max(sizes),
        epoch_length=length,
        has_exact_length=is_exact,
        worker_counts=None,
        uses_network=_used_network(traced.epochs),
        may_seed=_may_seed(loader, traced.epochs),
        libraries=(),
        content=digest(batch_count(loader), size, fixed),
        notices=(_unchecked_with_keys(traced, len(full)),),
    )
    return Records(traced, plain), findings


def _sample_seconds(loader: DataLoader[Any], drawn: list[Any]) -> float:
    """Time a few samples, since slow ones are verified in smaller numbers. 0 means unknown."""
    is_batched = loader.batch_sampler is not None
    some = (_cut(drawn, 2) if is_batched else drawn)[:3]
    copy = _copy(loader, {"num_workers": min(loader.num_workers, 1)})
    try:
        arrivals = [time.monotonic() for _ in tracing.scheduled(copy, tracing.KeySchedule([some]))]
        later = sum(samples_in(keys, is_batched=is_batched) for keys in some[1:])
        return (arrivals[-1] - arrivals[0]) / later
    except Exception:  # If the dataset is at fault, the next pass says so.
        return 0


def _record_smallest(loader: DataLoader[Any], drawn: list[Any], seconds: float) -> IndexedRecord:
    """Cut the sampler's batches down, unless the collate function insists on their size."""
    if loader.batch_sampler is None:
        is_cheap = samples_in(drawn[0], is_batched=False) * seconds < _SLOW_SAMPLE_SECONDS / 4
        return _record_traced(loader, drawn if is_cheap else drawn[:_TRACED_BATCHES])
    for size in (1, 2) * (seconds > _SLOW_SAMPLE_SECONDS) + (_TRACED_SIZE,):
        with contextlib.suppress(Exception):
            return _record_traced(loader, _cut(drawn, size))
    return _record_traced(loader, drawn[:_TRACED_BATCHES])


def _cut(batches: list[list[Any]], size: int) -> list[list[Any]]:
    """Return small batches, each from one of the sampler's, since those are known to collate."""
    starts = range(0, _TRACED_BATCHES * size, size)
    pieces = [keys[start : start + size] for start in starts for keys in batches if keys[start:]]
    return pieces[: _TRACED_BATCHES * size // len(pieces[0])]


def _record_traced(loader: DataLoader[Any], batches: list[Any]) -> IndexedRecord:
    """Schedule each batch twice in a row, and end each epoch on a batch of its own."""
    some = islice(cycle(batches), max(len(batches), _TRACED_BATCHES))
    twins = [keys for keys in some for _ in range(2)]
    schedule = tracing.KeySchedule([[*twins, last, last] for last in (batches[0], batches[-1])])
    copy = tracing.traced(tracing.scheduled(_copy(loader), schedule), watch)
    epochs = [_read(copy, due, is_traced=True) for due in schedule.each_epoch()]
    record = IndexedRecord(schedule.epochs, (epochs[0], epochs[1]), draws=False)
    states = [
        {note.watched.random_state for note in epoch if note.watched.process == process}
        for epoch in epochs
        for process in {note.watched.process for note in epoch}
    ]
    return replace(record, draws=bool(record.random_fields) or max(map(len, states)) > 1)


def _random_in_batches(traced: IndexedRecord, full: Epoch) -> frozenset[str]:
    """A list of samples has other fields in a full batch, and any of those may then be random."""
    names = {f"batch{path}" for note in full for path in note.batch}
    return traced.random_fields | (names - traced.fields if traced.random_fields else set())


def _read(loader: Iterable[Any], batches: int, *, is_traced: bool) -> Epoch:
    notes, _ = tracing.read_epoch(loader, is_traced=is_traced, most=batches)
    if len(notes) < batches:
        raise InputError("its epoch ends early. Does the dataset raise StopIteration?")
    return notes


def _measured(loader: Iterable[Any], sizes: list[int]) -> Iterable[Any]:
    for batch in loader:
        sizes.append(count_bytes(batch))
        yield batch


def _epoch_length(loader: DataLoader[Any], sampler: Any) -> tuple[int | None, bool]:
    """Return the samples in an epoch, and whether all epochs have just so many."""
    batches = batch_count(loader)
    if batches and type(sampler) is BatchSampler and isinstance(sampler.sampler, Sized):
        return min(len(sampler.sampler), batches * sampler.batch_size), True
    deadline, count = time.monotonic() + _COUNTING_SECONDS, 0
    for drawn, keys in enumerate(sampler, 1):
        count += samples_in(keys, is_batched=loader.batch_sampler is not None)
        if time.monotonic() > deadline:
            return batches and round(count / drawn * batches), False
    return count, False


def _unchecked_with_keys(record: IndexedRecord, full_batches: int) -> Notice:
    samples = len({key for note in record.epochs[0] for key in note.keys})
    read = f"{format_count(samples, 'sample')} and {format_count(full_batches, 'full batch')}"
    message = f"Verified on {read}, and not on a whole epoch."
    random_fields = [name for name in record.random_fields if name.startswith("sample")]
    if names := _some(random_fields or record.random_fields):
        message += f" Random, so not compared with your loader's values: {names}."
    return Notice("unchecked", message + _opaque(record.epochs[0]))


# Streams.


def _survey_stream(loader: DataLoader[Any], cpus: int) -> tuple[Records, Findings]:
    most = max(_MOST_STREAM_SAMPLES // (loader.batch_size or 1), 8)
    own = _record_stream(loader, {}, most, _STREAM_SECONDS)
    if not own.epochs[0]:
        raise InputError("it gives no batch. Is it empty?")
    if not own.epochs[1]:
        raise InputError("its second epoch is empty. Open the stream in its `__iter__` method")
    records = {-1 if is_auto(loader) else loader.num_workers: own}
    deadline = time.monotonic() + _WORKER_COUNTS_SECONDS
    usual = [cpus, 0, *(2**power for power in reversed(range((cpus - 1).bit_length())))]
    for count in (each for each in usual if each not in records):
        if time.monotonic() < deadline and (other := _with_workers(loader, count, own)):
            records[count] = other
    samples = sum(len(note.samples) for note in own.epochs[0])
    size = len(own.epochs[0][0].samples)
    counts = tuple(sorted(count for count in records if count >= 0))
    first_batch = next(iter(_copy(loader)))
    findings = Findings(
        batch_size=loader.batch_size or size,
        batch_bytes=count_bytes(first_batch),
        epoch_length=samples if own.is_whole else None,
        has_exact_length=False,
        worker_counts=counts,
        uses_network=_used_network(own.epochs),
        may_seed=_may_seed(loader, own.epochs),
        libraries=(),
        content=digest(type(loader.dataset).__name__, size, sorted(own.fields), own.content),
        notices=(_unchecked_in_stream(own, samples, counts, set(usual) - set(counts)),),
    )
    return Records(streams=tuple(records.values())), findings


def _record_stream(
    loader: DataLoader[Any], settings: dict[str, Any], most: int, seconds: float | None = None
) -> StreamRecord:
    copy = tracing.traced(_copy(loader, settings), watch)
    first, ended = tracing.read_epoch(copy, is_traced=True, most=most, seconds=seconds)
    most = 2 * len(first) + 64 if ended else len(first)
    second, ended_again = tracing.read_epoch(copy, is_traced=True, most=most)
    return StreamRecord((first, second), ended and ended_again)


def _with_workers(loader: DataLoader[Any], count: int, own: StreamRecord) -> StreamRecord | None:
    """Record a stream with other workers than its own, if that is shown to keep its samples."""
    is_one_reader = max(count, loader.num_workers) <= 1
    # The start of an epoch cannot show that workers will lose samples later, or repeat them.
    shards_itself = type(loader.dataset).__module__.startswith("datasets.")
    if not (own.is_whole or is_one_reader or shards_itself):
        return None
    batches = len(own.epochs[0]) + (count + 1) * own.is_whole
    try:
        other = _record_stream(loader, {"num_workers": count}, batches)
    except Exception:  # It may need its workers, or have too few shards for these.
        return None
    if not all(other.epochs) or own.frozen_faults(other.epochs):
        return None
    if own.is_whole:
        is_same = other.is_whole and own.has_fixed_length and not own.faults(other.epochs)
    else:
        is_same = not (is_one_reader and own.faults(other.epochs))
    return other if is_same else None


def _unchecked_in_stream(
    own: StreamRecord, samples: int, counts: tuple[int, ...], refused: set[int]
) -> Notice:
    part = "a whole epoch of" if own.is_whole else "the stream's first"
    message = f"Verified on {part} {format_count(samples, 'sample')}."
    if names := _some(own.fields - set(own.fixed_fields)):
        message += f" Random, so not compared with your loader's values: {names}."
    message += _opaque(own.epochs[0])
    if len(counts) > 1 and max(counts) > 1:
        message += " Another number of workers changes a stream's order."
    if not refused:
        return Notice("unchecked", message)
    numbers = join_names([str(count) for count in sorted(refused)])
    message += f" Left out, as not shown to give the same samples: num_workers of {numbers}."
    return Notice(
        "unchecked", message, "If it is sharded, `feedrate tune --allow num_workers` tries them."
    )


# Both kinds.


def _may_seed(loader: DataLoader[Any], epochs: Iterable[Epoch]) -> bool:
    """Only a forked worker is watched for that."""
    is_unwatched = loader.num_workers > 0 and start_method(loader.multiprocessing_context) != "fork"
    return is_unwatched or any(note.watched.has_seeded for epoch in epochs for note in epoch)


def _used_network(epochs: Iterable[Epoch]) -> bool:
    return any(note.watched.has_connected for epoch in epochs for note in epoch)


def _copy(loader: DataLoader[Any], settings: dict[str, Any] | None = None) -> DataLoader[Any]:
    """Without workers, a pass would leave a cache or an open file in the dataset for the next."""
    return private_copy(rebuild(loader, settings or {}))


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return (
        join_names(listed[:3] + [f"{len(listed) - 3} more"] * (len(listed) > 3)) if listed else ""
    )


def _opaque(epoch: Epoch) -> str:
    names = _some(f"batch{path}" for path, each in epoch[0].batch.items() if each.form == OPAQUE)
    return f" Compared by type alone: {names}." if names else ""


def _new_packages(known: set[str]) -> tuple[str, ...]:
    """Name the installed packages that the user's modules have imported."""
    new = (name for name in sys.modules if name not in known and name.isalnum())
    files = {name: getattr(sys.modules[name], "__file__", None) for name in list(new)}
    return tuple(name for name, file in files.items() if file and is_library(file))
