"""`feedrate.pack`. A pack is written in a hidden folder, which is renamed once it is complete."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, Unpack

import filelock

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.filtering import Where
from feedrate.catalog.formats.pack import INDEX, shard_name
from feedrate.catalog.opening import Location
from feedrate.catalog.request import Request, SourceOptions
from feedrate.catalog.skipping import MAX_SKIPPED_SHARE, allowed_skips
from feedrate.errors import InputError, RunError
from feedrate.packing.cluster import shards_from_cluster
from feedrate.packing.index import (
    Pack,
    find_finished,
    find_finished_version_1,
    plan_of,
    write_index,
)
from feedrate.packing.jobs import plan_job
from feedrate.packing.shards import (
    PackJob,
    ShardReceipt,
    encoded_samples,
    finished_shards,
    write_shard,
)
from feedrate.report.progress import Progress
from feedrate.storage.location import StorageOptions
from feedrate.system.machine import describe_machine
from feedrate.units import format_count, parse_bytes

_NAMED_PROBLEMS = 20
_OnSample = Callable[[str | None], None]
_WriteShards = Callable[[PackJob, Path, int, int, _OnSample], Iterator[ShardReceipt]]
"""Writes a job's shards into a folder, from some shard's number and some record on."""


def pack(
    source: Location | Catalog,
    destination: Location,
    *,
    medium: Literal["image", "audio", "video"] | None = None,
    where: Where | None = None,
    max_side: int | None = None,
    raw: bool = False,
    pcm: bool = False,
    sample_rate: int | None = None,
    reencode: bool = False,
    short_side: int | None = None,
    keyframe_interval: int | None = None,
    crf: int | None = None,
    shuffle: bool = False,
    shard_size: int | str = "256MB",
    workers: int | None = None,
    ray: bool = False,
    on_error: Literal["raise", "skip"] = "raise",
    storage_options: StorageOptions | None = None,
    progress: bool = True,
    **options: Unpack[SourceOptions],
) -> Pack:
    """Write images, recordings or videos into a few large shards, which feedrate reads fastest.

    The same call goes on where an interrupted one stopped, and does nothing once it has finished.

    Args:
        source: Any source that `ImageDataset` takes, as a path or a URL.
        destination: A local folder that is new or empty.
        medium: Which files to pack. By default it is the medium that a given option is for, or else
            images if the source has any.
        where: The samples to pack: `{"label": ["dog", "truck"]}`, or a predicate on a dict of a
            sample's metadata.
        max_side: Shrink larger images to this many pixels. Without it, no pixel changes.
        raw: Whether to store decoded pixels, which are several times as large.
        pcm: Whether to store recordings decoded, which changes no sample. Without it, they are
            stored as they are.
        sample_rate: The rate to resample that PCM to.
        reencode: Whether to encode videos again, smaller and with frequent keyframes. That is
            lossy, and several times as fast to load. Without it, they are stored as they are.
        short_side: The most pixels on the shorter side of such a video, 256 by default.
        keyframe_interval: The frames from one of its keyframes to the next, 16 by default.
        crf: Its quality, as x264 counts it: from 0 for no loss to 51, and 23 by default.
        shuffle: Whether to store the samples in a random order, for a block shuffle. Their indices
            stay the same.
        shard_size: The size at which a shard is closed.
        workers: The number of threads. By default there is one for each CPU.
        ray: Whether to convert on a Ray cluster, with `workers` of its CPUs, or all that are free.
            Every node must see the source and the destination at the same paths. `shard_size` is
            then the size of each shard's sources.
        on_error: "skip" leaves out bad files, up to 5% of all.
        storage_options: The options of the source's object store.
        progress: Whether to report progress on standard error.
        **options: `label`, `target`, `classes`, `split` and the other options with which
            `ImageDataset` chooses its targets. The pack gives those targets, and keeps the other
            columns too.

    Returns:
        The pack's path and sizes. It can be passed wherever its path can.

    Example:
        ```python
        packed = feedrate.pack("birds/train.csv", "birds.pack", label="species")
        images = feedrate.ImageDataset(packed, transform)
        ```
    """
    for name, value, most in (("max_side", max_side, 65_500), ("workers", workers, 1024)):
        if value is not None and not (type(value) is int and 1 <= value <= most):
            raise InputError(f"{name} must be a whole number from 1 to {most:,}: {value!r}")
    if on_error not in ("raise", "skip"):
        raise InputError(f'on_error must be "raise" or "skip": {on_error!r}')
    if "://" in os.fspath(destination) or not os.fspath(destination):
        raise InputError(
            f"the destination must be a folder on this machine: {destination!r}. Pack there, and "
            "upload the folder with a tool such as `aws s3 sync`."
        )
    shard_bytes, final = parse_bytes(shard_size, "shard_size"), Path(destination).expanduser()
    final = final.resolve()
    conversion = {"max_side": max_side, "raw": bool(raw), "pcm": bool(pcm)}
    conversion |= {"sample_rate": sample_rate, "reencode": bool(reencode), "crf": crf}
    conversion |= {"short_side": short_side, "keyframe_interval": keyframe_interval}
    job = plan_job(
        source,
        Request.of(options),
        where,
        storage_options,
        medium=medium,
        conversion={name: v for name, v in conversion.items() if v is not None and v is not False},
        shuffle=shuffle,
        shard_bytes=shard_bytes,
    )
    plan = plan_of(job)
    if done := find_finished(final, plan) or find_finished_version_1(final, job):
        return done
    _check_destination(final)
    with _locked(final):
        if done := find_finished(final, plan):  # Another job has just made it.
            return done
        _check_destination(final)
        with Progress(enabled=progress) as shown:
            write = partial(shards_from_cluster if ray else _on_threads, workers)
            return _write_pack(job, final, plan, write, on_error == "skip", shown.update)


@contextlib.contextmanager
def _locked(final: Path) -> Iterator[None]:
    """Lock the destination with a file beside it, since jobs may share nothing but that folder."""
    path = final.with_name(f".{final.name}.lock")
    lock = filelock.FileLock(path, timeout=0)
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise RunError(f"another process is writing {final}. Wait for it.") from None
    except OSError as error:
        raise InputError(f"cannot write in {final.parent}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()
        if (final / INDEX).exists():  # Whoever takes a lock from now on finds nothing to do.
            path.unlink(missing_ok=True)


def _check_destination(final: Path) -> None:
    if final.exists() and (not final.is_dir() or any(final.iterdir())):
        holds = "another pack" if (final / INDEX).exists() else "other data"
        raise InputError(f"{final} holds {holds}. Remove it yourself, or give a new folder.")
    if os.path.ismount(final) or final == Path.cwd():
        raise InputError(f"{final} cannot be replaced by the pack. Give a folder inside it.")


def _write_pack(
    job: PackJob,
    final: Path,
    plan: str,
    write: _WriteShards,
    skip: bool,
    report: Callable[[str, float | None], None],
) -> Pack:
    folder, done = final.with_name(f".{final.name}.packing"), None
    folder.mkdir(exist_ok=True)
    with contextlib.suppress(InputError):
        done = find_finished(folder, plan)
    if not done:
        (folder / INDEX).unlink(missing_ok=True)
        done = write_index(job, folder, plan, _write_shards(job, folder, write, skip, report))
    wanted = {INDEX, *map(shard_name, range(done.shards))}
    for path in [*folder.glob("shard-*"), *folder.glob(".*.partial")]:
        if path.name not in wanted:
            path.unlink()
    if final.exists():
        final.rmdir()
    folder.rename(final)
    return replace(done, path=str(final))


def _write_shards(
    job: PackJob,
    folder: Path,
    write: _WriteShards,
    skip: bool,
    report: Callable[[str, float | None], None],
) -> list[ShardReceipt]:
    shards, total = finished_shards(job, folder), len(job.rows)
    problems = [problem for shard in shards for problem in shard.problems]
    first = count = shards[-1].end if shards else 0
    allowed = allowed_skips(total)
    started = reported = 0.0

    def on_sample(problem: str | None) -> None:
        nonlocal count, started, reported
        count, now = count + 1, time.monotonic()
        problems.extend([problem] if problem else [])
        if len(problems) > max(allowed, _NAMED_PROBLEMS):
            raise _bad_files_error(problems, too_many=True)
        if count == first + 1:  # Starting workers and compiling say nothing about the rest.
            started = reported = now
        if now - reported > 1 or count == total:
            left = (now - started) / (count - first) * (total - count)
            report(f"Packed {count * 100 // total}% of {format_count(total, 'sample')}", left)
            reported = now

    if first:
        report(f"Going on after {format_count(first, 'sample')}", None)
    shards += write(job, folder, len(shards), first, on_sample)
    if len(problems) > (allowed if skip else 0):
        raise _bad_files_error(problems, too_many=len(problems) > allowed)
    return shards


def _on_threads(
    workers: int | None, job: PackJob, folder: Path, number: int, start: int, on_sample: _OnSample
) -> Iterator[ShardReceipt]:
    threads = workers or describe_machine(with_gpus=False).cpus
    with encoded_samples(job, range(start, len(job.rows)), threads) as outcomes:
        while start < len(job.rows):
            yield (shard := write_shard(job, folder, number, start, outcomes, on_sample))
            number, start = number + 1, shard.end


def _bad_files_error(problems: list[str], *, too_many: bool) -> InputError:
    more = [f"and {len(problems) - _NAMED_PROBLEMS:,} more"] * (len(problems) > _NAMED_PROBLEMS)
    remedy = (
        f"Replace or remove them. They are more than {MAX_SKIPPED_SHARE:.0%}, which is too many "
        "to skip."
        if too_many
        else 'Replace them, or pass on_error="skip" (--skip-bad). What is packed so far is kept.'
    )
    listed = "\n  ".join(problems[:_NAMED_PROBLEMS] + more)
    return InputError(f"cannot pack {format_count(len(problems), 'file')}:\n  {listed}\n{remedy}")
