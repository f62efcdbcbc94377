"""`feedrate.tune`, on real loaders and real processes."""

import gc
import os
import pickle
import random
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, get_worker_info

import feedrate
from feedrate.errors import InputError, RunError
from feedrate.measure import trials
from feedrate.system.usage import memory_bytes
from feedrate.tuning import dpt
from feedrate.tuning.signature import DatasetSignature, describe_source
from support import linux_only, new_children

TWO = {"num_workers": [1, 2], "prefetch_factor": [2]}


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr(dpt, "_TRIAL_SECONDS", (0.05, 0.05))
    monkeypatch.setattr(dpt, "_ROUNDS", 1)
    before = psutil.Process().children(recursive=True)
    yield
    assert new_children(before) == []


def tune(loader, **options):
    return feedrate.tune(loader, **{"strategy": "grid", "progress": False} | options)


class Waiting:
    def __init__(self, seconds=0.01, width=4):
        self.seconds, self.width = seconds, width

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.full((self.width,), index)


def searched(tuning):
    found = [trial for trial in tuning.trials if trial.stage == "search"]
    return [(t.settings["num_workers"], t.settings["prefetch_factor"], t.status) for t in found]


def test_the_default_is_dpts_grid_against_both_baselines(monkeypatch):
    monkeypatch.setattr(dpt, "_ROUNDS", 2)  # One gives no comparison.
    best = tune(DataLoader(Waiting(0), batch_size=2), budget=None, step="1ms")
    grid = [(w, p, "ok") for w in range(1, best.machine.cpus + 1) for p in (1, 2, 3, 4)]
    assert searched(best) == grid
    assert [each.baseline for each in best.comparisons] == [
        "your settings",
        "PyTorch's default",
        "half the cores",
    ]
    assert all(0 < trial.timing.utilisation <= 1 for trial in best.trials)


@pytest.mark.slow
def test_the_rebuilt_loader_keeps_everything_else(monkeypatch):
    monkeypatch.setattr(dpt, "_ROUNDS", 4)  # Enough to show the gain.

    class Mine(DataLoader):
        def __init__(self, data, flavour):
            super().__init__(
                data,
                batch_size=3,
                sampler=[5, 3, 1, 8] * 300,  # So that starting workers counts for little.
                collate_fn=lambda b: len(b) * [b[0][0].item()],
            )
            self.flavour = flavour

    loader = Mine(Waiting(), "mint")
    best = tune(loader, space={"num_workers": [1, 4], "prefetch_factor": [2]})
    rebuilt = best.loader()
    assert best.kwargs == best.settings == {"num_workers": 4, "prefetch_factor": 2}
    assert (type(rebuilt), rebuilt.flavour, rebuilt.num_workers) == (Mine, "mint", 4)
    assert rebuilt.dataset is loader.dataset
    loader.dataset.seconds = 0
    assert list(rebuilt) == list(loader)
    assert loader.num_workers == 0
    assert "num_workers=4, prefetch_factor=2" in repr(best)
    assert pickle.loads(pickle.dumps(best)).trials == best.trials


class Stateful(Waiting):
    def __init__(self):
        super().__init__(0)
        self.rng, self.calls = np.random.default_rng(1), 0

    def __getitem__(self, index):
        self.calls += 1
        return self.rng.random() + random.random() + np.random.rand() + torch.rand(()).item()


@pytest.mark.parametrize("step", [None, lambda batch: torch.rand(1)], ids=["forked", "inline"])
def test_the_callers_state_is_as_it_was(step):
    def first_epoch(tuned):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        sampler = WeightedRandomSampler([1] * 50, 50, generator=torch.Generator().manual_seed(1))
        loader = DataLoader(Stateful(), batch_size=5, sampler=sampler)
        if tuned:
            tune(loader, step=step, space=TWO)
        return torch.cat(list(loader)).tolist(), loader.dataset.calls, list(sampler)

    assert first_epoch(tuned=True) == first_epoch(tuned=False)


def test_a_callable_step_runs_in_the_callers_process():
    pids = []
    tune(DataLoader(Waiting(0), batch_size=4), step=lambda _: pids.append(os.getpid()), space=TWO)
    assert len(pids) > 16
    assert set(pids) == {os.getpid()}


class Troubled(Waiting):
    def __getitem__(self, index):
        workers = info.num_workers if (info := get_worker_info()) else 0
        if workers == 2:
            os._exit(3)
        if workers == 3:
            time.sleep(600)
        if workers == 4:
            self.held = [np.ones(10_000_000, np.uint8) for _ in range(100)]
        return index


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("step", [None, lambda batch: None], ids=["forked", "inline"])
def test_a_crash_a_hang_and_an_overflow_are_results(step):
    best = tune(
        DataLoader(Troubled(), batch_size=2, num_workers=2),
        step=step,
        space={"num_workers": [1, 2, 3, 4], "prefetch_factor": [1, 2]},
        timeout=7,
        max_memory=memory_bytes([psutil.Process()]) + 600_000_000,
    )
    assert searched(best) == [
        *[(1, 1, "ok"), (1, 2, "ok"), (2, 1, "failed"), (2, 2, "failed")],
        *[(3, 1, "timeout"), (4, 1, "memory")],
    ]
    assert best.settings["num_workers"] == 1


def test_batches_too_large_for_dev_shm_are_not_tried(monkeypatch):
    monkeypatch.setattr(trials, "free_shm_bytes", lambda: 64_000_000)
    best = tune(DataLoader(Waiting(0, width=38_000_000 // 8 // 4), batch_size=4), space=TWO)
    assert best.loader().num_workers == 0
    assert "need 114 MB of /dev/shm, which has 64 MB free" in best.notices[0].message


def test_a_dataset_that_always_fails_raises_its_error():
    with pytest.raises(RunError, match="TypeError: 'str' object cannot be interpreted"):
        tune(DataLoader(Waiting("long")), space=TWO)


class Unsharded(IterableDataset):
    def __iter__(self):
        return iter(range(10))


@pytest.mark.parametrize("count", [0, 1])
def test_an_iterable_keeps_its_worker_count(count):
    best = tune(DataLoader(Unsharded(), batch_size=2, num_workers=count))
    assert {trial.settings["num_workers"] for trial in best.trials} == {count}
    assert torch.cat(list(best.loader())).tolist() == list(range(10))


def test_options_that_need_workers_do_not_break_the_baseline_without_them():
    options = {"persistent_workers": True, "timeout": 30, "multiprocessing_context": "fork"}
    best = tune(DataLoader(Waiting(0), num_workers=1, **options), space=TWO)
    assert {trial.status for trial in best.trials} == {"ok"}
    assert best.loader().persistent_workers


def test_any_loader_can_be_tuned_through_a_factory():
    def build(threads):
        for _ in range(100):
            time.sleep(0.05 / threads)
            yield np.zeros((8, 2))

    best = tune(build, space={"threads": [1, 10]})
    assert (best.settings, best.kwargs) == ({"threads": 10}, {})
    assert next(best.loader()).shape == (8, 2)


@pytest.mark.slow
def test_a_result_is_reused_until_the_kind_of_data_changes():
    def remembered(dataset=None, batch_size=2, sampler=None, pause=0, **options):
        def collate(samples):
            time.sleep(pause)
            return torch.stack(samples)

        loader = DataLoader(
            dataset or Waiting(0.02), batch_size, sampler=sampler, collate_fn=collate
        )
        return tune(loader, space={"num_workers": [2]}, **options).remembered

    assert [remembered(), remembered()] == [False, True]
    assert not remembered(fresh=True)
    assert not remembered(Waiting(0))
    assert not remembered(Waiting(0.02, width=400))
    assert not remembered(batch_size=3)
    assert not remembered(sampler=range(4))
    assert not remembered(pause=0.05)
    assert remembered()


def test_a_damaged_memory_is_measured_again(cache):
    loader = DataLoader(Waiting(0))
    tune(loader, space=TWO)
    (entry,) = cache.glob("tunings/*/*.json")
    entry.write_text(entry.read_text()[:100])
    assert not tune(loader, space=TWO).remembered


def test_the_source_names_hosts_and_disks_but_no_secret(tmp_path):
    inner = Waiting()
    inner.urls, inner.root = ["s3://key:secret@bucket/a.jpg"], tmp_path
    source = describe_source(torch.utils.data.Subset(inner, [0]))
    assert "s3://bucket" in source
    assert any(os.path.ismount(each) for each in source)
    assert "secret" not in str(source)


def test_a_kind_allows_for_noise():
    assert DatasetSignature(1000, 0.004).resembles(DatasetSignature(1100, 0.005))
    assert not DatasetSignature(1000, 0.004).resembles(DatasetSignature(1000, 0.008))


def test_a_dataset_that_closes_its_file_when_it_goes_keeps_it_open():
    class Closing(Waiting):
        def __del__(self):
            self.file.close()

    dataset = Closing(0)
    with open(__file__) as dataset.file:
        tune(DataLoader(dataset), step=lambda _: None, space=TWO)
        gc.collect()
        assert not dataset.file.closed


class Lines(IterableDataset):
    def __init__(self, file):
        self.file = file

    def __iter__(self):
        return map(int, self.file)


@linux_only
def test_what_can_be_read_only_once_is_not_used_up(tmp_path):
    (tmp_path / "numbers").write_text("1\n" * 20_000)
    with open(tmp_path / "numbers") as file:
        loader = DataLoader(Lines(file), batch_size=100)
        tune(loader)
        with pytest.raises(InputError, match="`file` can be read only once"):
            tune(loader, step=lambda _: None)
        assert sum(map(len, loader)) == 20_000


def test_a_slow_step_is_not_taken_for_a_hang():
    best = tune(lambda n: [[1]] * 100, space={"n": [1]}, step=0.5, timeout=3.5, budget=600)
    assert best.trials[0].status == "ok"


def test_a_dataset_that_only_works_in_workers_is_tuned_but_not_remembered():
    class InWorkers(Waiting):
        def __getitem__(self, index):
            return get_worker_info().id

    best = tune(DataLoader(InWorkers(), num_workers=1), space=TWO)
    assert best.settings["num_workers"] > 0
    assert "not-remembered" in [notice.code for notice in best.notices]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "magic"}, "strategy must be"),
        ({"budget": "soon"}, "budget must be a time"),
        ({"max_memory": "10MB"}, "includes this process"),
        ({"step": -1}, "step must be a time"),
        ({"space": {"batch_size": [1]}}, "cannot tune batch_size"),
        ({"space": {"num_workers": [-1]}}, "whole numbers"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        tune(DataLoader(Waiting()), **options)


def test_what_cannot_be_tuned_says_what_can():
    with pytest.raises(InputError, match="cannot tune a Waiting"):
        tune(Waiting())
    wrapper = DataLoader(Waiting())
    wrapper.inner = DataLoader(Waiting())
    with pytest.raises(InputError, match="draws its batches from `inner`"):
        tune(wrapper)
