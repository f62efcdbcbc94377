"""A child's side of a remote run: its link, its AWS variables, and the traffic of each epoch."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from feedrate.bench.runner.protocol import DataRole, RemoteSpec
from feedrate.bench.runner.s3.link import RunningLink, open_link
from feedrate.bench.workloads.remote import RemoteLocation
from feedrate.measure.loop import repeatable
from feedrate.measure.timing import Timing, Transfer

_ANY_LOGIN = {
    **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "feedrate"),
    **dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), "us-east-1"),
    **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
}


@dataclass(frozen=True)
class RemoteSession:
    url: str
    endpoint: str
    link: RunningLink | None
    """None for an https:// endpoint, which the proxy cannot stand before."""
    counts: list[Transfer] = field(default_factory=list)

    def location(self, role: DataRole) -> RemoteLocation:
        return RemoteLocation(f"{self.url}/{role}", self.endpoint)

    def counted(self, build: Callable[[], Iterable[Any]]) -> Iterable[Any]:
        """Build a loader, and read the link's counts after its set-up and after each epoch."""
        self._count()
        loader = repeatable(build)
        self._count()
        return _AfterEachEpoch(loader, self._count)

    def with_transfers(self, timing: Timing) -> Timing:
        """Add the counts to a timing, and take out the CPU time of the link, which is our child."""
        transfers = tuple(after.since(before) for before, after in pairwise(self.counts))
        spent = sum(each.server_cpu_seconds for each in transfers)
        each = max(timing.cpu_seconds_per_sample - spent / sum(timing.batch_sizes), 0)
        cpu = max(timing.cpu_seconds - spent, 0)
        return replace(timing, transfers=transfers, cpu_seconds=cpu, cpu_seconds_per_sample=each)

    def _count(self) -> None:
        if self.link:
            self.counts.append(self.link.counts())


@dataclass(frozen=True)
class _AfterEachEpoch:
    loader: Iterable[Any]
    callback: Callable[[], None]

    def __iter__(self) -> Iterator[Any]:
        yield from self.loader
        self.callback()


@contextlib.contextmanager
def open_remote(spec: RemoteSpec) -> Iterator[RemoteSession]:
    """Start the link, and point this process's AWS variables at it. They are not restored."""
    with contextlib.ExitStack() as stack:
        if spec.objects:
            for name in [name for name in os.environ if name.startswith("AWS_")]:
                del os.environ[name]
            os.environ.update(_ANY_LOGIN, AWS_EC2_METADATA_DISABLED="true")
        for name in ("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_ENDPOINT_URL_S3"):
            os.environ.pop(name, None)
        link = None
        if spec.objects or spec.endpoint.startswith("http://"):
            files = json.loads(Path(spec.objects).read_text("ascii")) if spec.objects else None
            link = stack.enter_context(open_link(spec.link, files or spec.endpoint))
            os.environ.update(no_proxy="127.0.0.1", NO_PROXY="127.0.0.1")
        endpoint = os.environ["AWS_ENDPOINT_URL"] = link.endpoint if link else spec.endpoint
        yield RemoteSession(spec.url, endpoint, link)
