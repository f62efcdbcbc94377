"""`state_dict` and `load_state_dict`: a loader's progress as plain values, and back.

A state is a `LoaderState`, with its format, and with what the dataset and the sampler saved under
"own". Those values are theirs, and pass through unchanged.
"""

import contextlib
import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from feedrate.errors import InputError
from feedrate.loader import rng, state_hooks
from feedrate.loader.jobs import WorkerProgress
from feedrate.loader.order import samplers
from feedrate.loader.order.progress import Checkpoint, Cursor, LoaderProgress, ShuffleOrigin
from feedrate.loader.order.resharding import Sharding, is_same_cut
from feedrate.loader.order.sampler_pass import SamplerFindings, checksum
from feedrate.loader.order.sampler_state import SamplerHooks, SamplerState, restore_indices
from feedrate.loader.order.state_format import BatchLayout, LoaderState, WorkerRecord
from feedrate.loader.rng import GLOBALS, States
from feedrate.loader.state_hooks import state_holder
from feedrate.loader.transport import serialization
from feedrate.system.plain_data import from_data, to_data
from feedrate.system.ranks import rank, world_size

FORMAT = 2


@dataclass(frozen=True)
class LoaderParts:
    """The parts of a loader that a checkpoint describes."""

    dataset: Any
    sampler: Any
    generator: torch.Generator | None
    is_stream: bool
    batched: bool
    batch_size: int | None
    offset: int
    workers: int | None
    """The number of workers, or None for "auto"."""
    persistent: bool

    @property
    def refs(self) -> dict[str, rng.StateRef]:
        return samplers.state_refs(self.sampler, self.generator)

    @property
    def batches(self) -> int | None:
        try:
            return None if self.is_stream else len(self.sampler) + self.offset
        except (TypeError, NotImplementedError):
            return None

    @property
    def sharding(self) -> Sharding | None:
        return None if self.is_stream else Sharding.of(self.sampler, batched=self.batched)


def save(progress: LoaderProgress, parts: LoaderParts, *, eager_end: bool) -> dict[str, Any]:
    """Return the state.

    With `eager_end`, an epoch is over at its last batch, not at the next call.
    """
    if loaded := progress.loaded:
        state = replace(loaded.state, announced_epoch=progress.announced_epoch)
        return _as_dict(state, *copy.deepcopy((loaded.sampler, loaded.dataset)), loaded.workers)
    cursor, batches = progress.cursor, parts.batches
    is_over = cursor is None or cursor.finished
    is_over |= bool(
        cursor and eager_end and cursor.delivered.position == (cursor.length or batches)
    )
    dataset = _dataset_state(parts)
    workers = _worker_progress(cursor, parts, dataset, is_over=is_over)
    state = LoaderState(
        epoch=cursor.epoch + is_over if cursor else progress.epoch,
        position=0,
        beyond=(),
        announced_epoch=progress.announced_epoch,
        seed=progress.seed,
        origin=progress.origin.packed if progress.origin else None,
        moments="",
        batches=batches,
        rank=rank(),
        last_keys=None,
        shuffle_rule=progress.origin.rule if progress.origin else "by epoch",
        ranks=world_size(),
        batch_size=parts.batch_size,
        workers=cursor.workers if cursor else progress.fixed_workers,
        worker_records=tuple(
            WorkerRecord(w.batches, w.ended, w.digest, w.start_rng) for w in workers
        ),
        sampler_counts=progress.findings.counts,
    )
    if cursor is None or is_over:
        state = replace(state, moments=rng.pack([rng.capture(parts.refs)]))
        sampler = _sampler_between_epochs(parts.sampler, progress.findings)
    else:
        state, sampler = _within(state, cursor, parts)
    return _as_dict(state, sampler, dataset, workers)


def parse(saved: object, parts: LoaderParts) -> Checkpoint:
    """Check that a state is whole and fits the loader. This changes nothing."""
    if not isinstance(saved, Mapping) or "format" not in saved:
        raise InputError("this is not what the state_dict() of a feedrate.DataLoader returns.")
    if saved["format"] not in (1, FORMAT):
        raise InputError(
            f"this loader state has format {saved['format']!r}, and this feedrate reads up to "
            f"{FORMAT}. Upgrade feedrate."
        )
    try:
        checkpoint = _read(saved if saved["format"] == FORMAT else _migrate(saved, parts))
        state = checkpoint.state
        if min(state.epoch, state.position, *state.beyond) < 0:
            raise ValueError("it has a negative position")
        if state.is_midway and (len(checkpoint.moments) != 2 or state.seed is None):
            raise ValueError("it lacks the start of its epoch")
        with rng.preserved(refs := GLOBALS | parts.refs):
            for states in [*checkpoint.moments, rng.unpack(state.origin) if state.origin else {}]:
                rng.restore(refs, states)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise InputError(f"this state is damaged, or another loader's: {error}") from None
    if parts.workers is not None:
        check_workers(checkpoint, parts.workers, is_stream=parts.is_stream)
    if state.is_midway:
        (_check_stream if parts.is_stream else _check_indexed)(checkpoint, parts)
    return checkpoint


def apply(checkpoint: Checkpoint, parts: LoaderParts) -> LoaderProgress:
    """Give the dataset and the sampler their states. The next iterator does the rest."""
    state, sampler = checkpoint.state, checkpoint.sampler
    state_hooks.load_states([state_holder(parts.dataset)], [copy.deepcopy(checkpoint.dataset)])
    rng.restore(parts.refs, checkpoint.moments[0])
    restore_indices(parts.sampler, sampler.indices, same_rank=checkpoint.is_from_this_rank)
    own, counts = copy.deepcopy(sampler.own), state.sampler_counts
    if not state.is_midway:
        SamplerHooks(parts.sampler).load_between_epochs(own, counts=counts)
    elif not counts:  # A position must wait for the pass that it belongs to.
        SamplerHooks(parts.sampler).load(own)
    return LoaderProgress(
        state.epoch,
        state.announced_epoch,
        state.seed,
        ShuffleOrigin(rng.unpack(state.origin), state.shuffle_rule) if state.origin else None,
        SamplerFindings(frozenset(sampler.indices), counts),
        max(state.workers, 1) if state.origin and state.workers is not None else None,
        loaded=checkpoint,
    )


def check_workers(checkpoint: Checkpoint, workers: int, *, is_stream: bool) -> None:
    """Raise if a checkpoint needs another number of workers. The main process counts as one."""
    state = checkpoint.state
    matters = checkpoint.workers or (is_stream and state.is_midway and state.ranks is not None)
    if matters and max(state.workers or 0, 1) != max(workers, 1):
        what = "stream" if is_stream else "dataset's state"
        raise InputError(
            f"this state was saved with {state.workers} workers, but the loader has {workers}. "
            f"Each worker has its own part of the {what}, so resume with the same number."
        )


def _check_stream(checkpoint: Checkpoint, parts: LoaderParts) -> None:
    state = checkpoint.state
    for name, then, now in [
        ("number of ranks", state.ranks, world_size()),
        ("batch size", state.batch_size, parts.batch_size),
    ]:
        if state.ranks is not None and then != now:
            raise InputError(
                f"this state is from batch {state.position:,} of a stream, whose {name} was {then} "
                f"and is now {now}. Resume with the same {name}, or from the end of an epoch."
            )


def _check_indexed(checkpoint: Checkpoint, parts: LoaderParts) -> None:
    state = checkpoint.state
    with rng.preserved(parts.refs):
        # A sampler that batches by length may have another count in each epoch.
        if state.announced_epoch is not None:
            announce(samplers.layers(parts.sampler), state.announced_epoch)
        batches, sharding = parts.batches, parts.sharding
    if (
        state.layout
        and sharding
        and (state.stages or not is_same_cut(state.layout, sharding.layout))
    ):
        first = state.stages[0].layout if state.stages else state.layout
        if not sharding.can_continue(first):
            raise InputError(
                f"this state is from the middle of an epoch of {_describe(first)}, but the loader "
                f"has {_describe(sharding.layout)}. Resume with the same dataset and sampler, or "
                "from the end of an epoch."
            )
        return
    has_other_ranks = sharding is None and state.ranks not in (None, world_size())
    if has_other_ranks or (None not in (batches, state.batches) and batches != state.batches):
        raise InputError(
            f"this state is from batch {state.position:,} of an epoch of {state.batches}, but the "
            f"loader has {batches}{f' on {world_size()} ranks' * has_other_ranks}. Resume with "
            "the same dataset, batch size and number of ranks, or from the end of an epoch."
        )


def announce(listeners: list[Any], epoch: int) -> None:
    """Call `set_epoch` on those that have it."""
    for listener in listeners:
        if callable(set_epoch := getattr(listener, "set_epoch", None)):
            set_epoch(epoch)


def _describe(layout: BatchLayout) -> str:
    return f"{layout.samples:,} samples ({layout.order})"


def _within(
    state: LoaderState, cursor: Cursor, parts: LoaderParts
) -> tuple[LoaderState, SamplerState]:
    delivered, keys = cursor.delivered, cursor.keys
    if not cursor.is_midway:
        return replace(state, moments=rng.pack([keys.before])), keys.state(0, with_queue=False)
    sharding = parts.sharding
    state = replace(
        state,
        position=delivered.position,
        beyond=tuple(sorted(delivered.beyond)),
        moments=cursor.packed_moments,
        last_keys=checksum(delivered.last_keys),
        layout=sharding.layout if sharding else None,
        stages=cursor.stages,
    )
    count = 0 if cursor.stages or parts.is_stream else delivered.position - cursor.offset
    return state, keys.state(count, with_queue=cursor.saves_queue)


def _sampler_between_epochs(sampler: Any, findings: SamplerFindings) -> SamplerState:
    own = SamplerHooks(sampler).read()
    indices = samplers.read_indices(sampler) if findings.changed_indices else {}
    changed = {name: each for name, each in indices.items() if name in findings.changed_indices}
    return SamplerState(serialization.decode(own) if own else None, indices=changed)


def _dataset_state(parts: LoaderParts) -> Any:
    holder = state_holder(parts.dataset)
    if holder is None or not state_hooks.carries_over(holder):
        return None
    # A stream that only workers read may have no state to give, since it was never opened here.
    with contextlib.suppress(AttributeError) if parts.is_stream else contextlib.nullcontext():
        return copy.deepcopy(holder.state_dict())
    return None


def _worker_progress(
    cursor: Cursor | None, parts: LoaderParts, dataset_state: Any, *, is_over: bool
) -> tuple[WorkerProgress, ...]:
    """Return each worker's progress, or none if new workers would start in the same state.

    A checkpoint without it can resume with any number of workers.
    """
    workers = cursor.delivered.workers if cursor else ()
    if cursor and parts.is_stream and cursor.is_midway and not is_over:
        return workers
    if is_over:
        outlive = parts.persistent and state_hooks.carries_over(parts.dataset)
        workers = tuple(WorkerProgress(state=each.state) for each in workers if outlive)
    unchanged = (None, serialization.encode([dataset_state])[0])
    return () if all(each.state in unchanged for each in workers) else workers


def _as_dict(
    state: LoaderState, sampler: SamplerState, dataset: Any, workers: tuple[WorkerProgress, ...]
) -> dict[str, Any]:
    states = [each.state and serialization.decode(each.state) for each in workers]
    own = {"dataset": dataset, "workers": states, "sampler": vars(sampler).copy()}
    return {"format": FORMAT, **to_data(state), "own": own}


def _read(saved: Mapping[str, Any]) -> Checkpoint:
    state = from_data({name: saved[name] for name in saved if name != "own"}, LoaderState)
    own = copy.deepcopy(saved["own"])
    workers = tuple(
        WorkerProgress(**vars(record), state=each and serialization.encode(each)[0])
        for record, each in zip(state.worker_records, own["workers"], strict=True)
    )
    sampler = SamplerState(**own["sampler"])
    return Checkpoint(state, rng.unpack(state.moments), sampler, own["dataset"], workers)


def _migrate(saved: Mapping[str, Any], parts: LoaderParts) -> dict[str, Any]:
    """Convert format 1, which numbered the sampler's generators and gave a stream one worker."""
    names = {str(number): name for number, name in enumerate(parts.refs)}
    moments: list[States] = rng.unpack(saved["moments"])
    origin: States = rng.unpack(saved["origin"]) if saved["origin"] else {}
    rule = "apart" if origin.pop("apart", False) else "torch's stream"
    return {
        **saved,
        "moments": rng.pack([{names.get(k, k): v for k, v in each.items()} for each in moments]),
        "origin": rng.pack(origin) if origin else None,
        "shuffle_rule": rule,
        "workers": 1 if parts.is_stream else None,
        "own": {"dataset": None, "workers": [], "sampler": {}},
    }
