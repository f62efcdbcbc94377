"""What the speed of every point may be, given a prediction and the trials so far.

The posterior is a weighted set of particles, each a whole table of log speeds. A particle is a row
of the prediction plus a smooth random error, which is a Gaussian process over the settings. A trial
moves each particle towards the measurement, and lowers the weight of those that had to move far.
So a trial also informs the points nearby, and a wrong prediction is outvoted.
"""

from collections.abc import Sequence
from itertools import product
from numbers import Real

import numpy as np

from feedrate.measure.timing import Settings
from feedrate.tuning.search.prior import FloatArray

_FEATURES = 192
_UNSHARED = 0.25  # The part of a point's error that its neighbours know nothing of.
# Neither a trial's noise nor the prediction's error is known, so the particles differ in both.
_NOISES = (0.02, 0.05, 0.1, 0.18)
_ERRORS = (0.6, 1, 1, 4)


class Posterior:
    def __init__(
        self,
        points: Sequence[Settings],
        predicted: FloatArray,
        error: float,
        rng: np.random.Generator,
    ) -> None:
        """`predicted` has a row for each particle. `error` is its usual error, in log speed."""
        count = len(predicted)
        self._predicted, self._rng = predicted, rng
        self._features = _features(points, rng)
        kinds = list(product(_NOISES, _ERRORS))
        self._groups = [
            (slice(number, None, len(kinds)), noise, error * scale)
            for number, (noise, scale) in enumerate(kinds)
        ]
        self._errors = rng.standard_normal((count, self._features.shape[1])) @ self._features.T
        self._errors += _UNSHARED * rng.standard_normal(predicted.shape)
        self._seen: list[tuple[int, float, float, float]] = []
        self.log_speeds = predicted.copy()
        self.weights = np.full(count, 1 / count)
        for rows, _, size in self._groups:
            self.log_speeds[rows] += size * self._errors[rows]

    def observe(self, point: int, speed: float, *, exposure: float = 1, chance: float = 0) -> None:
        """Add a trial. `exposure` scales the machine's noise, and `chance` is sampling noise."""
        self._seen.append((point, np.log(speed), exposure, chance))
        where, seen, exposures, chances = map(np.array, zip(*self._seen, strict=True))
        shared = self._features[where] @ self._features.T
        shared[np.arange(len(where)), where] += _UNSHARED**2
        evidence = np.empty(len(self.weights))
        for rows, noise, size in self._groups:
            variances = (noise * exposures) ** 2 + chances**2
            covariance = size**2 * shared[:, where] + np.diag(variances)
            inverse = np.linalg.inv(covariance)
            surprise = seen - self._predicted[rows][:, where]
            evidence[rows] = -((surprise @ inverse) * surprise).sum(1) / 2
            evidence[rows] -= np.linalg.slogdet(covariance)[1] / 2
            # Matheron's rule turns a draw from before the trials into one from after them.
            error = size * self._errors[rows]
            jitter = np.sqrt(variances) * self._rng.standard_normal(surprise.shape)
            bend = (surprise - error[:, where] - jitter) @ inverse @ (size**2 * shared)
            self.log_speeds[rows] = self._predicted[rows] + error + bend
        weights = np.exp(evidence - evidence.max())
        self.weights = weights / weights.sum()


def _features(points: Sequence[Settings], rng: np.random.Generator) -> FloatArray:
    """Random Fourier features of the settings, and a constant. Most follow one setting alone."""
    names = list(dict.fromkeys(name for point in points for name in point))
    follows = rng.integers(max(2 * len(names) - 1, 1), size=_FEATURES)
    angles = np.tile(rng.uniform(0, 2 * np.pi, _FEATURES), (len(points), 1))
    for number, name in enumerate(names):
        place = _coordinates([point.get(name) for point in points])
        waves = rng.standard_normal((place.shape[1], _FEATURES))
        angles += place @ waves * ((follows == number) | (follows >= len(names)))
    return np.column_stack([np.cos(angles) * np.sqrt(2 / _FEATURES), np.full(len(points), 1.5)])


def _coordinates(values: list[object]) -> FloatArray:
    """Numbers lie on a line, by their rank. Other values are all equally far apart."""
    given = [value for value in values if value is not None]
    if given and all(isinstance(value, Real) and not isinstance(value, bool) for value in given):
        ranks = {value: rank for rank, value in enumerate(sorted(set(given)))}  # type: ignore[type-var]
        line = np.array([[ranks.get(value, (len(ranks) - 1) / 2)] for value in values])
        return np.asarray(line * min(0.6, 4 / len(ranks)))
    kinds = {text: number for number, text in enumerate(dict.fromkeys(map(repr, values)))}
    return np.asarray(np.eye(len(kinds))[[kinds[repr(value)] for value in values]])
