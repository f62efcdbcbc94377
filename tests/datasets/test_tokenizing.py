"""`TokenDataset` on text, and `pack_tokens`."""

import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

import psutil
import pyarrow
import pytest
from pyarrow import parquet
from typer.testing import CliRunner

import feedrate
from corpora import END, by_letter, concatenated, items_of, parts_of, word_tokenizer
from feedrate import TokenDataset
from feedrate.cli import app
from feedrate.datasets.tokens import encoding, texts, tokenizing
from feedrate.errors import InputError, RunError
from feedrate.media.text.fingerprint import fingerprint
from support import alive, linux_only, needs_fork, wait_for

LINES = [f"Zeile {number} größer {'x' * (number % 7)}" for number in range(40)]
EXPECTED = concatenated([[*by_letter(line), END] for line in LINES], 16)
TEXT = "\n".join(LINES)
JSONL = "".join(json.dumps({"id": 0, "text": line}) + "\n" for line in LINES)
STORED = Path(__file__).parents[1] / "formats" / "tokens-1"


def opened(source, tokenizer=by_letter, **options):
    return TokenDataset(source, 16, tokenizer, **{"end_token": END, "progress": False} | options)


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_rows(path, **columns):
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.table(columns), path, row_group_size=7)
        return path
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return write(path, "\n".join(map(json.dumps, rows)))


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(tokenizing, "_CHUNK_RECORDS", 3)


@pytest.fixture
def encoded(monkeypatch):
    """The numbers of the records that this process has tokenised."""
    numbers, encode = [], encoding.Encoder.encode

    def spy(self, records, place):
        result = encode(self, records, place)
        numbers.extend(record.number for record in records)
        return result

    monkeypatch.setattr(encoding.Encoder, "encode", spy)
    return numbers


FILES = {
    "a.txt": TEXT,
    "windows.txt": ("\ufeff" + "\r\n \r\n".join(LINES)),
    "wide.txt": TEXT.encode("utf-16"),
    "a.txt.gz": gzip.compress(TEXT.encode()),
    "a.jsonl": JSONL + '\n{"text": ""}',
    "a.json.gz": gzip.compress(JSONL[:99].encode()) + gzip.compress(JSONL[99:].encode()),
    "a.jsonl.zst": zstd(JSONL[:99]) + zstd(JSONL[99:]),
    "list.json": json.dumps([{"text": line} for line in LINES], indent=1),
    "a.txt.xz": lzma.compress(TEXT.encode()),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.csv": "id,text\n" + "".join(f'0,"{line}"\n' for line in LINES),
    "semicolons.csv": "\nsep=;\n" + "".join(f"id;text\n0;{line};\n" for line in LINES),
    "spaces.csv": "id, text\n" + "".join(f'0, "{line}"\n' for line in LINES),
    "no extension": JSONL,
}


@pytest.mark.parametrize("name", [*FILES, "a.parquet"])
def test_every_form_of_text_gives_the_same_sequences(name, tmp_path):
    path = tmp_path / name
    write(path, FILES[name]) if name in FILES else write_rows(path, text=LINES)
    assert items_of(opened(path)) == EXPECTED


@pytest.mark.parametrize(
    ("unit", "expected"), [("paragraph", ["a\nb", "c"]), ("file", ["a\nb\n\n \nc"])]
)
def test_a_document_can_span_lines(unit, expected, tmp_path):
    dataset = opened(write(tmp_path / "a.txt", "a\r\nb\n\n \nc\n"), documents=unit)
    assert items_of(dataset) == concatenated([[*by_letter(each), END] for each in expected], 16)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("raw.tsv", 'text\tn\n"a\t1\nb"\t2\n', ['"a', 'b"']),
        ("quoted.tsv", 'text\tn\n"a\nb"\t1\n"c ""d"""\t2\n', ["a\nb", 'c "d"']),
        ("code.tsv", 'n\ttext\n1\t"if a:\n\tb\nc"\n', ["if a:\n\tb\nc"]),
        ("words.csv", "text\na\ntext\n", ["a", "text"]),
    ],
)
def test_a_table_has_the_texts_that_dataset_gives(name, content, expected, tmp_path):
    path = write(tmp_path / name, content)
    assert [row["text"] for row in feedrate.Dataset(path)] == expected
    assert items_of(opened(path)) == concatenated([[*by_letter(t), END] for t in expected], 16)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_where_chooses_rows(name, tmp_path):
    path = write_rows(tmp_path / name, text=["a", "b", "c"], language=["en", "de", "en"])
    for where, kept in [({"language": "en"}, "ac"), (lambda row: row["language"] == "de", "b")]:
        assert items_of(opened(path, where=where)) == concatenated(
            [[ord(k), END] for k in kept], 16
        )


def test_one_title_does_not_make_a_split(tmp_path):
    for name in ("a", "b", "the_night_train"):
        write(tmp_path / f"{name}.txt", name[0])
    with pytest.raises(InputError, match=r"named by the_night_train.txt, but not by a.txt, b.txt"):
        opened(tmp_path)
    assert (opened(tmp_path / "*.txt").tokens, opened(tmp_path, split="train").tokens) == (6, 2)


def test_files_without_a_split_are_not_taken_for_the_test_split(tmp_path):
    write(tmp_path / "a.jsonl", JSONL)
    assert items_of(opened(tmp_path, split="train")) == EXPECTED
    with pytest.raises(InputError, match="is named for the split 'test'"):
        opened(tmp_path, split="test")


def test_a_card_chooses_the_files_and_a_star_stays_in_its_folder(tmp_path):
    card = "---\nconfigs:\n"
    for name in ("default", "clean"):
        (tmp_path / name).mkdir()
        write_rows(tmp_path / name / "part.jsonl", text=[name])
        card += f"- config_name: {name}\n  data_files: {name}/*\n"
    write(tmp_path / "README.md", f"{card}---\n")
    write_rows(tmp_path / "0.jsonl", text=["top"])

    def text_of(source, **options):
        return bytes(opened(source, **options)[0]["input_ids"].tolist()).strip(b"\1")

    assert text_of(tmp_path) == b"default"
    assert text_of(tmp_path, config="clean") == b"clean"
    assert text_of(tmp_path / "*.jsonl") == text_of(tmp_path / "{0..0}.jsonl") == b"top"
    assert text_of(tmp_path / "*/part.jsonl") == b"clean\1default"


def test_documents_stay_apart_without_an_end_token_or_with_one_inside(tmp_path, caplog):
    path = write(tmp_path / "a.txt", "abab\nba")
    plain, inside = (opened(path, end_token=end)[0] for end in (None, ord("b")))
    assert plain["position_ids"][:6].tolist() == [0, 1, 2, 3, 0, 1]
    assert "pass end_token=" in caplog.text
    assert inside["input_ids"][:7].tolist() == by_letter("ababbab")
    assert inside["position_ids"][:7].tolist() == [0, 1, 2, 3, 0, 1, 2]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_column_masks_prompts(name, tmp_path):
    prompts = [line[: number % 9] for number, line in enumerate(LINES)]
    answers = [line[len(prompt) :] for prompt, line in zip(prompts, LINES, strict=True)]
    masks = [[0] * len(p) + [1] * len(a) for p, a in zip(prompts, answers, strict=True)]
    ids = list(map(by_letter, LINES))
    path = write_rows(tmp_path / name, q=prompts, a=answers, ids=ids, mask=masks)
    expected = concatenated([[*each, END] for each in ids], 16, masked=list(map(len, prompts)))
    assert items_of(opened(path, column="a", prompt_column="q")) == expected
    assert items_of(opened(path, None, column="ids", mask_column="mask")) == expected
    fitted = TokenDataset(path, 64, None, "ids", "fit", mask_column="mask", end_token=END)
    labelled = [
        [t for t in labels if t >= 0] for _, labels in chain(*map(parts_of, items_of(fitted)))
    ]
    wanted = [
        [*each[max(len(prompt), 1) :], END] for each, prompt in zip(ids, prompts, strict=True)
    ]
    assert sorted(filter(None, labelled)) == sorted(wanted)


def test_tokens_are_kept_until_the_text_or_the_tokenizer_changes(tmp_path, encoded):
    def shifted(text, table):
        return [table.get(letter, ord(letter)) for letter in text]

    path = write(tmp_path / "a.txt", "a§")
    for _ in range(2):
        assert opened(path, partial(shifted, table={}))[0]["input_ids"][1] == ord("§")
        assert encoded == [1]
    assert opened(path, partial(shifted, table={"§": 5}))[0]["input_ids"][1] == 5
    assert opened(write(path, "§b"), partial(shifted, table={}))[0]["input_ids"][1] == ord("b")


def test_a_fingerprint_follows_code_and_data_and_is_the_same_in_every_process():
    code = """
        import re
        from feedrate.media.text.fingerprint import fingerprint
        STOP, PATTERN = {"a", "b", "c", "d"}, re.compile("x+")
        class Words:
            def __call__(self, text):
                return [self.number(word) for word in PATTERN.split(text) if word not in STOP]
            def number(self, word):
                return len(word) + 1
        words = Words()
        print(fingerprint(lambda text: words(text)))
    """.replace("\n        ", "\n")

    def printed(code, seed=0):
        environ = os.environ | {"PYTHONHASHSEED": str(seed)}
        return subprocess.check_output([sys.executable, "-c", code], env=environ)

    assert printed(code) == printed(f"\n\n{code}", seed=1)
    changes = [("", ""), ("+ 1", "+ 2"), ('"d"', '"e"'), ("x+", "y+")]
    assert len({printed(code.replace(*change)) for change in changes}) == len(changes)
    cycle = []
    cycle.append(cycle)
    assert fingerprint(cycle) != fingerprint([])


@pytest.mark.parametrize("stops_at", [1, 20, 38])
def test_an_interrupted_run_goes_on_and_writes_the_same_files(
    stops_at, tmp_path, small_chunks, encoded, monkeypatch
):
    for number, lines in enumerate([LINES[:11], LINES[11:]]):
        write(tmp_path / f"{number}.txt", "\n".join(lines))
    options = {"end_token": END, "shard_size": 700, "workers": 1}
    pack = partial(feedrate.pack_tokens, tmp_path / "*.txt", tokenizer=by_letter, **options)
    encode = encoding.Encoder.encode

    def interrupted(self, records, place):
        if len(encoded) >= stops_at:
            raise KeyboardInterrupt
        return encode(self, records, place)

    with monkeypatch.context() as patch:
        patch.setattr(encoding.Encoder, "encode", interrupted)
        with pytest.raises(KeyboardInterrupt):
            pack(tmp_path / "resumed")
    with max((tmp_path / ".resumed.packing").glob("*.bin")).open("ab") as shard:
        shard.write(b"What a kill leaves behind")
    resumed = pack(tmp_path / "resumed")
    assert pack(tmp_path / "resumed") == resumed
    assert len(encoded) == resumed.documents == len(LINES)
    files = [
        {path.name: path.read_bytes() for path in Path(each).iterdir()}
        for each in (resumed, pack(tmp_path / "whole"))
    ]
    assert files[0] == files[1]
    assert len(files[0]) == 2 * resumed.shards + 1 > 5
    assert items_of(TokenDataset(resumed, 16)) == EXPECTED
    assert not list(tmp_path.glob(".*"))


def test_ranks_that_ask_together_tokenise_once(tmp_path, encoded):
    path = write(tmp_path / "a.txt", TEXT)
    with ThreadPoolExecutor(3) as ranks:
        datasets = list(ranks.map(partial(opened, cache_dir=tmp_path / "shared"), [path] * 3))
    assert len(encoded) == len(LINES)
    assert all(items_of(each) == EXPECTED for each in datasets)
    assert "tokenised text" in invoke("cache", "list", "--dir", tmp_path / "shared").output
    invoke("cache", "clear", "tokens", "--dir", tmp_path / "shared")
    assert not list(tmp_path.rglob("*.bin"))


@needs_fork
def test_workers_give_the_same_tokens_and_their_errors_name_the_line(
    tmp_path, small_chunks, encoded
):
    path = write(tmp_path / "a.txt", TEXT)
    assert items_of(opened(path, workers=2)) == EXPECTED
    assert not encoded
    with pytest.raises(InputError, match=r"a\.txt, line 31: ZeroDivisionError"):
        opened(path, lambda text: [2 // (" 30 " not in text)], workers=2)
    with pytest.raises(RunError, match="a process died while tokenising"):
        opened(path, lambda text: os._exit(1) if " 30 " in text else [2], workers=2)


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_kill_leaves_no_worker(method, tmp_path):
    path = write(tmp_path / "a.txt", "slow\n" * 10_000)
    code = f"""
        import multiprocessing, os, pathlib, time
        from feedrate.packing.tokens import pack_tokens
        multiprocessing.set_start_method({method!r})
        def slowly(text):
            if text == "slow":
                pathlib.Path(f"{{os.getpid()}}.began").touch()
                time.sleep(100)
            return [2]
        pack_tokens({str(path)!r}, "out", slowly, workers=2)
    """.replace("\n        ", "\n")
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as job:
        wait_for(lambda: job.poll() is not None or len(list(tmp_path.glob("*.began"))) == 2)
        workers = [psutil.Process(int(each.stem)) for each in tmp_path.glob("*.began")]
        job.kill()
    wait_for(lambda: not alive(workers), 10)
    assert len(workers) == 2
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        (
            "a.jsonl",
            '{"text": "a"}\n{"txt": "b"}',
            {},
            "line 2 has no column 'text'. It has: 'txt'",
        ),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', {}, "line 2: bad JSON"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": null}', {}, "line 3: the column 'text' holds null"),
        ("a.jsonl", '"a"', {}, "line 1: expected an object"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, {}, "line 1: bad JSON"),
        ("a.json", '[{"text": "a"},', {}, "cut short"),
        ("a.jsonl", '{"text": [1, 2.5]}', {}, "line 1: tokens must be a list of whole numbers"),
        ("a.jsonl", '{"text": [1], "m": [1, 0]}', {"mask_column": "m"}, "line 1: the column 'm'"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-40], {}, r"cannot read .*\.gz, line"),
        ("a.jsonl.zst", zstd(JSONL)[:-40], {}, r"cannot read .*\.zst, line"),
        ("a.txt", b"a\nb\xff\nc", {}, "line 2 is not UTF-8"),
        ("a.txt", "a\n🙂", {"dtype": "uint16"}, "line 2: the token 128,578 does not fit uint16"),
        ("a.txt", "a", {"tokenizer": None}, "line 1: this is text, which needs a tokenizer"),
        ("a.txt", "a", {"prompt_column": "q"}, "line 1 has no column 'q'. It has: 'text'"),
        ("a.csv", 'text\n"a\nb"\nc,d', {}, "line 4: there are 2 values under 1 column"),
        ("a.csv", "\nid,text\n1,a\n2", {}, "line 4: the column 'text' holds null"),
        ("a.csv", "text,text\na,b", {}, "two columns called 'text'"),
        ("a.txt", "a\n" + "b" * 200_001, {}, "line 2: .* 200,000 characters at most"),
        ("a.txt", " \n", {}, "holds no documents"),
        ("a.dat", b"\5\0\6\0", {}, "is not text"),
        ("a.parquet", b"PAR1 and no more", {}, "before its footer"),
        ("a.parquet", {"body": ["a"]}, {}, "has no column 'text'. It has: 'body'"),
        ("a.parquet", {"text": ["a"] * 9 + [None]}, {}, "row 9: the column 'text' holds null"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_is_wrong_is_named_with_its_file_and_row(
    name, content, options, message, tmp_path, monkeypatch
):
    monkeypatch.setattr(texts, "MAX_CHARACTERS", 200_000)
    path = tmp_path / name
    write_rows(path, **content) if isinstance(content, dict) else write(path, content)
    with pytest.raises(InputError, match=message) as raised:
        opened(path, **options)
    assert name in str(raised.value)


def test_a_pack_refuses_what_does_not_belong_to_it(tmp_path):
    path, folder = write(tmp_path / "a.txt", TEXT), tmp_path / "pack"
    feedrate.pack_tokens(path, folder, by_letter, end_token=END)
    assert items_of(opened(folder)) == EXPECTED
    with pytest.raises(InputError, match="another tokenizer"):
        opened(folder, lambda text: [2])
    with pytest.raises(InputError, match="holds another pack"):
        feedrate.pack_tokens(path, folder, by_letter, end_token=2)
    with pytest.raises(InputError, match="holds other data"):
        feedrate.pack_tokens(path, tmp_path, by_letter)
    (folder / "tokens-00000.idx").unlink()
    with pytest.raises(InputError, match=r"00000\.idx is missing"):
        TokenDataset(folder, 16)
    write(folder / "tokens.json", '{"format": 2}')
    with pytest.raises(InputError, match="needs a newer feedrate"):
        TokenDataset(folder, 16)


def test_a_pack_of_format_1_opens():
    expected = concatenated([[*b"Q:one", END], [*b"Why?two", END]], 8, masked=[2, 4])
    assert items_of(TokenDataset(STORED, 8)) == expected


@pytest.mark.slow
def test_text_and_packs_are_read_from_a_store(tmp_path, bucket, encoded):
    (folder := tmp_path / "corpus").mkdir()
    write(folder / "a.jsonl.zst", FILES["a.jsonl.zst"])
    write_rows(folder / "b.parquet", text=LINES)
    feedrate.pack_tokens(folder, folder / "pack", by_letter, end_token=END)
    url = bucket.upload(folder)
    for name in ("a.jsonl.zst", "b.parquet", "*.zst", "pack"):
        assert items_of(opened(f"{url}/{name}")) == EXPECTED
    assert len(encoded) == 3 * len(LINES)


@pytest.mark.slow
def test_hugging_faces_tokenizers_cut_nothing_and_are_known_again(tmp_path, encoded):
    lines = ["one two three " * 5, "four"]
    path, tokenizer = write(tmp_path / "a.txt", "\n".join(lines)), word_tokenizer(lines)
    expected = concatenated([[*tokenizer(line)["input_ids"], END] for line in lines], 16)
    assert items_of(TokenDataset(path, 16, tokenizer)) == expected
    tokenizer(lines, truncation=True, padding=True)  # This changes its inner settings.
    tokenizer.backend_tokenizer.save(file := str(tmp_path / "tokenizer.json"))
    assert items_of(TokenDataset(path, 16, tokenizer)) == expected
    assert len(encoded) == 2
    assert items_of(opened(path, file)) == expected
    tokenizer.save_pretrained(tmp_path / "saved")
    done = invoke("pack", path, tmp_path / "pack", "--tokenizer", tmp_path / "saved")
    assert "20 tokens of 2 documents in 1 shard" in done.output, done.exception
    assert items_of(TokenDataset(tmp_path / "pack", 16, tokenizer)) == expected
    with pytest.raises(InputError, match="not from 0 to 3"):
        TokenDataset(tmp_path / "pack/*.bin", 16, word_tokenizer(["one"]))[0]
    tokenizer.add_tokens(["thr"])
    assert items_of(TokenDataset(path, 16, tokenizer)) != expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--column", "a"], "--column needs --tokenizer"),
        (["--tokenizer", "a", "--raw"], "--raw does not go with --tokenizer"),
    ],
)
def test_the_command_refuses_options_of_the_other_medium(options, message):
    assert message in str(invoke("pack", "a", "b", *options).exception)
