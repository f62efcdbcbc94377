import contextlib
import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedrate.catalog import text
from feedrate.catalog.labels import number_labels
from feedrate.catalog.sources import open_catalog
from feedrate.errors import InputError
from support import write_image

SAMPLES = [("pics/a.jpg", "cat"), ("pics/é b.jpg", "dög"), ("pics/c.jpg", "cat")]
CLEAN = "path,label\n" + "".join(f"{path},{label}\n" for path, label in SAMPLES)
JSON_LINES = "".join(f'{{"path": "{path}", "label": "{label}"}}\n' for path, label in SAMPLES)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for path, _ in SAMPLES:
        write_image(root / path)

    def read(content, name="list.csv"):
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        catalog = open_catalog(root / name)
        labels = [catalog.classes[t] if catalog.classes else None for t in catalog.targets]
        return list(zip(catalog.keys, labels, strict=True))

    return read


SAVED_AS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "bars": CLEAN.replace(",", " | "),
    "spaces": CLEAN.replace(",", " "),
    "excel hint": "sep=;\r\n" + CLEAN.replace(",", ";"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "mac roman": CLEAN.encode("mac_roman"),
    "accents apart": CLEAN.replace("é", "e\u0301").replace("ö", "o\u0308"),
    "header case": CLEAN.replace("path,label", " File Name , CLASS "),
    "header in german": CLEAN.replace("path,label", "Datei,Klasse"),
    "no header": CLEAN.removeprefix("path,label\n"),
    "title": "My photos, 2024\n\n" + CLEAN,
    "title that names an image": "Made from cover.jpg,\n" + CLEAN,
    "comments": "# see a.jpg\n" + CLEAN + "# end\n",
    "blank rows": CLEAN.replace("\n", "\n\n,\n"),
    "empty columns": "," + CLEAN.replace("\n", ",,\n,").removesuffix(","),
    "total": CLEAN + "Total,3\n",
    "joined files": CLEAN.replace("pics/c", "path,label\npics/c"),
    "backslashes": CLEAN.replace("pics/", ".\\pics\\"),
    "another machine": CLEAN.replace("pics/", "C:\\Users\\me\\data\\pics\\"),
    "path case": CLEAN.replace("pics/a.jpg", "Pics/A.JPG"),
    "label case": CLEAN.replace("c.jpg,cat", "c.jpg,CAT."),
    "padded with nul": CLEAN.replace("dög", "dög\0\0"),
    "pandas index": ",label,path\n" + "".join(f"{i},{y},{x}\n" for i, (x, y) in enumerate(SAMPLES)),
    "r row names": CLEAN.replace("\npics", '\n"7",pics'),
    "json lines": JSON_LINES,
    "json key case": JSON_LINES.replace("path", "Path", 1),
    "json array": "[" + JSON_LINES.strip().replace("\n", ",\n") + "]",
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_manifest_as_people_save_it_reads_like_a_clean_one(read, form):
    assert read(SAVED_AS[form]) == SAMPLES


def test_a_list_of_paths_has_no_labels(read):
    assert read("pics/a.jpg\npics/é b.jpg\n") == [("pics/a.jpg", None), ("pics/é b.jpg", None)]


def test_letter_case_parts_classes_only_where_it_seems_meant():
    labels = ["a", "A", "Cardigan", "cardigan", "cat", "cat", "Cat"]
    numbered = number_labels(labels, [f"{folder}/x.jpg" for folder in "1123444"])
    assert numbered.classes == ("A", "Cardigan", "a", "cardigan", "cat")
    assert "Read the label 'Cat' as 'cat'." in numbered.notes


def test_numbers_are_one_label_however_they_are_written(read):
    assert [y for _, y in read("pics/a.jpg,10\npics/a.jpg,2.0\npics/a.jpg,2E+00")] == [
        "10",
        "2",
        "2",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("path,label\n", "a header but no samples"),
        ("name,age\nAda,36\n", "lists no image files"),
        ("path,class,category\npics/a.jpg,x,y\n", "'class' and 'category' could each be the label"),
        ("left,right\npics/a.jpg,pics/c.jpg\n", "'left' and 'right' could each be the path"),
        ("pics/a.jpg,cat,1\n", "no header, and columns 2 and 3 could each be the label"),
        (CLEAN.replace("dög", ""), "line 3: the label is empty"),
        ("pics/a.jpg,1\npics/c.jpg,#N/A", "line 2: the label is #N/A"),
        (CLEAN.replace("pics/a.jpg", ""), "line 2: the path is empty"),
        (CLEAN.replace("dög", "dog, big"), "line 3: there are 3 values under 2 columns"),
        (CLEAN.replace("dög", '"dog'), "line 3: a quotation mark is never closed"),
        (CLEAN.replace("c.jpg", "x.jpg"), r"line 4: .*x\.jpg is missing"),
        (JSON_LINES + '{"path": ', "line 4, column 10: bad JSON"),
        ('{"path": ' + "[" * 100_000, "nests too deeply"),
        (b"PK\x03\x04...", "save the sheet as CSV"),
        (bytes(range(256)) * 4 + b"\0\0", "not a text file"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_manifest_that_is_wrong_or_ambiguous_names_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_file_past_the_size_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="the limit is 10 B"):
        read(CLEAN)


@given(
    labels=st.lists(st.from_regex(r"[a-zé][a-z,;|\"'<é]{0,8}", fullmatch=True), min_size=1),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_whatever_a_csv_writer_saves_comes_back(read, labels, separator, quoting, encoding):
    rows, saved = [("pics/a.jpg", label) for label in labels], io.StringIO()
    csv.writer(saved, delimiter=separator, quoting=quoting).writerows([("path", "label"), *rows])
    assert read(saved.getvalue().encode(encoding)) == rows


@given(st.lists(st.sampled_from([*',;"\n\\/{}[]:# \0', "pics/a.jpg", "path", "label", ".jpg"])))
def test_any_text_is_read_or_refused_but_never_crashes(read, pieces):
    with contextlib.suppress(InputError):
        assert {key for key, _ in read("".join(pieces))} == {"pics/a.jpg"}


def test_captions_may_span_lines_and_an_open_one_is_still_found(read):
    rows = "path,label,caption\n" + 'pics/a.jpg,cat,"two\nlines"\npics/c.jpg,dog,one\n' * 3
    assert read(rows) == [("pics/a.jpg", "cat"), ("pics/c.jpg", "dog")] * 3
    with pytest.raises(InputError, match="line 11: a quotation mark is never closed"):
        read(rows + 'pics/a.jpg,cat,"open\npics/c.jpg,dog,one\n')
