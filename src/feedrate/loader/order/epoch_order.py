"""Begins or resumes an epoch: its seeds, and the generators that its sampler draws from.

With a number of workers, the sampler and the generators are used exactly when torch uses them. With
"auto", an epoch follows from its number and from the generators as the first epoch found them.
`indexed` and `streamed` then say which jobs it has.
"""

import abc
import contextlib
import itertools
from collections.abc import Collection, Iterator
from typing import Any

from feedrate.loader import rng
from feedrate.loader.config import LoaderConfig
from feedrate.loader.jobs import BatchJob, BatchResult, WorkerProgress
from feedrate.loader.order import samplers
from feedrate.loader.order.checkpoint import check_workers
from feedrate.loader.order.progress import (
    Checkpoint,
    Cursor,
    Delivered,
    LoaderProgress,
    ShuffleOrigin,
)
from feedrate.loader.order.sampler_pass import SamplerPass
from feedrate.loader.placement import Placement
from feedrate.loader.rng import GLOBALS, States
from feedrate.system.ranks import rank, world_size

_MOST_SKIPPED_EPOCHS = 1_000_000
_RUNS = itertools.count()


class EpochOrder(abc.ABC):
    """Owns an epoch's cursor. Only `commit` moves it, so jobs can be drawn ahead and drawn again.

    Args:
        has_workers: Whether workers have stayed from the last epoch.
    """

    most_ahead: float = float("inf")
    """The largest number of batches that can be in flight at once."""

    def __init__(
        self,
        config: LoaderConfig,
        placement: Placement,
        progress: LoaderProgress,
        *,
        has_workers: bool,
    ) -> None:
        self._config, self._placement, self._progress = config, placement, progress
        self.run = next(_RUNS)
        self._keys = keys = SamplerPass(config.sampler, config.generator, progress.findings)
        self._cursor = Cursor(progress.epoch, keys, keys.moments, offset=config.offset)
        self._is_seeded = config.auto or progress.origin is not None
        loaded, seed_is_new = progress.loaded, False
        if loaded and placement.takes_turns:
            check_workers(loaded, placement.fewest, is_stream=config.is_stream)
        if loaded and loaded.state.is_midway:
            self._resume(loaded)
        elif stock := config.torch_order:
            seed_is_new = not (stock.persistent and progress.seed is not None)
            self._begin_as_torch(draws_seed=seed_is_new, opens_twice=stock.has_workers)
            if stock.seed is not None:
                progress.seed, seed_is_new = stock.seed, False
        elif self._is_seeded:
            self._begin_from_origin()
        else:
            self._begin_as_torch(draws_seed=not has_workers, opens_twice=bool(config.workers))
        self.seed, self._seeds = progress.seed or 0, None
        """The base seed of the workers."""
        if self._is_seeded:
            epoch = 0 if seed_is_new else progress.epoch
            self._seeds = rng.epoch_seeds(self.seed, epoch, rank(), world_size())
            self.seed = rng.derive_seed("workers", self.seed, epoch, rank())
        self._set_up(loaded, progress.cursor if has_workers else None)
        progress.begin(self._cursor)

    @property
    def is_midway(self) -> bool:
        return self._cursor.is_midway

    @property
    def is_seeded(self) -> bool:
        """Whether a batch's draws follow from its position."""
        return self._is_seeded

    @abc.abstractmethod
    def draw(self, pending: Collection[BatchJob]) -> BatchJob | None:
        """Return the next job. None means the end, or that more must be delivered first."""

    @abc.abstractmethod
    def rewind(self, placement: Placement) -> None:
        """Forget the jobs that were drawn and not delivered, since new workers take over."""

    @abc.abstractmethod
    def after(self, job: BatchJob, result: BatchResult) -> Delivered:
        """Return what will have been delivered with this batch, and apply its sampler draws."""

    def absorb(self, job: BatchJob, result: BatchResult) -> bool:
        """Take in a result that is due, and return True, if it is not for the training loop."""
        return False

    def upcoming(self, job: BatchJob, samples: int) -> Iterator[BatchJob]:
        """Yield the unannounced jobs from this one on, up to that many samples ahead."""
        return iter(())

    def commit(self, delivered: Delivered) -> None:
        self._cursor.delivered = delivered

    def commit_unscheduled(self, delivered: Delivered) -> None:
        """Commit a batch of a burst, for which `after` was never called."""
        self._progress.follow(self._cursor)
        self._cursor.delivered = delivered

    def finish(self) -> None:
        self._cursor.finished = True

    @abc.abstractmethod
    def _resume(self, loaded: Checkpoint) -> None:
        """Take up an epoch in its middle."""

    @abc.abstractmethod
    def _set_up(self, loaded: Checkpoint | None, previous: Cursor | None) -> None:
        """Prepare for `draw`. `previous` is the last epoch's cursor, if its workers have stayed."""

    def _initial_workers(
        self, count: int, loaded: Checkpoint | None, previous: Cursor | None
    ) -> tuple[WorkerProgress, ...]:
        if loaded and loaded.workers:
            return loaded.workers
        if previous and len(previous.delivered.workers) == count:
            return tuple(WorkerProgress(state=each.state) for each in previous.delivered.workers)
        return (WorkerProgress(),) * count

    def _begin_as_torch(self, *, draws_seed: bool, opens_twice: bool) -> None:
        if draws_seed:
            self._keys.open()
            self._progress.seed = rng.draw_seed(self._config.generator)
        if opens_twice:
            self._keys.open()  # An eager sampler can tell.

    def _begin_from_origin(self) -> None:
        keys, generator, progress = self._keys, self._config.generator, self._progress
        is_new = progress.origin is None
        origin = progress.origin = progress.origin or ShuffleOrigin(rng.capture(GLOBALS))
        is_live = is_new and progress.epoch == 0
        if progress.seed is None:
            with rng.preserved(GLOBALS | keys.own):
                rng.restore(GLOBALS, origin.states)
                progress.seed = rng.draw_seed(generator)
        with contextlib.nullcontext() if is_live else rng.preserved(GLOBALS):
            keys.open(self._start_of(progress.epoch))
            rng.draw_seed(generator)
            keys.get(0)
            keys.isolate(advances_globals=is_live)
        if not is_live:  # The global generator moves on as it does under torch.
            rng.skip_seeds(self._global_draws())
        if is_new and not is_live and not samplers.is_plain_shuffle(self._config.sampler):
            # Or the next loader would take the same origin, and the same shuffles with it.
            for name in GLOBALS.keys() & (keys.moments[0] | keys.moments[1]).keys():
                rng.reseed_from(name, GLOBALS[name].get(), -1)

    def _start_of(self, epoch: int) -> States:
        """Return the states of the global generators that an epoch's sampler begins on.

        A later epoch gets random streams of its own. Further along the program's stream, it would
        meet the numbers that other loaders draw.
        """
        if (origin := self._progress.origin) is None:
            return {}
        follows_stream = origin.rule == "torch's stream" and epoch <= _MOST_SKIPPED_EPOCHS
        with rng.preserved(GLOBALS):
            rng.restore(GLOBALS, origin.states)
            if follows_stream and samplers.is_plain_shuffle(self._config.sampler):
                rng.skip_seeds(epoch * self._global_draws())
            elif epoch or origin.rule == "apart":
                for name in GLOBALS:
                    rng.reseed_from(name, origin.states[name], epoch)
            return rng.capture(GLOBALS)

    def _take_origin(self) -> None:
        """Set the origin of an epoch that began with fixed workers and goes on with "auto"."""
        if self._is_seeded and self._progress.origin is None and not self._config.torch_order:
            self._progress.origin = ShuffleOrigin(rng.capture(GLOBALS))

    def _global_draws(self) -> int:
        return (self._config.generator is None) + samplers.is_plain_shuffle(self._config.sampler)


def with_item(items: tuple[Any, ...], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])
