"""Tensors that travel in a smaller form than the one in which the training loop gets them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from feedrate.measure.batches import map_batch

Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]
"""Returns an uninitialised tensor of a shape and a dtype."""


class Compact(ABC):
    """Stands for a tensor of a batch on its way to a GPU, or over a network.

    The invariants:

    1. **`expand` gives the tensor bit for bit**, in the same layout, on any device.
    2. **All random draws have been made**, so it does not matter where or when it is expanded.
    3. **It is a dataclass**, whose tensors are sent, pinned and moved like any others.
    4. **Only `BatchSource.fill_compact` returns one**, and the loader expands it. It never reaches
       a transform, a `collate_fn` or the training loop.
    """

    @abstractmethod
    def expand(self, allocate: Allocate | None = None) -> torch.Tensor:
        """Return the tensor, on the device where this is. On the CPU it comes from `allocate`."""

    @classmethod
    @abstractmethod
    def join(
        cls, pieces: Sequence[Self], concatenate: Callable[[Sequence[torch.Tensor]], torch.Tensor]
    ) -> Self | None:
        """Return one that has the samples of all the pieces, or None if none can."""


def expand_batch(batch: Any, allocate: Allocate | None = None) -> Any:
    """Return the batch with each `Compact` in it expanded."""
    return map_batch(batch, lambda each: each.expand(allocate), lambda x: isinstance(x, Compact))
