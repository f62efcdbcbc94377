"""`feedrate.PadCollate`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate

from feedrate.datasets.audio import AudioDataset
from feedrate.errors import InputError
from feedrate.protocols.batch_source import loads_like
from feedrate.protocols.collating import InPlaceCollate
from feedrate.protocols.joining import Allocate, allocate_private
from feedrate.protocols.tracked_keys import tracked_like
from feedrate.units import checked_integer


class PadCollate(InPlaceCollate):
    """A `collate_fn` that pads sequences to the batch's longest, and gives their lengths.

    A sequence is a tensor or an array with a dimension, or a list of numbers. Other fields are
    collated as torch does. Under `feedrate.DataLoader`, each sequence is written straight into the
    memory that the training loop gets, and an `AudioDataset` with no transform decodes there.

    | a sample | its batch |
    | --- | --- |
    | `waveform` | `[waveforms, lengths]` |
    | `(waveform, label)` | `[waveforms, labels, lengths]` |
    | `(waveform, tokens)` | `[waveforms, tokens, waveform_lengths, token_lengths]` |
    | `{"audio": waveform, ...}` | `{"audio": waveforms, ..., "audio_lengths": lengths}` |

    Args:
        value: What to pad with. A dict gives it by a field's key or position, and 0 for the rest.
        dim: The dimension of a sample that is padded. For features of time x bands, pass 0. A
            field that lacks it is padded along its last.
        multiple: The padded length is rounded up to a multiple of this.

    Example:
        ```python
        collate = feedrate.PadCollate({"input_ids": tokenizer.pad_token_id, "labels": -100})
        loader = feedrate.DataLoader(rows, batch_sampler=batches, collate_fn=collate)
        ```
    """

    def __init__(
        self, value: float | Mapping[str | int, float] = 0, *, dim: int = -1, multiple: int = 1
    ) -> None:
        values = value.values() if isinstance(value, Mapping) else [value]
        if not all(isinstance(each, int | float | np.number) for each in values):
            raise InputError(f"value must be a number, or a dict of numbers: {value!r:.80}")
        if type(dim) is not int:
            raise InputError(f"dim must be a whole number: {dim!r}")
        self.value, self.dim, self.multiple = value, dim, checked_integer(multiple, "multiple", 1)

    def __call__(self, samples: Sequence[Any]) -> Any:
        return self.collate(samples, allocate_private)

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> Any:
        first = samples[0]
        if not isinstance(first, Mapping | tuple | list) or _is_sequence(samples):
            return self.collate([(each,) for each in samples], allocate)
        names = list(first) if isinstance(first, Mapping) else range(len(first))
        if any(len(each) != len(first) for each in samples):
            raise InputError("the samples of a batch must all have the same fields.")
        if isinstance(self.value, Mapping) and (unknown := self.value.keys() - set(names)):
            raise InputError(f"value names {unknown.pop()!r}, but the fields are {list(names)}.")
        fields, lengths = {}, dict[str | int, torch.Tensor]()
        for name in names:
            fields[name], own = self._field(name, [each[name] for each in samples], allocate)
            lengths |= {name: own[0]} if own else {}
        if isinstance(first, Mapping):
            added = {f"{name}_lengths": each for name, each in lengths.items()}
            return fields | {name: each for name, each in added.items() if name not in fields}
        return [*fields.values(), *lengths.values()]

    def fill_batch(self, dataset: Any, keys: Sequence[Any], allocate: Allocate) -> Any:
        """Have an `AudioDataset` decode into the padded batch, so that nothing is copied."""
        while loads_like(dataset, Subset):
            keys = tracked_like(keys, [dataset.indices[key] for key in keys[:]])
            dataset = dataset.dataset
        named = self.value.keys() if isinstance(self.value, Mapping) else set()
        is_plain = self.dim in (-1, 1) and self._value(0) == 0 and named <= {0, 1}
        if not (
            is_plain and isinstance(dataset, AudioDataset) and loads_like(dataset, AudioDataset)
        ):
            return None
        if (filled := dataset.fill_padded(keys, allocate, self.multiple)) is None:
            return None
        targets, target_lengths = self._field(1, filled.targets, allocate)
        lengths = torch.tensor(filled.lengths, device="cpu")
        return [filled.waveforms, targets, lengths, *target_lengths]

    def _field(
        self, name: str | int, values: list[Any], allocate: Allocate
    ) -> tuple[Any, list[torch.Tensor]]:
        """Return a field's batch, and a list that has its lengths if it was padded."""
        if not _is_sequence(values):
            return default_collate(values), []
        batch, lengths = self._padded(name, _tensors(values), allocate)
        return batch, [lengths]

    def _value(self, name: str | int) -> float:
        return self.value.get(name, 0) if isinstance(self.value, Mapping) else self.value

    def _padded(
        self, name: str | int, tensors: list[torch.Tensor], allocate: Allocate
    ) -> tuple[torch.Tensor, torch.Tensor]:
        first = tensors[0]
        dim = self.dim % first.ndim if -first.ndim <= self.dim < first.ndim else first.ndim - 1
        before, after = first.shape[:dim], first.shape[dim + 1 :]
        for each in tensors:
            rest = each.ndim, each.shape[:dim], each.shape[dim + 1 :], each.dtype
            if rest != (first.ndim, before, after, first.dtype):
                raise InputError(
                    f"cannot pad field {name!r} along dimension {dim}: one sample has "
                    f"{_described(first)}, and another {_described(each)}. Pass dim= for another "
                    "dimension, or mono=True to a dataset whose recordings differ in channels."
                )
        lengths = [each.shape[dim] for each in tensors]
        shape = (len(tensors), *before, max(lengths) + -max(lengths) % self.multiple, *after)
        batch = allocate(shape, first.dtype) if first.is_cpu else first.new_empty(shape)
        for at, (each, length) in enumerate(zip(tensors, lengths, strict=True)):
            row = batch[at]
            row.narrow(dim, 0, length).copy_(each)
            row.narrow(dim, length, shape[dim + 1] - length).fill_(self._value(name))
        return batch, torch.tensor(lengths, device="cpu")


def _is_sequence(values: Sequence[Any]) -> bool:
    """Whether a field holds sequences. Empty lists say nothing of their items."""
    if isinstance(first := values[0], torch.Tensor | np.ndarray):
        return first.ndim > 0 and (isinstance(first, torch.Tensor) or first.dtype.kind in "biufc")
    some = next((each for each in values if type(each) is list and each), [])
    return type(first) is list and all(isinstance(item, int | float | np.number) for item in some)


def _tensors(values: list[Any]) -> list[torch.Tensor]:
    if type(values[0]) is not list:
        return [torch.as_tensor(each) for each in values]
    # All the lists get one dtype, which an empty one could not tell.
    items = np.array([item for each in values for item in each] or np.empty(0, np.int64))
    return list(torch.from_numpy(items).split([len(each) for each in values]))


def _described(tensor: torch.Tensor) -> str:
    return f"{tuple(tensor.shape)} of {tensor.dtype}"
