"""Clips from `VideoDataset` against plain PyAV, by turns on one core; and a check for leaks.

    python benchmarks/video.py speed VIDEOS [ROUNDS]
    python benchmarks/video.py soak [CLIPS]

`speed` takes the MP4 files in a folder that are long enough for 16 frames at stride 4. A clip is
resized to 256 and cropped to 224, and all contenders draw the same starts. PyAV seeks to the
keyframe and converts only the clip's frames. It resizes with torchvision, which gives feedrate's
pixels, or with swscale, which does not, and the faster of the two counts. It exits with 1 unless
feedrate is 1.3 times as fast from the files, and 5 times from a pack that was encoded again.

`soak` loads 20,000 tiny clips in two workers, and exits with 1 if memory or open files grow.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import psutil
import torch
from av.video.reformatter import VideoReformatter
from torchvision import tv_tensors
from torchvision.transforms import v2

import feedrate

FRAMES, STRIDE, SIDE, BATCH_SIZE, CLIPS_A_FILE = 16, 4, 256, 4, 4
SPAN = (FRAMES - 1) * STRIDE + 1
STEPS = v2.Compose([v2.Resize(SIDE), v2.RandomCrop(224)])
TARGETS = {"feedrate": 1.3, "feedrate, pack": 5.0}
MOST_GROWTH_BYTES = 5_000_000


class PlainPyAV:
    """It knows each file's timestamps beforehand, as feedrate does, so it seeks exactly."""

    def __init__(self, paths: list[Path], *, swscale: bool) -> None:
        self.paths, self.times, self.swscale = paths, list(map(timestamps, paths)), swscale

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        times, frames, reformatter = self.times[index], [], VideoReformatter()
        start = int(torch.randint(len(times) - SPAN + 1, (1,)))
        wanted = set(times[start : start + SPAN : STRIDE])
        with av.open(self.paths[index]) as file:
            stream = file.streams.video[0]
            stream.thread_count, size = 1, [None, None]
            if self.swscale:
                sides = stream.width, stream.height
                size = [SIDE * side // min(sides) for side in sides]
            file.seek(times[start], stream=stream)
            for frame in file.decode(stream):
                if frame.pts in wanted:
                    rgb = reformatter.reformat(frame, *size, "rgb24", threads=1)
                    frames.append(rgb.to_ndarray())
                if len(frames) == FRAMES:
                    break
        return STEPS(tv_tensors.Video(torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2))), 0


def timestamps(path: Path) -> list[int]:
    with av.open(path) as file:
        return sorted(p.pts for p in file.demux(video=0) if p.size and not p.is_discard)


def link(paths: list[Path], folder: Path) -> list[Path]:
    folder.mkdir(parents=True)
    for path in paths:
        (folder / path.name).symlink_to(path.resolve())
    return sorted(folder.iterdir())


def cpu_seconds(dataset: object, index: int, seed: int) -> float:
    """Return the CPU time of one clip, in a batch of clips of one file."""
    kind = torch.utils.data.DataLoader if isinstance(dataset, PlainPyAV) else feedrate.DataLoader
    loader = kind(dataset, BATCH_SIZE, sampler=[index] * CLIPS_A_FILE, num_workers=0)
    torch.manual_seed(seed)
    started = time.process_time()
    assert sum(len(clips) for clips, _ in loader) == CLIPS_A_FILE
    return (time.process_time() - started) / CLIPS_A_FILE


def speed(videos: Path, scratch: Path, rounds: int) -> int:
    paths = [path for path in videos.glob("*.mp4") if len(timestamps(path)) >= SPAN]
    paths = link(paths, scratch / "files/all")
    packed = feedrate.pack(scratch / "files", scratch / "pack", reencode=True, progress=False)
    print(packed)
    small = [scratch / path.name for path in paths]
    for path, row in zip(small, feedrate.Dataset(packed), strict=True):
        path.write_bytes(row["video"].bytes)
    contenders = {
        "PyAV": PlainPyAV(paths, swscale=False),
        "PyAV, swscale": PlainPyAV(paths, swscale=True),
        "feedrate": feedrate.VideoDataset(scratch / "files", STEPS, FRAMES, STRIDE),
        "PyAV, pack's files": PlainPyAV(small, swscale=False),
        "PyAV, pack's files, swscale": PlainPyAV(small, swscale=True),
        "feedrate, pack": feedrate.VideoDataset(packed, STEPS, FRAMES, STRIDE),
    }
    for index in range(len(paths)):  # This also warms each up.
        clips = []
        for name in ("PyAV, pack's files", "feedrate, pack"):
            torch.manual_seed(index)
            clips.append(contenders[name][index][0])
        assert torch.equal(*clips)
    costs = np.array(  # By round, file and contender.
        [
            [
                [cpu_seconds(each, i, seed) for each in contenders.values()]
                for i in range(len(paths))
            ]
            for seed in range(rounds)
        ]
    )
    print("ms of CPU for a clip:", " | ".join(contenders))
    by_file = costs.mean(0)
    for name, row in zip(
        [*(p.name for p in paths), "mean"], [*by_file, by_file.mean(0)], strict=True
    ):
        print(f"{name:24}", *(f"{1000 * each:7.1f}" for each in row))
    totals, missed = costs.sum(1), False
    for name, peers, what in [
        ("feedrate", slice(0, 2), "the files"),
        ("feedrate, pack", slice(0, 2), "the files"),
        ("feedrate, pack", slice(3, 5), "the pack's files"),
    ]:
        ratios = totals[:, peers].min(1) / totals[:, list(contenders).index(name)]
        ratio = statistics.median(ratios)
        print(f"{name}: {ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}) PyAV on {what}")
        missed |= what == "the files" and ratio < TARGETS[name]
    return int(missed)


def soak(scratch: Path, count: int) -> int:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from videos import video

    (scratch / "all").mkdir()
    kinds = [("libx264", "mp4"), ("libx264", "matroska"), ("mpeg4", "avi"), ("libvpx", "webm")]
    for number in range(200):
        codec, container = kinds[number % len(kinds)]
        path = scratch / f"all/{number}.{container.replace('matroska', 'mkv')}"
        path.write_bytes(video(12, codec=codec, container=container, seed=number))
    clips = feedrate.VideoDataset(scratch, v2.RandomResizedCrop(24), frames=4, stride=2)
    keys, readings = [key % len(clips) for key in range(count)], []
    for step, _ in enumerate(feedrate.DataLoader(clips, 20, sampler=keys, num_workers=2)):
        if step % (count // 200) == count // 400:
            processes = [psutil.Process(), *psutil.Process().children()]
            memory = sum(each.memory_full_info().uss for each in processes)
            readings.append((memory, sum(each.num_fds() for each in processes)))
            print(
                f"after {20 * step:6,} clips: {memory / 1e6:.1f} MB, {readings[-1][1]} open files"
            )
    (memory, files), (last_memory, last_files) = readings[1], readings[-1]
    return int(last_memory - memory > MOST_GROWTH_BYTES or last_files > files)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        os.environ["FEEDRATE_CACHE_DIR"] = f"{name}/.cache"
        match sys.argv[1:]:
            case ["speed", videos, *rounds]:
                sys.exit(speed(Path(videos), Path(name), int(*rounds or [5])))
            case ["soak", *count]:
                sys.exit(soak(Path(name), int(*count or [20_000])))
    sys.exit(__doc__)
