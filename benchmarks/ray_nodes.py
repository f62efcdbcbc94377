"""Real Ray nodes on one machine, for the tests and for `ray_workers.py`.

They run in namespaces of their own. So nothing can reach them or be reached, they see no other
cluster, and all their processes end with the command.
"""

import contextlib
import fcntl
import itertools
import os
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import psutil

ADDRESS = "127.0.0.2:6379"  # Ray would replace 127.0.0.1 by the address of another interface.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
# Without a dashboard, Ray still starts a process that asks three clouds where it runs.
_RAY_COMMAND = (
    "from ray._private.node import Node; Node.start_api_server = lambda *_, **__: None\n"
    "from ray.scripts.scripts import main; main()"
)


def can_isolate():
    with contextlib.suppress(OSError):
        return not subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode
    return False


def run_isolated(command, folder, **options):
    """Run a command with only a loopback interface, and with `folder` as Ray's and as its home."""
    environ = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environ |= {"HOME": str(folder), "RAY_TMPDIR": str(folder), "FEEDRATE_TEST_ISOLATED": "1"}
    environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    # The shell stays as the first process, which reaps the orphans.
    script = ["sh", "-c", '"$0" "$1" && shift && "$@"; exit $?', sys.executable, __file__]
    return subprocess.run([*_UNSHARE, *script, *map(str, command)], env=environ, **options)


def is_isolated():
    return "FEEDRATE_TEST_ISOLATED" in os.environ


class Nodes:
    """A cluster at `ADDRESS`. Its head is the trainer's node."""

    def __init__(self, head_cpus, hidden=None):
        """All other nodes see an empty folder in place of `hidden`."""
        assert is_isolated()
        self._hidden, self._hosts, self.running = hidden, itertools.count(2), []
        token = Path.home() / ".ray/auth_token"
        token.parent.mkdir(exist_ok=True)
        token.write_text(os.urandom(32).hex())
        self._start([], head_cpus, "--head", "--port=6379", "--include-dashboard=false")
        os.environ["RAY_ADDRESS"] = ADDRESS

    def add(self, cpus):
        mount = 'mount -t tmpfs none "$0" && exec "$@"'
        hide = ["unshare", "--mount", "sh", "-c", mount, self._hidden] if self._hidden else []
        self._start(hide, cpus, f"--address={ADDRESS}", "--include-log-monitor=false")

    def await_cpus(self, count):
        import ray

        self._await(lambda: ray.cluster_resources().get("CPU", 0) >= count)

    def kill(self, node):
        """End all of a node's processes at once, as a power cut would."""
        self.running.remove(node)
        for process in [node, *node.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _start(self, prefix, cpus, *options):
        ports = ("min-worker", "max-worker", "dashboard-agent-listen")
        command = [
            *(*prefix, sys.executable, "-c", _RAY_COMMAND, "start", "--block", *options),
            f"--node-ip-address=127.0.0.{next(self._hosts)}",
            *(f"--num-cpus={cpus}", "--num-gpus=0", f"--object-store-memory={2**30}"),
            *("--disable-usage-stats", *(f"--{name}-port=0" for name in ports)),
        ]
        environ = os.environ | {"RAY_enable_worker_prestart": "0"}
        del environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # With it, Ray allows only one node.
        with open(Path.home() / "nodes.log", "ab") as log:
            node = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, env=environ)
        self.running.append(node)
        # Nodes that start together would choose the same names for their sockets.
        self._await(lambda: _has_raylet(node))

    def _await(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            has_failed = any(node.poll() is not None for node in self.running)
            assert not has_failed, (Path.home() / "nodes.log").read_text()
            assert time.monotonic() < deadline, "the nodes did not start"
            time.sleep(0.1)


def _has_raylet(node):
    with contextlib.suppress(psutil.NoSuchProcess):  # Ray runs short commands as it starts.
        return any(each.name() == "raylet" for each in node.children())
    return False


if __name__ == "__main__":  # Bring the loopback interface up, with SIOCSIFFLAGS.
    fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
