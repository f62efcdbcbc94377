"""`feedrate.Dataset`: rows as dicts from every source, their media, and their errors."""

import gzip
import io
import json
import os
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils import data
from torchvision import transforms

import feedrate
from feedrate.catalog.columnar.parquet import file as parquet_file
from feedrate.errors import InputError
from feedrate.media.image import pillow
from feedrate.media.image.transforms.deferred import DeferredPillowImage
from layouts import image, images, json_lines, tar, write, write_coco
from pictures import picture, saved
from tables import (
    FILE,
    UNCOMPRESSED,
    image_table,
    media_table,
    with_features,
    write_arrow,
    write_parquet,
)

RECORDS = [
    {"Text": ' a, "quoted"\nline', "n": 1, "score": 0.5, "ok": True},
    {"Text": "é", "n": -2, "score": None, "ok": False},
]
CSV = 'Text,n,score,ok\n" a, ""quoted""\nline",1,0.5,true\né,-2,,false\n'
CROP = transforms.Compose(
    [transforms.RandomResizedCrop(32), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
)


def level(row, column="image"):
    return row[column].getpixel((0, 0))[0]


def photos(count=6, size=(200, 180)):
    return [saved(picture(*size, seed)) for seed in range(count)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json_lines(RECORDS)),
        ("a.jsonl", "\ufeff" + json_lines(RECORDS).replace("}\n", "}\r\n\r\n")),
        ("a.jsonl", json_lines(RECORDS).encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(json_lines(RECORDS).encode())),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.csv", CSV),
        ("a.csv", ("sep=;\n" + CSV.replace(",", ";").replace("a;", "a,")).encode("cp1252")),
        ("a.csv.gz", gzip.compress(CSV.encode())),
    ],
    ids=lambda each: each if each[:2] == "a." else "",
)
def test_text_tables_give_their_values(name, content, tmp_path):
    assert list(feedrate.Dataset(write(tmp_path, {name: content}))) == RECORDS
    chosen = feedrate.Dataset(tmp_path, columns=["ok", "n"], where=lambda row: row["n"] < 0)
    assert [list(row.items()) for row in chosen] == [[("ok", False), ("n", -2)]]


def test_a_header_repeats_only_where_it_cannot_be_a_row(tmp_path):
    write(tmp_path, {"joined.csv": "a,b\n1,2\na,b\n3,4\n", "numbered.csv": "0,1\n0,1\n1,1\n"})
    assert [row["a"] for row in feedrate.Dataset(tmp_path / "joined.csv")] == [1, 3]
    assert [row["0"] for row in feedrate.Dataset(tmp_path / "numbered.csv")] == [0, 1]


def test_the_cell_that_keeps_a_column_from_being_numbers_is_named(tmp_path, caplog):
    rows = feedrate.Dataset(write(tmp_path, {"a.csv": "n\n1\n2\nabout 3\n"}))
    assert rows[0] == {"n": "1"}
    assert "a.csv, line 4 has 'about 3'" in caplog.text


def test_a_key_that_only_a_late_record_has_is_a_column(tmp_path):
    path = write(tmp_path, {"a.jsonl": json_lines([{"a": 1}] * 2000 + [{"b": float("inf")}])})
    rows = feedrate.Dataset(path)
    assert (rows[0], rows[-1]) == ({"a": 1, "b": None}, {"a": None, "b": float("inf")})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jsonl": '{"a": 1}\n\n{"a": \n'}, "a.jsonl, line 3: bad JSON"),
        ({"a.jsonl": '{"a": 1}\n[1]\n'}, "a.jsonl, line 2: .*must be an object"),
        ({"a.jsonl": "\n"}, "a.jsonl is empty"),
        ({"a.csv": "a,b\n1,2\n1,2,3\n"}, "a.csv, line 3: there are 3 values"),
        ({"a.csv": 'a,b\n1,"2\n'}, "a.csv, line 2: .*quotation mark"),
        ({"a.csv": "Report,\na,b\n1,2\n"}, "a.csv, line 1: column 2 has values but no title"),
        ({"a.csv": "a,a\n1,2\n"}, "two columns called 'a'"),
        ({"a.csv": "a\n1\n", "b.csv": "b\n1\n"}, "b.csv, line 1: its columns are 'b'"),
        ({"a.csv.gz": gzip.compress(b"a\n1\n")[:-9]}, "cannot unpack a.csv.gz"),
    ],
)
def test_a_bad_text_table_is_refused_with_its_line(files, message, tmp_path):
    write(tmp_path, files)
    with pytest.raises(InputError, match=message):
        feedrate.Dataset(tmp_path)


def test_folders_shards_manifests_and_packs_give_images_and_their_columns(tmp_path):
    write(tmp_path / "folders", {"cat/0.png": image(0), "dog/1.png": image(1)})
    write(tmp_path, {"a.tar": tar(images(2) | {"0.cls": "0", "1.cls": "1"})})
    write(tmp_path / "list", {"a.csv": "image,label\n0.png,0\n1.png,1"} | images(2))
    metadata = json_lines({"file_name": f"{i}.png", "label": i} for i in range(2))
    write(tmp_path / "hf", {"metadata.jsonl": metadata} | images(2))
    table = {"file_name": ["0.png", "1.png"], "label": [0, 1]}
    write(write_parquet(tmp_path / "hf2/metadata.parquet", table).parent, images(2))
    feedrate.pack(tmp_path / "folders", tmp_path / "pack", progress=False)
    for source in ("folders", "a.tar", "list/a.csv", "hf", "hf2", "pack"):
        rows = feedrate.Dataset(tmp_path / source)
        assert [(level(r), r.get("label", r.get("cls"))) for r in rows] == [(0, 0), (1, 1)], source
    rows = feedrate.Dataset(tmp_path / "pack", columns="path", where={"label": "dog"})
    assert (list(rows), rows.classes) == ([{"path": "dog/1.png"}], ["cat", "dog"])
    boxes = write_coco(tmp_path / "coco", [[("cat", (1, 2, 3, 4))]], ["cat"])
    assert feedrate.Dataset(boxes)[0]["boxes"] == [[1, 2, 3, 4]]


def test_a_manifests_paths_stay_text_on_request_and_if_they_name_no_media(tmp_path):
    write(tmp_path, {"a.csv": "path,n\ngone.jpg,1\n", "b.csv": "path,url\na.py,http://a/b.jpg\n"})
    assert feedrate.Dataset(tmp_path / "a.csv", media={"path": None})[0]["path"] == "gone.jpg"
    assert feedrate.Dataset(tmp_path / "a.csv", columns=["n"])[0] == {"n": 1}
    assert feedrate.Dataset(tmp_path / "b.csv")[0] == {"path": "a.py", "url": "http://a/b.jpg"}
    with pytest.raises(InputError, match=r"line 2.*gone.jpg is missing"):
        feedrate.Dataset(tmp_path / "a.csv")


def test_a_shards_field_of_another_kind_is_chosen_by_path_column(tmp_path):
    path = write(tmp_path, {"a.tar": tar({"1.txt": "Words.", "1.json": '{"n": 2}'})})
    with pytest.raises(InputError, match='path_column="txt"'):
        feedrate.Dataset(path)
    (row,) = feedrate.Dataset(path, path_column="txt")
    assert (row["txt"].bytes, row["n"]) == (b"Words.", 2)


def test_where_finds_a_fraction_in_a_column_of_float32(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"f": pa.array([0.2, 0.1, None], pa.float32())})
    assert list(feedrate.Dataset(path, where={"f": 0.1})) == [{"f": float(np.float32(0.1))}]


def test_a_row_may_name_files_but_no_device(tmp_path):
    write(tmp_path, {"in/0.png": image(7)})
    path = write_parquet(tmp_path / "a.parquet", {"name": ["0.png"], "other": [os.devnull]})
    rows = feedrate.Dataset(path, path_column="name", file_root=tmp_path / "in")
    assert level(rows[0], "name") == 7
    with pytest.raises(FileNotFoundError, match=r"'other' names .*a.parquet, row 0"):
        feedrate.Dataset(path, media={"other": "file"})[0]


@pytest.mark.parametrize("medium", ["Audio", "Video", "Pdf"])
def test_other_media_give_their_bytes_and_path(medium, tmp_path):
    path = write_parquet(tmp_path / "a.parquet", media_table([b"x", b"yz"], medium=medium))
    file = pickle.loads(pickle.dumps(feedrate.Dataset(path)[1][medium.lower()]))
    assert (file.bytes, file.path, file.place) == (b"yz", "1.png", f"{path}, row 1")


def test_a_folder_gives_the_medium_that_it_has_most_of(tmp_path):
    write(tmp_path, {"yes/a.wav": b"a", "yes/b.wav": b"b", "yes/cover.png": image(0)})
    assert [row["audio"].bytes for row in feedrate.Dataset(tmp_path)] == [b"a", b"b"]


def test_an_image_keeps_its_mode_and_is_turned_as_datasets_does(tmp_path):
    files = [
        saved(picture(40, 30), exif=pillow.exif_with(6)),
        saved(picture(40, 30).convert("L")),
        saved(picture(40, 30).convert("P"), "PNG", exif=pillow.exif_with(3)),
        saved(picture(40, 30)),
    ]
    path = write_parquet(tmp_path / "a.parquet", media_table(files))
    as_stored = feedrate.Dataset(path, exif_transpose=False)
    for file, row, stored in zip(files, feedrate.Dataset(path), as_stored, strict=True):
        plain = Image.open(io.BytesIO(file))
        for ours, theirs in ((row, ImageOps.exif_transpose(plain)), (stored, plain)):
            assert ours["image"].mode == theirs.mode
            assert np.array_equal(pickle.loads(pickle.dumps(ours["image"])), theirs)


def test_an_image_is_decoded_only_when_it_is_looked_at(tmp_path):
    (whole,) = photos(1)
    rows = feedrate.Dataset(write_parquet(tmp_path / "a.parquet", media_table([whole[:2000]])))
    lazy = rows[0]["image"]
    assert (type(lazy), lazy.size) == (DeferredPillowImage, (200, 180))
    assert lazy.resize((9, 9)).size == (9, 9)
    with pytest.raises(OSError, match=r"a.parquet, row 0: the file ends after 2,000 bytes"):
        lazy.getpixel((0, 0))


def test_media_in_lists_dicts_plain_bytes_and_other_files(tmp_path):
    cell, named = {"bytes": image(1), "path": None}, {"bytes": None, "path": "2.png"}
    columns = {
        "views": pa.array([[cell, None]], pa.list_(FILE)),
        "pair": pa.array([{"left": cell}], pa.struct({"left": FILE})),
        "named": pa.array([named], FILE),
        "raw": pa.array([cell], FILE),
        "jpg": [image(3)],
    }
    kind = {"_type": "Image"}
    features = {"views": {"_type": "List", "feature": kind}, "pair": {"left": kind}}
    features |= {"named": kind | {"mode": "L"}, "raw": kind | {"decode": False}}
    path = write_parquet(tmp_path / "a.parquet", with_features(pa.table(columns), **features))
    write(tmp_path, {"2.png": image(2)})
    (row,) = feedrate.Dataset(path, media={"jpg": "image"})
    assert (level(row["views"], 0), row["views"][1], level(row["pair"], "left")) == (1, None, 1)
    assert (row["named"].getpixel((0, 0)), row["raw"], level(row, "jpg")) == (2, cell, 3)


@pytest.mark.parametrize("size", [(200, 180), (32, 32)])
def test_every_way_to_transform_gives_the_batch_of_plain_files(size, tmp_path):
    files = photos(size=size)
    steps = CROP if size[0] > 32 else transforms.Compose(CROP.transforms[1:])
    write(tmp_path / "plain", {f"{i}.jpg": file for i, file in enumerate(files)})
    path = write_parquet(tmp_path / "a.parquet", media_table(files), **UNCOMPRESSED)
    fused, keys = feedrate.fuse(steps), [4, 0, 5, 0]
    by_column = feedrate.Dataset(path, {"image": steps})
    by_row = feedrate.Dataset(path, lambda row: fused(row["image"]))
    pairs, plain = (feedrate.ImageDataset(each, steps) for each in (path, tmp_path / "plain"))
    batches = []
    for load in (
        lambda: plain.fill_batch(keys, lambda shape, dtype: torch.empty(shape, dtype=dtype))[0],
        lambda: torch.stack([pairs[key][0] for key in keys]),
        lambda: torch.stack([by_column[key]["image"] for key in keys]),
        lambda: by_column.fill_batch(keys, lambda s, dtype: torch.empty(s, dtype=dtype))["image"],
        lambda: torch.stack(by_row.__getitems__(keys)),
    ):
        torch.manual_seed(0)
        batches.append(load())
    assert all(torch.equal(batch, batches[0]) for batch in batches)


def test_a_filled_batch_is_what_default_collate_gives(tmp_path):
    table = pa.table(
        {
            "i": pa.array(range(9), pa.int8()),
            "f": pa.array(np.arange(9) / 7, pa.float32()),
            "b": [i % 2 == 0 for i in range(9)],
            "s": list("abcdefghi"),
            "l": [[i, i] for i in range(9)],
        }
    )
    rows = feedrate.Dataset(write_parquet(tmp_path / "a.parquet", table, row_group_size=2))
    filled = rows.fill_batch([8, 1, -2], lambda shape, dtype: torch.empty(shape, dtype=dtype))
    expected = data.default_collate([rows[8], rows[1], rows[7]])
    assert filled.pop("s") == expected.pop("s")
    torch.testing.assert_close(filled, expected, rtol=0, atol=0)


@pytest.mark.parametrize("loader", [feedrate.DataLoader, data.DataLoader])
def test_workers_give_every_row_once(loader, tmp_path):
    for shard in range(2):
        write_parquet(tmp_path / f"{shard}.parquet", image_table(10, 10 * shard), row_group_size=3)
    rows = feedrate.Dataset(tmp_path, {"image": transforms.PILToTensor()})
    batches = list(loader(rows, 6, shuffle=True, num_workers=2))
    pairs = [(b["image"][:, 0, 0, 0].tolist(), b["label"].tolist()) for b in batches]
    assert sorted(p for each in pairs for p in zip(*each, strict=True)) == [
        (i, i % 2) for i in range(20)
    ]


def test_a_subclass_keeps_its_own_getitem(tmp_path):
    class Doubled(feedrate.Dataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)["x"]

    rows = Doubled(write_parquet(tmp_path / "a.parquet", {"x": [1, 2]}))
    for loader in (feedrate.DataLoader, data.DataLoader):
        assert next(iter(loader(rows, 2))).tolist() == [2, 4]


def test_only_the_columns_in_use_are_read(tmp_path, monkeypatch):
    table = image_table(6).append_column("n", pa.array(range(6)))
    path, read = write_parquet(tmp_path / "a.parquet", table), set()
    chunk = parquet_file.ParquetFile.chunk

    def recorded(self, group, column, **options):
        read.add(column[0])
        return chunk(self, group, column, **options)

    monkeypatch.setattr(parquet_file.ParquetFile, "chunk", recorded)
    assert (feedrate.Dataset(path).classes, read) == (["owl", "fox"], set())
    assert (len(feedrate.Dataset(path, where=lambda row: row["n"] > 3)), read) == (2, {"n"})
    rows = feedrate.Dataset(path, columns=["n"], where={"label": "fox", "n": [0, 1, 5]})
    assert (list(rows), read) == ([{"n": 1}, {"n": 5}], {"n", "label"})
    for where in ({"image": None}, lambda row: row["image"]):
        with pytest.raises(InputError, match="reads no media"):
            feedrate.Dataset(path, where=where)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["lable"]}, r"a.parquet has no column 'lable'. It has: 'image', 'label'"),
        ({"columns": []}, "one or more names"),
        ({"where": {"label": "cow"}}, "there is no label 'cow'"),
        ({"where": {"label": 7}}, "none of the 2 rows matches"),
        ({"transform": {"photo": str}}, "a function for 'photo'"),
        ({"transform": [str]}, "must be callable"),
        ({"media": {"image": "photo"}}, "media must map"),
        ({"split": "test"}, "no split 'test'"),
        ({"config": "en"}, "config= chooses among"),
    ],
)
def test_a_wrong_option_is_refused(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        feedrate.Dataset(write_parquet(tmp_path / "a.parquet", image_table(2)), **options)


@pytest.mark.parametrize("write_table", [write_parquet, write_arrow])
def test_a_null_image_names_its_file_and_row(write_table, tmp_path):
    write_table(tmp_path / "a.parquet", image_table(3))
    write_table(tmp_path / "b.parquet", media_table([image(0), None, b"junk"]))
    for dataset in (feedrate.Dataset(tmp_path), feedrate.ImageDataset(tmp_path)):
        with pytest.raises(InputError, match=r"b.parquet, row 1: 'image' is null"):
            dataset[4]
        with pytest.raises(InputError, match=r"b.parquet, row 2.*not an image"):
            dataset[5]
    assert feedrate.Dataset(tmp_path, media={"image": None})[4]["image"] is None


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (
            lambda t: t.drop_columns("label"),
            r"b.parquet has no column 'label', for its rows 0 to 1",
        ),
        (lambda t: t.set_column(1, "label", [[0.5, 1.0]]), r"double in .*b.parquet from its row 0"),
        (lambda t: media_table([image(0)], classes=("fox", "owl")), "other classes .*b.parquet"),
        (lambda t: t.append_column("more", [[1, 2]]), r"a.parquet has no column 'more'"),
    ],
)
def test_shards_whose_schemas_differ_are_refused_unless_that_column_is_unused(
    second, message, tmp_path
):
    write_parquet(tmp_path / "a.parquet", table := image_table(2))
    write_parquet(tmp_path / "b.parquet", second(table))
    with pytest.raises(InputError, match=message):
        feedrate.Dataset(tmp_path)
    assert level(feedrate.Dataset(tmp_path, columns="image")[2]) == 0


def test_a_block_shuffle_mixes_a_few_row_groups_at_a_time(tmp_path):
    table = {"text": [str(i) for i in range(100)]}
    rows = feedrate.Dataset(write_parquet(tmp_path / "a.parquet", table, row_group_size=10))
    order = list(rows.block_shuffle(window=2))
    assert sorted(order) == list(range(100)) != order
    assert all(len({i // 10 for i in order[at : at + 20]}) == 2 for at in range(0, 100, 20))


@pytest.mark.slow
def test_what_datasets_writes_gives_the_rows_that_it_reads(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    files = [*photos(2), saved(picture(40, 30), exif=pillow.exif_with(8)), image(5)]
    features = {
        "image": datasets.Image(),
        "views": [datasets.Image(mode="L")],
        "label": datasets.ClassLabel(names=["owl", "fox"]),
        "objects": {"box": [datasets.Value("float32")]},
        "grid": datasets.Array2D((1, 2), "int32"),
    }
    records = [
        {"image": f, "views": [f], "label": i % 2, "objects": {"box": [i]}, "grid": [[i, 1]]}
        for i, f in enumerate(files)
    ]
    theirs = datasets.Dataset.from_list(records, datasets.Features(features))
    theirs.to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict(train=theirs).save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    for rows in (feedrate.Dataset(tmp_path / "a.parquet"), feedrate.Dataset(tmp_path / "saved")):
        assert rows.classes == ["owl", "fox"]
        for ours, expected in zip(rows, theirs, strict=True):
            assert np.array_equal(ours.pop("image"), expected.pop("image"))
            assert np.array_equal(ours.pop("views")[0], expected.pop("views")[0])
            assert ours == expected
