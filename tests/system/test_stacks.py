import gc
import inspect
import subprocess
import sys
import threading
import weakref

import pytest

from feedrate.system.stacks import frames_of, locals_of, release_locals

# The main thread enters and leaves frames while a finalizer holds up the thread that looks at them.
RACE = """
import gc, sys, threading, time
from feedrate.system.stacks import frames_of, locals_of, release_locals

class Slow:
    def __del__(self):
        if threading.get_ident() != main:
            time.sleep(0.001)

def descend(depth):
    if depth:
        return descend(depth - 1)
    for _ in range(3):
        value = Slow()
        time.sleep(0)
    del value
    after = [depth]

def walk():
    garbage = Slow()
    garbage.cycle = garbage
    del garbage
    frames_of(main)

def read_locals():
    release_locals()
    for frame in frames_of(main)[-1:]:
        locals_of(frame)

def look():
    end = time.monotonic() + 1.5
    while time.monotonic() < end:
        globals()[sys.argv[1]]()

sys.setswitchinterval(1e-5)
gc.set_threshold(20)
main, looker = threading.get_ident(), threading.Thread(target=look)
looker.start()
while looker.is_alive():
    descend(300)
"""


@pytest.mark.parametrize("look", ["walk", "read_locals"])
def test_a_finalizer_that_lets_the_thread_move_on_crashes_nothing(look):
    done = subprocess.run([sys.executable, "-c", RACE, look], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def test_frames_are_those_inside_a_given_one():
    def inner(inside):
        return [each.f_code.co_name for each in frames_of(threading.get_ident(), inside)]

    def left():
        return inspect.currentframe()

    assert inner(inspect.currentframe())[0] == "inner"
    assert inner(left()) == []


@pytest.mark.parametrize("collecting", [True, False])
def test_the_collector_is_left_as_it_was(collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        assert frames_of(threading.get_ident())
        assert gc.isenabled() == collecting
    finally:
        gc.enable()


def test_locals_are_let_go_once_their_function_has_returned():
    def call(value):
        return weakref.ref(locals_of(inspect.currentframe())["value"])

    reference = call(threading.Event())
    release_locals()
    assert reference() is None


def test_without_a_gil_nothing_is_looked_at(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    assert frames_of(threading.get_ident()) == []
