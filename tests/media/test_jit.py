import subprocess
import sys

KERNELS = """
from numba import types
from feedrate.media.jit import kernel
from inner import answer

@kernel(types.int64())
def ask():
    return answer()

@kernel(types.int64())
def ask_twice():
    return ask() + ask()

@kernel(types.int64())
def never_needed():
    return "This would not compile."

print(ask_twice())
"""
HELPER = """
from feedrate.media.jit import helper

@helper()
def answer():
    return {}
"""


def run_together(folder, value, processes):
    """Return what each process printed, and how many said that they were compiling."""
    (folder / "inner.py").write_text(HELPER.format(value))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [
        subprocess.Popen([sys.executable, folder / "outer.py"], **pipes) for _ in range(processes)
    ]
    printed, said = zip(*(each.communicate() for each in started), strict=True)
    return [int(each) for each in printed], "".join(said).count("is compiling")


def test_one_process_compiles_what_is_needed_until_a_helper_changes(tmp_path):
    (tmp_path / "outer.py").write_text(KERNELS)
    assert run_together(tmp_path, 1, 3) == ([2, 2, 2], 1)
    assert run_together(tmp_path, 1, 1) == ([2], 0)
    assert run_together(tmp_path, 22, 1) == ([44], 1)


NOTE_IMPORTS = """
import contextlib, sys
from feedrate.media import jit

@contextlib.contextmanager
def noting(_):
    before = set(sys.modules)
    yield
    print(*set(sys.modules) - before, file=sys.stderr)

jit.FileLock = noting
"""


def test_no_process_waits_for_another_to_start_numba(tmp_path):
    (tmp_path / "outer.py").write_text(NOTE_IMPORTS + KERNELS)
    run_together(tmp_path, 1, 1)
    done = subprocess.run([sys.executable, tmp_path / "outer.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr.split()) == ("2\n", [])
