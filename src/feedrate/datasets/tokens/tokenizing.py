"""Tokenises a corpus into a folder, on all CPUs, and goes on where an earlier attempt stopped."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from feedrate.datasets.tokens import stored
from feedrate.datasets.tokens.encoding import Encoded, Encoder
from feedrate.datasets.tokens.locating import FoundFiles
from feedrate.datasets.tokens.stored import Manifest, ShardWriter
from feedrate.datasets.tokens.texts import Record, Selection, open_text
from feedrate.errors import InputError, RunError
from feedrate.media.text.fingerprint import fingerprint
from feedrate.media.text.tokenizer import PARALLELISM, on_one_thread
from feedrate.report.progress import Progress
from feedrate.storage.inventory import NO_VERSION
from feedrate.storage.location import unpinned
from feedrate.system import spawning
from feedrate.system.machine import describe_machine
from feedrate.system.own_folder import digest
from feedrate.units import format_count

SHARD_BYTES = 1_000_000_000
_CHUNK_CHARACTERS, _CHUNK_RECORDS = 250_000, 2000

RemoteMap = Callable[[Callable[[Any], Any], Iterator[Any], int | None], Iterator[Any]]
"""Takes a function, its items and a number of workers, and yields the results in order."""


class _Chunk(NamedTuple):
    records: list[Record]
    place: str
    file: int
    end: int
    """The number of the file's records up to and with these."""
    share: float
    """How much of the corpus has been read."""


@dataclass(frozen=True)
class Corpus:
    """Files of text, and how to tokenise them."""

    found: FoundFiles
    encoder: Encoder
    selection: Selection

    @cached_property
    def manifest(self) -> Manifest:
        """The manifest as writing begins."""
        encoder, tokenizer = self.encoder, self.encoder.tokenizer
        # Before the tokenizer's first call, which may fill a cache inside it.
        definition = tokenizer and tokenizer.fingerprint()
        behaviour = tokenizer and tokenizer.behaviour()
        options = fingerprint([vars(self.selection), encoder.prompt_column, encoder.mask_column])
        stored_as = (stored.FORMAT, encoder.dtype.name, encoder.end_token)
        return Manifest(
            plan=digest(self._versions(), definition, behaviour, options, stored_as),
            dtype=encoder.dtype.name,
            end_token=encoder.end_token,
            vocabulary_size=tokenizer.vocabulary_size if tokenizer else None,
            tokenizer=behaviour or None,
            has_masks=len(encoder.columns) > 1,
        )

    def write(
        self,
        folder: Path,
        *,
        workers: int | None,
        progress: bool,
        shard_bytes: int = SHARD_BYTES,
        remote_map: RemoteMap | None = None,
    ) -> None:
        """Tokenise in processes of this machine, or wherever `remote_map` calls a function."""
        storage, keys = self.found.storage, self.found.keys
        stamps = list(map(storage.stamp, keys))
        with (
            ShardWriter(folder, self.manifest, shard_bytes) as writer,
            Progress(enabled=progress) as shown,
        ):
            if documents := writer.state.manifest.documents:
                shown.update(f"Going on after {format_count(documents, 'document')}")
            chunks = self._chunks(writer.state.file, writer.state.records)
            started, reported, first_share = time.monotonic(), time.monotonic(), None
            encode = partial(_encoded_remotely, remote_map) if remote_map else _encoded
            with contextlib.closing(encode(self.encoder, chunks, workers)) as results:
                for chunk, encoded in results:
                    writer.add(encoded, chunk.file, chunk.end)
                    first_share = chunk.share if first_share is None else first_share
                    if (now := time.monotonic()) > reported + 1 and chunk.share > first_share:
                        left = (now - started) / (chunk.share - first_share) * (1 - chunk.share)
                        shown.update(f"Tokenised {chunk.share:.0%} of {self.found.name}", left)
                        reported = now
            for key, stamp in zip(keys, stamps, strict=True):
                if storage.stamp(key) != stamp:
                    raise InputError(f"{storage.locate(key)} changed while it was being tokenised.")
            if not writer.state.manifest.tokens:
                matching = " that match where=" * bool(self.selection.where)
                raise InputError(f"{self.found.name} holds no documents{matching}.")
            writer.finish()

    def _versions(self) -> list[Any]:
        """Identify each file by its stamp, or by its content if its server gives no version."""
        storage, versions = self.found.storage, []
        storage.prefetch_sizes(self.found.keys)
        for key in self.found.keys:
            stamp, content = storage.stamp(key), xxhash.xxh3_128()
            if stamp.version == NO_VERSION:
                with storage.open(key) as file:
                    while block := file.read(2**22):
                        content.update(block)
            versions.append((unpinned(storage.locate(key)), tuple(stamp), content.hexdigest()))
        return versions

    def _chunks(self, first_file: int, skipped: int) -> Iterator[_Chunk]:
        storage, keys = self.found.storage, self.found.keys
        sizes = np.array([storage.size(key) or 1 for key in keys])
        shares, before = sizes / sizes.sum(), (sizes.cumsum() - sizes) / sizes.sum()
        for file in range(first_file, len(keys)):
            with open_text(storage, keys[file], self.selection) as text:
                end = skipped if file == first_file else 0
                records = islice(text.records, end, None)
                while some := _take_chunk(records):
                    end += len(some)
                    share = float(before[file] + shares[file] * text.share_read(some[-1]))
                    yield _Chunk(some, text.place, file, end, share)


def _take_chunk(records: Iterator[Record]) -> list[Record]:
    taken, size = [], 0
    for record in islice(records, _CHUNK_RECORDS):
        taken.append(record)
        size += sum(len(each) for each in record.values if isinstance(each, str | list))
        if size >= _CHUNK_CHARACTERS:
            break
    return taken


def _encoded(
    encoder: Encoder, chunks: Iterator[_Chunk], workers: int | None
) -> Generator[tuple[_Chunk, Encoded], None, None]:
    """Yield the chunks' tokens in order. A corpus of a few chunks is not worth any process."""
    machine, first = describe_machine(with_gpus=False), list(islice(chunks, 4))
    # The node's other ranks only wait meanwhile.
    count = workers or (machine.cpus * machine.local_ranks if len(first) == 4 else 1)
    method, chunks = spawning.start_method(None), chain(first, chunks)
    can_start = not multiprocessing.current_process().daemon and (
        method == "fork" or not spawning.unguarded_script()
    )
    if count == 1 or not can_start:
        with on_one_thread() if count == 1 else contextlib.nullcontext():
            yield from ((each, encoder.encode(each.records, each.place)) for each in chunks)
        return
    make_context = multiprocessing.get_context if method == "fork" else spawning.CloudpickleContext
    context: Any = make_context(method)
    pool = ProcessPoolExecutor(count, context, _start_worker, (encoder,))
    pending = deque[tuple[_Chunk, Future[Encoded]]]()
    try:
        while True:
            for chunk in islice(chunks, 3 * count - len(pending)):
                pending.append((chunk, pool.submit(_encode, chunk.records, chunk.place)))
            if not pending:
                return
            yield pending[0][0], pending[0][1].result()
            pending.popleft()
    except BrokenProcessPool:
        raise RunError(
            f"a process died while tokenising, at or after {pending[0][0].place} "
            f"{pending[0][0].records[0].number:,}. If memory ran out, pass a lower workers=."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _encoded_remotely(
    remote_map: RemoteMap, encoder: Encoder, chunks: Iterator[_Chunk], workers: int | None
) -> Generator[tuple[_Chunk, Encoded], None, None]:
    kept, sent = tee(chunks)
    for encoded in remote_map(partial(_encode_chunk, encoder), sent, workers):
        yield next(kept), encoded


def _encode_chunk(encoder: Encoder, chunk: _Chunk) -> Encoded:
    with on_one_thread():
        return encoder.encode(chunk.records, chunk.place)


_worker_encoder: Encoder


def _start_worker(encoder: Encoder) -> None:
    global _worker_encoder
    _worker_encoder, os.environ[PARALLELISM] = encoder, "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends the pool.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode(records: list[Record], place: str) -> Encoded:
    return _worker_encoder.encode(records, place)
