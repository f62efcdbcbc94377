"""The sustained rate of a stream of batches, from their arrival times.

The rate is always samples over wall time, never a mean of rates. The care goes into the choice of
window. A loader works ahead, so a window is fair only if the loader is equally far ahead at both
of its ends. That holds whenever the consumer has just had to wait: the queue is empty then. So each
epoch's window runs from one longer-than-average gap to the last such gap. This leaves out a queue
that filled during start-up and a buffer that drains at the end, declared or not, and takes whole
rounds from workers that deliver in bursts.
"""

from collections.abc import Sequence
from itertools import pairwise

BatchRange = tuple[int, int]
"""The indices of two batches. A window holds the time between them, and the later samples."""


def sustained_rate(
    arrivals: Sequence[float],
    sizes: Sequence[int],
    epoch_ends: Sequence[int],
    queue: int = 0,
    workers: int = 0,
) -> float:
    """Samples a second, of a loader that is known to work `queue` batches ahead with `workers`."""
    if len(arrivals) < 2:
        return sizes[0] / arrivals[0]
    starts = [0, *(end for end in epoch_ends if end < len(arrivals))]
    epochs = pairwise([*starts, len(arrivals)])
    windows = [_steady(arrivals, start, end - 1, queue, workers) for start, end in epochs]
    steady = _rate(arrivals, sizes, windows)
    if len(starts) == 1:
        return steady
    # If epochs are little longer than the loader's buffers, nothing in them is steady. Whole epochs
    # can hide no work, at the price of counting their restarts. The change from one figure to the
    # other is gradual, so that two loaders on either side of a line are not judged differently.
    wall = max(arrivals[-1] - arrivals[1], 1e-9)
    restarting = _seconds(arrivals, [(start - 1, start) for start in starts[1:]]) / wall
    unsteady = 1 - _seconds(arrivals, windows) / wall
    weight = max(_ramp(restarting, 0.15, 0.4), _ramp(unsteady, 0.6, 0.8))
    whole = whole_epoch_rate(arrivals, sizes, epoch_ends)
    return whole if weight == 1 or not steady else 1 / (weight / whole + (1 - weight) / steady)


def whole_epoch_rate(
    arrivals: Sequence[float], sizes: Sequence[int], epoch_ends: Sequence[int]
) -> float:
    """The rate from one epoch's first batch to a later one's. The first epoch is avoided."""
    starts = [end for end in epoch_ends if end < len(arrivals)]
    return _rate(arrivals, sizes, [(starts[0] if len(starts) > 1 else 0, starts[-1])])


def _rate(arrivals: Sequence[float], sizes: Sequence[int], windows: Sequence[BatchRange]) -> float:
    samples = sum(sum(sizes[first + 1 : last + 1]) for first, last in windows)
    return samples / max(_seconds(arrivals, windows), 1e-9)


def _steady(
    arrivals: Sequence[float], start: int, last: int, queue: int, workers: int
) -> BatchRange:
    # The first step is a warm-up, and the queue fills behind it.
    first = start + min(max(queue, 1), (last - start) // 2)
    if first == last:
        return first, last
    span = arrivals[last] - arrivals[first]
    long_gap = 0.999 * span / (last - first)
    waits = [i for i in range(first + 1, last + 1) if arrivals[i] - arrivals[i - 1] >= long_gap]
    # One or two long gaps are stalls, not a rhythm, and they belong in the figure.
    if len(waits) >= 3 and arrivals[waits[-1]] - arrivals[waits[0]] >= span / 2:
        return waits[0], waits[-1]
    if 1 < workers <= last - start:  # Too few rounds to show a rhythm, but their length is known.
        return last - workers * max(1, (last - first + 1) // workers), last
    return first, last


def _ramp(value: float, start: float, end: float) -> float:
    return min(max((value - start) / (end - start), 0), 1)


def _seconds(arrivals: Sequence[float], windows: Sequence[BatchRange]) -> float:
    return sum(arrivals[last] - arrivals[first] for first, last in windows)
