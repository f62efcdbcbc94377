"""The comparison of workers, over more seeds than there is time to start workers for."""

import random

import pytest

from feedrate.checks import samples
from feedrate.checks.digests import SampleDigest
from feedrate.checks.passes import SamplePass


def epoch(stream, workers):
    given = {
        worker: [SampleDigest((row,), None, None, b"") for row in stream(worker, workers)]
        for worker in range(workers)
    }
    return SamplePass(given, tried=sum(map(len, given.values())), complete=True)


@pytest.mark.parametrize("share", [0.5, 0.3, 0.1])
@pytest.mark.parametrize("seed_by_worker", [0, 1000])
def test_no_seed_makes_a_right_mixture_look_wrong(share, seed_by_worker):
    for seed in range(25):

        def mixture(worker, workers, seed=seed):
            sources = [iter(range(at, at + 400)[worker::workers]) for at in (0, 1000)]
            choices = random.Random(seed + worker * seed_by_worker)
            return iter(lambda: next(sources[choices.random() < share], None), None)

        many, one = epoch(mixture, 2 + seed % 3), epoch(mixture, 1)
        assert not samples.duplicates(many, one)
        assert many.tried >= one.tried or not samples.is_loss(many, one), seed


@pytest.mark.parametrize("shard", [1, 10])
def test_a_dropped_remainder_is_a_loss(shard):
    def blocks(worker, workers):
        each = 1000 // workers * shard
        return range(worker * each, (worker + 1) * each)

    assert samples.is_loss(epoch(blocks, 3), epoch(blocks, 1))
