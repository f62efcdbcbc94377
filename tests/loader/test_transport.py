import multiprocessing
import os
import shutil
import subprocess
import sys
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data
from torchvision import tv_tensors

import feedrate
from feedrate.loader.transport import buffers, serialization
from feedrate.loader.transport.buffers import Arena
from feedrate.loader.transport.collate import BufferCollator
from feedrate.loader.transport.nontemporal_copy import copy_nontemporal
from feedrate.loader.workers import process, server
from loading import Of, plain
from support import linux_only, needs_fork

Pair = namedtuple("Pair", "left right")
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64]
VIEWS = [
    lambda t: t,
    lambda t: t.permute(list(reversed(range(t.ndim)))),
    lambda t: t[..., ::2] if t.ndim else t,
    lambda t: t[1:] if t.ndim else t,
    lambda t: t.expand(2, *t.shape),
    lambda t: t.conj(),
    lambda t: t.float().numpy().T if not t.is_complex() else t,
]
leaves = st.tuples(
    st.sampled_from([(), (0,), (1,), (3, 1), (2, 3, 4), (100, 90)]),
    st.sampled_from(DTYPES),
    st.sampled_from(VIEWS),
)


def small_arena():
    return Arena(lambda _, size: np.empty(size, np.uint8), smallest=64)


def nests(leaf):
    return st.recursive(
        leaf,
        lambda inner: st.tuples(
            st.sampled_from(["tuple", "list", "dict", "ordered", "pair"]),
            st.lists(inner, min_size=2, max_size=2),
        ),
        max_leaves=4,
    )


def make(plan):
    if len(plan) == 3:
        shape, dtype, view = plan
        return view((torch.rand(shape) * 2).to(dtype))
    kind, (left, right) = plan[0], map(make, plan[1])
    return {
        "tuple": (left, right, "text"),
        "list": [left, right, 1.5],
        "dict": {"a": left, "b": right},
        "ordered": OrderedDict(b=left, a=right),
        "pair": Pair(left, right),
    }[kind]


@given(nests(leaves))
def test_any_nest_survives_the_wire(plan):
    value, arena = make(plan), small_arena()
    payload, places = serialization.encode(value, arena)
    blocks = [arena._blocks[number].memory[at : at + size] for number, at, size in places]
    assert plain(serialization.decode(payload, blocks)) == plain(value)


@given(nests(leaves), st.integers(1, 3))
def test_samples_written_one_by_one_collate_as_by_torch(plan, size):
    samples, stacker = [make(plan) for _ in range(size)], BufferCollator(small_arena())
    stacker.begin(3)
    ours = stacker.collate([stacker.place(sample) for sample in samples])
    assert plain(ours) == plain(data.default_collate(samples))


def test_special_tensors_arrive_as_they_left():
    boxes = tv_tensors.BoundingBoxes(torch.rand(9000, 4), format="XYXY", canvas_size=(3, 4))
    frozen = np.zeros(50_000)
    frozen.flags.writeable = False
    images = torch.rand(2, 3, 90, 90).contiguous(memory_format=torch.channels_last)
    sent = [boxes, images, torch.eye(3).to_sparse(), torch.ones(2, requires_grad=True), frozen]
    (got,) = feedrate.DataLoader([sent], None, num_workers=1, collate_fn=lambda batch: batch)
    assert plain(got) == plain(sent)
    assert (got[0].canvas_size, got[1].stride()) == ((3, 4), images.stride())
    assert got[3].requires_grad
    assert got[4].flags.writeable


@pytest.mark.parametrize(
    "tensor",
    [
        torch.ones(2, requires_grad=True),
        torch.tensor([1 + 2j]).conj(),
        torch.ones(4, 1, 3, 3).to(memory_format=torch.channels_last),
        torch.arange(81).view(9, 9)[:1, 2:3],
    ],
)
def test_a_tensor_keeps_what_an_array_would_lose(tensor):
    with torch.no_grad():  # Here, `numpy()` accepts a tensor that requires a gradient.
        got = serialization.decode(serialization.encode(tensor)[0])
    assert torch.equal(got, tensor)
    assert (got.stride(), got.requires_grad) == (tensor.stride(), tensor.requires_grad)


def filled(index):
    return torch.full((20_000,), index)


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"num_workers": "auto", "max_workers": 0}])
def test_a_buffer_is_reused_only_when_its_last_view_is_gone(options):
    addresses, views = set(), {}
    for index, batch in enumerate(feedrate.DataLoader(Of(480, filled), 8, **options)):
        addresses.add(batch.data_ptr())
        if index % 15 == 0:
            views[index] = (batch[0, 5:7], batch.numpy()[0, :2], batch.detach().T[:2, 0])[
                index % 4 % 3
            ]
    assert all(view.tolist() == [8 * index] * 2 for index, view in views.items())
    assert len(addresses) <= len(views) + 6


def test_a_free_block_is_given_up_after_both_batches_and_seconds(monkeypatch):
    arena = Arena.private()
    arena.take(2**20)
    assert not any(arena.end_batch() for _ in range(100))
    monkeypatch.setattr(buffers, "_IDLE_SECONDS", 0)
    assert arena.end_batch() == [0]
    arena.take(2**20)
    assert not any(arena.end_batch() for _ in range(10))


@given(st.integers(0, 70), st.integers(0, 70), st.integers(0, 400), st.sampled_from(VIEWS[:6]))
def test_a_streamed_copy_is_exact_at_any_alignment(before, offset, size, view):
    source = view(torch.randint(1, 256, (offset + size,), dtype=torch.uint8)[offset:])
    whole = torch.zeros(before + source.numel() + 70, dtype=torch.uint8)
    target = copy_nontemporal(whole[before:-70].view(source.shape), source)
    assert torch.equal(target, source)
    assert whole.count_nonzero() == source.numel()


@needs_fork  # torch's way of sharing a tensor with other workers drops its conjugate bit.
def test_a_batch_larger_than_the_cache_collates_as_by_torch():
    rows = [(torch.rand(3, 250, 333), torch.rand(200_001).mul(1j).conj()) for _ in range(12)]
    (batch,) = feedrate.DataLoader(rows, 12, num_workers=1)
    assert all(map(torch.equal, batch, data.default_collate(rows)))


def test_a_batch_that_the_collate_function_keeps_is_not_overwritten():
    kept = []

    def collate(samples):
        kept.append(data.default_collate(samples))
        return kept[-1], kept[0][0, 0].item()

    loader = feedrate.DataLoader(Of(20, filled), num_workers=1, collate_fn=collate)
    assert [(batch[0, -1].item(), first) for batch, first in loader] == [(n, 0) for n in range(20)]


@linux_only
def test_a_batch_stays_valid_in_a_fork_after_the_parent_has_dropped_it():
    def check(batch, go):
        go.wait()
        os._exit(int(batch.numpy().any()))

    context = multiprocessing.get_context("fork")
    batches, go = iter(feedrate.DataLoader(Of(20, filled), num_workers=1)), context.Event()
    child = context.Process(target=check, args=(next(batches), go))
    child.start()
    assert sum(1 for _ in batches) == 19
    go.set()
    child.join()
    assert child.exitcode == 0


@linux_only
def test_kept_batches_of_varying_shape_hold_no_descriptor_and_no_dev_shm():
    import resource

    def pad(samples):
        return torch.nn.utils.rnn.pad_sequence(samples), data.default_collate([filled(1)])

    dataset = Of(500, lambda index: torch.full((5000 + 97 * (index % 50),), index))
    limits, files = resource.getrlimit(resource.RLIMIT_NOFILE), psutil.Process().num_fds()
    resource.setrlimit(resource.RLIMIT_NOFILE, (files + 64, limits[1]))
    try:
        kept = list(feedrate.DataLoader(dataset, num_workers=2, collate_fn=pad))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert all(torch.equal(batch[:, 0], dataset[at]) for at, (batch, _) in enumerate(kept))
    assert psutil.Process().num_fds() <= files

    def mappings():
        return Path("/proc/self/maps").read_text().count("/memfd:feedrate")

    held = mappings()
    del kept
    assert held - mappings() == 1000


@linux_only
def test_batches_larger_than_dev_shm_arrive():
    script = (
        "import torch, feedrate\n"
        "rows = [torch.full((3, 224, 224), float(n)) for n in range(4)] * 16\n"
        "loader = feedrate.DataLoader(rows, 32, num_workers=2, multiprocessing_context='fork')\n"
        "print([batch.sum(0)[0, 0, 0].item() for batch in loader])"
    )
    shrink = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m x /dev/shm && exec "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*shrink, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    done = subprocess.run([*shrink, sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[48.0, 48.0]\n", done.stderr


@pytest.mark.parametrize("system", ["no memfd", "no passing of files", "too many mappings"])
def test_the_fallbacks_give_the_same_batches(system, monkeypatch):
    if system == "no memfd":
        monkeypatch.setattr(buffers, "_LIBC", None)
    elif system == "too many mappings":
        monkeypatch.setattr(process, "_MOST_MAPPINGS", 2)
    else:
        monkeypatch.setattr(server, "PASSES_FILES", False)
    kept = list(feedrate.DataLoader(Of(12, filled), 2, num_workers=2))
    assert torch.equal(torch.cat(kept), torch.stack([filled(index) for index in range(12)]))


TABLE = data.TensorDataset(torch.rand(30, 6)[:, 1:], torch.arange(30), torch.rand(30, 2, 2) > 0.5)


@pytest.mark.parametrize(
    "dataset",
    [
        TABLE,
        data.Subset(data.Subset(TABLE, torch.arange(29, 5, -1)), np.arange(3, 20)),
        data.random_split(TABLE, [20, 10])[0],
        torch.rand(9, 40_000),
    ],
)
@pytest.mark.parametrize("workers", [0, 1, "auto"])
def test_tensors_in_memory_are_gathered(dataset, workers, monkeypatch):
    keys = [[8, 0, 0, 1, 2, 3, 4], [5]]
    expected = plain(list(data.DataLoader(dataset, batch_sampler=keys)))
    monkeypatch.setattr(data.TensorDataset, "__getitem__", lambda *_: pytest.fail("one by one"))
    loader = feedrate.DataLoader(dataset, batch_sampler=keys, num_workers=workers)
    assert plain(list(loader)) == expected


def test_what_a_gather_cannot_do_is_left_to_the_dataset():
    class Doubled(data.TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    assert next(iter(feedrate.DataLoader(Doubled(torch.ones(2)), 2))).tolist() == [2, 2]
    batches = iter(feedrate.DataLoader(TABLE, batch_sampler=[[-1, 0], [0, 30]], num_workers="auto"))
    assert next(batches)[1].tolist() == [29, 0]
    with pytest.raises(IndexError, match="while loading sample 30"):
        next(batches)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_move_to_the_device_and_keep_their_types(device, workers):
    dataset = Of(12, lambda index: OrderedDict(pair=Pair(filled(index), index), name="a"))
    batches = list(feedrate.DataLoader(dataset, 2, num_workers=workers, device=device))
    assert {(type(b), b["pair"].left.device.type, *b["name"]) for b in batches} == {
        (OrderedDict, device, "a", "a")
    }
    if device == "cuda":
        assert [b["pair"].left[0, -1].item() for b in batches] == list(range(0, 12, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_batches_are_pinned(workers):
    loader = feedrate.DataLoader(Of(6, filled), 2, num_workers=workers, pin_memory=True)
    assert [batch.is_pinned() for batch in loader] == [True] * 3


def test_arrays_and_memory_maps_share_a_batch(tmp_path):
    mapped = np.memmap(tmp_path / "rows", np.float32, "w+", shape=20_000)
    rows = [np.ones(20_000, np.float32), mapped]
    (batch,) = feedrate.DataLoader(rows, 2, num_workers=1)
    assert torch.equal(batch, data.default_collate(rows))


def test_a_dataclass_moves_to_the_device():
    @dataclass(frozen=True)
    class Tokens:
        ids: torch.Tensor

    (batch,) = feedrate.DataLoader([1], collate_fn=lambda _: Tokens(torch.ones(1)), device="meta")
    assert batch.ids.is_meta
