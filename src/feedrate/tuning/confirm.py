"""Times a search's winner again, in turns with its rivals.

The best of many noisy trials is too high, so a search's own figure proves nothing.
"""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

from feedrate.errors import RunError
from feedrate.measure.stats import Estimate, differs, speed_ratio
from feedrate.records.notice import Notice
from feedrate.records.timing import Settings, Trial
from feedrate.records.tuning import Comparison
from feedrate.report.text import format_settings
from feedrate.tuning.search.space import distinct, key_of
from feedrate.tuning.session import Session


class Confirmation:
    def __init__(
        self, session: Session, winner: Settings | None, rivals: Iterable[Settings]
    ) -> None:
        """The rivals come in the order in which they matter."""
        self.winner = winner
        self._session = session
        self._contenders = distinct([*([] if winner is None else [winner]), *rivals])
        self._scores: dict[str, list[float]] = {key_of(each): [] for each in self._contenders}
        self.failures: list[Trial] = []

    @property
    def timed(self) -> list[Settings]:
        return [each for each in self._contenders if self.scores(each)]

    def run(self, rounds: int, settled: Callable[[Settings], bool] = lambda _: False) -> None:
        """A contender leaves when it fails or the budget cannot pay for it, and a rival when it
        is `settled`. The winner stays for as long as any rival does."""
        running = self._contenders[:]
        for done in range(rounds):
            for each in running[::-1] if done % 2 else running[:]:
                # Time is kept for the winner, without whose timing a rival's says nothing.
                first = running[0]
                kept = self._session.seconds_for(first) if done % 2 and each is not first else 0
                to_come = len(running) * min(rounds - done - 0.5, 2)
                affordable = self._session.affords(each, keeping=kept)
                trial = self._session.take(each, "confirm", to_come) if affordable else None
                if trial and trial.samples_per_second:
                    self._scores[key_of(each)].append(trial.samples_per_second)
                    continue
                running.remove(each)
                if trial:
                    self.failures.append(trial)
                    self._scores[key_of(each)].clear()
                elif done and each is first:
                    return
            running[1:] = [each for each in running[1:] if not settled(each)]
            if len(running) < 2:
                return

    def scores(self, settings: Settings) -> list[float]:
        return self._scores.get(key_of(settings), [])

    def speed(self, settings: Settings) -> float:
        return statistics.median(self.scores(settings) or [0])

    def ratio(self, first: Settings, second: Settings) -> Estimate | None:
        ours, theirs = self.scores(first), self.scores(second)
        if not (ours and theirs):
            return None
        return Estimate(1.0, 1.0, 1.0) if ours is theirs else speed_ratio(ours, theirs)

    def comparisons(self, chosen: Settings, baselines: Mapping[str, Settings]) -> list[Comparison]:
        return [
            Comparison(
                name, each, self.speed(each), gain.value, (gain.low, gain.high), not differs(gain)
            )
            for name, each in baselines.items()
            if (gain := self.ratio(chosen, each))
        ]


def relapse_notice(trial: Trial) -> Notice:
    message = f"{format_settings(trial.settings)} led, but went wrong when timed again"
    return Notice("unreliable", f"{message}: {trial.reason}")


def shm_notices(taken: Sequence[Trial]) -> list[Notice]:
    messages = [f"{format_settings(t.settings)} was {t.reason}." for t in taken if t.code == "shm"]
    return [
        Notice("shm", message, "In Docker, --shm-size sets its size.") for message in messages[:1]
    ]


def nothing_worked(taken: Sequence[Trial]) -> RunError:
    if not taken:
        return RunError("no trial could be finished within the budget. Raise it.")
    return RunError(
        f"no trial worked. With {format_settings(taken[0].settings)}: {taken[0].reason}"
        + ". Raise the timeout if it is only slow." * (taken[0].status == "timeout")
    )


UNCONFIRMED = Notice(
    "unconfirmed",
    "No time was left to compare the result with your own settings.",
    "Raise the budget.",
)
