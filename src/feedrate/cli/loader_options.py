"""The arguments of the commands that take a user's own loader."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from feedrate.units import parse_seconds

if TYPE_CHECKING:
    from feedrate.measure.targets.named import NamedTarget

TargetArgument = Annotated[
    list[str],
    Argument(
        metavar="TARGET | -- COMMAND...",
        help="file.py:name or module:name of a DataLoader, a wrapper around one, a dataset, a "
        "LightningDataModule, a Trainer, or a function that returns one, with any arguments: "
        "'train.py:build(16)'. Or a command, which runs up to its training loader's first batch: "
        "-- python train.py --its --flags",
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
NthLoaderOption = Annotated[
    int | None,
    Option(
        min=1,
        metavar="N",
        help="Take the Nth loader that a command uses. By default the one that it trains on.",
    ),
]


def parse_step(step: str | None) -> "NamedTarget | float | None":
    """Check `--step`. A user's function is not imported yet."""
    if step and ":" in step:
        from feedrate.measure.targets.named import NamedTarget

        return NamedTarget.parse([step])
    return parse_seconds(step, "--step", allow_zero=True) if step else None


def make_step(parsed: "NamedTarget | float | None") -> Any:
    from feedrate.measure.targets.named import NamedTarget, load_step

    return load_step(parsed) if isinstance(parsed, NamedTarget) else parsed
