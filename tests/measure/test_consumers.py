from collections import UserDict

import pytest
import torch

from feedrate.measure.device import move_batch


def test_moving_reaches_every_tensor():
    batch = torch.ones(2), [{"boxes": torch.ones(1), "name": "a"}]
    moved = move_batch(batch, torch.device("meta"), non_blocking=False)
    assert moved[0].is_meta
    assert moved[1][0]["boxes"].is_meta
    assert moved[1][0]["name"] == "a"


class LikeTensorDict(UserDict):
    """It iterates over its rows, and casts what it is given to its device, if it has one."""

    def __init__(self, values, device=None):
        self.data, self.device = dict(values), device

    def __iter__(self):
        return iter(range(5))

    def __setitem__(self, name, value):
        self.data[name] = value.to(self.device or value.device)

    def keys(self):
        return self.data.keys()

    def values(self):
        return self.data.values()

    def to(self, device):
        return LikeTensorDict({name: each.to(device) for name, each in self.data.items()}, device)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_mapping_like_a_tensordict_is_moved(device):
    batch = LikeTensorDict({"x": torch.zeros(5)}, device)
    assert move_batch(batch, torch.device("meta"), non_blocking=False)["x"].is_meta
    assert batch["x"].is_cpu
