"""The checks of delivered data that hold for every workload: counts, identity and order.

A loader's speed counts only once it has passed. A workload whose samples show their own index
needs nothing but `verify_ids`. Any other builds its `verify` from the parts here.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from feedrate.bench.result import Fault
from feedrate.bench.workloads.base import Workload
from feedrate.errors import RunError
from feedrate.measure.batches import map_batch

SampleIds = NDArray[np.int64]
"""The indices of samples, in the order of their delivery."""
Reading = TypeVar("Reading")
"""What some batches show of their samples."""

EMPTY_EPOCH = Fault("missing", "an epoch has no samples")


class BadBatchError(Exception):
    """A batch is so wrong that verification cannot go on."""

    def __init__(self, code: str, message: str) -> None:
        self.fault = Fault(code, message)


def find_faults(loader: Iterable[Any], data: Workload) -> list[Fault]:
    """Run a workload's verification. A bad batch becomes a fault too."""
    try:
        return data.verify(loader)
    except BadBatchError as error:
        if data.ranks > 1:  # The others may be waiting for this rank's next step, so end the job.
            raise RunError(error.fault.message) from None
        return [error.fault]


def verify_ids(loader: Iterable[Any], data: Workload) -> list[Fault]:
    """Check over two epochs that each kept sample comes once, in a new random order each time."""

    def judge(first: SampleIds, second: SampleIds) -> list[Fault]:
        # The order means nothing if samples repeat or are missing.
        identity = distinct([*identity_faults(first, data), *identity_faults(second, data)])
        return identity or list(order_faults(first, second))

    return verify_two_epochs(loader, data, partial(_ids_in, data), joined_ids, judge)


def verify_one_epoch(
    loader: Iterable[Any], data: Workload, look: Callable[[Any], object]
) -> list[Fault]:
    """Check that an epoch has each kept sample once, and let `look` see each of its batches."""
    own = []
    for batch in checked_epoch(loader, data):
        look(batch)
        own.append(_ids_in(data, batch))
    ids = joined_ids(data.all_ranks.gather(joined_ids(own)))
    return step_faults([len(own)], data) or list(identity_faults(ids, data))


def verify_two_epochs(
    loader: Iterable[Any],
    data: Workload,
    read: Callable[[Any], Reading],
    join: Callable[[Sequence[Reading]], Reading],
    judge: Callable[[Reading, Reading], list[Fault]],
) -> list[Fault]:
    """`read` each batch of two epochs, `join` each epoch over all ranks, and `judge` the two."""
    own = [[read(batch) for batch in checked_epoch(loader, data)] for _ in range(2)]
    if faults := step_faults(map(len, own), data):
        return faults
    if not all(own):
        return [EMPTY_EPOCH]
    return judge(*(join(data.all_ranks.gather(join(batches))) for batches in own))


def checked_epoch(loader: Iterable[Any], data: Workload) -> Iterator[Any]:
    """Yield the batches of one epoch, checking each. A library may overwrite one with the next."""
    samples = short = 0
    for batch in loader:
        if data.gpu:
            batch = map_batch(
                batch, lambda each: each.cpu(), lambda x: getattr(x, "is_cuda", False)
            )
        data.check_batch(batch)
        length = data.batch_length(batch)
        if data.has_fixed_batch_size and not 0 < length <= data.batch_size:
            raise BadBatchError("shape", f"a batch holds {length} samples, not {data.batch_size}")
        yield batch
        samples += length
        short += data.has_fixed_batch_size and length < data.batch_size
        # Each worker, or each shard, may end on a short batch.
        if short > max(len(data.shards()), data.cpus) + 1:
            raise BadBatchError("shape", f"most batches hold fewer than {data.batch_size} samples")
        if samples > 4 * len(data):
            return  # The loader may never end.


def check_tensor(value: Any, name: str, dtype: str, shape: tuple[int, ...]) -> None:
    """Raise `BadBatchError` unless a field of a batch is such a tensor. `name` is a plural."""
    import torch

    if not isinstance(value, torch.Tensor) or value.dtype != getattr(torch, dtype):
        message = f"{name} are {describe_value(value)}, not a tensor of torch.{dtype}"
        raise BadBatchError("type", message)
    if value.shape != shape:
        raise BadBatchError("shape", f"{name} have the shape {tuple(value.shape)}, not {shape}")


def describe_value(value: Any) -> str:
    dtype = getattr(value, "dtype", None)
    return f"a {type(value).__name__}" + (f" of {dtype}" if dtype is not None else "")


def batch_ids(loader: Iterable[Any], data: Workload) -> list[SampleIds]:
    """Read one epoch, and return the indices of the samples in each batch."""
    return [_ids_in(data, batch) for batch in checked_epoch(loader, data)]


def _ids_in(data: Workload, batch: Any) -> SampleIds:
    return np.array(data.identify(batch), np.int64)


def joined_ids(parts: Sequence[SampleIds]) -> SampleIds:
    return np.concatenate([np.empty(0, np.int64), *parts])


def allowed_miscount(data: Workload) -> tuple[int, int]:
    """Return how many samples an epoch may drop, and repeat, so that ranks take equal steps.

    A stream ends for all ranks when it does for one. A DistributedSampler pads the last round.
    """
    if data.ranks == 1:
        return 0, 0
    wanted = data.kept_count
    return min(max(wanted // 10, data.ranks * data.batch_size), wanted // 3), data.ranks - 1


def count_faults(epoch_samples: Iterable[int], data: Workload) -> list[Fault]:
    """Check the length of each epoch. That costs nothing, so timed runs are checked too."""
    wanted, (fewer, more) = data.kept_count, allowed_miscount(data)
    for count in epoch_samples if data.has_exact_length else ():
        if not wanted - fewer <= count <= wanted + more:
            code = "missing" if count < wanted else "duplicates"
            return [Fault(code, f"an epoch has {count:,} samples, not {wanted:,}")]
    return []


def step_faults(epoch_steps: Iterable[int], data: Workload) -> list[Fault]:
    """Check that all ranks take equally many steps. One with more would wait in its all-reduce."""
    for own in epoch_steps:
        if len(set(steps := data.all_ranks.gather(own))) > 1:
            message = f"ranks take from {min(steps)} to {max(steps)} steps an epoch"
            return [Fault("uneven-ranks", message)]
    return []


def identity_faults(ids: SampleIds, data: Workload) -> Iterator[Fault]:
    """Check that an epoch has each kept sample once, and no other."""
    times = np.bincount(ids, minlength=len(data))[: len(data)]
    kept, (fewer, more) = data.kept(), allowed_miscount(data)
    if (repeated := int((times > 1).sum())) > more:
        yield Fault("duplicates", f"{repeated} of {len(kept)} samples come more than once an epoch")
    if (missing := int((times[kept] == 0).sum())) > fewer:
        yield Fault("missing", f"{missing} of {len(kept)} samples do not come in an epoch")
    if unwanted := np.count_nonzero(np.delete(times, kept)):
        yield Fault("filter", f"{unwanted} samples come that the filter leaves out")


def order_faults(first: SampleIds, second: SampleIds) -> Iterator[Fault]:
    """Check that two epochs are shuffled, each in its own way."""
    strides = Counter(np.diff(first.argsort().argsort()).tolist())  # A filter leaves gaps in ids.
    if max(strides.values(), default=0) > len(first) / 2:
        yield Fault("shuffle", "most samples come in their stored order")
    elif len(set(pairwise(first)) & set(pairwise(second))) > len(first) / 2:
        yield Fault("shuffle", "the second epoch repeats the order of the first")


def distinct(faults: Iterable[Fault]) -> list[Fault]:
    """Keep one fault for each code."""
    return list({fault.code: fault for fault in faults}.values())
