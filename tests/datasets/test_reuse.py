from collections import Counter

import pytest
from torch.utils import data

import feedrate
from feedrate.errors import InputError

COUNT = 3000


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for index in range(COUNT):
        (folder / f"{index:04}").write_text(f"{index:200}")
    return folder


def cached(source, **options):
    return feedrate.FileDataset(source, int, cache_size=130_000, **options)


def epochs(loader, count):
    return [[int(i) for indices, _ in loader for i in indices] for _ in range(count)]


def test_it_reuses_at_the_rate_asked_and_sees_every_sample(source, cache):
    files = cached(source)
    sampler = feedrate.ReuseSampler(files, reuse=2.5)
    seen = epochs(data.DataLoader(files, 32, sampler=sampler), 3)
    assert [len(each) for each in seen] == [COUNT] * 3
    uses = Counter(index for each in seen for index in each)
    assert (len(uses), max(uses.values()) < 15) == (COUNT, True)
    assert 0.52 < files.traffic.hit_rate < 0.63
    assert sum(path.stat().st_size for path in cache.glob(".feedrate-cache/*")) <= 130_000


def test_ranks_fetch_shares_of_their_own_and_keep_to_a_filter(source, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    fresh = []
    for rank, factor in enumerate((1, 1, 3)):
        monkeypatch.setenv("RANK", str(rank % 2))
        files = cached(source, where=lambda sample: int(sample["path"]) % 3 == 0)
        sampler = feedrate.ReuseSampler(files, reuse=factor)
        fresh += epochs(feedrate.DataLoader(files, 50, sampler=sampler), 1)
    assert sorted(fresh[0] + fresh[1]) == list(range(0, COUNT, 3))
    assert (len(fresh[2]), {index % 3 for index in fresh[2]}) == (500, {0})


@pytest.mark.parametrize(("link_seconds", "reuses"), [(0.75, True), (0.05, False)])
def test_auto_reuses_only_when_the_link_is_to_blame(link_seconds, reuses, source):
    sampler = feedrate.ReuseSampler(files := cached(source))
    files._reader.counters.add(misses=1000, waited_seconds=link_seconds)
    sampler.record_step(1.0, waited=0.8)
    assert (sampler.reuse > 2) == reuses


@pytest.mark.filterwarnings("error:.*reuses nothing")
def test_our_loader_tells_the_sampler_of_its_steps(source, monkeypatch):
    sampler, steps = feedrate.ReuseSampler(files := cached(source)), []
    record = sampler.record_step
    monkeypatch.setattr(sampler, "record_step", lambda *step: steps.append(step) or record(*step))
    assert len(list(feedrate.DataLoader(files, 50, sampler=sampler))) == len(steps) + 1


def test_mistakes_are_named(source):
    with pytest.raises(InputError, match="with a cache_size"):
        feedrate.ReuseSampler(feedrate.FileDataset(source, int))
    with pytest.raises(InputError, match="number from 1"):
        feedrate.ReuseSampler(cached(source), reuse=0.5)
    with pytest.warns(RuntimeWarning, match="reuses nothing"):
        assert sorted(feedrate.ReuseSampler(cached(source))) == list(range(COUNT))
