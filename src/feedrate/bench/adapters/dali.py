"""NVIDIA DALI on the CPU: a graph of native operators, whose decoder reads only what is cropped."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from feedrate.bench.adapter import Adapter, ImageWorkload, Settings, Space


def is_readable(path: str) -> bool:
    """DALI has no decoder for GIF, and fails on some kinds of BMP and TIFF."""
    with contextlib.suppress(OSError), Image.open(path) as image:
        return image.format in ("JPEG", "MPO", "PNG", "WEBP")
    return True  # What to do with a broken file is for DALI to say.


def window_around_boxes(data: ImageWorkload, index: Any, far: Any) -> tuple[Any, Any]:
    """The recipe's crop as two corners. DALI's own `random_bbox_crop` would cut or drop boxes."""
    from nvidia.dali import fn, math, types

    # Each image's hull, as pixels plus a share of its size. With no boxes it is the middle half.
    hulls = np.zeros((len(data), 2, 2, 2), np.float32)
    for i in data.kept():
        if len(corners := np.reshape(data.target(i), (-1, 5))[:, :4].reshape(-1, 2)):
            hulls[i, 0] = corners.min(0), corners.max(0)
        else:
            hulls[i, 1] = [[0.25], [0.75]]
    own = types.Constant(hulls, device="cpu")[index[0]]
    inner = math.clamp(own[0] + own[1] * far, 0.0, far)
    near_share, far_share = (fn.random.uniform(range=(0, 1), shape=2) for _ in range(2))
    start = math.min(math.floor(inner[0] * near_share), far - 1)
    return start, math.max(math.ceil(far - (far - inner[1]) * far_share), start + 1)


def follow_window(data: ImageWorkload, index: int, window: Any, flip: bool) -> dict[str, Any]:
    import torch

    start, end = window
    rows = np.array(data.target(index), np.float32).reshape(-1, 5)
    shares = ((rows[:, :4].reshape(-1, 2, 2) - start) / (end - start)).clip(0, 1)
    if flip:
        shares[..., 0] = 1 - shares[:, ::-1, 0]
    boxes = torch.from_numpy(shares.reshape(-1, 4) * data.recipe.size)
    return {"boxes": boxes, "labels": torch.from_numpy(rows[:, 4].astype(np.int64))}


def read_s3(url: str, **options: Any) -> tuple[Any, Any]:
    """Let DALI list the objects. Given their names, it would ask for their sizes one by one."""
    from nvidia.dali import fn, types

    root, _, folder = url.rpartition("/")
    file, _ = fn.readers.file(file_root=root, dir_filters=folder, file_filters="*", **options)
    # The label is now the folder's, so the index comes from the nine digits of the name.
    name = fn.get_property(file, key="source_info")[len(folder) + 1 :][:9]
    digits = fn.cast(name, dtype=types.INT32) - ord("0")
    places = types.Constant(10 ** np.arange(9, dtype=np.int32)[::-1], device="cpu")
    return file, fn.reductions.sum(digits * places, keep_dims=True)


def graph(
    data: ImageWorkload, reader: Any, order_seed: int, dont_use_mmap: bool
) -> tuple[Any, ...]:
    """Images and their indices; and for detection, each one's window and flip."""
    from nvidia.dali import fn, types

    recipe, boxed = data.recipe, []
    mean, std = [255 * m for m in recipe.mean], [255 * s for s in recipe.std]
    file, index = reader(
        dont_use_mmap=dont_use_mmap,
        shard_id=data.rank,
        num_shards=data.ranks,
        shuffle_after_epoch=True,
        shuffle_after_epoch_seed=order_seed,
        pad_last_batch=True,  # Or the last batch would take samples from the next epoch.
    )
    flip = fn.random.coin_flip() if recipe.flips else 0
    as_stored = {"adjust_orientation": False}  # No other decoder here turns an image by its EXIF.
    shape = fn.peek_image_shape(file, dtype=types.FLOAT, **as_stored)[:2]
    if recipe.crop == "random-resized":
        image = fn.decoders.image_random_crop(file, **as_stored)
    elif recipe.crop == "centre":
        side = fn.reductions.min(shape) * (recipe.size / recipe.shorter_side) + 0.5
        image = fn.decoders.image_crop(file, crop_h=side, crop_w=side, **as_stored)
    elif recipe.crop == "around-boxes":
        window = fn.stack(*window_around_boxes(data, index, shape[::-1]))
        pixels = fn.cast(window, dtype=types.INT32)
        image = fn.decoders.image_slice(file, start=pixels[0], end=pixels[1], **as_stored)
        boxed = [window, flip]
    else:
        image = fn.decoders.image(file, **as_stored)
    if recipe.crop != "none":
        image = fn.resize(image, size=(recipe.size, recipe.size), antialias=True)
    if recipe.cutout:
        corner = fn.random.uniform(values=list(range(recipe.size - recipe.cutout + 1)), shape=2)
        image = fn.erase(image, anchor=corner, shape=(recipe.cutout,) * 2, fill_value=mean)
    return fn.crop_mirror_normalize(image, mirror=flip, mean=mean, std=std), index, *boxed


class DALILoader:
    """One pipeline for all epochs, so that it works ahead across their ends."""

    def __init__(self, data: ImageWorkload, define: Callable[..., Any], count: int) -> None:
        self._data, self._define = data, define
        self._share = -(-count // data.ranks)  # It pads each rank's shard to the longest.
        labelled = range(len(data) if data.task == "classification" else 0)
        self._labels = np.array([data.target(i) for i in labelled], np.int64)
        self._start(data.seed)

    def _start(self, order_seed: int, done: int = 0, checkpoint: bytes | None = None) -> None:
        self._pipeline = self._define(order_seed=order_seed, checkpoint=checkpoint)
        self._order_seed, self._done, self._in_epoch = order_seed, done, False

    def __iter__(self) -> Iterator[Any]:
        import torch

        if self._in_epoch:  # A pipeline cannot be rewound, so a break needs a new one.
            self._start(random.Random(self._order_seed).getrandbits(31))
        data, pipeline, self._in_epoch = self._data, self._pipeline, True
        for left in range(self._share - self._done, 0, -data.batch_size):
            outputs = pipeline.run()
            images, indices, *boxed = (np.from_dlpack(out.as_tensor())[:left] for out in outputs)
            chosen = indices[:, 0].tolist()
            self._done += len(chosen)
            if boxed:
                samples = zip(chosen, *boxed, strict=True)
                yield torch.from_numpy(images), [follow_window(data, *each) for each in samples]
            else:
                yield torch.from_numpy(images), torch.from_numpy(self._labels[chosen])
        self._done, self._in_epoch = 0, False

    def state_dict(self) -> dict[str, Any]:
        checkpoint = self._pipeline.checkpoint()
        return {"order_seed": self._order_seed, "done": self._done, "checkpoint": checkpoint}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start(**state)


class DALI(Adapter[ImageWorkload]):
    name = "dali"
    requires = ("nvidia-dali-cuda130==2.4.0",)
    modules = ("nvidia.dali",)
    install_hint = "DALI has wheels for Linux only. It needs no GPU and no driver."
    decoder = "libjpeg-turbo"
    reads_remote = filters = splits_ranks = True

    def space(self, data: ImageWorkload) -> Space:
        return {
            "num_threads": self.worker_counts(data),  # They also download, one object each.
            "concurrency": ["BACKEND", "FULL"],
            "dont_use_mmap": [True] if data.remote else [False, True],
            "prefetch_queue_depth": [2],
        }

    def queue(self, data: ImageWorkload, settings: Settings) -> int:
        return int(settings["prefetch_queue_depth"])

    def convert(self, data: ImageWorkload, folder: Path) -> None:
        """It reads the files in place if it can. If not, a copy has the odd ones as plain BMPs."""
        if all(is_readable(data.path(i)) for i in range(len(data))):
            return
        for i in range(len(data)):
            if is_readable(data.path(i)):
                (folder / f"{i:09}").write_bytes(data.read(i))
            else:
                data.decode(data.read(i)).save(folder / f"{i:09}", "BMP")

    def build(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        from nvidia.dali import fn
        from nvidia.dali.pipeline import OperatorConcurrency, pipeline_def

        kept, copies = data.kept(), sorted(map(str, folder.iterdir()))
        if data.remote:
            reader = partial(read_s3, data.remote.url)
        else:
            files = [copies[i] if copies else data.path(i) for i in kept]
            reader = partial(fn.readers.file, files=files, labels=kept)
        settings["concurrency"] = OperatorConcurrency[settings["concurrency"]]
        define = pipeline_def(graph, batch_size=data.batch_size, device_id=None)
        return DALILoader(data, partial(define, data, reader, **settings), len(kept))

    def build_resumable(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        return self.build(data, folder, enable_checkpointing=True, **settings)
