"""Loads several batches in one call, where the loop is so quick that the loader's own work shows.

Scheduling a batch takes some 30 microseconds, and so does copying 65,000 tokens. A burst pays for
the first only once. It needs batches that do not depend on when they are made: a computed order,
and a dataset that fills them deterministically in the main process. If a burst
fails, its batches take the usual path, which names the sample.
"""

from collections import deque
from itertools import chain
from typing import Any

import torch

from feedrate.loader.config import LoaderConfig
from feedrate.loader.fetch.gather import fills_deterministically
from feedrate.loader.order.computed import ComputedSampler
from feedrate.loader.order.indexed import IndexedOrder
from feedrate.loader.order.progress import Delivered
from feedrate.loader.workers.inline import InlineWorker
from feedrate.measure.costs import BatchCost

QUICK_SECONDS = 5e-4
"""Where a step and its batch take longer than this, a burst would save under a tenth."""
_BURST_BYTES, _MOST_BATCHES = 2**23, 64  # It should stay in the processor's last cache.

Burst = deque[tuple[Delivered, Any]]
"""Batches, each with what will have been delivered with it."""


def suits_bursts(config: LoaderConfig) -> bool:
    if config.timeout:  # A burst is loaded in the loop's own thread, which could not give up.
        return False
    spec = config.spec
    is_plain = not (config.pin or config.device is not None or spec.probe or spec.samples_ahead)
    return is_plain and bool(ComputedSampler.of(config.sampler)) and fills_deterministically(spec)


def load_burst(order: IndexedOrder, worker: InlineWorker) -> tuple[Burst, BatchCost] | None:
    """Return the next batches and the cost of each, or None if they must be loaded one by one."""
    count = min(_BURST_BYTES // (worker.batch_bytes or _BURST_BYTES), _MOST_BATCHES)
    if count < 2 or not (steps := order.next_steps(count)):
        return None
    whole, cost = worker.fill([*chain.from_iterable(step.last_keys for step in steps)])
    if type(whole) is not dict:
        return None
    batches: list[dict[str, Any]] = [{} for _ in steps]
    try:
        for name, tensor in whole.items():
            # Through NumPy, each gets a storage of its own size, and is saved or sent as that.
            parts = tensor.numpy().reshape(len(steps), -1, *tensor.shape[1:])
            for batch, part in zip(batches, parts, strict=True):
                batch[name] = torch.from_numpy(part)
    except (AttributeError, TypeError):  # It holds something else than plain tensors.
        return None
    each = BatchCost(cost.seconds / len(steps), cost.cpu_seconds / len(steps), 0.0, cost.size_bytes)
    return deque(zip(steps, batches, strict=True)), each
