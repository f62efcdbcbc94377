import torch

from feedrate.measure.device import move_batch


def test_moving_reaches_every_tensor():
    batch = torch.ones(2), [{"boxes": torch.ones(1), "name": "a"}]
    moved = move_batch(batch, torch.device("meta"), non_blocking=False)
    assert moved[0].is_meta
    assert moved[1][0]["boxes"].is_meta
    assert moved[1][0]["name"] == "a"
