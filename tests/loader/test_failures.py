import contextlib
import errno
import gc
import os
import re
import signal
import subprocess
import sys
import threading
import time
import warnings

import psutil
import pytest
import torch
from torch.utils import data

import feedrate
import soak
from feedrate.loader import scheduler
from feedrate.loader.workers.protocol import TimedOut
from loading import Noisy, Of, OneShot, Stream, plain, seed_all
from support import alive, linux_only, wait_for

EVERY_WAY = pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": "auto"},
        {"num_workers": 2, "worker_method": "thread"},
    ],
    ids=["none", "two", "auto", "threads"],
)


def failing(error, at=(7,), size=12):
    def item(index):
        if index in at:
            raise error()
        return index

    return Of(size, item)


@EVERY_WAY
def test_a_stop_iteration_from_a_sample_does_not_end_the_epoch_in_silence(options):
    with pytest.raises(RuntimeError, match=r"(?s)StopIteration.*sample 7"):
        list(feedrate.DataLoader(failing(StopIteration), 2, **options))


@EVERY_WAY
def test_an_error_keeps_its_type_names_the_sample_and_lets_the_epoch_go_on(options):
    class Picky(Exception):
        def __init__(self, code, reason):
            super().__init__(f"{code}: {reason}")
            self.code = code

    errors = [
        lambda: ValueError("bad pixels"),
        lambda: KeyError("label"),
        lambda: FileNotFoundError(errno.ENOENT, "No such file", "a.jpg"),
        lambda: Picky(3, "odd"),
    ]
    dataset = Of(10, lambda index: failing(errors[index // 2 % 4], (1, 3, 5, 7))[index])
    batches = iter(feedrate.DataLoader(dataset, 2, **options))
    caught = []
    for index, kind in zip((1, 3, 5, 7), (ValueError, KeyError, OSError, Picky), strict=True):
        with pytest.raises(kind) as raised:
            next(batches)
        assert f"while loading sample {index}." in str(raised.value)
        caught.append(raised.value)
    assert [batch.tolist() for batch in batches] == [[8, 9]]
    assert "bad pixels" in str(caught[0])
    assert (caught[2].errno, caught[2].filename, caught[3].code) == (errno.ENOENT, "a.jpg", 3)


def item(index):
    if index == 7:
        raise ValueError
    return index


def test_an_error_from_a_worker_has_the_path_and_the_traceback(tmp_path):
    dataset = Of(12, item)
    dataset.samples = [(tmp_path / f"{index}.jpg", 0) for index in range(12)]
    with pytest.raises(
        ValueError, match=r"sample 1 \(7 of the whole dataset, '.*7\.jpg'\)"
    ) as raised:
        list(feedrate.DataLoader(data.Subset(dataset, [0, 7]), num_workers=1))
    assert re.search(r"worker process 0.*in item\n +raise ValueError", str(raised.value), re.DOTALL)


class InBulk(Of):
    def __getitems__(self, keys):
        return [self[key] for key in keys]


def break_down(_):
    raise LookupError("broken")


def broken_sampler():
    yield from (0, 1)
    break_down(None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": InBulk(12, failing(LookupError).make)}, "while loading sample 7"),
        ({"collate_fn": break_down}, "while collating samples 0, 1, 2, 3"),
        ({"worker_init_fn": break_down}, "in worker_init_fn"),
        ({"dataset": Stream([]), "batch_size": 1}, "list index"),
        ({"sampler": broken_sampler()}, "broken"),
    ],
)
def test_errors_elsewhere_say_where(options, message):
    with pytest.raises(LookupError, match=message):
        list(
            feedrate.DataLoader(**{"dataset": range(12), "batch_size": 4} | options, num_workers=1)
        )


def test_a_batch_that_cannot_be_sent_is_an_error_and_no_hang():
    loader = feedrate.DataLoader([0], num_workers=1, collate_fn=lambda _: (n for n in ()))
    with pytest.raises(TypeError, match="while sending a batch"):
        list(loader)


def pid_of_worker(_):
    return os.getpid()


def dawdle(index):
    time.sleep(60 * (index == 7))
    return index


def await_timeout(batches, pattern):
    """Iterate until a timeout's message matches. On a busy machine, others may come before it."""
    for _ in range(20):
        with pytest.raises(TimedOut) as raised:
            list(batches)
        if re.search(pattern, message := str(raised.value), re.DOTALL):
            return
        del raised
    pytest.fail(message)


@pytest.mark.parametrize("workers", [2, "auto"])
def test_a_timeout_shows_the_sample_and_the_stack(workers, monkeypatch):
    monkeypatch.setattr("feedrate.loader.workers.dispatcher._GRACE_SECONDS", 0.3)
    loader = feedrate.DataLoader(Of(12, dawdle), 3, num_workers=workers, timeout=1)
    await_timeout(iter(loader), "timed out after 1 seconds.*sample 7:.*in dawdle")


@pytest.mark.parametrize("dataset", [Of(12, dawdle), OneShot(map(dawdle, range(12)))])
def test_a_timeout_fires_in_the_main_process_too(dataset):
    loader = feedrate.DataLoader(dataset, 3, num_workers="auto", max_workers=0, timeout=1)
    await_timeout(iter(loader), "timed out after 1 seconds.*main.*in dawdle")


def late_draws(go_on):
    """A loader in the main process, whose second sample draws and then waits for the event."""

    def draw(index):
        value = torch.rand(()).item()
        if index == 1:
            go_on.wait()
        return value

    seed_all(0)
    return feedrate.DataLoader(Of(6, draw), 3, num_workers="auto", max_workers=0, timeout=1)


def test_a_late_batch_and_the_loop_keep_their_own_draws():
    (go_on := threading.Event()).set()
    undisturbed, loops_own = plain(list(late_draws(go_on))), torch.get_rng_state()
    go_on.clear()
    batches = iter(late_draws(go_on))
    await_timeout(batches, "stuck at sample 1")
    assert torch.equal(torch.get_rng_state(), loops_own)

    reseeded = torch.manual_seed(5).get_state()
    go_on.set()
    time.sleep(0.2)  # Time in which the batch must not go on.
    assert torch.equal(torch.get_rng_state(), reseeded)
    assert plain(list(batches)) == undisturbed
    assert torch.equal(torch.get_rng_state(), reseeded)


def test_a_late_batch_that_was_given_up_ends_and_leaves_the_generators_alone():
    go_on, older = threading.Event(), set(threading.enumerate())
    await_timeout(iter(late_draws(go_on)), "stuck at sample 1")
    (thread,) = set(threading.enumerate()) - older
    gc.collect()
    reseeded = torch.manual_seed(5).get_state()
    go_on.set()
    wait_for(lambda: not thread.is_alive())
    assert torch.equal(torch.get_rng_state(), reseeded)


@linux_only
def test_a_timeout_fires_while_a_stopped_worker_takes_no_more_keys(monkeypatch):
    monkeypatch.setattr("feedrate.loader.workers.dispatcher._GRACE_SECONDS", 0.3)
    keys = [[10**9] * 100_000] * 8  # Each batch of them is larger than a socket's buffer.
    options = {"batch_sampler": keys, "num_workers": 1, "collate_fn": pid_of_worker}
    batches, pid = iter(feedrate.DataLoader(range(10**10), timeout=1, **options)), None
    while pid is None:
        with contextlib.suppress(TimedOut):  # The worker may be slow to start.
            pid = next(batches)
    os.kill(pid, signal.SIGSTOP)
    with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
        list(batches)


def test_a_stall_with_no_timeout_is_a_warning(monkeypatch, tmp_path):
    def stall_until_warned(index):
        wait_for(lambda: not index or (tmp_path / "warned").exists())
        return index

    def show(message, *_):
        if "stuck at sample 1" in str(message):
            (tmp_path / "warned").touch()

    monkeypatch.setattr(scheduler, "STALL_SECONDS", 0.4)
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = show
        assert len(list(feedrate.DataLoader(Of(2, stall_until_warned), num_workers=1))) == 2


@linux_only
@pytest.mark.filterwarnings("ignore:.*It is replaced")
@pytest.mark.parametrize("workers", [2, "auto"])
@pytest.mark.parametrize(
    ("die", "how"),
    [(lambda: os._exit(3), "exit status 3"), (lambda: os.kill(os.getpid(), 9), "SIGKILL")],
)
def test_a_sample_that_ends_its_worker_is_named(workers, die, how):
    loader = feedrate.DataLoader(failing(die), 3, num_workers=workers, timeout=60)
    with pytest.raises(RuntimeError, match=rf"pid \d+.*{how}.*sample 7"):
        list(loader)


def test_a_worker_killed_from_outside_is_replaced_and_nothing_changes():
    def run(kill):
        seed_all(0)
        options = {"collate_fn": lambda rows: (rows, os.getpid()), "max_workers": 1}
        loader, seen = feedrate.DataLoader(Noisy(600), 2, True, num_workers="auto", **options), []
        for batch, pid in loader:
            seen.append(plain(batch))
            if kill and len(seen) == 2:
                os.kill(pid, signal.SIGKILL)
        return seen, loader.stats.replaced_workers

    with pytest.warns(RuntimeWarning, match="is replaced"):
        assert run(kill=True) == (run(kill=False)[0], 1)


def test_workers_that_never_start_are_an_error():
    loader = feedrate.DataLoader(range(4), num_workers="auto", worker_init_fn=os._exit)
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="as it started"):
        list(loader)


@EVERY_WAY
@pytest.mark.parametrize("kind", [Of, InBulk])
def test_skipping_is_counted_and_capped(options, kind):
    dataset = kind(12, failing(OSError, at=(1, 4, 5)).make)
    loader = feedrate.DataLoader(dataset, 2, on_error="skip", **options)
    with pytest.warns(RuntimeWarning, match="skipped sample [145]: OSError"):
        assert [b.tolist() for b in loader] == [[0], [2, 3], [6, 7], [8, 9], [10, 11]]
    assert loader.stats.skipped == 3
    loader.max_skipped = 2
    with (
        pytest.warns(RuntimeWarning),
        pytest.raises(RuntimeError, match=r"max_skipped=2.*sample 5"),
    ):
        list(loader)


@EVERY_WAY
@pytest.mark.filterwarnings("ignore:skipped")
def test_skipping_keeps_ranks_in_step(options):
    dataset = failing(OSError, at=(0, 2, 8))
    sampler = data.DistributedSampler(dataset, 2, 0, shuffle=False)
    loader = feedrate.DataLoader(dataset, sampler=sampler, on_error="skip", **options)
    assert torch.cat(list(loader)).tolist() == [4, 4, 4, 6, 6, 10]
    assert loader.stats.skipped == 3


@linux_only
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_end_with_a_caller_that_is_killed(method):
    script = (
        "import re, feedrate\n"
        "class Stuck:\n"
        "    def __len__(self): return 4\n"
        "    def __getitem__(self, index):\n"
        "        print(flush=True)\n"
        "        re.match('(a*)*b', 'a' * 99)  # Holds the GIL for good.\n"
        f"list(feedrate.DataLoader(Stuck(), num_workers=2, multiprocessing_context={method!r}))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as caller:
        caller.stdout.readline(), caller.stdout.readline()
        workers = psutil.Process(caller.pid).children(recursive=True)
        caller.send_signal(signal.SIGKILL)
    assert len(workers) >= 2
    wait_for(lambda: not alive(workers), seconds=20)


@linux_only
@pytest.mark.slow
def test_a_short_soak_loses_nothing():
    done = subprocess.run([sys.executable, soak.__file__, "150"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.filterwarnings("ignore:skipped")
def test_an_epoch_in_which_all_is_skipped_is_an_error():
    with pytest.raises(RuntimeError, match="no sample of this epoch"):
        list(feedrate.DataLoader(Of(4, lambda index: 1 / 0), 2, on_error="skip"))
