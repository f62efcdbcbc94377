"""Runs `ray_cases.py` on real nodes, in a namespace that has no network."""

import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import linux_only

pytestmark = [pytest.mark.slow, linux_only]


@pytest.mark.parametrize(
    "cases",
    [
        "not thorough",
        pytest.param("thorough", marks=pytest.mark.thorough),
    ],
)
def test_on_real_nodes(cases):
    import ray_nodes

    if not (find_spec("ray") and ray_nodes.can_isolate()):
        pytest.skip("needs Ray, and namespaces of its own")
    file = Path(__file__).with_name("ray_cases.py")
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for Ray's sockets.
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-m",
            cases,
            f"--basetemp={folder}/t",
            file,
        ]
        done = ray_nodes.run_isolated(command, folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
