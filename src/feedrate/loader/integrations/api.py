"""`feedrate.prepare`."""

from typing import Any

from feedrate.errors import InputError
from feedrate.loader.integrations.accelerate import prepare_loader
from feedrate.loader.integrations.transformers import is_trainer, prepare_trainer


def prepare(accelerator: Any, loader: Any = None) -> Any:
    """Keep feedrate's engine under Hugging Face's frameworks, which build stock loaders.

    Args:
        accelerator: An `Accelerator`. Or, alone, a transformers or TRL trainer, which is changed in
            place. A trainer keeps its sampler, its options and its streams, and gets
            `num_workers="auto"` unless it has a number of workers.
        loader: With an `Accelerator`, the `feedrate.DataLoader` to prepare.

    Returns:
        The trainer, or what `accelerator.prepare(loader)` returns with our engine inside it.

    Example:
        ```python
        trainer = feedrate.prepare(transformers.Trainer(model, args, train_dataset=dataset))

        loader = feedrate.prepare(accelerator, feedrate.DataLoader(dataset, 64, num_workers="auto"))
        ```
    """
    if loader is not None:
        return prepare_loader(accelerator, loader)
    if not is_trainer(accelerator):
        raise InputError(
            "prepare takes a transformers or TRL trainer, or an Accelerator and a loader. It got "
            f"only a {type(accelerator).__name__}."
        )
    prepare_trainer(accelerator)
    return accelerator
