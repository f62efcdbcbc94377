"""Tunings, remembered for a machine and a kind of data set.

What must match exactly is digested into a folder's name. What is measured, and so never quite the
same twice, is stored with each tuning in that folder and compared with a tolerance.
"""

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from feedrate.errors import InputError
from feedrate.records.codec import from_json, to_json
from feedrate.records.tuning import Tuning
from feedrate.storage.cache import cache_folder, cache_root, write_atomically


@dataclass(frozen=True)
class DatasetSignature:
    sample_bytes: float = 0
    sample_seconds: float = 0
    collate_seconds: float = 0
    step_seconds: float = 0

    def resembles(self, other: "DatasetSignature") -> bool:
        return (
            _close(self.sample_bytes, other.sample_bytes, ratio=1.3, slack=64)
            and _close(self.sample_seconds, other.sample_seconds, ratio=1.6, slack=50e-6)
            and _close(self.collate_seconds, other.collate_seconds, ratio=2, slack=5e-3)
            and _close(self.step_seconds, other.step_seconds, ratio=1.6, slack=1e-3)
        )


@dataclass(frozen=True)
class Remembered:
    kind: DatasetSignature
    tuning: Tuning


def recall(key: str, kind: DatasetSignature) -> Tuning | None:
    found = [entry.tuning for _, entry in _entries(key, kind)]
    return max(found, key=lambda tuning: tuning.measured_at, default=None)


def remember(key: str, kind: DatasetSignature, tuning: Tuning) -> None:
    """Raises `OSError` or `InputError` if the cache cannot be written."""
    outdated = [path for path, _ in _entries(key, kind)]
    path = cache_folder("tunings", key) / f"{uuid.uuid4().hex}.json"
    write_atomically(path, to_json(Remembered(kind, tuning)))
    for path in outdated:
        path.unlink(missing_ok=True)


def _entries(key: str, kind: DatasetSignature) -> Iterator[tuple[Path, Remembered]]:
    for path in (cache_root() / "tunings" / key).glob("*.json"):
        # A damaged file, or one from a later release, is left alone and measured again.
        with contextlib.suppress(OSError, InputError):
            entry = from_json(path.read_bytes(), Remembered)
            if entry.kind.resembles(kind):
                yield path, entry


def _close(a: float, b: float, *, ratio: float, slack: float) -> bool:
    return max(a, b) <= min(a, b) * ratio + slack
