"""`feedrate.watch`."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from feedrate.diagnosis.result import Diagnosis
from feedrate.diagnosis.verdict import diagnose_observation
from feedrate.diagnosis.watcher import Watcher
from feedrate.errors import InputError
from feedrate.measure.torch_loader import clone, name_of
from feedrate.system.machine import describe_machine


class _WatchMethods:
    _watcher: Watcher

    def figures(self) -> dict[str, float]:
        """Plain numbers for a logger. They are cheap to read at any step."""
        return self._watcher.figures()

    def diagnosis(self) -> Diagnosis:
        """The verdict on all batches so far."""
        return diagnose_observation(self._watcher.observe(), describe_machine(with_gpus=False))


def watch(loader: Iterable[Any]) -> Any:
    """Return the same loader, measured as it is used.

    Args:
        loader: A DataLoader, which stays one, of a subclass of its own class. Of any other
            iterable, only the waiting is measured.

    Returns:
        A loader with two more methods. `figures()` gives plain numbers for a logger, and is cheap
        at any step. `diagnosis()` gives a `Diagnosis` of all batches so far.

    Example:
        ```python
        loader = feedrate.watch(loader)
        for batch in loader:
            train(batch)
        print(loader.figures()["wait_share"], loader.diagnosis())
        ```
    """
    if isinstance(loader, _WatchMethods):
        return loader
    if isinstance(inner := getattr(loader, "__dict__", {}).get("base_dataloader"), DataLoader):
        vars(loader)["base_dataloader"] = watch(inner)  # Accelerate passes attributes on to it.
        return loader
    if not isinstance(loader, Iterable) or isinstance(loader, str | bytes):
        raise InputError(f"cannot watch a {type(loader).__name__}. Pass the loader.")
    return watched_by(loader, Watcher(name_of(loader)))


def watched_by(loader: Any, watcher: Watcher) -> Any:
    if not isinstance(loader, DataLoader):
        return (_WatchedIterator if isinstance(loader, Iterator) else _WatchedIterable)(
            loader, watcher
        )
    base: Any = type(loader)

    # The class holds the watcher, so a loader that Lightning builds from it again has that too.
    class WatchedLoader(_WatchMethods, base):  # type: ignore[misc]
        _watcher, _probe = watcher, watcher.probe

        @property
        def _unwatched(self) -> Any:
            return clone(self, base)

        def __iter__(self) -> Iterator[Any]:
            return watcher.batches(self, super().__iter__)

        def _get_iterator(self) -> Any:
            return watcher.start_workers(self, super()._get_iterator)

        def __copy__(self) -> Any:
            return clone(copy.copy(self._unwatched), type(self))

        def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
            return watch, (self._unwatched,)

    WatchedLoader.__name__, WatchedLoader.__qualname__ = base.__name__, base.__qualname__
    return clone(loader, WatchedLoader)


class _WatchedIterable(_WatchMethods):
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


class _WatchedIterator(_WatchedIterable):
    _batches: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = super().__iter__()
        return next(self._batches)
