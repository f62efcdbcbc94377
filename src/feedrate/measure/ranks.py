"""This process's place in distributed training."""

import os

import torch.distributed


def rank() -> int:
    return torch.distributed.get_rank() if _in_group() else _number("RANK", 0)


def ranks() -> int:
    return torch.distributed.get_world_size() if _in_group() else _number("WORLD_SIZE", 1)


def _in_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default
