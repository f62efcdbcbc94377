"""The automatic search, on machines that exist only as a function."""

import itertools
import math
import random
import statistics
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simulated
from feedrate.errors import RunError
from feedrate.measure.timing import Trial
from feedrate.measure.torch_loader import worker_settings
from feedrate.tuning.search.race import Race
from feedrate.tuning.search.space import points_of
from feedrate.tuning.torch_tuner import _holds_for

PLAIN = simulated.Simulated(
    cores=16,
    cpu=0.2,
    wait=0,
    receive=0.001,
    step=0,
    variation=0.05,
    batches=5000,
    launch=0.01,
    sibling_yield=1,
    bandwidth_loss=0.02,
    switching_loss=0.1,
    connections=math.inf,
    polling=0.001,
)


def tune(machine=PLAIN, trials=40, **options):
    return simulated.tune(machine, random.Random(0), trials=trials, **options)


def codes(tuning):
    return [notice.code for notice in tuning.notices]


@pytest.mark.parametrize("cores", [8, 128])
def test_twelve_noisy_trials_lose_little(cores):
    ours, rule, most = simulated.losses(cores, machines=11)
    assert statistics.median(ours) < 0.03 < statistics.median(rule)
    assert most <= 12


@pytest.mark.parametrize(("own_workers", "step"), [(0, 0.1), (2, 0.033)])
def test_a_tight_budget_is_enough_to_show_a_threefold_gain(own_workers, step):
    """Two noisy rounds seldom can, so lesser rivals must not take the time for more."""
    machine = replace(PLAIN, step=step)
    for seed in range(8):
        found = simulated.tune(machine, random.Random(seed), own_workers=own_workers, trials=12)
        assert found.comparisons[0].is_gain


def test_the_search_leaves_more_rounds_for_batches_that_are_very_uneven():
    """One trial that meets several stragglers widens the interval, though it adds to the gain."""
    machine = replace(PLAIN, cpu=0.002, wait=0.033, step=0.01, variation=2.5)
    luck = itertools.cycle([1.6, 1.1, 0.25, 1.6, 1.1])

    def speed(settings):
        return 2000 * next(luck) if settings == worker_settings(2) else machine.speed(settings)

    own = tune(machine, trials=14, own_workers=2, speed=speed).comparisons[0]
    assert (own.rounds, own.is_gain) == (5, True)


def test_waiting_takes_far_more_workers_than_cores():
    found = tune(replace(PLAIN, cores=4, cpu=0.005, wait=0.6))
    assert found.settings["num_workers"] >= 56
    assert "ceiling" in codes(found)


def test_storage_that_serves_few_at_once_is_found_out():
    found = tune(replace(PLAIN, cpu=0.005, wait=0.6, connections=10))
    assert 10 <= found.settings["num_workers"] <= 32


def test_cheap_batches_take_no_workers():
    assert tune(replace(PLAIN, cpu=0.0005)).settings == worker_settings(0)


def test_a_step_takes_the_fewest_workers_that_keep_up():
    machine = replace(PLAIN, cores=64, step=0.06)
    assert 4 <= tune(machine, own_workers=32, speed=machine.speed).settings["num_workers"] <= 6


def test_a_short_epoch_does_not_pay_for_many_workers():
    machine = replace(PLAIN, cores=128, batches=100, launch=0.2)
    assert tune(machine, speed=machine.speed).settings["num_workers"] <= 16


def test_trials_outvote_a_wrong_model():
    truth = replace(PLAIN, cpu=0.02, wait=0.4)  # The probe met a warm cache.
    found = tune(replace(PLAIN, cpu=0.02, step=0.01), speed=replace(truth, step=0.01).speed)
    assert found.settings["num_workers"] >= 40


def test_own_settings_that_beat_all_others_stay():
    found = tune(own_workers=3, speed=lambda each: 5000 if each == worker_settings(3) else 100)
    assert found.settings == worker_settings(3)
    assert "No other settings proved faster" in repr(found)


def test_a_loader_that_keeps_the_step_waiting_is_not_called_fine():
    machine = replace(PLAIN, step=0.001)
    found = tune(
        machine, own_workers=3, speed=lambda each: 500 if each == worker_settings(3) else 9
    )
    assert found.settings == worker_settings(3)
    assert "fine" not in repr(found)


@pytest.mark.parametrize("seed", range(6))
def test_settings_change_only_for_a_gain_that_was_shown(seed):
    noise = random.Random(seed)
    found = tune(trials=16, speed=lambda _: 100 * noise.lognormvariate(0, 0.3))
    own = found.comparisons[0]
    assert found.settings == own.settings or (own.is_gain and own.interval[0] > 1)


@pytest.mark.parametrize("trials", [6, 8])
def test_a_tight_budget_goes_to_a_second_round_before_lesser_rivals(trials):
    found = tune(trials=trials, speed=PLAIN.speed)
    assert (found.comparisons[0].rounds >= 2, found.comparisons[0].is_gain) == (True, True)


def test_a_remembered_tuning_holds_only_for_settings_that_it_has_beaten():
    found = tune(speed=PLAIN.speed)
    assert f"{found.comparisons[0].rounds} round" in repr(found)
    assert _holds_for(found, worker_settings(0))
    assert _holds_for(found, found.settings)
    assert not _holds_for(found, worker_settings(3, 7))


def test_a_winner_that_fails_when_timed_again_is_not_chosen():
    searched = [trial for trial in tune(speed=PLAIN.speed).trials if trial.stage == "search"]
    calls = itertools.count()

    def speed(each):
        return 0 if next(calls) == len(searched) else PLAIN.speed(each)

    found = tune(speed=speed)
    (failed,) = [trial.settings for trial in found.trials if trial.status == "failed"]
    assert found.settings != failed
    assert "unreliable" in codes(found)


def test_if_nothing_works_the_cause_is_raised():
    with pytest.raises(RunError, match=r"no trial worked.*broken"):
        tune(speed=lambda _: 0)


def test_with_no_time_for_a_trial_the_prediction_is_labelled():
    found = tune(trials=0.5)
    assert found.trials == ()
    assert found.settings == worker_settings(0)
    (guess,) = [each.message for each in found.notices if each.code == "unconfirmed"]
    assert 10 <= int(guess.removeprefix("num_workers=").partition(",")[0]) <= 28
    assert "predicted" in codes(found)
    assert "prediction" in found._repr_html_()


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.integers(1, 20))
def test_the_budget_is_kept_and_the_choice_was_timed(seed, budget):
    rng = random.Random(seed)
    found = simulated.tune(simulated.Simulated.drawn(rng, 8), rng, trials=budget)
    assert found.seconds <= budget
    assert found.settings in [worker_settings(0), *(trial.settings for trial in found.trials)]
    assert budget < 8 or found.comparisons[0].baseline == "your settings"


def run(race, outcome):
    asked = []
    while (point := race.ask()) is not None:
        asked.append(point)
        result = outcome(**point)
        if isinstance(result, str):
            race.tell(Trial(point, result))
        else:
            race.tell(Trial(point, "ok", samples_per_second=result))
    return asked


def test_without_a_model_few_of_many_points_are_timed():
    def speed(threads, buffer, codec):
        return min(threads, 16) * (1 - 0.5 / buffer) * {"a": 1, "b": 1.5}[codec]

    space = {"threads": [1, 2, 4, 8, 16, 32], "buffer": [1, 2, 4, 8], "codec": ["a", "b"]}
    race = Race(points_of(space))
    assert len(run(race, speed)) <= 18
    assert speed(**race.winner()) >= 0.93 * speed(16, 8, "b")


@given(st.permutations([100, 130, 170, 220, 290]))
def test_in_a_small_space_the_best_is_found_wherever_it_lies(speeds):
    race = Race(points_of([{"method": list("abcde")}]))
    run(race, lambda method: speeds["abcde".index(method)])
    assert race.winner() == {"method": "abcde"[speeds.index(290)]}


def test_a_dip_between_few_points_does_not_hide_the_best():
    race = Race(points_of({"num_workers": [0, 1, 2, 3, 4]}))
    run(race, lambda num_workers: [100, 60, 30, 20, 200][num_workers])
    assert race.winner() == {"num_workers": 4}


def test_a_clear_loser_is_timed_once_and_close_rivals_in_turns():
    race = Race(points_of({"method": ["slow", "a", "b"]}))
    noise = itertools.cycle([1.05, 0.95, 1.0, 0.94, 1.06])
    asked = run(race, lambda method: next(noise) * (20 if method == "slow" else 100))
    assert asked.count({"method": "slow"}) <= 1
    assert min(asked.count({"method": name}) for name in "ab") >= 1
    assert len(asked) > 3


def test_nothing_larger_is_tried_after_an_overflow():
    race = Race(points_of({"size": [1, 2, 4, 8, 16, 32, 64]}))
    sizes = [each["size"] for each in run(race, lambda size: "memory" if size > 4 else size)]
    assert all(
        later < size for at, size in enumerate(sizes) if size > 4 for later in sizes[at + 1 :]
    )
    assert race.winner() == {"size": 4}


def test_values_need_not_be_hashable_or_ordered():
    race = Race(points_of({"shape": [[1, 2], None, {"a": 1}]}))
    run(race, lambda shape: 200 if shape is None else 100)
    assert race.winner() == {"shape": None}
