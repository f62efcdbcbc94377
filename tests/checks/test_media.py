"""`check` on recordings and videos."""

import io

import numpy as np
import soundfile
from bs4 import BeautifulSoup
from torch.utils.data import DataLoader

import feedrate
from feedrate.report.views import page
from videos import audio_only, video


def recording(kind):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 8000)
    soundfile.write(file := io.BytesIO(), noise, 16_000, format=kind)
    return file.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def assert_names(checked, bad):
    """Each bad file has a finding of its own, and there is no other."""
    assert [each.code for each in checked.findings] == ["bad-sample"] * len(bad), checked
    assert all(name in str([each.message for each in checked.findings]) for name in bad)


def test_bad_recordings_are_listed_and_the_good_ones_plotted(tmp_path):
    wav, flac = recording("WAV"), recording("FLAC")
    bad = {"cut.wav": wav[:5000], "cut.flac": flac[:5000], "empty.mp3": b"", "mute.m4a": video(2)}
    good = {f"good{number}.flac": flac for number in range(6)}
    dataset = feedrate.AudioDataset(write(tmp_path, bad | good), sample_rate=16_000)
    batches = feedrate.BucketSampler(dataset.durations, 1, max_count=2, shuffle=False)
    loader = DataLoader(dataset, batch_sampler=batches, collate_fn=feedrate.PadCollate())
    assert_names(checked := feedrate.check(loader, previews=2, progress=False), bad)
    html = BeautifulSoup(page(checked), "html.parser")
    assert len(html.select("figure img")) == 2
    assert "0.50 s at 16,000 Hz" in html.select_one("figcaption").text


def test_bad_videos_are_listed_and_the_good_ones_shown(tmp_path):
    mp4, mkv = video(), video(container="matroska")
    bad = {
        "cut.mp4": mp4[:2000],
        "cut.mkv": mkv[:2000],
        "empty.mp4": b"",
        "blind.mkv": audio_only(),
    }
    good = {f"good{number}.mp4": mp4 for number in range(4)}
    loader = DataLoader(feedrate.VideoDataset(write(tmp_path, bad | good), frames=4), 2)
    assert_names(checked := feedrate.check(loader, previews=2, progress=False), bad)
    assert [len(each.pictures) for each in checked.previews] == [3, 3]
