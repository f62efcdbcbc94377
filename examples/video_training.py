"""Trains a small network on random clips, and then scores each video from three evenly spaced ones.

DATA=~/data/ucf101 python examples/video_training.py    # a folder of videos for each class
"""

import os

import torch
from stock_training import train_epoch
from torch import nn
from torchvision.transforms import v2

import feedrate

FLOATS = v2.ToDtype(torch.float32, scale=True)
TRAINING = v2.Compose([v2.RandomResizedCrop(64), v2.RandomHorizontalFlip(), FLOATS])
SCORING = v2.Compose([v2.Resize(72), v2.CenterCrop(64), FLOATS])


class Network(nn.Sequential):
    def __init__(self, classes):
        pooled = [nn.Conv3d(3, 16, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten()]
        super().__init__(*pooled, nn.Linear(16, classes))

    def forward(self, clips):
        return super().forward(clips.transpose(1, 2))  # Conv3d wants the channels before the time.


if __name__ == "__main__":
    clips = feedrate.VideoDataset(os.environ["DATA"], TRAINING, frames=8, stride=4)
    print(clips)
    loader = feedrate.DataLoader(clips, batch_size=8, shuffle=True, num_workers="auto")
    model = Network(len(clips.classes))
    optimiser = torch.optim.Adam(model.parameters())
    for epoch in range(3):
        print(f"epoch {epoch}: loss {train_epoch(model, optimiser, loader):.3f}")

    videos = feedrate.VideoDataset(os.environ["DATA"], SCORING, 8, 4, start="center", clips=3)
    right = 0
    with torch.no_grad():
        for views, labels in feedrate.DataLoader(videos, batch_size=8, num_workers="auto"):
            scores = model(views.flatten(0, 1)).unflatten(0, (-1, 3)).mean(1)
            right += int((scores.argmax(1) == labels).sum())
    print(f"accuracy on the training videos: {right / len(videos):.0%}")
