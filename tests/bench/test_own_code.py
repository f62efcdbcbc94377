"""`feedrate bench` on the user's own code, from the command and from Python."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import COMMAND, feedrate, linux_only, wait_for, write_classes

pytestmark = linux_only
QUICK = ["--run-time", 0.2, "--runs", 1, "--json", "out.json"]
SECRET = "hunter2-" + "of-the-dataset"
TRAIN = """
import collections, os, sys, time
import torch
import neighbour

Batch = collections.namedtuple("Batch", "values lengths")

class Slow(torch.utils.data.Dataset):
    def __init__(self):
        self.token = "hunter2-" + "of-the-dataset"
    def __len__(self):
        return 96
    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.rand(int(os.environ["SHORTEST"]) + neighbour.extra(index))

def pad(samples):
    return Batch(torch.nn.utils.rnn.pad_sequence(samples), [hash(str(len(s))) for s in samples])

os.environ["SHORTEST"] = "300"
with open("imports", "a") as imports:
    imports.write("x")
dataset = Slow()
loader = torch.utils.data.DataLoader(dataset, 8, shuffle=True, collate_fn=pad)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("neighbour.py").write_text("def extra(index): return index % 7")
    Path("train.py").write_text(TRAIN + "if __name__ == '__main__': list(loader)")


def saved_results(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return {each["loader"]: each for each in json.loads(Path("out.json").read_text())["results"]}


def holders_of_the_secret(*folders):
    files = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return [
        path for path in files if path.suffix != ".pyc" and SECRET.encode() in path.read_bytes()
    ]


@pytest.mark.slow
def test_a_scripts_loader_is_ranked_against_itself(cache):
    command = [sys.executable, "train.py", "--token", SECRET]
    done = feedrate("bench", "--loaders", "torch,dali", *QUICK, "--", *command)
    results = saved_results(done)
    assert {name: each["status"] for name, each in results.items()} == {
        "yours": "ok",
        "torch": "ok",
        "dali": "unsupported",
    }
    assert results["yours"]["settings"] == {"num_workers": 0}
    assert results["yours"]["samples_per_second"] < 500  # A sample sleeps for 2 ms.
    assert Path("imports").read_text() == "x"
    assert holders_of_the_secret(cache, ".") == []
    Path("pasted.py").write_text(f"{TRAIN}{results['torch']['snippet']}\nprint(len(list(loader)))")
    assert subprocess.check_output([sys.executable, "pasted.py"]) == b"12\n"


@pytest.mark.slow
def test_python_benchmarks_what_an_unguarded_main_defines():
    calls = """
import feedrate
state = torch.get_rng_state()
result = feedrate.bench(loader, loaders="feedrate", runs=1, run_time=0.2, progress=False)
assert state.equal(torch.get_rng_state())
print(sorted(each.loader for each in result.ranked()), result.workload.samples)
"""
    printed = subprocess.check_output([sys.executable, "-c", TRAIN + calls], text=True)
    assert printed == "['feedrate', 'yours'] 96\n"


@pytest.mark.slow
@pytest.mark.thorough
def test_a_killed_benchmark_leaves_no_data_and_is_not_resumed(cache, monkeypatch):
    with tempfile.TemporaryDirectory() as temporary:
        monkeypatch.setenv("TMPDIR", temporary)
        arguments = ["bench", "train.py:loader", "--loaders", "torch", *map(str, QUICK)]
        with subprocess.Popen([*COMMAND, *arguments]) as process:
            wait_for(Path("out.json").exists)
            assert holders_of_the_secret(cache, temporary) == []
            process.kill()
        Path("neighbour.py").write_text("def extra(index): return index % 11")
        done = feedrate(*arguments)
        assert saved_results(done).keys() == {"yours", "torch"}
        assert "Resumed" not in done.stdout


@pytest.mark.slow
@pytest.mark.thorough
def test_a_transform_is_ranked_from_the_command():
    write_classes(Path("photos"))
    Path("steps.py").write_text(
        "from torchvision import transforms as tv\n"
        "def make(size): return tv.Compose([tv.RandomCrop(size), lambda x: x, tv.ToTensor()])"
    )
    loaders = ["--loaders", "torch,feedrate,dali", "--samples", 128, "--batch-sizes", "none"]
    results = saved_results(
        feedrate("bench", "photos", "--transform", "steps.py:make(32)", *loaders, *QUICK)
    )
    assert [results[name]["status"] for name in ("torch", "feedrate", "dali")] == [
        "ok",
        "ok",
        "unsupported",
    ]


@pytest.mark.peers
@pytest.mark.parametrize("peer", ["torchdata", "spdl", "grain", "ray"])
def test_each_peer_runs_the_loader(peer):
    done = feedrate("bench", "train.py:loader", "--loaders", peer, "--install", *QUICK)
    result = saved_results(done)[peer]
    assert (result["status"], {trial["status"] for trial in result["trials"]}) == ("ok", {"ok"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.py", "names no object"),
        ("train.py:loader --cold", "--cold is for data that feedrate reads itself"),
        ("train.py:loader --transform train.py:pad", "Your dataset has its own"),
        ("train.py:loader --json train.py", "would be overwritten"),
        (". .", "takes one DATA"),
    ],
)
def test_a_mistake_is_refused_before_the_users_code_runs(arguments, message):
    done = feedrate("bench", *arguments.split())
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not os.path.exists("imports")


@pytest.mark.slow
@pytest.mark.thorough
def test_bench_type_checks_as_a_function_and_as_a_package():
    Path("typed.py").write_text(
        "import feedrate\n"
        "import feedrate.bench.result\n"
        "from feedrate.bench.result import Benchmark\n"
        "result: Benchmark = feedrate.bench([1], loaders='torch')\n"
        "feedrate.bench([1], runs='many')\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "typed.py"], capture_output=True, text=True
    )
    assert [line.split(":")[1] for line in done.stdout.splitlines() if "error:" in line] == ["5"]


@pytest.mark.parametrize(
    "imports",
    ["import feedrate; feedrate.bench", "import feedrate.bench.result, feedrate"],
)
def test_bench_is_a_function_and_a_package_in_any_order(imports):
    script = f"""
{imports}
import inspect, feedrate.bench.adapter
from feedrate import bench
assert callable(bench) and "batch_size" in inspect.signature(feedrate.bench).parameters
assert feedrate.bench.adapter.Adapter is feedrate.Adapter
"""
    subprocess.run([sys.executable, "-c", script], check=True)
