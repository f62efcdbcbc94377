"""Imports the loader and the step that a user names on the command line."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from feedrate.errors import InputError, summarise
from feedrate.system.importing import load_target

_SLOW_IMPORT_SECONDS = 10.0


def load_loader(target: str, batch_size: int | None) -> DataLoader[Any]:
    """Import a loader. A bare dataset gets a plain one, shuffled if it can be."""
    with _user_errors(target):
        found: Any = _load(target)
        if isinstance(found, type) or (callable(found) and not _is_data(found)):
            found = found()
        if isinstance(found, DataLoader):
            if batch_size is not None:
                raise InputError(f"{target} has a batch size of its own. Leave --batch-size out.")
            return found
        if not _is_data(found):
            raise InputError(
                f"{target} gives a {type(found).__name__}, not a DataLoader or a dataset."
            )
        return DataLoader(found, batch_size or 64, shuffle=not isinstance(found, IterableDataset))


def load_step(target: str) -> Callable[[Any], object]:
    with _user_errors(target):
        found = _load(target)
    if not callable(found):
        raise InputError(f"--step {target} is a {type(found).__name__}, not a function of a batch.")
    return found


def _load(target: str) -> object:
    """Import the target, with a hint if that takes long: a script may train on import."""
    hint = (
        f"Still importing {target.rpartition(':')[0]}. If it trains, put that under "
        "`if __name__ == '__main__'`, or watch it with `feedrate run`."
    )
    timer = threading.Timer(_SLOW_IMPORT_SECONDS, lambda: print(hint, file=sys.stderr))
    timer.start()
    try:
        return load_target(target)
    finally:
        timer.cancel()
        timer.join()


def _is_data(found: object) -> bool:
    indexed = hasattr(found, "__getitem__") and hasattr(found, "__len__")
    return isinstance(found, DataLoader | Dataset) or (
        indexed and not isinstance(found, str | dict)
    )


@contextlib.contextmanager
def _user_errors(target: str) -> Iterator[None]:
    """Turn a failure of the user's code into a message with its line."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{target} failed: {summarise(error)}") from None
