"""Imports the loader or the step that a user names as `file.py:name`."""

import ast
import contextlib
import inspect
import re
import shutil
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from feedrate.errors import InputError, summarise
from feedrate.system.importing import load_target, split_target

if TYPE_CHECKING:
    from feedrate.measure.user_loader import UserLoader

_SLOW_IMPORT_SECONDS = 10.0
_CALL = re.compile(r"(.*?:[\w.]+)(\(.*)", re.DOTALL)
_Arguments = tuple[Sequence[Any], Mapping[str, Any]]


@dataclass(frozen=True)
class NamedTarget:
    text: str
    """As it was typed, without its arguments."""
    where: str
    name: str
    arguments: _Arguments | None
    """Of the call, as in `train.py:build(16)`."""
    argv: tuple[str, ...]
    """For a file that parses its command line."""

    @classmethod
    def parse(cls, words: Sequence[str]) -> "NamedTarget | None":
        """Return None if the words are a command."""
        first = words[0]
        if shutil.which(first) or (":" not in first and len(words) > 1):
            return None
        if first.endswith(".py"):
            raise InputError(
                f"{first!r} names no object. Write it as file.py:name or module:name, or give the "
                f"whole command: -- python {first}"
            )
        text, call = found.groups() if (found := _CALL.fullmatch(first)) else (first, "")
        where, name = split_target(text)
        return cls(text, where, name, _literal_arguments(call) if call else None, tuple(words[1:]))


def load_loader(target: NamedTarget, batch_size: int | None) -> "UserLoader":
    """Import a loader. A bare dataset gets a plain one, shuffled if it can be."""
    from feedrate.measure.user_loader import builds_loader, is_dataset, loader_or_dataset

    with _as_the_program(target):
        found: Any = _load(target)
        is_ready = builds_loader(found) or is_dataset(found) or hasattr(type(found), "__iter__")
        if target.arguments or isinstance(found, type) or (callable(found) and not is_ready):
            found = _call(found, target)
        return loader_or_dataset(found, batch_size, target.text)


def load_step(target: NamedTarget) -> Any:
    """Import a function of a batch. With arguments, the target is called, and returns that."""
    with _as_the_program(target):
        found = _load(target)
        found = _call(found, target) if target.arguments else found
    if not callable(found):
        raise InputError(
            f"--step {target.text} is a {type(found).__name__}, not a function of a batch."
        )
    return found


def load_transform(target: NamedTarget) -> Any:
    """Import a transform. A class, or a function that takes no image, is called to make it."""
    with _as_the_program(target), contextlib.redirect_stdout(sys.stderr):
        found = _load(target)
        is_factory = isinstance(found, type) or _takes_nothing(found)
        return _call(found, target) if target.arguments or is_factory else found


def _takes_nothing(found: object) -> bool:
    if not inspect.isfunction(found):
        return False
    parameters = inspect.signature(found).parameters.values()
    return all(each.default is not each.empty for each in parameters)


def _literal_arguments(text: str) -> _Arguments:
    with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError):
        call = ast.parse(f"f{text}", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
            named = {each.arg or "": ast.literal_eval(each.value) for each in call.keywords}
            if "" not in named:
                return [ast.literal_eval(each) for each in call.args], named
    raise InputError(
        f"the arguments {text} must be Python literals, with text in quotes, as in "
        """'train.py:build(16, root="photos")'."""
    )


def _call(function: Any, target: NamedTarget) -> Any:
    positional, named = target.arguments or ((), {})
    if not callable(function):
        raise InputError(f"{target.text} is a {type(function).__name__}, and takes no arguments.")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
        signature.bind(*positional, **named)
    except ValueError:  # It has no signature.
        pass
    except TypeError as error:
        example = ", ".join(f"{name}=..." for name in signature.parameters)
        raise InputError(
            f"{target.text} cannot be called: {error}. Write it as '{target.text}({example})'."
        ) from None
    return function(*positional, **named)


def _load(target: NamedTarget) -> object:
    """Import the target, with a hint if that takes long: a script may train on import."""
    file = target.text.rpartition(":")[0]
    hint = (
        f"Still importing {file}. If it trains, put that under `if __name__ == '__main__'`, or "
        f"give the whole command: -- python {file}"
    )
    timer = threading.Timer(_SLOW_IMPORT_SECONDS, lambda: print(hint, file=sys.stderr))
    timer.start()
    try:
        return load_target(f"{target.where}:{target.name}", target.argv)
    finally:
        timer.cancel()
        timer.join()


@contextlib.contextmanager
def _as_the_program(target: NamedTarget) -> Iterator[None]:
    """Give the user's code its own command line, and turn its failure into a message."""
    ours, sys.argv = sys.argv, [target.where, *target.argv]
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{target.text} failed: {summarise(error)}") from None
    finally:
        sys.argv = ours
