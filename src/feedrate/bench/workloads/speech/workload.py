"""The speech workload, and its stand-in."""

import io
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from feedrate.bench.result import Fault
from feedrate.bench.workloads.base import BATCHES_PER_CPU, WorkloadRequest
from feedrate.bench.workloads.media import SOURCE_OPTIONS, MediaWorkload
from feedrate.bench.workloads.selection import UnsuitableError
from feedrate.bench.workloads.speech import buckets, generated
from feedrate.bench.workloads.verification import (
    BadBatchError,
    SampleIds,
    check_tensor,
    distinct,
    identity_faults,
    joined_ids,
    verify_one_epoch,
    verify_two_epochs,
)
from feedrate.catalog.names import AUDIO
from feedrate.catalog.texts import Integers
from feedrate.errors import DecodeError

Waveform = NDArray[np.float32]

_BATCH_SIZE = 32
_MOST_GENERATED = 2048
_MOST_SECONDS = 60
_POOL_BATCHES = 8
_LOUDNESS_UNIT = 1e-6
_DELAY_SECONDS = 0.1  # Decoders of MP3 and Opus may keep more or less of the encoder's delay.


@dataclass(frozen=True)
class UtteranceRecipe:
    """Whole recordings, as the mean of their channels, at one sample rate."""

    sample_rate: int = 16_000

    def __str__(self) -> str:
        return (
            f"mono float32 at {self.sample_rate:,} Hz, padded in batches of like length, whose "
            "size is the average"
        )


class RecordingFacts(NamedTuple):
    """What a manifest could say of a recording. Every loader is given it."""

    frames: int
    sample_rate: int
    channels: int
    length: int
    """Its frames at the recipe's sample rate."""
    loudness: int


@dataclass(frozen=True, eq=False, kw_only=True)
class SpeechWorkload(MediaWorkload):
    """Utterances in batches of like length, which hold as many as fit the `budget`.

    A batch is three tensors: float32 waveforms of shape `(batch, 1, longest)`, padded with zeros;
    the samples' indices; and their lengths. The last two are int64.

    Example:
        ```python
        for indices in data.batch_sampler():
            batch = data.collate([(data.decode(data.read(i)), i) for i in indices])
        ```
    """

    name, noun = "speech", "recording"
    file_types = AUDIO
    kinds = ("speech",)
    libraries = ("soundfile", "soxr")
    decoder = "soundfile"
    has_fixed_batch_size = False
    selecting_options = ("sample_rate",)
    option_names = (*selecting_options, *SOURCE_OPTIONS)

    recipe: UtteranceRecipe

    @classmethod
    def open(cls, request: WorkloadRequest) -> Self:
        recipe = UtteranceRecipe(request.options.get("sample_rate", UtteranceRecipe.sample_rate))
        batch_size = request.batch_size or _BATCH_SIZE
        usual = max(BATCHES_PER_CPU * request.cpus * batch_size, 2048)
        count = int(min(request.samples or usual, _MOST_GENERATED))
        source = cls.source(request, partial(generated.noise_recordings, count))
        inspect = partial(_inspect, recipe)
        return cls.of_files(source, request, inspect, usual, recipe=recipe, batch_size=batch_size)

    @property
    def modules(self) -> Sequence[str]:
        return self.libraries

    def __getitem__(self, index: int) -> tuple[Waveform, int]:
        return self.decode(self.path(index)), index

    def decode(self, file: str | bytes) -> Waveform:
        """Decode a path or a file's bytes by the recipe, with soundfile and soxr."""
        return _decode(file, self.recipe)

    def recording(self, index: int) -> RecordingFacts:
        """Return a file's frames, sample rate and channels."""
        return RecordingFacts(*self.facts_of(index).tolist())

    @cached_property
    def lengths(self) -> Integers:
        """Each sample's length at the recipe's sample rate."""
        table = self.facts.reshape(-1, len(RecordingFacts._fields))
        return np.resize(table[:, RecordingFacts._fields.index("length")], len(self))

    @cached_property
    def budget(self) -> int:
        """The most that a batch's count times its longest length may be."""
        return int(max(self.batch_size * self.lengths.mean(), self.lengths.max()))

    def bucketed(self, indices: Sequence[int]) -> list[list[int]]:
        """Cut some shuffled indices into batches of like length, in a random order."""
        return buckets.bucketed(indices, self.lengths, self.budget)

    def batch_sampler(self) -> Iterable[list[int]]:
        return buckets.BucketedEpochs(self.lengths, self.budget, self.rank, self.ranks, self.seed)

    @property
    def shuffle_buffer(self) -> int:
        return max(super().shuffle_buffer, _POOL_BATCHES * self.batch_size)

    def shards(self) -> list[range]:
        """Split the samples into parts of equal duration, so that ranks get equal work."""
        ends, count = self.lengths.cumsum(), min(len(self), self.shard_count)
        cuts = np.searchsorted(ends, ends[-1] * np.arange(1, count) / count).tolist()
        return [range(*each) for each in pairwise(sorted({0, *cuts, len(self)}))]

    def collate(self, samples: list[tuple[Waveform, int]]) -> Any:
        """Pad the waveforms. In a worker that is done in shared memory, as torch's collate does."""
        import torch
        from torch.utils.data import get_worker_info

        from feedrate.torch_internals import shared_floats

        lengths = [len(waveform) for waveform, _ in samples]
        shape = (len(samples), 1, max(lengths))
        padded = shared_floats(shape) if get_worker_info() else torch.empty(shape)
        for row, (waveform, _) in zip(padded.numpy(), samples, strict=True):
            row[0, : len(waveform)], row[0, len(waveform) :] = waveform, 0
        return [padded, torch.tensor([index for _, index in samples]), torch.tensor(lengths)]

    @cached_property
    def batch_bytes(self) -> int:
        return 4 * self.budget

    @property
    def usual_batch_sizes(self) -> tuple[int, ...]:
        return (8, 32, 64)

    def check_batch(self, batch: Any) -> None:
        count = self.check_fields(batch, "waveforms", "indices", "lengths")
        check_tensor(batch[2], "lengths", "int64", (count,))
        check_tensor(batch[0], "waveforms", "float32", (count, 1, int(batch[2].max())))
        rows = zip(batch[0].cpu().numpy()[:, 0], batch[1].tolist(), batch[2].tolist(), strict=True)
        for row, index, length in rows:
            if row[length:].any():
                raise BadBatchError("range", "the padding is not all zeros")
            self._check_waveform(row[:length], index)

    def verify(self, loader: Iterable[Any]) -> list[Fault]:
        own: list[SampleIds] = []
        if faults := verify_one_epoch(loader, self, lambda batch: own.append(_ids(batch))):
            return faults
        is_long = len(self) >= _POOL_BATCHES * self.cpus * self.ranks * self.batch_size
        batches = _chained(self.all_ranks.gather(own))
        return list(buckets.size_faults(batches, self.lengths, self.budget, is_long=is_long))

    def marked(self) -> "MarkedSpeech":
        files = generated.marked_recordings()
        return self.stand_in(MarkedSpeech, files, partial(_inspect, self.recipe))

    def _check_waveform(self, waveform: Waveform, index: int) -> None:
        own = self.recording(index)
        if abs(len(waveform) - own.length) > _DELAY_SECONDS * self.recipe.sample_rate:
            message = f"{self.path(index)} comes with {len(waveform):,} frames, not {own.length:,}"
            raise BadBatchError("segment", message)
        loudness = own.loudness * _LOUDNESS_UNIT
        if not abs(_loudness(waveform, own.length) - loudness) < 0.15 * loudness + 1e-3:
            raise BadBatchError("range", f"the waveform of {self.path(index)} is not its own")


class MarkedSpeech(SpeechWorkload):
    """Generated recordings, each of whose values is known."""

    def verify(self, loader: Iterable[Any]) -> list[Fault]:
        return verify_two_epochs(loader, self, lambda batch: [_ids(batch)], _chained, self._judge)

    def _judge(self, first: list[SampleIds], second: list[SampleIds]) -> list[Fault]:
        identity = (identity_faults(joined_ids(epoch), self) for epoch in (first, second))
        return distinct(chain(*identity)) or [*buckets.shuffle_faults(first, second, self.lengths)]

    def _check_waveform(self, waveform: Waveform, index: int) -> None:
        own = generated.marked_signal(self.file_number(index), self.recipe.sample_rate)
        if abs(len(waveform) - len(own)) > 1:  # Resamplers round differently.
            message = f"a recording comes with {len(waveform):,} frames, not {len(own):,}"
            raise BadBatchError("segment", message)
        if not np.abs(waveform[: len(own) - 1] - own[:-1]).max() < 0.03:
            message = "a waveform is not its recording's: it is another's, shifted or scaled"
            raise BadBatchError("segment", message)


def _decode(file: str | bytes, recipe: UtteranceRecipe) -> Waveform:
    import soundfile
    import soxr

    source = io.BytesIO(file) if isinstance(file, bytes) else os.fsencode(file)
    values, rate = soundfile.read(source, dtype="float32")
    if values.ndim > 1:
        values = sum(values.T) / values.shape[1]  # NumPy's mean is slow along so short an axis.
    waveform: Waveform = (
        values if rate == recipe.sample_rate else soxr.resample(values, rate, recipe.sample_rate)
    )
    return waveform


def _inspect(recipe: UtteranceRecipe, _row: int, file: bytes) -> Integers:
    """Decode a file, and return the numbers of its `RecordingFacts`."""
    import soundfile

    from feedrate.media.audio.decoding import open_audio

    with open_audio(io.BytesIO(file)) as decoder:  # soundfile takes a cut file for a short one.
        if decoder.header.length > _MOST_SECONDS * decoder.header.sample_rate:
            raise UnsuitableError(f"longer than {_MOST_SECONDS} s")
    try:
        header = soundfile.info(io.BytesIO(file))
    except soundfile.LibsndfileError:
        raise UnsuitableError("in a format that soundfile does not read") from None
    try:
        waveform = _decode(file, recipe)
    except soundfile.LibsndfileError as error:
        raise DecodeError(f"it is damaged: {error.error_string.rstrip('.')}") from None
    loudness = round(_loudness(waveform, len(waveform)) / _LOUDNESS_UNIT)
    return np.array([header.frames, header.samplerate, header.channels, len(waveform), loudness])


def _loudness(waveform: Waveform, length: int) -> float:
    return float(np.sqrt(np.square(waveform).sum() / length))


def _ids(batch: Any) -> SampleIds:
    return np.array(batch[1].tolist(), np.int64)


def _chained(parts: Sequence[list[SampleIds]]) -> list[SampleIds]:
    return list(chain(*parts))
