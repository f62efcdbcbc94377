"""A folder of tokenised text, in the cache or from `pack`. docs/explanation/formats.md has more.

It holds shards in Megatron's format, and a manifest that is written last.
"""

import contextlib
import json
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from feedrate.datasets.tokens import megatron
from feedrate.datasets.tokens.encoding import Encoded
from feedrate.datasets.tokens.files import TokenFiles, inspect_files, parse_dtype, read_exactly
from feedrate.datasets.tokens.locating import MANIFEST
from feedrate.errors import InputError
from feedrate.storage.base import Storage
from feedrate.system.own_folder import write_atomically
from feedrate.system.plain_data import from_data, to_data

FORMAT = 1
_PROGRESS = "progress.json"
_SAVE_SECONDS = 5.0
_MOST_MANIFEST_BYTES, _MOST_SHARDS = 100_000, 1_000_000


@dataclass(frozen=True)
class Manifest:
    """Its field names must not change."""

    plan: str
    """A digest of the text's files, the tokenizer and the options."""
    dtype: str
    end_token: int | None
    vocabulary_size: int | None
    tokenizer: str | None
    """A hash of the tokenizer's behaviour."""
    has_masks: bool
    is_delimited: bool = True
    """Whether the end token ends each document and is nowhere else, so that no index is needed."""
    shards: int = 0
    documents: int = 0
    tokens: int = 0


def shard_name(number: int, extension: str) -> str:
    return f"tokens-{number:05}.{extension}"


def read_manifest(storage: Storage, key: str) -> Manifest:
    place, size = storage.locate(key), min(storage.size(key) or 0, _MOST_MANIFEST_BYTES)
    (content,) = read_exactly(storage, [(key, 0, size)])
    try:
        if (version := (facts := json.loads(content))["format"]) == FORMAT:
            manifest = from_data(facts, Manifest)
            if manifest.shards <= _MOST_SHARDS:
                return manifest
            raise ValueError("it lists too many shards")
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{place} is damaged, or is not feedrate's: {error}") from None
    raise InputError(f"{place} has format {version!r:.20}, which needs a newer feedrate.")


def open_stored(storage: Storage, key: str, manifest: Manifest, name: str) -> TokenFiles:
    """Open the shards that lie beside the manifest at `key`."""
    lead = key.removesuffix(MANIFEST)
    keys = [lead + shard_name(number, "bin") for number in range(manifest.shards)]
    files = inspect_files(storage, keys, parse_dtype(manifest.dtype))
    if bare := next((each for each in files if each.index is None), None):
        raise InputError(f"{storage.locate(bare.key.removesuffix('bin'))}idx is missing.")
    if (found := sum(each.tokens for each in files)) != manifest.tokens:
        raise InputError(
            f"the shards beside {storage.locate(key)} hold {found:,} tokens, and it says "
            f"{manifest.tokens:,}. Copy or write them again."
        )
    return TokenFiles(
        *(storage, name, files, manifest.end_token),
        uses_index=not manifest.is_delimited,
        vocabulary_size=manifest.vocabulary_size,
        has_masks=manifest.has_masks,
    )


@dataclass(frozen=True)
class WriterState:
    """How far writing has come. The shard `manifest.shards` is the open one."""

    manifest: Manifest
    file: int = 0
    records: int = 0
    """How many of that file's records are written."""
    shard_tokens: int = 0
    shard_documents: int = 0


class ShardWriter:
    """Appends documents to a folder, from where an earlier writer with the same plan stopped.

    The state is replaced whole, and is saved only after the bytes that it counts. A writer cuts off
    whatever lies beyond it, so an interruption at any moment loses only the latest work.
    """

    def __init__(self, folder: Path, manifest: Manifest, shard_bytes: int) -> None:
        self._folder, self._shard_bytes = folder, shard_bytes
        self._dtype, self._saved_at = np.dtype(manifest.dtype), time.monotonic()
        self.state = self._earlier_state(manifest.plan) or WriterState(manifest)

    def __enter__(self) -> Self:
        self._open_shard()
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        if kind is not None:
            with contextlib.suppress(OSError, ValueError):
                self._save()
        self._close_shard()

    def add(self, encoded: Encoded, file: int, records: int) -> None:
        """Write documents, which end after that many records of that file."""
        self._tokens.write(encoded.tokens.tobytes())
        self._sizes.write(encoded.sizes.tobytes())
        state, tokens, documents = self.state, len(encoded.tokens), len(encoded.sizes)
        manifest = replace(
            state.manifest,
            is_delimited=state.manifest.is_delimited and encoded.is_delimited,
            documents=state.manifest.documents + documents,
            tokens=state.manifest.tokens + tokens,
        )
        self.state = WriterState(
            manifest, file, records, state.shard_tokens + tokens, state.shard_documents + documents
        )
        if self.state.shard_tokens * self._dtype.itemsize >= self._shard_bytes:
            self._end_shard()
        elif time.monotonic() > self._saved_at + _SAVE_SECONDS:
            self._save()

    def finish(self) -> None:
        if self.state.shard_tokens:
            self._end_shard()
        self._close_shard()
        manifest = self.state.manifest
        wanted = {shard_name(n, each) for n in range(manifest.shards) for each in ("bin", "idx")}
        for path in [*self._folder.glob("tokens-*"), *self._folder.glob(".*.partial")]:
            if path.name not in wanted:
                path.unlink()
        facts = {"format": FORMAT, **to_data(manifest)}
        write_atomically(self._folder / MANIFEST, json.dumps(facts, indent=2) + "\n")
        (self._folder / _PROGRESS).unlink(missing_ok=True)

    def _path(self, extension: str, state: WriterState | None = None) -> Path:
        return self._folder / shard_name((state or self.state).manifest.shards, extension)

    def _lengths(self, state: WriterState) -> dict[str, int]:
        return {
            "bin": state.shard_tokens * self._dtype.itemsize,
            "sizes": state.shard_documents * 8,
        }

    def _earlier_state(self, plan: str) -> WriterState | None:
        with contextlib.suppress(OSError, ValueError):
            state = from_data(json.loads((self._folder / _PROGRESS).read_bytes()), WriterState)
            lengths = self._lengths(state).items()
            is_whole = all(not n or self._path(e, state).stat().st_size >= n for e, n in lengths)
            if state.manifest.plan == plan and is_whole:
                return state
        (self._folder / _PROGRESS).unlink(missing_ok=True)
        return None

    def _open_shard(self) -> None:
        lengths = self._lengths(self.state)
        self._tokens, self._sizes = (self._path(each).open("ab") for each in lengths)
        self._tokens.truncate(lengths["bin"])
        self._sizes.truncate(lengths["sizes"])

    def _close_shard(self) -> None:
        with contextlib.closing(self._sizes):
            self._tokens.close()

    def _end_shard(self) -> None:
        self._save()
        self._close_shard()
        index = megatron.index_bytes(np.fromfile(self._path("sizes"), np.int64), self._dtype)
        write_atomically(self._path("idx"), index)
        manifest = replace(self.state.manifest, shards=self.state.manifest.shards + 1)
        self.state = WriterState(manifest, self.state.file, self.state.records)
        self._open_shard()
        self._save()

    def _save(self) -> None:
        for file in (self._tokens, self._sizes):
            file.flush()
            os.fsync(file.fileno())
        write_atomically(self._folder / _PROGRESS, json.dumps(to_data(self.state)))
        self._saved_at = time.monotonic()
