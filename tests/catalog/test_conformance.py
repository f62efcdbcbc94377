"""Every format that is found in `catalog/formats/` keeps the protocol of `Format`."""

import sys

import pytest

import feedrate
from feedrate.catalog import formats, sources, stored
from feedrate.catalog.sources import FORMATS, open_catalog
from layouts import image, images, tar, write
from tables import image_table, write_parquet


def write_tar(root):
    return write(root, {"a.tar": tar(images(2) | {"0.cls": "0", "1.cls": "1"})})


def write_pack(root):
    return feedrate.pack(write_tar(root / "tar"), root / "pack", progress=False).path


def write_columnar(root):
    return write_parquet(root / "a.parquet", image_table(2))


BINARY_WRITERS = {"tar": write_tar, "pack": write_pack, "Parquet or Arrow": write_columnar}
"""For the formats whose `example` cannot be given as text."""


def write_example(format_, root):
    if (example := format_.example) is None:
        assert format_.name in BINARY_WRITERS, f"give the format {format_.name!r} an example"
        return BINARY_WRITERS[format_.name](root)
    write(root, {key: image(i) for i, key in enumerate(example.samples)} | dict(example.texts))
    return root / example.location


def check_conformance(format_, root):
    """Check that the format gets its own source, finds the bytes, and survives being stored."""
    catalog = open_catalog(location := write_example(format_, root))
    assert catalog.origin.format == format_.name
    reloaded, _ = stored.load(catalog.storage, b"".join(stored.dump(catalog, {})))
    is_stored = not catalog.spans or catalog.spans.has_offsets  # A table has its own index.
    for each in (catalog, reloaded) if is_stored else (catalog,):
        assert len(each) == 2
        assert list(each.read_many([1, 0])) == [image(1), image(0)]
        assert all(len(column) == 2 for column in each.columns.values())
    assert {name: list(column) for name, column in reloaded.columns.items()} == {
        name: list(column) for name, column in catalog.columns.items()
    }
    assert (reloaded.choice, reloaded.objects) == (catalog.choice, catalog.objects)
    assert [picture.getpixel((0, 0))[0] for picture, _ in feedrate.ImageDataset(location)] == [0, 1]


@pytest.mark.parametrize("format_", FORMATS, ids=lambda each: each.name)
def test_a_format_keeps_the_protocol(format_, tmp_path):
    check_conformance(format_, tmp_path)


def test_the_formats_that_accept_anything_come_last():
    assert [each.name for each in FORMATS[-2:]] == ["manifest", "folders"]
    assert len({each.name for each in FORMATS}) == len(FORMATS)


TOY_FORMAT = """
from feedrate.catalog.catalog import Catalog
from feedrate.catalog.formats.base import Example, Format
from feedrate.catalog.textfiles import read_text
from feedrate.catalog.texts import Texts

def read(source):
    if source.key.endswith(".toy"):
        keys = read_text(source.storage, source.key).content.split("+")
        return Catalog(source.storage, Texts.of(keys))

example = Example("a.toy", ("b.png", "a.png"), {"a.toy": "b.png+a.png"})
FORMAT = Format("toy", read, priority=700, example=example)
"""


def test_a_new_format_takes_one_file(tmp_path, monkeypatch):
    write(tmp_path, {"formats/toy.py": TOY_FORMAT})
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path / "formats")])
    monkeypatch.setattr(sources, "FORMATS", formats.discover())
    toy = sys.modules.pop(f"{formats.__name__}.toy").FORMAT
    del formats.toy
    check_conformance(toy, tmp_path / "data")
