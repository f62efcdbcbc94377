"""The machine's limits, as `feedrate doctor` shows them."""

from collections.abc import Callable

from rich.console import Group, RenderableType

from feedrate.records.machine import Checkup, Limit, Machine, tightest
from feedrate.report.text import Sheet, notice_lines, plain
from feedrate.units import format_bytes, format_count


def loaders_sheet(checkup: Checkup) -> Sheet:
    rows = [
        [each.loader, "ready" if each.installed else "not installed", each.detail]
        for each in checkup.loaders
    ]
    return Sheet(["loader", "", ""], rows, left=(0, 1, 2))


def show_checkup(checkup: Checkup) -> RenderableType:
    return Group(
        machine_sheet(checkup.machine),
        "",
        loaders_sheet(checkup),
        "",
        plain(f"feedrate keeps its files in {checkup.cache}"),
        *notice_lines(checkup.notices),
    )


def machine_sheet(machine: Machine) -> Sheet:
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
    return Sheet(["machine", "", ""], rows, left=(0, 1, 2))


def _why(limits: tuple[Limit, ...], show: Callable[[float], str]) -> str:
    binding = tightest(limits)
    others = ", ".join(
        f"{each.source} {show(each.value)}" for each in limits if each is not binding
    )
    return f"set by {binding.source} at {show(binding.value)}" + (f" ({others})" if others else "")
