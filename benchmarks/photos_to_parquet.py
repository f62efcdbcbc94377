"""Writes class folders of photos as Parquet, with Hugging Face Datasets and its default options.

python benchmarks/photos_to_parquet.py PHOTOS OUT [--samples N]
"""

import argparse
from itertools import cycle, islice
from pathlib import Path

from datasets import ClassLabel, Dataset, Features, Image


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--samples", type=int, default=2048, help="photos repeat to make these")
    arguments = parser.parse_args()
    paths = list(islice(cycle(sorted(arguments.photos.glob("*/*"))), arguments.samples))
    labels = [path.parent.name for path in paths]
    images = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    features = Features({"image": Image(), "label": ClassLabel(names=sorted(set(labels)))})
    Dataset.from_dict({"image": images, "label": labels}, features).to_parquet(arguments.out)


if __name__ == "__main__":
    main()
