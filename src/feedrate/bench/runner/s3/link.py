"""Runs the proxy in a process of its own, in front of our S3 server or of another.

The protocol is a line of JSON at a time. The process is told its settings, and answers with its
port. To each further line it answers with its counts so far. It ends when its input closes.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from feedrate.bench.result import Link
from feedrate.bench.runner.s3.proxy import EmulatedNetwork
from feedrate.bench.runner.s3.server import ReadOnlyS3
from feedrate.errors import RunError
from feedrate.measure.timing import Transfer

_LOOPBACK, _BACKLOG = "127.0.0.1", 4096


@dataclass(frozen=True)
class RunningLink:
    endpoint: str
    process: "subprocess.Popen[str]"

    def counts(self) -> Transfer:
        return Transfer(*_ask(self.process, None))


@contextlib.contextmanager
def open_link(link: Link, behind: Mapping[str, str] | str) -> Iterator[RunningLink]:
    """Start a link. `behind` maps each key to its file, or is another server's http:// endpoint."""
    command = [sys.executable, "-P", "-m", __name__]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            port = _ask(process, [link.latency_seconds, link.bytes_per_second, behind])
            yield RunningLink(f"http://{_LOOPBACK}:{port}", process)
        finally:
            process.kill()  # A fork of ours may still hold its input open.


def _ask(process: "subprocess.Popen[str]", question: object) -> Any:
    assert process.stdin
    assert process.stdout
    print(json.dumps(question), file=process.stdin, flush=True)
    if not (answer := process.stdout.readline()):
        raise RunError("the emulated network has ended.")
    return json.loads(answer)


async def _serve() -> None:
    latency, bandwidth, behind = json.loads(sys.stdin.readline())
    loop = asyncio.get_running_loop()
    if isinstance(behind, str):
        server_address = urlsplit(behind).hostname or _LOOPBACK, urlsplit(behind).port or 80
    else:
        server = await asyncio.start_server(
            ReadOnlyS3(behind).serve, _LOOPBACK, 0, backlog=_BACKLOG
        )
        server_address = server.sockets[0].getsockname()
    network = EmulatedNetwork(*server_address, latency, bandwidth)
    proxy = await loop.create_server(network.accept, _LOOPBACK, 0, backlog=_BACKLOG)
    print(proxy.sockets[0].getsockname()[1], flush=True)
    while await asyncio.to_thread(sys.stdin.readline):
        print(json.dumps([network.reply_bytes, network.requests, time.process_time()]), flush=True)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(_serve())
