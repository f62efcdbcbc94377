from dataclasses import replace

import pytest

from feedrate.bench.advice import cautions
from feedrate.bench.ranking import Contest, Rules, rank
from feedrate.bench.result import Conversion, LoaderResult, Run
from feedrate.bench.verdict import recommend
from feedrate.measure.stats import speed_ratio
from support import epoch_timing, result, timing

FIXED, RACED = Rules(), Rules(repeated_looks=True)


def places(*results, rules=FIXED):
    ranked = rank(results, rules)
    return [(each.loader, each.rank and each.place(ranked)) for each in ranked]


def with_epochs(loader, speed, restart, short_runs=0, whole_runs=3):
    timings = [epoch_timing(speed, restart)] * whole_runs + [timing(speed)] * short_runs
    return LoaderResult(loader, "ok", runs=tuple(Run(each, "warm") for each in timings))


def test_ties_share_a_rank_and_failures_come_last():
    assert places(
        LoaderResult("broken", "failed"),
        result("slow", [50, 52, 49, 51, 50]),
        result("a", [100, 101, 99, 101, 99]),
        result("b", [102, 100, 101, 100, 101]),
    ) == [("b", "=1"), ("a", "=1"), ("slow", "3"), ("broken", None)]


def test_a_wide_interval_is_undecided_and_no_tie():
    steady, wild = result("a", [100, 101, 99]), result("b", [40, 50, 140])
    assert places(steady, wild) == [("a", "?1"), ("b", "?1")]
    first, _ = rank([steady, wild], FIXED)
    assert (first.ties_with, first.undecided_with) == ((), ("b",))


def test_a_chain_of_ties_is_parted_at_its_widest_gap():
    chain = [result("a", [1000] * 3), result("x", [955] * 3), result("twin", [950] * 3)]
    assert [(each.rank, each.ties_with) for each in rank(chain, FIXED)] == [
        (1, ("x",)),
        (2, ("a", "twin")),
        (2, ("x",)),
    ]


def test_medians_that_are_close_do_not_part_whatever_the_pairs_say():
    a, b = result("a", [90, 100, 103, 125, 130]), result("b", [82, 92, 100, 112, 118])
    assert speed_ratio(a.speeds, b.speeds).low > 1
    assert places(a, b) == [("a", "?1"), ("b", "?1")]


def test_a_loader_dropped_while_the_machine_was_fast_stays_behind():
    leader, dropped = result("a", [200] * 3 + [90] * 6), result("b", [150] * 3)
    assert places(dropped, leader) == [("a", "1"), ("b", "2")]


def test_a_loader_that_went_wrong_in_a_late_run_has_no_speed():
    (timed,) = rank([result("a", [100, 100])], FIXED)
    (wrong,) = rank([replace(timed, status="wrong")], FIXED)
    assert (wrong.samples_per_second, wrong.rank) == (None, None)


def test_scenarios_are_ranked_apart():
    cold, local = result("a", [10] * 3, scenario="cold"), result("b", [90] * 3)
    assert [(each.loader, each.rank) for each in rank([cold, local], FIXED)] == [("b", 1), ("a", 1)]


@pytest.mark.parametrize(
    ("samples", "best", "seconds"), [(1000, "steady", 1), (1_000_000, "restarting", 502)]
)
def test_the_users_own_epoch_decides(samples, best, seconds):
    both = [with_epochs("restarting", 2000, restart=2), with_epochs("steady", 1000, restart=0)]
    first, second = rank(both, Rules(samples))
    assert (first.loader, second.rank) == (best, 2)
    assert first.epoch_seconds == pytest.approx(seconds)
    assert recommend(both, Rules(samples))[0] == best


def test_a_restart_that_was_seen_once_cannot_part_two_loaders():
    lucky, unlucky = (with_epochs(*each, 9, 1) for each in [("a", 1000, 0), ("b", 1000, 0.08)])
    ratio = Contest([lucky, unlucky], Rules(1000)).ratio("a", "b")
    assert (ratio.value, ratio.is_undecided) == (pytest.approx(1.08), True)


def test_of_those_that_tie_the_simplest_is_recommended():
    packed = result("packed", [101, 102, 101], conversion=Conversion(3, 10**9))
    stock = result("torch", [100, 101, 100], settings={"num_workers": 2})
    assert recommend([packed, stock], FIXED) == (
        "torch",
        "Use torch with num_workers=2: 100 samples/s.\nTie with packed: shown to be within 5%.",
    )


def test_a_winner_is_set_against_torch_and_its_nearest_rival_with_its_cost():
    packed = result("packed", [200] * 3, conversion=Conversion(3, 10**9), samples=500)
    others = [result("near", [160] * 3), result("far", [120] * 3), result("torch", [100] * 3)]
    assert recommend([packed, *others], FIXED)[1].splitlines()[1:] == [
        "Faster than torch: 2.00x (2.00 to 2.00).",
        "Faster than near: 1.25x (1.25 to 1.25).",
        "Converting 500 samples took 3 s and 1 GB.",
    ]
    raw = replace(packed, decoder="none: raw pixels")
    assert "does less work" in recommend([raw, *others], FIXED)[1]


@pytest.mark.parametrize(("rules", "option"), [(FIXED, "pass --runs "), (RACED, "pass --budget ")])
def test_a_noisy_threefold_gap_is_undecided_with_what_would_settle_it(rules, option):
    name, why = recommend([result("a", [1989, 900, 2900]), result("torch", [661] * 3)], rules)
    assert (name, "Tie" in why, "Faster" in why) == ("a", False, False)
    assert "Undecided against torch: 2.62x (" in why
    assert "within 5%" not in why
    assert option in why


def test_an_undecided_lead_whose_interval_excludes_one_says_why():
    _, why = recommend([result("a", [125, 130, 135]), result("torch", [100] * 3)], RACED)
    assert ", which may still be within 5%. At this spread" in why


def test_tokens_are_counted_beside_samples():
    _, why = recommend([result("a", [402_000])], FIXED, tokens_per_sample=1024)
    assert why == "Use a: 402,000 samples/s (412M tokens/s)."


def test_one_run_gets_no_interval():
    both = [result("a", [229]), result("torch", [100])]
    assert "2.29x in 1 run, too few for an interval" in recommend(both, FIXED)[1]
    assert [(each.interval, each.gain) for each in rank(both, FIXED)] == [(None, None)] * 2


def test_the_verdict_is_the_gain_over_the_baseline():
    trio = [result("a", [300] * 3), result("torch", [200] * 3), result("yours", [100] * 3)]
    rules = Rules(baseline="yours")
    assert recommend(trio, rules)[1].splitlines()[1] == "Faster than yours: 3.00x (3.00 to 3.00)."
    gains = [each.gain and round(each.gain.value, 2) for each in rank(trio, rules)]
    assert gains == [3, 2, None]


def test_the_baseline_stays_unless_a_gain_is_shown():
    both = [result("a", [100, 150, 125]), result("yours", [100] * 3)]
    name, why = recommend(both, Rules(baseline="yours"))
    assert (name, why.startswith("Keep yours")) == ("yours", True)
    assert "Undecided against a: 0.81x" in why


def test_nothing_is_recommended_if_the_baseline_is_not_ranked():
    both = [result("a", [100] * 3), LoaderResult("yours", "wrong")]
    name, why = recommend(both, Rules(baseline="yours"))
    assert (name, "no gain was shown" in why) == (None, True)


def test_a_rival_that_was_dropped_needs_runs_and_not_a_budget():
    both = [result("a", [100] * 8), result("b", [70, 90, 95])]
    assert "pass --runs " in recommend(both, RACED)[1]


def test_a_restart_that_no_run_saw_needs_longer_runs_and_not_more():
    def starting(name, seconds):
        run = Run(timing(100, first_batch_seconds=seconds), "warm")
        return LoaderResult(name, "ok", runs=(run,) * 5, samples=1200)

    both, rules = [starting("a", 0.1), starting("b", 2)], Rules(1200, repeated_looks=True)
    assert Contest(both, rules).needs_longer_runs("a", "b")
    assert recommend(both, rules)[1].endswith("pass --run-time 4s.")


def test_the_shared_ranks_of_a_file_without_undecided_pairs_are_no_ties():
    old = [
        replace(each, undecided_with=None)
        for each in rank([result(n, [9] * 3) for n in "ab"], FIXED)
    ]
    assert [each.place(old) for each in old] == ["?1", "?1"]


def test_noise_gets_one_note_and_a_page_cache_that_was_not_warm_another():
    assert list(cautions(rank([result("a", [100, 101, 99])], FIXED))) == []
    runs = (Run(timing(100, other_load=0.4), "warm"), Run(timing(60), "mixed"))
    found = list(cautions(rank([LoaderResult(name, "ok", runs=runs) for name in "ab"], FIXED)))
    assert [notice.code for notice in found] == ["noisy", "not-warm"]
    assert "up to 40%" in found[0].message


@pytest.mark.parametrize(("samples", "codes"), [(1000, []), (100_000, ["unsteady"])])
def test_a_rate_that_counts_restarts_is_flagged_for_a_longer_epoch(samples, codes):
    run = Run(replace(epoch_timing(2000, restart=0.5), samples_per_second=1000), "warm")
    ranked = rank([LoaderResult("a", "ok", runs=(run,), samples=1000)], Rules(samples))
    assert [notice.code for notice in cautions(ranked, samples)] == codes
