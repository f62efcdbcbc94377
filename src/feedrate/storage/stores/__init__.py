"""One module for each kind of object store. A store makes one request a call, and never retries."""

from collections.abc import Mapping
from typing import Any

from feedrate.errors import InputError
from feedrate.storage.stores.base import Store
from feedrate.system.extras import import_extra

_MODULES = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "az"),
    **dict.fromkeys(("https", "http"), "web"),
    "hf": "hf",
}


def open_store(url: str, options: Mapping[str, Any], timeout: float) -> tuple[Store, str]:
    """Connect to the store that a URL names. Return it, and the URL's path in it."""
    scheme, _, rest = url.strip().partition("://")
    if (name := _MODULES.get(scheme.lower())) is None:
        raise InputError(
            f"cannot read {scheme}:// addresses. Give a path, or s3://, gs://, az://, hf:// or "
            "https://."
        )
    if not rest.partition("/")[0]:
        raise InputError(f"the address names no bucket or host after {scheme}://.")
    module = import_extra(f"{__name__}.{name}", name, f"{scheme}://")
    opened: tuple[Store, str] = module.connect(scheme.lower(), rest, options, timeout)
    return opened
