"""Real training under DDP, Lightning, Accelerate and the Hugging Face Trainer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import linux_only, torchrun

pytestmark = [pytest.mark.slow, linux_only]
SCRIPT = Path(__file__).with_name("training.py")
ACCELERATE_VARIANTS = ["dispatched", "dispatched_stream", "sharded_stream"]


def column(batches, name):
    return [value for batch in batches for value in batch[name]]


@pytest.mark.parametrize("count", [pytest.param(1, marks=pytest.mark.thorough), 2])
@pytest.mark.parametrize("framework", ["ddp", "lightning", "accelerate", "trainer"])
def test_our_engine_trains_and_resumes_exactly(framework, count, tmp_path):
    variants = [framework, *ACCELERATE_VARIANTS * (framework == "accelerate")]
    done = subprocess.run(
        [*(torchrun(count) if count > 1 else [sys.executable]), SCRIPT, tmp_path, *variants],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    for name in variants:
        files = (tmp_path / name / f"{rank}.json" for rank in range(count))
        check_runs(name, [json.loads(file.read_text()) for file in files])


def check_runs(framework, ranks):
    count = len(ranks)
    epochs = [
        [batch for runs in ranks for batch in runs["unbroken"]["seen"][start : start + 6]]
        for start in (0, 6)
    ]
    first, second = (column(epoch, "index") for epoch in epochs)
    assert sorted(first) == sorted(second) == list(range(12 * count))
    assert first != second
    assert len({tuple(x) for epoch in epochs for x in column(epoch, "x")}) == 24 * count
    assert all(all(column(epoch, "ours") + column(epoch, "auto")) for epoch in epochs)
    for runs in ranks:
        for step in (4, 6, 8):
            assert runs[str(step)]["seen"] == runs["unbroken"]["seen"][step:], (framework, step)
            assert runs[str(step)]["weights"] == ranks[0]["unbroken"]["weights"]
        if framework == "lightning":
            assert runs["epoch"]["seen"] == runs["unbroken"]["seen"][6:]
    if (framework, count) == ("ddp", 2):
        assert [len(runs["flawed"]["seen"]) for runs in ranks] == [6, 6]
