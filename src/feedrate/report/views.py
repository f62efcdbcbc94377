"""Which view belongs to which record."""

from collections.abc import Callable
from typing import Any

from rich.console import RenderableType

from feedrate.records.bench import Benchmark, Collection
from feedrate.records.check import Checked
from feedrate.records.comparison import Changes
from feedrate.records.diagnosis import Diagnosis, Watched
from feedrate.records.machine import Checkup
from feedrate.records.tuning import Tuning
from feedrate.report import bench, check, collection, comparison, diagnosis, machine, tuning

_VIEWS: dict[type, tuple[Callable[[Any], RenderableType], str, str]] = {
    Tuning: (tuning.show_tuning, "tuning.html", "Loader settings"),
    Diagnosis: (diagnosis.show_diagnosis, "diagnosis.html", "Loader diagnosis"),
    Watched: (diagnosis.show_watched, "watched.html", "Loaders of a run"),
    Checked: (check.show_checked, "check.html", "Loader check"),
    Checkup: (machine.show_checkup, "checkup.html", "Usable loaders"),
    Benchmark: (bench.show_benchmark, "bench.html", "Loaders"),
    Collection: (collection.show_collection, "collection.html", "Benchmarks side by side"),
    Changes: (comparison.show_changes, "comparison.html", "Changes between two benchmarks"),
}


def view_of(record: object) -> tuple[Callable[[Any], RenderableType], str, str]:
    """Its view for a terminal, its template, and its page's title."""
    return next(view for kind, view in _VIEWS.items() if isinstance(record, kind))


def show(record: object) -> RenderableType:
    return view_of(record)[0](record)
