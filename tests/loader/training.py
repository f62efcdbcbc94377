"""Trains for two epochs under one framework: unbroken, and then again from each of its checkpoints.

    python training.py FOLDER FRAMEWORK...

It may be run by torchrun. Each rank writes the batches of every run to FOLDER/FRAMEWORK/RANK.json.
"""

import functools
import json
import os
import sys
import traceback
from pathlib import Path

import torch
from torch.utils.data import DistributedSampler

import feedrate

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
BATCH_SIZE, EPOCHS, STEPS = 2, 2, 6
CHECKPOINTS = (4, 6, 8)  # In the first epoch, at its end, and in the second.


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return BATCH_SIZE * STEPS * RANKS

    def __getitem__(self, index):
        frames = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None))
        return {
            "index": index,
            "x": torch.rand(2),
            "ours": "feedrate.loader.fetch.fetcher" in frames,
            "auto": torch.initial_seed() < 2**32,  # A worker of torch's has a seed of 63 bits.
        }


class Stream(torch.utils.data.IterableDataset):
    """The same samples, in another order in each epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (Samples()[index] for index in range(len(Samples()))[:: (-1) ** self.epoch])


class Flawed(Samples):
    def __getitem__(self, index):
        if index in (0, 2, 5):  # Unshuffled, the first rank's whole first batch.
            raise OSError("unreadable")
        return super().__getitem__(index)


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.seen = []

    def forward(self, index, x, ours, auto):
        parts = {"index": index, "x": x, "ours": ours, "auto": auto}
        self.seen.append({name: part.tolist() for name, part in parts.items()})
        return {"loss": super().forward(x).square().mean()}


def build(dataset=None, **options):
    return feedrate.DataLoader(dataset or Samples(), BATCH_SIZE, num_workers="auto", **options)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def ddp(model, folder, resume):
    trained = torch.nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
    loader, optimiser = build(sampler=DistributedSampler(Samples(), RANKS, RANK)), sgd(model)
    step, first = resume or 0, 0
    if resume:
        weights, state, first = torch.load(folder / f"{resume}.pt")
        model.load_state_dict(weights)
        loader.load_state_dict(state)
    for epoch in range(first, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            optimiser.zero_grad()
            trained(**batch)["loss"].backward()
            optimiser.step()
            step += 1
            if not resume and RANK == 0:
                torch.save((model.state_dict(), loader.state_dict(), epoch), folder / f"{step}.pt")
    if RANKS > 1:
        torch.distributed.barrier()


def ddp_with_bad_samples():
    model = Model()
    trained = torch.nn.parallel.DistributedDataParallel(model)
    sampler = DistributedSampler(Flawed(), shuffle=False)
    for batch in build(Flawed(), sampler=sampler, on_error="skip"):
        trained(**batch)["loss"].backward()
    return model


def lightning(model, folder, resume):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def train_dataloader(self):
            return build(shuffle=True)

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return sgd(self)

    saver = pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
    default_saver = pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=RANKS,
        max_epochs=EPOCHS,
        callbacks=[] if resume else [saver, default_saver],
        enable_checkpointing=not resume,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    # Lightning rebuilds a loader in one way if a hook made it, and in another if it was passed in.
    passed = build(shuffle=True) if resume == CHECKPOINTS[0] else None
    name = "epoch=0" if resume == "epoch" else f"step={resume}"
    trainer.fit(Module(), passed, ckpt_path=resume and folder / f"{name}.ckpt")


def accelerate(model, folder, resume, dataset=None, dispatch=None):
    from accelerate import Accelerator, DataLoaderConfiguration

    configuration = DataLoaderConfiguration(dispatch_batches=dispatch)
    accelerator = Accelerator(cpu=True, dataloader_config=configuration)
    trained, optimiser = accelerator.prepare(model, sgd(model))
    loader = feedrate.prepare(accelerator, build(dataset, shuffle=dataset is None))
    step = resume or 0
    if resume:
        accelerator.load_state(folder / str(resume))
    for _ in range(step // STEPS, EPOCHS):
        for batch in loader:
            optimiser.zero_grad()
            accelerator.backward(trained(**batch)["loss"])
            optimiser.step()
            step += 1
            if not resume and step in CHECKPOINTS:
                accelerator.save_state(folder / str(step))
    accelerator.wait_for_everyone()


dispatched = functools.partial(accelerate, dispatch=True)
dispatched_stream = functools.partial(accelerate, dataset=Stream())
sharded_stream = functools.partial(accelerate, dataset=Stream(), dispatch=False)


def trainer(model, folder, resume):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH_SIZE,
        save_strategy="no" if resume else "steps",
        save_steps=2,
        use_cpu=True,
        ddp_backend="gloo" if RANKS > 1 else None,
        disable_tqdm=True,
        report_to=[],
    )
    checkpoint = resume and str(folder / f"checkpoint-{resume}")
    feedrate.prepare(transformers.Trainer(model, arguments, None, Samples())).train(checkpoint)


def main(framework, folder):
    models = {}
    if framework is ddp and RANKS > 1:
        torch.distributed.init_process_group("gloo")
        models["flawed"] = ddp_with_bad_samples()
    for resume in (None, *CHECKPOINTS, *["epoch"] * (framework is lightning)):
        # A run that gets the loader's state must not owe its batches to the seed.
        torch.manual_seed(resume if resume in CHECKPOINTS else 0)
        models[str(resume or "unbroken")] = model = Model()
        framework(model, folder, resume)
    runs = {name: {"seen": m.seen, "weights": m.weight.tolist()} for name, m in models.items()}
    (folder / f"{RANK}.json").write_text(json.dumps(runs))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        (folder := Path(sys.argv[1], name)).mkdir(exist_ok=True)
        main(globals()[name], folder)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
