"""The two ways to guard a job keep one contract."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import filelock
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from feedrate.system import forking, scratch, watchdog
from feedrate.system.jobs.inline import run_inline
from feedrate.system.jobs.outcome import JobLimits
from feedrate.system.jobs.supervisor import can_fork, run_forked
from feedrate.system.processes import process_tree
from feedrate.system.usage import memory_bytes
from support import alive, linux_only, new_children, wait_for

pytestmark = linux_only


@pytest.fixture(params=[run_forked, run_inline])
def run(request):
    before = psutil.Process().children(recursive=True)
    yield request.param
    assert new_children(before) == []


class Doing:
    def __init__(self, action):
        self.action = action

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.action()
        return index


def in_workers(action, workers=2):
    context = "fork" if workers else None
    return lambda: len(
        list(DataLoader(Doing(action), num_workers=workers, multiprocessing_context=context))
    )


def hoard():
    held = []
    for _ in range(300):
        held.append(np.ones(10_000_000, np.uint8))
        time.sleep(0.06)


def test_a_value_comes_back(run):
    outcome = run(in_workers(lambda: None), JobLimits(60))
    assert (outcome.code, outcome.value) == (None, 4), outcome.reason


def test_with_an_old_openmp_the_workers_of_a_fork_exit_cleanly(monkeypatch):
    def job():
        worker = multiprocessing.get_context("fork").Process(target=int)
        worker.start()
        worker.join()
        return worker.exitcode

    monkeypatch.setattr(forking, "can_stop_openmp_threads", lambda: False)
    assert run_forked(job, JobLimits(60)).value == 0


def test_an_exception_in_a_worker_gives_its_cause(run):
    outcome = run(in_workers(lambda: {}["colour"]), JobLimits(60))
    assert outcome.code == "exception"
    assert outcome.reason.startswith("KeyError: 'colour' (test_guards.py, line ")


def test_a_worker_that_dies_is_a_failure(run):
    outcome = run(in_workers(lambda: os._exit(7)), JobLimits(60))
    assert outcome.code == "exception"
    assert "exited unexpectedly" in outcome.reason


@pytest.mark.parametrize("workers", [0, 2])
def test_a_hang_is_stopped(run, workers):
    outcome = run(in_workers(lambda: time.sleep(600), workers), JobLimits(0.5))
    assert (outcome.code, outcome.reason) == ("time-limit", "stopped at the time limit of 500 ms")


@pytest.mark.parametrize("workers", [0, 2])
def test_growing_memory_is_stopped_near_the_limit(run, workers):
    limit = memory_bytes(process_tree(os.getpid())[:1]) + 400_000_000
    outcome = run(in_workers(hoard, workers), JobLimits(60, limit))
    assert outcome.code == "memory-limit"
    assert limit - 300_000_000 < outcome.peak_memory_bytes < limit + 300_000_000


@pytest.mark.parametrize("start", [0.5e9, 0.7e9, 0.9e9])
@pytest.mark.parametrize("needed", [3.6e9, 9e9])
def test_memory_that_shoots_up_is_stopped_in_time_and_only_if_it_must(monkeypatch, start, needed):
    now = 0.0

    def used(_):
        return int(min(start + 27e9 * now, needed))

    monkeypatch.setattr(watchdog, "time", Mock(monotonic=lambda: now, thread_time=lambda: 0))
    monkeypatch.setattr(watchdog, "_private_bytes", used)
    monkeypatch.setattr(watchdog, "memory_bytes", used)
    monkeypatch.setattr(watchdog, "free_memory_bytes", lambda _: 64e9 - used(_))
    guard, reason = watchdog.Watchdog(lambda: [psutil.Process()], 4 * 10**9), None
    while now < 1 and not reason:
        now += guard.pause_seconds
        reason = guard.check()
    assert bool(reason) == (needed > 4e9)
    assert 3.6e9 <= used(None) < 3.9e9


def test_the_machines_own_memory_is_guarded_without_a_limit(monkeypatch):
    free = iter([8e9, 7.9e9, 7.9e9, 3e8])
    monkeypatch.setattr(watchdog, "free_memory_bytes", lambda _: int(next(free)))
    guard = watchdog.Watchdog(list)
    assert guard.check() is None
    assert guard.check() == "stopped with only 300 MB of the machine's memory left"


def test_a_crash_of_the_job_itself_gives_the_signal():
    outcome = run_forked(lambda: os.kill(os.getpid(), signal.SIGKILL), JobLimits(60))
    assert outcome.reason == "the process was killed by signal 9 (Killed)"


def test_a_fork_competes_for_the_cpus_in_the_callers_session():
    assert run_forked(lambda: os.getsid(0), JobLimits(30)).value == os.getsid(0)


def test_a_terminal_does_not_stop_a_fork_that_uses_it():
    program = """
import os, pty, termios
from feedrate.system.jobs.outcome import JobLimits
from feedrate.system.jobs.supervisor import run_forked

os.login_tty(pty.openpty()[1])
job = lambda: termios.tcsetattr(0, termios.TCSANOW, termios.tcgetattr(0))
raise SystemExit(run_forked(job, JobLimits(10)).code)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_a_fork_can_use_threads_after_the_parent_has():
    def multiply():
        return float((torch.ones(2000, 2000) * 2).sum())

    assert multiply() == run_forked(multiply, JobLimits(30)).value == multiply()


def test_ctrl_c_passes_through_and_ends_the_workers(run):
    us = os.getpid()
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt():
        time.sleep(0.3)
        os.kill(us, signal.SIGINT)
        time.sleep(600)

    try:
        with pytest.raises(KeyboardInterrupt):
            run(in_workers(interrupt, workers=1), JobLimits(60))
    finally:
        signal.signal(signal.SIGINT, earlier)


def test_a_job_can_be_guarded_from_another_thread():
    with ThreadPoolExecutor() as pool:
        assert not pool.submit(can_fork).result()
        assert pool.submit(run_inline, lambda: 4, JobLimits(60)).result().value == 4


def test_a_scratch_folder_left_by_a_killed_supervisor_is_swept(tmp_path):
    for name in ("fr-dead", "fr-alive", "fr-not-ours"):
        (tmp_path / name).mkdir()
    (tmp_path / "fr-dead" / "feedrate.lock").touch()
    with filelock.FileLock(tmp_path / "fr-alive" / "feedrate.lock"):
        for folder in tmp_path.iterdir():
            os.utime(folder, (0, 0))
        scratch._sweep(str(tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fr-alive", "fr-not-ours"]


def test_killing_the_supervisor_ends_the_job_and_its_children():
    script = (
        "import subprocess\n"
        "from feedrate.system.jobs.supervisor import JobLimits, run_forked\n"
        "run_forked(lambda: subprocess.run(['sleep', '600']), JobLimits(600))"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as supervisor:
        wait_for(lambda: any(p.name() == "sleep" for p in process_tree(supervisor.pid)))
        processes = process_tree(supervisor.pid)
        supervisor.kill()
    wait_for(lambda: not alive(processes), seconds=10)
