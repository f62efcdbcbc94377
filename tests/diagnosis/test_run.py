import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import COMMAND, alive, feedrate, linux_only, torchrun, wait_for, write_classes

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
import sys, numpy as np, psutil, torch, traceback
from torch.utils.data import *
from torchvision import datasets, transforms
torch.multiprocessing.set_start_method("fork")
class Rows(Dataset):
    rng = np.random.default_rng(0)
    def __len__(self): return 12
    def __getitem__(self, i): return i, self.rng.random() if get_worker_info() is None else 0
class Where(Rows):
    def __getitem__(self, i):
        return i, any("feedrate/loader" in frame.filename for frame in traceback.extract_stack())
class Stream(IterableDataset):
    def __iter__(self): return iter(range(get_worker_info().id, 9, 3))
class Steps(Sampler):
    step = 0
    def __iter__(self): return (self.step % 6 for _ in range(9))
def epochs(loader, part, step=lambda: None):
    print([(b[part].tolist(), step(), torch.rand(1).item()) for _ in range(3) for b in loader])
def advance(): steps.step += 1
def brighten():
    images.transform = transforms.Compose([images.transform, transforms.Normalize(-1, 1)])
    workers.append(len(psutil.Process().children()))
torch.manual_seed(0)
steps, workers = Steps(), []
images = datasets.ImageFolder(sys.argv[1], transforms.ToTensor())
epochs(DataLoader(Rows(), 3, shuffle=True), 1)
epochs(DataLoader(Rows(), 3, shuffle=True, num_workers=1), 0)
epochs(DataLoader(images, sampler=steps), 1, advance)
epochs(DataLoader(range(6), sampler=steps, num_workers=2), 0, advance)
epochs(DataLoader(images, 2, shuffle=True), 0, brighten)
print(list(DataLoader(Stream(), None, num_workers=3)))
print("ours:", bool(next(iter(DataLoader(Where(), num_workers=1)))[1]), "workers:", workers[0] > 0)
"""


@linux_only
def test_auto_changes_no_result_and_gives_workers_only_where_that_is_safe(tmp_path):
    (tmp_path / "train.py").write_text(AUTO)
    command = [sys.executable, "-m", "train", write_classes(tmp_path / "images", size=(2, 2))]
    stock = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True)
    auto, watched = run(tmp_path, *command, options=["--auto"], cwd=tmp_path)
    assert stock.stdout.endswith("ours: False workers: False\n")
    assert auto.stdout == stock.stdout.replace("False", "True"), auto.stderr
    assert "other draws" in auto.stderr
    notices = [each for found in watched["diagnoses"] for each in found["notices"]]
    first, second = sorted(each["message"] for each in notices if each["code"] == "no-workers")
    assert "`dataset` (Rows) is not known to be free of side effects" in first
    assert "its sampler would run ahead" in second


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
    assert "range of 99" in done.stderr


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


SUBCLASSES = """
import time, torch
from torch.utils.data import DataLoader
class Slow(torch.utils.data.Dataset):
    def __init__(self, length): self.length = length
    def __len__(self): return self.length
    def __getitem__(self, i): return time.sleep(0.01) or i
class Outright(DataLoader):
    def __iter__(self): return self._get_iterator()
class Lazy(DataLoader):
    def __iter__(self): yield from super().__iter__()
class Wrapper:
    def __init__(self, loader): self.loader = loader
    def __iter__(self): yield from self.loader
def validate(loader):
    print(len(list(loader)))
validate(Wrapper(Lazy(Slow(20), num_workers=1)))
print(len(list(Wrapper(Outright(Slow(10))))))
"""
STATEFUL = """
from torchdata.stateful_dataloader import StatefulDataLoader
loader = StatefulDataLoader(Slow(12), num_workers=1)
state = [loader.state_dict() for _ in loader][3]
loader.load_state_dict(state)
print([int(each) for each in loader])
"""


def test_subclasses_are_seen_once_and_named_by_the_users_line(tmp_path):
    (tmp_path / "a.py").write_text(SUBCLASSES)
    done, watched = run(tmp_path, sys.executable, tmp_path / "a.py")
    assert done.stdout == "20\n10\n", done.stderr
    assert [(each["loader"], each["stages"][0]["stage"]) for each in watched["diagnoses"]] == [
        ("Slow of 10 at a.py:18", "read"),
        ("Slow of 20 at a.py:16 (evaluation)", "read"),
    ]
    each_waited = [each["waited_seconds"] for each in watched["diagnoses"]]
    assert watched["waited_seconds"] == pytest.approx(sum(each_waited))
    assert done.stderr.index("The program waited") < done.stderr.index("Slow of 10")


@slow
def test_a_stateful_loader_is_seen_and_still_resumes(tmp_path):
    pytest.importorskip("torchdata")
    (tmp_path / "a.py").write_text(SUBCLASSES + STATEFUL)
    done, watched = run(tmp_path, sys.executable, tmp_path / "a.py")
    assert done.stdout.endswith(f"{list(range(4, 12))}\n"), done.stderr
    (found,) = [each for each in watched["diagnoses"] if "Slow of 12" in each["loader"]]
    assert found["stages"][0]["stage"] == "read"


# A handler cannot print while `print` runs, and a signal just before a sleep does not end it.
LISTENER = r"""
import os, signal, time
signal.signal(signal.SIGINT, lambda *_: os.write(1, b"got\n"))
print("ready", flush=True)
for _ in range(6000):
    time.sleep(0.01)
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
