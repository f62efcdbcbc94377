import pytest
import torch

from feedrate.bench.workloads.images.models import FasterRCNNStep, ResNet18Step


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
