"""Tuning where people run it: in a notebook, under spawn, after CUDA, and under torchrun."""

import json
import subprocess

import nbclient
import nbformat
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import feedrate
from support import linux_only, torchrun

CELL = """
import time, torch, feedrate
torch.multiprocessing.set_start_method("spawn")

class Waiting:
    def __init__(self):
        self.table = torch.arange(10**6)
    def __len__(self):
        return len(self.table)
    def __getitem__(self, index):
        time.sleep(0.03)
        return self.table[index]

loader = torch.utils.data.DataLoader(Waiting(), 2, collate_fn=lambda rows: torch.stack(rows) * 2)
best = feedrate.tune(loader, step=0.06, space={"num_workers": [1]}, budget=20, timeout=60)
assert best.profile and all(trial.status == "ok" for trial in best.trials), best
assert next(iter(best.loader())).tolist() == [0, 2]
best
"""


@pytest.mark.slow
def test_a_notebooks_class_and_a_lambda_reach_spawned_workers(tmp_path, monkeypatch):
    for name in ("JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    nbclient.NotebookClient(notebook, timeout=300, kernel_name="python3").execute()
    shown = notebook.cells[0].outputs[-1].data["text/html"]
    assert "num_workers=1" in shown
    assert "cannot send Waiting and &lt;lambda&gt;" in shown


@pytest.mark.gpu
def test_after_cuda_has_started():
    weights = torch.ones(8, device="cuda")
    loader = DataLoader(TensorDataset(torch.ones(4096, 8)), 64)
    best = feedrate.tune(loader, step=lambda batch: batch[0].cuda() @ weights, budget=15)
    assert {trial.status for trial in best.trials} == {"ok"}


SCRIPT = """
import json, os, sys, time, torch, feedrate
import torch.distributed as dist
from torch.utils.data import DataLoader
from feedrate.errors import RunError
from feedrate.tuning import auto, dpt
from feedrate.tuning.search import race

# Short trials, since a tight budget would leave a busy machine too few rounds to show a gain.
auto._TRIAL_SECONDS = dpt._TRIAL_SECONDS = (0.1, 0.1)
dpt._ROUNDS, race.MOST_TRIALS = 2, 3
rank, seen = int(os.environ["RANK"]), {}

class Waiting:
    def __init__(self, length, broken=False):
        self.length, self.broken = length, broken
    def __len__(self):
        return self.length
    def __getitem__(self, index):
        info = torch.utils.data.get_worker_info()
        if self.broken and info and info.num_workers == 3 and index > 4:
            raise OSError("a bad disk")
        time.sleep(0.01 * (1 + rank))
        return torch.ones(4)

def tune(name, dataset, space={"num_workers": [1, 2, 3]}, **options):
    try:
        best = feedrate.tune(DataLoader(dataset, 2), space=space, **options)
        seen[name] = [best.settings, best.machine.local_ranks, best.remembered,
                      [each.code for each in best.notices], [t.reason for t in best.trials]]
    except (RunError, ValueError) as error:
        seen[name] = str(error)

tune("no group", Waiting(10_000), timeout=120)
tune("again", Waiting(10_000), timeout=120)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
steps = []

def step(batch):
    model(batch).sum().backward()
    steps.append(1)

tune("ddp", Waiting(41 + 10 * rank, broken=rank == 1), step=step, strategy="grid")
seen["steps"] = len(steps)
tune("one leaves", Waiting(100), space={"num_workers": [-rank]})
if rank == 0:
    tune("alone", Waiting(100), space={"num_workers": [0]}, timeout=2, budget=3)
    tune("alone with a step", Waiting(100), step=step, timeout=1)
dist.barrier()
tune("together again", Waiting(1000), step=step)
json.dump(seen, open(f"{sys.argv[1]}/{rank}.json", "w"))
"""


@linux_only
@pytest.mark.slow
def test_ranks_measure_together_and_agree(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = subprocess.run(
        [*torchrun(2), tmp_path / "train.py", tmp_path], capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))

    for name in ("no group", "again", "ddp", "steps", "together again"):
        assert first[name] == second[name]
    assert first["no group"][1:3] == [2, False]
    assert first["no group"][0]["num_workers"] > 1
    assert first["again"][2] is True
    assert first["steps"] > 20
    assert any("a bad disk" in reason for reason in first["ddp"][4])
    assert first["one leaves"].startswith("rank 1 stopped: num_workers takes")
    assert "alone" in first["alone"][3]
    assert "would wait for ever" in first["alone with a step"]
    assert "alone" not in first["together again"][3]
