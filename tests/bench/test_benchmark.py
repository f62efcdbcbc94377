"""`feedrate bench` from end to end, with real processes."""

import json
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from feedrate.system.processes import process_tree
from support import COMMAND, QUICK, alive, feedrate, linux_only, wait_for, write_classes, write_coco

OWN = Path(__file__).with_name("own_adapters.py")


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVERSIONS", str(tmp_path / "conversions"))

    def arguments(loaders, *more):
        names = ",".join(name if name.islower() else f"{OWN}:{name}" for name in loaders.split())
        common = [*QUICK, "--samples", 320, "--runs", 1, "--json", tmp_path / "out.json"]
        return ["bench", "--loaders", names, *map(str, [*common, *more])]

    def bench(loaders, *more):
        done = feedrate(*arguments(loaders, *more))
        assert "Traceback" not in done.stderr, done.stderr
        return done, {(r["loader"], r["scenario"]): r for r in saved()["results"]}

    def saved():
        return json.loads((tmp_path / "out.json").read_text())

    bench.arguments, bench.saved = arguments, saved
    return bench


def test_loaders_are_tuned_verified_and_ranked_in_turns(bench, tmp_path):
    done, results = bench(
        "torch Tunable",
        "--runs",
        2,
        "--batch-sizes",
        "8,16",
        "--step",
        "1ms",
        "--html",
        tmp_path / "out.html",
    )
    assert done.returncode == 0
    saved = bench.saved()
    assert (saved["format"], saved["complete"], saved["workload"]["name"]) == (1, True, "RANDOM")
    assert saved["machine"]["cpus"] >= 1
    for result in results.values():
        assert (result["status"], len(result["runs"])) == ("ok", 2)
        assert result["interval"][0] <= result["samples_per_second"] <= result["interval"][1]
        assert [trial["settings"]["batch_size"] for trial in result["batch_trials"]] == [8]
        timing = result["runs"][0]["timing"]
        assert sum(timing["batch_sizes"][: timing["epoch_ends"][0]]) == 320
        assert 0 < timing["utilisation"] < 1
        assert timing["peak_memory_bytes"] > 100_000_000
        assert result["epoch_seconds"] >= 320 / max(result["interval"])
    assert results["Tunable", "local"]["settings"] == {"pause": 0.0}
    assert (
        results["Tunable", "local"]["conversion"]["size_bytes"] == saved["workload"]["size_bytes"]
    )
    assert results["torch", "local"]["conversion"] is None

    runs = [line.partition(":")[0] for line in done.stderr.splitlines() if ": run " in line]
    assert runs == ["torch", "Tunable", "Tunable", "torch"]
    assert "left)" in done.stderr
    assert f"Use {saved['recommended']}" in done.stdout
    assert "<svg" in (tmp_path / "out.html").read_text()


@pytest.mark.slow
def test_a_loader_entered_twice_is_prepared_once_and_run_twice(bench):
    done, results = bench("Tunable Tunable")
    first, second = results["Tunable", "local"], results["Tunable #2", "local"]
    assert "#2: tuning" not in done.stderr
    assert first["settings"] == second["settings"]
    assert first["runs"] != second["runs"]


@pytest.mark.slow
def test_whatever_goes_wrong_is_a_row_and_the_rest_go_on(bench, tmp_path):
    (tmp_path / "eager.py").write_text("import a_library_that_is_absent\n")
    loaders = "Crashing Hanging Unshuffled NoPhotos NeedsPackage Plain"
    done, results = bench(loaders, "--timeout", 6, "--loaders", f"{tmp_path}/eager.py:Eager")
    assert done.returncode == 1
    rows = {name: (r["status"], f"{r['reason']} {r['remedy']}") for (name, _), r in results.items()}
    for name, status, words in [
        ("Plain", "ok", ""),
        ("Crashing", "failed", "signal 6"),
        ("Hanging", "failed", "time limit of 6 s Raise --timeout"),
        ("Unshuffled", "wrong", "stored order"),
        ("NoPhotos", "unsupported", "only audio"),
        ("NeedsPackage", "unavailable", "--install"),
        ("Eager", "unavailable", "inside the adapter's methods"),
    ]:
        assert rows[name][0] == status
        assert words in rows[name][1]
        assert name in done.stdout
    assert results["Unshuffled", "local"]["samples_per_second"] is None


@linux_only
@pytest.mark.parametrize("how", ["SIGINT", pytest.param("SIGKILL", marks=pytest.mark.slow)])
def test_an_interrupted_benchmark_leaves_nothing_running_and_resumes(bench, tmp_path, how):
    def default_interrupt():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [*COMMAND, *bench.arguments("Tunable", "--runs", 2)]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=default_interrupt
    ) as first:
        next(line for line in first.stderr if "run 2" in line)
        wait_for(lambda: len(process_tree(first.pid)) > 1)
        processes = process_tree(first.pid)
        first.send_signal(getattr(signal, how))
        assert first.wait() == {"SIGINT": 130, "SIGKILL": -9}[how]
    wait_for(lambda: not alive(processes), seconds=10)
    (before,) = bench.saved()["results"]
    assert (bench.saved()["complete"], len(before["runs"])) == (False, 1)

    done, results = bench("Tunable", "--runs", 2)
    assert "tuning" not in done.stderr
    assert "Resumed" in done.stdout
    assert results["Tunable", "local"]["runs"][:-1] == before["runs"]


@linux_only
@pytest.mark.slow
def test_conversions_are_reused_and_cold_runs_are_ranked_apart(bench, tmp_path):
    photos = write_classes(tmp_path / "photos", each=160)
    bench("Tunable", photos)
    done, results = bench("Tunable", photos.rename(tmp_path / "moved"), "--cold")
    assert "Resumed" not in done.stdout
    assert (tmp_path / "conversions").read_text().split() == ["499", "320"]
    assert [result["rank"] for result in results.values()] == [1, 1]
    assert results["Tunable", "local"]["runs"][0]["page_cache"] == "warm"
    cold = results["Tunable", "cold"]["runs"][0]["timing"]
    assert sum(cold["batch_sizes"]) == 320


@pytest.mark.slow
def test_a_real_model_trains_on_the_batches(bench, tmp_path):
    _, results = bench("Plain", write_coco(tmp_path), "--model", "fasterrcnn", "--batch-size", 2)
    assert results["Plain", "local"]["runs"][0]["timing"]["utilisation"] is not None
    assert bench.saved()["workload"]["consumer"] == "Faster R-CNN"


@pytest.mark.slow
def test_a_library_is_installed_apart_and_shares_our_torch(bench, tmp_path, monkeypatch, cache):
    wheel = tmp_path / "tiny_peer-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as file:
        file.writestr(
            "tiny_peer.py", "import random\nshuffled = lambda n: random.sample(range(n), n)"
        )
        info = "tiny_peer-1.0.dist-info"
        file.writestr(
            f"{info}/METADATA",
            "Metadata-Version: 2.1\nName: tiny-peer\nVersion: 1.0\nRequires-Dist: torch\n",
        )
        file.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        file.writestr(f"{info}/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")

    done, results = bench("NeedsPackage", "--install")
    assert (done.returncode, results["NeedsPackage", "local"]["status"]) == (1, "unavailable")
    assert "No matching distribution" in results["NeedsPackage", "local"]["reason"]
    assert list(cache.glob("environments/*")) == []

    monkeypatch.setenv("REQUIREMENT", f"tiny-peer @ {wheel.as_uri()}")
    done, results = bench("NeedsPackage", "--install")
    assert results["NeedsPackage", "local"]["versions"]["tiny-peer"] == "1.0"
    assert done.returncode == 0
    assert [path.name for path in cache.glob("environments/*/**/*.dist-info")] == [info]
    assert subprocess.run(
        [sys.executable, "-c", "import tiny_peer"], capture_output=True
    ).returncode
