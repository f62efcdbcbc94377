"""The recipes of `--recipe`: their steps, their masks, and their verifier against cheats."""

import functools
import importlib.util
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional

from feedrate.bench.workloads.base import Workload, WorkloadRequest
from feedrate.bench.workloads.images import ImageWorkload, marked, recipe
from feedrate.bench.workloads.images.reference import reference_transform, torchvision_transform
from feedrate.bench.workloads.images.verification import _judge_mask
from feedrate.bench.workloads.verification import find_faults
from feedrate.errors import InputError
from feedrate.measure.batches import count_bytes
from support import write_classes, write_coco

PUBLISHED = ["deit", "timm", "timm-eval", "simclr", "dino", "segmentation"]


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    torch.manual_seed(0)


def open_images(path, name, **options):
    if name.startswith("timm"):
        pytest.importorskip("timm")
    options |= {"recipe": name}
    return ImageWorkload.open(WorkloadRequest(str(path), None, 16, options, repeat=False))


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """Gives a recipe's marked images, which are drawn once for all tests."""
    folder = tmp_path_factory.mktemp("recipes")
    photos = write_classes(folder / "photos")

    @functools.cache
    def make(name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FEEDRATE_CACHE_DIR", str(folder / "cache"))
            return open_images(photos, name, size=32).marked()

    return make


def epoch(data):
    order = list(data.kept())
    random.shuffle(order)
    return [
        data.collate([data[index] for index in order[start : start + data.batch_size]])
        for start in range(0, len(order), data.batch_size)
    ]


class Replay:
    """Delivers prepared epochs in turn, with each batch changed by a cheat."""

    def __init__(self, epochs, cheat=lambda *pair: pair):
        self.epochs, self.cheat = iter(epochs), cheat

    def __iter__(self):
        return (self.cheat(*batch) for batch in next(self.epochs))


def first_samples(data, count):
    return replace(
        data, samples=replace(data.samples, keys=data.samples.keys.take(np.arange(count)))
    )


def messages(faults):
    return [f"{fault.code}: {fault.message}" for fault in faults]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_batch_has_the_form_that_the_workload_states(name, tmp_path):
    data = open_images(write_classes(tmp_path / "photos", each=8), name, size=56)
    data.save(tmp_path / "saved.npz")
    loaded = Workload.load(tmp_path / "saved.npz")
    assert (loaded.recipe, loaded.target(3)) == (data.recipe, data.target(3))
    (batch,) = epoch(loaded)
    assert find_faults([batch], data) == []
    assert data.batch_length(batch) == 16
    assert data.batch_bytes == pytest.approx(count_bytes(batch), rel=0.01)
    if name == "dino":
        assert [view.shape[-1] for view in batch[0]] == [56] * 2 + [24] * 8
    as_tensor = functional.pil_to_tensor(data.decode(data.read(0)))
    data.check_batch(data.collate([data.transform(as_tensor, data.target(0))]))


def test_the_older_recipes_keep_their_descriptions():
    """`compare` refuses two results whose descriptions differ."""
    assert str(recipe.named("imagenet")) == "random resized crop to 224 px, flip, normalise"
    assert str(recipe.named("validation")) == "resize to 256 px, centre crop to 224 px, normalise"
    assert str(recipe.for_random(None)) == "256 px as stored, flip, normalise, 8 px cutout"
    assert len({str(recipe.named(name)) for name in recipe.NAMED}) == len(recipe.NAMED)


def test_the_description_of_timms_recipes_is_true_to_timm():
    pytest.importorskip("timm")
    crop, flip, jitter, *_ = reference_transform("timm").transforms
    (view,) = (training := recipe.named("timm")).views
    assert tuple(each.value for each in crop.interpolation) == training.filters
    assert (crop.scale, flip.p, jitter.hue) == (view.scale, 0.5, None)
    ranges = [jitter.brightness, jitter.contrast, jitter.saturation]
    assert ranges == [(1 - strength, 1 + strength) for strength in view.strengths[:3]]
    image = Image.effect_noise((300, 200), 60).convert("RGB")
    for size in (224, 100):
        evaluation = recipe.named("timm-eval", size)
        own, twin = reference_transform(evaluation), torchvision_transform(evaluation)
        assert torch.allclose(own(image), twin(image), atol=1e-5)


def test_mistakes_in_the_choice_of_a_recipe_are_named(tmp_path, monkeypatch):
    photos = write_classes(tmp_path / "photos")
    with pytest.raises(InputError, match=r"no recipe 'deyt'\. Choose from imagenet, "):
        open_images(photos, "deyt")
    with pytest.raises(InputError, match="Give one of them"):
        open_images(photos, "dino", validation=True)
    with pytest.raises(InputError, match="Pass --boxes none"):
        open_images(coco := write_coco(tmp_path / "coco"), "simclr")
    assert len(open_images(coco, "simclr", boxes=False)) == 6
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install timm"):
        ImageWorkload.open(WorkloadRequest(str(photos), options={"recipe": "timm"}))


def test_generated_masks_fit_their_images_and_are_the_same_each_time(tmp_path, monkeypatch):
    photos = write_classes(tmp_path / "photos", size=(90, 70))
    before = sorted(photos.rglob("*"))
    data = open_images(photos, "segmentation")
    for index in range(len(data)):
        levels = np.asarray(Image.open(data.mask_path(index)))
        assert levels.shape == (70, 90)
        assert 3 <= len(np.unique(levels)) <= 4
    assert len({data.target(index) for index in range(len(data))}) == len(data)
    assert sorted(photos.rglob("*")) == before
    monkeypatch.setenv("FEEDRATE_CACHE_DIR", str(tmp_path / "elsewhere"))
    assert open_images(photos, "segmentation").target(4) == data.target(4)


def test_a_datasets_own_masks_are_used(tmp_path):
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
    for number in range(4):
        Image.new("L", (40, 30), 50 * number).save(tmp_path / f"images/{number}.png")
        mask = Image.new("P", (40, 30), number + 1)
        mask.putpalette(list(range(255, 0, -1)))
        mask.save(tmp_path / f"masks/{number}.png")

    def opened():
        return open_images(tmp_path / "images", "segmentation", masks=str(tmp_path / "masks"))

    data = opened()
    for index in range(4):
        number = data.decode(data.read(index)).getpixel((0, 0))[0] // 50
        assert data[index][1].unique().tolist() == [number + 1]
    Image.new("L", (40, 30), 9).save(tmp_path / "masks/2.png")
    assert opened().summary.content != data.summary.content
    Image.new("L", (20, 30)).save(tmp_path / "masks/2.png")
    with pytest.raises(InputError, match=r"2.png is not one 8-bit channel of 40 x 30"):
        opened()


@pytest.fixture(scope="module")
def recorded(stand_in):
    """Gives a few of a recipe's marked images, and two honest epochs of them."""

    @functools.cache
    def make(name):
        data = first_samples(stand_in(name), 41)
        return data, [epoch(data), epoch(data)]

    return make


def blended(images, masks):
    smaller = torch.nn.functional.interpolate(masks[:, None].float(), 20, mode="bilinear")
    return images, torch.nn.functional.interpolate(smaller, 32, mode="bilinear")[:, 0].byte()


def not_normalised(views, labels):
    mean, std = (
        torch.tensor(x)[:, None, None] for x in (recipe.IMAGENET_MEAN, recipe.IMAGENET_STD)
    )
    return [view * std + mean for view in views], labels


BATCH_CHEATS = {
    "a view is missing": ("simclr", lambda x, y: (x[:1], y), "shape: a batch has 1 of 2 views"),
    "no list of views": ("simclr", lambda x, y: (x[0], y), "shape: the views are a Tensor"),
    "a smaller view": ("simclr", lambda x, y: ([x[0], x[1][..., :96, :96]], y), "shape: images"),
    "a shorter view": ("simclr", lambda x, y: ([x[0], x[1][:1]], y), "shape: labels"),
    "a view is not scaled": ("simclr", lambda x, y: ([x[0], x[1] * 255], y), "range: values run"),
    "not normalised": ("simclr", not_normalised, "range: values are not"),
    "identical views": ("simclr", lambda x, y: ([x[0], x[0]], y), "augmentation: the views of"),
    "one crop, flipped": ("simclr", lambda x, y: ([x[0], x[0].flip(3)], y), "augmentation: the v"),
    "labels slip by one": ("simclr", lambda x, y: (x, y.roll(1)), "labels:"),
    "a view of another image": ("simclr", lambda x, y: ([x[0], x[1].roll(1, 0)], y), "labels:"),
    "masks ignore the flip": ("segmentation", lambda x, y: (x.flip(3), y), "do not follow"),
    "masks are upside down": ("segmentation", lambda x, y: (x, y.flip(1)), "do not follow"),
    "masks are shifted": ("segmentation", lambda x, y: (x, y.roll(5, 2)), "do not follow"),
    "another image's mask": ("segmentation", lambda x, y: (x, y.roll(1, 0)), "not their image's"),
    "empty masks": ("segmentation", lambda x, y: (x, y * 0), "not their image's"),
    "blended masks": ("segmentation", blended, "have blended classes"),
    "smaller masks": ("segmentation", lambda x, y: (x, y[:, ::2, ::2]), "shape: masks"),
    "float masks": ("segmentation", lambda x, y: (x, y.float()), "type: masks"),
}


@pytest.mark.parametrize("name", ["simclr", "segmentation"])
def test_honest_batches_pass(recorded, name):
    data, epochs = recorded(name)
    assert find_faults(Replay(epochs), data) == []


def test_a_mask_may_have_a_thin_bar_one_row_from_where_its_image_has():
    """As after a resize without antialiasing, whose nearest mask is half a pixel off."""
    blue = np.full((32, 32), 100, np.float32)
    mask = np.full((32, 32), 2 * (100 // marked.BAND_LEVELS), np.uint8)
    blue[9] = mask[10] = 0
    assert not _judge_mask(mask, blue).is_misplaced
    assert _judge_mask(np.roll(mask, 3, 0), blue).is_misplaced


@pytest.mark.parametrize("cheat", BATCH_CHEATS)
def test_a_cheat_with_batches_is_caught(recorded, cheat):
    name, change, message = BATCH_CHEATS[cheat]
    data, epochs = recorded(name)
    (found,) = messages(find_faults(Replay(epochs, change), data))
    assert message in found


def test_views_are_counted_and_have_to_be_drawn_anew(recorded):
    data, (first, second) = recorded("simclr")
    assert [each.code for each in find_faults(Replay([first[1:], second]), data)] == ["missing"]
    assert [each.code for each in find_faults(Replay([first * 2, second]), data)] == ["duplicates"]
    backwards = [([view.flip(0) for view in views], labels.flip(0)) for views, labels in first]
    (found,) = messages(find_faults(Replay([first, backwards]), data))
    assert "same crop or the same flip in every epoch" in found


def test_blended_masks_are_caught_on_real_data_too(tmp_path):
    data = open_images(write_classes(tmp_path, each=8), "segmentation", size=32)
    assert [each.code for each in find_faults(Replay([epoch(data)], blended), data)] == ["masks"]


def test_a_loader_that_only_resizes_is_caught(stand_in):
    data = first_samples(stand_in("deit"), 41)
    plain = replace(data, recipe=recipe.Recipe("resize", 224))
    (found,) = messages(find_faults(Replay([epoch(plain), epoch(plain)]), data))
    assert found == "augmentation: the images are not cropped at random"


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_reference_passes(stand_in, name):
    data = stand_in(name)
    assert find_faults(Replay(epoch(data) for _ in range(2)), data) == []


STEP_CHEATS = {
    "no RandAugment": ("deit", 0, {"rand_augment": False}, "RandAugment"),
    "no erasing": ("deit", 0, {"erase": 0}, "erasing"),
    "smaller crops": ("deit", 0, {"scale": (0.08, 0.4)}, "crops do not cover"),
    "no jitter": ("dino", 2, {"jitter": 0}, "brightness"),
    "rare jitter": ("dino", 2, {"jitter": 0.2}, "brightness"),
    "weak jitter": ("dino", 2, {"strengths": (0.2, 0.2, 0.1, 0.05)}, "brightness"),
    "no contrast": ("simclr", 0, {"strengths": (0.8, 0, 0.8, 0.2)}, "contrast"),
    "no saturation": ("dino", 2, {"strengths": (0.4, 0.4, 0, 0.1)}, "saturation"),
    "no hue": ("dino", 2, {"strengths": (0.4, 0.4, 0.2, 0)}, "hue"),
    "no grey": ("dino", 2, {"grey": 0}, "grey"),
    "all grey": ("dino", 2, {"grey": 1}, "colour"),
    "no blur": ("dino", 2, {"blur": 0}, "blur"),
    "rare blur": ("dino", 2, {"blur": 0.05}, "blur"),
    "no solarising": ("dino", 1, {"solarise": 0}, "solarising"),
    "small views of large crops": ("dino", 2, {"scale": (0.4, 1.0)}, "crops do not cover"),
}


@pytest.mark.slow
@pytest.mark.parametrize("cheat", STEP_CHEATS)
def test_a_step_that_is_left_out_or_weakened_is_caught(stand_in, cheat):
    name, number, change, message = STEP_CHEATS[cheat]
    whole = stand_in(name)
    view = whole.recipe.views[number]  # Each view is judged alone, so one will do.
    data, cheating = (
        replace(whole, recipe=replace(whole.recipe, size=view.size, views=(each,)))
        for each in (view, replace(view, **change))
    )
    (fault,) = find_faults(Replay(epoch(cheating) for _ in range(2)), data)
    assert fault.code == "augmentation"
    assert message in fault.message
