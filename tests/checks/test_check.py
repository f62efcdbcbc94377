"""Every code has a loader that shows it, and a near twin that is sound."""

import io
import json
import multiprocessing
import os
import random
import subprocess
import threading
import time
from itertools import count, islice

import h5py
import lmdb
import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import feedrate
from feedrate.errors import InputError
from support import feedrate as command
from support import linux_only, torchrun, write_classes

pytestmark = linux_only


def check(dataset, workers=2, budget=20, kind=data.DataLoader, **options):
    loader = kind(dataset, num_workers=workers, **{"batch_size": 4} | options)
    return feedrate.check(loader, budget=budget, progress=False)


def codes(*arguments, **options):
    checked = check(*arguments, **options)
    assert not checked.obstacle
    return [finding.code for finding in checked.findings]


def only(code, *arguments, **options):
    (finding,) = check(*arguments, **options).findings
    assert finding.code == code
    return finding.message


class Stream(data.IterableDataset):
    def __init__(self, make, shard=True):
        self.make, self.shard = make, shard

    def __iter__(self):
        worker = data.get_worker_info()
        sharded = worker and self.shard
        return islice(self.make(), *((worker.id, None, worker.num_workers) if sharded else [None]))


class Indexed(data.Dataset):
    def __init__(self, load, length=16, **held):
        vars(self).update(held, load=load, length=length)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load(self, index)


def augmented():
    return ((torch.rand(3), index) for index in range(10))


@pytest.mark.parametrize("make", [lambda: range(10), lambda: [7] * 10, augmented])
def test_duplicates_in_a_stream(make):
    assert "has 10 samples, and with all it has 20" in only("duplicates", Stream(make, False))
    assert codes(Stream(make)) == []


def test_duplicates_in_an_endless_stream():
    assert "Two workers" in only("duplicates", Stream(count, shard=False), budget=6)
    few_values = check(Stream(lambda: (n % 5 for n in count())), budget=2)
    assert few_values.findings == ()
    assert any("after the first" in gap for gap in few_values.not_covered)


def test_made_up_samples_and_replacement_are_no_duplicates():
    def made_up():
        return ((torch.rand(3), random.randrange(3)) for _ in range(60))

    assert codes(Stream(made_up, shard=False)) == []
    sampler = data.WeightedRandomSampler([1, 9, 1], 30)
    assert codes(Indexed(lambda _, index: index, 3), sampler=sampler) == []


def test_shuffling_before_sharding_needs_one_seed():
    def shuffled(source):
        return lambda: ((torch.rand(1), i) for i in source().sample(range(40), 40))

    assert "come again" in only("duplicates", Stream(shuffled(lambda: random)))
    assert codes(Stream(shuffled(lambda: random.Random(0)))) == []


class Packed(data.IterableDataset):
    def __init__(self, choose):
        self.choose = choose

    def __iter__(self):
        documents = np.random.default_rng(0).integers(50_000, size=(200, 70))
        tokens = np.concatenate(self.choose(documents, data.get_worker_info()))
        return ({"input_ids": row} for row in tokens[: len(tokens) // 256 * 256].reshape(-1, 256))


def test_a_packed_stream_that_every_worker_reads_whole():
    (finding,) = check(Packed(lambda documents, _: np.random.permutation(documents))).findings
    assert (finding.code, "cut up differently" in finding.message) == ("duplicates", True)
    assert "source[info.id :: info.num_workers]" in finding.fix

    def fixed(source, info):
        return np.random.permutation(source[info.id :: info.num_workers])

    assert codes(Packed(fixed)) == []
    assert codes(Packed(lambda source, _: source[np.random.randint(200, size=200)])) == []


@pytest.mark.slow
def test_overlapping_windows_are_no_duplicates():
    tokens = torch.randint(50_000, (4000,))
    assert codes(Stream(lambda: tokens.unfold(0, 128, 32))) == []


class Mixture(data.IterableDataset):
    """It ends with the first source that does."""

    def __iter__(self):
        worker = data.get_worker_info()
        sources = [iter(range(at, at + 800)[worker.id :: worker.num_workers]) for at in (0, 1000)]
        choices = random.Random(3)
        while (row := next(sources[choices.random() < 0.3], None)) is not None:
            yield row


def test_a_right_mixture_misses_nothing():
    checked = check(Mixture(), batch_size=200)
    assert checked.status == "passed"
    assert any("Whether the workers lose samples" in gap for gap in checked.not_covered)


@pytest.mark.slow
def test_a_stream_that_is_split_twice_is_not_told_to_split_again():
    (finding,) = check(Stream(lambda: Stream(lambda: range(40)))).findings
    assert (finding.code, "Add no second split" in finding.fix) == ("missing-samples", True)


@pytest.mark.slow
def test_a_dropped_shard_is_missed():
    def shards():
        worker = data.get_worker_info()
        each = 11 // worker.num_workers * 10
        return range(worker.id * each, (worker.id + 1) * each)

    assert "100 samples, but with one worker it has 110" in only(
        "missing-samples", Stream(shards, shard=False)
    )


def test_a_random_filter_misses_nothing():
    class Filtered(Stream):
        def __iter__(self):
            return (i for i in super().__iter__() if random.random() < 0.7)

    for seed in range(3):
        stream = Filtered(lambda: range(2000))
        assert codes(stream, batch_size=500, generator=torch.Generator().manual_seed(seed)) == []


class Blocks(data.IterableDataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return 10

    def __iter__(self):
        worker = data.get_worker_info()
        size = self.size(worker.num_workers)
        return iter(range(10)[worker.id * size :][:size])


def test_missing_samples():
    assert "9 samples, but its length is 10" in only(
        "missing-samples", Blocks(lambda n: 10 // n), 3
    )
    assert codes(Blocks(lambda n: -(-10 // n)), 3, drop_last=True) == []


def test_repeated_randomness():
    def noisy():
        return Indexed(
            lambda self, _: self.rng.random() + random.random(), rng=np.random.default_rng(0)
        )

    def reseed(_):
        worker = data.get_worker_info()
        worker.dataset.rng = np.random.default_rng(worker.seed)

    def keyed(self, index):
        self.rng.seed(index)
        return self.rng.random()

    message = only("repeated-randomness", noisy())
    assert "`dataset.rng` gives the same numbers in every worker and in every epoch" in message
    assert codes(noisy(), worker_init_fn=reseed) == []
    assert codes(noisy(), workers=0) == []
    assert codes(Indexed(keyed, rng=random.Random(0), unused=np.random.default_rng(0))) == []


def test_repeated_randomness_from_a_workers_own_seeding():
    dataset = Indexed(lambda *_: np.random.rand())
    message = only("repeated-randomness", dataset, worker_init_fn=np.random.seed)
    assert message == "`np.random` gives the same numbers in every epoch."
    assert codes(dataset, worker_init_fn=np.random.seed, persistent_workers=True) == []


class Masker:
    def __init__(self, seed):
        self.seed, self.rng = seed, None

    def __call__(self, samples):
        self.rng = self.rng or np.random.default_rng(self.seed(data.get_worker_info()))
        return self.rng.random(len(samples))


def test_a_seeded_collator():
    message = only("repeated-randomness", range(16), collate_fn=Masker(lambda worker: worker.id))
    assert message == "`collate_fn.rng` gives the same numbers in every epoch."
    assert codes(range(16), collate_fn=Masker(lambda worker: worker.seed)) == []


@pytest.mark.slow
def test_a_collator_that_seeds_each_batch():
    def seeding(seed):
        return lambda samples: torch.rand(1, generator=torch.manual_seed(seed(samples)))

    assert "for every batch" in only("repeated-randomness", range(16), collate_fn=seeding(len))
    assert codes(range(16), collate_fn=seeding(sum)) == []


def test_labels_that_are_all_alike(tmp_path):
    folder = ImageFolder(write_classes(tmp_path, ["images"], each=8), ToTensor())
    assert only("constant-labels", folder, 0) == "The target of all 8 samples is 0."
    ignored = feedrate.check(data.DataLoader(folder), ignore=["constant-labels"], progress=False)
    assert ignored.status == "passed"
    with pytest.raises(InputError, match="cannot ignore 'labels'"):
        feedrate.check(data.DataLoader(folder), ignore=["labels"])


class Told(Indexed):
    def set_epoch(self, epoch):
        self.epoch = epoch


class ToldInSharedMemory(Indexed):
    def set_epoch(self, epoch):
        self.epoch.value = epoch


def test_a_stale_epoch():
    told = Told(lambda self, index: index + self.epoch, epoch=0)
    assert "`dataset.epoch` is 1" in only("stale-epoch", told, persistent_workers=True)
    assert told.epoch == 0
    assert codes(told) == []
    assert codes(told, "auto", kind=feedrate.DataLoader, persistent_workers=True) == []
    shared = ToldInSharedMemory(lambda _, index: index, epoch=multiprocessing.Value("i", 0))
    assert codes(shared, persistent_workers=True) == []


def test_memory_growth_from_python_objects():
    names = [f"images/{number:09}.jpg" for number in range(1_000_000)]

    def dataset(names):
        return Indexed(lambda self, index: len(self.names[index * 97]), 10_000, names=names)

    assert "`dataset.names` holds 1,000,000" in only(
        "memory-growth", dataset(names), batch_size=500
    )
    assert codes(dataset(np.array(names, "S")), batch_size=500) == []


@pytest.mark.parametrize("keeps", [True, False])
def test_memory_growth_from_a_leak(keeps):
    def load(self, index):
        time.sleep(0.005)
        self.kept[index * keeps] = np.ones(100_000)
        return index

    assert codes(Indexed(load, 200, kept={}), workers=1) == ["memory-growth"] * keeps


def buffered(size):
    def make():
        buffer = []
        for index in range(2000):
            buffer.append((index, index // 200))
            if len(buffer) > size:
                yield buffer.pop(random.randrange(size))
        yield from random.sample(buffer, len(buffer))

    return Stream(make)


def test_a_poor_shuffle():
    assert "of the 10 classes" in only("poor-shuffle", buffered(50), 0, batch_size=32)
    assert codes(buffered(2000), 0, batch_size=32) == []
    in_order = Indexed(lambda _, index: (index, index // 200), 2000)
    assert codes(in_order, batch_size=32) == []


def test_every_bad_file_is_named(tmp_path):
    root = write_classes(tmp_path, each=6)
    images = ImageFolder(root, ToTensor())
    assert codes(images, 0) == []
    (root / "cat/1.jpg").write_bytes((root / "cat/1.jpg").read_bytes()[:900])
    (root / "cat/2.jpg").write_bytes(b"")
    first, second = check(images, 0).findings
    assert {first.code, second.code} == {"bad-sample"}
    assert f"sample 1 ('{root}/cat/1.jpg')" in first.message
    assert "cat/2.jpg" in second.message


def test_samples_that_end_their_process_or_cannot_be_collated():
    assert "sample 7" in only("bad-sample", Indexed(lambda _, i: os._exit(3) if i == 7 else i))
    ragged = Indexed(lambda _, index: torch.zeros(2 + (index == 9)))
    assert "samples 8, 9, 10, 11" in only("bad-sample", ragged)


def test_a_sample_that_hangs_does_not_break_the_budget():
    checked = check(Indexed(lambda _, index: time.sleep(600 * (index == 7)) or index), budget=6)
    assert (checked.status, checked.findings) == ("unchecked", ())
    assert "sample 7" in checked.obstacle


def slow_to_start():
    time.sleep(600)
    yield 0


@pytest.mark.parametrize(
    ("make", "workers"),
    [
        (list, 0),
        pytest.param(slow_to_start, 0, marks=pytest.mark.slow),
        pytest.param(slow_to_start, 2, marks=pytest.mark.slow),
    ],
)
def test_loading_nothing_is_no_pass(make, workers):
    checked = check(Stream(make), workers, budget=4)
    assert (checked.status, checked.samples) == ("unchecked", 0)
    assert "Could not check Stream" in repr(checked)


def test_a_failing_sampler_is_no_pass():
    class Failing(data.Sampler):
        def __iter__(self):
            raise KeyError("weights")

    checked = check(range(8), 0, sampler=Failing())
    assert checked.status == "unchecked"
    assert "KeyError: 'weights'" in checked.obstacle


def test_a_stop_iteration_that_cuts_the_epoch_short():
    lookup = Indexed(lambda _, index: next(each for each in range(16) if each == index != 5))
    checked = check(lookup)
    assert [(each.code, "sample 5" in each.message) for each in checked.findings] == [
        ("early-stop", True)
    ]
    assert checked.samples == 16


def test_a_stop_iteration_from_a_streams_collate_function():
    def collate(samples):
        return next(each for each in samples if each < 8)

    assert "from 8 on" in only("early-stop", Stream(lambda: range(16)), 0, collate_fn=collate)


def test_a_failure_is_one_line_and_a_fault_of_the_code_is_one_finding(tmp_path):
    root = write_classes(tmp_path)
    (root / "cat/1.jpg").write_text("no")
    message = only("bad-sample", feedrate.ImageDataset(root, ToTensor()), 0)
    assert "cat/1.jpg" in message
    assert not any(word in message for word in ("Traceback", "\n", "skip"))
    assert "None of the 16 samples" in only("bad-sample", Indexed(lambda self, _: self.typo), 0)


def test_a_sample_that_loads_the_next_time_is_not_blamed(tmp_path):
    def load(_, index):
        if index == 9 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise OSError("busy")
        return index

    assert "sample 9" in only("flaky-loading", Indexed(load), 0)


@pytest.mark.slow
def test_a_collate_function_may_refuse_a_single_sample():
    def in_pairs(samples):
        assert len(samples) % 2 == 0

    failing = Indexed(lambda _, index: 1 / (index - 9))
    assert "sample 9" in only("bad-sample", failing, 0, collate_fn=in_pairs)


def test_what_cannot_be_sent():
    spawn = {"multiprocessing_context": "spawn", "workers": 1}
    locked = data.TensorDataset(torch.zeros(4))
    locked.lock = threading.Lock()
    assert "`dataset.lock`" in only("unpicklable", locked, **spawn)
    assert codes(locked) == []


@pytest.mark.slow
def test_a_lambda_under_spawn():
    options = {"multiprocessing_context": "spawn", "collate_fn": lambda samples: samples}
    assert "`collate_fn` needs" in only("unpicklable", range(8), 1, 90, **options)
    assert codes(range(8), 1, 90, feedrate.DataLoader, **options) == []


def open_hdf5(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file["x"] = np.arange(16)
    return lambda: h5py.File(folder / "a.h5"), lambda file, index: file["x"][index]


def open_lmdb(folder):
    with lmdb.open(str(folder)) as store, store.begin(write=True) as writing:
        writing.put(b"x", b"1")

    def read(store, _):
        with store.begin() as reading:
            return len(reading.get(b"x"))

    return lambda: lmdb.open(str(folder), readonly=True, lock=False), read


def open_file(folder):
    (folder / "a").write_bytes(bytes(100))
    return lambda: io.FileIO(folder / "a"), lambda file, i: file.seek(i) + len(file.read(1))


@pytest.mark.parametrize("kind", [open_hdf5, open_lmdb, open_file])
def test_a_shared_handle(kind, tmp_path):
    opener, read = kind(tmp_path)

    def load(self, index):
        self.handle = opener() if self.handle is None else self.handle
        return read(self.handle, index)

    assert codes(Indexed(load, handle=None)) == []
    with opener() as handle:
        assert "`dataset.handle`" in only("shared-handle", Indexed(load, handle=handle))


class Video:
    """Like a decoder written in C, it shows no file object, and fails if its position moves."""

    def __init__(self, path):
        self.name, self.descriptor, self.place = str(path), os.open(path, os.O_RDONLY), 0

    def read(self):
        if os.lseek(self.descriptor, 0, os.SEEK_CUR) != self.place:
            raise OSError("invalid data")
        self.place += len(os.read(self.descriptor, 1))
        return self.place


def test_sound_videos_are_not_blamed_for_a_shared_handle(tmp_path):
    (tmp_path / "a.mp4").write_bytes(bytes(100))
    video = Video(tmp_path / "a.mp4")
    clips = Indexed(lambda self, _: self.videos[0].read(), videos=[video])
    try:
        assert codes(clips, 0) == []
        message = only("shared-handle", clips)
        assert "`dataset.videos[0]`" in message
        assert "a single worker then loaded the same samples" in message
        assert video.read() == 1
    finally:
        os.close(video.descriptor)


def test_a_file_that_is_read_by_offset_may_be_shared(tmp_path):
    with open_file(tmp_path)[0]() as file:
        assert codes(Indexed(lambda self, i: os.pread(self.file.fileno(), 1, i), file=file)) == []


RANKS = """
import json, os, sys, feedrate
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
rank = int(os.environ["RANK"])

class Shards(IterableDataset):
    def __init__(self, *sizes):
        self.sizes = sizes
    def __iter__(self):
        for shard in range(rank, len(self.sizes), 2):
            yield from range(100 * shard, 100 * shard + self.sizes[shard])

loaders = {
    "uneven": DataLoader(Shards(5, 5, 3)),
    "even": DataLoader(Shards(5, 8, 3)),
    "whole": DataLoader(range(9), shuffle=True),
    "sharded": DataLoader(range(9), sampler=DistributedSampler(range(9), 2, rank)),
}
found = {n: [[f.code, f.message] for f in feedrate.check(l).findings] for n, l in loaders.items()}
json.dump(found, open(f"{sys.argv[1]}/{rank}.json", "w"))
"""


@pytest.mark.slow
def test_ranks_are_compared(tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    subprocess.run([*torchrun(2), tmp_path / "ranks.py", tmp_path], check=True, timeout=200)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    found = {name: [code for code, _ in findings] for name, findings in first.items()}
    assert found == {"uneven": ["uneven-ranks"], "even": [], "whole": ["duplicates"], "sharded": []}
    assert "8, 5 batches" in first["uneven"][0][1]


def test_the_caller_is_left_as_it_was():
    loader = data.DataLoader(range(9), shuffle=True, generator=torch.Generator().manual_seed(1))
    before = torch.get_rng_state(), loader.generator.get_state()
    assert feedrate.check(loader, progress=False).samples == 9
    assert all(map(torch.equal, before, (torch.get_rng_state(), loader.generator.get_state())))
    with pytest.raises(InputError, match="cannot check a range"):
        feedrate.check(range(3))


def test_the_commands_status_serves_ci(tmp_path):
    (tmp_path / "a.py").write_text(
        "from torch.utils.data import *\n"
        "class All(IterableDataset):\n"
        "    def __iter__(self): return iter(range(10))\n"
        "bad = DataLoader(All(), num_workers=2, multiprocessing_context='fork')\n"
    )
    done = command("check", f"{tmp_path}/a.py:bad", "--json", tmp_path / "out.json")
    assert (done.returncode, done.stdout.split(":")[0]) == (1, "duplicates")
    assert json.loads((tmp_path / "out.json").read_text())["findings"][0]["code"] == "duplicates"
    assert command("check", f"{tmp_path}/a.py:All").returncode == 0


@pytest.mark.slow
def test_the_commands_options_and_its_status_when_it_cannot_check(tmp_path):
    write_classes(tmp_path / "train", ["cat", "dog", "eel"])
    write_classes(tmp_path / "val", ["cat", "eel"])
    (tmp_path / "a.py").write_text(
        "import torch, feedrate, torchvision\n"
        "to_tensor = torchvision.transforms.ToTensor()\n"
        "train, val = (feedrate.ImageDataset(each, to_tensor) for each in ('train', 'val'))\n"
        "empty = torch.utils.data.DataLoader(train, 64, drop_last=True)\n"
    )
    done = command("check", "a.py:train", "--val", "a.py:val", "--html", "a.html", cwd=tmp_path)
    assert (done.returncode, done.stdout.split(":")[0]) == (1, "class-mismatch")
    assert (tmp_path / "a.html").read_text().count("<img") == 9
    done = command("check", "a.py:empty", "--ignore", "duplicates", cwd=tmp_path)
    assert (done.returncode, "Its epoch is empty" in done.stdout) == (3, True)
