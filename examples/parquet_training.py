"""The same training from Parquet, fully shuffled, with nothing converted or downloaded first.

The table needs an `image` column and a `label` column with class names, as `datasets` writes them.

DATA=~/data/flowers-parquet python examples/parquet_training.py
DATA=hf://datasets/OWNER/NAME python examples/parquet_training.py
"""

import os

import torch
from stock_training import STEPS, make_model, train_epoch

import feedrate

if __name__ == "__main__":
    rows = feedrate.Dataset(os.environ["DATA"], {"image": STEPS}, columns=["image", "label"])
    print(rows)
    loader = feedrate.DataLoader(rows, batch_size=16, shuffle=True, num_workers="auto")
    model = make_model(len(rows.classes))
    optimiser = torch.optim.Adam(model.parameters())
    for epoch in range(3):
        pairs = ((batch["image"], batch["label"]) for batch in loader)
        print(f"epoch {epoch}: loss {train_epoch(model, optimiser, pairs):.3f}")
