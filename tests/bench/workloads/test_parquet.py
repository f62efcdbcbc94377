"""Samples that came in Parquet are ranked in Parquet, written as the user's files were."""

import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from feedrate.bench.workloads import open_workload
from feedrate.bench.workloads.arrow import ParquetLayout
from feedrate.bench.workloads.base import Workload, WorkloadRequest
from feedrate.bench.workloads.verification import find_faults
from support import write_coco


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
