"""The index that DALI's `wds2idx` writes beside a shard, which spares reading its headers.

The index leaves out folders, links and hidden files, and nothing ties it to the shard. So it stands
in only for members that follow the one before at the usual distance, and only if the shard bears
out a few of those. Every other header is read from the shard, as are all that come with a sidecar.
"""

import contextlib
import io
import posixpath
import tarfile
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from feedrate.catalog.formats.tar.archive import BLOCK, MAX_SIDECAR_BYTES, padded
from feedrate.errors import InputError
from feedrate.storage.remote import RemoteStorage
from feedrate.storage.stores.base import Span

_MAX_INDEX_BYTES = 256_000_000
_MAX_HEADER_BYTES = 8 * BLOCK


class ShardIndex(NamedTuple):
    known: Mapping[int, tarfile.TarInfo]
    """The members whose headers need not be read, by where those begin."""
    needed: list[Span]
    """The parts of the shard that are left to read."""


NO_INDEX = ShardIndex({}, [])


def index_name(shard: str, *, appended: bool) -> str:
    return f"{shard if appended else posixpath.splitext(shard)[0]}.idx"


def naming_of(storage: RemoteStorage, shard: str) -> bool | None:
    """Return whether a shard's index has `.idx` appended to its name, or None if it has none."""
    for appended in (False, True):
        with contextlib.suppress(InputError):  # A signed URL may be refused for any other file.
            if storage.size(index_name(shard, appended=appended)):
                return appended
    return None


def read_index(
    storage: RemoteStorage, shard: str, name: str, sidecars: tuple[str, ...]
) -> ShardIndex:
    """Read a shard's index. One that is missing, of another kind or out of date is no index."""
    if not 0 < (storage.size(name) or 0) <= _MAX_INDEX_BYTES:
        return NO_INDEX
    try:
        members = list(_members(storage.read(name).decode(), storage.stamp(shard).size))
        usual = min(each.offset_data - each.offset for each in members)
    except ValueError:
        return NO_INDEX
    known, needed, follows_sidecar = {}, list[Span](), False
    for member in members:
        distance, name = member.offset_data - member.offset, member.name.lower()
        is_sidecar = name.endswith(sidecars) and member.size <= MAX_SIDECAR_BYTES
        is_plain = distance == usual <= _MAX_HEADER_BYTES and not name.endswith(".tar")
        if is_plain and not (is_sidecar or follows_sidecar):
            known[member.offset] = member
        else:  # From the byte before, which `tarfile` looks at.
            start = max(member.offset - 1, 0)
            end = member.offset_data + (member.size if is_sidecar else 0)
            needed.append((start, min(end - start, 2 * MAX_SIDECAR_BYTES)))
        follows_sidecar = is_sidecar
    if known and not _is_borne_out(storage, shard, list(known.values())):
        return NO_INDEX
    return ShardIndex(known, needed)


def _members(text: str, shard_bytes: int) -> Iterator[tarfile.TarInfo]:
    """Parse version 1.2: a line a sample, with each file's extension, offset, size and name."""
    version, _, *words = text.split()
    if version != "v1.2":
        raise ValueError("the index has no names")
    end = 0
    for offset, size, name in zip(words[1::4], words[2::4], words[3::4], strict=True):
        member = tarfile.TarInfo(name)
        member.offset, member.offset_data, member.size = end, int(offset), int(size)
        end = member.offset_data + padded(member.size)
        if end % BLOCK or not member.offset < member.offset_data <= end <= shard_bytes:
            raise ValueError("the index does not fit the shard")
        yield member


def _is_borne_out(storage: RemoteStorage, shard: str, members: list[tarfile.TarInfo]) -> bool:
    """Compare the first, the middle and the last of the members with their headers."""
    some = [members[0], members[len(members) // 2], members[-1]]
    headers = storage.read_ranges((shard, m.offset, m.offset_data - m.offset) for m in some)
    for member, header in zip(some, headers, strict=True):
        try:
            with tarfile.open(fileobj=io.BytesIO(header), mode="r:", encoding="utf-8") as file:
                real = file.next()
        except (tarfile.TarError, ValueError):
            return False
        listed = member.name, member.size, len(header)
        if not (real and real.isfile() and (real.name, real.size, real.offset_data) == listed):
            return False
    return True
