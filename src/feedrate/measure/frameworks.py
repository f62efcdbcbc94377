"""The names that a training framework gives to a DataLoader's settings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from feedrate.measure.timing import Settings
from feedrate.notices import Notice

_DEFAULTS = {"prefetch_factor": (None, 2), "in_order": (True,), "timeout": (0,)}


@dataclass(frozen=True)
class _Framework:
    takes_them: str
    names: Mapping[str, str]
    """By DataLoader's name. A setting that is missing cannot be passed."""


_BOTH = ("num_workers", "pin_memory", "persistent_workers")
_FRAMEWORKS = {
    "transformers": _Framework(
        "TrainingArguments",
        {"batch_size": "per_device_train_batch_size"}
        | {
            name: f"dataloader_{name}"
            for name in (*_BOTH, "prefetch_factor", "in_order", "multiprocessing_context")
        },
    ),
    "timm": _Framework("timm's create_loader", {name: name for name in (*_BOTH, "batch_size")}),
}


def framework_of(loader: Any, callers: Iterable[str] = ()) -> str:
    """Name the framework that built a loader, if its users pass the settings under other names.

    `callers` are the modules that made the loader or that iterate it. Without them, a framework is
    known by the function with which it seeds its workers.
    """
    if "transformers.trainer" in callers:
        return "transformers"
    init = getattr(loader, "worker_init_fn", None)
    package = str(getattr(getattr(init, "func", init), "__module__", "")).partition(".")[0]
    return package if package in _FRAMEWORKS else ""


def as_arguments(settings: Settings, framework: str) -> str:
    """Return settings as text to paste, under the framework's names.

    >>> as_arguments({"num_workers": 4}, "transformers")
    'dataloader_num_workers=4'
    """
    return ", ".join(f"{name}={value!r}" for name, value in renamed(settings, framework).items())


def renamed(settings: Settings, framework: str) -> Settings:
    """Leave out a setting that the framework has no name for, if it has its default."""
    if not (known := _FRAMEWORKS.get(framework)):
        return settings
    return {
        known.names.get(name, name): value
        for name, value in settings.items()
        if name in known.names or value not in _DEFAULTS.get(name, ())
    }


def constructor_of(framework: str) -> str:
    """Name what the framework's users pass the settings to, or return "" for any other."""
    return _FRAMEWORKS[framework].takes_them if framework in _FRAMEWORKS else ""


def has_argument(framework: str, setting: str) -> bool:
    return framework not in _FRAMEWORKS or setting in _FRAMEWORKS[framework].names


def notices_on_arguments(settings: Settings, framework: str) -> list[Notice]:
    """Name the settings that the framework has no argument for."""
    if not (known := _FRAMEWORKS.get(framework)):
        return []
    return [
        Notice(
            "no-argument",
            f"{known.takes_them} has no argument for {name}={value!r}.",
            "Set that attribute of the DataLoader before its first epoch.",
        )
        for name, value in settings.items()
        if name not in known.names and value not in _DEFAULTS.get(name, ())
    ]
