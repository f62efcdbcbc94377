"""The base classes of the built-in adapters that run a user's own loader."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

from feedrate.bench.runner.base_adapter import Adapter
from feedrate.bench.workloads.own import snippets
from feedrate.bench.workloads.own.workload import LoaderWorkload
from feedrate.measure.timing import Settings
from feedrate.system.importing import load_target
from feedrate.tuning.search.space import Space


class LoaderAdapter(Adapter[LoaderWorkload]):
    workloads = ("loader",)
    decoder = "your dataset's"

    def unsupported(self, data: LoaderWorkload) -> str | None:
        subclass = data.facts.subclass
        return f"it would replace your {subclass}, and lose what that adds" if subclass else None


class WrapperAdapter(LoaderAdapter):
    """Runs the user's loader through a class of `feedrate.bench.wrappers`."""

    wrapper: ClassVar[str]
    """That class, as `module:Class`."""
    lists_keys: ClassVar[bool] = False
    """Whether the library needs all of an epoch's keys before it starts."""
    pickles_dataset: ClassVar[bool] = False
    """Whether its worker processes get the dataset as a pickle, and not by a fork."""

    def unsupported(self, data: LoaderWorkload) -> str | None:
        facts = data.facts
        if reason := super().unsupported(data):
            return reason
        if facts.framework == "transformers":
            return "the Trainer builds its own DataLoader, and this is none"
        if self.lists_keys and facts.is_stream:
            return "it shares work out by index, and an IterableDataset has none"
        if self.lists_keys and not (facts.has_length or data.epoch_length):
            return "it needs all of an epoch's keys at once, and the sampler may never end"
        if facts.is_stream and 0 not in data.safe_counts([0]):
            return "it reads a stream outside torch's workers, where this one gives other samples"
        if data.findings.may_seed and not self._can_use_processes(data):
            return "it could use only threads here, and loading seeds a generator that they share"
        return None

    def space(self, data: LoaderWorkload) -> Space:
        """A stream has one reader, so only its collate function runs side by side."""
        facts = data.facts
        counts = [1] if facts.has_open_file else self.worker_counts(data)
        threads: dict[str, list[Any]] = {"method": ["thread"], "num_workers": counts}
        processes = {**threads, "method": ["process"], **self.process_options(data)}
        return [threads] * (not data.findings.may_seed) + [processes] * self._can_use_processes(
            data
        )

    def _can_use_processes(self, data: LoaderWorkload) -> bool:
        return not (data.facts.is_stream or (self.pickles_dataset and data.facts.handle))

    def process_options(self, data: LoaderWorkload) -> dict[str, list[Any]]:
        return {}

    def uses_processes(self, settings: Settings) -> bool:
        return settings.get("method") == "process"

    def build(self, data: LoaderWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        kind: Any = load_target(self.wrapper)
        loader: Iterable[Any] = kind(data.loader(), **settings)
        return loader

    def snippet(self, data: LoaderWorkload, settings: Settings) -> str:
        return snippets.for_wrapper(data.facts, self.wrapper, shlex.join(self.requires), settings)
