"""A hash of a tokenizer that is the same in every process, and changes when the tokenizer does.

A pickle is neither: it holds a function's name and not its code, and a set in a random order. This
follows the program's own code, and everything that the code can reach. A library's code counts by
its name, so that an upgrade does not have a corpus tokenised again.
"""

import copyreg
import inspect
import json
import sys
import types
from collections.abc import Iterator
from typing import Any

import xxhash

from feedrate.errors import is_library

_MOST_DEPTH = 100
_SCALARS = (str, int, float, bool, type(None))


def fingerprint(value: Any) -> str:
    return _hash(value, {}, 0).hex()


def is_from_transformers(value: Any) -> bool:
    """Return whether a value is one of that library's tokenizers, without importing it."""
    return any(kind.__name__ == "PreTrainedTokenizerBase" for kind in type(value).__mro__)


def _hash(value: Any, seen: dict[int, tuple[Any, bytes]], depth: int) -> bytes:
    if type(value) in _SCALARS:
        return xxhash.xxh3_128_digest(ascii(value).encode())
    if type(value) is bytes:
        return xxhash.xxh3_128_digest(value, seed=1)
    if id(value) not in seen and depth < _MOST_DEPTH:
        seen[id(value)] = value, b"a cycle"  # The value is kept, or another could get its id.
        hashes = [_hash(part, seen, depth + 1) for part in _parts(value)]
        hashes = sorted(hashes) if isinstance(value, set | frozenset) else hashes
        content = b"".join([type(value).__qualname__.encode(), *hashes])
        seen[id(value)] = value, xxhash.xxh3_128_digest(content)
    return seen.get(id(value), (None, b"too deep"))[1]


def _parts(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple, set, frozenset):
        yield from value
    elif type(value) is dict:
        yield from (part for item in value.items() for part in item)
    elif isinstance(value, types.FunctionType):
        yield from _parts_of_function(value)
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_consts, value.co_names)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, types.ModuleType):
        yield value.__name__
    elif isinstance(value, type):
        yield value.__qualname__
        if _is_own(sys.modules.get(value.__module__)):
            skipped = ("__module__", "__slotnames__", "_abc_impl", "__firstlineno__")
            yield from (value.__bases__, {k: v for k, v in vars(value).items() if k not in skipped})
    elif isinstance(value, property):
        yield value.fget
    elif is_from_transformers(value):
        yield from _parts_of_tokenizer(value)
    elif wrapped := getattr(value, "__wrapped__", None):  # As in `functools.cache`.
        yield wrapped
    else:
        yield from _state_of(value)


def _parts_of_function(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # It is not assigned yet.
            yield None
    if is_library(function.__code__.co_filename):
        yield function.__qualname__
        return
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    names = sorted(set(_names_in(function.__code__)))
    for used in (function.__globals__[name] for name in names if name in function.__globals__):
        yield used
        if inspect.ismodule(used) and _is_own(used):
            yield from (vars(used)[name] for name in names if name in vars(used))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _is_own(module: types.ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    return not is_library(file) if file else module is sys.modules["__main__"]


def _parts_of_tokenizer(tokenizer: Any) -> Iterator[Any]:
    """Leave out what a call changes: truncation and padding, or the cache of words."""
    yield from (type(tokenizer), tokenizer.eos_token_id, tokenizer.split_special_tokens)
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        settings = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
        yield json.dumps(settings, sort_keys=True)
    else:
        yield {
            k: v for k, v in vars(tokenizer).items() if k not in ("cache", "deprecation_warnings")
        }


def _state_of(value: Any) -> Iterator[Any]:
    """Yield what pickle would save of an object. Of a lock or a file, that is only its class."""
    yield type(value)
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        return
    for part in [reduced] if isinstance(reduced, str) else reduced:
        yield list(part) if isinstance(part, Iterator) else part
