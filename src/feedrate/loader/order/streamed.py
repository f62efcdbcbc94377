"""The jobs of an epoch over an IterableDataset, of which each worker reads its own copy.

A worker's k-th batch has the position k x workers + its number, whether or not others have ended.
A new worker goes on from the state that its predecessor gave with its last delivered batch. If the
stream has no state, the worker reads it again from the start, and the digests must then agree.
"""

import warnings
from collections import Counter
from collections.abc import Collection

from feedrate.errors import RunError
from feedrate.loader.jobs import BatchJob, BatchResult, NoBatch, WorkerProgress
from feedrate.loader.order.epoch_order import EpochOrder, with_item
from feedrate.loader.order.progress import Checkpoint, Cursor, Delivered
from feedrate.loader.placement import Placement


class CannotResume(RunError):
    """A stream cannot go on without losing or repeating samples."""


class StreamOrder(EpochOrder):
    def draw(self, pending: Collection[BatchJob]) -> BatchJob | None:
        workers = self._cursor.delivered.workers
        going = [number for number, each in enumerate(workers) if not each.ended]
        if not going:
            return None
        shares = Counter(() if self._config.in_order else (job.worker for job in pending))
        number = min(going, key=lambda each: (shares[each], self._next[each]))
        position = self._next[number] * len(workers) + number
        resume = workers[number] if number in self._cursor.unrestored else None
        self._next[number] += 1
        self._cursor.unrestored.discard(number)
        return BatchJob(self.run, position, None, self._seeds, number, resume)

    def rewind(self, placement: Placement) -> None:
        delivered, count = self._cursor.delivered, max(placement.fewest, 1)
        if count != len(delivered.workers):
            if self.is_midway:
                raise CannotResume(
                    "the stream cannot go on in the main process, because several workers have "
                    "each read a part of it. Pass max_workers=0."
                )
            self.commit(delivered := Delivered(workers=(WorkerProgress(),) * count))
        self._cursor.workers = placement.fewest
        self._next = [each.batches if each.state else 0 for each in delivered.workers]
        self._cursor.unrestored = set(range(count))
        self._replay_error: BaseException | None = None

    def absorb(self, job: BatchJob, result: BatchResult) -> bool:
        delivered, number = self._cursor.delivered, job.worker or 0
        before, index = delivered.workers[number], job.position // len(delivered.workers)
        if index < before.batches:
            self._check_replay(before, index, result)
            return True
        is_unchecked_replay = delivered.position > sum(each.batches for each in delivered.workers)
        if result.batch is NoBatch.ENDED or is_unchecked_replay:
            self.commit(delivered._replace(workers=self._advanced(job, result)))
            return True
        return False

    def after(self, job: BatchJob, result: BatchResult) -> Delivered:
        self._progress.follow(self._cursor)
        return Delivered(self._cursor.delivered.position + 1, workers=self._advanced(job, result))

    def _advanced(self, job: BatchJob, result: BatchResult) -> tuple[WorkerProgress, ...]:
        workers, number = self._cursor.delivered.workers, job.worker or 0
        counted = workers[number]._replace(batches=workers[number].batches + 1)
        return with_item(workers, number, result.progress or counted)

    def _check_replay(self, saved: WorkerProgress, index: int, result: BatchResult) -> None:
        self._replay_error = result.error or self._replay_error
        if result.batch is NoBatch.ENDED:
            problem = f"it ends after {index:,} batches, where it had given {saved.batches:,}"
        elif index + 1 == saved.batches and saved.digest != (result.progress or saved).digest:
            problem = f"its first {saved.batches:,} batches differ from those that were delivered"
        else:
            return
        raise CannotResume(
            f"the stream was read again in order to resume, and {problem}. Going on would lose "
            "some samples and repeat others. Its data or its sharding has changed, or it draws "
            "from a generator that is unseeded or that the training loop uses too. Seed it, or "
            "give it state_dict and load_state_dict."
        ) from self._replay_error

    def _resume(self, loaded: Checkpoint) -> None:
        state = loaded.state
        if state.origin is None and state.ranks is not None and not self._config.torch_order:
            self._is_seeded = False  # It began with a number of workers, and needs their draws.
        self._take_origin()
        self._cursor.moments = loaded.moments
        self._cursor.delivered = Delivered(state.position)

    def _set_up(self, loaded: Checkpoint | None, previous: Cursor | None) -> None:
        delivered, count = self._cursor.delivered, max(self._placement.fewest, 1)
        if loaded and self.is_midway and not loaded.is_from_this_rank:
            loaded = previous = None  # Of another rank's stream, only the count of batches holds.
        workers = self._initial_workers(count, loaded, None if self.is_midway else previous)
        self.commit(delivered._replace(workers=workers))
        self.rewind(self._placement)
        if previous and not loaded:  # Those workers have their states, if they have had a job.
            self._cursor.unrestored &= previous.unrestored
        skipped = sum(each.batches for each in workers if each.state or each.ended)
        if again := delivered.position - skipped:
            warnings.warn(
                f"to resume a stream, its first {again:,} batches are read again. "
                + (
                    "A stream with a complete state_dict would go on at once."
                    if loaded and loaded.workers
                    else "They cannot be checked, since the state has no digest for this rank."
                ),
                RuntimeWarning,
                stacklevel=2,
            )
