"""`feedrate cache`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from feedrate.cli.output import show
from feedrate.cli.source_options import WhereOption, parse_where, with_source_options
from feedrate.errors import InputError
from feedrate.units import format_bytes, format_count, parse_bytes

app = typer.Typer(help="List, warm or clear what feedrate stores.", rich_markup_mode=None)

Folder = Annotated[
    Path | None,
    Option("--dir", help="A dataset's cache_dir. By default, feedrate's own folder."),
]


@app.callback(invoke_without_command=True)
def _default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_()


@app.command("list")
def list_(folder: Folder = None) -> None:
    """Show what is stored, and its size."""
    from feedrate.report.text import TextTable, plain
    from feedrate.storage.cache import CacheDirectory
    from feedrate.system import own_folder as cache

    directory = CacheDirectory.at(folder)
    rows = [["samples", format_bytes(each.size_bytes), each.source] for each in directory.sources()]
    for kind, paths in _stored(folder).items():
        if paths:
            size = format_bytes(sum(map(cache.size_of, paths)))
            rows.append([kind, size, cache.KINDS[kind].description])
    where = directory.folder.parent
    if rows:
        show(plain(f"In {where}:"), TextTable(["kind", "size", ""], rows, left=(0, 2)))
    else:
        show(plain(f"feedrate has stored nothing in {where}."))


@app.command()
@with_source_options
def warm(
    source: Annotated[str, Argument(metavar="SOURCE", help="The path or URL of a dataset.")],
    folder: Folder = None,
    size: Annotated[
        str | None, Option("--size", metavar="SIZE", help="The cache_size, such as 50GB.")
    ] = None,
    where: WhereOption = None,
    extensions: Annotated[
        str | None,
        Option(metavar="A,B|all", help="For a FileDataset: its extensions. By default, images."),
    ] = None,
    *,
    source_options: Any,
) -> None:
    """Fetch a dataset's samples into the cache, until that is full."""
    limit, wanted = size and parse_bytes(size, "--size"), parse_where(where)
    from feedrate.catalog.names import IMAGE_SUFFIXES
    from feedrate.datasets import warming
    from feedrate.datasets.files import FileDataset
    from feedrate.report.progress import Progress
    from feedrate.report.text import plain
    from feedrate.system.own_folder import cache_root

    endings = {None: IMAGE_SUFFIXES, "all": ()}.get(extensions, str(extensions).split(","))
    place = folder or cache_root()
    dataset = FileDataset(
        source,
        bytes,
        where=wanted,
        extensions=endings,
        cache_dir=place,
        cache_size=limit,
        **source_options,
    )
    with Progress() as progress:
        held = warming.warm(dataset, progress.update)
    count = format_count(len(dataset), "sample")
    show(plain(f"The cache holds {held:,} of {count}. {dataset.traffic}"))


@app.command()
def clear(
    what: Annotated[
        list[str],
        Argument(metavar="WHAT...", help="Kinds or sources, as `list` shows them, or `all`."),
    ],
    folder: Folder = None,
) -> None:
    """Remove what feedrate wrote, and nothing else. Running jobs read on without it."""
    from feedrate.report.text import plain
    from feedrate.storage.cache import CacheDirectory
    from feedrate.system import own_folder as cache

    directory, kinds = CacheDirectory.at(folder), _stored(folder)
    held, names, freed = directory.sources(), {name.rstrip("/") for name in what}, 0
    if unknown := names - {"all", "samples", *kinds, *(each.source.rstrip("/") for each in held)}:
        raise InputError(
            f"nothing is stored as {min(unknown)!r}. Give a source that `feedrate cache list` "
            f"shows, or one of: {', '.join(['samples', *kinds, 'all'])}."
        )
    for each in held:
        if names & {"all", "samples", each.source.rstrip("/")}:
            with directory.lock():
                directory.remove(each.path)
            freed += each.size_bytes
    for path in (p for kind in kinds if names & {"all", kind} for p in kinds[kind]):
        freed += cache.size_of(path)
        cache.remove(path)
    show(plain(f"Freed {format_bytes(freed)}."))


def _stored(folder: Path | None) -> dict[str, list[Path]]:
    """Return what is stored beside the samples, by kind. In a `cache_dir`, that is only tokens."""
    from feedrate.storage.cache import CacheDirectory
    from feedrate.system import own_folder as cache

    tokens = cache.stored("tokens", CacheDirectory.at(folder).folder)
    found = {} if folder else {kind: cache.stored(kind) for kind in cache.KINDS}
    return found | {"tokens": found.get("tokens", []) + tokens}
