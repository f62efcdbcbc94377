"""Datasets with side effects, generators or open files give the same batches wherever they load."""

import contextlib
import os
import random
import sys
import tempfile
import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils import data

import awkward
import feedrate
from awkward import Case, Disturber, Saboteur
from loading import Of, seed_all, steer_at_random, where
from support import linux_only, needs_fork


def auto(dataset, size=3, **options):
    return feedrate.DataLoader(dataset, size, num_workers="auto", **options)


def values(loader, epochs=2):
    return [value for _ in range(epochs) for batch in loader for value in batch.flatten().tolist()]


@linux_only
@pytest.mark.filterwarnings("ignore:.*It is replaced", "ignore:to resume a stream")
@pytest.mark.filterwarnings(
    "ignore:the sampler gives another order"
)  # The one that reads the loop.
@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 24))]
)
def test_worker_counts_kills_and_resumes_never_show_in_the_batches(seed, tmp_path):
    case, path = Case.draw(random.Random(seed)), awkward.write_rows(tmp_path)
    expected, disturber = awkward.run(case, path, Saboteur()), Disturber(seed, rate=0.25)
    with disturber.steering():
        assert awkward.run(case, path, disturber) == expected, case
    assert disturber.counts["resumes"]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("ones", [torch.ones, np.ones, lambda shape: [*np.ones(shape)]])
def test_samples_that_are_edited_in_place_do_not_decay(ones, persistent):
    rows = ones((2000, 2))

    def halved(index):
        row = rows[707 + index]
        row /= 2
        return row

    if isinstance(rows, torch.Tensor) and os.environ.get("FEEDRATE_TEST_FORKSERVER"):
        pytest.skip("torch sends a tensor to such workers by sharing its memory")
    assert set(values(auto(Of(12, halved), persistent_workers=persistent), epochs=3)) == {0.5}
    assert np.all(np.asarray(rows) == 1)


def test_a_sample_that_seeds_torch_leaves_the_callers_generators_alone(monkeypatch):
    seeded = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeded.append)
    steer_at_random(monkeypatch, 0)
    assert values(auto(Of(30, lambda index: torch.manual_seed(index) and index)), 1) == [*range(30)]
    assert not seeded


@pytest.mark.parametrize("most", [0, 2])
def test_the_callers_autocast_does_not_reach_a_sample(most):
    with torch.autocast("cpu"):
        loader = auto(Of(4, lambda _: torch.ones(1, 1) @ torch.ones(1, 1)), max_workers=most)
        assert {batch.dtype for batch in loader} == {torch.float32}
        assert torch.is_autocast_enabled("cpu")


GENERATORS = {
    "numpy": (np.random.default_rng, lambda rng: rng.random()),
    "legacy numpy": (partial(np.random.RandomState, 0), lambda rng: rng.rand()),
    "python": (partial(random.Random, 0), lambda rng: rng.random()),
    "torch": (torch.Generator, lambda rng: torch.rand((), generator=rng).item()),
}
MODULE_RNG = np.random.default_rng(0)


class Owner:
    """Draws from a generator that it makes at once, or at its first use."""

    __slots__ = ("kind", "rngs")

    def __init__(self, kind, *, lazily):
        self.kind, self.rngs = kind, {}
        if not lazily:
            self.rngs["made"] = GENERATORS[kind][0]()

    def __call__(self, *_):
        make, draw = GENERATORS[self.kind]
        if not self.rngs:
            self.rngs[os.getpid()] = make()
        return draw(*self.rngs.values())


OWNERS = {
    **{kind: lambda kind=kind: (Owner(kind, lazily=False), None) for kind in GENERATORS},
    "first use": lambda: (Owner("numpy", lazily=True), None),
    "collator": lambda: (
        int,
        partial(lambda own, _: torch.tensor(own()), Owner("torch", lazily=True)),
    ),
    "global": lambda: (lambda _: MODULE_RNG.random(), None),
    "worker's seed": lambda: (
        lambda i: random.Random(data.get_worker_info().seed + 9 * i).random(),
        None,
    ),
}


@pytest.mark.parametrize("owner", OWNERS)
def test_own_generators_differ_between_epochs_and_repeat_between_runs(owner, monkeypatch):
    def run(**options):
        seed_all(0)
        make, collate = OWNERS[owner]()
        return values(auto(Of(18, make), collate_fn=collate, **options))

    first = run(max_workers=1)
    assert len(set(first)) == len(first) >= 12
    steer_at_random(monkeypatch, 1)
    assert run() == first
    if owner != "worker's seed":
        assert run(max_workers=0) == first


def test_a_generator_made_on_first_use_costs_no_second_edit():
    class Both:
        def __init__(self):
            self.rows, self.rng = [{"tokens": [n]} for n in range(99)], None

        def __len__(self):
            return 99

        def __getitem__(self, index):
            self.rng = self.rng or np.random.default_rng(0)
            self.rows[index]["tokens"].append(self.rng.random())
            return len(self.rows[index]["tokens"])

    assert set(values(auto(Both()))) == {2}


def test_a_generator_that_is_seeded_by_each_sample_keeps_its_draws():
    class Fixed(Of):
        def __getitem__(self, index):
            self.rng = random.Random(index)
            return self.rng.random()

    assert values(auto(Fixed(6, None))) == 2 * [random.Random(n).random() for n in range(6)]


@needs_fork
@pytest.mark.parametrize("mode", ["rb", "w+b", "zip"])
def test_each_worker_has_its_own_position_in_a_file(mode, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "rows.zip", "w") as archive:
        archive.writestr("row", os.urandom(100_000))
    opened = {
        "rb": partial(open, path, "rb", 0),
        "w+b": partial(tempfile.TemporaryFile, buffering=0),
    }
    with opened.get(mode, partial(zipfile.ZipFile, path))() as handle:
        file = getattr(handle, "fp", handle)
        before = os.lseek(file.fileno(), 5, os.SEEK_SET)

        def move(index):
            inherited = getattr(handle, "fp", handle).fileno()
            return os.lseek(inherited, 1, os.SEEK_CUR)

        assert list(auto(Of(3, move), None, max_workers=1)) == [6, 7, 8]
        assert os.lseek(file.fileno(), 0, os.SEEK_CUR) == before


def on_the_gpu(value, late=0):
    if data.get_worker_info() and value >= late:
        torch.cuda.init()  # The caller needs no GPU for this test.
    return value, os.getpid()


@pytest.mark.parametrize(
    ("dataset", "options", "late"),
    [
        (Of(9, on_the_gpu), {}, 0),
        (Of(9, partial(on_the_gpu, late=4)), {"on_error": "skip"}, 4),
        (range(9), {"collate_fn": on_the_gpu}, 0),
        (awkward.Stream(), {"collate_fn": lambda _: on_the_gpu(0)}, 0),
    ],
)
def test_what_needs_cuda_loads_in_the_main_process(dataset, options, late):
    loader = auto(dataset, None, **options)
    first, second = ([pid == os.getpid() for _, pid in loader] for _ in range(2))
    assert first == [False] * late + [True] * (len(first) - late)
    assert second == [True] * len(first)
    assert len(first) >= 9


def test_a_dataset_that_counts_its_workers_gets_a_fixed_number():
    def share(_):
        worker = data.get_worker_info()
        return worker.id, worker.num_workers

    loader = auto(Of(7, share), None, max_workers=3)
    assert list(loader) == [[index % 3, 3] for index in range(7)]
    assert loader.stats.workers == 3


@needs_fork
@pytest.mark.filterwarnings("ignore:.*It is replaced")
def test_a_late_worker_does_not_see_what_the_loop_has_changed(monkeypatch):
    steer_at_random(monkeypatch, 0)
    labels, seen = np.zeros(1000), []
    for label, pid in auto(Of(60, lambda index: (labels[500], os.getpid())), None):
        labels[:] += 1
        seen.append((float(label), pid))
        if len(seen) == 1:
            with contextlib.suppress(ProcessLookupError):  # It may have been retired already.
                os.kill(pid, 9)
    assert {label for label, _ in seen} == {0}
    assert len({pid for _, pid in seen}) > 1


def test_without_a_template_no_worker_is_added_once_the_dataset_has_changed(monkeypatch):
    other = type("Sys", (), {"platform": "other", "maxsize": sys.maxsize})
    monkeypatch.setattr("feedrate.loader.workers.pool.sys", other)
    steer_at_random(monkeypatch, 0)
    dataset, seen = Of(30, where), []
    for index, _ in auto(dataset, None):
        seen.append(index)
        dataset.make = None
    assert seen == list(range(30))


def test_known_data_shows_a_change_at_the_next_batch_wherever_it_loads(monkeypatch):
    steer_at_random(monkeypatch, 0)
    table, seen = data.TensorDataset(torch.zeros(40)), []
    for step, (value,) in enumerate(auto(table, 1)):
        seen.append(int(value))
        if step % 8 == 3:
            table.tensors[0].add_(1)
        elif step % 8 == 7:
            table.tensors = (table.tensors[0] + 1,)
    assert seen == [step // 4 for step in range(40)]


def test_a_spawned_worker_shares_only_the_tensors_that_were_shared_on_purpose():
    class Halving:
        def __init__(self):
            self.rows = [torch.ones(3 + index) for index in range(300)]
            self.visits = torch.zeros(300).share_memory_()

        def __len__(self):
            return 300

        def __getitem__(self, index):
            self.visits[index] += 1
            return self.rows[index].mul_(0.5)[-1].item()

    dataset = Halving()
    loader = auto(dataset, None, multiprocessing_context="spawn", max_workers=1)
    for expected in ([0.5] * 300, [0.5] * 299 + [4]):
        values = []
        for value in loader:
            values.append(value)
            dataset.rows[-1].fill_(8)  # The workers see this in the next epoch.
        assert values == expected
    assert dataset.visits.tolist() == [2] * 300
