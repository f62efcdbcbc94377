import numpy as np
import pytest

from feedrate.bench.runner.shuffling import score

COUNT = 4000
LABELS = np.arange(COUNT) // 400


def epoch(seed, reach=np.inf):
    """Each sample moves by up to `reach` places."""
    moves = np.random.default_rng(seed).random(COUNT) * min(reach, 1e9)
    return np.split((np.arange(COUNT) + moves).argsort(), COUNT // 50)


def test_a_full_shuffle_scores_as_a_perfect_one():
    found = score(epoch(1), epoch(2), LABELS)
    assert (found.gap_entropy, found.label_mixing) == pytest.approx((1, 1), abs=0.01)
    assert found.overlap == pytest.approx(found.perfect_overlap, rel=0.1)
    assert found.perfect_overlap == pytest.approx(49 / 3999)


def test_the_stored_order_scores_nothing():
    found = score(epoch(1, 0), epoch(2, 0), LABELS)
    assert (found.gap_entropy, found.label_mixing, found.overlap) == (0, 0, 1)


def test_one_order_for_all_epochs_shows_only_in_the_overlap():
    found = score(epoch(1), epoch(1), LABELS)
    assert (found.label_mixing, found.overlap) == pytest.approx((1, 1), abs=0.02)


def test_scores_rise_with_the_reach_of_a_shuffle():
    found = [score(epoch(1, reach), epoch(2, reach), LABELS) for reach in (20, 200, 2000, 20_000)]
    for figures in zip(*((f.gap_entropy, f.label_mixing, -f.overlap) for f in found), strict=True):
        assert list(figures) == sorted(set(figures))
