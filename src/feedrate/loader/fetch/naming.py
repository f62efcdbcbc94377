"""Names the sample or the batch that an error, a crash or a stall is about."""

import contextlib
import os
import reprlib
from itertools import islice
from typing import Any

from feedrate.loader.config import FetchSpec
from feedrate.loader.jobs import BatchJob
from feedrate.loader.subsets import unwrap
from feedrate.protocols.batch_source import BatchSource
from feedrate.protocols.tracked_keys import NO_SAMPLE

_NAMED_KEYS = 16
_FILE_LISTS = ("samples", "paths", "files", "image_paths", "filenames")
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200


def name_sample(dataset: Any, key: Any) -> str:
    """Name a sample by its key, and by its path if the dataset lists its files as most do."""
    inner, maps = unwrap(dataset)
    details, inner_key = [], key
    with contextlib.suppress(Exception):
        for indices in maps:
            inner_key = indices[inner_key]
        details += [f"{_name_key(inner_key)} of the whole dataset"] if maps else []
        if path := BatchSource.of(dataset).sample_path(key):
            details.append(repr(path))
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


def name_work(spec: FetchSpec, job: BatchJob, index: int) -> str:
    """Name what a worker was doing, from the index that it had reached in its batch."""
    if spec.is_stream:
        return f"batch {job.position} of the stream"
    if not spec.batched:
        return name_sample(spec.dataset, job.keys)
    if index == NO_SAMPLE:
        return name_batch(job.keys)
    return name_sample(spec.dataset, next(islice(job.keys, index, None), None))


def _name_key(key: Any) -> str:
    return _SHORT.repr(key.tolist() if hasattr(key, "tolist") else key)


class _Verbatim(str):
    """A message that prints without quotes in a KeyError, which shows the repr of its argument."""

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
