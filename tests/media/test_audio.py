"""Every segment is held against a whole decode that feedrate had no part in."""

import ctypes
import io
import os
import platform
import struct
from pathlib import Path

import av
import numpy as np
import pytest
import soxr
import torch

from feedrate.errors import InputError
from feedrate.media.audio import ffmpeg
from feedrate.media.audio.decoding import open_audio
from feedrate.media.audio.wav import to_wav
from feedrate.media.mediums.audio import AudioFile
from feedrate.storage.lazy_file import LazyFile
from recordings import KINDS, decode, encode, recording, sound

COMMON = ["PCM_16.wav", "PCM_16.flac", "av.mp3", "celt.opus", "aac.m4a", "vorbis.ogg", "x.aiff"]
REAL = sorted(Path(os.environ.get("FEEDRATE_TEST_SPEECH") or "/no/such/folder").glob("*"))


def opened(file):
    return AudioFile(file, "a", "talks/a")


def check_segments(file, random, count=4):
    audio, (whole, rate) = opened(file), decode(file)
    length = round(audio.duration * rate)
    if (
        b"OpusHead" in file[:64] and 0 < length - whole.shape[1] < 64
    ):  # FFmpeg's decoder keeps them.
        whole = np.pad(whole, [(0, 0), (0, length - whole.shape[1])])
    # FFmpeg may leave in the padding of an M4A file's last frame, which its header leaves out.
    assert 0 <= whole.shape[1] - length < (1024 if file[4:8] == b"ftyp" else 1)
    whole = whole[:, :length]
    assert (audio.sample_rate, audio.channels) == (rate, len(whole))
    assert audio.read().dtype == torch.float32
    np.testing.assert_array_equal(audio.read(), whole)
    close = {"rtol": 0, "atol": 1e-4 if b"OpusHead" in file[:64] else 0}
    spans = [(length - 1, length), *np.sort(random.integers(length, size=(count, 2))).tolist()]
    for first, last in spans:
        found = audio.read(first / rate, last / rate)
        np.testing.assert_allclose(found, whole[:, first:last], **close)
    other = int(random.choice([8000, 16_000, 22_050, 44_100, 12_345]))
    resampled = soxr.resample(whole.mean(0), rate, other) if other != rate else whole.mean(0)
    assert audio.read(sample_rate=other, mono=True).shape == (1, len(resampled))
    for first, last in np.sort(random.integers(len(resampled), size=(count // 2, 2))).tolist():
        found = audio.read(first / other, last / other, other, mono=True)
        np.testing.assert_allclose(found[0], resampled[first:last], atol=close["atol"] + 1e-5)


def check_generated(kind, seed):
    random = np.random.default_rng([seed, *kind.encode()])
    rates = [8000, 16_000, 24_000, 48_000, *([] if "opus" in kind else [22_050, 44_100])]
    rate, channels = int(random.choice(rates)), int(random.integers(1, 3))
    check_segments(recording(random.uniform(3, 6), seed, rate, channels, kind), random)
    check_segments(recording(random.uniform(0.08, 0.3), seed, rate, channels, kind), random, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_segment_is_that_part_of_the_whole(kind):
    check_generated(kind, 0)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("kind", KINDS)
def test_many_segments_are_those_parts_of_the_whole(kind):
    for seed in range(1, 9):
        check_generated(kind, seed)


@pytest.mark.skipif(not REAL, reason="FEEDRATE_TEST_SPEECH names no folder of recordings")
def test_real_recordings():
    for path in REAL:
        check_segments(path.read_bytes(), np.random.default_rng(0))


@pytest.mark.parametrize("shift", [-0.5, 2])
@pytest.mark.parametrize("kind", ["aac.m4a", "celt.opus", "av.mp3", "vorbis.ogg"])
def test_a_stream_that_was_copied_to_start_at_another_time(kind, shift):
    copy, source = io.BytesIO(), io.BytesIO(recording(4, kind=kind))
    with av.open(source) as old, av.open(copy, "w", old.format.name[:3]) as new:
        stream = new.add_stream_from_template(old.streams.audio[0])
        for packet in (each for each in old.demux() if each.size):
            packet.pts = packet.dts = packet.pts + int(shift / packet.time_base)
            packet.stream = stream
            if packet.pts >= 0 or kind in ("aac.m4a", "vorbis.ogg"):  # These can hide a beginning.
                new.mux(packet)
    check_segments(copy.getvalue(), np.random.default_rng(0))


def test_a_late_segment_of_aac_differs_only_in_the_noise_that_the_decoder_makes_up(monkeypatch):
    monkeypatch.setattr(ffmpeg, "_AAC_FROM_START_SECONDS", 0)
    audio = opened(recording(4, kind="aac.m4a"))
    found, whole = audio.read(3, 3.5), audio.read()
    errors = [(found - whole[:, 48_000 + by : 56_000 + by]).std() for by in (0, -1, 1)]
    assert errors[0] < 0.05
    assert errors[0] < min(errors[1:])


@pytest.mark.parametrize("kind", ["PCM_16.wav", "PCM_16.flac", "celt.opus"])
def test_a_header_and_a_segment_read_little_of_a_long_file(kind, monkeypatch):
    monkeypatch.setattr("feedrate.storage.lazy_file.BLOCK_BYTES", 4096)
    file, fetched = recording(90, kind=kind), []
    lazy = LazyFile(len(file), lambda at, size: fetched.append(size) or file[at : at + size])
    with open_audio(lazy) as decoder:
        decoder.decode(decoder.header.length // 2, out := np.empty((1, 1000), np.float32))
    assert sum(fetched) < len(file) * (0.7 if "opus" in kind else 0.1)
    assert out.any()


@pytest.mark.parametrize("kind", [*COMMON, "x.sph", "ULAW.wav"])
def test_a_cut_file_is_an_error_that_names_it(kind):
    file = recording(3, kind=kind)
    for size in (0, 3, 30, len(file) // 2, len(file) * 9 // 10):
        with pytest.raises(InputError, match="cannot decode the audio in talks/a: "):
            opened(file[:size]).read()


@pytest.mark.parametrize("kind", COMMON)
def test_damage_gives_samples_or_a_clear_error(kind):
    file, random = recording(0.5, kind=kind), np.random.default_rng(0)
    for place in [*random.integers(60, size=25), *random.integers(len(file), size=15)]:
        damaged = bytearray(file)
        damaged[place] = random.integers(256)
        try:
            assert opened(bytes(damaged)).read(stop=1).ndim == 2
        except InputError as error:
            assert "talks/a" in str(error)  # noqa: PT017


def test_a_flipped_bit_in_flac_is_found_and_a_tag_at_its_end_is_not_a_fault():
    file = bytearray(recording(1))
    assert torch.equal(opened(bytes(file) + b"TAG" + bytes(125)).read(), opened(bytes(file)).read())
    file[len(file) // 2] ^= 1
    with pytest.raises(InputError, match="damaged"):
        opened(bytes(file)).read()


@pytest.mark.parametrize("kind", COMMON)
def test_a_failed_read_is_not_blamed_on_the_file(kind):
    file = recording(2, kind=kind)

    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.is_down:
                raise ConnectionError("the store is down")
            return super().read(min(size, 2000) if 4096 <= size <= 32_768 else size)

        def readinto(self, buffer):
            data = self.read(len(buffer))
            buffer[: len(data)] = data
            return len(data)

    failing = Failing(file)
    failing.is_down = False
    with open_audio(failing) as decoder:
        failing.is_down = True
        with pytest.raises(ConnectionError):
            decoder.decode(decoder.header.length - 100, np.empty((1, 100), np.float32))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it asks glibc's allocator")
def test_a_segment_leaves_no_memory_behind_in_ffmpeg():
    class Usage(ctypes.Structure):
        _fields_ = [
            ("before", ctypes.c_int * 7),
            ("in_use", ctypes.c_int),
            ("after", ctypes.c_int * 2),
        ]

    usage, audio, readings = ctypes.CDLL(None).mallinfo, opened(recording(0.1, kind="x.aiff")), []
    usage.restype = Usage
    for _ in range(6):
        for _ in range(200):
            audio.read(stop=0.01)
        readings.append(usage().in_use)
    assert np.median(np.diff(readings)) < 200 * 50


def test_a_file_without_audio_or_samples_is_an_error(tmp_path):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("mpeg4", 10, width=16, height=16)
        container.mux([*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode(None)])
    (tmp_path / "a.wav").write_bytes(recording(1, kind="PCM_16.wav"))
    causes = {
        file.getvalue(): "no audio stream",
        recording(0, kind="PCM_16.wav"): "no samples",
        b"<html>Not found</html>": "not a recording",
        f"ffconcat version 1.0\nfile {tmp_path}/a.wav\n".encode(): "not a recording",
    }
    for content, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            opened(content).read()


def test_files_that_were_written_to_a_pipe_or_joined_are_read_whole():
    wav, flac, mp3 = (recording(1, kind=kind) for kind in COMMON[:3])
    for stated in (0, 2**32 - 1, 0x7FFFF000):
        assert opened(wav[:40] + struct.pack("<I", stated) + wav[44:]).duration == 1
    assert torch.equal(opened(flac[:22] + bytes(4) + flac[26:]).read(), opened(flac).read())
    assert opened(mp3 + b"TAG" + bytes(125)).read().shape == (1, 16_000)
    bare = mp3[mp3.index(b"\xff\xf3") :]
    assert opened(mp3 + bare).duration >= 2


@pytest.mark.parametrize(("kind", "width"), [("PCM_16.flac", 2), ("PCM_24.flac", 3), ("av.mp3", 4)])
def test_pcm_takes_the_fewest_bits_that_lose_nothing(kind, width):
    samples, rate = decode(encode(sound(0.3001, channels=2), kind=kind))
    file = to_wav(samples, rate)
    assert len(file) == 44 + width * samples.size
    np.testing.assert_array_equal(decode(file)[0], samples)


def test_times_and_rates_are_checked():
    audio = opened(recording(1))
    assert audio.read(0.5, 99).shape == (1, 8000)
    assert audio.read(0.5, 0.5).shape == (1, 0)
    with pytest.raises(InputError, match="lasts 1 s, so it has nothing from 2 s on"):
        audio.read(2)
    for bad in ({"start": -1}, {"start": 0.5, "stop": 0.1}, {"stop": "1"}, {"sample_rate": 0.5}):
        with pytest.raises(InputError, match=list(bad)[-1]):
            audio.read(**bad)
