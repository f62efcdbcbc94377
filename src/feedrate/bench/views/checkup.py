"""What `feedrate doctor` shows."""

from rich.console import Group, RenderableType

from feedrate.bench.doctor import DoctorReport
from feedrate.report.machine import machine_sheet
from feedrate.report.text import TextTable, notice_lines, plain
from feedrate.report.views import ResultView, register, render


def loaders_table(checkup: DoctorReport) -> TextTable:
    rows = [
        [each.loader, "ready" if each.installed else "not installed", each.detail]
        for each in checkup.loaders
    ]
    return TextTable(["loader", "", ""], rows, left=(0, 1, 2))


def show_checkup(checkup: DoctorReport) -> RenderableType:
    return Group(
        machine_sheet(checkup.machine),
        "",
        loaders_table(checkup),
        "",
        plain(f"feedrate keeps its files in {checkup.cache}"),
        *notice_lines(checkup.notices),
    )


def _html(record: DoctorReport) -> str:
    return render("bench/views/checkup.html", record=record, view=globals())


register(DoctorReport, ResultView(show_checkup, _html, lambda _: "Usable loaders"))
