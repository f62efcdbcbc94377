"""Timing by events. `benchmarks/gpu.py` checks how close the idle shares are."""

import time
from dataclasses import replace
from itertools import repeat

import pytest
import torch
from torch.utils.data import DataLoader

import feedrate
from feedrate.bench.adapters.feedrate import Feedrate
from feedrate.bench.workloads.base import WorkloadRequest
from feedrate.bench.workloads.images.workload import ImageWorkload
from feedrate.bench.workloads.verification import find_faults
from feedrate.measure import cuda
from feedrate.measure.device import DeviceTimer, time_step
from feedrate.measure.loop import TimingSpec, time_batches
from feedrate.measure.steps import EmulatedStep
from feedrate.measure.torch_trials import under_test
from feedrate.measure.trials import TrialRunner
from feedrate.system.jobs.outcome import JobLimits
from loading import Noisy
from support import linux_only, write_classes

pytestmark = linux_only
TEN_BATCHES = TimingSpec(60, max_batches=10)


@pytest.fixture
def model(gpu):
    return torch.ones(1).to(gpu.device)


def test_the_host_runs_ahead_and_the_steps_are_timed_on_the_gpu(gpu, model):
    def step(batch):
        was_behind.append(bool(ends) and not ends[0].query())
        gpu.work(0.02 if ends else 0.3)
        ends.append(cuda.record(cuda.current_stream(gpu.device)))

    ends, was_behind = [], []
    timing = time_batches(
        lambda: repeat(0), TEN_BATCHES, step=step, device=DeviceTimer(moves=False)
    )
    assert was_behind[1]
    assert timing.step_seconds >= 0.015
    assert timing.arrivals[-1] - timing.arrivals[0] >= 0.35
    assert timing.device.transfer_seconds == 0
    assert 0 < timing.device.utilisation <= 1


def test_a_timing_queues_only_so_many_steps(stand_in):
    stand_in.queue_length = 1000
    torch.ones(1).to(stand_in.device)
    spec, timer = TimingSpec(0.05), DeviceTimer(moves=False)
    timing = time_batches(lambda: repeat(0), spec, step=lambda _: stand_in.work(0.01), device=timer)
    assert timing.total_seconds > 0.01 * len(timing.arrivals)
    assert len(timing.arrivals) < 60


def test_a_step_is_timed_with_the_work_that_it_queues(gpu):
    def step(batch):
        torch.ones(1).to(gpu.device)  # Only its first call tells which GPU it uses.
        gpu.work(0.03)

    assert time_step(step, None)[0] >= 0.025


@pytest.mark.parametrize("step", [None, EmulatedStep(0.001)])
def test_the_copy_to_the_device_is_timed(stand_in, step):
    stand_in.copy_seconds = 0.01
    batches = repeat(torch.ones(4))
    timing = time_batches(lambda: batches, TEN_BATCHES, step=step, device=DeviceTimer(moves=True))
    assert timing.transfer_seconds >= 0.009
    assert timing.samples_per_second <= 4 / 0.009


def test_each_rank_times_on_its_own_gpu(stand_in, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    time_batches(lambda: repeat(torch.ones(4)), TEN_BATCHES, device=DeviceTimer(moves=True))
    assert stand_in.contexts == {1}


def test_a_trial_is_timed_on_the_gpu_that_its_loader_names(stand_in):
    loader = under_test(feedrate.DataLoader(range(10), device="cuda:1"))
    assert TrialRunner(loader, JobLimits(9), gpu=True).time({}, TEN_BATCHES).device
    assert stand_in.contexts == {1}


def test_waits_that_the_gpu_covers_are_in_no_figure(gpu, model):
    watched = feedrate.watch(DataLoader(Noisy(8, seconds=0.02)))
    gpu.work(0.3)
    for _ in watched:
        gpu.work(0.06)
        assert watched.figures()["wait_share"] < 0.1  # Reading them waits for nothing.
    gpu.synchronize()
    figures = watched.figures()
    assert figures["step_seconds"] >= 8 * 0.02
    assert max(figures["wait_share"], figures["recent_wait_share"]) < 0.1
    spans = [each for each in watched.diagnosis().trace if each.track == "training"]
    assert sum(each.seconds for each in spans if each.name != "step") < 0.02
    assert getattr(gpu, "contexts", {1}) == {1}


def test_a_gpu_that_waits_for_the_copy_is_idle(stand_in):
    torch.ones(1).to(stand_in.device)
    stand_in.copy_seconds = 0.1
    watched = feedrate.watch(feedrate.DataLoader(range(5), device=stand_in.device))
    list(watched)
    stand_in.synchronize()
    assert watched.figures()["waited_seconds"] >= 0.25


@pytest.mark.usefixtures("quick_trials")
def test_diagnose_finds_no_stall_behind_queued_steps(gpu, model):
    loader = DataLoader(Noisy(200, seconds=0.02))
    found = feedrate.diagnose(loader, step=lambda _: gpu.work(0.05), budget=99, progress=False)
    assert found.bottleneck == "none"
    assert getattr(gpu, "contexts", {1}) == {1}


def test_bench_verifies_and_times_batches_that_arrive_on_the_device(gpu, tmp_path):
    cuda.set_device(gpu.device)
    request = WorkloadRequest(str(write_classes(tmp_path, each=16)), 32, 8, {"size": 16})
    data = replace(ImageWorkload.open(request), gpu=True)
    loader = Feedrate().build(data, tmp_path, num_workers=0)
    assert next(iter(loader))[0].device == gpu.device
    assert not find_faults(loader, data)
    assert time_batches(lambda: loader, TEN_BATCHES, device=DeviceTimer(moves=True)).device


@pytest.mark.slow
@pytest.mark.parametrize("own_step", [False, True])
@pytest.mark.usefixtures("quick_trials")
def test_tune_starts_cuda_only_in_its_forks(stand_in, own_step):
    step = (lambda _: time.sleep(0.002)) if own_step else 0.002
    tuning = feedrate.tune(DataLoader(range(200)), step=step, progress=False)
    assert not stand_in.is_started()
    assert {each.timing.device is None for each in tuning.trials if each.timing} == {own_step}
    assert ("not-pinned" in [notice.code for notice in tuning.notices]) == own_step
