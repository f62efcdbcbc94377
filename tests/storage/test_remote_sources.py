"""A URL gives what the same files give from a disk."""

import json
import pickle
import tarfile

import pytest
import torch
from torch.utils import data
from torchvision import transforms as T

import feedrate
from feedrate.errors import InputError, RunError
from layouts import write_voc, write_yolo
from stores import KEY, SECRET, needs_minio
from support import write_classes, write_coco, write_image

WRITERS = {"yolo": write_yolo, "voc": write_voc}


def contents(source, **options):
    files = feedrate.FileDataset(source, bytes, **options)
    return files.classes, [(file, repr(target)) for file, target in files]


def write_shards(root):
    for shard in range(2):
        with tarfile.open(root / f"part-{shard}.tar", "w") as tar:
            for i in range(4):
                image = write_image(root.parent / "loose" / f"{shard}{i}.jpg", seed=4 * shard + i)
                image.with_suffix(".cls").write_text(str(i % 2))
                for path in (image, image.with_suffix(".cls")):
                    tar.add(path, path.name)


def write_source(kind, root):
    """The name of the source under `root`."""
    root.mkdir()
    if kind == "folders":
        write_classes(root / "train", ("a #1 100%", "café?+"))
        write_image(root / "train/café?+/deep/er/x.jpg")
        write_image(root / "train/café?+/.thumbnails/x.jpg")
    elif kind == "manifest":
        write_classes(root / "images")
        (root / "lists").mkdir()
        (root / "lists/a.csv").write_text(
            "path,label\n../images/Cat/0.jpg,x\n../images/dog/1.jpg,y"
        )
        return "/lists/a.csv"
    elif kind == "coco":
        write_coco(root)
    elif kind in WRITERS:
        WRITERS[kind](root, [[("dog", [8, 8, 24, 32])], []], ["cat", "dog"])
    elif kind == "pack":
        images = write_classes(root.parent / "images")
        feedrate.pack(images, root / "p", shard_size=4000, progress=False)
        return "/p/"
    else:
        write_shards(root)
        return "/part-{0..1}.tar" * (kind == "named shards")
    return ""


@pytest.mark.parametrize(
    "kind", ["folders", "manifest", "coco", *WRITERS, "pack", "shards", "named shards"]
)
def test_every_source_reads_as_from_a_disk(kind, bucket, tmp_path):
    name = write_source(kind, tmp_path / "data")
    url = bucket.upload(tmp_path / "data", "my sets/#1")
    assert contents(url + name) == contents(f"{tmp_path}/data{name}")


def test_masks_and_files_may_lie_in_a_store(bucket, tmp_path):
    for name in ("images/a.jpg", "masks/a.png"):
        write_image(tmp_path / "data" / name)
    url = bucket.upload(tmp_path / "data")
    (tmp_path / "list.txt").write_text("a.jpg")
    near = feedrate.ImageDataset(tmp_path / "data", masks="masks")[0][1]
    for far in (
        feedrate.ImageDataset(url, masks="masks", cache_size="1MB"),
        feedrate.ImageDataset(
            tmp_path / "list.txt", file_root=f"{url}/images", masks=f"{url}/masks"
        ),
    ):
        assert torch.equal(next(iter(feedrate.DataLoader(far, collate_fn=list)))[0][1], near)


def test_two_splits_of_one_source_share_a_cache_in_peace(bucket, tmp_path):
    bucket.put({"d/train/0": b"train", "d/val/0": b"val"})
    for hits in (0, 1):
        for split in ("train", "val"):
            files = feedrate.FileDataset(f"{bucket.url}/d", bytes, split=split, cache_dir=tmp_path)
            assert (files[0][0], files.traffic.hits) == (split.encode(), hits)


def test_a_manifest_may_give_whole_addresses(bucket):
    bucket.put({"set/x/0.bin": b"0", "set/list.csv": f"path\n{bucket.url}/set/x/0.bin".encode()})
    assert contents(f"{bucket.url}/set/list.csv")[1] == [(b"0", "-1")]


def test_long_listings_are_paged_and_markers_passed_over(bucket):
    bucket.put({f"d/{i:04}": b"x" for i in range(1005)} | {"d/": b"", "d/e_$folder$": b""})
    bucket.put({"d-other/0": b"x", "top/a/": b"", "top/a/empty": b""})
    assert len(feedrate.FileDataset(f"{bucket.url}/d", bytes)) == 1005
    assert contents(f"{bucket.url}/top") == (["a"], [(b"", "0")])


def test_shards_are_fetched_for_their_listing_only_once(bucket, tmp_path):
    write_source("shards", tmp_path / "data")
    url = bucket.upload(tmp_path / "data")
    first, second = (feedrate.ImageDataset(url) for _ in range(2))
    assert second.traffic.fetched_bytes == 0 < first.traffic.fetched_bytes
    bucket.put({"data/part-1.tar": (tmp_path / "data/part-0.tar").read_bytes()})
    assert feedrate.ImageDataset(url).traffic.fetched_bytes > 0
    assert contents(url)[1][:4] == contents(url)[1][4:]


def test_an_overwritten_object_is_never_mixed_in(bucket, tmp_path):
    bucket.put({"d/0": b"old", "d/1": b"old"})
    before = feedrate.FileDataset(f"{bucket.url}/d", bytes, cache_dir=tmp_path)
    assert before[0][0] == b"old"
    bucket.put({"d/0": b"new", "d/1": b"new"})
    assert before[0][0] == b"old"
    with pytest.raises(OSError, match=r"sample 1 \('s3://.*/d/1'\): it has changed"):
        before[1]
    assert contents(f"{bucket.url}/d", cache_dir=tmp_path)[1] == [(b"new", "-1")] * 2


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [data.DataLoader, feedrate.DataLoader])
def test_workers_start_after_the_parent_has_read(kind, method, bucket, tmp_path):
    url = bucket.upload(write_classes(tmp_path, each=8))
    far, near = (feedrate.ImageDataset(source, T.ToTensor()) for source in (url, tmp_path))
    assert torch.equal(pickle.loads(pickle.dumps(far))[0][0], far[0][0])
    loaded = kind(far, 4, num_workers=2, multiprocessing_context=method, timeout=100)
    for ours, theirs in zip(loaded, data.DataLoader(near, 4), strict=True):
        assert all(map(torch.equal, ours, theirs))
    assert far.traffic.misses == 18


def test_a_pack_is_made_from_a_url(bucket, tmp_path):
    url = bucket.upload(write_classes(tmp_path / "images"))
    for name, source in (("far", url), ("near", tmp_path / "images")):
        feedrate.pack(source, tmp_path / name, progress=False)
    assert contents(tmp_path / "far") == contents(tmp_path / "near")


def test_mistakes_are_named(bucket):
    bucket.put({"d/0": b"x"})
    for url, options, message in [
        ("s3://no-such-bucket/d", {}, "no such bucket"),
        (f"{bucket.url}/e", {}, f"nothing at {bucket.url}/e"),
        (f"{bucket.url}/d", {"endpoint_ulr": "x"}, "Did you mean endpoint_url"),
        (f"{bucket.url}/d", {"profile": "absent"}, r"profile \(absent\)"),
        (f"{bucket.url}/d", {"key": "only"}, "both key and secret"),
        (f"{bucket.url}/d", {"timeout": "soon"}, "timeout must be a time"),
        (f"{bucket.url}/d", {"endpoint_url": "http://a:b@127.0.0.1"}, "holds a login"),
        ("ftp://host/d", {}, "cannot read ftp://"),
    ]:
        with pytest.raises(InputError, match=message):
            contents(url, storage_options=options)
    bucket.proxy.stop()
    with pytest.raises(RunError, match=f"no reply from {bucket.proxy.endpoint}"):
        contents(f"{bucket.url}/d", storage_options={"retry_for": 0.1})


@needs_minio
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "nobody", "secret": "hush-hush"}, "does not know the access key"),
        ({"key": KEY, "secret": "hush-hush"}, "secret key is wrong"),
        ({"anon": True}, "access is denied"),
    ],
)
def test_a_wrong_key_is_named_and_not_shown(options, message, bucket):
    with pytest.raises(InputError, match=message) as refusal:
        contents(f"{bucket.url}/d", storage_options=options)
    assert "hush" not in str(refusal.value)


@needs_minio
def test_a_public_pack_needs_no_credentials_and_no_listing(bucket, tmp_path, monkeypatch):
    name = write_source("pack", tmp_path / "data")
    url = bucket.upload(tmp_path / "data") + name
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    rule["Resource"] = f"arn:aws:s3:::{bucket.name}/*"
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    bucket.client.put_bucket_policy(Bucket=bucket.name, Policy=policy)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert contents(url) == contents(tmp_path / "data/p")
    with pytest.raises(InputError, match="no AWS credentials were found"):
        contents(f"{bucket.url}/data")


@pytest.fixture
def profile(bucket, tmp_path, monkeypatch):
    def write(text):
        (tmp_path / "config").write_text(f"[profile mine]\n{text}\n")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "mine")
    bucket.put({"d/0": b"x"})
    return write


def test_a_profile_is_read_again_once_its_keys_have_expired(profile, bucket):
    keys = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\nregion = "
    profile(keys + "us-east-1")
    files = feedrate.FileDataset(f"{bucket.url}/d", bytes, storage_options={"retry_for": 0.5})
    bucket.proxy.fault = lambda request: "400 ExpiredToken" if f"={KEY}/" in request else None
    with pytest.raises(OSError, match="credentials have expired"):
        files[0]
    role = {"RoleArn": "arn:aws:iam::123456789012:role/r", "RoleSessionName": "test"}
    made = bucket.server.client("sts").assume_role(**role)["Credentials"]
    profile(
        "aws_access_key_id = {AccessKeyId}\naws_secret_access_key = {SecretAccessKey}\n"
        "aws_session_token = {SessionToken}".format(**made)
    )
    assert files[0][0] == b"x"
