"""`feedrate bench`: from a dataset to a verified ranking of loaders, each at its best settings.

`api.run_benchmark` is the way in. `scenarios` decides what is run and in which order, `runner` runs
one adapter in processes of its own, `adapters` has one for each library, and `workloads` has the
work that they are given.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class _CallablePackage(ModuleType):
    """Makes `feedrate.bench(dataset)` call `api.bench`.

    Importing a submodule binds this package to `feedrate.bench`, so no function can have that name.
    """

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.__wrapped__(*arguments, **options)

    @property
    def __wrapped__(self) -> Any:
        """`inspect.signature` follows this."""
        return import_module("feedrate.bench.api").bench


sys.modules[__name__].__class__ = _CallablePackage
