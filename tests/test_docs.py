"""Runs the examples of the README, the quick start and the guides.

A page's `sh` blocks run as one script, and so do its `python` blocks. A block with a `title` is a
file. Commands run as they are written, but with shorter budgets, on fewer and smaller photos.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import pytest

import feedrate
from layouts import image, json_lines, table, tar, write
from recordings import recording
from support import linux_only, write_classes, write_coco, write_image
from tables import media_table, write_parquet
from videos import video

pytestmark = [pytest.mark.docs, linux_only]
ROOT = Path(__file__).parents[1]
QUICK_START = ROOT / "docs/quick-start.md"
PAGES = [ROOT / "README.md", QUICK_START, *sorted(ROOT.glob("docs/guides/*.md"))]
BLOCK = re.compile(r'^```(python|sh)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
SHORT_COMMANDS = f"""
feedrate() {{
    local run="{shlex.quote(sys.executable)} -m feedrate"
    case $1 in
        bench) shift
            case "$*" in *.py:loader*|*.py:make_loader*|*" -- "*)
                case "$*" in *--loaders*) ;; *) set -- --loaders feedrate "$@" ;; esac
                $run bench --run-time 0.2 --runs 1 "$@"; return ;;
            esac
            case "$*" in *--loaders*) ;; *) set -- --loaders torch "$@" ;; esac
            $run bench "$@" --run-time 0.2 --batch-size 16 --batch-sizes none \\
                --samples 160 --runs 1 ;;
        tune) shift
            case "$*" in *" -- "*) set -- --budget 10s "$@" ;; *) set -- "$@" --budget 10s ;; esac
            $run tune "$@" ;;
        *) $run "$@" ;;
    esac
}}
make() {{ command make --dry-run --directory {shlex.quote(str(ROOT))} "$@"; }}
"""


def write_files(page, folder):
    for _, title, text in BLOCK.findall(page.read_text()):
        if title:
            write(folder, {title: text.replace("range(2000)", "range(256)")})


def write_sources(folder):
    """What the guides take their reader to have."""
    write_classes(folder / "photos", ("daisy", "iris", "rose", "tulip"), each=48, size=(160, 120))
    write_coco(folder / "coco")
    rows = [{"id": f"{i}.jpg", "species": "ab"[i % 2], "age": i} for i in range(4)]
    for split in ("train", "val"):
        write(folder / "birds", {f"{split}.csv": table(rows)})
        write(folder / "birds" / split, {f"{i}.jpg": image(i) for i in range(4)})
    for shard in range(2):
        members = {f"{shard}.jpg": image(shard), f"{shard}.txt": "A bird."}
        write(folder / "captioned", {f"{shard:05}.tar": tar(members)})
    files = [path.read_bytes() for path in sorted(folder.glob("photos/*/*"))[::4]]
    for split in ("train", "test"):
        flowers = media_table(files, classes=("daisy", "iris", "rose", "tulip"))
        write_parquet(folder / f"flowers/data/{split}-00000-of-00001.parquet", flowers)
    write_parquet(folder / "reviews.parquet", {"text": ["Fine.", "Poor."], "stars": [4, 1]})
    write_image(folder / "pets/images/0.jpg")
    write_image(folder / "pets/masks/0.png")
    said = [{"audio_filepath": "a.flac", "offset": i, "duration": 1, "text": "Hi."} for i in (0, 1)]
    write(folder / "talks", {"a.flac": recording(2), "train.json": json_lines(said)})
    write(folder / "actions", dict.fromkeys(["run/0.mp4", "swim/0.mp4"], video(30, size=(16, 16))))
    (folder / "digits/seven").mkdir(parents=True)
    with wave.open(str(folder / "digits/seven/0.wav"), "wb") as clip:
        clip.setparams((1, 2, 8000, 0, "NONE", ""))
        clip.writeframes(bytes(800))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, request, monkeypatch):
    text = page.read_text()
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    if 'title="src/feedrate/' in text:  # It adds a file to the package.
        shutil.copytree(Path(feedrate.__file__).parent, tmp_path / "src/feedrate")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "src"))
    write_files(QUICK_START, tmp_path)
    write_files(page, tmp_path)
    if page != QUICK_START:
        write_sources(tmp_path)
    if "s3://bucket/photos.pack" in text:
        pack = feedrate.pack(tmp_path / "photos", tmp_path / "uploaded", progress=False)
        url = request.getfixturevalue("bucket").upload(Path(pack))
        text = text.replace("s3://bucket/photos.pack", url)
    shell, python = (
        "\n".join(code for kind, title, code in BLOCK.findall(text) if kind == wanted and not title)
        for wanted in ("sh", "python")
    )
    assert shell or python
    for command in (["bash", "-ec", SHORT_COMMANDS + shell], [sys.executable, "-c", python]):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
