"""Generated recordings in each format, and their whole decodes by the libraries alone."""

import io

import av
import numpy as np
import soundfile

# What soundfile writes: the format and the subtype.
BY_SOUNDFILE = {
    **{f"{kind}.wav": ("WAV", kind) for kind in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32")},
    **{f"{kind}.wav": ("WAV", kind) for kind in ("FLOAT", "DOUBLE", "ULAW")},
    "x.wav": ("WAVEX", "PCM_24"),
    "rf64.wav": ("RF64", "PCM_16"),
    "x.aiff": ("AIFF", "PCM_16"),
    **{f"{kind}.flac": ("FLAC", kind) for kind in ("PCM_S8", "PCM_16", "PCM_24")},
    "x.sph": ("NIST", "PCM_16"),
    "vorbis.ogg": ("OGG", "VORBIS"),
    "lame.mp3": ("MP3", "MPEG_LAYER_III"),
    "x.opus": ("OGG", "OPUS"),
}
# What FFmpeg writes: the container, the codec, the container's options and the bit rate.
BY_FFMPEG = {
    "av.flac": ("flac", "flac", {}, 0),
    "av.mp3": ("mp3", "libmp3lame", {}, 32_000),
    "headerless.mp3": ("mp3", "libmp3lame", {"write_xing": "0"}, 64_000),
    "celt.opus": ("ogg", "libopus", {}, 96_000),
    "silk.opus": ("ogg", "libopus", {}, 12_000),
    "aac.m4a": ("ipod", "aac", {}, 32_000),
    "alac.m4a": ("ipod", "alac", {}, 0),
    "adts.aac": ("adts", "aac", {}, 32_000),
    "webm.opus": ("webm", "libopus", {}, 32_000),
}
KINDS = [*BY_SOUNDFILE, *BY_FFMPEG]


def sound(seconds, rate=16_000, channels=1, seed=0):
    """A rising tone under noise, channels x time. No two parts are alike, so a shift shows."""
    random, time = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    pitch = random.uniform(100, 400, (channels, 1))
    tone = np.sin(2 * np.pi * pitch * time * (1 + time / max(seconds, 1)))
    return (0.4 * tone + 0.03 * random.standard_normal(tone.shape)).astype(np.float32)


def encode(samples, rate=16_000, kind="PCM_16.flac"):
    file = io.BytesIO()
    if kind in BY_SOUNDFILE:
        name, subtype = BY_SOUNDFILE[kind]
        with soundfile.SoundFile(file, "w", rate, len(samples), subtype, format=name) as out:
            for start in range(0, samples.shape[1], 50_000):  # libvorbis puts them on the stack.
                out.write(samples.T[start : start + 50_000])
        return file.getvalue()
    name, codec, options, bit_rate = BY_FFMPEG[kind]
    layout = ("mono", "stereo")[len(samples) - 1]
    with av.open(file, "w", name, container_options=options) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        stream.bit_rate = bit_rate
        stream.options = {"compression_level": "0"} if "opus" in codec else {}
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def recording(seconds, seed=0, rate=16_000, channels=1, kind="PCM_16.flac"):
    return encode(sound(seconds, rate, channels, seed), rate, kind)


def decode(file):
    """Return the samples and the rate: by FFmpeg for MP3, Opus and AAC, or else by soundfile."""
    with av.open(io.BytesIO(file)) as container:
        stream = container.streams.audio[0]
        if stream.codec.canonical_name not in ("mp3", "opus", "aac", "alac"):
            samples, rate = soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)
            return samples.T, rate
        as_floats = av.AudioResampler("fltp")
        frames = [each for frame in container.decode(stream) for each in as_floats.resample(frame)]
    return np.concatenate([frame.to_ndarray() for frame in frames], axis=1), frames[0].sample_rate
