import pytest
import torch

from feedrate.measure.device import DeviceTimer, move_batch
from feedrate.measure.loop import TimingSpec, time_batches

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_moving_reaches_every_tensor():
    batch = torch.ones(2), [{"boxes": torch.ones(1), "name": "a"}]
    moved = move_batch(batch, torch.device("meta"), non_blocking=False)
    assert moved[0].is_meta
    assert moved[1][0]["boxes"].is_meta
    assert moved[1][0]["name"] == "a"


@needs_gpu
def test_queued_gpu_work_is_not_charged_to_the_loader():
    weights = torch.randn(4096, 4096, device="cuda")
    idle = []

    def batches():
        while True:
            idle.append(torch.cuda.current_stream().query())
            yield torch.ones(4096, 64)

    def step(batch):
        assert batch.is_cuda
        for _ in range(10):
            weights @ weights

    timing = time_batches(batches, TimingSpec(0.3), step=step, device=DeviceTimer())
    assert all(idle[1:])
    assert timing.device.transfer_seconds > 0
    assert 0 < timing.device.utilisation <= 1
    assert timing.device.peak_memory_bytes >= weights.nbytes
