"""Writes Parquet and Arrow files, also as Hugging Face's `datasets` does."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from layouts import image

FILE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
UNCOMPRESSED = {"compression": "none", "use_dictionary": False}
SMALL_PAGES = {"data_page_size": 1000, "write_batch_size": 4}


def with_features(table, **features):
    return table.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )


def media_table(files, labels=None, classes=("owl", "fox"), medium="Image"):
    """A column of files called after their medium, and one of class numbers."""
    cells = [file and {"bytes": file, "path": f"{i}.png"} for i, file in enumerate(files)]
    labels = [i % len(classes) for i in range(len(files))] if labels is None else labels
    name = medium.lower()
    features = {name: {"_type": medium}, "label": {"_type": "ClassLabel", "names": list(classes)}}
    return with_features(pa.table({name: pa.array(cells, FILE), "label": labels}), **features)


def image_table(count, start=0):
    return media_table([image(level) for level in range(start, start + count)])


def write_parquet(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table if isinstance(table, pa.Table) else pa.table(table), path, **options)
    return path


def write_arrow(path, table, *, stream=False, rows=None, compression=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    new = pa.ipc.new_stream if stream else pa.ipc.new_file
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as file:
        file.write_table(table, rows)
    return path
