"""Text and tables for every view. What a user named stays plain text in all of them."""

import io
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from feedrate.notices import Notice


def printable(text: str) -> str:
    """Escape the characters that would control a terminal or reorder the text around them."""
    return "".join(
        ascii(c)[1:-1] if c not in "\n\u200c\u200d" and unicodedata.category(c)[0] == "C" else c
        for c in text
    )


def plain(text: str, style: str = "") -> Text:
    """Text that Rich will not read as markup."""
    return Text(printable(text), style=style)


def join_names(names: Iterable[str]) -> str:
    *most, last = dict.fromkeys(names)
    return f"{', '.join(most)} and {last}" if most else last


@dataclass(frozen=True)
class TextTable:
    """A table of text, for the terminal and the page alike."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: Sequence[int] = (0,)
    """The columns of words. The others hold figures."""

    def __rich__(self) -> Table:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for column, title in enumerate(self.header):
            words = column in self.left
            table.add_column(
                plain(title),
                justify="left" if words else "right",
                overflow="fold",
                no_wrap=not words,
            )
        for row in self.rows:
            table.add_row(*map(plain, row))
        return table


def notice_lines(notices: Iterable[Notice]) -> list[Text]:
    return [Text.assemble(("note: ", "yellow"), plain(str(notice))) for notice in notices]


def as_plain_text(renderable: object) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=100, force_terminal=False, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
