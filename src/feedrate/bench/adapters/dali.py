"""NVIDIA DALI: a graph of native operators, whose decoder reads only what is cropped.

Beside a GPU, tuning chooses whether it decodes and transforms there ("mixed") or on the CPU.
"""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from feedrate.bench.adapter import (
    BLUR_SIGMAS,
    Adapter,
    ImageWorkload,
    Recipe,
    Settings,
    Space,
    View,
)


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


def interpolation(recipe: Recipe) -> Any:
    from nvidia.dali import fn, types

    kinds = {"bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC}
    chosen = [kinds[name] for name in recipe.filters]
    return fn.random.choice(chosen) if len(chosen) > 1 else chosen[0]


def grey(image: Any) -> Any:
    from nvidia.dali import fn, types

    return fn.color_space_conversion(image, image_type=types.RGB, output_type=types.GRAY)


def blur(image: Any) -> Any:
    """On a CPU, two passes of `filter` take a quarter of the time of `gaussian_blur`."""
    from nvidia.dali import fn, math, types

    reach, sigma = round(3 * BLUR_SIGMAS[1]), fn.random.uniform(range=BLUR_SIGMAS)
    if image.device == "gpu":
        return fn.gaussian_blur(image, sigma=sigma, window_size=2 * reach + 1)
    offsets = types.Constant(np.arange(-reach, reach + 1, dtype=np.float32), device="cpu")
    weights = math.exp(offsets * offsets / (-2 * sigma * sigma))
    weights = weights / fn.reductions.sum(weights)
    across, down = fn.reshape(weights, shape=(1, -1)), fn.reshape(weights, shape=(-1, 1))
    return fn.filter(fn.filter(image, across), down)


def solarise(image: Any, threshold: int) -> Any:
    """A table is quicker than the arithmetic of DALI's own `solarize`."""
    from nvidia.dali import fn, types

    values = [level if level < threshold else 255 - level for level in range(256)]
    return fn.lookup_table(image, keys=list(range(256)), values=values, dtype=types.UINT8)


def rand_augment(image: Any, size: int) -> Any:
    """Its RandAugment, over torchvision's 14 operations and their ranges."""
    from nvidia.dali import fn, types
    from nvidia.dali.auto_aug import augmentations as ops
    from nvidia.dali.auto_aug import rand_augment
    from nvidia.dali.auto_aug.core import augmentation

    @augmentation(mag_range=(0, 0.9), randomly_negate=True)  # type: ignore[untyped-decorator]
    def contrast(data: Any, change: Any) -> Any:
        """The same as its own, which is written for a GPU and is five times slower on a CPU."""
        centre = fn.reductions.mean(grey(data))
        return fn.contrast(data, contrast=1 + change, contrast_center=centre)

    shifts = (ops.translate_x_no_shape, ops.translate_y_no_shape)
    suite = [
        *(ops.identity, ops.shear_x, ops.shear_y, ops.rotate),
        *(shift.augmentation((0, 150 / 331 * size)) for shift in shifts),
        *(ops.brightness, ops.color, ops.sharpness, ops.auto_contrast, ops.equalize),
        ops.posterize.augmentation((8, 4)),
        ops.contrast if image.device == "gpu" else contrast,
        augmentation(lambda data, _: solarise(data, 179), name="solarize"),
    ]
    warping = {"fill_value": 0, "interp_type": types.INTERP_NN}
    return rand_augment.apply_rand_augment(suite, image, n=2, m=9, **warping)


def augment(image: Any, view: View, fill: list[float]) -> Any:
    """A view's steps after its crop. DALI makes each `if` on a coin a branch for each sample."""
    from nvidia.dali import fn, math, types

    def coin(probability: float) -> Any:
        if probability in (0, 1):
            return bool(probability)
        return fn.random.coin_flip(probability=probability, dtype=types.BOOL)

    def around(middle: float, strength: float) -> Any:
        return (
            fn.random.uniform(range=(middle - strength, middle + strength)) if strength else middle
        )

    if view.rand_augment:
        image = rand_augment(image, view.size)
    if coin(view.jitter):
        brightness, contrast, saturation = (around(1, each) for each in view.strengths[:3])
        hue = around(0, 360 * view.strengths[3])
        image = fn.color_twist(
            image, brightness=brightness, contrast=contrast, saturation=saturation, hue=hue
        )
    if coin(view.grey):
        image = fn.color_space_conversion(grey(image), image_type=types.GRAY, output_type=types.RGB)
    if coin(view.blur):
        image = blur(image)
    if coin(view.solarise):
        image = solarise(image, 128)
    if coin(view.erase):
        area, ratio = fn.random.uniform(range=(0.02, 0.33)), math.exp(around(0, np.log(3.3)))
        shape = math.min(math.sqrt(fn.stack(area * ratio, area / ratio)), 1.0)
        corner = (1 - shape) * fn.random.uniform(range=(0, 1), shape=2)
        image = fn.erase(image, anchor=corner, shape=shape, normalized=True, fill_value=fill)
    return image


def graph(
    data: ImageWorkload,
    reader: Any,
    mask_reader: Any,
    order_seed: int,
    dont_use_mmap: bool,
    decoder: str,
) -> tuple[Any, ...]:
    """The indices and the views; then the masks, or for detection each window and flip."""
    from nvidia.dali import fn, types

    recipe, rest = data.recipe, []
    mean, std = [255 * m for m in recipe.mean], [255 * s for s in recipe.std]
    reading = {
        "dont_use_mmap": dont_use_mmap,
        "shard_id": data.rank,
        "num_shards": data.ranks,
        "shuffle_after_epoch": True,
        "shuffle_after_epoch_seed": order_seed,
        "pad_last_batch": True,  # Or the last batch would take samples from the next epoch.
    }
    file, index = reader(**reading)
    as_stored = {"adjust_orientation": False}  # No other decoder here turns an image by its EXIF.
    decoding = as_stored | {"device": decoder}
    resizing = {"interp_type": interpolation(recipe), "antialias": True}
    normalise = partial(fn.crop_mirror_normalize, mean=mean, std=std)
    if recipe.has_several_views:
        whole, views = fn.decoders.image(file, **decoding), []
        for view in recipe.views:
            size = (view.size, view.size)
            image = fn.random_resized_crop(whole, size=size, random_area=view.scale, **resizing)
            views.append(normalise(augment(image, view, mean), mirror=fn.random.coin_flip()))
        return index, *views

    flip, size = fn.random.coin_flip() if recipe.flips else 0, (recipe.size, recipe.size)
    shape = fn.peek_image_shape(file, dtype=types.FLOAT, **as_stored)[:2]
    if recipe.has_masks:
        start, extent = fn.random_crop_generator(fn.cast(shape, dtype=types.INT64))
        crop = partial(fn.decoders.image_slice, axis_names="HW", **as_stored)
        window = {
            "start": fn.cast(start, dtype=types.INT32),
            "shape": fn.cast(extent, dtype=types.INT32),
        }
        image = crop(file, device=decoder, **window)
        mask = crop(mask_reader(**reading)[0], output_type=types.GRAY, **window)
        mask = fn.resize(mask, size=size, interp_type=types.INTERP_NN, antialias=False)
        rest = [fn.flip(mask, horizontal=flip)]
    elif recipe.crop == "random-resized":
        image = fn.decoders.image_random_crop(file, **decoding)
    elif recipe.crop == "centre":
        side = fn.reductions.min(shape) * (recipe.size / recipe.shorter_side) + 0.5
        image = fn.decoders.image_crop(file, crop_h=side, crop_w=side, **decoding)
    elif recipe.crop == "around-boxes":
        corners = fn.stack(*window_around_boxes(data, index, shape[::-1]))
        pixels = fn.cast(corners, dtype=types.INT32)
        image = fn.decoders.image_slice(file, start=pixels[0], end=pixels[1], **decoding)
        rest = [corners, flip]
    else:
        image = fn.decoders.image(file, **decoding)
    if recipe.crop != "none":
        image = fn.resize(image, size=size, **resizing)
    if recipe.views:
        image = augment(image, recipe.views[0], mean)
    if recipe.cutout:
        corner = fn.random.uniform(values=list(range(recipe.size - recipe.cutout + 1)), shape=2)
        image = fn.erase(image, anchor=corner, shape=(recipe.cutout,) * 2, fill_value=mean)
    return index, normalise(image, mirror=flip), *rest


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
        from torch.utils.dlpack import from_dlpack

        if self._in_epoch:  # A pipeline cannot be rewound, so a break needs a new one.
            self._start(random.Random(self._order_seed).getrandbits(31))
        data, pipeline, self._in_epoch = self._data, self._pipeline, True
        for left in range(self._share - self._done, 0, -data.batch_size):
            # DLPack shares the memory, and on a GPU it orders the two streams.
            indices, *tensors = (from_dlpack(out.as_tensor())[:left] for out in pipeline.run())
            self._done += len(indices)
            yield self._batch(indices[:, 0].tolist(), tensors)
        self._done, self._in_epoch = 0, False

    def _batch(self, indices: list[int], tensors: list[Any]) -> Any:
        import torch

        data, (images, *others) = self._data, tensors
        if data.task == "detection":
            windows, flips = (each.numpy() for each in others)
            return images, [
                follow_window(data, *each) for each in zip(indices, windows, flips, strict=True)
            ]
        if data.task == "segmentation":
            return images, others[0][..., 0]
        views = tensors if data.recipe.has_several_views else images
        return views, torch.from_numpy(self._labels[indices])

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

    def unsupported(self, data: ImageWorkload) -> str | None:
        if data.recipe.is_own:
            return "its pipeline is made of its own operators, and your transform is none of them"
        return None

    def space(self, data: ImageWorkload) -> Space:
        return {
            "num_threads": self.worker_counts(data),  # They also download, one object each.
            "concurrency": ["BACKEND", "FULL"],
            "dont_use_mmap": [True] if data.remote else [False, True],
            "prefetch_queue_depth": [2],
            **({"decoder": ["mixed", "cpu"]} if data.gpu else {}),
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
        import torch
        from nvidia.dali import fn
        from nvidia.dali.pipeline import OperatorConcurrency, pipeline_def

        kept, copies = data.kept(), sorted(map(str, folder.iterdir()))
        if data.remote:
            reader = partial(read_s3, data.remote.url)
            mask_reader = partial(read_s3, f"{data.remote.url}/masks")
        else:
            files = [copies[i] if copies else data.path(i) for i in kept]
            reader = partial(fn.readers.file, files=files, labels=kept)
            # With the same seed and as many files, this reader takes the same order.
            masks = [data.mask_path(i) for i in kept if data.recipe.has_masks]
            mask_reader = partial(fn.readers.file, files=masks)
        settings["concurrency"] = OperatorConcurrency[settings["concurrency"]]
        on_gpu = settings.setdefault("decoder", "cpu") == "mixed"
        define = pipeline_def(
            graph,
            batch_size=data.batch_size,
            device_id=torch.cuda.current_device() if on_gpu else None,
            enable_conditionals=bool(data.recipe.views),
        )
        return DALILoader(data, partial(define, data, reader, mask_reader, **settings), len(kept))

    def build_resumable(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        return self.build(data, folder, enable_checkpointing=True, **settings)
