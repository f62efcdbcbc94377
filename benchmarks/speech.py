"""Measures `AudioDataset` and `BucketSampler` against their targets. Exits with 1 if one is missed.

    python benchmarks/speech.py speed FOLDER [ROUNDS]  bucketed FLAC against soundfile, in turns
    python benchmarks/speech.py soak FOLDER [CLIPS]    memory and open files over 20,000 clips

FOLDER has some real recordings, in any format. `speed` cuts 500 utterances of 2 to 16 s from them,
as FLAC at 16 kHz. `benchmarks/video_speech.sh` ranks the other peers.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import feedrate
from feedrate.measure.experiment import Experiment

RATE, UTTERANCES, BATCH_SECONDS = 16_000, 500, 120
LEAST_FROM_FILES, LEAST_FROM_A_PACK, MOST_PADDING, MOST_GROWTH_BYTES = 1.3, 3, 0.05, 10e6


class Soundfile(data.Dataset):
    """The usual dataset. libsndfile may be quicker at int16, so both are tried."""

    def __init__(self, paths: list[Path], dtype: str) -> None:
        self.paths, self.dtype = paths, dtype

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        samples, _ = soundfile.read(self.paths[index], dtype=self.dtype)
        if self.dtype == "int16":
            samples = np.multiply(samples, np.float32(2**-15))
        return torch.from_numpy(samples), -1


def pad(samples: list) -> list[torch.Tensor]:
    waveforms, labels = zip(*samples, strict=True)
    lengths = torch.tensor([len(each) for each in waveforms])
    return [pad_sequence(waveforms, batch_first=True)[:, None], torch.tensor(labels), lengths]


def write_utterances(recordings: str, folder: Path) -> list[Path]:
    real = feedrate.AudioDataset(recordings, sample_rate=RATE, mono=True)
    speech = np.concatenate([waveform[0].numpy() for waveform, _ in real])
    random, paths = np.random.default_rng(0), [folder / f"{n:04}.flac" for n in range(UTTERANCES)]
    folder.mkdir()
    for path in paths:
        places = random.integers(len(speech)) + np.arange(random.integers(2 * RATE, 16 * RATE))
        soundfile.write(path, speech.take(places, mode="wrap").clip(-1, 1), RATE, "PCM_16")
    return paths


def seconds_a_second(loader: data.DataLoader) -> float:
    """Time whole epochs, and count the audio without its padding."""
    started, samples = time.perf_counter(), 0
    while time.perf_counter() < started + 0.3:
        samples += sum(int(lengths.sum()) for *_, lengths in loader)
    return samples / RATE / (time.perf_counter() - started)


def speed(scratch: Path, recordings: str, rounds: str = "7") -> bool:
    paths = write_utterances(recordings, scratch / "flac")
    files = feedrate.AudioDataset(scratch / "flac")
    pack = feedrate.pack(scratch / "flac", scratch / "pack", pcm=True, progress=False)
    print(pack)

    def loader(kind: type, dataset: data.Dataset, workers: int | str) -> data.DataLoader:
        batches = feedrate.BucketSampler(files.durations, BATCH_SECONDS)
        collate = pad if isinstance(dataset, Soundfile) else feedrate.PadCollate()
        options = {"num_workers": workers, "persistent_workers": workers not in (0, "auto")}
        return kind(dataset, batch_sampler=batches, collate_fn=collate, **options)

    def warmed(made: data.DataLoader) -> data.DataLoader:
        """Load the first epoch, which must be the same in all."""
        for batch, wanted in zip(made, first_epoch, strict=True):
            assert all(map(torch.equal, batch, wanted))
        return made

    first_epoch = list(loader(data.DataLoader, Soundfile(paths, "float32"), 0))
    cpus = len(psutil.Process().cpu_affinity())
    tried = {}
    for dtype, workers in (
        (d, w) for d in ("float32", "int16") for w in (cpus, cpus + 1, 2 * cpus)
    ):
        made = warmed(loader(data.DataLoader, Soundfile(paths, dtype), workers))
        tried[dtype, workers] = max(seconds_a_second(made) for _ in range(2))
    dtype, workers = max(tried, key=tried.get)
    peer = f"soundfile ({dtype}, {workers} workers)"
    loaders = {
        peer: warmed(loader(data.DataLoader, Soundfile(paths, dtype), workers)),
        "feedrate": warmed(loader(feedrate.DataLoader, files, "auto")),
        "feedrate, PCM pack": warmed(
            loader(feedrate.DataLoader, feedrate.AudioDataset(pack), "auto")
        ),
    }
    padded = sum(batch.numel() for batch, *_ in first_epoch)
    padding = 1 - sum(int(lengths.sum()) for *_, lengths in first_epoch) / padded
    experiment = Experiment({name: [] for name, each in loaders.items() if seconds_a_second(each)})
    for _, turns in experiment.rounds(int(rounds)):
        for name in turns:
            experiment.record(name, seconds_a_second(loaders[name]))
    ratios = {name: experiment.ratio(name, peer) for name in loaders}
    for name, ratio in ratios.items():
        rate = f"{experiment.median(name):7,.0f} s of audio a second"
        print(f"{name:34}{rate}, {ratio.value:.2f}x ({ratio.low:.2f} to {ratio.high:.2f})")
    print(f"{padding:.1%} of the batches is padding")
    _, from_files, from_a_pack = (each.value for each in ratios.values())
    is_fast = from_files >= LEAST_FROM_FILES and from_a_pack >= LEAST_FROM_A_PACK
    return is_fast and padding < MOST_PADDING


def soak(scratch: Path, recordings: str, clips: str = "20000") -> bool:
    """Load random resampled segments in two workers. Look after a tenth, and at the end."""
    dataset = feedrate.AudioDataset(recordings, sample_rate=RATE, duration=0.5, mono=True)
    sampler = data.RandomSampler(dataset, replacement=True, num_samples=int(clips))
    loader, readings = feedrate.DataLoader(dataset, 20, sampler=sampler, num_workers=2), []
    for step, _ in enumerate(loader):
        if step in (len(loader) // 10, len(loader) - 10):
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            memory = sum(each.memory_full_info().uss for each in processes)
            readings.append((memory, sum(each.num_fds() for each in processes)))
            print(
                f"after {20 * step:6,} clips: {memory / 1e6:.1f} MB, {readings[-1][1]} open files"
            )
    (memory, files), (last_memory, last_files) = readings
    return last_memory - memory < MOST_GROWTH_BYTES and last_files <= files + 2  # One a worker.


if __name__ == "__main__":
    parts = {each.__name__: each for each in (speed, soak)}
    if len(sys.argv) < 3 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FEEDRATE_CACHE_DIR"] = f"{folder}/cache"
        sys.exit(not parts[sys.argv[1]](Path(folder), *sys.argv[2:]))
