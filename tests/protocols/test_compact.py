"""A compact batch expands to the very floats of `fill_batch`, after the very same draws."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset
from torchvision.transforms import v2

import feedrate
from feedrate.loader.transport import serialization
from feedrate.measure.batches import arrays_in, count_bytes
from feedrate.media.image.compact import CompactImages
from feedrate.media.image.lazy import Box
from feedrate.protocols.compact import Compact, expand_batch
from pictures import next_draws, seed_all
from support import write_classes

KEYS = [5, 0, 3, 3, 1, 4]
FLOATS = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]
NORMALISE = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CROP = v2.RandomResizedCrop((20, 24))


def steps(*last, first=CROP):
    return v2.Compose([first, v2.RandomHorizontalFlip(), *FLOATS, *last])


USUAL = steps(NORMALISE, v2.RandomErasing(0.7, value="random"))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("images"))


def allocate(shape, dtype):
    return torch.full(shape, 7, dtype=dtype)


def travelling(dataset, keys=KEYS):
    """Return the compact batch, after checking what it turns into once it has been sent."""
    source = feedrate.BatchSource.of(dataset)
    seed_all(1)
    floats, draws = source.fill_batch(keys, allocate), next_draws()
    seed_all(1)
    compact = source.fill_compact(keys, allocate)
    arrived = expand_batch(serialization.decode(serialization.encode(compact)[0]), allocate)
    assert next_draws() == draws
    assert type(arrived) is type(floats)
    for ours, theirs in zip(arrays_in(arrived), arrays_in(floats), strict=True):
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        assert torch.equal(ours, theirs)
    return compact


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("transform", "is_compact"),
    [
        (USUAL, True),
        (steps(), True),
        (steps(NORMALISE, v2.RandomErasing(1, value=(1, 2, 3)), v2.RandomErasing(1)), True),
        (steps(NORMALISE, first=v2.Compose([CROP, v2.RandomSolarize(100)])), True),
        (steps(NORMALISE, first=v2.Compose([CROP, lambda image: image.rotate(9)])), True),
        (steps(NORMALISE, first=v2.RandomCrop(32, padding=4)), True),
        (steps(NORMALISE, v2.RandomErasing(), first=v2.RandomCrop(32)), False),
        (steps(v2.RandomApply([NORMALISE])), False),
        (steps(NORMALISE, lambda image: image.mul_(2)), False),
        (steps(v2.RandomApply([lambda image: image + 1]), v2.RandomErasing()), False),
        (v2.Compose([CROP, v2.PILToTensor()]), False),
    ],
)
def test_images_are_compact_if_all_steps_on_floats_are_fused(
    root, transform, is_compact, channels_last
):
    images, _ = travelling(feedrate.ImageDataset(root, transform, channels_last=channels_last))
    assert isinstance(images, Compact) == is_compact


def test_a_compact_batch_has_a_quarter_of_the_bytes(root):
    dataset = feedrate.ImageDataset(root, steps(NORMALISE, first=v2.Resize((224, 224))))
    compact = travelling(dataset)
    assert count_bytes(compact) < 0.251 * count_bytes(expand_batch(compact))


def test_each_view_is_compact_or_not_by_itself(root):
    views, _ = travelling(feedrate.ImageDataset(root, [USUAL, steps(torch.neg)]))
    assert [isinstance(each, Compact) for each in views] == [True, False]


def test_a_column_of_images_is_compact(root):
    assert isinstance(travelling(feedrate.Dataset(root, {"image": USUAL}))["image"], Compact)


def test_wrappers_that_only_map_keys_keep_it_compact(root):
    one, other = (feedrate.ImageDataset(root, USUAL) for _ in range(2))
    joined = ConcatDataset([Subset(one, [4, 2]), other])
    for dataset in (joined, Subset(joined, range(7, -1, -1)), feedrate.mix([one, other], [1, 1])):
        images, _ = travelling(dataset)
        assert isinstance(images, Compact)


@pytest.mark.parametrize("other", [steps(), steps(torch.neg)])
def test_parts_that_differ_are_joined_as_floats(root, other):
    parts = [Subset(feedrate.ImageDataset(root, each), range(3)) for each in (USUAL, other)]
    images, _ = travelling(ConcatDataset(parts))
    assert isinstance(images, torch.Tensor)


class Negated(feedrate.BatchSource):
    def __init__(self, inner):
        self.inner = inner

    def fill_batch(self, keys, allocate):
        images, labels = self.inner.fill_batch(keys, allocate)
        return [-images, labels]


class NegatedImages(feedrate.ImageDataset):
    def fill_batch(self, keys, allocate):
        images, labels = super().fill_batch(keys, allocate)
        return [-images, labels]


class OwnSamples(feedrate.ImageDataset):
    def __getitem__(self, index):
        return -super().__getitem__(index)[0]


def test_code_that_looks_into_a_batch_gets_floats(root):
    for dataset in (Negated(feedrate.ImageDataset(root, USUAL)), NegatedImages(root, USUAL)):
        assert isinstance(travelling(Subset(dataset, range(6)))[0], torch.Tensor)
    assert OwnSamples(root, USUAL).fill_compact(KEYS, allocate) is None


@given(st.lists(st.integers(1, 4), min_size=4, max_size=4), st.permutations(range(1, 5)))
def test_clips_expand_in_any_layout(sides, layout):
    shape, order = (sides[0], sides[1], 3, *sides[2:]), (0, *layout)
    rng = np.random.default_rng(0)
    memory = torch.from_numpy(rng.integers(256, size=[shape[at] for at in order], dtype=np.uint8))
    levels, affine = memory.permute(*np.argsort(order)), rng.random(6, np.float32)
    factors, offsets = torch.from_numpy(affine).view(2, 3, 1, 1)
    expected = levels * factors + offsets
    expected[-1, ..., :1, :2] = 9
    erased = [(sides[0] - 1, Box(0, 0, 1, 2), np.full((1, 1, 1), 9, np.float32))]
    assert torch.equal(CompactImages.of(levels, affine, erased).expand(), expected)
