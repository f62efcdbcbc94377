import subprocess
import sys

KERNEL = """
from numba import types
from feedrate.media.jit import kernel
from inner import answer

@kernel(types.int64())
def ask():
    return answer()

print(ask(), sum(ask.stats.cache_hits.values()))
"""
HELPER = """
from feedrate.media.jit import helper

@helper()
def answer():
    return {}
"""


def test_a_cached_kernel_follows_a_helper_in_another_file(tmp_path):
    (tmp_path / "outer.py").write_text(KERNEL)
    outputs = []
    for value in (1, 1, 22):
        (tmp_path / "inner.py").write_text(HELPER.format(value))
        outputs.append(subprocess.check_output([sys.executable, tmp_path / "outer.py"]).split())
    assert outputs == [[b"1", b"0"], [b"1", b"1"], [b"22", b"0"]]
