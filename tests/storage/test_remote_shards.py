"""Tar shards in a store: the same samples as from a disk, and what finding them costs."""

import io
import multiprocessing
import random
import tarfile
import threading

import pytest

import feedrate
from feedrate.errors import InputError
from hf_hub import URL
from layouts import write


def tar(members, kind=tarfile.PAX_FORMAT):
    """A member is bytes, None for a folder, or the name that a link points to."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=kind) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.mtime = 1.5  # As in WebDataset's shards, the fraction takes an extended header.
            if content is None:
                info.type, content = tarfile.DIRTYPE, b""
            elif isinstance(content, str):
                info.type, info.linkname, content = tarfile.SYMTYPE, content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def members(count, size, *, labels=True, lead=""):
    draws, made = random.Random(f"{count}{size}{lead}"), {}
    for n in range(count):
        made[f"{lead}{n:04}.bin"] = draws.randbytes(draws.randint(size // 2, size * 3 // 2))
        made |= {f"{lead}{n:04}.cls": b"%d" % (n % 3)} if labels else {}
    return made


def dali_index(content):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        files = [each for each in archive if each.isfile()]
    samples = {}
    for each in files:
        key, _, extension = each.name.partition(".")
        samples.setdefault(key, []).append(
            f"{extension} {each.offset_data} {each.size} {each.name}"
        )
    return "\n".join([f"v1.2 {len(samples)}", *map(" ".join, samples.values()), ""]).encode()


def opened(source=URL, **options):
    return feedrate.FileDataset(source, bytes, extensions="bin", **options)


def read_all(files):
    loader = feedrate.DataLoader(files, 64, collate_fn=list)
    return [sample for batch in loader for sample in batch]


@pytest.fixture
def check(hub, tmp_path):
    """Pushes files, compares their samples with a disk's, and gives the opening's traffic."""

    def check(files):
        hub.push(files)
        write(tmp_path, files)
        far, near = opened(), opened(tmp_path)
        opening = far.traffic
        assert far._catalog.notes == near._catalog.notes
        assert (far.classes, read_all(far)) == (near.classes, list(near))
        return opening

    return check


@pytest.mark.parametrize("kind", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_large_members_are_skipped(check, kind):
    content = tar(members(200, 100_000), kind)
    opening = check({"s.tar": content})
    assert opening.fetched_bytes < 0.1 * len(content)
    assert opening.requests < 1.2 * 200


def test_headers_are_followed_in_several_places_at_once(hub):
    def hold_the_middle_until_the_end_is_asked_for(request):
        start = int(request.range[6:].partition("-")[0])
        if start > 1_000_000:
            in_time.append(start > 15_000_000 or end_is_asked_for.wait(20))
            end_is_asked_for.set()

    in_time, end_is_asked_for = [], threading.Event()
    hub.push({"s.tar": tar(members(200, 100_000))})
    hub.before_download = hold_the_middle_until_the_end_is_asked_for
    opened()
    assert set(in_time) == {True}


def test_small_members_are_fetched_once_for_the_opening_and_the_epochs(check, hub):
    shards = {f"s-{n}.tar": tar(members(300, 3000, lead=str(n))) for n in range(2)}
    opening = check(shards)
    assert opening.requests < 20
    assert hub.downloaded_bytes == opening.fetched_bytes < 1.02 * sum(map(len, shards.values()))


def test_what_finds_no_room_is_fetched_again_and_said(hub, caplog):
    made = members(300, 3000)
    hub.push({"s.tar": tar(made)})
    files = opened(storage_options={"temp_size": "1.1MB"})
    assert caplog.text.count("more than the temporary folder can keep") == 1
    assert [data for data, _ in read_all(files)] == list(made.values())[::2]


def odd_shards():
    large, small = members(60, 80_000), members(150, 900, lead="x")
    inner = {f"{name}.tar": tar(members(40, 80_000, labels=False)) for name in "ab"}
    decoy = tar(members(20, 3000, lead="decoy"))
    yield "large, then small", tar(large | small | members(60, 80_000, lead="y"))
    yield "small, then large", tar(small | large)
    yield "archives in an archive", tar(inner)
    yield "members that hold headers", tar({f"{n}.bin": decoy for n in range(90)})
    yield "one huge member", tar(large | {"huge.bin": bytes(9_000_000), "huge.cls": b"1"} | small)
    yield "long names", tar(members(60, 80_000, lead="é" * 90), tarfile.GNU_FORMAT)
    texts = {f"{n:04}.txt": b"text " * 5000 for n in range(60)}
    yield "large sidecars", tar(dict(sorted((members(60, 200_000) | texts).items())))


def test_a_wrong_guess_never_changes_the_samples(check):
    for name, content in odd_shards():
        assert check({"s.tar": content}).fetched_bytes < 1.2 * len(content), name


def test_a_cut_or_damaged_shard_is_refused(hub):
    content = tar(members(80, 80_000))
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        at = archive.getmembers()[120].offset
    for spoilt in (content[:at], content[: at - 2000], content[:at] + b"?" + content[at + 1 :]):
        hub.push({"s.tar": spoilt, "s.idx": dali_index(content)})
        with pytest.raises(InputError, match=r"s\.tar: .* A shard must be whole"):
            opened()


@pytest.mark.parametrize("name", ["s.idx", "s.tar.idx"])
@pytest.mark.parametrize("size", [2000, 80_000])
def test_dalis_index_spares_the_headers(check, name, size):
    plain = {"a": None} | members(100, size, labels=False, lead="a/")
    plain |= {"b": None, "b/link.bin": "../a/0001.bin", "empty": None}
    content = tar(plain | members(100, size, labels=False, lead="b/"))
    opening = check({"s.tar": content, name: dali_index(content)})
    assert opening.requests < 20
    assert opening.fetched_bytes < 70_000


def test_with_sidecars_an_index_leaves_a_request_for_each_sample(check):
    content = tar(members(200, 100_000))
    opening = check({"s.tar": content, "s.idx": dali_index(content)})
    assert opening.requests <= 210
    assert opening.fetched_bytes < 0.05 * len(content)


def test_an_index_that_does_not_fit_is_passed_over(check):
    made = members(40, 80_000, labels=False)
    content = tar(made)
    for index in [
        dali_index(tar(dict(reversed(made.items())))),
        dali_index(tar({f"1{name[1:]}": data for name, data in made.items()})),
        dali_index(tar(dict(list(made.items())[:20]))),
        dali_index(content)[:-300],
        dali_index(content).replace(b"0007.bin", b"00 7.bin"),
        b"v1.2 0\n",
        b"v1.2 1\nbin 1536 -512 0000.bin\n",
        b"\xff\x00MMIDIDX",
    ]:
        check({"s.tar": content + bytes(len(index)), "s.idx": index})  # Each is a new version.


def test_only_new_shards_are_scanned_whatever_the_options(hub):
    hub.push({"s-0.tar": tar(members(20, 80_000))})
    opened()
    hub.push({"s-1.tar": (new := tar(members(20, 80_000, lead="x")))})
    hub.downloads.clear()
    assert len(opened(target="cls")) == 40
    assert [hub.blobs[path[1:]] for path in {each.path for each in hub.downloads}] == [new]
    hub.downloads.clear()
    opened(rescan=True)
    assert len({each.path for each in hub.downloads}) == 2


def test_ranks_scan_each_shard_once_and_share_its_bytes(hub, cache):
    shards = {f"s-{n}.tar": tar(members(20, 3000, lead=str(n))) for n in range(6)}
    hub.push(shards)
    hub.delay, context = 0.1, multiprocessing.get_context("fork")
    together = context.Barrier(3, timeout=60)

    def rank():
        together.wait()
        files = opened()
        together.wait()
        assert len(read_all(files)) == 120

    ranks = [context.Process(target=rank) for _ in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * 3
    assert hub.downloaded_bytes == sum(map(len, shards.values()))
    assert not list(cache.rglob("*.lock"))
