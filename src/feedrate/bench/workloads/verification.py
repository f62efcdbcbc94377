"""The one check of delivered data that costs nothing, so that timed runs make it too."""

from feedrate.bench.result import Fault
from feedrate.bench.workloads.images.workload import Workload


def slack(data: Workload) -> tuple[int, int]:
    """How many samples an epoch may leave out, and repeat, so that ranks take equal steps.

    A stream ends for all ranks when it does for one. A DistributedSampler pads the last round.
    """
    if data.ranks == 1:
        return 0, 0
    wanted = len(data.kept())
    return min(max(wanted // 10, data.ranks * data.batch_size), wanted // 3), data.ranks - 1


def count_faults(epoch_samples: list[int], data: Workload) -> list[Fault]:
    wanted, (fewer, more) = len(data.kept()), slack(data)
    for count in epoch_samples:
        if not wanted - fewer <= count <= wanted + more:
            code = "missing" if count < wanted else "duplicates"
            return [Fault(code, f"an epoch has {count:,} samples, not {wanted:,}")]
    return []
