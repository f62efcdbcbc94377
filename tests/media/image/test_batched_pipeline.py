"""Whole batches of tiny images against Pillow and torchvision."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ImageFilter
from torchvision import transforms as v1
from torchvision.transforms import v2

from feedrate.media.image.decoding import decode_batch, open_image
from feedrate.media.image.encoding import encode
from feedrate.media.image.transforms.batched_pipeline import BatchedPipeline
from feedrate.media.image.transforms.pipeline import Pipeline
from pictures import by_pillow, picture, saved


def blurred(width, height, seed):
    return picture(width, height, seed).filter(ImageFilter.BoxBlur(1))


def allocate(shape, dtype):
    return torch.empty(shape, dtype=dtype)


def pipeline(transform, channels_last=False):
    return Pipeline(transform, channels_last=channels_last)


FILES = [saved(blurred(20, 17, seed)) for seed in range(6)]
options = st.fixed_dictionaries(
    {
        "quality": st.integers(1, 100),
        "subsampling": st.sampled_from([0, 1, 2]),
        "optimize": st.booleans(),
    }
)


@settings(max_examples=200)
@given(st.integers(8, 70), st.integers(1, 70), st.lists(options, min_size=1, max_size=3))
def test_tiny_jpegs_have_pillows_pixels(width, height, kinds):
    files = [saved(blurred(width, height, n), **kind) for n, kind in enumerate(kinds * 2)]
    assert np.array_equal(decode_batch(files), np.stack([by_pillow(file) for file in files]))


def test_a_fill_byte_at_a_files_end_does_not_reach_the_next_file():
    for file in FILES:
        files = [file[:-2] + b"\xff\xff\xd9", *FILES]
        batch = decode_batch(files)
        assert batch is None or np.array_equal(batch, np.stack([*map(by_pillow, files)]))


@pytest.mark.parametrize(
    "other",
    [
        saved(blurred(20, 18, 0)),
        saved(blurred(20, 17, 0), keep_rgb=True, subsampling=0),
        saved(blurred(20, 17, 0).convert("CMYK")),
        saved(blurred(20, 17, 0), "PNG"),
        FILES[0][:-2],
        b"",
    ],
    ids=range(6),
)
def test_any_other_file_is_left_to_the_library(other):
    assert decode_batch([FILES[0], other]) is None
    assert decode_batch([other, FILES[0]]) is None


@pytest.mark.parametrize(
    "other",
    [
        saved(blurred(20, 17, 0), progressive=True),
        saved(blurred(20, 17, 0), restart_marker_blocks=1),
        saved(blurred(20, 17, 0).convert("L")),
        FILES[1] + FILES[2][-100:],
        FILES[1] + b"\0",
    ],
    ids=range(5),
)
def test_a_file_of_another_kind_spoils_no_other_of_its_batch(other):
    for files in ([FILES[0], other, FILES[3]], [other, other, FILES[3]]):
        if (images := decode_batch(files)) is not None:
            assert np.array_equal(images, np.stack([by_pillow(file) for file in files]))


def test_a_damaged_tiny_jpeg_is_declined_or_read_as_pillow_reads_it():
    rng, compared = np.random.default_rng(0), 0
    for _ in range(4000):
        file = bytearray(FILES[rng.integers(6)])
        for at in rng.integers(len(file), size=rng.integers(1, 3)):
            file[at] = rng.integers(256)
        if (ours := decode_batch([FILES[0], bytes(file)])) is None:
            continue
        try:
            theirs = by_pillow(bytes(file))
        except OSError:  # For a fault in a part of the header that the scan does not use.
            continue
        assert np.array_equal(ours[1], theirs)
        compared += 1
    assert compared > 500


def step(name, **options):
    return st.tuples(st.just(name), st.fixed_dictionaries(options))


flips = st.lists(
    st.one_of(
        step(name, p=st.sampled_from([0.3, 1]))
        for name in ("RandomHorizontalFlip", "RandomVerticalFlip")
    ),
    max_size=2,
)
crops = step(
    "RandomCrop",
    size=st.sampled_from([(17, 20), (17, 9), (5, 20), 11]),
    padding=st.sampled_from([None, 4, (0, 5), (3, 0)]),
    fill=st.sampled_from([0, (1, 2, 3)]),
    padding_mode=st.sampled_from(["constant", "edge", "reflect", "symmetric"]),
)
erasing = step(
    "RandomErasing",
    p=st.sampled_from([0.5, 1]),
    scale=st.sampled_from([(0.02, 0.33), (0.7, 1), (0.2, 0.2)]),
    ratio=st.sampled_from([(0.3, 3.3), (1, 1)]),
    value=st.sampled_from([0, (1, 2, 3)]),
)
normalised = [("ToTensor", {}), ("Normalize", {"mean": [0.4, 0.5, 0.6], "std": [0.2] * 3})]
endings = st.one_of(st.just([("PILToTensor", {})]), erasing.map(lambda last: [*normalised, last]))


@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
@settings(max_examples=200)
@given(
    st.sampled_from([v1, v2]),
    st.tuples(flips, st.lists(crops, max_size=1), flips, endings),
    st.booleans(),
    st.booleans(),
    st.integers(0, 1000),
)
def test_a_batch_has_torchvisions_draws_and_pixels(version, parts, raw, channels_last, seed):
    files = [encode(file, raw=raw).data for file in FILES]
    steps = [getattr(version, name)(**options) for part in parts for name, options in part]
    ours = pipeline(transform := version.Compose(steps), channels_last)
    torch.manual_seed(seed)
    theirs = torch.stack([transform(by_pillow(file)) for file in FILES])
    state = torch.get_rng_state()
    torch.manual_seed(seed)
    one_by_one = torch.stack([ours.run(open_image(file), 0)[0] for file in files])
    torch.testing.assert_close(one_by_one, theirs)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(seed)
    assert torch.equal(BatchedPipeline.of(ours).run(files, allocate), one_by_one)
    assert torch.equal(torch.get_rng_state(), state)


def test_an_erased_box_whose_size_depends_on_rounding_is_left_to_torch():
    half = 4.5**2 / (20 * 17)
    batched = BatchedPipeline.of(
        pipeline(v1.Compose([v1.ToTensor(), v1.RandomErasing(1, (half, half), (1, 1))]))
    )
    state = torch.get_rng_state()
    assert batched.run(FILES, allocate) is None
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "step", [v1.Resize(8), v1.RandomCrop(8, (1, 2, 3, 4)), v1.ColorJitter(1), lambda image: image]
)
def test_other_steps_go_one_by_one(step):
    assert BatchedPipeline.of(pipeline(v1.Compose([step, v1.ToTensor()]))) is None
