"""Carries a user's object into other processes, with the code and the surroundings that it needs.

The classes and functions of the user's main file travel whole, so that no process runs that file
again. Those of any other module are imported, from the user's own path.
"""

import contextlib
import functools
import io
import os
import pickle
import re
import sys
import types
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from feedrate.bench.workloads.own import store
from feedrate.errors import InputError, is_library, summarise
from feedrate.system.handles import is_open_file, reduce_handle
from feedrate.system.spawning import unpicklable
from feedrate.system.watchdog import free_memory_bytes
from feedrate.units import format_bytes

_NAME, _ORIGIN, _ENVIRON = "snapshot", "origin", "environ"
_COPIES = 16  # Each library holds one, beside the bytes that it came from.
_OF_THE_LAUNCHER = re.compile(
    r"PYTHONPATH|FEEDRATE_HOOKS.*|TORCHELASTIC_.*|MASTER_.*|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)"
)
_SWITCHES = (("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"), ("PIL.Image", "MAX_IMAGE_PIXELS"))
"""Settings that scripts commonly make at their top."""
_SETTERS = (
    ("torch", "get_default_dtype", "set_default_dtype"),
    ("torch.multiprocessing", "get_sharing_strategy", "set_sharing_strategy"),
    ("cv2", "getNumThreads", "setNumThreads"),
)


@dataclass(frozen=True)
class _Origin:
    main_file: str | None
    environ: dict[str, str] = field(repr=False)
    prefix: str


@dataclass(frozen=True)
class PickleFindings:
    """What pickling an object showed of it."""

    libraries: tuple[str, ...]
    """The installed modules that it refers to."""
    handle: str
    """The type of something in it that pickle alone cannot send, if it has any."""
    has_open_file: bool


def note_origin(address: str, main_file: str | None) -> None:
    """Call this before the user's code runs. `main_file` is the one that a target names."""
    store.put(address, _ORIGIN, pickle.dumps(_Origin(main_file, dict(os.environ), sys.prefix)))


def save(address: str, thing: Any, parts: dict[str, Any]) -> PickleFindings:
    """Put an object into a store. `parts` names its pieces, for the error if one cannot go."""
    origin: _Origin = pickle.loads(store.get(address, _ORIGIN))
    if sys.prefix != origin.prefix:
        raise InputError(
            "the command runs another Python environment than feedrate does. Run "
            f"`{sys.executable} -m feedrate bench` instead."
        )
    buffer = _BoundedBuffer(free_memory_bytes() // _COPIES)
    pickle.dump(surroundings := _Surroundings.here(origin), buffer)
    store.put(address, _ENVIRON, pickle.dumps(surroundings.environ))
    pickler = _Pickler(buffer, origin.main_file)
    try:
        pickler.dump(thing)
        pickler.dump(list(pickler.carried))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot send `{unpicklable(parts) or next(iter(parts))}` to the libraries' processes: "
            f"{summarise(error)}. Make it where it is first used, as spawned workers need too."
        ) from None
    finally:
        pickler.unregister()
    store.put(address, _NAME, buffer.getvalue())
    return PickleFindings(tuple(sorted(pickler.libraries)), pickler.handle, pickler.has_open_file)


def environ(address: str) -> dict[str, str]:
    """Return the variables to start a process with, since a library may read them on import.

    All get one hash seed, or a sample that depends on the order of a set would differ between them.
    """
    changed: dict[str, str] = pickle.loads(store.get(address, _ENVIRON))
    return changed | {"PYTHONHASHSEED": "0"}


@functools.cache
def restore(address: str) -> Any:
    """Return the object that was saved. This changes the process, which has to be one of ours."""
    buffer = io.BytesIO(store.get(address, _NAME))
    pickle.load(buffer).enter()
    unpickler = pickle.Unpickler(buffer)
    thing, modules = unpickler.load(), dict[str, types.ModuleType]()
    # A batch may be of one of these classes, and pickle looks that up by its name.
    for code in unpickler.load():
        module = modules.setdefault(code.__module__, types.ModuleType(code.__module__))
        setattr(module, code.__qualname__, code)
    for name, module in modules.items():
        if name == "__main__" or name not in sys.modules:
            sys.modules[name] = module
            cloudpickle.register_pickle_by_value(module)
    return thing


@dataclass(frozen=True)
class _Surroundings:
    folder: str
    path: list[str]
    environ: dict[str, str]
    """What the program has set."""
    switches: dict[tuple[str, str], Any]
    calls: dict[tuple[str, str], Any]
    """The argument for each setter."""

    @classmethod
    def here(cls, origin: _Origin) -> "_Surroundings":
        changed = os.environ.items() - origin.environ.items()
        return cls(
            os.getcwd(),
            [os.path.abspath(each) for each in sys.path],
            {name: value for name, value in changed if not _OF_THE_LAUNCHER.fullmatch(name)},
            {
                (module, name): getattr(sys.modules[module], name)
                for module, name in _SWITCHES
                if module in sys.modules
            },
            {
                (module, setter): getattr(sys.modules[module], getter)()
                for module, getter, setter in _SETTERS
                if module in sys.modules
            },
        )

    def enter(self) -> None:
        os.chdir(self.folder)
        os.environ.update(self.environ)
        standard = os.path.dirname(os.__file__)
        first = self.path[: self.path.index(standard)] if standard in self.path else []
        added = [each for each in self.path if each not in sys.path]
        sys.path[:0] = [each for each in added if each in first]
        sys.path += [each for each in added if each not in first]
        # Ray's workers are started by its own daemon, and inherit only the environment.
        paths = [os.environ.get("PYTHONPATH"), *added]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        for (module, name), value in self.switches.items():
            setattr(__import__(module, fromlist=[name]), name, value)
        for (module, setter), value in self.calls.items():
            getattr(__import__(module, fromlist=[setter]), setter)(value)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, main_file: str | None) -> None:
        super().__init__(file)
        self.carried: list[Any] = []
        """The top-level classes and functions that travel whole."""
        self.libraries: set[str] = set()
        self.handle, self.has_open_file = "", False
        self._main_file = main_file
        self._is_carried: dict[str, bool] = {"__main__": True}
        self._registered: list[types.ModuleType] = []

    def reducer_override(self, value: Any) -> Any:
        if reduction := reduce_handle(value):
            self.handle = type(value).__name__
            self.has_open_file |= is_open_file(value)
            return reduction
        is_code = isinstance(value, type | types.FunctionType)
        if is_code and self._carries(value.__module__) and value.__qualname__.isidentifier():
            self.carried.append(value)
        return super().reducer_override(value)

    def unregister(self) -> None:
        for module in self._registered:
            cloudpickle.unregister_pickle_by_value(module)

    def _carries(self, name: str) -> bool:
        if name not in self._is_carried:
            module = sys.modules.get(name)
            file = getattr(module, "__file__", None)
            is_own = bool(file and not is_library(file))
            self._is_carried[name] = is_own and (file == self._main_file or not _can_find(name))
            if file and not is_own:
                self.libraries.add(name)
            elif self._is_carried[name] and name not in cloudpickle.list_registry_pickle_by_value():
                assert module
                cloudpickle.register_pickle_by_value(module)
                self._registered.append(module)
        return self._is_carried[name]


def _can_find(module: str) -> bool:
    """Whether a new process with this one's path could import a module."""
    for finder in sys.meta_path:
        with contextlib.suppress(Exception):
            if finder.find_spec(module.partition(".")[0], None):
                return True
    return False


class _BoundedBuffer(io.BytesIO):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise InputError(
                f"the dataset holds more than {format_bytes(self._limit)} in memory, and each "
                "library needs a copy. Benchmark a smaller one, or use `feedrate tune`."
            )
        return super().write(data)
