"""How requests are coalesced, and how many are kept in flight."""

from hypothesis import given
from hypothesis import strategies as st

from feedrate.storage.remote import coalesce
from feedrate.storage.request_pool import ConcurrencyLimit

ranges = st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 500), st.integers(0, 40)))


@given(ranges, st.integers(0, 30))
def test_coalesced_requests_cover_each_range_and_little_else(ranges, gap):
    coalesced = coalesce(ranges, gap)
    assert sorted(place for each in coalesced for place in each.indices) == list(range(len(ranges)))
    for key, start, end, indices in coalesced:
        own = [ranges[place] for place in indices]
        assert all(k == key and start <= at <= at + size <= end for k, at, size in own)
        assert end - start <= sum(size for _, _, size in own) + gap * (len(own) - 1)


def test_the_concurrency_limit_follows_latency_and_throttling():
    def settled(latency, refused=lambda *_: False):
        limit = ConcurrencyLimit(128)
        for turn in range(3000):
            if refused(limit.size, turn):
                limit.record_throttling()
            else:
                limit.record_success(latency(limit.size), turn / 1000, backlog=True)
        return limit.size

    assert settled(lambda _: 0.1) == 128
    assert settled(lambda _: 0.1, lambda _, turn: turn % 20 == 10) > 120
    assert settled(lambda _: 0.1, lambda size, _: size > 12) <= 13
    latencies = iter([0.01])  # The first request finds the link empty.
    assert settled(lambda size: next(latencies, max(0.01, size / 400))) < 40
