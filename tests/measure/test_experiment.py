import random
from collections import Counter

import pytest

from feedrate.measure.experiment import Experiment


def run(experiment, rounds, speed=lambda *_: 1):
    orders = []
    for number, turns in experiment.rounds(rounds):
        orders.append("".join(turns))
        for each in turns:
            experiment.record(each, speed(each, number))
    return orders


def test_every_candidate_takes_every_place_equally_often():
    orders = run(Experiment(dict.fromkeys("abc", ())), 6)
    assert orders[:3] == ["abc", "cba", "bca"]
    assert set(Counter(pair for order in orders for pair in enumerate(order)).values()) == {2}


def test_earlier_rounds_are_not_run_again():
    assert run(Experiment({"a": [1, 1], "b": [1]}), 3) == ["b", "ba"]


def test_a_candidate_that_misses_a_round_stays_out():
    experiment = Experiment(dict.fromkeys("ab", ()))
    for number, turns in experiment.rounds(3):
        for each in turns:
            if (each, number) != ("b", 2):
                experiment.record(each, 1)
    assert [len(experiment.speeds(each)) for each in "ab"] == [3, 1]


def test_a_retired_candidate_keeps_its_speeds_and_a_disqualified_one_loses_them():
    experiment = Experiment({"a": [4, 4], "b": [2, 2], "c": [1, 1]})
    experiment.retire("b")
    experiment.disqualify("c")
    assert run(experiment, 3, lambda *_: 4) == ["a"]
    assert experiment.ratio("a", "b").value == pytest.approx(2)
    assert (experiment.ratio("a", "c"), experiment.median("c")) == (None, None)


def test_one_round_gives_no_ratio():
    assert Experiment({"a": [9, 9], "b": [1]}).ratio("a", "b") is None


@pytest.mark.parametrize("seed", range(10))
def test_a_drifting_machine_neither_hides_nor_makes_a_difference(seed):
    rng = random.Random(seed)
    drift = [rng.uniform(0.5, 2) for _ in range(6)]
    experiment = Experiment(dict.fromkeys("abc", ()))
    run(experiment, 5, lambda each, n: drift[n] * (1.2 if each == "a" else 1) * rng.gauss(1, 0.01))
    assert experiment.ratio("a", "b").is_gain
    assert not experiment.ratio("b", "c").differs
