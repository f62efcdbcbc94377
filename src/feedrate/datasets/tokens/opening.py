"""Opens any source as token files, and has it tokenised first if it is text."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from feedrate.catalog.filtering import Where
from feedrate.catalog.names import listed
from feedrate.catalog.opening import log_notes
from feedrate.datasets.tokens.building import CacheDir, cached_folder
from feedrate.datasets.tokens.encoding import Encoder
from feedrate.datasets.tokens.files import TokenFiles, inspect_files, parse_dtype
from feedrate.datasets.tokens.locating import MANIFEST, FoundFiles, Source, find_files, kind_of
from feedrate.datasets.tokens.stored import open_stored, read_manifest
from feedrate.datasets.tokens.texts import Selection, Unit
from feedrate.datasets.tokens.tokenizing import Corpus
from feedrate.errors import InputError
from feedrate.media.text.tokenizer import Tokenizer
from feedrate.storage.local import LocalStorage
from feedrate.storage.location import StorageOptions
from feedrate.storage.remote import RemoteStorage
from feedrate.units import checked_integer


def open_tokens(
    source: Source,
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
    cache_dir: CacheDir = None,
    storage_options: StorageOptions | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> TokenFiles:
    """Open a source. `feedrate.TokenDataset` describes the arguments."""
    found = find_files(source, split, config, storage_options)
    log_notes(found.name, *found.notes)
    tokenizer = None if tokenizer is None else Tokenizer.of(tokenizer)
    if holds_text(found, has_tokenizer=tokenizer is not None):
        encoder = make_encoder(tokenizer, column, dtype, end_token, prompt_column, mask_column)
        corpus = make_corpus(found, encoder, documents, where, workers)
        write = partial(corpus.write, workers=workers, progress=progress)
        storage = LocalStorage(str(cached_folder(cache_dir, corpus.manifest.plan, write)))
        return open_stored(storage, MANIFEST, read_manifest(storage, MANIFEST), found.name)
    if prompt_column or mask_column or where:
        raise InputError(
            f"{found.name} holds tokens, and has no columns to mask or choose them by."
        )
    end_token = None if end_token is None else checked_integer(end_token, "end_token", 0)
    if any(key.rpartition("/")[2] == MANIFEST for key in found.keys):
        tokens = _open_pack(found, tokenizer, end_token)
    else:
        tokens = _open_files(found, tokenizer, parse_dtype(dtype), end_token)
    if isinstance(tokens.storage, RemoteStorage):
        tokens.storage.inventory.freeze()
    return tokens


def holds_text(found: FoundFiles, *, has_tokenizer: bool) -> bool:
    def holds_tokens(key: str) -> bool:
        kind = kind_of(key) or ("text" if has_tokenizer else "tokens")
        return kind == "tokens" or key.rpartition("/")[2] == MANIFEST

    texts = [key for key in found.keys if not holds_tokens(key)]
    if texts and (others := set(found.keys) - set(texts)):
        raise InputError(
            f"{found.name} has both text ({listed(texts, 2)}) and tokens ({listed(others, 2)}). "
            "Give each its own dataset, and pass those to feedrate.mix."
        )
    return bool(texts)


def make_encoder(
    tokenizer: Tokenizer | None,
    column: str,
    dtype: Any,
    end_token: int | None,
    prompt_column: str | None,
    mask_column: str | None,
) -> Encoder:
    """Choose the end token and the type to store. Masks need a type with a sign."""
    if prompt_column and mask_column:
        raise InputError("pass prompt_column for texts, or mask_column for tokens, but not both.")
    if end_token is None:
        end_token = tokenizer.end_token if tokenizer else None
    size, has_masks = tokenizer and tokenizer.vocabulary_size, bool(prompt_column or mask_column)
    is_small = size and size <= 2**16 and not has_masks
    stored_as = parse_dtype(dtype) or np.dtype(np.uint16 if is_small else np.int32)
    allowed = ("int16", "int32", "int64", *(() if has_masks else ("uint8", "uint16")))
    if stored_as.name not in allowed:
        raise InputError(f"these tokens can be stored as {listed(allowed)}, not as {stored_as}.")
    if end_token is not None:
        end_token = _checked_end_token(end_token, stored_as, size or None)
    return Encoder(tokenizer, stored_as, end_token, column, prompt_column, mask_column)


def make_corpus(
    found: FoundFiles, encoder: Encoder, unit: Unit, where: Where | None, workers: int | None
) -> Corpus:
    if workers is not None and checked_integer(workers, "workers", 1) > 1024:
        raise InputError(f"workers must be 1,024 at most: {workers}")
    if encoder.tokenizer and encoder.end_token is None:
        log_notes(found.name, "No token marks the end of a document. To add one, pass end_token=.")
    return Corpus(found, encoder, Selection(encoder.columns, unit, where))


def _checked_end_token(token: int, dtype: np.dtype[Any], vocabulary_size: int | None) -> int:
    highest = min(np.iinfo(dtype).max, (vocabulary_size or 2**32) - 1)
    if (token := checked_integer(token, "end_token", 0)) > highest:
        raise InputError(
            f"the end token {token:,} cannot be among these tokens, which are stored as {dtype} "
            f"and go up to {highest:,}."
        )
    return token


def _open_pack(found: FoundFiles, tokenizer: Tokenizer | None, end_token: int | None) -> TokenFiles:
    if len(found.keys) > 1:
        raise InputError("give each pack its own dataset, and pass those to feedrate.mix.")
    manifest = read_manifest(found.storage, found.keys[0])
    if tokenizer and manifest.tokenizer not in (None, tokenizer.behaviour()):
        raise InputError(f"{found.name} was packed with another tokenizer. Pack the text again.")
    if end_token not in (None, manifest.end_token):
        raise InputError(f"{found.name} was packed with end_token={manifest.end_token}.")
    return open_stored(found.storage, found.keys[0], manifest, found.name)


def _open_files(
    found: FoundFiles, tokenizer: Tokenizer | None, dtype: np.dtype[Any] | None, end: int | None
) -> TokenFiles:
    """An index says where documents start, unless the caller names an end token."""
    tokens = TokenFiles(found.storage, found.name, inspect_files(found.storage, found.keys, dtype))
    bare = [each.key for each in tokens.files if each.index is None]
    uses_index = end is None and not bare
    if end is None and tokenizer:
        end = tokenizer.end_token
    if end is None and 0 < len(bare) < len(tokens.files):
        raise InputError(
            f"in {found.name}, there is no .idx file for {listed(bare, 3)}, though the other files "
            "have one. Add it, or pass end_token=."
        )
    size = tokenizer.vocabulary_size if tokenizer else None
    end = None if end is None else _checked_end_token(end, tokens.dtype, size)
    return replace(tokens, end_token=end, uses_index=uses_index, vocabulary_size=size)
