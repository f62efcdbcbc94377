"""Trains a small GPT-2 on a mix of token files under the Trainer, and writes what each rank saw.

    python token_training.py FOLDER RUN [CHECKPOINT...]

It may be run by torchrun. The global batch has the same size on any number of ranks.
"""

import json
import os
import sys
from pathlib import Path

import torch
import transformers

import feedrate

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
GLOBAL_BATCH, STEPS, EPOCHS, LENGTH = 8, 5, 2, 16


def train(folder, output, checkpoint):
    options = {"dtype": "uint16", "end_token": 1}
    web = feedrate.TokenDataset(folder / "web.bin", LENGTH, **options)
    code = feedrate.TokenDataset(folder / "code.bin", LENGTH, packing="fit", **options)
    mixed = feedrate.mix([web, code], [3, 1], length=GLOBAL_BATCH * STEPS)
    accumulation = 2 if RANKS == 1 else 1
    arguments = transformers.TrainingArguments(
        output,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=GLOBAL_BATCH // RANKS // accumulation,
        gradient_accumulation_steps=accumulation,
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no" if checkpoint else "steps",
        save_steps=1,
        use_cpu=True,
        ddp_backend="gloo" if RANKS > 1 else None,
        disable_tqdm=True,
        report_to=[],
    )
    torch.manual_seed(0)
    sizes = {"vocab_size": 2000, "n_positions": LENGTH, "n_embd": 16, "n_layer": 1, "n_head": 2}
    still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **still))
    trainer, seen = feedrate.prepare(transformers.Trainer(model, arguments, None, mixed)), {}

    def record(_model, _arguments, inputs):
        seen.setdefault(trainer.state.global_step, []).extend(inputs["input_ids"].tolist())

    model.register_forward_pre_hook(record, with_kwargs=True)
    trainer.train(checkpoint)
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    (output / f"{RANK}.json").write_text(json.dumps({"seen": seen, "losses": losses}))


if __name__ == "__main__":
    folder, run, *steps = Path(sys.argv[1]), *sys.argv[2:]
    for step in steps or [""]:
        (output := folder / f"{run}{step}").mkdir(exist_ok=True)
        train(folder, output, (step and str(folder / "unbroken" / f"checkpoint-{step}")) or None)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
