"""Real language models on `TokenDataset` and `mix`."""

import json
import os
import subprocess
import sys
from itertools import chain
from pathlib import Path

import pytest
import torch

import feedrate
from corpora import END, documents, write_flat
from support import linux_only, torchrun

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).with_name("token_training.py")
EXAMPLE = Path(__file__).parents[2] / "examples" / "language_model.py"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def small_gpt2():
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 200, "n_positions": 64, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.5)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("packing", ["concat", "fit"])
@pytest.mark.parametrize("prompt", [0, 2])
def test_a_packed_rows_loss_is_that_of_its_documents_taken_apart(packing, prompt, tmp_path):
    texts = [text for text in documents(8, longest=10) if len(text) > 3]
    rows = ({"text": text, "mask": [at >= prompt for at in range(len(text))]} for text in texts)
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = feedrate.TokenDataset(path, 64, packing=packing, end_token=END, mask_column="mask")
    (batch,), model = feedrate.DataLoader(dataset), small_gpt2()
    total = count = 0
    for text in texts:
        ids, labelled = torch.tensor([text]), len(text) - max(prompt, 1)
        labels = ids.masked_fill(torch.arange(len(text)) < prompt, -100)
        total, count = total + model(ids, labels=labels).loss.item() * labelled, count + labelled
    assert len(texts) > 3
    assert model(**batch, use_cache=False).loss.item() == pytest.approx(total / count, rel=1e-5)
    # With a mask, the documents attend to each other, and this model shows it.
    leaky = model(**batch, attention_mask=torch.ones(1, 64), use_cache=False).loss.item()
    assert leaky != pytest.approx(total / count, rel=1e-3)


def test_a_trainer_whose_collator_would_join_the_documents_gets_a_warning(tmp_path):
    import transformers

    from corpora import word_tokenizer

    path = write_flat(tmp_path / "a.bin", documents(8))
    mixed = feedrate.mix([feedrate.TokenDataset(path, 16, dtype="uint16", end_token=END)])
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(
        small_gpt2(), arguments, train_dataset=mixed, processing_class=word_tokenizer(["a"])
    )
    assert "attention_mask" in trainer.data_collator([mixed[0]])
    with pytest.warns(RuntimeWarning, match="default_data_collator"):
        feedrate.prepare(trainer)


def run(*command, **options):
    done = subprocess.run(
        command, env=os.environ | OFFLINE, capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.thorough
@linux_only
@pytest.mark.parametrize("ranks", [1, 4])
def test_the_trainer_resumes_on_other_ranks_with_the_same_global_batches(ranks, two_ranks):
    run(
        *(torchrun(ranks) if ranks > 1 else [sys.executable]),
        SCRIPT,
        two_ranks,
        f"{ranks}-",
        "3",
        "7",
    )
    unbroken, losses = read_run(two_ranks / "unbroken")
    for step in (3, 7):  # In the first epoch, and in the second.
        resumed, resumed_losses = read_run(two_ranks / f"{ranks}-{step}")
        assert resumed == {at: batch for at, batch in unbroken.items() if at >= step}
        assert resumed_losses == pytest.approx(losses, rel=1e-3)
    assert [sum(max(row) < 1000 for row in batch) for batch in unbroken.values()] == [6] * 10
    first, second = ([*chain(*(unbroken[at] for at in range(n, n + 5)))] for n in (0, 5))
    assert first != second
    assert sorted(first) == sorted(second)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    write_flat(folder / "web.bin", documents(60))
    write_flat(folder / "code.bin", documents(10, longest=12, first=1000))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEEDRATE_CACHE_DIR", str(folder / "cache"))
        run(*torchrun(2), SCRIPT, folder, "unbroken")
    return folder


def read_run(folder):
    """Return each step's global batch, and the losses."""
    ranks = [json.loads(path.read_text()) for path in sorted(folder.glob("?.json"))]
    steps = {
        int(at): sorted(chain(*(each["seen"][at] for each in ranks))) for at in ranks[0]["seen"]
    }
    return steps, ranks[0]["losses"]


@pytest.mark.thorough
def test_the_example_learns(tmp_path):
    lines = run(sys.executable, EXAMPLE, cwd=tmp_path).splitlines()
    losses = [float(line.split()[-1]) for line in lines if line.startswith("step")]
    assert losses[-1] < 0.7 * losses[0]
