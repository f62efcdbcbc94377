"""The real datasets, transforms, collators and trainers that the loader makes promises about."""

import importlib
from itertools import islice

import numpy as np
import pytest
import torch

import feedrate
from loading import Of, plain, seed_all, steer_at_random

pytestmark = pytest.mark.slow


@pytest.fixture
def library(monkeypatch, tmp_path):
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "NO_ALBUMENTATIONS_UPDATE"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    return importlib.import_module


@pytest.fixture
def tokenizer(library):
    tokenizers = library("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<e>": 0, "a": 1, "b": 2}, "<e>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = dict.fromkeys(("eos_token", "pad_token", "mask_token"), "<e>")
    return library("transformers").PreTrainedTokenizerFast(tokenizer_object=words, **special)


def auto(dataset, size, **options):
    return feedrate.DataLoader(dataset, size, num_workers="auto", **options)


def assert_fresh_and_repeatable(make, monkeypatch):
    def run():
        seed_all(0)
        loader = make()
        return [str(batch.tolist()) for _ in range(3) for batch in loader]

    first = run()
    assert len(set(first)) == len(first) > 3
    steer_at_random(monkeypatch, 0)
    assert run() == first


@pytest.mark.parametrize("seed", [None, 7])
def test_albumentations_draws_anew_in_each_epoch(seed, library, monkeypatch):
    steps, image = library("albumentations"), np.arange(90_000, dtype=np.float32).reshape(300, 300)

    def make():
        crop = steps.Compose([steps.RandomCrop(2, 2), steps.HorizontalFlip()], seed=seed)
        return auto(Of(16, lambda _: crop(image=image)["image"].copy()), 2)

    assert_fresh_and_repeatable(make, monkeypatch)


def test_seeded_masks_differ_in_each_epoch(library, tokenizer, monkeypatch):
    def make():
        mask = library("transformers").DataCollatorForLanguageModeling(tokenizer, seed=42)
        rows = [{"input_ids": [1, 2] * 64}] * 16
        return auto(rows, 2, collate_fn=lambda batch: mask(batch)["labels"])

    assert_fresh_and_repeatable(make, monkeypatch)


def ids(batches):
    return [row for batch in batches for row in batch["id"].tolist()]


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_a_hugging_face_stream_resumes_without_reading_again(workers, library, tmp_path):
    def make(log):
        def note(row):
            with open(log, "a") as file:
                file.write(f"{row['id']}\n")
            return row

        table = library("datasets").Dataset.from_dict({"id": list(range(200))})
        return feedrate.DataLoader(table.to_iterable_dataset(8).map(note), 5, num_workers=workers)

    loader, resumed = make(tmp_path / "first"), make(tmp_path / "second")
    batches = iter(loader)
    early = ids(islice(batches, 23))
    resumed.load_state_dict(loader.state_dict())
    assert (rest := ids(resumed)) == ids(batches)
    assert sorted(early + rest) == list(range(200))
    assert sorted(map(int, (tmp_path / "second").read_text().split())) == sorted(rest)
    assert resumed.stats.workers == (4 if workers == "auto" else workers)
    assert len(ids(resumed)) == 200
    resumed.load_state_dict(resumed.state_dict())
    assert len(ids(resumed)) == 200


def test_a_shuffled_hugging_face_stream_loses_no_row_of_its_buffer(library):
    def make():
        table = library("datasets").Dataset.from_dict({"id": list(range(200))})
        loader = auto(table.to_iterable_dataset(40).shuffle(0, buffer_size=20), 5)
        loader.set_epoch(1)
        return loader

    loader, resumed = make(), make()
    early = ids(islice(loader, 11))
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(RuntimeWarning, match="read again"):
        assert sorted(early + ids(resumed)) == list(range(200))


def test_a_hugging_face_table_is_known_until_it_has_a_transform(library):
    from feedrate.loader.integrations.stock import why_workers_are_unsafe

    table = library("datasets").Dataset.from_dict({"id": [1, 2]}).with_format("torch")
    assert why_workers_are_unsafe(torch.utils.data.DataLoader(table)) is None
    changed = table.with_transform(lambda rows: rows)
    assert "transform" in why_workers_are_unsafe(torch.utils.data.DataLoader(changed))


@pytest.mark.parametrize("split", [False, True])
def test_accelerates_shards_resume_on_other_ranks(split, library):
    shard, seen, state = library("accelerate.data_loader").BatchSamplerShard, [], None
    states = []
    for ranks, steps in ((2, 3), (3, None)):
        for rank in range(ranks):
            seed_all(ranks)
            inner = torch.utils.data.DataLoader(range(99), 6, shuffle=True).batch_sampler
            loader = auto(range(99), 1, batch_sampler=shard(inner, ranks, rank, split))
            if state:
                loader.load_state_dict(state)
            seen += torch.cat(list(islice(loader, steps))).tolist()
            states.append(loader.state_dict())
        state = states[0]
    assert sorted(seen) == list(range(99))


def tiny_model(library):
    transformers = library("transformers")
    sizes = {"vocab_size": 3, "n_embd": 4, "n_layer": 1, "n_head": 1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def two_epochs(get_loader):
    seed_all(0)
    loader = get_loader()
    return [
        (plain(dict(batch)), torch.rand(()).item()) for _ in range(2) for batch in loader
    ], loader


@pytest.mark.parametrize(
    ("is_stream", "options"),
    [
        (False, {}),
        (True, {}),
        (True, {"dataloader_num_workers": 2}),
        (False, {"train_sampling_strategy": "group_by_length"}),
        (False, {"dataloader_drop_last": True, "dataloader_num_workers": 1}),
    ],
)
def test_a_prepared_trainer_gives_the_stock_ones_batches(
    is_stream, options, library, tokenizer, tmp_path
):
    transformers = library("transformers")
    texts = ["a b " * (1 + row * 7 % 20) for row in range(43)]
    table = library("datasets").Dataset.from_dict({"text": texts, **tokenizer(texts)})
    dataset = table.remove_columns("text").to_iterable_dataset(4) if is_stream else table

    def make():
        arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, **options)
        collate = transformers.DataCollatorWithPadding(tokenizer)
        return transformers.Trainer(tiny_model(library), arguments, collate, dataset, table)

    stock, ours = make(), feedrate.prepare(make())
    for name in ("get_train_dataloader", "get_eval_dataloader"):
        (expected, _), (batches, loader) = (two_epochs(getattr(t, name)) for t in (stock, ours))
        assert batches == expected
        assert type(loader.base_dataloader) is feedrate.DataLoader
        assert loader.stats.batches == len(batches) // 2


def test_a_prepared_trl_trainer_trains_to_the_same_weights(library, tokenizer, tmp_path):
    trl = library("trl")
    table = library("datasets").Dataset.from_dict({"text": ["a b " * n for n in range(1, 20)]})

    def train(prepare):
        seed_all(0)
        quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": []}
        arguments = trl.SFTConfig(tmp_path, num_train_epochs=2, use_cpu=True, bf16=False, **quiet)
        trainer = trl.SFTTrainer(tiny_model(library), arguments, None, table, None, tokenizer)
        prepare(trainer).train()
        return plain(trainer.model.state_dict()), trainer.callback_handler.train_dataloader

    (expected, _), (weights, loader) = train(lambda trainer: trainer), train(feedrate.prepare)
    assert weights == expected
    assert loader.stats.batches == 3


def test_prepare_says_what_it_takes():
    with pytest.raises(ValueError, match="It got only a list"):
        feedrate.prepare([])
