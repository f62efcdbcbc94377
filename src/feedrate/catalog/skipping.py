"""How many bad files `bench` and `pack` may leave out."""

import math

MOST_SKIPPED = 0.05


def allowed_skips(samples: int) -> int:
    return min(math.ceil(MOST_SKIPPED * samples), samples - 1)
