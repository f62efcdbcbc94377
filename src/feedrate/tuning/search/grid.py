"""Grid search, as in DPT (Park, Synn, Piao and Kim, arXiv 2210.05244)."""

from collections import deque
from itertools import product

from feedrate.measure.timing import Settings, Trial
from feedrate.tuning.search.space import Space, checked_space

MAX_PREFETCH = 4


def dpt_space(cpus: int, gpus: int, max_prefetch: int = MAX_PREFETCH) -> dict[str, list[int]]:
    """With N cores and G GPUs: G, 2G, ... up to N workers, and for each every prefetch factor."""
    stride = min(max(gpus, 1), cpus)
    return {
        "num_workers": list(range(stride, cpus + 1, stride)),
        "prefetch_factor": list(range(1, max_prefetch + 1)),
    }


class Grid:
    """Tries every point. The last setting is the inner loop, and its values should rise in cost.

    An overflow of memory ends the inner loop, as in DPT, and so does a hang.
    """

    def __init__(self, space: Space) -> None:
        self._rows: deque[deque[Settings]] = deque()
        for axes in checked_space(space):
            *outer, inner = list(axes.values()) or [[None]]
            for point in product(*outer):
                row = (dict(zip(axes, (*point, value), strict=False)) for value in inner)
                self._rows.append(deque(row))

    @property
    def remaining(self) -> int:
        return sum(map(len, self._rows))

    def spread(self) -> None:
        """Visit the outer loop coarsely first, for a search that will be cut short.

        The rows come last first, then the middle, then the quarters. Rows do not depend on each
        other, so a search that does finish has the same result.
        """
        count = len(self._rows)
        order = sorted(range(count), key=lambda i: f"{count - 1 - i:020b}"[::-1])
        self._rows = deque([self._rows[i] for i in order])

    def ask(self) -> Settings | None:
        return self._rows[0][0] if self._rows else None

    def tell(self, trial: Trial) -> None:
        row = self._rows[0]
        row.popleft()
        if not row or trial.status in ("memory", "timeout"):
            self._rows.popleft()
