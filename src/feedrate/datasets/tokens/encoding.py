"""Turns records into the tokens that are stored for them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedrate.catalog.texts import Integers
from feedrate.datasets.tokens.texts import Record
from feedrate.errors import InputError, summarise
from feedrate.media.text.tokenizer import Tokenizer


class Encoded(NamedTuple):
    tokens: NDArray[Any]
    sizes: Integers
    """Each document's number of tokens. Empty documents are left out."""
    is_delimited: bool
    """Whether the end token ends each document, and is nowhere else."""


@dataclass(frozen=True)
class Encoder:
    """A record has a text or a list of tokens, and then perhaps a prompt or a mask."""

    tokenizer: Tokenizer | None
    dtype: np.dtype[Any]
    end_token: int | None
    column: str
    prompt_column: str | None
    mask_column: str | None

    @property
    def columns(self) -> list[str]:
        return [self.column, *filter(None, (self.prompt_column, self.mask_column))]

    def encode(self, records: list[Record], place: str) -> Encoded:
        """`place` names the file and its unit, and lacks only a record's number."""
        try:
            documents = self._documents(records)
        except Exception as error:
            for record in records if len(records) > 1 else ():
                self.encode([record], place)
            raise InputError(f"{place} {records[0].number:,}: {summarise(error)}") from error
        sizes = np.array(list(map(len, documents)), np.int64)
        tokens = np.concatenate([np.empty(0, np.int64), *documents])
        end = self.end_token
        is_delimited = end is not None and np.isin(tokens, (end, ~end)).sum() == len(sizes)
        return Encoded(tokens.astype(self.dtype), sizes, bool(is_delimited))

    def _documents(self, records: list[Record]) -> list[Integers]:
        values = [record.values[0] for record in records]
        others = [record.values[-1] for record in records]
        if self.prompt_column:
            documents = self._with_prompts(others, values)
        elif self.mask_column:
            documents = list(map(self._with_mask, self._tokens(values), others))
        else:
            documents = self._tokens(values)
        return [self._ended(each) for each in documents if len(each)]

    def _tokens(self, values: list[Any]) -> list[Integers]:
        texts = self._texts([each for each in values if not isinstance(each, list)], self.column)
        tokenised = iter(self._tokenised(texts) if texts else ())
        return [self._checked(v) if isinstance(v, list) else next(tokenised) for v in values]

    def _texts(self, values: list[Any], column: str) -> list[str]:
        for value in values:
            if not isinstance(value, str):
                what = "null" if value is None else f"a {type(value).__name__}"
                raise InputError(f"the column {column!r} holds {what}, where a text is needed.")
        return values

    def _tokenised(self, texts: list[str]) -> list[Integers]:
        if self.tokenizer is None:
            raise InputError("this is text, which needs a tokenizer. Pass one as tokenizer=.")
        pairs = zip(texts, self.tokenizer.encode(texts), strict=True)
        return [self._checked(tokens if text else []) for text, tokens in pairs]

    def _checked(self, tokens: Any) -> Integers:
        array = np.asarray(tokens)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise InputError(f"tokens must be a list of whole numbers, not {tokens!r:.60}.")
        highest = np.iinfo(self.dtype).max
        if array.size and not 0 <= array.min() <= array.max() <= highest:
            token = array.min() if array.min() < 0 else array.max()
            raise InputError(
                f"the token {token:,} does not fit {self.dtype}, which holds tokens from 0 to "
                f"{highest:,}.{' Pass a wider dtype.' * bool(token > 0)}"
            )
        return array.astype(np.int64)

    def _with_prompts(self, prompts: list[Any], answers: list[Any]) -> list[Integers]:
        """Mask the tokens that a whole document shares with its prompt alone.

        Tokenising an answer by itself would give it other tokens than it has in running text.
        """
        prompts = self._texts(prompts, self.prompt_column or "")
        texts = list(map(str.__add__, prompts, self._texts(answers, self.column)))
        documents = self._tokenised(texts)
        for tokens, prompt in zip(documents, self._tokenised(prompts), strict=True):
            is_shared = np.logical_and.accumulate(tokens[: len(prompt)] == prompt[: len(tokens)])
            tokens[: is_shared.sum()] ^= -1
        return documents

    def _with_mask(self, tokens: Integers, mask: Any) -> Integers:
        if not isinstance(mask, list) or len(mask) != len(tokens) or not set(mask) <= {0, 1}:
            raise InputError(
                f"the column {self.mask_column!r} must hold a 0 or a 1 for each of the "
                f"{len(tokens):,} tokens, not {mask!r:.60}."
            )
        return np.where(mask, tokens, ~tokens)

    def _ended(self, tokens: Integers) -> Integers:
        """Append the end token if it is missing. It has a label if the token before it has."""
        if (end := self.end_token) is None or tokens[-1] in (end, ~end):
            return tokens
        return np.append(tokens, end if tokens[-1] >= 0 else ~end)
