import os
import subprocess
import sys

import pytest

from feedrate.system import machine
from feedrate.system.cgroup import ControlGroups, Limit
from feedrate.system.machine import tightest
from support import linux_only

V2 = {
    "proc/self/cgroup": "0::/jobs/42\n",
    "proc/self/mountinfo": "30 1 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n",
    "sys/fs/cgroup/jobs/42/cpu.max": "max 100000\n",
    "sys/fs/cgroup/jobs/cpu.max": "400000 100000\n",
    "sys/fs/cgroup/jobs/memory.max": "max\n",
    "sys/fs/cgroup/jobs/42/memory.max": "2000000000\n",
    "sys/fs/cgroup/jobs/42/memory.current": "1500000000\n",
    "sys/fs/cgroup/jobs/42/memory.stat": "anon 1\nactive_file 100\ninactive_file 200\n",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n",
    "proc/self/mountinfo": (
        "31 1 0:27 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
        "32 1 0:28 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
    ),
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "50000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "2000000000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "1500000000\n",
    "sys/fs/cgroup/memory/memory.stat": "active_file 5\ntotal_inactive_file 300\n",
}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Describes a host of 192 CPUs."""

    def describe(files=None, allowed=192, **environ):
        monkeypatch.setattr(os, "cpu_count", lambda: 192)
        monkeypatch.setattr(machine, "allowed_cpus", lambda: set(range(allowed)))
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return machine.describe_machine(tmp_path, environ)

    return describe


@pytest.mark.parametrize(
    ("source", "setting"),
    [
        ("cgroup v2", {"files": V2}),
        ("cgroup v1", {"files": V1_IN_A_CONTAINER}),
        ("affinity", {"allowed": 4}),
        ("SLURM", {"SLURM_CPUS_ON_NODE": "4"}),
        ("SLURM", {"SLURM_CPUS_PER_TASK": "4"}),
    ],
)
def test_four_cpus_and_two_ranks_give_two_each(host, source, setting):
    found = host(LOCAL_WORLD_SIZE="2", **setting)
    assert (found.cpus, tightest(found.cpu_limits)) == (2, Limit(source, 4))


def test_tasks_that_srun_bound_to_their_own_cpus_are_not_divided_twice(host):
    found = host(allowed=4, SLURM_CPUS_ON_NODE="8", SLURM_STEP_TASKS_PER_NODE="2(x3)")
    assert (found.local_ranks, found.cpus) == (2, 4)


@pytest.mark.parametrize("files", [V2, V1_IN_A_CONTAINER])
def test_memory_under_a_cgroup(host, tmp_path, files):
    assert host(files, LOCAL_WORLD_SIZE="2").memory_bytes == 10**9
    assert ControlGroups(tmp_path).free_memory() == [500_000_300]


def test_slurm_grants_memory_by_the_cpu(host):
    assert host(SLURM_CPUS_ON_NODE="4", SLURM_MEM_PER_CPU="100").memory_bytes == 400 * 2**20


def test_no_limit_and_nonsense_leave_the_host(host):
    unlimited = V1_IN_A_CONTAINER | {
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
    }
    found = host(unlimited, LOCAL_WORLD_SIZE="many", SLURM_CPUS_ON_NODE="")
    assert found.cpus == 192
    assert [limit.source for limit in found.cpu_limits + found.memory_limits] == ["host", "host"]


def test_half_a_cpu_still_gives_one(host):
    assert host(V2 | {"sys/fs/cgroup/jobs/cpu.max": "50000 100000"}).cpus == 1


@pytest.mark.parametrize(
    ("files", "added"),
    [
        (V2, {"sys/fs/cgroup/jobs/memory.high": "1800000000\n"}),
        (
            V1_IN_A_CONTAINER,
            {"sys/fs/cgroup/memory/memory.stat": "hierarchical_memory_limit 1800000000\n"},
        ),
    ],
)
def test_a_throttling_limit_and_a_hidden_ancestors_count(host, files, added):
    assert host(files | added).memory_bytes == 1_800_000_000


def test_a_limit_on_tasks_is_read(host, tmp_path):
    host(V2 | {"sys/fs/cgroup/jobs/pids.max": "100\n", "sys/fs/cgroup/jobs/pids.current": "60\n"})
    assert ControlGroups(tmp_path).free_tasks() == [40]


@pytest.mark.parametrize(
    ("environ", "gpus", "expected"),
    [
        ({"LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}, 0, 8),
        ({"LOCAL_RANK": "0", "MASTER_ADDR": "node-a"}, 4, 4),
        ({"LOCAL_RANK": "1", "MASTER_ADDR": "node-a", "NODE_RANK": "3"}, 0, 2),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}, 4, 1),
        ({"MASTER_ADDR": "node-a", "RANK": "5"}, 0, 1),
    ],
)
def test_ranks_are_counted_where_the_launcher_does_not_say(environ, gpus, expected, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    assert machine.local_ranks({"WORLD_SIZE": "8"} | environ) == expected


SPAWNING = """
import os, sys, torch
from feedrate.system.machine import local_ranks
def train(rank):
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    os.write(1, b"%d" % local_ranks(os.environ))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""


@pytest.mark.slow
@linux_only
def test_ranks_are_counted_under_torchs_spawn(tmp_path):
    command = ["env", "GLOO_SOCKET_IFNAME=lo", sys.executable, "-c", SPAWNING, tmp_path / "store"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.endswith("22"), done.stderr
