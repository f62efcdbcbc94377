"""A whole grid tuning, on simulated trials and a simulated clock."""

import time

import pytest

from feedrate.errors import RunError
from feedrate.measure.timing import Trial
from feedrate.measure.torch_loader import worker_settings
from feedrate.measure.torch_trials import epoch_rate
from feedrate.system.machine import describe_machine
from feedrate.tuning.dpt import tune_on_grid
from feedrate.tuning.result import OWN_SETTINGS
from feedrate.tuning.search.grid import dpt_space
from support import timing


@pytest.fixture
def simulate(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def simulate(speed_of, cpus=8, budget=600, own=None):
        class TrialRunner:
            def run(self, settings, span, _):
                now[0] += span.seconds + 0.2
                if not (speed := speed_of(**settings)):
                    return Trial(settings, "failed", reason="broken")
                return Trial(
                    settings, "ok", timing(speed, total_seconds=span.seconds + 0.1), "", speed
                )

        baselines = {"none": worker_settings(0), "half": worker_settings(cpus // 2)}
        baselines |= {OWN_SETTINGS: own} if own else {}
        return tune_on_grid(
            TrialRunner(),
            dpt_space(cpus, 1),
            baselines,
            machine=describe_machine(),
            budget=budget,
            on_trial=lambda *_: None,
        )

    return simulate


def test_the_fastest_pair_wins_and_is_timed_again_against_both_baselines(simulate):
    def speed(num_workers, prefetch_factor):
        return 700 - 100 * abs(num_workers - 6) + 5 * (prefetch_factor == 3)

    found = simulate(speed)
    assert (found.settings, found.samples_per_second) == (worker_settings(6, 3), 705)
    assert [round(each.gain, 2) for each in found.comparisons] == [7.05, 1.41]
    assert [trial.stage for trial in found.trials] == ["search"] * 32 + ["confirm"] * 12
    assert found.notices == ()


def test_a_budget_too_small_for_the_grid_is_kept_and_reported(simulate):
    found = simulate(lambda num_workers, **_: 10 + num_workers, cpus=128, budget=60)
    assert found.seconds <= 60
    assert found.settings["num_workers"] == 128
    assert [notice.code for notice in found.notices] == ["budget"]
    assert len(found.comparisons) == 2


@pytest.mark.parametrize(("speed", "workers"), [(102, 2), (150, 8), (0, 2)])
def test_the_users_settings_change_only_for_a_gain_that_was_shown(simulate, speed, workers):
    lucky = iter([200])

    def speed_of(num_workers, prefetch_factor):
        usual = 100 if num_workers else 50
        return next(lucky, speed) if (num_workers, prefetch_factor) == (8, 4) else usual

    assert simulate(speed_of, own=worker_settings(2)).settings["num_workers"] == workers


def test_without_time_to_compare_the_users_settings_stay_and_the_leader_is_named(simulate):
    found = simulate(lambda num_workers, **_: 10 + num_workers, budget=0.5, own=worker_settings(0))
    assert found.settings == worker_settings(0)
    assert "num_workers=8" in str(found.notices[-1])
    assert "Unchanged: num_workers=0" in str(found)


def test_settings_of_the_users_that_fail_are_replaced(simulate):
    found = simulate(lambda num_workers, **_: 10 * num_workers, own=worker_settings(0))
    assert found.settings["num_workers"] == 8


def test_a_baseline_that_beats_the_grid_is_recommended(simulate):
    (notice,) = simulate(lambda num_workers, **_: 100 if num_workers else 200).notices
    assert str(notice).endswith("2.00x as fast. Prefer num_workers=0.")


def test_if_only_a_baseline_works_it_is_the_answer(simulate):
    assert simulate(lambda num_workers, **_: 0 if num_workers else 50).settings == worker_settings(
        0
    )


def test_a_leader_that_fails_when_timed_again_is_not_recommended(simulate):
    flaky = iter([900])

    def speed(num_workers, prefetch_factor):
        return next(flaky, 0) if (num_workers, prefetch_factor) == (8, 4) else 100 + num_workers

    found = simulate(speed)
    assert (found.settings, found.notices[0].code) == (worker_settings(4), "unreliable")


def test_if_nothing_works_the_cause_is_raised(simulate):
    with pytest.raises(RunError, match=r"no trial worked.*broken"):
        simulate(lambda **_: 0)


def test_the_score_counts_the_start_of_an_epoch():
    measured = timing(100, arrivals=tuple(1.2 + i / 10 for i in range(10)))
    assert epoch_rate(measured, 10) == pytest.approx(50)
    assert epoch_rate(measured, 30) == pytest.approx(75)
    assert epoch_rate(measured, None) == 100
