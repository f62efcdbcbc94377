import os
import pickle
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import feedrate
import support
from feedrate.datasets import reading
from feedrate.errors import InputError
from feedrate.media.audio import libraries
from feedrate.media.mediums.audio import MEDIUM
from layouts import json_lines, tar, write
from recordings import decode, recording
from tables import UNCOMPRESSED, media_table, write_parquet

KINDS = ["PCM_16.flac", "PCM_16.wav", "av.mp3", "aac.m4a"]
NAMES = [f"{'ab'[i // 4]}/{i}.{KINDS[i % 4]}" for i in range(8)]
FILES = {name: recording(0.5 + i / 8, i, kind=KINDS[i % 4]) for i, name in enumerate(NAMES)}
SECONDS = [0.5 + i / 8 for i in range(8)]
WHOLE = [decode(file)[0][:, : round(s * 16_000)] for file, s in zip(FILES.values(), SECONDS)]  # noqa: B905
QUIET = {"progress": False}


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "speech", FILES)
    return tmp_path / "speech"


@pytest.fixture
def headers_read(monkeypatch):
    calls, index = [], type(MEDIUM).index
    monkeypatch.setattr(type(MEDIUM), "index", lambda *a: calls.append(1) or index(*a))
    return calls


def talks(folder, rows):
    write(folder, {"talk.flac": recording(4), "m.json": json_lines(rows)})
    return folder / "m.json", decode(recording(4))[0]


def as_tar(folder):
    members = {f"{i}.{name.rpartition('.')[2]}": FILES[name] for i, name in enumerate(NAMES)}
    labels = {f"{i}.cls": str(i // 4) for i in range(8)}
    write(folder.parent, {"a.tar": tar(dict(sorted((members | labels).items())))})
    return folder.parent / "a.tar"


def as_parquet(folder):
    table = media_table(list(FILES.values()), [i // 4 for i in range(8)], medium="Audio")
    table = table.set_column(0, "audio", [[{"bytes": FILES[n], "path": n} for n in NAMES]])
    return write_parquet(folder.parent / "a.parquet", table, **UNCOMPRESSED)


def as_manifest(folder):
    rows = [{"audio_filepath": name, "label": name[0]} for name in NAMES]
    write(folder, {"m.json": json_lines(rows)})
    return folder / "m.json"


@pytest.mark.parametrize("make", [Path, as_tar, as_parquet, as_manifest])
@pytest.mark.parametrize("pcm", [None, False, True])
def test_every_source_and_its_pack_give_the_same_samples(folder, tmp_path, make, pcm):
    source = make(folder)
    if pcm is not None:
        source = feedrate.pack(source, tmp_path / "pack", pcm=pcm, shuffle=pcm, **QUIET)
        assert "7.5 s of audio" in str(source)
    dataset = pickle.loads(pickle.dumps(feedrate.AudioDataset(source)))
    assert (dataset.sample_rate, dataset.durations.tolist()) == (16_000, SECONDS)
    rows = feedrate.Dataset(source)
    (column,) = (name for name, each in rows.features.items() if each.medium == "audio")
    for index, whole in enumerate(WHOLE):
        np.testing.assert_array_equal(dataset[index][0], whole)
        np.testing.assert_array_equal(rows[index][column].read(0.25, 0.5), whole[:, 4000:8000])
    assert dataset.targets == [0] * 4 + [1] * 4


def test_a_store_and_a_cache_serve_a_filtered_bucketed_epoch(folder, bucket, tmp_path):
    url, options = bucket.upload(folder), {"where": {"label": "b"}, "cache_dir": tmp_path / "kept"}
    for is_first in (True, False):
        dataset = feedrate.AudioDataset(url, sample_rate=16_000, **options)
        batches = feedrate.BucketSampler(dataset.durations, 3)
        loader = feedrate.DataLoader(
            dataset, batch_sampler=batches, collate_fn=feedrate.PadCollate()
        )
        lengths = sorted(length / 16_000 for *_, each in loader for length in each.tolist())
        assert lengths == SECONDS[4:]
        assert bool(dataset.traffic.fetched_bytes) == is_first


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_segment_of_a_long_recording_fetches_only_its_part(
    bucket, tmp_path, monkeypatch, is_packed
):
    monkeypatch.setattr(reading, "_LARGEST_WHOLE", 500_000)
    write(tmp_path / "long", {"a.wav": (file := recording(60, kind="PCM_16.wav"))})
    source = (
        feedrate.pack(tmp_path / "long", tmp_path / "p", **QUIET)
        if is_packed
        else tmp_path / "long"
    )
    dataset = feedrate.AudioDataset(bucket.upload(Path(source)), duration=1, start=40)
    ((batch, _),) = feedrate.DataLoader(dataset, 1, num_workers=1)
    np.testing.assert_array_equal(batch[0], decode(file)[0][:, 640_000:656_000])
    assert dataset.traffic.fetched_bytes < len(file) / 8


@pytest.mark.parametrize(
    ("first", "second", "value"), [("offset", "duration", 1), ("start", "end", 3)]
)
def test_a_manifests_rows_are_segments_which_share_one_record(tmp_path, first, second, value):
    times = [{first: 2.0, second: value}, {first: 3.5}, {second: 0.25}, {first: 3.0, second: 3.3}]
    times[3][second] = 1.3 if second == "duration" else 4.3  # It runs a little past the end.
    manifest, whole = talks(tmp_path, [{"audio_filepath": "talk.flac", **each} for each in times])
    pack = feedrate.pack(manifest, tmp_path / "pack", pcm=True, **QUIET)
    assert (pack.samples, pack.size_bytes) == (4, 44 + 2 * whole.size)
    for source in (manifest, pack):
        dataset = feedrate.AudioDataset(source)
        assert dataset.durations == pytest.approx([1, 0.5, 0.25, 1.3])
        for index, (start, stop) in enumerate([(32_000, 48_000), (56_000, None), (0, 4000)]):
            np.testing.assert_array_equal(dataset[index][0], whole[:, start:stop])
        assert dataset[3][0].shape == (1, 16_000)
        np.testing.assert_array_equal(
            feedrate.AudioDataset(source, duration=0.5, start=0.25)[0][0], whole[:, 36_000:44_000]
        )
        with pytest.raises(InputError, match="its segment has nothing from 1 s on"):
            feedrate.AudioDataset(source, start=1)[2]
        files = feedrate.AudioDataset(source, segments=False)
        assert (files[1][0].shape, files.durations.tolist()) == (whole.shape, [4] * 4)


@pytest.mark.parametrize(("first", "second"), [("onset", "offset"), ("begin_time", "end_time")])
def test_a_segments_times_have_several_names(tmp_path, first, second):
    row = {"audio_filepath": "talk.flac", first: 1, second: 2.5, "label": "speech"}
    manifest, whole = talks(tmp_path, [row])
    np.testing.assert_array_equal(feedrate.AudioDataset(manifest)[0][0], whole[:, 16_000:40_000])


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        ({"start": 0, "stop": 16_000}, "lasts 4 s, but m.json, line 1 gives a segment up to 16000"),
        ({"offset": 5}, "nothing from 5 s on"),
        ({"offset": -1}, "line 1: 'offset' is -1"),
        ({"start": 2, "end": 1}, "line 1: the segment from 2 s to 1 s is empty"),
        ({"end": 2}, "has the column 'end', but none called start"),
        ({"start": "00:01"}, "'start' does not hold numbers"),
    ],
)
def test_a_segment_that_the_file_lacks_is_an_error(tmp_path, times, cause):
    manifest, _ = talks(tmp_path, [{"audio_filepath": "talk.flac", **times}])
    with pytest.raises(InputError, match=cause):
        feedrate.AudioDataset(manifest)[0]


@pytest.mark.parametrize(
    ("times", "cause"),
    [("#REF!,3", "'start' is '#REF!'"), ("2,#N/A", "'end' is '#N/A'")],
)
def test_a_failed_formula_is_no_edge_of_the_file(tmp_path, times, cause):
    rows = f"path,start,end,label\ntalk.flac,,1.5,a\ntalk.flac,1,2,a\ntalk.flac,{times},b\n"
    write(tmp_path, {"talk.flac": recording(4), "m.csv": rows.encode()})
    with pytest.raises(InputError, match=f"line 4: {cause}"):
        feedrate.AudioDataset(tmp_path / "m.csv")
    assert len(feedrate.AudioDataset(tmp_path / "m.csv", segments=False)) == 3


def test_segments_of_one_file_are_cached_once(tmp_path):
    rows = [{"audio_filepath": "talk.flac", "offset": at, "duration": 1} for at in range(4)]
    manifest, whole = talks(tmp_path, rows)
    dataset = feedrate.AudioDataset(manifest, cache_dir=tmp_path / "kept")
    np.testing.assert_array_equal(
        torch.cat([dataset[at][0] for at in (3, 2, 1, 0)][::-1], 1), whole
    )
    assert (dataset.traffic.misses, dataset.traffic.hits) == (1, 3)


def test_durations_come_from_the_manifest_or_from_each_header_once(folder, tmp_path, headers_read):
    def read(source, **options):
        dataset = feedrate.AudioDataset(source, sample_rate=8000, **options)
        headers_read.clear()
        return dataset.durations.tolist(), len(headers_read)

    assert read(folder, where={"label": "a"}) == (SECONDS[:4], 4)
    assert [read(folder), read(folder)] == [(SECONDS, 4), (SECONDS, 0)]
    write(folder, {NAMES[0]: recording(2)})
    assert read(folder) == ([2, *SECONDS[1:]], 1)
    assert read(folder, rescan=True)[1] == 8
    assert read(feedrate.pack(folder, tmp_path / "pack", **QUIET))[1] == 0
    manifest, _ = talks(tmp_path, [{"audio_filepath": "talk.flac", "duration": 3.99}])
    assert read(manifest) == ([3.99], 0)
    assert feedrate.AudioDataset(manifest)[0][0].shape == (1, 64_000)
    write(folder, {"m.csv": f"path,duration\n{NAMES[1]},3.5\n{NAMES[0]},#N/A\n".encode()})
    assert read(folder / "m.csv") == ([3.5, 2], 1)


def test_mixed_rates_are_an_error_until_a_rate_is_given(tmp_path):
    write(
        tmp_path,
        {f"{i:02}.flac": recording(0.1, rate=8000 if i == 1 else 16_000) for i in range(30)},
    )
    dataset, cause = feedrate.AudioDataset(tmp_path), "01.flac' has a sample rate of 8,000 Hz"
    for use in (lambda: dataset[1], lambda: dataset.durations):
        with pytest.raises(InputError, match=cause):
            use()
    with pytest.raises(InputError, match="Pass sample_rate="):
        feedrate.AudioDataset(tmp_path, where={"path": ["00.flac", "01.flac"]})
    assert {x.shape for x, _ in feedrate.AudioDataset(tmp_path, sample_rate=4000)} == {(1, 400)}


def test_a_resampled_pack_gives_what_resampling_its_source_does(folder, tmp_path):
    assert (
        "at 8,000 Hz"
        in feedrate.pack(folder, tmp_path / "pack", pcm=True, sample_rate=8000).summary
    )
    packed = feedrate.AudioDataset(tmp_path / "pack")
    assert torch.equal(packed[2][0], feedrate.AudioDataset(folder, sample_rate=8000)[2][0])
    with pytest.raises(InputError, match=r"pack of audio files.*AudioDataset"):
        feedrate.ImageDataset(tmp_path / "pack")
    for options in ({"max_side": 9}, {"sample_rate": 8000}, {"medium": "smell"}):
        with pytest.raises(InputError, match=next(iter(options))):
            feedrate.pack(folder, tmp_path / "other", **options)


def test_a_stored_pack_of_audio_opens():
    dataset = feedrate.AudioDataset(Path(__file__).parents[1] / "formats/pack-2/audio")
    assert (dataset.sample_rate, dataset.durations.tolist()) == (8000, [0.001, 0.0005])
    assert [(x * 2**15).tolist() for x, _ in dataset] == [[[*range(8)]], [[*range(8, 12)]]]
    assert dataset.targets == ["one", "two"]


@pytest.mark.parametrize("workers", [0, 2])
def test_random_segments_are_parts_of_the_whole_and_the_same_under_both_loaders(folder, workers):
    dataset, epochs = feedrate.AudioDataset(folder, duration=0.75), []
    dataset[2]  # A decoder has run in the process that forks.
    for kind in (torch.utils.data.DataLoader, feedrate.DataLoader):
        torch.manual_seed(0)
        epochs.append(torch.cat([batch for batch, _ in kind(dataset, 3, num_workers=workers)]))
    assert torch.equal(*epochs)
    np.testing.assert_array_equal(epochs[0][0], np.pad(WHOLE[0], [(0, 0), (0, 4000)]))
    starts = []
    for found, whole in zip(epochs[0][3:, 0].numpy(), WHOLE[3:], strict=True):
        places = np.flatnonzero(whole[0] == found[0])
        starts += [at for at in places if np.array_equal(whole[0, at : at + 12_000], found)]
    assert len(set(starts)) == 5
    unpadded = feedrate.AudioDataset(folder, duration=0.75, pad=False)
    assert [x.shape[1] / 16_000 for x, _ in unpadded] == unpadded.durations.tolist()


def spelled(label):
    return [label] * (1 + label)


@pytest.mark.parametrize("options", [{}, {"duration": 0.9, "pad": False, "sample_rate": 8000}])
def test_decoding_into_a_padded_batch_gives_what_padding_the_samples_does(
    folder, monkeypatch, options
):
    dataset = feedrate.AudioDataset(folder, target_transform=spelled, **options)
    subset, collate = (
        torch.utils.data.Subset(dataset, [7, 0, 2, 5]),
        feedrate.PadCollate({1: -1}, multiple=7),
    )
    torch.manual_seed(0)
    (expected,) = torch.utils.data.DataLoader(subset, 4, collate_fn=collate)
    monkeypatch.setattr(dataset, "_decode", None)
    torch.manual_seed(0)
    (found,) = feedrate.DataLoader(subset, 4, collate_fn=collate)
    assert [each.tolist() for each in found] == [each.tolist() for each in expected]


def test_transforms_and_mono_apply(tmp_path):
    write(tmp_path, {"a/0.flac": (file := recording(0.2, channels=2)), "a/1.flac": recording(0.2)})
    dataset = feedrate.AudioDataset(tmp_path, torch.neg, mono=True, target_transform=str)
    np.testing.assert_array_equal(dataset[0][0][0], -decode(file)[0].mean(0))
    assert dataset[0][1] == "0"
    with pytest.raises(InputError, match="mono=True"):
        feedrate.PadCollate()(list(feedrate.AudioDataset(tmp_path)))


def test_bad_files_are_named_and_can_be_skipped(folder, tmp_path, caplog):
    write(folder, {NAMES[0]: b"", NAMES[4]: FILES[NAMES[4]][:9000]})
    write(folder, {f"c/{i}.flac": FILES[NAMES[0]] for i in range(40)})
    dataset = feedrate.AudioDataset(folder)
    with pytest.raises(InputError, match=r"sample 0 \(.*0.PCM_16.flac'\): the file is empty"):
        dataset[0]
    with pytest.raises(InputError, match=r"sample 4 \(.*4.PCM_16.flac'\): the file is cut short"):
        dataset[4]
    batches = {"batch_sampler": feedrate.BucketSampler(dataset.durations, 4)}
    assert "Cannot read the header of 1 recording" in caplog.text
    loader = feedrate.DataLoader(
        dataset, **batches, collate_fn=feedrate.PadCollate(), on_error="skip"
    )
    assert sum(len(labels) for _, labels, _ in loader) == 46
    pack = feedrate.pack(folder, tmp_path / "pack", on_error="skip", **QUIET)
    assert (len(pack.skipped), feedrate.AudioDataset(pack).durations[0]) == (2, SECONDS[1])


def test_wav_needs_no_extra_and_flac_says_which(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "feedrate.media.audio.ffmpeg", raising=False)
    monkeypatch.setattr(libraries, "_imported", libraries._imported.__wrapped__)
    dataset = feedrate.AudioDataset(folder, sample_rate=16_000)
    assert dataset[1][0].shape == WHOLE[1].shape
    for use in (lambda: dataset[0], lambda: dataset.durations):
        with pytest.raises(InputError, match=r'needs av. .*"feedrate\[audio\]"'):
            use()


@support.linux_only
def test_no_file_or_thread_stays_open(folder):
    dataset, process = feedrate.AudioDataset(folder, duration=0.2), psutil.Process()
    before = process.num_fds(), len(os.listdir("/proc/self/task"))
    assert len(list(dataset)) == 8
    assert process.num_fds() <= before[0]
    assert len(os.listdir("/proc/self/task")) <= before[1]
