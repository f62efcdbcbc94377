"""Which settings of a DataLoader a search may choose, and which it may only offer."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch.utils.data import DataLoader

from feedrate.errors import InputError
from feedrate.measure.forking import can_stop_openmp_threads
from feedrate.records.machine import Machine
from feedrate.records.notice import Notice
from feedrate.records.timing import Settings
from feedrate.records.tuning import OWN_SETTINGS
from feedrate.report.text import format_settings
from feedrate.tuning.auto import Field, Limit
from feedrate.tuning.search.grid import dpt_space
from feedrate.tuning.search.model import Model
from feedrate.tuning.search.space import Space, checked_space, distinct, points_of
from feedrate.tuning.stock import dataloader
from feedrate.tuning.stock.dataloader import workers
from feedrate.tuning.stock.resources import Bounds

IN_SPACE = ("num_workers", "prefetch_factor", "pin_memory", "worker_threads")
ALLOWABLE = ("persistent_workers", "in_order", "num_workers")
_PREFETCH = (1, 2, 4, 8)


@dataclass(frozen=True)
class Wishes:
    """What the user asked to be searched."""

    space: Space | None = None
    allow: tuple[str, ...] = ()
    batch_sizes: tuple[int, ...] = ()


def grids_of(loader: DataLoader[Any], space: Space | None, machine: Machine) -> Space:
    """A space, by default DPT's, with no prefetch factor where there are no workers."""
    own = loader.num_workers
    if space is None:
        space = dpt_space(machine.cpus, len(machine.gpus))
        if dataloader.is_iterable_style(loader):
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
    baselines = {OWN_SETTINGS: dataloader.own_settings(loader)}
    if not dataloader.is_iterable_style(loader):
        baselines["PyTorch's default"] = workers(0)
        baselines["half the cores"] = workers(max(1, machine.cpus // 2))
    return baselines


def worker_ladder(cpus: int, most: int) -> list[int]:
    """Every count up to 8, and then four to each doubling."""
    steps = [step << power for power in range(1, 10) for step in (5, 6, 7, 8)]
    return sorted(count for count in {*range(1, 9), *steps, cpus} if count <= most)


def most_workers(cpus: int) -> int:
    return max(64, 2 * cpus)


def cost(settings: Settings) -> float:
    """The speed that settings must buy: 2% for twice the workers, less for a longer queue."""
    depth = math.log2((settings.get("prefetch_factor") or 2) / 2)
    extras = set(settings) - {"num_workers", "prefetch_factor"}
    return 0.02 * math.log2(1 + settings["num_workers"]) + 0.007 * abs(depth) + 0.02 * len(extras)


@dataclass(frozen=True)
class Candidates:
    loader: DataLoader[Any]
    wishes: Wishes
    machine: Machine
    own_step: bool

    def unprobed(self, *, with_workers: bool) -> Field:
        """Without a probe's bounds, only the baselines and the user's own space are safe to try."""
        baselines = {
            name: each
            for name, each in self._baselines().items()
            if with_workers or not each["num_workers"]
        }
        listed = self._listed() if with_workers else []
        points = self._variants(listed or list(baselines.values()))
        return Field([each for each in points if not self._needs(each)], baselines, cost=cost)

    def field(self, bounds: Bounds) -> tuple[Field, list[Notice]]:
        baselines = self._baselines()
        entrants: list[Settings] = []
        offers: dict[str, list[Settings]] = defaultdict(list)
        beyond: dict[Limit, list[Settings]] = defaultdict(list)
        for point in self._variants(self._listed() or self._usual(bounds)):
            needs, limit = self._needs(point), bounds.passed_by(point)
            if not self.wishes.space and point["num_workers"] > most_workers(self.machine.cpus):
                limit = limit or _too_many_workers
            if not needs:
                (beyond[limit] if limit else entrants).append(point)
            elif len(needs) == 1 and not limit:
                offers[needs[0]].append(point)
        own = baselines[OWN_SETTINGS]
        notices = [limit(own)] if (limit := bounds.passed_by(own)) else []
        baselines = {name: each for name, each in baselines.items() if not bounds.passed_by(each)}
        entrants = entrants or [each for each in baselines.values() if not self._needs(each)]
        return Field(entrants, baselines, offers, beyond, bounds.model, cost), notices

    def _baselines(self) -> dict[str, Settings]:
        baselines = baselines_of(self.loader, self.machine)
        return {name: self._tidy(each) for name, each in baselines.items()}

    def _listed(self) -> list[Settings]:
        space = self.wishes.space
        return [] if space is None else points_of(grids_of(self.loader, space, self.machine))

    def _usual(self, bounds: Bounds) -> list[Settings]:
        model, own, cpus = bounds.model, self.loader.num_workers, self.machine.cpus
        most = min(2 * most_workers(cpus), model.epoch_batches or 1 << 20)
        counts = sorted({*worker_ladder(cpus, most), own or 1})
        points = [workers(0), *(workers(count, depth) for count in counts for depth in _PREFETCH)]
        usable = [each for each in points if not (self._needs(each) or bounds.passed_by(each))]
        widest = max((each["num_workers"] for each in usable), default=0)
        points += [
            each | {"worker_threads": threads}
            for threads, count in self._thread_counts(model, widest)
            for each in points
            if each["num_workers"] and count in (None, each["num_workers"])
        ]
        if self.machine.gpus:
            points += [each | {"pin_memory": not self.loader.pin_memory} for each in points]
        return points

    def _thread_counts(self, model: Model, widest: int) -> Iterator[tuple[int, int | None]]:
        """Threads for each worker, and the one worker count that they are for, if there is one."""
        profile, cpus = model.profile, self.machine.cpus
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
        if self.wishes.batch_sizes:
            changes.append([{"batch_size": size} for size in self.wishes.batch_sizes])
        elif dataloader.can_resize(loader) and not self.own_step:  # A model may not take them.
            changes.append([{}, {"batch_size": 4 * (loader.batch_size or 1)}])
        merged = [{k: v for each in some for k, v in each.items()} for some in product(*changes)]
        return distinct(self._tidy(point | change) for change in merged for point in points)

    def _tidy(self, settings: Settings) -> Settings:
        """The workers and their prefetch, and whatever else differs from the loader's own."""
        loader, count = self.loader, settings["num_workers"]
        own = dataloader.other_settings(loader)
        if count < 2:
            settings = settings | {"in_order": loader.in_order}
        if not count:
            settings = settings | {"persistent_workers": False}
        tidy = workers(count, settings["prefetch_factor"])
        return tidy | {k: v for k, v in settings.items() if k not in tidy and v != own.get(k)}

    def _needs(self, settings: Settings) -> list[str]:
        """The options that the user would have to allow."""
        needs: list[str] = [name for name in ("persistent_workers", "in_order") if name in settings]
        if "batch_size" in settings and not self.wishes.batch_sizes:
            needs.append("batch_size")
        recounted = settings["num_workers"] != self.loader.num_workers
        if recounted and dataloader.is_iterable_style(self.loader) and not self.wishes.space:
            needs.append("num_workers")
        return [name for name in needs if name not in self.wishes.allow]


def _too_many_workers(settings: Settings) -> Notice:
    return Notice(
        "ceiling",
        f"{format_settings(settings)} may be faster still, but so many are tried only on request.",
        "List them in `space`, or make each worker read several samples at once.",
    )


def _whole(values: Iterable[object], least: int) -> bool:
    return all(type(value) is int and value >= least for value in values)
