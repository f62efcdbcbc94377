"""Trains with stock loaders and no word of feedrate, and prints its weights."""

import os
import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Samples(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        time.sleep(0.004 * (1 + 4 * RANK))
        return torch.rand(2) + index / 48


def loss(model, batch):
    return model(torch.nn.functional.dropout(batch)).square().mean()


def fit(model, loader, optimiser):
    for _ in range(2):
        for batch in loader:
            optimiser.zero_grad()
            loss(model, batch).backward()
            optimiser.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def plain(model):
    fit(model, DataLoader(Samples(), 4, shuffle=True), sgd(model))
    fit(model, DataLoader(Samples(), 4, shuffle=True, num_workers=2), sgd(model))


def spawned(model):
    loader = DataLoader(
        Samples(), 4, num_workers=1, persistent_workers=True, multiprocessing_context="spawn"
    )
    fit(model, loader, sgd(model))


def ddp(model):
    torch.distributed.init_process_group("gloo")
    loader = DataLoader(Samples(), 4, sampler=DistributedSampler(Samples()), num_workers=1)
    fit(torch.nn.parallel.DistributedDataParallel(model), loader, sgd(model))
    torch.distributed.destroy_process_group()


def accelerate(model):
    from accelerate import Accelerator

    loader = DataLoader(Samples(), 4, shuffle=True, num_workers=1)
    fit(*Accelerator(cpu=True).prepare(model, loader, sgd(model)))


def lightning(model):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return loss(self.model, batch)

        def configure_optimizers(self):
            return sgd(self)

    pl.seed_everything(0, workers=True)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = pl.Trainer(
        accelerator="cpu", devices=RANKS, max_epochs=2, enable_checkpointing=False, **quiet
    )
    trainer.fit(Module(), DataLoader(Samples(), 4, shuffle=True, num_workers=1))


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](model := torch.nn.Linear(2, 1))
    if RANK == 0:
        print(model.weight.tolist())
