"""What `iter(loader)` returns."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from feedrate.loader.crew import Crew
from feedrate.loader.epoch import Epoch
from feedrate.loader.fingerprint import Fingerprint
from feedrate.loader.governor import Governor
from feedrate.loader.meter import Meter
from feedrate.loader.order import Order
from feedrate.loader.plan import Plan
from feedrate.loader.progress import Progress
from feedrate.torch_internals import LoaderIterator


@dataclass
class History:
    """What a loader keeps from one iterator to the next."""

    progress: Progress = field(default_factory=Progress)
    meter: Meter = field(default_factory=Meter)
    governor: Governor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """What was learnt of this machine does not travel."""
        return History, (self.progress,)


class Batches(LoaderIterator):
    """It shares only its base class with torch's iterators, because Lightning looks for that."""

    def __init__(self) -> None:
        self._crew = Crew()
        self._epoch: Epoch | None = None
        self._dataset_as_sent: Fingerprint | None = None
        weakref.finalize(self, self._crew.dismiss)

    def restart(self, plan: Plan, history: History) -> None:
        self._plan, self._history, self._epoch = plan, history, None
        # With "auto", an epoch begins at its first batch. Lightning calls `iter` before it has
        # told the sampler which epoch this is.
        if not plan.auto:
            self._begin()

    def __next__(self) -> Any:
        return (self._epoch or self._begin()).next()

    def __len__(self) -> int:
        if self._plan.is_stream:
            raise TypeError("an iterator over an IterableDataset has no len().")
        return len(self._plan.sampler)

    def __getstate__(self) -> None:
        raise NotImplementedError("a DataLoader's iterator cannot be pickled. Use state_dict().")

    def _shutdown_workers(self) -> None:
        """torch's iterator has this, and programs call it."""
        self._crew.dismiss()

    def _begin(self) -> Epoch:
        plan, history = self._plan, self._history
        if plan.auto:
            history.governor = history.governor or Governor(plan)
            if plan.persistent:
                self._dismiss_stale_workers()
        order = Order(plan, history.progress, new_workers=self._crew.pool is None)
        history.meter = Meter()
        governor = history.governor if plan.auto else None
        try:
            self._epoch = Epoch(plan, order, self._crew, governor, history.meter)
        except BaseException:
            self._crew.dismiss()
            if plan.auto:  # So that the next call begins this epoch, and not the one after.
                history.progress.epoch, history.progress.resuming = order.cursor.epoch, True
            raise
        return self._epoch

    def _dismiss_stale_workers(self) -> None:
        source = self._plan.source
        now = Fingerprint(source.dataset, source.collate, source.init)
        if now != self._dataset_as_sent:
            self._crew.dismiss()
        self._dataset_as_sent = now
