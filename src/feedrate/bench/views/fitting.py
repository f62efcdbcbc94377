"""A table that leaves out its lesser columns where the terminal is too narrow for all."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult

from feedrate.report.text import TextTable

_GAP = 2


@dataclass(frozen=True)
class FittedTable:
    table: TextTable
    optional: Sequence[str]
    """The titles of the columns that may go, first to last. They follow the columns of words."""

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> RenderResult:
        columns = {
            title: cells for title, *cells in zip(self.table.header, *self.table.rows, strict=True)
        }
        for title in self.optional:
            if _width(columns) > options.max_width:
                columns.pop(title, None)
        yield TextTable(list(columns), list(zip(*columns.values(), strict=True)), self.table.left)


def _width(columns: dict[str, list[str]]) -> int:
    widths = (max(map(cell_len, [*title.split("\n"), *cells])) for title, cells in columns.items())
    return sum(widths) + _GAP * (len(columns) - 1)
