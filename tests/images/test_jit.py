import subprocess
import sys

KERNEL = """
from numba import types
from feedrate.images.jit import kernel
from inner import answer

@kernel(types.int64())
def ask():
    return answer()

print(ask(), sum(ask.stats.cache_hits.values()))
"""
HELPER = """
from feedrate.images.jit import helper

@helper()
def answer():
    return {}
"""


def test_a_cached_kernel_follows_a_helper_in_another_file(tmp_path):
    (tmp_path / "outer.py").write_text(KERNEL)
    said = []
    for value in (1, 1, 22):
        (tmp_path / "inner.py").write_text(HELPER.format(value))
        said.append(subprocess.check_output([sys.executable, tmp_path / "outer.py"]).split())
    assert said == [[b"1", b"0"], [b"1", b"1"], [b"22", b"0"]]
