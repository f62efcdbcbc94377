import copy
import json
import pickle
import sys
import threading
import time
import traceback
import weakref
from itertools import count
from unittest.mock import Mock

import pytest
import torch
from torch.utils import data

import feedrate
from feedrate.diagnosis import profiler as sampling
from feedrate.errors import InputError


class Noisy(data.Dataset):
    def __init__(self, seconds=0.0):
        self.seconds = seconds

    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(self.seconds * (30 if index == 41 else 1))
        return torch.rand(2), index


def history(loader):
    torch.manual_seed(0)
    batches = [[part.tolist() for part in batch] for _ in range(2) for batch in loader]
    return batches, torch.get_rng_state().tolist()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (data.DataLoader, {}),
        (data.DataLoader, {"num_workers": 2, "worker_init_fn": torch.manual_seed}),
        (data.DataLoader, {"num_workers": 2, "persistent_workers": True}),
        (feedrate.DataLoader, {"num_workers": 2}),
        (feedrate.DataLoader, {"num_workers": "auto"}),
    ],
)
def test_watching_changes_nothing(kind, options):
    interval = sys.getswitchinterval()
    watched = feedrate.watch(kind(Noisy(), 8, shuffle=True, **options))
    assert history(watched) == history(kind(Noisy(), 8, shuffle=True, **options))
    assert isinstance(watched, kind)
    assert watched.worker_init_fn is options.get("worker_init_fn")
    assert (len(watched), watched.figures()["batches"]) == (8, 16)
    assert sys.getswitchinterval() == pytest.approx(interval, rel=0.01)


@pytest.fixture
def ticking(monkeypatch):
    """Each reading of the clock adds 2 ms. Earlier tests' profilers may still read the real one."""
    ticks, ours = count(step=0.002), threading.get_ident()

    def now():
        return next(ticks) if threading.get_ident() == ours else time.perf_counter()

    monkeypatch.setattr(sampling, "time", Mock(wraps=time, perf_counter=now))


def look(sampler, frames, tick):
    if ended := sampler._time_sample(frames, tick):
        sampler._note_if_slow(ended)


def test_a_sample_is_not_charged_for_the_slower_looks_after_its_batch(tmp_path, ticking):
    class Looked:
        def __getitem__(self, index):
            for _ in range(2):
                look(sampler, [sys._getframe()], 0.002)

    sampler = sampling._ThreadProfiler(sampling.Profiler(tmp_path, 0))
    sampler._work.batches = 1
    Looked()[7]
    look(sampler, [], 0.05)
    assert list(sampler._work.slowest.values()) == [pytest.approx(0.004)]


def test_a_sample_that_a_batch_source_fills_is_timed_under_its_outer_key(tmp_path, ticking):
    class Filled(Noisy, feedrate.BatchSource):
        def fill_batch(self, keys, allocate):
            for key in keys:
                frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]
                for _ in range(5 if key == 7 else 1):
                    look(sampler, frames, 0.002)
            return torch.tensor(keys[:])

    sampler = sampling._ThreadProfiler(sampling.Profiler(tmp_path, 0))
    sampler._work.batches = 1
    list(feedrate.DataLoader(Filled() + Filled(), batch_sampler=[[1, 70, 71, 2]]))
    assert sampler._work.slowest == {"sample 71": pytest.approx(0.01)}


def test_the_profiler_keeps_no_local_of_a_function_that_has_returned():
    def train():
        weights = torch.zeros(1)
        list(feedrate.watch(data.DataLoader(data.Subset(Noisy(0.02), [0, 1]))))
        return weakref.ref(weights)

    assert [train()() for _ in range(3)] == [None] * 3


def test_loading_without_workers_does_not_count_as_receiving():
    watched = feedrate.watch(feedrate.DataLoader(Noisy(), 8))
    assert len(list(watched)) == 8
    assert watched._watcher.seen.totals.receive_seconds == 0


@pytest.mark.parametrize("kind", [data.DataLoader, feedrate.DataLoader])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_verdict_names_the_line_and_the_slow_sample(kind, workers, tmp_path):
    watched = feedrate.watch(kind(Noisy(0.01), 4, num_workers=workers))
    for _ in watched:
        time.sleep(0.001)
    found = watched.diagnosis()
    assert found.bottleneck == "read"
    assert found.wait_share == watched.figures()["wait_share"] > 0.5
    assert "time.sleep(self.seconds" in found.lines[0].name
    assert "sample 41" in [each.name for each in found.slowest]
    assert any("num_workers=" in advice.change for advice in found.advice)
    found.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [sum(e["name"] == name for e in events) for name in ("step", "load")] == [16, 16]


def test_the_share_is_the_waiting_over_the_time(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def slow():
        for seconds in [3] * 200 + [0] * 200:
            now[0] += seconds
            yield seconds

    watched = feedrate.watch(slow())
    for _ in watched:
        now[0] += 1
    assert watched.figures() == {
        "wait_share": 0.6,
        "recent_wait_share": 0,
        "waited_seconds": 600,
        "step_seconds": 400,
        "batches": 400,
    }


def test_what_is_kept_does_not_grow():
    watched, sizes = feedrate.watch(data.DataLoader(range(1000), None)), []
    for _ in range(6):
        assert sum(1 for _ in watched) == 1000
        sizes.append(len(pickle.dumps(watched._watcher.observe())))
    assert sizes[-1] < 1.1 * sizes[0]


def test_copies_are_watched_too():
    watched = feedrate.watch(data.DataLoader(Noisy(), 8))
    assert feedrate.watch(watched) is watched
    for twin in (copy.copy(watched), type(watched)(Noisy(), 8)):
        list(twin)
    assert watched.figures()["batches"] == 16
    sent = pickle.loads(pickle.dumps(watched))
    assert len(list(sent)) == sent.figures()["batches"] == 8
    with pytest.raises(InputError, match="cannot watch a int"):
        feedrate.watch(3)


@pytest.mark.parametrize("told", [False, True])
def test_a_forgotten_set_epoch_is_noticed(told):
    sampler = data.DistributedSampler(range(8), 2, 0)
    watched = feedrate.watch(data.DataLoader(range(8), sampler=sampler))
    for epoch in range(2):
        sampler.set_epoch(epoch * told)
        list(watched)
    assert [notice.code for notice in watched.diagnosis().notices] == ["stale-epoch"] * (not told)


def test_a_loop_that_starts_an_iterator_for_each_step():
    watched = feedrate.watch(torch.utils.data.DataLoader(range(9)))
    assert "no batch yet" in str(watched.diagnosis())
    for _ in range(6):
        next(iter(watched))
        time.sleep(0.01)
    assert watched.figures()["step_seconds"] >= 0.04


def test_an_iterator_stays_one():
    watched = feedrate.watch(number for number in range(3))
    assert (bool(watched), next(watched), list(watched)) == (True, 0, [1, 2])
    assert watched.figures()["batches"] == 3
