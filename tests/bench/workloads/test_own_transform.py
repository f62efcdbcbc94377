"""Verification of a transform that feedrate knows nothing about."""

import os
from dataclasses import replace

import pytest
import torch
from torchvision import transforms as tv

from feedrate.bench.adapters import resolve_names
from feedrate.bench.own_code import on_own_transform
from feedrate.bench.runner.adapter_info import describe, load_adapter
from feedrate.bench.runner.plan import BenchOptions
from feedrate.bench.workloads import open_workload
from feedrate.bench.workloads.base import WorkloadRequest
from feedrate.bench.workloads.images import own_transform, workload
from feedrate.bench.workloads.verification import find_faults
from feedrate.errors import InputError
from support import write_classes

STEPS = {
    "crop": tv.RandomResizedCrop(24),
    "flip": tv.RandomVerticalFlip(),
    "jitter": tv.ColorJitter(brightness=0.4),
    "tensor": tv.ToTensor(),
    "normalise": tv.Normalize(0.5, 0.25),
}


@pytest.fixture
def opened(request, monkeypatch, tmp_path):
    """Open photos with a transform. It is probed in this process, which is quicker."""
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    monkeypatch.setattr(
        workload, "call_in_child", lambda _, asked, *__: own_transform.probe_outputs(**asked)
    )
    options = BenchOptions(WorkloadRequest(str(write_classes(tmp_path / "photos")), 32, 32))

    def open_with(transform):
        holding = on_own_transform(options, lambda: transform)
        request.addfinalizer(lambda: holding.__exit__(None, None, None))
        torch.manual_seed(0)
        return open_workload(holding.__enter__().workload)

    return open_with


def faults_with(data, transform, shift=0):
    def load(index):
        return transform(data.decode(data.read((index + shift) % len(data))), index), index

    class Loader:
        sampler = data.sampler()

        def __iter__(self):
            for indices in torch.utils.data.BatchSampler(self.sampler, data.batch_size, False):
                yield data.collate([load(index) for index in indices])

    return [fault.code for fault in find_faults(Loader(), data)]


def composed(**changes):
    steps = tv.Compose(list(filter(None, (STEPS | changes).values())))
    return lambda image, _: steps(image)


@pytest.mark.slow
def test_a_loader_that_runs_other_steps_is_caught(opened):
    data = opened(tv.Compose(list(STEPS.values()))).marked()

    def frozen(image, index):
        torch.default_generator.manual_seed(index)
        return composed()(image, index)

    assert faults_with(data, composed()) == []
    for changes in ({"flip": None}, {"jitter": None}, {"crop": tv.Resize(24)}, {"normalise": None}):
        assert faults_with(data, composed(**changes)) in (["range"], ["augmentation"]), changes
    assert faults_with(data, composed(crop=tv.RandomResizedCrop(20))) == ["shape"]
    assert faults_with(data, composed(), shift=1) == ["labels"]
    assert faults_with(data, frozen) == ["augmentation"]


@pytest.mark.slow
@pytest.mark.thorough
def test_ours_and_another_decoder_pass_on_several_views(opened):
    data = opened([tv.Compose([tv.Resize(size), tv.ToTensor()]) for size in ((16, 24), (8, 8))])
    for target in resolve_names(["feedrate", "torch-tv"]):
        for each in (data.marked(), data):
            assert find_faults(load_adapter(target).build(each, None, num_workers=0), each) == []
    for target in resolve_names(["dali", "ffcv", "albumentations", "turboloader-raw"]):
        assert "transform" in describe(target, replace(data)).unsupported


def test_a_transform_that_makes_no_tensor_is_refused(opened):
    with pytest.raises(InputError, match="returns a Image, and has to return a tensor"):
        opened(tv.Resize(8))
    with pytest.raises(InputError, match="the transform is a int"):
        opened(3)
