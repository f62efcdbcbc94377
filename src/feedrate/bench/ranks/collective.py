"""What the ranks of a run say to each other. Without a process group there is only this one."""

from typing import Any, TypeVar

import torch
import torch.distributed

Value = TypeVar("Value")

dist: Any = torch.distributed  # Most of it exists only in builds that support it.


def from_all(value: Value) -> list[Value]:
    if not _in_group():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def all_agree(yes: bool) -> bool:
    """One all-reduce, which holds the ranks together as that of the gradients does."""
    if not _in_group():
        return yes
    dist.all_reduce(flag := torch.tensor(int(yes)), dist.ReduceOp.MIN)
    return bool(flag)


def _in_group() -> bool:
    return bool(dist.is_available() and dist.is_initialized())
