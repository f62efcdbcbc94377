"""The time and the CPU that an epoch of S3 requests takes, for several checkouts in turns.

    python benchmarks/requests_cost.py src ../old/src

Nothing is decoded, so the cost of a request is all there is to see. The server is on loopback.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OBJECTS = 1000
CASES = {
    "3 kB, no workers": (3000, 0.0, 0),
    "110 kB, 2 workers": (110_000, 0.0, 2),
    "110 kB, 2 workers, 30 ms": (110_000, 0.03, 2),
}
"""The size of an object, the latency and the number of workers."""
LOGIN = {
    **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "feedrate"),
    **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
    "AWS_EC2_METADATA_DISABLED": "true",
    "no_proxy": "127.0.0.1",
}


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def serve_epochs(endpoint: str, workers: int) -> None:
    """Answer each line of the input with one epoch's seconds and CPU seconds."""
    import multiprocessing

    import feedrate

    files = feedrate.FileDataset("s3://b/d", len, storage_options={"endpoint_url": endpoint})
    for _ in sys.stdin:
        started, spent = time.perf_counter(), cpu_seconds()
        loader = feedrate.DataLoader(files, 64, shuffle=True, num_workers=workers)
        assert sum(len(sizes) for sizes, _ in loader) == OBJECTS
        seconds = time.perf_counter() - started
        del loader
        while multiprocessing.active_children():  # A child's time counts once it has been reaped.
            time.sleep(0.01)
        print(json.dumps([seconds, cpu_seconds() - spent]), flush=True)


def compare(sources: list[str], size: int, latency: float, workers: int, rounds: int) -> None:
    from feedrate.bench.result import Link
    from feedrate.bench.runner.s3.link import open_link

    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "object")).write_bytes(os.urandom(size))
        with open_link(Link(latency), {f"d/{i}": str(file) for i in range(OBJECTS)}) as link:
            command = [sys.executable, __file__, "--serve", link.endpoint, str(workers)]
            children = {
                source: subprocess.Popen(
                    command,
                    env=os.environ | LOGIN | {"PYTHONPATH": source, "FEEDRATE_CACHE_DIR": folder},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
                for source in sources
            }
            epochs = {source: [] for source in sources}
            for turn in range(rounds + 1):
                for source in sources[:: 1 if turn % 2 else -1]:
                    print(file=children[source].stdin, flush=True)
                    epochs[source].append(json.loads(children[source].stdout.readline()))
            for child in children.values():
                child.communicate()
    for source, (_, *warm) in epochs.items():
        seconds, cpu = zip(*warm, strict=True)
        print(
            f"  {source}: {statistics.median(seconds):.2f} s an epoch "
            f"({min(seconds):.2f} to {max(seconds):.2f}), "
            f"{statistics.median(cpu) / OBJECTS * 1e6:.0f} µs of CPU a request"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", default=["src"], help="the src folder of a checkout")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve_epochs(arguments.serve[0], int(arguments.serve[1]))
    else:
        for name, case in CASES.items():
            print(name, flush=True)
            compare(arguments.sources, *case, arguments.rounds)
