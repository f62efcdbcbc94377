"""Images and their targets as Arrow rows, with the features that Hugging Face Datasets writes."""

import base64
import json
from collections.abc import Sequence
from typing import Any


def image_rows(
    files: Sequence[bytes], targets: Sequence[Any], task: str, classes: Sequence[str]
) -> Any:
    """Return the columns `image` and `label`. A label is a class, a list of boxes, or a mask."""
    import pyarrow as pa

    features: dict[str, object] = {"image": {"_type": "Image"}}
    if task == "segmentation":
        labels = _files([base64.b64decode(mask) for mask in targets])
        features["label"] = features["image"]
    elif task == "detection":
        labels = pa.array(targets, pa.list_(pa.list_(pa.float32())))
    else:
        labels = pa.array(targets, pa.int64())
        features["label"] = {"_type": "ClassLabel", "names": list(classes or ["0"])}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pa.table({"image": _files(files), "label": labels}, metadata=metadata)


def file_and_target(row: dict[str, Any]) -> tuple[bytes, Any]:
    """Undo `image_rows` for one row."""
    label = row["label"]
    is_mask = isinstance(label, dict)
    return row["image"]["bytes"], base64.b64encode(label["bytes"]).decode() if is_mask else label


def _files(files: Sequence[bytes]) -> Any:
    import pyarrow as pa

    fields = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    return pa.array([{"bytes": file} for file in files], fields)
