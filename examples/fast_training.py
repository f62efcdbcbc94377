"""The same training on feedrate's dataset and loader: from files, a pack or S3, on any ranks.

feedrate pack ~/data/flowers ~/data/flowers.pack
DATA=~/data/flowers.pack python examples/fast_training.py
DATA=s3://bucket/flowers.pack torchrun --nproc-per-node 2 examples/fast_training.py
"""

import os

import torch
from stock_training import STEPS, make_model, train_epoch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

import feedrate

if __name__ == "__main__":
    images = feedrate.ImageDataset(os.environ["DATA"], STEPS)
    model, sampler = make_model(len(images.classes)), None
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model, sampler = DistributedDataParallel(model), DistributedSampler(images)
    loader = feedrate.DataLoader(
        images, batch_size=16, shuffle=sampler is None, sampler=sampler, num_workers="auto"
    )
    optimiser = torch.optim.Adam(model.parameters())
    for epoch in range(3):
        loader.set_epoch(epoch)
        print(f"epoch {epoch}: loss {train_epoch(model, optimiser, loader):.3f}")
    if sampler is not None:
        torch.distributed.destroy_process_group()
