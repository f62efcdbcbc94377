import hashlib
import http.server
import io
import math
import os
import pickle
import shutil
import tarfile
import threading
from functools import partial

import numpy as np
import pytest
from PIL import Image

import layouts
from feedrate.bench.workloads.base import WorkloadRequest
from feedrate.bench.workloads.images import ImageWorkload, cifar, selection
from feedrate.errors import InputError, RunError
from support import write_classes, write_coco


def open_images(data=None, samples=None, cpus=2, **options):
    return selection.open_images(
        WorkloadRequest(data and str(data), samples, None, options, cpus=cpus)
    )


def select(path, samples=None, skip_bad=False, repeat=False, **options):
    return ImageWorkload.open(WorkloadRequest(str(path), samples, None, options, skip_bad, repeat))


def test_random_is_the_papers_and_is_seeded(cache):
    source = open_images(samples=25)
    image = Image.open(io.BytesIO(first := source.catalog.read(3)))
    assert (image.format, image.size, source.recipe.cutout) == ("JPEG", (256, 256), 8)
    assert source.targets.summary(np.arange(25)) == [*range(20), *range(5)]
    shutil.rmtree(cache / "data")
    assert open_images("RANDOM", 4).catalog.read(3) == first


def test_each_kind_of_data_gets_its_recipe(tmp_path):
    def recipe(path, size=None):
        found = open_images(path, size=size).recipe
        return found.crop, found.size

    photos = write_classes(tmp_path / "photos")
    small = write_classes(tmp_path / "small" / "train", cifar.CLASSES, 1, (32, 32)).parent
    assert [recipe(photos), recipe(photos, 96)] == [("random-resized", 224), ("random-resized", 96)]
    assert [recipe(small), recipe(small, 64)] == [("none", 32), ("resize", 64)]
    assert recipe(write_coco(tmp_path / "coco")) == ("around-boxes", 64)


def test_a_big_dataset_is_sampled_the_same_way_each_time(tmp_path, monkeypatch):
    write_classes(tmp_path, each=30)
    chosen = select(tmp_path, 20)
    assert len(set(chosen.samples.keys)) == 20
    assert set(chosen.samples.targets) == {0, 1}
    assert list(select(tmp_path, 20).samples.keys) == list(chosen.samples.keys)
    assert chosen.summary.notices[0].message.startswith("Sampled 20 of 60 images")
    limit = "feedrate.bench.workloads.selection.DEFAULT_BYTES"
    monkeypatch.setattr(limit, chosen.summary.size_bytes // 2)
    assert len(select(tmp_path).samples) < 15
    assert len(select(tmp_path, math.inf).samples) == 60


def test_an_epoch_grows_with_the_machine(tmp_path):
    photos = str(write_classes(tmp_path))
    epochs = [open_images(photos, cpus=n).default_samples for n in (1, 16, 128)]
    assert epochs == [2048, 16_384, 45_000]


def test_a_small_dataset_is_repeated(tmp_path):
    chosen = select(write_classes(tmp_path), repeat=True)
    assert (len(chosen.samples), len(set(chosen.samples.keys))) == (2048, 6)
    assert len(select(tmp_path, 50, repeat=True).samples) == 50


def test_content_follows_the_bytes_and_labels_but_not_the_place(tmp_path):
    first = select(write_classes(tmp_path / "a")).summary.content
    assert select(shutil.copytree(tmp_path / "a", tmp_path / "b")).summary.content == first
    shutil.copy(tmp_path / "b/cat/0.jpg", tmp_path / "b/cat/1.jpg")
    (tmp_path / "a/dog/0.jpg").rename(tmp_path / "a/cat/3.jpg")
    assert (
        len({first, select(tmp_path / "a").summary.content, select(tmp_path / "b").summary.content})
        == 3
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file[:900], "the file ends after 900 bytes"),
        (lambda file: b"", "the file is empty"),
        (lambda file: b"<html>", "it is not an image"),
    ],
)
def test_a_bad_file_is_named_or_skipped_on_request(tmp_path, damage, cause):
    bad = write_classes(tmp_path, each=10) / "dog" / "2.jpg"
    bad.write_bytes(damage(bad.read_bytes()))
    with pytest.raises(InputError, match=rf"sample 12 \(dog/2.jpg\): {cause}(?s:.*)--skip-bad"):
        select(tmp_path)
    chosen = select(tmp_path, skip_bad=True)
    assert (len(chosen.samples), chosen.summary.notices[0].code) == (19, "skipped")
    (tmp_path / "cat" / "0.jpg").write_bytes(b"")
    with pytest.raises(InputError, match="too many to skip"):
        select(tmp_path, skip_bad=True)


def test_an_image_past_the_pixel_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(selection.pillow, "MAX_PIXELS", 1000)
    with pytest.raises(InputError, match="more than 1,000 pixels"):
        select(write_classes(tmp_path))


def test_other_layouts_and_targets_become_what_every_library_can_take(tmp_path):
    boxes = select(layouts.write_yolo(tmp_path / "y", [[("b", [8, 8, 24, 32])]], ["a", "b"]))
    assert boxes.samples.classes == ("a", "b")
    assert boxes.samples.targets[0].tolist() == [[8, 8, 24, 32, 1]]
    table = layouts.write(tmp_path, {"m.csv": "path,age\n0.png,3", "0.png": layouts.image(0)})
    assert select(table, label="age").samples.targets.tolist() == [3]
    assert "have the label 0" in select(table, target="age").summary.notices[0].message


@pytest.fixture
def archive(tmp_path):
    """In the authors' layout. Each image is red: 1,024 high bytes, and then zeros."""
    pixels = np.zeros((10, 3072), np.uint8)
    pixels[:, :1024] = 250
    folder = tmp_path / "unpacked" / "cifar-10-batches-py"
    folder.mkdir(parents=True)
    for name in ("data_batch_1", "data_batch_2", "test_batch"):
        (folder / name).write_bytes(pickle.dumps({"data": pixels, "labels": list(range(10))}, 4))
    with tarfile.open(tmp_path / "cifar-10-python.tar.gz", "w:gz") as tar:
        tar.add(folder, folder.name)
    return tmp_path / "cifar-10-python.tar.gz"


def is_the_red_cifar(source):
    red, green, _ = Image.open(io.BytesIO(source.catalog.read(0))).getpixel((5, 5))
    facts = (source.title, source.classes, len(source.catalog))
    return facts == ("CIFAR-10", cifar.CLASSES, 20) and red > 240 and green < 10


@pytest.mark.parametrize(
    "where", ["cifar-10-python.tar.gz", "unpacked", "unpacked/cifar-10-batches-py"]
)
def test_cifar10_from_the_authors_files(archive, where):
    assert is_the_red_cifar(open_images(str(archive.parent / where)))


def test_cifar10_by_name_is_downloaded_checked_and_kept(archive, monkeypatch):
    monkeypatch.chdir(archive.parent)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        try:
            monkeypatch.setattr(cifar, "URL", f"{address}/gone")
            with pytest.raises(RunError, match=r"cannot download.*Give the path of a copy"):
                open_images("cifar10")
            monkeypatch.setattr(cifar, "URL", f"{address}/{archive.name}")
            with pytest.raises(RunError, match="wrong checksum"):
                open_images("cifar10")
            monkeypatch.setattr(cifar, "MD5", hashlib.md5(archive.read_bytes()).hexdigest())
            assert is_the_red_cifar(open_images("cifar10"))
        finally:
            server.shutdown()
    assert is_the_red_cifar(open_images("CIFAR-10"))


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError, match="damaged"):
        open_images(str(tmp_path))
    assert not (tmp_path / "ran").exists()
