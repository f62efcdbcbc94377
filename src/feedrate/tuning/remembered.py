"""Tunings, remembered for a machine and a kind of dataset.

What must match exactly is digested into a folder's name. What is measured, and so is never quite
the same twice, is stored with each tuning in that folder and compared with a tolerance.
"""

import contextlib
import math
import os
import uuid
from collections import namedtuple
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from feedrate.errors import InputError
from feedrate.measure import torch_loader
from feedrate.measure.session import Session
from feedrate.measure.steps import EmulatedStep
from feedrate.measure.torch_trials import for_trial, under_test
from feedrate.notices import Notice
from feedrate.report.json_format import from_json, to_json
from feedrate.system.jobs.outcome import Outcome
from feedrate.system.own_folder import cache_folder, cache_root, digest, write_atomically
from feedrate.system.plain_data import from_data
from feedrate.system.spawning import start_method
from feedrate.tuning.candidates import SearchOptions
from feedrate.tuning.result import Tuning
from feedrate.tuning.signature import DatasetSignature, describe_source, probe_signature

_SIGNATURE_SECONDS = 10
_TRANSIENT_NOTICES = {"no-profile", "predicted", "alone", "not-pinned"}
# A folder's name digests this repr, so the type's name is a part of the format.
_KeyOptions = namedtuple("Wishes", "space allow batch_sizes")  # type: ignore[name-match]


@dataclass(frozen=True)
class Remembered:
    """The content of one file."""

    kind: DatasetSignature
    tuning: Tuning


class TuningStore:
    """The remembered tunings that answer one call. Making it times a few samples, on every rank."""

    def __init__(
        self, loader: DataLoader[Any], strategy: str, options: SearchOptions, session: Session
    ) -> None:
        self._probed = probed = _probe_under_guard(loader, session)
        self.signature = from_data(probed.value or {}, DatasetSignature)
        self._key = _key(loader, strategy, options, session)
        # A search that its budget cut short is the answer for that budget alone.
        self._key_with_budget = digest(self._key, session.budget)

    def recall(self, accept: Callable[[Tuning], bool]) -> Tuning | None:
        for key in (self._key, self._key_with_budget) if self._probed.ok else ():
            if found := [entry.tuning for _, entry in self._entries(key) if accept(entry.tuning)]:
                return max(found, key=lambda tuning: tuning.measured_at)
        return None

    def remember(self, tuning: Tuning) -> list[Notice]:
        """Store a tuning, unless something went wrong in it that may not go wrong again."""
        if not self._probed.ok:
            message = "The result is not remembered, since probing the dataset failed"
            return [Notice("not-remembered", f"{message}: {self._probed.reason}")]
        codes = {notice.code for notice in tuning.notices}
        statuses = {trial.status for trial in tuning.trials if trial.stage == "search"}
        if statuses & {"failed", "timeout"} or codes & _TRANSIENT_NOTICES:
            return []
        key = self._key_with_budget if codes & {"budget", "unconfirmed", "undecided"} else self._key
        try:
            outdated = [path for path, _ in self._entries(key)]
            path = cache_folder("tunings", key) / f"{uuid.uuid4().hex}.json"
            write_atomically(path, to_json(Remembered(self.signature, tuning)))
            for path in outdated:
                path.unlink(missing_ok=True)
        except (OSError, InputError) as error:
            return [Notice("not-remembered", f"The result could not be remembered: {error}")]
        return []

    def _entries(self, key: str) -> Iterator[tuple[Path, Remembered]]:
        for path in (cache_root() / "tunings" / key).glob("*.json"):
            # A damaged file, or one from a later release, is left alone and measured again.
            with contextlib.suppress(OSError, InputError):
                entry = from_json(path.read_bytes(), Remembered)
                if entry.kind.resembles(self.signature):
                    yield path, entry


def _probe_under_guard(loader: DataLoader[Any], session: Session) -> Outcome:
    runner, caller = session.runner(under_test(loader)), os.getpid()
    if not runner.forks:
        torch_loader.check_repeatable(loader)
    step = runner.make_step() if session.own_step else None
    return runner.guarded(
        lambda: probe_signature(for_trial(loader, {}, caller), step),
        # The user's own step may be slow.
        math.inf if step else min(_SIGNATURE_SECONDS, max(session.budget / 3, 1)),
    )


def _key(loader: DataLoader[Any], strategy: str, options: SearchOptions, session: Session) -> str:
    """Digest what must be the same, beside the signature, for a tuning to hold again."""
    step = session.step
    consumer = step.seconds if isinstance(step, EmulatedStep) else step is not None
    searched = _KeyOptions(options.space, options.allow, options.batch_sizes)
    asked = (strategy, searched, consumer, session.limits.max_memory_bytes, session.ranks.size)
    collate = getattr(loader.collate_fn, "__qualname__", type(loader.collate_fn).__qualname__)
    # Start-up weighs more in a short epoch, so the length matters, by its order of magnitude.
    length = len(str(torch_loader.epoch_batches(loader) or ""))
    fixed_workers = loader.num_workers if torch_loader.is_stream(loader) else None
    batching = (torch_loader.batch_size_of(loader), collate, length, fixed_workers)
    others = (torch_loader.other_settings(loader), start_method(loader.multiprocessing_context))
    source = describe_source(loader.dataset)
    return digest(session.machine.identity, asked, source, batching, others)
