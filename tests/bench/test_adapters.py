"""One test that every adapter passes, with its real library, on each workload and scenario."""

import json

import pytest

from feedrate.bench.adapters import BUILT_IN, resolve_names
from feedrate.bench.runner.adapter_info import load_adapter
from support import QUICK, feedrate, write_classes, write_coco, write_image

pytestmark = pytest.mark.peers
PUBLISHED = ("deit", "timm", "timm-eval", "simclr", "dino", "segmentation")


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
    return "random"


CASES = [(adapter, kind) for adapter in BUILT_IN for kind in ("scenarios", "photos", "coco")]
# Only these have code of their own for each recipe. Views and masks change every adapter's batch.
OWN_STEPS = ("feedrate", "torch-tv", "albumentations", "ffcv", "dali", "turboloader")
CASES += [(name, kind) for name in OWN_STEPS for kind in ("validation", *PUBLISHED)]
CASES += [(name, kind) for name in BUILT_IN for kind in ("simclr", "segmentation")]
CASES += [(name, "remote-masks") for name in ("feedrate", "feedrate-packed", "dali")]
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


@pytest.mark.parametrize(("adapter", "kind"), sorted(set(CASES)))
def test_an_adapter_delivers_what_was_asked(
    adapter, kind, data, tmp_path, shared_cache, monkeypatch
):
    monkeypatch.setenv("FEEDRATE_CACHE_DIR", str(shared_cache))
    options = [*QUICK, "--samples", 330, "--runs", 1, "--json", tmp_path / "out.json"]
    options += ["--validation"] * (kind == "validation")
    options += ["--recipe", kind] * (kind in PUBLISHED)
    wanted = []
    if kind == "remote-masks":
        options += ["--recipe", "segmentation", "--latency", "2ms", "--epochs", 1]
        wanted = [("remote", "ok")]
    if kind == "scenarios":
        options += ["--where", "label=0,2,7,13", "--ranks", 2, "--shuffle"]
        options += ["--latency", "2ms", "--epochs", 1]
        wanted = [(name, "ok") for name in ("filtered", "ranks", "filtered-ranks", "shuffle")]
        reads_remote = load_adapter(*resolve_names([adapter])).reads_remote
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
