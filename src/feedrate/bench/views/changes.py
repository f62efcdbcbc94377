"""The changes between two benchmarks, in words and a table."""

from rich.console import Group, RenderableType

from feedrate.bench.compare import Changes
from feedrate.report.text import TextTable, join_names, notice_lines, plain
from feedrate.report.views import ResultView, register, render
from feedrate.units import format_count, format_rate


def show_changes(found: Changes) -> RenderableType:
    return Group(table(found), "", *notice_lines(found.notices), plain(verdict(found), "bold"))


def table(found: Changes) -> TextTable:
    change = f"change, over\n{found.baseline}'s" if found.baseline else "change"
    rows = [
        [each.loader, each.scenario]
        + ["-" if speed is None else format_rate(speed) for speed in (each.old, each.new)]
        + ["-" if each.ratio is None else f"{each.ratio - 1:+.0%}"]
        + ["-" if each.p_value is None else f"{each.p_value:.3f}", each.verdict, each.versions]
        for each in found.changes
    ]
    header = ["loader", "scenario", "old", "new", change, "p", "verdict", "versions"]
    return TextTable(header, rows, left=(0, 1, 6, 7))


def verdict(found: Changes) -> str:
    if not (worse := found.regressions):
        return (
            f"No regression: nothing is broken, or significantly slower by {found.threshold:.0%}."
        )
    return f"{format_count(len(worse), 'regression')}, in {join_names(c.loader for c in worse)}."


def _html(record: Changes) -> str:
    return render("bench/views/changes.html", record=record, view=globals())


register(Changes, ResultView(show_changes, _html, lambda _: "Changes between two benchmarks"))
