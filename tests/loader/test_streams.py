"""How many workers a stream gets, and how it resumes."""

import json
import os
import random
import warnings
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data

import feedrate
from loading import Stream, plain, seed_all, steer_at_random


class Shards(data.IterableDataset):
    num_shards = 6

    def __init__(self, log=None):
        self.log = log

    def rows(self):
        worker = data.get_worker_info()
        shards = range(6)[worker.id :: worker.num_workers] if worker else range(6)
        return [10 * shard + row for shard in shards for row in range(3 + shard)]

    def read(self, row):
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{row}\n")
        return row

    def __iter__(self):
        return map(self.read, self.rows())


class Position:
    done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]

    def go_on(self, rows, read):
        for row in rows[self.done :]:
            self.done += 1
            yield read(row)
        self.done = 0


class Seeking(Position, Shards):
    def __iter__(self):
        return self.go_on(self.rows(), self.read)


class ShuffledAtFirst(Position, Shards):
    def __iter__(self):
        random.shuffle(rows := self.rows())
        yield from self.go_on(rows, self.read)


class Cursor(Position):
    def __init__(self, stream):
        self.samples = self.go_on(stream.rows(), stream.read)

    def __next__(self):
        return next(self.samples)


class WithCursor(Shards):
    def __iter__(self):
        return Cursor(self)


class Buffered(Shards):
    """A shuffle buffer, which draws from a global generator all along."""

    def __iter__(self):
        held = []
        for row in self.rows():
            held.append(row)
            if len(held) > 3:
                yield held.pop(random.randrange(4))
        yield from held


ALL_ROWS = Shards().rows()


def rows(batches):
    return [row for batch in batches for row in batch.tolist()]


def stop_and_resume(make, steps):
    """The rest of an unbroken run, and a loader that has its checkpoint."""
    seed_all(0)
    batches = iter(loader := make())
    list(islice(batches, steps))
    state = json.loads(json.dumps(loader.state_dict()))
    rest = rows(batches)
    seed_all(1)
    (resumed := make()).load_state_dict(state)
    return rest, resumed


@pytest.mark.parametrize(("most", "count"), [(None, 4), (2, 2), (9, 6)])
def test_a_sharded_stream_gets_a_fixed_number_of_workers(most, count, monkeypatch):
    steer_at_random(monkeypatch, 0)
    loader = feedrate.DataLoader(Shards(), 2, num_workers="auto", max_workers=most)
    assert rows(loader) == rows(feedrate.DataLoader(Shards(), 2, num_workers=count))
    assert loader.stats.workers == count


def test_a_stream_that_has_shards_and_does_not_divide_them_gets_one():
    class Undivided(data.IterableDataset):
        num_shards = 6

        def __iter__(self):
            return iter(range(9))

    assert list(feedrate.DataLoader(Undivided(), None, num_workers="auto")) == list(range(9))


@pytest.mark.parametrize(("most", "ranks"), [(1, 1), (3, 1), (1, 2)])
def test_workers_and_ranks_agree_on_a_streams_own_shuffle(most, ranks, monkeypatch):
    class Shuffling(Shards):
        rng = None

        def __init__(self, rank):
            self.rng, self.rank = np.random.default_rng(0), rank

        def __iter__(self):
            worker = data.get_worker_info()
            for _ in range(2):
                order = self.rng.permutation(24)[self.rank :: ranks]
                yield from order[worker.id :: worker.num_workers]

    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    epochs = [[], []]
    for rank in range(ranks):
        seed_all(rank)
        monkeypatch.setenv("RANK", str(rank))
        loader = feedrate.DataLoader(Shuffling(rank), 5, num_workers="auto", max_workers=most)
        for epoch in epochs:
            epoch += rows(loader)
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(2 * list(range(24)))
    assert epochs[0] != epochs[1]


@pytest.mark.filterwarnings("error:to resume a stream")
@pytest.mark.parametrize("workers", [0, 2, "auto"])
@pytest.mark.parametrize(("kind", "steps"), [(Seeking, 14), (WithCursor, 5), (ShuffledAtFirst, 5)])
def test_a_stream_with_a_state_resumes_without_reading_again(kind, steps, workers, tmp_path):
    rest, resumed = stop_and_resume(
        lambda: feedrate.DataLoader(kind(), 2, num_workers=workers), steps
    )
    resumed.dataset.log = tmp_path / "log"
    assert rows(resumed) == rest
    assert sorted(map(int, resumed.dataset.log.read_text().split())) == sorted(rest)
    assert sorted(rows(resumed)) == ALL_ROWS


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_a_stream_without_one_is_replayed_under_the_same_draws(workers):
    rest, resumed = stop_and_resume(
        lambda: feedrate.DataLoader(Buffered(), 2, num_workers=workers), 5
    )
    before = torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match="batches are read again"):
        assert rows(resumed) == rest
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.filterwarnings("ignore:to resume a stream")
def test_a_later_epoch_of_persistent_workers_is_replayed_under_the_same_draws():
    def make():
        return feedrate.DataLoader(Stream([5, 3]), num_workers=2, persistent_workers=True)

    list(loader := make())
    batches = iter(loader)
    next(batches), next(batches), next(batches)
    (resumed := make()).load_state_dict(loader.state_dict())
    assert plain(list(resumed)) == plain(list(batches))


@pytest.mark.filterwarnings("ignore:to resume a stream")
def test_auto_takes_the_number_of_workers_from_the_state():
    options = iter([{"num_workers": 2}, {"num_workers": "auto"}])
    rest, resumed = stop_and_resume(lambda: feedrate.DataLoader(Buffered(), 2, **next(options)), 5)
    assert rows(resumed) == rest

    counts = iter([3, None])
    rest, resumed = stop_and_resume(
        lambda: feedrate.DataLoader(Seeking(), 2, num_workers="auto", max_workers=next(counts)), 5
    )
    assert rows(resumed) == rest
    assert (len(rows(resumed)), resumed.stats.workers) == (len(ALL_ROWS), 3)


class ByTheClock(data.IterableDataset):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(1000))


class Shrinking(data.IterableDataset):
    size = 99

    def __iter__(self):
        return iter(range(self.size))


@pytest.mark.filterwarnings("ignore:to resume a stream")
@pytest.mark.parametrize("workers", [0, "auto"])
@pytest.mark.parametrize(
    ("kind", "message"),
    [(ByTheClock, "first 5 batches differ"), (Shrinking, "ends after 2 batches")],
)
def test_a_replay_that_differs_is_an_error(kind, message, workers):
    _, resumed = stop_and_resume(lambda: feedrate.DataLoader(kind(), 9, num_workers=workers), 5)
    resumed.dataset.size = 18
    with pytest.raises(RuntimeError, match=message):
        list(resumed)


@pytest.mark.parametrize(
    ("options", "ranks", "message"),
    [
        ({"num_workers": 3}, 1, "saved with 2 workers, but the loader has 3"),
        (
            {"num_workers": "auto", "max_workers": 1},
            1,
            "saved with 2 workers, but the loader has 1",
        ),
        ({"batch_size": 3}, 1, "batch size was 2 and is now 3"),
        ({}, 2, "number of ranks was 1 and is now 2"),
    ],
)
def test_another_layout_is_refused_by_name(options, ranks, message, monkeypatch):
    usual = {"batch_size": 2, "num_workers": 2}
    loader, other = (feedrate.DataLoader(Shards(), **usual | each) for each in ({}, options))
    next(iter(loader))
    state = loader.state_dict()
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    with pytest.raises(ValueError, match=message):
        other.load_state_dict(state) or list(other)
    list(loader)
    other.load_state_dict(loader.state_dict())
    assert sorted(rows(other)) == ALL_ROWS


def test_another_ranks_state_gives_only_the_count_of_batches(monkeypatch):
    class OfRank(Seeking):
        def read(self, row):
            return row + 100 * self.rank

    def make(rank):
        monkeypatch.setenv("RANK", str(rank))
        (dataset := OfRank()).rank = rank
        return feedrate.DataLoader(dataset, 2, num_workers=2)

    monkeypatch.setenv("WORLD_SIZE", "2")
    list(islice(first := make(0), 3))
    state = first.state_dict()
    (second := make(1)).load_state_dict(state)
    with pytest.warns(RuntimeWarning, match="cannot be checked"):
        assert rows(second) == rows(list(make(1))[3:])


@pytest.mark.parametrize("kind", [Seeking, Buffered])
def test_a_killed_worker_of_a_stream_is_replaced(kind):
    pid = torch.zeros((), dtype=torch.int64).share_memory_()

    def run(kill):
        seed_all(0)
        options = {"max_workers": 2, "collate_fn": lambda batch: (pid.fill_(os.getpid()), batch)[1]}
        for step, batch in enumerate(feedrate.DataLoader(kind(), num_workers="auto", **options)):
            if step == kill:
                os.kill(int(pid), 9)
            yield batch

    with warnings.catch_warnings(action="ignore"):
        assert list(run(kill=4)) == list(run(kill=None))


def test_a_state_dict_that_needs_arguments_is_left_alone():
    class Particular(Position, Shrinking):
        def state_dict(self, samples):
            raise AssertionError("only its own loader knows what to pass")

    rest, resumed = stop_and_resume(lambda: feedrate.DataLoader(Particular(), 9), 2)
    with pytest.warns(RuntimeWarning, match="read again"):
        assert rows(resumed) == rest
