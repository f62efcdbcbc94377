import subprocess
import sys

from feedrate.system.processes import process_tree
from support import alive, linux_only

# As with Ray: the first rank starts a server, and a rank that loses it exits at once.
WITH_A_SERVER = """
import multiprocessing, os, subprocess, threading, time
import psutil, torch
from feedrate.bench.runner.protocol import RankGroup
from feedrate.system.ranks import process_group_ranks
from feedrate.bench.runner.ranks import run_on_ranks

def depend_on(server):
    while psutil.Process(server).status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.001)
    os._exit(1)

def job(rank):
    assert not torch.cuda._is_in_bad_fork(), "the launcher has touched CUDA"
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    worker.start()
    own = None if rank else subprocess.Popen(["sleep", "600"]).pid
    server = process_group_ranks().broadcast(own)
    threading.Thread(target=depend_on, args=(server,), daemon=True).start()
    return f"{server} {worker.pid}"

print(*run_on_ranks(RankGroup(2), job, gpu=False))
"""


@linux_only
def test_a_server_outlives_its_ranks_and_nothing_outlives_the_launch():
    command = [sys.executable, "-c", WITH_A_SERVER]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, check=True)
    pids = set(map(int, done.stdout.split()))
    assert len(pids) == 3
    assert not alive(process for pid in pids for process in process_tree(pid))
