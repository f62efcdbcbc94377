"""CIFAR-10 (Krizhevsky, Nair and Hinton) as one JPEG an image, which is how the paper stores it."""

import hashlib
import io
import pickle
import tarfile
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from feedrate.errors import InputError, RunError
from feedrate.system.own_folder import cache_folder, digest, filling, is_complete

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
MD5 = "c58f30108f718f92721af3b95e74349a"
CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
_ARCHIVE = "cifar-10-python.tar.gz"
_MAX_DOWNLOAD_BYTES = 400_000_000
_PAPER_SAMPLES = 45_000  # The paper holds the other 5,000 back for validation.


def downloaded() -> Path:
    """Return the class folders. The first call downloads them from the authors' site."""
    folder = cache_folder("data") / "cifar10"
    if not is_complete(folder):
        try:
            with urllib.request.urlopen(URL, timeout=30) as response:
                archive = response.read(_MAX_DOWNLOAD_BYTES)
        except (OSError, HTTPException) as error:
            raise RunError(
                f"cannot download {URL}: {getattr(error, 'reason', error)}. Give the path of a "
                f"copy in place of `cifar10`: class folders, {_ARCHIVE}, or its unpacked folder."
            ) from None
        if hashlib.md5(archive, usedforsecurity=False).hexdigest() != MD5:
            raise RunError(f"the download of {URL} has the wrong checksum. Try again.")
        _write_class_folders(_batches_in(archive), folder)
    return folder


def from_original_files(path: Path) -> Path | None:
    """Return class folders made from the authors' archive or batch files, if `path` has those."""
    places = (path / "cifar-10-batches-py", path)
    files = next((found for p in places if (found := sorted(p.glob("data_batch_[1-5]")))), [])
    archive = next((p for p in (path, path / _ARCHIVE) if p.name == _ARCHIVE and p.is_file()), None)
    if not (sources := files or ([archive] if archive else [])):
        return None
    stamps = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in sources]
    folder = cache_folder("data") / f"cifar10-{digest(stamps)}"
    if not is_complete(folder):
        contents = (source.read_bytes() for source in sources)
        _write_class_folders(contents if files else _batches_in(next(contents)), folder)
    return folder


def _batches_in(archive: bytes) -> Iterator[bytes]:
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in sorted(tar.getmembers(), key=lambda each: each.name):
            if "data_batch_" in member.name and (file := tar.extractfile(member)):
                yield file.read()


def _write_class_folders(batches: Iterator[bytes], folder: Path) -> None:
    with filling(folder):
        for name in CLASSES:
            (folder / name).mkdir()
        for index, (pixels, label) in zip(range(_PAPER_SAMPLES), _images(batches), strict=False):
            Image.fromarray(pixels).save(folder / label / f"{index:05}.jpg")


def _images(batches: Iterator[bytes]) -> Iterator[tuple[Any, str]]:
    try:
        for content in batches:
            batch = _ArraysOnly(io.BytesIO(content), encoding="latin1").load()
            pixels = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            yield from zip(pixels, [CLASSES[label] for label in batch["labels"]], strict=True)
    except Exception as error:  # Damaged pickles and archives raise errors of every kind.
        raise InputError(f"the CIFAR-10 files are damaged ({error}). Fetch them again.") from None


class _ArraysOnly(pickle.Unpickler):
    """The batches are pickles, and a pickle may otherwise run any code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if module.endswith("core.multiarray") and name == "_reconstruct":
            return np.empty(0).__reduce__()[0]
        raise pickle.UnpicklingError(f"{module}.{name} has no place in them")
