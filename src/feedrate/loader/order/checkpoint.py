"""Where a loader stands, from epoch to epoch, and that as a checkpoint."""

import operator
import weakref
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch.distributed

from feedrate.errors import InputError
from feedrate.loader.order.rng import (
    GLOBALS,
    StateRef,
    States,
    capture,
    pack,
    preserved,
    restore,
    torch_ref,
    unpack,
)
from feedrate.measure.ranks import rank
from feedrate.records.codec import from_data, to_data
from feedrate.records.loader import LoaderState

FORMAT = 1


class Delivered(NamedTuple):
    """What has been delivered. It is replaced whole, so that Ctrl-C finds it true."""

    position: int = 0
    beyond: frozenset[int] = frozenset()
    last_keys: Any = None


@dataclass
class Cursor:
    """An epoch that has begun."""

    epoch: int
    before: States
    """The sampler's own generators before it did."""
    moments: list[States]
    mark: Delivered = field(default_factory=Delivered)
    saved_checksum: int | None = None
    """Of the last keys, in a cursor that comes from this rank's checkpoint."""
    finished: bool = False

    @property
    def is_midway(self) -> bool:
        return bool(self.mark.position or self.mark.beyond)

    @cached_property
    def packed_moments(self) -> str:
        """Accelerate asks for a checkpoint at every batch."""
        return pack(self.moments)


@dataclass(eq=False)
class Origin:
    """The global generators at the start of the first epoch with "auto"."""

    states: States

    @classmethod
    def now(cls, *, plain_shuffle: bool) -> "Origin":
        """Such a shuffle takes each epoch's seed from torch's stream. Two must not share one."""
        origin = cls(capture(GLOBALS))
        if plain_shuffle:
            first = origin.seeds[0]
            if any(first in other.seeds[1:] for other in _ORIGINS):
                origin.states[_APART] = True
            _ORIGINS.add(origin)
        return origin

    @property
    def is_apart(self) -> bool:
        """Whether it lies in the stream that another loader follows."""
        return _APART in self.states

    @property
    def seeds(self) -> np.ndarray[Any, Any]:
        generator = torch.Generator()
        restore({"torch": torch_ref(generator)}, self.states)
        return torch.empty(20_000, dtype=torch.int64).random_(generator=generator).numpy()

    @cached_property
    def packed(self) -> str:
        return pack(self.states)


_APART = "apart"
_ORIGINS: weakref.WeakSet[Origin] = weakref.WeakSet()


@dataclass
class Progress:
    epoch: int = 0
    """The one that the next iterator runs."""
    announced_epoch: int | None = None
    seed: int | None = None
    origin: Origin | None = None
    cursor: Cursor | None = None
    resuming: bool = False
    """Whether the next iterator takes up `cursor`."""

    def set_epoch(self, epoch: int) -> None:
        if not (self.resuming and epoch == self.epoch):
            self.cursor, self.resuming = None, False
        self.epoch = self.announced_epoch = epoch

    def save(
        self, own: Mapping[str, StateRef], batches: int | None, *, auto: bool, eager_end: bool
    ) -> dict[str, Any]:
        """With `eager_end`, an epoch is over at its last batch, and not at the request after it."""
        cursor = self.cursor
        if cursor is None or cursor.finished or (eager_end and cursor.mark.position == batches):
            cursor = Cursor(cursor.epoch + 1 if cursor else self.epoch, capture(own), [])
        origin = self.origin or (Origin(capture(GLOBALS)) if auto else None)
        state = LoaderState(
            epoch=cursor.epoch,
            position=cursor.mark.position,
            beyond=tuple(sorted(cursor.mark.beyond)),
            announced_epoch=self.announced_epoch,
            seed=self.seed,
            origin=origin.packed if origin else None,
            moments=cursor.packed_moments if cursor.is_midway else pack([cursor.before]),
            batches=batches,
            rank=rank(),
            last_keys=cursor.saved_checksum if self.resuming else checksum(cursor.mark.last_keys),
        )
        return {"format": FORMAT, **to_data(state)}

    @classmethod
    def load(
        cls,
        saved: object,
        own: Mapping[str, StateRef],
        batches_in: Callable[[int | None], int | None],
    ) -> "Progress":
        """Changes nothing. The cursor's `before` has the states for the sampler's generators."""
        if not isinstance(saved, Mapping) or "format" not in saved:
            raise InputError("this is not what the state_dict() of a feedrate.DataLoader returns.")
        if saved["format"] != FORMAT:
            raise InputError(
                f"this loader state has format {saved['format']!r}, and this feedrate reads "
                f"{FORMAT}. Upgrade feedrate."
            )
        try:
            state = from_data(dict(saved), LoaderState)
            origin = Origin(unpack(state.origin)) if state.origin else None
            moments = unpack(state.moments)
            mark = Delivered(state.position, frozenset(state.beyond))
            known = state.last_keys if state.rank == rank() else None
            cursor = Cursor(state.epoch, moments[0], moments, mark, known)
            if min(state.epoch, state.position, *state.beyond) < 0:
                raise ValueError("it has a negative position")
            if cursor.is_midway and (len(moments) != 2 or state.seed is None):
                raise ValueError("it lacks the start of its epoch")
            with preserved(refs := GLOBALS | dict(own)):
                for states in [*moments, origin.states if origin else {}]:
                    restore(refs, states)
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise InputError(f"this state is damaged, or another loader's: {error}") from None
        batches = batches_in(state.announced_epoch) if cursor.is_midway else None
        if None not in (batches, state.batches) and batches != state.batches:
            raise InputError(
                f"this state is from batch {state.position:,} of an epoch of {state.batches:,}, "
                f"but the loader has {batches:,}. Resume with the same data set, batch size and "
                "number of ranks, or from the end of an epoch."
            )
        return cls(state.epoch, state.announced_epoch, state.seed, origin, cursor, resuming=True)


def checksum(keys: Any) -> int | None:
    """None for keys that may look different in another process."""
    listed = keys if isinstance(keys, list | tuple) else [keys]
    if not all(isinstance(key, int | np.integer | str) for key in listed):
        return None
    plain = [key if isinstance(key, str) else operator.index(key) for key in listed]
    return zlib.crc32(ascii(plain).encode())
