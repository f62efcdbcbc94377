"""The one check of delivered data that costs nothing, so that timed runs make it too."""

from feedrate.records.bench import Fault


def count_faults(epoch_samples: list[int], wanted: int) -> list[Fault]:
    for count in epoch_samples:
        if count != wanted:
            code = "missing" if count < wanted else "duplicates"
            return [Fault(code, f"an epoch has {count:,} samples, not {wanted:,}")]
    return []
