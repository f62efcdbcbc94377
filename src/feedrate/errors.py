"""feedrate's exceptions and failure codes. A message says what happened, and the way out."""

import os
import re
import sys
import traceback
from itertools import dropwhile
from typing import Literal

FailureCode = Literal[
    "exception",  # The job raised.
    "crash",  # Its process ended without an answer.
    "time-limit",  # It ran past its time limit, and is taken to hang.
    "budget",  # It was cut off because the whole call ran out of time.
    "memory-limit",  # The watchdog stopped it.
    "out-of-memory",  # An allocation failed.
    "device-memory",  # An allocation on the accelerator failed.
    "shm",  # It was not started, since its batches would not fit into /dev/shm.
    "other-rank",  # It was stopped because another rank's job had ended.
]
"""Why a job gave no result. Programs branch on this, and never on the message beside it."""

_LOGIN = re.compile(r"(://|\bhttps?:/)[^/\s:@]*:[^/\s]*@|(\bhttps?://?)[^/\s]+@", re.IGNORECASE)
_QUERY = re.compile(r"""\?[^\s"<>]*[^\s"'<>.,:;)\]}]""")  # The sentence keeps its punctuation.
_WEB_URL = re.compile(r"\bhttps?:/", re.IGNORECASE)  # A Path drops the second slash.
_SECRET_FIELD = re.compile(r"(sig|signature|token|key|credential|secret|password)=", re.IGNORECASE)


def redact(text: str) -> str:
    """Remove the logins and the queries of the URLs in `text`.

    A web URL loses its whole query, since a token may go by any name. Elsewhere a question mark
    may belong to a file's name, so what follows it goes only if it names a secret.

    >>> redact("cannot read https://me:pw@host/a.jpg?X-Amz-Signature=abc.")
    'cannot read https://…@host/a.jpg?….'
    """

    def redact_word(found: re.Match[str]) -> str:
        word = _LOGIN.sub(r"\1\2…@", found[0])
        return (
            _QUERY.sub("?…", word) if _WEB_URL.search(word) or _SECRET_FIELD.search(word) else word
        )

    return re.sub(r"\S+", redact_word, text)


class _RedactedError(Exception):
    """Messages end up in logs and in results, so none keeps the secret of a URL that it quotes."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(each) if isinstance(each, str) else each for each in args))


class InputError(_RedactedError, ValueError):
    """A mistake in the call or in the input. Commands exit with status 2."""


class RunError(_RedactedError, RuntimeError):
    """Something that was asked for correctly could not be done. Commands exit with status 1."""

    def __init__(self, *args: object, code: FailureCode = "exception") -> None:
        super().__init__(*args)
        self.code = code


class DecodeError(Exception):
    """A file cannot be decoded. The message is the cause, and the caller adds the sample."""


class Outage(ConnectionError):
    """A store has failed for too long. That is no fault of a sample, so none is skipped for it."""


def failure_code(error: BaseException) -> FailureCode:
    if isinstance(error, RunError):
        return error.code
    if isinstance(error, MemoryError):
        return "out-of-memory"
    # torch's class is known by its name, since this module must not import torch.
    return "device-memory" if type(error).__name__ == "OutOfMemoryError" else "exception"


def summarise(error: BaseException) -> str:
    """Describe an exception in one line, with the last place in the user's code that it passed."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    has_traceback = any("Traceback (most recent call last)" in line for line in lines)
    if isinstance(error, InputError | RunError) and not has_traceback:
        return " ".join(lines)
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if has_traceback:
        # torch raises a worker's exception again, with the whole traceback in the message.
        last_frame = str(error).rpartition('\n  File "')[2].splitlines()[1:]
        cause = " ".join(" ".join(dropwhile(lambda line: line[:1] == " ", last_frame)).split())
        cause = cause or lines[-1]
        places += re.findall(r'File "(.+)", line (\d+)', str(error))
    else:
        cause = ": ".join([type(error).__name__, *([" ".join(lines)] if lines else [])])
    own = [
        f" ({os.path.basename(file)}, line {line})" for file, line in places if not is_library(file)
    ]
    return redact(cause)[:500] + (own[-1] if own else "")


def is_library(file: str) -> bool:
    """Whether a source file belongs to feedrate, Python or an installed package."""
    folders = (os.path.dirname(__file__) + os.sep, os.path.dirname(os.__file__), "<frozen")
    if file.startswith(folders) or "-packages" in file:
        return True
    # These may lie anywhere, after `pip install --target` or a build from source. Taken for the
    # user's code, they would be inspected whole before every epoch.
    packages = map(sys.modules.get, ("torch", "torchvision", "numpy", "PIL"))
    paths = (path for each in packages for path in getattr(each, "__path__", ()))
    return any(file.startswith(path + os.sep) for path in paths)
