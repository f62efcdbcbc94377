"""Samples that came in Parquet are ranked in Parquet, written as the user's files were."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from feedrate.bench.adapters.feedrate import Feedrate
from feedrate.bench.workloads import open_workload
from feedrate.bench.workloads.arrow import ParquetLayout
from feedrate.bench.workloads.base import Workload, WorkloadRequest
from feedrate.bench.workloads.verification import find_faults
from feedrate.errors import InputError
from support import write_classes, write_coco


def opened(data, samples=40, **options):
    return open_workload(WorkloadRequest(str(data), samples, 8, options))


def written(data, folder):
    """The files that an adapter gets, in a child process."""
    folder.mkdir()
    data.save(saved := folder.with_suffix(".npz"))
    Workload.load(saved).write_parquet(folder)
    return sorted(folder.iterdir())


class FromParquet:
    def __init__(self, data, paths, change=lambda rows: rows):
        self.data, self.sampler = data, data.sampler()
        self.rows = change(pa.concat_tables(map(parquet.read_table, paths)))

    def __iter__(self):
        order = list(self.sampler)
        for start in range(0, len(order), 8):
            yield self.data.from_arrow(self.rows.take(order[start : start + 8]))


def test_generated_images_are_stored_as_datasets_stores_them(tmp_path):
    data = opened("parquet", size=32)
    paths = written(data, tmp_path / "out")
    assert [path.is_symlink() for path in paths] == [True] * 8
    rows = pa.concat_tables(map(parquet.read_table, paths))
    assert [row["image"]["bytes"] for row in rows.to_pylist()] == list(map(data.read, range(40)))
    assert json.loads(rows.schema.metadata[b"huggingface"])["info"]["features"] == {
        "image": {"_type": "Image"},
        "label": {"_type": "ClassLabel", "names": list(data.classes)},
    }
    chunk = parquet.read_metadata(paths[0]).row_group(0).column(0)
    assert (chunk.compression, chunk.has_dictionary_page) == ("UNCOMPRESSED", False)


def test_images_that_came_as_files_are_converted_and_cached_apart(tmp_path):
    files, in_parquet = opened("random", size=32), opened("parquet", size=32)
    assert not any(path.is_symlink() for path in written(files, tmp_path / "out"))
    assert files.summary.content != in_parquet.summary.content
    assert files.marked().summary.content != in_parquet.marked().summary.content


def test_the_stand_ins_are_in_parquet_too_and_catch_a_misaligned_label(tmp_path):
    data = opened("parquet", size=32)
    for number, each in enumerate([data, data.sorted_by_class(), marked := data.marked()]):
        paths = written(each, tmp_path / str(number))
        assert all(path.is_symlink() for path in paths)
        labels = pa.concat_tables(map(parquet.read_table, paths))["label"]
        assert labels.to_pylist() == list(map(each.target, range(len(each))))

    def misalign(rows):
        return rows.set_column(1, "label", rows["label"].take([*range(1, len(rows)), 0]))

    assert find_faults(FromParquet(marked, paths), marked) == []
    assert [f.code for f in find_faults(FromParquet(marked, paths, misalign), marked)] == ["labels"]


@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_masks_and_boxes_come_back_from_parquet(task, tmp_path):
    if task == "detection":
        data = opened(write_coco(tmp_path), size=32)
    else:
        data = opened("parquet", size=32, recipe=task)
    assert data.task == task
    assert find_faults(FromParquet(data, written(data, tmp_path / "out")), data) == []


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
@pytest.mark.parametrize("dictionary", [False, True])
def test_a_layout_is_read_from_the_largest_column_and_written_again(codec, dictionary, tmp_path):
    table = pa.table({"id": range(9), "file": [bytes([n]) * 999 for n in range(9)]})
    options = {"compression": {"file": codec}, "use_dictionary": ["file"] * dictionary}
    parquet.write_table(table, tmp_path / "own", row_group_size=4, **options)
    layout = ParquetLayout.of(parquet.read_metadata(tmp_path / "own"))
    assert layout == ParquetLayout(codec, dictionary, 4)
    parquet.write_table(table, tmp_path / "again", row_group_size=4, **layout.writer_options())
    assert ParquetLayout.of(parquet.read_metadata(tmp_path / "again")) == layout


def ours_passes(data, folder):
    written(data, folder)
    return find_faults(Feedrate().build(data, folder, num_workers=0), data) == []


@pytest.fixture
def photos(tmp_path):
    return sorted(write_classes(tmp_path / "photos").rglob("*.jpg"))


@pytest.mark.parametrize("recipe", ["imagenet", "segmentation"])
def test_the_users_photos_keep_their_codec_and_row_groups(recipe, photos, tmp_path):
    files = [path.read_bytes() for path in photos]
    table = pa.table({"jpg": files, "label": [path.parent.name for path in photos]})
    (tmp_path / "own" / "data").mkdir(parents=True)
    path = tmp_path / "own" / "data" / "train-00000-of-00001.parquet"
    parquet.write_table(table, path, compression="zstd", row_group_size=2)
    data = opened(tmp_path / "own", size=32, recipe=recipe)
    assert (data.name, data.parquet) == ("parquet", ParquetLayout("zstd", True, 2))
    assert set(map(data.read, range(40))) == set(files)
    assert ours_passes(data, tmp_path / "out")
    footer = parquet.read_metadata(tmp_path / "out" / "00000.parquet")
    assert ParquetLayout.of(footer) == data.parquet


def test_a_manifest_in_parquet_and_a_stray_table_leave_the_images_as_files(photos, tmp_path):
    names = [str(path.relative_to(tmp_path)) for path in photos]
    parquet.write_table(pa.table({"path": names, "label": [0, 1] * 3}), tmp_path / "list.parquet")
    parquet.write_table(pa.table({"score": [1.5]}), tmp_path / "photos" / "scores.parquet")
    for source in ("list.parquet", "photos"):
        assert opened(tmp_path / source).name == "images"
    shutil.rmtree(tmp_path / "photos")
    with pytest.raises(InputError, match=r"0\.jpg is missing"):
        opened(tmp_path / "list.parquet")


NUMBERS = {
    "flag": pa.array([True, False, True]),
    "small": pa.array([1, 2, 255], pa.uint8()),
    "price": pa.array([0.1, float("nan"), -0.0], pa.float32()),
    "hash": pa.array([2**64 - 1, 0, 5], pa.uint64()),
    "half": pa.array(np.float16([0.1, 2, 3])),
    "id": pa.array([2**62 + 1, -1, 7]),
    "embedding": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32())),
}
OTHERS = {
    "text": ["a", "b", "c"],
    "digest": [b"\x01" * 16, None, b"GIF8"],
    "gaps": [1, None, 3],
    "ragged": [[1], [2, 3], [4]],
    "holes": [[1.0], [None], [2.0]],
    "nested": [[[1]], [[2]], [[3]]],
}


def test_a_table_without_images_is_ranked_on_its_numbers(tmp_path):
    parquet.write_table(pa.table(NUMBERS | OTHERS), tmp_path / "own.parquet")
    data = opened(tmp_path / "own.parquet")
    assert (data.name, [each.name for each in data.columns]) == ("table", list(NUMBERS))
    for name, values in NUMBERS.items():
        np.testing.assert_equal(data.rows[name][3:6].tolist(), values.to_pylist())
    assert all(repr(name) in data.summary.notices[-1].message for name in OTHERS)
    assert ours_passes(data, tmp_path / "real")
    assert ours_passes(data.marked(), tmp_path / "marked")


def test_a_table_that_cannot_be_ranked_says_why(tmp_path):
    parquet.write_table(pa.table(OTHERS), path := tmp_path / "own.parquet")
    with pytest.raises(InputError, match=r"no column of numbers without nulls.*--tokenizer"):
        opened(path)
    with pytest.raises(InputError, match="it is not an image"):
        opened(path, size=32)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"own.parquet.*before its footer"):
        opened(path)
