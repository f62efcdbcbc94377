"""What `iter(loader)` returns, and what a loader keeps from one iterator to the next."""

import weakref
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from feedrate.errors import InputError
from feedrate.loader import rng
from feedrate.loader.autoscaler import Autoscaler
from feedrate.loader.config import LoaderConfig
from feedrate.loader.epoch import EpochRunner
from feedrate.loader.interrupts import interrupts_deferred
from feedrate.loader.order.epoch_order import EpochOrder
from feedrate.loader.order.indexed import IndexedOrder
from feedrate.loader.order.progress import LoaderProgress
from feedrate.loader.order.streamed import StreamOrder
from feedrate.loader.placement import choose_placement
from feedrate.loader.scheduler import Scheduler, WorkerObstacle
from feedrate.loader.stats import EpochStats
from feedrate.loader.workers.isolation import TorchModes
from feedrate.loader.workers.pool import WorkerPool
from feedrate.torch_internals import LoaderIterator

if TYPE_CHECKING:
    from feedrate.loader.workers.ray.actors import ActorPool, Claim


def connect_to_ray() -> "ActorPool":
    if not find_spec("ray"):
        raise InputError('workers on Ray need its package: pip install "feedrate[ray]"')
    with rng.preserved(rng.GLOBALS):  # Ray draws its ports.
        from feedrate.loader.workers.ray.actors import actor_pool

        return actor_pool()


class LoaderRuntime:
    """What a loader keeps between epochs. A copy or a pickle of it starts afresh."""

    def __init__(self, progress: LoaderProgress | None = None) -> None:
        self.progress = progress or LoaderProgress()
        self.stats = EpochStats()
        self.autoscaler: Autoscaler | None = None
        self.obstacle: WorkerObstacle | None = None
        self._claim: Claim | None = None
        self._idle_pools: list[WorkerPool] = []
        weakref.finalize(self, _close_all, self._idle_pools)

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderRuntime, (self.progress.for_a_copy(),)

    def note_obstacle(self, obstacle: WorkerObstacle) -> None:
        self.obstacle = obstacle

    def claim_cpus(self, count: int) -> "Claim":
        """Return the loader's claim on a Ray cluster. Its first epoch needs `count` CPUs."""
        pool = connect_to_ray()
        if self._claim is None or self._claim.pool is not pool:
            self._claim = pool.new_claim()
            weakref.finalize(self, self._claim.close)
        self._claim.begin(count)
        return self._claim

    def take_pool(self) -> WorkerPool:
        return self._idle_pools.pop() if self._idle_pools else WorkerPool()

    def keep_pool(self, pool: WorkerPool) -> None:
        _close_all(self._idle_pools)
        self._idle_pools.append(pool)


class _PoolLease:
    """An iterator's hold on its workers. It refers to no iterator, so a finalizer can have it."""

    def __init__(self, runtime: LoaderRuntime) -> None:
        self._runtime = weakref.ref(runtime)
        self._pool: WorkerPool | None = None

    @interrupts_deferred()  # While it changes hands, a pool has no owner to end its workers.
    def acquire(self) -> WorkerPool:
        if self._pool is None:
            runtime = self._runtime()
            self._pool = runtime.take_pool() if runtime else WorkerPool()
        return self._pool

    @interrupts_deferred()
    def release(self) -> None:
        """Leave the workers to the loader's next epoch if they can serve it, or else end them."""
        pool, runtime = self._pool, self._runtime()
        if pool and runtime and pool.is_worth_keeping:
            self._pool = None
            runtime.keep_pool(pool)
        else:
            self.close()

    def close(self) -> None:
        if self._pool:
            self._pool.close()


class DataLoaderIterator(LoaderIterator):
    """Sets up an epoch's placement, order, scheduler and runner, and then asks the runner.

    It inherits from torch's iterator only because Lightning checks for that class.
    """

    def __init__(self, config: LoaderConfig, runtime: LoaderRuntime) -> None:
        self._runtime, self._lease = runtime, _PoolLease(runtime)
        weakref.finalize(self, self._lease.release)
        self.restart(config)

    def restart(self, config: LoaderConfig) -> None:
        """Go on to the loader's next epoch, with the same workers if they are persistent."""
        self._config = config
        self._order: EpochOrder | None = None
        self._epoch: EpochRunner | None = None
        # With "auto", an epoch begins at its first batch. Lightning calls `iter` before it has
        # told the sampler which epoch this is.
        if not config.auto or (config.torch_order and config.torch_order.has_workers):
            self._begin()
        elif config.torch_order:
            self._draw_order()

    def __next__(self) -> Any:
        return (self._epoch or self._begin()).next()

    def __len__(self) -> int:
        if self._config.is_stream:
            raise TypeError("an iterator over an IterableDataset has no len().")
        return len(self._config.sampler)

    def __getstate__(self) -> None:
        raise NotImplementedError("a DataLoader's iterator cannot be pickled. Use state_dict().")

    def _shutdown_workers(self) -> None:
        """End the workers. Programs call this private method of torch's iterator."""
        self._lease.close()

    def _draw_order(self) -> EpochOrder:
        config, runtime, pool = self._config, self._runtime, self._lease.acquire()
        in_main_process, saved_workers = (
            runtime.obstacle is not None,
            runtime.progress.saved_workers,
        )
        self._placement = choose_placement(
            config, in_main_process=in_main_process, saved_workers=saved_workers
        )
        self._modes = TorchModes.now()
        is_on_ray = config.ray and self._placement.fewest
        cpus = min(config.workers, self._placement.fewest) or 1
        pool.run_on(runtime.claim_cpus(cpus) if is_on_ray else None)
        if runtime.progress.loaded and self._placement.takes_turns:
            pool.close()  # Persistent workers have the dataset as it was before the load.
        pool.close_if_stale(config, self._placement, self._modes)
        kind = StreamOrder if config.is_stream else IndexedOrder
        with interrupts_deferred():  # Opening a sampler twice could give another order.
            self._order = kind(
                config, self._placement, runtime.progress, has_workers=pool.is_running
            )
        return self._order

    def _begin(self) -> EpochRunner:
        config, runtime, lease = self._config, self._runtime, self._lease
        order = self._order or self._draw_order()
        if config.auto:
            runtime.autoscaler = runtime.autoscaler or Autoscaler(config)
        autoscaler = runtime.autoscaler if config.auto else None

        def on_end(is_complete: bool) -> None:
            if not is_complete:
                lease.close()
            elif not config.persistent:
                lease.release()

        try:
            scheduler = Scheduler(
                *(config, self._placement, self._modes, order, lease.acquire(), autoscaler),
                *(runtime.obstacle, runtime.note_obstacle),
            )
            runtime.stats = stats = EpochStats()
            epoch = EpochRunner(config, order, scheduler, autoscaler, stats, on_end)
            scheduler.start()
            self._epoch = epoch
        except BaseException:
            lease.close()
            order.rewind(self._placement)  # The next call begins this epoch, and not the one after.
            raise
        return epoch


@interrupts_deferred()
def _close_all(pools: list[WorkerPool]) -> None:
    while pools:
        pools.pop().close()
