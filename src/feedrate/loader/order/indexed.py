"""The jobs of an epoch over indexed data: one for each batch of keys that the sampler gives."""

import warnings
from collections.abc import Collection, Iterator, Sized
from typing import Any

from feedrate.errors import InputError
from feedrate.loader import state_hooks
from feedrate.loader.jobs import BatchJob, BatchResult, WorkerProgress
from feedrate.loader.order import resharding, samplers
from feedrate.loader.order.epoch_order import EpochOrder, with_item
from feedrate.loader.order.progress import Checkpoint, Cursor, Delivered
from feedrate.loader.order.resharding import Sharding
from feedrate.loader.order.sampler_pass import (
    END,
    SamplerError,
    SamplerFindings,
    SamplerPass,
    checksum,
)
from feedrate.loader.order.sampler_state import SamplerState
from feedrate.loader.order.state_format import LayoutStage
from feedrate.loader.placement import Placement
from feedrate.loader.state_hooks import state_holder
from feedrate.loader.transport import serialization


class IndexedOrder(EpochOrder):
    """Draws a job for each batch of keys. One whose keys are a `SamplerError` raises that error.

    With "auto", a sampler that may read the loop's state is always exactly `sampler_ahead` batches
    ahead of the loop, however many of those are being loaded.
    """

    _next: int

    def draw(self, pending: Collection[BatchJob]) -> BatchJob | None:
        delivered = self._cursor.delivered
        if not self._has_begun:
            self._begin_drawing()
        self._next = max(self._next, delivered.position)  # A burst needs no jobs.
        while self._next in delivered.beyond:
            self._next += 1
        if not self._may_read(self._next) or (job := self.job(self._next)) is None:
            return None
        if job.worker in self._cursor.unrestored and type(job.keys) is not SamplerError:
            self._cursor.unrestored.remove(job.worker)
            job = job._replace(resume=delivered.workers[job.worker])
        self._next += 1
        return job

    def job(self, position: int) -> BatchJob | None:
        """Return the job at a position, or None past the end."""
        keys = self._keys.get(index := position - self._cursor.offset)
        if not self._is_seeded:
            self._keys.commit(index)
        if keys is END:
            return None
        return BatchJob(self.run, position, keys, self._seeds, self._worker_for(position))

    def next_steps(self, count: int) -> list[Delivered]:
        """Return what will have been delivered after each of the next batches of a computed order.

        An epoch's last two batches are left out, since they may be short.
        """
        cursor, (position, beyond, _, workers) = self._cursor, self._cursor.delivered
        stop = min(
            position + count, (cursor.length or cursor.offset + len(self._config.sampler)) - 2
        )
        if beyond or workers or stop <= position:
            return []
        batches = self._keys.get_run(position - cursor.offset, stop - cursor.offset)
        return [Delivered(done, beyond, keys) for done, keys in enumerate(batches, position + 1)]

    def rewind(self, placement: Placement) -> None:
        delivered = self._cursor.delivered
        if placement.fewest != self._placement.fewest and delivered.workers:
            self._cursor.workers = placement.fewest
            self.commit(delivered := delivered._replace(workers=()))
        self._placement = placement
        self._first = self._next = self._announced = delivered.position
        self._cursor.unrestored = {n for n, each in enumerate(delivered.workers) if each.state}

    def upcoming(self, job: BatchJob, samples: int) -> Iterator[BatchJob]:
        """Yield jobs to announce. It looks less far at first, so that new workers get a share."""
        size = len(job.keys) if self._config.spec.batched and isinstance(job.keys, Sized) else 1
        ahead = min(-(-samples // max(size, 1)), 2 + job.position - self._first)
        ahead *= self._is_seeded or samplers.avoids_global_rng(self._config.sampler)
        if ahead:
            self._keys.isolate()
        self._announced = max(self._announced, job.position)
        while (position := self._announced) <= job.position + ahead and self._may_read(position):
            keys = self._keys.get(position - self._cursor.offset)
            if keys is END or type(keys) is SamplerError:
                return
            self._announced += 1
            if position not in self._cursor.delivered.beyond:
                yield BatchJob(self.run, position, keys, self._seeds, self._worker_for(position))

    def after(self, job: BatchJob, result: BatchResult) -> Delivered:
        self._progress.follow(self._cursor)
        done, beyond, last_keys, workers = self._cursor.delivered
        if workers and result.progress:
            workers = with_item(workers, result.worker, result.progress)
        self._draw_ahead(done + len(beyond) + 1)
        if job.position != done:
            return Delivered(done, beyond | {job.position}, last_keys, workers)
        while done == job.position or done in beyond:
            last_keys = self._keys.get(index := done - self._cursor.offset)
            self._keys.commit(index)
            self._keys.forget(index - 1)
            done += 1
        beyond = beyond and frozenset(each for each in beyond if each > done)
        return Delivered(done, beyond, last_keys, workers)

    def finish(self) -> None:
        self._keys.commit(self._cursor.delivered.position - self._cursor.offset)
        super().finish()

    def _set_up(self, loaded: Checkpoint | None, previous: Cursor | None) -> None:
        config, cursor, count = self._config, self._cursor, self._placement.fewest
        delivered = cursor.delivered._replace(
            position=max(cursor.delivered.position, cursor.offset)
        )
        has_copies = (
            count and not config.threads and (self._placement.takes_turns or not config.auto)
        )
        if (has_copies or (loaded and loaded.workers)) and state_holder(config.dataset) is not None:
            cursor.workers = count
            workers = self._initial_workers(count, loaded, previous) if has_copies else ()
            delivered = delivered._replace(workers=workers)
            if not has_copies and loaded:
                _load_into_main_copy(config.dataset, loaded.workers[0])
        elif config.auto and self._placement.takes_turns and count:
            cursor.workers = count
        self.commit(delivered)
        self._has_begun = False
        self._is_paced = config.auto and not (
            cursor.stages or samplers.ignores_the_loop(config.sampler)
        )
        if self._is_paced:
            self.most_ahead, cursor.saves_queue = config.sampler_ahead, True
        self.rewind(self._placement)
        if previous and not loaded:  # Those workers have their states, if they have had a job.
            cursor.unrestored &= previous.unrestored

    def _begin_drawing(self) -> None:
        delivered = self._cursor.delivered
        if self._config.torch_order:
            self._keys.get(delivered.position - self._cursor.offset)
            self._keys.isolate(advances_globals=True)
        self._draw_ahead(delivered.position + len(delivered.beyond))
        self._has_begun = True

    def _draw_ahead(self, delivered: int) -> None:
        if self._is_paced:
            self._keys.get(delivered + self._config.sampler_ahead - 1 - self._cursor.offset)

    def _may_read(self, position: int) -> bool:
        return not self._is_paced or position - self._cursor.offset < self._keys.drawn

    def _worker_for(self, position: int) -> int | None:
        """Return the worker that must make a batch, or None if any may.

        torch's workers each have their own random stream, so each must get the same batches.
        """
        config, count = self._config, self._placement.fewest
        if self._placement.takes_turns and count:
            return position % count
        # Out of order, torch deals the first batches in turn too.
        if not config.auto and position - self._first < count * config.prefetch_factor:
            return (position - self._first) % count
        return None

    def _resume(self, loaded: Checkpoint) -> None:
        config, cursor, state = self._config, self._cursor, loaded.state
        self._take_origin()
        cursor.moments = loaded.moments
        cursor.delivered = Delivered(state.position, frozenset(state.beyond))
        sharding = (
            Sharding.of(config.sampler, batched=config.spec.batched) if state.layout else None
        )
        if sharding and state.layout:
            is_same = resharding.is_same_cut(state.layout, sharding.layout)
            if state.stages or not is_same:
                this_stage = (
                    () if is_same else (LayoutStage(state.layout, state.position, state.beyond),)
                )
                self._reshard(loaded, sharding, (*state.stages, *this_stage))
                return
        saved = loaded.sampler
        if not loaded.is_from_this_rank:
            saved = SamplerState(saved.own, saved.own_at_start)
        count = max(0, state.position - cursor.offset)
        last = self._keys.resume(
            count,
            loaded.moments,
            self._start_of(state.epoch),
            saved,
            may_seek=state.position != state.batches,  # Its state may be the next epoch's by then.
            isolate=self._is_seeded,
        )
        cursor.delivered = cursor.delivered._replace(last_keys=None if last is END else last)
        is_checked = loaded.is_from_this_rank and not (
            saved.own or samplers.adaptive_layers(config.sampler)
        )
        if count and is_checked and state.last_keys not in (None, checksum(last)):
            warnings.warn(
                f"the sampler gives another order than it did before the checkpoint. The epoch "
                f"goes on at batch {state.position:,}, so some samples will come twice in it and "
                "some not at all. Seed the sampler, or give it state_dict and load_state_dict.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _reshard(
        self, loaded: Checkpoint, sharding: Sharding, stages: tuple[LayoutStage, ...]
    ) -> None:
        """Deal the rest of the epoch anew. Positions go on, so no batch repeats another's draws."""
        cursor, state, first = self._cursor, loaded.state, stages[0].layout
        if loaded.workers and len(stages) > len(state.stages):
            raise InputError(
                "each worker has saved a state of the dataset, which cannot be dealt to other "
                "ranks or batches. Resume with the same ones, or from the end of an epoch."
            )
        with sharding.whole_sampler(first) as sampler:
            whole = SamplerPass(sampler, None, self._progress.findings)
            order = whole.replay_whole(loaded.moments, self._start_of(state.epoch), loaded.sampler)
        if not state.stages and (first.ranks > 1 or loaded.is_from_this_rank):
            resharding.check_order(order, stages[0], state.rank, state.last_keys)
        batches = sharding.deal(resharding.remaining(order, stages))
        cursor.keys, cursor.stages, cursor.offset = whole, stages, stages[-1].position
        cursor.length = cursor.offset + len(batches)
        if len(stages) > len(state.stages):
            cursor.delivered = Delivered(state.position)
        self._keys = SamplerPass(batches, None, SamplerFindings())
        self._keys.open(first=state.position - cursor.offset)


def _load_into_main_copy(dataset: Any, saved: WorkerProgress) -> None:
    if saved.state:
        state_hooks.load_states([state_holder(dataset)], serialization.decode(saved.state))
