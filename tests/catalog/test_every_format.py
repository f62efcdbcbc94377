"""One random dataset, written in every format, gives the same samples and targets from all."""

import json
import pickle
import random

import pytest

import feedrate
import layouts
from layouts import HEIGHT, WIDTH, images, json_lines, table, tar, write

WORDS = ["cat", "Dog", "émeu", "sea lion", "no", "1.1", "1.10", "a,b", "it's", "日本", "R&D"]


def with_columns(root, rows):
    """The formats that can hold any column."""
    files, named = images(len(rows)), [{"file_name": f"{i}.png"} | r for i, r in enumerate(rows)]
    shards = [{}, {}]
    for i, row in enumerate(rows):
        shards[2 * i // len(rows)] |= {f"{i}.png": files[f"{i}.png"], f"{i}.json": json.dumps(row)}
    sources = {
        "csv": write(root / "csv", {"m.csv": table(named)} | files),
        "utf-16": write(root / "tsv", {"m.txt": table(named, "\t").encode("utf-16")} | files),
        "json lines": write(root / "jsonl", {"m.jsonl": json_lines(named)} | files),
        "json": write(root / "json", {"m.json": json.dumps(named, indent=1)} | files),
        "hugging face": write(root / "hf/train", {"metadata.jsonl": json_lines(named)} | files),
        "shards": write(root / "wds", {f"{n}.tar": tar(each) for n, each in enumerate(shards)}),
    }
    return sources | {"hugging face": root / "hf", "shards": root / "wds"}


def with_labels(root, labels):
    """Those that hold only a class."""
    files = {f"{label}/{i}.png": layouts.image(i) for i, label in enumerate(labels)}
    write(root / "folders", files)
    described = images(len(labels)) | {f"{i}.cls": str(label) for i, label in enumerate(labels)}
    return {
        "folders": root / "folders",
        "archive": write(root, {"a.tar": tar({f"set/train/{k}": v for k, v in files.items()})}),
        "cls": write(root, {"cls.tar": tar(described)}),
    }


def contents(source, **options):
    """The targets by sample, which each image spells. A format may have its own order."""
    dataset = pickle.loads(pickle.dumps(feedrate.ImageDataset(source, **options)))
    return dataset.classes, {image.getpixel((0, 0))[0]: plain(target) for image, target in dataset}


def plain(target):
    if isinstance(target, dict) and "boxes" in target:
        return {name: target[name].tolist() for name in ("boxes", "labels", "area", "iscrowd")}
    return target.tolist() if hasattr(target, "tolist") else target


def packed(sources, root, random, **options):
    source = random.choice(list(sources.values()))
    return sources | {"pack": feedrate.pack(source, root / "pack", progress=False, **options)}


@pytest.mark.parametrize("seed", range(8))
def test_classes(seed, tmp_path):
    rng = random.Random(seed)
    names = rng.sample(WORDS if seed % 2 else range(-1, 12), rng.randint(2, 5))
    labels = names + rng.choices(names, k=5)
    classes = sorted(names) if seed % 2 else [str(n) for n in range(max(names) + 1)]
    expected = dict(enumerate(map(classes.index, labels) if seed % 2 else labels))
    sources = with_columns(tmp_path, [{"label": label} for label in labels])
    for name, source in packed(sources | with_labels(tmp_path, labels), tmp_path, rng).items():
        assert contents(source) == (classes, expected), name


@pytest.mark.parametrize("seed", range(4))
def test_values(seed, tmp_path):
    rng = random.Random(seed)
    rows = [
        {
            "age": rng.randrange(800) / 8,
            "count": rng.randrange(-5, 10**12),
            "is_valid": rng.random() < 0.5,
            "caption": " ".join(rng.sample([*WORDS, '"', ";", "x\ny"], 3)),
            "tags": rng.sample(WORDS, rng.randrange(3)),
        }
        for _ in range(6)
    ]
    tags = sorted({tag for row in rows for tag in row["tags"]})
    wanted = [({"target": name}, [row[name] for row in rows]) for name in rows[0]]
    wanted += [
        ({"target": ["age", "is_valid"]}, [[row["age"], row["is_valid"]] for row in rows]),
        ({"target": list(rows[0])}, rows),
        ({"label": "tags"}, [[tag in row["tags"] for tag in tags] for row in rows]),
    ]
    for name, source in packed(with_columns(tmp_path, rows), tmp_path, rng, target="age").items():
        for options, expected in wanted:
            found = contents(source, **options)[1]
            assert found == dict(enumerate(expected)), (name, options)
            assert "label" in options or type(found[0]) is type(expected[0])


@pytest.mark.parametrize("seed", range(5))
def test_boxes(seed, tmp_path):
    rng = random.Random(seed)
    names = sorted(rng.sample(WORDS, 3))

    def box():
        (left, right), (top, low) = (sorted(rng.sample(range(n + 1), 2)) for n in (WIDTH, HEIGHT))
        return [left, top, right, low]

    objects = [[(name, box()) for name in rng.sample(names, count)] for count in (1, 3, 0, 2)]
    expected = {
        i: {
            "boxes": [box for _, box in boxes],
            "labels": [names.index(name) + 1 for name, _ in boxes],
            "area": [(right - x) * (low - y) for _, (x, y, right, low) in boxes],
            "iscrowd": [0] * len(boxes),
        }
        for i, boxes in enumerate(objects)
    }
    writers = (layouts.write_coco, layouts.write_yolo, layouts.write_voc, layouts.write_box_table)
    sources = {each.__name__: each(tmp_path / each.__name__, objects, names) for each in writers}
    for name, source in packed(sources, tmp_path, rng).items():
        assert contents(source) == (["__background__", *names], expected), name
