"""Compares the notes of what a library delivered with those of the user's own loader.

A field that the user's loader gave alike each time has to be equal. A field that it drew anew has
to be drawn anew about as often. `tracing` has already shown that neither changed on its way.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from feedrate.bench.result import Fault
from feedrate.bench.workloads.own.fingerprints import Fingerprint
from feedrate.bench.workloads.own.tracing import Note

Epoch = list[Note]
Pair = tuple[Fingerprint, Fingerprint]

_FEWEST_CHANGES = 12  # With fewer in the user's own loader, their absence could be chance.
_RARE_DRAWS = 0.1  # An augmentation this rare may not have shown in the user's own loader.


@dataclass(frozen=True)
class IndexedRecord:
    """Two epochs of the user's loader on a schedule of keys."""

    keys: list[list[Any]]
    epochs: tuple[Epoch, Epoch]
    draws: bool
    """Whether loading is known to draw random numbers."""
    random_elsewhere: frozenset[str] = frozenset()
    """Fields that another record has shown to be random."""

    @cached_property
    def random_fields(self) -> frozenset[str]:
        return self.random_elsewhere | {
            name
            for seen in self._seen.values()
            for other in seen[1:]
            for name in _differing(seen[0], other)
        }

    @cached_property
    def fields(self) -> frozenset[str]:
        return frozenset(name for seen in self._seen.values() for each in seen for name in each)

    def faults(self, delivered: Sequence[Epoch]) -> list[Fault]:
        """Judge a library's first epoch, or its first two, on the same schedule."""
        for own, theirs in zip(self.epochs, delivered, strict=False):
            if fault := _key_fault(own, theirs):
                return [fault]
        found = [*self._altered(delivered), *self._frozen(delivered)]
        return found[:1]

    @cached_property
    def _seen(self) -> dict[object, list[Fingerprint]]:
        seen = defaultdict(list)
        for epoch in self.epochs:
            for identity, fields in _observations(epoch):
                seen[identity].append(fields)
        return seen

    def _altered(self, delivered: Sequence[Epoch]) -> Iterator[Fault]:
        wrong, compared = Counter[str](), Counter[str]()
        for identity, fields in (each for epoch in delivered for each in _observations(epoch)):
            own = self._seen[identity][0]
            yield from _form_faults(own, fields)
            wrong.update(_differing(own, fields) - self.random_fields)
            compared.update(own.keys() | fields.keys())
        for name, count in wrong.items():
            # One rare draw changes a whole batch, so there only a change in all of them counts.
            excused = _RARE_DRAWS if name.startswith("sample") else 0.99
            if count > compared[name] * excused * self.draws:
                message = f"{name} differs from your loader's, {count} of {compared[name]} times"
                yield Fault("altered", message)

    def _frozen(self, delivered: Sequence[Epoch]) -> Iterator[Fault]:
        if len(delivered) < 2:
            return
        for pairs, problem in ((_across_epochs, _SAME_EPOCHS), (_across_twins, _SAME_WORKERS)):
            if name := _frozen_field(pairs(self.epochs), pairs(delivered)):
                yield Fault("frozen", problem.format(name))


@dataclass(frozen=True)
class StreamRecord:
    """The start of two epochs of the user's stream, or all of them, with some number of workers."""

    epochs: tuple[Epoch, Epoch]
    is_whole: bool

    @cached_property
    def fixed_fields(self) -> tuple[str, ...]:
        """The fields of which both epochs have the same values, in any order."""
        first, second = map(_samples, self.epochs)
        fixed: list[str] = []
        for name in sorted({name for each in first for name in each}):
            if _tally(first, [*fixed, name]) == _tally(second, [*fixed, name]):
                fixed.append(name)
        return tuple(fixed)

    @cached_property
    def fields(self) -> frozenset[str]:
        return frozenset(name for each in _samples(self.epochs[0]) for name in each)

    @property
    def content(self) -> list[str]:
        """The fixed fields of the first sample, or of all if the order is not fixed."""
        first, second = (_samples(epoch) for epoch in self.epochs)
        is_ordered = _tally(first[:1], self.fixed_fields) == _tally(second[:1], self.fixed_fields)
        return sorted(map(repr, _tally(first[:1] if is_ordered else first, self.fixed_fields)))

    @property
    def has_fixed_length(self) -> bool:
        return len(_samples(self.epochs[0])) == len(_samples(self.epochs[1]))

    def faults(self, delivered: Sequence[Epoch]) -> list[Fault]:
        own = _samples(self.epochs[0])
        wanted, found = _tally(own, self.fixed_fields), list[Fault]()
        for samples in map(_samples, delivered):
            found += _form_faults(own[0], samples[0]) if samples else ()
            got = _tally(samples, self.fixed_fields)
            if self.has_fixed_length or not samples:
                found += _tally_faults(wanted, got)
        return (found or self.frozen_faults(delivered))[:1]

    def frozen_faults(self, delivered: Sequence[Epoch]) -> list[Fault]:
        name = _frozen_field(_across_epochs(self.epochs), _across_epochs(delivered))
        return [Fault("frozen", _SAME_EPOCHS.format(name))] if name else []


_SAME_EPOCHS = "{} is the same in every epoch, and your loader draws it anew"
_SAME_WORKERS = (
    "the workers make the same random draws for {}. If the dataset has a generator of its own, "
    "each worker has a copy of it"
)


def _named(kind: str, fields: Fingerprint) -> Fingerprint:
    return {kind + path: field for path, field in fields.items()}


def _samples(epoch: Epoch) -> list[Fingerprint]:
    return [_named("sample", each) for note in epoch for each in note.samples]


def _observations(epoch: Epoch) -> Iterator[tuple[object, Fingerprint]]:
    """Yield each sample and each batch, with what identifies it: its keys, or else its place."""
    for place, note in enumerate(epoch):
        yield ("batch", note.keys or place), _named("batch", note.batch)
        identities = note.keys if len(note.keys) == len(note.samples) else [note.keys]
        for identity, sample in zip(identities, note.samples, strict=False):
            yield identity, _named("sample", sample)


def _differing(one: Fingerprint, other: Fingerprint) -> set[str]:
    return {name for name in one.keys() | other.keys() if one.get(name) != other.get(name)}


def _form_faults(own: Fingerprint, theirs: Fingerprint) -> Iterator[Fault]:
    for name in sorted(own.keys() & theirs.keys()):
        forms = theirs[name].form, own[name].form
        if forms[0] != forms[1] and all("dimensions" in form for form in forms):
            yield Fault("type", f"{name} is {forms[0]}, not {forms[1]}")


def _key_fault(own: Epoch, theirs: Epoch) -> Fault | None:
    wanted, got = (Counter(key for note in each for key in note.keys) for each in (own, theirs))
    if faults := _tally_faults(wanted, got):
        return faults[0]
    if not wanted and len(own) != len(theirs):
        code = "missing" if len(theirs) < len(own) else "duplicates"
        return Fault(code, f"an epoch of {len(own)} batches has {len(theirs)}")
    if [note.keys for note in own] != [note.keys for note in theirs]:
        return Fault("order", "the batches are not the sampler's, in its order")
    return None


def _tally(samples: Iterable[Fingerprint], names: Sequence[str]) -> Counter[Any]:
    return Counter(tuple(each.get(name) for name in names) for each in samples)


def _tally_faults(wanted: Counter[Any], got: Counter[Any]) -> list[Fault]:
    of = f"of {wanted.total():,} samples"
    if repeated := sum(count for each, count in (got - wanted).items() if each in wanted):
        return [Fault("duplicates", f"{repeated:,} {of} come more often than under your loader")]
    if foreign := (got - wanted).total():
        return [Fault("altered", f"{foreign:,} {of} are none that your loader gives")]
    if missing := (wanted - got).total():
        return [Fault("missing", f"{missing:,} {of} do not come")]
    return []


def _across_epochs(epochs: Sequence[Epoch]) -> Iterator[Pair]:
    """Pair what came at the same place in two epochs, if it has the same keys."""
    for one, other in zip(*epochs, strict=False):
        yield from _pairs(one, other)


def _across_twins(epochs: Sequence[Epoch]) -> Iterator[Pair]:
    """Pair the batches that a schedule has twice in a row, which go to different workers."""
    for epoch in epochs:
        for one, other in zip(epoch[::2], epoch[1::2], strict=False):
            yield from _pairs(one, other)


def _pairs(one: Note, other: Note) -> Iterator[Pair]:
    if one.keys == other.keys:
        yield _named("batch", one.batch), _named("batch", other.batch)
        yield from zip(_samples([one]), _samples([other]), strict=False)


def _frozen_field(own: Iterable[Pair], theirs: Iterable[Pair]) -> str | None:
    """Name a field that changes within most of the user's pairs, and within hardly any of these."""
    usual, seen = (
        Counter(name for pair in pairs for name in _differing(*pair)) for pairs in (own, theirs)
    )
    frozen = (n for n, count in usual.items() if count >= _FEWEST_CHANGES and seen[n] <= count / 8)
    return max(frozen, key=lambda name: (usual[name], name), default=None)
