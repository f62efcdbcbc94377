"""Trains a tiny GPT-2 on a mix of two kinds of text, and goes on from its checkpoint if run again.

    pip install transformers
    python examples/language_model.py

The texts are the source files of Python's own `email` and `asyncio`, and each byte is a token, so
nothing is downloaded. For a real model, pass a tokenizer such as "openai-community/gpt2".
"""

import sysconfig
from pathlib import Path

import torch
import transformers

import feedrate

LIBRARY, CHECKPOINT = Path(sysconfig.get_path("stdlib")), Path("language_model.pt")
LENGTH, END, STEPS = 128, 256, 60


def open_text(package):
    files = LIBRARY / package / "*.py"
    return feedrate.TokenDataset(files, LENGTH, str.encode, documents="paragraph", end_token=END)


def main():
    torch.manual_seed(0)
    mixed = feedrate.mix([open_text("email"), open_text("asyncio")], weights=[0.75, 0.25])
    loader = feedrate.DataLoader(mixed, batch_size=8, shuffle=True, num_workers="auto")
    config = transformers.GPT2Config(
        vocab_size=END + 1, n_positions=LENGTH, n_embd=64, n_layer=2, n_head=2, eos_token_id=END
    )
    model = transformers.GPT2LMHeadModel(config)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts = {"model": model, "optimiser": optimiser, "loader": loader}
    if CHECKPOINT.exists():
        for name, state in torch.load(CHECKPOINT).items():
            parts[name].load_state_dict(state)

    for step, batch in zip(range(STEPS), loader, strict=False):
        # With a cache, transformers would let the documents of a sequence attend to each other.
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.2f}")
    torch.save({name: part.state_dict() for name, part in parts.items()}, CHECKPOINT)


if __name__ == "__main__":
    main()
