"""YOLO's layout: `images/`, a text file for each in `labels/`, and the names in `data.yaml`."""

import posixpath
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from feedrate.catalog.boxes import object_columns
from feedrate.catalog.catalog import BoxInfo, Catalog, Provenance
from feedrate.catalog.columns import CodedColumn
from feedrate.catalog.formats.base import Example, Format, SourceFiles, join
from feedrate.catalog.formats.folders import samples_under
from feedrate.catalog.labels import MAX_CLASSES, whole_number, whole_numbers
from feedrate.catalog.names import IMAGES, choose_one_split, listed, split_in, tidy
from feedrate.catalog.paths import find_files
from feedrate.catalog.request import TargetChoice
from feedrate.catalog.textfiles import decode, read_small_files, read_text
from feedrate.catalog.texts import Texts
from feedrate.errors import InputError
from feedrate.units import format_count

MAX_YAML_BYTES = 10_000_000

_YAML = (".yaml", ".yml")
_NAME_LISTS = ("classes.txt", "obj.names")
_MAX_OVERHANG = 0.1  # Of a side. Exporters leave boxes that reach a little past the edge.


class _YoloConfig(NamedTuple):
    key: str
    names: list[str] | None
    splits: dict[str, Any]
    root: str
    has_keypoints: bool


def read(source: SourceFiles) -> Catalog | None:
    if source.request.masks or not source.request.wanted.accepts(".jpg"):
        return None
    if (config := _find_config(source)) is None:
        return None
    keys, split, notes = _images(source, config)
    files = [_label_file(key) for key in keys]
    source.storage.prefetch_sizes(files)
    present = [row for row, file in enumerate(files) if source.storage.size(file) is not None]
    if not present and split_in(split or "") != "test":
        raise InputError(
            f"none of the images has a label file, such as {source.storage.locate(files[0])}."
        )
    owners, labels, corners = list[int](), list[int](), list[list[float]]()
    contents = read_small_files(source.storage, [files[row] for row in present])
    for row, content in zip(present, contents, strict=True):
        for label, box in _boxes(decode(content, files[row]).content, files[row], config):
            owners.append(row)
            labels.append(label)
            corners.append(box)
    names = tuple(config.names or map(str, range(max(labels, default=0) + 1)))
    columns, note = object_columns(
        len(keys), owners, corners, {"label": CodedColumn.of_names(labels, names)}
    )
    bare = len(keys) - len(present)
    is_listed = any(str(each).endswith(".txt") for each in config.splits.values())
    orphans = [] if is_listed else _orphans(source, [files[row] for row in present])
    return Catalog(
        source.storage,
        Texts.of(keys),
        columns,
        TargetChoice("label", classes=names),
        # YOLO's trainers read images through OpenCV, which turns them upright.
        objects=BoxInfo(is_relative=True, is_upright=True, category_ids=tuple(range(len(names)))),
        origin=Provenance(name=config.key, split=split),
    ).with_notes(
        f"Using the split {split}." if split else "",
        *notes,
        note,
        f"Passed over {listed(orphans)}, for lack of an image." if orphans else "",
        f"{format_count(bare, 'image')} without a label file will have no boxes." if bare else "",
    )


def _find_config(source: SourceFiles) -> _YoloConfig | None:
    """Return the dataset's configuration, or None if the source is not YOLO's."""
    if source.key:
        return _from_yaml(source, source.key) if source.key.lower().endswith(_YAML) else None
    top = source.listing()
    files = sorted(name for name in top.files if name.lower().endswith(_YAML))
    if name := top.file("data.yaml", "data.yml", "dataset.yaml"):
        files = [name]
    found = [each for key in files if (each := _from_yaml(source, key, may_be_other=True))]
    if found[1:]:
        raise InputError(f"there are {listed(each.key for each in found)}. Give the one to use.")
    if found:
        return found[0]
    split = source.split_folder
    inner = source.listing(split)
    labels = inner.folder("labels") if inner.folder("images") else None
    places = ["", split, *([join(split, labels)] if labels else [])]
    lists = [join(at, name) for at in places if (name := source.listing(at).file(*_NAME_LISTS))]
    if labels:
        is_yolo = any(key.endswith(".txt") for key in source.storage.walk(join(split, labels)))
    else:  # Darknet and LabelImg keep each label file beside its image.
        twins = {_label_file(name) for name in inner.files if IMAGES.names(name)}
        is_yolo = bool(lists) and not twins.isdisjoint(inner.files)
    if not is_yolo:
        return None
    lines = read_text(source.storage, lists[0]).content.strip().splitlines() if lists else []
    return _YoloConfig("".join(lists[:1]), [*map(tidy, lines)] or None, {}, "", False)


def _from_yaml(source: SourceFiles, key: str, *, may_be_other: bool = False) -> _YoloConfig | None:
    text = read_text(source.storage, key, MAX_YAML_BYTES).content
    try:
        # All values stay text, since YAML would make False of a class called "no".
        document = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        if may_be_other and "names" not in text:
            return None
        raise InputError(f"{key} is bad YAML: {' '.join(str(error).split())[:200]}.") from None
    fields = {k.strip().lower(): v for k, v in document.items()} if type(document) is dict else {}
    if not fields.keys() & {"names", "nc"}:
        if may_be_other:
            return None
        raise InputError(f"{key} has no `names`, so it does not describe a YOLO dataset.")
    splits = {name: value for name, value in fields.items() if split_in(name) and value}
    root = fields.get("path", "")
    root = root if isinstance(root, str) else ""
    return _YoloConfig(key, _names(fields, key), splits, root, "kpt_shape" in fields)


def _names(fields: dict[str, Any], key: str) -> list[str]:
    names, count = fields.get("names"), whole_number(str(fields.get("nc")).strip())
    if isinstance(names, dict):
        by_number = dict(zip(whole_numbers(names) or (), names.values(), strict=False))
        names = [by_number.get(number) for number in range(len(names))]
    elif names is None and count and count < MAX_CLASSES:
        names = list(map(str, range(count)))
    if not (isinstance(names, list) and names and all(type(each) is str for each in names)):
        raise InputError(f"in {key}, `names` must be a list, or must number the names from 0.")
    if count not in (None, len(names)):
        raise InputError(f"{key} has {format_count(len(names), 'name')}, but `nc` is {count}.")
    return list(map(tidy, names))


def _images(source: SourceFiles, config: _YoloConfig) -> tuple[list[str], str | None, list[str]]:
    """Return the keys in order, their split, and a note on the files that are not images."""
    if config.splits:
        split = choose_one_split(list(config.splits), source.request.split, config.key)
        entries = config.splits[split]
        places = [
            _place(source, config, e) for e in (entries if type(entries) is list else [entries])
        ]
    else:
        split = source.split_folder
        images = source.listing(split).folder("images") or ""
        inner = "" if split or not images else source.split_under(images)
        places, split = [join(split, images, inner)], split or inner
    keys, others = list[str](), list[str]()
    for place in places:
        if source.storage.size(place) is None:
            keys += sorted(filter(IMAGES.names, samples_under(source, place, others)))
        else:
            keys += _listed_images(source, place)
    if not keys:
        raise InputError(f"there is no image under {source.storage.locate(places[0])}.")
    others = [key for key in others if not key.endswith((".txt", ".names", *_YAML))]
    return keys, split or None, [f"Passed over {listed(others)}."] if others else []


def _place(source: SourceFiles, config: _YoloConfig, entry: object) -> str:
    """Find a split's folder of images, or the file that lists them.

    The YAML's `path` is often that of another machine, and Roboflow writes a `../` too many.
    """
    if not isinstance(entry, str):
        raise InputError(f"in {config.key}, a split must be a path or a list of paths.")
    entry, root = (each.strip().replace("\\", "/") for each in (entry, config.root))
    parts = entry.split("/")
    near = ["/".join(parts[-2:]), parts[-1]] if entry.startswith("/") or ":" in parts[0] else []
    candidates = [posixpath.join(root, entry), entry.removeprefix("../"), entry, *near]
    if entry.startswith("../") and not root:
        del candidates[0]
    for candidate in (posixpath.normpath(each) for each in candidates):
        place = "" if candidate == "." else candidate
        if source.storage.size(place) is not None or source.has_folder(place):
            return place
    raise InputError(f"{config.key} names {entry}, but there is no {source.storage.locate(entry)}.")


def _listed_images(source: SourceFiles, key: str) -> Texts:
    lines = read_text(source.storage, key).content.splitlines()
    numbers = [number for number, line in enumerate(lines, start=1) if line.strip()]
    if not numbers:
        raise InputError(f"{key} is empty.")
    paths, folders = Texts.of(filter(str.strip, lines)), [posixpath.dirname(key), "", ".."]
    return find_files(
        source.storage, paths, folders, IMAGES, lambda row: f"{key}, line {numbers[row]}"
    ).keys


def _orphans(source: SourceFiles, used: list[str]) -> list[str]:
    """Return the label files that have no image, in the `labels` folders that are in use."""
    folders = {posixpath.dirname(key) for key in used if "/labels/" in f"/{key}"}
    names = (join(folder, name) for folder in folders for name in source.listing(folder).files)
    return [
        key
        for key in set(names).difference(used)
        if key.endswith(".txt") and not key.endswith(_NAME_LISTS)
    ]


def _label_file(key: str) -> str:
    """Return an image's label file: the last folder called `images` becomes `labels`."""
    above, found, below = f"/{posixpath.splitext(key)[0]}.txt".rpartition("/images/")
    return (f"{above}/labels/{below}" if found else below)[1:]


def _boxes(text: str, key: str, config: _YoloConfig) -> Iterator[tuple[int, list[float]]]:
    """Parse a label file. A line is a class with a centred box, or with a polygon."""
    count = len(config.names) if config.names else MAX_CLASSES
    for line, words in enumerate(map(str.split, text.splitlines()), start=1):
        if not words or words[0].startswith("#"):
            continue
        try:
            label, *values = map(float, words[:5] if config.has_keypoints else words)
        except ValueError:
            values = []
        if len(values) < 4 or len(values) % 2:
            raise InputError(
                f"{key}, line {line}: expected a class and four numbers, as in "
                f"`0 0.5 0.5 0.2 0.1`, not {' '.join(words)!r:.80}."
            )
        if not (label.is_integer() and 0 <= label < count):
            raise InputError(
                f"{key}, line {line}: there is no class {words[0]}. The last is {count - 1}."
            )
        if not all(-_MAX_OVERHANG <= value <= 1 + _MAX_OVERHANG for value in values):
            raise InputError(
                f"{key}, line {line}: the numbers must be shares of the image's sides, from 0 to 1."
            )
        xs, ys = values[::2], values[1::2]
        if len(values) == 4:
            xs, ys = ([centre - side / 2, centre + side / 2] for centre, side in (xs, ys))
        yield int(label), [min(xs), min(ys), max(xs), max(ys)]


FORMAT = Format(
    "YOLO",
    read,
    priority=300,
    example=Example(
        "data.yaml",
        ("images/a.png", "images/b.png"),
        {"data.yaml": "names: [cat]\ntrain: images", "labels/a.txt": "0 0.5 0.5 0.2 0.1"},
    ),
)
