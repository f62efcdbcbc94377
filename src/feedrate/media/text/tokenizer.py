"""One interface to Hugging Face's tokenizers, and to any function from a text to its tokens."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from feedrate.errors import InputError, summarise
from feedrate.media.text.fingerprint import fingerprint, is_from_transformers

PARALLELISM = "TOKENIZERS_PARALLELISM"
_PROBE = (
    "the and of to a in is that it was",
    "The quick brown fox can't jump  12,345.67 times!\n\tdef f(x): return {x: [x]}",
    "Größe, naïveté, こんにちは, Привет, 🙂",
)


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[list[str]], Sequence[Any]]
    """Returns each text's tokens, with the special ones that the tokenizer adds, and uncut."""
    definition: Any
    """The object that decides the tokens."""
    end_token: int | None = None
    vocabulary_size: int | None = None

    @classmethod
    def of(cls, value: Any) -> "Tokenizer":
        """Accept a tokenizer, its name on the Hub, its folder or file, or a function."""
        if isinstance(value, str | os.PathLike):
            value = _load(os.fspath(value))
        if is_from_transformers(value):
            size = max(value.get_vocab().values()) + 1
            return cls(partial(_by_transformers, value), value, value.eos_token_id, size)
        if type(value).__module__.startswith("tokenizers"):
            own = import_module("tokenizers").Tokenizer.from_str(value.to_str())
            own.no_truncation()
            own.no_padding()
            return cls(partial(_by_tokenizers, own), own, None, max(own.get_vocab().values()) + 1)
        if not callable(value):
            hint = " Pass its method encode." if hasattr(value, "encode") else ""
            raise InputError(
                "tokenizer must be a Hugging Face tokenizer, its name, or a function from a text "
                f"to its tokens, not a {type(value).__name__}.{hint}"
            )
        return cls(partial(_by_function, value), value)

    def fingerprint(self) -> str:
        return fingerprint(self.definition)

    def behaviour(self) -> str:
        """Return a hash of the tokens of a few texts, which shows what `fingerprint` cannot see."""
        found: list[Any] = []
        for text in _PROBE:
            try:
                with on_one_thread():
                    found.append(np.asarray(self.encode([text])[0]).tolist())
            except Exception:  # A small vocabulary may lack these letters.
                found.append(None)
        return fingerprint(found)


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """Keep Hugging Face's threads from starting, or it would warn in every worker forked later."""
    is_unset = PARALLELISM not in os.environ
    os.environ.setdefault(PARALLELISM, "false")
    try:
        yield
    finally:
        if is_unset:
            del os.environ[PARALLELISM]


def _load(name: str) -> Any:
    library = "tokenizers" if os.path.isfile(name) else "transformers"
    try:
        module = import_module(library)
    except ImportError:
        raise InputError(f"loading the tokenizer {name!r} needs `pip install {library}`.") from None
    try:
        if library == "tokenizers":
            return module.Tokenizer.from_file(name)
        return module.AutoTokenizer.from_pretrained(name)
    except Exception as error:
        raise InputError(f"cannot load the tokenizer {name!r}: {summarise(error)}") from None


def _by_transformers(tokenizer: Any, texts: list[str]) -> Any:
    options = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
    return tokenizer(texts, truncation=False, padding=False, **options)["input_ids"]


def _by_tokenizers(tokenizer: Any, texts: list[str]) -> list[Any]:
    return [each.ids for each in tokenizer.encode_batch(texts)]


def _by_function(function: Callable[[str], Any], texts: list[str]) -> list[Any]:
    return [_tokens_in(function(text)) for text in texts]


def _tokens_in(result: Any) -> Any:
    """Unwrap what a function passes on from a Hugging Face tokenizer, or from `str.encode`."""
    if isinstance(result, Mapping):
        return result["input_ids"]
    return list(result) if isinstance(result, bytes) else getattr(result, "ids", result)
