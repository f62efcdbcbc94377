"""The video workload: its files, its plain decoder, and each fault that its verification finds."""

import shutil
from functools import cache, partial

import av
import numpy as np
import pytest
import torch
from av.video.reformatter import VideoReformatter

import feedrate
from feedrate.bench.adapters.feedrate import Feedrate, FeedrateLossy
from feedrate.bench.workloads import WorkloadRequest, open_workload
from feedrate.bench.workloads.verification import find_faults
from feedrate.bench.workloads.video.clips import ClipDraw, decode_clip
from feedrate.bench.workloads.video.generated import MARKED_STARTS, FrameMarks
from feedrate.errors import InputError

pytestmark = pytest.mark.usefixtures("lasting_cache")
SMALL = {"size": 32, "frames": 2, "stride": 2}


def opened(data, samples=4, options=SMALL, **more):
    return open_workload(WorkloadRequest(str(data), samples, 8, options, **more))


@cache
def marked():
    return opened("video").marked()


@cache
def whole(index):
    """All frames of a marked video, resized."""
    with av.open(marked().path(index)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        resize = partial(
            VideoReformatter().reformat, width=49, height=37, format="rgb24", threads=1
        )
        frames = [resize(each).to_ndarray() for each in container.decode()]
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


def clip(index, start=None, stride=2, left=None):
    start = int(torch.randint(MARKED_STARTS - 1, ())) if start is None else start
    left = int(torch.randint(18, ())) if left is None else left
    return whole(index)[[start, start + stride], :, 3:35, left : left + 32]


class Loader:
    def __init__(self, data, load):
        self.data, self.load, self.batches = data, load, data.batch_sampler()

    def __iter__(self):
        return (self.data.collate([(self.load(i), i) for i in batch]) for batch in self.batches)


def faults(data, load):
    torch.manual_seed(0)
    return [f"{each.code}: {each.message}" for each in find_faults(Loader(data, load), data)]


def write_video(path, frames=12, rotation=0, times=None):
    """A red half beside a blue one, whose green counts the frames."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast", "g": "4", "crf": "5"})
        stream.width, stream.height = 64, 48
        stream.set_display_rotation(rotation)
        for number, time in enumerate(times or range(frames)):
            pixels = np.full((48, 64, 3), (220, 15 * number, 0), np.uint8)
            pixels[:, 32:] = pixels[:, :32, ::-1]
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def test_clips_that_are_cut_from_a_whole_decode_pass():
    assert faults(marked(), clip) == []


@pytest.mark.parametrize(
    ("load", "fault"),
    [
        (lambda i: clip(i, stride=1), "frames: a clip has the frames"),
        (lambda i: clip(i, stride=3 if i == 40 else 2), "frames: a clip has the frames"),
        (lambda i: clip(i, stride=0), "frames: a clip has the frames"),
        (lambda i: clip(i).flip(0), "frames: a clip has the frames"),
        (lambda i: clip(i - (i == 40)), "labels: sample 40 has frames of another video"),
        (lambda i: clip(i).flip(1), "labels"),
        (lambda i: (clip(i) * 0.86 + 16).byte(), "range"),
        (lambda i: clip(i).float(), "type"),
        (lambda i: clip(i)[:1], "shape"),
        (lambda i: clip(i, start=12 * (i % 3)), "do not start at every frame"),
        (lambda i: clip(i, start=i % MARKED_STARTS), "the same clip in every epoch"),
        (lambda i: clip(i, left=8), "not cropped at random"),
        (lambda i: torch.stack([clip(i, 5)[0], clip(i, 5)[1]]), "not cropped alike"),
        (lambda i: clip(i)[..., torch.arange(32) // 2], "not resized and cropped as asked"),
    ],
)
def test_a_wrong_clip_is_caught(load, fault):
    (found,) = faults(marked(), load)
    assert fault in found


def test_the_plain_decoder_gives_the_frames_that_were_drawn():
    data = marked()
    for start in range(MARKED_STARTS):
        draw = ClipDraw.of(data.video(start), data.recipe, [start / MARKED_STARTS + 1e-9, 0.99, 0])
        marks = FrameMarks.of(decode_clip(data.path(start), draw).transpose(0, 3, 1, 2))
        assert marks.times.tolist() == [start, start + 2]
        assert set(marks.files) == {data.file_number(start)}


@pytest.mark.parametrize(
    "adapter",
    [Feedrate(), pytest.param(FeedrateLossy(), marks=[pytest.mark.slow, pytest.mark.thorough])],
)
def test_our_own_loaders_pass(adapter, tmp_path):
    adapter.convert(marked(), tmp_path)
    assert find_faults(adapter.build(marked(), tmp_path, num_workers=0), marked()) == []


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_real_clips_have_to_be_upright_and_their_own(rotation, tmp_path):
    write_video(tmp_path / "a.mp4", rotation=rotation)
    data = opened(tmp_path, 2).for_verification()
    red = np.rot90(data[0][0][0, 0].numpy(), -rotation // 90)
    assert red[:, :14].min() > 200 > 20 > red[:, 18:].max()
    assert faults(data, lambda i: data[i][0]) == []
    assert find_faults(Feedrate().build(data, tmp_path, num_workers=0), data) == []
    (found,) = faults(data, lambda i: data[i][0].rot90(1, (2, 3)))
    assert "a.mp4 is not its own" in found


def test_a_variable_frame_rate_is_seen_and_followed(tmp_path):
    write_video(tmp_path / "a.mkv", times=[0, 1, 2, 3, 9, 10, 17, 18, 19, 40, 41, 42])
    data = opened(tmp_path, 1)
    assert (data.has_constant_rate, marked().has_constant_rate) == (False, True)
    draw = ClipDraw.of(data.video(0), data.recipe, [0.65, 0, 0])
    assert np.round(decode_clip(data.path(0), draw)[:, 0, 0, 1] / 15).tolist() == [6, 8]


@pytest.mark.parametrize("layout", ["folder", "manifest", "pack"])
def test_videos_are_recognised_without_a_flag(layout, tmp_path):
    for name in ("run/a.mp4", "walk/b.mp4"):
        write_video(tmp_path / "folder" / name, frames=12)
    (tmp_path / "folder/list.csv").write_text("video,label\nrun/a.mp4,0\nwalk/b.mp4,1\n")
    data = {"folder": tmp_path / "folder", "manifest": tmp_path / "folder/list.csv"}.get(layout)
    if data is None:
        feedrate.pack(tmp_path / "folder", data := tmp_path / "pack", progress=False)
    with pytest.raises(InputError, match=r"can be ranked: 2 videos of fewer than 61 frames"):
        opened(data, options={})
    with pytest.raises(InputError, match="--recipe does not apply to video"):
        opened(data, options={"recipe": "imagenet"})
    assert opened(data).read(0) == (tmp_path / "folder/run/a.mp4").read_bytes()


def test_videos_with_several_streams_are_left_out(tmp_path):
    with av.open(marked().path(0)) as source, av.open(tmp_path / "two.mkv", "w") as copy:
        streams = [copy.add_stream_from_template(source.streams.video[0]) for _ in range(2)]
        for packet in source.demux():
            packet.stream = streams[0]
            copy.mux([packet] * bool(packet.size))
    with pytest.raises(InputError, match="1 video with several streams"):
        opened(tmp_path)


def test_short_videos_are_left_out_and_bad_ones_are_named(tmp_path):
    for number in range(30):
        shutil.copy(marked().path(number), tmp_path)
    write_video(tmp_path / "short.mp4", frames=2)
    (tmp_path / "cut.mp4").write_bytes(marked().read(0)[:900])
    with pytest.raises(InputError, match=r"cannot decode sample \d+ \(cut.mp4\)"):
        opened(tmp_path, 32)
    data = opened(tmp_path, 32, skip_bad=True, repeat=False)
    assert len(data) == 30
    assert "Left out 1 video of fewer than 3 frames." in [n.message for n in data.summary.notices]
