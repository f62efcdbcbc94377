"""What a sampler carries from batch to batch and from epoch to epoch, beside its generators.

A sampler with `state_dict` says that itself. For any other of the user's, it is the whole numbers
and the lists of them that a pass was seen to change.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from torch.utils import data

from feedrate.loader import rng, state_hooks
from feedrate.loader.order import samplers
from feedrate.loader.order.computed import ComputedSampler, SeekableSampler
from feedrate.loader.rng import GLOBALS
from feedrate.loader.transport import serialization


@dataclass(frozen=True)
class SamplerState:
    """The sampler's part of a checkpoint."""

    own: list[Any] | None = None
    """What `state_dict` gave, for two iterators and then for each sampler."""
    own_at_start: list[Any] | None = None
    """The same states as the epoch began."""
    indices: dict[str, Any] = field(default_factory=dict)
    """The sampler's counters and index lists as the epoch began, or will begin."""
    queued: list[Any] = field(default_factory=list)
    """The keys that were drawn and not yet delivered."""


class SamplerHooks:
    """Reads and loads the states of a sampler, of those that it wraps, and of their iterators."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._samplers = list(filter(state_hooks.has_hooks, samplers.layers(sampler)))
        self._iterators: list[Any] = [None, None]  # The outer one, and a BatchSampler's inner one.

    def __bool__(self) -> bool:
        outer, inner = self._iterators
        return bool(self._samplers) or outer is not None or inner is not None

    @property
    def can_seek(self) -> bool:
        """Whether no wrapper keeps a position of its own, which the states would leave out."""
        outer = self._sampler
        if type(outer) is data.BatchSampler:
            outer = outer.sampler
        return len(samplers.layers(outer)) == 1 or any(outer is each for each in self._samplers)

    def open_at(self, first: int) -> Iterator[Any]:
        """Begin a pass, and leave out the batches before that one."""
        sampler = ComputedSampler.of(self._sampler) or self._sampler
        if isinstance(sampler, SeekableSampler):
            return sampler.iter_from(first)
        return islice(self.open(), first, None) if first else self.open()

    def open(self, states: list[Any] | None = None) -> Iterator[Any]:
        """Begin a pass, and give the iterators their states. The samplers have theirs by now."""
        sampler, saved = self._sampler, states or []
        found: list[Any] = [None, None]
        self._iterators = found

        def opened(iterable: Any, place: int) -> Iterator[Any]:
            iterator: Iterator[Any] = iter(iterable)
            if iterator is not iterable and state_hooks.has_hooks(iterator):
                found[place] = iterator
                state_hooks.load_states([iterator], saved[place:])
            return iterator

        if type(sampler) is data.BatchSampler and not samplers.avoids_global_rng(sampler):
            tap: Any = _BatchSamplerTap(sampler, lambda: opened(sampler.sampler, 1))
            return data.BatchSampler.__iter__(tap)
        return opened(sampler, 0)

    def read(self) -> bytes | None:
        """Return the states as a pickle, which both copies them and makes them comparable."""
        holders = [*self._iterators, *self._samplers]
        return serialization.encode(state_hooks.read_states(holders))[0] if self else None

    def load(self, states: list[Any] | None) -> None:
        state_hooks.load_states(self._samplers, (states or [])[len(self._iterators) :])

    def load_between_epochs(self, states: list[Any] | None, *, counts: bool | None) -> None:
        """Load states from an epoch's end. If they say that all is done, use up that empty pass."""
        self.load(states)
        if states and self._samplers and counts is not False:
            with rng.preserved(GLOBALS | samplers.state_refs(self._sampler, None)):
                has_more = any(True for _ in self._sampler)
            if has_more:
                self.load(states)


def restore_indices(sampler: Any, saved: dict[str, Any], *, same_rank: bool) -> None:
    """Restore a sampler's lists. Another rank's are used only if they hold our indices."""
    ours = {} if same_rank or not saved else samplers.read_indices(sampler)
    other = [k for k in saved if k in ours and not samplers.hold_the_same(saved[k], ours[k])]
    if other:
        warnings.warn(
            f"`{other[0]}` changes from epoch to epoch, and the checkpoint has another rank's. "
            "This rank's order will differ from an unbroken run's. Save a state on each rank.",
            RuntimeWarning,
            stacklevel=2,
        )
    samplers.write_indices(sampler, {key: saved[key] for key in saved if key not in other})


class _BatchSamplerTap:
    """Stands in for a BatchSampler in its own `__iter__`, to get at the iterator that it opens."""

    def __init__(self, batch_sampler: Any, open_inner: Any) -> None:
        self._batch_sampler, self._open_inner = batch_sampler, open_inner

    def __getattr__(self, name: str) -> Any:
        return self if name == "sampler" else getattr(self._batch_sampler, name)

    def __iter__(self) -> Iterator[Any]:
        return self._open_inner()  # type: ignore[no-any-return]
