"""The options and the printing that commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from feedrate.errors import InputError

JsonPath = Annotated[Path | None, typer.Option("--json", help="Save the raw results here.")]
HtmlPath = Annotated[Path | None, typer.Option("--html", help="Save a page with charts here.")]
TracePath = Annotated[Path | None, typer.Option("--trace", help="Save a trace for Perfetto here.")]


def check_writable(*paths: Path | None, inputs: tuple[str | None, ...] = ()) -> None:
    """Refuse a bad path now, rather than after minutes of measuring."""
    taken = [Path(name).resolve() for name in inputs if name]
    for path in filter(None, paths):
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give the name of a file to write.")
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}.")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"cannot write {path}: permission denied.")
        if path.resolve() in taken:
            raise InputError(f"{path} would be overwritten. Give each output a file of its own.")
        taken.append(path.resolve())


def save(record: Any, json: Path | None, html: Path | None, trace: Path | None = None) -> None:
    from feedrate.report.json_format import to_json
    from feedrate.system.own_folder import write_atomically

    if json:
        write_atomically(json, to_json(record))
    if html:
        from feedrate.report.views import page

        write_atomically(html, page(record))
    if trace:
        from feedrate.diagnosis.result import trace_json

        write_atomically(trace, trace_json(getattr(record, "diagnoses", [record])))


def show(*renderables: object, stderr: bool = False) -> None:
    import sys

    from rich.console import Console

    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(markup=False, emoji=False, highlight=False, stderr=stderr)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    for renderable in renderables:
        console.print(renderable)
