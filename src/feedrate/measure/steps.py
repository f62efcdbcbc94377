"""An emulated accelerator."""

import time


class EmulatedStep:
    """Takes a fixed time for each batch and uses no CPU, as waiting for a GPU does."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._overslept = 0.0

    def __call__(self, batch: object) -> None:
        # A sleep always runs a little over. The next one makes up for it, so the mean is exact.
        due = time.perf_counter() + self.seconds - self._overslept
        time.sleep(self.seconds - self._overslept)
        self._overslept = min(max(time.perf_counter() - due, 0.0), self.seconds / 2)
