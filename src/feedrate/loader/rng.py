"""Reads, sets, derives and stores the states of torch's, NumPy's and Python's random generators."""

import base64
import contextlib
import hashlib
import json
import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

States = dict[str, Any]
"""Each generator's state by name, as values that can be compared and written as JSON."""

_MOST_PACKED_BYTES = 10_000_000  # One generator takes about 10 kB.
_GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)


class Seeds(NamedTuple):
    """An epoch's seeds, from which each batch's follow."""

    torch: int
    numpy: int
    python: int
    epoch: int
    all_workers: int | None
    """The seed of generators that all workers must agree on, or None if ranks must agree too."""


class StateRef(NamedTuple):
    """Reads and sets one piece of state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def is_generator(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, _GENERATORS) and not issubclass(kind, random.SystemRandom)


def is_global(generator: object) -> bool:
    """Return whether it is the generator behind the `rand` functions of one of the libraries."""
    return any(generator is each for each in global_generators())


def global_generators() -> list[Any]:
    functions: list[Any] = [np.random.rand, random.random]
    return [torch.default_generator, *(each.__self__ for each in functions)]


def state_ref(generator: Any) -> StateRef:
    if isinstance(generator, torch.Generator):
        return _torch_ref(generator)
    if isinstance(generator, np.random.RandomState):
        return _legacy_numpy_ref(generator)
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return StateRef(lambda: _listed(bits.state), partial(setattr, bits, "state"))
    return _python_ref(generator)


def reseed(generator: Any, seed: int) -> None:
    seed &= 0xFFFFFFFF
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def _torch_ref(generator: torch.Generator) -> StateRef:
    return StateRef(
        lambda: generator.get_state().numpy().tobytes().hex(),
        lambda text: generator.set_state(
            torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
        ),
    )


def _legacy_numpy_ref(generator: Any) -> StateRef:
    return StateRef(lambda: _listed(generator.get_state(legacy=False)), generator.set_state)


def _python_ref(generator: Any) -> StateRef:
    return StateRef(
        generator.getstate, lambda state: generator.setstate((state[0], tuple(state[1]), state[2]))
    )


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _listed(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


GLOBALS = {
    "torch": _torch_ref(torch.default_generator),
    "numpy": _legacy_numpy_ref(np.random),
    "python": _python_ref(random),
}
# torch.manual_seed would reseed every GPU as well, and take twenty times as long.
_SEEDERS: dict[str, Callable[[int], object]] = {
    "torch": torch.default_generator.manual_seed,
    "numpy": np.random.seed,
    "python": random.seed,
}


def capture(refs: Mapping[str, StateRef]) -> States:
    return {name: ref.get() for name, ref in refs.items()}


def restore(refs: Mapping[str, StateRef], states: States) -> None:
    for name, state in states.items():
        if name in refs:
            refs[name].set(state)


def differing(states: States, others: States) -> States:
    return {name: state for name, state in states.items() if state != others[name]}


@contextlib.contextmanager
def preserved(refs: Mapping[str, StateRef]) -> Iterator[None]:
    before = capture(refs)
    try:
        yield
    finally:
        restore(refs, before)


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Make the draw that torch makes for a loader's base seed, and for a shuffle."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


def skip_seeds(count: int) -> None:
    """Move torch's global generator on as that many calls of `draw_seed` would."""
    torch.empty(count, dtype=torch.int64).random_()


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(parts).encode(), digest_size=4).digest())


def epoch_seeds(seed: int, epoch: int, rank: int, ranks: int) -> Seeds:
    """Derive a seed for each library. All use the Mersenne Twister, so they must not share one."""
    first, second, third = (derive_seed(name, seed, epoch, rank) for name in GLOBALS)
    all_workers = derive_seed("all workers", seed, epoch) if ranks == 1 else None
    return Seeds(first, second, third, epoch, all_workers)


def seed_globals(seeds: Seeds, position: int) -> None:
    """Seed the global generators for one batch.

    A seed has 32 bits, so it counts up with the position: a hash could repeat within an epoch.
    """
    for set_seed, seed in zip(_SEEDERS.values(), seeds[:3], strict=True):
        set_seed((seed + position) & 0xFFFFFFFF)


def reseed_from(name: str, state: object, salt: int) -> None:
    """Give a global generator a stream that follows from `state`, and shares nothing with it."""
    _SEEDERS[name](derive_seed(state, salt))


def pack(states: object) -> str:
    return base64.b64encode(zlib.compress(json.dumps(states).encode())).decode()


def unpack(text: str) -> Any:
    try:
        return json.loads(
            zlib.decompressobj().decompress(base64.b64decode(text), _MOST_PACKED_BYTES)
        )
    except (ValueError, zlib.error, RecursionError):
        raise ValueError("its random states are damaged") from None
