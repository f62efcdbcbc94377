import contextlib
import csv
import io
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedrate
from feedrate.catalog import textfiles
from feedrate.errors import InputError
from layouts import write
from support import write_image

SAMPLES = [("pics/a.jpg", "cat"), ("pics/é b.jpg", "dög"), ("pics/c.jpg", "cat")]
CLEAN = "path,label\n" + "".join(f"{path},{label}\n" for path, label in SAMPLES)
JSON_LINES = "".join(f'{{"path": "{path}", "label": "{label}"}}\n' for path, label in SAMPLES)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for path, _ in SAMPLES:
        write_image(root / path)

    def read(content, name="list.csv", **options):
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        dataset = feedrate.ImageDataset(root / name, **options)
        names = [*dataset.classes, None]
        return [(os.path.relpath(path, root), names[target]) for path, target in dataset.samples]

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
    "accents apart": CLEAN.replace("é", "e\u0301").replace("ö", "o\u0308"),
    "header case": CLEAN.replace("path,label", " File Name , CLASS "),
    "another name for the paths": CLEAN.replace("path,label", "Datei,label"),
    "spaces after quotes": CLEAN.replace("pics/a.jpg,", '"pics/a.jpg" , '),
    "no extensions": CLEAN.replace(".jpg", "").replace("path", "id"),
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
    "spaces around a label": CLEAN.replace("c.jpg,cat", 'c.jpg," cat\u00a0"'),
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


def test_no_row_is_dropped_without_a_note(read, caplog):
    assert read("Pets\n" + CLEAN + "# by Ada\nTotal,3\n") == SAMPLES
    assert "Passed over a title, comment or total in lines 1, 6, 7." in caplog.text


def test_a_file_in_several_rows_gets_a_note(read, caplog):
    assert len(read(CLEAN + "pics/a.jpg,pet")) == 4
    assert "Each row is a sample, and pics/a.jpg has several" in caplog.text


def test_a_file_that_is_not_unicode_gets_a_note(read, caplog):
    read(CLEAN.encode("cp1252"))
    assert "read as Windows-1252" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("path,label\n", "a header but no samples"),
        ("name,age\nAda,36\n", "can be told to hold the files.* path_column="),
        ("path,class,category\npics/a.jpg,x,y\n", "'class' and 'category' could each be the label"),
        ("left,right\npics/a.jpg,pics/c.jpg\n", "'left' and 'right' could each be the path"),
        ("pics/a.jpg,cat,1\n", "columns are 'column2', 'column3'. Pass label="),
        ("path,label,Label\npics/a.jpg,x,y\n", "two columns called 'label'"),
        (CLEAN.replace("dög", ""), "line 3: the label is empty"),
        ("pics/a.jpg,1\npics/c.jpg,#N/A", "line 2: the label is empty"),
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
    monkeypatch.setattr(textfiles, "MAX_BYTES", 10)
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
    assert read(saved.getvalue().encode(encoding), classes=sorted(set(labels))) == rows


@given(st.lists(st.sampled_from([*',;"\n\\/{}[]:# \0', "pics/a.jpg", "path", "label", ".jpg"])))
def test_any_text_is_read_or_refused_but_never_crashes(read, pieces):
    with contextlib.suppress(InputError):
        assert {key for key, _ in read("".join(pieces))} == {"pics/a.jpg"}


def test_captions_may_span_lines_and_an_open_one_is_still_found(read):
    rows = "path,label,caption\n" + 'pics/a.jpg,cat,"two\nlines"\npics/c.jpg,dog,one\n' * 3
    assert read(rows) == [("pics/a.jpg", "cat"), ("pics/c.jpg", "dog")] * 3
    with pytest.raises(InputError, match="line 11: a quotation mark is never closed"):
        read(rows + 'pics/a.jpg,cat,"open\npics/c.jpg,dog,one\n')


def paths(manifest, root, **options):
    dataset = feedrate.ImageDataset(manifest, **options)
    return [os.path.relpath(path, root) for path, _ in dataset.samples]


@pytest.mark.parametrize(
    ("manifest", "text", "file"),
    [
        ("train.csv", "id,label\n007,1", "train/007.jpg"),
        ("train.jsonl", '{"id": 7, "label": 1}', "train/7.png"),
        ("train.csv", "image_id,label\n7.jpg,1", "train_images/7.jpg"),
        ("train_labels.csv", "id,label\nab,1", "train/ab.tif"),
        ("data/labels.csv", "filename,class\n7.jpg,cat", "images/7.jpg"),
        ("list.txt", "#1.jpg", "#1.jpg"),
        ("list.csv", "/old/set/cat/1.jpg,cat", "cat/1.jpg"),
    ],
)
def test_files_are_found_where_people_keep_them(tmp_path, manifest, text, file):
    write(tmp_path, {manifest: text, file: "", "test/7.jpg": ""})
    assert paths(tmp_path / manifest, tmp_path) == [file]


@pytest.mark.parametrize(
    ("text", "files", "message"),
    [
        ("/old/val/cat/1.jpg,a\n/old/val/dog/1.jpg,b", ["images/1.jpg"], "is missing"),
        ("/old/val/1.jpg,a", ["1.jpg", "images/1.jpg"], "is missing"),
        ("/old/val/cat/1.jpg,a", ["cat/1.jpg"], "is missing"),
        ("1.jpg,a", ["images/1.jpg", "val/1.jpg"], "could be in images/, val/.* file_root="),
        ("id,label\n1,a", ["1.jpg", "1.png"], "could be 1.jpg or 1.png"),
        ("id,label\n1,a\n1.jpg,b", ["1.jpg"], "would both be the file 1.jpg"),
    ],
)
def test_a_path_is_never_taken_for_another_file(tmp_path, text, files, message):
    manifest = write(tmp_path / "set", {"val.csv": text} | dict.fromkeys(files, ""))
    with pytest.raises(InputError, match=message):
        feedrate.ImageDataset(manifest)


def test_the_caller_says_which_column_has_the_paths_and_where_they_start(tmp_path):
    text = "left,right,label\n/old/val/a.jpg,/old/val/b.jpg,x"
    manifest = write(tmp_path, {"lists/m.csv": text, "disk/a.jpg": "", "disk/b.jpg": ""})
    for root in (tmp_path / "disk", "../disk"):
        options = {"path_column": "Right", "file_root": root}
        assert paths(manifest, tmp_path, **options) == ["disk/b.jpg"]
    assert "m.csv: paths from 'right', labels from 'label'" in repr(
        feedrate.ImageDataset(manifest, **options)
    )
    with pytest.raises(InputError, match="file_root='dsik' is no folder"):
        feedrate.ImageDataset(manifest, file_root="dsik")
    with pytest.raises(InputError, match=r"file_root= does not apply .* read as folders"):
        feedrate.ImageDataset(tmp_path / "disk", file_root=tmp_path)


def test_many_rows_are_checked_by_listing_their_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("feedrate.catalog.cells._LOOKED_UP", 10)
    names = [f"p/{number}.jpg" for number in range(200)]
    rows = [(names[row % 200], row % 7) for row in range(10_000)]
    text = "".join(f"{name},{label}\n" for name, label in rows) + "Total,10000"
    manifest = write(tmp_path, {"m.csv": text} | dict.fromkeys(names, ""))
    samples = feedrate.ImageDataset(manifest).samples
    assert samples == [(str(tmp_path / name), label) for name, label in rows]
    (tmp_path / "p/123.jpg").unlink()
    with pytest.raises(InputError, match=r"line 124: .*123.jpg is missing"):
        feedrate.ImageDataset(manifest)


def test_a_signed_url_is_not_shown(tmp_path):
    manifest = write(tmp_path, {"m.csv": "path\nhttps://127.0.0.1/a.jpg?X-Amz-Signature=hush"})
    with pytest.raises(InputError, match="is missing") as refusal:
        feedrate.ImageDataset(manifest)
    assert "hush" not in str(refusal.value)


def test_an_object_of_names_is_a_table(tmp_path):
    labels = {f"{number}.jpg": "ab"[number % 2] for number in range(5000)}
    manifest = write(tmp_path, {"m.json": json.dumps(labels)} | dict.fromkeys(labels, ""))
    assert feedrate.ImageDataset(manifest, label="value").targets == [0, 1] * 2500


def test_rows_with_keys_of_their_own_meet_a_limit(tmp_path):
    rows = (json.dumps({"path": "a.jpg", f"tag{number}": 1}) for number in range(2000))
    with pytest.raises(InputError, match="more than 1,024 different keys"):
        feedrate.ImageDataset(write(tmp_path, {"m.jsonl": "\n".join(rows)}))


def test_speech_manifests_give_their_transcripts(tmp_path):
    said = ["911", '"Hello," she said.', '"Quoted."', '"Left open']
    rows = [{"audio_filepath": f"/data/set/wavs/{i}.wav", "text": t} for i, t in enumerate(said)]
    voice = [f"a\t{i}.mp3\t{text}\t2" for i, text in enumerate(said)]
    files = {"nemo.json": "\n".join(map(json.dumps, rows))}
    files |= {"train.tsv": "\n".join(["client_id\tpath\tsentence\tup_votes", *voice])}
    write(
        tmp_path,
        files | {name: "" for i in range(4) for name in (f"wavs/{i}.wav", f"clips/{i}.mp3")},
    )
    for name, column in (("nemo.json", "text"), ("train.tsv", "sentence")):
        assert list(feedrate.FileDataset(tmp_path / name, len, target=column)) == [
            (0, t) for t in said
        ]


def test_a_split_column_is_a_split(tmp_path, caplog):
    text = "path,label,split\na.jpg,ant,train\nb.jpg,bee,Valid\nc.jpg,,test"
    manifest = write(tmp_path, {"m.csv": text, "a.jpg": "", "b.jpg": "", "c.jpg": ""})
    assert feedrate.ImageDataset(manifest, split="val").targets == [1]
    assert feedrate.ImageDataset(manifest, split="test").targets == [-1]
    feedrate.ImageDataset(manifest, target="path")
    assert "Using all splits: Valid, test, train" in caplog.text
    with pytest.raises(InputError, match=r"no split 'dev'. It has: Valid, test, train"):
        feedrate.ImageDataset(manifest, split="dev")


def test_a_word_in_a_name_does_not_make_a_split(tmp_path):
    write(tmp_path, {"train_val.csv": "a.jpg", "val.csv": "a.jpg", "a.jpg": ""})
    assert len(feedrate.ImageDataset(tmp_path / "val.csv", split="val")) == 1
    with pytest.raises(InputError, match="no split 'val'"):
        feedrate.ImageDataset(tmp_path / "train_val.csv", split="val")


def test_a_quotation_mark_swallows_no_rows(tmp_path):
    captions = ['"An open quote', "plain", 'a pipe of 12"', "last"]
    write(tmp_path, {f"{i}.png": "" for i in range(4)})
    text = "path\tcaption\n" + "".join(f"{i}.png\t{each}\n" for i, each in enumerate(captions))
    source = write(tmp_path, {"m.tsv": text})
    assert feedrate.ImageDataset(source, target="caption").targets == captions
    with pytest.raises(InputError, match="line 2: a quotation mark is never closed"):
        feedrate.ImageDataset(write(tmp_path, {"m.csv": text.replace("\t", ",")}), target="caption")


@pytest.mark.parametrize(
    ("text", "file", "columns", "target"),
    [
        ('LJ-1|"Hi," he said|x, y, z', "wavs/LJ-1.wav", ("column1", "column2"), '"Hi," he said'),
        ("Abyssinian_1 1 2 3", "images/Abyssinian_1.jpg", ("column1", "column3"), 2),
        ("7 001.A/a.jpg", "images/001.A/a.jpg", ("column2", "column1"), 7),
        ("wavs/x.wav|hello there", "wavs/x.wav", (None, "column2"), "hello there"),
    ],
)
def test_columns_without_a_header_are_named_by_their_place(tmp_path, text, file, columns, target):
    source = write(tmp_path, {"list.txt": text, file: ""})
    dataset = feedrate.FileDataset(source, len, path_column=columns[0], target=columns[1])
    assert dataset.samples == [(str(tmp_path / file), target)]


def test_a_last_row_without_an_extension_is_no_total(tmp_path):
    source = write(
        tmp_path, {"m.csv": "path\na.png\nb.png\nc", "a.png": "", "b.png": "", "c.png": ""}
    )
    assert paths(source, tmp_path) == ["a.png", "b.png", "c.png"]
