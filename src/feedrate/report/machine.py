"""The machine, as a line for a report and as a table of its limits."""

from collections.abc import Callable

from feedrate.report.text import TextTable
from feedrate.system.cgroup import Limit
from feedrate.system.machine import Machine, tightest
from feedrate.units import format_bytes, format_count


def machine_sheet(machine: Machine) -> TextTable:
    ranks = machine.local_ranks
    shared = f"; shared by {format_count(ranks, 'local rank')}" if ranks > 1 else ""
    each = " a rank" if ranks > 1 else ""
    rows = [
        ["processor", machine.processor, machine.system],
        ["CPUs", f"{machine.cpus}{each}", _why(machine.cpu_limits, "{:g}".format) + shared],
        [
            "memory",
            format_bytes(machine.memory_bytes) + each,
            _why(machine.memory_limits, format_bytes) + shared,
        ],
        ["/dev/shm", "none" if machine.shm_bytes is None else format_bytes(machine.shm_bytes), ""],
        ["open files", f"{machine.open_files:,}" if machine.open_files else "no limit", ""],
        ["GPUs", ", ".join(machine.gpus) or "none", ""],
        *([name, version, ""] for name, version in machine.versions.items()),
    ]
    return TextTable(["machine", "", ""], rows, left=(0, 1, 2))


def _why(limits: tuple[Limit, ...], show: Callable[[float], str]) -> str:
    binding = tightest(limits)
    others = ", ".join(
        f"{each.source} {show(each.value)}" for each in limits if each is not binding
    )
    return f"set by {binding.source} at {show(binding.value)}" + (f" ({others})" if others else "")


def machine_line(machine: Machine) -> str:
    facts = [format_count(machine.cpus, "CPU"), format_bytes(machine.memory_bytes)]
    facts += [f"{machine.gpus.count(gpu)} x {gpu}" for gpu in dict.fromkeys(machine.gpus)] or [
        "no GPU"
    ]
    return (
        f"{machine.processor}: {', '.join(facts)}, torch {machine.versions.get('torch', 'missing')}"
    )
