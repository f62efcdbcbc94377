"""Sends lambdas and a notebook's classes to workers that are not forked.

pickle sends a function or a class as its name, for the worker to import. Those that cannot be
imported are sent whole here, with cloudpickle. All else travels as it does under torch.
"""

import contextlib
import io
import multiprocessing
import pickle
import sys
import types
from collections import ChainMap
from collections.abc import Callable
from multiprocessing.context import BaseContext
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle

Reducer = Callable[[Any], Any]
_BULK = 1000  # A container with more items than this holds data, not code.


def start_method(context: BaseContext | None) -> str:
    if context is not None:
        return str(context.get_start_method())
    chosen = multiprocessing.get_start_method(allow_none=True)  # Without fixing the default.
    return chosen or multiprocessing.get_all_start_methods()[0]


def unguarded_script() -> str | None:
    """The name of the running script, if a worker that is not forked would run all of it again."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    with contextlib.suppress(OSError):
        if script.suffix == ".py" and script.stem != "__main__":
            return None if b"__main__" in script.read_bytes() else script.name
    return None


def unimportable(thing: object) -> list[str]:
    """The names of the functions and classes in something that a new process could not import."""
    found: dict[str, None] = {}

    class Finder(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if _is_code(value) and not _can_import(value):
                found[value.__qualname__] = None
                return 0
            bulky = type(value) in (list, tuple, dict, set, bytes) and len(value) > _BULK
            return 0 if bulky or hasattr(type(value), "__array__") else None

    with contextlib.suppress(Exception):  # What cannot be sent at all fails in the first trial.
        Finder(io.BytesIO()).dump(thing)
    return list(found)


def unpicklable(parts: dict[str, Any], depth: int = 0) -> str | None:
    """The first of some named things that cannot be pickled, down to the attribute at fault."""
    for name, part in parts.items():
        if type(part).__module__.startswith("multiprocessing") or hasattr(part, "shape"):
            continue  # These travel in ways of their own.
        try:
            cloudpickle.dumps(part)
        except Exception:
            attributes = getattr(part, "__dict__", None) if depth < 8 else None
            if not attributes:
                return name
            if inner := unpicklable(dict(attributes), depth + 1):
                return f"{name}.{inner}"
    return None


class CloudpickleContext(BaseContext):
    """A multiprocessing context whose processes take any function or class as an argument."""

    def __init__(self, method: str, reducer: Reducer | None = None) -> None:
        """`reducer` is asked first about each object, as a pickler's `reducer_override` is."""
        self._name, self._reducer = method, reducer

    def Process(self, *, target: Callable[..., None], args: tuple[Any, ...]) -> Any:
        context: Any = multiprocessing.get_context(self._name)
        return context.Process(target=_run, args=(_PickledOnSpawn((target, args), self._reducer),))


def _run(call: tuple[Callable[..., None], tuple[Any, ...]]) -> None:
    call[0](*call[1])


class _PickledOnSpawn:
    """Unpickles as its content. That is pickled while the process spawns, as queues require."""

    def __init__(self, content: object, reducer: Reducer | None) -> None:
        self._content, self._reducer = content, reducer

    def __reduce__(self) -> tuple[Any, ...]:
        buffer, reducer = io.BytesIO(), self._reducer

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            # With multiprocessing's table, tensors go through shared memory.
            dispatch_table: ClassVar = ChainMap(
                dict(ForkingPickler(buffer).dispatch_table), cloudpickle.Pickler.dispatch_table
            )

            def reducer_override(self, value: Any) -> Any:
                if reducer and (reduced := reducer(value)) is not NotImplemented:
                    return reduced
                if _is_code(value) and _can_import(value):
                    return NotImplemented
                if is_torch_generator(value):
                    return pickle.loads, (pickle.dumps(value),)
                return super().reducer_override(value)

        Pickler(buffer).dump(self._content)
        return pickle.loads, (buffer.getvalue(),)


def is_torch_generator(value: object) -> bool:
    """These need a plain pickle: multiprocessing would share a state tensor that is freed early."""
    return (type(value).__module__, type(value).__name__) == ("torch._C", "Generator")


def _is_code(value: object) -> bool:
    return isinstance(value, type | types.FunctionType)


def _can_import(code: Any) -> bool:
    found: Any = sys.modules.get(code.__module__)
    if code.__module__ == "__main__" and not getattr(found, "__file__", "<").endswith(".py"):
        return False
    for name in code.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is code or code in (type(None), type(...), type(NotImplemented))
