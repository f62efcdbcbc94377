"""The benchmark paper's two models as consumers: forward pass, backward pass and update."""

from typing import Any

import torch
import torchvision

_LEARNING_RATE = 0.01


class ResNet18Step:
    """Trains on batches of (images, labels), from random weights."""

    def __init__(self, classes: int, device: str) -> None:
        self.model = torchvision.models.resnet18(num_classes=max(classes, 2)).to(device)
        self._optimiser = torch.optim.Adam(self.model.parameters(), lr=_LEARNING_RATE)

    def __call__(self, batch: Any) -> None:
        images, labels = batch
        # Batch normalisation cannot learn from a last batch of one small image.
        self.model.train(len(images) > 1)
        _update(self._optimiser, torch.nn.functional.cross_entropy(self.model(images), labels))


class FasterRCNNStep:
    """Trains on batches of (images, targets), from random weights, at the loader's image size."""

    def __init__(self, classes: int, size: int, device: str) -> None:
        self.model = torchvision.models.detection.fasterrcnn_resnet50_fpn(
            weights=None,
            weights_backbone=None,
            num_classes=classes + 1,
            min_size=size,
            max_size=size,
            image_mean=(0, 0, 0),  # The loader has normalised already.
            image_std=(1, 1, 1),
        ).to(device)
        self._optimiser = torch.optim.SGD(self.model.parameters(), lr=_LEARNING_RATE)

    def __call__(self, batch: Any) -> None:
        images, targets = batch
        losses = self.model(list(images), [_for_model(target) for target in targets])
        _update(self._optimiser, sum(losses.values()))


def _for_model(target: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Drop boxes with no area, which the model refuses, and leave class 0 to the background."""
    visible = (target["boxes"][:, 2:] > target["boxes"][:, :2]).all(1)
    return {"boxes": target["boxes"][visible], "labels": target["labels"][visible] + 1}


def _update(optimiser: torch.optim.Optimizer, loss: Any) -> None:
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
