"""Carries an exception out of a worker process with its type, and describes a worker's exit."""

import contextlib
import pickle
import signal
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

from feedrate.loader.fetch.naming import annotate


def name_exit(code: int | None) -> str:
    if code is None or code >= 0:
        return (
            "out of reach, as if its host were lost" if code is None else f"with exit status {code}"
        )
    with contextlib.suppress(ValueError):
        return f"killed by signal {-code} ({signal.Signals(-code).name})"
    return f"killed by signal {-code}"


@dataclass(frozen=True)
class PortableError:
    """An exception in a form that survives pickling, as many exceptions do not."""

    whole: bytes | None
    lineage: tuple[str, ...]
    message: str
    attributes: bytes | None
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "PortableError":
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
        """Make an error of the nearest class that this process has, without its constructor."""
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
    """Name a class. A local one that was sent to a worker has lost its qualified name."""
    name = kind.__name__ if "<locals>" in kind.__qualname__ else kind.__qualname__
    return f"{kind.__module__.replace('__mp_main__', '__main__')}.{name}"


def _descendants(kind: type[Exception]) -> Iterator[type[Exception]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)
