"""What a user names on the command line to stand for a loader: an object, or a whole command."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from feedrate.errors import InputError
from feedrate.measure.targets.named import NamedTarget, load_loader
from feedrate.measure.targets.script import with_scripts_loader

if TYPE_CHECKING:
    from feedrate.measure.user_loader import UserLoader

Result = TypeVar("Result")


def with_loader(
    words: Sequence[str],
    action: Callable[["UserLoader"], Result],
    *,
    batch_size: int | None = None,
    nth_loader: int | None = None,
) -> Result:
    """Call `action` with the user's loader, and return what it returns.

    The user's own output goes to standard error.

    Args:
        words: `file.py:name`, followed by any arguments for the file, or else a command.
        action: For a command, it runs inside that program, whose files are then still open. So it
            and its result must pickle.
        batch_size: For a bare dataset.
        nth_loader: Which of a command's loaders to take, in the order of their first use.
    """
    if target := NamedTarget.parse(words):
        if nth_loader is not None:
            raise InputError(f"--nth-loader is for a command, and {words[0]} names one object.")
        with contextlib.redirect_stdout(sys.stderr):
            return action(load_loader(target, batch_size))
    if batch_size is not None:
        raise InputError("a script's loader has a batch size of its own. Leave --batch-size out.")
    return with_scripts_loader(words, action, nth_loader)


def input_files(words: Sequence[str]) -> tuple[str, ...]:
    """Check a target, and return the files that it names, which no output may overwrite."""
    target = NamedTarget.parse(words)
    return (target.where, *target.argv) if target else tuple(words)
