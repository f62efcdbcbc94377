"""The user's own loader as a workload: what the survey finds, and what verification catches."""

import dataclasses
import itertools
import os
import random
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import feedrate
from feedrate.bench.adapters import resolve_names
from feedrate.bench.own_code import on_own_loader
from feedrate.bench.runner.adapter_info import load_adapter
from feedrate.bench.runner.plan import BenchOptions
from feedrate.bench.workloads import open_workload
from feedrate.bench.workloads.own import snapshot, survey, workload
from feedrate.bench.workloads.own.fingerprints import fingerprint
from feedrate.bench.workloads.verification import find_faults
from feedrate.errors import InputError
from feedrate.measure.user_loader import UserLoader, loader_or_dataset
from feedrate.tuning.search.space import points_of
from support import needs_fork

pytestmark = needs_fork


class Clips(Dataset):
    """Noisy waveforms of unequal length, with a label if asked."""

    def __init__(self, labelled=True):
        self.labelled = labelled

    def __len__(self):
        return 50

    def __getitem__(self, index):
        clip = torch.full((10 + index,), float(index)) + torch.rand(10 + index)
        return (clip, index % 5) if self.labelled else (clip,)


@dataclasses.dataclass
class Padded:
    clips: torch.Tensor
    rest: list


def pad(samples):
    """Time comes first, so a batch's shape does not show its samples."""
    clips, *rest = zip(*samples, strict=True)
    return Padded(torch.nn.utils.rnn.pad_sequence(clips), rest)


class Buckets:
    def __iter__(self):
        order = torch.randperm(50).tolist()
        yield from (order[:5], order[5:25], order[25:])


class Numbers(IterableDataset):
    def __init__(self, count=60, sharded=True):
        self.count, self.sharded = count, sharded

    def __iter__(self):
        worker = get_worker_info() if self.sharded else None
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        for number in itertools.islice(itertools.count(), first, self.count, stride):
            yield number, random.random()


@pytest.fixture
def opened(request, monkeypatch):
    """Open the workload of a loader. The survey runs in this process, which is quicker."""
    monkeypatch.setattr(sys, "addaudithook", lambda _: None)
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    monkeypatch.setattr(workload, "call_in_child", lambda _, asked, *__: survey.survey(**asked))
    monkeypatch.setattr(survey, "_MOST_STREAM_SAMPLES", 200)
    for limit in ("_STREAM_SECONDS", "_WORKER_COUNTS_SECONDS", "_COUNTING_SECONDS"):
        monkeypatch.setattr(survey, limit, 100)  # A stall would cut the survey short.

    def open_loader(source):
        found = loader_or_dataset(source, None, "it")
        holding = on_own_loader(BenchOptions(), lambda take: take(found))
        request.addfinalizer(lambda: holding.__exit__(None, None, None))
        return open_workload(holding.__enter__().workload)

    return open_loader


def adapter(name):
    return load_adapter(resolve_names([name], on_loader=True)[-1])


def codes(data, build):
    forms = filter(None, (data.marked(), data.for_verification()))
    found = (find_faults(build(form), form) for form in forms)
    return [fault.code for fault in next(filter(None, found), [])]


class Cheat:
    """Does `how` to the batches of each epoch."""

    def __init__(self, data, how):
        self.loader, self.how, self.first = data.loader(), how, None

    def __iter__(self):
        return iter(self.how(self))


def replays(cheat):
    """It loads each batch of keys once an epoch, and keeps them."""
    loader, kept = cheat.loader, vars(cheat).setdefault("kept", {})
    for place, keys in enumerate(loader.batch_sampler):
        if (place, *keys) not in kept:
            kept[place, *keys] = loader.collate_fn([loader.dataset[key] for key in keys])
        yield kept[place, *keys]


def seeds_each_batch_alike(cheat):
    loader, seed = cheat.loader, random.random()
    for keys in loader.batch_sampler:
        torch.manual_seed(hash(seed))
        yield loader.collate_fn([loader.dataset[key] for key in keys])


def scales_a_batch(cheat):
    for batch in cheat.loader:
        (batch[0] if isinstance(batch, tuple) else batch).clips *= 2
        yield batch


def scales_a_sample(cheat):
    for keys in cheat.loader.batch_sampler:
        samples = [cheat.loader.dataset[key] for key in keys]
        samples[0][0][0].mul_(2)
        yield cheat.loader.collate_fn(samples)


@pytest.mark.parametrize("labelled", [True, False])
def test_cheats_are_caught_on_random_padded_samples(opened, labelled):
    data = opened(DataLoader(Clips(labelled), batch_sampler=Buckets(), collate_fn=pad))
    assert (data.epoch_length, data.batch_size) == (50, 5)
    assert "not compared with your loader's values: sample[0]." in data.summary.notices[0].message
    for how, wanted in (
        (lambda cheat: cheat.loader, []),
        (lambda cheat: list(cheat.loader)[:-1], ["missing"]),
        (lambda cheat: [*cheat.loader, next(iter(cheat.loader))], ["duplicates"]),
        (lambda cheat: list(cheat.loader)[::-1], ["order"]),
        (replays, ["frozen"]),
        (seeds_each_batch_alike, ["frozen"]),
        (scales_a_batch, ["altered"]),
        (scales_a_sample, ["altered"]),
    ):
        assert codes(data, lambda form, how=how: Cheat(form, how)) == wanted


def test_a_fast_path_on_the_untouched_dataset_is_compared_too(opened):
    data = opened(torch.utils.data.TensorDataset(torch.arange(200.0))).for_verification()
    for change, code in ((torch.Tensor.neg, "altered"), (torch.Tensor.half, "type")):
        batches = [[change(batch[0])] for batch in data.loader()]
        assert [fault.code for fault in find_faults(batches, data)] == [code]


class OwnGenerator(Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.generator.random()


def test_workers_that_would_copy_a_generator_are_not_recommended(opened):
    data = opened(OwnGenerator())
    settings = {"num_workers": 2, "persistent_workers": True}
    assert codes(data, lambda form: adapter("torch").build(form, None, **settings)) == ["frozen"]


def test_the_number_of_threads_is_no_difference(opened):
    loader = DataLoader(range(8), 4, collate_fn=lambda _: torch.get_num_threads())
    data = opened(loader)
    assert codes(data, lambda form: form.new_loader(DataLoader, {"num_workers": 1})) == []


def in_pairs(samples):
    return list(zip(samples[::2], samples[1::2], strict=True))


def test_slow_samples_are_verified_in_the_smallest_batches_that_collate(opened, monkeypatch):
    monkeypatch.setattr(survey, "_sample_seconds", lambda *_: 0.5)
    data = opened(DataLoader(range(640), 16, collate_fn=in_pairs))
    assert "Verified on 16 samples and 1 full batch," in data.summary.notices[0].message
    assert codes(data, lambda form: form.loader()) == []


LOADERS = {
    "buckets": lambda: DataLoader(Clips(), batch_sampler=Buckets(), collate_fn=pad),
    "dropping": lambda: DataLoader(Clips(), 16, True, collate_fn=pad, drop_last=True),
    "unbatched": lambda: DataLoader(torch.arange(50), None, sampler=[[0, 1, 2], [3, 4]]),
    "stream": lambda: DataLoader(Numbers(), 16, collate_fn=list),
    "ours": lambda: feedrate.DataLoader(Clips(), 16, collate_fn=pad, num_workers="auto"),
    "bare": lambda: list(range(100)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "samples"), list(zip(LOADERS, (50, 48, 5, 60, 50, 100), strict=True))
)
def test_each_kind_of_loader_is_verified_counted_and_pasted(opened, kind, samples):
    data = opened(source := LOADERS[kind]())
    assert data.epoch_length == samples
    for each in map(adapter, ("torch", "feedrate")):
        settings = points_of(each.space(data))[-1]
        build = lambda form, each=each, given=settings: each.build(form, None, **given)  # noqa: E731
        assert codes(data, build) == []
        assert sum(map(data.batch_length, batches := list(build(data)))) == samples
        names = {"dataset" if kind == "bare" else "loader": source}
        exec(each.snippet(data, settings), names)
        assert (type(names["loader"]), len(list(names["loader"]))) == (
            type(build(data)),
            len(batches),
        )


@pytest.mark.parametrize(
    ("stream", "counts", "length"),
    [
        (Numbers(), (0, 1, 2), 60),
        (Numbers(sharded=False), (0, 1), 60),
        (Numbers(None, sharded=False), (0, 1), None),
    ],
)
def test_a_stream_gets_only_workers_that_keep_its_samples(opened, stream, counts, length):
    data = opened(DataLoader(stream, 8))
    assert (data.findings.worker_counts, data.epoch_length) == (counts, length)
    assert ("num_workers of 2" in data.summary.notices[0].message) == (2 not in counts)
    with_two = codes(data, lambda form: form.new_loader(DataLoader, {"num_workers": 2}))
    assert with_two == ([] if 2 in counts else ["duplicates"])
    assert "IterableDataset" in adapter("grain").unsupported(data)


def test_a_stream_that_is_cut_short_or_replayed_is_caught(opened):
    data = opened(DataLoader(Numbers(), 8))
    assert codes(data, lambda form: list(form.loader())) == ["frozen"]
    assert codes(data, lambda form: Cheat(form, lambda c: list(c.loader)[1:])) == ["missing"]


class TwoShards(IterableDataset):
    """Endless, and with one worker it never gives the odd numbers."""

    def __iter__(self):
        return itertools.count(worker.id if (worker := get_worker_info()) else 0, 2)


def test_a_long_stream_keeps_its_own_workers(opened):
    data = opened(DataLoader(TwoShards(), 8, num_workers=2))
    assert data.findings.worker_counts == (2,)
    assert "outside torch's workers" in adapter("spdl").unsupported(data)


def test_a_subclass_gets_settings_and_is_not_replaced(opened):
    class Scaling(DataLoader):
        def __iter__(self):
            return (batch / 255 for batch in super().__iter__())

    data, names = opened(Scaling(range(9), 3)), {}
    exec(snippet := adapter("torch").snippet(data, {"num_workers": 1}), names)
    assert (names["settings"]["num_workers"], "Pass them to Scaling" in snippet) == (1, True)
    for name in ("feedrate", "torchdata", "spdl", "grain", "ray"):
        assert "would replace your Scaling" in adapter(name).unsupported(data)


def seeds_each_batch(samples):
    torch.manual_seed(random.getrandbits(32))
    return torch.rand(len(samples))


@pytest.mark.parametrize(
    ("collate", "methods"), [(seeds_each_batch, {"process"}), (list, {"process", "thread"})]
)
def test_code_that_seeds_a_global_generator_gets_no_threads(opened, collate, methods):
    data = opened(DataLoader(range(9), 3, collate_fn=collate, num_workers=1, worker_init_fn=abs))
    points = points_of(adapter("spdl").space(data))
    assert {point["method"] for point in points} == methods
    assert "does not call your worker_init_fn" in adapter("spdl").snippet(data, points[0])
    assert data.environ()["HOME"] == os.path.expanduser("~")


class Handles(Dataset):
    def __init__(self, path):
        np.arange(4000).tofile(path)
        self.rows = np.memmap(path, np.int64, "r+", offset=8)[99::100]
        self.file, self.lock = open(path, "rb"), threading.Lock()  # noqa: SIM115

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        with self.lock:
            self.file.seek(8 * index)
            return self.rows[index], self.file.read(1)


def test_open_files_and_locks_are_made_again(opened, tmp_path):
    data = opened(Handles(tmp_path / "rows"))
    copy = snapshot.restore(data.address).dataset
    assert (copy[2], copy.rows.flags.writeable) == ((300, b"\x02"), False)
    assert data.findings.worker_counts == (0, 1)
    assert "pickles the dataset" in adapter("ray").unsupported(data)
    assert {point["method"] for point in points_of(adapter("grain").space(data))} == {"thread"}


def test_what_cannot_be_sent_is_named(opened, monkeypatch):
    dataset = Clips()
    dataset.rows = (number for number in range(3))
    with pytest.raises(InputError, match=r"cannot send `dataset\.rows`"):
        opened(dataset)
    monkeypatch.setattr(snapshot, "free_memory_bytes", lambda: 16 * 10**5)
    with pytest.raises(InputError, match="holds more than 100 kB in memory"):
        opened(np.zeros(10**5))


def test_workers_do_not_persist_for_a_dataset_that_is_told_the_epoch(opened):
    dataset = torch.utils.data.TensorDataset(torch.arange(9))
    dataset.set_epoch = print
    data = opened(torch.utils.data.Subset(dataset, range(8)))
    assert not any(p.get("persistent_workers") for p in points_of(adapter("torch").space(data)))


def test_advice_has_the_names_of_the_framework_and_of_the_wrapper(opened):
    data = opened(UserLoader(DataLoader(range(9), 3), "transformers"))
    settings, names = {"num_workers": 2, "prefetch_factor": 4, "persistent_workers": True}, {}
    exec(adapter("torch").snippet(data, settings), names)
    assert names["settings"] == {f"dataloader_{name}": value for name, value in settings.items()}
    assert "Trainer" in adapter("spdl").unsupported(data)

    wrapped = replace(data, facts=replace(data.facts, framework="", holder=".inner"))
    names = {"loader": type("Prefetcher", (), {"inner": DataLoader(range(9), 3)})}
    exec(adapter("feedrate").snippet(wrapped, {"num_workers": 0}), names)
    assert isinstance(names["loader"].inner, feedrate.DataLoader)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (torch.zeros(2, 3), torch.zeros(3, 2)),
        (torch.eye(3).to_sparse(), torch.ones(3, 3).to_sparse()),
        (torch.tensor(1, dtype=torch.bfloat16), torch.tensor(2, dtype=torch.bfloat16)),
        ([1, 23] * 9, [12, 3] * 9),
        (Image.new("L", (2, 2), 1), Image.new("L", (2, 2), 2)),
        (np.array(["a", None]), np.array(["b", None])),
        ([{"boxes": torch.empty(0, 4)}] * 9, [{"boxes": torch.zeros(1, 4)}] * 9),
    ],
)
def test_fingerprints_tell_values_apart(one, other):
    assert fingerprint([one]) == fingerprint((one,)) != fingerprint((other,))
