import json
import subprocess
import sys

import pytest

from feedrate.bench.adapters import BUILT_IN
from feedrate.cli import main
from support import feedrate, write_coco

SCRIPT = """
import os
import torch
from torch.utils.data import DataLoader, TensorDataset

print("chatter")
dataset = TensorDataset(torch.zeros(4000, 8))
number = 3

def make():
    return DataLoader(dataset, batch_size=8, num_workers=1)

def step(batch):
    open(os.environ["STEPPED"], "w").close()

def broken():
    raise KeyError("colour")
"""


@pytest.fixture
def call(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "train.py").write_text(SCRIPT)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["feedrate", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return call


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "feedrate", "--help"],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "bench" in done.stdout
    assert "typer" in imported
    assert imported.isdisjoint({"torch", "numpy", "matplotlib", "psutil", "rich.console"})


def test_doctor_shows_limits_and_loaders(call, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1000")
    status, out, _ = call("doctor", "--json", "doctor.json")
    assert status == 0
    assert "set by SLURM at 1.05 GB" in out
    loaders = json.loads((tmp_path / "doctor.json").read_text())["loaders"]
    assert [each["loader"] for each in loaders] == list(BUILT_IN)
    assert loaders[0]["installed"]
    details = {each["loader"]: each["detail"] for each in loaders}
    assert details["decord"] == "feedrate bench video --install --loaders decord"
    assert details["squirrel"] == "feedrate bench --install --loaders squirrel"


def test_tune_prints_the_line_to_paste_and_saves_its_result(call, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPPED", str(tmp_path / "stepped"))
    options = ["--strategy", "grid", "--budget", "4", "--json", "t.json", "--html", "t.html"]
    done = feedrate("tune", "train.py:make", "--step", "train.py:step", *options)
    saved = json.loads((tmp_path / "t.json").read_text())
    assert (done.returncode, saved["format"], saved["strategy"]) == (0, 1, "grid")
    assert done.stdout.strip().endswith(
        "num_workers={num_workers}, prefetch_factor={prefetch_factor}".format(**saved["kwargs"])
    )
    assert "chatter" not in done.stdout
    assert (tmp_path / "stepped").exists()
    assert "<svg" in (tmp_path / "t.html").read_text()


@pytest.mark.usefixtures("quick_trials")
def test_tune_takes_a_bare_dataset_from_a_module(call, tmp_path):
    (tmp_path / "bare_dataset.py").write_text(SCRIPT)  # No other test has imported this name.
    assert not call("tune", "bare_dataset:dataset", "--batch-size", "5", "--json", "t.json")[0]
    assert (
        json.loads((tmp_path / "t.json").read_text())["trials"][0]["timing"]["batch_sizes"][0] == 5
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench --loaders webdatset", "Did you mean webdataset?"),
        ("bench --loaders absent.py:A", "there is no file absent.py"),
        ("bench --loaders train.py", "Write it as file.py:name"),
        ("bench --samples 8 --loaders math:pi", "not a subclass of feedrate.Adapter"),
        ("bench nowhere", "there is no file or folder nowhere"),
        ("bench --samples 0", "--samples takes whole numbers"),
        ("bench --step soon", "--step must be a time"),
        ("bench --step 1 --model resnet18", "Give one of them"),
        ("bench coco --model resnet18", "Use --model fasterrcnn"),
        ("bench --json no/such/out.json", "there is no folder"),
        ("bench list.json --json list.json", "would be overwritten"),
        ("bench --runs 0", "--runs"),
        ("tune train.py:make --allow shuffle", "allow takes persistent_workers"),
        ("tune train.py:make --batch-sizes 8,many", "--batch-sizes takes whole numbers"),
        ("tune train.py:absent", "defines no 'absent'"),
        ("tune train.py:number", "not a DataLoader or a dataset"),
        ("tune train.py:broken", "failed: KeyError: 'colour' (train.py, line 17)"),
        ("tune train.py:make --batch-size 2", "has a batch size of its own"),
        ("tune train.py:make(2)", "too many positional arguments"),
        ("tune train.py:make(size)", "must be Python literals"),
        ("tune train.py:number(1)", "takes no arguments"),
        ("diagnose train.py", "-- python train.py"),
        ("check -- train.py --epochs 2", "Try: -- python train.py"),
        ("check train.py:make --nth-loader 2", "is for a command"),
        ("check --batch-size 2 -- sh train.sh", "has a batch size of its own"),
        ("check --json train.py -- sh train.py", "would be overwritten"),
        ("tune absent:loader", "there is no module 'absent'"),
    ],
)
def test_a_mistake_exits_with_2_and_names_the_cause(call, tmp_path, arguments, message):
    write_coco(tmp_path / "coco")
    status, out, err = call(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(("patience", "told"), [(0.01, True), (600, False)])
def test_a_script_that_trains_on_import_is_told_so(call, tmp_path, monkeypatch, patience, told):
    monkeypatch.setattr("feedrate.measure.targets.named._SLOW_IMPORT_SECONDS", patience)
    (tmp_path / "unguarded.py").write_text("import time\ntime.sleep(0.5)\n")
    _, _, err = call("check", "unguarded.py:loader")
    assert ("Still importing unguarded.py. If it trains" in err) == told


def test_a_file_name_cannot_steer_the_terminal(call):
    _, _, err = call("bench", "\x1b[2Jgone")
    assert r"\x1b[2Jgone" in err
