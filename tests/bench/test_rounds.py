"""The stopping rule, on a simulated machine that drifts and is noisy."""

import random
from dataclasses import replace

import pytest

from feedrate.bench.ranking import Contest, Rules
from feedrate.bench.result import LoaderResult, Run
from feedrate.bench.runner.plan import BenchOptions
from feedrate.bench.scenarios.rounds import Rounds, covers_epoch
from feedrate.measure.timing import Trial
from support import epoch_timing, result, timing

RULES = Rules(repeated_looks=True)


def race(speeds, *, noise=0.05, seed=0, earlier=(), fails=None, preparing=60, **options):
    """Return the contest after the rounds. Each run takes a second."""
    rng, drift = random.Random(seed), 1.0
    results = {(name, "local"): LoaderResult(name, "ok") for name in speeds}
    results |= {(each.loader, "local"): each for each in earlier}
    rounds = Rounds(results, BenchOptions(**options), RULES, preparing)
    for key in rounds:
        drift *= rng.lognormvariate(0, noise / 2)
        run = Run(timing(speeds[key[0]] * drift * rng.lognormvariate(0, noise)), "warm")
        results[key] = replace(results[key], runs=(*results[key].runs, run))
        if (key[0], len(results[key].runs)) == fails:
            results[key] = replace(results[key], status="failed")
        rounds.record(key, 1)
    return Contest(results.values(), RULES)


def runs(contest):
    return {name: len(each.runs) for name, each in contest.results.items()}


@pytest.mark.parametrize("noise", [0.05, 0.2])
def test_twins_seldom_part_and_a_twofold_gap_is_never_a_tie(noise):
    speeds = {"a": 100, "twin": 100, "half": 50}
    contests = [race(speeds, noise=noise, seed=seed, budget_seconds=40) for seed in range(100)]
    assert sum(each.ratio("a", "twin").differs for each in contests) <= 5
    assert not any(each.ratio("a", "half").is_tie for each in contests)
    assert sum(each.ratio("a", "half").is_gain for each in contests) >= 95


def test_a_loader_that_is_a_quarter_slower_loses_nine_times_in_ten():
    speeds = {"a": 100, "twin": 100, "slowed": 75}
    ranked = (race(speeds, seed=seed).ranked() for seed in range(100))
    ranks = [{each.loader: each.rank for each in one} for one in ranked]
    assert ranks.count({"a": 1, "twin": 1, "slowed": 3}) >= 90


def test_a_clear_loser_is_dropped_and_the_leaders_use_up_the_budget():
    assert runs(race({"a": 100, "twin": 100, "slow": 10}, budget_seconds=23)) == {
        "a": 10,
        "twin": 10,
        "slow": 3,
    }


@pytest.mark.parametrize(("preparing", "each"), [(20, 30), (600, 15)])
def test_the_default_budget_is_what_preparing_has_left(preparing, each):
    assert runs(race({"a": 100, "twin": 100}, noise=0.3, preparing=preparing))["a"] == each


def test_losers_are_not_told_from_each_other():
    assert set(runs(race({"a": 100, "b": 10, "twin": 10})).values()) == {3}


def test_twins_run_until_they_are_shown_to_tie():
    contest = race({"a": 100, "twin": 100}, budget_seconds=1000)
    assert contest.ratio("a", "twin").is_tie
    assert runs(contest)["a"] < 100


def test_the_gain_over_torch_is_timed_until_it_is_tight():
    contest = race({"a": 1000, "torch": 100, "other": 100})
    gain = contest.ratio("a", "torch")
    assert gain.high <= 1.15 * gain.value
    assert runs(contest)["torch"] > runs(contest)["other"] == 3


def test_a_tiny_budget_and_a_lone_loader_still_get_three_rounds():
    assert runs(race({"a": 100, "twin": 100}, budget_seconds=0.1)) == {"a": 3, "twin": 3}
    assert runs(race({"a": 100})) == {"a": 3}


def test_a_fixed_number_of_runs_drops_nobody():
    assert runs(race({"a": 100, "slow": 10}, runs=40)) == {"a": 40, "slow": 40}


def test_the_rest_go_on_when_a_leader_fails():
    contest = race({"a": 100, "b": 100, "c": 100}, fails=("a", 4), budget_seconds=20)
    assert runs(contest) == {"b": 8, "c": 8}


def test_a_resumed_round_is_finished_and_a_dropped_loader_stays_out():
    earlier = [
        result("a", [100, 110, 95, 105, 100, 90]),
        result("twin", [105, 100, 100, 95, 110]),
        result("slow", [10, 11, 9.5]),
    ]
    contest = race({"a": 100, "twin": 100, "slow": 10}, earlier=earlier, budget_seconds=45)
    assert runs(contest)["a"] == runs(contest)["twin"] > 6
    assert runs(contest)["slow"] == 3


def tuned(speed, *timings):
    trials = (Trial({}, "ok", samples_per_second=speed),)
    return LoaderResult("a", "ok", trials=trials, runs=tuple(Run(t, "warm") for t in timings))


@pytest.mark.parametrize(
    ("loader", "users_epoch", "covers"),
    [
        pytest.param(tuned(200), 1000, True, id="first run"),
        pytest.param(tuned(20), 1000, False, id="too long an epoch"),
        pytest.param(tuned(200), None, False, id="endless epoch"),
        pytest.param(tuned(200, timing(200)), 1000, False, id="no end reached"),
        pytest.param(tuned(200, epoch_timing(200, 0.1)), 1000, False, id="small restart"),
        pytest.param(tuned(200, epoch_timing(200, 1)), 1000, True, id="restart that matters"),
        pytest.param(tuned(200, epoch_timing(200, 1)), 10**6, False, id="lost in a long epoch"),
        pytest.param(tuned(900, epoch_timing(900, 0)), 1000, True, id="brief epoch"),
        pytest.param(
            tuned(200, replace(epoch_timing(400, 0), samples_per_second=200)),
            10**6,
            True,
            id="misleading start",
        ),
    ],
)
def test_a_run_covers_an_epoch_only_where_that_tells_something(loader, users_epoch, covers):
    assert covers_epoch(loader, 1000, users_epoch, run_seconds=1) == covers
