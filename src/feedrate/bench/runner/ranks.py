"""Runs a job on each rank, through torchrun's own launcher, and combines the ranks' timings."""

import contextlib
import multiprocessing
import os
import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import psutil
import torch

from feedrate.bench.runner.protocol import RankGroup
from feedrate.errors import RunError, summarise
from feedrate.measure import cuda
from feedrate.measure.timing import Timing
from feedrate.system.forking import stop_openmp_threads
from feedrate.system.jobs.supervisor import can_fork
from feedrate.system.machine import allowed_cpus
from feedrate.system.processes import PROCESS_GONE, end_processes, process_tree
from feedrate.system.ranks import dist, process_group_ranks

Value = TypeVar("Value")


def run_on_ranks(group: RankGroup, job: Callable[[int], Value], *, gpu: bool) -> list[Value]:
    """Call `job(rank)` on every rank of every node, and return the values in the ranks' order."""
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    on_loopback = group.endpoint.rpartition(":")[0] in ("127.0.0.1", "localhost")
    if on_loopback and sys.platform != "win32":
        for backend in ("GLOO", "NCCL"):
            os.environ[f"{backend}_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    # Given None for this, it asks torch whether there is a GPU, after which no fork can use one.
    unset: dict[str, Any] = {"numa_options": False} if hasattr(LaunchConfig, "numa_options") else {}
    config = LaunchConfig(
        min_nodes=group.nodes,
        max_nodes=group.nodes,
        nproc_per_node=group.per_node,
        run_id=group.name,
        rdzv_backend="c10d",
        rdzv_endpoint=group.endpoint,
        rdzv_configs={"is_host": group.nodes == 1},  # Otherwise the user's torchrun hosts it.
        local_addr="127.0.0.1" if on_loopback else None,
        max_restarts=0,
        start_method="fork" if can_fork() else "spawn",  # A fork has imported torch already.
        **unset,
    )
    vars(config).update(dict.fromkeys(unset))
    stop_openmp_threads()
    try:
        answers = elastic_launch(config, _rank)(cloudpickle.dumps(job), gpu)
    except ChildFailedError as failed:
        rank, failure = failed.get_first_failure()
        cause = failure.message["message"] if isinstance(failure.message, dict) else failure.message
        raise RunError(f"on rank {rank}: {cause.removeprefix('RunError: ')}") from None
    left = (pid for _, programs in answers.values() for pid in programs)
    end_processes(process for pid in left for process in process_tree(pid))
    values: list[Value] = next(iter(answers.values()))[0]
    return values


def reseed() -> None:
    """Seed the global generators afresh. Forks of one process would all draw the same."""
    random.seed()
    np.random.seed()
    torch.seed()


def _rank(pickled: bytes, gpu: bool) -> tuple[list[Any], list[int]]:
    """Return all ranks' values, and the processes that this rank leaves for the launcher to end."""
    try:
        if gpu:
            cuda.set_device(torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        multiprocessing.set_start_method(None, force=True)  # Workers start as in any script.
        torch.set_num_threads(
            max(torch.get_num_threads() // int(os.environ["LOCAL_WORLD_SIZE"]), 1)
        )
        reseed()
        dist.init_process_group("cpu:gloo,cuda:nccl" if gpu else "gloo")
        values = process_group_ranks().gather(cloudpickle.loads(pickled)(dist.get_rank()))
    except Exception as error:
        end_processes(process_tree(os.getpid())[1:])
        raise RunError(summarise(error)) from error
    _end_workers()
    return values, [process.pid for process in process_tree(os.getpid())[1:]]


def _end_workers() -> None:
    """End a loader's workers, which this rank would wait for at its exit, but no other program.

    Those have to outlive the ranks: Ray ends a rank that has lost its cluster, and torch's launcher
    then waits for that rank for ever.
    """
    own = psutil.Process()
    workers = {child.pid for child in multiprocessing.active_children()}
    for child in own.children():
        with contextlib.suppress(*PROCESS_GONE):
            workers |= {child.pid} if child.cmdline() == own.cmdline() else set()
    end_processes(process for pid in workers if pid for process in process_tree(pid))


def combine_timings(timings: Sequence[Timing], per_node: int) -> Timing:
    """Make one timing of all ranks'. A step has a batch of each, and arrives with the last."""
    first, here = timings[0], timings[:per_node]
    samples = sum(sum(each.batch_sizes) for each in timings)
    own_load = (
        sum(each.cpu_seconds for each in here[1:]) / first.total_seconds / len(allowed_cpus())
    )
    return replace(
        first,
        samples_per_second=sum(each.samples_per_second for each in timings),
        setup_seconds=max(each.setup_seconds for each in timings),
        first_batch_seconds=max(each.arrivals[0] for each in timings)
        - max(each.setup_seconds for each in timings),
        total_seconds=max(each.total_seconds for each in timings),
        arrivals=tuple(map(max, zip(*(each.arrivals for each in timings), strict=True))),
        batch_sizes=tuple(map(sum, zip(*(each.batch_sizes for each in timings), strict=True))),
        cpu_seconds=sum(each.cpu_seconds for each in timings),
        cpu_seconds_per_sample=sum(t.cpu_seconds_per_sample * sum(t.batch_sizes) for t in timings)
        / samples,
        other_load=max(first.other_load - own_load, 0),
        peak_memory_bytes=sum(each.peak_memory_bytes for each in here),
    )
