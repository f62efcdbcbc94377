"""Connects this process to the user's Ray cluster, or starts a private one on this machine.

Every private name of Ray that feedrate's loader uses is in this file.
"""

import atexit
import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private import node, ray_constants, services, state
from ray.util import client
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from feedrate.errors import InputError, RunError, summarise
from feedrate.loader.cluster_scaling import Capacity
from feedrate.system.machine import describe_machine
from feedrate.system.processes import kill_when_closed, process_tree
from feedrate.system.scratch import scratch_folder

_CONNECT_SECONDS = 5
_JOIN = "Make this machine a node, with `ray start --address=HEAD:6379`"


def connect() -> bool:
    """Use the connection that the program has made, or else make one as `ray.init()` would.

    Return whether that has started a cluster for this process alone.
    """
    address = os.environ.get("RAY_ADDRESS") or services.find_bootstrap_address(None) or "local"
    if client.ray.is_connected() or ("://" in address and not ray.is_initialized()):
        raise InputError(
            f"batches cannot come through Ray Client, which a ray:// address asks for. {_JOIN}, "
            "and give that address."
        )
    if ray.is_initialized():
        return False
    on_sigterm = signal.getsignal(signal.SIGTERM)
    _in_lasting_thread(_start_local if address == "local" else lambda: _join(address))
    # Ray has put a handler of its own in front, and programs save a checkpoint on this signal.
    if on_sigterm is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)
    return address == "local"


def connection_id() -> str | None:
    """Return what tells this connection from one that the program makes after `ray.shutdown`."""
    return ray.get_runtime_context().get_worker_id() if ray.is_initialized() else None


def read_capacity() -> Capacity:
    whole = ray.cluster_resources()
    total = int(whole.get("CPU", 0))
    return Capacity(
        total=total,
        free=int(ray.available_resources().get("CPU", 0)),
        most=max(total, (state.state.get_max_resources_from_cluster_config() or {}).get("CPU", 0)),
        bytes_per_cpu=whole.get("memory", 0) / max(total, 1),
    )


def this_node_first() -> Any:
    """Return the strategy that places an actor here if a CPU is free, and otherwise anywhere."""
    here = ray.get_runtime_context().get_node_id()
    return NodeAffinitySchedulingStrategy(here, soft=True, _spill_on_unavailable=True)


def _join(address: str) -> None:
    """Ray would try for minutes to reach a cluster that is not there, so look first."""
    origin = "RAY_ADDRESS" if os.environ.get("RAY_ADDRESS") else "the last `ray start`"
    try:
        address = services.canonicalize_bootstrap_address(address) or address
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise RunError(
            f"cannot reach the Ray cluster at {address}, which {origin} names: {error}. Start it, "
            "or set RAY_ADDRESS to another, or to `local` for one on this machine alone."
        ) from None
    if not services.find_node_ids():
        raise RunError(f"this machine is no node of the Ray cluster at {address}. {_JOIN}.")
    try:
        with mock.patch.object(ray_constants, "NUM_REDIS_GET_RETRIES", 1):
            _init(address)
    except (OSError, RuntimeError) as error:
        cause = summarise(error.__cause__ or error).rstrip(".")
        raise RunError(f"cannot join the Ray cluster at {address}: {cause}.") from error


def _start_local() -> None:
    cleanup = contextlib.ExitStack()
    atexit.register(cleanup.close)
    folder, cpus = cleanup.enter_context(scratch_folder()), describe_machine(with_gpus=False).cpus
    others = psutil.Process().children()
    with (
        # Without this, Ray listens on every interface, even if it is given a loopback address.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with no dashboard and no statistics, that process asks three clouds where it runs.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        _init(
            "local",
            {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"},
            num_cpus=cpus,
            num_gpus=0,
            include_dashboard=False,
            _temp_dir=str(folder),
        )
    # After `kill -9`, Ray's own children would try for minutes to report the end of their parent.
    for started in set(psutil.Process().children()).difference(others):
        for agent in process_tree(started.pid)[1:]:
            for end in os.pipe():  # Whichever end is closed first, the other sends the signal.
                cleanup.callback(os.close, end)
                with contextlib.suppress(ProcessLookupError):
                    kill_when_closed(end, agent.pid)
    cleanup.callback(ray.shutdown, wait_for_processes=True)


def _init(address: str, environ: dict[str, str] | None = None, **options: Any) -> None:
    """Call `ray.init`, and undo what it sets in the environment, such as its own debugger."""
    before = dict(os.environ)
    os.environ.update(environ or {})
    try:
        ray.init(address, logging_level=logging.ERROR, **options)
    finally:
        for name, _ in os.environ.items() - before.items():
            if name in before:
                os.environ[name] = before[name]
            else:
                del os.environ[name]


def _in_lasting_thread(function: Callable[[], None]) -> None:
    """Linux kills the processes that Ray starts when the thread that started them ends."""
    done = Future[None]()

    def run() -> None:
        try:
            function()
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)
            threading.Event().wait()

    threading.Thread(target=run, name="feedrate ray", daemon=True).start()
    done.result()
