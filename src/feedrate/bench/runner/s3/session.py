"""A contender's own side of a remote run: its link, its environment, and what each epoch moved."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from feedrate.bench.runner.protocol import RemoteSpec
from feedrate.bench.runner.s3.link import RunningLink, open_link
from feedrate.bench.workloads.images.workload import RemoteLocation, Workload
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
    counts: list[Transfer] = field(default_factory=list)

    def workload(self, data: Workload, name: str) -> Workload:
        return replace(data, remote=RemoteLocation(f"{self.url}/{name}", self.endpoint))

    def counted(self, build: Callable[[], Iterable[Any]]) -> Iterable[Any]:
        """The loader, with the link's counts read after its set-up and after each epoch."""
        self._count()
        loader = repeatable(build)
        self._count()
        return _Epochs(loader, self._count)

    def completed(self, timing: Timing) -> Timing:
        """The link runs in our process tree, but its time is not the loader's."""
        transfers = tuple(after.since(before) for before, after in pairwise(self.counts))
        spent = sum(each.server_cpu_seconds for each in transfers)
        each = max(timing.cpu_seconds_per_sample - spent / sum(timing.batch_sizes), 0)
        cpu = max(timing.cpu_seconds - spent, 0)
        return replace(timing, transfers=transfers, cpu_seconds=cpu, cpu_seconds_per_sample=each)

    def _count(self) -> None:
        if self.link:
            self.counts.append(self.link.counts())


@dataclass(frozen=True)
class _Epochs:
    loader: Iterable[Any]
    at_end: Callable[[], None]

    def __iter__(self) -> Iterator[Any]:
        yield from self.loader
        self.at_end()


@contextlib.contextmanager
def visiting(place: RemoteSpec) -> Iterator[RemoteSession]:
    """It changes this process's environment for good."""
    with contextlib.ExitStack() as stack:
        if place.objects:
            for name in [name for name in os.environ if name.startswith("AWS_")]:
                del os.environ[name]
            os.environ.update(_ANY_LOGIN, AWS_EC2_METADATA_DISABLED="true")
        for name in ("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_ENDPOINT_URL_S3"):
            os.environ.pop(name, None)
        link = None
        if place.objects or place.endpoint.startswith("http://"):
            files = json.loads(Path(place.objects).read_text("ascii")) if place.objects else None
            link = stack.enter_context(open_link(place.link, files or place.endpoint))
            os.environ.update(no_proxy="127.0.0.1", NO_PROXY="127.0.0.1")
        endpoint = os.environ["AWS_ENDPOINT_URL"] = link.endpoint if link else place.endpoint
        yield RemoteSession(place.url, endpoint, link)
