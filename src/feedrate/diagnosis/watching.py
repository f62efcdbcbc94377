"""`feedrate.watch`."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from feedrate.diagnosis.verdict import judge_run
from feedrate.diagnosis.watcher import Watcher, name_of
from feedrate.errors import InputError
from feedrate.measure.machine import describe_machine
from feedrate.records.diagnosis import Diagnosis


class _Watching:
    _watcher: Watcher

    def figures(self) -> dict[str, float]:
        """Plain numbers for a logger. They are cheap to read at any step."""
        return self._watcher.figures()

    def diagnosis(self) -> Diagnosis:
        """The verdict on all batches so far."""
        return judge_run(self._watcher.observe(), describe_machine(with_gpus=False))


def watch(loader: Iterable[Any]) -> Any:
    """The same loader, measured as it is used. The result has `figures()` and `diagnosis()`.

    A DataLoader stays one, of a subclass of its own class. For any other iterable, only the waiting
    is measured.
    """
    if isinstance(loader, _Watching):
        return loader
    if isinstance(inner := getattr(loader, "__dict__", {}).get("base_dataloader"), DataLoader):
        vars(loader)["base_dataloader"] = watch(inner)  # Accelerate passes attributes on to it.
        return loader
    if not isinstance(loader, Iterable) or isinstance(loader, str | bytes):
        raise InputError(f"cannot watch a {type(loader).__name__}. Pass the loader.")
    return watched_by(loader, Watcher(name_of(loader)))


def watched_by(loader: Any, watcher: Watcher) -> Any:
    if not isinstance(loader, DataLoader):
        return (_OtherIterator if isinstance(loader, Iterator) else _Other)(loader, watcher)
    base: Any = type(loader)

    # The class holds the watcher, so a loader that Lightning builds from it again has that too.
    class Watched(_Watching, base):  # type: ignore[misc]
        _watcher, _probe = watcher, watcher.probe

        def __iter__(self) -> Iterator[Any]:
            return watcher.batches(self, super().__iter__)

        def _get_iterator(self) -> Any:
            return watcher.start_workers(self, super()._get_iterator)

        def __copy__(self) -> Any:
            return _as(type(self), copy.copy(_as(base, self)))

        def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
            return watch, (_as(base, self),)

    Watched.__name__, Watched.__qualname__ = base.__name__, base.__qualname__
    return _as(Watched, loader)


def unwatched(loader: DataLoader[Any]) -> Any:
    return _as(type(loader).__bases__[1], loader) if isinstance(loader, _Watching) else loader


def _as(kind: type, loader: Any) -> Any:
    twin: Any = object.__new__(kind)
    vars(twin).update(vars(loader), _iterator=None)
    return twin


class _Other(_Watching):
    def __init__(self, loader: Any, watcher: Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __iter__(self) -> Iterator[Any]:
        return self._watcher.batches(self._loader, lambda: iter(self._loader))

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return bool(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":
            raise AttributeError(name)
        return getattr(self._loader, name)


class _OtherIterator(_Other):
    _batches: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = super().__iter__()
        return next(self._batches)
