"""The verifier, against an honest loader and against one that cheats in each way."""

import random
from dataclasses import replace

import pytest
import torch

from feedrate.bench.workloads.base import WorkloadRequest
from feedrate.bench.workloads.images import ImageWorkload, marked, recipe
from feedrate.bench.workloads.verification import find_faults
from support import write_classes, write_coco

RECIPES = {
    "paper": recipe.for_cifar10(None),
    "resized": recipe.for_cifar10(48),
    "photos": recipe.for_photos(32),
    "validation": recipe.for_validation(35),
}


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    torch.manual_seed(0)


@pytest.fixture
def workload(tmp_path):
    def opened(path):
        return replace(ImageWorkload.open(WorkloadRequest(str(path), repeat=False)), cpus=2)

    def make(kind):
        if kind == "coco":
            return opened(write_coco(tmp_path, 30))
        photos = opened(write_classes(tmp_path, each=35, size=(32, 32)))
        return replace(photos, recipe=RECIPES[kind], batch_size=16)

    return make


def honest_sample(data, index):
    return data[index]


def shuffled(count):
    return random.sample(range(count), count)


class Loader:
    def __init__(
        self, data, order=shuffled, sample=honest_sample, batch=lambda *pair: pair, size=None
    ):
        self.data, self.order, self.sample, self.batch = data, order, sample, batch
        self.size = size or data.batch_size

    def __iter__(self):
        order = self.order(len(self.data))
        for start in range(0, len(order), self.size):
            samples = [self.sample(self.data, i) for i in order[start : start + self.size]]
            yield self.batch(*self.data.collate(samples))


def without(**changes):
    """A sample from a recipe that lacks a step."""

    def sample(data, index):
        return replace(data, recipe=replace(data.recipe, **changes))[index]

    return sample


def never_flipped(images, targets):
    flipped = images[:, 2, :, 0].mean(1) > images[:, 2, :, -1].mean(1)
    return torch.where(flipped[:, None, None, None], images.flip(3), images), targets


def augmented_once(data, index):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(index)
        return honest_sample(data, index)


def shards_shuffled(count):
    shards = [range(count)[start::8] for start in range(8)]
    return [index for shard in random.sample(shards, 8) for index in shard]


def boxes_as_stored(data, index):
    image, target = honest_sample(data, index)
    return image, {**target, "boxes": torch.tensor([marked.BOX]) * data.recipe.size}


CHEATS = {
    "every worker gives everything": (
        "paper",
        {"order": lambda n: shuffled(n) * 2},
        ["duplicates"],
    ),
    "the last batch is dropped": (
        "paper",
        {"order": lambda n: shuffled(n)[: n // 16 * 16]},
        ["missing"],
    ),
    "one sample stands in for another": (
        "paper",
        {"order": lambda n: [max(i, 1) for i in shuffled(n)]},
        ["duplicates", "missing"],
    ),
    "nothing comes": ("paper", {"order": lambda n: []}, ["missing"]),
    "labels slip by one": ("photos", {"batch": lambda x, y: (x, y.roll(1))}, ["labels"]),
    "smaller images": ("photos", {"batch": lambda x, y: (x[..., :24, :24], y)}, ["shape"]),
    "channels last": ("photos", {"batch": lambda x, y: (x.permute(0, 2, 3, 1), y)}, ["shape"]),
    "larger batches": ("paper", {"size": 32}, ["shape"]),
    "smaller batches": ("paper", {"size": 8}, ["shape"]),
    "no labels": ("paper", {"batch": lambda x, y: x}, ["shape"]),
    "half precision": ("paper", {"batch": lambda x, y: (x.half(), y)}, ["type"]),
    "not decoded": ("paper", {"batch": lambda x, y: ([b"\xff\xd8"] * len(y), y)}, ["type"]),
    "float labels": ("paper", {"batch": lambda x, y: (x, y.float())}, ["type"]),
    "not normalised": ("photos", {"sample": without(mean=(0, 0, 0), std=(1, 1, 1))}, ["range"]),
    "not scaled": ("photos", {"batch": lambda x, y: (x * 255, y)}, ["range"]),
    "blue, green, red": ("paper", {"batch": lambda x, y: (x.flip(1), y)}, ["range"]),
    "not a number": ("paper", {"batch": lambda x, y: (x * float("nan"), y)}, ["range"]),
    "no shuffle": ("paper", {"order": range}, ["shuffle"]),
    "only shards are shuffled": ("paper", {"order": shards_shuffled}, ["shuffle"]),
    "one shuffle for all epochs": (
        "paper",
        {"order": lambda n: random.Random(1).sample(range(n), n)},
        ["shuffle"],
    ),
    "no flip": ("photos", {"batch": never_flipped}, ["augmentation"]),
    "flipped for validation": (
        "validation",
        {"batch": lambda x, y: (x.flip(3), y)},
        ["augmentation"],
    ),
    "not the centre": ("validation", {"sample": without(crop="random-resized")}, ["augmentation"]),
    "no crop": ("photos", {"sample": without(crop="resize")}, ["augmentation"]),
    "no cutout": ("paper", {"sample": without(cutout=0)}, ["augmentation"]),
    "augmented once and kept": ("photos", {"sample": augmented_once}, ["augmentation"]),
    "boxes ignore the crop": ("coco", {"sample": boxes_as_stored}, ["boxes"]),
    "boxes ignore the flip": ("coco", {"batch": lambda x, y: (x.flip(3), y)}, ["boxes"]),
    "boxes of another image": ("coco", {"batch": lambda x, y: (x, y[::-1])}, ["labels"]),
}


@pytest.mark.parametrize("kind", [*RECIPES, "coco"])
def test_an_honest_loader_passes(workload, kind):
    data = workload(kind)
    stand_in = data.marked()
    assert find_faults(Loader(stand_in), stand_in) == []
    assert find_faults(Loader(data), data) == []


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_is_caught(workload, cheat):
    kind, how, codes = CHEATS[cheat]
    stand_in = workload(kind).marked()
    assert [fault.code for fault in find_faults(Loader(stand_in, **how), stand_in)] == codes


@pytest.mark.parametrize(
    ("how", "code"),
    [
        ({"order": lambda n: range(n - 1)}, "missing"),
        ({"order": lambda n: shuffled(n) * 2}, "duplicates"),
        ({"batch": lambda x, y: (x, y * 0)}, "labels"),
        ({"batch": lambda x, y: (x[:, :1], y)}, "shape"),
        ({"batch": lambda x, y: (x + 5, y)}, "range"),
    ],
)
def test_a_cheat_on_the_real_data_alone_is_caught(workload, how, code):
    data = workload("photos")
    assert [fault.code for fault in find_faults(Loader(data, **how), data)] == [code]


def test_an_endless_loader_is_caught(workload):
    data = workload("paper")
    batch = next(iter(Loader(data)))
    assert [fault.code for fault in find_faults(iter(lambda: batch, None), data)] == ["duplicates"]
