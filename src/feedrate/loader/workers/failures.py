"""Names the sample in an error, and carries the error out of a worker with its type."""

import contextlib
import os
import pickle
import reprlib
import signal
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from feedrate.loader.config import FetchSpec
from feedrate.loader.workers.gather import unwrap
from feedrate.loader.workers.protocol import NO_SAMPLE, Job

_NAMED_KEYS = 16
_FILE_LISTS = ("samples", "paths", "files", "image_paths", "filenames")
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200


def name_sample(dataset: Any, key: Any) -> str:
    """With its path, if the data set lists its files as most do."""
    inner, maps = unwrap(dataset)
    details, inner_key = [], key
    with contextlib.suppress(Exception):
        for indices in maps:
            inner_key = indices[inner_key]
        details += [f"{_name_key(inner_key)} of the whole data set"] if maps else []
        if hasattr(inner, "_path_of"):
            details.append(repr(inner._path_of(inner_key)))
        else:
            files = next(vars(inner)[name] for name in _FILE_LISTS if name in vars(inner))
            path = entry[0] if isinstance(entry := files[inner_key], tuple | list) else entry
            if isinstance(path, os.PathLike) or (isinstance(path, str) and os.path.exists(path)):
                details.append(repr(os.fspath(path)))
    return f"sample {_name_key(key)}" + (f" ({', '.join(details)})" if details else "")


def name_batch(keys: Any) -> str:
    try:
        first = [_name_key(key) for key in islice(keys, _NAMED_KEYS + 1)]
    except TypeError:
        return f"sample {_name_key(keys)}"
    return f"samples {', '.join(first[:_NAMED_KEYS])}{' and more' * (len(first) > _NAMED_KEYS)}"


def name_work(spec: FetchSpec, job: Job, place: int) -> str:
    """What a worker was doing, from the place in its batch that it had reached."""
    if spec.is_stream:
        return f"batch {job.position} of the stream"
    if not spec.batched:
        return name_sample(spec.dataset, job.keys)
    if place == NO_SAMPLE:
        return name_batch(job.keys)
    return name_sample(spec.dataset, next(islice(job.keys, place, None), None))


def name_exit(code: int | None) -> str:
    if code is None or code >= 0:
        return "with no exit status" if code is None else f"with exit status {code}"
    with contextlib.suppress(ValueError):
        return f"killed by signal {-code} ({signal.Signals(-code).name})"
    return f"killed by signal {-code}"


def _name_key(key: Any) -> str:
    return _SHORT.repr(key.tolist() if hasattr(key, "tolist") else key)


class _Verbatim(str):
    """KeyError shows the repr of its argument."""

    def __repr__(self) -> str:
        return str(self)


def annotate(error: BaseException, text: str) -> None:
    """Add a line to an error's message, where logs keep it. Failing that, add it as a note."""
    with contextlib.suppress(Exception):
        before, longer = error.args, f"{error}\n{text}".lstrip()
        if isinstance(error, OSError) and error.strerror:
            error.strerror = f"{error.strerror} ({text})"
            error.args = (error.errno, error.strerror, *before[2:])  # What pickle takes.
        elif len(before) <= 1:
            error.args = (_Verbatim(longer) if isinstance(error, KeyError) else longer,)
        if text in str(error):
            return
        error.args = before
    error.add_note(text)


@dataclass(frozen=True)
class Failure:
    """An exception in a form that survives pickling, as many exceptions do not."""

    whole: bytes | None
    lineage: tuple[str, ...]
    message: str
    attributes: bytes | None
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        lineage = tuple(map(_full_name, type(error).__mro__))
        trace = "".join(traceback.format_exception(error))
        return cls(_pickled(error), lineage, str(error), _pickled(vars(error)), trace)

    def rebuild(self, worker: str) -> BaseException:
        error = self._unpickled() or self._lookalike()
        where = f"Caught {type(error).__name__} in {worker}.\nOriginal {self.trace}"
        if isinstance(error, OSError) and error.strerror:
            error.add_note(where)
        else:
            annotate(error, where)
        return error

    def _unpickled(self) -> BaseException | None:
        with contextlib.suppress(Exception):
            error: BaseException = pickle.loads(self.whole or b"")
            if _full_name(type(error)) == self.lineage[0] and str(error) == self.message:
                return error
        return None

    def _lookalike(self) -> BaseException:
        """Of the nearest class that this process has, made without calling its constructor."""
        known = {_full_name(kind): kind for kind in _descendants(Exception)}
        for kind in (known[name] for name in self.lineage if name in known):
            with contextlib.suppress(Exception):
                error = kind.__new__(kind)
                error.args = (self.message,)
                with contextlib.suppress(Exception):
                    vars(error).update(pickle.loads(self.attributes or b""))
                str(error)
                return error
        return RuntimeError(self.message)


def _pickled(value: object) -> bytes | None:
    with contextlib.suppress(Exception):
        return pickle.dumps(value)
    return None


def _full_name(kind: type) -> str:
    """A local class that was sent whole to a worker has lost the rest of its qualified name."""
    name = kind.__name__ if "<locals>" in kind.__qualname__ else kind.__qualname__
    return f"{kind.__module__.replace('__mp_main__', '__main__')}.{name}"


def _descendants(kind: type[Exception]) -> Iterator[type[Exception]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)
