"""The loop, on a clock that only the loader and the step move."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from feedrate.errors import RunError
from feedrate.measure.batches import count_samples
from feedrate.measure.device import DeviceTimer
from feedrate.measure.loop import TimingSpec, time_batches
from feedrate.measure.steps import EmulatedStep, Lockstep


class Clock:
    now = 100.0

    def __call__(self):
        self.now += 1e-9
        return self.now

    def pass_(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", fake := Clock())
    return fake


class Loader:
    def __init__(self, clock, batches=50):
        clock.pass_(2)
        self.clock, self.batches = clock, batches

    def __iter__(self):
        self.clock.pass_(0.1)
        for _ in range(self.batches):
            self.clock.pass_(0.03)
            yield torch.zeros(8, 2), torch.zeros(8)


def test_each_phase_is_timed_apart(clock):
    timing = time_batches(lambda: Loader(clock), TimingSpec(1), step=lambda _: clock.pass_(0.01))
    assert timing.setup_seconds == pytest.approx(2)
    assert timing.first_batch_seconds == pytest.approx(0.13)
    assert timing.arrivals[:2] == pytest.approx((2.13, 2.17))
    assert timing.samples_per_second == pytest.approx(8 / 0.04, rel=1e-4)
    assert timing.utilisation == pytest.approx(0.25)
    assert timing.peak_memory_bytes > 50_000_000


def test_a_slow_first_step_does_not_count(clock):
    steps = iter([5.0] + [0.01] * 1000)
    timing = time_batches(
        lambda: Loader(clock), TimingSpec(1), step=lambda _: clock.pass_(next(steps))
    )
    assert timing.utilisation == pytest.approx(0.25)
    assert timing.samples_per_second == pytest.approx(200, rel=1e-4)


@pytest.mark.parametrize(
    ("span", "batches", "epochs"),
    [
        (TimingSpec(0.001), 8, []),
        (TimingSpec(0.001, queue=10), 30, []),
        (TimingSpec(0.001, min_epochs=2), 101, [400, 400]),
        (TimingSpec(0.001, queue=10, max_seconds=0.1), 5, []),
        (TimingSpec(1000, max_epochs=1), 50, [400]),
    ],
)
def test_when_timing_ends(clock, span, batches, epochs):
    timing = time_batches(lambda: Loader(clock), span)
    assert (len(timing.arrivals), timing.epoch_samples) == (batches, epochs)
    assert timing.utilisation is None


def test_a_generator_is_built_again_for_each_epoch(clock):
    timing = time_batches(lambda: iter(Loader(clock, 3)), TimingSpec(0.001))
    assert timing.epoch_samples == [24, 24]


def test_an_empty_loader_is_an_error():
    with pytest.raises(RunError, match="no batch"):
        time_batches(list, TimingSpec(1))


def test_an_emulated_step_makes_up_for_oversleeping(clock, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: clock.pass_(seconds + 0.002))
    step, started = EmulatedStep(0.01), clock.now
    for _ in range(100):
        step(None)
    assert clock.now - started == pytest.approx(1.002, abs=1e-4)


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        ({"audio": [np.zeros(16_000), np.zeros(9000)]}, 2),
        (torch.zeros(5, 3), 5),
        ([torch.zeros(5, 3, 8, 8), torch.zeros(5)], 5),
        ({"x": np.zeros((7, 2)), "y": [1] * 7}, 7),
        (["a", "b", "c"], 3),
        ((["a", "b", "c"], torch.zeros(3)), 3),
        (([torch.zeros(3, 8, 9), torch.zeros(3, 9, 9)], [{}, {}]), 2),
        ([{"image": torch.zeros(3, 8, 8)}] * 4, 4),
        (SimpleNamespace(name="a", images=torch.zeros(6, 2)), 6),
        (object(), 1),
    ],
)
def test_counting_samples(batch, count):
    assert count_samples(batch) == count


def test_waiting_for_other_ranks_is_no_part_of_the_step(monkeypatch):
    now = [0.0]

    def taking(seconds):
        return lambda _: now.append(now.pop() + seconds) or True

    monkeypatch.setattr("time.perf_counter", lambda: now[0] + 1e-9)
    step = Lockstep(taking(0.02), all_agree=taking(0.05))
    monkeypatch.setattr("feedrate.measure.loop.ResourceUsage.other_load_since", lambda *_: 0)
    with step.job():
        timing = time_batches(
            lambda: [[0]] * 20, TimingSpec(1), step=step, device=DeviceTimer(moves=False)
        )
    assert timing.step_seconds == pytest.approx(0.02)
