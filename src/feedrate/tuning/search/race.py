"""A race between the settings that could still be the best.

A point's worth is its log speed less a small cost for what it uses, so that the cheapest of equally
fast points leads. The leader and its most dangerous challenger take turns. A point that is unlikely
to beat the leader by much is never timed again, and most are never timed at all.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from numbers import Real

import numpy as np

from feedrate.measure.timing import Settings, Trial
from feedrate.tuning.search.posterior import Posterior
from feedrate.tuning.search.prior import FloatArray, Prior
from feedrate.tuning.search.space import distinct, key_of

MOST_TRIALS = 12
_WORTH_A_TRIAL = 0.012  # The gain that a challenger must promise, on average.
_PRIOR_ERROR, _BLIND_ERROR = 0.05, 0.3
_FEW = 8  # Without a prior, so few points are all timed, whatever their neighbours suggest.
_TABLE_SIZE = 500_000  # Particles times points.


def plain_cost(settings: Settings) -> float:
    """The default price of some settings: twice as much of anything should buy 1% of speed."""
    numbers = (float(value) for value in settings.values() if isinstance(value, Real))
    return sum(0.01 * math.log2(1 + value) for value in numbers if 0 < value < math.inf)


class Race:
    def __init__(
        self,
        choices: Sequence[Settings],
        *,
        observed: Iterable[Settings] = (),
        prior: Prior | None = None,
        cost: Callable[[Settings], float] = plain_cost,
    ) -> None:
        """The race predicts the `observed` points too, but never asks for them."""
        self._points = distinct([*choices, *observed])
        self._numbers = {key_of(point): number for number, point in enumerate(self._points)}
        self._is_choice = np.zeros(len(self._points), bool)
        self._is_choice[self._find(choices)] = True
        self._out = np.zeros(len(self._points), bool)
        self._costs = np.array([cost(point) for point in self._points])
        self._prior = prior
        self._told: list[Trial] = []
        self._timed = np.zeros(len(self._points), bool)

        rng = np.random.default_rng(0)
        shape = (min(max(_TABLE_SIZE // len(self._points), 256), 2048), len(self._points))
        if prior:
            predicted = np.log(prior.speeds(self._points, shape[0], rng))
            self._most = MOST_TRIALS
        else:
            predicted = np.zeros(shape)
            knobs = len({name for point in choices for name in point})
            self._most = min(max(MOST_TRIALS, 6 * knobs), 3 * len(choices) - 2)
        self._posterior = Posterior(
            self._points, predicted, _PRIOR_ERROR if prior else _BLIND_ERROR, rng
        )
        self._unit = 1.0 if prior else 0.0  # Without a prior, the first trial sets the scale.

    @property
    def remaining(self) -> int:
        """The most trials that it may still ask for."""
        return max(self._most - sum(trial.status == "ok" for trial in self._told), 0)

    def ask(self, affordable: Callable[[Settings], bool] = lambda _: True) -> Settings | None:
        running = np.flatnonzero(self._is_choice & ~self._out)
        if not len(running) or not self.remaining or len(self._told) >= 2 * self._most:
            return None
        worth, weights = self._worth(), self._posterior.weights
        leader = running[np.argmax(weights @ worth[:, running])]
        untimed = running[~self._timed[running]]
        if not self._prior and len(untimed) and (len(running) <= _FEW or not self._unit):
            leader = untimed[len(untimed) // 2]
        expected_gain = weights @ np.maximum(worth[:, running] - worth[:, [leader]], 0)
        order = np.argsort(-expected_gain)
        turns = list(running[order[expected_gain[order] >= _WORTH_A_TRIAL]])
        variance = weights @ (worth - weights @ worth) ** 2
        if not self._timed[leader] or (turns and variance[leader] > variance[turns[0]]):
            turns.insert(0, leader)
        return next(filter(affordable, (self._points[number] for number in turns[:12])), None)

    def tell(self, trial: Trial) -> None:
        self._told.append(trial)
        (number,) = self._find([trial.settings])
        if not trial.samples_per_second:
            self._out |= [self._is_ruled_out(point, trial) for point in self._points]
            return
        self._timed[number] = True
        self._unit = self._unit or trial.samples_per_second
        # With no prediction to check it against, one lucky or unlucky trial is trusted less.
        exposure, chance = 1.0 if self._prior else 2.0, 0.0
        if self._prior and trial.timing:
            # A short trial may have met more slow batches than their share, or fewer.
            chance = min(self._prior.variation / 2 / math.sqrt(len(trial.timing.arrivals)), 0.2)
            if self._prior.emulated_step:  # A sleep is not disturbed by other programs.
                waits = trial.timing.wait_share(trial.timing.samples_per_second) or 0
                exposure = min(max(5 * waits, 0.15), 1)
        speed = trial.samples_per_second / self._unit
        self._posterior.observe(number, speed, exposure=exposure, chance=chance)

    def winner(self) -> Settings | None:
        """The best choice that has been timed. Before any trial, the prior's favourite."""
        running = self._is_choice & ~self._out
        known = running & self._timed
        if not known.any() and self._prior:
            known = running
        return self.best_of([self._points[number] for number in np.flatnonzero(known)])

    def best_of(self, points: Sequence[Settings]) -> Settings | None:
        numbers = [number for number in self._find(points) if not self._out[number]]
        if not numbers:
            return None
        return self._points[numbers[np.argmax(self._posterior.weights @ self._worth()[:, numbers])]]

    def advantages(self, points: Sequence[Settings], over: Settings) -> list[float]:
        """How much more each point is expected to be worth, as a log ratio."""
        theirs, *ours = self._posterior.weights @ self._worth()[:, self._find([over, *points])]
        return [float(each - theirs) for each in ours]

    def speed(self, settings: Settings) -> float:
        (log_speed,) = self._posterior.weights @ self._log_speeds()[:, self._find([settings])]
        return math.exp(log_speed) * self._unit

    def _worth(self) -> FloatArray:
        return np.asarray(self._log_speeds() - self._costs)

    def _log_speeds(self) -> FloatArray:
        top = self._prior.top_speed if self._prior else math.inf
        return np.asarray(np.minimum(self._posterior.log_speeds, math.log(top)))

    def _find(self, points: Iterable[Settings]) -> list[int]:
        return [self._numbers[key_of(point)] for point in points]

    def _is_ruled_out(self, point: Settings, failure: Trial) -> bool:
        if key_of(point) == key_of(failure.settings):
            return True
        if failure.status == "memory":
            if self._prior and failure.code == "device-memory":
                own = self._prior.profile.batch_size
                return bool(point.get("batch_size", own) >= failure.settings.get("batch_size", own))
            return _needs_no_less(point, failure.settings)
        # A value that has never worked is given up after its second failure.
        worked = {pair for t in self._told if t.status == "ok" for pair in _pairs(t.settings)}
        failed = Counter(
            pair for t in self._told if t.status != "ok" for pair in _pairs(t.settings)
        )
        blamed = {pair for pair in _pairs(failure.settings) - worked if failed[pair] > 1}
        return bool(worked and blamed & _pairs(point))


def _pairs(settings: Settings) -> set[tuple[str, str]]:
    return {(name, repr(value)) for name, value in settings.items()}


def _needs_no_less(point: Settings, other: Settings) -> bool:
    return point.keys() == other.keys() and all(
        value >= other[name]
        if {type(value), type(other[name])} <= {int, float}
        else repr(value) == repr(other[name])
        for name, value in point.items()
    )
