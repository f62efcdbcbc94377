"""A user's own DataLoader as a workload: any dataset, with its own sampler and collate function."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

from feedrate.bench.result import Fault
from feedrate.bench.workloads.base import DataSummary, Workload, WorkloadRequest
from feedrate.bench.workloads.own import snapshot
from feedrate.bench.workloads.own.child import call_in_child
from feedrate.bench.workloads.own.facts import CapturedFacts, Findings, needed
from feedrate.measure.timing import Settings

_UNKNOWN_EPOCH_BATCHES = 1000  # What `len` stands for, where an epoch's length is unknown.


@dataclass(frozen=True, eq=False, kw_only=True)
class LoaderWorkload(Workload):
    """An adapter takes the parts of `data.loader()`, and delivers the batches that it would.

    They come in the sampler's order, and as the collate function returned them.

    Example:
        ```python
        class Mine(feedrate.Adapter):
            workloads = ["loader"]

            def build(self, data, folder):
                loader = data.loader()
                for keys in loader.batch_sampler:
                    yield loader.collate_fn([loader.dataset[key] for key in keys])
        ```
    """

    name = "your own loader"
    kinds = ("loader",)
    option_names = ("loader",)

    address: str
    """Of the store that has the loader and the survey's records."""
    facts: CapturedFacts
    findings: Findings
    form: Literal["timed", "traced", "scheduled"] = "timed"

    @classmethod
    def open(cls, request: WorkloadRequest) -> Self:
        """The option "loader" is a store's address, and what `capture` returned."""
        address, facts = request.options["loader"]
        arguments = {"address": address, "cpus": request.cpus, "has_open_file": facts.has_open_file}
        findings = call_in_child(
            f"{__package__}.survey:survey",
            arguments,
            Findings,
            "your loader",
            request.timeout_seconds,
        )
        notices = (*facts.notices, *findings.notices)
        return cls(
            summary=DataSummary(
                facts.title, findings.content, 0, findings.epoch_length or 0, notices
            ),
            recipe="your own dataset and collate function",
            batch_size=findings.batch_size,
            address=address,
            facts=facts,
            findings=findings,
        )

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """The user's loader is unpickled now, before any clock starts."""
        snapshot.restore(state["address"])
        return super().from_state(state)

    def __len__(self) -> int:
        return self.epoch_length or _UNKNOWN_EPOCH_BATCHES * self.batch_size

    def __getitem__(self, index: int) -> Any:
        return snapshot.restore(self.address).dataset[index]

    # What an adapter uses.

    def loader(self) -> Any:
        """Return a new copy of the user's DataLoader, with its own settings."""
        from feedrate.bench.workloads.own import tracing
        from feedrate.measure.torch_trials import for_trial

        loader = for_trial(snapshot.restore(self.address), {}, caller=0)
        if self.form == "timed":
            return self._counted(loader)
        if not self.facts.is_stream:
            loader = tracing.scheduled(loader, self._schedule)
        return tracing.traced(loader) if self.form == "traced" else loader

    def new_loader(self, kind: Any, settings: Settings) -> Iterable[Any]:
        """Return a `kind` of DataLoader that has the parts of `loader()`, and other settings."""
        from feedrate.bench.workloads.own.capture import arguments_of
        from feedrate.measure.torch_loader import rebuild

        loader = self.loader()
        parts = {name: getattr(loader, name) for name in needed(arguments_of(loader), settings)}
        return rebuild(kind(**parts, **settings), {})  # For workers that are not forked.

    def safe_counts(self, counts: Iterable[int]) -> list[int]:
        """Return these numbers of workers, or else the only ones that give the user's samples."""
        safe = self.findings.worker_counts
        return sorted(counts if safe is None else safe)

    # What the benchmark uses.

    @property
    def task(self) -> str:
        return "a stream" if self.facts.is_stream else "an indexed dataset"

    @property
    def modules(self) -> Sequence[str]:
        return [f"{__package__}.survey", *self.findings.libraries, *self.facts.libraries]

    @property
    def epoch_length(self) -> int | None:
        return self.findings.epoch_length

    @property
    def has_exact_length(self) -> bool:
        return self.findings.has_exact_length

    @property
    def uses_network(self) -> bool:
        return self.findings.uses_network

    def environ(self) -> dict[str, str]:
        """The dataset may open a file in the user's home, which peers otherwise do not see."""
        return {"HOME": os.path.expanduser("~"), **snapshot.environ(self.address)}

    @cached_property
    def batch_bytes(self) -> int:
        return self.findings.batch_bytes

    @property
    def usual_batch_sizes(self) -> tuple[int, ...]:
        return ()

    def batch_length(self, batch: Any) -> int:
        return int(vars(self)["_count"](batch))

    def marked(self) -> "LoaderWorkload | None":
        return None if self.facts.is_stream else replace(self, form="traced")

    def for_verification(self) -> "LoaderWorkload":
        if self.form != "timed":
            return self
        return replace(self, form="traced" if self.facts.is_stream else "scheduled")

    def check_batch(self, batch: Any) -> None:
        """A batch may have any form. `verify` compares it with the user's."""

    def verify(self, loader: Iterable[Any]) -> list[Fault]:
        from feedrate.bench.workloads.own.tracing import read_epoch

        if self.facts.is_stream:
            return self._verify_stream(loader)
        epochs = [
            read_epoch(loader, is_traced=self.form == "traced", most=2 * due)[0]
            for due in self._schedule.each_epoch()
        ]
        return list(self._record.faults(epochs))

    def _verify_stream(self, loader: Iterable[Any]) -> list[Fault]:
        """The order depends on the number of workers, so any of the survey's records will do."""
        from feedrate.bench.workloads.own.tracing import read_epoch

        own, *others = self._records.streams
        most = len(own.epochs[0]) * (4 if own.is_whole else 1) + self.cpus * own.is_whole
        epochs = [read_epoch(loader, is_traced=True, most=most)[0] for _ in range(2)]
        faults: list[Fault] = own.faults(epochs)
        return [] if any(not other.faults(epochs) for other in others) else faults

    def _counted(self, loader: Any) -> Any:
        from feedrate.measure.sample_counter import sample_counter

        # A stream's counter has a place for each worker, and an adapter may ask for more.
        workers, vars(loader)["num_workers"] = (
            loader.num_workers,
            max(self.cpus, loader.num_workers),
        )
        vars(self)["_count"] = sample_counter(loader)
        vars(loader)["num_workers"] = workers
        return loader

    @property
    def _records(self) -> Any:
        from feedrate.bench.workloads.own.survey import load_records

        return load_records(self.address)

    @property
    def _record(self) -> Any:
        return self._records.traced if self.form == "traced" else self._records.plain

    @cached_property
    def _schedule(self) -> Any:
        from feedrate.bench.workloads.own.tracing import KeySchedule

        return KeySchedule(self._record.keys)
