"""Deals what is left of an epoch to another number of ranks, or in batches of another size.

Every rank draws the epoch's whole order, as a single rank would have. It strikes out the samples
that each earlier layout delivered, and takes its share of the rest. The ranks need not talk.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from feedrate.errors import InputError
from feedrate.loader.order import samplers
from feedrate.loader.order.sampler_pass import checksum
from feedrate.loader.order.state_format import BatchLayout, LayoutStage
from feedrate.protocols.samplers import SeededSampler

_REBUILDABLE = ("sequential", "random", "random with a generator", "distributed")


class Sharding(NamedTuple):
    """A loader's sampler, taken apart."""

    layout: BatchLayout
    base: Any
    """The sampler that gives single samples."""
    rank: int
    gives_lists: bool

    @classmethod
    def of(cls, sampler: Any, *, batched: bool) -> "Sharding | None":
        """Take a sampler apart.

        Return None if it cuts batches in an unknown way, or has no length.
        """
        shard = sampler if samplers.is_from(sampler, "BatchSamplerShard") else None
        batcher = sampler if shard is None else shard.batch_sampler
        gives_lists = type(batcher) is data.BatchSampler
        if not gives_lists and (batched or shard is not None):
            return None
        base, size = (batcher.sampler, batcher.batch_size) if gives_lists else (batcher, 1)
        try:
            with _as_one_rank(base):
                samples = len(base)
        except (TypeError, NotImplementedError):
            return None
        is_exact = type(base) is data.DistributedSampler
        seed = int(base.seed) if is_exact and base.shuffle else None
        drops = gives_lists and bool(batcher.drop_last)
        layout, rank = (
            BatchLayout(_order_of(base), seed, samples, 1, int(size), drops, "samples"),
            0,
        )
        if shard is not None and shard.num_processes > 1:
            size //= shard.num_processes if shard.split_batches else 1
            layout = replace(layout, ranks=shard.num_processes, batch_size=size, split="batches")
            rank = shard.process_index
        elif _has_known_sharding(base) and base.num_replicas > 1:
            split: Any = "blocks" if _shards_in_blocks(base) else "samples"
            layout, rank = replace(layout, ranks=base.num_replicas, split=split), base.rank
        return cls(layout, base, rank, gives_lists)

    def can_continue(self, first: BatchLayout) -> bool:
        """Return whether we can draw the order of an epoch that began under that layout."""
        knows_order = first.order == self.layout.order or first.order in _REBUILDABLE
        return knows_order and first.samples == self.layout.samples

    @contextlib.contextmanager
    def whole_sampler(self, first: BatchLayout) -> Iterator[Any]:
        """Provide a sampler that gives that order for all ranks, once it has its saved states."""
        samples: Any = range(first.samples)
        if first.order == self.layout.order:
            with _as_one_rank(self.base):
                yield self.base
        elif first.order == "distributed":
            seed = first.shuffle_seed
            yield data.DistributedSampler(samples, 1, 0, shuffle=seed is not None, seed=seed or 0)
        elif first.order == "sequential":
            yield samples
        else:
            generator = None if first.order == "random" else torch.Generator()
            yield data.RandomSampler(samples, generator=generator)

    def deal(self, samples: list[Any]) -> list[Any]:
        """Return this rank's batches of the samples that are left."""
        layout, batches = self.layout, []
        for start, stop in pairwise(_cuts(len(samples), layout)):
            # Where a rank would have no batch, it repeats a sample, or the others would wait.
            keys = samples[start:stop][self.rank :: layout.ranks] or [samples[start]]
            batches.append(keys if self.gives_lists else keys[0])
        return batches


def is_same_cut(first: BatchLayout, second: BatchLayout) -> bool:
    cuts = [(each.ranks, each.batch_size, each.split) for each in (first, second)]
    return cuts[0] == cuts[1]


def remaining(order: list[Any], stages: Sequence[LayoutStage]) -> list[Any]:
    """Return the samples that none of the stages delivered, in their order."""
    start = 0
    for number, stage in enumerate(stages):
        is_left = np.ones(len(order), bool)
        spans = _StepSlices(len(order), stage.layout, is_first=not number)
        for position in (*range(start, stage.position), *stage.beyond):
            for span in spans.of(position - start):
                is_left[span] = False
        order, start = [order[at] for at in np.flatnonzero(is_left)], stage.position
    return order


def check_order(order: list[Any], stage: LayoutStage, rank: int, last_keys: int | None) -> None:
    """Check the whole order against the last batch that `rank` got in an epoch's first stage."""
    layout = stage.layout
    size, spans = (
        layout.batch_size,
        _StepSlices(len(order), layout, is_first=True).of(stage.position - 1),
    )
    rank %= layout.ranks
    if layout.split == "blocks":
        keys = order[spans[rank]]
    elif layout.split == "batches":
        keys = order[spans[0]][rank * size : (rank + 1) * size]
    else:
        keys = order[spans[0]][rank :: layout.ranks]
    is_padded = len(keys) < size
    if stage.position and not is_padded and last_keys not in (None, checksum(keys)):
        raise InputError(
            "the sampler gives another order than it did before the checkpoint, so the rest of "
            "the epoch cannot be dealt to other ranks or batches. Seed the sampler alike on all "
            "ranks, or resume from the end of an epoch."
        )


class _StepSlices:
    """Finds the slices of an order that each step covers, over all ranks."""

    def __init__(self, count: int, layout: BatchLayout, *, is_first: bool) -> None:
        self._count, self._layout = count, layout
        self._cuts = None if is_first else _cuts(count, layout)

    def of(self, step: int) -> list[slice]:
        ranks, size = self._layout.ranks, self._layout.batch_size
        if self._cuts is not None:
            return [slice(*self._cuts[step : step + 2])]
        if self._layout.split != "blocks":
            return [slice(step * ranks * size, (step + 1) * ranks * size)]
        share = -(-self._count // ranks)
        start, stop = step * size, min((step + 1) * size, share)
        return [slice(rank * share + start, rank * share + stop) for rank in range(ranks)]


def _cuts(count: int, layout: BatchLayout) -> list[int]:
    """Return where the steps of a resharded epoch begin, and where the last one ends."""
    step = layout.ranks * layout.batch_size
    if layout.drop_last:
        return [*range(0, count + 1, step)]
    cuts = [*range(0, count, step), count]
    if len(cuts) > 2 and layout.batch_size > 1:  # The last step needs a sample for each rank.
        cuts[-2] = min(cuts[-2], count - layout.ranks)
    return cuts


def _order_of(base: Any) -> str:
    if type(base) is data.SequentialSampler:
        return "sequential"
    if type(base) is data.DistributedSampler:
        return "distributed"
    is_random = type(base) is data.RandomSampler and not base.replacement
    if is_random and len(base) == len(base.data_source):
        return "random" if base.generator is None else "random with a generator"
    return type(base).__qualname__


def _has_known_sharding(base: Any) -> bool:
    """Return whether we know how a sampler shards. Any other's order counts as this rank's own."""
    is_distributed = type(base).__name__ in ("DistributedSampler", "StatefulDistributedSampler")
    is_torchs = is_distributed and isinstance(base, data.DistributedSampler)
    is_lightnings = samplers.is_from(base, "DistributedSamplerWrapper")
    return is_torchs or is_lightnings or _shards_in_blocks(base)


def _shards_in_blocks(base: Any) -> bool:
    return isinstance(base, SeededSampler) and base.shards_in_blocks


@contextlib.contextmanager
def _as_one_rank(base: Any) -> Iterator[None]:
    changes = {"num_replicas": 1, "rank": 0} if _has_known_sharding(base) else {}
    if changes and isinstance(base, data.DistributedSampler):
        changes |= dict.fromkeys(("num_samples", "total_size"), len(base.dataset))  # type: ignore[arg-type]
    attributes = vars(base) if changes else {}
    before = {name: attributes[name] for name in changes}
    try:
        attributes.update(changes)
        yield
    finally:
        attributes.update(before)
