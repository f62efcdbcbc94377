"""`feedrate.prepare`."""

from typing import Any

from feedrate.errors import InputError
from feedrate.loader.integrations.accelerate import prepare_loader
from feedrate.loader.integrations.transformers import is_trainer, prepare_trainer


def prepare(accelerator: Any, loader: Any = None) -> Any:
    """Keep feedrate's engine under Hugging Face's frameworks, which build stock loaders.

        trainer = feedrate.prepare(trainer)
        loader = feedrate.prepare(accelerator, loader)

    Args:
        accelerator: An `Accelerator`. Or, alone, a transformers or TRL trainer, which is changed
            in place and returned. It keeps its sampler, its options and its streams, and gets
            `num_workers="auto"` unless it has a number of workers.
        loader: What `accelerator.prepare` would take. Its result is returned.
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
