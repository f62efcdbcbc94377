"""`TokenDataset` on files of tokens."""

import os
import pickle
import struct
from collections import Counter
from itertools import chain
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

import feedrate
from corpora import (
    END,
    concatenated,
    documents,
    items_of,
    parts_of,
    rows_of,
    write_flat,
    write_megatron,
    write_sparse,
)
from feedrate import TokenDataset
from feedrate.datasets.tokens import documents as finding
from feedrate.datasets.tokens import mapping, packing, reading
from feedrate.errors import InputError, Outage
from support import linux_only, wait_for

TEXTS = documents(60)
FLAT = {"dtype": "uint16", "end_token": END}


@pytest.fixture(params=["mapped", "by range"])
def either_reader(request, monkeypatch):
    if request.param == "by range":
        monkeypatch.setattr(reading, "_MOST_MAPPED_FILES", 0)
        monkeypatch.setattr(mapping, "_MOST_OPEN", 1)


def flat_shards(folder):
    """They are cut in the middle of documents. One is empty, and one is shorter than a sequence."""
    tokens = [*chain(*TEXTS)]
    for number, (start, stop) in {
        2: (0, 101),
        3: (101, 101),
        10: (101, 104),
        11: (104, None),
    }.items():
        write_flat(folder / f"part-{number}.bin", [tokens[start:stop]])
    return folder, FLAT


def megatron_shards(folder):
    write_megatron(folder / "a.bin", [[], *TEXTS[:25], []], sentence=4)
    write_megatron(folder / "b.bin", TEXTS[25:])
    return [folder / "a", folder / "b.idx"], {}


def npy(folder):
    np.save(folder / "a.npy", np.array([*chain(*TEXTS)], "int32"))
    return folder / "a.npy", {"end_token": END}


def llm_c(folder):
    tokens = np.array([*chain(*TEXTS)], "uint16")
    header = struct.pack("<3i", 20240520, 1, len(tokens)).ljust(1024, b"\0")
    (folder / "a.bin").write_bytes(header + tokens.tobytes())
    return folder / "*.bin", {"end_token": END}


def npy_without_a_header(folder):
    return write_flat(folder / "a.npy", TEXTS), FLAT | {"dtype": torch.uint16}


LAYOUTS = [flat_shards, megatron_shards, npy, llm_c, npy_without_a_header]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_concat_gives_every_token_with_its_position_and_label(layout, tmp_path, either_reader):
    source, options = layout(tmp_path)
    dataset = pickle.loads(pickle.dumps(TokenDataset(source, 16, **options)))
    expected = concatenated(TEXTS, 16, pad=options.get("end_token", 0))
    assert items_of(dataset) == expected
    assert rows_of(feedrate.DataLoader(dataset, 5)) == expected
    assert items_of(pickle.loads(pickle.dumps(dataset))) == expected
    assert dataset.tokens == sum(map(len, TEXTS)) != 16 * len(dataset)


def test_an_index_decides_where_documents_start_unless_an_end_token_is_given(tmp_path):
    path = write_megatron(tmp_path / "a.bin", [[5, END, 6], [7, 8, 9]])
    assert TokenDataset(path, 6)[0]["position_ids"].tolist() == [0, 1, 2, 0, 1, 2]
    assert TokenDataset(path, 6, end_token=END)[0]["position_ids"].tolist() == [0, 1, 0, 1, 2, 3]


def test_without_an_end_token_a_sequence_is_one_document(tmp_path):
    dataset = TokenDataset(write_flat(tmp_path / "a.bin", TEXTS), 40, dtype=np.uint16)
    assert dataset[-2]["position_ids"].tolist() == list(range(40))
    assert "no end_token" in repr(dataset)
    with pytest.raises(InputError, match="Pass end_token="):
        TokenDataset(tmp_path, 40, packing="fit", dtype="uint16")
    with pytest.raises(IndexError):
        dataset[len(dataset)]


@pytest.mark.parametrize("layout", [megatron_shards, llm_c])
@pytest.mark.parametrize("length", [8, 32])
def test_fit_keeps_documents_whole_and_drops_nothing(
    layout, length, tmp_path, either_reader, monkeypatch, caplog
):
    monkeypatch.setattr(packing, "_WINDOW", 25)
    monkeypatch.setattr(finding, "_AT_ONCE", 17)
    source, options = layout(tmp_path)
    dataset = TokenDataset(source, length, packing="fit", **options)
    items, found = items_of(dataset), Counter()
    for ids, labels in chain(*map(parts_of, items)):
        is_padding = max(ids) <= END
        assert labels == ([-100] * len(ids) if is_padding else [-100, *ids[1:]])
        found[tuple(ids)] += not is_padding
    parts = [text[at : at + length] for text in TEXTS for at in range(0, len(text), length)]
    assert +found == Counter(tuple(part) for part in parts if part != [END])
    assert rows_of(feedrate.DataLoader(dataset, 7)) == items
    assert dataset.padding == 1 - sum(map(len, TEXTS)) / (length * len(items))
    assert dataset.split_documents == sum(len(text) > length for text in TEXTS)
    assert ("had to be cut" in caplog.text) == (length == 8)


def test_fit_pads_little_and_plans_once_for_each_state_of_the_files(tmp_path, monkeypatch):
    path = write_flat(tmp_path / "a.bin", documents(600, longest=100))
    dataset = TokenDataset(path, 256, packing="fit", **FLAT)
    assert dataset.padding < 0.01
    with monkeypatch.context() as patch:
        patch.delattr(packing, "fit_documents")
        assert len(TokenDataset(path, 256, packing="fit", **FLAT)) == len(dataset)
    write_flat(path, [[2, 3, 4, END], [5, 6, END], [7, END], [8, 9, END]])
    rows = [item["input_ids"] for item in items_of(TokenDataset(path, 6, packing="fit", **FLAT))]
    assert rows == [[2, 3, 4, END, 7, END], [5, 6, END, 8, 9, END]]


def test_outputs_chooses_the_keys(tmp_path):
    source, options = flat_shards(tmp_path)
    whole = TokenDataset(source, 16, **options)[3]
    for names in (["input_ids"], ["input_ids", "labels"]):
        item = TokenDataset(source, 16, outputs=names, **options)[3]
        torch.testing.assert_close(item, {name: whole[name] for name in names})


def test_a_subclass_gets_its_own_samples_and_draws(tmp_path):
    class Noisy(TokenDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"noise": torch.rand(())}

    source, options = flat_shards(tmp_path)
    dataset, noise = Noisy(source, 16, **options), []
    assert not dataset.is_deterministic
    for loader in (data.DataLoader, feedrate.DataLoader):
        torch.manual_seed(0)
        noise.append(torch.cat([batch["noise"] for batch in loader(dataset, 8)]).tolist())
    assert noise[0] == noise[1]


def test_a_folder_gives_its_training_split(tmp_path, caplog):
    for name, token in (("train.bin", 5), ("val.bin", 6)):
        write_flat(tmp_path / name, [[token] * 4])
    (tmp_path / "input.txt").write_text("The text that they were made from.")
    assert items_of(TokenDataset(tmp_path, 4, **FLAT))[0]["input_ids"] == [5] * 4
    assert "passing over input.txt" in caplog.text
    assert "passing over val.bin" in caplog.text
    assert len(validation := TokenDataset(tmp_path, 4, split="validation", **FLAT)) == 1
    assert validation.sample_path(0) == str(tmp_path / "val.bin")


@linux_only
def test_many_datasets_stay_within_the_limit_on_open_files(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "open_files_limit", lambda: 40)
    for number in range(5):
        write_megatron(tmp_path / f"{number}.bin", TEXTS[number::20])
    datasets, before = [TokenDataset(tmp_path, 16) for _ in range(8)], psutil.Process().num_fds()
    first = list(map(items_of, datasets))
    assert psutil.Process().num_fds() <= before + 10
    assert list(map(items_of, datasets)) == first


def test_a_trillion_tokens_open_and_the_last_is_read(tmp_path):
    for number in range(4):
        path = write_sparse(tmp_path / f"{number}.bin", 250 * 10**9)
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(struct.pack("<H", 77))
    dataset = TokenDataset(tmp_path, 2048, **FLAT)
    assert len(dataset) == 10**12 / 2048
    assert dataset[-1]["input_ids"][-2:].tolist() == [0, 77]


def cut(path, size):
    os.truncate(path, path.stat().st_size - size)


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        file.write(content)


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (lambda p: cut(p, 2), {}, r"a\.bin is damaged or cut short.*a\.idx says"),
        (lambda p: cut(p.with_suffix(".idx"), 8), {}, r"a\.idx is damaged"),
        (lambda p: p.with_suffix(".idx").write_bytes(b"TNTIDX"), {}, "not an index in Megatron's"),
        (lambda p: overwrite(p.with_suffix(".idx"), 17, b"\6"), {}, "the type code 6"),
        (lambda p: overwrite(p.with_suffix(".idx"), -40, b"\x7f" * 8), {}, "document 56 "),
        (lambda p: overwrite(p.with_suffix(".idx"), -40, bytes(8)), {"packing": "fit"}, "damaged"),
        (lambda p: p.with_suffix(".idx").unlink(), {}, r'a\.bin has no header.*dtype="uint16"'),
        (lambda p: (p.with_suffix(".idx").unlink(), cut(p, 1)), FLAT, "no whole number of uint16"),
        (lambda p: write_megatron(p, []), {}, "holds no tokens"),
        (lambda p: write_megatron(p.with_stem("b"), TEXTS, "int32"), {}, r"b\.bin holds int32"),
        (lambda p: write_flat(p.with_stem("b"), TEXTS), {"dtype": "uint16"}, "no .idx file for b"),
        (lambda p: np.save(p.with_name("b"), np.ones(3)), {}, r"b\.npy holds float64"),
        (lambda p: p.with_name("b.npy").write_bytes(b"\x93NUMPY\1\0\2\0{["), {}, "damaged header"),
        (
            lambda p: write_megatron(p, [[3] * 20, [4, -7]], "int32"),
            {},
            r"sequence 1: token 21 of .*a\.bin is -7",
        ),
        (lambda p: None, {"dtype": "uint32"}, r"does not fit .*a\.idx says uint16"),
        (lambda p: None, {"dtype": "float32"}, "dtype must be"),
        (lambda p: None, {"end_token": 70_000}, "70,000 cannot be among"),
        (lambda p: None, {"packing": "best"}, "packing must be"),
        (lambda p: None, {"outputs": ["labels"]}, "outputs must have"),
        (lambda p: None, {"prompt_column": "prompt"}, "has no columns"),
        (lambda p: None, {"split": "test"}, "no split 'test'"),
    ],
)
def test_what_is_wrong_is_named(damage, options, message, tmp_path):
    damage(write_megatron(tmp_path / "a.bin", TEXTS))
    with pytest.raises(InputError, match=message):
        list(feedrate.DataLoader(TokenDataset(tmp_path, 16, **options), 4))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent", "there is no file or folder"),
        ("*.bin", "no file matches"),
        (".", "there is no .bin"),
        ([], "source must be"),
        (["a.bin", "s3://bucket/b.bin"], "must lie in one bucket"),
    ],
)
def test_a_source_without_files_is_refused(source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        TokenDataset(source, 16)


def test_a_file_that_shrinks_while_open_is_an_error_and_no_crash(tmp_path, either_reader):
    dataset = TokenDataset(path := write_sparse(tmp_path / "a.bin", 100_000), 16, **FLAT)
    dataset[0]
    os.truncate(path, 10)
    with pytest.raises(InputError, match=r"sequence 5,000: .*a\.bin has changed"):
        dataset[5000]


@pytest.mark.slow
@pytest.mark.parametrize("packed", ["concat", "fit"])
def test_a_store_gives_what_the_disk_does(packed, tmp_path, bucket):
    megatron_shards(tmp_path / "tokens")
    url = bucket.upload(tmp_path / "tokens")
    expected = items_of(TokenDataset(tmp_path / "tokens", 64, packing=packed))
    for source, loader in [
        (url, feedrate.DataLoader),
        ([f"{url}/a", f"{url}/b.bin"], data.DataLoader),
    ]:
        assert rows_of(loader(TokenDataset(source, 64, packing=packed), 8)) == expected
    assert TokenDataset(f"{url}/b", 16).tokens == sum(map(len, TEXTS[25:]))


@pytest.mark.slow
def test_a_store_is_read_ahead_and_cached_and_an_outage_skips_nothing(tmp_path, bucket):
    write_flat(tmp_path / "tokens/a.bin", TEXTS)
    url, expected = bucket.upload(tmp_path / "tokens"), concatenated(TEXTS, 64)
    dataset = TokenDataset(url, 64, cache_size="1MB", storage_options={"retry_for": 0}, **FLAT)
    before = dataset.traffic.fetched_bytes
    dataset.read_ahead([0, 1, 1])
    wait_for(lambda: dataset.traffic.fetched_bytes == before + 256, 10)
    assert rows_of(feedrate.DataLoader(dataset, 3, sampler=[1, 0, 1])) == [
        expected[n] for n in (1, 0, 1)
    ]
    assert dataset.traffic.fetched_bytes == before + 256
    assert rows_of(feedrate.DataLoader(dataset, 4)) == expected
    fetched, uncached = (
        dataset.traffic.fetched_bytes,
        TokenDataset(url, 64, storage_options={"retry_for": 0}, **FLAT),
    )
    bucket.proxy.fail(1)
    assert rows_of(feedrate.DataLoader(pickle.loads(pickle.dumps(dataset)), 4)) == expected
    assert dataset.traffic.fetched_bytes == fetched
    with pytest.raises(Outage, match=r"a\.bin"):
        list(feedrate.DataLoader(uncached, 4, on_error="skip"))


def test_no_burst_escapes_a_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr("feedrate.loader.epoch.QUICK_SECONDS", 60)
    source, options = npy(tmp_path)
    tokens = TokenDataset(source, 4, **options)

    def bursts_with(timeout):
        with mock.patch("feedrate.loader.scheduler.load_burst", return_value=None) as load_burst:
            list(
                feedrate.DataLoader(
                    tokens, 2, True, num_workers="auto", max_workers=0, timeout=timeout
                )
            )
        return load_burst.called

    assert bursts_with(0)
    assert not bursts_with(60)


@pytest.mark.parametrize("workers", [0, "auto"])
def test_bursts_on_two_threads_give_the_same_batches_and_states(workers, tmp_path, monkeypatch):
    def build():
        torch.manual_seed(0)
        return feedrate.DataLoader(dataset, 2, shuffle=True, num_workers=workers)

    def epoch(loader):
        return [(rows_of([batch]), loader.state_dict()) for batch in loader]

    dataset = TokenDataset(write_megatron(tmp_path / "a.bin", TEXTS, "int32"), 16)
    monkeypatch.setattr("feedrate.loader.autoscaler._TICK_SECONDS", 60)
    monkeypatch.setattr("feedrate.loader.epoch.QUICK_SECONDS", 0)
    expected = epoch(build())
    monkeypatch.setattr("feedrate.loader.epoch.QUICK_SECONDS", 60)
    monkeypatch.setattr("feedrate.loader.bursts._MOST_BATCHES", 4)
    monkeypatch.setattr("feedrate.datasets.tokens.dataset._WORTH_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with (
        mock.patch.object(dataset, "_load", wraps=dataset._load) as load,
        monkeypatch.context() as patch,
    ):
        patch.setattr(TokenDataset, "constant_attributes", dataset.constant_attributes | {"_load"})
        assert epoch(loader := build()) == expected
    assert load.call_count < 0.6 * len(expected) == 0.6 * loader.stats.batches
    (loader := build()).load_state_dict(expected[4][1])
    assert epoch(loader) == expected[5:]
    assert {batch["labels"].untyped_storage().nbytes() for batch in build()} <= {128, 256}
    overwrite(tmp_path / "a.bin", 4 * 16 * 21, b"\xff" * 4)
    with pytest.warns(RuntimeWarning, match="sequence 21: token 336 "):
        kept = rows_of(feedrate.DataLoader(dataset, 2, num_workers=workers, on_error="skip"))
    assert kept == [item for at, item in enumerate(concatenated(TEXTS, 16, pad=0)) if at != 21]
