"""How a record shows itself."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import RenderableType


class Printable:
    """For a record that `report.views` knows."""

    def __rich__(self) -> "RenderableType":
        from feedrate.report.views import show

        return show(self)

    def __repr__(self) -> str:
        from feedrate.report.text import as_plain_text

        return as_plain_text(self)

    def _repr_html_(self) -> str:
        from feedrate.report.pages import fragment

        return fragment(self)
