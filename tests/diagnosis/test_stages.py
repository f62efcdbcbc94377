"""The stages of audio and video."""

from itertools import islice
from types import SimpleNamespace

import av
import numpy as np
import pytest
import soundfile
import soxr
import torch
from torch.utils.data import DataLoader

import feedrate
from feedrate.diagnosis.stages import site_of
from planted import Made
from videos import video


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    soundfile.write(folder / "a.flac", np.random.default_rng(0).uniform(-1, 1, 200_000), 44_100)
    soundfile.write(folder / "b.wav", np.zeros(200_000), 44_100)
    (folder / "c.mp4").write_bytes(video(16, size=(180, 320)))
    return folder


def by_pyav(path):
    with av.open(path) as file:
        return len([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def spectra(samples):
    window = torch.hann_window(512)
    return torch.stft(torch.zeros(100_000), 512, 64, window=window, return_complex=True)[0, 0]


def ours(kind, folder, name, **options):
    (manifest := folder / f"{name}.csv").write_text("path\n" + f"{name}\n" * 400)
    return DataLoader(kind(manifest, **options), collate_fn=len)


LOADERS = {
    "soundfile": lambda f: DataLoader(Made(lambda _: len(soundfile.read(f / "a.flac")[0]))),
    "soxr": lambda f: DataLoader(Made(lambda _: len(soxr.resample(np.zeros(400_000), 441, 160)))),
    "PyAV": lambda f: DataLoader(Made(lambda _: by_pyav(f / "c.mp4"))),
    "in collate_fn": lambda f: DataLoader(Made(int), collate_fn=spectra),
    "our FLAC": lambda f: ours(feedrate.AudioDataset, f, "a.flac", sample_rate=44_100),
    "our WAV": lambda f: ours(feedrate.AudioDataset, f, "b.wav", sample_rate=95_999),
    "our video": lambda f: ours(feedrate.VideoDataset, f, "c.mp4", frames=2, stride=15),
}


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        *((name, "decode") for name in ("soundfile", "PyAV", "our FLAC", "our video")),
        *((name, "resample") for name in ("soxr", "our WAV")),
        ("in collate_fn", "features"),
    ],
)
def test_the_costliest_stage_is_named(files, name, stage):
    watched = feedrate.watch(LOADERS[name](files))
    list(islice(watched, 40))
    assert watched.diagnosis().stages[0].stage == stage


@pytest.mark.parametrize(
    ("stack", "stage", "part"),
    [
        (
            "torchcodec.decoders._video_decoder:get_frames_at torch._ops:__call__",
            "decode",
            "torchcodec",
        ),
        ("decord.video_reader:VideoReader.get_batch", "decode", "decord"),
        ("spdl.io._core:decode_packets", "decode", "spdl"),
        ("lhotse.audio.recording:Recording.load_audio", "decode", "lhotse"),
        (
            "lhotse.audio.recording:load_audio lhotse.augmentation.resample:resample",
            "resample",
            "lhotse",
        ),
        (
            "librosa.core.audio:load librosa.core.audio:resample soxr:resample",
            "resample",
            "librosa",
        ),
        ("torchaudio.transforms._transforms:Resample.forward", "resample", "torchaudio"),
        ("torchaudio.transforms._transforms:MelScale.forward", "features", "torchaudio"),
        ("torchaudio.transforms._transforms:FrequencyMasking.forward", "transform", None),
        (
            "transformers.models.whisper.feature_extraction_whisper:__call__ "
            "transformers.utils:to_numpy",
            "features",
            "transformers",
        ),
        ("feedrate.media.video.clips:PendingClip.write", "transform", None),
        (
            "feedrate.media.video.clips:write feedrate.media.video.frames:to_rgb",
            "decode",
            "feedrate",
        ),
    ],
)
def test_libraries_are_known_by_their_frames(stack, stage, part):
    def frame(module, name):
        names = {"co_name": name.rpartition(".")[2], "co_qualname": name, "co_consts": (name,)}
        code = (lambda: 0).__code__.replace(co_filename=f"site-packages/{module}.py", **names)
        return SimpleNamespace(f_code=code, f_globals={"__name__": module}, f_lineno=1)

    frames = [frame(*each.split(":")) for each in stack.split()]
    site = site_of(frames, waiting=False, in_worker=True)
    assert (site.stage, part and site.part) == (stage, part)
