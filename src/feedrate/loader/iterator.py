"""What `iter(loader)` returns."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from feedrate.loader.autoscaler import Autoscaler
from feedrate.loader.config import LoaderConfig
from feedrate.loader.epoch import Epoch
from feedrate.loader.inspection.fingerprint import Fingerprint
from feedrate.loader.order.checkpoint import Progress
from feedrate.loader.order.epoch_order import EpochOrder
from feedrate.loader.stats import EpochStats
from feedrate.loader.workers.pool import WorkerPool
from feedrate.torch_internals import LoaderIterator


@dataclass
class History:
    """What a loader keeps from one iterator to the next."""

    progress: Progress = field(default_factory=Progress)
    meter: EpochStats = field(default_factory=EpochStats)
    autoscaler: Autoscaler | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """What was learnt of this machine does not travel."""
        return History, (self.progress,)


class DataLoaderIterator(LoaderIterator):
    """It shares only its base class with torch's iterators, because Lightning looks for that."""

    def __init__(self) -> None:
        self._crew = WorkerPool()
        self._epoch: Epoch | None = None
        self._dataset_as_sent: Fingerprint | None = None
        weakref.finalize(self, self._crew.dismiss)

    def restart(self, config: LoaderConfig, history: History) -> None:
        self._config, self._history, self._epoch = config, history, None
        # With "auto", an epoch begins at its first batch. Lightning calls `iter` before it has
        # told the sampler which epoch this is.
        if not config.auto:
            self._begin()

    def __next__(self) -> Any:
        return (self._epoch or self._begin()).next()

    def __len__(self) -> int:
        if self._config.is_stream:
            raise TypeError("an iterator over an IterableDataset has no len().")
        return len(self._config.sampler)

    def __getstate__(self) -> None:
        raise NotImplementedError("a DataLoader's iterator cannot be pickled. Use state_dict().")

    def _shutdown_workers(self) -> None:
        """torch's iterator has this, and programs call it."""
        self._crew.dismiss()

    def _begin(self) -> Epoch:
        config, history = self._config, self._history
        if config.auto:
            history.autoscaler = history.autoscaler or Autoscaler(config)
            if config.persistent:
                self._dismiss_stale_workers()
        order = EpochOrder(config, history.progress, new_workers=self._crew.pool is None)
        history.meter = EpochStats()
        autoscaler = history.autoscaler if config.auto else None
        try:
            self._epoch = Epoch(config, order, self._crew, autoscaler, history.meter)
        except BaseException:
            self._crew.dismiss()
            if config.auto:  # So that the next call begins this epoch, and not the one after.
                history.progress.epoch, history.progress.resuming = order.cursor.epoch, True
            raise
        return self._epoch

    def _dismiss_stale_workers(self) -> None:
        spec = self._config.spec
        now = Fingerprint(spec.dataset, spec.collate, spec.init)
        if now != self._dataset_as_sent:
            self._crew.dismiss()
        self._dataset_as_sent = now
