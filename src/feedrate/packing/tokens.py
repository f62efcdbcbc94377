"""`feedrate pack --tokenizer`: tokenises text ahead of training, into a folder of your own."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feedrate.catalog.filtering import Where
from feedrate.catalog.opening import Location, log_notes
from feedrate.datasets.tokens.building import locked, writing
from feedrate.datasets.tokens.locating import MANIFEST, Source, find_files
from feedrate.datasets.tokens.opening import holds_text, make_corpus, make_encoder
from feedrate.datasets.tokens.stored import Manifest, read_manifest
from feedrate.datasets.tokens.texts import Unit
from feedrate.datasets.tokens.tokenizing import SHARD_BYTES, RemoteMap
from feedrate.errors import InputError
from feedrate.media.text.tokenizer import Tokenizer
from feedrate.storage.local import LocalStorage
from feedrate.storage.location import StorageOptions
from feedrate.system.own_folder import size_of
from feedrate.units import format_bytes, format_count, parse_bytes


@dataclass(frozen=True)
class TokenPack:
    """What `feedrate.pack_tokens` wrote. It can be passed wherever its path can."""

    path: str
    """The pack's folder."""
    documents: int
    """The number of documents in it."""
    tokens: int
    """The number of tokens, with the end tokens."""
    shards: int
    """The number of `.bin` files."""
    size_bytes: int
    """The size of all its files."""

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return (
            f"{self.path}: {format_count(self.tokens, 'token')} of "
            f"{format_count(self.documents, 'document')} in {format_count(self.shards, 'shard')}, "
            f"{format_bytes(self.size_bytes)}."
        )


def pack_tokens(
    source: Source,
    destination: Location,
    tokenizer: Any = None,
    column: str = "text",
    *,
    dtype: Any = None,
    end_token: int | None = None,
    prompt_column: str | None = None,
    mask_column: str | None = None,
    documents: Unit = "line",
    where: Where | None = None,
    split: str | None = None,
    config: str | None = None,
    shard_size: int | str = SHARD_BYTES,
    storage_options: StorageOptions | None = None,
    workers: int | None = None,
    ray: bool = False,
    progress: bool = True,
) -> TokenPack:
    """Tokenise text into a folder, which `TokenDataset` opens at any length and with no tokenizer.

    The same call goes on where an interrupted one stopped, and does nothing once it has finished.

    Args:
        source: Text, JSON Lines or Parquet, as `TokenDataset` takes them.
        destination: A local folder that is new or empty.
        tokenizer: As in `TokenDataset`, like all the options that are not listed here.
        shard_size: The size at which a shard is closed.
        ray: Whether to tokenise on a Ray cluster, with `workers` of its CPUs, or all that are free.
            This process reads the text and writes the tokens, so the nodes need no shared path.

    Example:
        ```python
        packed = feedrate.pack_tokens("corpus/", "corpus.tokens", "openai-community/gpt2")
        tokens = feedrate.TokenDataset(packed, 2048)
        ```
    """
    if "://" in os.fspath(destination) or not os.fspath(destination):
        raise InputError(f"the destination must be a folder on this machine: {destination!r}.")
    final, shard_bytes = (
        Path(destination).expanduser().resolve(),
        parse_bytes(shard_size, "shard_size"),
    )
    found = find_files(source, split, config, storage_options)
    log_notes(found.name, *found.notes)
    if not holds_text(found, has_tokenizer=True):
        raise InputError(f"{found.name} holds tokens already. TokenDataset reads them in place.")
    tokenizer = None if tokenizer is None else Tokenizer.of(tokenizer)
    encoder = make_encoder(tokenizer, column, dtype, end_token, prompt_column, mask_column)
    corpus = make_corpus(found, encoder, documents, where, workers)
    plan = corpus.manifest.plan
    if not _finished(final, plan):
        with writing(final), locked(final, (final / MANIFEST).exists):
            if not _finished(final, plan):
                folder = final.with_name(f".{final.name}.packing")
                folder.mkdir(exist_ok=True)
                corpus.write(
                    folder,
                    workers=workers,
                    progress=progress,
                    shard_bytes=shard_bytes,
                    remote_map=_map_on_ray() if ray else None,
                )
                if final.exists():
                    final.rmdir()
                folder.rename(final)
    done = _manifest(final)
    return TokenPack(str(final), done.documents, done.tokens, done.shards, size_of(final))


def _map_on_ray() -> RemoteMap:
    from feedrate.loader.mapping import map_on_ray  # It imports torch, which packing does not need.

    return map_on_ray


def _manifest(folder: Path) -> Manifest:
    return read_manifest(LocalStorage(str(folder)), MANIFEST)


def _finished(folder: Path, plan: str) -> bool:
    """Return whether the folder holds the pack that is asked for. Raise if it cannot take it."""
    if (is_pack := (folder / MANIFEST).exists()) and _manifest(folder).plan == plan:
        return True
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        holds = "another pack" if is_pack else "other data"
        raise InputError(f"{folder} holds {holds}. Remove it yourself, or give a new folder.")
    if os.path.ismount(folder) or folder == Path.cwd():
        raise InputError(f"{folder} cannot be replaced by the pack. Give a folder inside it.")
    return False
