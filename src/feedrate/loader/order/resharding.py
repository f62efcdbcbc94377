"""Deals what is left of an epoch to another number of ranks, or in batches of another size.

Every rank draws the epoch's whole order, as a single rank would have. It strikes out the samples
that each earlier layout delivered, and takes its share of the rest. The ranks need not talk. What
is left is kept as a few spans of the order, so a computed order is never written out.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils import data

from feedrate.errors import InputError
from feedrate.loader.order import samplers
from feedrate.loader.order.computed import SeekableSampler, computed_dataset
from feedrate.loader.order.sampler_pass import checksum
from feedrate.loader.order.state_format import BatchLayout, LayoutStage
from feedrate.protocols.samplers import SeededSampler

_REBUILDABLE = ("sequential", "random", "random with a generator", "distributed")


class Order(Protocol):
    """An epoch's samples for all ranks together, or what is left of them."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> list[Any]: ...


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
        samples: Any = computed_dataset(self.base) or range(first.samples)
        if first.order == self.layout.order:
            with _as_one_rank(self.base):
                yield self.base
        elif first.order == "distributed":
            seed = first.shuffle_seed
            yield data.DistributedSampler(samples, 1, 0, shuffle=seed is not None, seed=seed or 0)
        elif first.order == "sequential":
            yield data.SequentialSampler(samples)
        else:
            generator = None if first.order == "random" else torch.Generator()
            yield data.RandomSampler(samples, generator=generator)

    def deal(self, samples: Order) -> "_DealtBatches":
        """Return this rank's batches of the samples that are left."""
        return _DealtBatches(samples, self)


class _DealtBatches(SeekableSampler):
    def __init__(self, samples: Order, sharding: Sharding) -> None:
        self._samples, self._sharding = samples, sharding
        self._steps = _Steps(len(samples), sharding.layout, is_first=False)

    def __len__(self) -> int:
        return self._steps.count

    def iter_from(self, first: int) -> Iterator[Any]:
        layout, _, rank, gives_lists = self._sharding
        for step in range(first, len(self)):
            samples = self._samples[self._steps.spans(step, step + 1)[0]]
            # Where a rank would have no batch, it repeats a sample, or the others would wait.
            keys = samples[rank :: layout.ranks] or samples[:1]
            yield keys if gives_lists else keys[0]


def is_same_cut(first: BatchLayout, second: BatchLayout) -> bool:
    cuts = [(each.ranks, each.batch_size, each.split) for each in (first, second)]
    return cuts[0] == cuts[1]


def remaining(order: Order, stages: Sequence[LayoutStage]) -> Order:
    """Return the samples that none of the stages delivered, in their order."""
    start = 0
    for number, stage in enumerate(stages):
        steps = _Steps(len(order), stage.layout, is_first=not number)
        runs = [(start, stage.position), *((each, each + 1) for each in stage.beyond)]
        delivered = [span for a, b in runs for span in steps.spans(a - start, b - start)]
        order, start = _Without(order, delivered), stage.position
    return order


class _Without:
    """An order less some spans, which do not overlap."""

    def __init__(self, order: Order, spans: list[slice]) -> None:
        self._order, self._kept, start = order, list[range](), 0
        for span in sorted(spans, key=lambda each: (each.start, each.stop)):
            self._kept.append(range(len(order))[start : span.start])
            start = max(start, span.stop)
        self._kept = [each for each in (*self._kept, range(start, len(order))) if each]

    def __len__(self) -> int:
        return sum(map(len, self._kept))

    def __getitem__(self, span: slice, /) -> list[Any]:
        found, start, stop = [], span.start, span.stop
        for kept in self._kept:
            if part := kept[max(start, 0) : max(stop, 0)]:
                found += self._order[part.start : part.stop]
            start, stop = start - len(kept), stop - len(kept)
        return found


def check_order(order: Order, stage: LayoutStage, rank: int, last_keys: int | None) -> None:
    """Check the whole order against the last batch that `rank` got in an epoch's first stage."""
    layout, size = stage.layout, stage.layout.batch_size
    spans = _Steps(len(order), layout, is_first=True).spans(stage.position - 1, stage.position)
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


class _Steps:
    """Finds the spans of an order that the steps of a stage cover, over all ranks."""

    def __init__(self, samples: int, layout: BatchLayout, *, is_first: bool) -> None:
        self._samples, self._layout, self._is_first = samples, layout, is_first
        self._size = layout.ranks * layout.batch_size
        self.count = samples // self._size if layout.drop_last else -(-samples // self._size)

    def spans(self, first: int, stop: int) -> list[slice]:
        if not (self._is_first and self._layout.split == "blocks"):
            return [slice(self._start_of(first), self._start_of(stop))]
        ranks, size = self._layout.ranks, self._layout.batch_size
        share = -(-self._samples // ranks)
        start, end = (min(step * size, share) for step in (first, stop))
        return [slice(rank * share + start, rank * share + end) for rank in range(ranks)]

    def _start_of(self, step: int) -> int:
        """A resharded stage begins its last step early enough to have a sample for each rank."""
        layout, start = self._layout, min(step * self._size, self._samples)
        if not self._is_first and 0 < step == self.count - 1 and layout.batch_size > 1:
            return min(start, self._samples - layout.ranks)
        return start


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
