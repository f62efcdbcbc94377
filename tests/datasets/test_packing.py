import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import feedrate
import support
from feedrate.bench.workloads.base import WorkloadRequest
from feedrate.bench.workloads.images import ImageWorkload
from feedrate.catalog import stored
from feedrate.catalog.formats.pack import INDEX
from feedrate.errors import InputError
from feedrate.media.image import encoding
from feedrate.packing import samples as packing
from feedrate.storage import bundle
from feedrate.storage.base import Stamp
from feedrate.storage.local import LocalStorage
from pictures import by_pillow
from support import write_classes, write_coco, write_image

STORED = Path(__file__).parents[1] / "formats" / "pack-1"
SMALL = {"shard_size": 20_000, "progress": False}


@pytest.fixture
def source(tmp_path):
    write_image(tmp_path / "pets/cat/odd.png")
    return write_classes(tmp_path / "pets", each=10, size=(120, 100))


def contents(location):
    dataset = feedrate.ImageDataset(location)
    return dataset.classes, [(image.size, image.tobytes(), target) for image, target in dataset]


@pytest.mark.parametrize("raw", [False, True])
def test_a_pack_holds_what_its_source_does(source, tmp_path, raw):
    made = feedrate.pack(source, tmp_path / "pack", raw=raw, **SMALL)
    assert (made.samples, made.tiled, made.shards > 3) == (21, 0 if raw else 20, True)
    assert contents(made) == contents(source)
    assert sorted(os.listdir(tmp_path)) == ["pack", "pets"]
    files = feedrate.FileDataset(made, lambda file: by_pillow(file).tobytes())
    assert [file for file, _ in files] == [pixels for _, pixels, _ in contents(source)[1]]
    chosen = ImageWorkload.open(WorkloadRequest(str(made.path), 21))
    unpacked = {
        by_pillow(chosen.samples.storage.read(key)).tobytes() for key in chosen.samples.keys
    }
    assert unpacked == {file for file, _ in files}


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_pack_gives_the_stored_pixels(version):
    folder = STORED.with_name(f"pack-{version}")
    dataset = feedrate.ImageDataset(folder / "tiles", where={"weight": [1.5, 2]})
    assert (dataset.classes, dataset.targets) == (["cat", "dog"], [1, 0])
    raw = feedrate.ImageDataset(STORED / "raw")
    for index in range(2):
        assert np.abs(np.asarray(dataset[index][0], int) - raw[index][0]).max() <= 2
    assert feedrate.ImageDataset(folder / "tiles", target="weight").targets == [1.5, 2]


def test_packs_of_version_1_give_the_targets_that_their_sources_do():
    assert feedrate.ImageDataset(STORED / "unlabelled").targets == [-1]
    numbered = feedrate.ImageDataset(STORED / "numbered", where=lambda sample: sample["is_valid"])
    assert numbered.targets == [2]
    boxes = feedrate.ImageDataset(STORED / "boxes")
    assert boxes.classes == ["__background__", "cat", "pizza"]
    target = {name: torch.as_tensor(value).tolist() for name, value in boxes[1][1].items()}
    assert target == {
        "boxes": [[1, 2, 4, 6]],
        "labels": [2],
        "image_id": 8,
        "area": [12],
        "iscrowd": [0],
    }


def test_the_call_that_made_a_pack_of_version_1_still_does_nothing(tmp_path, monkeypatch):
    """The stored pack was made while its sources' stamps were those below."""
    monkeypatch.setattr(LocalStorage, "stamp", lambda *_: Stamp(1, 2, 3))
    pack, source = shutil.copytree(STORED / "stamped", tmp_path / "pack"), tmp_path / "source"
    write_classes(source, each=1)
    assert feedrate.pack(source, pack).samples == 2
    with pytest.raises(InputError, match="holds another pack"):
        feedrate.pack(source, pack, classes=["dog", "cat"])


def test_stored_packs_of_version_2_give_boxes_and_masks():
    folder = STORED.with_name("pack-2")
    boxes = feedrate.ImageDataset(folder / "boxes")
    assert (boxes[1][1]["boxes"].tolist(), boxes.category_ids) == ([[0.5, 1, 2, 3]], [-1, 7, 90])
    assert feedrate.ImageDataset(folder / "masks")[0][1].unique().tolist() == [3]


def test_a_pack_gives_the_chosen_targets_and_keeps_the_other_columns(tmp_path):
    rows = ["path,species,age,secret", "0.jpg,ant,1.5,no", "1.jpg,bee,2,hush", "2.jpg,cat,3,no"]
    (tmp_path / "m.csv").write_text("\n".join(rows))
    for number in range(3):
        write_image(tmp_path / f"{number}.jpg")
    options = ("--label", "species", "--classes", "cat,bee,ant", "--where", "secret=no")
    assert support.feedrate("pack", tmp_path / "m.csv", tmp_path / "pack", *options).returncode == 0
    assert feedrate.ImageDataset(tmp_path / "pack").targets == [2, 0]
    assert feedrate.ImageDataset(tmp_path / "pack", target="age").targets == [1.5, 3]
    assert b"hush" not in (tmp_path / "pack" / INDEX).read_bytes()
    ages = feedrate.pack(tmp_path / "m.csv", tmp_path / "ages", target="age", progress=False)
    assert feedrate.ImageDataset(ages).targets == [1.5, 2, 3]
    assert feedrate.ImageDataset(ages, label="species").targets == [0, 1, 2]


def test_a_second_job_is_told_to_wait_whatever_its_home(source, tmp_path, monkeypatch):
    refusals, write_shard = [], packing.write_shard

    def meanwhile(*arguments):
        monkeypatch.setattr(packing, "write_shard", write_shard)
        environ = os.environ | {"FEEDRATE_CACHE_DIR": str(tmp_path / "other")}
        refusals.append(support.feedrate("pack", source, tmp_path / "pack", "--raw", env=environ))
        return write_shard(*arguments)

    monkeypatch.setattr(packing, "write_shard", meanwhile)
    assert contents(feedrate.pack(source, tmp_path / "pack", **SMALL)) == contents(source)
    assert "another process is writing" in refusals[0].stderr


def test_boxes_shrink_with_their_image(tmp_path):
    made = feedrate.pack(write_coco(tmp_path), tmp_path / "pack", max_side=40, where={"id": 101})
    ((image, target),) = feedrate.ImageDataset(made)
    assert (image.size, target["boxes"].tolist()) == ((40, 30), [[3, 5, 13, 20]])


def test_nothing_is_overwritten_and_a_second_call_does_nothing(source, tmp_path, monkeypatch):
    made = feedrate.pack(source, tmp_path / "pack", **SMALL)
    monkeypatch.setattr(encoding, "encode", None)
    assert feedrate.pack(source, made, **SMALL) == made
    with pytest.raises(InputError, match="holds another pack"):
        feedrate.pack(source, made, max_side=50)
    with pytest.raises(InputError, match="holds other data"):
        feedrate.pack(source, source)


def test_bad_files_are_all_named_and_skipped_on_request(source, tmp_path):
    (source / "cat/3.jpg").write_bytes(b"")
    (source / "dog/8.jpg").write_bytes((source / "dog/8.jpg").read_bytes()[:2000])
    refused = support.feedrate("pack", source, tmp_path / "pack")
    assert (refused.returncode, (tmp_path / "pack").exists()) == (2, False)
    assert "cat/3.jpg': the file is empty" in refused.stderr
    assert "dog/8.jpg': the file ends after 2,000 bytes" in refused.stderr
    made = feedrate.pack(source, tmp_path / "pack", on_error="skip")
    assert (len(feedrate.ImageDataset(made)), len(made.skipped)) == (19, 2)
    (source / "cat/4.jpg").write_bytes(b"")
    with pytest.raises(InputError, match="too many to skip"):
        feedrate.pack(source, tmp_path / "other", on_error="skip")


@support.linux_only
def test_a_killed_pack_is_invisible_and_goes_on(source, tmp_path, monkeypatch):
    script = (
        "import os, sys, feedrate\n"
        "from feedrate.packing import shards\n"
        "os.fsync = lambda _, calls=iter(range(9)): next(calls) == 4 and os.kill(os.getpid(), 9)\n"
        "feedrate.pack(*sys.argv[1:], shard_size=20_000)"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, source, tmp_path / "pack"]).returncode == -9
    )
    assert not (tmp_path / "pack").exists()
    write_image(source / "cat/9.jpg", (120, 100), seed=99)  # In the fourth shard.
    encoded, encode = [], encoding.encode
    monkeypatch.setattr(encoding, "encode", lambda *a, **k: encoded.append(1) or encode(*a, **k))
    assert contents(feedrate.pack(source, tmp_path / "pack", **SMALL)) == contents(source)
    assert len(encoded) == 21 - 9
    assert sorted(os.listdir(tmp_path)) == ["pack", "pets"]


def test_any_damage_to_a_pack_is_an_error(source, tmp_path):
    pack, rng = Path(feedrate.pack(source, tmp_path / "pack", **SMALL)), random.Random(0)
    for path in sorted(pack.iterdir()):
        whole = path.read_bytes()
        for _ in range(40 if path.name == INDEX else 2):
            at = rng.randrange(len(whole))
            flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
            for spoilt in (whole[:at], flipped):
                path.write_bytes(spoilt)
                with pytest.raises((InputError, OSError), match=path.name):
                    contents(pack)
        path.unlink()
        with pytest.raises(InputError, match=path.name):
            contents(pack)
        path.write_bytes(whole)


@pytest.mark.parametrize(("version", "name"), [(1, "tiles"), (2, "tiles"), (2, "boxes")])
def test_a_malformed_index_with_a_true_checksum_is_refused_or_usable(tmp_path, version, name):
    pack = shutil.copytree(STORED.with_name(f"pack-{version}") / name, tmp_path / "pack")
    facts, arrays = bundle.from_bytes((pack / INDEX).read_bytes(), version)
    variants = [(facts | {name: value}, arrays) for name in facts for value in (None, [], ["../x"])]
    for name, array in arrays.items():
        changes = (
            array[1:],
            array[None],
            array.astype(np.float32),
            -1 - array.view(f"i{array.itemsize}"),
            array[::-1],
        )
        variants += [(facts, arrays | {name: each}) for each in changes]
    refused = 0
    for variant in variants:
        (pack / INDEX).write_bytes(bundle.to_bytes(*variant, version))
        try:
            dataset = feedrate.ImageDataset(pack, where=lambda _: True)
            assert [image.mode for image, _ in dataset] == ["RGB", "RGB"]
        except (InputError, OSError):
            refused += 1
    assert refused > len(variants) / 2


def test_a_newer_format_asks_for_an_upgrade():
    file = bytearray((STORED / "tiles" / INDEX).read_bytes())
    file[8] = stored.VERSION + 1
    with pytest.raises(bundle.BundleError, match="needs a newer feedrate"):
        stored.load(LocalStorage(""), bytes(file))


def test_packing_imports_no_torch():
    code = "import sys, feedrate.packing.samples; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
