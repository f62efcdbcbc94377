"""Shows a result in a terminal, in a notebook or as a page, through the view of its feature."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from rich.console import RenderableType

from feedrate.report.machine import machine_line, machine_sheet
from feedrate.report.text import as_plain_text, printable

Result = TypeVar("Result")


@dataclass(frozen=True)
class ResultView(Generic[Result]):
    terminal: Callable[[Result], RenderableType]
    html: Callable[[Result], str]
    """The body of the page, usually from `render`."""
    title: Callable[[Result], str]


_VIEWS: dict[type, ResultView[Any]] = {}


def register(kind: type[Result], view: ResultView[Result]) -> None:
    _VIEWS[kind] = view


class Printable:
    """A result that prints as its view. Its package registers that view when it is imported."""

    def __rich__(self) -> RenderableType:
        return for_terminal(self)

    def __repr__(self) -> str:
        return as_plain_text(self)

    def _repr_html_(self) -> str:
        return _view_of(self).html(self)


def for_terminal(result: object) -> RenderableType:
    return _view_of(result).terminal(result)


def page(result: object) -> str:
    """A self-contained HTML page, with no script and nothing to fetch."""
    view, machine = _view_of(result), getattr(result, "machine", None)
    sheet = machine and machine_sheet(machine)
    return render(
        "report/page.html", title=view.title(result), body=view.html(result), machine=sheet
    )


def render(template: str, **context: object) -> str:
    """Fill in a template, which is named by its path in the package.

    It has the macros of `parts.html` as `parts`. A view passes its own `globals()` as `view`.
    """
    return str(_environment().get_template(template).render(context))


def _view_of(result: object) -> ResultView[Any]:
    return next(_VIEWS[kind] for kind in type(result).__mro__ if kind in _VIEWS)


@functools.cache
def _environment() -> Any:
    import jinja2  # Only pages need it.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("feedrate", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["text"] = lambda value: printable(str(value))
    parts = environment.get_template("report/parts.html").module
    environment.globals.update(parts=parts, machine_line=machine_line)
    return environment
