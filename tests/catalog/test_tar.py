import json
import os
import tarfile

import pytest

import feedrate
from feedrate.errors import InputError
from layouts import image, tar, write


def samples(source, **options):
    """Each one's name in its archive, and its target."""
    dataset = feedrate.ImageDataset(source, **options)
    return [(path.partition(".tar/")[2], target) for path, target in dataset.samples]


def shard(*numbers):
    members = {}
    for n in numbers:
        described = json.dumps({"score": n / 2, "tags": ["a"]})
        members |= {f"./{n}.png": image(n), f"./{n}.cls": f"{2 * n}\n", f"./{n}.json": described}
        members |= {f"./{n}.txt": f"picture {n}"}
    return tar(members)


def test_shards_are_read_in_place(tmp_path):
    write(tmp_path, {"part-00.tar": shard(0, 1), "part-01.tar": shard(2, 3)})
    for source in (tmp_path, tmp_path / "part-{00..01}.tar"):
        dataset = feedrate.ImageDataset(source)
        assert (dataset.targets, dataset[3][0].getpixel((0, 0))) == ([0, 2, 4, 6], (3, 3, 3))
    assert samples(tmp_path, where=lambda sample: sample["score"] > 1) == [("3.png", 6)]
    assert samples(tmp_path, target="txt")[1] == ("1.png", "picture 1")
    assert samples(tmp_path, target="json")[1] == ("1.png", {"score": 0.5, "tags": ["a"]})
    with pytest.raises(InputError, match=r"no shard .*part-02.tar"):
        feedrate.ImageDataset(tmp_path / "part-{00..02}.tar")


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"7.png": "", "7.label.cls": "3"}, [("7.png", 3)]),
        ({"7.rgb.png": "", "7.json": '{"class_id": 5.0}'}, [("7.rgb.png", 5)]),
        ({"7.png": "", "7.cls": "-1", "7.json": '{"label": "cat"}'}, [("7.png", -1)]),
        ({"a/7.png": "", "a/7.txt": "x", "b/8.png": ""}, [("a/7.png", 0), ("b/8.png", 1)]),
        ({"cat.1.png": "", "cat.2.png": "", "cat.txt": ""}, [("cat.1.png", -1), ("cat.2.png", -1)]),
        (
            {"cat.1.png": "", "cat.1.cls": "4", "cat.2.png": "", "cat.2.cls": "5"},
            [("cat.1.png", 4), ("cat.2.png", 5)],
        ),
        ({"b/1.png": ["../a/1.png"], "a/1.png": ""}, [("b/1.png", 1), ("a/1.png", 0)]),
        ({"x/a/1.png": "", "x/b": None, "x/c/1.png": ""}, [("x/a/1.png", 0), ("x/c/1.png", 2)]),
        ({"x/a": None, "x/b": None, "x/b/1.png": ""}, [("x/b/1.png", 1)]),
        (
            {"b.tar": tar({"1.png": ""}), "a.tar": tar({"2.png": ""})},
            [("b/1.png", 1), ("a/2.png", 0)],
        ),
    ],
)
def test_members_become_samples(tmp_path, members, expected):
    assert samples(write(tmp_path, {"s.tar": tar(members)})) == expected


def test_links_and_inner_archives_give_the_right_bytes(tmp_path):
    inner = tar({"1.png": image(1), "2.png": ["1.png"], "3.png": image(3)})
    source = write(tmp_path, {"s.tar": tar({"README": "x" * 700, "a.tar": inner})})
    assert [file for file, _ in feedrate.FileDataset(source, bytes, extensions="png")] == [
        *map(image, (1, 1, 3))
    ]


def test_a_wids_index_names_the_shards(tmp_path):
    def index(*entries, **more):
        listed = {"wids_version": 1, "shardlist": list(entries), **more}
        return write(tmp_path, {"index.json": json.dumps(listed)})

    write(tmp_path, {"a/0.tar": shard(0), "1.tar": shard(1), "2.tar": shard(2)})
    first = {"url": "a/0.tar", "nsamples": 1, "filesize": len(shard(0))}
    assert samples(index({"url": f"{tmp_path}/2.tar"}, first)) == [("2.png", 4), ("0.png", 0)]
    for entry, more, message in [
        (first | {"filesize": 7}, {}, r"0\.tar has 10,240 bytes, but .*index\.json says 7"),
        ({"url": "3.tar"}, {}, r"no shard .*3\.tar"),
        ({"url": "gs://other/0.tar"}, {}, "lists gs://other/0.tar, which is not under"),
        ({"url": 5}, {}, "is no wids index"),
        (first, {"datasets": [{"source_url": "x.json"}]}, "includes other indexes"),
    ]:
        with pytest.raises(InputError, match=message):
            samples(index(entry, **more))


def test_no_member_is_dropped_without_a_note(tmp_path, caplog):
    members = {"1.png": "", "1.npy": "", "2.cls": "1", "3.png": ["gone.png"], "._1.png": ""}
    assert samples(write(tmp_path, {"s.tar": tar(members)})) == [("1.png", -1)]
    assert "Passed over ._1.png, 1.npy, 2.cls, 3.png (a link to nothing" in caplog.text


@pytest.mark.parametrize(
    "fields", [("png", "seg.png"), ("rgb.jpg", "depth.png"), ("0.png", "1.png")]
)
def test_several_images_to_a_key_need_the_field_named(tmp_path, fields):
    source = write(tmp_path, {"s.tar": tar({f"7.{each}": "" for each in fields} | {"7.cls": "3"})})
    with pytest.raises(InputError, match=r"the key 7 has the fields .* path_column="):
        samples(source)
    assert samples(source, path_column=fields[1]) == [(f"7.{fields[1]}", 3)]
    assert samples(source, path_column="*") == [(f"7.{each}", 3) for each in fields]


def test_one_archive_a_class(tmp_path):
    for folder, names in {"words": ("train", "bus"), "ids": ("n01443537", "n01440764")}.items():
        write(tmp_path / folder, {f"{name}.tar": tar({f"{name}_1.png": ""}) for name in names})
        dataset = feedrate.ImageDataset(tmp_path / folder)
        assert (dataset.classes, dataset.targets) == (sorted(names), [0, 1])
    write(tmp_path / "parts", {f"{n}.tar": tar({f"{n}/1.png": ""}) for n in ("00", "01")})
    assert [y for _, y in samples(tmp_path / "parts")] == [-1, -1]
    assert [y for _, y in samples(tmp_path / "parts", label="shard")] == [0, 1]


def test_the_splits_in_an_archive_are_no_classes(tmp_path):
    names = [f"flowers/{split}/{name}/0.png" for split in ("train", "val") for name in "ab"]
    source = write(tmp_path, {"s.tar": tar(dict.fromkeys(names, ""))})
    assert samples(source) == [(names[0], 0), (names[1], 1)]
    assert samples(source, split="val") == [(names[2], 0), (names[3], 1)]


def test_the_splits_in_a_folder_of_shards_are_kept_apart(tmp_path):
    write(tmp_path, {"in1k-train-00.tar": shard(0), "in1k-validation-00.tar": shard(1)})
    assert samples(tmp_path) == [("0.png", 0)]
    assert samples(tmp_path, split="val") == [("1.png", 2)]
    (tmp_path / "in1k-train-00.tar").rename(tmp_path / "in1k-00.tar")
    with pytest.raises(InputError, match=r"only in1k-validation-00.tar name a split. Pass split="):
        samples(tmp_path)


@pytest.mark.parametrize("other", ["masks/0.png", "Annotations/0.xml"])
def test_images_and_annotations_in_an_archive_are_no_classes(tmp_path, other):
    with pytest.raises(InputError, match=r"images and their annotations\. Unpack"):
        samples(write(tmp_path, {"s.tar": tar({"x/images/0.png": "", f"x/{other}": ""})}))


def test_the_caller_chooses_between_archives_and_their_folders(tmp_path):
    inner = tar({"indoor/0.png": "", "outdoor/0.png": ""})
    write(tmp_path, {"cat.tar": inner, "dog.tar": inner})
    with pytest.raises(InputError, match='label="shard" or label="folder"'):
        samples(tmp_path)
    assert feedrate.ImageDataset(tmp_path, label="shard").targets == [0, 0, 1, 1]
    assert feedrate.ImageDataset(tmp_path, label="folder").targets == [0, 1, 0, 1]


def test_fields_keep_their_meaning_as_targets(tmp_path):
    members = {"7.png": "", "7.cls": "3", "7.txt": "4", "7.json": '{"path": "elsewhere"}'}
    source = write(tmp_path, {"s.tar": tar(members)})
    assert samples(source, target=["cls", "txt", "path"]) == [
        ("7.png", {"cls": 3, "txt": "4", "path": "7.png"})
    ]


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_shard_that_changes_is_an_error(tmp_path, in_place, cached):
    source = write(tmp_path, {"s.tar": shard(0, 1)})
    dataset = feedrate.ImageDataset(source, cache_size="1MB" if cached else None)
    before = source.stat()
    while source.stat().st_ctime_ns == before.st_ctime_ns:
        write(tmp_path, {"s.tar" if in_place else "new": shard(1, 0)}).replace(source)
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(OSError, match=r"sample 0 .* has changed since the dataset was opened"):
        dataset[0]


def test_a_cut_or_damaged_shard_is_refused(tmp_path):
    source = write(tmp_path, {"part-00.tar": (whole := shard(0, 1))})
    with tarfile.open(source) as archive:
        members = archive.getmembers()
    for at in [each.offset + more for each in members for more in (0, 100)]:
        for spoilt in (whole[:at], whole[: at + 1] + b"\x07" + whole[at + 2 :]):
            source.write_bytes(spoilt)
            with pytest.raises(InputError, match=r"part-00\.tar"):
                feedrate.ImageDataset(source)
