"""One pass over a sampler, which can be read ahead without a trace, and replayed.

The sampler is opened, and gives its first batch, on the generators as they stand. Their states at
those two moments are kept, and they are all that a replay needs. After `isolate`, further batches
are drawn on private copies of the generators. What a draw did to the sampler's own generators
reaches the real ones at `commit`, so how far the loader had read never shows.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from feedrate.loader.order import samplers
from feedrate.loader.order.rng import (
    GLOBALS,
    StateRef,
    States,
    capture,
    preserved,
    reseed_from,
    restore,
)

END = object()


@dataclass(frozen=True)
class SamplerError:
    """In place of the keys that a sampler failed to give."""

    error: Exception


class SamplerPass:
    def __init__(self, sampler: Any, generator: torch.Generator | None) -> None:
        self.sampler = sampler
        self.own = samplers.state_refs(sampler, generator)
        self.moments: list[States] = [{}, {}]
        self.start: States = {}
        """The global generators that the pass began on, where the loader chose them."""
        self.shares_callers_stream = False
        self.is_isolated = False
        self.drawn = 0
        self._iterator: Iterator[Any] = iter(())
        self._batches: dict[int, Any] = {}
        self._effects: dict[int, States] = {}
        self._isolated: dict[str, StateRef] = {}
        self._private: States = {}
        self._committed: States = {}
        self._interrupted = False

    def open(self) -> None:
        with self._moment(0):
            self._iterator = iter(self.sampler)

    def isolate(self) -> None:
        self._isolated = (
            self.own if samplers.avoids_global_rng(self.sampler) else GLOBALS | self.own
        )
        self._private, self.is_isolated = capture(self._isolated), True
        self._committed = {name: self._private[name] for name in self.own}

    def replay(self, count: int, *, isolate: bool) -> Any:
        """Draw the first batches again, as they were drawn at `moments`. Returns the last."""
        refs, last = GLOBALS | self.own, END
        with preserved(GLOBALS):
            restore(refs, self.start | self.moments[0])
            self._iterator = iter(self.sampler)
            restore(refs, self.moments[1])
            if count:
                last = next(islice(self._iterator, count - 1, None), END)
            if isolate:
                self.isolate()
        self.drawn = count
        return last

    def get(self, position: int) -> Any:
        """The keys of a batch, `END` or `SamplerError`."""
        while self.drawn <= position:
            if self._interrupted and not samplers.is_one_shot(self.sampler):
                with preserved(self.own):  # Ctrl-C inside a generator function has finished it.
                    self.replay(self.drawn, isolate=self.is_isolated)
            self._interrupted = True
            if not self.drawn:
                with self._moment(1):
                    self._batches[0] = self._next()
            else:
                self._batches[self.drawn] = self._next_apart() if self._isolated else self._next()
            self.drawn += 1
            self._interrupted = False
        return self._batches[position]

    def commit(self, position: int) -> None:
        for name, state in self._effects.pop(position, {}).items():
            if name in self.own:
                self.own[name].set(state)
                self._committed[name] = state
            elif self.shares_callers_stream:
                # Or the next loader to be built would draw much the same numbers again.
                reseed_from(name, GLOBALS[name].get(), position)

    def forget(self, position: int) -> None:
        self._batches.pop(position, None)

    def _next(self) -> Any:
        try:
            keys = next(self._iterator, END)
        except Exception as error:
            return SamplerError(error)
        return keys.copy() if type(keys) is list else keys  # A sampler may fill one list again.

    def _next_apart(self) -> Any:
        refs, real = self._isolated, capture(self._isolated)
        # A sampler that never ends gets its `set_epoch` in the middle of a pass.
        changed = _differing({name: real[name] for name in self.own}, self._committed)
        self._committed |= changed
        before = self._private = self._private | changed
        try:
            restore(refs, _differing(before, real))
            keys = self._next()
            self._private = capture(refs)
        except BaseException:
            restore(refs, real)
            raise
        restore(refs, _differing(real, self._private))
        if effects := _differing(self._private, before):
            self._effects[self.drawn] = effects
        return keys

    @contextlib.contextmanager
    def _moment(self, number: int) -> Iterator[None]:
        own, before = capture(self.own), capture(GLOBALS)
        try:
            yield
        finally:
            self.moments[number] = own | _differing(before, capture(GLOBALS))


def _differing(states: States, others: States) -> States:
    return {name: state for name, state in states.items() if state != others[name]}
