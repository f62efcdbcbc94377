"""Any Parquet or Arrow file gives pyarrow's values, in any order, and damage is named."""

import datetime
import decimal
import os
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedrate.catalog.columnar.opening import open_table
from feedrate.catalog.columnar.parquet import pages
from feedrate.catalog.rows import Feature, as_list
from feedrate.errors import InputError
from feedrate.storage.local import LocalStorage
from feedrate.storage.location import open_location
from tables import SMALL_PAGES, UNCOMPRESSED, media_table, write_arrow, write_parquet

FOLDER = os.environ.get("FEEDRATE_TEST_PARQUET")
REAL_FILES = sorted(Path(FOLDER).glob("*.parquet")) if FOLDER else []
ROWS = 120


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Small files then have many pieces."""
    monkeypatch.setattr(pages, "MIN_PIECE_BYTES", 100)


def opened(location):
    storage, key = open_location(str(location))
    return open_table(storage, [key])


def check_values(table, expected, seed=0):
    rows = np.random.default_rng(seed).permutation(len(expected)).tolist()
    assert (len(table), list(table.features)) == (len(expected), expected.column_names)
    for name in expected.column_names:
        values, column = expected[name].to_pylist(), {name: Feature()}
        for batch in (rows[:1], rows[1:8] * 2, rows):
            taken = as_list(table.take(column, batch)[name])
            assert repr(taken) == repr([values[row] for row in batch]), name  # NaN is not NaN.
        assert repr([each for part in table.scan(name) for each in as_list(part)]) == repr(values)


def random_table(seed):
    random = np.random.default_rng(seed)

    def column(make, kind, nulls=0.2):
        return pa.array([None if random.random() < nulls else make() for _ in range(ROWS)], kind)

    def number(most=1000):
        return int(random.integers(most))

    def blob():
        return random.bytes(number(1500))

    def numbers():
        return [None if random.random() < 0.1 else number() for _ in range(number(30))]

    few, epoch = [random.bytes(3000) for _ in range(20)], datetime.datetime(2020, 1, 1)
    columns = {
        "id": column(lambda: number(2**62), pa.int64(), 0),
        "small": column(lambda: number(200), pa.uint8()),
        "score": column(random.normal, pa.float32()),
        "flag": column(lambda: bool(number(2)), pa.bool_()),
        "word": column(lambda: f"wörd {number(9)}", pa.string()),
        "text": column(lambda: "é" + blob().hex(), pa.large_string()),
        "blob": column(blob, pa.binary()),
        "full": column(blob, pa.binary(), 0),
        "repeats": column(lambda: few[number(20)], pa.binary()),
        "fixed": column(lambda: random.bytes(5), pa.binary(5)),
        "tokens": column(numbers, pa.list_(pa.int32())),
        "nested": column(lambda: [numbers(), None, []], pa.list_(pa.list_(pa.int16()))),
        "vector": column(lambda: random.normal(size=4).tolist(), pa.list_(pa.float64(), 4), 0),
        "record": column(
            lambda: {"a": numbers(), "b": blob()},
            pa.struct({"a": pa.list_(pa.int64()), "b": pa.binary()}),
        ),
        "map": column(lambda: [("k", number())], pa.map_(pa.string(), pa.int64())),
        "time": column(lambda: epoch + datetime.timedelta(number()), pa.timestamp("ms", "UTC")),
        "price": column(lambda: decimal.Decimal(number()) / 100, pa.decimal128(7, 2)),
        "kind": column(lambda: "abc"[number(3)], pa.string()).dictionary_encode(),
        "nothing": pa.nulls(ROWS),
    }
    fields = [pa.field(name, each.type, name != "full") for name, each in columns.items()]
    return pa.table(columns, pa.schema(fields))


DELTA = {"id": "DELTA_BINARY_PACKED", "score": "BYTE_STREAM_SPLIT", "flag": "RLE"}
DELTA |= {"text": "DELTA_BYTE_ARRAY", "blob": "DELTA_LENGTH_BYTE_ARRAY"}
WRITER_OPTIONS = [
    {},
    *({"compression": codec} for codec in ("none", "gzip", "brotli", "zstd", "lz4")),
    UNCOMPRESSED,
    UNCOMPRESSED | {"column_encoding": DELTA},
    UNCOMPRESSED | {"data_page_version": "2.0"},
    UNCOMPRESSED | {"write_statistics": False, "write_page_checksum": True},
    {"compression": "none", "dictionary_pagesize_limit": 5000},
    {"compression": "none", "data_page_version": "2.0"},
    {"compression": {"blob": "none", "text": "zstd"}, "compression_level": {"text": 3}},
    {"dictionary_pagesize_limit": 300, "data_page_version": "2.0"},
    {"version": "1.0", "use_compliant_nested_type": False, "store_schema": False},
    {"use_deprecated_int96_timestamps": True, "flavor": "spark"},
    {"coerce_timestamps": "us", "use_byte_stream_split": ["score"], "use_dictionary": ["word"]},
    {"row_group_size": 1000, "sorting_columns": [pq.SortingColumn(0)]},
    {"store_decimal_as_integer": True},
    UNCOMPRESSED | {"max_rows_per_page": 3},
    UNCOMPRESSED
    | {"use_content_defined_chunking": {"min_chunk_size": 500, "max_chunk_size": 4000}},
    {"bloom_filter_options": {"id": True}},
]


@pytest.mark.parametrize("has_index", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("seed", "options"), [*enumerate(WRITER_OPTIONS)])
def test_each_writer_option_gives_pyarrows_values(seed, options, has_index, tmp_path):
    options = {"row_group_size": 70, "write_page_index": has_index, **SMALL_PAGES} | options
    try:
        path = write_parquet(tmp_path / "a.parquet", random_table(seed), **options)
    except TypeError:
        pytest.skip("this pyarrow is older than the option")
    check_values(opened(path), pq.read_table(path), seed)


ARROW_OPTIONS = [
    {},
    {"stream": True},
    {"compression": "zstd"},
    {"stream": True, "compression": "lz4"},
]


@pytest.mark.parametrize("options", ARROW_OPTIONS)
def test_arrow_files_and_streams_give_pyarrows_values(options, tmp_path):
    table = random_table(1)
    check_values(opened(write_arrow(tmp_path / "a.arrow", table, rows=50, **options)), table)


def test_a_store_gives_pyarrows_values(hub, tmp_path):
    table = random_table(2).select(["id", "text", "repeats", "tokens", "record", "kind", "nothing"])
    pages_of = {"data_page_size": 20_000, "write_batch_size": 10, "write_page_index": True}
    write_parquet(tmp_path / "indexed.parquet", table, compression="none", **pages_of)
    write_parquet(tmp_path / "plain.parquet", table, **UNCOMPRESSED)
    write_parquet(tmp_path / "snappy.parquet", table, **pages_of)
    write_arrow(tmp_path / "stream.arrow", table, stream=True, rows=70)
    write_arrow(tmp_path / "zstd.arrow", table, compression="zstd")
    url = hub.upload(tmp_path)
    for path in tmp_path.iterdir():
        check_values(opened(f"{url}/{path.name}"), table)


@pytest.mark.parametrize("path", REAL_FILES, ids=lambda path: path.name)
def test_files_of_other_writers_give_pyarrows_values(path):
    expected, table = pq.read_table(path), opened(path)
    for name in expected.column_names:
        try:
            expected[name].to_pylist()
        except OverflowError:  # Python has no such date.
            with pytest.raises(InputError, match=f"{name}.*{path.name}, row 0"):
                table.take({name: Feature()}, [0])
            expected = expected.drop_columns(name)
            del table.features[name]
    check_values(table, expected)


def test_an_uncompressed_value_is_one_read_and_its_range_is_shared(tmp_path, monkeypatch):
    files = [np.random.default_rng(i).bytes(5000 + i) for i in range(40)]
    table = opened(write_parquet(tmp_path / "a.parquet", media_table(files), **UNCOMPRESSED))
    columns, worker = {"image": table.feature("image")}, pickle.loads(pickle.dumps(table))
    table.take(columns, [0])
    worker.read_ahead(columns, [0])
    sizes, read_ranges = [], LocalStorage.read_ranges

    def counted(self, ranges):
        sizes.extend(size for _, _, size in ranges)
        return read_ranges(self, ranges)

    monkeypatch.setattr(LocalStorage, "read_ranges", counted)
    monkeypatch.setattr("feedrate.catalog.columnar.parquet.file.locate_values", None)
    assert [cell.content for cell in worker.take(columns, [31, 7])["image"]] == [
        files[31],
        files[7],
    ]
    assert sizes == [5031, 5007]


def test_decoded_pages_stay_within_the_buffer(tmp_path):
    texts = [f"{i:05}" * 400 for i in range(2000)]
    options = {"data_page_size": 20_000, "write_batch_size": 10, "use_dictionary": False}
    table = opened(write_parquet(tmp_path / "a.parquet", {"text": texts}, **options))
    table.columns.buffer_bytes, before = 200_000, pa.total_allocated_bytes()
    rows = np.random.default_rng(0).permutation(2000).tolist()
    assert table.take({"text": Feature()}, rows)["text"] == [texts[row] for row in rows]
    assert pa.total_allocated_bytes() - before < 300_000


def test_decoding_a_large_page_for_each_row_is_warned_of_once(tmp_path, caplog):
    path = write_parquet(tmp_path / "a.parquet", {"text": ["a" * 400_000] * 4}, row_group_size=2)
    (table := opened(path)).columns.buffer_bytes = 1000
    for row in [0, 2] * 5:
        table.take({"text": Feature()}, [row])
    assert caplog.text.count("block_shuffle") == 1


def damaged_copies(data, count):
    random = np.random.default_rng(0)
    for _ in range(count):
        copy = bytearray(data)
        # Half of the changes hit the metadata at the end.
        at = random.integers(len(copy) - 900 if random.integers(2) else 0, len(copy))
        copy[at] = random.integers(256)
        yield copy


@pytest.mark.parametrize(
    "count", [60, pytest.param(1500, marks=[pytest.mark.slow, pytest.mark.thorough])]
)
@pytest.mark.parametrize("kind", ["plain", "dictionary", "snappy", "file", "stream"])
def test_any_changed_byte_gives_values_or_an_error_that_names_the_file(kind, count, tmp_path):
    table, path = random_table(3).select(["small", "blob", "tokens"]).slice(0, 9), tmp_path / "a"
    options = {"plain": UNCOMPRESSED, "dictionary": {"compression": "none"}, "snappy": {}}
    if kind in options:
        write_parquet(path, table, write_page_index=True, **SMALL_PAGES, **options[kind])
    else:
        write_arrow(path, table, stream=kind == "stream", rows=4)
    messages = []
    for number, data in enumerate(damaged_copies(path.read_bytes(), count)):
        (path := tmp_path / f"{number}.damaged").write_bytes(data)
        try:
            found = opened(path)
            found.take(
                {name: found.feature(name) for name in found.features}, range(len(found))[:9]
            )
        except InputError as error:
            messages.append((path.name, str(error)))
    assert messages
    assert all(name in message for name, message in messages)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-20], "ends after .* bytes, before its footer"),
        (lambda data: b"", "it is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"a,b\n1,2\n", "neither Parquet nor Arrow"),
        (lambda data: data[:-8] + b"\xff\xff\xff\x7fPAR1", "footer is longer than the file"),
    ],
)
def test_a_file_that_is_no_table_is_refused_with_the_cause(change, cause, tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"x": [1]})
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=f"a.parquet: .*{cause}"):
        opened(path)


@pytest.mark.parametrize("write", [write_parquet, write_arrow])
def test_a_file_that_changes_while_it_is_open_is_an_error(write, tmp_path):
    table = opened(write(path := tmp_path / "a", media_table([bytes([i]) * 900 for i in range(9)])))
    columns = {"image": table.feature("image")}
    table.take(columns if write is write_arrow else {"label": Feature()}, [0])
    path.write_bytes(b"")
    with pytest.raises(OSError, match=r"has changed.*a, row 5"):
        table.take(columns, [5])
