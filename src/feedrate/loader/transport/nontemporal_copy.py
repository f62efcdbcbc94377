"""Copies a sample into a batch that is too large for the processor's cache.

An ordinary store first reads the line that it overwrites. A non-temporal store does not, which
spares a third of the traffic. Neither torch nor NumPy has one, and the C library uses them only for
single copies of many megabytes, so this loop is compiled here. That takes 30 ms, once a process.
"""

import ctypes
import functools
import platform
from collections.abc import Callable
from typing import Any

import torch

_LINE = 64
_LOOP = """
define void @stream(ptr %target, ptr %source, i64 %lines) {
entry:
  br label %copy
copy:
  %line = phi i64 [0, %entry], [%next, %copy]
  %from = getelementptr <8 x i64>, ptr %source, i64 %line
  %to = getelementptr <8 x i64>, ptr %target, i64 %line
  %value = load <8 x i64>, ptr %from, align 1
  store <8 x i64> %value, ptr %to, align 64, !nontemporal !0
  %next = add i64 %line, 1
  %more = icmp ult i64 %next, %lines
  br i1 %more, label %copy, label %done
done:
  fence seq_cst
  ret void
}
!0 = !{i32 1}
"""


def copy_nontemporal(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Do `target.copy_(source)`, for plain tensors of one shape and dtype that do not overlap."""
    dense = target.is_contiguous() and source.is_contiguous()
    to, at, size = target.data_ptr(), source.data_ptr(), target.nbytes
    head = -to % _LINE
    lines = (size - head) // _LINE
    if not dense or lines < 1 or source.is_conj() or source.is_neg() or not (loop := _compiled()):
        return target.copy_(source)
    end = head + lines * _LINE
    ctypes.memmove(to, at, head)
    loop(to + head, at + head, lines)
    ctypes.memmove(to + end, at + end, size - end)
    return target


@functools.cache
def _compiled() -> Callable[[int, int, int], None] | None:
    if platform.machine().lower() not in ("x86_64", "amd64"):  # ARM cores do this by themselves.
        return None
    try:
        from llvmlite import binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
        )
        llvm.check_jit_execution()
    except (ImportError, OSError, RuntimeError):  # Some systems forbid executable memory.
        return None
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_LOOP), machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    loop: Any = signature(engine.get_function_address("stream"))
    loop.engine = engine  # It owns the code.
    return loop  # type: ignore[no-any-return]
