from dataclasses import replace

import numpy as np

from feedrate.bench.advice import cautions, recommend
from feedrate.bench.ranking import in_doubt, rank
from feedrate.bench.result import Conversion, LoaderResult, Run
from feedrate.measure.stats import speed_ratio
from support import result, timing


def places(*results):
    return [(each.loader, each.rank) for each in rank(results)]


def test_ties_share_a_rank_and_failures_come_last():
    assert places(
        LoaderResult("broken", "failed"),
        result("slow", [50, 52, 49, 51, 50]),
        result("a", [100, 104, 97, 101, 99]),
        result("b", [102, 99, 103, 98, 104]),
    ) == [("b", 1), ("a", 1), ("slow", 3), ("broken", None)]


def test_a_chain_of_ties_is_parted_at_its_widest_gap_and_the_rest_is_said():
    ranked = rank([result("a", [1000] * 3), result("x", [955] * 3), result("twin", [950] * 3)])
    assert [(each.rank, each.ties_with) for each in ranked] == [
        (1, ("x",)),
        (2, ("a", "twin")),
        (2, ("x",)),
    ]
    assert next(cautions(ranked)).message.endswith("a with x.")


def test_a_long_chain_of_ties_gets_a_short_note():
    ranked = rank([result(f"n{number}", [1000 * 0.97**number] * 3) for number in range(30)])
    note = next(cautions(ranked)).message
    assert note.count(" with ") == 5
    assert note.endswith('"ties_with" in the JSON.')


def test_medians_that_are_close_tie_whatever_the_pairs_say():
    a, b = result("a", [90, 100, 103, 125, 130]), result("b", [82, 92, 100, 112, 118])
    assert speed_ratio(a.speeds, b.speeds).low > 1
    assert places(a, b) == [("a", 1), ("b", 1)]


def test_a_loader_that_went_wrong_in_a_late_run_has_no_speed():
    (wrong,) = rank([replace(rank([result("a", [100, 100])])[0], status="wrong")])
    assert (wrong.samples_per_second, wrong.rank) == (None, None)


def test_scenarios_are_ranked_apart():
    assert places(result("a", [10] * 3, scenario="cold"), result("b", [90] * 3)) == [
        ("b", 1),
        ("a", 1),
    ]


def test_a_wide_tie_is_in_doubt_and_a_narrow_one_is_not():
    steady, wild = result("a", [100, 101, 99, 100, 100]), result("b", [60, 130, 70, 110, 80])
    assert in_doubt(rank([steady, wild])) == {("a", "local"), ("b", "local")}
    assert in_doubt(rank([steady, result("c", [99, 100, 101, 100, 98])])) == set()


def test_a_difference_that_is_only_just_significant_is_in_doubt():
    base = result("a", [100] * 5)
    marginal, clear = result("b", [104, 108, 110, 114, 118]), result("b", [124, 128, 130, 134, 138])
    assert places(base, marginal) == places(base, clear) == [("b", 1), ("a", 2)]
    assert in_doubt(rank([base, marginal])) == {("a", "local"), ("b", "local")}
    assert in_doubt(rank([base, clear])) == set()


def test_with_noise_of_five_percent_twins_tie_and_a_slowed_one_loses():
    right = 0
    for a, b, slowed in np.random.default_rng(0).lognormal(0, 0.05, (300, 3, 5)):
        ranks = dict(places(result("a", a), result("b", b), result("slowed", slowed / 1.25)))
        right += ranks == {"a": 1, "b": 1, "slowed": 3}
    assert right >= 0.9 * 300


def test_of_those_that_tie_the_simplest_is_recommended():
    packed = result("packed", [101, 103, 99], conversion=Conversion(3, 10**9))
    name, why = recommend(
        rank([packed, result("torch", [100, 101, 100], settings={"num_workers": 2})])
    )
    assert name == "torch"
    assert (
        why == "Use torch with num_workers=2: 100 samples/s. "
        "It ties with packed, and needs no conversion."
    )


def test_a_winner_is_set_against_torch_with_its_cost():
    packed = result("packed", [200] * 3, conversion=Conversion(3, 10**9))
    _, why = recommend(rank([packed, result("other", [150] * 3), result("torch", [100] * 3)]))
    assert "2.00x torch's speed" in why
    assert "3 s and 1 GB" in why


def test_noise_and_a_page_cache_that_was_not_warm_are_reported():
    assert list(cautions(rank([result("a", [100, 101, 99])]))) == []
    runs = (Run(timing(100, other_load=0.4), "warm"), Run(timing(60), "mixed"))
    found = list(cautions(rank([LoaderResult("a", "ok", runs=runs)])))
    assert [notice.code for notice in found] == ["noisy", "spread", "not-warm"]
    assert "up to 40%" in found[0].message
