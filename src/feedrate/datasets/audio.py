"""`feedrate.AudioDataset`."""

import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, Literal, NamedTuple, Unpack

import numpy as np
import torch
from torch.utils.data import default_collate

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.columns import first_true
from feedrate.catalog.filtering import Where
from feedrate.catalog.opening import Location
from feedrate.catalog.request import SourceOptions
from feedrate.catalog.segments import Seconds, segments_of, stated_durations
from feedrate.catalog.texts import Integers
from feedrate.datasets.indexes import FileIndexes
from feedrate.datasets.media import MediaDataset
from feedrate.errors import DecodeError, InputError, redact
from feedrate.media.audio.base import AudioDecoder, Samples, check_size, empty_samples
from feedrate.media.audio.decoding import open_audio
from feedrate.media.audio.waveform import Waveform, checked_sample_rate, checked_seconds
from feedrate.media.mediums.audio import MEDIUM
from feedrate.protocols.joining import Allocate
from feedrate.storage.location import StorageOptions
from feedrate.units import format_count

_RATES_LOOKED_AT = 8
_MAX_OVERRUN_SECONDS = 0.5  # Manifests round their times, and tools differ on an MP3's length.


class PaddedWaveforms(NamedTuple):
    waveforms: torch.Tensor
    lengths: list[int]
    targets: list[Any]


class AudioDataset(MediaDataset):
    """A dataset of `(waveform, target)` pairs. A waveform is float32, channels x time.

    It reads WAV, FLAC, MP3, Opus, Vorbis, M4A, AIFF and SPHERE, and decodes only what a sample
    needs. All but plain WAV need `pip install "feedrate[audio]"`, and so does resampling.

    Args:
        source: Class folders, a flat folder, a manifest such as NeMo's, a Hugging Face folder,
            Parquet or Arrow, tar shards or a pack; as a path or a URL.
        transform: Gets each waveform.
        sample_rate: The rate to resample to, in Hz. Without it, all the files must have one rate.
        duration: The seconds to take from each recording. By default it is taken whole.
        start: Where those seconds begin: "random", or a time in seconds.
        pad: Whether a recording that is shorter than `duration` gets silence at its end.
        mono: Whether to average the channels.
        segments: Whether a manifest's `offset` and `duration`, or its `start` and `end`, give the
            part of the file that is the recording. They are in seconds.
        target_transform: Gets the target: by default a class number, or else the transcript.
        where: The samples to keep: `{"speaker": [19, 26]}`, or a predicate on a dict of a sample's
            metadata.
        cache_dir: A folder to keep files in, for later epochs and jobs.
        cache_size: The most that the cache may hold, such as "50GB".
        storage_options: An object store's options, such as `{"endpoint_url": ..., "profile": ...}`.
        rescan: Whether to list the source and read its headers again, even if it looks unchanged.
        **options: `label`, `target`, `classes`, `split` and the other options with which
            `ImageDataset` chooses its targets.

    Attributes:
        sample_rate: The rate of every waveform.

    Example:
        ```python
        speech = feedrate.AudioDataset("train_manifest.json", sample_rate=16_000, target="text")
        waveform, text = speech[0]
        ```
    """

    constant_attributes = MediaDataset.constant_attributes | {"_indexes", "_segments"}

    def __init__(
        self,
        source: Location | Catalog,
        transform: Callable[[torch.Tensor], Any] | None = None,
        sample_rate: int | None = None,
        duration: float | None = None,
        *,
        start: float | Literal["random"] = "random",
        pad: bool = True,
        mono: bool = False,
        segments: bool = True,
        target_transform: Callable[[Any], Any] | None = None,
        where: Where | None = None,
        cache_dir: Location | None = None,
        cache_size: int | str | None = None,
        storage_options: StorageOptions | None = None,
        rescan: bool = False,
        **options: Unpack[SourceOptions],
    ) -> None:
        sample_rate = checked_sample_rate(sample_rate)
        if duration is not None and not checked_seconds(duration, "duration"):
            raise InputError("duration must be above 0 seconds.")
        self.start = start if start == "random" else checked_seconds(start, "a stated start")
        self.duration, self.pad, self.mono = duration, pad, mono
        super().__init__(
            source,
            MEDIUM.file_types,
            options,
            transform=transform,
            target_transform=target_transform,
            where=where,
            cache_dir=cache_dir,
            cache_size=cache_size,
            storage_options=storage_options,
            rescan=rescan,
        )
        MEDIUM.prepare(transform)
        self._segments = segments_of(self._catalog) if segments else None
        self.reads_parts = self._segments is not None or duration is not None or bool(self._offset)
        self._indexes = FileIndexes(self._reader, MEDIUM, rescan)
        self._resamples = sample_rate is not None
        self.sample_rate = sample_rate or self._shared_rate()

    def __repr__(self) -> str:
        start = "a random start" if self.start == "random" else f"{self.start:g} s"
        crop = f", {self.duration:g} s from {start}" if self.duration else ""
        return f"{super().__repr__()}\n  {self.sample_rate:,} Hz{', mono' * self.mono}{crop}"

    @property
    def durations(self) -> Seconds:
        """The seconds of each waveform, for `BucketSampler`.

        They come from the manifest, or else from the files' headers, which are read only once. A
        file whose header cannot be read has 0, and raises its error when it is loaded.
        """
        rows = self._rows
        if self.duration and self.pad:
            return np.full(len(rows), float(self.duration))
        if self._segments is not None:
            starts, ends = np.nan_to_num(self._segments[rows, 0]), self._segments[rows, 1]
        elif self._catalog.records:  # A pack's index is exact, and at hand.
            starts, ends = np.zeros(len(rows)), np.full(len(rows), np.nan)
        else:
            starts, ends = np.zeros(len(rows)), stated_durations(self._catalog)[rows]
        ends[np.isnan(ends)] = self._read_durations(rows[np.isnan(ends)])
        return np.asarray(np.clip(ends - starts - self._offset, 0, self.duration))

    def fill_batch(self, keys: Sequence[int], allocate: Allocate) -> Any:
        """Decode each segment of one duration straight into its row. See `BatchSource`."""
        filled = self.fill_padded(keys, allocate) if self.duration and self.pad else None
        return filled and [filled.waveforms, default_collate(filled.targets)]

    def fill_padded(
        self, keys: Sequence[int], allocate: Allocate, multiple: int = 1
    ) -> PaddedWaveforms | None:
        """Decode samples into the rows of a silent batch, unless a transform has to see them.

        The headers come first, since the batch is as long as its longest sample.
        """
        if self.transform or self.transforms:
            return None
        with contextlib.ExitStack() as decoders:
            parts, lengths, targets = list[tuple[Waveform, range] | Samples](), [], []
            for _, row, file in self._open(keys):
                with contextlib.ExitStack() as own:
                    waveform, span, length = self._choose(row, own.enter_context(open_audio(file)))
                    if waveform.decoder.is_light:
                        decoders.enter_context(own.pop_all())
                    parts.append(
                        (waveform, span) if waveform.decoder.is_light else waveform.read(span)
                    )
                lengths.append(length)
                target = self._target(row)
                targets.append(self.target_transform(target) if self.target_transform else target)
            (channels,) = {
                part[0].channels if isinstance(part, tuple) else len(part) for part in parts
            }
            check_size(len(keys) * channels, longest := max(lengths))
            batch = allocate((len(keys), channels, longest + -longest % multiple), torch.float32)
            for _, part, out in zip(keys, parts, batch.numpy(), strict=True):
                if isinstance(part, tuple):
                    _read_padded(*part, out)
                else:
                    out[:, : part.shape[1]], out[:, part.shape[1] :] = part, 0
        return PaddedWaveforms(batch, lengths, targets)

    @property
    def _offset(self) -> float:
        return 0 if self.start == "random" else self.start

    def _decode(self, row: int, file: BinaryIO) -> torch.Tensor:
        with open_audio(file) as decoder:
            waveform, span, length = self._choose(row, decoder)
            _read_padded(waveform, span, out := empty_samples(waveform.channels, length))
        return torch.from_numpy(out)

    def _choose(self, row: int, decoder: AudioDecoder) -> tuple[Waveform, range, int]:
        """Draw the samples to read from a recording. Also return their number after padding."""
        rate = self.sample_rate
        if decoder.header.sample_rate != rate and not self._resamples:
            raise self._mixed_rates_error(row, decoder.header.sample_rate, rate)
        waveform = Waveform.of(decoder, rate, self.mono)
        start, stop = (0, math.nan) if self._segments is None else self._segments[row].tolist()
        if stop > (seconds := waveform.length / rate) + _MAX_OVERRUN_SECONDS:
            raise DecodeError(
                f"it lasts {seconds:g} s, but {self._catalog.place(row)} gives a segment up to "
                f"{stop:g} s. Give seconds, or pass segments=False to read whole files"
            )
        start = 0 if math.isnan(start) else start
        span = waveform.span(start + self._offset, None if math.isnan(stop) else stop)
        if not span:
            raise DecodeError(f"its segment has nothing from {self._offset:g} s on")
        if not self.duration:
            return waveform, span, len(span)
        check_size(waveform.channels, length := max(round(self.duration * rate), 1))
        if self.start == "random" and len(span) > length:
            span = span[int(torch.randint(len(span) - length + 1, (), device="cpu")) :]
        return waveform, span[:length], length if self.pad else len(span[:length])

    def _shared_rate(self) -> int:
        """Return the rate of some files. Any other is held to it when its header is read."""
        rows, problem = self._rows, None
        if self._catalog.records:
            self._indexes.build(rows)
            rates = self._indexes.heads(rows, 1)[:, 0]
        else:
            places = np.unique(np.linspace(0, len(rows) - 1, _RATES_LOOKED_AT, dtype=int))
            rows, rates = rows[places], np.zeros_like(places)
            for at, index in enumerate(places.tolist()):
                try:
                    with self._naming(index):
                        rates[at] = self._indexes[rows[at]][0]
                except (InputError, FileNotFoundError) as error:  # A loader may skip it.
                    problem = problem or error
        if problem and not rates.any():
            raise problem
        self._check_rates(rows, rates, rate := int(rates[rates > 0][0]))
        return rate

    def _read_durations(self, rows: Integers) -> Seconds:
        self._indexes.build(rows)
        rates, _, lengths = self._indexes.heads(rows, 3).T
        if not self._resamples:
            self._check_rates(rows, rates, self.sample_rate)
        if len(bad := rows[rates == 0]):
            logging.getLogger("feedrate").warning(
                "Cannot read the header of %s, such as %r. Each counts as 0 s long.",
                format_count(len(bad), "recording"),
                redact(self._catalog.locate(bad[0])),
            )
        return np.asarray(lengths / np.maximum(rates, 1))

    def _check_rates(self, rows: Integers, rates: Integers, shared: int) -> None:
        if (at := first_true((rates != shared) & (rates > 0))) is not None:
            raise self._mixed_rates_error(int(rows[at]), int(rates[at]), shared)

    def _mixed_rates_error(self, row: int, rate: int, shared: int) -> InputError:
        return InputError(
            f"{self._catalog.locate(row)!r} has a sample rate of {rate:,} Hz, and other files have "
            f"{shared:,} Hz. Pass sample_rate= to resample them all to one rate."
        )


def _read_padded(waveform: Waveform, span: range, out: Samples) -> None:
    waveform.read_into(span.start, out[:, : len(span)])
    out[:, len(span) :] = 0
