"""Seeds the generators that a dataset, its transforms and its collate function own.

Each is seeded before every batch, from the epoch's seeds, the batch's position and the name under
which the generator is reached. So its draws do not depend on which worker makes the batch.

There is one exception. A generator that a stream holds itself may decide the order of its shards,
which all workers and ranks must agree on. If there are several, it is seeded once an epoch, and
alike in all of them.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import IterableDataset, get_worker_info

from feedrate.loader import rng, state_hooks
from feedrate.loader.config import FetchSpec
from feedrate.loader.inspection import graph
from feedrate.loader.inspection.graph import AssignmentWatch, Node
from feedrate.loader.rng import Seeds, StateRef, States
from feedrate.loader.transport import serialization

_CONSTRUCTORS = {"default_rng", "Random", "RandomState", "Generator", "Compose"}
_MOST_WATCHED = 2000  # The nearest objects, in which a new generator is noticed.
_ROW_HOLDERS = (list, dict, np.ndarray, torch.Tensor)


class OwnedGenerators:
    def __init__(self, spec: FetchSpec, seeds: Seeds) -> None:
        worker = get_worker_info()
        several = seeds.all_workers is None or (worker is not None and worker.num_workers > 1)
        self._roots = {"dataset": spec.dataset, "collate_fn": spec.collate}
        self._streams_must_agree = spec.is_stream and several
        self._generators: dict[str, Any] = {}
        self._replaced: set[str] = set()
        nodes = self._scan()
        agreed = (node for node in nodes if _is_owned(node) and self._must_agree(node))
        self._agreed = {node.name: node.value for node in agreed}
        self._agreed_refs = {name: rng.state_ref(each) for name, each in self._agreed.items()}
        self._agreed_states: States = {}
        self.may_make_one = any(map(_makes_generators, (node.value for node in nodes)))
        """Whether the program's own code may make a generator as it loads."""

    def refs(self) -> dict[str, StateRef]:
        return {name: rng.state_ref(each) for name, each in self._generators.items()}

    def seed(self, seeds: Seeds, position: int) -> None:
        for name, generator in self._generators.items():
            rng.reseed(generator, _seed_for(name, seeds.torch) + position)

    def begin_stream(self, seeds: Seeds) -> None:
        """Seed the generators that all workers must agree on.

        Ranks may have different loader seeds, so under several only the user's own seed is common.
        """
        with rng.preserved(self._agreed_refs):
            for name, generator in self._agreed.items():
                common = seeds.all_workers
                if common is None:
                    common = rng.derive_seed(self._agreed_refs[name].get(), seeds.epoch)
                rng.reseed(generator, _seed_for(name, common))
            self._agreed_states = rng.capture(self._agreed_refs)

    @contextlib.contextmanager
    def streaming(self) -> Iterator[None]:
        """Run the agreed generators on from the last batch, and leave the user's states in them."""
        with rng.preserved(self._agreed_refs):
            rng.restore(self._agreed_refs, self._agreed_states)
            try:
                yield
            finally:
                self._agreed_states = rng.capture(self._agreed_refs)

    def find_new(self) -> bool:
        """Return whether a generator was made on first use, so that the last work drew unseeded.

        One that is made again and again, as from each sample's index, counts only once.
        """
        if not (added := self._watch.new_objects()):
            return False
        if self._is_large and not any(map(_is_owned, graph.walk({"added": added}))):
            return False  # Walking it all after each batch would cost more than loading.
        before = self._generators
        self._scan()
        new = {name for name, each in self._generators.items() if before.get(name) is not each}
        new -= self._replaced
        self._replaced |= new
        return bool(new)

    def _scan(self) -> list[Node]:
        nodes = list(graph.walk(self._roots))
        self._watch, self._is_large = (
            AssignmentWatch(nodes[:_MOST_WATCHED]),
            len(nodes) > _MOST_WATCHED,
        )
        owned = filter(_is_owned, nodes)
        self._generators = {_name(node): node.value for node in owned if not self._must_agree(node)}
        return nodes

    def _must_agree(self, node: Node) -> bool:
        return self._streams_must_agree and isinstance(node.owner, IterableDataset)


class RowBackup:
    """Undoes what loading some samples did to the dataset, so that they can be loaded again.

    It covers the dataset's `state_dict`, and those items of every container as long as the dataset.
    """

    def __init__(self, dataset: Any, keys: list[Any]) -> None:
        self._holder = dataset if state_hooks.has_hooks(dataset) else None
        self._state = serialization.encode(state_hooks.read_states([self._holder]))[0]
        self._keys, self._rows = keys, list[tuple[Any, bytes]]()
        for node in graph.walk({"dataset": dataset}):
            # Whatever cannot be indexed by these keys, or copied, does not hold their rows.
            with contextlib.suppress(Exception):
                if isinstance(node.value, _ROW_HOLDERS) and len(node.value) == len(dataset):
                    rows = [node.value[key] for key in keys]
                    self._rows.append((node.value, serialization.encode(rows)[0]))

    def restore(self) -> None:
        for container, rows in self._rows:
            if serialization.encode([container[key] for key in self._keys])[0] != rows:
                for key, row in zip(self._keys, serialization.decode(rows), strict=True):
                    container[key] = row
        state_hooks.load_states([self._holder], serialization.decode(self._state))


def _makes_generators(value: Any) -> bool:
    is_own = type(value) is types.FunctionType and graph.is_own_code(value)
    return is_own and not _CONSTRUCTORS.isdisjoint(graph.names_in(value))


def _is_owned(node: Node) -> bool:
    """Return whether to seed this object.

    Hugging Face's streams draw only from copies of theirs.
    """
    is_seed = type(node.owner).__module__ == "datasets.iterable_dataset"
    return rng.is_generator(node.value) and not (is_seed or rng.is_global(node.value))


def _name(node: Node) -> str:
    """Name a generator.

    A dictionary's only one may be keyed by a worker's id, which is left out.
    """
    is_alone = isinstance(node.owner, dict) and len(node.owner) == 1
    return node.name.rpartition("[")[0] if is_alone else node.name


def _seed_for(name: str, seed: int) -> int:
    return xxhash.xxh32_intdigest(name.encode(errors="replace"), seed)
