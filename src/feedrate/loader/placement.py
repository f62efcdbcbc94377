"""Decides where an epoch's batches may be made. It looks at the dataset, and never at a clock.

The autoscaler then moves only within those bounds, where moving cannot show in a batch:

    known to have no side effects       the main process or any number of workers, which are kept
    a stream, or a dataset with state   a fixed number of workers, which take turns
    consumes an iterator, needs CUDA    the main process
    anything else                       one or more workers, which start anew for each epoch
                                        unless snapshots show that nothing has changed
"""

import multiprocessing
import threading
from dataclasses import dataclass

from feedrate.loader.config import LoaderConfig
from feedrate.loader.fetch.gather import Gather
from feedrate.loader.inspection.traits import DatasetTraits
from feedrate.loader.state_hooks import state_holder

FIXED_WORKERS = 4
"""The number of workers where that number shows in the batches, on every machine."""


@dataclass(frozen=True)
class Placement:
    """The bounds on an epoch's number of workers, and what is known of its batches."""

    fewest: int
    most: int | None
    """The upper bound, or None if only the machine limits the workers."""
    takes_turns: bool = False
    """Whether batch k must go to worker k modulo their number."""
    is_movable: bool = False
    """Whether a batch is the same wherever it is made, and leaves no trace there."""
    is_self_contained: bool = False
    """Whether snapshots can show that workers of the last epoch are as good as new ones."""

    @classmethod
    def fixed(cls, workers: int) -> "Placement":
        return cls(workers, workers, takes_turns=True)


def choose_placement(
    config: LoaderConfig, *, in_main_process: bool, saved_workers: int | None
) -> Placement:
    """Return the bounds for the next epoch.

    Args:
        in_main_process: Whether an earlier epoch has found that workers cannot load the dataset.
        saved_workers: The fixed number in a checkpoint that was loaded.
    """
    if not config.auto:
        return Placement(config.workers, config.workers, config.in_order or config.is_stream)
    gather = Gather.of(config.spec)
    is_childless = multiprocessing.current_process().daemon and not (config.threads or config.ray)
    on_device = gather is not None and not all(tensor.is_cpu for tensor in gather.tensors)
    if config.max_workers == 0 or in_main_process or is_childless or on_device:
        return Placement.fixed(0)
    traits = DatasetTraits.of(config.spec)
    if traits.holds_iterator:
        return Placement.fixed(0)
    if config.is_stream:
        most = 1 if config.threads else traits.shards or 1
        return Placement.fixed(_fixed_count(config, saved_workers, most))
    if not config.threads and (traits.counts_workers or state_holder(config.dataset) is not None):
        return Placement.fixed(_fixed_count(config, saved_workers, None))
    fewest = config.workers or 1
    if traits.unknown:
        return Placement(fewest, config.max_workers, is_self_contained=traits.is_self_contained)
    # Loading in a side thread would reseed the generators under the main one, and the threads
    # that read ahead would compete with the step for the GIL.
    is_aside = threading.current_thread() is not threading.main_thread() and not gather
    wants_worker = config.timeout or is_aside or config.spec.samples_ahead or config.ray
    return Placement(fewest if wants_worker else 0, config.max_workers, is_movable=True)


def _fixed_count(config: LoaderConfig, saved: int | None, most: int | None) -> int:
    count = config.max_workers or FIXED_WORKERS
    if saved:
        return min(saved, config.max_workers or saved)
    return min(count, most or count)
