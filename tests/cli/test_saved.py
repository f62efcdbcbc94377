"""`feedrate report` and `feedrate compare`."""

import gzip
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from feedrate.bench.compare import compare
from feedrate.bench.ranking import Rules, rank
from feedrate.bench.result import LoaderResult
from feedrate.cli.saved import open_saved
from feedrate.errors import InputError
from feedrate.measure.stats import holm, welch
from feedrate.report.json_format import to_json
from feedrate.report.views import page
from support import feedrate, result

FORMATS = Path(__file__).parents[1] / "formats"
BASE = open_saved(FORMATS / "bench-1.json")
STEADY = np.array([100, 101, 99, 100.5, 99.5])


def benchmark(*others, version="1.0", **speeds):
    timed = [result(n, map(float, s), versions={"lib": version}) for n, s in speeds.items()]
    return replace(BASE, results=tuple(rank([*timed, *others], Rules())))


def verdicts(old, new, baseline=None):
    return {each.loader: each.verdict for each in compare(old, new, 0.1, baseline).changes}


def test_only_changes_that_are_significant_and_large_are_flagged():
    old = benchmark(**dict.fromkeys(("slow", "slight", "noisy", "fast", "broke", "left"), STEADY))
    changed = {"slow": STEADY * 0.8, "slight": STEADY * 0.95, "noisy": [40, 130, 60, 110, 70]}
    new = benchmark(LoaderResult("broke", "wrong"), **changed, fast=STEADY * 1.3, came=STEADY)
    assert verdicts(old, new) == {
        "slow": "slower",
        "slight": "same",
        "noisy": "undecided",
        "fast": "faster",
        "broke": "broken",
        "left": "gone",
        "came": "new",
    }
    assert verdicts(new, old)["broke"] == "mended"
    assert verdicts(benchmark(a=[100]), benchmark(a=[50])) == {"a": "undecided"}


def test_a_baseline_takes_the_machine_out():
    old = benchmark(torch=STEADY, a=STEADY[::-1] * 2, b=STEADY[::-1] * 2)
    new = benchmark(torch=STEADY / 2, a=STEADY[::-1], b=STEADY[::-1] / 2)
    assert verdicts(old, new, "torch") == {"a": "same", "b": "slower"}
    with pytest.raises(InputError, match="not ranked in both"):
        verdicts(old, new, "ffcv")


def test_a_baseline_that_broke_in_one_scenario_misleads_no_other_row():
    def filtered(name, speeds):
        return replace(result(name, map(float, speeds)), scenario="filtered")

    same = {"torch": STEADY, "a": STEADY[::-1]}
    old = benchmark(filtered("torch", STEADY / 9), filtered("a", STEADY[::-1] / 9), **same)
    new = benchmark(
        LoaderResult("torch", "failed", "filtered"), filtered("a", STEADY[::-1] / 9), **same
    )
    assert [c.loader for c in compare(old, new, 0.1, "torch").regressions] == ["torch"]


def test_runs_from_s3_count_over_their_paired_runs_from_the_disk():
    def far(name, speed, from_disk):
        paired = result(name, map(float, STEADY[::-1] * from_disk)).runs
        return replace(
            result(name, map(float, STEADY * speed)), scenario="remote", local_runs=paired
        )

    old = benchmark(far("longer step", 1, 1), far("worse", 1, 1))
    new = benchmark(far("longer step", 0.5, 0.5), far("worse", 0.5, 1))
    assert verdicts(old, new) == {"longer step": "same", "worse": "slower"}


def test_noise_alone_seldom_raises_an_alarm_among_many_results():
    rng = np.random.default_rng(0)

    def noisy():
        return benchmark(**{name: 100 * rng.lognormal(0, 0.15, 5) for name in "abcdefghijkl"})

    assert sum(bool(compare(noisy(), noisy(), 0.1, None).regressions) for _ in range(60)) <= 3


def test_the_statistics_match_the_published_tables():
    spread = np.array([-1, 0, 1]) * np.sqrt(1.5)  # Two such series have a standard error of 1.
    assert welch(spread, spread + 2.776) == pytest.approx(0.05, abs=1e-4)
    assert welch([0, 2], [64.657, 64.657]) == pytest.approx(0.01, abs=1e-4)
    assert holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


def test_compare_has_an_exit_status_for_ci(tmp_path):
    old = benchmark(a=STEADY)
    other = replace(old, workload=replace(old.workload, batch_size=7))
    for name, each in {
        "old": old,
        "new": benchmark(a=STEADY / 2, version="2.0"),
        "other": other,
    }.items():
        (tmp_path / name).write_text(to_json(each))
    done = feedrate("compare", "old", "new", "--html", "page", "--json", "found", cwd=tmp_path)
    assert (done.returncode, "lib 1.0 to 2.0" in done.stdout) == (1, True)
    assert "1 regression, in a." in (tmp_path / "page").read_text()
    assert feedrate("report", "found", cwd=tmp_path).stdout == done.stdout
    assert feedrate("compare", "old", "new", "--threshold", "60%", cwd=tmp_path).returncode == 0
    done = feedrate("compare", "old", "other", cwd=tmp_path)
    assert (done.returncode, "differ in their batch size" in done.stderr) == (2, True)


def test_report_merges_machines_and_versions(tmp_path):
    here = benchmark(**{"a": STEADY, "<b>[red]": STEADY / 2})
    there = benchmark(a=STEADY * 3, version="2.0")
    there = replace(there, machine=replace(there.machine, processor="Another CPU"))
    (tmp_path / "here").write_text(to_json(here), "utf-16")
    (tmp_path / "there").write_bytes(gzip.compress(to_json(there).encode()))
    done = feedrate("report", "here", "there", "--json", "both", "--html", "page", cwd=tmp_path)
    rows = [line.split() for line in done.stdout.splitlines()]
    assert ["a", "lib", "2.0", "300", "(100%)"] in rows
    assert ["<b>[red]", "lib", "1.0", "50", "(50%)"] in rows
    assert "Another CPU" in done.stdout
    assert "&lt;b&gt;[red]" in (tmp_path / "page").read_text()
    assert feedrate("report", "both", "here", cwd=tmp_path).stdout == done.stdout


@pytest.mark.parametrize(
    "name", ["bench", "tuning", "diagnosis", "run", "check", "collection", "changes", "doctor"]
)
def test_every_commands_file_opens_as_its_own_kind(name):
    path = FORMATS / f"{name}-1.json"
    record = open_saved(path)
    assert json.loads(to_json(record)).keys() >= json.loads(path.read_text()).keys()
    assert "<h1>" in page(record)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (gzip.compress(b"{}")[:-9], "cut short"),
        (b'{"a": 1}', "holds no results"),
        (b'{"format": 9, "results": []}', "Upgrade feedrate"),
        (b'{"format": 1, "results": []}', "missing required field"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, message):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.json.*{message}"):
        open_saved(tmp_path / "bad.json")
