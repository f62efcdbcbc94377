"""The search, on machines that exist only as a function."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedrate.errors import InputError
from feedrate.measure.timing import Trial
from feedrate.tuning.search.grid import Grid, dpt_space


def walk(grid, status=lambda **_: "ok"):
    asked = []
    while (settings := grid.ask()) is not None:
        asked.append(tuple(settings.values()))
        grid.tell(Trial(settings, status(**settings)))
    return asked


@pytest.mark.parametrize(
    ("cpus", "gpus", "workers"), [(3, 0, [1, 2, 3]), (10, 4, [4, 8]), (2, 8, [2])]
)
def test_workers_go_up_in_steps_of_the_gpu_count(cpus, gpus, workers):
    assert walk(Grid(dpt_space(cpus, gpus))) == [(w, p) for w in workers for p in (1, 2, 3, 4)]


def test_an_overflow_ends_the_prefetch_loop_for_that_worker_count_only():
    def status(num_workers, prefetch_factor):
        return "memory" if num_workers * prefetch_factor > 4 else "ok"

    asked = walk(Grid(dpt_space(3, 1)), status)
    assert asked == [(1, 1), (1, 2), (1, 3), (1, 4), (2, 1), (2, 2), (2, 3), (3, 1), (3, 2)]


def test_a_crash_does_not_end_the_loop():
    assert len(walk(Grid(dpt_space(2, 1)), lambda **_: "failed")) == 8


def test_a_search_that_will_be_cut_short_samples_the_whole_range_first():
    grid = Grid(dpt_space(128, 1, max_prefetch=1))
    grid.spread()
    assert [workers for workers, _ in walk(grid)[:4]] == [128, 64, 96, 32]


@given(st.integers(1, 128))
def test_spreading_loses_no_point(cpus):
    grid = Grid(dpt_space(cpus, 1))
    grid.spread()
    assert sorted(walk(grid)) == walk(Grid(dpt_space(cpus, 1)))


def test_several_grids_and_none():
    assert walk(Grid([{"a": [0]}, {"a": [1], "b": ["x", "y"]}])) == [(0,), (1, "x"), (1, "y")]
    assert walk(Grid({})) == [()]


@pytest.mark.parametrize("space", [[], [1], {"a": 4}, {"a": []}, {"a": "12"}, {"a": range(10**9)}])
def test_a_bad_space_is_refused(space):
    with pytest.raises(InputError, match="space"):
        Grid(space)
