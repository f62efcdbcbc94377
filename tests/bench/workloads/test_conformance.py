"""The invariants of `Workload`, for every workload in the package and for the example."""

import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler

from feedrate.bench.workloads import workload_classes
from feedrate.bench.workloads.base import Workload, WorkloadRequest
from feedrate.bench.workloads.ranks import EpochSampler
from feedrate.bench.workloads.speech.generated import marked_recordings
from feedrate.bench.workloads.verification import batch_ids, find_faults, joined_ids
from feedrate.bench.workloads.video.clips import ClipRecipe
from feedrate.bench.workloads.video.generated import noise_videos
from feedrate.measure.batches import arrays_in, count_bytes
from feedrate.system.importing import load_target
from support import write_classes, write_coco

EXAMPLE = f"{Path(__file__).parents[3]}/examples/own_workload.py:Rows"
TARGETS = {name: f"{each.__module__}:{each.__name__}" for name, each in workload_classes().items()}
TARGETS["example"] = EXAMPLE
# Each workload is opened by its name alone, unless it is given its `DATA` here.
DATA = {
    "images": {
        "noise": lambda folder: "random",
        "photos": lambda folder: write_classes(folder / "caf\udce9"),
        "boxes": write_coco,
    },
    # Few and short files, since they are slow to make and to decode.
    "video": {"short": lambda folder: noise_videos(4, ClipRecipe(2, 2, 32)).storage.root},
    "speech": {"short": lambda folder: marked_recordings().storage.root},
}
SMALL = {"size": 32, "frames": 2, "stride": 2}
MEDIA = ("video", "speech")
CASES = [
    pytest.param((name, case), marks=[pytest.mark.slow] * (name in MEDIA))
    for name in TARGETS
    for case in DATA.get(name, ["default"])
]


@pytest.fixture(params=CASES, ids="-".join)
def case(request, tmp_path):
    """The workload's class as a target, and a small request for it."""
    name, which = request.param
    if name in MEDIA:
        request.getfixturevalue("lasting_cache")
    workload_class = load_target(TARGETS[name])
    data = str(DATA[name][which](tmp_path)) if name in DATA else workload_class.name
    options = {key: value for key, value in SMALL.items() if key in workload_class.option_names}
    return TARGETS[name], WorkloadRequest(data, samples=100, batch_size=8, options=options)


@pytest.fixture
def data(case):
    random.seed(0)
    torch.manual_seed(0)
    return load_target(case[0]).open(case[1])


def identifiable(data):
    return data if (marked := data.marked()) is None else marked


class Loader:
    """Delivers what `order` makes of each epoch's indices."""

    def __init__(self, data, order=list):
        self.data, self.order, self.sampler = data, order, data.sampler()

    def __iter__(self):
        data, order = self.data, self.order(list(self.sampler))
        fixed = BatchSampler(order, data.batch_size, drop_last=False)
        for indices in fixed if data.has_fixed_batch_size else data.bucketed(order):
            yield data.collate([data[index] for index in indices])


def first_batch(data):
    torch.manual_seed(0)
    return next(iter(Loader(data)))


def same(first, second):
    pairs = zip(arrays_in(first), arrays_in(second), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def test_opening_is_deterministic_and_heeds_the_request(case, data):
    again = type(data).open(case[1])
    assert (len(data), data.batch_size) == (100, 8)
    assert (again.summary, repr(again.recipe)) == (data.summary, repr(data.recipe))
    assert same(first_batch(again), first_batch(data))
    assert type(data).open(replace(case[1], samples=99)).summary.content != data.summary.content


def test_opening_imports_no_torch(case):
    script = f"""
import sys
from feedrate.bench.workloads.base import WorkloadRequest
from feedrate.system.importing import load_target
load_target({case[0]!r}).open({case[1]!a}).marked()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_it_reaches_another_process_whole(data, tmp_path):
    for sent in (replace(data, cpus=3, shard_count=5), identifiable(data)):
        sent.save(tmp_path / "saved.npz")
        got = Workload.load(tmp_path / "saved.npz")
        for name in ("__class__", "summary", "recipe", "task", "classes", "cpus", "shard_count"):
            assert getattr(got, name) == getattr(sent, name)
        assert same(first_batch(got), first_batch(sent))


def test_it_knows_the_size_of_a_batch(data):
    if data.has_fixed_batch_size:
        assert data.batch_length(batch := first_batch(data)) == 8
    else:
        assert np.mean([*map(data.batch_length, Loader(data))]) == pytest.approx(8, rel=0.25)
        batch = max(Loader(data), key=count_bytes)
    assert data.batch_bytes == pytest.approx(count_bytes(batch), rel=0.05)
    assert [index for shard in data.shards() for index in shard] == list(range(100))


def test_an_honest_loader_passes(data):
    for each in (data, identifiable(data)):
        assert find_faults(Loader(each), each) == []


@pytest.mark.parametrize(
    ("order", "code"),
    [
        (lambda indices: indices[1:], "missing"),
        (lambda indices: indices + indices[:1], "duplicates"),
        (sorted, "shuffle"),
        (lambda indices: random.Random(0).sample(sorted(indices), len(indices)), "shuffle"),
    ],
)
def test_a_loader_that_cheats_is_caught(data, order, code):
    data = identifiable(data)
    assert [fault.code for fault in find_faults(Loader(data, order), data)] == [code]


def test_each_optional_hook_that_it_has_keeps_its_promise(data):
    if data.classes:
        filtered = replace(data, where=(0,))
        assert 0 < len(filtered.kept()) < len(data)
        assert find_faults(Loader(stand_in := identifiable(filtered)), stand_in) == []
    if (by_class := data.sorted_by_class()) is not None:
        assert list(joined_ids(batch_ids(Loader(by_class, sorted), by_class))) == list(range(100))
        assert list(by_class.labels()) == sorted((data if data.classes else by_class).labels())
    assert all(Path(path).is_file() for path in data.files().values())


@given(st.sets(st.integers(0, 999), min_size=1, max_size=200), st.integers(1, 9), st.integers(0, 5))
def test_the_samplers_of_all_ranks_share_an_epoch_evenly(indices, ranks, number):
    shares = [list(EpochSampler(sorted(indices), rank, ranks, 0, number)) for rank in range(ranks)]
    together = [index for share in shares for index in share]
    assert {len(share) for share in shares} == {len(indices) // ranks}
    assert len(set(together)) == len(together)
    assert set(together) <= indices
