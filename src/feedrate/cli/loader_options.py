"""The arguments of the commands that take a user's own loader."""

from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from feedrate.units import parse_seconds

TargetArgument = Annotated[
    str,
    Argument(
        metavar="TARGET",
        help="file.py:name or module:name of a DataLoader, a dataset, or a function that "
        "returns one.",
    ),
]
StepOption = Annotated[
    str | None,
    Option(
        metavar="TIME|TARGET",
        help="What consumes a batch: an emulated step such as 50ms, or your own function, "
        "which really runs.",
    ),
]
BudgetOption = Annotated[str, Option(metavar="TIME", help="The longest that it may take.")]
BatchSizeOption = Annotated[
    int | None, Option(min=1, metavar="N", help="For a bare dataset. By default 64.")
]


def step_factory(step: str | None) -> Callable[[], Any]:
    """Parse `--step`. A time is checked now, and a user's function is imported on the call."""
    if step and ":" in step:

        def load() -> Any:
            from feedrate.cli.user_code import load_step

            return load_step(step)

        return load
    seconds = parse_seconds(step, "--step", allow_zero=True) if step else None
    return lambda: seconds
