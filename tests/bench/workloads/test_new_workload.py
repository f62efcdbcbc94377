"""A new workload takes one new file, and is then ranked from the command."""

import json
import os
import shutil
from pathlib import Path

import pytest

import feedrate as package
from support import feedrate

EXAMPLE = Path(__file__).parents[3] / "examples" / "own_workload.py"
UNSCALED = """
import feedrate

class Unscaled(feedrate.Adapter):
    workloads = ["dataset"]

    def build(self, data, folder):
        yield data.collate([(data.rows[index], index) for index in range(data.batch_size)])
"""


@pytest.fixture(autouse=True)
def with_one_more_file(tmp_path, monkeypatch):
    """Make commands use a copy of the package that has the example among its workloads."""
    copy = shutil.copytree(Path(package.__file__).parent, tmp_path / "site" / "feedrate")
    shutil.copy(EXAMPLE, copy / "bench" / "workloads")
    monkeypatch.setenv("PYTHONPATH", str(copy.parent), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


def bench_rows(*options):
    quick = ["--samples", 400, "--run-time", 0.2, "--runs", 1, "--batch-sizes", "none"]
    done = feedrate("bench", "rows", *quick, "--json", "out.json", *options)
    assert "Traceback" not in done.stderr, done.stderr
    saved = json.loads(Path("out.json").read_text())
    return done, saved, {(each["loader"], each["scenario"]): each for each in saved["results"]}


@pytest.mark.slow
def test_rows_of_numbers_are_verified_and_ranked_by_a_process_without_torch(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")  # Children write theirs into their logs.
    Path("mine.py").write_text(UNSCALED)
    loaders = "torch,feedrate,torch-tv,mine.py:Unscaled"
    done, saved, results = bench_rows("--loaders", loaders, "--html", "out.html")
    assert {name: each["status"] for (name, _), each in results.items()} == {
        "torch": "ok",
        "feedrate": "ok",
        "torch-tv": "unsupported",
        "Unscaled": "wrong",
    }
    assert results["torch-tv", "local"]["reason"] == "it runs only images, not rows"
    assert [fault["code"] for fault in results["Unscaled", "local"]["faults"]] == ["range"]
    assert (saved["workload"]["task"], saved["workload"]["samples"]) == ("rows", 400)
    assert f"Use {saved['recommended']}" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert ("numpy" in imported, "torch" in imported) == (True, False)


@pytest.mark.slow
def test_the_scenarios_that_need_no_hook_come_with_it():
    _, _, results = bench_rows("--loaders", "feedrate", "--ranks", 2, "--features", "--remote")
    assert {scenario: each["status"] for (_, scenario), each in results.items()} == {
        "local": "ok",
        "ranks": "ok",
        "remote": "unsupported",
    }
    features = results["feedrate", "local"]["features"]
    assert features == {"boxes": "-", "resume": "exact", "bad_file": "-"}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--size 64", "--size does not apply to rows"),
        ("--path-column a", "--path-column does not apply to rows"),
        ("--model resnet18", "Use --step"),
        ("--shuffle", "which Rows lacks"),
        ("--preset paper", "Rows has none"),
    ],
)
def test_what_it_has_no_hook_for_is_refused(option, message):
    done = feedrate("bench", "rows", *option.split())
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
