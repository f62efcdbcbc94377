import gc
import io
import pickle
import re
import sys
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import default_collate
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2
from typer.testing import CliRunner

import feedrate
from feedrate.cli import app
from feedrate.errors import InputError
from feedrate.media.image.transforms.steps import registry
from feedrate.media.video import indexing
from feedrate.protocols.compact import Compact, expand_batch
from layouts import table, tar, write
from support import linux_only
from tables import UNCOMPRESSED, media_table, write_parquet
from videos import audio_only, decoded, numbers_in, video

FORMATS = Path(__file__).parents[1] / "formats"
FILES = {f"{name}/{n}.mp4": video(20 + n, seed=n) for n, name in enumerate(["owl", "fox"] * 3)}
FILES = dict(sorted(FILES.items()))
WHOLE = [decoded(data) for data in FILES.values()]
FLOATS = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.2])]
TRAINING = v2.Compose([v2.RandomResizedCrop(24), v2.RandomHorizontalFlip(), *FLOATS])


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "clips", FILES)
    return tmp_path / "clips"


def allocate(shape, dtype):
    return torch.empty(shape, dtype=dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def as_manifest(folder):
    rows = [{"video": name, "label": name[:3]} for name in FILES]
    return write(folder, {"train.csv": table(rows)})


def as_tar(folder):
    members = {}
    for at, (name, data) in enumerate(FILES.items()):
        members |= {f"{at}.mp4": data, f"{at}.cls": str(int(name[0] == "o"))}
    return write(folder.parent, {"shard.tar": tar(members)})


def as_parquet(folder):
    rows = media_table([*FILES.values()], [0, 0, 0, 1, 1, 1], ("fox", "owl"), "Video")
    return write_parquet(folder.parent / "train.parquet", rows, **UNCOMPRESSED)


def as_pack(folder):
    return feedrate.pack(folder, folder.parent / "clips.pack", progress=False)


@pytest.mark.parametrize("convert", [Path, as_manifest, as_tar, as_parquet, as_pack])
def test_every_source_gives_the_same_clips(convert, folder, tmp_path):
    source = convert(folder)
    for cache in (None, tmp_path / "cache", tmp_path / "cache"):
        clips = feedrate.VideoDataset(source, frames=4, stride=5, start=3, cache_dir=cache)
        clips = pickle.loads(pickle.dumps(clips))
        assert_equal(list(clips), [(whole[3:19:5], at // 3) for at, whole in enumerate(WHOLE)])
    assert clips.traffic.hits == 6
    assert_equal(feedrate.Dataset(source)[4]["video"].frames([0, 8, 16]), WHOLE[4][[0, 8, 16]])


@pytest.mark.parametrize("packs", [False, True])
def test_a_manifests_start_and_end_bound_the_clips(packs, folder):
    rows = [
        {"video": "fox/1.mp4", "start": at, "end": at + 0.2, "label": n}
        for n, at in enumerate([0, 0.4, 0.6])
    ]
    source = write(folder, {"train.csv": table(rows)})
    source = feedrate.pack(source, folder.parent / "p", progress=False) if packs else source
    clips = feedrate.VideoDataset(source, frames=3, stride=2, where={"label": [1, 2]})
    assert [numbers_in(clip, WHOLE[0]) for clip, _ in clips] == [[10, 12, 14], [15, 17, 19]]
    whole = feedrate.VideoDataset(source, frames=1, start=0, segments=False)
    assert numbers_in(whole[2][0], WHOLE[0]) == [0]


STEPS = [
    v2.RandomResizedCrop(24),
    v2.RandomResizedCrop((20, 30), interpolation=v2.InterpolationMode.BICUBIC),
    v2.Compose([v2.Resize(40), v2.RandomCrop(24, padding=3, padding_mode="reflect")]),
    v2.Compose([v2.RandomVerticalFlip(), v2.CenterCrop((60, 20)), v2.RandomHorizontalFlip()]),
    v2.RandomShortestSize([20, 30]),
    v2.ScaleJitter((30, 30)),
    v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
    v2.Grayscale(3),
    v2.GaussianBlur(3),
    *(step(1) for step in (v2.RandomGrayscale, v2.RandomInvert, v2.RandomEqualize)),
    v2.RandomAutocontrast(1),
    v2.RandomSolarize(99, 1),
    v2.RandomPosterize(3, 1),
    v2.RandomAdjustSharpness(2, 1),
    v2.RandomRotation(30, expand=True),
    v2.RandomAffine(30, shear=5),
    v2.RandAugment(4, interpolation=v2.InterpolationMode.BILINEAR),
    v2.TrivialAugmentWide(),
    v2.AutoAugment(),
    v2.AugMix(),
    v2.Compose([tv_tensors.Video, v2.AugMix()]),
    v2.RandomApply([v2.RandomChoice([v2.RandomCrop(9), v2.Pad(2)])]),
    v2.RandomOrder([v2.RandomInvert(), v2.RandomCrop(30), v2.UniformTemporalSubsample(2)]),
    v2.Compose([v2.ToImage(), *FLOATS, v2.RandomErasing(1, value="random"), v2.ToPureTensor()]),
    v2.Compose([v2.ConvertImageDtype(), v2.Lambda(lambda clip: clip.transpose(0, 1))]),
    v2.Compose([v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float32}, scale=True)]),
    v2.RandomCrop(60, pad_if_needed=True, fill={torch.Tensor: 9, "others": 0}),
    v2.Compose([lambda clip: clip[1], v2.RandomResizedCrop(24)]),
    transforms.Compose([transforms.RandomCrop(24), transforms.ConvertImageDtype(torch.float32)]),
]


@pytest.mark.parametrize("transform", STEPS, ids=lambda step: type(step).__name__)
def test_a_transform_gives_and_draws_what_torchvision_does_for_the_clip(transform, folder):
    clips = feedrate.VideoDataset(folder, transform, frames=3, stride=4, start=1)
    for seed in range(4):
        torch.manual_seed(seed)
        actual, state = clips[seed][0], torch.get_rng_state()
        torch.manual_seed(seed)
        expected = transform(WHOLE[seed][1:10:4].contiguous())
        assert type(actual) is type(expected)
        assert torch.equal(state, torch.get_rng_state())
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_every_fused_step_is_tried_on_a_clip():
    tried = set(re.findall(r"\w+", repr(STEPS))) | {"ToTensor", "PILToTensor"}  # Those need Pillow.
    assert {name[3:] for name in registry._STEPS if name.startswith("v2.")} <= tried


def test_printing_shows_what_is_fused(folder):
    steps = v2.Compose([v2.Resize(9), v2.UniformTemporalSubsample(2), v2.RandomInvert()])
    assert str(feedrate.VideoDataset(folder, steps)).splitlines()[1:] == [
        "  fused: decode, Resize",
        "  as it is: UniformTemporalSubsample, RandomInvert",
    ]


@pytest.mark.parametrize("clips", [None, 1, 3])
@pytest.mark.parametrize(
    ("transform", "in_place"),
    [
        (None, True),
        (v2.Compose([TRAINING, v2.RandomErasing()]), True),
        (v2.Compose([TRAINING, v2.RandomApply([v2.Lambda(torch.neg)])]), False),
        (v2.Compose([v2.RandomCrop(9), lambda clip: {"slow": clip[::2], "fast": clip}]), False),
        (v2.Compose([lambda clip: clip[1], v2.RandomResizedCrop(24)]), False),
    ],
)
def test_a_batch_is_filled_with_the_samples(transform, in_place, clips, folder):
    dataset = feedrate.VideoDataset(folder, transform, frames=4, stride=2, clips=clips)
    keys, allocated = [4, 0, 3, 3], []
    torch.manual_seed(0)
    expected = default_collate([dataset[key] for key in keys]), torch.get_rng_state()
    torch.manual_seed(0)
    batch = dataset.fill_batch(
        keys, lambda *spec: allocated.append(allocate(*spec)) or allocated[0]
    )
    assert_equal((batch, torch.get_rng_state()), expected)
    assert not in_place or batch[0].data_ptr() == allocated[0].data_ptr()
    torch.manual_seed(0)
    compact = dataset.fill_compact(keys, allocate)
    assert isinstance(compact[0], Compact) == bool(in_place and transform and not clips)
    assert_equal(expand_batch(compact), expected[0])


def test_several_clips_are_stacked(folder):
    clip, _ = feedrate.VideoDataset(folder, frames=3, stride=6, start=0, clips=3)[0]
    assert numbers_in(clip, WHOLE[0]) == [[0, 6, 12], [4, 10, 16], [8, 14, 20]]


def test_workers_that_start_after_a_decode_load_clips_and_an_epoch_resumes(folder):
    clips = feedrate.VideoDataset(folder, TRAINING, frames=4, stride=2, clips=2)

    def loader(workers):
        torch.manual_seed(0)
        return feedrate.DataLoader(clips, 2, shuffle=True, num_workers=workers)

    clips[0]
    assert [batch[0].shape for batch in loader(2)] == [(2, 2, 4, 3, 24, 24)] * 3
    expected = list(loader("auto"))
    next(iter(first := loader("auto")))
    (second := loader("auto")).load_state_dict(first.state_dict())
    assert_equal(list(second), expected[1:])


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (video()[:2000], "ends after 2,000"), (audio_only(), "no video stream")],
    ids=["empty", "cut", "audio"],
)
def test_a_bad_file_is_named_or_skipped(data, cause, folder):
    write(folder, {"fox/0.mp4": data})
    clips = feedrate.VideoDataset(folder, frames=2)
    with pytest.raises(InputError, match=rf"sample 0 \('.*fox/0.mp4'\): .*{cause}"):
        list(feedrate.DataLoader(clips, 2))
    assert sum(len(batch) for batch, _ in feedrate.DataLoader(clips, 2, on_error="skip")) == 6
    with pytest.raises(InputError, match=rf"fox/0.mp4': .*{cause}"):
        as_pack(folder)


def test_a_file_is_indexed_once_until_it_changes(folder, monkeypatch):
    feedrate.VideoDataset(folder)
    write(folder, {"fox/1.mp4": (data := video(9, seed=7))})
    indexed, real = [], indexing.index_video
    monkeypatch.setattr(indexing, "index_video", lambda f, **o: indexed.append(1) or real(f, **o))
    assert_equal(feedrate.VideoDataset(folder, frames=9)[0][0], decoded(data))
    assert len(indexed) == 1


@pytest.fixture(scope="module")
def long_video():
    """Over 8 MB, with a keyframe every 8 of its 128 frames."""
    noise, out = np.random.default_rng(0), io.BytesIO()
    with av.open(out, "w", "mp4") as file:
        stream = file.add_stream("libx264", 25, {"qp": "1", "preset": "ultrafast", "g": "8"})
        stream.height = stream.width = 224
        for _ in range(128):
            planes = noise.integers(0, 256, (336, 224), np.uint8)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        file.mux(stream.encode(None))
    return out.getvalue(), decoded(out.getvalue())


@pytest.mark.parametrize("packs", [False, True])
def test_a_clip_of_a_long_video_fetches_only_its_ranges(packs, long_video, bucket, tmp_path):
    data, whole = long_video
    source = write(tmp_path, {"clips/owl/long.mp4": data}).parents[1]
    url = bucket.upload(Path(as_pack(source)) if packs else source)
    clips = feedrate.VideoDataset(url, frames=4, stride=2, start=64)
    opening = clips.traffic
    assert opening.fetched_bytes < len(data) / 12
    ((batch, _),) = feedrate.DataLoader(clips)
    assert_equal(batch[0], whole[64:71:2])
    assert clips.traffic.requests - opening.requests == 1
    assert clips.traffic.fetched_bytes - opening.fetched_bytes < len(data) / 12
    value = (rows := feedrate.Dataset(url))[0]["video"]
    assert_equal(value.frames([100, 97]), whole[[100, 97]])
    assert rows.traffic.fetched_bytes < len(data) / 6
    assert pickle.loads(pickle.dumps(value)).bytes == data


def test_damage_to_a_record_that_is_read_in_parts_is_noticed(long_video, tmp_path):
    packed = as_pack(write(tmp_path, {"clips/owl/long.mp4": long_video[0]}).parents[1])
    shard = bytearray((path := Path(packed, "shard-00000.bin")).read_bytes())
    shard[20_000] ^= 1
    path.write_bytes(shard)
    with pytest.raises(InputError, match="checksum does not match"):
        feedrate.VideoDataset(packed, start=0)[0]


def reencoded(data, folder):
    """Return a video before and after, the first's frames at the second's size, and the pack."""
    source = write(folder, {"clips/owl/0.mkv": data}).parents[1]
    options = {"short_side": 48, "keyframe_interval": 5, "crf": 12, "progress": False}
    packed = feedrate.pack(source, folder / "pack", reencode=True, **options)
    before, after = (feedrate.Dataset(each)[0]["video"] for each in (source, packed))
    resized = v2.functional.resize(before.frames(range(len(before))), [64, 48])
    return before, after, resized.float(), packed


@pytest.mark.parametrize(
    "options",
    [
        {"size": (96, 128), "turn": (90,), "gop": 250},
        {
            "size": (128, 96),
            "container": "matroska",
            "times": np.cumsum([40, 10, 200] * 7).tolist(),
        },
        {"size": (64, 48), "container": "avi", "codec": "mpeg4", "gop": 3},
    ],
    ids=["turned", "variable rate", "small"],
)
def test_encoding_again_keeps_every_frame_and_its_time(options, tmp_path):
    before, after, resized, packed = reencoded(video(21, **options), tmp_path)
    assert 38 < float(re.search(r"PSNR of (\S+) dB", str(packed))[1]) < 60
    assert after.times == pytest.approx(before.times)
    assert set(after._index.starts) == {0, 5, 10, 15, 20}
    clip, _ = feedrate.VideoDataset(packed, frames=21)[0]
    assert_equal(clip, decoded(after.bytes))
    distances = torch.cdist(clip.float().flatten(1), resized.flatten(1))
    assert distances.argmin(1).tolist() == list(range(21))


@pytest.mark.parametrize(
    "options",
    [
        {"colours": (1, 1)},
        {"colours": (9, 2), "pixel_format": "yuv444p10le"},
        {"container": "avi", "codec": "ffv1", "pixel_format": "bgr0"},
        {"container": "mov", "codec": "mjpeg", "pixel_format": "yuvj420p"},
    ],
    ids=["BT.709", "full BT.2020", "RGB", "JPEG"],
)
def test_encoding_again_keeps_the_colours(options, tmp_path, monkeypatch):
    monkeypatch.setattr("videos.picture", lambda *_: np.full((128, 96, 3), (220, 30, 90), np.uint8))
    _, after, resized, _ = reencoded(video(1, size=(128, 96), **options), tmp_path)
    assert (after.frames([0]) - resized).abs().max() <= 4


@pytest.mark.parametrize(
    ("options", "message"),
    [({"short_side": 64}, "needs reencode=True"), ({"reencode": True, "crf": 52}, "crf must be")],
)
def test_a_pack_loses_nothing_unless_asked_by_name(options, message, folder):
    with pytest.raises(InputError, match=message):
        feedrate.pack(folder, folder.parent / "pack", **options)


def test_the_command_passes_its_options_on(folder):
    options = ["--reencode", "--short-side", "24", "--keyframe-interval", "4", "--crf", "0"]
    done = CliRunner().invoke(app, ["pack", str(folder), str(folder.parent / "pack"), *options])
    said = " ".join(done.output.split())
    assert "at most 24 pixels and a keyframe every 4 frames: no loss" in said, done.exception


def test_a_stored_pack_opens_with_its_own_indexes(monkeypatch):
    monkeypatch.setattr(indexing, "index_video", None)
    clips, rows = (
        kind(FORMATS / "pack-video-1") for kind in (feedrate.VideoDataset, feedrate.Dataset)
    )
    assert_equal(clips[0][0], decoded(rows[0]["video"].bytes))


def test_without_the_extra_only_the_bytes_can_be_had(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert feedrate.Dataset(folder)[0]["video"].bytes == FILES["fox/1.mp4"]
    with pytest.raises(InputError, match=r'pip install "feedrate\[video\]"'):
        feedrate.VideoDataset(folder)


@linux_only
def test_no_decoder_frame_file_or_thread_outlives_its_clip(folder):
    def of_pyav():
        return [each for each in gc.get_objects() if type(each) in kinds]

    kinds, process = (av.VideoFrame, av.VideoCodecContext), psutil.Process()
    others, clips = of_pyav(), feedrate.VideoDataset(folder, TRAINING, clips=2)
    clips[0]
    gc.disable()
    try:
        before = process.num_fds(), process.num_threads()
        list(clips)
        assert (process.num_fds(), process.num_threads()) <= before
        assert len(of_pyav()) == len(others)
    finally:
        gc.enable()
