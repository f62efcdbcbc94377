"""Trains a small classifier of spoken words, on batches of like length.

    pip install "feedrate[audio]"
    DATA=digits python examples/speech_training.py

DATA has a folder of recordings for each word, as the Free Spoken Digit Dataset or Speech Commands
do. It may also be a manifest, Parquet, tar shards, a pack or a URL.
"""

import os

import torch
from torch import nn

import feedrate

RATE, WINDOW, HOP = 8000, 256, 128


class Classifier(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.register_buffer("window", torch.hann_window(WINDOW))
        self.frames = nn.Sequential(nn.Conv1d(WINDOW // 2 + 1, 64, 5, padding=2), nn.ReLU())
        self.head = nn.Linear(64, classes)

    def forward(self, waveforms, lengths):
        spectra = waveforms[:, 0].stft(
            WINDOW, HOP, window=self.window, pad_mode="constant", return_complex=True
        )
        frames = self.frames(spectra.abs().log1p())
        # The lengths keep the padding out of the average.
        is_speech = torch.arange(frames.shape[2], device=lengths.device) * HOP < lengths[:, None]
        return self.head((frames * is_speech[:, None]).sum(2) / is_speech.sum(1, keepdim=True))


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    words = feedrate.AudioDataset(os.environ["DATA"], sample_rate=RATE, mono=True)
    batches = feedrate.BucketSampler(words.durations, max_total=20)  # Seconds, with the padding.
    loader = feedrate.DataLoader(
        words, batch_sampler=batches, collate_fn=feedrate.PadCollate(), num_workers="auto"
    )
    print(f"{len(batches)} batches, {batches.padding:.1%} padding")
    model = Classifier(len(words.classes)).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for epoch in range(5):
        for batch in loader:
            waveforms, labels, lengths = (each.to(device) for each in batch)
            loss = nn.functional.cross_entropy(model(waveforms, lengths), labels)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        print(f"epoch {epoch}: loss {loss.item():.2f}")


if __name__ == "__main__":
    main()
