"""Splits and configurations of tables, and tables as the samples of `ImageDataset`."""

import json

import pyarrow as pa
import pytest

import feedrate
from feedrate.catalog.repository import find_tables
from feedrate.errors import InputError
from feedrate.storage.location import open_location
from layouts import image, images, write
from tables import FILE, image_table, media_table, with_features, write_arrow, write_parquet

CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: ["en/b*", "extra/**"]}
  - {split: hard, path: en/a.parquet}
- config_name: 2024
  data_dir: fr
---
# Words
"""


def found(root, names, location="", **options):
    write(root, dict.fromkeys(names, "") | options.pop("files", {}))
    return find_tables(*open_location(str(root / location)), **options).keys


SHARDS = [f"data/{s}-0000{i}-of-00002.parquet" for s in ("test", "train", "hard") for i in (0, 1)]
CONFIGS = ["en/train.parquet", "en/val.parquet", "fr/train/0.parquet"]


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (SHARDS, {}, SHARDS[2:4]),
        (SHARDS, {"split": "hard"}, SHARDS[4:]),
        (SHARDS, {"location": "data/test-*.parquet"}, [each[5:] for each in SHARDS[:2]]),
        (["a-0.parquet", "a-1.txt"], {"location": "a-*"}, ["a-0.parquet"]),
        (["0.parquet", "1.parquet"], {"location": "{1..1}.parquet"}, ["1.parquet"]),
        (["train/0.parquet", "validation/0.parquet"], {"split": "val"}, ["validation/0.parquet"]),
        (["my_train_set.parquet", "my-test.parquet"], {}, ["my_train_set.parquet"]),
        (["train.parquet", "test.parquet", "answers.parquet"], {}, ["train.parquet"]),
        (["a.parquet", "test.parquet"], {"split": "test"}, ["test.parquet"]),
        (CONFIGS, {"config": "fr"}, CONFIGS[2:]),
        (CONFIGS, {"config": "en", "split": "validation"}, CONFIGS[1:2]),
        (
            ["b/0.parquet", "a/0.parquet", "_temporary/0.parquet"],
            {},
            ["a/0.parquet", "b/0.parquet"],
        ),
    ],
)
def test_names_give_splits_and_configurations(names, options, expected, tmp_path):
    assert found(tmp_path, names, **options) == expected


def test_a_card_gives_splits_and_configurations(tmp_path):
    names = ["en/a.parquet", "en/b.parquet", "extra/x/c.parquet", "fr/test.parquet"]
    assert found(tmp_path, names, files={"README.md": CARD}) == names[1:3]
    assert found(tmp_path, names, split="hard") == names[:1]
    assert found(tmp_path, names, config="2024") == names[3:]


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (CONFIGS, {}, "no default one. Pass config= with one of: en, fr"),
        (["a.parquet", "test.parquet"], {}, "named by test.parquet, but not by a.parquet"),
        (["a.parquet", "b.parquet", "night_train.parquet"], {}, "not by a.parquet, b.parquet"),
        (CONFIGS, {"config": "de"}, "no configuration 'de'"),
        (SHARDS, {"split": "dev"}, "no split 'dev'. Pass split= for one of: hard, test, train"),
        (SHARDS, {"files": {"README.md": "---\nconfigs: [1\n---"}}, "README.md are malformed"),
        (SHARDS, {"files": {"README.md": CARD.replace("extra", "../x")}}, "files outside it"),
        (SHARDS, {"files": {"README.md": CARD}}, "has no file like 'en/b\\*'"),
        (SHARDS, {"files": {"dataset_dict.json": "{}"}}, "lists no splits"),
    ],
)
def test_a_doubt_about_the_files_is_refused(names, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        found(tmp_path, names, **options)


def test_a_folder_of_save_to_disk_gives_only_the_files_that_it_lists(tmp_path):
    state = json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]})
    write(tmp_path, {"dataset_dict.json": '{"splits": ["train", "test"]}'})
    for start, split in enumerate(("train", "test")):
        write(
            tmp_path / split, {"state.json": state, "dataset_info.json": "{}", "cache-1.arrow": ""}
        )
        table = image_table(2, 10 * start)
        write_arrow(tmp_path / split / "data-00000-of-00001.arrow", table, stream=True)
    for rows in (feedrate.Dataset(tmp_path, split="test"), feedrate.Dataset(tmp_path / "test")):
        assert [row["image"].getpixel((0, 0))[0] for row in rows] == [10, 11]


def test_a_pattern_that_joins_splits_says_so(tmp_path):
    write(tmp_path, {"train.parquet": "", "test.parquet": ""})
    (note,) = find_tables(*open_location(f"{tmp_path}/*.parquet")).notes
    assert "all splits: test, train" in note


def test_the_pictures_of_a_card_are_no_samples(tmp_path):
    write(tmp_path, {"README.md": "# Words", "logo.png": image(0), "train.jsonl": '{"a": 1}'})
    assert list(feedrate.Dataset(tmp_path)) == [{"a": 1}]


def test_folders_of_partitions_and_a_column_of_splits(tmp_path):
    write_parquet(tmp_path / "year=2024/a.parquet", {"split": ["train", "valid"]})
    write_parquet(tmp_path / "year=2025/a.parquet", {"split": ["valid"]})
    rows = feedrate.Dataset(tmp_path, columns="year", split="val")
    assert list(rows) == [{"year": 2024}, {"year": 2025}]


def levels(dataset):
    return [(picture.getpixel((0, 0))[0], target) for picture, target in dataset]


def test_images_files_and_packs_keep_the_tables_class_numbers(tmp_path):
    write_parquet(tmp_path / "repo/data/train-00000-of-00001.parquet", image_table(3))
    write(tmp_path / "repo", {"banner.png": image(9), "README.md": "# Pets"})
    packed = feedrate.pack(tmp_path / "repo", tmp_path / "pack", progress=False)
    for dataset in map(feedrate.ImageDataset, (tmp_path / "repo", packed)):
        assert (levels(dataset), dataset.classes) == ([(0, 0), (1, 1), (2, 0)], ["owl", "fox"])
    files = feedrate.FileDataset(tmp_path / "repo", bytes, where={"label": "fox"}, target="path")
    assert list(files) == [(image(1), "1.png")]


def test_a_test_split_has_no_labels_and_a_label_past_the_classes_is_refused(tmp_path):
    unlabelled = write_parquet(tmp_path / "a.parquet", media_table([image(0)], [-1]))
    assert levels(feedrate.ImageDataset(unlabelled)) == [(0, -1)]
    with pytest.raises(InputError, match=r"b.parquet, row 0: 'label' is 2, but there are only 2"):
        feedrate.ImageDataset(write_parquet(tmp_path / "b.parquet", media_table([image(0)], [2])))


def test_two_columns_of_images_are_a_choice_or_a_pair(tmp_path):
    cells = [pa.array([{"bytes": image(level), "path": None}], FILE) for level in (1, 2)]
    table = pa.table([*cells, ["a dog"]], ["image", "label", "Caption"])
    kind = {"_type": "Image"}
    path = write_parquet(tmp_path / "a.parquet", with_features(table, image=kind, label=kind))
    with pytest.raises(InputError, match="could each be the samples"):
        feedrate.ImageDataset(path)
    captioned = feedrate.ImageDataset(path, path_column="label", target="caption")
    assert levels(captioned) == [(2, "a dog")]
    assert feedrate.ImageDataset(path, masks="label")[0][1].unique().tolist() == [2]


def test_a_table_of_paths_is_a_manifest_and_a_stray_table_is_passed_over(tmp_path):
    write(tmp_path, {"cat/0.png": image(0), "dog/1.png": image(1)})
    table = {"file": ["dog/1.png", "gone.png"], "label": [5, 6]}
    write_parquet(tmp_path / "a.parquet", pa.table(table).slice(0, 1))
    assert levels(feedrate.ImageDataset(tmp_path / "a.parquet")) == [(1, 5)]
    assert levels(feedrate.ImageDataset(tmp_path)) == [(0, 0), (1, 1)]
    with pytest.raises(InputError, match=r"b.parquet, row 1: .*gone.png is missing"):
        feedrate.ImageDataset(write_parquet(tmp_path / "b.parquet", table))
    with pytest.raises(InputError, match=r"has no column of images.*feedrate.Dataset"):
        feedrate.ImageDataset(write_parquet(tmp_path / "c.parquet", {"x": [1]}))
    write(tmp_path / "many", images(9, "cat/") | {"train.parquet": "junk"})
    assert len(feedrate.ImageDataset(tmp_path / "many", classes=["cat"])) == 9
