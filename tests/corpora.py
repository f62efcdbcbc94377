"""Token files written without feedrate, and the sequences that they must give."""

import struct
from itertools import accumulate, chain

import numpy as np
import torch

END = 1
_CODES = {"uint8": 1, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def documents(count, longest=20, seed=0, first=2):
    """Every token but the end token is unique, so that it shows where it came from."""
    sizes = np.random.default_rng(seed).integers(0, longest, count).tolist()
    starts = accumulate(sizes, initial=first)
    return [[*range(start, start + size), END] for start, size in zip(starts, sizes, strict=False)]


def write_flat(path, texts, dtype="uint16"):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.array([*chain(*texts)], dtype).tofile(path)
    return path


def write_megatron(path, texts, dtype="uint16", sentence=None):
    """With `sentence`, a document is several sequences of that many tokens."""
    write_flat(path, texts, dtype)
    step = sentence or 2**31
    parts = [[len(text[at : at + step]) for at in range(0, len(text), step)] for text in texts]
    sizes, firsts = [*chain(*parts)], [*accumulate(map(len, parts), initial=0)]
    offsets = [np.dtype(dtype).itemsize * each for each in accumulate(sizes, initial=0)][:-1]
    layout = f"<QBQQ{len(sizes)}i{len(sizes)}q{len(firsts)}q"
    numbers = (1, _CODES[dtype], len(sizes), len(firsts), *sizes, *offsets, *firsts)
    path.with_suffix(".idx").write_bytes(b"MMIDIDX\0\0" + struct.pack(layout, *numbers))
    return path


def write_sparse(path, tokens):
    """A flat file of uint16 that takes no room on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(2 * tokens)
    return path


def concatenated(texts, length, pad=END, masked=None):
    """The items of `packing="concat"`. `masked` says how many tokens of each text get no label."""
    marked = [
        (token, at == 0, at < prompt)
        for text, prompt in zip(texts, masked or [0] * len(texts), strict=True)
        for at, token in enumerate(text)
    ]
    items = []
    for start in range(0, len(marked), length):
        ids, positions, labels = [], [], []
        for token, is_first, is_masked in marked[start : start + length]:
            ids.append(token)
            positions.append(0 if is_first or not positions else positions[-1] + 1)
            labels.append(-100 if is_masked or not positions[-1] else token)
        gap = length - len(ids)
        ids, positions, labels = ids + [pad] * gap, [*positions, *range(gap)], labels + [-100] * gap
        items.append({"input_ids": ids, "position_ids": positions, "labels": labels})
    return items


def items_of(dataset):
    return [as_lists(dataset[index]) for index in range(len(dataset))]


def rows_of(batches):
    rows = (
        {k: v[row] for k, v in b.items()} for b in batches for row in range(len(b["input_ids"]))
    )
    return list(map(as_lists, rows))


def as_lists(item):
    assert all(each.dtype == torch.int64 for each in item.values())
    return {name: each.tolist() for name, each in item.items()}


def parts_of(item):
    """Cut an item where transformers would: wherever a position does not follow the last."""
    starts = np.flatnonzero(np.diff(item["position_ids"]) != 1) + 1
    parts = (np.split(np.array(item[name]), starts) for name in ("input_ids", "labels"))
    return [(ids.tolist(), labels.tolist()) for ids, labels in zip(*parts, strict=True)]


def by_letter(text):
    return [ord(letter) for letter in text]


def word_tokenizer(texts):
    """A tokenizer of transformers', with a token for each word. It begins a text with <s>."""
    import tokenizers
    import transformers

    words = ["<s>", "</s>", "<unk>", *sorted({word for text in texts for word in text.split()})]
    model = tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>")
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="</s>", pad_token="</s>", model_max_length=8
    )
