"""What is particular to YOLO, VOC, tables of boxes, Hugging Face's folders and masks."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import feedrate
from feedrate.errors import InputError
from feedrate.media.image.pillow import exif_with
from layouts import HEIGHT, WIDTH, image, json_lines, tar, voc_document, write
from pictures import saved

LINE, BOX = "1 .25 .5 .25 .5", [8, 8, 24, 24]


def boxes(source, **options):
    """Each image's level, and the name and corners of each of its boxes."""
    dataset = feedrate.ImageDataset(source, **options)
    return {
        x.getpixel((0, 0))[0]: [
            (dataset.classes[label], box)
            for label, box in zip(y["labels"], y["boxes"].round().tolist(), strict=True)
        ]
        for x, y in dataset
    }


@pytest.mark.parametrize(
    "files",
    [
        {"data.yaml": "path: /old/set\ntrain: images/train\nval: images/val\nnames: [yes, no]"},
        {"set.yml": "train: [images/train]\nnc: 2\nnames:\n  1: no\n  0: yes"},
        {"data.yaml": "train: a.txt\nnames: [yes, no]", "a.txt": "./images/train/0.png\n"},
        {"data.yaml": "names: [yes, no]"},
        {"classes.txt": "yes\nno\n"},
    ],
)
def test_yolo_with_splits_below_images(tmp_path, files):
    data = {
        "images/train/0.png": image(0),
        "labels/train/0.txt": LINE,
        "images/val/1.png": image(1),
    }
    write(tmp_path, files | data)
    assert boxes(tmp_path) == {0: [("no", BOX)]}


def test_yolo_as_roboflow_exports_it(tmp_path, caplog):
    settings = "train: ../train/images\nval: ../valid/images\nnames: ['a', 'b']"
    files = {"data.yaml": settings, "train/images/0.png": image(0), "train/labels/0.txt": LINE}
    files |= {"valid/images/1.png": image(1), "valid/images/2.png": image(2)}
    source = write(tmp_path, files | {"valid/labels/1.txt": "0 .125 .25 .375 .25 .25 .75\r\n\r\n"})
    assert boxes(source, split="valid") == {1: [("a", BOX)], 2: []}
    assert "1 image without a label file" in caplog.text
    assert feedrate.ImageDataset(source).category_ids == [-1, 0, 1]


def test_yolo_boxes_are_those_of_the_upright_image(tmp_path):
    turned = saved(Image.new("RGB", (HEIGHT, WIDTH)), exif=exif_with(6))
    write(tmp_path, {"0.jpg": turned, "0.txt": LINE, "classes.txt": "a\nb"})
    dataset = feedrate.ImageDataset(tmp_path)
    assert (dataset[0][0].size, dataset[0][1]["boxes"].tolist()) == ((WIDTH, HEIGHT), [BOX])
    assert dataset.samples[0][1]["boxes"].tolist() == [BOX]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labels/0.txt": "\n2 .5 .5 .1 .1"}, "0.txt, line 2: there is no class 2"),
        ({"labels/0.txt": "0 32 16 8 8"}, "shares of the image's sides"),
        ({"labels/0.txt": "0 .5 .5 .1 .1 0.93"}, "expected a class and four numbers"),
        ({"labels/0.txt": "0 0,5 0,5 0,1 0,1"}, "expected a class and four numbers"),
        ({"data.yaml": "names: [a, b]\nnc: 3"}, "2 names, but `nc` is 3"),
        ({"data.yaml": "names: {1: a, 2: b}"}, "number the names from 0"),
        ({"data.yaml": "names: [a, b"}, "bad YAML"),
        ({"data.yaml": "names: [a]\ntrain: gone"}, "names gone, but there is no"),
    ],
)
def test_yolos_mistakes_are_named(tmp_path, files, message):
    write(tmp_path, {"data.yaml": "names: [a, b]", "images/0.png": "", "labels/0.txt": ""} | files)
    with pytest.raises(InputError, match=message):
        feedrate.ImageDataset(tmp_path)


def test_voc_has_splits_parts_difficult_objects_and_masks(tmp_path):
    part = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part><difficult>1</difficult>"
    files = {f"JPEGImages/{i}.png": image(i) for i in range(3)}
    for i in range(3):
        files[f"Annotations/{i}.xml"] = voc_document([("person", BOX)]).replace(
            "<bndbox>", part + "<bndbox>"
        )
    lists = {
        "Main/train": "0\n",
        "Main/val": "1\n2\n",
        "Main/cat_train": "0 -1",
        "Segmentation/train": "2",
    }
    files |= {f"ImageSets/{name}.txt": text for name, text in lists.items()}
    write(tmp_path, files | {"SegmentationClass/2.png": mask(15)})
    assert boxes(tmp_path) == {0: [("person", BOX)]}
    assert list(boxes(tmp_path, split="val")) == [1, 2]
    assert feedrate.ImageDataset(tmp_path)[0][1]["difficult"].tolist() == [1]
    assert pairs(tmp_path, masks="SegmentationClass") == {2: 15}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("</annotation>", ""), "0.xml is bad XML"),
        (("<xmin>8", "<xmin>8,5"), "object 1: bndbox/xmin must be a number, not '8,5'"),
        (("<name>cat</name>", ""), "object 1 has no <name>"),
        (("<width>64", "<width>128"), "drawn at 128 x 32"),
    ],
)
def test_vocs_mistakes_are_named(tmp_path, change, message):
    write(tmp_path, {"0.png": image(0), "0.xml": voc_document([("cat", BOX)]).replace(*change)})
    with pytest.raises(InputError, match=message):
        boxes(tmp_path)


@pytest.mark.parametrize(
    ("titles", "cells", "options"),
    [
        ("width,height,XMin,XMax,YMin,YMax", "64,32,.125,.375,.25,.75", {}),
        ("width,bbox_x,bbox_y,bbox_width,bbox_height", "64,8,8,16,16", {"boxes": "xywh"}),
        ("x_center,y_center,w,h", "16,16,16,16", {}),
        ("bbox", '"[8, 8, 24, 24]"', {"boxes": "xyxy"}),
    ],
)
def test_a_table_with_a_row_for_each_box(tmp_path, titles, cells, options):
    rows = [f"{i}.png,{name},{cells}" for i, name in ((1, "cat"), (0, "dog"), (1, "dog"))]
    files = {
        "m.csv": "\n".join([f"image,class,{titles}", *rows]),
        "0.png": image(0),
        "1.png": image(1),
    }
    source = write(tmp_path, files)
    assert boxes(source, **options) == {1: [("cat", BOX), ("dog", BOX)], 0: [("dog", BOX)]}
    assert feedrate.ImageDataset(source, boxes=False).targets == [0, 1, 1]
    if options:
        with pytest.raises(InputError, match="Say what the four numbers are with boxes="):
            boxes(source)


def test_the_number_of_a_box_stands_unless_it_is_the_backgrounds(tmp_path):
    text = "path,label,x1,y1,x2,y2\n0.png,{},8,8,24,24"
    source = write(tmp_path, {"m.csv": text.format(2), "0.png": image(0)})
    assert feedrate.ImageDataset(source).targets == [[2]]
    source.write_text(text.format(0))
    with pytest.raises(InputError, match=r"as the background. Pass classes=range\(1\)"):
        feedrate.ImageDataset(source)
    assert feedrate.ImageDataset(source, classes=range(1)).targets == [[1]]
    train = feedrate.ImageDataset(source, classes=["cat", "dog"])
    packed = feedrate.pack(source, tmp_path / "pack", classes=["cat", "dog"], progress=False)
    for same in (
        feedrate.ImageDataset(source, classes=train.classes),
        feedrate.ImageDataset(packed),
    ):
        assert (same.classes, same.targets) == (train.classes, [[1]])


def test_shares_may_reach_past_the_edge_but_not_mix_with_pixels(tmp_path):
    text = "path,label,cx,cy,w,h\n0.png,a,.25,.5,.25,.5\n0.png,a,.5,.5,1.002,.5\n"
    source = write(tmp_path, {"m.csv": text, "0.png": image(0)})
    assert boxes(source)[0][0] == ("a", BOX)
    source.write_text(text + "0.png,a,16,16,8,8")
    with pytest.raises(InputError, match="line 4: this box is in pixels"):
        boxes(source)


def test_a_pack_of_some_images_keeps_their_ids(tmp_path):
    rows = "path,label,x1,y1,x2,y2\n0.png,a,8,8,24,24\n1.png,b,8,8,24,24"
    source = write(tmp_path, {"m.csv": rows, "0.png": image(0), "1.png": image(1)})
    packed = feedrate.pack(source, tmp_path / "pack", where={"label": "b"}, progress=False)
    target = feedrate.ImageDataset(packed)[0][1]
    assert (target["image_id"], target["labels"].tolist()) == (1, [2])


def test_voc_may_have_splits_below_its_folders(tmp_path):
    for i, split in enumerate(("train", "val")):
        document = voc_document([("cat", BOX)])
        write(tmp_path, {f"images/{split}/{i}.png": image(i), f"labels/{split}/{i}.xml": document})
    assert boxes(tmp_path, split="val") == {1: [("cat", BOX)]}


def test_metadata_in_several_folders_keeps_its_spellings(tmp_path):
    for folder, label in (("a", "1.1"), ("b", "1.10")):
        write(tmp_path / folder, {"metadata.csv": f"file_name,label\n0.png,{label}", "0.png": ""})
    assert feedrate.ImageDataset(tmp_path).targets == [0, 1]


def test_images_and_masks_of_one_name_need_telling_apart(tmp_path):
    write(tmp_path, {"1.bmp": image(1), "1.png": mask(10)})
    with pytest.raises(InputError, match="each be the other's mask"):
        pairs(tmp_path, masks=tmp_path)
    assert pairs(tmp_path, masks=tmp_path, is_valid_file=lambda p: p.endswith("bmp")) == {1: 10}


@pytest.mark.parametrize(
    "metadata",
    [
        {"train/metadata.csv": "file_name,text\na/0.png,zero\nb/1.png,one"},
        {"metadata.csv": "file_name,text\ntrain/a/0.png,zero\ntest/2.png,two\ntrain/b/1.png,one"},
        {
            "train/a/metadata.jsonl": json_lines([{"file_name": "0.png", "text": "zero"}]),
            "train/b/metadata.jsonl": json_lines([{"file_name": "1.png", "text": "one"}]),
        },
    ],
)
def test_a_hugging_face_folder_is_read_by_its_metadata(tmp_path, metadata, caplog):
    names = ("train/a/0.png", "train/b/1.png", "train/b/more.png", "test/2.png")
    write(tmp_path, metadata | dict.fromkeys(names, ""))
    assert feedrate.ImageDataset(tmp_path, target="text").targets == ["zero", "one"]
    assert "Passed over train/b/more.png, which" in caplog.text
    assert feedrate.ImageDataset(tmp_path, label="folder").targets == [0, 1]
    with pytest.raises(InputError, match="Pass label="):
        feedrate.ImageDataset(tmp_path)


def test_other_metadata_does_not_hide_class_folders(tmp_path):
    write(tmp_path, {"metadata.csv": "author\nAda", "a/0.png": "", "b/0.png": ""})
    assert feedrate.ImageDataset(tmp_path).targets == [0, 1]


def mask(index, size=(WIDTH, HEIGHT)):
    """Its left half has the index, whose colour in the palette is another."""
    picture = Image.new("P", size)
    picture.putpalette([255 - level for level in range(256) for _ in range(3)])
    picture.paste(index, (0, 0, size[0] // 2, size[1]))
    return saved(picture, "PNG")


def pairs(source, **options):
    dataset = feedrate.ImageDataset(source, **options)
    return {x.getpixel((0, 0))[0]: int(y[0, 0]) for x, y in dataset}


@pytest.mark.parametrize(
    ("source", "images", "masks", "folder"),
    [
        ("images", "images/{}.png", "masks/{}.png", "../masks"),
        ("", "images/{}.png", "masks/{}_mask.png", "masks"),
        ("", "images/train/{}.png", "annotations/train/{}.png", "annotations"),
        ("", "train/imgs/{}.png", "train/gt/{}.png", "gt"),
        (
            "",
            "leftImg8bit/val/x/{}_leftImg8bit.png",
            "gtFine/val/x/{}_gtFine_labelIds.png",
            "gtFine",
        ),
        ("", "{}/x.png", "{}/x_mask.png", "."),
    ],
)
def test_images_are_paired_with_their_masks(tmp_path, source, images, masks, folder, monkeypatch):
    monkeypatch.chdir(tmp_path / "..")
    folder = tmp_path if folder == "." else folder
    for i in (1, 2):
        write(tmp_path, {images.format(i): image(i), masks.format(i): mask(10 * i)})
    assert pairs(tmp_path / source, masks=folder) == {1: 10, 2: 20}


def test_a_column_a_field_and_a_pack_hold_masks_too(tmp_path):
    files = {"1.png": image(1), "1.mask.png": mask(10), "2.png": image(2), "2.mask.png": mask(20)}
    manifest = write(tmp_path, {"m.csv": "a,b\n1.png,1.mask.png\n2.png,2.mask.png"} | files)
    shard = write(tmp_path, {"s.tar": tar(files)})
    assert pairs(manifest, masks="b") == pairs(shard, masks="mask.png") == {1: 10, 2: 20}
    for side in (None, 16):
        options = {"masks": "mask.png", "max_side": side, "shuffle": True, "progress": False}
        packed = feedrate.pack(shard, tmp_path / f"pack{side}", **options)
        assert pairs(packed) == {1: 10, 2: 20}
    assert feedrate.ImageDataset(packed)[0][1].unique().tolist() == [0, 10]


def test_a_mask_follows_the_geometry(tmp_path):
    halves = Image.new("RGB", (WIDTH, HEIGHT))
    halves.paste((255,) * 3, (0, 0, WIDTH // 2, HEIGHT))
    write(tmp_path, {"images/0.png": saved(halves, "PNG"), "masks/0.png": mask(7)})
    steps = v2.Compose([v2.RandomResizedCrop(24), v2.RandomHorizontalFlip(), v2.ToImage()])
    dataset = feedrate.ImageDataset(tmp_path, masks="masks", transforms=steps)
    assert type(dataset[0][1]) is tv_tensors.Mask
    torch.manual_seed(0)
    images, masks = next(iter(feedrate.DataLoader(dataset, 20, sampler=[0] * 20)))
    assert (masks.shape, masks.unique().tolist()) == ((20, 24, 24), [0, 7])
    assert ((images[:, 0] > 127) == (masks == 7)).float().mean((1, 2)).min() > 0.95
    with pytest.raises(InputError, match="as transforms="):
        feedrate.ImageDataset(tmp_path, steps, masks="masks")


@pytest.mark.parametrize(
    ("levels", "dtype"),
    [(np.array([[True]]), torch.uint8), (np.array([[300]], np.uint16), torch.int32)],
)
def test_a_mask_keeps_its_levels(tmp_path, levels, dtype):
    picture = Image.fromarray(levels)
    write(tmp_path, {"images/0.png": saved(picture, "PNG"), "masks/0.png": saved(picture, "PNG")})
    _, found = feedrate.ImageDataset(tmp_path, masks="masks")[0]
    assert (found.dtype, found.tolist()) == (dtype, levels.tolist())


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"images/1.png": image(1)}, "1.png needs one mask of its name.* has nothing"),
        ({"masks/0.tif": ""}, "has 0.png and 0.tif for it"),
        ({"images/more/0.png": image(1)}, "would both have the mask"),
        ({"masks/0.png": mask(1, (8, 8))}, "has 8 x 8 pixels, and its image 64 x 32"),
        ({"masks/0.png": ""}, "cannot decode the mask .* is empty"),
    ],
)
def test_a_mask_that_is_not_the_images_own_is_an_error(tmp_path, files, message):
    write(tmp_path, {"images/0.png": image(0), "masks/0.png": mask(1)} | files)
    with pytest.raises(InputError, match=message):
        pairs(tmp_path, masks="masks")
