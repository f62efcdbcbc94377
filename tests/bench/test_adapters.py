"""One test that every adapter passes, with its real library, on each workload and scenario."""

import json
import os
import subprocess

import pytest

from feedrate.bench.adapters import BUILT_IN, resolve_names
from feedrate.bench.runner.adapter_info import load_adapter
from feedrate.bench.runner.environments import Environment, offline_prefix
from feedrate.bench.workloads import workload_classes
from support import QUICK, feedrate, write_classes, write_coco, write_image

pytestmark = pytest.mark.peers
PUBLISHED = ("deit", "timm", "timm-eval", "simclr", "dino", "segmentation")
QUICK_WITHOUT_SIZE = ["--run-time", "0.2", "--batch-size", "16", "--batch-sizes", "none"]
BY_NAME = ("tokens", "table", "parquet", "video", "speech")


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    """So that each peer is installed once."""
    return tmp_path_factory.mktemp("peers")


@pytest.fixture
def data(kind, tmp_path):
    if kind == "coco":
        return write_coco(tmp_path, 20)
    if kind in ("photos", "validation", *PUBLISHED):
        from PIL import Image

        write_classes(tmp_path / "photos", each=5, size=(90, 70))
        write_image(tmp_path / "photos/dog/tall.png", (40, 120))
        for mode, name in (("L", "grey.jpg"), ("CMYK", "print.jpg"), ("P", "old.bmp")):
            Image.new(mode, (50, 60), 90).save(tmp_path / "photos/cat" / name)
        return tmp_path / "photos"
    return kind.removesuffix("-masks") if kind.startswith(BY_NAME) else "random"


def able_to_run(workload):
    kinds = set(workload_classes()[workload].kinds)
    return [
        name for name in BUILT_IN if kinds & set(load_adapter(*resolve_names([name])).workloads)
    ]


FOR_IMAGES = able_to_run("images")
CASES = [(adapter, kind) for adapter in FOR_IMAGES for kind in ("scenarios", "photos", "coco")]
# Only these have code of their own for each recipe. Views and masks change every adapter's batch.
OWN_STEPS = ("feedrate", "torch-tv", "albumentations", "ffcv", "dali", "turboloader")
CASES += [(name, kind) for name in OWN_STEPS for kind in ("validation", *PUBLISHED)]
CASES += [(name, kind) for name in FOR_IMAGES for kind in ("simclr", "segmentation")]
CASES += [(name, "remote-masks") for name in ("feedrate", "feedrate-packed", "dali")]
CASES += [
    (name, kind) for kind in ("tokens", "table", "video", "speech") for name in able_to_run(kind)
]
# The others get the images as files, as in "scenarios".
READ_PARQUET = ("feedrate", "datasets", "datasets-streaming", "litdata-parquet", "ray")
CASES += [(name, kind) for name in READ_PARQUET for kind in ("parquet", "parquet-masks")]
UNSUPPORTED = {
    ("ffcv", "coco"): "boxes",
    ("ffcv-raw", "coco"): "boxes",
    ("turboloader-raw", "coco"): "one size",
    ("turboloader-raw", "photos"): "one size",
    ("turboloader-raw", "simclr"): "one size",
    ("turboloader-raw", "segmentation"): "one size",
    ("ffcv", "deit"): "RandAugment",
    ("ffcv", "dino"): "hue",
    **{(name, "simclr"): "hue" for name in ("ffcv", "ffcv-raw")},
    **{(name, "segmentation"): "mask" for name in ("ffcv", "ffcv-raw")},
}


def on_one_worker(adapter, kind):
    """Each of pytest's workers has its own cache, and would install the library again."""
    library = adapter.partition("-")[0]
    return pytest.param(adapter, kind, marks=pytest.mark.xdist_group(library))


@pytest.mark.parametrize(("adapter", "kind"), [on_one_worker(*case) for case in sorted(set(CASES))])
def test_an_adapter_delivers_what_was_asked(
    adapter, kind, data, tmp_path, shared_cache, monkeypatch
):
    monkeypatch.setenv("FEEDRATE_CACHE_DIR", str(shared_cache))
    quick = QUICK_WITHOUT_SIZE if kind in ("tokens", "table", "speech") else QUICK
    options = [
        *quick,
        "--samples",
        70 if kind == "video" else 330,
        "--runs",
        1,
        "--json",
        tmp_path / "out.json",
    ]
    options += ["--frames", 3, "--stride", 2] * (kind == "video")
    options += ["--validation"] * (kind == "validation")
    options += ["--recipe", kind] * (kind in PUBLISHED)
    options += ["--recipe", "segmentation"] * (kind == "parquet-masks")
    wanted = []
    if kind == "remote-masks":
        options += ["--recipe", "segmentation", "--latency", "2ms", "--epochs", 1]
        wanted = [("remote", "ok")]
    if kind in ("scenarios", *BY_NAME):
        options += ["--ranks", 2, "--latency", "2ms", "--epochs", 1]
        wanted = [("ranks", "ok")]
        if kind not in ("video", "speech"):
            options += ["--shuffle"]
            wanted += [("shuffle", "ok")]
        if kind in ("scenarios", "parquet"):
            options += ["--where", "label=0,2,7,13"]
            wanted += [("filtered", "ok"), ("filtered-ranks", "ok")]
        reads_remote = load_adapter(*resolve_names([adapter])).reads_remote
        reads_remote &= (adapter, kind) != ("datasets", "speech")
        wanted += [("remote", "ok" if reads_remote else "unsupported")]
    done = feedrate("bench", data, "--install", "--loaders", adapter, *options)
    result, *others = json.loads((tmp_path / "out.json").read_text())["results"]
    if why := UNSUPPORTED.get((adapter, kind)):
        assert result["status"] == "unsupported"
        assert why in result["reason"]
    else:
        assert (result["status"], done.returncode) == ("ok", 0), done.stdout
        assert result["samples_per_second"] > 0
    assert {each["scenario"]: each["status"] for each in others} == dict(wanted)
    for each in (result, *others):
        assert {trial["status"] for trial in each["trials"]} <= {"ok"}
        for run in each["runs"] if each["scenario"] == "remote" else ():
            assert sum(transfer["requests"] for transfer in run["timing"]["transfers"]) > 0


CONVERT = """
import pathlib, sys
from feedrate.bench.adapters.litdata import LitData
from feedrate.bench.runner.environments import raise_loopback
from feedrate.bench.workloads import WorkloadRequest, open_workload
raise_loopback()
LitData().convert(open_workload(WorkloadRequest("tokens", 16)), pathlib.Path(sys.argv[1]))
"""


@pytest.mark.xdist_group("litdata")
def test_litdata_deletes_nothing_in_the_temporary_folder(tmp_path, shared_cache, monkeypatch):
    """Left to itself, its `optimize` empties these two."""
    kept = [write_image(tmp_path / name / "mine.jpg") for name in ("data", "chunks")]
    monkeypatch.setenv("FEEDRATE_CACHE_DIR", str(shared_cache))
    adapter = load_adapter(*resolve_names(["litdata"]))
    if not (environment := Environment(adapter.requires)).python:
        environment.install(tmp_path / "log")
    command = [*offline_prefix(), environment.python, "-c", CONVERT, tmp_path / "out"]
    subprocess.run(command, check=True, env={**os.environ, **adapter.environ, "TMPDIR": tmp_path})
    assert (tmp_path / "out" / "index.json").exists()
    assert all(path.exists() for path in kept)
