"""The frame that is asked for is the one that a decode from the start gives."""

import io
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
import torch

from feedrate.errors import DecodeError, InputError
from feedrate.media.mediums.video import VideoFile
from feedrate.media.video import decoding
from feedrate.media.video.encoding import reencode
from feedrate.media.video.frames import lazy_frames
from feedrate.media.video.index import FrameIndex
from feedrate.media.video.indexing import index_video
from videos import QUIET_X265, audio_only, decoded, remuxed, video

FOLDER = os.environ.get("FEEDRATE_TEST_VIDEOS")
REAL = sorted(Path(FOLDER).iterdir()) if FOLDER else []


def generated(seed):
    """Draw a codec, its GOP, a container that can hold it, a rate and colours."""
    draw = random.Random(seed)
    gop, b_frames, is_open = draw.choice([1, 4, 7, 12, 250]), draw.randrange(5), draw.randrange(2)
    deep = ["yuv420p", "yuv420p", "yuv420p10le", "yuv444p", "yuv422p"]
    x264 = f"bframes={b_frames}:b-adapt=0:open-gop={is_open}:scenecut=0:ref={draw.randint(1, 4)}"
    x264 += draw.choice(["", "", ":b-pyramid=none", ":intra-refresh=1", ":interlaced=1"])
    x265 = f"{QUIET_X265}:bframes={b_frames}:b-adapt=0:open-gop={is_open}:scenecut=0"
    x265 += draw.choice(["", ":temporal-layers=2"]) * (b_frames > 0)
    h264 = (
        "libx264",
        {"x264-params": x264},
        deep,
        ["mp4", "mov", "matroska", "avi", "mpegts", "flv"],
    )
    quick = {"deadline": "realtime", "cpu-used": "8"}
    families = [
        *[h264] * 4,
        (
            "libx265",
            {"x265-params": x265, "preset": "ultrafast"},
            deep,
            ["mp4", "matroska", "mpegts"],
        ),
        ("libvpx-vp9", quick, ["yuv420p", "yuv444p"], ["webm", "mp4"]),
        ("libvpx", quick, deep[:1], ["webm"]),
        ("mpeg4", {"bf": str(b_frames)}, deep[:1], ["avi", "mp4", "matroska", "asf"]),
        ("mpeg2video", {"bf": str(b_frames)}, deep[:1], ["mpeg", "mpegts", "matroska"]),
        ("mjpeg", {}, ["yuvj420p", "yuvj422p"], ["avi", "mov"]),
        ("ffv1", {}, ["yuv420p", "gray", "bgr0"], ["matroska", "avi"]),
    ]
    codec, options, formats, containers = families[seed % len(families)]
    container, count, extras = draw.choice(containers), draw.randint(1, 40), {}
    if container in ("mp4", "mov", "matroska", "webm") and codec != "mpeg2video":
        if draw.random() < 0.3:
            extras["times"] = [*accumulate(draw.choice([10, 33, 40, 200]) for _ in range(count))]
        elif container in ("mp4", "mov") and draw.random() < 0.5:
            extras["first_time"] = draw.randint(-(count // 2), 5)
        elif container == "mp4" and draw.random() < 0.5:
            extras["container_options"] = {"movflags": draw.choice(["frag_keyframe", "dash"])}
    if codec.startswith("libx"):
        extras["colours"] = draw.choice([1, 2, 6, 9]), draw.choice([1, 2])
    return video(
        count + 10 * container.startswith("mpeg"),  # FFmpeg cannot tell a shorter one's format.
        size=draw.choice([(48, 64), (68, 100), (96, 72)]),
        codec=codec,
        container=container,
        pixel_format=draw.choice(formats),
        options=options,
        gop=gop,
        rate=draw.choice([24, 25, Fraction(30000, 1001), 60]),
        with_audio=container in ("mov", "matroska", "avi") and draw.random() < 0.5,
        **extras,
    )


def check_against_whole_decode(data, seed=0, trials=6, whole=None):
    """Check clips, scattered frames and crops of them, through the index's stored form."""
    draw, whole = random.Random(seed), decoded(data) if whole is None else whole
    index = FrameIndex.from_array(index_video(io.BytesIO(data)).to_array())
    count, _, height, width = whole.shape
    assert (len(index), index.size) == (count, (height, width))
    assert (np.diff(index.ticks) > 0).all()
    for trial in range(trials):
        start, stride = draw.randrange(count), draw.choice([1, 2, 3, 4, 9])
        numbers = list(range(start, count, stride))[: draw.randint(1, 8)]
        numbers = [count - 1, *draw.choices(range(count), k=3), 0] if trial == 0 else numbers
        top, bottom = sorted(draw.sample(range(height + 1), 2))
        left, right = sorted(draw.sample(range(width + 1), 2))
        (frames,) = lazy_frames(io.BytesIO(data), index, [numbers])
        for number, frame in zip(numbers, frames, strict=True):
            pixels, y, x = frame.patch(top, left, bottom, right)
            expected = whole[number, :, top:bottom, left:right].permute(1, 2, 0)
            assert np.array_equal(pixels[top - y : bottom - y, left - x : right - x], expected)
    return index


@pytest.mark.parametrize("seed", range(44))
def test_generated_videos(seed):
    check_against_whole_decode(generated(seed), seed)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(44, 1100))
def test_more_generated_videos(seed):
    check_against_whole_decode(generated(seed), seed, trials=12)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(150))
def test_generated_videos_that_are_encoded_again(seed):
    before = VideoFile(generated(seed), None)
    done = reencode(before.bytes, 32, 1 + seed % 20, 23)
    check_against_whole_decode(done.data, seed)
    assert VideoFile(done.data, None).times == pytest.approx(before.times)


@pytest.mark.slow
@pytest.mark.parametrize("path", REAL, ids=lambda path: path.name)
def test_real_videos(path):
    check_against_whole_decode(path.read_bytes(), trials=4)


def test_an_edit_list_that_begins_before_a_gradual_refresh_is_complete():
    options = {"x264-params": "bframes=0:scenecut=0:ref=1:intra-refresh=1"}
    data = video(34, size=(68, 100), options=options, gop=7, first_time=-10)
    assert len(check_against_whole_decode(data)) < 24


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9"])
def test_a_container_that_calls_every_frame_a_keyframe(codec):
    options = {"libx265": {"x265-params": QUIET_X265}, "libvpx-vp9": {"cpu-used": "8"}}.get(codec)
    data = remuxed(video(30, codec=codec, options=options, gop=12), "mp4", all_keys=True)
    check_against_whole_decode(data)


def test_av1(monkeypatch):
    monkeypatch.setenv("SVT_LOG", "0")
    options = {"preset": "12", "svtav1-params": "lp=1"}
    # Under root, SVT-AV1 gives its caller's thread real-time priority, which starves other tests.
    with ThreadPoolExecutor(1) as apart:
        made = apart.submit(video, 30, size=(64, 64), codec="libsvtav1", options=options)
    check_against_whole_decode(made.result())


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize("skip", [3, 5, 7])
def test_a_copy_that_was_cut_between_keyframes(container, skip):
    data = video(40, options={"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"})
    assert len(check_against_whole_decode(remuxed(data, container, skip=skip))) < 40 - skip + 1


def test_b_frames_whose_container_has_made_up_their_times():
    check_against_whole_decode(remuxed(video(30, container="avi"), "matroska"))


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_frames_are_turned_upright(quarters, mirror):
    data = video(6, size=(68, 100), turn=(90 * quarters, mirror))
    upright = decoded(data).rot90(quarters, (2, 3))
    check_against_whole_decode(data, whole=upright.flip(3) if mirror else upright)


def test_frames_of_another_size_are_scaled_to_the_first_ones():
    parts = [video(12, container="mpegts", size=size) for size in [(48, 64), (96, 128)]]
    frames = VideoFile(b"".join(parts), None).frames([11, 12])
    assert frames.shape == (2, 3, 48, 64)
    assert torch.equal(frames[0], decoded(parts[0])[11])


def test_only_the_needed_packets_are_read_and_decoded(monkeypatch):
    options = {"x264-params": "bframes=3:b-adapt=0:b-pyramid=none:scenecut=0"}
    data, made, real = video(96, gop=24, options=options), [], decoding.new_decoder

    class Watched:
        def __init__(self, stream):
            vars(self)["inner"] = real(stream)

        def __setattr__(self, name, value):
            setattr(self.inner, name, value)

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def decode(self, packet):
            made.extend(frames := self.inner.decode(packet))
            return frames

    monkeypatch.setattr(decoding, "new_decoder", Watched)
    index = index_video(io.BytesIO(data))
    list(decoding.decode_frames(io.BytesIO(data), index, [1, 53, 57]))
    shown = {packet: number for number, packet in enumerate(index.packets)}
    assert [shown[frame.pts] for frame in made] == [0, 1, 4, 48, 52, 53, 56, 57, 60]


def test_a_rows_video():
    times = [*accumulate([40, 10, 200] * 4)]
    data = video(12, container="matroska", times=times)
    value, whole = pickle.loads(pickle.dumps(VideoFile(data, "a.mkv", "row 3"))), decoded(data)
    assert (len(value), value.height, value.width, value.bytes) == (12, 48, 64, data)
    assert value.times == pytest.approx((np.array(times) - 40) / 1000)
    assert value.fps == pytest.approx(12 / value.duration)
    frames = value.frames(np.array([7, -1, 0, 7]))
    assert type(frames) is torch.Tensor
    assert torch.equal(frames, whole[[7, -1, 0, 7]])
    assert value.frames([]).shape == (0, 3, 48, 64)
    with pytest.raises(IndexError, match="no frame 12 among the 12 in row 3"):
        value.frames([12])


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi", "flv"])
def test_a_file_that_is_cut_anywhere_is_refused(container):
    options = {"movflags": "frag_keyframe+skip_trailer"} if container == "mp4" else {}
    data = video(16, container=container, container_options=options)
    for size in (1, 30, len(data) // 2, len(data) - 40):
        with pytest.raises(InputError, match="cannot decode the video in row 3"):
            VideoFile(data[:size], None, "row 3").frames([0])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "the file is empty"),
        (b"<html>Not found</html>", "no video file"),
        (b"ffconcat version 1.0\nfile other.mp4\n", "no video file"),
        (audio_only(), "no video stream"),
    ],
    ids=["empty", "page", "playlist", "audio"],
)
def test_other_files_are_refused(data, cause):
    with pytest.raises(InputError, match=cause):
        len(VideoFile(data, None))


def test_damage_fails_the_frames_that_depend_on_it_and_no_others():
    data = video(24, size=(96, 128))
    index, whole = index_video(io.BytesIO(data)), decoded(data)
    at, size = index.offsets[8], index.sizes[8]
    damaged = VideoFile(data[: at + size // 2] + bytes(size - size // 2) + data[at + size :], None)
    assert torch.equal(damaged.frames([3, 20]), whole[[3, 20]])
    with pytest.raises(InputError, match="damaged at or before frame 10"):
        damaged.frames([10])


def test_a_damaged_index_is_refused():
    array = index_video(io.BytesIO(video(4))).to_array().copy()
    array[len(array) // 2] ^= 1
    with pytest.raises(DecodeError, match="its frame index"):
        FrameIndex.from_array(array)


@pytest.mark.parametrize("seed", range(11))
def test_any_damage_gives_frames_or_an_error_that_names_the_file(seed):
    data, draw, outcomes = generated(seed), random.Random(seed), set()
    for trial in range(12):
        damaged = bytearray(data[: draw.randrange(len(data))] if trial % 4 == 0 else data)
        for _ in range(draw.choice([1, 10]) * (trial % 4 > 0)):
            damaged[draw.randrange(-600, 600) % len(damaged)] = draw.randrange(256)
        value = VideoFile(bytes(damaged), None, "row 3")
        try:
            assert value.frames([-1, 0]).shape == (2, 3, value.height, value.width)
            assert value.fps > 0
        except InputError as error:
            outcomes.add("row 3" in str(error))
    assert outcomes == {True}
