"""Finds the DataLoader in what a project has: a data module, a trainer, or a wrapped loader."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from feedrate.errors import InputError
from feedrate.measure.frameworks import framework_of
from feedrate.measure.isolation import random_state_kept
from feedrate.measure.torch_loader import clone, name_of
from feedrate.notices import Notice
from feedrate.report.text import join_names

_DEEPEST, _MOST_ITEMS = 4, 16
_Path = tuple[tuple[Any, str], ...]


@dataclass(frozen=True)
class UserLoader:
    """A user's DataLoader, with what was around it."""

    loader: DataLoader[Any]
    framework: str = ""
    """See `measure.frameworks`."""
    wrappers: _Path = ()
    """From the outside in, each with the attribute that holds the next."""
    is_bare: bool = False
    """Whether the user gave only a dataset, and this is a plain loader around it."""

    @property
    def notices(self) -> tuple[Notice, ...]:
        """Accelerate's wrapper only moves batches, which trials do too. Others may do anything."""
        return tuple(
            Notice("wrapper", f"What {type(each).__name__} does to each batch was not measured.")
            for each, name in self.wrappers[:1]
            if name != "base_dataloader"
        )

    def plain(self) -> DataLoader[Any]:
        """Return a copy, without what `feedrate.watch` has added."""
        copied: DataLoader[Any] = clone(getattr(self.loader, "_unwatched", self.loader))
        return copied

    def rewrap(self, loader: DataLoader[Any]) -> Any:
        """Return copies of the wrappers around another loader, if it was in their attributes."""
        if not all(name for _, name in self.wrappers):
            return loader
        for wrapper, name in reversed(self.wrappers):
            twin = object.__new__(type(wrapper))
            vars(twin).update(vars(wrapper) | {name: loader})
            loader = twin
        return loader


def plain_loader(source: Any, verb: str) -> DataLoader[Any]:
    return require_loader(source, verb).plain()


def require_loader(source: Any, verb: str) -> UserLoader:
    if (found := find_loader(source)) is None:
        raise InputError(
            f"cannot {verb} a {type(source).__name__}. Pass a DataLoader, a wrapper around one, a "
            "LightningDataModule or a Trainer. Put a dataset in a DataLoader."
        )
    return found


def find_loader(source: Any) -> UserLoader | None:
    """Return the training loader of any object that `tune`, `diagnose` and `check` take."""
    if isinstance(source, UserLoader):
        return source
    if builds_loader(source):
        with random_state_kept():
            built = _training_loader(source)
        if (found := find_loader(built)) is None:
            raise InputError(
                f"the training loader of {type(source).__name__} is a {type(built).__name__}, "
                "which holds no DataLoader."
            )
        modules = [kind.__module__ for kind in type(source).__mro__]
        return replace(found, framework=framework_of(found.loader, modules))
    paths = {id(loader): (loader, path) for loader, path in _loaders_in(source, ())}
    if len(paths) > 1:
        names = join_names([name_of(loader) for loader, _ in paths.values()])
        raise InputError(
            f"this {type(source).__name__} holds {len(paths)} loaders, of {names}. Pass one."
        )
    return next((UserLoader(each, framework_of(each), path) for each, path in paths.values()), None)


def is_dataset(value: object) -> bool:
    indexed = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    return isinstance(value, Dataset) or (indexed and not isinstance(value, str | dict))


def loader_or_dataset(source: Any, batch_size: int | None, called: str) -> UserLoader:
    """Find the loader in `source`. A bare dataset gets a plain one, shuffled if it can be."""
    if loader := find_loader(source):
        if batch_size is not None:
            raise InputError(f"{called} has a batch size of its own. Leave --batch-size out.")
        return loader
    if not is_dataset(source):
        raise InputError(
            f"{called} gives a {type(source).__name__}, not a DataLoader or a dataset. Name one "
            "of those, a LightningDataModule or a Trainer, or give the whole command: "
            "-- python train.py"
        )
    is_indexed = not isinstance(source, IterableDataset)
    if is_indexed and hasattr(source, "__len__") and not len(source):
        raise InputError(f"{called} has no samples.")
    return UserLoader(DataLoader(source, batch_size or 64, shuffle=is_indexed), is_bare=True)


def builds_loader(source: Any) -> bool:
    """Whether it is Lightning's data module, module or trainer, or the Hugging Face Trainer."""
    return any(hasattr(type(source), name) for name in ("train_dataloader", "get_train_dataloader"))


def _training_loader(source: Any) -> Any:
    if hasattr(type(source), "get_train_dataloader"):
        return source.get_train_dataloader()
    if isinstance(type(source).train_dataloader, property):  # Lightning's Trainer.
        if (loader := source.train_dataloader) is not None:
            return loader
        if (source := getattr(source, "datamodule", None)) is None:
            raise InputError(
                "Lightning's Trainer has no data until it fits. Pass the LightningDataModule, or "
                "give the whole command: feedrate tune -- python train.py"
            )
    # A module that is set up already must keep its splits.
    with contextlib.suppress(Exception):
        found = find_loader(loader := source.train_dataloader())
        if found and found.loader.dataset is not None:
            return loader
    if hasattr(source, "prepare_data"):
        source.prepare_data()
    if hasattr(source, "setup"):
        source.setup("fit")
    return source.train_dataloader()


def _loaders_in(thing: Any, path: _Path) -> Iterator[tuple[DataLoader[Any], _Path]]:
    if issubclass(type(thing), DataLoader):  # Accelerate's wrapper fools `isinstance`.
        yield thing, path
    elif len(path) < _DEEPEST and hasattr(type(thing), "__iter__"):
        if isinstance(thing, list | tuple | dict):
            items = thing.values() if isinstance(thing, Mapping) else thing
            inside = [("", item) for item in islice(items, _MOST_ITEMS)]
        else:
            inside = list(getattr(thing, "__dict__", {}).items())
        for name, item in inside:
            yield from _loaders_in(item, (*path, (thing, name)))
