"""Runs a user's command as if nothing stood between it and the shell.

It stays in our process group, so it keeps the terminal, and gets Ctrl-C and whatever else is sent
to the group. A signal for us alone must be passed on. To tell the two apart, a helper process in
the group blocks those signals, and says on request whether it got one too.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_GROUP_SECONDS = 0.05  # A scheduler signals each process in turn.
_POLL_SECONDS = 0.02  # A blocking wait would miss a signal that another thread took.


def run_in_foreground(
    command: Sequence[str], environ: Mapping[str, str], stdout: int | None = None
) -> int:
    """Run a command, and return its exit status, which is negative for a signal."""
    if sys.platform == "win32":  # The console gives Ctrl-C to all.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(command, env=environ, stdout=stdout)
    # One that is ignored, as under nohup, stays so for the command.
    passed = {
        n for name in _NAMES if signal.getsignal(n := getattr(signal, name)) != signal.SIG_IGN
    }
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, passed)
    caught: deque[int] = deque()

    def note(number: int, _: object) -> None:
        caught.append(number)  # No more than this: one handler can interrupt another anywhere.

    def prepare() -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
        for number in passed:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    with _signal_listener() as got_it_too, contextlib.ExitStack() as afterwards:
        afterwards.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        for number in passed:  # Before the command starts, since other threads do not block them.
            afterwards.callback(signal.signal, number, signal.signal(number, note))
        process = subprocess.Popen(
            command, env=environ, stdout=stdout, close_fds=False, preexec_fn=prepare
        )
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        while process.poll() is None:
            if not caught:
                time.sleep(_POLL_SECONDS)
            elif not got_it_too(number := caught.popleft()):
                process.send_signal(number)
        return process.returncode


def exit_like(status: int) -> NoReturn:
    """End this process as the command ended. A shell stops its loop only for a real signal."""
    if status < 0 and sys.platform != "win32":
        import resource

        sys.stdout.flush()
        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the command's.
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)


@contextlib.contextmanager
def _signal_listener() -> Iterator[Callable[[int], bool]]:
    (questions, ask), (answers, answer) = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.close(ask)
            while asked := os.read(questions, 1):
                time.sleep(_GROUP_SECONDS)
                got = asked[0] in signal.sigpending() and signal.sigwait({asked[0]})
                os.write(answer, b"y" if got else b"n")
        finally:
            os._exit(0)
    os.close(questions)
    os.close(answer)

    def got_it_too(number: int) -> bool:
        with contextlib.suppress(OSError):
            os.write(ask, bytes([number]))
            return os.read(answers, 1) == b"y"
        return False

    try:
        yield got_it_too
    finally:
        os.close(ask)
        os.close(answers)
        os.waitpid(pid, 0)
