"""Workers on three real Ray nodes, which run on this machine in a namespace without a network.

    python benchmarks/ray_workers.py waits [auto]             20 ms a sample, on 32 workers
    python benchmarks/ray_workers.py photos FOLDER [OPTION]   beside local workers and Ray Data
    python benchmarks/ray_workers.py kill                     a node dies in the middle of an epoch

`waits` gives each worker an actor, or with `auto` lets the loader choose up to 32 workers. Its
ideal is 50 samples a second for each.

`photos` takes turns at whole epochs of the ImageNet recipe, over the JPEGs in FOLDER repeated to
3,200. Each contender has as many workers as this machine has CPUs, and the same dataset. Ray Data
may deliver in any order, and its batches are not copied out of Ray's store. With the option `far`,
the trainer's node has no CPU, so that every batch crosses between nodes, which takes the same CPUs.
With `pillow`, the dataset is torchvision's ImageFolder, whose batches cross as floats.

Exits with 1 if a target is missed.
"""

import itertools
import os
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import psutil
import torch
from torch.utils.data import default_collate

import feedrate
import ray_nodes
from feedrate.measure.stats import speed_ratio

WAIT_SECONDS, WAITING_WORKERS, TIMED_SECONDS = 0.02, 32, 20
PHOTOS, BATCH, ROUNDS = 3200, 64, 3


class Waiting:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        began = time.monotonic()
        time.sleep(WAIT_SECONDS)
        return index, torch.rand(1000), os.getpid(), began


def start_cluster(*cpus):
    import ray

    nodes = ray_nodes.Nodes(cpus[0])
    for count in cpus[1:]:
        nodes.add(count)
    ray.init(logging_level="ERROR")
    nodes.await_cpus(sum(cpus))
    return nodes


def waits(auto=None):
    import ray

    start_cluster(10, 11, 11)
    options = {"num_workers": "auto", "max_workers": WAITING_WORKERS} if auto else {}
    options = options or {"num_workers": WAITING_WORKERS}
    loader = feedrate.DataLoader(Waiting(10**7), 32, worker_method="ray", **options)
    batches, workers, started = iter(loader), set(), time.perf_counter()
    while len(workers) < WAITING_WORKERS:
        workers.add(int(next(batches)[2][0]))
    ready = time.perf_counter() - started
    # From when the first timed sample was begun, so that no work in the queue counts for free.
    count = round(TIMED_SECONDS / (32 * WAIT_SECONDS)) * WAITING_WORKERS
    timed = list(itertools.islice(batches, 2 * WAITING_WORKERS, 2 * WAITING_WORKERS + count))
    speed = 32 * count / (time.monotonic() - min(float(batch[3][0]) for batch in timed))
    share, held = (
        speed * WAIT_SECONDS / WAITING_WORKERS,
        32 - ray.available_resources().get("CPU", 0),
    )
    print(f"{speed:,.0f} samples/s, {share:.1%} of the ideal, on {held:.0f} actors.")
    print(f"All {WAITING_WORKERS} workers had delivered after {ready:.0f} s.")
    return share >= 0.9


def open_photos(folder, *, pillow):
    from torchvision import datasets
    from torchvision.transforms import v2

    files, root = sorted(Path(folder).resolve().rglob("*.[jJ][pP]*[gG]")), Path.home() / "photos"
    (root / "all").mkdir(parents=True)
    for number in range(PHOTOS):
        (root / f"all/{number}.jpg").symlink_to(files[number % len(files)])
    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ToImage()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.45] * 3, [0.23] * 3)]
    return (datasets.ImageFolder if pillow else feedrate.ImageDataset)(root, v2.Compose(steps))


def load_block(dataset, rows):
    images, labels = default_collate([dataset[index] for index in rows["id"].tolist()])
    return {"images": images.numpy(), "labels": labels.numpy()}


def ray_data_epoch(dataset):
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    rows = ray.data.range(len(dataset), override_num_blocks=len(dataset) // BATCH)
    loaded = rows.map_batches(partial(load_block, dataset), batch_size=None)
    for batch in loaded.iter_batches(batch_size=None, prefetch_batches=2):
        yield torch.from_numpy(batch["images"]), batch["labels"]


def cpu_seconds(processes):
    return sum(sum(each.cpu_times()[:2]) for each in processes)


def photos(folder, *options):
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    os.environ.update(RAY_kill_idle_workers_interval_ms="0")  # Ray Data's would import torch again.
    cpus, dataset = len(os.sched_getaffinity(0)), open_photos(folder, pillow="pillow" in options)
    # Our actors keep half of the declared CPUs between their turns, and Ray Data has the rest.
    nodes = start_cluster(*((0, cpus, cpus) if "far" in options else (2 * cpus, 0, 0)))
    loader = partial(feedrate.DataLoader, dataset, BATCH, shuffle=True, num_workers=cpus)
    on_ray, local = loader(worker_method="ray"), loader(persistent_workers=True)
    contenders = {"ray": lambda: on_ray, "local": lambda: local}
    contenders["Ray Data"] = partial(ray_data_epoch, dataset)
    speeds, costs = ({name: [] for name in contenders} for _ in range(2))
    trainer = [psutil.Process(), *(p for p in nodes.running[0].children() if p.name() == "raylet")]
    for _ in range(1 + ROUNDS):
        for name, epoch in contenders.items():
            cpu, started = cpu_seconds(trainer), time.perf_counter()
            shapes = [images.shape for images, _ in epoch()]
            speeds[name].append(PHOTOS / (time.perf_counter() - started))
            costs[name].append((cpu_seconds(trainer) - cpu) / PHOTOS)
            assert shapes == [(BATCH, 3, 224, 224)] * (PHOTOS // BATCH)
    for name, each in speeds.items():
        speed, cost = statistics.median(each[1:]), statistics.median(costs[name][1:])
        print(f"{name}: {speed:,.0f} samples/s; {cost * 1e3:.2f} ms of the trainer's CPU for each")
    ratios = [speed_ratio(speeds["ray"][1:], speeds[name][1:]) for name in ("local", "Ray Data")]
    for name, ratio in zip(("local", "Ray Data"), ratios, strict=True):
        print(f"ray / {name}: {ratio.value:.2f} ({ratio.low:.2f} to {ratio.high:.2f})")
    return ratios[0].value >= 0.85 and ratios[1].value >= 1


def kill():
    nodes = start_cluster(1, 2, 2)

    def epoch(**options):
        torch.manual_seed(0)
        loader, seen = feedrate.DataLoader(Waiting(4000), 8, shuffle=True, **options), []
        workers, times = set(), []
        for indices, draws, pids, _ in loader:
            seen.append((indices.tolist(), draws.tolist()))
            workers.add(int(pids[0]))
            if options.get("worker_method") and len(workers) == 5 and len(nodes.running) == 3:
                nodes.kill(nodes.running[1])
                print(f"Killed a node after batch {len(seen)} of {len(loader)}.")
            times += [time.perf_counter()] * (len(nodes.running) < 3)
        return seen, loader.stats.replaced_workers, times

    expected, _, _ = epoch(num_workers="auto")
    seen, lost, times = epoch(num_workers=5, worker_method="ray")
    changed = sum(a != b for a, b in itertools.zip_longest(seen, expected))
    pause = max(after - before for before, after in itertools.pairwise(times))
    print(
        f"{lost} workers were lost, {changed} batches changed, and the loop waited {pause:.1f} s."
    )
    return lost and not changed


if __name__ == "__main__":
    if not (
        command := {each.__name__: each for each in (waits, photos, kill)}.get([*sys.argv, ""][1])
    ):
        sys.exit(__doc__)
    if ray_nodes.is_isolated():
        sys.exit(not command(*sys.argv[2:]))
    with tempfile.TemporaryDirectory() as home:
        sys.exit(ray_nodes.run_isolated([sys.executable, *sys.argv], home).returncode)
