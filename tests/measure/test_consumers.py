import pytest
import torch

from feedrate.bench.workloads.images.models import FasterRCNNStep, ResNet18Step
from feedrate.measure.device import DeviceTimer, move_batch
from feedrate.measure.loop import TimingSpec, time_batches

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def changes_weights(step, batch):
    first = next(step.model.parameters())
    before = first.clone()
    step(batch)
    return not torch.equal(before, first)


@pytest.mark.parametrize("count", [1, 4])
def test_resnet_really_trains(count):
    batch = torch.randn(count, 3, 32, 32), torch.zeros(count, dtype=torch.int64)
    assert changes_weights(ResNet18Step(classes=0, device="cpu"), batch)


def test_faster_rcnn_really_trains_and_takes_empty_boxes():
    boxes = torch.tensor([[5.0, 5, 30, 40], [9, 9, 9, 20]])
    targets = [
        {"boxes": boxes, "labels": torch.tensor([0, 2])},
        {"boxes": boxes[:0], "labels": torch.tensor([], dtype=torch.int64)},
    ]
    assert changes_weights(FasterRCNNStep(3, 64, "cpu"), (torch.randn(2, 3, 64, 64), targets))


def test_moving_reaches_every_tensor():
    batch = torch.ones(2), [{"boxes": torch.ones(1), "name": "a"}]
    moved = move_batch(batch, torch.device("meta"), non_blocking=False)
    assert moved[0].is_meta
    assert moved[1][0]["boxes"].is_meta
    assert moved[1][0]["name"] == "a"


@needs_gpu
def test_queued_gpu_work_is_not_charged_to_the_loader():
    weights = torch.randn(4096, 4096, device="cuda")
    idle = []

    def batches():
        while True:
            idle.append(torch.cuda.current_stream().query())
            yield torch.ones(4096, 64)

    def step(batch):
        assert batch.is_cuda
        for _ in range(10):
            weights @ weights

    timing = time_batches(batches, TimingSpec(0.3), step=step, device=DeviceTimer())
    assert all(idle[1:])
    assert timing.device.transfer_seconds > 0
    assert 0 < timing.device.utilisation <= 1
    assert timing.device.peak_memory_bytes >= weights.nbytes
