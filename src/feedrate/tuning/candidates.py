"""Which settings of a DataLoader a search may choose, and which it may only offer."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import psutil
from torch.utils.data import DataLoader

from feedrate.errors import InputError
from feedrate.measure import torch_loader
from feedrate.measure.session import Session
from feedrate.measure.throughput import most_workers
from feedrate.measure.timing import Settings, format_settings
from feedrate.measure.torch_loader import worker_settings
from feedrate.notices import Notice
from feedrate.system.forking import can_stop_openmp_threads
from feedrate.system.machine import Machine, free_shm_bytes
from feedrate.system.usage import memory_bytes
from feedrate.system.watchdog import free_memory_bytes
from feedrate.tuning.auto import Candidates, LimitNotice
from feedrate.tuning.result import OWN_SETTINGS
from feedrate.tuning.search.grid import dpt_space
from feedrate.tuning.search.prior import Prior
from feedrate.tuning.search.space import Space, checked_space, distinct, points_of
from feedrate.units import format_bytes

IN_SPACE = ("num_workers", "prefetch_factor", "pin_memory", "worker_threads")
ALLOWABLE = ("persistent_workers", "in_order", "num_workers")
_PREFETCH = (1, 2, 4, 8)
_MEMORY_MARGIN = 1.05
_FILES_A_WORKER = 4  # The ends of its queue and of its sentinel.


@dataclass(frozen=True)
class SearchOptions:
    """What the user asked to be searched."""

    space: Space | None = None
    allow: tuple[str, ...] = ()
    batch_sizes: tuple[int, ...] = ()


def grids_of(loader: DataLoader[Any], space: Space | None, machine: Machine) -> Space:
    """A space, by default DPT's, with no prefetch factor where there are no workers."""
    own = loader.num_workers
    if space is None:
        space = dpt_space(machine.cpus, len(machine.gpus))
        if torch_loader.is_stream(loader):
            space["num_workers"] = [own]
    grids = []
    for axes in checked_space(space):
        if unknown := sorted(set(axes) - set(IN_SPACE)):
            raise InputError(
                f"cannot tune {', '.join(unknown)} through `space`, only {', '.join(IN_SPACE)}. "
                "See `batch_sizes` and `allow`, or pass a function that builds the loader."
            )
        counts = axes.pop("num_workers", [own])
        factors = axes.pop("prefetch_factor", [loader.prefetch_factor or 2])
        threads = [each for each in axes.get("worker_threads", ()) if each is not None]
        if not (_whole(counts, least=0) and _whole([*factors, *threads], least=1)):
            raise InputError(
                "num_workers takes whole numbers from 0, and prefetch_factor and "
                "worker_threads from 1."
            )
        if 0 in counts:
            others = {name: values for name, values in axes.items() if name != "worker_threads"}
            grids.append({**others, "num_workers": [0], "prefetch_factor": [None]})
        if some := [count for count in counts if count]:
            grids.append({**axes, "num_workers": some, "prefetch_factor": sorted(factors)})
    return grids


def baselines_of(loader: DataLoader[Any], machine: Machine) -> dict[str, Settings]:
    baselines = {OWN_SETTINGS: torch_loader.own_settings(loader)}
    if not torch_loader.is_stream(loader):
        baselines["PyTorch's default"] = worker_settings(0)
        baselines["half the cores"] = worker_settings(max(1, machine.cpus // 2))
    return baselines


def worker_ladder(cpus: int, most: int) -> list[int]:
    """Every count up to 8, and then four to each doubling."""
    steps = [step << power for power in range(1, 10) for step in (5, 6, 7, 8)]
    return sorted(count for count in {*range(1, 9), *steps, cpus} if count <= most)


def cost(settings: Settings) -> float:
    """The speed that settings must buy: 2% for twice the workers, less for a longer queue."""
    depth = math.log2((settings.get("prefetch_factor") or 2) / 2)
    extras = set(settings) - {"num_workers", "prefetch_factor"}
    return 0.02 * math.log2(1 + settings["num_workers"]) + 0.007 * abs(depth) + 0.02 * len(extras)


@dataclass(frozen=True)
class FreeResources:
    """What a loader's workers may still take of the machine."""

    memory_bytes: int
    shm_bytes: float
    files: float

    @classmethod
    def of(cls, session: Session) -> "FreeResources":
        """The least that any rank has."""
        machine, limit, shm = session.machine, session.limits.max_memory_bytes, free_shm_bytes()
        held = memory_bytes([psutil.Process()])
        # Training needs memory too, and so does the page cache.
        memory = min(0.8 * free_memory_bytes() / machine.local_ranks, machine.memory_bytes - held)
        opened = psutil.Process().num_fds() if os.name == "posix" else 0
        own = (
            memory if limit is None else min(memory, limit - held),
            float("inf") if shm is None else shm / machine.local_ranks,
            (machine.open_files or float("inf")) - opened - 32,
        )
        memory, shm_bytes, files = map(min, zip(*session.ranks.gather(own), strict=True))
        return cls(max(int(memory), 0), shm_bytes, files)


@dataclass(frozen=True)
class ResourceLimits:
    """Tells which settings would need more memory, shared memory or files than are free."""

    resources: FreeResources
    prior: Prior

    def exceeded_by(self, settings: Settings) -> Callable[[Settings], Notice] | None:
        """Return what explains the first limit that some settings exceed, if they exceed one."""
        if not settings["num_workers"]:
            return None
        if self._memory(settings) > self.resources.memory_bytes:
            return self.too_much_memory
        if self.prior.queued_bytes(settings) > self.resources.shm_bytes:
            return self.too_much_shm
        return self.too_many_files if self._files(settings) > self.resources.files else None

    def too_much_memory(self, settings: Settings) -> Notice:
        need, free = (
            format_bytes(self._memory(settings)),
            format_bytes(self.resources.memory_bytes),
        )
        each = format_bytes(self.prior.profile.worker_bytes)
        return Notice(
            "memory",
            f"{format_settings(settings)} was not tried: it needs {need} of memory, at {each} a "
            f"worker, and {free} is left for workers.",
            "Make the workers hold less, or allow more memory.",
        )

    def too_much_shm(self, settings: Settings) -> Notice:
        need, free = self.prior.queued_bytes(settings), self.resources.shm_bytes
        return Notice(
            "shm",
            f"{format_settings(settings)} was not tried: its batches need {format_bytes(need)} of "
            f"/dev/shm, which has {format_bytes(free)} free.",
            "In Docker, --shm-size sets its size.",
        )

    def too_many_files(self, settings: Settings) -> Notice:
        return Notice(
            "open-files",
            f"{format_settings(settings)} was not tried: it needs {self._files(settings):,} open "
            f"files, and {self.resources.files:,.0f} are left.",
            "Raise the limit with `ulimit -n`.",
        )

    def _memory(self, settings: Settings) -> float:
        return _MEMORY_MARGIN * self.prior.memory_bytes(settings)

    def _files(self, settings: Settings) -> int:
        """Each tensor that has been received holds a descriptor, until it is its turn."""
        tensors = self.prior.queued_batches(settings) * self.prior.profile.batch_tensors
        return int(_FILES_A_WORKER * settings["num_workers"] + tensors)


@dataclass(frozen=True)
class CandidateBuilder:
    """Lists a loader's settings, and sorts them into choices, offers and those beyond a limit."""

    loader: DataLoader[Any]
    options: SearchOptions
    machine: Machine
    own_step: bool
    can_pin: bool = False

    def without_profile(self, *, with_workers: bool) -> Candidates:
        """Without a profile, only the baselines and the user's own space are safe to try."""
        baselines = {
            name: each
            for name, each in self._baselines().items()
            if with_workers or not each["num_workers"]
        }
        listed = self._listed() if with_workers else []
        points = self._variants(listed or list(baselines.values()))
        return Candidates([each for each in points if not self._needs(each)], baselines, cost=cost)

    def within(self, limits: ResourceLimits) -> tuple[Candidates, list[Notice]]:
        baselines = self._baselines()
        choices: list[Settings] = []
        offers: dict[str, list[Settings]] = defaultdict(list)
        over_limit: dict[LimitNotice, list[Settings]] = defaultdict(list)
        for point in self._variants(self._listed() or self._usual(limits)):
            needs, limit = self._needs(point), limits.exceeded_by(point)
            if not self.options.space and point["num_workers"] > most_workers(self.machine.cpus):
                limit = limit or _too_many_workers
            if not needs:
                (over_limit[limit] if limit else choices).append(point)
            elif len(needs) == 1 and not limit:
                offers[needs[0]].append(point)
        own = baselines[OWN_SETTINGS]
        notices = [limit(own)] if (limit := limits.exceeded_by(own)) else []
        baselines = {name: each for name, each in baselines.items() if not limits.exceeded_by(each)}
        choices = choices or [each for each in baselines.values() if not self._needs(each)]
        return Candidates(choices, baselines, offers, over_limit, limits.prior, cost), notices

    def _baselines(self) -> dict[str, Settings]:
        baselines = baselines_of(self.loader, self.machine)
        return {name: self._normalised(each) for name, each in baselines.items()}

    def _listed(self) -> list[Settings]:
        space = self.options.space
        return [] if space is None else points_of(grids_of(self.loader, space, self.machine))

    def _usual(self, limits: ResourceLimits) -> list[Settings]:
        prior, own, cpus = limits.prior, self.loader.num_workers, self.machine.cpus
        most = min(2 * most_workers(cpus), prior.epoch_batches or 1 << 20)
        counts = sorted({*worker_ladder(cpus, most), own or 1})
        points = [
            worker_settings(0),
            *(worker_settings(count, depth) for count in counts for depth in _PREFETCH),
        ]
        usable = [each for each in points if not (self._needs(each) or limits.exceeded_by(each))]
        widest = max((each["num_workers"] for each in usable), default=0)
        points += [
            each | {"worker_threads": threads}
            for threads, count in self._thread_counts(prior, widest)
            for each in points
            if each["num_workers"] and count in (None, each["num_workers"])
        ]
        if self.can_pin:
            points += [each | {"pin_memory": not self.loader.pin_memory} for each in points]
        return points

    def _thread_counts(self, prior: Prior, widest: int) -> Iterator[tuple[int, int | None]]:
        """Threads for each worker, and the one worker count that they are for, if there is one."""
        profile, cpus = prior.profile, self.machine.cpus
        if profile.cpu_seconds < max(profile.wait_seconds, 5e-3):
            return
        if profile.helper_share > 0.2:  # Every worker has a pool as large as the machine.
            yield 1, None
        # More workers are ruled out, and cores are left.
        if 0 < widest <= cpus / 2 and can_stop_openmp_threads():
            yield from ((threads, widest) for threads in {2, cpus // widest})

    def _variants(self, points: Sequence[Settings]) -> list[Settings]:
        """Each point as it is, and with each of the options that would change the data."""
        loader, changes = self.loader, list[list[Settings]]()
        if not loader.persistent_workers:
            changes.append([{}, {"persistent_workers": True}])
        if loader.in_order:
            changes.append([{}, {"in_order": False}])
        if self.options.batch_sizes:
            changes.append([{"batch_size": size} for size in self.options.batch_sizes])
        elif torch_loader.can_resize(loader) and not self.own_step:  # A model may not take them.
            changes.append([{}, {"batch_size": 4 * (loader.batch_size or 1)}])
        merged = [{k: v for each in some for k, v in each.items()} for some in product(*changes)]
        return distinct(self._normalised(point | change) for change in merged for point in points)

    def _normalised(self, settings: Settings) -> Settings:
        """Keep the workers and their prefetch, and whatever else differs from the loader's own."""
        loader, count = self.loader, settings["num_workers"]
        own = torch_loader.other_settings(loader)
        if count < 2:
            settings = settings | {"in_order": loader.in_order}
        if not count:
            settings = settings | {"persistent_workers": False}
        workers = worker_settings(count, settings["prefetch_factor"])
        return workers | {k: v for k, v in settings.items() if k not in workers and v != own.get(k)}

    def _needs(self, settings: Settings) -> list[str]:
        """The options that the user would have to allow."""
        needs: list[str] = [name for name in ("persistent_workers", "in_order") if name in settings]
        if "batch_size" in settings and not self.options.batch_sizes:
            needs.append("batch_size")
        recounted = settings["num_workers"] != self.loader.num_workers
        if recounted and torch_loader.is_stream(self.loader) and not self.options.space:
            needs.append("num_workers")
        return [name for name in needs if name not in self.options.allow]


def _too_many_workers(settings: Settings) -> Notice:
    return Notice(
        "ceiling",
        f"{format_settings(settings)} may be faster still, but so many are tried only on request.",
        "List them in `space`, or make each worker read several samples at once.",
    )


def _whole(values: Iterable[object], least: int) -> bool:
    return all(type(value) is int and value >= least for value in values)
