"""A check, in words."""

from rich.console import Group, RenderableType
from rich.text import Text

from feedrate.checks.result import Box, Checked
from feedrate.report.text import plain
from feedrate.report.views import ResultView, register, render
from feedrate.units import format_count, format_seconds

_SIDES = ("left", "top", "width", "height")


def show_checked(checked: Checked) -> RenderableType:
    parts: list[RenderableType] = []
    for finding in checked.findings:
        parts += [Text.assemble((f"{finding.code}: ", "bold red"), plain(finding.message))]
        parts += [plain(f"  Fix: {finding.fix}"), ""]
    for gap in checked.not_covered:
        parts.append(Text.assemble(("not covered: ", "yellow"), plain(gap)))
    return Group(*parts, plain(verdict(checked), "bold"))


def verdict(checked: Checked) -> str:
    if checked.status == "unchecked":
        return f"Could not check {checked.loader}. {checked.obstacle or 'No sample was loaded.'}"
    found = format_count(len(checked.findings), "finding") if checked.findings else "No finding"
    loaded, took = format_count(checked.samples, "sample"), format_seconds(checked.seconds)
    return f"{found} in {checked.loader}, after loading {loaded} in {took}."


def place(box: Box) -> str:
    return "; ".join(f"{side}: {getattr(box, side):.2%}" for side in _SIDES)


def _html(record: Checked) -> str:
    return render("checks/view.html", record=record, view=globals())


register(Checked, ResultView(show_checked, _html, lambda _: "Loader check"))
