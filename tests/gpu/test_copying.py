"""`device=`. Tests that take `gpu` run on the stand-in, and with `make test-gpu` on a real one."""

import gc
import warnings
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate
from torchvision.transforms import v2

import feedrate
from feedrate.errors import InputError
from feedrate.loader.device import finish_copy, start_copy
from feedrate.loader.transport.gpu_link import GpuLink
from feedrate.measure import cuda
from feedrate.media.image.compact import CompactImages
from feedrate.media.image.lazy import Box
from gpus import OnStandIn, StandInStream
from loading import Of, seed_all
from support import linux_only, wait_for, write_classes

pytestmark = linux_only


def filled(index):
    return torch.full((10_000,), index, dtype=torch.int32)  # Large enough for a shared block.


def numbered(gpu, count, make=filled, **options):
    return feedrate.DataLoader(Of(count, make), device=gpu.device, **{"num_workers": 2} | options)


def damaged(gpu, loader, *, copy_seconds=0.0, step_seconds=0.0):
    """Train without ever waiting for the GPU, and count the batches that its steps got wrong."""
    copies, reads = GpuLink.to(gpu.device).stream, []
    for batch in loader:
        gpu.work(copy_seconds, copies)
        gpu.work(step_seconds)
        reads.append(gpu.read_late(batch))
    assert len(reads) == len(loader)
    return sum(read().tolist() != [index, index] for index, read in enumerate(reads))


@pytest.mark.parametrize("late", ["copy_seconds", "step_seconds"])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 0}, {"num_workers": "auto"}, {"worker_method": "thread"}]
)
def test_batches_arrive_intact(gpu, options, late):
    assert not damaged(gpu, numbered(gpu, 60, **options), **{late: 0.002})


@pytest.mark.slow
@pytest.mark.thorough
def test_ten_thousand_batches_arrive_intact(gpu):
    assert not damaged(gpu, numbered(gpu, 10_000), copy_seconds=6e-4, step_seconds=6e-4)


@pytest.mark.parametrize(
    ("owner", "safeguard", "without", "late"),
    [
        (GpuLink, "hold", lambda link, _: cuda.record(link.stream), "copy_seconds"),
        (StandInStream, "wait_event", lambda *_: None, "copy_seconds"),
        (OnStandIn, "record_stream", lambda *_: None, "step_seconds"),
    ],
)
def test_the_stand_in_shows_the_lack_of_each_safeguard(
    stand_in, monkeypatch, owner, safeguard, without, late
):
    monkeypatch.setattr(owner, safeguard, without)
    assert damaged(stand_in, numbered(stand_in, 20), **{late: 0.03})
    stand_in.faults.clear()


def test_a_dropped_iterator_still_holds_the_blocks_of_its_copies(gpu):
    loader = numbered(gpu, 12, num_workers=1, persistent_workers=True)
    gpu.work(0.2, GpuLink.to(gpu.device).stream)
    first = next(iter(loader))
    list(loader)
    del loader
    gc.collect()
    assert not first.cpu().any()


def test_blocks_are_registered_once_and_released_with_the_workers(stand_in):
    for batch in numbered(stand_in, 60):
        batch.cpu()
    assert 0 < stand_in.registrations < 30
    assert stand_in.pinned_copies == stand_in.pageable_copies == 0
    wait_for(lambda: not stand_in.registered, seconds=10)


def test_batches_are_copied_to_pinned_memory_if_registering_fails(stand_in):
    stand_in.can_register = False
    assert not damaged(stand_in, numbered(stand_in, 20), copy_seconds=0.002)
    assert (stand_in.pinned_copies, stand_in.pageable_copies) == (20, 0)


def test_one_stream_serves_all_epochs_and_gpu_0_gets_no_context(stand_in):
    for options in ({"num_workers": 0}, {"num_workers": 1}, {"num_workers": "auto", "timeout": 9}):
        loader = numbered(stand_in, 4, **options)
        assert len([*loader, *loader]) == 8
    assert len(stand_in.copy_streams) == 1
    assert stand_in.contexts == {1}


@pytest.mark.parametrize("workers", [0, 2])
def test_pin_memory_uses_the_gpu_that_has_the_model(stand_in, workers):
    torch.ones(1).to(stand_in.device)
    loader = feedrate.DataLoader(Of(3, filled), num_workers=workers, pin_memory=True)
    assert [batch.is_pinned() for batch in loader] == [True] * 3
    assert stand_in.contexts == {1}
    assert not stand_in.registrations  # The loop's own copy would outlast the lease.


def test_cuda_without_a_number_is_the_current_device(stand_in):
    loader = feedrate.DataLoader(range(2), device="cuda")
    assert not stand_in.is_started()
    cuda.set_device(stand_in.device)
    assert {batch.device for batch in loader} == {stand_in.device}
    with pytest.raises(InputError, match="finds only 2 GPUs"):
        feedrate.DataLoader(range(2), device="cuda:2")


@dataclass(frozen=True)
class Fields:
    values: torch.Tensor
    name: str = "a"


class MovesItself:
    def __init__(self, values):
        self.values = values

    def to(self, device, non_blocking=False):
        assert non_blocking
        self.values = self.values.to(device, non_blocking=True)
        return self


def nested(samples):
    values = default_collate(samples)
    return OrderedDict(fields=Fields(values), own=[MovesItself(values + 1)])


@pytest.mark.parametrize("workers", [0, 1])
def test_all_that_is_moved_is_pinned(gpu, workers):
    batches = list(numbered(gpu, 4, num_workers=workers, collate_fn=nested))
    for index, batch in enumerate(batches):
        assert (type(batch), batch["fields"].name) == (OrderedDict, "a")
        both = batch["fields"].values, batch["own"][0].values
        assert [each.device for each in both] == [gpu.device] * 2
        assert [each.cpu().unique().item() for each in both] == [index, index + 1]
    assert not getattr(gpu, "pageable_copies", 0)


def test_what_is_on_the_gpu_already_is_not_pinned(gpu):
    there = torch.ones(3).to(gpu.device)
    (batch,) = numbered(gpu, 1, num_workers=0, collate_fn=lambda _: [there, torch.ones(1)])
    assert batch[0] is there
    assert batch[1].is_cuda


@pytest.mark.gpu
def test_a_packed_sequence_keeps_its_lengths_on_the_cpu():
    (batch,) = feedrate.DataLoader(Of(2, filled), 2, collate_fn=pack_sequence, device="cuda")
    assert (batch.data.is_cuda, batch.batch_sizes.is_cuda) == (True, False)


def sometimes_an_array(samples):
    (values,) = samples
    return values.numpy() if values[0] % 4 == 3 else values


def test_the_loop_gets_nothing_in_a_registered_block(stand_in):
    """It could start a copy from there, and drop the array before the copy had read it."""
    arrays = 0
    for batch in numbered(stand_in, 40, num_workers=1, collate_fn=sometimes_an_array):
        stand_in.synchronize()
        if isinstance(batch, np.ndarray):
            arrays += 1
            assert not torch.from_numpy(batch).is_pinned()
    assert (arrays, stand_in.pageable_copies) == (10, 0)
    assert stand_in.registrations


@pytest.mark.parametrize(
    "options", [{"num_workers": 0}, {"num_workers": 1}, {"collate_fn": partial(default_collate)}]
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_images_are_finished_on_the_gpu_with_the_same_values(gpu, tmp_path, options, channels_last):
    floats = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]
    last = [v2.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.4)), v2.RandomErasing(value="random")]
    steps = v2.Compose([v2.RandomResizedCrop(96), *floats, *last])
    images = feedrate.ImageDataset(write_classes(tmp_path), steps, channels_last=channels_last)
    epochs = []
    for device in (None, gpu.device):
        seed_all(0)
        epochs.append(list(feedrate.DataLoader(images, 3, True, device=device, **options)))
    for (expected, labels), (moved, moved_labels) in zip(*epochs, strict=True):
        assert (moved.device, moved.stride()) == (gpu.device, expected.stride())
        assert torch.equal(moved.cpu(), expected)
        assert torch.equal(moved_labels.cpu(), labels)
    if hasattr(gpu, "copied_bytes"):
        share = gpu.copied_bytes / sum(batch.nbytes for batch, _ in epochs[0])
        assert share > 1 if "collate_fn" in options else share < 0.5


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (0, 1, 4, 2, 3), (0, 2, 1, 3, 4)])
def test_clips_expand_on_the_gpu_as_on_the_cpu(gpu, order):
    levels = torch.randint(256, (2, 3, 3, 3, 3), dtype=torch.uint8).permute(order)
    erased = [(1, Box(1, 0, 2, 2), np.float32([1, 2, 3]).reshape(3, 1, 1))]
    clips = CompactImages.of(levels, torch.rand(6).numpy(), erased)
    moved = finish_copy(start_copy(clips, gpu.device), gpu.device)
    assert (moved.device, moved.stride()) == (gpu.device, levels.stride())
    assert torch.equal(moved.cpu(), clips.expand())


@pytest.mark.gpu
def test_delivering_a_batch_never_synchronises(tmp_path):
    steps = v2.Compose([v2.RandomResizedCrop(96), v2.ToTensor(), v2.RandomErasing(1)])
    loader = feedrate.DataLoader(feedrate.ImageDataset(write_classes(tmp_path), steps), 2, device=0)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*synchronizing CUDA operation")
            assert len(list(loader)) == 3
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_shared_blocks_can_be_registered_and_no_epoch_strands_memory(monkeypatch):
    register, outcomes, reserved = cuda.register, [], []
    monkeypatch.setattr(cuda, "register", lambda *at: outcomes.append(ok := register(*at)) or ok)
    loader = feedrate.DataLoader(Of(512, filled), 64, num_workers=2, device="cuda")
    for _ in range(12):
        for batch in loader:
            batch.cpu()
        reserved.append(torch.cuda.memory_reserved())
    assert set(outcomes) == {True}
    assert reserved[-1] == reserved[2]
