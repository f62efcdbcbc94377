"""One pass over a sampler, which can be read ahead without a trace, and replayed.

The sampler is opened, and gives its first batch, on the generators as they stand. Their states at
those two moments are kept, and they are all that a replay needs. After `isolate`, further batches
are drawn on private copies of the generators. What a draw did to the sampler's own generators
reaches the real ones at `commit`, so how far the loader had read never shows.
"""

import contextlib
import operator
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from feedrate.loader.order import samplers
from feedrate.loader.order.computed import ComputedOrder, ComputedSampler
from feedrate.loader.order.sampler_state import SamplerHooks, SamplerState
from feedrate.loader.rng import (
    GLOBALS,
    StateRef,
    States,
    capture,
    differing,
    preserved,
    reseed_from,
    restore,
)
from feedrate.loader.transport import serialization

END = object()


@dataclass(frozen=True)
class SamplerError:
    """Stands for the keys that a sampler failed to give."""

    error: Exception


@dataclass
class SamplerFindings:
    """What passes over a sampler have shown. It lasts from epoch to epoch."""

    changed_indices: frozenset[str] = frozenset()
    """The names of the attributes that a pass changes."""
    counts: bool | None = None
    """Whether its `state_dict` moves on with each batch."""


class SamplerPass:
    def __init__(
        self, sampler: Any, generator: torch.Generator | None, findings: SamplerFindings
    ) -> None:
        self.own = samplers.state_refs(sampler, generator)
        self.before = capture(self.own)
        self.moments: list[States] = [{}, {}]
        self.drawn = 0
        self._sampler, self._findings, self._hooks = sampler, findings, SamplerHooks(sampler)
        self._iterator: Iterator[Any] = iter(())
        self._batches: dict[int, Any] = {}
        self._end: int | None = None
        self._interrupted = False
        self._start: States = {}
        self._hooks_at_start = self._hooks.read()
        self._hooks_after: dict[int, bytes | None] = {}
        self._indices_at_start = {} if self._hooks else samplers.read_indices(sampler)
        self._queued: dict[int, Any] = {}
        self._isolated: dict[str, StateRef] | None = None
        self._advances_globals = False
        self._effects: dict[int, States] = {}
        self._private: States = {}
        self._committed: States = {}

    def open(self, start: States | None = None, *, first: int = 0) -> None:
        """Begin the pass. `start` has the global generators' states, if the loader chooses them."""
        self._start, self.drawn = start or {}, first
        restore(GLOBALS, self._start)
        with self._moment(0):
            self._iterator = self._hooks.open_at(first)

    def isolate(self, *, advances_globals: bool = False) -> None:
        """Draw further batches on private copies of the generators.

        With `advances_globals`, the program's generators move on if the private ones do.
        """
        if self._isolated is None:
            avoids = samplers.avoids_global_rng(self._sampler)
            self._isolated = self.own if avoids else GLOBALS | self.own
            self._advances_globals = advances_globals
            self._private = capture(self._isolated)
            self._committed = {name: self._private[name] for name in self.own}

    def get(self, index: int) -> Any:
        """Return the keys of a batch, `END` or a `SamplerError`."""
        while self.drawn <= index and self._end is None:
            if self._interrupted and not samplers.is_one_shot(self._sampler):
                self._recover()
            self._interrupted = True
            self._draw()
            self._interrupted = False
        return END if self._end is not None and index >= self._end else self._batches[index]

    def get_run(self, first: int, stop: int) -> list[Any]:
        """Return the keys of some batches at once, and forget those before them.

        They must lie after the first batch and before the last, where the sampler draws nothing.
        """
        self.get(first)
        self._batches = {index: keys for index, keys in self._batches.items() if index >= first}
        if stop > self.drawn and not self._interrupted:
            self._interrupted = True
            self._batches.update(zip(range(self.drawn, stop), self._iterator, strict=False))
            self.drawn, self._interrupted = stop, False
        return [self._batches[index] for index in range(first, min(stop, self.drawn))]

    def commit(self, index: int) -> None:
        """Let the draws for that batch take effect."""
        for name, state in self._effects.pop(index, {}).items():
            if name in self.own:
                self.own[name].set(state)
                self._committed[name] = state
            elif self._advances_globals:
                # Or the next loader to be built would draw much the same numbers again.
                reseed_from(name, GLOBALS[name].get(), index)

    def forget(self, index: int) -> None:
        self._batches.pop(index, None)
        self._hooks_after.pop(index, None)

    def state(self, delivered: int, *, with_queue: bool) -> SamplerState:
        """Return the sampler's part of a checkpoint, once so many batches have been delivered."""
        changed, at_start = self._findings.changed_indices, _decoded(self._hooks_at_start)
        indices = {name: each for name, each in self._indices_at_start.items() if name in changed}
        if not delivered:
            return SamplerState(at_start, indices=indices)
        own = self._hooks_after.get(delivered - 1) if self._findings.counts else self._hooks.read()
        ahead = range(delivered, self.drawn if self._end is None else self._end)
        queued = [_plain_keys(self._batches[index]) for index in ahead] if with_queue else []
        return SamplerState(_decoded(own), at_start, indices, [] if None in queued else queued)

    def resume(
        self,
        count: int,
        moments: list[States],
        start: States,
        saved: SamplerState,
        *,
        may_seek: bool,
        isolate: bool,
    ) -> Any:
        """Stand where the checkpoint's pass stood after `count` batches.

        Returns the last of them if it was drawn again, and otherwise `END`.
        """
        self.moments, self._start = moments, start
        self._hooks_at_start = _encoded(saved.own_at_start)
        self._queued = dict(enumerate(saved.queued, start=count))
        with preserved(GLOBALS):
            if may_seek and saved.own and self._findings.counts and self._hooks.can_seek:
                last = END
                self._seek(count, saved.own)
            else:
                last = self._replay(count)
                if saved.own and self._hooks.read() != _encoded(saved.own):
                    self._hooks.load(saved.own)  # What the loop had told it since the start.
            if isolate:
                self.isolate()
        if saved.own:
            self._hooks_after[count - 1] = _encoded(saved.own)
        return last

    def replay_whole(
        self, moments: list[States], start: States, saved: SamplerState
    ) -> list[Any] | ComputedOrder:
        """Return all the keys of the checkpoint's pass."""
        self.moments, self._start = moments, start
        self._hooks_at_start = _encoded(saved.own_at_start or saved.own)
        with preserved(GLOBALS):
            self._replay(0)
            computed = ComputedSampler.of(self._sampler)
            return computed.begin() if computed else list(self._iterator)

    def _replay(self, count: int) -> Any:
        refs, last = GLOBALS | self.own, END
        self._hooks.load_between_epochs(
            _decoded(self._hooks_at_start), counts=self._findings.counts
        )
        restore(refs, self._start | self.moments[0])
        self._iterator = self._hooks.open_at(max(count - 1, 0))
        restore(refs, self.moments[1])
        if count:
            last = next(self._iterator, END)
        self.drawn = count
        return last

    def _seek(self, count: int, states: list[Any]) -> None:
        """Jump by the sampler's own state.

        It may still shuffle first, so restore its generators.
        """
        refs = GLOBALS | self.own
        restore(refs, self._start | self.moments[0])
        before = capture(self.own)
        self._hooks.load(states)
        self._iterator = self._hooks.open(states)
        loaded = differing(capture(self.own), before)
        restore(refs, {name: each for name, each in self.moments[1].items() if name not in loaded})
        self.drawn = count
        self._store(self._next())

    def _recover(self) -> None:
        """Draw up to here again, because Ctrl-C inside a generator function has finished it."""
        names = self._findings.changed_indices | self._changed_indices(counters=not self.drawn)
        changed = {name: each for name, each in self._indices_at_start.items() if name in names}
        with preserved(GLOBALS | self.own):
            samplers.write_indices(self._sampler, changed)
            self._replay(self.drawn)
            if self._isolated is not None:
                self._private = capture(self._isolated)

    def _draw(self) -> None:
        if self.drawn:
            self._store(self._next_apart() if self._isolated else self._next())
            return
        with self._moment(1):
            keys = self._next()
        self._findings.changed_indices |= self._changed_indices(counters=True)
        self._store(keys)

    def _store(self, keys: Any) -> None:
        index = self.drawn
        self._batches[index] = keys = self._queued.get(index, keys)
        if keys is END:
            self._findings.changed_indices |= self._changed_indices(counters=False)
            self._end = index
        self.drawn = index + 1

    def _changed_indices(self, *, counters: bool) -> frozenset[str]:
        """Return the attributes that the pass has changed.

        Once the loop has run, a changed counter may be the loop's doing, so only lists count.
        """
        before = {n: v for n, v in self._indices_at_start.items() if counters or type(v) is not int}
        now = samplers.read_indices(self._sampler) if before else {}
        return frozenset(name for name in now if name in before and now[name] != before[name])

    def _next(self) -> Any:
        # The first draw may change a state for other reasons, such as shuffling.
        is_test = self._findings.counts is None and self.drawn > 0 and bool(self._hooks)
        before = self._hooks.read() if is_test else None
        try:
            keys = next(self._iterator, END)
        except Exception as error:
            return SamplerError(error)
        if self._findings.counts is not False and self._hooks:
            self._hooks_after[self.drawn] = after = self._hooks.read()
            if is_test and keys is not END:
                self._findings.counts = after != before
        return keys.copy() if type(keys) is list else keys  # A sampler may fill one list again.

    def _next_apart(self) -> Any:
        refs = self._isolated or {}
        real = capture(refs)
        # A sampler that never ends gets its `set_epoch` in the middle of a pass.
        changed = differing({name: real[name] for name in self.own}, self._committed)
        self._committed |= changed
        before = self._private = self._private | changed
        try:
            restore(refs, differing(before, real))
            keys = self._next()
            self._private = capture(refs)
        except BaseException:
            restore(refs, real)
            raise
        restore(refs, differing(real, self._private))
        if effects := differing(self._private, before):
            self._effects[self.drawn] = effects
        return keys

    @contextlib.contextmanager
    def _moment(self, number: int) -> Iterator[None]:
        own, before = capture(self.own), capture(GLOBALS)
        try:
            yield
        finally:
            self.moments[number] = own | differing(before, capture(GLOBALS))


def checksum(keys: Any) -> int | None:
    """Return a checksum of a batch's keys, or None if they may differ in another process."""
    listed = keys if isinstance(keys, list | tuple) else [keys]
    if not all(isinstance(key, int | np.integer | str) for key in listed):
        return None
    plain = [key if isinstance(key, str) else operator.index(key) for key in listed]
    return zlib.crc32(ascii(plain).encode())


def _plain_keys(keys: Any) -> Any:
    """Return keys as a checkpoint can hold them, or None if it cannot."""
    if isinstance(keys, np.integer):
        return int(keys)
    if type(keys) is not list:
        return keys if type(keys) in (int, str) else None
    plain = keys.copy() if set(map(type, keys)) <= {int, str} else list(map(_plain_keys, keys))
    return None if None in plain else plain


def _encoded(states: list[Any] | None) -> bytes | None:
    return serialization.encode(states)[0] if states else None


def _decoded(states: bytes | None) -> list[Any] | None:
    return serialization.decode(states) if states else None
