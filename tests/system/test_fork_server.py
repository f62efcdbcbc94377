import os
import sys

import pytest

from feedrate.system.jobs.fork_server import ForkServer
from feedrate.system.jobs.outcome import JobLimits
from feedrate.system.processes import process_tree
from support import alive, linux_only, wait_for

pytestmark = linux_only
PROGRAM = """
import json, os, signal, sys, time
from pathlib import Path
from feedrate.system.jobs import child
from feedrate.system.jobs.fork_server import serve_forks

seen = []

def do_job(request, scratch):
    seen.append(request)
    print("from the job")
    child.send(scratch, "progress", [os.getppid(), os.getpid()])
    if request["do"] == "crash":
        os.abort()
    if request["do"] == "lose the server":
        os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600 * (request["do"] != "count"))
    return len(seen)

folder = Path(sys.argv[1])
channel = json.loads((folder / "request.json").read_text())["channel"]
child.serve(lambda: serve_forks(channel, do_job), folder, child.take_lifeline_from_input())
"""


@pytest.fixture
def server(tmp_path):
    command = [sys.executable, "-c", PROGRAM]
    server = ForkServer(command, {}, log=tmp_path / "server.log", environ=os.environ)
    yield server
    server.close()


def test_each_job_has_fresh_memory_and_its_own_log_and_fails_alone(server, tmp_path):
    def run(what, seconds=60):
        return server.run({"do": what}, JobLimits(seconds), tmp_path / f"{what}.log")

    outcomes = [run("count"), run("crash"), run("hang", 0.2), run("count")]
    assert [each.code or each.value for each in outcomes] == [1, "crash", "time-limit", 1]
    assert (tmp_path / "count.log").read_text() == "from the job\n" * 2


def test_a_dead_server_is_noticed(server, tmp_path):
    outcome = server.run({"do": "lose the server"}, JobLimits(60), tmp_path / "log")
    assert (outcome.code, server.is_open) == ("crash", False)


def test_an_interrupt_ends_the_server_and_its_job(server, tmp_path):
    started = []

    def interrupt(pids):
        started.extend(process_tree(pids[0]))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        server.run({"do": "hang"}, JobLimits(60), tmp_path / "log", interrupt)
    assert (len(started), server.is_open) == (2, False)
    wait_for(lambda: not alive(started), 10)
