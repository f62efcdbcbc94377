"""What the workloads of video and of speech share: files, and what is known of each beforehand."""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from feedrate.bench.workloads.base import Workload, WorkloadRequest
from feedrate.bench.workloads.selection import Inspect, choose_files, title_of
from feedrate.bench.workloads.verification import BadBatchError, check_tensor, describe_value
from feedrate.catalog.catalog import Catalog
from feedrate.catalog.columns import Numbers
from feedrate.catalog.mediums import with_medium
from feedrate.catalog.names import IMAGES, SampleFileTypes
from feedrate.catalog.request import Request, TargetChoice
from feedrate.catalog.segments import segments_of
from feedrate.catalog.sources import open_catalog
from feedrate.catalog.texts import Integers, Texts, offsets_of
from feedrate.errors import InputError
from feedrate.measure.batches import count_samples
from feedrate.notices import Notice
from feedrate.storage.local import LocalStorage
from feedrate.system.extras import import_extra
from feedrate.system.own_folder import cache_folder, filling, is_complete

StandIn = TypeVar("StandIn", bound="MediaWorkload")

SOURCE_OPTIONS = ("split", "config", "path_column", "file_root")
_BAD_SAMPLE = 23


def generated_files(name: str, count: int, write: Callable[[Path, int], None]) -> Catalog:
    """Write numbered files into the cache, unless they are there. `name` ends with their suffix."""
    stem, suffix = os.path.splitext(name)
    folder, keys = cache_folder("data") / stem, [f"{n:05}{suffix}" for n in range(count)]
    if not is_complete(folder):
        with filling(folder):
            for number, key in enumerate(keys):
                write(folder / key, number)
    return Catalog(LocalStorage(str(folder)), Texts.of(keys))


@dataclass(frozen=True, eq=False, kw_only=True)
class MediaWorkload(Workload):
    """Recordings or videos, each a local file. A sample's target is its own index.

    That number stands for a label or a transcript, and lets real samples be told apart.
    """

    file_types: ClassVar[SampleFileTypes]
    noun: ClassVar[str]
    libraries: ClassVar[Sequence[str]]
    """The modules that it needs from the extra which is named after its medium."""

    root: str
    key_bytes: NDArray[np.uint8]
    key_offsets: Integers
    facts: Integers
    """What `open` learnt of each distinct file, one after the other. A subclass lays it out."""
    fact_offsets: Integers

    @classmethod
    def recognises(cls, request: WorkloadRequest) -> bool:
        try:
            medium = with_medium(request.data or "", _reading(request, IMAGES), None)[1]
        except InputError:
            return False
        return medium == cls.file_types.medium

    @classmethod
    def source(
        cls, request: WorkloadRequest, generate: Callable[[], Catalog]
    ) -> tuple[Catalog, str]:
        """Return the files that `DATA` names, or else generated ones, and their title."""
        for library in cls.libraries:
            import_extra(library, cls.file_types.medium, f"ranking loaders on {cls.name}")
        if request.data is not None and not cls.accepts(request.data):
            catalog = open_catalog(request.data, _reading(request, cls.file_types))
            return catalog, title_of(request.data, catalog)
        if given := request.options.keys() & SOURCE_OPTIONS:
            raise InputError(f"--{min(given).replace('_', '-')} needs DATA to apply to.")
        return generate(), f"Generated {cls.name}"

    @classmethod
    def of_files(
        cls,
        source: tuple[Catalog, str],
        request: WorkloadRequest,
        inspect: Inspect,
        default_samples: int,
        **others: Any,
    ) -> Self:
        """Choose an epoch from a `source`."""
        catalog, title = source
        whole = Notice("catalog", "The manifest's start and end times are not used.")
        chosen = choose_files(
            catalog,
            request,
            inspect,
            title=title,
            noun=cls.noun,
            default_samples=default_samples,
            notices=[whole] * _has_segments(catalog),
        )
        return cls(
            summary=chosen.summary,
            root=chosen.storage.root,
            key_bytes=chosen.keys.data,
            key_offsets=chosen.keys.offsets,
            facts=np.concatenate(chosen.facts),
            fact_offsets=offsets_of(map(len, chosen.facts)),
            **others,
        )

    def stand_in(self, marked: type[StandIn], files: Catalog, inspect: Inspect) -> StandIn:
        """Return a workload with the same recipe and settings, on all of some other files."""
        common = {each.name: getattr(self, each.name) for each in fields(Workload)}
        del common["summary"]
        return marked.of_files((files, "marked"), WorkloadRequest(), inspect, len(files), **common)

    def __len__(self) -> int:
        return len(self.key_offsets) - 1

    def path(self, index: int) -> str:
        """Return the local path of a sample's file."""
        return os.path.join(self.root, self._keys[index])

    def read(self, index: int) -> bytes:
        """Return the bytes of a sample's file."""
        return Path(self.path(index)).read_bytes()

    def catalog(self) -> Catalog:
        """Return the samples as a source for feedrate's datasets, under `remote` if that is set."""
        columns, choice = {"index": Numbers(np.arange(len(self)))}, TargetChoice(target="index")
        if self.remote:
            return Catalog(self.remote.storage(), Texts.of(self.files()), columns, choice)
        return Catalog(LocalStorage(self.root), self._keys, columns, choice)

    def facts_of(self, index: int) -> Integers:
        at = index % (len(self.fact_offsets) - 1)
        return self.facts[self.fact_offsets[at] : self.fact_offsets[at + 1]]

    def file_number(self, index: int) -> int:
        """Return the number that one of the `generated_files` was written with."""
        return int(PurePosixPath(self._keys[index]).stem)

    def batch_length(self, batch: Any) -> int:
        return len(batch[0])

    def identify(self, batch: Any) -> Sequence[int]:
        return list(batch[1].tolist())

    def check_fields(self, batch: Any, *names: str) -> int:
        """Check that a batch has these fields, with indices as the second. Return their count."""
        if not (isinstance(batch, tuple | list) and len(batch) == len(names)):
            wanted = ", ".join(names)
            raise BadBatchError("shape", f"a batch is {describe_value(batch)}, not ({wanted})")
        check_tensor(batch[1], "indices", "int64", (count := count_samples(batch[0]),))
        if not (count and 0 <= batch[1].min() <= batch[1].max() < len(self)):
            raise BadBatchError("labels", "a batch's targets are not indices of the dataset")
        return count

    def files(self) -> dict[str, str]:
        # A sample that is repeated to fill an epoch is another object each time.
        paths = map(self.path, range(len(self)))
        return {f"{n:09}{PurePosixPath(path).suffix}": path for n, path in enumerate(paths)}

    def with_bad_sample(self, folder: Path) -> tuple[Workload, str]:
        """Cut a file off inside its header. This is only asked of a stand-in."""
        shutil.copytree(self.root, folder)
        os.truncate(folder / (name := self._keys[_BAD_SAMPLE]), 30)
        return replace(self, root=str(folder)), name

    @cached_property
    def _keys(self) -> Texts:
        return Texts(self.key_bytes, self.key_offsets)


def _has_segments(catalog: Catalog) -> bool:
    try:
        return segments_of(catalog) is not None
    except InputError:  # They are no times, and nothing here needs them.
        return False


def _reading(request: WorkloadRequest, wanted: SampleFileTypes) -> Request:
    options: Any = {k: v for k, v in request.options.items() if k in SOURCE_OPTIONS}
    return Request.of(options, wanted)
