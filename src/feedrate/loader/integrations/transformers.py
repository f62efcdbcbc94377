"""Puts the loaders of a transformers or TRL trainer on our engine."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch.utils import data

from feedrate.loader.integrations.accelerate import put_under
from feedrate.loader.integrations.stock import adopt, can_adopt, make_auto
from feedrate.loader.rng import GLOBALS, derive_seed, preserved
from feedrate.protocols.samplers import ComputedShuffle

_METHODS = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader")


def is_trainer(value: object) -> bool:
    return all(hasattr(value, name) for name in (*_METHODS, "accelerator", "args"))


def prepare_trainer(trainer: Any) -> None:
    """Replace what iterates a trainer's loaders. The trainer still builds and prepares each."""
    if _joins_documents(trainer):
        warnings.warn(
            "the trainer's collator adds an attention_mask, so transformers will let the documents "
            "of a packed sequence attend to each other. Pass "
            "data_collator=transformers.default_data_collator.",
            RuntimeWarning,
            stacklevel=3,
        )
    for name in _METHODS:
        # The trainer saves no loader state, so a resumed run must find the same draws by itself.
        seed = derive_seed("trainer", trainer.args.seed) if name == _METHODS[0] else None
        setattr(trainer, name, _on_our_engine(getattr(trainer, name), seed))


def _joins_documents(trainer: Any) -> bool:
    """Return whether its collator undoes the packing of our tokens, as a tokenizer's does."""
    if isinstance(dataset := getattr(trainer, "train_dataset", None), ComputedShuffle):
        with contextlib.suppress(Exception), preserved(GLOBALS):  # Training will show what failed.
            sample = dataset[0]  # type: ignore[index]
            return "position_ids" in sample and "attention_mask" in trainer.data_collator([sample])
    return False


def _on_our_engine(get_loader: Callable[..., Any], seed: int | None) -> Callable[..., Any]:
    @functools.wraps(get_loader)
    def get(*arguments: Any, **options: Any) -> Any:
        prepared = get_loader(*arguments, **options)
        stock = getattr(prepared, "base_dataloader", None)
        if stock is not None and can_adopt(stock):
            loader = adopt(stock)
            if not stock.num_workers:
                make_auto(loader, seed=seed)
                if isinstance(stock.dataset, data.IterableDataset):
                    loader.max_workers = 1  # More would give its shards in another order.
            put_under(prepared, loader)
        return prepared

    return get
