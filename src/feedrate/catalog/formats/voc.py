"""Pascal VOC: an XML file of boxes for each image, in `Annotations/` or beside the images."""

import math
import posixpath
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from feedrate.catalog.boxes import object_columns, size_columns
from feedrate.catalog.catalog import BoxInfo, Catalog, Provenance
from feedrate.catalog.cells import text_column
from feedrate.catalog.columns import CodedColumn, Numbers
from feedrate.catalog.formats.base import Example, Format, SourceFiles, join
from feedrate.catalog.layouts import IMAGE_FOLDERS
from feedrate.catalog.names import IMAGES, choose_one_split, listed
from feedrate.catalog.request import TargetChoice
from feedrate.catalog.textfiles import read_small_files, read_text
from feedrate.catalog.texts import Texts
from feedrate.errors import InputError

_EDGES = ("xmin", "ymin", "xmax", "ymax")


class _VocObject(NamedTuple):
    name: str
    box: list[float]
    is_difficult: bool


def read(source: SourceFiles) -> Catalog | None:
    if source.key or not source.request.wanted.accepts(".jpg"):
        return None
    top = source.split_folder
    listing = source.listing(top)
    folders = listing.folder(*IMAGE_FOLDERS), listing.folder("annotations", "labels", "xmls")
    images, annotations = (join(top, name or "") if all(folders) else top for name in folders)
    inner = ""
    if all(folders) and not top and not source.listing(annotations).files:
        inner = source.split_under(annotations)
        images, annotations = join(images, inner), join(annotations, inner)
    documents = _by_stem(source, annotations, (".xml",))
    files = _by_stem(source, images, IMAGES.suffixes) if documents else {}
    # One stray XML file does not make a flat folder VOC's.
    if not files or (not all(folders) and 2 * len(files.keys() & documents) < len(files)):
        return None
    if source.request.masks and not listing.folder("imagesets"):
        return None
    stems, split = _stems(source, top)
    origin = Provenance(split=split or top or inner or None, folder=images)
    notes = [f"Using the split {origin.split}."] if origin.split else []
    if stems is None:
        stems = sorted(documents)
        if bare := [files[stem][0] for stem in files.keys() - documents]:
            notes.append(f"Passed over {listed(bare)}, for lack of an XML file.")
    keys = Texts.of(_only(files, stem, source, images) for stem in stems)
    if source.request.masks:
        return Catalog(source.storage, keys, origin=origin).with_notes(*notes)

    names = [_only(documents, stem, source, annotations) for stem in stems]
    sizes, owners, objects = list[list[float]](), list[int](), list[_VocObject]()
    for row, content in enumerate(read_small_files(source.storage, names)):
        root = _parsed(content, names[row])
        sizes.append([_number(root, f"size/{side}", names[row], 0) for side in ("width", "height")])
        found = list(_objects(root, names[row]))
        owners += [row] * len(found)
        objects += found
    fields: dict[str, CodedColumn | Numbers] = {
        "label": text_column(each.name for each in objects),
        "difficult": Numbers(np.array([each.is_difficult for each in objects], np.int64)),
    }
    columns, note = object_columns(len(keys), owners, [each.box for each in objects], fields)
    columns |= size_columns(sizes)
    choice = TargetChoice("label")
    catalog = Catalog(source.storage, keys, columns, choice, objects=BoxInfo(), origin=origin)
    return catalog.with_notes(*notes, note)


def _by_stem(source: SourceFiles, folder: str, suffixes: tuple[str, ...]) -> dict[str, list[str]]:
    keys: dict[str, list[str]] = {}
    for name in source.listing(folder).files:
        if name.lower().endswith(suffixes):
            keys.setdefault(posixpath.splitext(name)[0], []).append(join(folder, name))
    return keys


def _only(keys: dict[str, list[str]], stem: str, source: SourceFiles, folder: str) -> str:
    if len(found := keys.get(stem, [])) != 1:
        has = f"both {listed(found)}" if found else "no file"
        raise InputError(f"{source.storage.locate(folder)} has {has} for the sample {stem}.")
    return found[0]


def _stems(source: SourceFiles, top: str) -> tuple[list[str] | None, str | None]:
    """Return the samples of a split in `ImageSets/`, and its name, or None if there is no list."""
    if not (sets := source.listing(top).folder("imagesets")):
        return None, None
    tasks = ("segmentation", "main") if source.request.masks else ("main",)
    folder = join(top, sets, source.listing(join(top, sets)).folder(*tasks) or "")
    lists = _by_stem(source, folder, (".txt",))
    # `cat_train.txt` says which images of train show a cat.
    splits = [stem for stem in lists if stem.rpartition("_")[2] not in lists or "_" not in stem]
    if not splits:
        return None, None
    split = choose_one_split(splits, source.request.split, source.storage.locate(folder))
    lines = read_text(source.storage, lists[split][0]).content.splitlines()
    if not (stems := [line.strip() for line in lines if line.strip()]):
        raise InputError(f"{lists[split][0]} is empty.")
    return stems, split


def _parsed(content: bytes, key: str) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{key} is bad XML: {error}.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise InputError(f"{key} is no VOC annotation: it holds <{root.tag}>, not <annotation>.")
    return root


def _objects(root: ElementTree.Element, key: str) -> Iterator[_VocObject]:
    """Yield the objects. A person's <part> has a box too, but is not one."""
    for number, element in enumerate(root.findall("object"), start=1):
        place = f"{key}, object {number}"
        if not (name := element.findtext("name", "").strip()):
            raise InputError(f"{place} has no <name>.")
        box = [_number(element, f"bndbox/{edge}", place) for edge in _EDGES]
        yield _VocObject(
            name, box, element.findtext("difficult", "").strip().lower() in ("1", "true")
        )


def _number(
    element: ElementTree.Element, path: str, place: str, default: float = math.nan
) -> float:
    text = element.findtext(path, "").strip()
    try:
        return float(text) if text or math.isnan(default) else default
    except ValueError:
        raise InputError(f"{place}: {path} must be a number, not {text!r:.40}.") from None


_EXAMPLE = """<annotation><object>
    <name>cat</name>
    <bndbox><xmin>1</xmin><ymin>2</ymin><xmax>30</xmax><ymax>20</ymax></bndbox>
</object></annotation>"""
FORMAT = Format(
    "Pascal VOC",
    read,
    priority=400,
    example=Example(
        "",
        ("JPEGImages/a.png", "JPEGImages/b.png"),
        {"Annotations/a.xml": _EXAMPLE, "Annotations/b.xml": _EXAMPLE},
    ),
)
