"""timm's own training script, as it is and with the three lines of docs/guides/transforms.md.

    python benchmarks/timm_script.py PHOTOS path/to/timm/train.py

Each trains on the CPU with DeiT's augmentations and two workers, and they take turns. The model is
a one-layer ViT, so that loading is the bottleneck, as it would be behind a GPU. The second epoch is
timed. Exits with 1 unless the changed script is faster, and reaches exactly the same loss.
"""

import csv
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import feedrate

ROUNDS, COPIES = 3, 5
BEFORE = "        if scheduled_batch_mode:\n            scheduled_sampler = "
LINES = """\
        import feedrate
        dataset_train.input_img_mode = None
        dataset_train.transform = feedrate.fuse(dataset_train.transform)
"""
OPTIONS = [
    *("--model", "test_vit", "--model-kwargs", "depth=1", "patch_size=56", "img_size=224"),
    *("--img-size", "224", "--device", "cpu", "--batch-size", "50", "--workers", "2"),
    *("--epochs", "2", "--warmup-epochs", "0", "--val-split", "", "--log-interval", "1"),
    *("--aa", "rand-m9-mstd0.5-inc1", "--train-interpolation", "bicubic", "--reprob", "0.25"),
]


def train(script: Path, data: Path) -> tuple[float, str]:
    """Return the second epoch's samples a second, and its loss."""
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, script, "--data-dir", data, "--output", output, *OPTIONS]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        (summary,) = Path(output).glob("*/summary.csv")
        *_, last = csv.DictReader(summary.read_text().splitlines())
    means = re.findall(r"Time: .*?\([\d.]+s, +([\d.]+)/s\)", done.stdout + done.stderr)
    return float(means[-1]), last["train_loss"]


def main(photos: Path, original: Path, scratch: Path) -> int:
    for number, (path, label) in enumerate(list(feedrate.ImageDataset(photos).samples) * COPIES):
        (folder := scratch / "data" / str(label)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").symlink_to(Path(path).resolve())
    text = original.read_text()
    if text.count(BEFORE) != 1:
        sys.exit(f"{original} has changed: the line after its create_loader was not found.")
    scripts = {"as it is": scratch / "train.py", "with fuse": scratch / "train_fused.py"}
    scripts["as it is"].write_text(text)
    scripts["with fuse"].write_text(text.replace(BEFORE, LINES + BEFORE))
    speeds: dict[str, list[float]] = {name: [] for name in scripts}
    losses = set()
    for number in range(ROUNDS):
        for name in list(scripts)[:: -1 if number % 2 else 1]:
            speed, loss = train(scripts[name], scratch / "data")
            print(f"{name}: {speed:.0f} samples/s, loss {loss}", flush=True)
            speeds[name].append(speed)
            losses.add(loss)
    gain = statistics.median(b / a for a, b in zip(*speeds.values(), strict=True))
    print(f"{gain:.2f}x as fast, with {'the same loss' if len(losses) == 1 else 'another loss'}.")
    return int(gain <= 1 or len(losses) > 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), Path(name)))
