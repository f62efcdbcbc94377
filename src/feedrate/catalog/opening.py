"""Opens a source as every dataset of samples and `pack` do: its targets, and the rows in use."""

import logging
import os

from feedrate.catalog.catalog import Catalog
from feedrate.catalog.filtering import Where, select
from feedrate.catalog.request import Request
from feedrate.catalog.sources import open_catalog
from feedrate.catalog.target_choice import targets_of
from feedrate.catalog.targets import Targets
from feedrate.catalog.texts import Integers
from feedrate.errors import InputError, redact
from feedrate.report.text import printable
from feedrate.storage.location import StorageOptions, is_url

Location = str | os.PathLike[str]


def open_samples(
    source: Location | Catalog | None,
    request: Request,
    where: Where | None,
    *,
    rescan: bool = False,
    storage_options: StorageOptions | None = None,
) -> tuple[Targets, Integers]:
    """Return a source's targets, and the rows of its catalog that `where` keeps."""
    if isinstance(source, Catalog):
        catalog = source
    elif isinstance(source, str | os.PathLike) and os.fspath(source):
        catalog = open_catalog(source, request, rescan=rescan, storage_options=storage_options)
    else:
        raise InputError(f"source must be the path of a folder or a file: {source!r}")
    targets = targets_of(catalog, request)
    rows = select(targets, where)
    targets = targets.restricted(rows)
    name = os.fspath(source) if isinstance(source, os.PathLike) else source
    name = name if isinstance(name, str) and not is_url(name) else catalog.source
    log_notes(name, *catalog.notes, *targets.notes(is_filtered=bool(where)))
    return targets, rows


def log_notes(source: str, *notes: str) -> None:
    """Tell the user what opening a source has chosen or passed over."""
    if notes:
        logging.getLogger("feedrate").warning("%r: %s", source, printable(redact(" ".join(notes))))
