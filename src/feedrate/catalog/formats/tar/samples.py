"""Groups an archive's members into samples.

In WebDataset's layout a name's key ends at its first dot and its field follows, so `7.cls` and
`7.json` describe `7.jpg`.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedrate.catalog.formats.tar.archive import Archive
from feedrate.catalog.names import (
    listed,
)
from feedrate.catalog.request import Request
from feedrate.catalog.textfiles import decode
from feedrate.errors import InputError

EVERY_FILE = "*"


class Sample(NamedTuple):
    name: str
    span: tuple[int, int, int]
    fields: dict[str, Any]
    mask: tuple[str, tuple[int, int, int]] | None


def samples_in(archive: Archive, number: int, place: str, request: Request) -> Iterator[Sample]:
    """Yield an archive's samples. Members that belong to none are added to its `passed_over`."""
    chosen, mask = (
        str(each or "").lstrip(".").lower() for each in (request.path_column, request.masks)
    )
    for key, members in _keyed(archive, request):
        own = {field: name for field, name in members.items() if name not in archive.texts}
        files = [field for field in own if field != mask and request.wanted.accepts(own[field])]
        if chosen not in ("", EVERY_FILE):
            files = [chosen] if chosen in members else []
        if files[1:] and chosen != EVERY_FILE:
            raise InputError(
                f"in {place}, the key {key} has the fields {listed(files)}. Name the one that is "
                f"the sample, as in path_column={min(files, key=len)!r}, and a mask with masks=. "
                f'path_column="{EVERY_FILE}" makes each file a sample.'
            )
        texts = {f: name for f, name in members.items() if f not in own and f not in files}
        fields = _fields(archive, texts, place, request) if files else {}
        paired = (own[mask], (number, *archive.files[own[mask]])) if mask in own else None
        for name in map(members.__getitem__, files):
            yield Sample(name, (number, *archive.files[name]), fields, paired)
        used = {*files, *texts, mask} if files else set()
        archive.passed_over += [name for field, name in members.items() if field not in used]


def _keyed(archive: Archive, request: Request) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each key, with the member's name for each of its fields."""
    groups: dict[str, list[str]] = {}
    for name in archive.files:
        folder, slash, base = name.rpartition("/")
        groups.setdefault(folder + slash + base.partition(".")[0], []).append(name)
    keys = dict[str, str]()
    for key, names in groups.items():
        if _are_a_series(key, names, archive, request):
            keys |= {name: name.rpartition(".")[0] for name in names}
        else:
            keys |= dict.fromkeys(names, key)
    members: dict[str, dict[str, str]] = {}
    for name in archive.files:
        fields, field = members.setdefault(keys[name], {}), name[len(keys[name]) + 1 :]
        fields[field if field.lower() in fields else field.lower()] = name
    return iter(members.items())


def _are_a_series(key: str, names: list[str], archive: Archive, request: Request) -> bool:
    """Whether members with one key are separate samples.

    `cat.1.jpg` and `cat.2.jpg` are two samples, but `7.0.jpg` and `7.1.jpg` with `7.cls` are one.
    """
    if "." in (request.path_column or "").strip("."):  # The caller names a field such as `0.jpg`.
        return False
    fields = {name: name[len(key) + 1 :] for name in names}
    files = [n for n in names if n not in archive.texts and request.wanted.accepts(n)]
    if not files or not all(_is_numbered(fields[name]) for name in files):
        return False
    has_own_sidecar = any(name in archive.texts and "." not in fields[name] for name in names)
    return not has_own_sidecar or (len(files) > 1 and not key[-1:].isdigit())


def _is_numbered(field: str) -> bool:
    """Whether a number or a hash stands before the extension, and not a word such as `depth`."""
    return bool(re.search(r"(^|\.)(\d|[0-9a-f]{16})", field.rpartition(".")[0]))


def _fields(
    archive: Archive, texts: dict[str, str], place: str, request: Request
) -> dict[str, Any]:
    """Parse a sample's sidecars. A text is one field, and so is each entry of a JSON object."""
    fields: dict[str, Any] = {}
    for field, name in texts.items():
        text = decode(archive.texts[name], f"{name} in {place}").content.strip()
        if not field.endswith("json"):
            title = "cls" if field.endswith(".cls") and "cls" not in texts else field
            is_number = not field.endswith("txt") and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text)
            fields[title] = int(text) if is_number else text
            continue
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} in {place} is bad JSON ({error}).") from None
        is_object = isinstance(document, dict)
        fields = (document if is_object else {}) | fields
        if not is_object or field in (request.choice.target or ()):
            fields[field] = document
    return fields
