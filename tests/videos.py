"""Generates videos, and decodes them from the start with PyAV alone, as the reference."""

import io
from fractions import Fraction

import av
import numpy as np
import torch

QUIET_X265 = "log-level=none:pools=none:frame-threads=1"


def picture(number, height, width, seed=0):
    """A drifting texture, so that frames refer to each other, and no two are alike."""
    y, x = np.mgrid[:height, :width]
    waves = [
        np.sin((x + 2 * number) / (5 + c) + seed) * np.cos((y - number) / 7 + c) for c in range(3)
    ]
    return (np.stack(waves, axis=2) * 100 + 128).astype(np.uint8)


def video(
    count=24,
    *,
    size=(48, 64),
    codec="libx264",
    container="mp4",
    pixel_format="yuv420p",
    options=None,
    gop=8,
    rate=25,
    times=None,
    first_time=0,
    colours=None,
    turn=None,
    with_audio=False,
    container_options=None,
    seed=0,
):
    """Return a file's bytes. `times` are in milliseconds, and `first_time` in frames.

    A negative `first_time` makes an MP4's edit list hide the frames before 0.
    """
    out, (height, width) = io.BytesIO(), size
    with av.open(out, "w", container, container_options=container_options or {}) as file:
        time_base = Fraction(1, 1000) if times else 1 / Fraction(rate)
        stream = file.add_stream(codec, Fraction(rate), options or {}, time_base=time_base)
        stream.height, stream.width, stream.pix_fmt = height, width, pixel_format
        stream.codec_context.gop_size, stream.codec_context.thread_count = gop, 1
        if colours:
            stream.codec_context.colorspace, stream.codec_context.color_range = colours
        if turn:
            stream.set_display_rotation(*turn)
        audio = file.add_stream("pcm_s16le", 8000, layout="mono") if with_audio else None
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(picture(number, height, width, seed))
            frame.pts, frame.time_base = times[number] if times else first_time + number, time_base
            file.mux(stream.encode(frame))
            if audio:
                file.mux(audio.encode(silence(number)))
        file.mux(stream.encode(None))
    return out.getvalue()


def silence(number):
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 320), np.int16), "s16", "mono")
    frame.sample_rate, frame.pts = 8000, 320 * number
    return frame


def audio_only():
    with av.open(out := io.BytesIO(), "w", "matroska") as file:
        file.mux(file.add_stream("pcm_s16le", 8000, layout="mono").encode(silence(0)))
    return out.getvalue()


def remuxed(data, container, *, skip=0, all_keys=False):
    """Copy a video's packets, but for the first few, into another container."""
    with av.open(io.BytesIO(data)) as source, av.open(out := io.BytesIO(), "w", container) as file:
        stream = file.add_stream_from_template(source.streams.video[0])
        for packet in [each for each in source.demux(video=0) if each.size][skip:]:
            packet.stream, packet.is_keyframe = stream, packet.is_keyframe or all_keys
            file.mux(packet)
    return out.getvalue()


def decoded(data):
    """Return all frames as they are stored, as time x 3 x height x width."""
    with av.open(io.BytesIO(data)) as file:
        file.streams.video[0].thread_count = 1
        frames = [each.to_ndarray(format="rgb24", threads=1) for each in file.decode(video=0)]
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


def numbers_in(clip, whole):
    """Return the number of each of a clip's frames among a video's."""
    matches = (clip.flatten(-3).unsqueeze(-2) == whole.flatten(1)).all(-1)
    assert (matches.sum(-1) == 1).all()
    return matches.int().argmax(-1).tolist()
