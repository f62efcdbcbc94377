"""Writes a dataset in each layout. Sample `i` is `{i}.png`, whose pixels have the level `i`."""

import csv
import io
import json
import tarfile
from xml.sax.saxutils import escape

import yaml
from PIL import Image

from pictures import saved

WIDTH, HEIGHT = 64, 32


def image(level):
    return saved(Image.new("RGB", (WIDTH, HEIGHT), (level,) * 3), "PNG")


def write(root, files):
    """Text or bytes by name. It gives the path of the first."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root / next(iter(files))


def tar(members):
    """A member is text, bytes, None for a folder, or a list with the target of a link."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if content is None:
                info.type, content = tarfile.DIRTYPE, b""
            elif isinstance(content, list):
                info.type, info.linkname, content = tarfile.SYMTYPE, content[0], b""
            content = content.encode() if isinstance(content, str) else content
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def table(rows, separator=","):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=separator)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def images(count, folder=""):
    return {f"{folder}{i}.png": image(i) for i in range(count)}


# Each of these takes a list of (name, corners) for each image, and all names.


def write_coco(root, objects, names):
    annotations = [
        {"image_id": i, "category_id": 5 * names.index(name), "bbox": [x, y, right - x, low - y]}
        for i, boxes in enumerate(objects)
        for name, (x, y, right, low) in boxes
    ]
    size = {"width": WIDTH, "height": HEIGHT}
    document = {
        "images": [{"id": i, "file_name": f"{i}.png", **size} for i in range(len(objects))],
        "annotations": annotations,
        "categories": [{"id": 5 * n, "name": name} for n, name in enumerate(names)],
    }
    return write(root, {"boxes.json": json.dumps(document)} | images(len(objects), "images/"))


def write_yolo(root, objects, names):
    def line(name, box):
        x, y, right, low = (
            edge / side for edge, side in zip(box, (WIDTH, HEIGHT) * 2, strict=True)
        )
        return f"{names.index(name)} {(x + right) / 2} {(y + low) / 2} {right - x} {low - y}\n"

    settings = yaml.safe_dump({"train": "images/train", "names": dict(enumerate(names))})
    labels = {
        f"labels/train/{i}.txt": "".join(line(*each) for each in boxes)
        for i, boxes in enumerate(objects)
    }
    write(root, {"data.yaml": settings} | labels | images(len(objects), "images/train/"))
    return root


def voc_document(boxes):
    edges = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(
        f"<object><name>{escape(name)}</name><bndbox>{edges.format(*box)}</bndbox></object>"
        for name, box in boxes
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation>{size}{objects}</annotation>"


def write_voc(root, objects, names):
    documents = {f"Annotations/{i}.xml": voc_document(boxes) for i, boxes in enumerate(objects)}
    write(root, documents | images(len(objects), "JPEGImages/"))
    return root


def write_box_table(root, objects, names):
    titles = ("filename", "class", "xmin", "ymin", "xmax", "ymax")
    rows = [
        dict(zip(titles, (f"{i}.png", name, *box), strict=True))
        for i, boxes in enumerate(objects)
        for name, box in boxes or [("", [""] * 4)]
    ]
    return write(root, {"boxes.csv": table(rows)} | images(len(objects)))
