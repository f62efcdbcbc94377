"""The folder in an object store from which a remote run reads its samples."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from feedrate.storage.remote import RemoteStorage


@dataclass(frozen=True)
class RemoteLocation:
    """Where a remote run reads from. The usual AWS_ variables also hold this, and a login."""

    url: str
    """The s3:// folder with what `convert` wrote. If it wrote nothing, it has the samples."""
    endpoint: str

    def storage(self) -> RemoteStorage:
        """Return that folder, listed as opening its URL would."""
        storage = RemoteStorage(f"{self.url}/", {})
        storage.entries()
        storage.inventory.freeze()
        return storage

    def signed(self, names: Iterable[str]) -> list[str]:
        """Return presigned URLs of objects in that folder, for a library that speaks only HTTP."""
        from botocore.config import Config
        from botocore.session import Session

        bucket, _, prefix = self.url.removeprefix("s3://").partition("/")
        config = Config(signature_version="s3v4")
        client = Session().create_client("s3", endpoint_url=self.endpoint, config=config)
        sign = partial(client.generate_presigned_url, "get_object", ExpiresIn=24 * 3600)
        return [sign({"Bucket": bucket, "Key": f"{prefix}/{name}"}) for name in names]
