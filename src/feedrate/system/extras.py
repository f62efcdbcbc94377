"""Imports the modules that need one of feedrate's extras."""

from importlib import import_module
from types import ModuleType

from feedrate.errors import InputError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module, or say which extra to install. `purpose` is the sentence's subject."""
    try:
        return import_module(module)
    except ImportError as error:
        missing = error.name or "another package"
        raise InputError(
            f'{purpose} needs {missing}. Install it with: pip install "feedrate[{extra}]"'
        ) from None
