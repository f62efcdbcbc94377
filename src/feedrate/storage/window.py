"""How many requests to keep under way: more while that helps, and fewer when the store objects."""

import math

_FIRST, _FEWEST_WHEN_SLOW = 64, 8
_QUEUEING, _SLACK_SECONDS = 3, 0.05  # Past this many times the best latency, the link is full.
_MEMORY_SECONDS = 10


class Window:
    def __init__(self, most: int) -> None:
        self._most, self._size = most, float(min(_FIRST, most))
        self._usual = 0.0
        self._best = [math.inf, math.inf]  # In this stretch of time, and in the one before.
        self._stretch = 0

    @property
    def size(self) -> int:
        return int(self._size)

    def answered(self, seconds: float, now: float, *, backlog: bool) -> None:
        if (stretch := int(now // _MEMORY_SECONDS)) != self._stretch:
            self._best, self._stretch = [math.inf, self._best[0]], stretch
        self._best[0] = min(self._best[0], seconds)
        self._usual += (seconds - self._usual) / 16
        if self._usual > _QUEUEING * min(self._best) + _SLACK_SECONDS:
            # More would only hold up the batch that is due first.
            self._size -= 0.25 * (self._size > _FEWEST_WHEN_SLOW + 0.25)
        elif backlog:
            self._size = min(self._size + 0.5, self._most)

    def throttled(self) -> None:
        """On balance, the window shrinks once a tenth of the requests are refused."""
        self._size = max(self._size - 4.5, 1)
