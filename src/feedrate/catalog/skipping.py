"""How many bad files `bench` and `pack` may leave out."""

import math

MAX_SKIPPED_SHARE = 0.05


def allowed_skips(samples: int) -> int:
    return min(math.ceil(MAX_SKIPPED_SHARE * samples), samples - 1)
