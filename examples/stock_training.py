"""An ordinary training script that knows nothing of feedrate, and waits for its data.

export DATA=~/data/flowers    # a folder for each class
feedrate run -- python examples/stock_training.py
feedrate diagnose examples/stock_training.py:make_loader --step 20ms
feedrate tune examples/stock_training.py:make_loader --step 20ms
feedrate check examples/stock_training.py:make_loader
"""

import os

import torch
from torch import nn
from torchvision import datasets, transforms

STEPS = transforms.Compose(
    [transforms.RandomResizedCrop(64), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
)


def make_loader():
    images = datasets.ImageFolder(os.environ["DATA"], STEPS)
    return torch.utils.data.DataLoader(images, batch_size=16, shuffle=True)


def make_model(classes):
    pooled = [nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    return nn.Sequential(*pooled, nn.Linear(64, classes))


def train_epoch(model, optimiser, loader):
    for images, labels in loader:
        loss = nn.functional.cross_entropy(model(images), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return loss.item()


if __name__ == "__main__":
    loader = make_loader()
    model = make_model(len(loader.dataset.classes))
    optimiser = torch.optim.Adam(model.parameters())
    for epoch in range(3):
        print(f"epoch {epoch}: loss {train_epoch(model, optimiser, loader):.3f}")
