"""Keeps the loop's state out of a batch: torch's modes, and the files that a fork shares."""

import contextlib
import io
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from feedrate.loader.inspection import graph

_AUTOCAST_DEVICES = ("cpu", "cuda")


class TorchModes(NamedTuple):
    """The modes that an epoch's batches are made under, as its start found them.

    Autocast is off.
    """

    grad_enabled: bool
    default_dtype: torch.dtype

    @classmethod
    def now(cls) -> "TorchModes":
        return cls(torch.is_grad_enabled(), torch.get_default_dtype())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
                torch.set_autocast_enabled(device, False)
                stack.callback(torch.set_autocast_enabled, device, True)
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            if torch.is_grad_enabled() != self.grad_enabled:
                stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            if (dtype := torch.get_default_dtype()) != self.default_dtype:
                torch.set_default_dtype(self.default_dtype)
                stack.callback(torch.set_default_dtype, dtype)
            yield


def files_of(roots: Mapping[str, Any]) -> list[io.IOBase]:
    return [node.value for node in graph.walk(roots) if issubclass(type(node.value), io.IOBase)]
