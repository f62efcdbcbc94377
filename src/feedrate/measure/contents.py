"""What batches hold beside samples: tokens, seconds of audio, and padding."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from feedrate.measure.batches import arrays_in
from feedrate.units import format_rate

_TOKENS, _MASK = "input_ids", "attention_mask"
_RATE_NAMES = ("sample_rate", "sampling_rate")
_USUAL_RATES = frozenset({8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000, 96000})
_MOST_CHANNELS = 8


@dataclass(frozen=True)
class Contents:
    """Sums over some batches. What does not apply to them is 0."""

    samples: int = 0
    tokens: int = 0
    """Without the padding."""
    audio_seconds: float = 0
    values: int = 0
    """The numbers of the samples' own, in the array that was padded."""
    padded_values: int = 0
    """The same with the padding."""

    def __add__(self, other: "Contents") -> "Contents":
        return Contents(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def __bool__(self) -> bool:
        return bool(self.samples and (self.tokens or self.audio_seconds or self.padded_values))

    @property
    def padding(self) -> float | None:
        """The share of a batch that is padding, from 0 to 1, if it is known."""
        return 1 - self.values / self.padded_values if self.padded_values else None

    def describe(self, samples_per_second: float) -> str:
        """
        >>> Contents(4, tokens=30, values=30, padded_values=40).describe(100)
        '100 samples/s are 750 tokens/s. 25% of a batch is padding.'
        """
        amounts = {"tokens/s": self.tokens, "s of audio a second": self.audio_seconds}
        rates = " and ".join(
            f"{format_rate(amount * samples_per_second / self.samples)} {unit}"
            for unit, amount in amounts.items()
            if amount
        )
        sentences = [f"{format_rate(samples_per_second)} samples/s are {rates}."] * bool(rates)
        sentences += [f"{self.padding:.0%} of a batch is padding."] if self.padding else []
        return " ".join(sentences)


def contents_of(
    batch: Any, count: int, samples: Sequence[Any] = (), rate: int | None = None
) -> Contents:
    """Look at a batch of `count` samples, and at those `samples` if they are known. Never raises.

    `rate` is the sample rate of a dataset's audio, for samples that do not carry theirs.
    """
    with contextlib.suppress(Exception):  # The objects are the user's, and may be anything.
        if isinstance(batch, Mapping) and _TOKENS in batch:
            return _text(batch, count, samples)
        arrays = [max(arrays_in(each), key=_size) for each in samples]
        if arrays:
            seconds = _audio_seconds(arrays, _rate_in(samples) or rate)
            return Contents(count, 0, seconds, *_padding(batch, arrays))
    return Contents(count)


def sample_rate_of(dataset: Any) -> int | None:
    with contextlib.suppress(Exception):
        for each in (dataset, getattr(dataset, "dataset", None)):
            for name in _RATE_NAMES:
                if isinstance(rate := getattr(each, name, None), int):
                    return rate
    return None


def _text(batch: Mapping[str, Any], count: int, samples: Sequence[Any]) -> Contents:
    padded, mask = _size(batch[_TOKENS]), batch.get(_MASK)
    if getattr(mask, "ndim", 0) == 2 and not getattr(mask, "is_cuda", False):
        tokens = int((mask != 0).sum())  # type: ignore[union-attr]
    elif samples and all(isinstance(each, Mapping) and _TOKENS in each for each in samples):
        tokens = min(sum(_size(each[_TOKENS]) for each in samples), padded)
    else:
        return Contents(count, padded)
    return Contents(count, tokens, 0, tokens, padded)


def _padding(batch: Any, arrays: list[Any]) -> tuple[int, int]:
    """Samples of several sizes were padded if they now lie in rows as long as the longest."""
    sizes, stacked = list(map(_size, arrays)), max(arrays_in(batch), key=_size)
    longest = math.prod(map(max, zip(*(each.shape for each in arrays), strict=True)))
    is_stacked = len(stacked.shape) == len(arrays[0].shape) + 1
    row = _size(stacked) / len(sizes)  # It may be rounded up to some multiple.
    is_padded = len(set(sizes)) > 1 and is_stacked and longest <= row <= 1.25 * longest + 64
    return (sum(sizes), _size(stacked)) if is_padded else (0, 0)


def _audio_seconds(arrays: list[Any], rate: int | None) -> float:
    """A spectrogram is not counted, since its frames have another rate."""
    are_waveforms = all(_size(each) <= _MOST_CHANNELS * max(each.shape) for each in arrays)
    return sum(max(each.shape) for each in arrays) / rate if rate and are_waveforms else 0


def _rate_in(samples: Sequence[Any]) -> int | None:
    """The rate that all samples name, or have second, as torchaudio's datasets do."""

    def rate(sample: Any) -> Any:
        if isinstance(sample, Mapping):
            inner = (each for each in sample.values() if isinstance(each, Mapping))
            named = (each.get(name) for each in (sample, *inner) for name in _RATE_NAMES)
            return next(filter(None, named), None)
        second = sample[1] if isinstance(sample, tuple) and len(sample) > 1 else None
        return second if isinstance(second, int) and second in _USUAL_RATES else None

    first, *others = {rate(each) for each in samples}
    return int(first) if first and not others else None


def _size(value: Any) -> int:
    if hasattr(value, "shape"):
        return math.prod(value.shape)
    return len(value) if not value or isinstance(value[0], int) else sum(map(_size, value))
