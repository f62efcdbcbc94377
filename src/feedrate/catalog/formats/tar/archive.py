"""The members of a tar file, and where each one's bytes lie."""

import posixpath
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO

from feedrate.catalog.layouts import parents_of
from feedrate.catalog.names import is_junk

BLOCK = 512
MAX_SIDECAR_BYTES = 1_000_000
_MAX_LINKS = 40  # In a chain.


@dataclass
class Archive:
    files: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Each file's offset and size, in the archive's order. A link has those of its target."""
    folders: set[str] = field(default_factory=set)
    texts: dict[str, bytes] = field(default_factory=dict)
    """The contents of the small files that were asked for."""
    passed_over: list[str] = field(default_factory=list)


def is_tar(key: str, start: bytes) -> bool:
    return start[257:262] == b"ustar" or key.lower().endswith(".tar")


def padded(size: int) -> int:
    return size + -size % BLOCK


def read_archive(
    file: IO[bytes], suffixes: tuple[str, ...], known: Mapping[int, tarfile.TarInfo]
) -> Archive:
    """Scan an archive once, keeping the contents of small files with one of the `suffixes`.

    A tar file inside it counts as a folder, as ImageNet has one for each class. A damaged archive
    raises `tarfile.TarError` or `ValueError`. `known` has the members whose headers need not be
    read, by where those begin.
    """
    archive, links = Archive(), dict[str, str]()

    def add_members(start: int, lead: str) -> None:
        file.seek(end := start)
        for member in _members(file, known):
            name = posixpath.join(lead, _plain(member.name))
            if member.size < 0 or member.issparse():
                raise ValueError(f"{name} is a sparse or damaged entry")
            end = member.offset_data + padded(member.size)
            add(member, name, lead)
        file.seek(end)
        if file.read(BLOCK) != bytes(BLOCK):  # tarfile takes a cut or damaged header for the end.
            raise ValueError(f"it is cut short or damaged after {end:,} bytes")

    def add(member: tarfile.TarInfo, name: str, lead: str) -> None:
        if name in archive.files:
            raise ValueError(f"it holds {name} twice")
        if member.isdir():
            archive.folders.add(name)
        elif any(map(is_junk, name.split("/"))):
            archive.passed_over.append(name)
        elif member.isfile() and name.lower().endswith(".tar") and not lead:
            add_members(member.offset_data, name[: -len(".tar")])
        elif member.isfile():
            archive.files[name] = (member.offset_data, member.size)
            if name.lower().endswith(suffixes) and member.size <= MAX_SIDECAR_BYTES:
                file.seek(member.offset_data)
                archive.texts[name] = file.read(member.size)
        elif member.islnk() or member.issym():
            base = posixpath.dirname(name) if member.issym() else lead
            target = member.linkname if member.issym() else _plain(member.linkname)
            links[name] = posixpath.normpath(posixpath.join(base, target))
            archive.files[name] = (0, 0)  # It keeps its place, and may point to a later member.
        else:
            archive.passed_over.append(name)

    add_members(0, "")
    _follow(links, archive)
    lowest = {name.rpartition("/")[0] for name in archive.files} | archive.folders
    archive.folders = {parent for folder in lowest if folder for parent in parents_of(f"{folder}/")}
    archive.folders = {f for f in archive.folders if not any(map(is_junk, f.split("/")))}
    return archive


def _members(file: IO[bytes], known: Mapping[int, tarfile.TarInfo]) -> Iterator[tarfile.TarInfo]:
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as members:
        while member := members.next():
            yield member
            while member := known.get(members.offset):
                yield member
                members.offset = member.offset_data + padded(member.size)


def _follow(links: dict[str, str], archive: Archive) -> None:
    for name, target in links.items():
        for _ in range(_MAX_LINKS):
            target = links.get(target, target)
        if target in links or target not in archive.files:
            del archive.files[name]
            archive.passed_over.append(f"{name} (a link to nothing in the archive)")
        else:
            archive.files[name] = archive.files[target]
            archive.texts |= {name: archive.texts[target]} if target in archive.texts else {}


def _plain(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")
