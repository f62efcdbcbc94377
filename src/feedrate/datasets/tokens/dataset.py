"""`feedrate.TokenDataset`."""

import contextlib
import operator
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from feedrate.catalog.filtering import Where
from feedrate.catalog.opening import log_notes
from feedrate.catalog.texts import Integers
from feedrate.datasets.base import GetItems, unless_forwarded
from feedrate.datasets.ordering.permutation import permute
from feedrate.datasets.tokens.building import CacheDir
from feedrate.datasets.tokens.documents import Documents
from feedrate.datasets.tokens.locating import Source
from feedrate.datasets.tokens.opening import open_tokens
from feedrate.datasets.tokens.packing import Concatenated, Fitted
from feedrate.datasets.tokens.reading import TokenReader
from feedrate.datasets.tokens.texts import Unit
from feedrate.errors import InputError
from feedrate.media.text.sequences import FILE, PLACE, separate_documents
from feedrate.protocols.batch_source import RowWriter
from feedrate.protocols.joining import Allocate, allocate_private
from feedrate.protocols.samplers import ComputedShuffle
from feedrate.report.text import printable
from feedrate.storage.location import StorageOptions
from feedrate.storage.per_process import per_process
from feedrate.storage.read_ahead import samples_ahead
from feedrate.storage.remote import RemoteStorage
from feedrate.storage.traffic import Traffic
from feedrate.units import checked_integer, format_count

OUTPUTS = ("input_ids", "position_ids", "labels")
MAX_LENGTH = 2**24
_WORTH_A_THREAD = 2**18  # Numbers to write. Waking a thread takes as long as a third of these.


class TokenDataset(Dataset[dict[str, torch.Tensor]], RowWriter, ComputedShuffle):
    """Sequences of tokens of one length, for training a language model.

    An item is a dict of three int64 tensors. `position_ids` start from 0 in each document, and
    `labels` are the `input_ids` with -100 for each document's first token, for prompts and for
    padding. That is how transformers keeps packed documents apart.

    Files of tokens are read in place. Text is tokenised once, and kept until it or the tokenizer
    changes. `feedrate.DataLoader` shuffles the sequences without storing their order, so it starts
    and resumes at once.

    Args:
        source: A file, a folder, a pattern with `*`, or a list of those, as paths or URLs. Tokens
            are in Megatron's `.bin` and `.idx`, a flat `.bin`, `.npy` or a pack. Text is in text
            files, JSON Lines or CSV, all of which may be compressed, or in Parquet or Arrow.
        length: The number of tokens in a sequence.
        tokenizer: A Hugging Face tokenizer or its name, or a function from a text to its tokens.
            For files of tokens, it gives the end token and the highest token that is valid.
        column: The column of texts, or of lists of tokens.
        packing: "concat" joins all documents and cuts them into sequences. "fit" keeps a document
            whole unless it is longer than a sequence. Neither drops a token.
        dtype: The type of the tokens in a file that does not state it, such as "uint16". For text,
            the type to store them as.
        end_token: The token that ends a document, and pads a sequence. By default it is the
            tokenizer's. If it is given for Megatron's files, it decides in place of their index.
        prompt_column: A column whose text comes before that of `column`, and gets no labels.
        mask_column: For a column of tokens, the column that has a 1 for each token with a label.
        documents: What a document is in a text file: a "line", a "paragraph" or the "file".
        outputs: The keys of an item, if fewer than all three are needed.
        where: The rows of text to keep: `{"language": ["en"]}`, or a predicate on a row's dict.
        split: The split to read, by the files' names or the dataset's card. By default, train.
        config: The configuration to read, in a Hugging Face repository that has several.
        cache_dir: Where to keep tokenised text, and the sequences that were fetched from a store.
            Without it, tokenised text goes into feedrate's own folder.
        cache_size: The most that sequences from a store may take there, such as "50GB".
        storage_options: The options of the object store.
        workers: The number of processes that tokenise. By default there is one for each CPU.
        progress: Whether to report the progress of tokenising on standard error.

    Attributes:
        length: The number of tokens in a sequence.
        tokens: The number of tokens in all, without padding.
        padding: The share of the sequences that is padding.
        split_documents: How many documents "fit" had to cut, since they are longer than `length`.
        end_token: The end token, or None if it is unknown.

    Example:
        ```python
        tokens = feedrate.TokenDataset("corpus/", 2048, "openai-community/gpt2")
        for batch in feedrate.DataLoader(tokens, batch_size=8, shuffle=True):
            loss = model(**batch, use_cache=False).loss
        ```
    """

    constant_attributes = frozenset({"_files", "_documents", "_packing", "_reader"})
    is_deterministic = True

    def __init__(
        self,
        source: Source,
        length: int,
        tokenizer: Any = None,
        column: str = "text",
        packing: Literal["concat", "fit"] = "concat",
        *,
        dtype: Any = None,
        end_token: int | None = None,
        prompt_column: str | None = None,
        mask_column: str | None = None,
        documents: Unit = "line",
        outputs: Sequence[str] = OUTPUTS,
        where: Where | None = None,
        split: str | None = None,
        config: str | None = None,
        cache_dir: CacheDir = None,
        cache_size: int | str | None = None,
        storage_options: StorageOptions | None = None,
        workers: int | None = None,
        progress: bool = True,
    ) -> None:
        self.length = length = checked_integer(length, "length", 1)
        if length > MAX_LENGTH:
            raise InputError(f"length must be {MAX_LENGTH:,} at most: {length:,}")
        if packing not in ("concat", "fit"):
            raise InputError(f'packing must be "concat" or "fit": {packing!r}')
        self._outputs = _parse_outputs(outputs)
        self._files = files = open_tokens(
            *(source, tokenizer, column),
            dtype=dtype,
            end_token=end_token,
            prompt_column=prompt_column,
            mask_column=mask_column,
            documents=documents,
            where=where,
            split=split,
            config=config,
            cache_dir=cache_dir,
            storage_options=storage_options,
            workers=workers,
            progress=progress,
        )
        self._documents = Documents(files, cache_dir)
        self._is_fitted = packing == "fit"
        self._packing = (
            Fitted(files, length, self._documents, cache_dir)
            if self._is_fitted
            else Concatenated(files, length)
        )
        self._reader = TokenReader(files, self._packing, cache_dir, cache_size)
        if self._reader.fetcher:
            self.samples_ahead = samples_ahead(self._reader.fetcher.size_bytes)
        self._separates = files.has_masks or self._outputs != OUTPUTS[:1]
        self.batch_form = length, self._outputs
        self.tokens, self.end_token = files.tokens, files.end_token
        self.padding = 1 - files.tokens / (self._packing.sequences * length)
        self.split_documents = self._packing.split_documents
        if self.split_documents:
            log_notes(files.name, self._describe_splits())

    def __len__(self) -> int:
        return self._packing.sequences

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        row = self._row(index)
        try:
            batch = self._load([row], allocate_private)
        except InputError as error:
            raise type(error)(f"cannot read sequence {row:,}: {error}") from None
        return {name: tensor[0] for name, tensor in batch.items()}

    def __repr__(self) -> str:
        files, end = self._files, f"each token {self.end_token}"
        where = "by the index" if files.uses_index else f"at {end}"
        lines = [
            f"{type(self).__name__}: {format_count(len(self), 'sequence')} of {self.length:,}, "
            f"from {files.name!r}",
            f"{format_count(self.tokens, 'token')} as {files.dtype} in "
            f"{format_count(len(files.files), 'file')}, with {self.padding:.2%} padding.",
            f"Documents end {where}."
            if self._documents.are_known
            else "Each sequence counts as one document, since there is no end_token.",
            self._describe_splits() if self.split_documents else "",
        ]
        return "\n  ".join(map(printable, filter(None, lines)))

    def fill_batch(self, keys: Sequence[int], allocate: Allocate) -> dict[str, torch.Tensor]:
        """Write those sequences straight into a batch. See `BatchSource`."""
        return self._load(keys[:], allocate)

    def empty_batch(self, size: int, allocate: Allocate) -> dict[str, torch.Tensor]:
        return {name: allocate((size, self.length), torch.int64) for name in self._outputs}

    def fill_rows(self, keys: Sequence[int], rows: Integers | None, batch: Any) -> None:
        arrays = {name: tensor.numpy().ravel() for name, tensor in batch.items()}
        written = [
            arrays[name] if name in arrays else np.empty_like(arrays["input_ids"])
            for name in (OUTPUTS if self._separates else OUTPUTS[:1])
        ]
        half = len(keys) // 2
        # One core cannot use all of the memory's bandwidth. In a worker, torch has one thread.
        if half * self.length * len(written) < _WORTH_A_THREAD or torch.get_num_threads() == 1:
            return self._write(keys, rows, *written)
        if rows is None:  # Slices of the batch cost less than placing each row.
            cut = half * self.length
            first: Any = None, *(each[:cut] for each in written)
            second: Any = None, *(each[cut:] for each in written)
        else:
            first, second = (rows[:half], *written), (rows[half:], *written)
        helper = per_process(self._reader, "helper", lambda: ThreadPoolExecutor(1))
        rest = helper.submit(self._write, keys[half:], *second)
        try:
            self._write(keys[:half], *first)
        finally:
            rest.result()  # The batch's memory may be used again as soon as this call has failed.

    def read_ahead(self, keys: Sequence[int]) -> None:
        """Start to fetch those sequences, if they are in an object store. See `BatchSource`."""
        self._request(keys, now=False)

    @property
    def traffic(self) -> Traffic | None:
        """What the dataset and its workers have fetched so far, or None on a disk."""
        storage = self._files.storage
        return storage.counters.read() if isinstance(storage, RemoteStorage) else None

    @property
    def __getitems__(self) -> GetItems | None:
        """The function with which a loader requests a batch's remote sequences concurrently."""
        return unless_forwarded(self._get_concurrently) if self.samples_ahead else None

    def shuffled(self, positions: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
        """Return the indices at those positions of the shuffle with that seed."""
        return permute(positions, len(self), seed % 2**62)

    def sample_path(self, key: int) -> str:
        """Return the path or URL of the file in which a sequence begins."""
        return self._files.locate(
            self._files.files[self._packing.pieces([self._row(key)])[0, FILE]]
        )

    def _row(self, index: int) -> int:
        count = self._packing.sequences
        if not -count <= (index := operator.index(index)) < count:
            raise IndexError(f"there is no sequence {index} among {count:,}.")
        return index % count

    def _get_concurrently(self, indices: Sequence[int]) -> list[Any]:
        self._request(indices, now=True)
        return [self[index] for index in indices]

    def _request(self, keys: Sequence[int], *, now: bool) -> None:
        with contextlib.suppress(IndexError, TypeError):  # A subclass may have keys of its own.
            if self._reader.fetcher:
                self._reader.fetcher.request(list(map(self._row, keys)), now=now)

    def _load(self, keys: Sequence[int], allocate: Allocate) -> dict[str, torch.Tensor]:
        self.fill_rows(keys, None, batch := self.empty_batch(len(keys), allocate))
        return batch

    def _write(
        self, keys: Sequence[int], rows: Integers | None, tokens: NDArray[np.int64], *others: Any
    ) -> None:
        """Write the tokens, and the positions and the labels if there are arrays for them."""
        pieces = self._reader.read(keys, rows, tokens)
        if others:
            starts = np.zeros(len(tokens), np.uint8)
            if self._is_fitted:
                starts[pieces[:, PLACE]] = 1
            self._documents.flag_starts(pieces, starts)
            end_token = self._documents.end_token
            separate_documents(tokens, pieces, starts, self.length, end_token, *others)

    def _describe_splits(self) -> str:
        return (
            f"{format_count(self.split_documents, 'document')} of over {self.length:,} tokens had "
            "to be cut into several sequences."
        )


def _parse_outputs(outputs: Sequence[str]) -> tuple[str, ...]:
    names = (outputs,) if isinstance(outputs, str) else tuple(outputs)
    if "input_ids" not in names or not set(names) <= set(OUTPUTS):
        raise InputError(
            f'outputs must have "input_ids", and may have "position_ids" and "labels": {outputs!r}'
        )
    return tuple(name for name in OUTPUTS if name in names)
