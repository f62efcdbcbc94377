"""`feedrate.tune` with its default strategy, on real loaders and real processes.

Each dataset here sleeps, so that which settings are better does not depend on a quiet machine.
"""

import os
import random
import time

import numpy as np
import psutil
import pytest
import torch
from threadpoolctl import threadpool_info
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

import feedrate
from feedrate.errors import InputError
from feedrate.measure import trials
from feedrate.measure.torch_loader import rebuild
from feedrate.report.json_format import from_json, to_json
from feedrate.system.usage import memory_bytes
from feedrate.tuning import auto, candidates, probe
from feedrate.tuning.result import Tuning
from feedrate.tuning.search import race
from support import linux_only, needs_fork, new_children


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr(auto, "_TRIAL_SECONDS", (0.1, 0.1))
    monkeypatch.setattr(auto, "_MOST_ROUNDS", 3)
    monkeypatch.setattr(race, "MOST_TRIALS", 6)
    monkeypatch.setattr(candidates, "most_workers", lambda _: 8)
    before = psutil.Process().children(recursive=True)
    yield
    assert new_children(before) == []


def tune(loader, **options):
    return feedrate.tune(loader, progress=False, **options)


@pytest.fixture
def usual_rounds(monkeypatch):
    """An offer is made only if it is shown, and one disturbed round of three would hide it."""
    monkeypatch.setattr(auto, "_MOST_ROUNDS", 5)


def codes(tuning):
    return [notice.code for notice in tuning.notices]


class Waiting:
    def __init__(self, seconds=0.02, length=100_000, width=4):
        self.seconds, self.length, self.width = seconds, length, width

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.full((self.width,), index)


def test_a_waiting_dataset_is_profiled_tuned_shown_and_remembered():
    loader = DataLoader(Waiting(), batch_size=4)
    best = tune(loader)
    assert best.strategy == "auto"
    assert best.kwargs.keys() == {"num_workers", "prefetch_factor"}
    assert best.kwargs["num_workers"] >= 5
    assert ("many-workers" in codes(best)) == (best.kwargs["num_workers"] > best.machine.cpus)
    assert best.profile.wait_seconds > best.profile.cpu_seconds
    assert best.profile.batch_bytes == 4 * 4 * 8
    baselines = {each.baseline for each in best.comparisons}
    assert baselines == {"your settings", "PyTorch's default", "half the cores"}
    assert f"num_workers={best.kwargs['num_workers']}" in repr(best).splitlines()[-1]
    assert from_json(to_json(best), Tuning).profile == best.profile

    again = tune(DataLoader(Waiting(), batch_size=4, **best.kwargs))
    assert (again.remembered, again.settings) == (True, best.settings)


@needs_fork
def test_a_crowded_cpu_is_not_taken_for_storage(monkeypatch):
    """Here all the time that a worker does not compute is time in the kernel's run queue."""
    monkeypatch.setattr(
        probe, "thread_queued_seconds", lambda: time.monotonic() - time.thread_time()
    )
    loader = DataLoader(Waiting(), batch_size=2)
    profile = probe._probe(rebuild(loader, {"num_workers": 1}), len, None, 1)
    assert profile.wait_seconds < profile.queued_seconds / 10


def test_a_loader_that_was_fine_is_told_so():
    best = tune(DataLoader(Waiting(0.02), batch_size=2, num_workers=1), step=0.1)
    assert best.settings == {"num_workers": 1, "prefetch_factor": 2}
    assert "already fine" in repr(best)
    assert "waits for data" in repr(best)


def test_dropping_the_workers_warns_of_their_init_function():
    for init in (None, id):  # The second result may be the first one, remembered.
        loader = DataLoader(range(20_000), num_workers=1, worker_init_fn=init)
        best = tune(loader, space={"num_workers": [0]})
        assert (best.settings["num_workers"], "worker-init" in codes(best)) == (0, bool(init))


def test_batches_too_slow_for_the_budget_give_a_prediction():
    best = tune(DataLoader(Waiting(0.05), batch_size=2000), budget=8)
    assert best.trials == ()
    assert best.profile.batch_seconds > 90
    assert best.settings["num_workers"] == 0
    assert {"predicted", "unconfirmed"} <= set(codes(best))
    assert "many-workers" not in codes(best)


def test_a_trial_that_would_pass_the_budget_is_cut_off_and_is_no_failure():
    def build(patience):
        while True:
            time.sleep(600 if patience == 1 else 0.001)
            yield [1]

    best = tune(build, space={"patience": [1, 2]}, budget=3, timeout=300)
    assert best.settings == {"patience": 2}
    assert {trial.status for trial in best.trials} == {"ok"}
    assert "budget" in codes(best)


def slow_start(_):
    time.sleep(0.4)


@pytest.mark.slow
@pytest.mark.usefixtures("usual_rounds")
def test_persistence_is_offered_and_chosen_only_when_allowed():
    loader = DataLoader(Waiting(0.03, length=32), batch_size=2, worker_init_fn=slow_start)
    space = {"num_workers": [4]}
    best = tune(loader, space=space)
    assert not best.loader().persistent_workers
    assert "persistent_workers" in [offer.option for offer in best.offers]
    assert 'allow="persistent_workers"' in best._repr_html_().replace("&#34;", '"')

    allowed = tune(loader, space=space, allow="persistent_workers").loader()
    assert allowed.persistent_workers
    assert [torch.cat(list(allowed))[:, 0].tolist() for _ in range(2)] == [list(range(32))] * 2


class Straggling(Waiting):
    def __getitem__(self, index):
        time.sleep(0.15 if index % 9 == 0 else 0.002)
        return index


@pytest.mark.slow
@pytest.mark.usefixtures("usual_rounds")
@pytest.mark.thorough
def test_unordered_delivery_is_offered_and_chosen_only_when_allowed(monkeypatch):
    monkeypatch.setattr(auto, "_TRIAL_SECONDS", (0.8, 0.8))  # Several stragglers in each.
    loader, space = DataLoader(Straggling()), {"num_workers": [8], "prefetch_factor": [1]}
    best = tune(loader, space=space)
    assert best.loader().in_order
    assert "in_order" in [offer.option for offer in best.offers]
    assert tune(loader, space=space, allow=["in_order"]).kwargs["in_order"] is False


class Stream(IterableDataset):
    def __iter__(self):
        for index in range(10_000):
            time.sleep(0.02)
            yield index


@pytest.mark.slow
@pytest.mark.usefixtures("usual_rounds")
def test_an_iterables_worker_count_is_offered_and_chosen_only_when_allowed():
    loader = DataLoader(Stream(), batch_size=2)
    best = tune(loader)
    assert best.settings["num_workers"] == 0
    assert [offer.option for offer in best.offers] == ["num_workers"]
    assert "unless it shards itself" in repr(best)
    assert tune(loader, allow="num_workers").settings["num_workers"] > 2


def test_a_batch_size_that_the_device_cannot_hold_is_not_chosen():
    def step(batch):
        if len(batch) > 16:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        time.sleep(0.03)

    loader = DataLoader(Waiting(0), batch_size=2, drop_last=True)
    best = tune(loader, step=step, batch_sizes=[2, 8, 16, 32, 64], space={"num_workers": [0]})
    assert best.kwargs["batch_size"] == 16
    assert {t.status for t in best.trials if t.settings.get("batch_size", 2) > 16} == {"memory"}
    assert (len(next(iter(best.loader()))), len(best.loader())) == (16, 100_000 // 16)
    assert len(next(iter(loader))) == 2


@pytest.mark.usefixtures("quick_trials")
def test_a_step_of_ones_own_never_gets_another_batch_size_unasked():
    sizes = set()
    tune(DataLoader(Waiting(0), batch_size=8), step=lambda batch: sizes.add(len(batch)))
    assert sizes == {8}


class Hungry(Waiting):
    def __getitem__(self, index):
        if get_worker_info() and not hasattr(self, "held"):
            # In steps. The watchdog would stop a sudden leap, for fear of the next.
            self.held = [time.sleep(0.02) or np.ones(40_000_000, np.uint8) for _ in range(10)]
        return super().__getitem__(index)


@linux_only
@pytest.mark.parametrize("space", [None, {"num_workers": [6, 8]}])
def test_settings_that_would_pass_the_memory_limit_are_never_tried(space):
    limit = memory_bytes([psutil.Process()]) + 1_250_000_000
    best = tune(DataLoader(Hungry(), batch_size=4, num_workers=6), max_memory=limit, space=space)
    assert best.settings["num_workers"] <= 2
    assert space or best.settings["num_workers"] == 2
    assert all(trial.timing.peak_memory_bytes < limit for trial in best.trials)
    assert "num_workers=6, prefetch_factor=2 was not tried" in best.notices[0].message


@pytest.mark.parametrize(("free", "most"), [(6_400_000, 0), (25_000_000, 5)])
@pytest.mark.usefixtures("quick_trials")
def test_a_small_dev_shm_is_respected_and_the_need_is_named(monkeypatch, free, most):
    for module in (trials, candidates):
        monkeypatch.setattr(module, "free_shm_bytes", lambda: free)
    best = tune(DataLoader(Waiting(width=3_800_000 // 8 // 4), batch_size=4, num_workers=4))
    queues = [
        t.settings["num_workers"] * (t.settings["prefetch_factor"] or 0)
        for t in best.trials
        if t.timing
    ]
    assert max(queues) <= most
    assert "MB of /dev/shm" in " ".join(map(str, best.notices))


@linux_only
@pytest.mark.usefixtures("quick_trials")
def test_the_limit_on_open_files_is_respected():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 55, limits[1]))
    try:
        best = tune(DataLoader(Waiting(), batch_size=4))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert {trial.status for trial in best.trials} == {"ok"}
    assert "open-files" in codes(best)


class Threaded(Waiting):
    def __getitem__(self, index):
        torch.ones(400, 400).exp().sum()  # Large enough for OpenMP.
        found = threadpool_info() if index == 0 else []
        pools = [pool["num_threads"] for pool in found if pool["user_api"] == "blas"]
        time.sleep(0.3 if torch.get_num_threads() == 1 else 0.005)
        return torch.tensor([torch.get_num_threads(), max(pools, default=2), self.width])


def note_init(_):
    get_worker_info().dataset.width = 99


@pytest.mark.slow
def test_threads_in_a_worker_can_be_tuned_and_keep_the_users_init_function():
    loader = DataLoader(Threaded(), num_workers=1, worker_init_fn=note_init, timeout=60)
    best = tune(loader, space={"worker_threads": [1, 2]})
    assert best.settings["worker_threads"] == 2
    assert "worker_threads" not in best.kwargs
    torch.ones(1000, 1000).exp().sum()  # A fork after this is what hangs GNU OpenMP.
    assert next(iter(best.loader())).tolist() == [[2, 2, 99]]


class Drawing(Waiting):
    def __init__(self, log):
        super().__init__(0.002, length=5000)
        self.log, self.rng = log, np.random.default_rng(1)

    def __getitem__(self, index):
        with open(self.log / str(os.getpid()), "a") as file:
            print(index, file=file)
        return self.rng.random() + random.random() + np.random.rand() + torch.rand(()).item()


@pytest.mark.parametrize("step", [None, lambda _: torch.rand(1)], ids=["forked", "inline"])
@pytest.mark.parametrize("distributed", [False, True])
def test_trials_draw_other_samples_and_leave_the_callers_state(tmp_path, step, distributed):
    def first_batch(tuned):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        dataset = Drawing(tmp_path)
        order = {"shuffle": True, "generator": torch.Generator().manual_seed(1)}
        if distributed:
            order = {"sampler": DistributedSampler(dataset, 2, 0)}
        loader = DataLoader(dataset, batch_size=5, **order)
        if tuned:
            tune(loader, step=step, space={"num_workers": [1]})
        return next(iter(loader)).tolist(), list(loader.sampler)

    assert first_batch(tuned=True) == first_batch(tuned=False)
    assert len({path.read_text()[:20] for path in tmp_path.iterdir()}) > 3


def test_a_dataset_that_fails_in_workers_keeps_none():
    class MainOnly(Waiting):
        def __getitem__(self, index):
            assert not get_worker_info(), "no workers, please"
            return index

    best = tune(DataLoader(MainOnly(), batch_size=4))
    assert best.settings["num_workers"] == 0
    assert "no workers, please" in best.notices[0].message


def test_a_factory_is_raced():
    def build(threads=2, codec="a"):
        for _ in range(1000):
            time.sleep(0.08 / threads / len(codec))
            yield np.zeros((8, 2))

    best = tune(build, space={"threads": [1, 2, 4], "codec": ["a", "bb"]})
    assert (best.settings, best.kwargs) == ({"threads": 4, "codec": "bb"}, {})
    (own,) = best.comparisons
    assert own.settings == {"threads": 2, "codec": "a"}


@pytest.mark.usefixtures("quick_trials")
def test_the_callers_other_workers_live_on():
    validation = DataLoader(Waiting(0, length=2), num_workers=1, persistent_workers=True)
    assert len(list(validation)) == 2
    tune(DataLoader(Waiting(), batch_size=2), space={"num_workers": [2]})
    assert len(list(validation)) == 2
    validation._iterator._shutdown_workers()


@pytest.mark.usefixtures("quick_trials")
def test_a_subclass_that_looks_into_its_batches_is_probed():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    best = tune(Doubling(Waiting(), batch_size=2), space={"num_workers": [0]})
    assert best.profile.batch_bytes == 2 * 4 * 8


@pytest.mark.usefixtures("quick_trials")
def test_a_step_of_ones_own_is_never_broken_off():
    calls = []

    def step(_):
        calls.append("begun")
        time.sleep(3.5 if len(calls) == 1 else 0.001)
        calls.append("ended")

    tune(DataLoader(Waiting(0)), step=step, timeout=3, space={"num_workers": [0]})
    assert calls == ["begun", "ended"] * (len(calls) // 2)


@pytest.mark.slow
def test_the_line_to_paste_replaces_what_needs_workers():
    options = {"num_workers": 2, "prefetch_factor": 4, "timeout": 30}
    loader = DataLoader(Waiting(0, length=3), batch_size=4, worker_init_fn=slow_start, **options)
    best = tune(loader)
    assert repr(best).endswith("num_workers=0, prefetch_factor=None, timeout=0")
    assert len(list(DataLoader(loader.dataset, **options | best.kwargs))) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allow": "shuffle"}, "allow takes persistent_workers"),
        ({"allow": True}, "allow takes"),
        ({"batch_sizes": 64}, "batch_sizes must list"),
        ({"batch_sizes": [64, 0]}, "batch_sizes must list"),
        ({"batch_sizes": range(1, 10**12)}, "batch_sizes must list"),
        ({"batch_sizes": [2], "strategy": "grid"}, 'strategy="auto"'),
        ({"batch_sizes": [2]}, "batch sampler of your own"),
        ({"space": {"worker_threads": [0]}}, "worker_threads from 1"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        tune(DataLoader(Waiting(), batch_sampler=[[0, 1]]), **options)
