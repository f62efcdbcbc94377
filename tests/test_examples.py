"""The examples, in a user's order: diagnose, tune, switch the loader, pack, S3, two ranks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from layouts import write
from recordings import recording
from support import QUICK, feedrate, linux_only, torchrun, write_classes
from tables import UNCOMPRESSED, media_table, write_parquet
from videos import video

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def flowers(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", str(tmp_path / "flowers"))
    return write_classes(tmp_path / "flowers", ("iris", "rose"), each=96, size=(400, 300))


def printed(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_stock_script_is_watched_and_its_loader_tuned(flowers, tmp_path):
    script = EXAMPLES / "stock_training.py"
    done = feedrate("run", "--json", tmp_path / "run.json", "--", sys.executable, script)
    assert (done.returncode, done.stdout.count("epoch")) == (0, 3), done.stderr
    (verdict,) = json.loads((tmp_path / "run.json").read_text())["diagnoses"]
    assert verdict["wait_share"] > 0
    assert "192 samples in an epoch" in printed(sys.executable, EXAMPLES / "tune_in_python.py")


@linux_only
def test_the_fast_script_trains_from_files_and_from_s3_on_two_ranks(flowers, bucket, monkeypatch):
    script, pack = EXAMPLES / "fast_training.py", flowers.with_name("flowers.pack")
    assert printed(sys.executable, script).count("epoch") == 3
    assert feedrate("pack", flowers, pack).returncode == 0
    monkeypatch.setenv("DATA", bucket.upload(pack))
    assert printed(*torchrun(2), script).count("epoch") == 6


def test_the_parquet_script_trains(flowers, monkeypatch):
    files = [path.read_bytes() for path in sorted(flowers.glob("*/*"))[::4]]
    table = write_parquet(flowers.with_name("train.parquet"), media_table(files), **UNCOMPRESSED)
    monkeypatch.setenv("DATA", str(table))
    assert printed(sys.executable, EXAMPLES / "parquet_training.py").count("epoch") == 3


def test_the_speech_script_trains(tmp_path, monkeypatch):
    write(tmp_path, {f"{'ab'[i % 2]}/{i}.flac": recording(0.3 + i / 9, i) for i in range(24)})
    monkeypatch.setenv("DATA", str(tmp_path))
    assert printed(sys.executable, EXAMPLES / "speech_training.py").count("epoch") == 5


def test_the_video_script_trains_and_scores(tmp_path, monkeypatch):
    write(tmp_path, {f"{'ab'[i % 2]}/{i}.mp4": video(20 + 3 * i, seed=i) for i in range(8)})
    monkeypatch.setenv("DATA", str(tmp_path))
    said = printed(sys.executable, EXAMPLES / "video_training.py")
    assert (said.count("epoch"), said.count("accuracy")) == (3, 1)


def test_the_adapter_is_verified_with_a_filter(tmp_path):
    options = [*QUICK, "--samples", 400, "--runs", 1, "--where", "label=0,13,2,7"]
    adapter, saved = f"{EXAMPLES / 'own_adapter.py'}:Threads", tmp_path / "out.json"
    feedrate("bench", "--loaders", adapter, *options, "--json", saved)
    assert [each["status"] for each in json.loads(saved.read_text())["results"]] == ["ok"] * 2
