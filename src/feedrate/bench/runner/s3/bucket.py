"""`--bucket`: keeps an adapter's objects in the user's bucket for the length of a benchmark."""

import contextlib
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, cast

from feedrate.errors import InputError, RunError
from feedrate.storage.remote import RemoteStorage

_DELETED_AT_ONCE = 1000


class UserBucket:
    """Everything is written under a new folder in the user's prefix, and removed afterwards."""

    def __init__(self, url: str) -> None:
        if not url.startswith("s3://") or not url[5:].partition("/")[2].strip("/"):
            raise InputError("--bucket must be s3://bucket/prefix, with a prefix to write under.")
        self.url = f"{url.rstrip('/')}/feedrate-bench-{uuid.uuid4().hex[:8]}"
        self._storage = RemoteStorage(f"{self.url}/", {})
        self._storage.entries()
        self._store = cast(Any, self._storage.store)
        self.endpoint: str = self._store.client().meta.endpoint_url

    def environ(self) -> dict[str, str]:
        """Return the login as variables. Peers have another home folder, and so no profiles."""
        found, region = self._store.credentials(), self._store.region
        keys = {"AWS_REGION": region, "AWS_DEFAULT_REGION": region}
        if found:
            keys |= {"AWS_ACCESS_KEY_ID": found.access_key, "AWS_SESSION_TOKEN": found.token}
            keys |= {"AWS_SECRET_ACCESS_KEY": found.secret_key}
        return {name: value for name, value in keys.items() if value}

    @contextlib.contextmanager
    def holding(self, objects: Mapping[str, str]) -> Iterator[None]:
        """Upload each key's file, and delete the objects again however the block ends."""
        requests, folder, begun = self._storage.requests, self._storage.folder, list[str]()

        def put(key: str) -> None:
            with open(objects[key], "rb") as file:
                self._store.call("put_object", Key=folder + key, Body=file)

        def upload(key: str) -> None:
            begun.append(key)
            requests.make(lambda: put(key))

        def delete(start: int) -> None:
            keys = [{"Key": folder + key} for key in begun[start : start + _DELETED_AT_ONCE]]
            asked = {"Objects": keys, "Quiet": True}
            reply = requests.make(lambda: self._store.call("delete_objects", Delete=asked))
            if reply.get("Errors"):
                raise PermissionError(0, "the store refuses")

        try:
            try:
                requests.map(upload, objects)
            except OSError as error:
                raise InputError(f"cannot write under {self.url}: {error.strerror}.") from None
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                requests.map(delete, range(0, len(begun), _DELETED_AT_ONCE))
            raise
        try:
            requests.map(delete, range(0, len(begun), _DELETED_AT_ONCE))
        except OSError as error:
            raise RunError(f"cannot remove {self.url}: {error.strerror}. Do it by hand.") from None
