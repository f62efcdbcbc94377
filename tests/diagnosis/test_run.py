import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import COMMAND, alive, feedrate, linux_only, torchrun, wait_for

SCRIPT = Path(__file__).with_name("unedited.py")
slow = pytest.mark.slow


def run(tmp_path, *command, options=(), **more):
    done = feedrate("run", "--json", tmp_path / "out.json", *options, "--", *command, **more)
    return done, json.loads((tmp_path / "out.json").read_text())


@pytest.mark.parametrize(
    ("framework", "ranks"),
    [
        ("plain", 1),
        *(pytest.param(*each, marks=slow) for each in [("spawned", 1), ("ddp", 2)]),
        *(pytest.param(name, 2, marks=slow) for name in ("lightning", "accelerate")),
    ],
)
def test_a_script_trains_to_the_same_weights(framework, ranks, tmp_path):
    command = [*(torchrun(ranks) if ranks > 1 else [sys.executable]), SCRIPT, framework]
    alone = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    done, watched = run(tmp_path, *command)
    assert (done.returncode, done.stdout) == (0, alone.stdout), done.stderr
    assert "[[" in done.stdout
    assert {found["rank"] for found in watched["diagnoses"]} == set(range(ranks))
    for found in watched["diagnoses"]:
        assert found["loader"].startswith("Samples of 48 at unedited.py:")
        assert found["stages"][0]["stage"] == "read"
    assert [notice["code"] for notice in watched["notices"]] == ["slow-rank"] * (ranks > 1)


AUTO = """
import time, torch, traceback
from torch.utils.data import *
torch.multiprocessing.set_start_method("fork")
class Where(Dataset):
    def __len__(self): return 12
    def __getitem__(self, i):
        return i, any("feedrate/loader" in frame.filename for frame in traceback.extract_stack())
class Stream(IterableDataset):
    def __iter__(self): return iter(range(get_worker_info().id, 9, 3))
torch.manual_seed(0)
batches = list(DataLoader(Where(), 3, shuffle=True))
print([b[0].tolist() for b in batches], list(DataLoader(Stream(), None, num_workers=3)))
print(bool(batches[0][1][0]))
"""


def test_auto_brings_our_engine_and_keeps_the_order(tmp_path):
    (tmp_path / "train.py").write_text(AUTO)
    (stock, _), (auto, watched) = (
        run(tmp_path, sys.executable, "-m", "train", options=options, cwd=tmp_path)
        for options in ((), ("--auto",))
    )
    assert auto.stdout == stock.stdout.replace("False", "True") != stock.stdout, auto.stderr
    assert "other draws" in auto.stderr
    assert len(watched["diagnoses"]) == 2


def test_arguments_input_status_and_a_sitecustomize_pass_through(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'mine'")
    code = (
        "import sys, sitecustomize as s;"
        "print(sys.argv[1:], input(), s.mark, 'torch' in sys.modules); sys.exit(7)"
    )
    environ = os.environ | {"PYTHONPATH": str(tmp_path)}
    done, watched = run(
        tmp_path, sys.executable, "-c", code, "--json", "a b", input="x", env=environ
    )
    assert (done.returncode, done.stdout) == (7, "['--json', 'a b'] x mine False\n")
    assert [notice["code"] for notice in watched["notices"]] == ["no-loader"]
    missing = feedrate("run", "train.py", "--epochs", 2)
    assert (missing.returncode, "python train.py" in missing.stderr) == (2, True)


@linux_only
def test_a_crash_still_gets_a_verdict(tmp_path):
    code = (
        "import os, time, torch\n"
        "for batch in torch.utils.data.DataLoader(range(99)):\n"
        "    time.sleep(0.2)\n"
        "    if batch == 5: os.kill(os.getpid(), 9)"
    )
    done, watched = run(tmp_path, sys.executable, "-c", code)
    assert (done.returncode, len(watched["diagnoses"])) == (-9, 1)
    assert "feedrate: range of 99" in done.stderr


REBUILT = """
from torch.utils.data import *
def epoch(loader):
    return list(loader)
held_out = DataLoader(Subset(range(99), range(9)))
for _ in range(4):
    epoch(held_out), epoch(DataLoader(Subset(range(99), range(9))))
"""


@slow
def test_a_loader_that_is_built_for_each_epoch_gets_one_verdict(tmp_path):
    assert len(run(tmp_path, sys.executable, "-c", REBUILT)[1]["diagnoses"]) == 2


LISTENER = """
import signal, sys, time
signal.signal(signal.SIGINT, lambda *_: print("got", flush=True))
print("ready", flush=True)
time.sleep(60)
"""


@linux_only
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once_whoever_it_was_sent_to(send):
    command = [*COMMAND, "run", "--", sys.executable, "-c", LISTENER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout.readline() == b"ready\n"
        send(process.pid, signal.SIGINT)
        assert process.stdout.readline() == b"got\n"
        process.terminate()
        assert (process.stdout.read(), process.wait()) == (b"", -signal.SIGTERM)


@linux_only
def test_kill_9_leaves_nothing():
    command = [*COMMAND, "run", "--", sys.executable, "-c", LISTENER]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        children = psutil.Process(process.pid).children()
        process.kill()
    assert len(children) == 2
    wait_for(lambda: not alive(children), 20)
