"""Puts the loaders of a transformers or TRL trainer on our engine."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils import data

from feedrate.loader.integrations.accelerate import put_under
from feedrate.loader.integrations.stock import adopt, can_adopt, make_auto
from feedrate.loader.rng import derive_seed

_METHODS = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader")


def is_trainer(value: object) -> bool:
    return all(hasattr(value, name) for name in (*_METHODS, "accelerator", "args"))


def prepare_trainer(trainer: Any) -> None:
    """Replace what iterates a trainer's loaders. The trainer still builds and prepares each."""
    for name in _METHODS:
        # The trainer saves no loader state, so a resumed run must find the same draws by itself.
        seed = derive_seed("trainer", trainer.args.seed) if name == _METHODS[0] else None
        setattr(trainer, name, _on_our_engine(getattr(trainer, name), seed))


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
