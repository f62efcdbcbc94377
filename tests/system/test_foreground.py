import signal
import subprocess
import sys

from support import linux_only

PREAMBLE = """
import os, signal, subprocess, sys, threading, time
from feedrate.system.foreground import run_in_foreground
"""
NESTED = """
def interrupt_the_handler(frame, event, _):
    handler = getattr(signal.getsignal(signal.SIGUSR1), "__code__", None)
    if event == "c_return" and frame.f_code is handler:
        sys.setprofile(None)
        signal.raise_signal(signal.SIGTERM)
sys.setprofile(interrupt_the_handler)
print(run_in_foreground(["sh", "-c", "trap '' USR1; kill -USR1 $PPID; exec sleep 20"], os.environ))
"""
EARLY = """
threading.Thread(target=threading.Event().wait, daemon=True).start()
start = subprocess.Popen
def start_and_be_signalled(*arguments, **options):
    process = start(*arguments, **options)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.1)
    return process
subprocess.Popen = start_and_be_signalled
print(run_in_foreground(["sleep", "20"], os.environ))
"""


def status_of_the_command(program):
    return int(subprocess.check_output([sys.executable, "-c", PREAMBLE + program]))


@linux_only
def test_a_signal_that_interrupts_the_handler_of_another_is_passed_on():
    assert status_of_the_command(NESTED) == -signal.SIGTERM


@linux_only
def test_a_signal_that_another_thread_takes_as_the_command_starts_is_passed_on():
    assert status_of_the_command(EARLY) == -signal.SIGTERM
