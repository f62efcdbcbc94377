"""What feedrate's own collate functions tell the loader. This is not public."""

from collections.abc import Sequence
from typing import Any

from feedrate.protocols.joining import Allocate


class InPlaceCollate:
    """A `collate_fn` that can write into the loader's buffers, which spares the batch a copy."""

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> Any:
        """Return what calling this object does, with its large tensors from `allocate`."""
        raise NotImplementedError

    def fill_batch(self, dataset: Any, keys: Sequence[Any], allocate: Allocate) -> Any:
        """Return the collated samples, or None, under the rules of `BatchSource.fill_batch`."""
        return None

    @staticmethod
    def of(collate: object) -> "InPlaceCollate | None":
        """Return a `collate_fn` if it is one, and no subclass has changed what calling it does."""
        owners = (base for base in type(collate).__mro__ if "__call__" in vars(base))
        is_one = isinstance(collate, InPlaceCollate) and "fill_batch" in vars(next(owners))
        return collate if is_one else None  # type: ignore[return-value]
