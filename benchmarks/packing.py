"""The time that packing 2,048 photos takes, in two source trees by turns.

    python benchmarks/packing.py src OTHER/src PHOTOS [ROUNDS]

The photos are repeated to that number, as they are and as copies with 4:2:0 chroma. Each run is a
new process with default options. It is timed from the call on, as `feedrate bench` times a
conversion, and the kernels have been compiled before. Exits with 1 unless the first tree is at
least twice as fast, and writes the same shards.
"""

import io
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import xxhash
from PIL import Image

SAMPLES, LEAST_SPEED_UP = 2048, 2.0
PACK = """
import sys, time
from feedrate import pack
started, cpu = time.perf_counter(), time.process_time()
pack(sys.argv[1], sys.argv[2], progress=False)
print(time.perf_counter() - started, time.process_time() - cpu)
"""


def subsampled(file: bytes) -> bytes:
    copy = io.BytesIO()
    Image.open(io.BytesIO(file)).convert("RGB").save(copy, "JPEG", quality=90, subsampling="4:2:0")
    return copy.getvalue()


def write(files: list[bytes], folder: Path, count: int) -> Path:
    (folder / "photo").mkdir(parents=True)
    for number in range(count):
        (folder / "photo" / f"{number:06}.jpg").write_bytes(files[number % len(files)])
    return folder


def packed(tree: str, source: Path) -> tuple[float, float, str]:
    """Return the seconds, the CPU seconds and a digest of the shards."""
    with tempfile.TemporaryDirectory(dir=source.parent) as name:
        command = [sys.executable, "-c", PACK, str(source), f"{name}/pack"]
        printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": tree})
        digest = xxhash.xxh3_64()
        for shard in sorted(Path(name, "pack").glob("shard-*.bin")):
            digest.update(shard.read_bytes())
    seconds, cpu = map(float, printed.split())
    return seconds, cpu, digest.hexdigest()


def main(trees: list[str], photos: Path, scratch: Path, rounds: int) -> int:
    paths = sorted(path for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    files, missed = [path.read_bytes() for path in paths[:SAMPLES]], False
    warm_up = write(files, scratch / "warm-up", 1)
    for tree in trees:
        packed(tree, warm_up)
    for number, (name, each) in enumerate(
        {"photos": files, "4:2:0": [*map(subsampled, files)]}.items()
    ):
        source = write(each, scratch / f"set-{number}", SAMPLES)
        runs = [[packed(tree, source) for tree in trees] for _ in range(rounds)]
        for place, what in enumerate(("s", "s of CPU")):
            ours, other = (statistics.median(run[t][place] for run in runs) for t in (0, 1))
            ratio = statistics.median(run[1][place] / run[0][place] for run in runs)
            print(f"{name}: {ours:.3g} {what} against {other:.3g}, {ratio:.2f}x as fast")
            missed |= what == "s" and ratio < LEAST_SPEED_UP
        is_same = len({digest for run in runs for *_, digest in run}) == 1
        print(f"{name}: the shards {'are the same' if is_same else 'differ'}")
        missed |= not is_same
    return int(missed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FEEDRATE_CACHE_DIR"] = f"{folder}/cache"
        count = int(sys.argv[4]) if sys.argv[4:] else 3
        sys.exit(main(sys.argv[1:3], Path(sys.argv[3]), Path(folder), count))
