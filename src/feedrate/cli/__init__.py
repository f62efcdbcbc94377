"""The `feedrate` command. Each file parses one command, calls one function, and prints.

Commands import their work only when they run, so that `--help` answers at once.
"""

import sys
from typing import Annotated

import typer

from feedrate.cli import bench, cache, check, compare, diagnose, doctor, pack, report, run, tune
from feedrate.errors import InputError, RunError
from feedrate.version import __version__

app = typer.Typer(
    help="Keep the accelerator fed: benchmark, tune and diagnose PyTorch data loaders.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(bench.bench)
app.command()(tune.tune)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(diagnose.diagnose)
app.command()(check.check)
app.command()(pack.pack)
app.command()(report.report)
app.command()(compare.compare)
app.add_typer(cache.app, name="cache")
app.command()(doctor.doctor)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"feedrate {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="feedrate")
    except (InputError, RunError, OSError) as error:
        from feedrate.report.text import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
